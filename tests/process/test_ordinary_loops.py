"""Consumers that never look at `ctx`, on a real Redis, through reloads and stops."""

import signal
import socket
import time

import pytest
from lab import until
from redis import Redis
from websockets.sync.client import unix_connect

APP = """
    import anyio, contextlib
    from redis.asyncio import Redis

    redis = Redis.from_url(os.environ["REDIS_URL"])

    async def deliver(item):
        for _ in range(3):
            await asyncio.sleep(0.02)
        await redis.rpush("out", item)

    async def plain(ctx):
        while True:
            if popped := await redis.blpop("in", 3):
                await deliver(popped[1])

    async def stream():
        while True:
            if popped := await redis.blpop("in", 3):
                yield popped[1]

    async def streamed(ctx):
        async for item in stream():
            await deliver(item)

    async def reconnecting(ctx):
        while True:
            try:
                await streamed(ctx)
            except OSError:
                await asyncio.sleep(1)

    async def polling(ctx):
        while True:
            item = await redis.lpop("in")
            if item is None:
                await asyncio.sleep(60)
                continue
            await deliver(item)

    @contextlib.asynccontextmanager
    async def transaction():
        yield (pending := [])
        for item in pending:
            await deliver(item)

    async def committing(ctx):
        while True:
            if popped := await redis.blpop("in", 3):
                async with transaction() as pending, ctx.job():
                    pending.append(popped[1])

    async def several(ctx):
        await asyncio.gather(plain(ctx), plain(ctx), streamed(ctx))

    async def send(state, item, room):
        await asyncio.sleep(0.1)
        if state["open"]:
            await deliver(item)
        room.release()

    async def fanning(ctx):
        state, room = {"open": True}, asyncio.Semaphore(4)
        try:
            while True:
                await room.acquire()
                if popped := await redis.blpop("in", 3):
                    asyncio.create_task(send(state, popped[1], room))
                else:
                    room.release()
        finally:
            state["open"] = False

    async def fanning_twice(ctx):
        await asyncio.gather(fanning(ctx), fanning(ctx), plain(ctx))

    async def fanning_with_a_limit(ctx):
        state, room = {"open": True}, asyncio.Semaphore(4)
        try:
            async for item in stream():
                await room.acquire()
                asyncio.create_task(asyncio.wait_for(send(state, item, room), 60))
        finally:
            state["open"] = False

    async def fanning_on_anyio(ctx):
        room = anyio.Semaphore(4)
        async with anyio.create_task_group() as group:
            while True:
                await room.acquire()
                _, item = await redis.blpop("in")
                group.start_soon(send, {"open": True}, item, room)
                with anyio.move_on_after(0):
                    await anyio.sleep(1)

    async def piped_on_anyio(ctx):
        async def work(items):
            async for item in items:
                await deliver(item)
        inlet, outlet = anyio.create_memory_object_stream(5)
        async with anyio.create_task_group() as group:
            group.start_soon(work, outlet)
            while True:
                _, item = await redis.blpop("in")
                await inlet.send(item)

    async def accompanied(ctx):
        async def companion():
            await over.wait()
        over = asyncio.Event()
        task = asyncio.create_task(companion())
        try:
            await plain(ctx)
        finally:
            over.set()
            await task

    async def watchful(ctx):
        assert not ctx.stopping
        async for item in stream():
            await deliver(item)
            if ctx.stopping:
                break
"""
SHAPES = ["plain", "streamed", "reconnecting", "polling", "committing", "several", "watchful"]
SHAPES += ["fanning", "fanning_twice", "fanning_with_a_limit", "fanning_on_anyio"]
SHAPES += ["piped_on_anyio", "accompanied"]


@pytest.fixture
def redis(lab, redis_server):
    lab.app(APP)
    with Redis.from_url(redis_server.url) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_no_item_is_lost_or_repeated(lab, redis, shape):
    redis.rpush("in", *range(20_000))
    master = lab.run(f"app:{shape}", "-n", 2)
    for verb in ("reload", "reload", "restart"):
        assert master.ask(verb).returncode == 0
    assert master.stop() == 0
    done = sorted(map(int, redis.lrange("out", 0, -1)))
    assert done and done == list(range(20_000 - redis.llen("in")))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_idle_consumer_does_not_wait_for_grace(lab, redis, shape):
    assert lab.run(f"app:{shape}", "-n", 1, "--grace", "10m").stop() == 0


def test_a_turn_that_a_stop_cuts_short_is_named_and_fails_the_stop(lab):
    lab.write("app.py", """\
        import asyncio
        async def worker(ctx):
            while True:
                item = await asyncio.sleep(0)
                print("in hand")
                await asyncio.Future()
    """)  # fmt: skip
    master = lab.run("app:worker", "-n", 1, "--grace", 1)
    until(lambda: "in hand" in master.log)
    assert master.stop() == 1 and "app.py:6 in worker" in master.log


@pytest.mark.parametrize("verb", ["reload", "restart"])
@pytest.mark.parametrize("condition", ["True", "not ctx.stopping"])
def test_a_deploy_waits_for_a_turn_that_outlasts_grace(lab, verb, condition):
    lab.app(f"""
        async def worker(ctx):
            while {condition}:
                item = await asyncio.sleep(0.01)
                note("taken")
                await wait_for_flag("go")
                note("done")
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 3, "--kill-after", 0.1)
    lab.noted("taken")
    (old,) = master.pids()
    assert master.ask(verb).returncode == 0
    time.sleep(4)
    lab.flag("go")
    until(lambda: old in {note.pid for note in lab.notes("done")})
    assert "had not drained" not in master.log


def test_an_apps_own_sigterm_handler_ends_its_loop(lab):
    lab.app("""
        over = []
        signal.signal(signal.SIGTERM, lambda *_: over.append(True))
        async def worker(ctx):
            note("start")
            while not over:
                await asyncio.sleep(0.01)
            await asyncio.sleep(1.5)
            note("cleaned")
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("start")
    master.signal(signal.SIGTERM)
    assert master.wait() == 0 and lab.notes("cleaned")


@pytest.mark.parametrize("failure", ["await asyncio.sleep(3); 1/0", "await asyncio.Future()"])
def test_a_successor_must_reach_its_loop(lab, failure):
    lab.app(f"""
        async def connect():
            if flag("down"):
                {failure}
        async def worker(ctx):
            await connect()
            while True:
                await asyncio.sleep(0.1)
                note("turn")
    """)
    master = lab.run("app:worker", "-n", 2, "--start-timeout", 8)
    lab.noted("turn", 40)
    old = master.pids()
    lab.flag("down")
    result = master.ask("reload")
    assert result.returncode == 1 and master.pids() == old
    assert ("ZeroDivisionError" if "1/0" in failure else "never reached a loop") in result.stderr


def test_a_clients_visit_sets_no_bar_for_a_successor(lab):
    lab.app("""
        async def echo(reader, writer):
            while True:
                writer.write(await reader.readexactly(1))
        async def worker(ctx):
            server = await asyncio.start_unix_server(echo, "echo.sock")
            note("listening")
            await server.serve_forever()
    """)
    master = lab.run("app:worker", "-n", 1, "--surge", 0, "--start-timeout", 8)
    lab.noted("listening")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(lab.dir / "echo.sock"))
        time.sleep(1.2)
        assert master.ask("reload").returncode == 0


def test_a_function_that_is_too_deep_to_read_is_waited_for(lab):
    lab.app(f"""
        async def worker(ctx):
            note("start")
            while not flag("go"):
                await asyncio.sleep(0.01)
                total = {" + ".join(["ctx.index"] * 1300)}
            note("finished")
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("start")
    master.signal(signal.SIGTERM)
    until(lambda: master.group()["state"] == "stopping")
    lab.flag("go")
    assert master.wait() == 0 and "Traceback" not in master.log and lab.notes("finished")


FAN_OUT = """
    async def handle(connection, item):
        note("began", item=item)
        await wait_for_flag("go")
        note("finished" if connection else "failed", item=item)

    async def take():
        await wait_for_flag("items")
        await asyncio.sleep(0.01)
        return time.monotonic()

    async def worker(ctx):
        connection, done = ["open"], 0
        def count(_):
            nonlocal done
            done += 1
        try:
            while True:
                item = await take()
                assert asyncio.get_running_loop().is_running()
                asyncio.create_task(handle(connection, item)).add_done_callback(count)
                await asyncio.sleep(0)
        finally:
            connection.clear()
            await asyncio.sleep(0.01)
            note("closed", done=done)
"""


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_a_loop_closes_nothing_until_the_tasks_that_it_started_are_done(lab, loop):
    lab.app(FAN_OUT)
    lab.flag("items")
    master = lab.run("app:worker", "-n", 1, "--loop", loop)
    lab.noted("began")
    master.signal(signal.SIGTERM)
    until(lambda: master.group()["state"] == "stopping")
    time.sleep(0.3)
    lab.flag("go")
    assert master.wait() == 0 and "Traceback" not in master.log
    (closed,) = lab.notes("closed")
    assert len(lab.notes("began")) == len(lab.notes("finished")) == closed.done > 0


def test_a_loop_that_is_held_for_its_tasks_still_cleans_up_at_grace(lab):
    lab.app(
        FAN_OUT.replace('wait_for_flag("go")', "asyncio.sleep(0.9) or await asyncio.Queue().get()")
    )
    lab.flag("items")
    master = lab.run("app:worker", "-n", 1, "--grace", 1)
    lab.noted("began")
    assert master.stop() == 1
    assert lab.notes("closed") and "being killed" not in master.log


def test_a_turn_that_is_ended_in_an_inner_loop_fails_the_stop(lab):
    lab.app("""
        async def worker(ctx):
            while True:
                item = await asyncio.sleep(0)
                note("taken")
                await wait_for_flag("never")
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 1)
    lab.noted("taken")
    assert master.stop() == 1 and "in wait_for_flag" in master.log


def test_a_successor_that_waits_at_its_semaphore_has_reached_its_loop(lab):
    lab.app("""
        async def worker(ctx):
            room = asyncio.Semaphore(0 if flag("busy") else 10**6)
            while True:
                await room.acquire()
                item = await asyncio.Queue().get()
    """)
    master = lab.run("app:worker", "-n", 1, "--start-timeout", 8)
    lab.flag("busy")
    assert master.ask("reload").returncode == 0


@pytest.mark.parametrize(
    "listen",
    [
        "loop.add_signal_handler(signal.SIGTERM, stop.set)",
        "signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop.set))",
    ],
)
def test_how_a_worker_ends_sets_no_bar_for_a_successor(lab, listen):
    lab.app(f"""
        async def worker(ctx):
            stop, loop = asyncio.Event(), asyncio.get_running_loop()
            {listen}
            await stop.wait()
    """)
    master = lab.run("app:worker", "-n", 1, "--start-timeout", 8)
    assert [master.ask("reload").returncode for _ in range(2)] == [0, 0]


def test_a_timeout_that_expires_round_a_held_loop_is_no_failure(lab):
    lab.app("""
        async def handle(item):
            note("began"); await asyncio.sleep(2.5); note("finished")
        async def worker(ctx):
            async with asyncio.timeout(None) as idle:
                while True:
                    item = await asyncio.sleep(0.1, "item")
                    idle.reschedule(asyncio.get_running_loop().time() + 2)
                    asyncio.create_task(handle(item))
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("began")
    assert master.stop() == 0
    assert len(lab.notes("began")) == len(lab.notes("finished")) > 0


@pytest.mark.parametrize(
    "handler",
    [
        "async for message in ws:\n                await ws.send(message)",
        "await ws.send(await ws.recv()); await ws.wait_closed()",
    ],
)
def test_a_websocket_that_merely_stays_open_holds_no_drain_up(lab, handler):
    lab.app(f"""
        from websockets.asyncio.server import unix_serve
        async def echo(ws):
            {handler}
        async def worker(ctx):
            async with unix_serve(echo, "ws.sock") as server:
                note("listening")
                await server.serve_forever()
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    lab.noted("listening")
    with unix_connect(str(lab.dir / "ws.sock")) as client:
        client.send("hello")
        assert client.recv() == "hello" and master.stop() == 0


@pytest.mark.parametrize("blocked_for", [0.9, 2], ids=["at the first look", "at the drain"])
def test_an_item_that_is_handed_straight_to_a_new_idle_task_is_in_hand(lab, blocked_for):
    lab.app(f"""
        import anyio
        pop = asyncio.sleep
        async def work(items):
            async for item in items:
                await asyncio.sleep(0.01)
                note("done")
        async def worker(ctx):
            note("start")
            inlet, outlet = anyio.create_memory_object_stream()
            async with anyio.create_task_group() as group:
                time.sleep({blocked_for})  # a look for loops is then due before that task begins
                group.start_soon(work, outlet)
                while True:
                    item = await pop(0.3, "item")
                    note("taken")
                    await inlet.send(item)
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("start")
    assert master.stop() == 0
    assert len(lab.notes("taken")) == len(lab.notes("done")) > 0
