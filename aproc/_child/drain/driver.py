"""Running a worker's loop in such a way that a task can be held still where it has no `await`.

A task's step is a callback of the loop, and a loop cannot be run from inside itself. So the steps
of a task that may have to be held are taken between two runs of the loop. In the middle of such a
step the loop can be run again, and the other tasks go on while this one stands.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from aproc._child.compat import tasks as inside

T = TypeVar("T")

_MOST_HELD = 16  # each stands on the stack above the last


class Driver:
    """Until a task is set aside, `run` is only `run_until_complete`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._depth = 0  # of calls of `run`
        self._aside: set[object] = set()
        self._steps: deque[Callable[[], object]] = deque()
        self._generator_hooks = sys.get_asyncgen_hooks()

    @property
    def has_room(self) -> bool:
        """Never on a loop that another runs, as under `run_worker`."""
        return 0 < self._depth <= _MOST_HELD

    @property
    def is_crowded(self) -> bool:
        """Each step of a task that is set aside stops the event loop, so few can be."""
        return len(self._aside) >= 4 * _MOST_HELD

    @property
    def is_between_runs(self) -> bool:
        return not type(self._loop).is_running(self._loop)

    def run(self, work: Awaitable[T]) -> T:
        future = asyncio.ensure_future(work, loop=self._loop)
        self._depth += 1
        try:
            while True:
                for _ in range(len(self._steps)):  # and no more, or `sleep(0)` would never yield
                    if self._steps:  # a run within one of them may have taken the others
                        self._take_step()
                try:
                    return self._loop.run_until_complete(future)
                except RuntimeError:  # or else the loop was stopped for a step
                    if future.done() or not self._aside:
                        raise
        finally:
            self._depth -= 1

    def set_aside(self, task: asyncio.Task[Any] | None) -> None:
        """Take each step of the task, from the next that is scheduled, between two runs."""
        if not self._aside:
            self._generator_hooks = sys.get_asyncgen_hooks()
            vars(self._loop)["call_soon"] = partial(self._schedule, self._loop.call_soon)
        self._aside.add(task)

    def _schedule(
        self, call_soon: Any, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        owner = getattr(callback, "__self__", None)
        if context is None or not isinstance(owner, asyncio.Task) or owner not in self._aside:
            return call_soon(callback, *args, context=context)
        self._steps.append(partial(context.run, callback, *args))
        return call_soon(self._loop.stop)

    def _take_step(self) -> None:
        sys.set_asyncgen_hooks(*self._generator_hooks)
        with inside.running(self._loop):
            self._steps.popleft()()

    def hold(self, until: Awaitable[object]) -> None:
        """From a trace function, in a step that is between runs."""
        with inside.interrupted(self._loop):
            sys.call_tracing(self.run, (until,))
        if self._steps:  # the stop that they asked for was the one that ended that run
            self._loop.call_soon(self._loop.stop)
