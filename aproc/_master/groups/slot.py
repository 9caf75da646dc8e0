"""One place in a service, and the rules for keeping a worker in it.

A slot has at most one current worker and one proposed successor. A worker that begins to drain
leaves its slot at once.
"""

import asyncio
import random
from time import monotonic
from typing import TYPE_CHECKING

from aproc._life.life import Change
from aproc._life.verdicts import Exit
from aproc._master.core import rules
from aproc._master.groups.group import report_exit
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Worker
from aproc._text import seconds
from aproc._wire.messages import Ending
from aproc.reports import WorkerStatus
from aproc.timers import Timer

if TYPE_CHECKING:
    from aproc._master.groups.service import Service

_RECALL_PAUSE = 0.1  # keeps a worker that signals itself at boot from spinning


class Slot:
    """The place with one `index`, which outlives the workers that fill it."""

    def __init__(self, group: "Service", generation: Generation, index: int) -> None:
        self.generation = generation
        self.index = index
        self.worker: Worker | None = None
        self.successor: Worker | None = None
        self.held = False  # start nobody for now
        self.done = False
        self.served = False  # a worker has been ready here, or has finished its work
        self.decided = asyncio.Event()  # served, or has failed enough to say that it will not be
        self.restarts = 0
        self.last_exit: Exit | None = None
        self.failed_import: Ending | None = None  # of the last worker, if it got no further
        self._group = group
        self._failures = 0
        self._pause: Timer | None = None

    def ensure(self) -> None:
        """Start a worker if this slot should have one and can."""
        idle = not (self.worker or self.done or self.held or self._pause)
        if idle and self.generation.template and self._group.may_spawn(self, self.generation):
            self.worker = self._group.spawn_for(self, self.generation)

    def propose(self, generation: Generation) -> Worker:
        self.successor = self._group.spawn_for(self, generation)
        return self.successor

    def promote(self, generation: Generation, reason: str) -> Worker | None:
        """Make the successor current, and drain and return the worker that it replaces."""
        if not (new := self.successor):
            return None
        old, self.worker, self.successor, self.generation = self.worker, new, None, generation
        self._failures = 0
        self._end_pause()
        self.done = False
        self._note_readiness(new)
        if old:
            old.drain(reason, patient=True)
        return old

    def withdraw(self, reason: str) -> None:
        successor, self.successor = self.successor, None
        if successor:
            successor.called_off = not successor.life.was_ready
            successor.drain(reason, patient=successor.life.was_ready)

    def close(self, reason: str, patient: bool = False) -> None:
        worker, self.worker, self.held = self.worker, None, True
        self._end_pause()
        self.withdraw(reason)
        self.decided.set()
        if worker:
            worker.drain(reason, patient=patient)

    def on_change(self, worker: Worker, change: Change) -> None:
        if worker is self.successor and change in (Change.DRAINING, Change.EXITED):
            self.successor = None
        if worker is not self.worker:
            if change is Change.EXITED:
                report_exit(worker, self._outlook())
        elif change is Change.EXITED:
            report_exit(worker, self._replace_dead(worker))
        elif change is Change.DRAINING:
            self._replace_leaver(worker)
        else:
            self._note_readiness(worker)

    def _outlook(self) -> str:
        if not self._group.is_wanted or self.done:
            return "it will not be restarted"
        if self.worker:
            return f"{self.worker} has its place"
        return "another follows" if self in self._group.slots else "its slot is closed"

    def _note_readiness(self, worker: Worker) -> None:
        if worker.is_ready:
            self.served = True
            self.decided.set()
            if worker.life.retiring:
                self._group.recycler.add(self)

    def _take_successor(self) -> bool:
        if self.successor and self.successor.generation is self.generation:
            self.worker, self.successor = self.successor, None
        return self.worker is not None

    def _replace_leaver(self, worker: Worker) -> None:
        """Somebody else's signal, a lost lease or a stop-first replacement has begun a drain."""
        self.worker = None
        if worker.life.unbidden:
            self.last_exit = Exit(None, f"drained because {worker.life.drained}", False)
            if worker.settings.restart == "never":
                self._finish()
                return
            self._count_restart()
        if not self._take_successor():
            self._start_after(_RECALL_PAUSE if monotonic() - worker.life.born < 1 else 0)

    def _replace_dead(self, worker: Worker) -> str:
        """Apply the restart policy, and say what happens next."""
        assert worker.exit
        settings, life, failed = worker.settings, worker.life, worker.exit.failed
        self.worker, self.last_exit = None, worker.exit
        self.failed_import = life.ending if life.ending and life.ending.in_import else None
        planned = bool(life.retiring) and not failed
        self.served |= not failed
        if not planned and not rules.restarts(settings.restart, failed):
            self._finish()
            return "it will not be restarted"
        if not planned and not self._group.may_restart(self):
            return "that is one restart too many"
        self._count_restart()
        if self._take_successor():
            return f"{self.worker} has its place"
        # A pool's worker that dies once it is ready was killed by a call, and the next may be fine.
        blameless = planned or (worker.kind.expendable and life.was_ready)
        if blameless or monotonic() - life.born >= rules.HEALTHY_AFTER:
            self._failures = 0
        self._failures += 1
        if self.served or self.failed_import or self.restarts >= rules.START_TRIES:
            self.decided.set()
        pause = rules.backoff(self._failures, settings.max_backoff, random.random())
        self._start_after(pause)
        if not self.generation.template:
            return "restarting it once there is a new template"
        return f"restarting it in {seconds(pause)}" if pause else "restarting it now"

    def _finish(self) -> None:
        self.done = True
        self.decided.set()

    def _count_restart(self) -> None:
        self.restarts += 1
        self._group.totals.past["restarts"] += 1

    def _start_after(self, pause: float) -> None:
        def resume() -> None:
            self._pause = None
            with self._group.runtime.vital():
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
            self.generation.number,
            self.restarts,
            self.last_exit and self.last_exit.reason,
        )
