"""Letting the tasks that a lifespan started finish the item in hand when its shutdown cancels them.

Only the moment of a cancellation changes. No task is ended that the app would have left running,
since the rest of its clean-up may need that.
"""

import asyncio
import linecache
import re
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from types import FrameType
from weakref import WeakSet

from aproc.child.compat import tasks as inside
from aproc.child.worker import sightings
from aproc.child.worker.internals import Internals
from aproc.child.worker.loops import Stop, Task
from aproc.child.worker.turns import Stance

_TAKES_NOTHING = re.compile(r"try:$|while (?!.*(await|:=))")


class Background:
    """The project's tasks, during one shutdown."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._until = monotonic() + internals.settings.grace / 2
        self._shielded: WeakSet[Task] = WeakSet()
        self._put_off: set[Task] = set()
        self._stops: dict[FrameType, dict[range, Stop]] = {}
        self._entering: set[FrameType] = set()  # past a head, and not yet at a statement
        self._watch = inside.LineWatch(self._on_line)

    async def outlast(self, shutdown: Awaitable[object]) -> None:
        self._internals.loops.find_consumers()
        self._look()
        looking = self._internals.loop.create_task(self._look_on())
        try:
            await shutdown
            for task in list(self._shielded):  # those that the end of the worker would cancel
                self._puts_off(task)
            while self._put_off:
                await asyncio.sleep(0.01)
        finally:
            self._until = 0
            looking.cancel()
            self._watch.close()

    async def _look_on(self) -> None:
        while True:
            await asyncio.sleep(0.01)
            self._look()

    def _look(self) -> None:
        for task in self._internals.tasks().difference(self._shielded):
            self._shielded.add(task)
            inside.intercept_cancel(task, partial(self._may_cancel, task))
        for task in [each for each in self._put_off if not self._puts_off(each)]:
            self._put_off.remove(task)
            if not task.done() and monotonic() >= self._until:
                self._internals.ctx.log.warning("cancelling a task that has not finished its turn")
            type(task).cancel(task)

    @property
    def _running(self) -> Task | None:
        return asyncio.current_task(self._internals.loop)

    def _may_cancel(self, task: Task) -> bool:
        """A time limit cancels from a callback, where no task is running."""
        if sightings.is_a_scheduler_ending():
            return not self._puts_off(task, is_a_job=True)
        return self._running in (None, task) or not self._puts_off(task)

    def _puts_off(self, task: Task, is_a_job: bool = False) -> bool:
        has_time = monotonic() < self._until and not self._internals.drain.was_cut
        if not has_time or task.done() or task is self._running:
            return False
        seen = self._internals.loops.sight(task)
        if not seen or seen.stance is not Stance.IN_HAND:
            return False
        if not (seen.stops or seen.backlog is not None or is_a_job or task in self._put_off):
            return False
        self._put_off.add(task)
        for frame, loop in seen.stops:
            self._stops.setdefault(frame, {}).setdefault(
                loop.head, Stop(task, loop, frame.f_lineno)
            )
            self._watch.add(frame)
        return True

    def _on_line(self, frame: FrameType, line: int) -> None:
        """Within a `try` that opens the turn, since the app may catch its cancellation there."""
        text = linecache.getline(frame.f_code.co_filename, line).partition("#")[0].strip()
        for stop in self._stops[frame].values():
            is_due = stop.arrives(line) and not sightings.holds_a_batch(frame, stop.loop)
            if stop.task not in self._put_off or not (is_due or frame in self._entering):
                continue
            if _TAKES_NOTHING.match(text):
                self._entering.add(frame)
                return
            self._entering.discard(frame)
            self._put_off.remove(stop.task)
            raise asyncio.CancelledError
