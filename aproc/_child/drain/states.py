"""How long a task must be left alone before it is taken to be at rest. This is the rule itself."""

import ast
from dataclasses import dataclass, field
from enum import IntEnum, auto
from types import FrameType
from typing import NamedTuple

from aproc._child.compat.tasks import How
from aproc._child.drain import shapes
from aproc._child.drain.adapters import Wait
from aproc._child.drain.hands import Reading, Spot
from aproc._child.drain.supplies import Supplies
from aproc._child.drain.values import IsOwn


class State(IntEnum):
    """In the order of the care that each needs."""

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
class Sighting:
    """One task, at one await."""

    state: State  # apart from what its supplies hold, which other tasks can change
    reading: Reading
    awaiting: object = None  # equal for as long as it stays at this await
    entry: FrameType | None = None  # its outermost frame of the project's
    supplies: list[Supplies] = field(default_factory=list)  # of those loops that can have any
    is_napping: bool = False  # it sleeps empty-handed, so it may be woken early
    is_foreign: bool = False  # it could be read only in a library's code, or not at all

    def state_now(self, is_late: bool) -> State:
        """Stock may be a cache that is never empty, so late in a drain it is only a doubt."""
        state = self.state
        for each in self.supplies:
            if each.has_a_batch or each.queued:
                return State.AT_WORK
            if each.has_stock:
                state = max(state, State.IN_DOUBT if is_late else State.AT_WORK)
        return state


def judge(
    reading: Reading, spots: list[Spot], waiting: Waiting, is_main: bool, is_own: IsOwn
) -> Sighting:
    if not reading.is_readable:
        return Sighting(State.IN_DOUBT, reading, is_foreign=True)
    supplies = {loop: Supplies(*loop, is_own) for loop in reading.loops}
    if waiting.is_over:
        state = State.AT_WORK
    elif reading.turn:
        state = _in_a_turn(reading, spots, waiting, supplies[reading.turn])
        state = max(state, State.IN_DOUBT) if reading.is_guess else state
    elif reading.is_standing:
        state = _in_no_loop(spots, waiting, is_main)
    else:
        state = _on_an_errand(reading, waiting)
    sighting = Sighting(state, reading)
    sighting.supplies = [
        each for each in supplies.values() if each.queues or each.empties_something
    ]
    sighting.is_napping = waiting.wait is Wait.SLEEP and state is State.BETWEEN_TURNS
    return sighting


def _in_no_loop(spots: list[Spot], waiting: Waiting, is_main: bool) -> State:
    """For a task that came with the worker's start. It is setting up, or is parked for good."""
    if waiting.delegates:
        return State.RESTING
    if spots and spots[-1].how is How.EXIT and not waiting.children:  # which may be a commit
        return State.AT_WORK
    may_be_work = waiting.wait in (Wait.SLEEP, Wait.CALL, Wait.THREAD)
    return State.IN_DOUBT if may_be_work and spots and not is_main else State.RESTING


def _on_an_errand(reading: Reading, waiting: Waiting) -> State:
    """For a task that was started for an item, or that a library has called."""
    if waiting.delegates:
        return State.RESTING if reading.holds_only_tools else State.IN_DOUBT
    is_parked = not reading.hand and waiting.wait in (Wait.QUEUE, Wait.SIGNAL)
    return State.IN_DOUBT if is_parked or _only_keeps_open(reading, waiting) else State.AT_WORK


def _in_a_turn(reading: Reading, spots: list[Spot], waiting: Waiting, supplies: Supplies) -> State:
    wait = waiting.wait
    if waiting.delegates:
        return State.RESTING if reading.holds_only_tools else State.IN_DOUBT
    if wait is Wait.SLEEP and not waiting.children and _is_between_turns(reading, spots):
        return State.BETWEEN_TURNS
    if wait is Wait.THREAD:  # which a cancellation would not stop, and whose result it would lose
        return State.AT_WORK
    if reading.hand:
        awaits_a_wake_up = wait is Wait.SIGNAL and _ends_its_turn(reading, spots)
        is_idle = awaits_a_wake_up or _only_keeps_open(reading, waiting)
        return State.IN_DOUBT if is_idle else State.AT_WORK
    use = _use_of_the_result(spots)
    if reading.computed:  # an item from a plain call, or only the arguments of a fetch
        return State.IN_DOUBT if use == "kept" else State.AT_WORK
    if wait is Wait.QUEUE:
        return State.RESTING
    if wait is Wait.SIGNAL:
        return State.IN_DOUBT if reading.has_waited else State.IDLE
    if use == "kept":
        return State.IN_DOUBT if reading.has_waited or supplies.is_periodic else State.IDLE
    if use == "tested" or wait is Wait.SLEEP:
        return State.IN_DOUBT
    # An await that brings nothing is made for its effect, unless it is only a way to wait.
    may_only_wait = _only_keeps_open(reading, waiting) or (
        wait is Wait.FUTURE and not reading.has_waited
    )
    return State.IN_DOUBT if may_only_wait and not supplies.is_periodic else State.AT_WORK


def _only_keeps_open(reading: Reading, waiting: Waiting) -> bool:
    """Whether it holds nothing but a connection or a server, and is waiting on that."""
    held = reading.hand + reading.opened
    is_on_its_own = any(stream is each for stream in waiting.streams for each in held)
    is_parked = waiting.wait is Wait.FOR_EVER or (waiting.children and waiting.wait is Wait.SLEEP)
    return reading.holds_only_tools and bool(is_on_its_own or is_parked)


def _is_between_turns(reading: Reading, spots: list[Spot]) -> bool:
    """For a task that sleeps: whether that is the last thing in its turn, or the first."""
    is_in_the_loop_itself = (
        reading.turn == reading.loops[-1] == (spots[-1].frame, reading.loops[-1][1])
    )
    is_first = is_in_the_loop_itself and not (reading.hand or reading.computed or reading.has_acted)
    return is_first or _ends_its_turn(reading, spots)


def _ends_its_turn(reading: Reading, spots: list[Spot]) -> bool:
    frames = [spot.frame for spot in spots]
    if not reading.turn or reading.turn != reading.loops[-1] or reading.turn[0] not in frames:
        return False
    inner = spots[frames.index(reading.turn[0]) :]
    return all(spot.how is How.AWAIT and shapes.is_last(spot.node) for spot in inner)


def _use_of_the_result(spots: list[Spot]) -> str:
    """Whether what the task awaits is "kept", "tested" or "dropped", by the code that gets it."""
    for spot in reversed(spots):
        if spot.how is not How.AWAIT:
            return "dropped" if spot.how is How.EXIT else "kept"
        user = shapes.user_of(spot.node)
        if isinstance(user, ast.If | ast.While):
            return "tested"
        if not isinstance(user, ast.Return):
            return "dropped" if isinstance(user, ast.Expr) else "kept"
    return "kept"  # by the task that awaits this one
