"""What every sort of group has: a name, a wanted state, a generation and its workers."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from aproc._config.settings import GroupSettings
from aproc._life.life import Change
from aproc._master.core.records import GroupRecord, WorkerRecord
from aproc._master.core.runtime import log
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Assignment, Owner, Worker
from aproc._wire import board
from aproc._wire.messages import Milestone
from aproc.errors import AprocError, SettingsError
from aproc.reports import GroupState, GroupStatus, WorkerStatus

_COUNTERS = {"jobs": board.DONE, "failed": board.FAILED, "timed_out": board.TIMED_OUT}
_COUNTERS |= {"dead": board.DEAD}
_BUCKETS = {f"bucket {n}": cell for n, cell in enumerate(board.BUCKETS)}
_LAST_LINES = 20
_EVENTS = {
    Change.SPAWNED: "spawned",
    Change.READY: "ready",
    Change.DRAINING: "draining",
    Change.EXITED: "exited",
}


class Wanted(Enum):
    """What has been asked of a group. What it is actually doing is its `state`."""

    RUNNING = auto()
    STOPPED = auto()  # it keeps its code and its listeners, and can be started again
    GONE = auto()


class CarriedState(NamedTuple):
    """What a group passes on to a new group of the same name that replaces it."""

    settings: GroupSettings
    generation: int
    group_count: int
    is_stopped: bool
    milestone: Milestone = Milestone.NONE  # how far its workers are known to get
    next_run: float | None = None


# Builds the master's end of a worker from before a restart, and gives it an owner.
Adopt = Callable[[WorkerRecord, Owner], Worker]


class Totals:
    """The counters of one group name. They outlive its workers and reloads, so they never fall."""

    def __init__(self) -> None:
        self.past: Counter[str] = Counter()
        self.live: set[Worker] = set()
        self.last_outcome: str | None = None  # of a cron group

    def fold_in(self, worker: Worker) -> None:
        self.live.discard(worker)
        self.past.update(_counts(worker))

    def count_a_run(self, seconds: float, outcome: str, failed: bool, timed_out: bool) -> None:
        self.past["timed_out" if timed_out else "failed" if failed else "jobs"] += 1
        self.last_outcome = outcome
        # These times only ever grow too, so they are stored among the counters.
        self.past["last_run"] = int(time.time())
        if not failed:
            self.past["last_success"] = self.past["last_run"]
        self.past[f"bucket {board.bucket_of(seconds) - board.BUCKETS.start}"] += 1
        self.past["microseconds"] += int(seconds * 1e6)

    def read(self) -> Counter[str]:
        totals = self.past.copy()
        for worker in self.live:
            totals.update(_counts(worker))
        return totals


class BaseGroup(ABC):
    """The workers of one name, through all its generations."""

    def __init__(self, generation: Generation, totals: Totals) -> None:
        self.runtime = generation.runtime
        self.generation = generation
        self.name = generation.settings.name
        self.totals = totals
        self.wanted = Wanted.RUNNING
        self.workers: dict[Worker, None] = {}  # every live one, oldest first; no helper
        self.failure: AprocError | None = None
        self.losses: list[str] = []  # the workers that have ended badly since it was stopped
        self.finished = asyncio.Event()  # it is gone, has given up, or has nothing left to do

    @property
    def settings(self) -> GroupSettings:
        return self.generation.settings

    @property
    def is_wanted(self) -> bool:
        return self.wanted is Wanted.RUNNING

    @abstractmethod
    async def start(self) -> None:
        """Return once it is up, or raise StartError."""

    def report_troubles(self) -> None:
        """Twice a second: emit the troubles that have begun or ended, of those that are states."""
        return None

    def fill(self) -> None:
        """Start any worker that is missing and can be started."""
        return None

    async def prepare(self, generation: Generation) -> None:
        """Do what could fail in a move to this generation. `commit` may follow."""
        return None

    def commit(self, generation: Generation) -> None:
        old, self.generation = self.generation, generation
        old.retire()

    async def scale(self, count: Callable[[int], int]) -> None:
        """Change the count, given as a function of the present one."""
        raise SettingsError(f"{self.name} runs one at a time, so it cannot be scaled")

    async def await_scaled(self) -> None:
        """Wait for the outcome of `scale`."""
        return None

    def stop(self, wanted: Wanted, reason: str, patient: bool = False) -> None:
        """Drain every worker."""
        if self.wanted is not Wanted.GONE:
            self.wanted = wanted
        for worker in list(self.workers):
            worker.drain(reason, patient=patient)
        if self.wanted is Wanted.GONE:
            self.generation.retire()

    def pause(self) -> None:
        """Stop the group because the user has asked for that. It stays stopped until `start`."""
        if self.is_wanted:
            self.losses.clear()
            self.runtime.events.emit("stopped", self.name, f"{self.name} was stopped")
        self.stop(Wanted.STOPPED, "stop")

    def trigger(self) -> Awaitable[str]:
        """Begin a run now. The result says how it went, or raises with the run's exit code."""
        raise SettingsError(f"{self.name} has no cron schedule, so it cannot be triggered")

    def kill(self, reason: str) -> None:
        """After `stop`: do not wait for the drain."""
        for worker in list(self.workers):
            worker.kill(reason)

    def carried_state(self) -> CarriedState:
        return CarriedState(self.settings, self.generation.number, 1, self.wanted is Wanted.STOPPED)

    def carry_on_from(self, old: CarriedState) -> None:
        """For a new group, before it is started."""
        self.wanted = Wanted.STOPPED if old.is_stopped else Wanted.RUNNING

    @property
    def is_settled(self) -> bool:
        """Whether nothing is under way that a restart could not hand over."""
        return True

    def hand_over(self) -> GroupRecord:
        return GroupRecord(
            generation=self.generation.id,
            wanted=self.wanted.name,
            totals=dict(self.totals.past),
            last_outcome=self.totals.last_outcome,
            workers=[worker.hand_over() for worker in self.workers],
        )

    def adopt(self, record: GroupRecord, adopt_worker: Adopt) -> None:
        """In place of `start`: go on from where the group was before a restart."""
        self.wanted = Wanted[record.wanted]
        self.totals.past = Counter(record.totals)
        self.totals.last_outcome = record.last_outcome

    async def await_vacant(self, index: int | None = None) -> None:
        """Wait until no worker is left, or none with this index."""
        while found := [each for each in self.workers if index in (None, each.index)]:
            await found[0].gone.wait()

    async def close(self) -> None:
        """After `stop`: wait until nothing of it runs."""
        await self.await_vacant()
        if self.wanted is Wanted.GONE:
            self.finished.set()

    def outcome(self) -> AprocError | None:
        """Once it has finished: what went wrong, if anything did."""
        return self.failure

    def spawn(self, generation: Generation, assignment: Assignment, owner: Owner) -> Worker:
        worker = self._add(Worker(generation, assignment, self._before(owner)))
        worker.fork()
        return worker

    def _add(self, worker: Worker) -> Worker:
        self.workers[worker] = None
        self.totals.live.add(worker)
        return worker

    def _before(self, owner: Owner) -> Owner:
        """Wrap an owner. The group hears of each change first, then its observer, then `owner`."""

        def on_change(worker: Worker, change: Change) -> None:
            self._account(worker, change)
            if observer := worker.generation.spec.observer:
                observer.on_change(worker, change)
            owner(worker, change)

        return on_change

    def _account(self, worker: Worker, change: Change) -> None:
        life = worker.life
        if change is Change.EXITED and life.exit:
            del self.workers[worker]
            self.totals.fold_in(worker)
            if life.exit.failed:
                self.runtime.on_trouble()
            if _may_have_lost_work(worker):
                was_cut = life.exit.forced and life.patient and life.was_ready
                self._note_loss(f"{worker} {life.exit.reason}", was_cut)
            was_asked_to_end = life.drained and life.was_ready and not life.drains_unasked
            has_timed_out = worker.kind.batch and self.is_wanted  # that counts as a failed run
            if was_asked_to_end and life.exit.forced and not has_timed_out:
                text = f"{worker} {life.exit.reason}"
                self.runtime.events.emit("work_cut_off", self.name, text, **exit_fields(worker))
        if change in _EVENTS:
            detail = life.exit.reason if life.exit else life.drained or ""
            self.runtime.events.emit(
                _EVENTS[change], self.name, detail, pid=worker.pid, index=worker.index
            )

    def _note_loss(self, text: str, was_cut: bool) -> None:
        if was_cut and self.settings.command:
            for notes in self.runtime.cut_off_lists.values():
                notes.append(text)
        if self.runtime.stopping:
            self.runtime.losses.append(text)
        elif self.wanted is Wanted.STOPPED:
            self.losses.append(text)

    @property
    def ready(self) -> bool:
        """Whether it is doing what is wanted of it."""
        return self.wanted is not Wanted.GONE

    @property
    def state(self) -> GroupState:
        if self.failure:
            return "failed"
        if not self.is_wanted:
            return "stopping" if self.workers else "stopped"
        return "done" if self.finished.is_set() else "running" if self.ready else "starting"

    def status(self) -> GroupStatus:
        totals = self.totals.read()
        fields: dict[str, Any] = {key: totals[key] for key in (*_COUNTERS, "restarts")}
        fields["state"] = self.state
        fields["durations"] = [totals[key] for key in _BUCKETS]
        fields["job_seconds"] = totals["microseconds"] / 1e6
        return GroupStatus(
            name=self.name,
            generation=self.generation.number,
            ready=self.ready,
            preload=self.generation.preload,
            last_trouble=self.runtime.events.history.last_trouble(self.name),
            addresses=[listener.name for listener in self.generation.listeners],
            **fields | self._details(),
        )

    @abstractmethod
    def _details(self) -> dict[str, Any]:
        """The fields of GroupStatus that depend on the sort of group."""


def _may_have_lost_work(worker: Worker) -> bool:
    life = worker.life
    if not life.exit or not life.exit.failed:
        return False
    if worker.kind.batch and not life.exit.forced:  # the run has simply failed
        return False
    could_not_start = worker.kind.program and not life.was_ready and not life.exit.forced
    return bool(life.seen.open_jobs) or not (worker.called_off or could_not_start)


def exit_fields(worker: Worker) -> dict[str, Any]:
    """The fields of an event about a worker that has ended."""
    assert worker.exit
    output = "\n".join([*worker.last_lines, *worker.exit.trace.splitlines()][-_LAST_LINES:])
    return {"pid": worker.pid, "index": worker.index, "exit": worker.exit.code, "output": output}


def report_exit(worker: Worker, outlook: str) -> None:
    assert worker.exit
    level = logging.ERROR if worker.exit.failed else logging.INFO
    about = {"group": worker.settings.name}
    trace = worker.generation.runtime.trace_unless_logged(worker.exit.trace)
    log.log(level, "%s %s; %s%s", worker, worker.exit.reason, outlook, trace, extra=about)


def _counts(worker: Worker) -> dict[str, int]:
    cells = _COUNTERS | _BUCKETS
    counts = {key: worker.health.count(cell) for key, cell in cells.items()}
    return counts | {"microseconds": int(board.read(worker.health.row, board.SECONDS) * 1e6)}


def worker_status(worker: Worker, restarts: int = 0, last_exit: str | None = None) -> WorkerStatus:
    # An exited worker has left its group, so the phase here is never "exited".
    state: Any = worker.life.phase.name.lower()
    return WorkerStatus(
        worker.pid,
        worker.index,
        state,
        worker.generation.number,
        restarts,
        last_exit,
        **worker.health.figures(worker.life, worker.pid),
    )
