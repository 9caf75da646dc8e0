"""Ordinary loops in a drain, in this process: no item is lost, and none is done twice."""

import ast
import asyncio
import contextlib
import inspect
import itertools
import random
import runpy
import subprocess
import sys
import time

import loop_shapes
import pytest
from lab import eventually
from loop_shapes import SHAPES, pipeline, pooled, simple

from aproc._child.drain import loops
from aproc.testing import cancelled_at, run_worker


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


@pytest.fixture(autouse=True)
def short_moment(monkeypatch):
    monkeypatch.setattr(loops, "IDLE_AFTER", 0.2)
    monkeypatch.setattr(loops, "BEFORE_A_GUESS", 1.0)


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


# Words that suggest waiting, and words that suggest work.
WORDS = ["get", "poll", "wait", "recv", "sleep", "send", "post", "ack", "open", "flush", "item"]


def renamed(folder, chance):
    """The shapes, with another name for each function, variable and attribute of their own."""
    tree = ast.parse(inspect.getsource(loop_shapes))
    fields = {ast.Name: "id", ast.arg: "arg", ast.Attribute: "attr", ast.ClassDef: "name"}
    fields |= {ast.FunctionDef: "name", ast.AsyncFunctionDef: "name"}
    nodes = [(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields]
    own = {getattr(n, field) for n, field in nodes if type(getattr(n, "ctx", 0)) is not ast.Load}
    own -= {"SHAPES", "__init__", "connection"}
    names = {
        name: "_".join([*chance.sample(WORDS, chance.randint(1, 2)), str(number)])
        for number, name in enumerate(sorted(own))
    }
    for node, field in nodes:
        if field != "attr" or ast.unparse(node.value) not in ("asyncio", "itertools"):
            setattr(node, field, names.get(name := getattr(node, field), name))
    (path := folder / "renamed.py").write_text(ast.unparse(tree))
    return runpy.run_path(str(path))["SHAPES"]


@pytest.mark.parametrize("number", range(len(SHAPES)), ids=lambda n: SHAPES[n].__name__)
async def test_names_make_no_difference(number, tmp_path, monkeypatch, caplog):
    async def outcome(shape, items):
        broker = Broker(items)
        caplog.clear()
        async with run_worker(ready(shape), args=[broker], grace=30) as ctx:
            await asyncio.sleep(0.02)
        assert sorted(broker.done) == broker.taken
        return len(cancelled_at(ctx)), caplog.text.count("WARNING")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    other = renamed(tmp_path, random.Random(number))[number]
    assert other.__name__ != SHAPES[number].__name__
    assert await outcome(other, iter(())) == await outcome(SHAPES[number], iter(()))
    await outcome(other, itertools.count())


async def test_a_test_can_ask_where_the_drain_cancelled_its_worker():
    async with run_worker(ready(simple), args=[Broker(iter(()))]) as ctx:
        pass
    fetch = simple.__code__.co_firstlineno + 2
    assert [place.rpartition("/")[2] for place in cancelled_at(ctx)] == [
        f"loop_shapes.py:{fetch} in simple"
    ]
    async with run_worker(ready(simple), args=[Broker(itertools.count())]) as ctx:
        pass
    assert cancelled_at(ctx) == []


async def test_an_empty_poll_puts_nothing_in_hand_and_a_full_one_does():
    async def rest():
        await asyncio.sleep(2)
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

    with pytest.raises(TimeoutError, match=r"work in hand at .* in on_message"):
        async with run_worker(worker, grace=30):  # the calls that it has to refuse may be lost
            pass
    assert sorted(broker.done) == begun


async def fetching_ahead(ctx, broker):
    following = broker.pop()
    while True:
        item = await following
        following = broker.pop()
        await broker.deliver(item)


async def keeping_a_pool_full(ctx, broker):
    async def work_on(item):
        await asyncio.sleep(0.003 * (1 + item % 5))
        return item

    pending = set()
    while True:
        while len(pending) < 3:
            pending.add(asyncio.create_task(work_on(await broker.pop())))
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            broker.ack(task.result())


@pytest.mark.parametrize("shape", [fetching_ahead, keeping_a_pool_full])
async def test_a_loop_that_carries_tasks_from_turn_to_turn_loses_nothing_unsaid(shape, caplog):
    broker = Broker(itertools.count())
    async with run_worker(ready(shape), args=[broker], grace=30):
        await asyncio.sleep(0.02)
    assert sorted(broker.done) == broker.taken or "had to guess" in caplog.text


async def test_a_loop_that_fetches_its_next_batch_inside_the_last_reports_what_it_loses():
    broker = Broker(itertools.count())

    async def worker(ctx):
        ctx.ready()
        batch = await asyncio.gather(broker.pop())
        while batch:
            for item in batch:
                await broker.deliver(item)
                batch = await asyncio.gather(broker.pop())

    with pytest.raises(TimeoutError):
        async with run_worker(worker, grace=3):
            await asyncio.sleep(0.02)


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
        await asyncio.sleep(loops.IDLE_AFTER / 4)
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
        asyncio.get_running_loop().call_later(loops.IDLE_AFTER / 2, arrival.set)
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
from aproc.testing import cancelled_at, run_worker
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
