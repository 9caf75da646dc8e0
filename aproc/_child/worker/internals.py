"""What a runner works with. The user's `ctx` is a narrow view of this."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from aproc._child.compat.tasks import when_any_wakes
from aproc._child.drain.drain import Drain
from aproc._child.drain.driver import Driver
from aproc._child.drain.loops import Loops
from aproc._child.drain.origins import Origins
from aproc._child.drain.scanner import TaskScanner
from aproc._child.http.spreading import Spread
from aproc._child.loading.project import Project
from aproc._child.worker.consuming import FailureLog
from aproc._child.worker.context import Context
from aproc._child.worker.jobs import Jobs
from aproc._config.settings import GroupSettings
from aproc._wire import messages
from aproc._wire.board import STARTED, Row
from aproc._wire.channel import Message
from aproc._wire.kinds import OnStop
from aproc._wire.messages import Milestone
from aproc.timers import TimerWheel

# Seconds until we look whether the worker has reached its loop. The first look is just before it
# could become ready by its age.
_FIRST_LOOK, _NEXT_LOOK = 0.8, 0.5


class Identity(NamedTuple):
    """Which worker this is."""

    slot: int
    group_count: int
    generation: int


class Internals:
    """The inside of one worker, the same in a real process and under `run_worker`."""

    def __init__(
        self,
        settings: GroupSettings,
        identity: Identity,
        *,
        on_stop: OnStop,
        project: Project,
        tasks: Callable[[], set[asyncio.Task[Any]]],
        loop: asyncio.AbstractEventLoop,
        row: Row,
        descriptors: list[int],
        make_log: Callable[[], logging.Logger],
        tell: Callable[[Message], None],
        spread: Spread | None = None,
    ) -> None:
        self.settings = settings
        self.identity = identity
        self.loop = loop
        self.row = row
        self.descriptors = descriptors
        self.spread = spread or Spread(row, None, 0)
        self.make_log = make_log
        self.tell = tell
        # for the messages that only the runner knows
        self.on_message: Callable[[Message], object] = lambda _: None
        self.reached = Milestone.NONE
        self.retiring = False
        self.consumers: set[Any] = set()  # the running sessions of `aproc.redis`
        self.queues_with_dead_letters: set[object] = set()
        self.has_lost_a_thread = False  # a stuck thread, which the exit must not wait for
        self.timers = TimerWheel(loop=loop)
        self.jobs = Jobs(
            loop,
            row,
            timeout=settings.job_timeout,
            limit=settings.max_jobs,
            on_limit=self._on_max_jobs,
        )
        if settings.is_debugged:  # a job may wait at a prompt for any time
            self.jobs.ignore_timeouts()
        self.tasks = tasks  # all that are this worker's
        self.driver = Driver(loop)
        scanner = TaskScanner(tasks, Origins(loop, project))
        self.loops = Loops(self.jobs, self.driver, scanner, settings.grace)
        self.drain = Drain(self.jobs, self.timers, self.loops, on_stop, settings.grace)
        self.drain.on_cooperative = lambda: self.reach(Milestone.WORKING)
        self.drain.on_wait = tell
        self.ignores_max_jobs = False  # it cannot be replaced for now, so max_jobs is waived
        self.ctx: Context = Context(self)
        self.failures = FailureLog(lambda: self.ctx.log)

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Make the main task."""
        self.loops.scanner.main = task = self.loop.create_task(work, name=self.settings.name)
        self.loops.scanner.origins.begin(task)
        self._look_later(_FIRST_LOOK, until=monotonic() + self.settings.start_timeout)
        return task

    def _look_later(self, delay: float, until: float) -> None:
        """Look for the loop later, and only after the tasks that have just been made have begun.

        After the event loop has been blocked, timers run first. So the look is queued with
        `call_soon`.
        """
        self.loop.call_later(delay, self.loop.call_soon, self._look_for_loop, until)

    def _look_for_loop(self, until: float) -> None:
        main = self.drain.main
        if self.drain.cooperative or self.drain.begun or not main or main.done():
            return
        if self.loops.has_reached_a_loop():
            self.reach(Milestone.WORKING)
        elif monotonic() < until:  # until a task wakes, there is nothing new to see
            when_any_wakes(self.tasks(), partial(self._look_later, _NEXT_LOOK, until))

    def reach(self, milestone: Milestone) -> None:
        if milestone > self.reached:
            self.reached = milestone
            self.tell(messages.Reached(milestone))

    def imply_ready(self) -> None:
        """Serving or fetching counts as `ctx.ready()`, unless the settings ask for the call."""
        if self.settings.ready != "explicit":
            self.reach(Milestone.ANNOUNCED)

    def retire(self, reason: str) -> None:
        if not self.retiring:
            self.retiring = True
            self.tell(messages.Retire(reason))

    async def room_for_jobs(self, wanted: int) -> int:
        """How many of these it may take within max_jobs. With none left, it waits for its drain."""
        limit = self.settings.max_jobs
        if not limit or self.ignores_max_jobs:
            return wanted
        if (left := limit - int(self.row[STARTED])) > 0:
            return min(wanted, left)
        self._on_max_jobs()
        while not (self.ignores_max_jobs or self.drain.begun):
            await asyncio.sleep(0.01)
        return 0

    def _on_max_jobs(self) -> None:
        self.retire(f"it reached max_jobs ({self.settings.max_jobs})")

    async def wind_up(self) -> None:
        """After the user's function: let what it left open finish, and cancel its other tasks."""
        await self.drain.quiet()
        if self.loops.record.has_lines:
            self.loops.record.write_to(self.ctx.log)
        if left := self.tasks() - {asyncio.current_task()}:
            for task in left:
                task.cancel()
            await asyncio.wait(left)
        self.timers.close()
        self.loops.end()
