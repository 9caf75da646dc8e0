"""WSGI apps: PEP 3333 under wsgiref's validator, threads, limits, and real Flask and Django."""

import hashlib
import http.client
import json
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest
from lab import Load, alive, get, talk, until

APP = """
    import hashlib
    from wsgiref.validate import validator

    TEXT = [("Content-Type", "text/plain")]

    def forever():
        try:
            while True:
                note("block")
                yield bytes(2**20)
        finally:
            note("closed")

    def drip():
        yield b"first"
        while not flag("go"):
            time.sleep(0.01)
        yield b"second"

    def late(start):
        yield b"begun"
        start("500 No", TEXT, (ValueError, ValueError("too late"), None))

    def raw(environ, start):
        path = environ["PATH_INFO"]
        if path == "/raise":
            raise SystemExit("no")
        write = start("500 No" if path == "/500" else "200 OK", [*TEXT, *[("Content-Length", "2")] * (path == "/short")])
        if path == "/write":
            write(b"a"), write(b"b")
            return [b"c"]
        if path == "/again":
            start("503 No", TEXT, (ValueError, ValueError(), None))
        if path == "/hash":
            digest = hashlib.sha1()
            note("reading")
            try:
                while part := environ["wsgi.input"].read(50_000):
                    digest.update(part)
            except OSError:
                note("cut")
                raise
            return [digest.hexdigest().encode()]
        if path == "/hang" or environ["QUERY_STRING"] == "hang":
            note("hang")
            while not flag("go"):  # stuck here
                time.sleep(0.01)
        if path == "/large":
            return [open("blob", "rb").read()]
        if path == "/file":
            return environ["wsgi.file_wrapper"](open("blob", "rb"))
        if path.startswith("/env"):
            return [json.dumps({k: v for k, v in environ.items() if type(v) is str}).encode()]
        special = {"/forever": forever, "/drip": drip, "/late": lambda: late(start)}
        return special[path]() if path in special else [str(os.getpid()).encode()]

    app = validator(raw)
"""


@pytest.fixture
def serve(lab):
    lab.app(APP)

    def start(*words, target="app:app", count=1):
        master = lab.run(target, "--wsgi", "-b", 0, "-n", count, *words)
        return master, master.port()

    return start


def request(port, path, body=None, method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=40)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def begin(port, text):
    client = socket.create_connection(("127.0.0.1", port), timeout=40)
    client.sendall(text.encode())
    return client


def suspended(master):
    """Its worker, which will find the requests whole when it takes their connections."""
    (worker := psutil.Process(master.pids()[0])).suspend()
    until(lambda: worker.status() == psutil.STATUS_STOPPED)
    return worker


def test_the_environ_is_as_the_pep_says(serve):
    master, port = serve("--env", "SCRIPT_NAME=/site")
    lines = (
        "X-A: 1\r\nX-A: 2\r\nX_A: forged\r\nCookie: a=1\r\nCookie: b=2\r\nX-Forwarded-Proto: https"
    )
    reply = talk(
        port,
        f"GET /site/env/%C3%A9%2F?a=%20 HTTP/1.1\r\nHost: h\r\n{lines}\r\nConnection: close\r\n\r\n".encode(),
    )
    environ = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    assert environ["PATH_INFO"].encode("latin-1").decode() == "/env/é/"
    wanted = {"SCRIPT_NAME": "/site", "QUERY_STRING": "a=%20", "HTTP_X_A": "1,2"}
    wanted |= {"HTTP_COOKIE": "a=1; b=2", "wsgi.url_scheme": "https", "SERVER_PORT": str(port)}
    assert wanted.items() <= environ.items()
    assert master.stop() == 0 and "Warning" not in master.log


def test_write_exc_info_lengths_and_files(lab, serve):
    (lab.dir / "blob").write_bytes(blob := bytes(range(256)) * 20_000)
    master, port = serve()
    assert get(port, "/write") == (200, "abc") and get(port, "/again")[0] == 503
    assert len(get(port, "/short")[1]) == 2 and request(port, "/", method="HEAD") == (200, b"")
    assert request(port, "/file", method="GET") == (200, blob)
    with pytest.raises(http.client.IncompleteRead):
        get(port, "/late")
    assert get(port, "/raise")[0] == get(port, "/500")[0] == 500
    until(lambda: (master.group()["jobs"], master.group()["failed"]) == (4, 4))
    assert master.group()["restarts"] == 0 and master.stop() == 0
    assert "too late" in master.log and "AssertionError" not in master.log


def test_a_block_is_sent_before_the_next_is_made(lab, serve):
    with begin(serve()[1], "GET /drip HTTP/1.0\r\n\r\n") as client, client.makefile("rb") as reply:
        until(lambda: b"first" in reply.read1())
        lab.flag("go")
        assert b"second" in reply.read()


def test_a_response_waits_for_its_client_and_is_closed_when_that_leaves(lab, serve):
    master, port = serve()
    with begin(port, "GET /forever HTTP/1.1\r\nHost: h\r\n\r\n"):
        lab.noted("block", 3)
        time.sleep(1)
        assert len(lab.notes("block")) < 20
    assert lab.noted("closed") and get(port)[0] == 200 and "Traceback" not in master.log


@pytest.mark.parametrize("size", [0, 10, 2**20, 200 * 2**20])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_arrives_whole_in_bounded_memory(serve, size, chunked):
    master, port = serve()
    body = bytes(range(256)) * (size // 256) + bytes(size % 256)
    found = request(port, "/hash", iter([body[:5], body[5:]]) if chunked else body)
    assert found == (200, hashlib.sha1(body).hexdigest().encode())
    with open(f"/proc/{master.pids()[0]}/status") as status:
        assert int(status.read().split("VmHWM:")[1].split()[0]) < 100_000


def test_a_client_that_leaves_in_an_upload_is_an_error_in_the_app(lab, serve):
    port = serve()[1]
    with begin(port, "POST /hash HTTP/1.1\r\nHost: h\r\nContent-Length: 9000000\r\n\r\n") as client:
        client.sendall(bytes(2_000_000))
        lab.noted("reading")
    assert lab.noted("cut") and get(port)[0] == 200


def test_slow_clients_hold_no_thread(serve):
    port = serve()[1]
    silent, slow = "GET / HT", "POST /hash HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nabc"
    with begin(port, silent), begin(port, slow), begin(port, ""):
        assert get(port)[0] == 200


def test_a_worker_with_no_free_thread_takes_no_connection(lab, serve):
    _, port = serve(count=2)
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(get, port, "/hang")
        (busy,) = lab.noted("hang")
        others = {get(port)[1] for _ in range(50)}
        lab.flag("go")
        assert hanging.result()[0] == 200 and len(others - {str(busy.pid)}) == len(others) == 1


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
@pytest.mark.parametrize("parser", ["httptools", "h11"])
def test_requests_that_came_before_their_connections_were_taken(lab, serve, loop, parser):
    (lab.dir / "blob").write_bytes(blob := bytes(range(256)) * 40_000)
    master, port = serve("--loop", loop, "--uvicorn", f"http={parser}", target="app:raw")
    assert get(port)[0] == 200
    worker = psutil.Process(master.pids()[0])
    descriptors = worker.num_fds()
    head = "{} HTTP/1.1\r\nHost: h\r\n".format
    last, post = "Connection: close\r\n\r\n", head("POST /hash") + "Content-Length: 4\r\n"
    texts = {
        "small": "GET /env HTTP/1.0\r\n\r\n",
        "head": head("HEAD /") + last,
        "large": "GET /large HTTP/1.0\r\n\r\n",
        "stream": "GET /file HTTP/1.0\r\n\r\n",
        "proxied": "GET /late HTTP/1.0\r\n" + last,
        "whole": post + last + "abcd",
        "half": post + last + "ab",
        "pipelined": head("GET /") + "\r\n" + head("GET /500") + last,
        "nonsense": "\0\r\n\r\n",
        "reset": head("GET /") + "\r\n",
        "reset too": head("GET /forever") + last,
        "reset again": head("GET /") + last,
    }
    with ExitStack() as stack:
        stack.enter_context(begin(port, "GET /hang HTTP/1.0\r\n\r\n"))
        lab.noted("hang")
        clients = {name: stack.enter_context(begin(port, text)) for name, text in texts.items()}
        for name in [name for name in clients if "reset" in name]:
            clients[name].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            clients.pop(name).close()
        lab.flag("go")
        replies = {}
        for name, client in clients.items():
            if name == "half":
                client.sendall(b"cd")
            replies[name] = b"".join(iter(partial(client.recv, 1 << 20), b""))
        own_port = clients["small"].getsockname()[1]
    bodies = {name: reply.partition(b"\r\n\r\n")[2] for name, reply in replies.items()}
    wanted = {"REMOTE_ADDR": "127.0.0.1", "REMOTE_PORT": str(own_port), "SERVER_PORT": str(port)}
    assert wanted.items() <= json.loads(bodies["small"]).items()
    assert replies["head"].startswith(b"HTTP/1.1 200") and not bodies["head"]
    assert bodies["large"] == bodies["stream"] == blob
    # With no last chunk, the cut shows. h11 sends none to HTTP/1.0.
    assert bodies["proxied"] == (b"begun" if parser == "h11" else b"5\r\nbegun\r\n")
    assert bodies["whole"] == bodies["half"] == hashlib.sha1(b"abcd").hexdigest().encode()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies["pipelined"]) == [b"200", b"500"]
    assert replies["nonsense"].startswith(b"HTTP/1.1 400")
    until(lambda: worker.num_fds() <= descriptors)
    assert master.stop() == 0 and master.log.count("Traceback") == 1 and "grace" not in master.log


@pytest.mark.parametrize("size", [0, 30_000])
def test_a_request_that_is_about_to_begin_has_taken_its_thread(lab, serve, size):
    master, port = serve()
    text = f"POST /hang HTTP/1.0\r\nContent-Length: {size}\r\n\r\n" + "x" * size
    worker = suspended(master)
    with begin(port, text) as first, begin(port, text), begin(port, text):
        worker.resume()
        lab.noted("hang")
        time.sleep(0.2)
        taken = [each.raddr for each in worker.net_connections() if each.status == "ESTABLISHED"]
        lab.flag("go")
        assert taken == [first.getsockname()]


def test_a_stray_line_end_cuts_no_response_short(lab, serve):
    (lab.dir / "blob").write_bytes(blob := bytes(600_000))
    master, port = serve(target="app:raw")
    worker = suspended(master)
    with begin(port, "GET /large?hang HTTP/1.0\r\n\r\n") as client, client.makefile("rb") as reply:
        worker.resume()
        lab.noted("hang")
        client.sendall(b"\r\n")
        lab.flag("go")
        until(lambda: master.group()["jobs"] == 1)
        assert reply.read().endswith(b"\r\n\r\n" + blob)


def test_threads_run_requests_side_by_side_and_a_stop_waits_for_them(lab, serve):
    master, port = serve("--threads", 3)
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(get, port, "/hang") for _ in range(4)]
        lab.noted("hang", 3)
        stop = lab.start("stop")
        until(lambda: master.status()["state"] == "stopping")
        assert len(lab.notes("hang")) == 3
        lab.flag("go")
        assert [reply.result()[0] for reply in replies] == [200] * 4 and stop.wait() == 0


@pytest.mark.parametrize("limit", ["job_timeout", "stall_timeout"])
def test_a_stuck_request_is_shown_and_its_worker_replaced(lab, serve, limit):
    master, port = serve("--" + limit.replace("_", "-"), 2)
    (old,) = master.pids()
    with Load(lambda: get(port)[0]) as load:
        assert get(port, "/hang")[0] == 504
        until(lambda: not alive(old))
    assert set(load.replies) == {200} and master.group()["timed_out"] == 1
    assert master.stop() == 0
    assert f"({limit})" in master.log and "in raw" in master.log and "was killed" not in master.log


def test_no_request_fails_through_reloads_and_recycling(serve):
    master, port = serve("--max-jobs", 200, "--threads", 2, "--ready-check", "/", count=2)
    with Load(lambda: get(port)) as load:
        for verb in ("reload", "restart", "reload"):
            assert master.ask(verb).returncode == 0
    assert {status for status, _ in load.replies} == {200} and len(load.replies) > 6


def test_flask_from_a_factory_and_the_flag_that_it_needs(lab):
    lab.app("""
        import flask
        def create_app(greeting, times=1):
            app = flask.Flask(__name__)
            app.add_url_rule("/", "home", lambda: greeting * times)
            return app
        async def asgi(scope, receive, send): ...
    """)
    target = "app:create_app('a:b', times=2)"
    assert "looks like a WSGI app; add --wsgi" in lab.aproc("run", target, "-b", 0).stderr
    assert "use --wsgi" in lab.aproc("run", target, "--asgi", "-b", 0).stderr
    assert "use --asgi" in lab.aproc("run", "app:asgi", "--wsgi", "-b", 0).stderr
    assert "only literals" in lab.aproc("run", "app:create_app(os.sep)", "--wsgi").stderr
    master = lab.run(target, "--wsgi", "-b", 0, env={"WEB_CONCURRENCY": "3"})
    assert get(master.port("create_app")) == (200, "a:ba:b") and len(master.pids()) == 3
    for pid in master.pids():  # an older libuv has the kernel run a thread of its own
        names = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/comm")]
        assert 1 <= sum(not name.startswith("iou-") for name in names) <= 2


def test_django_gets_all_of_a_large_chunked_upload(lab):
    lab.app("""
        from django.conf import settings
        from django.core.wsgi import get_wsgi_application
        from django.http import HttpResponse
        from django.urls import path
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
        kept = []
        urlpatterns = [path("", lambda request: kept.append(request) or HttpResponse(sum(map(len, request))))]
        app = get_wsgi_application()
    """)
    master = lab.run("app:app", "--wsgi", "-b", 0, "-n", 1)
    worker = psutil.Process(master.pids()[0])
    parts = [b"x" * 99_999 + b"\n"] * 50
    assert request(master.port(), "/", iter(parts)) == (200, b"5000000")
    after = worker.num_fds()
    for _ in range(3):
        request(master.port(), "/", iter(parts))
    until(lambda: worker.num_fds() <= after)


@pytest.mark.parametrize("interface", ["wsgi", "asgi"])
def test_djangos_views_are_imported_before_a_deploy_passes(lab, interface):
    lab.app(f"""
        from django.conf import settings
        from django.core.{interface} import get_{interface}_application
        common = ["django.middleware.common.CommonMiddleware"]
        settings.configure(ROOT_URLCONF="urls", ALLOWED_HOSTS=["127.0.0.1"], MIDDLEWARE=common)
        app = get_{interface}_application()
    """)
    lab.write("urls.py", """
        from django.http import HttpResponse
        from django.urls import path
        urlpatterns = [path("", lambda request: HttpResponse("old"))]
    """)  # fmt: skip
    words = ("app:app", f"--{interface}", "-b", 0, "-n", 1)
    assert "its Host was localhost" in lab.aproc("run", *words, "--ready-check", "/").stderr
    master = lab.run(*words)
    lab.write("urls.py", "import not_installed")
    result = master.ask("reload")
    assert result.returncode == 1 and "not_installed" in result.stderr
    assert get(master.port()) == (200, "old")


@pytest.mark.parametrize("parser", ["httptools", "h11"])
@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_a_client_that_closes_its_half_gets_its_answer(lab, serve, loop, parser):
    master, port = serve("--loop", loop, "--uvicorn", f"http={parser}", target="app:raw")
    with begin(port, "GET /hang HTTP/1.1\r\nHost: h\r\n\r\n") as client:
        lab.noted("hang")
        client.shutdown(socket.SHUT_WR)
        time.sleep(0.1)
        lab.flag("go")
        assert b"".join(iter(partial(client.recv, 1 << 16), b"")).startswith(b"HTTP/1.1 200")
    assert master.stop() == 0 and "Traceback" not in master.log


def test_a_lone_thread_has_the_context_of_the_import(lab, serve):
    lab.app("""
        import decimal
        decimal.getcontext().rounding = decimal.ROUND_HALF_UP
        def app(environ, start):
            start("200 OK", [])
            return [str(round(decimal.Decimal("2.665"), 2)).encode()]
    """)
    assert request(serve()[1], "/") == (200, b"2.67")


def test_an_event_stream_that_a_drain_ends_is_closed(lab):
    lab.app("""
        def app(environ, start):
            start("200 OK", [("Content-Type", "text/event-stream")])
            try:
                while True:
                    yield b"data: tick\\n\\n"
                    time.sleep(0.3)
            finally:
                note("closed")
    """)
    master = lab.run("app:app", "--wsgi", "-n", 1, "-b", 0, "--grace", 8)
    with socket.create_connection(("127.0.0.1", master.port()), 30) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
        assert sock.recv(1000) and master.stop() == 0
    assert lab.notes("closed")


def test_a_thread_that_a_view_starts_is_waited_for(lab):
    lab.app("""
        def app(environ, start):
            threading.Timer(1, note, ["sent"]).start()
            start("200 OK", [])
            return [b""]
    """)
    master = lab.run("app:app", "--wsgi", "-b", 0, "-n", 1)
    assert request(master.port(), "/")[0] == 200
    assert master.stop() == 0 and lab.notes("sent")


@pytest.mark.parametrize("parser", ["httptools", "h11"])
def test_a_request_that_asks_for_h2c_keeps_its_body(serve, parser):
    master, port = serve("--uvicorn", f"http={parser}")
    head = "POST /hash HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    whole = head + "Content-Length: 4\r\n\r\nabcd"
    chunked = head + "Transfer-Encoding: chunked\r\n\r\n4\r\nabcd\r\n0\r\n\r\n"
    last = head + "Connection: close\r\nContent-Length: 4\r\n\r\n"
    digest, answers = hashlib.sha1(b"abcd").hexdigest().encode(), b""
    with begin(port, whole + chunked + last) as client:
        while answers.count(digest) < 2:
            answers += (part := client.recv(4096))
            assert part, answers
        client.sendall(b"abcd")
        answers += client.makefile("rb").read()
    assert answers.count(digest) == 3
    assert parser == "h11" or "upgrade" not in master.log


def test_a_response_has_one_date(lab):
    lab.app("""
        def app(environ, start):
            start("200 OK", [("Date", "Thu, 01 Jan 1970 00:00:00 GMT")])
            return [b""]
    """)
    master = lab.run("app:app", "--wsgi", "-b", 0, "-n", 1)
    with begin(master.port(), "GET / HTTP/1.0\r\n\r\n") as client:
        assert client.makefile("rb").read().lower().count(b"date: ") == 1
