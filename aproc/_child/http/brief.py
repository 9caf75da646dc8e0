"""A shortcut between uvicorn and a socket, for a connection that carries one small request.

Setting up the loop's own transport is a third of the cost of such a request.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

_PACKET = 1 << 14
_METHODS = (
    *("write", "close", "abort", "is_closing", "pause_reading", "resume_reading"),
    *("get_write_buffer_size", "get_extra_info", "get_protocol"),
)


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
        vars(self).update({name: getattr(transport, name) for name in _METHODS})
        if not transport.is_closing():
            transport.write(b"".join(self._unsent))
            self._unsent.clear()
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
        if not self._protocol.is_sending:  # or else the protocol has a use for the socket
            self._sock.close()
        self._loop.call_soon(self._report_the_end)

    def _report_the_end(self) -> None:
        protocol, self._protocol = self._protocol, None  # it holds us
        protocol.connection_lost(None)
        self._sock.close()

    def get_protocol(self) -> Any:
        return self._protocol

    def is_closing(self) -> bool:
        return self._is_closing

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unsent))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "socket" and self._is_closing:
            return self._sock
        if name not in ("peername", "sockname"):
            return default
        address = self._peer if name == "peername" else self._sock.getsockname()
        return address[:2] if type(address) is tuple else address
