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


class OneShotTransport:
    """A transport that the event loop never knows of, for a connection that one write ends.

    That is how nginx talks to an app by default. If the connection needs anything more, the event
    loop's own transport takes this one's place, and is given what was written meanwhile.
    """

    _is_switching = _is_closing = _is_paused = False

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

    def switch_to_loop(self) -> None:
        if not self._is_switching and not self._is_closing:
            self._is_switching = True
            self._spawn(self._switch())

    async def _switch(self) -> None:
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
            self._loop.call_soon(self.switch_to_loop)
        self._unsent.append(data)

    def close(self) -> None:
        if not self._is_closing and not self._is_switching:
            rest = b"".join(self._unsent)
            # Closing a socket that has unread data, even a stray line end, resets it and drops what
            # is not yet sent.
            if len(rest) > _PACKET:
                with suppress(OSError):
                    self._sock.recv(_PACKET)
            try:
                rest = rest[self._sock.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except OSError:  # the client has left
                rest = b""
            self._unsent = [rest]
            if rest:
                self.switch_to_loop()
            else:
                self._end()
        self._is_closing = True

    def abort(self) -> None:
        self._unsent = []
        self.close()

    def _end(self) -> None:
        self._is_closing = True
        # A client that is still sending needs a lingering close.
        if not self._protocol.is_sending:
            self._sock.close()
        self._loop.call_soon(self._report_the_end)

    def _report_the_end(self) -> None:
        protocol, self._protocol = self._protocol, None  # this breaks a reference cycle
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
