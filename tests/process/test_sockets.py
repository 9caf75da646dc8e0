"""Listeners, `ctx.serve` and ASGI."""

import http.client
import resource
import signal
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from lab import APROC, Load, get, talk, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

ECHO = """
async def echo(reader, writer):
    try:
        while line := await reader.readline():
            writer.write(b"%d\\n" % os.getpid())
            if line != b"more\\n":
                break
    finally:
        note("closed")
async def worker(ctx):
    try:
        await ctx.serve(echo)
    finally:
        await asyncio.sleep(0.01)
        note("cleaned")
"""

API = """
from contextlib import asynccontextmanager
from fastapi import FastAPI, WebSocket

@asynccontextmanager
async def lifespan(app):
    assert not flag("broken"), "no database"
    await asyncio.sleep(0.2)
    note("up")
    yield
    note("down")

api = FastAPI(lifespan=lifespan)

@api.get("/")
async def root():
    return "ok"

@api.get("/slow")
async def slow():
    note("slow")
    await wait_for_flag("go")
    return "slow"

@api.websocket("/ws")
async def ws(socket: WebSocket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)
"""
ASGI = ("--asgi", "--bind", 0, "--uvicorn", "access_log=false")


def test_several_families_at_once_and_a_bare_port_is_loopback(lab):
    lab.app(ECHO)
    master = lab.run("app:worker", "-n", 2, "-b", 0, "-b", "[::1]:0", "-b", "unix:s.sock")
    four, six, _ = master.group()["addresses"]
    assert four.startswith("127.0.0.1:")
    assert int(talk(master.port())) in master.pids()
    assert int(talk(lab.dir / "s.sock")) in master.pids()
    with socket.create_connection(("::1", int(six.rpartition(":")[2]))) as sock:
        sock.sendall(b"\n")
        assert int(sock.recv(100)) in master.pids()
    until(lambda: master.group()["jobs"] == 3)


@pytest.mark.parametrize("words", [(), ("--daemon",), ("--reuse-port",)], ids=str)
def test_a_port_in_use_fails_the_start(lab, words):
    lab.app(ECHO)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = lab.aproc("run", "app:worker", "-b", taken.getsockname()[1], *words)
    assert result.returncode == 1 and "Address already in use" in result.stderr
    assert not lab.processes()


def test_a_silent_and_a_chatty_client_cannot_hold_a_stop(lab):
    lab.app(ECHO)
    master = lab.run("app:worker", "-n", 1, "-b", 0, "--grace", 1)
    address = ("127.0.0.1", master.port())
    with socket.create_connection(address), socket.create_connection(address) as chatty:
        until(lambda: master.group()["workers"][0]["running"] == 2)
        master.signal(signal.SIGTERM)
        with pytest.raises((ConnectionError, ValueError)):
            while True:
                chatty.sendall(b"more\n")
                int(chatty.recv(100))
        assert master.wait() == 1
    assert [note.kind for note in lab.notes()] == ["closed", "closed", "cleaned"]


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_a_unix_listener_outlives_its_workers_and_admits_no_second_instance(lab, loop):
    lab.app(
        ECHO
        + """
async def own_server(ctx):
    async def counted(reader, writer):
        async with ctx.job():
            await echo(reader, writer)
            writer.close()
    async with await asyncio.start_unix_server(counted, sock=ctx.sockets[0]):
        await idle(ctx)
"""
    )
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(lab.dir / "s.sock"))
    for target in ("app:worker", "app:own_server"):
        master = lab.run(target, "-n", 1, "-b", "./s.sock", "--max-jobs", 1, "--loop", loop)
        for _ in range(3):
            pid = int(talk(lab.dir / "s.sock"))
            until(lambda: pid not in [w["pid"] for w in master.group()["workers"]])
        (pid,) = master.pids()
        second = lab.aproc("run", target, "-b", "./s.sock", "--name", "second")
        assert second.returncode == 1 and "in use" in second.stderr
        # Its probe was a job too, and asyncio's own server drops a client that comes as it closes.
        until(lambda: pid not in [w["pid"] for w in master.group()["workers"]])
        assert talk(lab.dir / "s.sock")
        assert master.stop() == 0
        assert not list(lab.dir.glob("s.sock*"))


def test_reuse_port_spreads_connections_and_serves_those_queued_through_changes(lab):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    lab.app(ECHO)
    master = lab.run("app:worker", "-n", 4, "-b", 0, "--reuse-port")
    port = master.port()

    def dial(stack, count, line):
        socks = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)
        ]
        for sock in socks:
            sock.sendall(line)
        return socks

    with ExitStack() as stack:
        shares = Counter(sock.recv(100) for sock in dial(stack, 1000, b"more\n"))
        assert len(shares) == 4 and all(150 <= share <= 350 for share in shares.values())
        with Load(lambda: int(talk(port))):
            assert master.ask("reload").returncode == 0
    with ExitStack() as stack:
        last = master.pids()[-1]
        lab.freeze(last)
        queued = dial(stack, 100, b"\n")
        scale = lab.start("scale", 3)
        until(lambda: last not in master.pids())
        lab.thaw(last)
        assert all(int(sock.recv(100)) for sock in queued)
    assert scale.wait() == 0


def test_serve_takes_tls(lab, needs):
    needs("openssl")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout k.pem -out c.pem"
    subprocess.run(make.split(), cwd=lab.dir, capture_output=True, check=True)
    lab.app(
        ECHO
        + """
async def secure(ctx):
    import ssl
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("c.pem", "k.pem")
    await ctx.serve(echo, ssl=context)
"""
    )
    master = lab.run("app:secure", "-n", 1, "-b", 0)
    context = ssl.create_default_context(cafile=lab.dir / "c.pem")
    plain = socket.create_connection(("127.0.0.1", master.port()))
    with context.wrap_socket(plain, server_hostname="localhost") as sock:
        sock.sendall(b"\n")
        assert [int(sock.recv(100))] == master.pids()
    assert master.stop() == 0


def test_socket_activation(lab, needs):
    needs("systemd-socket-activate")
    lab.app(ECHO + "assert 'LISTEN_FDS' not in os.environ")
    passed = [f"--setenv={key}" for key in lab.variables]
    activate = ["systemd-socket-activate", "-l", lab.dir / "s.sock", *passed]
    master = lab.spawn([*activate, *APROC, "run", "app:worker", "-n", 1])
    until(lambda: "Listening" in master.log)
    assert [int(talk(lab.dir / "s.sock"))] == until(master.pids)
    for command in ("reload", "restart"):
        assert master.ask(command).returncode == 0
        assert [int(talk(lab.dir / "s.sock"))] == master.pids()
    assert master.stop() == 0
    assert (lab.dir / "s.sock").exists()


def test_lifespan_is_readiness_and_a_request_is_a_job(lab):
    lab.app(API)
    master = lab.run(
        "app:api", "-n", 2, *ASGI, "--job-timeout", 1, "--uvicorn", "server_header=false"
    )
    assert len(lab.notes("up")) == 2
    assert get(master.port()) == (200, '"ok"')
    assert get(master.port(), "/slow")[0] == 500
    assert "server:" not in talk(master.port(), b"GET / HTTP/1.0\r\n\r\n")
    until(lambda: (master.group()["jobs"], master.group()["timed_out"]) == (2, 1))
    lab.flag("broken")
    result = master.ask("reload")
    assert result.returncode == 1 and "no database" in result.stderr
    assert "uvloop" not in result.stderr and "StartError" not in result.stderr
    assert master.stop() == 0
    assert len(lab.notes("down")) == 2


@pytest.mark.parametrize("protocol", ["httptools", "h11"])
def test_a_drain_answers_with_connection_close_and_closes_websockets_properly(lab, protocol):
    lab.app(API)
    master = lab.run(
        "app:api",
        "-n",
        1,
        *ASGI,
        "--uvicorn",
        f"http={protocol}",
        "--uvicorn",
        "timeout_keep_alive=60",
    )
    port = master.port()
    with ExitStack() as stack:
        idle, busy, silent = (
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))
            for _ in range(3)
        )
        silent.connect()
        idle.request("GET", "/")
        idle.getresponse().read()
        busy.request("GET", "/slow")
        websocket = stack.enter_context(
            connect("ws://localhost/ws", sock=socket.create_connection(("127.0.0.1", port)))
        )
        websocket.send("hi")
        assert websocket.recv() == "hi"
        lab.noted("slow")
        master.signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv()
        assert closed.value.rcvd.code == 1012
        idle.request("GET", "/")
        silent.request("GET", "/")
        lab.flag("go")
        for client in (idle, busy, silent):
            response = client.getresponse()
            assert (response.status, response.getheader("connection")) == (200, "close")
            response.read()
    assert master.wait() == 0


def test_an_idle_client_is_closed_after_the_keep_alive_time(lab):
    lab.app("""
        async def web(scope, receive, send):
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
    """)
    options = ("--uvicorn", "timeout_keep_alive=1", "--uvicorn", "lifespan=off")
    port = lab.run("app:web", "--asgi", "--bind", 0, "-n", 1, *options).port()
    dates = set()
    for _ in range(3):
        began = time.monotonic()
        reply = talk(port, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert "204" in reply and time.monotonic() - began >= 1
        dates |= {line for line in reply.splitlines() if line.startswith("date:")}
    assert len(dates) > 1


def test_keep_alive_clients_see_no_error_through_reloads_and_recycling(lab):
    lab.app(API)
    master = lab.run("app:api", "-n", 2, *ASGI, "--max-jobs", 50)
    port, local = master.port(), threading.local()
    with ExitStack() as stack:

        def request():
            if not hasattr(local, "client"):
                local.client = stack.enter_context(
                    closing(http.client.HTTPConnection("127.0.0.1", port))
                )
            local.client.request("GET", "/")
            return local.client.getresponse().read()

        with Load(request) as load:
            for _ in range(2):
                assert master.ask("reload").returncode == 0
            lab.noted("down", 8)
    assert list(load.replies) == [b'"ok"']


@pytest.mark.parametrize("target", [("app:django_app",), ("app:make", "--uvicorn", "factory=true")])
def test_django_and_a_starlette_factory(lab, target):
    lab.app("""
        from django.conf import settings
        from django.core.asgi import get_asgi_application
        from django.http import HttpResponse
        from django.urls import path
        from starlette.responses import PlainTextResponse

        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x")
        urlpatterns = [path("", lambda request: HttpResponse("hello"))]
        django_app = get_asgi_application()

        def make():
            from starlette.applications import Starlette
            from starlette.routing import Route
            return Starlette(routes=[Route("/", lambda request: PlainTextResponse("hello"))])
    """)
    master = lab.run(*target, "-n", 1, *ASGI)
    assert get(master.port()) == (200, "hello")
    assert master.stop() == 0


@pytest.mark.parametrize("words", [(), ("--job-timeout", 60)], ids=["untimed", "timed"])
def test_requests_count_alike_and_a_long_one_with_no_timeout_is_logged(lab, words):
    lab.app(f"""{API}
aproc._child.worker.jobs.LONG_JOB = aproc._child.worker.process._CHECK_INTERVAL = 0

@api.get("/broken")
async def broken():
    raise KeyError
""")
    master = lab.run("app:api", "-n", 1, *ASGI, "--max-jobs", 3, *words)
    port, (pid,) = master.port(), master.pids()
    assert get(port, "/broken")[0] == 500
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(get, port, "/slow")
        lab.noted("slow")
        assert master.group()["workers"][0]["running"] == 1
        until(lambda: words or "has been open" in master.log)
        lab.flag("go")
    assert slow.result() == (200, '"slow"') and master.pids() == [pid]
    get(port)
    until(lambda: pid not in master.pids())
    assert (master.group()["jobs"], master.group()["failed"]) == (2, 1)
    assert ("has been open" in master.log) == (not words)
