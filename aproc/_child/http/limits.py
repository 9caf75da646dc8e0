"""What a client may cost a worker, under ASGI and WSGI alike.

A client is given a time limit only while the worker is waiting for it: for the head of a request,
for a part of a body that the app has asked for, or to read what has been sent. So an app may keep
a client waiting for as long as it likes. The limits on size are in compat/parsing.py.
"""

import asyncio
import socket
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from aproc._child.http.spreading import Spread
from aproc._host import system

if TYPE_CHECKING:
    from aproc._child.http.requests import Request

STALL = 30.0  # seconds for a whole head, and for a body to move
KEEP_ALIVE = 95  # seconds; common load balancers keep an idle connection for up to 90
_IN_USE = 5  # seconds after its last request for which a connection counts as a load


class Connection:
    """What is known of one client. The class of uvicorn's protocol is combined with this one.

    Times are on the clock of `Connections`. Infinity means that nothing is being waited for.
    """

    transport: Any = None
    is_lost = False
    is_sending = False  # the parser has a request's head, and not yet all of its body
    head_since = inf  # when the client began a head that is not yet whole
    used_at = 0  # when it connected, or its last request ended
    sent = 0  # bytes of the bodies of responses
    _progress: object = None  # the last look at what it has yet to read, if there was any
    _moved_at = inf

    def __init__(self, connections: "Connections", *args: Any) -> None:
        super().__init__(*args)
        self.connections_of_worker = connections  # uvicorn has taken the plain name
        self.requests: set[Request] = set()  # those that have not been answered

    def connection_made(self, transport: Any) -> None:
        # This is called a second time when a `OneShotTransport` is replaced.
        if not self.transport:
            super().connection_made(transport)  # type: ignore[misc]
            self.head_since = self.used_at = self.connections_of_worker.clock

    def data_received(self, data: bytes) -> None:
        if self.head_since == inf and not self.requests:
            self.head_since = self.connections_of_worker.clock
        super().data_received(data)  # type: ignore[misc]

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        if self.is_sending and not error and not self.transport.get_extra_info("sslcontext"):
            self.connections_of_worker.linger(self.transport.get_extra_info("socket"))
        self.connections_of_worker.spread.release(self)
        super().connection_lost(error)  # type: ignore[misc]
        for request in self.requests:
            request.note_the_clients_leaving()

    def drop(self) -> None:
        self.is_sending = False
        self.transport.abort()

    @property
    def is_upgraded(self) -> bool:
        """Whether a WebSocket's protocol has taken the transport.

        Then this one hears no more of it.
        """
        return self.transport.get_protocol() not in (self, None)

    @property
    def is_idle(self) -> bool:
        return not (self.requests or self.is_upgraded or self.has_unsent())

    def has_unsent(self) -> bool:
        """Whether a part of a response would be lost if the worker ended now."""
        if self.transport.get_write_buffer_size():
            return True
        # A TLS transport does not count the buffer below it, which fills after the kernel's.
        return bool(self.transport.get_extra_info("sslcontext") and self._in_the_kernel())

    def _in_the_kernel(self) -> int:
        sock = self.transport.get_extra_info("socket")
        return system.unsent_bytes(sock.fileno()) if sock else 0

    def waited_for_since(self, now: int) -> float:
        """Since when the worker has been waiting for this client in vain."""
        if self.has_unsent():
            progress = self.sent, self.transport.get_write_buffer_size(), self._in_the_kernel()
            if progress != self._progress:
                self._progress, self._moved_at = progress, now
            return self._moved_at
        self._progress = None
        if self.requests:
            return min(request.awaits_body_since for request in self.requests)
        if self.transport.is_closing():  # TLS waits for the client to close too
            self.head_since = min(self.head_since, now)
        return self.head_since


class Connections:
    """All the HTTP connections of a worker, and the clock of their limits."""

    def __init__(self, spread: Spread, loop: asyncio.AbstractEventLoop) -> None:
        self.spread = spread
        self.stall = STALL
        # This clock counts the checks, so no client is blamed for an event loop that was blocked.
        self.clock = 0
        self.lingering: set[_Lingerer] = set()
        self._loop = loop

    def _made(self) -> list[Connection]:
        held: Any = self.spread.held
        return [each for each in held if each.transport]

    def check_limits(self) -> None:
        """Call this once a second."""
        now = self.clock = self.clock + 1
        for connection in self._made():
            if connection.is_upgraded:
                if connection.transport.is_closing():
                    self.spread.release(connection)
            elif now - connection.waited_for_since(now) > self.stall:
                connection.drop()
            elif not connection.requests and now - connection.used_at > _IN_USE:
                self.spread.unused.add(connection)
        self.spread.publish()
        for lingerer in [each for each in self.lingering if each.is_over(now, self.stall)]:
            lingerer.close()

    def have_unsent(self) -> bool:
        return any(not each.is_upgraded and each.has_unsent() for each in self._made())

    def close_idle(self, count: int) -> int:
        """Close up to so many idle connections to free descriptors, the longest idle first."""
        idle = [each for each in self._made() if each.is_idle and not each.transport.is_closing()]
        chosen = sorted(idle, key=lambda each: each.used_at)[:count]
        for connection in chosen:
            connection.drop()
        lingerers = list(self.lingering)[: count - len(chosen)]
        for lingerer in lingerers:
            lingerer.close()
        return len(chosen) + len(lingerers)

    def linger(self, sock: Any) -> None:
        with suppress(OSError):
            if sock:
                _Lingerer(self, socket.socket(fileno=socket.dup(sock.fileno())), self._loop)


class _Lingerer:
    """Reads on from a client that was answered before it had finished sending.

    To close a socket that has unread data resets it, and the client would lose the answer.
    """

    _QUIET = 2  # seconds

    def __init__(
        self, owner: Connections, sock: socket.socket, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._owner, self._sock, self._loop = owner, sock, loop
        self._began = self._heard_at = owner.clock
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        owner.lingering.add(self)
        loop.add_reader(sock.fileno(), self._read)

    def _read(self) -> None:
        self._heard_at = self._owner.clock
        try:
            if self._sock.recv(1 << 18, socket.MSG_DONTWAIT):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self.close()

    def is_over(self, now: int, limit: float) -> bool:
        return now - self._heard_at > self._QUIET or now - self._began > limit

    def close(self) -> None:
        self._owner.lingering.discard(self)
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()
