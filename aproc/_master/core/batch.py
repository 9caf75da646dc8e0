"""Groups that run a job to its end under a guard: once, or on a cron schedule."""

import asyncio
import time
from typing import Any, NamedTuple

from aproc._master.core.generation import Source
from aproc._master.core.group import Group, worker_status
from aproc._master.core.runtime import Runtime, log
from aproc._master.guards.guard import Guard, open_guard
from aproc._master.process.worker import Change, Exit, Worker
from aproc._text import seconds
from aproc.errors import AlreadyRunning, AprocError
from aproc.timers import Timer


class Run(NamedTuple):
    exit: Exit
    timed_out: bool
    took: float


class Batch(Group):
    async def start(self) -> None:
        """Runs begin with `launch`."""

    def launch(self, guard: Guard) -> tuple[Worker, "asyncio.Future[Run]"]:
        worker = self.spawn(self.source, 0, self.source.spec.role, guards=guard.descriptors)
        guard.protect(worker)
        outcome: asyncio.Future[Run] = self.runtime.loop.create_future()
        timer = None
        if limit := self.settings.job_timeout:
            reason = f"it ran past its timeout of {seconds(limit)}"
            timer = self.runtime.wheel.call_later(limit, worker.cut, reason)

        def observe(_: Worker, change: Change) -> None:
            if worker.exit and not outcome.done():
                timed_out = bool(timer and not timer.active)
                outcome.set_result(Run(worker.exit, timed_out, time.monotonic() - worker.born))
            if worker.exit and timer:
                timer.cancel()

        worker.observers.append(observe)
        return worker, outcome

    def _details(self) -> dict[str, Any]:
        return {"count": 1, "workers": [worker_status(worker) for worker in self.workers]}


class Cron(Batch):
    def __init__(self, runtime: Runtime, source: Source) -> None:
        super().__init__(runtime, source)
        self._timer: Timer | None = None
        self._running: asyncio.Task[None] | None = None
        self._last: str | None = None
        self._plan()

    def _plan(self) -> None:
        from aproc._config.schedule import Schedule

        self._schedule = Schedule(self.settings.cron or "", self.settings.timezone, time.time())

    async def start(self) -> None:
        self._guard = await open_guard(self.runtime, self.source.spec)
        self._timer = self.runtime.wheel.call_later(0, self._look)

    async def roll(self, source: Source) -> None:
        self._next_guard = await open_guard(self.runtime, source.spec)

    def commit(self, source: Source) -> None:
        self._guard = self._next_guard
        before = self.settings.cron, self.settings.timezone
        super().commit(source)
        if before != (self.settings.cron, self.settings.timezone):
            self._plan()

    def _look(self) -> None:
        if (tick := self._schedule.due(time.time())) is not None:
            if self._running and not self._running.done():
                self._skip("its last run is still going")
            else:
                # Not one of the runtime's tasks: a stop drains the run, and this sees it out.
                self._running = self.runtime.loop.create_task(self._run(tick, self._guard))
        assert self._timer
        # Timers follow the monotonic clock, so look often enough to notice a step of the wall's.
        self._timer.reset(min(self._schedule.next - time.time(), 1))

    def _skip(self, why: object) -> None:
        self.totals["skipped"] += 1
        log.warning("skipped a run of %s: %s", self.name, why)

    async def _run(self, tick: float, guard: Guard) -> None:
        try:
            if not await guard.acquire(tick):
                log.info("another host runs %s this time", self.name)
            elif not self.source.template:
                self._skip("it has no template")
            elif not self.stopped:
                log.info("%s started", self.name)
                worker, outcome = self.launch(guard)
                self._record(worker, await outcome)
        except AlreadyRunning as refusal:
            self._skip(refusal)
        except AprocError as error:
            self._last = f"did not start: {error}"
            self._skip(error)
        finally:
            await guard.release()

    def _record(self, worker: Worker, run: Run) -> None:
        self.totals["timed_out" if run.timed_out else "failed" if run.exit.failed else "jobs"] += 1
        self._last = run.exit.reason
        due = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self._schedule.next))
        outlook = "no further run" if self.stopped else f"the next run is at {due}"
        self.report_exit(worker, f"it took {seconds(run.took)}; {outlook}")
        if run.exit.failed:
            self.runtime.events.emit("failed", self.name, run.exit.reason, worker.pid, 0)

    def stop(self, reason: str = "stop") -> None:
        if self._timer:
            self._timer.cancel()
        self.stopped = True
        if self.runtime.stopping or reason != "reload":
            super().stop(reason)
        else:  # a reload has removed the group, and lets the run finish
            self.source.retire()

    async def close(self) -> None:
        if self._running:
            await asyncio.wait([self._running])
        await super().close()

    def _details(self) -> dict[str, Any]:
        return super()._details() | {
            "next_run": None if self.stopped else self._schedule.next,
            "last_outcome": self._last,
            "skipped": self.totals["skipped"],
        }
