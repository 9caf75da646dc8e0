"""Groups that run a job to its end under a guard: once, or on a cron schedule."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from aproc._life.life import Change
from aproc._life.verdicts import Exit
from aproc._master.core.records import GroupRecord
from aproc._master.core.runtime import Mode, log
from aproc._master.core.tasks import shielded
from aproc._master.groups.group import (
    Adopt,
    BaseGroup,
    CarriedState,
    Totals,
    Wanted,
    exit_fields,
    report_exit,
    worker_status,
)
from aproc._master.guards.guard import Guard, adopt_guard, make_guard, open_guard
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Assignment, Owner, Worker
from aproc._text import seconds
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
        assignment = Assignment(
            self.generation.spec.kind, guards=guard.descriptors if guard else ()
        )
        return self._follow(partial(self.spawn, self.generation, assignment), guard)

    def _follow(
        self, get_worker: Callable[[Owner], Worker], guard: Guard | None
    ) -> tuple[Worker, "asyncio.Future[Run]"]:
        """Hold a run's worker to its guard and its timeout. The future gives the outcome."""
        outcome: asyncio.Future[Run] = self.runtime.loop.create_future()
        timer: Timer | None = None

        def on_change(worker: Worker, change: Change) -> None:
            if change is Change.EXITED and worker.exit:
                took = monotonic() - worker.life.born
                timed_out = bool(timer and not timer.active and worker.exit.forced)
                if timer:
                    timer.cancel()
                if not outcome.done():
                    outcome.set_result(Run(worker.exit, timed_out, took))

        worker = get_worker(on_change)
        if guard:
            guard.protect(worker)
        if limit := worker.settings.job_timeout:
            left = max(worker.life.born + limit - monotonic(), 0)
            reason = f"it ran past its timeout of {seconds(limit)}"
            timer = self.runtime.wheel.call_later(left, worker.cancel, reason)
        return worker, outcome

    async def run_as_gate(self) -> None:
        """Load it and run it once. Raises StartError unless it succeeds."""
        await self.generation.load()
        log.info("running %s", self.name)
        run = await self.launch(None)[1]
        if run.exit.failed:
            output = self.runtime.as_trace(self.generation.last_lines)
            raise StartError(f"{self.name} {run.exit.reason}", output)
        log.info("%s finished in %s", self.name, seconds(run.took))

    def _details(self) -> dict[str, Any]:
        return {"count": 1, "workers": [worker_status(worker) for worker in self.workers]}


class Cron(Batch):
    """A batch that starts itself at each tick of its schedule, unless the last run is going."""

    def __init__(self, generation: Generation, totals: Totals) -> None:
        super().__init__(generation, totals)
        self._timer: Timer | None = None
        self._running: asyncio.Task[Run | AprocError] | None = None
        self._guard_of_the_run: Guard | None = None  # a reload may replace the group's meanwhile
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

    async def prepare(self, generation: Generation) -> None:
        self._next_guard = await open_guard(self.runtime, generation.spec)

    def commit(self, generation: Generation) -> None:
        self._guard = self._next_guard
        before = self.settings.cron, self.settings.timezone
        super().commit(generation)
        if before != (self.settings.cron, self.settings.timezone):
            self._plan()

    def carried_state(self) -> CarriedState:
        return super().carried_state()._replace(next_run=self._schedule.next)

    def carry_on_from(self, old: CarriedState) -> None:
        super().carry_on_from(old)
        before, now = old.settings, self.settings
        if old.next_run and (before.cron, before.timezone) == (now.cron, now.timezone):
            self._schedule.next = old.next_run

    @property
    def _is_running(self) -> bool:
        return bool(self._running and not self._running.done())

    @property
    def is_settled(self) -> bool:
        """A cron group cannot be handed over while it is taking or releasing its guard."""
        return bool(self.workers) or not self._is_running

    def hand_over(self) -> GroupRecord:
        guard = self._guard_of_the_run if self.workers else None
        held = guard.hand_over() if guard else None
        return super().hand_over()._replace(next_run=self._schedule.next, guard=held)

    def adopt(self, record: GroupRecord, adopt_worker: Adopt) -> None:
        super().adopt(record, adopt_worker)
        self._schedule.next = record.next_run or self._schedule.next
        self._guard = make_guard(self.runtime, self.generation.spec)
        if self.is_wanted:
            self._timer = self.runtime.wheel.call_later(0, self._look)
        if record.guard:
            (run,) = record.workers
            worker, outcome = self._follow(
                lambda owner: self._add(adopt_worker(run, self._before(owner))), None
            )
            guard = adopt_guard(self.runtime, worker.generation.spec, record.guard)
            guard.protect(worker)
            self._begin(self._await_run(worker, outcome), guard)

    def _look(self) -> None:
        with self.runtime.fatal_on_error():
            if self.runtime.mode is Mode.HANDING_OVER:  # the next master takes this tick
                return
            if (tick := self._schedule.due(time.time())) is not None:
                if self._is_running:
                    self._skip("its last run is still going")
                else:
                    self._begin(self._run(tick, self._guard), self._guard)
            assert self._timer
            # Timers follow the monotonic clock. So look at least once a second, to notice a step of
            # the wall clock.
            self._timer.reset(min(self._schedule.next - time.time(), 1))

    def _skip(self, why: object) -> None:
        self.totals.past["skipped"] += 1
        log.warning("skipped a run of %s: %s", self.name, why)
        text = f"a run of {self.name} was skipped: {why}"
        if isinstance(why, AprocError) and not isinstance(why, AlreadyRunning):
            self.totals.last_outcome = f"did not start: {why}"
            self.runtime.events.emit("cron_failed", self.name, text, lasts=True)
        else:
            self.runtime.events.emit("cron_skipped", self.name, text)

    def trigger(self) -> Awaitable[str]:
        if not self.is_wanted:
            raise AprocError(f"{self.name} is stopped; use `aproc start` first")
        if self._is_running:
            raise AlreadyRunning(f"{self.name} is already running")
        return self._report_on(self._begin(self._run(None, self._guard), self._guard))

    async def _report_on(self, running: "asyncio.Task[Run | AprocError]") -> str:
        run = await shielded(running)
        if isinstance(run, AprocError):
            raise run
        if not run.exit.failed:
            return f"finished in {seconds(run.took)}"
        code = run.exit.code or 1
        error = AprocError(f"{self.name} {run.exit.reason}", run.exit.trace)
        error.exit_code = 124 if run.timed_out else code if code > 0 else 128 - code
        raise error

    def _begin(
        self, run: Awaitable[Run | AprocError], guard: Guard
    ) -> "asyncio.Task[Run | AprocError]":
        """Start a run in a task that releases the guard afterwards.

        A stop drains the run's worker and does not cancel this task, so the guard is always
        released.
        """

        async def run_and_release() -> Run | AprocError:
            try:
                return await run
            finally:
                await guard.release()

        self._guard_of_the_run = guard
        self._running = self.runtime.launch(run_and_release(), through_stop=True)
        return self._running

    async def _run(self, tick: float | None, guard: Guard) -> Run | AprocError:
        """Returns the outcome, or why there was no run."""
        try:
            if not await guard.acquire(tick):
                log.info("another host runs %s this time", self.name)
            elif self.is_wanted and not self.generation.template:
                self._skip(AprocError("it has no template"))
            elif self.is_wanted and not self.runtime.stopping:
                log.info("%s started", self.name)
                return await self._await_run(*self.launch(guard))
        except AprocError as error:
            self._skip(error)
            return error
        return AprocError(f"{self.name} did not start")

    async def _await_run(self, worker: Worker, outcome: "asyncio.Future[Run]") -> Run:
        self._record(worker, run := await outcome)
        return run

    def _next_in_words(self) -> str:
        zone = self._schedule.zone
        return f"{datetime.fromtimestamp(self._schedule.next, zone):%Y-%m-%d %H:%M:%S} {zone}"

    def _record(self, worker: Worker, run: Run) -> None:
        self.totals.count_a_run(run.took, run.exit.reason, run.exit.failed, run.timed_out)
        outlook = (
            f"the next run is at {self._next_in_words()}" if self.is_wanted else "no further run"
        )
        report_exit(worker, f"it took {seconds(run.took)}; {outlook}")
        events, text, took = (
            self.runtime.events,
            f"{self.name} {run.exit.reason}",
            round(run.took, 3),
        )
        if run.exit.failed:
            events.emit(
                "cron_failed", self.name, text, lasts=True, duration=took, **exit_fields(worker)
            )
        else:
            events.emit("cron_succeeded", self.name, text, duration=took, pid=worker.pid, exit=0)
            events.recover("cron_failed", self.name, f"a run of {self.name} has succeeded again")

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
            "recent_runs": self.runtime.events.history.recent_runs(self.name),
            "skipped": self.totals.past["skipped"],
        }
