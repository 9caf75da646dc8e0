"""The worker's half of a drain: when its function is cancelled, and when it is left alone.

A worker that has looked at `stopping`, or uses `consume` or `serve`, is cooperative, and is left to
return. Any other is stopped between two turns of its loops, which is the work of loops.py.

Deadlines are kept outside the process, by the master or else the template. When the time is up they
send a signal, which leads to `cancel_all`.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import chain
from math import inf
from time import monotonic, thread_time
from typing import Any

from aproc._child.drain.loops import Loops
from aproc._child.worker import stacks
from aproc._child.worker.jobs import Jobs
from aproc._wire.board import COOPERATIVE, WORK_IN_HAND
from aproc._wire.kinds import OnStop
from aproc._wire.messages import Waiting
from aproc.timers import TimerWheel

_STEP = 0.01
# Between two of a client's callbacks, the event loop makes a pass or two in which neither runs. So
# a look that finds the tasks at rest is repeated in this many further passes.
_REPEATS = 3
_REPORTS = 0.5  # seconds between two reports to the master
_SLOW_STEP = 0.1  # for a cooperative worker, which has usually gone by then


def pause_after_a_look(began: float, least: float = _STEP) -> float:
    """The pause before the next look. With thousands of tasks, it leaves them half of the time."""
    return max(least, thread_time() - began)


class Drain:
    """Whether a drain has begun, and what it has done to the user's tasks."""

    def __init__(
        self, jobs: Jobs, timers: TimerWheel, loops: Loops, on_stop: OnStop, grace: float
    ) -> None:
        self.begun = False
        self.cooperative = False
        self.was_cancelled = False
        self.keeps_origins = False  # a server must know what its requests have left running
        self.on_wait: Callable[[Waiting], None] = lambda _: None
        self.cancelled_at: str | None = None
        self.event = asyncio.Event()
        self.on_cooperative: Callable[[], None] = lambda: None
        self.targets: Callable[[], Iterable[asyncio.Future[Any]]] | None = None  # for `cancel_all`
        self._jobs = jobs
        self._loop = jobs.loop
        self._timers = timers
        self._loops = loops
        self._on_stop = on_stop
        self._grace = grace
        self._last_chance_at = self._began_at = inf
        self._interrupts = False
        self._watching = False  # the loops are being brought to an end
        self._cancelled = False

    @property
    def main(self) -> asyncio.Task[Any] | None:
        return self._loops.scanner.main

    @property
    def doubt(self) -> str:
        """A sentence for the log, if a task was ended where it may have had work in hand."""
        place = self._loops.record.cut_off_at
        return (
            f"it would not drain, and was cancelled with work in hand at {place}" if place else ""
        )

    def mark_cooperative(self) -> None:
        if not self.cooperative:
            self.cooperative = True
            self._jobs.row[COOPERATIVE] = 1
            self._stop_watching()
            if not self.keeps_origins:
                self._loops.scanner.origins.end()
            self.on_cooperative()

    def begin(self, *, interrupt: bool = True) -> None:
        """Safe in a signal handler, so that a loop that never yields still sees `stopping`.

        A batch may get the message about its drain first, and only then the signal that interrupts
        it. So this may be called twice.
        """
        interrupt &= self._on_stop in (OnStop.FINISH_TURN, OnStop.INTERRUPT)
        if not self.begun or (interrupt and not self._interrupts and not self.was_cancelled):
            self.begun, self._interrupts = True, interrupt
            self._watching = interrupt and not self.cooperative
            # The event loop may be blocked, so assume that there is work in hand until we look.
            self._jobs.row[WORK_IN_HAND] = self._watching
            self._jobs.publish_last_deadline()
            self._loop.call_soon_threadsafe(self._announce, interrupt)

    @property
    def is_held_to_grace(self) -> bool:
        return self._last_chance_at < inf

    def hold_to_grace(self) -> None:
        """Hold the drain to `grace`, as in a stop.

        In the last fifth of that, stopping any loop at its top is better than cancelling it
        anywhere.
        """
        self._last_chance_at = min(self._last_chance_at, monotonic() + self._grace * 0.8)

    def _announce(self, interrupt: bool) -> None:
        self.event.set()
        self._timers.finish()
        if self._began_at == inf:
            self._began_at = monotonic()
            self._loop.call_later(_REPORTS, self._report)
        if self._watching:
            self._loop.call_soon(self._look)  # once the tasks that have just been made have begun
        elif interrupt and self._on_stop is OnStop.FINISH_TURN and not self.targets:
            self._loop.call_later(_SLOW_STEP, self._look_for_idlers)

    def _report(self) -> None:
        """Tell the master what the drain is waiting for, so that it can tell the user."""
        tasks = chain((job.task for job in self._jobs.open()), self._loops.busy, [self.main])
        places = (stacks.place(task) for task in tasks if task and not task.done())
        last_turn = self._loops.turn_began_at if self._watching else -inf
        takes_work = monotonic() - last_turn < self._grace
        overstays = last_turn > self._began_at + self._grace
        self.on_wait(Waiting(next(filter(None, places), None), takes_work, overstays))
        self._loop.call_later(_REPORTS, self._report)

    def _look(self, repeats: int = _REPEATS) -> None:
        if not self._watching:
            return
        began = thread_time()
        if self._on_stop is OnStop.INTERRUPT and not self._jobs.used:
            waiting: list[asyncio.Task[Any]] | None = []
        else:
            waiting = self._loops.look(is_last_chance=monotonic() >= self._last_chance_at)
        if waiting is None or self._jobs.busy or self._timers.finish():
            self._loop.call_later(pause_after_a_look(began), self._look)
            return
        if repeats:
            self._loop.call_soon(self._look, repeats - 1)
            return
        main = self.main
        cancels_main = main and not main.done() and not self._loops.was_stopped(main)
        self._stop_watching(waiting, is_at_rest=True)
        if cancels_main:
            self.cancel_main()
        for task in waiting:
            if not task.cancelling():  # as the main task's cancellation may have passed down
                task.cancel()

    def _stop_watching(
        self, cancelled: Iterable[asyncio.Task[Any]] = (), is_at_rest: bool = False
    ) -> None:
        if self._watching:
            self._watching = False
            self.cancelled_at = self.cancelled_at or self._loops.record.main_ended_at
            self._loops.close(cancelled, is_at_rest)

    def _look_for_idlers(self) -> None:
        if self.main and not self.main.done():
            began = thread_time()
            for task in self._loops.find_idle_iterators():
                self.cancelled_at = self.cancelled_at or stacks.place(task)
                task.cancel()
            self._loop.call_later(pause_after_a_look(began, _SLOW_STEP), self._look_for_idlers)

    def cancel_main(self) -> None:
        if self.main and not self._cancelled:
            self._cancelled = True
            self.cancelled_at = stacks.place(self.main)
            if self.main is not asyncio.current_task(self._loop):
                self.main.cancel()

    def cancel_all(self, tasks: Callable[[], Iterable[asyncio.Future[Any]]], pause: float) -> None:
        """Cancel everything, and again after a pause for clean-up, until nothing is left."""
        self.begin(interrupt=False)
        busy = [
            task
            for task in (*self._jobs.tasks(), *self._loops.busy, self.main)
            if task and not task.done()
        ]
        self._stop_watching(busy)
        if busy and not (self.was_cancelled and self._cancelled):
            self.cancelled_at = stacks.place(busy[0]) or self.cancelled_at
        self.was_cancelled = self._cancelled = True
        if pending := [task for task in (self.targets or tasks)() if not task.done()]:
            for task in pending:
                task.cancel()
            self._loop.call_later(pause, self.cancel_all, tasks, min(pause, 0.1))

    def quiet(self) -> asyncio.Future[None]:
        """Done when the jobs, turns and timer callbacks that outlived the function have ended."""
        future: asyncio.Future[None] = self._loop.create_future()

        def look(repeats: int = _REPEATS) -> None:
            is_busy = self._watching or self._jobs.busy or self._timers.finish()
            if is_busy or (not self.was_cancelled and self._loops.calls_are_at_work()):
                self._loop.call_later(_STEP, look)
            elif repeats:
                self._loop.call_soon(look, repeats - 1)
            elif not future.done():
                future.set_result(None)

        look()
        return future
