"""How long a task must be left alone before it is taken to be at rest. This is the rule itself."""

import ast
from dataclasses import dataclass, field
from enum import IntEnum, auto
from types import FrameType
from typing import NamedTuple

from aproc._child.compat.tasks import How
from aproc._child.drain import shapes
from aproc._child.drain.adapters import Wait
from aproc._child.drain.in_hand import FramePosition, Reading
from aproc._child.drain.values import IsOwn
from aproc._child.drain.work_sources import WorkSources


class State(IntEnum):
    """What a task is doing, in the order of how much a cancellation could lose."""

    BETWEEN_TURNS = auto()  # it is asleep there, so nothing is lost by cancelling it
    RESTING = auto()  # it waits only for other tasks, and those are judged by themselves
    IDLE = auto()  # it is fetching, and is at rest once that has brought nothing for a moment
    IN_DOUBT = auto()  # the same after a longer wait, and then with a warning
    AT_WORK = auto()


class Waiting(NamedTuple):
    """What a task is waiting for, by itself or through tasks that are only a library's call."""

    wait: Wait
    streams: list[object]  # the connections whose methods those calls are
    children: int  # how many tasks it awaits
    delegates: bool = False  # it awaits only tasks that are judged by themselves
    is_over: bool = False


@dataclass(slots=True)
class Observation:
    """One task, at one await."""

    state: State  # apart from what its sources of work hold, which other tasks can change
    reading: Reading
    awaiting: object = None  # equal for as long as it stays at this await
    entry: FrameType | None = None  # its outermost frame of the project's
    work_sources: list[WorkSources] = field(default_factory=list)  # of the loops that have any
    is_asleep: bool = False  # it sleeps empty-handed, so it may be woken early
    is_foreign: bool = False  # it could be read only in a library's code, or not at all

    def state_now(self, is_late: bool) -> State:
        """The state, given what its sources of work hold now.

        A container that it takes single items from may be a cache that is never empty. So late in a
        drain, such items only put the task in doubt.
        """
        state = self.state
        for each in self.work_sources:
            if each.has_a_batch or each.queued:
                return State.AT_WORK
            if each.has_single_items:
                state = max(state, State.IN_DOUBT if is_late else State.AT_WORK)
        return state


def judge(
    reading: Reading, positions: list[FramePosition], waiting: Waiting, is_main: bool, is_own: IsOwn
) -> Observation:
    if not reading.is_readable:
        return Observation(State.IN_DOUBT, reading, is_foreign=True)
    work_sources = {loop: WorkSources(*loop, is_own) for loop in reading.loops}
    if waiting.is_over:
        state = State.AT_WORK
    elif reading.turn:
        state = _in_a_turn(reading, positions, waiting, work_sources[reading.turn])
        state = max(state, State.IN_DOUBT) if reading.is_guess else state
    elif reading.is_from_the_start:
        state = _in_no_loop(positions, waiting, is_main)
    else:
        state = _in_a_call(reading, waiting)
    observation = Observation(state, reading)
    observation.work_sources = [
        each for each in work_sources.values() if each.queues or each.empties_something
    ]
    observation.is_asleep = waiting.wait is Wait.SLEEP and state is State.BETWEEN_TURNS
    return observation


def _in_no_loop(positions: list[FramePosition], waiting: Waiting, is_main: bool) -> State:
    """For a task that came with the worker's start. It is setting up, or is parked for good."""
    if waiting.delegates:
        return State.RESTING
    # Leaving an `async with` block is work, since it may be a commit.
    if positions and positions[-1].how is How.EXIT and not waiting.children:
        return State.AT_WORK
    may_be_work = waiting.wait in (Wait.SLEEP, Wait.CALL, Wait.THREAD)
    return State.IN_DOUBT if may_be_work and positions and not is_main else State.RESTING


def _in_a_call(reading: Reading, waiting: Waiting) -> State:
    """For a task that was started for an item, or that a library has called."""
    if waiting.delegates:
        return State.RESTING if reading.holds_only_resources else State.IN_DOUBT
    is_parked = not reading.hand and waiting.wait in (Wait.QUEUE, Wait.SIGNAL)
    return State.IN_DOUBT if is_parked or _only_keeps_open(reading, waiting) else State.AT_WORK


def _in_a_turn(
    reading: Reading, positions: list[FramePosition], waiting: Waiting, work_sources: WorkSources
) -> State:
    wait = waiting.wait
    if waiting.delegates:
        return State.RESTING if reading.holds_only_resources else State.IN_DOUBT
    if wait is Wait.SLEEP and not waiting.children and _is_between_turns(reading, positions):
        return State.BETWEEN_TURNS
    if wait is Wait.THREAD:  # which a cancellation would not stop, and whose result it would lose
        return State.AT_WORK
    if reading.hand:
        awaits_a_wake_up = wait is Wait.SIGNAL and _ends_its_turn(reading, positions)
        is_idle = awaits_a_wake_up or _only_keeps_open(reading, waiting)
        return State.IN_DOUBT if is_idle else State.AT_WORK
    use = _use_of_the_result(positions)
    if reading.computed:  # an item from a plain call, or only the arguments of a fetch
        return State.IN_DOUBT if use == "kept" else State.AT_WORK
    if wait is Wait.QUEUE:
        return State.RESTING
    if wait is Wait.SIGNAL:
        return State.IN_DOUBT if reading.has_waited else State.IDLE
    if use == "kept":
        return State.IN_DOUBT if reading.has_waited or work_sources.is_periodic else State.IDLE
    if use == "tested" or wait is Wait.SLEEP:
        return State.IN_DOUBT
    # An await that brings nothing is made for its effect, unless it is only a way to wait.
    may_only_wait = _only_keeps_open(reading, waiting) or (
        wait is Wait.FUTURE and not reading.has_waited
    )
    return State.IN_DOUBT if may_only_wait and not work_sources.is_periodic else State.AT_WORK


def _only_keeps_open(reading: Reading, waiting: Waiting) -> bool:
    """Whether it holds nothing but a connection or a server, and is waiting on that."""
    held = reading.hand + reading.opened
    is_on_its_own = any(stream is each for stream in waiting.streams for each in held)
    is_parked = waiting.wait is Wait.FOR_EVER or (waiting.children and waiting.wait is Wait.SLEEP)
    return reading.holds_only_resources and bool(is_on_its_own or is_parked)


def _is_between_turns(reading: Reading, positions: list[FramePosition]) -> bool:
    """For a task that sleeps: whether that is the last thing in its turn, or the first."""
    is_in_the_loop_itself = (
        reading.turn == reading.loops[-1] == (positions[-1].frame, reading.loops[-1][1])
    )
    is_first = is_in_the_loop_itself and not (reading.hand or reading.computed or reading.has_acted)
    return is_first or _ends_its_turn(reading, positions)


def _ends_its_turn(reading: Reading, positions: list[FramePosition]) -> bool:
    frames = [position.frame for position in positions]
    if not reading.turn or reading.turn != reading.loops[-1] or reading.turn[0] not in frames:
        return False
    inner = positions[frames.index(reading.turn[0]) :]
    return all(position.how is How.AWAIT and shapes.is_last(position.node) for position in inner)


def _use_of_the_result(positions: list[FramePosition]) -> str:
    """Whether what the task awaits is "kept", "tested" or "dropped", by the code that gets it."""
    for position in reversed(positions):
        if position.how is not How.AWAIT:
            return "dropped" if position.how is How.EXIT else "kept"
        user = shapes.user_of(position.node)
        if isinstance(user, ast.If | ast.While):
            return "tested"
        if not isinstance(user, ast.Return):
            return "dropped" if isinstance(user, ast.Expr) else "kept"
    return "kept"  # by the task that awaits this one
