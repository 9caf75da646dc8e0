"""Groups that run a job to its end under a guard: once, or on a cron schedule."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from aproc._life.life import Change
from aproc._life.verdicts import Exit
from aproc._master.core.runtime import log
from aproc._master.core.tasks import shielded
from aproc._master.groups.group import BaseGroup, Legacy, Totals, Wanted, report_exit, worker_status
from aproc._master.guards.guard import Guard, open_guard
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Post, Worker
from aproc._text import seconds
from aproc._wire.messages import Deadlines
from aproc.errors import AlreadyRunning, AprocError, StartError
from aproc.timers import Timer


class Run(NamedTuple):
    """The outcome of one run of a batch."""

    exit: Exit
    timed_out: bool
    took: float


class Batch(BaseGroup):
    """A group whose runs are started from outside, one at a time."""

    async def start(self) -> None:
        """Runs begin with `launch`."""

    def launch(self, guard: Guard | None) -> tuple[Worker, "asyncio.Future[Run]"]:
        outcome: asyncio.Future[Run] = self.runtime.loop.create_future()
        timer: Timer | None = None

        def on_change(worker: Worker, change: Change) -> None:
            if change is Change.EXITED and worker.exit:
                took = time.monotonic() - worker.life.born
                timed_out = bool(timer and not timer.active and worker.exit.forced)
                if timer:
                    timer.cancel()
                if not outcome.done():
                    outcome.set_result(Run(worker.exit, timed_out, took))

        post = Post(self.generation.spec.kind, guards=guard.descriptors if guard else ())
        worker = self.spawn(self.generation, post, on_change)
        if guard:
            guard.protect(worker)
        if limit := self.settings.job_timeout:
            reason = f"it ran past its timeout of {seconds(limit)}"
            timer = self.runtime.wheel.call_later(limit, worker.cut, reason)
        return worker, outcome

    def members(self) -> list[dict[str, Any]]:
        for worker in self.workers:
            if limit := worker.settings.job_timeout:  # which only its template can keep now
                at = worker.life.born + limit
                worker.template.link.send(Deadlines(worker.id, at, at + worker.settings.kill_after))
        return super().members()

    async def run_as_gate(self) -> None:
        """Load it and run it once. Raises StartError unless it succeeds."""
        await self.generation.load()
        log.info("running %s", self.name)
        began = time.monotonic()
        run = await self.launch(None)[1]
        if run.exit.failed:
            last_words = self.runtime.last_words(self.name, began)
            raise StartError(f"{self.name} {run.exit.reason}", last_words)
        log.info("%s finished in %s", self.name, seconds(run.took))

    def _details(self) -> dict[str, Any]:
        return {"count": 1, "workers": [worker_status(worker) for worker in self.workers]}


class Cron(Batch):
    """A batch that starts itself at each tick of its schedule, unless the last run is going."""

    def __init__(self, generation: Generation, totals: Totals) -> None:
        super().__init__(generation, totals)
        self._timer: Timer | None = None
        self._running: asyncio.Task[None] | None = None
        self._plan()

    def _plan(self) -> None:
        from aproc._config.schedule import Schedule

        self._schedule = Schedule(self.settings.cron or "", self.settings.timezone, time.time())

    async def start(self) -> None:
        if not self.is_wanted:  # the ticks that passed while it was stopped are not made up
            self._plan()
        self.wanted = Wanted.RUNNING
        self._guard = await open_guard(self.runtime, self.generation.spec)
        self._timer = self.runtime.wheel.call_later(0, self._look)

    async def roll(self, generation: Generation) -> None:
        self._next_guard = await open_guard(self.runtime, generation.spec)

    def commit(self, generation: Generation) -> None:
        self._guard = self._next_guard
        before = self.settings.cron, self.settings.timezone
        super().commit(generation)
        if before != (self.settings.cron, self.settings.timezone):
            self._plan()

    def legacy(self) -> Legacy:
        return super().legacy() | {"next_run": self._schedule.next}

    def inherit(self, legacy: Legacy) -> None:
        super().inherit(legacy)
        before = legacy["settings"]["cron"], legacy["settings"]["timezone"]
        if legacy["next_run"] and before == (self.settings.cron, self.settings.timezone):
            self._schedule.next = legacy["next_run"]

    def _look(self) -> None:
        with self.runtime.vital():
            if self.runtime.frozen:  # the next master makes up for it
                return
            if (tick := self._schedule.due(time.time())) is not None:
                if self._running and not self._running.done():
                    self._skip("its last run is still going")
                else:  # a stop drains the run, and this task sees it out
                    run = self._run(tick, self._guard)
                    self._running = self.runtime.launch(run, through_stop=True)
            assert self._timer
            # Timers follow the monotonic clock, so look often enough to see a step of the wall's.
            self._timer.reset(min(self._schedule.next - time.time(), 1))

    def _skip(self, why: object) -> None:
        self.totals.past["skipped"] += 1
        log.warning("skipped a run of %s: %s", self.name, why)

    async def trigger(self) -> str:
        if not self.is_wanted:
            raise AprocError(f"{self.name} is stopped; use `aproc start` first")
        if self._running and not self._running.done():
            raise AlreadyRunning(f"{self.name} is already running")
        outcomes: list[Run | AprocError] = []
        work = self._run(None, self._guard, outcomes.append)
        self._running = self.runtime.launch(work, through_stop=True)
        await shielded(self._running)
        if isinstance(run := next(iter(outcomes), AprocError(f"{self.name} did not start")), Run):
            if not run.exit.failed:
                return f"finished in {seconds(run.took)}"
            code = run.exit.code or 1
            error = AprocError(f"{self.name} {run.exit.reason}", run.exit.trace)
            error.exit_code = 124 if run.timed_out else code if code > 0 else 128 - code
            raise error
        raise run

    async def _run(
        self, tick: float | None, guard: Guard, tell: Callable[[Run | AprocError], object] = id
    ) -> None:
        try:
            if not await guard.acquire(tick):
                log.info("another host runs %s this time", self.name)
            elif self.is_wanted and not self.generation.template:
                self._skip("it has no template")
            elif self.is_wanted and not self.runtime.stopping:
                log.info("%s started", self.name)
                worker, outcome = self.launch(guard)
                self._record(worker, run := await outcome)
                tell(run)
        except AlreadyRunning as refusal:
            self._skip(refusal)
            tell(refusal)
        except AprocError as error:
            self.totals.last_outcome = f"did not start: {error}"
            self._skip(error)
            tell(error)
        finally:
            await guard.release()

    def _next_in_words(self) -> str:
        zone = self._schedule.zone
        return f"{datetime.fromtimestamp(self._schedule.next, zone):%Y-%m-%d %H:%M:%S} {zone}"

    def _record(self, worker: Worker, run: Run) -> None:
        self.totals.count_a_run(run.took, run.exit.reason, run.exit.failed, run.timed_out)
        outlook = (
            f"the next run is at {self._next_in_words()}" if self.is_wanted else "no further run"
        )
        report_exit(worker, f"it took {seconds(run.took)}; {outlook}")
        if run.exit.failed:
            self.runtime.events.emit("failed", self.name, run.exit.reason, worker.pid, 0)

    def stop(self, wanted: Wanted, reason: str, patient: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        super().stop(wanted, reason, patient)

    async def close(self) -> None:
        if self._running:
            await asyncio.wait([self._running])
        await super().close()

    def _details(self) -> dict[str, Any]:
        return super()._details() | {
            "next_run": self._schedule.next if self.is_wanted else None,
            "next_run_local": self._next_in_words() if self.is_wanted else None,
            "last_outcome": self.totals.last_outcome,
            **{key: self.totals.past[key] or None for key in ("last_run", "last_success")},
            "skipped": self.totals.past["skipped"],
        }
