"""Each private name of CPython and of uvicorn that aproc uses. A failure here means it changed."""

import ast
import asyncio
import contextlib
import socket
import subprocess
import sys
import textwrap
import zipfile
from types import SimpleNamespace

import anyio
import pytest
import uvloop
from lab import ROOT

from aproc._child.compat import cpython, tasks
from aproc._child.compat.uvicorn import (
    Config,
    Engine,
    end_by_closing,
    has_a_whole_request,
    mark_disconnected,
    stays_open,
)
from aproc._child.drain.driver import Driver

DOCUMENTED = ("os._exit", "sys._current_frames", "sys._getframe", "sys._xoptions")


def protocol_factory(engine, app):
    class Mixin:
        def __init__(self, own, *args):
            super().__init__(*args)

    make = engine.protocol_maker(Mixin, lambda protocol, *args: app(*args), is_wsgi=False)
    return lambda: make(None)


def printed_by(script):
    source = "from aproc._child.compat import cpython\n" + textwrap.dedent(script)
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert not result.stderr
    return result.stdout.split()


def test_no_private_name_of_a_library_is_used_outside_compat():
    found = []
    for path in set(ROOT.glob("aproc/**/*.py")) - set(ROOT.glob("aproc/_child/compat/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
        names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        names = [name for name in names if name.partition(".")[0] in modules and "(" not in name]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("aproc"):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        private = [n for n in names if "._" in n.replace(".__", ".") or n.startswith("uvicorn")]
        found += [f"{path.name}: {name}" for name in private if not name.startswith(DOCUMENTED)]
    assert not found


async def test_the_running_loop_can_be_put_aside():
    loop = asyncio.get_running_loop()
    cpython.set_running_loop(None)
    try:
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
    finally:
        cpython.set_running_loop(loop)
    assert asyncio.get_running_loop() is loop


def test_threads_are_joined_and_exit_hooks_run_on_request():
    assert printed_by("""
        import atexit, os, threading
        atexit.register(print, "hook", flush=True)
        threading.Timer(0.05, print, ["thread"]).start()
        cpython.join_threads()
        cpython.run_exit_hooks()
        os._exit(0)
    """) == ["thread", "hook"]


def test_finalizers_made_so_far_can_be_disowned():
    assert printed_by("""
        import weakref
        old = weakref.finalize(print, print, "old")
        cpython.disown_finalizers()
        new = weakref.finalize(print, print, "new")
    """) == ["new"]


@pytest.mark.parametrize("ws", ["auto", "websockets"])
@pytest.mark.filterwarnings("ignore")
async def test_an_engine_serves_a_lifespan_a_request_and_a_websocket(ws):
    from websockets.asyncio.client import connect

    heard, release = [], asyncio.Event()

    async def app(scope, receive, send):
        heard.append(scope["type"])
        if scope["type"] == "lifespan":
            for _ in range(2):
                await send({"type": (await receive())["type"] + ".complete"})
        elif scope["type"] == "http":
            assert len(engine.requests) == 1
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
        else:
            await receive()
            assert not list(engine.open_websockets())
            await send({"type": "websocket.accept"})
            await release.wait()

    config = Config(app, ws=ws, log_config=None)
    config.load()
    engine = Engine(config, config.loaded_app)
    assert await engine.start_up()
    await engine.tick()
    async with await asyncio.get_running_loop().create_server(
        protocol_factory(engine, app), "127.0.0.1"
    ) as server:
        host, port = server.sockets[0].getsockname()
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b"\r\ndate:" in await reader.readuntil(b"\r\n\r\n")
        engine.close_gently(*engine.connections)
        assert await reader.read() == b""
        writer.close()
        async with connect("ws://localhost", sock=socket.create_connection((host, port))) as client:
            engine.close_gently(*engine.open_websockets())
            await client.wait_closed()
            assert client.protocol.close_code == 1012
            release.set()
    await engine.shut_down()
    assert heard == ["lifespan", "http", "websocket"]


def test_imports_can_be_watched_as_they_run():
    assert printed_by("""
        import json
        def load(spec, load):
            print(spec.name)
            return load(spec)
        with cpython.around_each_load(load):
            import colorsys, json
        import netrc
    """) == ["colorsys"]


def test_a_zip_archive_can_be_opened_from_elsewhere(tmp_path):
    for name in ("named", "given"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("packed.py", f"print({name!r})")
    assert printed_by(f"""
        import sys
        cpython.open_archives_with(lambda _: open({str(tmp_path / "given")!r}, "rb"))
        sys.path.append({str(tmp_path / "named")!r})
        import packed
    """) == ["given"]


def test_the_interpreter_can_be_made_to_let_go_of_the_names_it_looked_up():
    name = "".join(["never", "seen"])
    assert not hasattr(Engine, name)
    held = sys.getrefcount(name)
    cpython.forget_lookups()
    assert sys.getrefcount(name) < held


def test_tracebacks_can_be_given_their_lines():
    assert printed_by("""
        import linecache, traceback
        cpython.supply_lines(lambda path: ["supplied\\n"] if path == "gone.py" else None)
        try:
            exec(compile("1 / 0", "gone.py", "exec"))
        except ZeroDivisionError as error:
            print(traceback.extract_tb(error.__traceback__)[-1].line)
    """) == ["supplied"]


async def test_a_suspended_task_can_be_seen_into():
    async def items():
        await asyncio.Future()
        yield

    async def take():
        async for _ in items():
            pass

    async def outer():
        await take()

    task = asyncio.create_task(outer())
    await asyncio.sleep(0.01)
    frames = {frame.f_code.co_name: frame for frame, _ in tasks.chain(task)}
    assert list(frames) == ["outer", "take", "items"]
    assert tasks.suspension(frames["take"].f_code, frames["take"].f_lasti)[2] is tasks.How.NEXT
    assert not tasks.awaited_by(task)
    assert not tasks.is_about_to_run(task)
    task.cancel()
    await asyncio.wait([task])


async def test_a_tasks_cancellation_and_its_result_can_be_held_back():
    heard, callers = [], {asyncio.current_task()}
    task = asyncio.create_task(asyncio.sleep(60))
    task.add_done_callback(heard.append)
    release = tasks.withhold_result(task)
    tasks.defer_cancel(task, by=callers)
    assert task.cancel() and not task.cancelling()
    callers.clear()
    task.cancel()
    await asyncio.wait([task])
    assert not heard
    release()
    await asyncio.sleep(0)
    assert heard == [task]


def test_a_loop_can_be_run_from_inside_a_step_that_is_taken_between_its_runs():
    async def held():
        driver.set_aside(task := asyncio.current_task())
        await asyncio.sleep(0)
        driver.hold(other := loop.create_task(asyncio.sleep(0.01, "went on")))
        return other.result(), asyncio.current_task() is task, loop.is_running()

    with contextlib.closing(uvloop.new_event_loop()) as loop:
        driver = Driver(loop)
        assert driver.run(held()) == ("went on", True, True)


@pytest.mark.parametrize("new_loop", [uvloop.new_event_loop, asyncio.new_event_loop])
def test_a_task_that_wakes_just_as_another_is_let_go_takes_its_step(new_loop):
    async def waker():
        driver.set_aside(asyncio.current_task())
        return await moment

    async def held():
        driver.set_aside(asyncio.current_task())
        await asyncio.sleep(0)
        loop.call_later(0.01, moment.set_result, "woke")
        driver.hold(moment)

    async def main():
        other = loop.create_task(waker())
        await loop.create_task(held())
        await asyncio.wait([other], timeout=20)
        return other.done() and other.result()

    with contextlib.closing(new_loop()) as loop:
        driver, moment = Driver(loop), loop.create_future()
        assert driver.run(main()) == "woke"


async def test_a_request_can_be_told_that_its_client_has_left():
    async def app(scope, receive, send):
        await receive()
        mark_disconnected(send)
        heard.append((await receive())["type"])

    heard = []
    protocol, _ = connected(app)
    protocol.data_received(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
    await asyncio.gather(*protocol.tasks)
    assert heard == ["http.disconnect"]


async def test_a_response_can_be_sent_with_no_framing():
    async def app(scope, receive, send):
        for event in (
            {"type": "http.response.start", "status": 200},
            {"type": "http.response.body", "body": b"~"},
        ):
            end_by_closing(send, len(event.get("body", b"")))
            await send(event)

    protocol, writes = connected(app)
    protocol.data_received(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
    await asyncio.gather(*protocol.tasks)
    assert b"".join(writes) == b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n~"


@pytest.mark.parametrize(
    ("text", "is_last"),
    [
        (b"GET / HTTP/1.0\r\n\r\n", True),
        (b"GET / HTTP/1.0\r\n", False),
        (b"PUT / HTTP/1.0\r\nContent-Length: 1\r\n\r\n", False),
        (b"GET / HTTP/1.1\r\nHost: h\r\n\r\n", False),
    ],
)
async def test_a_connections_last_request_is_known(text, is_last):
    async def app(scope, receive, send):
        pass

    protocol, writes = connected(app)
    protocol.data_received(text)
    assert (has_a_whole_request(protocol) and not stays_open(protocol)) is is_last and not writes
    await asyncio.gather(*protocol.tasks)


def connected(app):
    """A protocol of uvicorn's, and what it writes."""
    config = Config(app, lifespan="off", log_config=None)
    config.load()
    protocol, writes = protocol_factory(Engine(config, app), app)(), []
    idle = dict.fromkeys(
        ("is_closing", "close", "get_extra_info", "resume_reading"), lambda *_: None
    )
    idle["get_write_buffer_size"] = int
    protocol.connection_made(SimpleNamespace(write=writes.append, **idle))
    return protocol, writes


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work, name="child")


async def in_anyios_group(work):
    async with anyio.create_task_group() as group:
        group.start_soon(asyncio.wait_for, work, None, name="child")


async def by_name(work):
    await asyncio.create_task(work, name="child")


async def gathered(work):
    await asyncio.gather(asyncio.create_task(work, name="child"))


async def waited_for(work):
    await asyncio.wait([asyncio.create_task(work, name="child")])


@pytest.mark.parametrize("way", [in_a_group, in_anyios_group, by_name, gathered, waited_for])
async def test_the_tasks_that_a_task_waits_for_are_known(way):
    parent = asyncio.create_task(way((over := asyncio.Event()).wait()))
    await asyncio.sleep(0)
    assert [each.get_name() for each in tasks.awaited_by(parent)] == ["child"]
    over.set()
    await parent
    assert not tasks.awaited_by(parent)


async def test_the_first_task_to_wake_is_heard_of_once():
    event, heard = asyncio.Event(), []
    waiting = [asyncio.create_task(event.wait()) for _ in range(3)]
    await asyncio.sleep(0)
    tasks.when_any_wakes(waiting, lambda: heard.append("woke"))
    await asyncio.sleep(0)
    assert not heard
    event.set()
    await asyncio.wait(waiting)
    assert heard == ["woke"]
