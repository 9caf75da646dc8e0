"""Accepting for a WSGI worker, whose requests each need a thread."""

import asyncio
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from aproc._child.compat.uvicorn import has_a_whole_request, stays_open
from aproc._child.http.accepting import Accepted, Acceptor
from aproc._child.http.one_shot import OneShotTransport
from aproc._child.worker.internals import Internals
from aproc._child.worker.threads import Threads

# passes of the event loop until it has read a request that came just after the accept
_PASSES_TO_A_REQUEST = 4
_FIRST_READ = 1 << 14
# A request crosses to a thread and back, and for the quickest that is half of their cost. So once
# this many in a row have ended this soon after one another, a few connections are taken ahead.
_STREAK, _QUICK, _AHEAD = 100, 0.002, 7


class WsgiAcceptor(Acceptor):
    """Takes a connection only when a thread is free, so that it goes to a worker that has one.

    It also takes one after a request has ended, or busy keep-alive clients would shut others out.
    """

    def __init__(
        self,
        internals: Internals,
        factory: Callable[[], asyncio.Protocol],
        threads: Threads,
        allows_one_shot: bool,
        **tls: Any,
    ) -> None:
        super().__init__(internals, factory, **tls)
        self._threads = threads
        self._allows_one_shot = allows_one_shot
        self._expected = 0  # connections whose request is about to ask for a thread
        self._has_vacancy = False
        self._ended_at = 0.0
        self._streak = 0
        threads.on_vacancy = self._on_vacancy

    def _on_vacancy(self) -> None:
        last, self._ended_at = self._ended_at, monotonic()
        self._streak = self._streak + 1 if self._ended_at - last < _QUICK else 0
        if not (self._is_listening or self._has_vacancy):  # once for all that end in this turn
            self._has_vacancy = True
            self._loop.call_soon(self._accept)

    def _accept(self) -> None:
        room = self._threads.count - self._threads.open - self._expected
        if self._has_vacancy and self._streak >= _STREAK:
            room += _AHEAD
        if self._has_vacancy and not self._expected:
            room = max(room, 1)
        self._has_vacancy = False
        self._take(room)

    def _has_room_after(self, taken: int, room: int) -> bool:
        return taken < room

    def _begin_all(self, taken: list[Accepted]) -> None:
        self._expected += len(taken)
        passes = max([self._begin(*each) for each in taken])
        self._loop.call_soon(self._count_down, passes, len(taken))

    def _begin(self, sock: socket.socket, peer: Any, protocol: asyncio.Protocol) -> int:
        """Returns the turns of the loop after which a prompt request will have been submitted."""
        try:
            sent = sock.recv(_FIRST_READ) if self._allows_one_shot else b""
        except OSError:
            sent = b""
        if not sent:
            self._spawn(self._adopt(sock, protocol))
            return _PASSES_TO_A_REQUEST
        one_shot: Any = OneShotTransport(sock, peer, protocol, self._loop, self._spawn)
        try:
            protocol.connection_made(one_shot)
            protocol.data_received(sent)
        except Exception as error:
            self._internals.failures.note("a connection", error)
            one_shot.abort()
        is_whole = has_a_whole_request(protocol)
        if not is_whole or stays_open(protocol):
            one_shot.switch_to_loop()
        return 0 if is_whole else _PASSES_TO_A_REQUEST

    def _count_down(self, passes: int, count: int) -> None:
        if passes:
            self._loop.call_soon(self._count_down, passes - 1, count)
        else:
            self._expected -= count
            if not self._is_listening:
                self._accept()

    async def _takes_the_queue(self) -> bool:
        """Whether to accept all that is waiting.

        In a deploy, workers with free threads take it instead.
        """
        # This gives the master's message time to say what sort of drain this is.
        await asyncio.sleep(0.01)
        return self._internals.settings.reuse_port or self._internals.drain.is_held_to_grace
