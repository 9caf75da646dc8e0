"""Bringing the loops of a worker that never looks at `ctx` to rest.

In a drain this watches the lines of each loop, and stops it at its top. What is left waiting is
cancelled once nothing is in hand anywhere.
"""

import ast
import asyncio
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from time import monotonic
from traceback import walk_stack
from types import CodeType, FrameType

from aproc._child.compat import tasks as inside
from aproc._child.drain import adapters, shapes, values
from aproc._child.drain.driver import Driver
from aproc._child.drain.holding import HeldTasks
from aproc._child.drain.in_hand import Reading
from aproc._child.drain.origins import Origin, Task, origin_of
from aproc._child.drain.record import Record
from aproc._child.drain.scanner import TaskScanner
from aproc._child.drain.states import Observation, State
from aproc._child.drain.work_sources import WorkSources
from aproc._child.worker import stacks
from aproc._child.worker.jobs import Jobs
from aproc._wire.board import WORK_IN_HAND

# A task that has spent this many seconds at its first await is taken to be waiting for an item.
IDLE_AFTER = 1.0
BEFORE_A_GUESS = 5.0  # seconds; at most half of `grace`


class Loops:
    """The loops of one worker's tasks."""

    def __init__(self, jobs: Jobs, driver: Driver, scanner: TaskScanner, grace: float) -> None:
        self.scanner = scanner
        self.record = Record()
        self.busy: list[Task] = []  # those with something in hand, at the last look
        self.turn_began_at = -inf  # when a loop last took more work, though the drain had begun
        self._jobs, self._grace = jobs, grace
        self._wait_before_a_guess = min(BEFORE_A_GUESS, grace / 2)
        self._held = HeldTasks(scanner, driver, jobs.loop)
        self._watch = inside.LineWatch(self._on_line)
        self._lines: dict[FrameType, int] = {}  # the last that each has run
        self._observed: dict[Task, Observation] = {}
        self._since: dict[Task, tuple[object, float]] = {}  # what each awaits, and since when
        self._began, self._is_last_chance = inf, False
        self._helpers: set[Task] = set()  # loops that have gone on for the sake of others
        self._first_queued: dict[Task, int] = {}
        self._sources_of_stopped: dict[str, WorkSources] = {}  # by the place of each stopped loop
        self._rpc_stops: list[asyncio.Task[None]] = []
        self._calls_at_rest: asyncio.Future[None] = jobs.loop.create_future()
        self._early_calls: set[FrameType | None] = set()  # under way when the drain began
        self._callbacks: set[CodeType] = set()  # that a library has called during the drain
        self._last_calls: dict[Task, str | None] = {}  # under way at its end, with their places
        self._refused: dict[CodeType, set[FrameType]] = {}  # callbacks, and their calls under way

    def _has_lasted(self, seconds: float) -> bool:
        return monotonic() - self._began >= seconds

    @property
    def _is_late(self) -> bool:
        return self._has_lasted(self._wait_before_a_guess)

    # Looking at the tasks.

    def _read_states(self) -> dict[Task, State]:
        now = monotonic()
        self._observed, old = self.scanner.look(self._held.stopped), self._since
        self._since, states, is_late = {}, {}, self._is_late
        for task, seen in self._observed.items():
            last = old.get(task)
            self._since[task] = last if last and last[0] == seen.awaiting else (seen.awaiting, now)
            states[task] = seen.state_now(is_late)
        self.busy = [task for task, state in states.items() if state is State.AT_WORK]
        return states

    def _has_rested(self, task: Task, state: State) -> bool:
        if self._observed[task].is_foreign and self._is_late:  # no more can be known of it
            return True
        waiter = inside.waiter_of(task)
        if state is State.AT_WORK or not waiter or (waiter.done() and not self.was_stopped(waiter)):
            return False
        needed = {State.IDLE: IDLE_AFTER, State.IN_DOUBT: self._wait_before_a_guess}.get(state, 0)
        return monotonic() - self._since[task][1] >= needed

    def look(self, is_last_chance: bool) -> list[Task] | None:
        """Returns the tasks that wait in a loop, once all of them can be cancelled.

        `is_last_chance` says that `grace` is nearly over. Then the top of any loop is better than
        the cancellation that is about to come.
        """
        self._is_last_chance = is_last_chance
        if is_first := self._began == inf:
            self._begin()
        states = self._read_states()
        # A loop that has had to go on is still at work while it fetches its next item.
        self._jobs.row[WORK_IN_HAND] = bool(self.busy) or self.turn_began_at > -inf
        if is_first:
            self._early_calls = {seen.entry for seen in self._observed.values()}
        for task, seen in self._observed.items():
            self._watch_loops(task, seen)
            has_overslept = seen.is_asleep and states[task] is State.AT_WORK
            if has_overslept and self._has_rested(task, State.IDLE):
                inside.wake(task)  # it is a flusher, and there is something to flush
        not_at_rest = {task for task, state in states.items() if not self._has_rested(task, state)}
        new_calls = self._new_calls(not_at_rest)
        self._callbacks |= self._functions_of(new_calls)
        if self._has_lasted(IDLE_AFTER):
            self._refuse(self._functions_of(filter(self._is_delivered_again, new_calls)))
        # Calls that a library goes on making can be ended only by the app's own clean-up.
        if not_at_rest.difference(new_calls if self._is_late else ()) or self._rpc_is_stopping():
            return None
        return [task for task, seen in self._observed.items() if seen.reading.turn]

    def _begin(self) -> None:
        self._began = monotonic()
        adapters.pause_schedulers()
        tasks = self.scanner.tasks()
        self._rpc_stops, waiters = adapters.stop_rpc_servers(tasks, self._calls_at_rest)
        for task in waiters:
            self._held.keep_asleep(task)

    def _rpc_is_stopping(self) -> bool:
        """A stream that merely stays open has half of grace."""
        return not (self._has_lasted(self._grace / 2) or all(t.done() for t in self._rpc_stops))

    def _has_an_unobserved_rpc(self) -> bool:
        """A call that waits for a thread, or for its client to read, shows no frame of the project.

        The rule cannot judge such a call, so it is taken to be at work.
        """
        unobserved = self.scanner.tasks().difference(self._observed, self._held.stopped)
        return any(map(adapters.serves_an_rpc, unobserved))

    def _watch_loops(self, task: Task, seen: Observation) -> None:
        for frame, _ in seen.reading.loops:
            if frame not in self._lines:
                self._lines[frame] = frame.f_lineno
                self._watch.add(frame)
        if seen.reading.loops:
            self._held.prepare(task, seen.reading)

    def find_idle_iterators(self) -> list[Task]:
        """For a cooperative worker: the idle tasks that could never see the drain."""
        self._began = min(self._began, monotonic())
        states, with_jobs = self._read_states(), self._jobs.tasks()
        self.busy = [t for t in self.busy if self._observed[t].reading.loops and t not in with_jobs]
        self._jobs.row[WORK_IN_HAND] = bool(self.busy)
        if self.busy or self._jobs.busy:
            return []
        blind = [task for task, seen in self._observed.items() if _waits_for_an_iterator(seen)]
        found = [task for task in blind if self._has_rested(task, max(states[task], State.IDLE))]
        self._note_cancelled(found)
        return found

    def has_reached_a_loop(self) -> bool:
        """Whether the worker is in a loop, other than a retry loop such as one that connects."""
        readings = [seen.reading for seen in self.scanner.look().values() if not seen.is_foreign]
        self.scanner.forget()
        loops = {loop for each in readings if each.is_from_the_start for _, loop in each.loops}
        return any(
            not isinstance(loop, ast.For)
            and not (shapes.breaks_off(loop) and shapes.has(loop.body, ast.Try))
            for loop in loops
        )

    # At the top of a loop.

    def _on_line(self, frame: FrameType, line: int) -> None:
        if (under_way := self._refused.get(frame.f_code)) is not None and frame not in under_way:
            self._on_a_new_call(frame, under_way)
        before, self._lines[frame] = self._lines.get(frame, 0), line
        for loop in shapes.loops_of(frame.f_code):
            if shapes.returns_to_top(loop, before, line) and (task := asyncio.current_task()):
                if (frame, loop) in self._held.stopped.get(task, ()):  # it has swallowed one
                    raise asyncio.CancelledError
                if not (self.was_stopped(task) or self._held.is_over):
                    self._at_top(task, frame, loop)

    def _at_top(self, task: Task, frame: FrameType, loop: shapes.Node) -> None:
        """A task is at the top of a loop.

        This stops the task, or returns if the loop must go on.
        """
        if self._jobs.busy and task in self._jobs.tasks():
            return
        frames, is_own = _frames_of(task, frame), self.scanner.origins.is_own
        reading = self.scanner.read_at_top(task, frames, loop)
        is_a_turn = reading.turn == (frame, loop)
        is_foreign = not is_own(frame.f_code, frame.f_globals)
        if not is_a_turn and (is_foreign or isinstance(loop, ast.For) or not self._is_last_chance):
            return
        work_sources = WorkSources(frame, loop, is_own)
        if self._serves_others(task, work_sources, is_foreign):
            self._helpers.add(task)
            return
        all_sources = [WorkSources(*each, is_own) for each in reading.loops[:-1]] + [work_sources]
        has_work = not is_a_turn or work_sources.carries(for_certain=True)
        has_work = has_work or any(each.has_a_batch for each in all_sources)
        has_doubt = reading.is_guess or work_sources.carries(for_certain=False)
        has_doubt = has_doubt or any(each.has_single_items for each in all_sources)
        if self._must_go_on(task, work_sources, has_work, has_doubt):
            self.turn_began_at = monotonic()
        elif self._held.can_stop(task, reading):
            self._stop(task, reading, work_sources, has_work, has_doubt)

    def _serves_others(self, task: Task, work_sources: WorkSources, is_foreign: bool) -> bool:
        """Whether a loop must go on for the sake of other tasks that have work.

        A heartbeat keeps another task's item alive, and a reader brings another task its replies.
        """
        if self._is_last_chance:
            return False
        if work_sources.only_ticks and work_sources.empties_something and not self._is_late:
            return True  # a flusher, for which an idle loop may yet fetch something
        if not (work_sources.only_ticks or work_sources.hands_on_replies or is_foreign):
            return False
        others = (each for each in self.busy if each is not task and each not in self._helpers)
        return self._jobs.busy or any(not (t.done() or self.was_stopped(t)) for t in others)

    def _must_go_on(
        self, task: Task, work_sources: WorkSources, has_work: bool, has_doubt: bool
    ) -> bool:
        if self._is_last_chance:
            return False
        if work_sources.queues:  # it runs dry once those who fill it are stopped
            is_shrinking = work_sources.queued < self._first_queued.setdefault(
                task, work_sources.queued
            )
            if not self._is_late or is_shrinking or not work_sources.fills_its_own_queue:
                return True
        unread = [adapters.has_unread(each) for each in work_sources.sources or ()]
        if any(unread) and not self._has_lasted(self._grace / 2):
            return True
        return has_work or ((has_doubt or None in unread) and not self._is_late)

    def _stop(
        self,
        task: Task,
        reading: Reading,
        work_sources: WorkSources,
        has_work: bool,
        has_doubt: bool,
    ) -> None:
        frame = reading.loops[-1][0]
        place = stacks.line_of(frame, frame.f_lineno)
        if task is self.scanner.main:
            self.record.main_ended_at = place
        if has_work:
            self.record.cut_off_at = place
        elif has_doubt:
            self.record.note_a_guess(place)
        self._sources_of_stopped[place] = work_sources
        self._observed.pop(task, None)
        self._held.stop(task, reading)

    def was_stopped(self, task: object) -> bool:
        return task in self._held.stopped

    # Callbacks, which a library with a backlog would go on calling for ever.

    def _new_calls(self, tasks: Iterable[Task]) -> list[Task]:
        def is_new(task: Task, seen: Observation) -> bool:
            is_for_a_loop = origin_of(task) is Origin.IN_A_TURN or seen.reading.turn
            return not is_for_a_loop and seen.entry not in self._early_calls

        return [task for task in tasks if is_new(task, self._observed[task])]

    def _is_delivered_again(self, task: Task) -> bool:
        entry = self._observed[task].entry
        return bool(entry and any(map(adapters.is_delivered_again, values.arguments(entry))))

    def _functions_of(self, calls: Iterable[Task]) -> set[CodeType]:
        return {entry.f_code for task in calls if (entry := self._observed[task].entry)}

    def _refuse(self, functions: set[CodeType]) -> None:
        """Have further calls of these functions cancelled before they begin."""
        for code in functions - self._refused.keys():
            frames = (frame for task in self.scanner.tasks() for frame in _begun_frames(task))
            self._refused[code] = {frame for frame in frames if frame.f_code is code}
            self._watch.add_every_call(code)

    def _on_a_new_call(self, frame: FrameType, under_way: set[FrameType]) -> None:
        if not any(map(adapters.is_delivered_again, values.arguments(frame))):
            if not self._held.is_over:
                return under_way.add(frame)
            self.record.cut_off_at = stacks.line_of(frame, frame.f_lineno)
        raise asyncio.CancelledError

    def calls_are_at_work(self) -> bool:
        """Whether a library's callbacks are still running, after the app's clean-up.

        A call that begins even then is refused, and counts as work cut off.
        """
        if not (self._held.is_over and self._callbacks):
            return False
        self._refuse(self._callbacks)
        states = self._read_states()
        calls = self._new_calls(task for task in states if states[task] >= State.IN_DOUBT)
        for task, place in self._last_calls.items():
            if task.cancelled():
                self.record.cut_off_at = self.record.cut_off_at or place
        self._jobs.row[WORK_IN_HAND] = bool(calls)
        return bool(calls)

    # The end.

    def _note_cancelled(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            seen = self._observed[task]
            state = seen.state_now(is_late=True)
            if state is State.BETWEEN_TURNS or not (place := stacks.place(task)):
                continue
            if seen.is_foreign:
                self.record.note_unread_code(place)
            elif state >= State.IN_DOUBT:
                self.record.note_a_guess(place)
            else:
                self.record.note_an_idle_task(place, is_main=task is self.scanner.main)

    def close(self, cancelled: Iterable[Task] = (), is_at_rest: bool = False) -> None:
        """Record where each task is cancelled, and release what was held back.

        A task that swallows its cancellation gets another at the top of its loop.
        """
        if is_at_rest:
            calls = set(
                self._new_calls(t for t, s in self._observed.items() if s.state >= State.IN_DOUBT)
            )
            for task in calls:  # the main task's cancellation may pass down, as in a TaskGroup
                self._last_calls[task] = stacks.place(task)
                inside.defer_cancel(task, by=[self.scanner.main])
            self._note_cancelled(t for t in self._observed if t not in calls and not t.done())
            if self._rpc_stops and not (calls or self._has_an_unobserved_rpc()):
                self._calls_at_rest.set_result(None)
        # More work may have reached a loop's queue or client since that loop was stopped.
        for place, work_sources in self._sources_of_stopped.items():
            unread = [adapters.has_unread(each) for each in work_sources.sources or ()]
            if work_sources.queued or any(unread):
                self.record.cut_off_at = place
            elif None in unread:
                self.record.note_a_guess(place)
        self._jobs.row[WORK_IN_HAND] = 0
        self._held.release()
        for task in self._observed.keys() & cancelled:
            self._held.stopped[task] = self._observed[task].reading.loops
        self._observed, self._since, self._sources_of_stopped = {}, {}, {}
        self.scanner.forget()

    def end(self) -> None:
        """Remove the drain's hooks. Every task must have ended."""
        self._watch.close()
        self.scanner.forget()
        self.scanner.origins.end()


def _frames_of(task: Task, innermost: FrameType) -> list[FrameType]:
    """Those of the running task, outermost first."""
    frames = [frame for frame, _ in walk_stack(innermost)][::-1]
    with suppress(ValueError, AttributeError):
        return frames[frames.index(task.get_coro().cr_frame) :]  # type: ignore[union-attr]
    return frames


def _begun_frames(task: Task) -> list[FrameType]:
    return [frame for frame, _ in inside.chain(task)] if inside.has_begun(task) else []


def _waits_for_an_iterator(seen: Observation) -> bool:
    """Whether a task waits in an `async for`, where it cannot look at `stopping`."""
    if not seen.reading.turn or seen.is_foreign:
        return False
    frame, loop = seen.reading.turn
    return isinstance(loop, ast.AsyncFor) or (
        inside.is_generator(frame) and not shapes.can_end(loop)
    )
