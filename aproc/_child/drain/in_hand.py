"""What a task has in hand: whatever it has bound since the top of its loop that is not empty."""

import ast
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import NamedTuple

from aproc._child.compat.tasks import How
from aproc._child.drain import adapters, shapes, values
from aproc._child.drain.shapes import Level, Node
from aproc._child.drain.values import IsOwn, resolve
from aproc._child.drain.work_sources import WorkSources

LoopAt = tuple[FrameType, Node]  # one loop, as one frame runs it

_SOMETHING = object()  # in hand, though no variable shows it


class FramePosition(NamedTuple):
    """Where one frame stands."""

    frame: FrameType
    node: Node | None  # None if its source cannot be read
    how: How
    is_fed: bool = False  # its `async for` reads a generator that is among the positions before it
    is_pausing: bool = False  # it sleeps, or waits for other tasks, so its arguments are no work


@dataclass(slots=True)
class Reading:
    """What a task's frames show, read from the outermost inwards."""

    is_from_the_start: bool  # it came with the worker's start, so it was given no work
    hand: list[object] = field(default_factory=list)  # what awaits have brought, or it was given
    computed: list[object] = field(default_factory=list)  # the data that plain calls have made
    opened: list[object] = field(default_factory=list)  # the tools that they have made
    loops: list[LoopAt] = field(default_factory=list)
    turn: LoopAt | None = None  # the innermost loop at whose top nothing is in hand
    is_guess: bool = False  # that loop can end, so it may be only a step of a larger job
    has_waited: bool = False  # since its top, for anything but room to take another item
    has_acted: bool = False
    has_clean_up: bool = False
    is_readable: bool = True

    @property
    def holds_only_resources(self) -> bool:
        return not self.computed and all(map(values.is_a_resource, self.hand))


def read(positions: list[FramePosition], start: Reading, is_main: bool, is_own: IsOwn) -> Reading:
    """`start` is what the task was given, or the reading of the task that awaits it."""
    reading = replace(
        start,
        hand=start.hand.copy(),
        computed=start.computed.copy(),
        opened=start.opened.copy(),
        loops=start.loops.copy(),
    )
    may_be_left = False  # a frame so far reads a generator, and can break off
    for position in positions:
        if not position.node:
            reading.is_readable = False
            continue
        reading.has_clean_up |= shapes.has_clean_up(position.node)
        for level in shapes.levels_of(position.node, position.how):
            if level.loop:
                reading.loops.append((position.frame, level.loop))
                if position.is_fed and isinstance(level.loop, ast.AsyncFor):
                    may_be_left |= shapes.breaks_off(level.loop)  # its turns are the generator's
                else:
                    _enter(reading, position.frame, level, may_be_left, is_main, is_own)
            _take_up(reading, position, level)
    return reading


def _enter(
    reading: Reading,
    frame: FrameType,
    level: Level,
    may_be_left: bool,
    is_main: bool,
    is_own: IsOwn,
) -> None:
    """Decide whether a loop has turns of its own, or is a step of the work that is in hand."""
    loop = level.loop
    is_a_for = isinstance(loop, ast.For)
    is_outermost = reading.is_from_the_start and not reading.turn and (is_main or not is_a_for)
    is_certain = is_outermost or not (may_be_left or shapes.can_end(loop))
    if is_certain or (not (is_a_for and level.awaited) and _draws_on(reading, frame, loop, is_own)):
        reading.hand, reading.computed, reading.opened = [], [], []
        reading.turn, reading.is_guess = (frame, loop), not is_certain
        reading.has_waited = reading.has_acted = False
    elif not is_a_for:
        reading.hand.append(_SOMETHING)


def _draws_on(reading: Reading, frame: FrameType, loop: Node, is_own: IsOwn) -> bool:
    """Whether a loop fetches its items from what is in hand, as from a connection."""
    if not reading.holds_only_resources or WorkSources(frame, loop, is_own).sources is None:
        return False
    scope = values.scope_of(frame)
    first = [loop.iter] if isinstance(loop, ast.AsyncFor) else shapes.turn_of(loop)
    used = {id(resolve(scope, path)) for path in shapes.paths(first)}
    return not reading.hand or not used.isdisjoint(map(id, reading.hand))


def _take_up(reading: Reading, position: FramePosition, level: Level) -> None:
    computed = level.computed if position.is_pausing else level.computed + level.passed
    if level.awaited or computed:
        scope = values.scope_of(position.frame)
        brought = (resolve(scope, path) for path in level.awaited)
        reading.hand += [value for value in brought if not values.is_empty(value)]
        made = [resolve(scope, path) for path in computed]
        reading.computed += filter(values.is_data, made)
        reading.opened += filter(values.is_a_resource, made)
    if level.has_unnamed_result or (position.how is How.YIELD and not reading.hand):
        reading.hand.append(_SOMETHING)
    if level.waited_on and not reading.has_waited:
        awaited = (resolve(values.scope_of(position.frame), path) for path in level.waited_on)
        reading.has_waited = not all(map(adapters.is_a_semaphore, awaited))
    reading.has_acted |= level.has_acted
