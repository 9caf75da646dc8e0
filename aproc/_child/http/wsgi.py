"""The bridge from uvicorn's requests to a WSGI app on threads.

A small request is read on the loop, crosses to a thread once, and its response crosses back once,
so a slow client holds no thread for it. A large body, either way, goes piece by piece, and the
thread waits for the client.
"""

import asyncio
import io
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from tempfile import SpooledTemporaryFile
from time import monotonic
from typing import Any

from aproc._child.compat.uvicorn import Config, ProxyHeadersMiddleware, end_by_closing
from aproc._child.http import environ as environs
from aproc._child.http.requests import LOCAL_PROXY, Event, Request
from aproc._child.http.wsgi_heads import Heads
from aproc._child.worker.jobs import Overrun
from aproc._child.worker.threads import ThreadCall, Threads
from aproc._config.settings import GroupSettings
from aproc._text import seconds
from aproc._wire.board import BLOCKED_AT

_CHECK_INTERVAL = 0.25
_OVER, _WANTS_BODY = object(), object()


class _Gone(ConnectionResetError):
    """Raised in the app, when it reads from or writes to a client that has left."""


class _Call(ThreadCall):
    """One call of the app. `run` is the thread's, and the loop takes from `outbox`."""

    # Defaults, which most requests never change.
    error: BaseException | None = None
    has_left = False
    is_unframed = False  # only the end of the connection can show where the response ends
    active_at = 0.0  # when it last read or wrote; infinite while it waits for its client
    sent = queued = 0  # bytes; each is changed by one side only
    incoming: tuple[bytes, bool] | None = None  # a part of the body, and whether it is the last
    waiter: asyncio.Future[None] | None = None
    may_go_on: threading.Event | None = None  # set by the loop, once the thread may go on
    _head: Event | None = None
    _has_begun = _is_complete = _is_read = False
    _room = inf  # what is left of a declared length

    def __init__(self, app: Any, environ: dict[str, Any], waker: "_Waker", heads: Heads) -> None:
        self._heads = heads
        self.outbox: deque[Any] = deque()
        self._app = app
        self.environ = environ
        self._waker = waker

    def run(self) -> None:
        given = self.environ["wsgi.input"]
        try:
            body = self._app(self.environ, self._start_response)
            try:
                if type(body) is list and len(body) == 1 and not self._has_begun:
                    self._write(body[0], is_all=True)
                else:
                    for data in body:  # to its end, since a middleware may commit after it
                        self._write(data)
                if not self._is_complete:
                    self._write(b"", is_all=True)
            finally:
                if hasattr(body, "close"):
                    body.close()
        except Exception as error:
            self.error = None if self.has_left and isinstance(error, OSError) else error
        except BaseException as error:
            self.error = RuntimeError(f"the app raised {error!r}")
            self.error.__cause__ = error
        # A reference cycle in the app could otherwise keep this file on the disk.
        if type(given) is SpooledTemporaryFile:
            given.close()
        self.environ = {}
        self.post(_OVER)

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._has_begun:
            raise exc_info[1].with_traceback(exc_info[2])
        if self._head and not exc_info:
            raise RuntimeError("start_response was called twice, with no exc_info")
        self._head, self._room = self._heads.of(status, headers)
        return self._write

    def _write(self, data: bytes, is_all: bool = False) -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"a WSGI app must give bytes, not {type(data).__name__}")
        if self.has_left and not self._is_complete:
            raise _Gone("the client has left")
        if self._is_complete or not (data or is_all):
            return
        if not self._has_begun:
            if not (head := self._head):
                raise RuntimeError("the app never called start_response")
            if self._room == inf and self.environ["REQUEST_METHOD"] != "HEAD":
                if is_all:
                    head["headers"].append((b"content-length", b"%d" % len(data)))
                else:
                    self.is_unframed = not self._may_chunk()
            self._has_begun = True
            self.outbox.append(head)
        while self.queued - self.sent > environs.SMALL:
            self._await_client(lambda: self.queued - self.sent <= environs.SMALL)
        if len(data) >= self._room:
            data, is_all = data[: int(self._room)], True
        self._room -= len(data)
        if is_all and 0 < self._room < inf and self.environ["REQUEST_METHOD"] != "HEAD":
            self.is_unframed = True  # it is short, as when a proxy is to fill it in by X-Sendfile
        self.queued += len(data)
        self._is_complete = is_all
        if not is_all:
            self.active_at = monotonic()
        self.post({"type": "http.response.body", "body": data, "more_body": not is_all})

    def _may_chunk(self) -> bool:
        """Whether the client can take a chunked response.

        nginx says HTTP/1.0, but also `Connection: close`, which only 1.1 needs. It understands
        chunks, and those let it notice a stream that was cut.
        """
        return (
            self.environ["SERVER_PROTOCOL"] != "HTTP/1.0"
            or self.environ.get("HTTP_CONNECTION") == "close"
        )

    def next_part(self) -> bytes:
        part = b""
        while not part and not self._is_read:
            self.incoming = None
            self.post(_WANTS_BODY)
            self._await_client(lambda: self.incoming is not None)
            part, self._is_read = self.incoming or (b"", True)
        return part

    def _await_client(self, is_over: Callable[[], bool]) -> None:
        self.may_go_on = may_go_on = self.may_go_on or threading.Event()
        self.active_at = inf
        while not is_over() and not self.has_left:
            may_go_on.wait()  # a client that stalls is dropped, as limits.py sees to
            may_go_on.clear()
        self.active_at = monotonic()
        if self.has_left:
            raise _Gone("the client has left")

    def post(self, item: object) -> None:
        self.outbox.append(item)
        self._waker.wake(self)


class _Waker:
    """Tells the loop which requests have posted something, with one call for as many as it can."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._requests: deque[_Call] = deque()
        self._is_scheduled = False

    def wake(self, request: _Call) -> None:
        self._requests.append(request)
        if not self._is_scheduled:
            self._is_scheduled = True
            self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._is_scheduled, requests = False, self._requests
        for _ in range(len(requests)):
            if (waiter := requests.popleft().waiter) and not waiter.done():
                waiter.set_result(None)


class Bridge:
    """A WSGI app as an ASGI one."""

    _threads: Threads
    _waker: _Waker

    def __init__(self, app: Any, settings: GroupSettings, config: Config) -> None:
        self._app = app
        self._heads = Heads(has_server=config.server_header)
        self._apply_proxy_headers: Any = None
        if config.proxy_headers:
            self._apply_proxy_headers = ProxyHeadersMiddleware(_nothing, config.forwarded_allow_ips)
        self._settings = settings
        self._constants = environs.constants(settings)
        self._tasks: dict[_Call, asyncio.Task[Any] | None] = {}

    def start(self, threads: Threads) -> None:
        """In the worker."""
        self._threads, self._waker = threads, _Waker(threads.internals.loop)
        self._check_periodically()

    async def handle(self, scope: Event, receive: Any, send: Any) -> None:
        threads, environ = self._threads, environs.environ_of(scope, self._constants)
        loop = threads.internals.loop
        if "HTTP_X_FORWARDED_PROTO" in environ or "HTTP_X_FORWARDED_FOR" in environ:
            await self._believe_the_proxy(scope)
        environs.add_origin(environ, scope)
        request: Request = send.__self__
        exchange = _Call(self._app, environ, self._waker, self._heads)
        if "CONTENT_LENGTH" not in environ and "HTTP_TRANSFER_ENCODING" not in environ:
            environ["wsgi.input"] = io.BytesIO()
        elif not await environs.take_body(environ, receive, send, exchange.next_part):
            return
        outbox, self._tasks[exchange] = exchange.outbox, asyncio.current_task(loop)
        threads.submit(exchange)
        try:
            while True:
                while not outbox:
                    exchange.waiter = loop.create_future()
                    await exchange.waiter
                if (item := outbox.popleft()) is _OVER:
                    break
                if item is _WANTS_BODY:
                    await _pass_on_body(exchange, receive)
                elif not exchange.has_left:
                    if exchange.is_unframed:
                        end_by_closing(request.uvicorns_send, len(item.get("body", b"")))
                    await send(item)
                    if item.get("more_body"):
                        exchange.sent += len(item["body"])
                        if request.connection.is_lost:
                            exchange.has_left = True
                if exchange.may_go_on:
                    exchange.may_go_on.set()
        except BaseException:
            exchange.has_left = exchange.is_dropped = True
            if exchange.may_go_on:
                exchange.may_go_on.set()
            if exchange.is_lost:
                raise Overrun from None
            raise
        finally:
            del self._tasks[exchange]
            threads.vacate()
        if (error := exchange.error) is not None:
            exchange.error = None
            raise error

    async def _believe_the_proxy(self, scope: Event) -> None:
        """Apply a proxy's headers.

        As under gunicorn, by default only the scheme is taken from them.

        Many proxies pass on the `X-Forwarded-For` that they get, so a client could choose it.
        """
        peer = None if scope["client"] is LOCAL_PROXY else scope["client"]
        if self._apply_proxy_headers:
            await self._apply_proxy_headers(scope, None, None)
        if not self._settings.uvicorn.get("proxy_headers"):
            scope["client"] = peer

    def _check_periodically(self) -> None:
        """Give up on the threads that are out of time, and look again in a moment."""
        threads, settings, now = self._threads, self._settings, monotonic()
        threads.internals.loop.call_later(_CHECK_INTERVAL, self._check_periodically)
        since = threads.internals.row[BLOCKED_AT]  # a wait for the log's reader counts for nobody
        calls: list[Any] = list(threads.running.values())
        late, why = [], ""
        if limit := settings.job_timeout:
            late = [each for each in calls if now - max(each.began, since) >= limit]
            why = f"a request has run for {seconds(limit)} (job_timeout)"
        elif limit := settings.stall_timeout:
            stuck = [
                each for each in calls if now - max(each.began, each.active_at, since) >= limit
            ]
            late = stuck if len(stuck) >= threads.count else []
            why = f"every thread has been stuck for {seconds(limit)} (stall_timeout)"
        for exchange in late:
            threads.give_up(exchange, why)
            if task := self._tasks.get(exchange):
                task.cancel()


async def _nothing(*_: object) -> None:
    """The app behind a middleware that is called only for what it does to the scope."""


async def _pass_on_body(exchange: _Call, receive: Any) -> None:
    event = await receive()
    exchange.has_left |= event["type"] != "http.request"
    # In one step, for the thread may look at any moment.
    exchange.incoming = event.get("body", b""), not exchange.has_left and not event["more_body"]
