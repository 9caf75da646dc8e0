"""One app for every process manager: light, or heavy with imports. A worker says when it runs."""

import asyncio
import os
import socket
import time

if os.environ.get("BENCH_APP") == "heavy":
    import aiohttp  # noqa: F401
    import fastapi  # noqa: F401
    import redis  # noqa: F401


def announce():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        report = f"{os.getpid()} {time.monotonic()}".encode()
        sock.sendto(report, os.environ["BENCH_DIR"] + "/inbox")


async def worker(ctx=None):
    announce()
    await asyncio.Event().wait()


async def printer(ctx=None):
    announce()
    line = "x" * int(os.environ["BENCH_WIDTH"])
    for _ in range(int(os.environ["BENCH_LINES"])):
        print(line, flush=True)
    announce()
    await asyncio.Event().wait()


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        while (step := (await receive())["type"]) == "lifespan.startup":
            announce()
            await send({"type": f"{step}.complete"})
        await send({"type": f"{step}.complete"})
        return
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
    )
    await send({"type": "http.response.body", "body": b"ok"})
