"""Connections are spread evenly over a group's workers, and a blocked worker delays nobody.

A worker that is kept from the CPU is passed over by design. So the tests of accepting alone give the
others more patience than a busy machine can use up.
"""

import http.client
import socket
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from lab import get, kill, until

APP = """
    def wsgi(environ, start):
        start("200 OK", [])
        return [str(os.getpid()).encode()]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": str(os.getpid()).encode()})

    async def raw(ctx):
        async def answer(reader, writer):
            while await reader.readline():
                writer.write(b"%d\\n" % os.getpid())
        await ctx.serve(answer)
"""
PATIENT = "    from aproc._child.http import spreading; spreading._LONGEST_WAIT = 30\n"
SERVERS = {"wsgi": ["app:wsgi", "--wsgi"], "asgi": ["app:asgi", "--asgi"], "raw": ["app:raw"]}


def connect(stack, port):
    return stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))


def worker_of(sock, kind):
    if kind == "raw":
        sock.sendall(b"\n")
        return int(sock.recv(100))
    sock.sendall(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return int(response.read())


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("arrival", ["together", "one at a time"])
def test_each_worker_gets_its_share(lab, kind, arrival):
    lab.app(APP + PATIENT)
    master = lab.run(*SERVERS[kind], "-n", 4, "-b", 0)
    port, workers = master.port(), Counter()
    with ExitStack() as stack:
        for _ in range(1 if arrival == "together" else 8):
            socks = [connect(stack, port) for _ in range(8 if arrival == "together" else 1)]
            workers.update(worker_of(sock, kind) for sock in socks)
    assert workers == dict.fromkeys(master.pids(), 2)


def test_a_worker_that_joins_gets_the_next_connections(lab):
    lab.app(APP + PATIENT)
    master = lab.run("app:raw", "-n", 1, "-b", 0)
    with ExitStack() as stack:
        (first,) = {worker_of(connect(stack, master.port()), "raw") for _ in range(3)}
        assert master.ask("scale", 2).returncode == 0
        assert first not in {worker_of(connect(stack, master.port()), "raw") for _ in range(3)}


@pytest.mark.parametrize("kind", ["wsgi", "asgi"])
def test_busy_connections_even_out_after_scaling_and_a_respawn(lab, kind):
    def is_even():
        workers = Counter()
        for client in clients:
            client.request("GET", "/")
            workers[int(client.getresponse().read())] += 1
        return sorted(workers.values()) == [2] * 3

    lab.app(APP)
    master = lab.run(*SERVERS[kind], "-n", 1, "-b", 0, "--access-log", "false")
    with ExitStack() as stack:
        clients = [
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", master.port(), 30)))
            for _ in range(6)
        ]
        assert not is_even() and master.ask("scale", 3).returncode == 0
        until(is_even)
        kill(victim := master.pids()[0])
        until(lambda: len(set(master.pids()) - {victim}) == 3)
        for client in clients:
            try:
                client.request("GET", "/")
                client.getresponse().read()
            except OSError:
                client.close()
        until(is_even)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_stopped_worker_keeps_nobody_waiting(lab, kind):
    lab.app(APP)
    master = lab.run(*SERVERS[kind], "-n", 2, "-b", 0, "--stall-timeout", "none")
    stopped, running = master.pids()
    lab.freeze(stopped)
    with ExitStack() as stack:
        port = master.port()
        socks = [connect(stack, port) for _ in range(50)]
        assert {worker_of(sock, kind) for sock in socks} == {running}
    lab.thaw(stopped)
    assert kind == "raw" or get(port)[0] == 200
