"""A template's workers, once they are forked: reaping them, and keeping their deadlines.

The master keeps the deadlines while it can. These are for when it is dead or stopped.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

from aproc._host import system
from aproc._wire import messages, signals
from aproc._wire.channel import Message
from aproc._wire.kinds import KINDS
from aproc.child.plan import Plan


class Child:
    """One worker, as its template knows it."""

    def __init__(self, pid: int, fork: messages.Fork, plan: Plan) -> None:
        self.pid = pid
        self.fork = fork
        self.kind = KINDS[fork.kind]
        self.settings = plan.settings
        self.cancel_at = self.kill_at = inf

    def drain(self) -> None:
        """What the master would have done. A batch is only given its time."""
        self.cancel_at = min(self.cancel_at, monotonic() + self.settings.grace)
        self.kill_at = min(self.kill_at, self.cancel_at + self.settings.kill_after)
        if self.fork.errand:  # a scout has nothing to finish, and an import can hang
            self.kill_at = 0
        elif not self.kind.batch:
            self._signal(signal.SIGTERM)

    def enforce(self, now: float) -> None:
        if now >= self.kill_at:
            self.cancel_at = self.kill_at = inf
            system.signal_group(self.pid, signal.SIGKILL)
        elif now >= self.cancel_at:
            self.cancel_at = inf
            self._signal(signal.SIGTERM if self.kind.program else signals.CANCEL)

    def _signal(self, number: int) -> None:
        if self.kind.program:
            system.signal_group(self.pid, number)
        else:
            system.send_signal(self.pid, None, number)


class Children:
    """All the live workers of a template."""

    def __init__(self, tell: Callable[[Message], None], on_end: Callable[[Child], None]) -> None:
        self.by_pid: dict[int, Child] = {}
        self._timed: set[Child] = set()
        self._tell = tell
        self._on_end = on_end

    def set_deadlines(self, deadlines: messages.Deadlines) -> None:
        for child in self.by_pid.values():
            if child.fork.worker == deadlines.worker:
                child.cancel_at, child.kill_at = deadlines.cancel_at, deadlines.kill_at
                self._timed.add(child)

    def drain_all(self) -> None:
        for child in self.by_pid.values():
            child.drain()
            self._timed.add(child)

    def enforce(self) -> float:
        """Act on the deadlines that have passed, and return the next."""
        now = monotonic()
        for child in self._timed:
            child.enforce(now)
        return min((min(child.cancel_at, child.kill_at) for child in self._timed), default=inf)

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not (child := self.by_pid.get(pid)):
                    continue  # an orphan that we adopted
                if os.WIFSTOPPED(status):
                    self._tell(messages.Suspended(child.fork.worker, os.WSTOPSIG(status)))
                else:
                    self._end(child, os.waitstatus_to_exitcode(status))

    def _end(self, child: Child, code: int) -> None:
        # The group's id cannot be reused while any member lives.
        system.signal_group(child.pid, signal.SIGKILL)
        del self.by_pid[child.pid]
        self._timed.discard(child)
        self._on_end(child)
        self._tell(messages.Exited(child.fork.worker, code))
