"""Whether a task that waits for other tasks is in the middle of its work.

Its source cannot tell: a `gather` or a task group may hold loops that never end, or the steps of
one item. So the tasks below it must. This stays true from the end of the last of them until it
wakes, which takes some turns of the event loop.
"""

import asyncio
from collections.abc import Callable
from types import FrameType
from typing import Any

from aproc.child.compat import tasks as inside
from aproc.child.worker.clients import TRACERS, is_from, waits_for_an_item
from aproc.child.worker.sightings import Sighting
from aproc.child.worker.syntax import FOR_EVER, ON_OTHERS

Task = asyncio.Task[Any]

_WRAPPERS = ("wait_for", "_run_coro")
_THREADS = {"to_thread", "run_in_threadpool", "run_sync"}
_ERRANDS = _THREADS | {"run_process"}
_ERRANDS |= {"post", "patch", "request", "_request", "publish", "send", "send_message"}


def awaits_work(
    parent: Task,
    has_an_item: bool,
    sight: Callable[[Task], Sighting | None],
    is_kept_back: Callable[[Task], bool],
    longest: float,
) -> bool:
    """All below it must be at work or done, but for a heartbeat beside the work.

    A library's call is work only for a parent that has an item.
    """
    below = inside.awaited_by(parent)
    if not below:
        return inside.is_about_to_run(parent) and not is_kept_back(parent)
    known, has_a_heartbeat, goes_on = {parent, *below}, False, _has_cancelled_its_group(parent)
    while below:
        if is_kept_back(task := below.pop()):
            return False
        if task.done():
            continue
        seen, children = sight(task), inside.awaited_by(task)
        if seen and seen.stops and all(loop.ticks for _, loop in seen.stops):
            has_a_heartbeat = True
            goes_on |= bool(task.cancelling()) and inside.is_about_to_run(task)
            continue
        if seen:
            is_at_work = seen.is_at_work(longest)
        else:
            is_at_work = has_an_item and _will_return(task, longest)
        if (seen and seen.stops) or not (is_at_work or children or inside.is_about_to_run(task)):
            return False
        goes_on |= not children
        below |= children - known
        known |= children
    return goes_on or not has_a_heartbeat


def _has_cancelled_its_group(task: Task) -> bool:
    """One of anyio's, whose tasks may take a while to hear of it."""
    frames = (frame for frame, _ in inside.chain(task) if is_from(frame, "anyio."))
    scopes = (getattr(frame.f_locals.get("self"), "cancel_scope", None) for frame in frames)
    return any(scope and scope.cancel_called for scope in scopes)


def is_an_errand(task: Task) -> bool:
    """It is one call of a well-known sort that soon returns, as `create_task(post(item))` is."""
    frame = _first_call(task)
    return bool(frame and frame.f_code.co_name in _ERRANDS)


def is_a_thread(task: Task) -> bool:
    """It may as well be a blocking consumer, which only a `finally` ends."""
    frame = _first_call(task)
    return bool(frame and frame.f_code.co_name in _THREADS)


def _will_return(task: Task, longest: float) -> bool:
    """As far as the name of a library's function shows."""
    if not (frame := _first_call(task)) or waits_for_an_item(frame):
        return False
    if frame.f_code.co_name == "sleep":
        return bool(frame.f_locals.get("delay", 0) <= longest)
    name = frame.f_code.co_name
    return name in _ERRANDS or not (FOR_EVER.search(name) or ON_OTHERS.search(name))


def _first_call(task: Task) -> FrameType | None:
    for frame, _ in inside.chain(task):
        if frame.f_code.co_name not in _WRAPPERS and not is_from(frame, *TRACERS):
            return frame
    return None
