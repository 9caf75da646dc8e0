"""Whether a task has an item in hand, read from source text alone."""

import ast
import textwrap

import pytest

from aproc.child.worker import turns
from aproc.child.worker.turns import Spot, Stance

# Each await is marked with what a task that is suspended there is doing. A loop at whose head the
# task may be stopped is marked "stop".
SHAPES = {
    "simple": """
        while True:  # stop
            item = await pop()  # WAITING
            await work(item)  # IN_HAND
    """,
    "in the test": """
        while item := await pop():  # stop WAITING
            await work(item)  # IN_HAND
    """,
    "polling": """
        while True:  # stop
            item = await pop()  # WAITING
            if item is None:
                await asyncio.sleep(60)  # RESTING
                continue
            await asyncio.sleep(1)  # IN_HAND
            done(item)
            await asyncio.sleep(1)  # RESTING
    """,
    "periodic": """
        while True:  # stop
            await asyncio.sleep(60)  # RESTING
            await flush()  # IN_HAND
    """,
    "a sleep that an acknowledgement follows": """
        while True:  # stop
            message = await pop()  # WAITING
            async with message.process():
                await asyncio.sleep(1)  # IN_HAND
    """,
    "iterating": """
        async for message in queue:  # stop WAITING
            await asyncio.sleep(1)  # IN_HAND
    """,
    "an item from a plain call": """
        while True:  # stop
            item = inbox.popleft()
            await client.post(url, json=item)  # IN_HAND
    """,
    "a thread": """
        while True:  # stop
            batch = await asyncio.to_thread(sqs.receive_message)  # IN_HAND
    """,
    "a batch": """
        while True:  # stop
            for item in await fetch():  # WAITING
                await work(item)  # IN_HAND
    """,
    "a retry within a turn": """
        while True:  # stop
            item = await pop()  # WAITING
            while not await send(item):  # IN_HAND
                await asyncio.sleep(1)  # IN_HAND
    """,
    "a download within a turn": """
        while True:  # stop
            url = await pop()  # WAITING
            async for chunk in download(url):  # IN_HAND
                await save(chunk)  # IN_HAND
    """,
    "reconnecting": """
        while True:  # stop
            try:
                connection = await broker.connect()  # SETTING_UP
                async for message in connection:  # stop WAITING
                    await work(message)  # IN_HAND
            except OSError:
                await asyncio.sleep(1)  # RESTING
    """,
    "reconnecting to Redis's channels": """
        while True:  # stop
            async with client.pubsub() as channels:
                await channels.subscribe("orders")  # SETTING_UP
                async for message in channels.listen():  # stop WAITING
                    await work(message)  # IN_HAND
    """,
    "reconnecting, with a handshake": """
        while True:  # stop
            async with await connect() as connection:
                await log_in(connection)
                reply = await connection.recv()
                async for message in connection.messages(timeout=5):  # stop WAITING
                    await work(message)  # IN_HAND
    """,
    "subscribing on a connection that it was given": """
        while True:  # stop
            await given.send("subscribe")
            while message := await given.recv():  # stop WAITING
                await work(message)  # IN_HAND
    """,
    "a loop over connections": """
        async for socket in connect(url):  # stop
            await socket.send("subscribe")
            async for message in socket:  # stop WAITING
                await work(message)  # IN_HAND
    """,
    "a loop over attempts": """
        async for attempt in AsyncRetrying():  # stop
            with attempt:
                async with Client() as client:
                    async for message in client.messages:  # stop WAITING
                        await work(message)  # IN_HAND
    """,
    "attempts at an item": """
        while True:  # stop
            item = inbox.popleft()
            async for attempt in AsyncRetrying():  # stop
                await send(item)  # IN_HAND
    """,
    "a generator that reconnects": """
        async for message in reconnecting_messages():  # stop WAITING
            await work(message)  # IN_HAND
    """,
    "the reply to an item": """
        while True:  # stop
            item = inbox.popleft()
            async with connect() as socket:
                await socket.send(item)
                async for part in socket:  # IN_HAND
                    await save(part)  # IN_HAND
    """,
    "a batch that it has claimed": """
        while True:  # stop
            async with Client() as client:
                batch = await client.blpop("batches")  # WAITING
                while item := await client.lpop(batch):  # IN_HAND
                    await save(item)  # IN_HAND
    """,
    "the rows of a query": """
        while True:  # stop
            async with connection.cursor() as rows:
                await rows.execute(query)
                async for row in rows:  # IN_HAND
                    await save(row)  # IN_HAND
    """,
    "an endless loop after anything": """
        while True:
            token = await ask()
            while True:  # stop
                item = await pop(token)  # WAITING
                await work(item)  # IN_HAND
    """,
    "a lock and a time limit first": """
        while True:  # stop
            async with lock, asyncio.timeout(5):
                item = await pop()  # WAITING
            await work(item)  # IN_HAND
    """,
    "a list": """
        for row in rows:  # stop
            await save(row)  # IN_HAND
    """,
    "no loop": """
        await prepare()  # RESTING
        await asyncio.Future()  # RESTING
    """,
}


def place(body, line, how=None):
    """Of a frame that is suspended on this line of a function's body."""
    source = "async def worker(ctx, given):" + textwrap.indent(textwrap.dedent(body), "    ")
    text = source.split("\n")[line - 1]
    how = how or ("next" if "async for" in text else "await")
    return turns.read_frame(ast.parse(source), 1, Spot(line, None, how))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_await_of_each_shape_of_loop(shape):
    marks = [line.partition("#")[2].split() for line in SHAPES[shape].split("\n")]
    heads = {line for line, words in enumerate(marks, 1) if "stop" in words}
    stopped = set()
    for line, words in enumerate(marks, 1):
        for expected in set(words) - {"stop"}:
            stance, stops = turns.read_task([place(SHAPES[shape], line)], is_consumer=True)
            assert stance is Stance[expected], f"at line {line}"
            stopped |= {loop.head.start for _, loop in stops}
    assert stopped == heads


def test_at_the_first_await_the_question_goes_one_frame_deeper():
    outer = place("\nwhile True:\n    await step()", 3)
    step = "\nitem = await pop()\nawait work(item)"
    readings = [turns.read_task([outer, place(step, line)], True) for line in (2, 3)]
    assert [each.stance for each in readings] == [Stance.WAITING, Stance.IN_HAND]
    assert [[depth for depth, _ in each.stops] for each in readings] == [[0], [0]]


def test_past_the_first_await_a_deeper_loop_is_part_of_the_turn():
    outer = place(SHAPES["simple"], 4)
    stance, stops = turns.read_task([outer, place(SHAPES["iterating"], 2)], True)
    assert stance is Stance.IN_HAND and [depth for depth, _ in stops] == [0]


def test_two_awaits_on_one_line_are_told_apart_by_their_columns():
    tree = ast.parse("async def f():\n while True:\n  await work(await pop())")
    stances = [turns.read_frame(tree, 1, Spot(3, column)).loops[0].stance for column in (13, 2)]
    assert stances == [Stance.WAITING, Stance.IN_HAND]


def test_leaving_a_block_may_be_a_commit_unless_it_is_a_task_group():
    for manager, stance in [
        ("transaction()", Stance.IN_HAND),
        ("asyncio.TaskGroup()", Stance.RESTING),
    ]:
        leaving = place(f"\nasync with {manager} as it:\n    pass", 2, "exit")
        assert turns.read_task([leaving], True).stance is stance


@pytest.mark.parametrize(
    ("body", "stance"),
    [
        ("await client.post(given.body)", Stance.IN_HAND),
        ("await asyncio.gather(send(given), log(given))", Stance.IN_HAND),
        ("process = start(); await process.wait()", Stance.IN_HAND),
        ("await given.serve_forever()", Stance.RESTING),
        ("await asyncio.gather(one(), other())", Stance.RESTING),
    ],
)
def test_a_task_that_is_no_consumer_is_a_handler_unless_it_only_waits(body, stance):
    assert turns.read_task([place(f"\n{body}", 2)], is_consumer=False) == (stance, [])


def test_a_handlers_own_loop_is_never_a_place_to_stop():
    assert not turns.read_task([place(SHAPES["iterating"], 3)], is_consumer=False).stops
    assert turns.read_task([place(SHAPES["simple"], 4)], is_consumer=False).stops


@pytest.mark.parametrize(
    ("ending", "batches"),
    [
        ("pass", (("self", "rows"),)),
        ("await self.flush()", ()),
        ("for row in self.rows: await save(row)", ()),
        ("rest, self.rows = self.rows, []; await save(rest)", ()),
    ],
)
@pytest.mark.parametrize("clause", ["finally", "except asyncio.CancelledError"])
def test_a_batch_that_a_clean_up_flushes_is_left_to_that(clause, ending, batches):
    if clause != "finally":
        ending += "; print(len(self.rows)); await close()"
    source = f"""if True:
        async def run(self):
            try:
                while True:
                    self.rows.append(await pop())
                    self.seen.add(1)
                    await self.flush()
            {clause}:
                {ending}
        async def flush(self):
            await save(self.rows, self.seen)
            self.rows.clear()
    """
    assert turns.read_frame(ast.parse(source), 2, Spot(5)).loops[0].batches == batches
