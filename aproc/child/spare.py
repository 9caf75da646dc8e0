"""A fork that is made in advance, so that a respawn does not wait for one.

It waits inside a fork hook that is older than the app's own, so those run when it becomes a worker,
as they would after a fresh fork.
"""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from aproc import system
from aproc.child.plan import Inheritance
from aproc.wire import channel
from aproc.wire.protocol import HELD_SIGNALS


class Spare:
    def __init__(self, prepare: Callable[[], None]) -> None:
        """Make this before the app is imported. Each spare calls `prepare` before it waits."""
        self.pid = 0
        self._prepare = prepare
        self._far: socket.socket | None = None
        self._given: Inheritance | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def fork(self) -> Inheritance | None:
        """Returns None in the template, and in the spare what it was sent to be a worker with."""
        with suppress(OSError):  # at a resource limit, workers come first
            self._near, self._far = socket.socketpair()
            try:
                self.pid = os.fork()
            finally:
                self._far.close()
                self._far = None
                if not self.pid:
                    self._near.close()
        return self._given

    def employ(self, given: Inheritance) -> int:
        """The PID of the new worker, or 0 if there was no spare to make it of."""
        if self.pid:
            try:
                channel.send(self._near, channel.encode(**given.request), given.all)
            except OSError:
                self.dismiss()
        return self._forget()

    def dismiss(self) -> None:
        if pid := self._forget():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def lost(self, is_stopped: bool) -> None:
        if is_stopped:
            self.dismiss()
        self._forget()

    def _forget(self) -> int:
        pid, self.pid = self.pid, 0
        if pid:
            self._near.close()
        return pid

    def _after_fork(self) -> None:
        if not self._far or self._given:  # a later hook may fork too
            return
        try:
            self._near.close()
            self._prepare()
            self._given = _wait(self._far)
        finally:
            if not self._given:
                os._exit(1)


def _wait(sock: socket.socket) -> Inheritance | None:
    """A signal ends the wait, rather than stay pending for a worker that does not exist yet."""
    meant: list[int] = []

    def on_signal(number: int, _: object) -> None:
        try:
            sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            raise SystemExit from None
        meant.append(number)  # it came after the request, so it is for the worker

    handlers = {number: system.set_handler(number, on_signal) for number in HELD_SIGNALS}
    sock.setblocking(True)  # whatever default timeout the app has set
    system.set_mask(signal.SIG_UNBLOCK, HELD_SIGNALS)
    sock.recv(1, socket.MSG_PEEK)
    system.set_mask(signal.SIG_BLOCK, HELD_SIGNALS)
    for number, handler in handlers.items():
        system.set_handler(number, handler or 0)
    for early in meant:
        signal.raise_signal(early)
    data, fds = channel.receive(sock)
    if not data:
        return None
    given = Inheritance.sort(channel.Decoder().feed(data)[0], fds)
    for fd in (given.lifeline_hold, *given.output_read):
        os.close(fd)
    return given
