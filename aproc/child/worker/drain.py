"""The worker's half of a drain: when its function is cancelled, and when it is left alone.

cooperative   has looked at `stopping`, or uses `consume` or `serve`: left alone
jobs          cancelled as its last open job closes, or after a second with none
plain         cancelled at once

Deadlines are kept outside the process, by the master or else the template, which calls `cut`.
"""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from aproc._wire.board import COOPERATIVE
from aproc.child.worker import stacks
from aproc.child.worker.jobs import Job, Jobs
from aproc.timers import TimerWheel

_IDLE = 1.0
_STEP = 0.01


class Drain:
    """Whether a drain has begun, and what it has done to the user's tasks."""

    def __init__(self, jobs: Jobs, timers: TimerWheel) -> None:
        self.begun = False
        self.cooperative = False
        self.was_cut = False
        self.cancelled_at: str | None = None
        self.main: asyncio.Task[Any] | None = None
        self.event = asyncio.Event()
        self._jobs = jobs
        self._loop = jobs.loop
        self._timers = timers
        self._began_at = self._busy_at = 0.0
        self._cancelled = False

    def claim(self) -> None:
        if not self.cooperative:
            self.cooperative = True
            self._jobs.row[COOPERATIVE] = 1

    def begin(self, *, interrupt: bool = True) -> None:
        """Safe in a signal handler, so that a loop that never yields still sees `stopping`."""
        if not self.begun:
            self.begun = True
            self._began_at = self._busy_at = monotonic()
            if interrupt:
                self._jobs.watch_closes(self._job_closed)
            self._loop.call_soon_threadsafe(self._announce, interrupt)

    def _announce(self, interrupt: bool) -> None:
        self.event.set()
        self._timers.finish()
        if interrupt:
            self._cancel_when_idle()

    def _cancel_when_idle(self) -> None:
        if self.cooperative or self._cancelled or not self.main or self.main.done():
            return
        if self._jobs.busy:
            self._busy_at = monotonic()
        if self._timers.finish() or (self._jobs.used and monotonic() < self._busy_at + _IDLE):
            self._loop.call_later(_STEP, self._cancel_when_idle)
        else:
            self.cancel_main()

    def cancel_main(self) -> None:
        if self.main and not self._cancelled:
            self._cancelled = True
            self.cancelled_at = stacks.place(self.main)
            if self.main is not asyncio.current_task(self._loop):
                self.main.cancel()

    async def _job_closed(self, job: Job) -> None:
        task = job._task
        if self.cooperative or not self.main or self.main.done() or task in self._jobs.tasks():
            return
        # Loops that run side by side might never all be between jobs, so each waits here for the
        # others. Not for ever: it may hold a lock that an open job needs.
        patience = monotonic() + max(_IDLE, monotonic() - self._began_at)
        while self._jobs.busy and monotonic() < patience:
            await asyncio.sleep(_STEP)
        if not self._jobs.busy:
            self.cancel_main()
            raise asyncio.CancelledError

    def cut(self, tasks: Callable[[], Iterable[asyncio.Future[Any]]], pause: float) -> None:
        """Cancel everything, and again after a pause for clean-up, until nothing is left."""
        self.begin(interrupt=False)
        self.was_cut = True
        if self.main and not self.main.done():
            self.cancelled_at = stacks.place(self.main)
        if pending := [task for task in tasks() if not task.done()]:
            for task in pending:
                task.cancel()
            self._loop.call_later(pause, self.cut, tasks, min(pause, 0.1))

    def quiet(self) -> asyncio.Future[None]:
        """Done when the jobs and timer callbacks that outlived the function have ended."""
        future: asyncio.Future[None] = self._loop.create_future()

        def look() -> None:
            if self._jobs.busy or self._timers.finish():
                self._loop.call_later(_STEP, look)
            elif not future.done():
                future.set_result(None)

        look()
        return future
