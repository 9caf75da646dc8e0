"""Drains of plain workers whose items are spread over tasks, and of those that only supervise."""

import signal
import sys
import time

import pytest
from lab import until
from websockets import ConnectionClosed
from websockets.sync.client import unix_connect

CLIENT = """
    import asyncio, time
    async def post():
        open("posting", "w").close()
        while not os.path.exists("go"):
            await asyncio.sleep(0.05)
        time.sleep(0.03)  # so that the drain's next look is due as this ends
        open("posted", "w").close()
"""
BUSY = """
    import anyio, client

    async def step():
        await client.post()

    async def in_a_group(item, work):
        async with asyncio.TaskGroup() as group:
            group.create_task(work())

    async def save():
        await asyncio.sleep(0.1)
        note("saved")

    async def take(items=["one"]):
        return items.pop() if items else await asyncio.Future()

    async def spawning(handle):
        while True:
            item = await take()
            asyncio.create_task(handle(item))

    async def nested():
        async def handle(item):
            await asyncio.gather(in_a_group(None, step))
            await save()
        await spawning(handle)

    async def through_a_library():
        async def handle(item):
            await in_a_group(item, client.post)
            await save()
        await spawning(handle)

    async def on_anyio():
        async def handle(item):
            async with anyio.create_task_group() as group:
                group.start_soon(client.post)
            await save()
        await spawning(handle)

    async def fanning():
        while True:
            item = await take()
            async with asyncio.TaskGroup() as group:
                group.create_task(client.post())
            await save()

    async def one_turn():
        async with asyncio.TaskGroup() as group:
            for item in [await take()]:
                group.create_task(client.post())
        await save()

    async def in_a_helper():
        while True:
            await one_turn()

    async def in_a_server():
        async def handle(reader, writer):
            for _ in range(2):
                await in_a_group(None, client.post)
            await save()
        async with await asyncio.start_unix_server(handle, "socket") as server:
            connection = await asyncio.open_unix_connection("socket")
            await asyncio.Future()

    async def by_a_callback():
        async def on_message(reader, writer):
            await step()
            await save()
        server = await asyncio.start_unix_server(on_message, "socket")
        connection = await asyncio.open_unix_connection("socket")
        while True:
            await asyncio.sleep(0.1)

    async def beat():
        while True:
            await asyncio.sleep(0.3)

    async def beside_a_heartbeat():
        async def handle(item):
            async with asyncio.TaskGroup() as group:
                heartbeat = group.create_task(beat())
                await step()
                heartbeat.cancel()
            await save()
        await spawning(handle)

    async def slow_beat():
        while True:
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(0.3)
            await asyncio.sleep(0)

    async def beside_anyios_heartbeat():
        async def handle(item):
            async def work():
                await step()
                group.cancel_scope.cancel()
            async with anyio.create_task_group() as group:
                group.start_soon(slow_beat)
                group.start_soon(work)
            await save()
        await spawning(handle)

    async def worker(ctx):
        try:
            await WAY()
        finally:
            note("closed")
"""
WAYS = [
    "nested",
    "through_a_library",
    "on_anyio",
    "fanning",
    "in_a_helper",
    "in_a_server",
    "by_a_callback",
    "beside_a_heartbeat",
    "beside_anyios_heartbeat",
]


def stopped_while_posting(lab, source):
    lab.library("client.py", CLIENT)
    lab.app(source)
    master = lab.run("app:worker", "-n", 1)
    until((lab.dir / "posting").exists)
    master.signal(signal.SIGTERM)
    until(lambda: master.group()["state"] == "stopping")
    time.sleep(1.5)  # a task that has waited for a second is taken to be idle
    lab.flag("go")
    assert master.wait() == 0
    return [note.kind for note in lab.notes()]


@pytest.mark.parametrize("way", WAYS)
def test_an_item_is_in_hand_while_its_task_waits_for_others(lab, way):
    assert stopped_while_posting(lab, BUSY.replace("WAY", way)) == ["saved", "closed"]


def test_a_task_that_is_only_a_librarys_call_is_waited_for(lab):
    source = """
        import client
        async def worker(ctx):
            turns = 0
            try:
                while True:
                    item = await asyncio.sleep(0.1)
                    if (turns := turns + 1) == 15:  # a task from the very start is not waited for
                        asyncio.create_task(client.post())
            finally:
                note("closed" if flag("posted") else "closed too soon")
    """
    assert stopped_while_posting(lab, source) == ["closed"]


SUPERVISOR = """
    import anyio, sentry_sdk
    from sentry_sdk.integrations.asyncio import AsyncioIntegration

    async def worker(ctx):
        sentry_sdk.init(integrations=[AsyncioIntegration()] * {is_traced})
        while True:
            server = await asyncio.start_unix_server(print, "socket")
            async with {group}() as group:
                group.{child}
                note("supervising")
"""


@pytest.mark.parametrize(
    ("is_traced", "group", "child"),
    [
        (True, "asyncio.TaskGroup", "create_task(server.serve_forever())"),
        (False, "asyncio.TaskGroup", "create_task(asyncio.sleep(3600))"),
        (False, "anyio.create_task_group", "start_soon(server.serve_forever)"),
        (True, "anyio.create_task_group", "start_soon(anyio.sleep_forever)"),
    ],
)
def test_a_group_of_calls_that_never_return_holds_up_no_stop(lab, is_traced, group, child):
    lab.app(SUPERVISOR.format(is_traced=is_traced, group=group, child=child))
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    lab.noted("supervising")
    assert master.stop() == 0


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_websockets_reader_and_writer_hold_up_no_stop(lab, is_busy):
    lab.app("""
        from websockets.asyncio.server import unix_serve
        async def read(websocket, queue):
            async for message in websocket:
                await queue.put(message)
        async def write(websocket, queue):
            while True:
                message = await queue.get()
                await websocket.send(message)
        async def handle(websocket):
            queue = asyncio.Queue()
            await asyncio.gather(read(websocket, queue), write(websocket, queue))
        async def worker(ctx):
            async with unix_serve(handle, "socket") as server:
                note("listening")
                await server.serve_forever()
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    lab.noted("listening")
    time.sleep(1)  # past the worker's first looks for its loops
    with unix_connect(str(lab.dir / "socket")) as client:
        client.send("hello")
        assert client.recv() == "hello"
        master.signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed):
            for _ in range(300):
                time.sleep(0.1)
                if is_busy:
                    client.send("more")
                    client.recv()
                client.ping()
        assert master.wait() == 0


def test_the_reader_of_a_client_that_has_reconnected_holds_up_no_stop(lab):
    lab.app("""
        from websockets.asyncio.client import unix_connect
        async def read(websocket):
            async for message in websocket:
                note("heard")
        async def worker(ctx):
            while True:
                async with unix_connect("socket") as websocket:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(read(websocket))
    """)
    script = lab.app("""
        from websockets.sync.server import unix_serve
        visits = []
        def greet(websocket):
            visits.append(websocket)
            time.sleep(1.5)  # past the worker's first look for its loops
            websocket.send("hello")
            if len(visits) > 1:
                list(websocket)
        with unix_serve(greet, "socket") as server:
            note("listening")
            server.serve_forever()
    """, "feed.py")  # fmt: skip
    feed = lab.spawn([sys.executable, script])
    lab.noted("listening")
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    lab.noted("heard", 2)
    assert master.stop() == 0
    feed.stop()


def test_the_looks_at_a_crowd_of_tasks_leave_them_turns_of_the_loop(lab):
    lab.app("""
        from aproc._child.drain.loops import Loops
        looks, real = [], Loops.look
        def slow_look(self, is_last_chance):  # as thousands of tasks make it
            looks.append(began := time.thread_time())
            while time.thread_time() < began + 0.2: pass
            return real(self, is_last_chance)
        Loops.look = slow_look
        async def worker(ctx):
            while True:
                item = await asyncio.sleep(0)
                note("taken")
                while not looks: await asyncio.sleep(0.01)
                for _ in range(20): await asyncio.sleep(0.011)
                note("finished", looks=len(looks))
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    lab.noted("taken")
    assert master.stop() == 0 and lab.notes("finished")[0].looks < 10


IDLE = """
    def consume(over):
        note("waiting")
        over.wait()

    async def beat():
        while True:
            await asyncio.sleep(0.1)

    async def parked_beside_a_thread(ctx):
        async def side():
            await asyncio.to_thread(consume, over)
        over = threading.Event()
        task = asyncio.create_task(side())
        try:
            while True:
                await asyncio.sleep(0.1)
        finally:
            over.set()

    async def with_a_late_thread(ctx):
        over, queue, heartbeat = threading.Event(), asyncio.Queue(), asyncio.create_task(beat())
        await asyncio.sleep(1.2)  # past the first look for loops
        task = asyncio.create_task(asyncio.to_thread(consume, over))
        try:
            while True:
                item = await queue.get()
        finally:
            over.set()

    inbox = asyncio.Queue()

    async def listen():
        note("waiting")
        await asyncio.gather(inbox.get(), inbox.get())

    async def with_a_late_gather(ctx):
        heartbeat = asyncio.create_task(beat())
        await asyncio.sleep(1.2)
        task = asyncio.create_task(listen())
        await asyncio.Future()
"""
IDLERS = ["with_a_late_gather", "with_a_late_thread", "parked_beside_a_thread"]


@pytest.mark.parametrize("worker", IDLERS)
def test_what_only_a_finally_ends_holds_up_no_stop(lab, worker):
    lab.app(IDLE)
    master = lab.run(f"app:{worker}", "-n", 1, "--grace", "10m")
    lab.noted("waiting")
    assert master.stop() == 0
