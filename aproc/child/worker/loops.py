"""Ending the loops of a worker that never looks at `ctx`, each between two of its turns.

In a drain this watches the lines of each loop, and raises CancelledError at its head. What is left
waiting is cancelled once nothing is in hand anywhere, and it has been waiting for a moment.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import filterfalse
from time import monotonic
from types import FrameType
from typing import Any
from weakref import WeakSet

from aproc._wire.board import TURN
from aproc.child.compat import tasks as inside
from aproc.child.loading.project import Project
from aproc.child.worker import clients, sightings, stacks
from aproc.child.worker.callbacks import Callbacks, acknowledges
from aproc.child.worker.census import Census
from aproc.child.worker.driver import Driver
from aproc.child.worker.jobs import Jobs
from aproc.child.worker.offshoots import Offshoots
from aproc.child.worker.rpc import RpcServers
from aproc.child.worker.sightings import Sighting
from aproc.child.worker.turns import Loop, Stance

Task = asyncio.Task[Any]

MOMENT = 1.0  # at its first await for this long, a task is taken to be waiting for an item


class _Stop:
    """The head of one loop in one frame."""

    def __init__(self, task: Task, loop: Loop, line: int, is_last_resort: bool) -> None:
        self.task = task
        self.loop = loop
        # A head that takes several lines runs some of them with the new item already in hand.
        self.in_body = line in loop.body
        self.is_last_resort = is_last_resort  # only for a task that has swallowed a cancellation
        self.is_safe = False  # or else it is taken only because time is short
        self.spawns = False  # this loop starts tasks, or the one that it yields to does


class Loops:
    """The loops of one worker's tasks."""

    def __init__(
        self,
        jobs: Jobs,
        driver: Driver,
        project: Project,
        tasks: Callable[[], set[Task]],
        grace: float,
    ) -> None:
        self.busy: list[Task] = []  # those with something in hand, at the last look
        self.stopped_at: str | None = None  # where the main task was stopped
        self.forced_at: str | None = None  # where a task was stopped in doubt
        self.offshoots = Offshoots(driver)
        self.census = Census(jobs.loop, tasks, project, self.offshoots, self._is_kept_back, grace)
        self._jobs = jobs
        self._project = project
        self._tasks = tasks
        self._grace = grace
        self._watch = inside.LineWatch(self._on_line)
        self._stops: dict[FrameType, dict[range, _Stop]] = {}
        self._stopped: set[Task] = set()
        self._since: dict[Task, tuple[object, float]] = {}
        self._spared: set[Task] = set()  # from a stopped task's clean-up, for now
        self._shielded: WeakSet[Task] = WeakSet()
        self._releases: list[Callable[[], None]] = []
        self._first_look = 0.0
        self._callbacks = Callbacks(self._watch)
        self._rpc = RpcServers(patience=grace / 2)
        self._outlast: set[Task] = set()  # the watch goes on until these are done
        self._main_waits = False  # for another loop to stop
        self._early_calls: set[FrameType] = set()  # still at work, and so since the first look
        self._over = False

    def _is_kept_back(self, task: Task) -> bool:
        """It will not wake, or wake its parent, until the drain lets it."""
        return task in self._stopped or task in self._rpc.waiters

    def _has_waited(self, task: Task, seen: Sighting) -> bool:
        awaiting, since = self._since.get(task, (None, 0.0))
        if awaiting is not seen.awaiting or not since:
            self._since[task] = seen.awaiting, (since := monotonic())
        return monotonic() - since >= MOMENT and not inside.is_about_to_run(task)

    def _forget_past_waits(self, sighted: Mapping[Task, Sighting]) -> None:
        """One may keep a generator from being closed, and that may hold a lock, as psycopg's do."""
        now = {task: seen.awaiting for task, seen in sighted.items()}
        self._since = {t: wait for t, wait in self._since.items() if now.get(t, t) is wait[0]}

    def look(self, hurried: bool) -> list[Task] | None:
        """Watch each loop. Returns the tasks that wait, once all of them can be cancelled.

        When `hurried`, a doubt is no longer a reason to wait, and every loop counts.
        """
        if not self.census.is_taken:
            self.census.find_consumers()
        if is_the_first := not self._first_look:
            self._first_look = monotonic()
            self.census.adopt_readers()
            self._releases += self._rpc.stop(self._tasks())
        with_jobs, waiting, calm = self._jobs.tasks(), [], not self._rpc.are_stopping
        sighted = self.census.sight_others()
        self.busy = list(errands := self.census.errands_for_items(sighted))
        for task, seen in sighted.items():
            self._arm(task, seen, hurried)
            if seen.oversleeps and self._has_waited(task, seen):
                inside.wake(task)
            if task in with_jobs or seen.stance is Stance.IN_HAND:
                self.busy.append(task)
                continue
            calm &= seen.stance is Stance.RESTING or self._has_waited(task, seen)
            calm &= not (seen.loops and inside.is_about_to_run(task) and not seen.stops)
            waiting += [task] * bool(seen.loops)
        if is_the_first or self._early_calls:
            calls = self.census.calls_at_work(sighted)
            self._early_calls = calls if is_the_first else calls & self._early_calls
        self._forget_past_waits(sighted)
        self.offshoots.let_go(self.busy)
        has_offshoots = bool(self.offshoots.among(sighted) or errands)
        for stop in self._all_stops():
            if has_offshoots or stop.spawns:
                self.offshoots.prepare(stop.task)
        self._jobs.row[TURN] = is_busy = bool(self.busy or self.offshoots.held)
        only_idles = all(stop.loop.idles for stop in self._all_stops())
        only_idles &= not any(seen.backlog for seen in sighted.values())
        if monotonic() - self._first_look >= MOMENT and only_idles:  # so no call is for a turn
            self._callbacks.notice(seen.entry for seen in sighted.values())
        return waiting if calm and not is_busy else None

    def look_on(self) -> list[Task]:
        """For a worker that watches for the drain. Returns its tasks that will never look again."""
        if not self.census.is_taken:
            self.census.find_consumers()
        found = (
            (task, self.census.sight(task)) for task in self.census.own_tasks() - self._jobs.tasks()
        )
        looping = [(task, seen) for task, seen in found if seen and seen.stops]
        self._forget_past_waits(dict(looping))
        self._jobs.row[TURN] = any(seen.stance is Stance.IN_HAND for _, seen in looping)
        if self._jobs.row[TURN] or self._jobs.busy:
            return []
        return [t for t, seen in looping if seen.would_never_look and self._has_waited(t, seen)]

    def _arm(self, task: Task, seen: Sighting, hurried: bool) -> None:
        real = [(frame, loop) for frame, loop in seen.loops if loop.kind != "for"]
        chosen = seen.stops + (real[-1:] if hurried else [])
        for group, is_last_resort in ((chosen, False), (real if chosen else [], True)):
            for frame, loop in group:
                stops = self._stops.setdefault(frame, {})
                stop = stops.setdefault(
                    loop.head, _Stop(task, loop, frame.f_lineno, is_last_resort)
                )
                stop.is_last_resort &= is_last_resort
                stop.is_safe |= (frame, loop) in seen.stops
                stop.spawns |= any(each.spawns for _, each in seen.loops)
                self._watch.add(frame)

    def _all_stops(self) -> list[_Stop]:
        return [each for stops in self._stops.values() for each in stops.values()]

    def _on_line(self, frame: FrameType, line: int) -> None:
        if self._callbacks.is_new(frame):
            self._on_new_call(frame)
        for stop in self._stops.get(frame, {}).values():
            was_in_body, stop.in_body = stop.in_body, line in stop.loop.body
            if was_in_body and line in stop.loop.head and self._may_end(stop, frame):
                self._end(stop, stacks.line_of(frame, line))

    def _on_new_call(self, frame: FrameType) -> None:
        main, is_safe = self.census.main, acknowledges(frame)
        if is_safe or not main or main.done():
            self.forced_at = self.forced_at if is_safe else stacks.line_of(frame, frame.f_lineno)
            raise asyncio.CancelledError
        self._callbacks.admit(frame)
        if not (self._over or main in self._stopped or main in self.busy):
            self._stopped.add(main)
            self.stopped_at = stacks.place(main)
            self._shield_the_others()
            main.cancel()

    def _may_end(self, stop: _Stop, frame: FrameType) -> bool:
        task = stop.task
        if task in self._stopped:
            return True
        if self._over or stop.is_last_resort or task in self._jobs.tasks():
            return False
        if sightings.holds_a_batch(frame, stop.loop) or sightings.feeds_a_batch(
            frame, self._project
        ):
            return False
        if sightings.has_unread(frame, stop.loop):
            if monotonic() - self._first_look < self._grace / 2:  # or it cannot keep up
                return False
            stop.is_safe = False
        stops = self._all_stops()
        if task is not self.census.main:  # a heartbeat may be keeping another task's item alive
            tickers = {each.task for each in stops if each.loop.ticks} - {self.census.main}
            return not stop.loop.ticks or self._main_waits or tickers.issuperset(self.busy)
        # The main task holds what the others use, so it goes on until their loops have stopped.
        looping = {each.task for each in stops if not each.is_last_resort} - self._stopped - {task}
        self._main_waits = not looping.isdisjoint(self.busy)
        # One that only sleeps waits for no later calls, since only its clean-up may end those.
        has_time = monotonic() - self._first_look < self._grace / 2
        return not (self._main_waits or (stop.loop.idles and self._early_calls and has_time))

    def _end(self, stop: _Stop, place: str) -> None:
        """Returns only if the task is to be held, but cannot be until its next turn."""
        if (task := stop.task) not in self._stopped and not self._over:
            offshoots = self.census.find_offshoots(task)
            if stop.spawns:  # one that has not begun may show no code of the project's yet
                offshoots.update(filterfalse(inside.has_begun, self._tasks()))
            if self.offshoots.must_prepare(offshoots):
                return self.offshoots.prepare(asyncio.current_task())
            self._stopped.add(task)
            self.forced_at = self.forced_at if stop.is_safe else place
            if task is self.census.main:
                self.stopped_at = place
            else:  # or a gather would wake the main task, which would close what the others use
                self._releases.append(inside.withhold_result(task))
            self.offshoots.hold(task, offshoots)
            self._shield_the_others()
        raise asyncio.CancelledError

    def _shield_the_others(self) -> None:
        for other in self._tasks() - self._stopped - set(self._shielded):
            self._shielded.add(other)
            inside.intercept_cancel(other, partial(self._may_cancel, other))

    def _may_cancel(self, task: Task) -> bool:
        """As it unwinds, a stopped task may cancel others that are still in a turn."""
        is_unwinding = asyncio.current_task(self._jobs.loop) in self._stopped
        if self._over or not (is_unwinding or clients.is_a_scheduler_ending()):
            return True
        if not self.census.sight(task) and task not in self._jobs.tasks():  # a library's own
            return True
        self._spared.add(task)
        return False

    def was_stopped(self, task: Task) -> bool:
        return task in self._stopped

    def close(self, cancelled: Iterable[Task] = ()) -> None:
        """Let all that was held back happen. One that swallows a cancellation meets another."""
        self._over = True
        self._since.clear()
        self._early_calls.clear()
        self._stopped.update(cancelled)
        self._outlast = self._stopped | (self._tasks() if self._callbacks.codes else set())
        for task in self._outlast:
            task.add_done_callback(self._unwatch)
        self._unwatch()
        self.offshoots.let_go(None)
        self._jobs.row[TURN] = 0
        while self._spared:
            self._spared.pop().cancel()
        while self._releases:
            self._releases.pop()()

    def _unwatch(self, _: object = None) -> None:
        if all(task.done() for task in self._outlast):
            self._watch.close()
            self._stops.clear()
