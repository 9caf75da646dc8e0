"""What slow, greedy and careless clients can cost a worker, under ASGI and WSGI alike."""

import http.client
import json
import re
import socket
import ssl
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from lab import APROC, get, talk, until

from aproc._child.http import limits

BIG = 24 << 20
APP = f"""
    from aproc._child.http import limits
    limits.STALL = float(os.environ.get("STALL", limits.STALL))

    def wsgi(environ, start):
        path = environ["PATH_INFO"]
        note("request", path=path, client=environ["REMOTE_ADDR"])
        if path == "/read":
            environ["wsgi.input"].read()
        while path == "/wait" and not flag("go"):
            time.sleep(0.01)
        start("413 Too Large" if path == "/refuse" else "200 OK", [("X-Answer", "yes")])
        names = [key for key in environ if key.startswith("HTTP_X")]
        return [bytes({BIG}) if path == "/big" else " ".join(names).encode()]

    async def asgi(scope, receive, send):
        if scope["type"] != "http":
            return
        path = scope["path"]
        note("request", path=path, client=scope["client"] and scope["client"][0])
        while path == "/read" and (await receive()).get("more_body"):
            pass
        if path == "/wait":
            gone = asyncio.create_task(receive())
            await wait_for_flag("go")
            gone.cancel()
        status = 413 if path == "/refuse" else 200
        await send({{"type": "http.response.start", "status": status, "headers": [(b"x-answer", b"yes")]}})
        names = b" ".join(name for name, _ in scope["headers"] if name.startswith(b"x"))
        await send({{"type": "http.response.body", "body": bytes({BIG}) if path == "/big" else names}})
"""


@pytest.fixture(params=["wsgi", "asgi"])
def serve(lab, request):
    def start(*words, stall=30, before=()):
        lab.app(APP)
        kind = request.param
        words = [f"app:{kind}", f"--{kind}", "-n", 1, "-b", 0, "--access-log", "false", *words]
        master = lab.spawn([*before, *APROC, "run", *words], env={"STALL": str(stall)}).up()
        return master, master.port()

    return start


def connect(port, data=b""):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    sock.settimeout(30)
    sock.connect(("127.0.0.1", port))
    sock.sendall(data)
    return sock


def head(path, *lines, method="GET"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: h", *lines, "", ""]).encode()


def answer(sock):
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, response.read()


def is_dropped(sock):
    with suppress(ConnectionResetError):
        while sock.recv(1 << 20):
            pass
    return True


def connections_of(master):
    found = psutil.Process(master.pids()[0]).net_connections("tcp")
    return [each for each in found if each.status != psutil.CONN_LISTEN]


def test_the_times_are_those_of_the_manual():
    assert (limits.STALL, limits.KEEP_ALIVE) == (30, 95)


def test_a_head_past_the_limits_gets_431_and_one_within_them_is_served(lab, serve):
    master, port = serve()
    heads = {
        431: [["A: b"] * 200_000, ["A: b"] * 1001, ["A: " + "b" * (64 << 20)], ["A: " + "b" * (257 << 10)]],
        200: [["A: b"] * 990, ["A: " + "b" * (250 << 10)]],
    }  # fmt: skip
    for status, cases in heads.items():
        for lines in cases:
            with connect(port, head("/", *lines)) as sock:
                assert answer(sock)[0] == status
    assert len(lab.notes("request")) == 2
    assert psutil.Process(master.pids()[0]).memory_info().rss < 80 << 20


def test_a_large_body_is_no_large_head(serve):
    _, port = serve()
    with connect(port) as sock:
        for _ in range(2):
            sock.sendall(head("/read", f"Content-Length: {4 << 20}", method="PUT") + bytes(4 << 20))
            assert answer(sock)[0] == 200


def test_trailers_are_no_headers(lab, serve):
    _, port = serve()
    request = head("/read", "Transfer-Encoding: chunked", method="PUT")
    with connect(port, request + b"1\r\nx\r\n0\r\nX-Forwarded-For: 10.1.1.1\r\n\r\n") as sock:
        assert answer(sock) == (200, b"")
    assert lab.notes("request")[0].client == "127.0.0.1"


def test_a_client_that_resets_at_once_cannot_choose_its_address(lab, serve):
    master, port = serve(
        "--uvicorn", "forwarded_allow_ips=127.0.0.1", "--uvicorn", "proxy_headers=true"
    )
    lab.freeze(worker := master.pids()[0])
    with socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.2", 0)) as sock:
        sock.sendall(head("/", "X-Forwarded-For: 10.1.1.1"))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    lab.thaw(worker)
    assert get(port)[0] == 200
    assert "10.1.1.1" not in [each.client for each in lab.notes("request")]


def test_clients_that_stall_are_dropped_and_others_are_not(lab, serve):
    master, port = serve(stall=2)
    with ExitStack() as stack:
        idle = stack.enter_context(connect(port, head("/")))
        assert answer(idle)[0] == 200
        stalled = [b"", b"GET / HT", head("/read", "Content-Length: 100", method="PUT") + b"abc"]
        socks = [stack.enter_context(connect(port, data)) for data in (*stalled, head("/big"))]
        until(lambda: "/big" in [each.path for each in lab.notes("request")])
        waiting = stack.enter_context(connect(port, head("/wait")))
        until(lambda: "/wait" in [each.path for each in lab.notes("request")])
        until(lambda: len(connections_of(master)) == 2)
        assert all(map(is_dropped, socks[:3]))
        lab.flag("go")
        idle.sendall(head("/"))
        assert answer(waiting)[0] == answer(idle)[0] == 200


def test_a_head_that_trickles_has_no_more_time(serve):
    _, port = serve(stall=1)
    with connect(port, b"GET / HTTP/1.1\r\nA: ") as sock, pytest.raises(ConnectionError):
        for _ in range(300):
            sock.sendall(b"b")
            time.sleep(0.1)


def test_a_stalled_client_neither_keeps_an_old_worker_nor_fails_a_stop(lab, serve):
    master, port = serve("--grace", 8, stall=6)
    upload = head("/read", "Content-Length: 100", method="PUT") + b"abc"
    with connect(port, upload):
        until(lambda: master.group()["workers"][0]["running"])
        assert master.ask("reload").returncode == 0
        until(lambda: len(master.group()["workers"]) == 1)
    with connect(port, upload):
        until(lambda: master.group()["workers"][0]["running"])
        assert master.stop() == 0


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_reload_waits_past_grace_for_a_download_that_moves(lab, serve, needs, tls):
    words = []
    if tls:
        needs("openssl")
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=h -keyout k.pem -out c.pem"
        subprocess.run(make.split(), cwd=lab.dir, capture_output=True, check=True)
        words = ["--uvicorn", "ssl_certfile=c.pem", "--uvicorn", "ssl_keyfile=k.pem"]
    master, port = serve("--grace", 1, "--kill-after", 0.5, *words)
    sock = connect(port)
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        sock = context.wrap_socket(sock)
    with sock, http.client.HTTPResponse(sock) as response:
        sock.sendall(head("/big"))
        response.begin()
        assert master.ask("reload").returncode == 0
        until(lambda: "has work in hand" in master.log)
        assert len(response.read()) == BIG
    until(lambda: len(master.group()["workers"]) == 1)
    assert "ERROR" not in master.log


def test_pipelined_requests_are_bounded_and_each_that_is_taken_is_answered(lab, serve):
    master, port = serve()
    with connect(port) as sock, ThreadPoolExecutor(1) as sender:
        sender.submit(sock.sendall, head("/wait") + head("/") * 300_000)
        lab.noted("request")
        assert psutil.Process(master.pids()[0]).memory_info().rss < 80 << 20
        lab.flag("go")
        with sock.makefile("rb") as stream:
            answers = stream.read()
    assert answers.count(b"200 OK") == len(lab.notes("request")) == 1001
    assert answers.count(b"connection: close") == 1


def test_an_upload_that_is_refused_unread_gets_its_answer(serve):
    _, port = serve()
    request = head("/refuse", f"Content-Length: {BIG}", "Connection: close", method="PUT")
    with connect(port, request + bytes(BIG)) as sock:
        assert answer(sock)[0] == 413


def test_an_answer_that_comes_before_the_body_says_that_the_connection_will_close(serve):
    _, port = serve()
    begun = head("/refuse", f"Content-Length: {BIG}", method="POST") + bytes(2 << 20)
    with connect(port, begun) as sock:
        assert b"connection: close" in sock.recv(1000)


def test_the_access_log_shows_a_lost_client_and_leaves_out_work_after_the_response(lab):
    lab.app("""
        async def app(scope, receive, send):
            if scope["type"] != "http":
                return
            while scope["path"] == "/lost" and (await receive())["type"] != "http.disconnect":
                note("waiting")
            began = time.monotonic()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})
            await wait_for_flag("go")
            note("over", took=time.monotonic() - began)
    """)
    master = lab.run("app:app", "--asgi", "-n", 1, "-b", 0, "--access-log", "%(U)s %(s)s %(L)s")
    assert get(master.port(), "/quick")[0] == 200
    with connect(master.port(), head("/lost")):
        lab.noted("waiting")
    time.sleep(2)
    lab.flag("go")
    until(lambda: "/lost 499" in master.log and "/quick 200" in master.log)
    assert float(re.search(r"/quick 200 (\S+)", master.log)[1]) < lab.notes("over")[0].took


def test_silent_connections_do_not_use_up_the_descriptors(lab, serve):
    master, port = serve(before=["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"])
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connect(port)) for _ in range(400)]
        assert get(port)[0] == 200 and is_dropped(oldest)
    assert until(lambda: master.log.count("descriptors are running short")) == 1


def test_the_access_log_is_the_combined_format_and_a_duration(serve):
    master, port = serve("--access-log", "true")
    agent = 'User-Agent: a"b\x9b'
    talk(port, head("/x?y=1", agent, "Authorization: Basic bWU6cHc=", "X: 1", "Connection: close"))
    (line,) = until(lambda: re.findall(r"^127.*", master.log, re.M))
    wanted = (
        r'127.0.0.1 - me \[.*\] "GET /x\?y=1 HTTP/1.1" 200 [16] "-" "a\\"b\\xc2\\x9b" \d+\.\d{6}'
    )
    assert re.fullmatch(wanted, line) and master.log.count("/x?y=1") == 1


def test_the_access_log_takes_a_format(serve):
    master, port = serve("--access-log", "%(m)s %(U)s %(s)s %({X-Id}i)s %({x-answer}o)s 100%%")
    talk(port, head("/a%0Ab", "X-Id: %(s)s", "Connection: close"))
    until(lambda: "\nGET /a%0Ab 200 %(s)s yes 100%\n" in master.log)


def test_the_access_log_has_fields_in_json(serve):
    master, port = serve("--access-log", "true", "--log-format", "json")
    get(port, "/refuse?y=1")
    (line,) = until(lambda: re.findall(r".*refuse.*\n", master.log))
    entry = json.loads(line)
    assert (entry["path"], entry["query"], entry["status"]) == ("/refuse", "y=1", 413)
    assert entry["duration"] >= 0 and entry["pid"] == master.pids()[0]


@pytest.mark.parametrize("text", ["%(nope)s", "%s", "access.log", "%(h)d"])
def test_a_bad_format_is_refused(lab, text):
    result = lab.aproc("run", "app:app", "--wsgi", "--access-log", text)
    assert result.returncode == 2 and "--access-log" in result.stderr


def test_a_uvicorn_that_has_not_been_tested_is_refused(lab):
    lab.app(APP)
    lab.library("sitecustomize.py", "import uvicorn; uvicorn.__version__ = '0.60.0'")
    result = lab.aproc("check", "app:asgi", "--asgi", "-b", 0)
    assert result.returncode == 2 and "install 'uvicorn<0.60'" in result.stderr
