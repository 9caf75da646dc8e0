"""Each HTTP request as a job: counted, timed, logged, and waited for by a drain."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import Any

from aproc._child.compat.uvicorn import lacks_its_body, mark_disconnected
from aproc._child.http.access_log import AccessLog
from aproc._child.http.limits import Connection
from aproc._child.worker.internals import Internals
from aproc._child.worker.jobs import Job, Overrun

Event = dict[str, Any]
App = Callable[[Event, Any, Any], Awaitable[None]]

_CLOSE = (b"connection", b"close")


class _ServerError(Exception):
    """Makes a job fail whose response was 500 or more."""


class Request(Job):
    """One request, between the app and uvicorn. The app calls its `receive` and its `send`."""

    connection: Connection
    scope: Event
    uvicorns_receive: Any
    uvicorns_send: Any
    should_close: Callable[[], bool]

    head: Event | None = None  # of the response
    size = 0  # of the body of the response so far
    is_answered = False
    answered_at = 0.0
    is_unheard = False  # the connection was lost before the response began
    awaits_body_since = inf
    _has_whole_body = False

    async def receive(self) -> Event:
        if self._has_whole_body:  # then the app is only waiting to hear that the client has left
            return await self.uvicorns_receive()  # type: ignore[no-any-return]
        self.awaits_body_since = self.connection.connections_of_worker.clock
        try:
            event: Event = await self.uvicorns_receive()
        finally:
            self.awaits_body_since = inf
        self._has_whole_body = not event.get("more_body")
        return event

    def send(self, event: Event) -> Any:
        if self.head is None:
            # What is left of a body that the app has not read could be of any size.
            is_early = self.connection.is_sending and lacks_its_body(self.uvicorns_send)
            if (is_early or self.should_close()) and self.scope["http_version"] < "2":
                event = {**event, "headers": [*event.get("headers", ()), _CLOSE]}
            self.head, self.is_unheard = event, self.connection.is_lost
        else:
            size = len(event.get("body", b""))
            self.size += size
            self.connection.sent += size
            if not event.get("more_body"):
                self.end()
        return self.uvicorns_send(event)

    def end(self) -> None:
        """The connection is free for another request, though the app may go on working."""
        self.is_answered, self.answered_at, connection = True, monotonic(), self.connection
        connection.requests.discard(self)
        connection.used_at = connection.connections_of_worker.clock

    def note_the_clients_leaving(self) -> None:
        mark_disconnected(self.uvicorns_send)

    @property
    def is_an_open_stream(self) -> bool:
        """Whether this is an event stream that has not ended.

        Any work after its end is ordinary.
        """
        if not self.head or self.scope["method"] != "GET" or self.is_answered:
            return False
        return any(value[:17] == b"text/event-stream" for _, value in self.head.get("headers", ()))

    @property
    def expects_an_end(self) -> bool:
        """sse-starlette, whose header this is, ends its streams as soon as uvicorn is signalled."""
        headers = self.head.get("headers", ()) if self.head else ()
        return "sse_starlette" in sys.modules and (b"x-accel-buffering", b"no") in headers


class Requests:
    """The app as uvicorn calls it."""

    def __init__(
        self, internals: Internals, app: App, timeout: float | None, log: AccessLog | None
    ) -> None:
        self.start_up_errors: list[str] = []
        self._app = app
        self._timeout = timeout
        self._log = log
        self._jobs = internals.jobs
        self._drain = internals.drain
        self._spread = internals.spread
        self._ended: set[Request] = set()

    def _should_close(self) -> bool:
        """In a drain each response closes its connection, so clients leave by themselves."""
        return self._drain.begun or self._spread.should_shed()

    async def handle(self, connection: Connection, scope: Event, receive: Any, send: Any) -> None:
        if not scope.get("client"):
            _trust_a_local_proxy(scope)
        if scope["type"] != "http":
            return await self._handle_other(scope, receive, send)
        request = self._jobs.of_sort(Request, self._timeout)
        request.connection, request.scope = connection, scope
        request.uvicorns_receive, request.uvicorns_send = receive, send
        request.should_close = self._should_close
        connection.requests.add(request)
        connection.head_since = inf
        if connection in self._spread.unused:
            self._spread.hold(connection)
        if connection.is_lost:
            request.note_the_clients_leaving()
        request.enter()
        try:
            await self._app(scope, request.receive, request.send)
        except BaseException as error:
            await self._fail(request, error)
        else:
            if request.head and request.head.get("status", 0) >= 500:
                request.leave(_ServerError, _ServerError())
            else:
                request.leave()
        finally:
            if not request.is_answered:
                request.end()
            if self._log:
                # With no answer from the app, uvicorn gives a 500. nginx logs 499 if nobody hears.
                is_unheard = request.is_unheard if request.head else connection.is_lost
                head = {"status": 499} if is_unheard else request.head or {"status": 500}
                self._log.write(scope, head, request.size, request.answered_at - request.began)

    async def _fail(self, request: Request, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError) and request in self._ended:
            request.leave()
        else:
            request.leave(type(error), error)
            if not isinstance(error, Overrun):  # which has been logged, with its stack
                raise error
            if request.head:
                return
            await request.send({"type": "http.response.start", "status": 504, "headers": [_CLOSE]})
        await request.send({"type": "http.response.body"})

    def end_streams(self, all_of_them: bool, close: Callable[[Any], None]) -> int:
        """End event streams in a drain, since many would never end and a browser connects again.

        Returns how many are not yet over.
        """
        requests = [job for job in self._jobs.open() if type(job) is Request]
        streams = [request for request in requests if request.is_an_open_stream]
        for request in streams:
            if request not in self._ended and (all_of_them or request.expects_an_end):
                self._ended.add(request)
                if request.connection.transport:
                    close(request.connection)
                request.task.cancel()
        return len(streams)

    async def _handle_other(self, scope: Event, receive: Any, send: Any) -> None:
        async def noting_failure(event: Event) -> None:
            if event["type"] == "lifespan.startup.failed":
                event = dict(event)
                self.start_up_errors.append(event.pop("message", ""))  # the master shows it, once
            await send(event)

        async def unless_failed() -> Event:
            # No shutdown follows a failed start-up, and a drain would wait for this task in vain.
            if self.start_up_errors:
                raise asyncio.CancelledError
            event: Event = await receive()
            return event

        if scope["type"] == "websocket":
            async with self._jobs.endless():
                await self._app(scope, receive, send)
        else:
            await self._app(scope, unless_failed, noting_failure)


def _trust_a_local_proxy(scope: Event) -> None:
    """uvicorn trusts a proxy on loopback, but not on a Unix socket, where it has no address.

    A TCP client that has already reset its connection has none either, but its server has a port.
    """
    is_on_a_unix_socket = (scope.get("server") or ("", None))[1] is None
    if is_on_a_unix_socket and any(
        name.startswith(b"x-forwarded-") for name, _ in scope.get("headers", ())
    ):
        scope["client"] = LOCAL_PROXY


LOCAL_PROXY = ("127.0.0.1", 0)
