"""The same requests to the same WSGI apps, under gunicorn and under aproc."""

import http.client
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from lab import fixed_port, get, talk, until

pytest.importorskip("gunicorn")

PLAIN = (
    "after events empty unchanged relayed long stream midway raise status reason split write file"
)
CHUNKED = "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nX-Trailer: 1"
# For each: its method, its path, and more of its head.
REQUESTS = {
    **{name: ("GET", f"/{name}", "") for name in PLAIN.split()},
    **{name: ("GET", f"/{name}", "") for name in ("django/cookies", "django/empty")},
    "sendfile": ("HEAD", "/flask/sendfile", ""),
    "head": ("HEAD", "/", ""),
    "escapes": ("GET", "/environ/a%20b%2F%C3%A9?x=%20", ""),
    "proxied": ("GET", "/environ", "X-Forwarded-For: 10.1.1.1\r\nX-Forwarded-Proto: https"),
    "repeated": ("GET", "/environ", "X-A: 1\r\nX-A: 2"),
    "underscore": ("GET", "/environ", "X_A: 1"),
    "chunked": ("PUT", "/environ", CHUNKED),
    "X-Forwarded-Ssl": ("GET", "/environ", "X-Forwarded-Ssl: on"),
}
# The differences that are meant. docs/migrating.md lists them too.
MEANT = {
    "reason": "the status line has the standard phrase",
    "status": "a status outside 200 to 599 is a 500",
    "raise": "the page for a 500 is uvicorn's",
    "split": "a control character in a header is the app's fault, so a 500 and not a 400",
    "X-Forwarded-Ssl": "only X-Forwarded-Proto gives the scheme",
}
# Each server frames and signs a response in its own way.
THE_SERVERS = {"server", "date", "connection", "content-length", "transfer-encoding"}


def outcome(port, method, path, more):
    """What the client learns, and whether the connection is sound afterwards."""
    with socket.create_connection(("127.0.0.1", port), 20) as sock:
        lines = [f"{method} {path} HTTP/1.1", "Host: h", *filter(None, [more]), "", ""]
        sock.sendall("\r\n".join(lines).encode())
        with http.client.HTTPResponse(sock, method=method) as response:
            response.begin()
            try:
                body = response.read()
            except http.client.IncompleteRead:
                body = "cut short"
        headers = [(k.lower(), v) for k, v in response.getheaders() if k.lower() not in THE_SERVERS]
        following = b""
        with suppress(ConnectionError):
            sock.sendall(b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
            following = sock.recv(12)
        assert following in (b"", b"HTTP/1.1 200"), f"{path} has corrupted the connection"
        return response.status, response.reason, sorted(headers), body


def is_up(port):
    with suppress(OSError):
        return get(port)[0] == 200


@pytest.fixture
def site(lab):
    shutil.copy(Path(__file__).parent / "wsgi_site.py", lab.dir)


def test_only_the_differences_that_are_meant_show(lab, site):
    port = fixed_port()
    options = ["-b", f"127.0.0.1:{port}", "--no-control-socket"]
    gunicorn = lab.spawn([sys.executable, "-m", "gunicorn", *options, "wsgi_site"])
    master = lab.run("wsgi_site", "--wsgi", "-n", 1, "-b", 0)
    until(lambda: is_up(port))
    theirs, ours = (
        {name: outcome(each, *request) for name, request in REQUESTS.items()}
        for each in (port, master.port())
    )
    gunicorn.stop()
    assert ours["events"][-1] == b"committed closed"
    assert [ours[name][0] for name in ("status", "raise", "split")] == [500] * 3
    for name in REQUESTS:
        assert (ours[name] == theirs[name]) == (name not in MEANT), (name, ours[name], theirs[name])


def test_x_sendfile_is_passed_on_quietly(lab, site):
    master = lab.run("wsgi_site", "--wsgi", "-n", 1, "-b", 0)
    answer = talk(master.port(), b"GET /flask/sendfile HTTP/1.1\r\nHost: h\r\n\r\n")
    assert f"x-sendfile: {lab.dir}/wsgi_site.py" in answer
    assert master.stop() == 0 and "Traceback" not in master.log and "ERROR" not in master.log


def test_djangos_cookies_are_served_by_h11(lab, site):
    master = lab.run("wsgi_site", "--wsgi", "-n", 1, "-b", 0, "--uvicorn", "http=h11")
    assert get(master.port(), "/django/cookies") == (200, "ok")


def test_a_proxy_is_believed_about_the_client_only_if_that_is_asked_for(lab, site):
    master = lab.run("wsgi_site", "--wsgi", "-n", 1, "-b", 0, "--uvicorn", "proxy_headers=true")
    assert b'"REMOTE_ADDR": "10.1.1.1"' in outcome(master.port(), *REQUESTS["proxied"])[-1]


def test_a_request_for_a_websocket_gets_one_line_that_names_the_way(lab, site):
    master = lab.run("wsgi_site", "--wsgi", "-n", 1, "-b", 0)
    for _ in range(2):
        assert (
            outcome(master.port(), "GET", "/", "Connection: Upgrade\r\nUpgrade: websocket")[0]
            == 200
        )
    assert master.stop() == 0 and master.log.count("WebSockets need an ASGI app") == 1


def test_an_app_that_gevent_has_patched_is_refused_at_the_start(lab):
    pytest.importorskip("gevent")
    lab.write("app.py", "from gevent import monkey; monkey.patch_all()\ndef app(e, s): pass")
    result = lab.aproc("run", "app:app", "--wsgi", "-n", 1, "-b", 0)
    assert result.returncode == 1 and "needs real threads" in result.stderr
