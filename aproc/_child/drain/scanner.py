"""Looking at every task of a worker, to see which have work in hand.

A task is like a call. One that another task awaits continues that one's stack, and one that was
started in a turn, or by a library, has its arguments in hand. A task that has not run since the
last look is not read again, so a look at many idle tasks is cheap.
"""

import ast
import weakref
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

from aproc._child.compat import tasks as inside
from aproc._child.compat.tasks import How
from aproc._child.drain import adapters, in_hand, shapes, states, values
from aproc._child.drain.adapters import Wait
from aproc._child.drain.in_hand import FramePosition, Reading
from aproc._child.drain.origins import Origin, Origins, Task, origin_of
from aproc._child.drain.states import Observation, State, Waiting

_PAUSES = (Wait.SLEEP, Wait.SIGNAL)


class _Trace:
    """The frames of a suspended task, which stay the same until it next runs."""

    __slots__ = ("awaiting", "children", "frames", "observation", "own", "own_steps", "waiter")

    def __init__(self, task: Task, origins: Origins) -> None:
        chain = list(inside.chain(task))
        own = self.own_steps = [each for each in chain if origins.author_of(each[0]) == "project"]
        self.waiter = inside.waiter_of(task)
        self.frames = [frame for frame, _ in chain]
        self.own = [frame for frame, _ in own]
        # It stays the same for one await of the project's, however often a library wakes below it.
        self.awaiting = inside.awaited_by_step(own[-1][1]) if own else self.waiter
        self.children = inside.awaited_by(task, self.frames)
        self.observation: Observation | None = None


class TaskScanner:
    """The tasks of one worker."""

    def __init__(self, tasks: Callable[[], set[Task]], origins: Origins) -> None:
        self.main: Task | None = None
        self.tasks = tasks
        self.origins = origins
        self._traces: dict[Task, _Trace] = {}
        self._parents: dict[Task, Task] = {}
        self._readings: dict[Task, Reading] = {}  # of the parents, for one look
        # The generators that each frame is reading. They cannot be found while it runs.
        self._generators: dict[FrameType, list[weakref.ref[Any]]] = {}

    def forget(self) -> None:
        """Drop what is remembered.

        It could keep a generator from being closed, and that may hold a lock.
        """
        self._traces, self._parents, self._readings, self._generators = {}, {}, {}, {}

    def look(self, stopped: Container[Task] = ()) -> dict[Task, Observation]:
        """Observe each task that runs the project's code, or that such code has started."""
        self._trace_all(stopped)
        observed = {}
        for task, trace in self._traces.items():
            if not trace.observation or trace.children:
                trace.observation = self._observe(task, trace, stopped)
            if trace.observation:
                observed[task] = trace.observation
        return observed

    def _trace_all(self, stopped: Container[Task]) -> None:
        old, self._traces, self._readings = self._traces, {}, {}
        for task in self.tasks():
            if task in stopped or inside.is_running(task):
                continue
            trace = old.get(task)
            if not trace or not trace.waiter or trace.waiter is not inside.waiter_of(task):
                trace = _Trace(task, self.origins)
                while trace.own_steps:  # they are not kept, since that would keep a generator open
                    self._note_generators(*trace.own_steps.pop(0))
            self._traces[task] = trace
        traces = self._traces.items()
        self._parents = {child: task for task, trace in traces for child in trace.children}

    def _note_generators(self, frame: FrameType, step: object) -> None:
        self._generators.pop(frame, None)
        for each in inside.generators_of(step):
            if self.origins.author_of(each.ag_frame) == "project":
                self._generators.setdefault(frame, []).append(weakref.ref(each))
                self._note_generators(each.ag_frame, each)

    def _positions(self, frames: list[FrameType], top: shapes.Node = None) -> list[FramePosition]:
        """A generator that has yielded an item comes before the frame that works on that item."""
        positions = []
        for at, frame in enumerate(frames):
            is_at_top = top and frame is frames[-1]
            node, how = (
                (top, How.NEXT) if is_at_top else shapes.place_of(frame.f_code, frame.f_lasti)
            )
            levels = shapes.levels_of(node, how) if node else []
            paused = []
            if any(isinstance(level.loop, ast.AsyncFor) for level in levels):
                generators = filter(None, (ref() for ref in self._generators.get(frame, ())))
                paused = [g.ag_frame for g in generators if g.ag_frame and not g.ag_running]
            for feeder in paused:
                positions += self._positions([feeder])
            is_reading = how is How.NEXT and any(map(inside.is_generator, frames[at + 1 : at + 2]))
            positions.append(FramePosition(frame, node, how, bool(paused) or is_reading))
        return positions

    def _read(self, task: Task, positions: list[FramePosition]) -> Reading:
        start = Reading(is_from_the_start=origin_of(task) is Origin.AT_THE_START)
        if not start.is_from_the_start:
            outer = self._reading_above(task)
            if outer and (outer.turn or not outer.is_from_the_start):
                start = outer
            elif positions:
                start.hand = values.arguments(positions[0].frame)
        return in_hand.read(positions, start, task is self.main, self.origins.is_own)

    def _reading_above(self, task: Task) -> Reading | None:
        """The reading of the nearest task that awaits this one and runs the project's code."""
        parent = self._parents.get(task)
        if parent and parent not in self._readings:
            if not (frames := self._traces[parent].own):
                return self._reading_above(parent)
            self._readings[parent] = self._read(parent, self._positions(frames))
        return self._readings[parent] if parent else None

    def read_at_top(self, task: Task, frames: list[FrameType], loop: shapes.Node) -> Reading:
        """For a task that is running, whose last frame is about to begin a turn of this loop."""
        own = [frame for frame in frames if self.origins.author_of(frame) == "project"]
        if frames[-1] not in own:
            own = self._with_libraries(frames)
        return self._read(task, self._positions(own, loop))

    def _with_libraries(self, frames: list[FrameType]) -> list[FrameType]:
        return [each for each in frames if self.origins.author_of(each) in ("project", "library")]

    def _observe(self, task: Task, trace: _Trace, stopped: Container[Task]) -> Observation | None:
        origin = origin_of(task)
        if not (trace.own or origin) or (
            not trace.own and task in self._parents and origin is not Origin.AT_THE_START
        ):
            return None  # a library's own task, or a call that its parent answers for
        if not inside.has_begun(task) or not (trace.own or origin is Origin.AT_THE_START):
            return Observation(State.AT_WORK, Reading(False), trace.awaiting)
        waiting = self._waiting(task, trace, stopped)
        positions = self._positions(trace.own)
        if positions and waiting.wait in _PAUSES:
            positions[-1] = positions[-1]._replace(is_pausing=True)
        reading = self._read(task, positions)
        observation = states.judge(
            reading, positions, waiting, task is self.main, self.origins.is_own
        )
        if origin is Origin.AT_THE_START and not reading.turn and reading.is_readable:
            observation = self._observe_in_a_library(task, trace, waiting) or observation
        observation.awaiting = trace.awaiting, waiting.children
        observation.entry = trace.own[0] if trace.own else None
        return observation

    def _observe_in_a_library(
        self, task: Task, trace: _Trace, waiting: Waiting
    ) -> Observation | None:
        """The project has no loop here, so a loop in an installed package is read in its place."""
        frames = self._with_libraries(trace.frames)
        if len(frames) == len(trace.own) or waiting.wait is Wait.FOR_EVER:
            return None
        positions = self._positions(frames)
        reading = self._read(task, positions)
        if reading.turn:
            below = trace.frames[trace.frames.index(frames[-1]) + 1 :]
            waiting = waiting._replace(wait=max(adapters.wait_in(below, True), Wait.FUTURE))
        elif reading.is_readable and not waiting.children:
            return None
        observation = states.judge(
            reading, positions, waiting, task is self.main, self.origins.is_own
        )
        observation.is_foreign = True
        return observation

    def _waiting(self, task: Task, trace: _Trace, stopped: Container[Task]) -> Waiting:
        left = [child for child in trace.children if child in stopped or not child.done()]
        calls = [child for child in left if child in self._traces and not self._has_own(child)]
        if trace.children and not left:  # it is about to hear of their end
            return Waiting(Wait.CALL, [], 0, is_over=True)
        if not calls:
            wait, streams = self._wait_of(task, trace)
            return Waiting(wait, streams, len(left), delegates=bool(left))
        found = [self._waiting(child, self._traces[child], stopped) for child in calls]
        streams = [stream for each in found for stream in each.streams]
        return Waiting(max(each.wait for each in found), streams, len(left))

    def _has_own(self, task: Task) -> bool:
        """Whether it is judged by itself, or those that it awaits are."""
        trace = self._traces.get(task)
        if not trace or trace.own or origin_of(task) is Origin.AT_THE_START:
            return True
        return bool(trace.children) and all(map(self._has_own, trace.children))

    def _wait_of(self, task: Task, trace: _Trace) -> tuple[Wait, list[object]]:
        below = trace.frames[trace.frames.index(trace.own[-1]) + 1 :] if trace.own else trace.frames
        below = [frame for frame in below if self.origins.author_of(frame) != "aproc"]
        if inside.waits_for_a_thread(task):
            return Wait.THREAD, []
        is_all_plumbing = all(self.origins.author_of(frame) == "plumbing" for frame in below)
        wait = adapters.wait_in(below, is_all_plumbing)
        return wait, list(_streams_called(below)) if wait is Wait.CALL else []


def _streams_called(frames: list[FrameType]) -> Iterator[object]:
    """The object whose method a task awaits, if messages come from that, as from a WebSocket."""
    for frame in [each for each in frames if not adapters.is_a_wrapper(each)][:1]:
        if frame.f_code.co_argcount:
            receiver = frame.f_locals.get(frame.f_code.co_varnames[0])
            if hasattr(type(receiver), "__aiter__"):
                yield receiver
