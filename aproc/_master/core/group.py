"""What every kind of group has: a name, a current source, workers, and counters."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aproc._master.core.generation import Source
from aproc._master.core.runtime import Runtime, log
from aproc._master.process.worker import Change, Worker
from aproc._wire import board
from aproc._wire.protocol import Role
from aproc.errors import AprocError, SettingsError
from aproc.reports import EventKind, GroupStatus, WorkerStatus

_COUNTERS = {"jobs": board.DONE, "failed": board.FAILED, "timed_out": board.TIMED_OUT}
_EVENTS: dict[Change, EventKind] = {
    Change.SPAWNED: "spawned",
    Change.READY: "ready",
    Change.DRAINING: "draining",
    Change.EXITED: "exited",
}


class Group(ABC):
    def __init__(self, runtime: Runtime, source: Source) -> None:
        self.runtime = runtime
        self.source = source
        self.settings = source.settings
        self.name = source.settings.name
        self.workers: dict[Worker, None] = {}  # every live process, oldest first
        self.totals: Counter[str] = Counter()
        self.stopped = False
        self.failure: AprocError | None = None
        self.finished = asyncio.Event()  # it has stopped, given up, or has nothing left to do

    @abstractmethod
    async def start(self) -> None:
        """Return once it is up, or raise StartError."""

    async def roll(self, source: Source) -> None:
        """Move to `source`, or raise StartError. Either `commit` or `roll_back` must follow."""
        return None

    async def roll_back(self) -> None:
        return None

    def commit(self, source: Source) -> None:
        old, self.source, self.settings = self.source, source, source.settings
        old.retire()

    def scale(self, count: int, *, gentle: bool = False) -> None:
        raise SettingsError(f"{self.name} runs one at a time, so it cannot be scaled")

    async def settle(self) -> None:
        """Wait for the outcome of `scale`."""
        return None

    def stop(self, reason: str = "stop") -> None:
        self.stopped = True
        for worker in list(self.workers):
            worker.drain(reason)
        self.source.retire()

    async def close(self) -> None:
        """After `stop`: wait until nothing of it is left."""
        while self.workers:
            await next(iter(self.workers)).gone.wait()
        self.finished.set()

    def outcome(self) -> AprocError | None:
        """Once it has finished: what went wrong, if anything did."""
        return self.failure

    def spawn(
        self,
        source: Source,
        index: int,
        role: Role,
        must_announce: bool = False,
        guards: Sequence[int] = (),
    ) -> Worker:
        assert source.template
        worker = Worker(source.template, index, role, must_announce)
        worker.observers.append(self._observe)
        self.workers[worker] = None
        listeners = [] if role is Role.PROBE else source.listeners
        worker.fork(lambda: [each.socket(index).fileno() for each in listeners], guards)
        return worker

    def _observe(self, worker: Worker, change: Change) -> None:
        if worker.exit:
            del self.workers[worker]
            self.totals.update(_counts(worker))
            idle = worker.withdrawn and not worker.health.running
            matters = worker.role is not Role.PROBE and not idle
            if worker.exit.failed and self.runtime.stopping and matters:
                self.runtime.losses.append(f"{worker} {worker.exit.reason}")
        if change in _EVENTS and worker.role is not Role.PROBE:
            detail = worker.exit.reason if worker.exit else worker.drained or ""
            self.runtime.events.emit(_EVENTS[change], self.name, detail, worker.pid, worker.index)

    def report_exit(self, worker: Worker, outlook: str) -> None:
        assert worker.exit
        log.log(
            logging.ERROR if worker.exit.failed else logging.INFO,
            "%s %s; %s%s",
            worker,
            worker.exit.reason,
            outlook,
            self.runtime.unseen(worker.exit.trace),
        )

    @property
    def ready(self) -> bool:
        return not self.stopped

    def status(self) -> GroupStatus:
        totals = sum(map(_counts, self.workers), self.totals)
        fields: dict[str, Any] = {key: totals[key] for key in (*_COUNTERS, "restarts")}
        return GroupStatus(
            name=self.name,
            generation=self.source.generation,
            ready=self.ready,
            addresses=[listener.name for listener in self.source.listeners],
            **fields | self._details(),
        )

    @abstractmethod
    def _details(self) -> dict[str, Any]:
        """The fields of GroupStatus that depend on the kind of group."""


def _counts(worker: Worker) -> Counter[str]:
    cells = {} if worker.role is Role.PROBE else _COUNTERS
    return Counter({key: worker.health.count(cell) for key, cell in cells.items()})


def worker_status(worker: Worker, restarts: int = 0, last_exit: str | None = None) -> WorkerStatus:
    return WorkerStatus(
        worker.pid,
        worker.index,
        worker.state.value,  # type: ignore[arg-type]  # an exited worker is in no group
        worker.template.number,
        restarts,
        last_exit,
        **worker.health.figures(),
    )
