"""What web apps expect of a server: streams that end, proxies, logs, metrics and permissions."""

import http.client
import json
import os
import signal
import ssl
import stat
import time

import psutil
import pytest
from lab import get, kill, talk, until

EVENTS = """
    from contextlib import asynccontextmanager
    from sse_starlette import EventSourceResponse
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse, StreamingResponse
    from starlette.routing import Route

    async def ticks():
        try:
            while True:
                yield "tick"
                await asyncio.sleep(0.2)
        finally:
            note("closed")

    async def result():
        yield "begun, "
        await wait_for_flag("go")
        yield "done"

    async def save():
        await wait_for_flag("go")
        note("saved")

    async def hang(request):
        note("hang")
        await asyncio.Future()

    @asynccontextmanager
    async def lifespan(app):
        yield
        await asyncio.sleep(0.3)
        note("cleaned")

    app = Starlette(lifespan=lifespan, routes=[
        Route("/sse", lambda request: EventSourceResponse(ticks())),
        Route("/plain", lambda request: StreamingResponse(ticks(), media_type="text/event-stream")),
        Route("/result", lambda request: StreamingResponse(result(), media_type="text/event-stream")),
        Route("/hang", hang),
        Route("/after", lambda request: StreamingResponse(iter("a"), media_type="text/event-stream", background=save)),
        Route("/500", lambda request: JSONResponse(0, 500)),
        Route("/", lambda request: JSONResponse([request.url.scheme, request.client and request.client.host])),
    ])
"""
ASGI = ("app:app", "--asgi", "-n", 1)


@pytest.fixture(autouse=True)
def app(lab):
    lab.app(EVENTS)


@pytest.mark.parametrize(("path", "grace"), [("/sse", "10m"), ("/plain", "10s")])
def test_an_event_stream_ends_at_a_drain(lab, path, grace):
    master = lab.run(*ASGI, "-b", 0, "--grace", grace, "--uvicorn", "timeout_keep_alive=200")
    connection = http.client.HTTPConnection("127.0.0.1", master.port(), timeout=30)
    connection.request("GET", path)
    response = connection.getresponse()
    assert b"tick" in response.read1() and master.stop() == 0
    response.read()
    connection.close()
    assert lab.notes("cleaned") and "Traceback" not in master.log


def test_an_event_stream_that_is_working_towards_a_result_has_time_to_bring_it(lab):
    master = lab.run(*ASGI, "-b", 0, "--grace", "10m")
    connection = http.client.HTTPConnection("127.0.0.1", master.port(), timeout=30)
    connection.request("GET", "/result")
    response = connection.getresponse()
    assert master.ask("reload").returncode == 0
    lab.flag("go")
    assert response.read() == b"begun, done"
    connection.close()


def test_work_that_follows_an_event_stream_is_left_to_finish(lab):
    master = lab.run(*ASGI, "-b", 0)
    assert get(master.port(), "/after") == (200, "a")
    stop = lab.start("stop")
    until(lambda: master.status()["state"] == "stopping")
    lab.flag("go")
    assert stop.wait() == 0 and lab.notes("saved")


def test_the_lifespan_ends_even_after_grace(lab):
    master = lab.run(*ASGI, "-b", 0, "--grace", 0.2)
    connection = http.client.HTTPConnection("127.0.0.1", master.port())
    connection.request("GET", "/hang")
    lab.noted("hang")
    assert master.stop() == 1 and lab.notes("cleaned")
    connection.close()


def test_a_proxy_on_a_unix_socket_is_trusted_as_on_loopback(lab):
    lab.run(*ASGI, "-b", "unix:app.sock")
    headers = "Host: h\r\nX-Forwarded-Proto: https\r\nX-Forwarded-For: 10.0.0.1, 192.0.2.7"
    assert '["https","192.0.2.7"]' in talk(
        lab.dir / "app.sock", f"GET / HTTP/1.0\r\n{headers}\r\n\r\n".encode()
    )


def test_a_500_is_a_failed_job_and_json_covers_uvicorn(lab):
    master = lab.run(*ASGI, "-b", 0, "--log-format", "json")
    assert (get(master.port(), "/500")[0], get(master.port())[0]) == (500, 200)
    until(lambda: (master.group()["jobs"], master.group()["failed"]) == (1, 1))
    assert master.stop() == 0
    assert any("GET /500" in json.loads(line)["message"] for line in master.log.splitlines())


def test_live_gauges_count_only_live_workers(lab):
    from prometheus_client import CollectorRegistry, multiprocess

    lab.app("import prometheus_client as p; p.Gauge('up', '', multiprocess_mode='livesum').set(1)")
    (folder := lab.dir / "metrics").mkdir()
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(folder))

    def total():
        try:
            return registry.get_sample_value("up")
        except FileNotFoundError:
            return None

    master = lab.run("app:idle", "-n", 2, "--env", f"PROMETHEUS_MULTIPROC_DIR={folder}")
    assert master.ask("reload").returncode == master.ask("reload").returncode == 0
    kill(master.pids()[0])
    lab.noted("start", 7)
    until(lambda: total() == 2)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o666), (0o027, 0o660), (0o077, 0o600)])
def test_a_unix_socket_heeds_a_strict_umask(lab, umask, mode):
    lab.run(*ASGI, "-b", "unix:app.sock", umask=umask)
    assert stat.S_IMODE((lab.dir / "app.sock").stat().st_mode) == mode


@pytest.mark.skipif(os.geteuid(), reason="only root can change user")
def test_another_user_has_a_key_that_only_root_reads_and_its_own_stdout(lab, needs):
    needs("openssl")
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
    lab.execute(words.split(), umask=0o077)
    lab.write("app.py", """
        async def app(scope, receive, send):
            with open("/dev/stdout", "w") as stdout:
                print("by its name", file=stdout)
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
    """)  # fmt: skip
    options = (
        "--uvicorn",
        "ssl_keyfile=key",
        "--uvicorn",
        "ssl_certfile=cert",
        "--uvicorn",
        "lifespan=off",
    )
    master = lab.run(*ASGI, "-b", 0, "--user", 65534, *options)
    context = ssl.create_default_context(cafile=lab.dir / "cert")
    connection = http.client.HTTPSConnection("localhost", master.port(), context=context)
    connection.request("GET", "/")
    assert connection.getresponse().status == 204
    connection.close()
    until(lambda: "by its name" in master.log)
    assert (
        "cannot read gone"
        in lab.aproc("check", *ASGI, "-b", 0, "--uvicorn", "ssl_certfile=gone").stderr
    )


def test_a_task_that_a_request_leaves_behind_ends_before_the_lifespan(lab):
    lab.app("""
        import contextlib, fastapi
        async def for_ever():
            await asyncio.Queue().get()
        async def refresh():
            while True:
                await asyncio.sleep(0.01)
        async def mail():
            await asyncio.sleep(0)
            await wait_for_flag("go")
            note("sent")
        @contextlib.asynccontextmanager
        async def lifespan(app):
            task = asyncio.create_task(for_ever())
            yield
            note("shut down")
        app, tasks = fastapi.FastAPI(lifespan=lifespan), []
        @app.get("/")
        async def home():
            tasks.extend(map(asyncio.create_task, [refresh(), mail()]))
    """)
    master = lab.run("app:app", "--asgi", "-b", 0, "-n", 1, "--grace", "10m")
    assert get(master.port())[0] == 200
    master.signal(signal.SIGTERM)
    until(lambda: master.group()["state"] == "stopping")
    time.sleep(0.3)
    lab.flag("go")
    assert master.wait() == 0 and [note.kind for note in lab.notes()] == ["sent", "shut down"]


CONSUMING_SITE = """
    from contextlib import asynccontextmanager
    from starlette.applications import Starlette

    async def pop():
        await asyncio.sleep(600 * flag("go"))
        return "an item"

    async def consume():
        while True:
            item = await pop()
            note("taken", item=item)
            await {work}
            note("done")

    async def tick():
        while True:
            await asyncio.sleep(0)
            await asyncio.sleep(60)
            print("a minute has passed")

    async def refresh():
        while True:
            await asyncio.gather()
            await asyncio.Queue().get()

    @asynccontextmanager
    async def lifespan(app):
        tasks = [asyncio.create_task(each()) for each in (consume, tick, refresh)]
        yield
        for task in tasks:
            task.cancel()
        note("cleaned")

    app = Starlette(lifespan=lifespan)
"""


def test_a_loop_that_the_lifespan_started_is_the_lifespans_to_stop(lab):
    lab.app(CONSUMING_SITE.format(work="asyncio.Future()"))
    master = lab.run(*ASGI, "-b", 0, "--grace", "10m")
    lab.noted("taken")
    assert master.stop() == 0 and "WARNING" not in master.log
    assert [note.kind for note in lab.notes()] == ["taken", "cleaned"]


def test_a_lifespan_that_keeps_starting_tasks_holds_up_no_deploy_and_fails_no_stop(lab):
    handler = "    async def handle(item):\n        await asyncio.sleep(0.05)\n"
    lab.app(CONSUMING_SITE.format(work="asyncio.gather(handle(item), handle(item))") + handler)
    master = lab.run(*ASGI, "-b", 0, "--grace", 6)
    (old,) = master.pids()
    assert master.ask("reload").returncode == 0
    until(lambda: not psutil.pid_exists(old))
    assert master.stop() == 0 and len(lab.notes("cleaned")) == 2


LEAVING_SITE = """
    import fastapi
    app, tasks = fastapi.FastAPI(), []
    subprocess.Popen(["sleep", "600"])

    async def mail():
        for _ in range(10_000):
            await asyncio.sleep(0 if flag("go") else 0.05)
        note("sent")

    async def pump(queue):
        while tasks:
            item = await queue.get()
            await queue.put(item)

    async def hub():
        await pump(asyncio.Queue())

    async def poll():
        while True:
            await asyncio.sleep(0.1)

    async def pollers():
        both = [asyncio.create_task(poll()) for _ in range(2)]
        await asyncio.gather(*both)

    async def step():
        await asyncio.sleep(0 if flag("go") else 0.05)

    async def in_steps():
        for _ in range(1000):
            await asyncio.gather(step(), step())
        note("sent")

    async def crunch():
        await wait_for_flag("go")
        time.sleep(0.03)  # so that the drain's next look is due as this ends

    async def after_a_child():
        await asyncio.gather(crunch())
        await asyncio.sleep(0.1)
        note("sent")

    @app.get("/task/{name}")
    async def task(name):
        tasks.append(asyncio.create_task(globals()[name]()))

    @app.get("/process")
    def process():
        subprocess.Popen("sleep 1; touch converted", shell=True)
"""


@pytest.mark.parametrize("task", ["mail", "in_steps", "after_a_child"])
def test_a_reload_waits_past_grace_for_a_task_that_a_request_left(lab, task):
    lab.app(LEAVING_SITE)
    master = lab.run(*ASGI, "-b", 0, "--grace", 3)
    assert get(master.port(), f"/task/{task}")[0] == 200
    assert master.ask("reload").returncode == 0
    until(lambda: "has work in hand" in master.log)
    lab.flag("go")
    assert lab.noted("sent")


def test_a_stop_that_cuts_off_such_a_task_says_so(lab):
    lab.app(LEAVING_SITE)
    master = lab.run(*ASGI, "-b", 0, "--grace", 4)
    assert get(master.port(), "/task/mail")[0] == 200
    assert master.stop() == 1 and "work in hand at" in master.log


@pytest.mark.parametrize("task", ["hub", "pollers"])
def test_an_idle_loop_that_a_request_left_holds_up_no_deploy_and_fails_no_stop(lab, task):
    lab.app(LEAVING_SITE)
    master = lab.run(*ASGI, "-b", 0, "--grace", 6)
    (old,) = master.pids()
    assert get(master.port(), f"/task/{task}")[0] == 200
    assert master.ask("reload").returncode == 0
    until(lambda: not psutil.pid_exists(old))
    assert get(master.port(), f"/task/{task}")[0] == 200
    assert master.stop() == 0


def test_a_subprocess_that_a_request_left_is_waited_for_and_the_imports_is_not(lab):
    lab.app(LEAVING_SITE)
    master = lab.run(*ASGI, "-b", 0, "--grace", "10m")
    assert get(master.port(), "/process")[0] == 200
    assert master.stop() == 0 and (lab.dir / "converted").exists()
