"""One place in a service, and the rules for keeping a worker in it.

A slot has at most one current worker and one proposed successor. A worker that begins to drain
leaves its slot at once.
"""

import asyncio
import random
from enum import Enum, auto
from time import monotonic
from typing import Any, Protocol

from aproc._life.life import Change
from aproc._life.verdicts import Exit
from aproc._master.core import rules
from aproc._master.core.records import SlotRecord
from aproc._master.groups.group import Totals, exit_fields, report_exit
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Worker
from aproc._text import seconds
from aproc._wire import board
from aproc._wire.messages import Ending
from aproc.reports import WorkerStatus
from aproc.timers import Timer

_SHORTEST_PAUSE = 0.1  # keeps a worker that signals itself as it starts from spinning
_MOST_FRUITLESS_DEATHS = 100


class SlotState(Enum):
    """Whether a slot that has no worker is given one."""

    OPEN = auto()  # yes, as soon as its group allows
    BACKOFF = auto()  # yes, when the pause after a crash is over
    HELD = auto()  # not until a deploy releases it
    DONE = auto()  # not until a reload or a start, since its worker is not to be restarted
    CLOSED = auto()  # never, since it is no longer part of its group


class SlotOwner(Protocol):
    """What a slot asks of its service."""

    totals: Totals

    @property
    def is_wanted(self) -> bool: ...

    def may_spawn(self, slot: "Slot", generation: Generation) -> bool: ...

    def spawn_for(self, slot: "Slot", generation: Generation) -> Worker: ...

    def may_restart(self, slot: "Slot") -> bool: ...

    def recycle(self, slot: "Slot") -> None: ...


class Slot:
    """The place with one `index`, which outlives the workers that fill it."""

    def __init__(self, group: SlotOwner, generation: Generation, index: int) -> None:
        self.generation = generation
        self.index = index
        self.state = SlotState.OPEN
        self.worker: Worker | None = None
        self.successor: Worker | None = None
        self.served = False  # a worker has been ready here, or has finished its work
        # Set once a worker has served here, or so many have failed that the start is given up.
        self.decided = asyncio.Event()
        self.restarts = 0
        self.last_exit: Exit | None = None
        self.last_crash: dict[str, Any] = {}  # the fields of its event
        # How the last worker ended, if that was during its import.
        self.failed_import: Ending | None = None
        self._group = group
        self._runtime = generation.runtime
        self._failures = 0  # failures in a row; the backoff grows with them
        # the lifetimes of its last workers, if each crashed soon
        self._short_lives: list[float] = []
        # deaths in a row on a queue's items, with no job done in between
        self._fruitless_deaths = 0
        self._pause: Timer | None = None

    def _enter(self, state: SlotState) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        self.state = state

    def ensure(self) -> None:
        """Start a worker if this slot should have one and can."""
        is_vacant = self.state is SlotState.OPEN and not self.worker
        if is_vacant and self.generation.template and self._group.may_spawn(self, self.generation):
            self.worker = self._group.spawn_for(self, self.generation)

    def hold(self) -> None:
        if self.state in (SlotState.OPEN, SlotState.BACKOFF):
            self._enter(SlotState.HELD)

    def release(self) -> None:
        if self.state is SlotState.HELD:
            self._enter(SlotState.OPEN)

    def reopen(self) -> None:
        if self.is_done:
            self._enter(SlotState.OPEN)

    def close(self, reason: str, patient: bool = False) -> None:
        worker, self.worker = self.worker, None
        self._enter(SlotState.CLOSED)
        self.withdraw(reason)
        self.decided.set()
        if worker:
            worker.drain(reason, patient=patient)

    @property
    def is_done(self) -> bool:
        return self.state is SlotState.DONE

    @property
    def is_crash_looping(self) -> bool:
        """Whether its last workers all crashed soon, and the present one has not outlived them."""
        needed = rules.recovery_time(self._short_lives)
        age = monotonic() - self.worker.life.born if self.worker else 0.0
        return age < needed and not self.is_done

    @property
    def has_settled(self) -> bool:
        """Whether its worker has lived long enough to say that a crash loop is over."""
        needed = max(rules.recovery_time(self._short_lives), rules.HEALTHY_AFTER)
        return self.is_done or bool(self.worker and monotonic() - self.worker.life.born >= needed)

    @property
    def has_crashed_repeatedly(self) -> bool:
        return len(self._short_lives) >= rules.START_TRIES and not self.has_settled

    @property
    def is_ready(self) -> bool:
        return bool(self.worker and self.worker.is_ready and not self.is_crash_looping)

    # Replacing a worker that is alive.

    def propose(self, generation: Generation) -> Worker:
        self.successor = self._group.spawn_for(self, generation)
        return self.successor

    def promote(self, generation: Generation, reason: str) -> Worker | None:
        """Make the successor current, and drain and return the worker that it replaces."""
        if not (new := self.successor):
            return None
        old, self.worker, self.successor, self.generation = self.worker, new, None, generation
        self._failures, self._short_lives = 0, []
        self._enter(SlotState.OPEN)
        self._note_readiness(new)
        if old:
            old.drain(reason, patient=True)
        return old

    def withdraw(self, reason: str) -> None:
        successor, self.successor = self.successor, None
        if successor:
            successor.called_off = not successor.life.was_ready
            successor.drain(reason, patient=True)

    # Replacing a worker that has ended, or has begun to.

    def on_change(self, worker: Worker, change: Change) -> None:
        if worker is self.successor and change in (Change.DRAINING, Change.EXITED):
            self.successor = None
        if worker is not self.worker:
            if change is Change.EXITED:
                report_exit(worker, self._outlook())
        elif change is Change.EXITED:
            report_exit(worker, self._replace_dead(worker))
        elif change is Change.DRAINING:
            self._replace_draining(worker)
        else:
            self._note_readiness(worker)

    def _outlook(self) -> str:
        if not self._group.is_wanted or self.is_done:
            return "it will not be restarted"
        if self.worker:
            return f"{self.worker} has its place"
        return "its slot is closed" if self.state is SlotState.CLOSED else "another follows"

    def _note_readiness(self, worker: Worker) -> None:
        if worker.is_ready:
            self.served = True
            self.decided.set()
            if worker.life.retiring:
                self._group.recycle(self)

    def _take_successor(self) -> bool:
        if self.successor and self.successor.generation is self.generation:
            self.worker, self.successor = self.successor, None
        return self.worker is not None

    def _replace_draining(self, worker: Worker) -> None:
        """Refill the slot of a worker that has begun to drain while it was the current one.

        The cause is a signal from elsewhere, a lost lease or a stop-first replacement.
        """
        self.worker, self._short_lives = None, []
        if worker.life.drains_unasked:
            self.last_exit = Exit(None, f"drained because {worker.life.drained}", False)
            if worker.settings.restart == "never":
                self._finish()
                return
            self._count_restart()
        if not self._take_successor():
            self._start_after(_SHORTEST_PAUSE if monotonic() - worker.life.born < 1 else 0)

    def _replace_dead(self, worker: Worker) -> str:
        """Apply the restart policy, and say what happens next."""
        assert worker.exit
        settings, life, failed = worker.settings, worker.life, worker.exit.failed
        self.worker, self.last_exit = None, worker.exit
        self.failed_import = life.ending if life.ending and life.ending.in_import else None
        is_planned = bool(life.retiring) and not failed
        if failed:
            self.last_crash, text = exit_fields(worker), f"{worker} {worker.exit.reason}"
            self._runtime.events.emit("crashed", settings.name, text, **self.last_crash)
        self.served |= not failed
        if not is_planned and not rules.restarts(settings.restart, failed):
            self._finish()
            return "it will not be restarted"
        if not is_planned and not self._group.may_restart(self):
            return "that is one restart too many"
        self._count_restart()
        if self._take_successor():
            return f"{self.worker} has its place"
        self._count_failure(worker, is_blameless=is_planned or self._was_killed_by_its_work(worker))
        if self.served or self.failed_import or self.restarts >= rules.START_TRIES:
            self.decided.set()
        pause = rules.backoff(self._failures, settings.max_backoff, random.random())
        self._start_after(pause)
        if not self.generation.template:
            return "restarting it once there is a new template"
        return f"restarting it in {seconds(pause)}" if pause else "restarting it now"

    def _was_killed_by_its_work(self, worker: Worker) -> bool:
        """Whether a worker died of the work that it was given, and not of a fault in its code.

        Then the next worker is probably fine, and a backoff would only hold other work up.

        A queue of aproc's finds the item that kills its workers and buries it, so each such death
        is progress. But if no job at all gets done any more, it is the code that is at fault.
        """
        if worker.kind.expendable:  # a pool's
            return worker.life.was_ready
        if not (worker.health.count(board.CONSUMERS) and worker.life.seen.open_jobs):
            return False
        self._fruitless_deaths = (
            0 if worker.health.count(board.DONE) else self._fruitless_deaths + 1
        )
        return self._fruitless_deaths <= _MOST_FRUITLESS_DEATHS

    def _count_failure(self, worker: Worker, is_blameless: bool) -> None:
        assert worker.exit
        lived = monotonic() - worker.life.born
        self._failures = 1 if is_blameless or lived >= rules.HEALTHY_AFTER else self._failures + 1
        if worker.exit.failed and not is_blameless and lived < rules.short_life(worker.settings):
            self._short_lives = [*self._short_lives, lived][-rules.START_TRIES :]
        else:
            self._short_lives = []

    def _finish(self) -> None:
        self._enter(SlotState.DONE)
        self.decided.set()

    def _count_restart(self) -> None:
        self.restarts += 1
        self._group.totals.past["restarts"] += 1

    def _start_after(self, pause: float) -> None:
        def resume() -> None:
            with self._runtime.fatal_on_error():
                self._enter(SlotState.OPEN)
                self.ensure()

        if pause and self.state is SlotState.OPEN:
            self._enter(SlotState.BACKOFF)
            self._pause = self._runtime.wheel.call_later(pause, resume)
        self.ensure()

    # Reporting it, and handing it over.

    def vacancy(self) -> WorkerStatus:
        """The status of this slot while it has no worker."""
        return WorkerStatus(
            None,
            self.index,
            "done" if self.is_done else "backoff",
            self.generation.number,
            self.restarts,
            self.last_exit and self.last_exit.reason,
        )

    def hand_over(self) -> SlotRecord:
        worker = self.worker.id if self.worker else None
        return SlotRecord(
            worker, self.is_done, self.restarts, self.last_exit, self._failures, self._short_lives
        )

    def adopt(self, record: SlotRecord, worker: Worker | None) -> None:
        self.worker, self.restarts, self.last_exit = worker, record.restarts, record.last_exit
        self._failures, self._short_lives = record.failures, record.short_lives
        if record.is_done:
            self._finish()
        elif worker:
            self._note_readiness(worker)
