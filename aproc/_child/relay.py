"""The workers' output once the master is dead: the template passes it on, in whole lines."""

import os
import select
from collections.abc import Callable
from contextlib import suppress

_LONGEST = 1 << 20


class Relay:
    """Copies from workers' pipes to our own streams, within the template's poll loop."""

    def __init__(self, poll: "select.poll", keep_waiting: Callable[[], bool]) -> None:
        """`keep_waiting` is asked ten times a second while the reader is stuck."""
        self._poll = poll
        self._keep_waiting = keep_waiting
        self._pipes: dict[int, tuple[int, bytearray]] = {}

    def add(self, fd: int, target: int) -> None:
        os.set_blocking(fd, False)
        self._pipes.setdefault(fd, (target, bytearray()))
        self._poll.register(fd, select.POLLIN)

    def pass_on(self, fd: int) -> bool:
        """False once there is nothing more to read for now."""
        if fd not in self._pipes:
            return False
        target, pending = self._pipes[fd]
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return False
        pending += data
        end = len(pending) if len(pending) > _LONGEST else pending.rfind(b"\n") + 1
        self._write(target, pending[:end])
        del pending[:end]
        if not data:
            self._remove(fd)
        return bool(data)

    def finish(self, fd: int) -> None:
        while self.pass_on(fd):
            pass
        self._remove(fd)

    def _remove(self, fd: int) -> None:
        if fd in self._pipes:
            self._poll.unregister(fd)
            self._write(*self._pipes.pop(fd))

    def _write(self, target: int, data: bytearray) -> None:
        with suppress(OSError):
            for start in range(0, len(data), select.PIPE_BUF):
                while not select.select([], [target], [], 0.1)[1]:
                    if not self._keep_waiting():
                        return
                os.write(target, data[start : start + select.PIPE_BUF])
