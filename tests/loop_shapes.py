"""Loops as people write them. Each takes items from a `Broker` and delivers them."""

import asyncio
import contextlib
import itertools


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


async def pause_over(item):
    await asyncio.sleep(0.003)
    return item


async def nesting_its_awaits(ctx, broker):
    while True:
        item = await broker.pop()
        await broker.deliver(await pause_over(item))


async def one_queue_for_each_key(ctx, broker):
    queues = {key: asyncio.Queue(4) for key in range(2)}

    async def actor(key):
        while True:
            await broker.deliver(await queues[key].get())

    async with asyncio.TaskGroup() as group:
        for key in queues:
            group.create_task(actor(key))
        async for item in broker:
            await queues[item % 2].put(item)


SHAPES = [wrapped_queue, guarded_queue, polled_queue, buffering, flushed_by_another, second_choice]
SHAPES += [remembering, batching, accumulating, pausing_first]
SHAPES += [reconnecting, twice_generated, endlessly_generated, paging]
SHAPES += [simple, conditional, iterating, generated, stepping, swallowing, committing]
SHAPES += [breaking_off, breaking_off_in_tasks, until_a_sentinel, resuming, decoding]
SHAPES += [unpacking, retrying, chunking, chunking_a_generator, accumulating_from_a_generator]
SHAPES += [chunking_in_an_inner_loop, chunking_by_a_swap, chunking_in_an_object, rolling]
SHAPES += [keeping_a_history, flushing_when_cancelled]
SHAPES += [counted, side_by_side, in_the_background, dispatching, pipeline]
SHAPES += [nesting_its_awaits, one_queue_for_each_key]
