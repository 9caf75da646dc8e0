"""A template's workers, once they are forked: reaping them, and keeping their deadlines.

The master keeps the deadlines while it can. When it is dead, or has become a version that cannot
supervise these workers, the template holds them to the same `lifecycle.step`.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic, sleep

from aproc._child.compat.spawning import TRACKER
from aproc._child.detached import Detached, marks_of
from aproc._child.plan import Plan
from aproc._host import processes, system
from aproc._life import life, lifecycle
from aproc._life.life import Force, Life, Notice, Phase, Terms
from aproc._wire import board, messages, signals
from aproc._wire.channel import Message
from aproc._wire.kinds import KINDS

_LOOK_AGAIN = 0.1  # seconds between two looks at the processes that a worker has left
# Seconds for which a fork counts as fresh. An older one has probably set signal handlers of its
# own, and may run its clean-up by `exec`.
_FRESH = 3.0
# Seconds that a failed batch's remaining processes get, such as a `tee` of its output.
_AFTER_A_FAILURE = 1.0


class Child:
    """One worker, as its template knows it."""

    def __init__(self, pid: int, fork: messages.Fork, plan: Plan, row: board.Row) -> None:
        self.pid = pid
        self.fork = fork
        self.kind = KINDS[fork.kind]
        self.settings = settings = plan.settings
        self.cancel_at = self.kill_at = inf  # when its lease runs out
        self.code: int | None = None  # once its top process has ended
        self.forced = False
        self.left_some = False  # what it left running had to be signalled
        self._row = row
        self._stop_signal = signals.by_name(settings.stop_signal)
        times = settings.start_timeout, settings.grace, settings.kill_after
        terms = Terms(self.kind, messages.Milestone.NONE, *times, stop_signal=self._stop_signal)
        self._life = Life(terms, monotonic(), None, Phase.READY, forked=True)
        self._drain_began_at = inf
        # The processes that it left and that we have signalled, each with whether it was a fresh
        # fork then.
        self._told: dict[int, bool] = {}
        self._has_only_leftovers = False  # it is a batch that has ended, and its processes have not
        # When those processes are next signalled. The renewal of a lease does not move this.
        self._leftovers_at = inf
        self._leftovers_kill_after = settings.kill_after

    @property
    def due(self) -> float:
        return min(self.cancel_at, self.kill_at, self._leftovers_at, lifecycle.due(self._life))

    def drain(self, patient: bool = False, grace: float = inf, kill_after: float = inf) -> None:
        """Drain the worker as the master would have. A batch gets no signal, only its deadline."""
        now = monotonic()
        self._drain_began_at = min(self._drain_began_at, now)
        if self.fork.depth:
            self._feed(life.Kill("a trial has nothing to finish"))
        elif self._has_only_leftovers and not patient:
            self._leftovers_kill_after = min(kill_after, self._leftovers_kill_after)
            wait = self._leftovers_kill_after if self.left_some else min(grace, self.settings.grace)
            self._leftovers_at = min(self._leftovers_at, now + wait)
        elif not grace or (self._row[board.IMPORTING] and not self.kind.batch):
            # A worker that is still importing has no work in hand, and an import can hang.
            self._feed(life.Drain("stop", within=(0, kill_after)))
            self._feed(life.Cancel("it has no time left") if kill_after else life.Kill("forced"))
        else:
            self._feed(life.Drain("stop", patient, within=(grace, kill_after)))

    def enforce(self, now: float) -> None:
        if now >= self.cancel_at:
            self.cancel_at = inf
            self._feed(life.Cancel("its lease has run out"))
        if now >= self.kill_at:
            self.kill_at = inf
            self._feed(life.Kill("its lease has run out"))
        if now >= lifecycle.due(self._life):
            self._feed(Notice.TICK)
        if now >= self._leftovers_at:
            self._signal_leftovers(signal.SIGKILL if self.left_some else self._stop_signal)

    def _feed(self, event: life.Event) -> None:
        now = monotonic()
        until = board.busy_until(self._row, self._drain_began_at, self.settings.kill_after)
        seen = life.Observed(board.running(self._row), inf if self.kind.batch else until)
        self._life, _ = lifecycle.step(self._life, seen, now)
        self._life, actions = lifecycle.step(self._life, event, now)
        for action in actions:
            if isinstance(action, life.ShowStacks):  # there is no master to log them
                self._feed(life.Kill(action.reason))
            elif isinstance(action, life.Signal) and self._life.force is Force.NONE:
                self._ask_to_drain()
            elif isinstance(action, life.Signal):
                self._force(action)

    def _ask_to_drain(self) -> None:
        """Send the stop signal only once, since many programs take a second to mean "stop now"."""
        if not self.kind.batch and not self._row[board.SIGNALLED]:
            self._row[board.SIGNALLED] = board.TOP_PROCESS
            if self.code is None:
                system.send_signal(self.pid, None, self._stop_signal)

    def _force(self, order: life.Signal) -> None:
        if self._has_only_leftovers:  # the batch has its outcome, and this does not change it
            if order.number == signal.SIGKILL:
                self._signal_leftovers(signal.SIGKILL)
            elif not self.left_some:
                self._signal_leftovers(self._stop_signal)
            return
        self.forced = True
        if order.group:
            self._row[board.SIGNALLED] = board.WHOLE_GROUP
            system.signal_group(self.pid, order.number)
        elif self.code is None:
            system.send_signal(self.pid, None, order.number)

    def _signal_leftovers(self, number: int) -> None:
        is_last = number == signal.SIGKILL
        self.left_some = True
        self._leftovers_at = inf if is_last else monotonic() + self._leftovers_kill_after
        system.signal_group(self.pid, number)

    @property
    def has_finished_unasked(self) -> bool:
        """Whether it is a service's program that exited with 0, as one does that daemonizes."""
        is_a_server = self.kind.program and not self.kind.batch
        return is_a_server and self.code == 0 and not self._row[board.SIGNALLED]

    def lingers(self) -> bool:
        """For a worker whose top process has ended: whether to wait for its other processes.

        If a program was asked to stop, each process that it leaves behind gets the signal in turn.

        What a batch has left of its own accord, as with `&`, has `grace` to finish.
        """
        # The signal may also have come from elsewhere, such as systemd.
        asked = self._row[board.SIGNALLED] or self.code == -self._stop_signal
        if not system.group_exists(self.pid):
            return False
        if not (self.kind.program and asked):
            if self.kind.is_a_users_batch and not self._has_only_leftovers:
                self._has_only_leftovers, grace = True, self.settings.grace
                wait = min(grace, _AFTER_A_FAILURE) if self.code else grace
                self._leftovers_at = monotonic() + wait
            return self._has_only_leftovers
        for pid in processes.children():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.pid and self._row[board.SIGNALLED] != board.WHOLE_GROUP:
                    self._ask_to_end(pid)
        return True

    def _ask_to_end(self, pid: int) -> None:
        """Signal a process that a program has left behind.

        A shell's fresh fork still has the shell's handler, which catches the signal and loses it at
        the `exec`. So such a process is signalled once more after that.
        """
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
        self._detached = Detached()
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
            # We get no signal when an orphan becomes our child, so we have to look.
            self._end_lingerers()
            self._detached.sweep(self.by_pid)
        is_watching = ending and (self._lingering or self._detached.are_alive)
        again = now + _LOOK_AGAIN if is_watching else inf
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
            del self.by_pid[child.pid]
            has_detached = False
            if not child.kind.batch:  # a batch may start a daemon on purpose
                marks = marks_of(child.pid, child.fork)
                has_detached = self._detached.end(
                    marks, child.pid, child.settings.grace, self.by_pid
                )
            if child.has_finished_unasked:
                child.left_some = has_detached or system.group_exists(child.pid)
            # The group's id cannot be reused while any member lives.
            system.signal_group(child.pid, signal.SIGKILL)
            self._timed.discard(child)
            self._lingering.discard(child)
            self._on_end(child)
            is_a_daemon = child.has_finished_unasked and child.left_some
            self._tell(
                messages.Exited(
                    child.fork.worker, child.code, child.forced, child.left_some, is_a_daemon
                )
            )


def await_trackers(orphans: set[int]) -> None:
    """Give the trackers of `multiprocessing` time to remove killed workers' shared memory."""
    give_up_at = monotonic() + _AFTER_A_FAILURE
    for pid in orphans:
        while TRACKER in (processes.cmdline(pid) or "") and monotonic() < give_up_at:
            sleep(0.005)
