"""A drain waits for a request that the app has sent with a real client."""

import signal
import socket
import time

import pytest
from lab import until

pytest.importorskip("httpx")


def test_a_loop_closes_no_client_under_a_request_of_httpxs(lab):
    lab.app("""
        import httpx
        async def ask(client):
            await client.post("http://localhost")
        async def handle(client, item):
            async with asyncio.TaskGroup() as group:
                group.create_task(ask(client))
            await asyncio.sleep(0.1)
            note("closed" if client.is_closed else "saved")
        async def take(items=["one"]):
            return await asyncio.sleep(0.1, items and items.pop())
        async def worker(ctx):
            transport = httpx.AsyncHTTPTransport(uds="socket")
            async with httpx.AsyncClient(transport=transport, timeout=None) as client:
                while True:
                    if item := await take():
                        asyncio.create_task(handle(client, item))
    """)
    with socket.create_server(str(lab.dir / "socket"), family=socket.AF_UNIX) as server:
        master = lab.run("app:worker", "-n", 1)
        with server.accept()[0] as connection:
            assert connection.recv(1000).startswith(b"POST")
            master.signal(signal.SIGTERM)
            until(lambda: master.group()["state"] == "stopping")
            time.sleep(1.5)  # a task that has waited for a second is taken to be idle
            assert not lab.notes()
            connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
            assert master.wait() == 0
    assert [note.kind for note in lab.notes()] == ["saved"]
