"""Accepting on the master's listeners, for HTTP and for `ctx.serve`.

A connection that has been accepted is always served: closing one that has not yet sent its
request is how other servers lose requests in a reload.
"""

import asyncio
import resource
import select
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from aproc._wire.messages import BACKLOG
from aproc.errors import AprocError

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

_HANDSHAKE = 1.0  # how long a drain waits for a TLS handshake that may be under way
_LOOK_AGAIN = 0.001  # seconds until the next look at a connection that was left for another worker
_SHORTAGE_PAUSE = 0.1
_WARNING_PAUSE = 60.0
_AT_A_TIME = 16  # connections that are accepted in one pass of the event loop

Accepted = tuple[socket.socket, Any, asyncio.Protocol]  # a socket, its peer, and its protocol


class Acceptor:
    """Gives the connections of this worker's listeners to protocols.

    Each protocol must release itself from `internals.spread` when its connection is lost.
    """

    def __init__(
        self, internals: "Internals", factory: Callable[[], asyncio.Protocol], **tls: Any
    ) -> None:
        if not internals.descriptors:
            raise AprocError("there is no socket to serve; add --bind (bind in a file)")
        # Closes up to so many idle connections, and says how many it has.
        self.close_idle: Callable[[int], int] = lambda _: 0
        self._internals = internals
        self._loop = internals.loop
        self._spread = internals.spread
        self._factory = factory
        self._tls = tls
        self._listeners: dict[int, socket.socket] = {}  # by descriptor
        self._queues = select.poll()
        self._is_listening = False
        self._timer: asyncio.TimerHandle | None = None
        self._arriving: dict[asyncio.Task[None], None] = {}  # oldest first
        self._warn_at = 0.0
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def start(self) -> None:
        for sock in self._internals.ctx.sockets:
            self._listeners[sock.fileno()] = sock
            self._queues.register(sock, select.POLLIN)
            with suppress(OSError):  # each connection inherits it; a Unix socket has no such option
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._spread.join()
        self._listen(True)

    def _listen(self, wanted: bool) -> None:
        if self._listeners and wanted != self._is_listening:
            self._is_listening = wanted
            for fd in self._listeners:
                if wanted:
                    self._loop.add_reader(fd, self._accept)
                else:
                    self._loop.remove_reader(fd)

    def _accept(self) -> None:
        self._take(_AT_A_TIME)

    def _take(self, room: int) -> None:
        """Accept up to so many connections, and arrange to hear of the next."""
        taken: list[Accepted] = []
        pause = 0.0
        try:
            while len(taken) < room and not pause:
                if not (waiting := self._queues.poll(0)):
                    self._spread.note_an_empty_queue()
                    break
                if self._spread.may_take():
                    for fd, _ in waiting:
                        self._take_one(self._listeners[fd], taken)
                else:
                    pause = _LOOK_AGAIN
        except OSError:
            self._make_room()
            pause = _SHORTAGE_PAUSE
        if pause and not self._timer:
            self._timer = self._loop.call_later(pause, self._look_again)
        self._listen(not pause and self._has_room_after(len(taken), room))
        if taken:
            self._begin_all(taken)

    def _look_again(self) -> None:
        self._timer = None
        self._accept()

    def _has_room_after(self, taken: int, room: int) -> bool:
        return True

    def _take_one(self, listener: socket.socket, taken: list[Accepted]) -> None:
        try:
            sock, peer = listener.accept()
        except (BlockingIOError, ConnectionError):  # another worker has it, or the client has left
            return
        sock.setblocking(False)
        self._spread.hold(protocol := self._factory())
        taken.append((sock, peer, protocol))
        # A new descriptor has the lowest free number, so this one shows how many are in use. The
        # app needs some too, for its files and its database.
        if sock.fileno() > self._descriptors * 7 // 8 > 0:
            self._make_room()

    def _make_room(self) -> None:
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # the app may change it
        wanted = self._descriptors // 32 + 1
        if not self.close_idle(wanted) and self._tls.get("ssl"):
            for handshake in list(self._arriving)[: min(wanted, len(self._arriving) // 2)]:
                handshake.cancel()
        if monotonic() >= self._warn_at:
            self._warn_at = monotonic() + _WARNING_PAUSE
            self._internals.ctx.log.warning(
                "descriptors are running short, with %d connections and a limit of %d (ulimit -n)",
                len(self._spread.held),
                self._descriptors,
            )

    def _begin_all(self, taken: list[Accepted]) -> None:
        for sock, _, protocol in taken:
            self._spawn(self._adopt(sock, protocol))

    def _spawn(self, adoption: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(adoption)
        self._arriving[task] = None
        task.add_done_callback(self._arriving.pop)

    async def _adopt(self, sock: socket.socket, protocol: asyncio.Protocol) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: protocol, sock, **self._tls)
        except (OSError, asyncio.CancelledError):  # its TLS handshake has failed
            self._spread.release(protocol)

    async def stop(self) -> None:
        """Stop accepting. On return, every accepted connection has reached its protocol."""
        listeners = list(self._listeners.values())
        self.close()
        # If we are the last to hold a listener, closing it resets whoever is in its queue.
        takes_the_queue = await self._takes_the_queue()
        for listener in listeners:
            with listener, suppress(OSError):
                for _ in range(BACKLOG if takes_the_queue else 0):
                    sock, _ = listener.accept()
                    sock.setblocking(False)
                    self._spread.hold(protocol := self._factory())
                    self._spawn(self._adopt(sock, protocol))
        if self._arriving:
            await asyncio.wait(list(self._arriving), timeout=_HANDSHAKE)
        # A few passes of the event loop let a request that has arrived be read, and its handler
        # begin.
        for _ in range(4):
            await asyncio.sleep(0)

    async def _takes_the_queue(self) -> bool:
        return True

    def close(self) -> None:
        self._spread.leave()
        self._listen(False)
        if self._timer:
            self._timer.cancel()
        while self._listeners:
            self._queues.unregister(self._listeners.popitem()[0])
