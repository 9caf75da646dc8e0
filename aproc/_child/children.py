"""A template's workers, once they are forked: reaping them, and keeping their deadlines.

The master keeps the deadlines while it can. These are for when it is dead, stopped or replaced.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic, sleep

from aproc._child.compat.spawning import TRACKER
from aproc._child.plan import Plan
from aproc._host import processes, system
from aproc._wire import board, messages, signals
from aproc._wire.channel import Message
from aproc._wire.kinds import KINDS

_LOOK_AGAIN = 0.1  # at the open jobs, in a patient drain
_FRESH = 3.0  # an older fork has set handlers of its own, and may run a clean-up by `exec`
_LAST_WORDS = 1.0  # for what a failed batch has left, such as a `tee` of its output


class Child:
    """One worker, as its template knows it."""

    def __init__(self, pid: int, fork: messages.Fork, plan: Plan, row: board.Row) -> None:
        self.pid = pid
        self.fork = fork
        self.kind = KINDS[fork.kind]
        self.settings = plan.settings
        self.cancel_at = self.kill_at = inf
        self.code: int | None = None  # once its top process has ended
        self.forced = False
        self.left_some = False  # it is a batch, and what it left running had to be signalled
        self._row = row
        self._stop_signal = signals.by_name(plan.settings.stop_signal)
        self._told: dict[int, bool] = {}  # what it left and we signalled: was each a fresh fork?
        self._patient_since = self._look_at = inf
        self._has_waited = False
        self._is_outlived = False  # it is a batch that has ended, and its processes have not
        self._leftovers_at = inf  # when they are next signalled; no lease's renewal moves this
        self._leftovers_kill_after = plan.settings.kill_after

    @property
    def due(self) -> float:
        return min(self.cancel_at, self.kill_at, self._look_at, self._leftovers_at)

    def drain(self, patient: bool = False, grace: float = inf, kill_after: float = inf) -> None:
        """What the master would have done. A batch is only given its time."""
        grace, now = min(grace, self.settings.grace), monotonic()
        if self._row[board.IMPORTING] and not self.kind.batch:  # an import can hang
            grace = 0
        if patient:
            self._patient_since = min(self._patient_since, now)
            self._look_at = self._patient_since + grace
        elif self._is_outlived:
            self._leftovers_kill_after = kill_after = min(kill_after, self._leftovers_kill_after)
            wait = kill_after if self.left_some else grace
            self._leftovers_at = min(self._leftovers_at, now + wait)
        else:
            self._hold_to(now + grace, min(kill_after, self.settings.kill_after))
        if self.fork.depth:  # a trial has nothing to finish, and an import can hang
            self.kill_at = 0
        elif not self.kind.batch and not self._row[board.DISMISSED]:  # twice may mean "at once"
            self._row[board.DISMISSED] = board.TOP
            if self.code is None:
                system.send_signal(self.pid, None, self._stop_signal)

    def _hold_to(self, cancel_at: float, kill_after: float) -> None:
        self._look_at = inf
        self.cancel_at = min(self.cancel_at, cancel_at)
        self.kill_at = min(self.kill_at, self.cancel_at + kill_after)

    def enforce(self, now: float) -> None:
        settings = self.settings
        if now >= self._look_at:
            until = board.busy_until(self._row, self._patient_since, settings.kill_after)
            if self.kind.batch or now < until:
                self._look_at, self._has_waited = now + _LOOK_AGAIN, True
            else:  # once its work is over, it has grace again to clean up
                more = settings.grace if self._has_waited and not until else 0
                self._hold_to(now + more, settings.kill_after)
        if self._is_outlived:
            self._see_off_leftovers(now)
        self.forced |= now >= min(self.cancel_at, self.kill_at)
        if now >= self.kill_at:
            self.cancel_at = self.kill_at = inf
            system.signal_group(self.pid, signal.SIGKILL)
        elif now >= self.cancel_at:
            self.cancel_at = inf
            if self.kind.program:
                self._row[board.DISMISSED] = board.ALL
                system.signal_group(self.pid, self._stop_signal)
            else:
                system.send_signal(self.pid, None, signals.CANCEL)

    def _see_off_leftovers(self, now: float) -> None:
        """At their own deadline or the batch's, whose outcome that does not change."""
        if now >= self.kill_at or (self.left_some and now >= self._leftovers_at):
            self.left_some, self._leftovers_at, self.kill_at = True, inf, inf
            system.signal_group(self.pid, signal.SIGKILL)
        elif now >= min(self.cancel_at, self._leftovers_at) and not self.left_some:
            self.left_some, self._leftovers_at = True, now + self._leftovers_kill_after
            system.signal_group(self.pid, self._stop_signal)
        if self.left_some:
            self.cancel_at = inf

    def lingers(self) -> bool:
        """Its top process has ended. If that was asked to, what it left is asked in turn.

        What a batch has left of its own accord, as with `&`, has `grace` to finish.
        """
        asked = self._row[board.DISMISSED] or self.code == -self._stop_signal  # by systemd, say
        if not system.group_exists(self.pid):
            return False
        if not (self.kind.program and asked):
            if self.kind.is_a_users_batch and not self._is_outlived:
                self._is_outlived, grace = True, self.settings.grace
                wait = min(grace, _LAST_WORDS) if self.code else grace
                self._leftovers_at = monotonic() + wait
            return self._is_outlived
        for pid in processes.children():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.pid and self._row[board.DISMISSED] != board.ALL:
                    self._ask_to_end(pid)
        return True

    def _ask_to_end(self, pid: int) -> None:
        """Once, or once more after an `exec`: a shell's fresh fork catches it, and forgets it."""
        if self._told.get(pid) is False:
            return
        found = processes.look_up(pid)
        if pid not in self._told or (found and not found.is_a_copy):
            self._told[pid] = bool(found and found.is_a_copy and processes.age(found) < _FRESH)
            os.kill(pid, self._stop_signal)


class Children:
    """All the live workers of a template."""

    def __init__(self, tell: Callable[[Message], None], on_end: Callable[[Child], None]) -> None:
        self.by_pid: dict[int, Child] = {}
        self._timed: set[Child] = set()
        self._lingering: set[Child] = set()
        self._tell = tell
        self._on_end = on_end

    def find(self, worker: int) -> list[Child]:
        found = [child for child in self.by_pid.values() if child.fork.worker == worker]
        self._timed.update(found)
        return found

    def set_deadlines(self, deadlines: messages.Deadlines) -> None:
        for child in self.find(deadlines.worker):
            child.cancel_at, child.kill_at = deadlines.cancel_at, deadlines.kill_at

    def dismiss(self, order: messages.Dismiss) -> None:
        self.reap()  # the master may have seen a batch end before we have
        for child in self.find(order.worker):
            child.drain(order.patient, order.grace, order.kill_after)

    def drain_all(self, only_helpers: bool = False) -> None:
        for child in self.by_pid.values():
            if child.kind.helper or not only_helpers:
                child.drain()
                self._timed.add(child)

    def enforce(self, ending: bool = True) -> float:
        """Act on the deadlines that have passed, and return the next."""
        now = monotonic()
        for child in self._timed:
            child.enforce(now)
        if ending:
            self._end_lingerers()  # a process that is handed to us brings no signal
        again = now + _LOOK_AGAIN if self._lingering and ending else inf
        return min([again, *(child.due for child in self._timed)])

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not (child := self.by_pid.get(pid)):
                    continue  # an orphan that we adopted
                if os.WIFSTOPPED(status):
                    self._tell(messages.Suspended(child.fork.worker, os.WSTOPSIG(status)))
                else:
                    child.code = os.waitstatus_to_exitcode(status)
                    self._lingering.add(child)
                    self._timed.add(child)
        self._end_lingerers()

    def _end_lingerers(self) -> None:
        for child in [each for each in self._lingering if not each.lingers()]:
            assert child.code is not None
            # The group's id cannot be reused while any member lives.
            system.signal_group(child.pid, signal.SIGKILL)
            del self.by_pid[child.pid]
            self._timed.discard(child)
            self._lingering.discard(child)
            self._on_end(child)
            self._tell(
                messages.Exited(child.fork.worker, child.code, child.forced, child.left_some)
            )


def await_trackers(orphans: set[int]) -> None:
    """Those of `multiprocessing` may be removing the shared memory of workers that were killed."""
    patience = monotonic() + _LAST_WORDS
    for pid in orphans:
        while TRACKER in (processes.cmdline(pid) or "") and monotonic() < patience:
            sleep(0.005)
