"""A drain waits for a request that the app has sent with a real client."""

import signal
import socket
import time

import pytest
from lab import until

pytest.importorskip("httpx")

APP = """
    import aiohttp, httpx
    URL = "http://127.0.0.1:{port}"
    async def ask(client):
        await client.post(URL)
    async def handle(client, item):
        async with asyncio.TaskGroup() as group:
            group.create_task({call})
        await asyncio.sleep(0.1)
        note("saved")
    async def take(items=["one"]):
        return await asyncio.sleep(0.1, items and items.pop())
    async def worker(ctx):
        async with {client} as client:
            try:
                while True:
                    if item := await take():
                        asyncio.create_task(handle(client, item))
            finally:
                note("closed")
"""


@pytest.mark.parametrize("call", ["ask(client)", "client.post(URL)"])
@pytest.mark.parametrize(
    "client", ["httpx.AsyncClient(timeout=None, trust_env=False)", "aiohttp.ClientSession()"]
)
def test_a_loop_closes_no_client_under_a_request(lab, client, call):
    with socket.create_server(("127.0.0.1", 0)) as server:
        lab.app(APP.format(port=server.getsockname()[1], client=client, call=call))
        master = lab.run("app:worker", "-n", 1)
        with server.accept()[0] as connection:
            assert connection.recv(1000).startswith(b"POST")
            master.signal(signal.SIGTERM)
            until(lambda: master.group()["state"] == "stopping")
            time.sleep(1.5)  # a task that has waited for a second is taken to be idle
            connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
            assert master.wait() == 0
    assert [note.kind for note in lab.notes()] == ["saved", "closed"]
