"""Jobs: units of work that are counted, timed, and waited for by a drain.

Entering and leaving one makes no system call and touches no timer in the usual case. The row in
shared memory always holds the earliest deadline of an open job, which lets the master end a
worker that cannot cancel it.
"""

import asyncio
import logging
from asyncio import CancelledError, current_task
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from math import inf, nextafter
from time import monotonic
from types import TracebackType
from typing import Any, TypeVar

from aproc._child.worker import stacks
from aproc._config import values
from aproc._text import seconds
from aproc._wire.board import (
    BLOCKED_AT,
    BOUNDS,
    BUCKETS,
    CONNECTIONS,
    DEADLINE,
    DONE,
    FAILED,
    LAST_DEADLINE,
    LONG_JOBS,
    OVERDUE,
    SECONDS,
    STARTED,
    TIMED_OUT,
    Row,
    private_row,
    running,
)
from aproc.timers import TimerWheel

J = TypeVar("J", bound="Job")

_FIRST_BUCKET = BUCKETS.start
LONG_JOB = 300.0  # seconds after which a job with no timeout counts as stuck
# Seconds between two cancellations of a job. One is not enough, since libraries swallow them.
_RECANCEL = 1.0


class _AtOnce:
    """An awaitable that is already over."""

    __await__ = ().__iter__


_AT_ONCE = _AtOnce()


class Overrun(Exception):
    """Ends a job whose thread has run out of time."""


class Job:
    """One `async with ctx.job():`. Every request, item and connection is one of these."""

    __slots__ = (
        "_began",
        "_cancelling",
        "_cancels",
        "_deadline",
        "_jobs",
        "_place",
        "_task",
        "_timeout",
    )

    _jobs: "Jobs"
    _timeout: float | None
    _task: Any  # an asyncio.Task, from when it is entered
    _began: float
    _deadline: float
    _cancelling: int  # the task's count of cancellations when the job began
    _cancels: int  # how many of them are ours
    _place: str | None

    @property
    def task(self) -> asyncio.Task[Any]:
        return self._task  # type: ignore[no-any-return]

    @property
    def began(self) -> float:
        return self._began

    def enter(self) -> Any:
        if self._task is not None:
            raise RuntimeError("a job can be entered only once; call ctx.job() for each")
        jobs = self._jobs
        task: Any = current_task(jobs.loop)
        self._task = task
        row = jobs.row
        timeout = self._timeout
        self._began = now = monotonic()
        if timeout is None:
            jobs.untimed.add(self)
        else:
            self._cancelling = task.cancelling()
            try:
                deadline = now + timeout
            except TypeError:
                self._timeout = values.timeout(timeout)
                deadline = now + self._timeout
            while jobs.timed.setdefault(deadline, self) is not self:
                # Each job needs a deadline of its own, since the heap holds plain floats for speed.
                deadline = nextafter(deadline, -inf)
            self._deadline = deadline
            if deadline < jobs.earliest:
                row[DEADLINE] = jobs.earliest = deadline
                if deadline < jobs.alarm_at:
                    jobs.set_alarm(deadline)
            elif deadline != deadline:
                del jobs.timed[deadline]
                raise ValueError("the timeout is not a number")
            heappush(jobs.heap, deadline)
        row[STARTED] += 1.0
        return _AT_ONCE

    def leave(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        trace: TracebackType | None = None,
    ) -> Any:
        jobs = self._jobs
        if self._timeout is None:
            jobs.untimed.remove(self)
        else:
            jobs.timed.pop(self._deadline, None)
            # A closed job's deadline stays in the heap until it reaches the top, or until such
            # deadlines far outnumber the open ones.
            if self._deadline == jobs.earliest:
                jobs.advance()
            elif len(jobs.heap) > 4 * len(jobs.timed) + 64:
                jobs.heap = sorted(jobs.timed)
        row, took = jobs.row, monotonic() - self._began
        if took >= 0.0:
            row[_FIRST_BUCKET + bisect_left(BOUNDS, took)] += 1.0
            row[SECONDS] += took
        jobs.jobs_left -= 1
        if kind is None and jobs.has_none_overdue and jobs.jobs_left:
            row[DONE] += 1.0
        else:
            jobs.close(self, error)
        return _AT_ONCE

    # Neither method waits for anything, so a server can call them directly, with no coroutine.
    __aenter__, __aexit__ = enter, leave


class _Endless(Job):
    """A job that is a connection, which may stay open with nothing to do."""

    __slots__ = ()

    def enter(self) -> Any:
        super().enter()
        self._began = inf  # how long a client stays says nothing of latency
        self._jobs.row[CONNECTIONS] += 1
        return _AT_ONCE

    def leave(self, *outcome: Any, **named: Any) -> Any:
        self._jobs.row[CONNECTIONS] -= 1
        return super().leave(*outcome, **named)

    __aenter__, __aexit__ = enter, leave


class Jobs:
    """The open jobs of one worker, and their deadlines."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        row: Row,
        *,
        timeout: float | None,
        limit: int | None,
        on_limit: Callable[[], None],
    ) -> None:
        self.loop = loop
        self.row = row
        self.untimed: set[Job] = set()
        self.timed: dict[float, Job] = {}  # by deadline, until they close or expire
        self.earliest = inf
        self.heap: list[float] = []  # their deadlines, and some of jobs that have closed
        self.alarm_at = inf
        self.jobs_left = limit or -1  # jobs left until max_jobs; negative if there is no limit
        self.has_none_overdue = True  # no job is overdue
        self.on_overdue: Callable[[float], None] = lambda _: None
        self._timeout = timeout
        self.on_limit = on_limit
        self._overdue: dict[Job, None] = {}
        self._long_jobs: set[Job] = set()  # at the last check
        self._wheel = TimerWheel(loop=loop)
        self._alarm: Any = None

    def job(self, timeout: Any = None) -> Job:
        job = Job()
        job._jobs = self
        job._task = None
        job._timeout = self._timeout if timeout is None else timeout
        return job

    def ignore_timeouts(self) -> None:
        vars(self)["job"] = lambda timeout=None: self.of_sort(Job, None)

    def of_sort(self, sort: type[J], timeout: float | None) -> J:
        """With exactly this timeout, whatever the default."""
        job = sort()
        job._jobs, job._task, job._timeout = self, None, timeout
        return job

    def endless(self) -> Job:
        """A job that is meant to stay open."""
        return self.of_sort(_Endless, None)

    def connection(self) -> Job:
        """A job that only has a timeout if `job_timeout` gives one, and is otherwise endless."""
        return self.endless() if self._timeout is None else self.job()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For jobs that are ours, and count neither in `status` nor for max_jobs."""
        row, jobs_left = self.row, self.jobs_left
        self.row, self.jobs_left = private_row(), -1
        try:
            yield
        finally:
            # A job that is still open will have its end counted on the real row, so its start must
            # be too.
            row[STARTED] += running(self.row)
            self.row, self.jobs_left = row, jobs_left

    def count_start(self) -> None:
        """For a pool's call, which may run with no task, and whose pool keeps its time."""
        self.row[STARTED] += 1.0

    def count_end(self, failed: bool) -> None:
        self.row[FAILED if failed else DONE] += 1.0

    @property
    def used(self) -> bool:
        return bool(self.row[STARTED])

    @property
    def busy(self) -> bool:
        return bool(self.untimed or self.timed or self._overdue)

    def open(self) -> list[Job]:
        return [*self.untimed, *self.timed.values(), *self._overdue]

    def tasks(self) -> set[asyncio.Task[Any]]:
        return {job._task for job in self.open()}

    def publish_last_deadline(self) -> None:
        self.row[LAST_DEADLINE] = max(self.timed, default=0.0)

    def advance(self) -> None:
        """The job with the earliest deadline has gone."""
        timed, heap = self.timed, self.heap
        while heap and heap[0] not in timed:
            heappop(heap)
        self.row[DEADLINE] = self.earliest = heap[0] if heap else inf

    def set_alarm(self, deadline: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self.alarm_at = deadline
        self._alarm = self._wheel.call_later(deadline - monotonic(), self._expire)

    def _expire(self) -> None:
        self.alarm_at = inf
        now = monotonic()
        while self.earliest <= now:
            job = self.timed.pop(self.earliest)
            if self._extend_for_blocked_output(job, now):
                continue
            job._cancels, job._place = 0, stacks.place(job._task)
            self._overdue[job] = None
            self._publish_overdue()
            self.advance()
            self._cancel(job)
        if self.earliest < inf:
            self.set_alarm(self.earliest)

    def _extend_for_blocked_output(self, job: Job, now: float) -> bool:
        """Move a job's deadline, if the worker has been waiting for the reader of the log."""
        deadline = min(self.row[BLOCKED_AT], now) + (job._timeout or 0)
        if deadline <= now:
            return False
        while self.timed.setdefault(deadline, job) is not job:
            deadline = nextafter(deadline, inf)
        job._deadline = deadline
        heappush(self.heap, deadline)
        self.advance()
        return True

    def _cancel(self, job: Job) -> None:
        if job in self._overdue:
            job._cancels += 1
            job._task.cancel()
            self._wheel.call_later(_RECANCEL, self._cancel, job)
            self.on_overdue(monotonic() - job._deadline)

    def _publish_overdue(self) -> None:
        self.row[OVERDUE] = next(iter(self._overdue))._deadline if self._overdue else 0.0
        self.has_none_overdue = not self._overdue

    def close(self, job: Job, error: BaseException | None) -> None:
        """The slow way for a job to end: in a failure, a timeout, or as the last of max_jobs."""
        if not self.jobs_left:
            self.on_limit()
        if job in self._overdue:
            del self._overdue[job]
            self._publish_overdue()
            self.row[TIMED_OUT] += 1
            for _ in range(job._cancels):
                job._task.uncancel()
            if isinstance(error, CancelledError) and job._task.cancelling() <= job._cancelling:
                where = f" at {job._place}" if job._place else ""
                limit = seconds(job._timeout or 0)
                raise TimeoutError(f"the job timed out after {limit}{where}") from error
        elif error is None:
            self.row[DONE] += 1
        else:
            self.row[TIMED_OUT if type(error) is Overrun else FAILED] += 1

    def check_long_jobs(self, log: Callable[[], logging.Logger]) -> None:
        """Count the jobs with no timeout that have been open for too long, and log each once."""
        now = monotonic()
        long_jobs = {job for job in self.untimed if now - job._began >= LONG_JOB}
        for job in long_jobs - self._long_jobs:
            text = "a job with no timeout has been open for %s:\n%s"
            log().warning(text, seconds(now - job._began), stacks.of_task(job._task))
        self._long_jobs = long_jobs
        self.row[LONG_JOBS] = len(long_jobs)

    def ages(self) -> dict[asyncio.Task[Any], float]:
        """The seconds for which each task's oldest job has been open. A connection has none."""
        newest_first = sorted(self.open(), key=lambda job: job._began, reverse=True)
        return {job._task: monotonic() - job._began for job in newest_first if job._began < inf}
