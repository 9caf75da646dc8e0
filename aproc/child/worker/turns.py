"""Reading from its source whether a suspended task has an item in hand. No I/O, and no frames.

`while True: item = await pop(); await work(item)` has one safe point: between two turns. At the
first await of a turn the task is waiting for an item, and past it the task holds one. If that
first await calls the project's own code, the same question is asked of that function.

Where the source leaves a doubt, the answer is that an item is in hand: a slow stop is better than
a lost item.
"""

import ast
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from aproc.child.worker import stores
from aproc.child.worker.preludes import TAKES, handshake, is_set_up, only_tries_again
from aproc.child.worker.syntax import (
    FOR_EVER,
    ON_OTHERS,
    AnyLoop,
    Scope,
    called,
    callee_of,
    calls_in,
    coroutines_in,
    discarded_in,
    end_of,
    last_name,
    names_in,
    operand_of,
    own_nodes,
    parts_of,
    path_to,
    uses,
    waits_in,
)

_TASK_GROUP = re.compile("task_?group|nursery", re.IGNORECASE)
_SPAWNS = ("create_task", "ensure_future", "start_soon")
_IN_THREAD = ("to_thread", "run_in_executor", "run_sync")


class Stance(Enum):
    """Where a task is within one turn, or within one call."""

    SETTING_UP = auto()
    WAITING = auto()  # at the first await
    RESTING = auto()  # asleep, with nothing before it or nothing after it
    IN_HAND = auto()


class Spot(NamedTuple):
    """Where a frame is suspended."""

    line: int
    column: int | None = None
    how: str = "await"  # or "enter" and "exit" of `async with`, "next" of `async for`, or "yield"
    filled: frozenset[str] | None = None  # its variables that are neither None nor empty, if known
    is_asleep: bool = False  # the task is in `sleep`, or waits for an event


class Loop(NamedTuple):
    """A loop round a spot."""

    kind: str  # "while", "async for" or "for"
    head: range  # the lines that run between two turns
    body: range
    endless: bool  # nothing but an exception leaves it
    stance: Stance
    sources: tuple[stores.Name, ...] = ()  # what its first await is called on
    sets_up: bool = False  # it only tries again and again to connect
    ticks: bool = False  # it acts and sleeps, and takes no item, as a heartbeat does
    spawns: bool = False  # it starts tasks
    batches: tuple[stores.Name, ...] = ()  # where it gathers items from turn to turn
    inboxes: tuple[stores.Name, ...] = ()  # where others gather items for it
    awaits: bool = False  # or else it only goes through what is in memory
    takes_nothing: bool = False  # no result of its awaits is used
    is_woken: bool = False  # each turn opens with a wait, as for an event
    breaks_off: bool = False  # an `async for` that may leave its generator, endless or not

    @property
    def idles(self) -> bool:
        """It awaits nothing but sleep, and starts no task."""
        return self.ticks and not (self.awaits or self.spawns)


class Place(NamedTuple):
    """What the source says of one suspended frame."""

    loops: list[Loop]  # outermost first
    stance: Stance  # of the function, as far as its outermost loop
    parked: bool = False  # it only waits for other tasks, or for ever
    closing: bool = False  # it is leaving an `async with`, which may be a commit
    handlers: frozenset[str] = frozenset()  # the functions that its loops give their items to
    has_fanned_out: bool = False  # it has taken an item, and now awaits a task group


class Reading(NamedTuple):
    """What the source says of a task."""

    stance: Stance
    stops: list[tuple[int, Loop]]  # by frame: the loops at whose head it has nothing in hand


def read_frame(tree: ast.AST, first_line: int, spot: Spot) -> Place:
    """`first_line` is that of the frame's function."""
    functions = [
        node
        for node in coroutines_in(tree)
        if (node.decorator_list[0] if node.decorator_list else node).lineno == first_line
    ]
    if not functions:  # a comprehension, which is a part of some other turn
        return Place([], Stance.IN_HAND)
    function = functions[0]
    here = _node_at(function, spot)
    path = path_to(function, here) if here else []
    if not here or not path:
        return Place([], Stance.IN_HAND)
    nest = [
        node
        for node, inner in zip(path, [*path[1:], None], strict=True)
        if isinstance(node, AnyLoop)
        and inner not in node.orelse
        and inner is not getattr(node, "iter", 0)
    ]
    real = [node for node in nest if not isinstance(node, ast.For)] or nest
    goals = [*real, here]
    closing = spot.how == "exit"
    stances = [
        Stance.IN_HAND
        if closing or isinstance(goal, ast.Yield)
        else _stance(level, goal, path, spot)
        for level, goal in zip([function, *real], goals, strict=True)
    ]
    loops = [
        _loop(node, stance, function, tree) for node, stance in zip(real, stances[1:], strict=True)
    ]
    if closing and _TASK_GROUP.search(called(here)):
        has_an_item = _stance([function, *real][-1], here, path, spot) is Stance.IN_HAND
        block = getattr(path[-2], "body", [])
        has_an_item |= not all(map(is_set_up, set(waits_in(block)) - discarded_in(block)))
        loops = [each._replace(stance=Stance.WAITING) for each in loops]
        return Place(loops, Stance.WAITING, parked=True, has_fanned_out=has_an_item)
    parked = not closing and _is_parked(function, here)
    return Place(loops, stances[0], parked, closing, _handlers(function))


def read_task(places: list[Place], is_consumer: bool) -> Reading:
    """`places` are its frames, outermost first. Only an endless loop makes any task a consumer."""
    levels: list[tuple[int, Loop | None, Stance]] = []
    has_real = any(loop.kind != "for" for place in places for loop in place.loops)
    may_be_left = False  # these frames are of a generator that will be broken off
    for depth, place in enumerate(places):
        levels.append((depth, None, place.stance))
        for loop in place.loops:
            loop = loop._replace(endless=False) if may_be_left else loop
            may_be_left |= loop.breaks_off and loop.stance is Stance.WAITING
            levels.append((depth, None if has_real and loop.kind == "for" else loop, loop.stance))
    loops = [at for at, (_, loop, _) in enumerate(levels) if loop]
    endless = [at for at, (_, loop, _) in enumerate(levels) if loop and loop.endless]
    if not loops or not (is_consumer or endless):
        deepest = places[-1]
        idle = (deepest.parked and not loops) or (
            is_consumer and not any(place.closing for place in places)
        )
        return Reading(Stance.RESTING if idle else Stance.IN_HAND, [])
    stops, stance = [], Stance.WAITING
    for depth, turn, stance in levels[(endless or loops[:1])[-1] :]:
        if turn:
            stops.append((depth, turn))
        if stance is Stance.IN_HAND:
            break
    return Reading(stance, stops)


def _node_at(function: ast.AsyncFunctionDef, spot: Spot) -> ast.AST | None:
    wanted = {"await": ast.Await, "next": ast.AsyncFor, "yield": ast.Yield}.get(
        spot.how, ast.AsyncWith
    )
    found = [
        node
        for node in own_nodes(function.body)
        if isinstance(node, ast.expr | ast.stmt)
        and isinstance(node, wanted)
        and node.lineno
        <= spot.line
        <= end_of(node.items[-1] if isinstance(node, ast.AsyncWith) else node)[0]
    ]
    exact = [node for node in found if (node.lineno, node.col_offset) == spot[:2]]
    if not (node := max(exact or found, key=end_of, default=None)):
        return None
    return node.items[-1] if isinstance(node, ast.AsyncWith) else node


def _fruitless(nodes: list[ast.AST], filled: frozenset[str]) -> set[ast.AST]:
    """The awaits whose result is nothing, and those that would have worked on it."""
    found: set[ast.AST] = set()
    filled |= {
        name[0] for name in calls_in(nodes) if name and name[-1].startswith(("pop", "clear"))
    }
    for node in own_nodes(nodes):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if (names := names_in(targets, ast.Store) - {"_"}) and names.isdisjoint(filled):
                found |= {node.value, *(each for each in discarded_in(nodes) if uses(each, names))}
    return found


def _handlers(function: ast.AsyncFunctionDef) -> frozenset[str]:
    found = set()
    for loop in own_nodes(function.body):
        if isinstance(loop, ast.While | ast.AsyncFor):
            nodes, items = list(own_nodes(parts_of(loop))), names_in(parts_of(loop), ast.Store)
            awaited = {node.value for node in nodes if isinstance(node, ast.Await)}
            calls = [node for node in nodes if isinstance(node, ast.Call) and node not in awaited]
            for call in [call for call in calls if uses(call, items)]:
                is_indirect = called(call) == "start_soon" and call.args
                found.add(last_name(call.args[0]) if is_indirect else called(call))
    return frozenset(found)


def _stance(level: ast.AST, goal: ast.AST, path: list[ast.AST], spot: Spot) -> Stance:
    """Within `level`, of a task that has got as far as `goal`: its await, or an inner loop."""
    if level is goal:  # an `async for` that waits for its next item
        return Stance.WAITING
    if isinstance(level, ast.AsyncFor) and not only_tries_again(level, goal):
        return Stance.IN_HAND
    is_sleep = called(goal) == "sleep"
    if is_sleep and isinstance(level, ast.While) and _ends_the_turn(path[path.index(level) :]):
        return Stance.RESTING
    parts, is_loop = parts_of(level), isinstance(goal, AnyLoop)
    within = set(own_nodes([operand_of(goal)])) if not isinstance(goal, ast.While) else set()
    before = [each for each in waits_in(parts) if end_of(each) < end_of(goal) or each in within]
    greeting = handshake(level, goal, before)
    before, discarded = [each for each in before if each not in greeting], discarded_in(parts)
    if goal not in discarded and TAKES.search(called(goal)):
        before = [each for each in before if each not in discarded]
    if spot.filled is not None and (spot.is_asleep or TAKES.search(called(goal))):
        fruitless = _fruitless(parts, spot.filled)
        before = [each for each in before if each not in fruitless]
    if any(not is_set_up(each) and not (is_loop and called(each) == "sleep") for each in before):
        return Stance.IN_HAND
    # An item may also have come from a plain call, or from a `for`.
    plain = [
        node
        for node in own_nodes(parts)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        and isinstance(node.value, ast.Call | ast.Subscript)
        and end_of(node) < end_of(goal)
    ]
    fors = [
        node.target
        for node in path[path.index(level) :]
        if isinstance(node, ast.For) and node is not goal
    ]
    taken = [each for each in plain if TAKES.search(called(each)) or not called(each)]
    items = names_in([*taken, *fors], ast.Store)
    for each in plain:  # and what has been made of it, by parsing say
        if items & names_in([operand_of(each)], ast.Load):
            items |= names_in([each], ast.Store)
    if any(uses(each, items) for each in (goal, *greeting)):
        return Stance.IN_HAND
    if set(callee_of(goal)[:1]) & items and not TAKES.search(called(goal)):
        return Stance.IN_HAND
    if called(goal) in _IN_THREAD:  # a thread would go on, and what it brought would be lost
        return Stance.IN_HAND
    if is_sleep and not isinstance(level, ast.AsyncFunctionDef) and not taken and not fors:
        return Stance.RESTING
    return Stance.SETTING_UP if is_set_up(goal) and not is_loop else Stance.WAITING


def _ends_the_turn(path: list[ast.AST]) -> bool:
    """Whether nothing of the turn would be lost by cancelling the last node of the path."""
    for node, inner in zip(path[-2::-1], path[::-1], strict=False):
        if isinstance(node, ast.With | ast.AsyncWith) or (
            isinstance(node, AnyLoop) and node is not path[0]
        ):
            return False
        if isinstance(node, ast.Try) and inner in node.body and node.orelse:
            return False
        for block in (getattr(node, field, None) for field in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and inner in block:
                rest = block[block.index(inner) + 1 :]
                if rest:
                    return isinstance(rest[0], ast.Continue)
    return True


def _is_parked(function: ast.AsyncFunctionDef, here: ast.AST) -> bool:
    callee = callee_of(here)
    if FOR_EVER.search("".join(callee[-1:])):
        return True
    given = {arg.arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)}
    given = (given | names_in(function.body, ast.Store)) - {"self", "ctx"}
    is_own = bool(callee) and callee[0] in given
    return bool(ON_OTHERS.search("".join(callee[-1:]))) and not is_own and not uses(here, given)


def _loop(node: AnyLoop, stance: Stance, function: ast.AsyncFunctionDef, tree: ast.AST) -> Loop:
    kind = {ast.While: "while", ast.AsyncFor: "async for", ast.For: "for"}[type(node)]
    first, last = node.body[0].lineno, node.body[-1].end_lineno or 0
    always = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
    waits = waits_in(parts_of(node)) if isinstance(node, ast.While) else []
    fetch = next((each for each in waits if not is_set_up(each)), node)
    endless = bool(always) and not _can_leave(node.body)
    work = [each for each in waits_in(parts_of(node)) if called(each) != "sleep"]
    only_sets_up = bool(work) and all(map(is_set_up, work))
    takes_nothing = bool(waits) and discarded_in(node.body).issuperset(waits)
    ticks = len(work) < len(waits) and takes_nothing
    lists = stores.batches(node, function, tree)
    return Loop(
        kind=kind,
        head=range(node.lineno, first),
        body=range(first, last + 1),
        endless=endless,
        stance=stance,
        sources=stores.sources(fetch, parts_of(node), tree),
        sets_up=only_sets_up and not endless and kind != "async for",
        ticks=ticks,
        spawns=any(called(each) in _SPAWNS for each in own_nodes(node.body)),
        batches=tuple(name for name, fills_it in lists.items() if fills_it),
        # One that does not only tick has items of its own to stop taking.
        inboxes=tuple(name for name, fills_it in lists.items() if ticks and not fills_it),
        awaits=bool(work),
        takes_nothing=takes_nothing,
        is_woken=any(called(each) in ("wait", "wait_for") for each in waits[:1]),
        breaks_off=isinstance(node, ast.AsyncFor) and _breaks_off(node, function),
    )


def _breaks_off(loop: ast.AsyncFor, function: ast.AsyncFunctionDef) -> bool:
    """Not so a consumer that breaks to connect again: it has no work but on each item."""
    if not _can_leave(loop.body):
        return False
    path = path_to(function, loop)
    outer = max((at for at, node in enumerate(path) if isinstance(node, ast.While)), default=None)
    if outer is None or _can_leave(loop.body, breaks_count=False):
        return True
    turn = parts_of(path[outer])
    before = [each for each in waits_in(turn) if end_of(each) < end_of(loop.iter)]
    may_hold_one = not all(each in discarded_in(turn) or is_set_up(each) for each in before)
    works = any(isinstance(getattr(each, "value", None), ast.Await) for each in loop.body)
    return may_hold_one or not works or not _ends_the_turn(path[outer:])


def _can_leave(nodes: Iterable[ast.AST], breaks_count: bool = True) -> bool:
    return any(
        isinstance(node, ast.Return)
        or (isinstance(node, ast.Break) and breaks_count)
        or (
            not isinstance(node, Scope)
            and _can_leave(
                ast.iter_child_nodes(node), breaks_count and not isinstance(node, AnyLoop)
            )
        )
        for node in nodes
    )
