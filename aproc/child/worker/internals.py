"""What a runner works with. The user's `ctx` is a narrow view of this."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from aproc._config.settings import GroupSettings
from aproc._wire import messages
from aproc._wire.board import Row
from aproc._wire.channel import Message
from aproc._wire.messages import Milestone
from aproc.child.worker.context import Context
from aproc.child.worker.drain import Drain
from aproc.child.worker.jobs import Jobs
from aproc.timers import TimerWheel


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
        loop: asyncio.AbstractEventLoop,
        row: Row,
        descriptors: list[int],
        make_log: Callable[[], logging.Logger],
        tell: Callable[[Message], None],
    ) -> None:
        self.settings = settings
        self.identity = identity
        self.loop = loop
        self.row = row
        self.descriptors = descriptors
        self.make_log = make_log
        self.tell = tell
        self.on_message: Callable[[Message], object] = lambda _: None  # for what is the runner's
        self.reached = Milestone.NONE
        self.retiring = False
        self.timers = TimerWheel(loop=loop)
        self.jobs = Jobs(
            loop, row, timeout=settings.job_timeout, limit=settings.max_jobs, on_limit=self._spent
        )
        self.drain = Drain(self.jobs, self.timers)
        self.ctx = Context(self)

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

    def _spent(self) -> None:
        self.retire(f"it reached max_jobs ({self.settings.max_jobs})")

    async def wind_up(self, tasks: Callable[[], set[asyncio.Task[object]]]) -> None:
        """After the user's function: let what it left open finish, and cancel its other tasks."""
        await self.drain.quiet()
        if left := tasks() - {asyncio.current_task()}:
            for task in left:
                task.cancel()
            await asyncio.wait(left)
        self.timers.close()
