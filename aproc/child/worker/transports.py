"""Two shortcuts between uvicorn and a socket, where system calls are most of a request's cost.

Neither keeps a byte back for longer than a few turns of the loop.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

_PACKET = 1 << 14  # past this many bytes, a copy costs more than a second write


class Joiner:
    """A transport that sends the head of a response in one packet with the start of its body."""

    def __init__(self, inner: Any, soon: Callable[..., object]) -> None:
        self.inner = inner
        self._soon = soon
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            if type(data) is bytes and data[:9] == b"HTTP/1.1 ":
                self._head = data
                self._soon(self._let_go)
                return
        elif len(data) < _PACKET:
            data, self._head = self._head + data, b""
        else:
            self._let_go()
        self.inner.write(data)

    def _let_go(self) -> None:
        if head := self._head:
            self._head = b""
            if not self.inner.is_closing():
                self.inner.write(head)

    def close(self) -> None:
        self._let_go()
        self.inner.close()

    def is_closing(self) -> Any:
        """uvicorn asks at the end of each response, and one to HEAD has had no body."""
        self._let_go()
        return self.inner.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self.inner.get_extra_info(name, default)

    def get_write_buffer_size(self) -> Any:
        """Other threads ask, so this must not write."""
        return self.inner.get_write_buffer_size()

    def __getattr__(self, name: str) -> Any:
        self._let_go()
        return getattr(self.inner, name)


def joining(protocol: Any, loop: asyncio.AbstractEventLoop) -> Any:
    """The same class of protocol, writing through a `Joiner`."""
    soon, connection_made = loop.call_soon, protocol.connection_made

    class Joining(protocol):  # type: ignore[misc]
        """Ignores a second `connection_made`, which comes when a `Brief` grows."""

        def connection_made(self, transport: Any) -> None:
            if not self.transport:
                connection_made(self, Joiner(transport, soon))

    return Joining


class Brief:
    """The transport of a connection that the loop need never know of, if one write ends it.

    That is how nginx talks to an app by default. For anything more it must grow: the loop's own
    transport then takes its place, and is told what this one was told meanwhile.
    """

    _is_growing = _is_closing = _is_paused = False

    def __init__(
        self,
        sock: socket.SocketType,
        peer: Any,
        protocol: Any,
        loop: asyncio.AbstractEventLoop,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._sock = sock
        self._peer = peer
        self._protocol = protocol
        self._loop = loop
        self._spawn = spawn
        self._unsent: list[bytes] = []

    def grow(self) -> None:
        if not self._is_growing and not self._is_closing:
            self._is_growing = True
            self._spawn(self._give_way())

    async def _give_way(self) -> None:
        protocol = self._protocol
        try:
            self._sock = sock = socket.socket(fileno=self._sock.detach())
            transport, _ = await self._loop.connect_accepted_socket(lambda: protocol, sock)
        except OSError:
            return self._end()
        protocol.transport.inner = transport
        if not transport.is_closing():
            transport.write(b"".join(self._unsent))
            if self._is_closing:
                transport.close()
            elif self._is_paused:
                transport.pause_reading()

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self.grow)
        self._unsent.append(data)

    def close(self) -> None:
        if not self._is_closing and not self._is_growing:
            rest = b"".join(self._unsent)
            if len(rest) > _PACKET:  # to close on a stray line end would drop what is not yet sent
                with suppress(OSError):
                    self._sock.recv(_PACKET)
            try:
                rest = rest[self._sock.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except OSError:  # the client has left
                rest = b""
            self._unsent = [rest]
            self.grow() if rest else self._end()
        self._is_closing = True

    def abort(self) -> None:
        self._unsent = []
        self.close()

    def _end(self) -> None:
        self._is_closing = True
        self._sock.close()
        self._loop.call_soon(self._protocol.connection_lost, None)
        self._protocol = None  # which holds us

    def is_closing(self) -> bool:
        return self._is_closing

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unsent))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name not in ("peername", "sockname"):
            return default
        address = self._peer if name == "peername" else self._sock.getsockname()
        return address[:2] if type(address) is tuple else address
