"""Looking at a live task: its frames of the project's code, and what their source says of it."""

import ast
import asyncio
import inspect
import linecache
from collections import deque
from functools import lru_cache
from itertools import starmap
from types import CodeType, FrameType
from typing import Any, NamedTuple

from aproc.child.compat import tasks as inside
from aproc.child.loading.project import Project
from aproc.child.worker import clients, turns
from aproc.child.worker.turns import Loop, Place, Spot, Stance

_LOOPS = ("while", "for", "async for")
_SLEEP, _EVENT = asyncio.sleep.__code__, asyncio.Event.wait.__code__


class Sighting(NamedTuple):
    """One task, at one moment."""

    stance: Stance
    stops: list[tuple[FrameType, Loop]]  # where it could be ended with nothing in hand
    loops: list[tuple[FrameType, Loop]]  # all that it is in, outermost first
    awaiting: object  # the same object for as long as it stays at one await
    root: FrameType | None  # its outermost frame, if that is the project's
    entry: FrameType  # the outermost that is the project's
    handlers: frozenset[str] = frozenset()  # the functions that its loops give their items to
    backlog: int | None = None  # the items that others have put in memory for it, if they do
    would_never_look: bool = False  # it waits in an `async for`, which runs no code until an item
    awaits_an_event: bool = False
    sleeps_for: float = 0.0
    oversleeps: bool = False  # it has a backlog, and is asleep until it is time to flush that
    has_fanned_out: bool = False  # as `Place` has it, in a turn of a loop

    @property
    def lasting(self) -> list[Loop]:
        """Its loops that could go on until it is told to stop."""
        return [loop for _, loop in self.loops if loop.kind != "for"]

    def is_at_work(self, longest: float) -> bool:
        """Unlike its stance, this takes a wait for rest in doubt. No work sleeps for `longest`."""
        loops = [loop for _, loop in self.loops]
        if self.stance is not Stance.IN_HAND or self.awaits_an_event or self.sleeps_for > longest:
            return False
        if loops and all(loop.takes_nothing and loop.stance is Stance.IN_HAND for loop in loops):
            pauses = loops[-1].ticks or loops[-1].is_woken  # or else this wait is its pause
            return pauses and not self.sleeps_for
        return True


@lru_cache(maxsize=64)
def tree_of(filename: str) -> ast.AST | None:
    source = "".join(linecache.getlines(filename))
    try:
        return compile(source, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)  # type: ignore[no-any-return,unused-ignore]
    except (SyntaxError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _place(code: CodeType, filename: str, offset: int, *state: Any) -> Place:
    try:
        tree, spot = tree_of(filename), Spot(*inside.suspension(code, offset), *state)
        return (
            turns.read_frame(tree, code.co_firstlineno, spot) if tree else Place([], Stance.IN_HAND)
        )
    except RecursionError:  # generated code may nest more deeply than we can follow
        return Place([], Stance.IN_HAND, closing=True)  # which is never taken to be idle


def _place_of(frame: FrameType) -> Place:
    return _place(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def _place_as_it_stands(frame: FrameType, is_asleep: bool) -> Place:
    """A poll that has brought nothing has put nothing in hand."""
    filled = frozenset(name for name, value in frame.f_locals.items() if not _is_nothing(value))
    return _place(frame.f_code, frame.f_code.co_filename, frame.f_lasti, filled, is_asleep)


def _is_nothing(value: object) -> bool:
    return value is None or (type(value) in (list, tuple) and not value)


def _is_own(frame: FrameType, project: Project) -> bool:
    return project.has_frame(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


def might_loop(task: asyncio.Task[Any], project: Project) -> bool:
    """A cheap look, which spares most workers the parsing of their source."""
    return any(
        _is_own(frame, project) and _is_past(frame, _LOOPS) for frame, _ in inside.chain(task)
    )


def _is_past(frame: FrameType, keywords: tuple[str, ...]) -> bool:
    """Whether one of these begins a line of its function, as far as where it is."""
    lines = linecache.getlines(frame.f_code.co_filename)
    above = lines[frame.f_code.co_firstlineno : frame.f_lineno]
    return any(line.lstrip().startswith(keywords) for line in above)


def sight(
    task: asyncio.Task[Any], project: Project, is_consumer: bool, longest: float
) -> Sighting | None:
    """None for a task with none of the project's code. No work takes a sleep of `longest`."""
    chain = list(inside.chain(task))
    own = [(frame, step) for frame, step in chain if _is_own(frame, project)]
    if not own:
        return None
    frames = [frame for frame, _ in chain]
    (entry, _), (deepest, step) = own[0], own[-1]
    root = entry if all(map(_only_wraps, frames[: frames.index(entry)])) else None
    awaiting = getattr(step, "cr_await", None) or getattr(step, "ag_await", None)
    seen = Sighting(Stance.RESTING, [], [], awaiting, root, entry)
    if is_consumer and not any(_is_past(frame, (*_LOOPS, "async")) for frame, _ in own):
        return seen
    *between, last = frames[frames.index(deepest) :]
    is_asleep = last.f_code in (_SLEEP, _EVENT) and all(map(_only_wraps, between[1:]))
    seen = _correct(_read(seen, own, project, is_consumer, is_asleep), last, longest)
    if any(clients.is_from(frame, "httpcore") for frame in between):
        seen = seen._replace(awaits_an_event=False)  # anyio waits for a socket on an event
    # An item may have left its queue, and not yet have reached the task.
    is_waking = inside.is_about_to_run(task) or last.f_code is asyncio.wait_for.__code__
    return seen._replace(stance=Stance.IN_HAND) if seen.backlog == 0 and is_waking else seen


def _read(
    seen: Sighting,
    own: list[tuple[FrameType, Any]],
    project: Project,
    is_consumer: bool,
    is_asleep: bool,
) -> Sighting:
    """What the source of its frames says."""
    frames = [frame for frame, _ in own]
    places = list(map(_place_of, frames))
    feeders = [_feeder(step, place, project) for (_, step), place in zip(own, places, strict=True)]
    is_consumer |= _serves_a_client(seen, places[0].loops)
    is_consumer |= any(feeder[1].endless for feeder in feeders if feeder)
    stance, found = turns.read_task(places, is_consumer)
    if stance is Stance.IN_HAND and found:
        again = [_place_as_it_stands(frame, is_asleep) for frame in frames]
        if len((reading := turns.read_task(again, is_consumer)).stops) == len(found):
            places, (stance, found) = again, reading  # or else it is in a loop within its turn
    stops, backlogs = list[tuple[FrameType, Loop]](), list[int]()
    for depth, loop in found:
        iterates = loop.kind == "async for"
        stop = (iterates and feeders[depth]) or (frames[depth], loop)
        if (size := _backlog(*stop)) is not None:
            backlogs.append(size)
        # A generator of the project's own may hold more items, or acknowledge after its `yield`.
        elif iterates and stops and not feeders[depth] and _has_a_generator(own, depth, project):
            continue
        elif not (iterates and stance is not Stance.IN_HAND and depth < found[-1][0]):
            stops.append(stop)
    return seen._replace(
        stance=stance,
        stops=stops,
        loops=[(f, loop) for f, place in zip(frames, places, strict=True) for loop in place.loops],
        handlers=frozenset[str]().union(*(place.handlers for place in places)),
        backlog=max(backlogs, default=None),
        has_fanned_out=places[-1].has_fanned_out and any(place.loops for place in places),
    )


def _correct(seen: Sighting, last: FrameType, longest: float) -> Sighting:
    """By what it has in memory, and by the innermost frame, which may be a library's."""
    stance, code, loops = seen.stance, last.f_code, [loop for _, loop in seen.loops]
    flushes = seen.backlog is not None and any(loop.inboxes for loop in loops)
    if seen.backlog or (flushes and code is not _SLEEP) or any(starmap(holds_a_batch, seen.loops)):
        stance = Stance.IN_HAND
    elif not loops and code is _SLEEP and last.f_locals["delay"] >= longest:
        stance = Stance.RESTING
    elif not loops and code.co_name == "wait_closed" and clients.is_from(last, "websockets."):
        stance = Stance.RESTING  # a handler that only keeps its client for broadcasts
    elif stance is Stance.SETTING_UP and code.co_name == "acquire":  # a semaphore or a limiter
        stance = Stance.WAITING
    elif seen.backlog == 0 and stance is Stance.WAITING and code.co_qualname in clients.IN_MEMORY:
        stance = Stance.RESTING  # no item can be on its way
    is_on_its_timer = flushes and bool(loops[-1].inboxes) and loops[-1].stance is Stance.RESTING
    iterates = any(loop.kind == "async for" and loop.stance is Stance.WAITING for loop in loops)
    is_blind = iterates and (loops[-1].kind == "async for" or loops[-1].endless)
    return seen._replace(
        stance=stance,
        would_never_look=is_blind and stance is Stance.WAITING,
        awaits_an_event=code is _EVENT,
        sleeps_for=last.f_locals["delay"] if code is _SLEEP else 0.0,
        oversleeps=bool(seen.backlog) and code is _SLEEP and is_on_its_timer,
    )


def holds_a_batch(frame: FrameType, loop: Loop) -> bool:
    return any(_length(_resolve(frame, name)) for name in loop.batches)


def feeds_a_batch(frame: FrameType, project: Project) -> bool:
    """Whether a running generator is being read by a loop that is midway through gathering one."""
    reader = frame.f_back
    if not (frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR and reader):
        return False
    loops = _place_of(reader).loops if _is_own(reader, project) else []
    return any(holds_a_batch(reader, loop) for loop in loops) or feeds_a_batch(reader, project)


def has_unread(frame: FrameType, loop: Loop) -> bool:
    names = (each for name in loop.sources for each in (name, name[:-1]) if each)
    return any(clients.has_unread(_resolve(frame, name)) for name in names)


def _only_wraps(frame: FrameType) -> bool:
    return clients.is_from(frame, "anyio.", "asyncio.tasks", *clients.TRACERS)


def _serves_a_client(seen: Sighting, loops: list[Loop]) -> bool:
    """Whether its first function loops over a connection that a server has given it."""
    if seen.root and is_connection(seen.root):
        return any(loop.kind != "for" for loop in loops)
    sources = (_resolve(seen.entry, name) for loop in loops for name in loop.sources)
    return any(map(clients.is_accepted, sources))


def reads_a_feed(seen: Sighting) -> bool:
    """Whether all that it does is to loop over a WebSocket to a server."""
    if not (seen.loops and began_empty_handed(seen)):
        return False
    frame, loop = seen.loops[0]
    return any(clients.is_dialled(_resolve(frame, name)) for name in loop.sources)


def is_connection(root: FrameType) -> bool:
    """Whether a task is the handler of a connection, which may wait for ever for its client."""
    given = root.f_code.co_varnames[: root.f_code.co_argcount]
    return any(type(root.f_locals.get(name)) is asyncio.StreamReader for name in given)


def began_empty_handed(seen: Sighting) -> bool:
    """Whether nothing but setting up came before the task's outermost loop."""
    frame, loop = seen.loops[0]
    return loop.kind != "for" and _place_of(frame).stance is not Stance.IN_HAND


def _feeder(step: object, place: Place, project: Project) -> tuple[FrameType, Loop] | None:
    """The loop of the project's generator that this frame's `async for` has taken an item from."""
    if not any(loop.kind == "async for" for loop in place.loops):
        return None
    for frame, generator in _own_generators(step, project):
        real = [each for each in _place_of(frame).loops if each.kind != "for" or each.awaits]
        if not real:
            continue
        endless = [at for at, loop in enumerate(real) if loop.endless]
        inward = real[max(endless, default=0) :]
        if _own_generators(generator, project):  # which may hold the rest of a batch
            del inward[1:]
        turn = next((loop for loop in inward if loop.stance is Stance.IN_HAND), inward[-1])
        turn = turn._replace(endless=bool(endless))
        # The head of this one's loop may never come, or may come midway in the inner's batch.
        inner = _feeder(generator, _place_of(frame), project)
        only_passes_on = len(real) == 1 and turn.kind == "async for"
        if inner and (inner[1].endless or (inner[1].kind == "while" and only_passes_on)):
            frame, turn = inner
        is_left = any(loop.breaks_off for loop in place.loops)
        return frame, turn._replace(endless=turn.endless and not is_left)
    return None


def _has_a_generator(own: list[tuple[FrameType, Any]], depth: int, project: Project) -> bool:
    """Whether that frame is running one of the project's, or has an item from one."""
    is_running = any(inspect.isasyncgen(step) for _, step in own[depth + 1 : depth + 2])
    return is_running or bool(_own_generators(own[depth][1], project))


def _own_generators(step: object, project: Project) -> list[tuple[FrameType, object]]:
    return [each for each in inside.paused_generators(step) if _is_own(each[0], project)]


def _backlog(frame: FrameType, loop: Loop) -> int | None:
    """How many items wait for a loop in memory. None if it gets them from elsewhere."""
    sizes = [_length(_resolve(frame, name)) for name in loop.inboxes]
    sizes += [clients.queue_length(_resolve(frame, name)) for name in loop.sources]
    return max((size for size in sizes if size is not None), default=None)


def _length(found: Any) -> int | None:
    return len(found) if issubclass(type(found), list | set | deque) else None


def _resolve(frame: FrameType, name: tuple[str, ...]) -> Any:
    found = frame.f_locals.get(name[0], frame.f_globals.get(name[0]))
    for part in name[1:]:  # not by getattr, which could run a property
        found = getattr(found, "__dict__", {}).get(part)
    return found
