"""One place in a group, and the rules for keeping a worker in it.

A slot has at most one current worker and one proposed successor. A worker that begins to drain
leaves its slot at once.
"""

import asyncio
import random
from time import monotonic
from typing import TYPE_CHECKING

from aproc._master.core import rules
from aproc._master.core.generation import Source
from aproc._master.process.worker import Change, Exit, Worker
from aproc._text import seconds
from aproc._wire.protocol import Role
from aproc.reports import WorkerStatus
from aproc.timers import Timer

if TYPE_CHECKING:
    from aproc._master.core.service import Service

_RECALL_PAUSE = 0.1  # keeps a worker that signals itself at boot from spinning


class Slot:
    def __init__(self, group: "Service", source: Source, index: int, role: Role) -> None:
        self.source = source
        self.index = index
        self.role = role
        self.worker: Worker | None = None
        self.successor: Worker | None = None
        self.held = False  # start nobody for now
        self.done = False
        self.served = False  # a worker has been ready here, or has finished its work
        self.settled = asyncio.Event()  # served, or has failed enough to say that it will not be
        self.restarts = 0
        self.last_exit: Exit | None = None
        self._group = group
        self._failures = 0
        self._pause: Timer | None = None

    def ensure(self) -> None:
        """Start a worker if this slot should have one and can."""
        idle = not (self.worker or self.done or self.held or self._pause)
        if idle and self.source.template and self._group.may_spawn(self):
            self.worker = self._spawn(self.source)

    def propose(self, source: Source) -> Worker:
        self.successor = self._spawn(source)
        return self.successor

    def promote(self, source: Source, reason: str, gentle: bool) -> Worker | None:
        """Make the successor current, and drain and return the worker that it replaces."""
        if not (new := self.successor):
            return None
        old, self.worker, self.successor, self.source = self.worker, new, None, source
        self._failures = 0
        self._end_pause()
        self._group.set_done(self, False)
        self._note_readiness(new)
        if old:
            old.drain(reason, gentle=gentle)
        return old

    def withdraw(self, reason: str) -> None:
        successor, self.successor = self.successor, None
        if successor:
            successor.withdrawn = successor.state is rules.State.STARTING
            successor.drain(reason)

    def close(self, reason: str, gentle: bool = False) -> None:
        worker, self.worker, self.held = self.worker, None, True
        self._end_pause()
        self.withdraw(reason)
        self.settled.set()
        if worker:
            worker.drain(reason, gentle=gentle)

    def _spawn(self, source: Source) -> Worker:
        worker = self._group.spawn_for(self, source)
        worker.observers.append(self._observe)
        return worker

    def _observe(self, worker: Worker, change: Change) -> None:
        if worker is self.successor and change in (Change.DRAINING, Change.EXITED):
            self.successor = None
        if worker is not self.worker:
            if change is Change.EXITED:
                self._group.report_exit(worker, self._outlook())
                self.ensure()  # a singleton has been waiting for this
        elif change is Change.EXITED:
            self._group.report_exit(worker, self._replace_dead(worker))
        elif change is Change.DRAINING:
            self._replace_leaver(worker)
        else:
            self._note_readiness(worker)
        if change is Change.EXITED:
            self._group.check_finished()

    def _outlook(self) -> str:
        if self._group.stopped or self.done:
            return "it will not be restarted"
        if self.worker:
            return f"{self.worker} has its place"
        return "its slot is closed" if self.held and self.settled.is_set() else "another follows"

    def _note_readiness(self, worker: Worker) -> None:
        if worker.state is rules.State.READY:
            self.served = True
            self.settled.set()
            if worker.retiring:
                self._group.recycle(self)

    def _take_successor(self) -> bool:
        if self.successor and self.successor.template is self.source.template:
            self.worker, self.successor = self.successor, None
        return self.worker is not None

    def _replace_leaver(self, worker: Worker) -> None:
        """Somebody else's signal, or a lost lease, has begun a drain."""
        self.worker = None
        if worker.unbidden:
            self.last_exit = Exit(None, f"drained because {worker.drained}", False)
            if worker.settings.restart == "never" and self.role is not Role.PROBE:
                self._finish()
                return
            self._count_restart()
        if not self._take_successor():
            self._start_after(_RECALL_PAUSE if monotonic() - worker.born < 1 else 0)

    def _replace_dead(self, worker: Worker) -> str:
        """Apply the restart policy, and say what happens next."""
        assert worker.exit
        settings, failed = worker.settings, worker.exit.failed
        self.worker, self.last_exit = None, worker.exit
        policy = "always" if self.role is Role.PROBE else settings.restart
        planned = bool(worker.retiring) and not failed
        self.served |= not failed
        if not planned and not rules.restarts(policy, failed):
            self._finish()
            return "it will not be restarted"
        if not planned and not self._group.may_restart(self):
            return "that is one restart too many"
        self._count_restart()
        if self._take_successor():
            return f"{self.worker} has its place"
        blameless = planned or (self.role is Role.POOL and worker.announced)  # a call's doing
        if blameless or monotonic() - worker.born >= rules.HEALTHY_AFTER:
            self._failures = 0
        self._failures += 1
        if self.served or self.restarts >= rules.START_TRIES:
            self.settled.set()
        pause = rules.backoff(self._failures, settings.max_backoff, random.random())
        self._start_after(pause)
        if not self.source.template:
            return "restarting it once there is a new template"
        return f"restarting it in {seconds(pause)}" if pause else "restarting it now"

    def _finish(self) -> None:
        self._group.set_done(self, True)
        self.settled.set()

    def _count_restart(self) -> None:
        self.restarts += 1
        self._group.totals["restarts"] += self.role is not Role.PROBE

    def _start_after(self, pause: float) -> None:
        def resume() -> None:
            self._pause = None
            self.ensure()

        if pause:
            self._pause = self._group.runtime.wheel.call_later(pause, resume)
        else:
            self.ensure()

    def _end_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None

    def vacancy(self) -> WorkerStatus:
        """The status of this slot while it has no worker."""
        return WorkerStatus(
            None,
            self.index,
            "done" if self.done else "backoff",
            self.source.generation,
            self.restarts,
            self.last_exit and self.last_exit.reason,
        )
