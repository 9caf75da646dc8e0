"""Each request takes 3 ms of CPU, and is answered with its worker's PID."""

import os
import time

from service import announce


def work():
    until = time.thread_time() + 0.003
    while time.thread_time() < until:
        pass
    return str(os.getpid()).encode()


def wsgi(environ, start_response):
    body = work()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        body = work()
        headers = [(b"content-length", str(len(body)).encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


announce()
