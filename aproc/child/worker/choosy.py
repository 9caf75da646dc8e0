"""Accepting for a WSGI worker, whose connections each need a thread."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from aproc.child.compat.uvicorn import has_a_whole_request, stays_open
from aproc.child.worker.internals import Internals
from aproc.child.worker.serving import HANDSHAKE, Acceptor
from aproc.child.worker.threads import Threads
from aproc.child.worker.transports import Brief

_TURNS_TO_A_REQUEST = 4  # of the loop, until it has read a request that came just after the accept
# Once so many requests in a row have ended so soon after one another, so many more are taken.
_STREAK, _QUICK, _AHEAD = 100, 0.005, 7

_Taken = tuple[socket.socket, Any, bytes]  # a connection, its peer, and what that has sent so far


class ChoosyAcceptor(Acceptor):
    """Takes a connection only when a thread is free, so that it goes to a worker that has one.

    It also takes one after a request has ended, or busy keep-alive clients would shut others out.
    And while clients queue for every worker and no request is slow, it takes a few ahead.
    """

    def __init__(
        self,
        internals: Internals,
        factory: Callable[[], asyncio.Protocol],
        threads: Threads,
        allows_brief: bool,
        **options: Any,
    ) -> None:
        super().__init__(internals, factory, **options)
        self._loop = internals.loop
        self._internals = internals
        self._threads = threads
        self._allows_brief = allows_brief
        self._listening: list[socket.socket] = []
        self._arriving: set[asyncio.Task[None]] = set()
        self._expected = 0  # connections whose request is about to ask for a thread
        self._ended_at = 0.0
        self._streak = 0
        self._is_paused = True
        self._has_vacancy = False

    async def start(self) -> None:
        self._listening = list(self._ctx.sockets)
        for sock in self._listening:
            sock.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        if self._is_paused:
            self._is_paused, self._threads.on_vacancy = False, None
            for sock in self._listening:
                self._loop.add_reader(sock.fileno(), self._fill)

    def _pause(self) -> None:
        if not self._is_paused:
            self._is_paused, self._threads.on_vacancy = True, self._on_vacancy
            for sock in self._listening:
                self._loop.remove_reader(sock.fileno())

    def _on_vacancy(self) -> None:
        last, self._ended_at = self._ended_at, monotonic()
        self._streak = self._streak + 1 if self._ended_at - last < _QUICK else 0
        if not self._has_vacancy:  # once for all the requests that end in this turn
            self._has_vacancy = True
            self._loop.call_soon(self._fill)

    def _fill(self) -> None:
        room = self._threads.count - self._threads.open - self._expected
        if self._has_vacancy:
            self._has_vacancy = False
            room = max(room + _AHEAD * (self._streak >= _STREAK), not self._expected)
        # System calls first and Python after: to alternate them costs a fifth more, in cold caches.
        taken: list[_Taken] = []
        try:
            while len(taken) < room and sum(self._take(each, taken) for each in self._listening):
                pass
        except OSError:  # out of descriptors, which may pass
            self._loop.call_later(0.1, self._fill)
            room = 0
        self._listen() if len(taken) < room else self._pause()
        if taken:
            self._expected += len(taken)
            turns = max([self._begin(*each) for each in taken])
            self._loop.call_soon(self._count_down, turns, len(taken))

    def _take(self, listener: socket.socket, taken: list[_Taken]) -> bool:
        try:
            connection, peer = listener.accept()
        except (BlockingIOError, ConnectionError):
            return False
        try:
            connection.setblocking(False)
            sent = connection.recv(1 << 14) if self._allows_brief else b""
        except OSError:
            sent = b""
        taken.append((connection, peer, sent))
        return True

    def _begin(self, connection: socket.socket, peer: Any, sent: bytes) -> int:
        """Returns the turns of the loop after which a prompt request will have been submitted."""
        if not sent:
            self._spawn(self._adopt(connection))
            return _TURNS_TO_A_REQUEST
        protocol: Any = self._factory()
        brief = Brief(connection, peer, protocol, self._loop, self._spawn)
        try:
            protocol.connection_made(brief)
            protocol.data_received(sent)
        except Exception as error:
            self._internals.failures.note("a connection", error)
            brief.abort()
        is_whole = has_a_whole_request(protocol)
        if not is_whole or stays_open(protocol):
            brief.grow()
        return 0 if is_whole else _TURNS_TO_A_REQUEST

    def _spawn(self, adoption: Coroutine[Any, Any, None]) -> None:
        self._arriving.add(task := self._loop.create_task(adoption))
        task.add_done_callback(self._arriving.discard)

    def _count_down(self, turns: int, count: int) -> None:
        if turns:
            self._loop.call_soon(self._count_down, turns - 1, count)
        else:
            self._expected -= count
            if self._is_paused:
                self._fill()

    def _takes_the_queue(self) -> bool:
        """In a deploy it is better left to the workers that have threads for it."""
        return self._internals.settings.reuse_port or self._internals.drain.is_hurried

    async def stop(self) -> None:
        self.close()
        await asyncio.sleep(0.01)  # for the master's word on what sort of drain this is
        await super().stop()
        if self._arriving:
            await asyncio.wait(self._arriving, timeout=HANDSHAKE)

    def close(self) -> None:
        self._pause()
        self._listening, self._threads.on_vacancy = [], None
