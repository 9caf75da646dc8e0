"""Ordinary loops in a drain, in this process: no item is lost, and none is done twice."""

import asyncio
import contextlib
import itertools
import random
import subprocess
import sys
import time

import pytest
from lab import eventually
from work import settle

from aproc.child.worker import loops
from aproc.testing import run_worker


class Broker:
    """Like a real one, it forgets an item as soon as it is asked for it."""

    def __init__(self, items):
        self.items, self.taken, self.done, self.is_open = items, [], [], True

    def pop(self):
        future = asyncio.get_running_loop().create_future()
        for item in itertools.islice(self.items, 1):
            self.taken.append(item)
            asyncio.get_running_loop().call_later(
                0.001, lambda: future.done() or future.set_result(item)
            )
        return future

    def __aiter__(self):
        return self

    __anext__ = pop

    def ack(self, item):
        self.done.append(item)

    async def deliver(self, item):
        for _ in range(3):
            await asyncio.sleep(0.001 * (1 + item % 3))
        assert self.is_open
        self.done.append(item)

    @contextlib.asynccontextmanager
    async def connection(self):
        try:
            yield
        finally:
            self.is_open = False


async def simple(ctx, broker):
    while True:
        item = await broker.pop()
        await broker.deliver(item)


async def conditional(ctx, broker):
    while (
        item := await broker.pop()
    ) is not None:  # fmt: skip
        await broker.deliver(item)


async def iterating(ctx, broker):
    async for item in broker:
        await broker.deliver(item)


async def batches(broker):
    while True:
        for item in await asyncio.gather(broker.pop(), broker.pop()):
            yield item


async def generated(ctx, broker):
    async for item in batches(broker):
        await broker.deliver(item)


async def step(broker):
    item = await broker.pop()
    await broker.deliver(item)


async def connections(broker):
    while True:
        async for item in broker:
            yield item


async def reconnecting(ctx, broker):
    async for item in connections(broker):
        await broker.deliver(item)


async def one_batch(broker):
    for item in await asyncio.gather(broker.pop(), broker.pop()):
        yield item


async def batch_after_batch(broker):
    while True:
        async for item in one_batch(broker):
            yield item


async def paging(ctx, broker):
    while True:
        async for item in one_batch(broker):
            await broker.deliver(item)


async def counting(broker):
    for _ in itertools.count():
        yield await broker.pop()


async def counted(ctx, broker):
    while True:
        async for item in counting(broker):
            await broker.deliver(item)


async def twice_generated(ctx, broker):
    async for item in batch_after_batch(broker):
        await broker.deliver(item)


async def reopening(broker):
    while True:
        with contextlib.suppress(ConnectionError):
            async for item in batches(broker):
                yield item


async def endlessly_generated(ctx, broker):
    async for item in reopening(broker):
        await broker.deliver(item)


async def ticks():
    while True:
        await asyncio.sleep(0.001)
        yield


async def first_ticks(count):
    async for _ in ticks():
        yield
        if not (count := count - 1):
            return


async def deliver_after_a_while(broker, item):
    waited = 0
    async for _ in ticks():
        if (waited := waited + 1) == 3:
            break
    async for _ in first_ticks(3):
        await asyncio.sleep(0.002)
    await broker.deliver(item)


async def breaking_off(ctx, broker):
    while True:
        item = await broker.pop()
        await deliver_after_a_while(broker, item)


async def breaking_off_in_tasks(ctx, broker):
    async with asyncio.TaskGroup() as group:
        while True:
            item = await broker.pop()
            group.create_task(deliver_after_a_while(broker, item))


async def until_a_sentinel(ctx, broker):
    async for item in batches(broker):
        if item is None:
            break
        await broker.deliver(item)


async def resuming(ctx, broker):
    while True:
        await nothing_urgent()
        async for item in batches(broker):
            if item is None:
                break
            await broker.deliver(item)


async def passed_on(items):
    async for item in items:
        if item is None:
            return
        yield item


async def decoding(ctx, broker):
    async for item in passed_on(batches(broker)):
        await broker.deliver(item)


async def unpacked(frame):
    while frame:
        yield frame.pop()


async def from_frames(broker):
    while broker.is_open:
        frame = await asyncio.gather(broker.pop(), broker.pop(), broker.pop())
        async for item in unpacked(frame):
            yield item


async def unpacking(ctx, broker):
    async for item in from_frames(broker):
        await broker.deliver(item)


async def retrying(ctx, broker):
    while True:
        item, tries = await broker.pop(), 0
        async for _ in ticks():
            tries = await asyncio.sleep(0.001, tries + 1)
            if tries == 3:
                broker.ack(item)
                break


CHUNK = 15  # so that many a drain begins while the first is being gathered


async def in_chunks(items):
    chunk = []
    async for item in items:
        chunk.append(item)
        if len(chunk) == CHUNK:
            yield chunk
            chunk = []


async def chunking(ctx, broker):
    async for chunk in in_chunks(broker):
        await deliver_all(broker, chunk)


async def chunking_a_generator(ctx, broker):
    async for chunk in in_chunks(batches(broker)):
        await deliver_all(broker, chunk)


async def accumulating_from_a_generator(ctx, broker):
    batch = []
    async for item in batches(broker):
        batch.append(item)
        if len(batch) == CHUNK:
            await deliver_all(broker, batch)
            batch.clear()


async def chunk_by_chunk(broker):
    while True:
        chunk = []
        while len(chunk) < CHUNK:
            chunk.append(await broker.pop())
        yield chunk


async def swapping(broker):
    chunk = []
    async for item in broker:
        chunk.append(item)
        if len(chunk) == CHUNK:
            full, chunk = chunk, []
            yield full


class Chunker:
    async def chunks(self, broker):
        self.pending = []
        async for item in broker:
            self.pending.append(item)
            if len(self.pending) == CHUNK:
                yield self.pending
                self.pending = []


async def chunking_in_an_inner_loop(ctx, broker):
    async for chunk in chunk_by_chunk(broker):
        await deliver_all(broker, chunk)


async def chunking_by_a_swap(ctx, broker):
    async for chunk in swapping(broker):
        try:
            await deliver_all(broker, chunk)
        finally:
            chunk.clear()  # another function's variable of the same name


async def chunking_in_an_object(ctx, broker):
    async for chunk in Chunker().chunks(broker):
        await deliver_all(broker, chunk)


async def with_averages(broker):
    window = []
    while True:
        if (item := await broker.pop()) < 0:
            window.clear()
        window.append(item)
        yield item, sum(window) / len(window)


async def rolling(ctx, broker):
    async for item, _ in with_averages(broker):
        await broker.deliver(item)


async def keeping_a_history(ctx, broker):
    history = []
    async for item in batches(broker):
        if item < 0:
            history.clear()
        history.append(item)
        await asyncio.sleep(0, (item, history))
        await broker.deliver(item)


async def flushing_when_cancelled(ctx, broker):
    unsent = []
    try:
        async for item in batches(broker):
            unsent.append(item)
            if len(unsent) == 1_000_000:
                await deliver_all(broker, unsent)
                unsent.clear()
    except asyncio.CancelledError:
        await deliver_all(broker, unsent)
        raise


async def stepping(ctx, broker):
    while True:
        await step(broker)


async def swallowing(ctx, broker):
    while True:
        with contextlib.suppress(BaseException):
            await iterating(ctx, broker)


@contextlib.asynccontextmanager
async def transaction(broker):
    pending = []
    yield pending
    for item in pending:
        await broker.deliver(item)


async def committing(ctx, broker):
    while True:
        item = await broker.pop()
        async with transaction(broker) as pending, ctx.job():
            pending.append(item)


async def side_by_side(ctx, broker):
    async with broker.connection():
        await asyncio.gather(simple(ctx, broker), iterating(ctx, broker), generated(ctx, broker))


async def in_the_background(ctx, broker):
    async with broker.connection(), asyncio.TaskGroup() as group:
        group.create_task(simple(ctx, broker))
        await simple(ctx, broker)


async def dispatching(ctx, broker):
    async with asyncio.TaskGroup() as group:
        while True:
            item = await broker.pop()
            group.create_task(broker.deliver(item))


async def pipeline(ctx, broker):
    queue = asyncio.Queue(5)

    async def feed():
        while True:
            item = await broker.pop()
            await queue.put(item)

    async def work():
        while True:
            item = await queue.get()
            await broker.deliver(item)

    await asyncio.gather(feed(), work(), work())


async def batching(ctx, broker):
    while True:
        batch = []
        while len(batch) < 4:
            batch.append(await broker.pop())
        await deliver_all(broker, batch)


async def accumulating(ctx, broker):
    batch = []
    async for item in broker:
        batch.append(item)
        if len(batch) == 4:
            await deliver_all(broker, batch)
            batch.clear()


async def deliver_all(broker, batch):
    for item in batch:
        await broker.deliver(item)


async def next_transaction(broker):
    return await broker.pop()


async def pausing_first(ctx, broker):
    while True:
        await asyncio.sleep(0.001)
        item = await asyncio.wait_for(next_transaction(broker), 60)
        await broker.deliver(item)


class Service:
    def __init__(self, broker):
        self.broker, self.queue, self.buffer = broker, asyncio.Queue(5), []

    async def feed(self):
        while self.queue:
            item = await self.broker.pop()
            await self.queue.put(item)

    async def next(self):
        return await self.queue.get()

    async def work_through_a_method(self):
        while self.queue:
            await self.broker.deliver(await self.next())

    async def work_behind_a_semaphore(self, room):
        while self.queue:
            async with room:
                item = await self.queue.get()
            await self.broker.deliver(item)

    async def work_with_a_timeout(self):
        while self.queue:
            with contextlib.suppress(TimeoutError):
                item = await asyncio.wait_for(self.queue.get(), 0.05)
                await self.broker.deliver(item)

    async def flush(self):
        items, self.buffer = self.buffer, []
        await deliver_all(self.broker, items)

    async def gather(self):
        while True:
            self.buffer.append(await self.broker.pop())
            if len(self.buffer) == 4:
                await self.flush()

    async def only_gather(self):
        async for item in self.broker:
            self.buffer.append(item)

    async def flush_now_and_then(self):
        while True:
            await asyncio.sleep(0.02)
            await self.flush()


async def wrapped_queue(ctx, broker):
    await asyncio.gather((service := Service(broker)).feed(), service.work_through_a_method())


async def guarded_queue(ctx, broker):
    service = Service(broker)
    await asyncio.gather(service.feed(), service.work_behind_a_semaphore(asyncio.Semaphore()))


async def polled_queue(ctx, broker):
    await asyncio.gather((service := Service(broker)).feed(), service.work_with_a_timeout())


async def buffering(ctx, broker):
    await Service(broker).gather()


async def flushed_by_another(ctx, broker):
    await asyncio.gather((service := Service(broker)).only_gather(), service.flush_now_and_then())


async def borrowing(pool, broker):
    connection = await pool.get()
    try:
        return await broker.pop()
    finally:
        pool.put_nowait(connection)


async def pooled(ctx, broker):
    (pool := asyncio.Queue()).put_nowait("a connection")
    while True:
        item = await borrowing(pool, broker)
        await broker.deliver(item)


class Rememberer:
    history = ()

    async def run(self, broker):
        self.history = []
        while True:
            self.history.append(await broker.pop())
            self.history = self.history[-3:]
            await deliver_all(broker, self.history[-1:])


async def remembering(ctx, broker):
    await Rememberer().run(broker)


async def nothing_urgent():
    await asyncio.sleep(0)


async def second_choice(ctx, broker):
    while True:
        item = await nothing_urgent()
        if item is None:
            item = await broker.pop()
        await broker.deliver(item)


SHAPES = [wrapped_queue, guarded_queue, polled_queue, buffering, flushed_by_another, second_choice]
SHAPES += [remembering, batching, accumulating, pausing_first]
SHAPES += [reconnecting, twice_generated, endlessly_generated, paging]
SHAPES += [simple, conditional, iterating, generated, stepping, swallowing, committing]
SHAPES += [breaking_off, breaking_off_in_tasks, until_a_sentinel, resuming, decoding]
SHAPES += [unpacking, retrying, chunking, chunking_a_generator, accumulating_from_a_generator]
SHAPES += [chunking_in_an_inner_loop, chunking_by_a_swap, chunking_in_an_object, rolling]
SHAPES += [keeping_a_history, flushing_when_cancelled]
SHAPES += [counted, side_by_side, in_the_background, dispatching, pipeline]


@pytest.fixture(autouse=True)
def short_moment(monkeypatch):
    monkeypatch.setattr(loops, "MOMENT", 0.2)


def ready(shape):
    async def worker(ctx, broker):
        ctx.ready()
        await shape(ctx, broker)

    return worker


@pytest.mark.parametrize("shape", [*SHAPES, pooled], ids=lambda shape: shape.__name__)
async def test_a_busy_loop_finishes_its_turn_and_takes_no_other(shape):
    chance = random.Random(1)
    for _ in range(3 if shape is pipeline or "queue" in shape.__name__ else 12):
        broker = Broker(itertools.count())
        async with run_worker(ready(shape), args=[broker], grace=30):
            await asyncio.sleep(chance.uniform(0.005, 0.03))
        assert broker.taken and sorted(broker.done) == broker.taken


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
async def test_an_idle_loop_is_cancelled(shape):
    broker = Broker(iter(()))
    async with run_worker(ready(shape), args=[broker], grace=30) as ctx:
        pass
    assert ctx._internals.drain.main.cancelled()


async def test_an_empty_poll_puts_nothing_in_hand_and_a_full_one_does():
    async def rest():
        await asyncio.sleep(0.6)
        done.append(True)

    async def worker(ctx, found):
        ctx.ready()
        while True:
            if item := await asyncio.sleep(0, found):
                await asyncio.sleep(0, item)
            await rest()
            print(item)

    for found in (None, "an item"):
        done = []
        async with run_worker(worker, args=[found]):
            await asyncio.sleep(0.01)
        assert len(done) == bool(found)


async def test_a_flusher_is_woken_and_its_write_is_waited_for():
    rows, written = [], []

    async def write(batch):
        began = time.monotonic()
        asyncio.get_running_loop().call_soon(rows.extend, [2] * (batch == [1]))
        await asyncio.sleep(0.5)
        assert time.monotonic() - began > 0.45  # only the timer's sleep is cut short
        written.extend(batch)

    async def flusher():
        while True:
            await asyncio.sleep(600)
            batch = rows.copy()
            rows.clear()
            await write(batch)

    async def worker(ctx):
        rows.append(1)
        ctx.ready()
        await flusher()

    async with run_worker(worker, grace=30):
        pass
    assert written == [1, 2]


async def retrying(broker, item):
    for_now = [ConnectionError]
    while True:
        try:
            if for_now:
                raise for_now.pop()
            return await broker.deliver(item)
        except ConnectionError:
            await asyncio.sleep(0.5)


async def slow_lines():
    await asyncio.sleep(0.5)
    yield


async def reading(broker, item):
    async for _ in slow_lines():
        await broker.deliver(item)


@pytest.mark.parametrize("cooperative", [False, True])
async def test_a_handler_with_a_loop_of_its_own_is_no_idle_consumer(cooperative):
    async def worker(ctx, broker):
        tasks = []
        while len(tasks) < 4 or not (cooperative and ctx.stopping):
            item = await broker.pop()
            tasks.append(
                asyncio.create_task(reading(broker, item) if item else retrying(broker, item))
            )
            ctx.ready()
            if cooperative and item:
                await ctx.wait_stop()
                break
        await asyncio.gather(*tasks)

    broker = Broker(iter([0, 1]))
    async with run_worker(worker, args=[broker], grace=30):
        await eventually(lambda: len(broker.taken) == 2)
        await asyncio.sleep(0.01)
    assert sorted(broker.done) == [0, 1]


@pytest.mark.parametrize("nap", [None, 0.1, 1000])
@pytest.mark.parametrize("in_step", [False, True])
async def test_a_client_with_a_backlog_cannot_call_back_for_ever(in_step, nap):
    broker, begun = Broker(iter(())), []

    async def on_message(item):
        begun.append(item)
        if not in_step:
            return await broker.deliver(item)
        for _ in range(3):  # so that all end in one turn of the loop, and none is running
            await asyncio.sleep(0)
        broker.ack(item)

    async def worker(ctx):
        numbers, tasks = itertools.count(), set()

        def call_back(before=None, callback=on_message):
            if not (before and before.cancelled()):
                tasks.add(task := asyncio.create_task(callback(next(numbers))))
                task.add_done_callback(call_back)

        for _ in range(20):
            call_back()
        ctx.ready()
        if not nap:
            await asyncio.Future()
        while True:
            await asyncio.sleep(nap)

    async with run_worker(worker, grace=30):
        pass
    assert sorted(broker.done) == begun


async def test_a_handler_that_a_decorator_has_registered_is_a_callback():
    broker, client = Broker(iter(())), {"__name__": "client"}
    source = """
async def run(handlers, taken, asyncio):
    async with asyncio.TaskGroup() as group:
        while not await asyncio.sleep(0.001):
            taken.append(len(taken))
            group.create_task(handlers[0](taken[-1]))
"""
    exec(compile(source, "<client>", "exec"), client)
    handlers = []

    @handlers.append
    async def on_job(item):
        await asyncio.sleep(0.05)
        await broker.deliver(item)

    async def worker(ctx):
        ctx.ready()
        await client["run"](handlers, broker.taken, asyncio)

    async with run_worker(worker, grace=30):
        await eventually(lambda: broker.done)
    assert len(broker.done) >= len(broker.taken) - 1  # the last may not have begun


async def test_the_handlers_of_a_periodic_turn_are_no_callbacks():
    async def send(item):
        begun.append(item)
        await asyncio.sleep(loops.MOMENT / 4)
        done.append(item)

    async def flush():
        for item in range(8):
            await asyncio.create_task(handlers["mail"](item))

    async def periodic():
        while True:
            await flush()
            await asyncio.sleep(30)

    async def worker(ctx):
        ctx.ready()
        await asyncio.gather(periodic())

    handlers, begun, done = {"mail": send}, [], []
    async with run_worker(worker, grace=30):
        await eventually(lambda: begun)
    assert done == list(range(8))


async def test_a_callback_may_acknowledge_by_a_block_in_another_module():
    broker, client = Broker(iter(())), {"__name__": "client"}
    source = """
async def run(callback, broker, asyncio):
    call = None
    while not (call and call.cancelled()):  # a broker sends no more until it is acknowledged
        await asyncio.wait([call := asyncio.create_task(callback(broker))])
"""
    exec(compile(source, "<client>", "exec"), client)
    broker.process = contextlib.nullcontext

    async def on_delivery(message):
        await settle(message)

    async def worker(ctx):
        task = asyncio.create_task(client["run"](on_delivery, broker, asyncio))
        ctx.ready()
        await asyncio.wait([task])

    async with run_worker(worker, grace=30):
        await eventually(lambda: broker.done)
    assert broker.done == broker.taken


@pytest.mark.parametrize("cleans_up", [True, False])
async def test_a_client_that_has_confirmed_its_messages_is_stopped_by_the_apps_clean_up(cleans_up):
    broker, client = Broker(iter(())), {"__name__": "client"}
    source = """
async def run(callback, taken, is_wanted):
    while is_wanted or len(taken) % 5:
        taken.append(len(taken))
        await callback(taken[-1])
"""
    exec(compile(source, "<client>", "exec"), client)

    async def process(item):  # which is not aio-pika's
        await broker.deliver(item)

    async def on_update(item):
        await process(item)

    async def worker(ctx):
        task = asyncio.create_task(client["run"](on_update, broker.taken, is_wanted := [True]))
        ctx.ready()
        try:
            await asyncio.Future()
        finally:
            if cleans_up:
                is_wanted.clear()
                await task

    with contextlib.nullcontext() if cleans_up else pytest.raises(TimeoutError, match="on_update"):
        async with run_worker(worker, grace=30):
            pass
    assert (broker.done == broker.taken) == cleans_up


async def test_a_heartbeat_goes_on_while_an_item_is_in_hand():
    beats = []

    async def renew():
        while True:
            await asyncio.sleep(0.01)
            beats.append(True)

    async def worker(ctx):
        heartbeat = asyncio.create_task(renew())
        while not heartbeat.done():
            await asyncio.sleep(0)
            ctx.ready()
            await eventually(lambda: len(beats) > 20)

    async with run_worker(worker, grace=5):
        pass
    assert len(beats) > 20


async def test_an_item_from_a_plain_call_is_followed_through_its_parsing():
    items, done = [b"1"], []

    async def work(item):
        await asyncio.sleep(0.5)
        done.append(item)

    async def worker(ctx):
        ctx.ready()
        while True:
            raw = items.pop()
            item = int(raw)
            await work(item)

    async with run_worker(worker):
        pass
    assert done == [1]


async def test_a_generator_that_holds_a_lock_is_closed_as_its_loop_ends():
    lock, arrival, client = asyncio.Lock(), asyncio.Event(), {"__name__": "client"}
    source = """
async def messages(lock, arrival):
    async with lock:
        while await arrival.wait():
            yield
"""
    exec(compile(source, "<client>", "exec"), client)

    async def worker(ctx):
        ctx.ready()
        try:
            async for _ in client["messages"](lock, arrival):
                await asyncio.sleep(0.02)
        finally:
            await lock.acquire()

    async with run_worker(worker, grace=10):
        asyncio.get_running_loop().call_later(loops.MOMENT / 2, arrival.set)
    assert lock.locked()


async def test_a_turn_that_outlasts_grace_is_named():
    async def worker(ctx):
        while True:
            await asyncio.sleep(0)
            ctx.ready()
            await asyncio.Future()

    with pytest.raises(TimeoutError, match=r"test_loops.py:\d+ in worker"):
        async with run_worker(worker, grace=0.3):
            pass


async def test_a_worker_that_would_never_look_again_is_cancelled_in_its_async_for():
    async def worker(ctx, broker):
        async for item in broker:
            await broker.deliver(item)
            if ctx.stopping:
                break

    broker = Broker(iter([1]))
    async with run_worker(ready(worker), args=[broker], grace=30) as ctx:
        await eventually(lambda: ctx._internals.drain.cooperative)
    assert broker.done == [1] and ctx._internals.drain.main.cancelled()


def test_a_debugger_and_coverage_see_the_last_turn_and_the_clean_up(tmp_path):
    (tmp_path / "app.py").write_text("""
import asyncio, sys
from aproc.testing import run_worker
def last_turn():
    pass
async def worker(ctx):
    try:
        while True:
            await asyncio.sleep(0)
            ctx.ready()
            await asyncio.sleep(0.1)
            last_turn()
    finally:
        await asyncio.sleep(0)
        print("cleaned")
async def main():
    before = sys.gettrace()
    async with run_worker(worker):
        pass
    assert sys.gettrace() is before
asyncio.run(main())
""")

    def run(*words):
        result = subprocess.run(
            [sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True, env={}
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    assert run("coverage", "run", "--include=app.py", "app.py") == "cleaned\n"
    assert run("coverage", "report", "--format=total") == "100\n"
    assert "app.py(5)" in run("trace", "--trace", "--ignore-dir", sys.base_prefix, "app.py")
