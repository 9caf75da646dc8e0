"""Where the user's code is, or was when it failed, without aproc's own frames."""

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import aproc
from aproc._child.compat.tasks import awaited_by, chain
from aproc._text import seconds
from aproc._wire.messages import Failed
from aproc.errors import AprocError

_OURS = (os.path.dirname(aproc.__file__) + os.sep, "<frozen", "<string>")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MACHINERY = (*_OURS, "uvloop/", _STANDARD + "asyncio/", _STANDARD + "importlib/")
_MOST_AGES = 20  # of the jobs that share a stack
_LIMIT = 60_000  # characters; even fully escaped, two of these fit in a message


def is_machinery(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_MACHINERY)


def failure_of(error: BaseException) -> Failed:
    """An error as the master reports it: one line, and the user's traceback if it is theirs."""
    if isinstance(error, AprocError) and not _passed_through_user_code(error):
        return Failed(error.message, error.trace[-_LIMIT:], error.exit_code)
    summary = traceback.TracebackException.from_exception(error)
    _trim(summary)
    first_line = str(error).strip().partition("\n")[0][:300]
    reason = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    return Failed(reason, "".join(summary.format())[-_LIMIT:])


def _passed_through_user_code(error: BaseException) -> bool:
    return not all(is_machinery(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _trim(summary: traceback.TracebackException) -> None:
    pending = [summary]
    while pending:
        link = pending.pop()
        link.stack[:] = [entry for entry in link.stack if not entry.filename.startswith(_MACHINERY)]
        pending += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))


def _task_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """With those of a task that it awaits alone, as `wait_for` does before 3.12."""
    frames = [frame for frame, _ in chain(task)]
    yield from frames
    if frames and frames[-1].f_code is asyncio.wait_for.__code__:
        for inner in awaited_by(task, frames):
            yield from _task_frames(inner)


def _format(frames: list[FrameType]) -> str:
    shown = [frame for frame in frames if not is_machinery(frame)]
    if not shown:
        return "  (in aproc or asyncio)\n"
    return "".join(traceback.StackSummary.extract((f, f.f_lineno) for f in shown).format())


def of_task(task: asyncio.Task[Any]) -> str:
    return _format(list(_task_frames(task)))


def of_thread(ident: int) -> str:
    frame = sys._current_frames().get(ident)
    return _format([entry for entry, _ in traceback.walk_stack(frame)][::-1] if frame else [])


def place(task: asyncio.Task[Any]) -> str | None:
    """The line of the user's own code at which a task waits."""
    frames = [frame for frame in _task_frames(task) if not is_machinery(frame)]
    own = [frame for frame in frames if "site-packages" not in frame.f_code.co_filename] or frames
    return line_of(own[-1], own[-1].f_lineno) if own else None


def line_of(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"


def of_process(
    loop: asyncio.AbstractEventLoop,
    interrupted: FrameType | None,
    job_ages: dict[asyncio.Task[Any], float],
) -> str:
    """Every thread and task. Identical stacks, as a consumer's jobs have, are shown once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for ident, frame in sys._current_frames().items():
        top = interrupted if ident == threading.get_ident() else frame
        frames = [entry for entry, _ in traceback.walk_stack(top)][::-1] if top else []
        running = [asyncio.current_task(loop)] if ident == threading.get_ident() else []
        parts.append(
            f"Thread {names.get(ident, ident)}{_ages(running, job_ages)}:\n{_format(frames)}"
        )
    alike: dict[tuple[object, ...], list[asyncio.Task[Any]]] = {}
    for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)}:  # its thread shows that one
        key = tuple((frame.f_code, frame.f_lineno) for frame in _task_frames(task))
        alike.setdefault(key, []).append(task)
    for first, *others in alike.values():
        more = f" and {len(others)} more" if others else ""
        parts.append(
            f"Task {first.get_name()}{more}{_ages([first, *others], job_ages)}:\n{of_task(first)}"
        )
    return "".join(parts)[:_LIMIT]


def _ages(tasks: list[Any], job_ages: dict[asyncio.Task[Any], float]) -> str:
    ages = sorted((job_ages[task] for task in tasks if task in job_ages), reverse=True)
    shown = ", ".join(map(seconds, ages[:_MOST_AGES])) + (", ..." if ages[_MOST_AGES:] else "")
    return f", in {'jobs' if ages[1:] else 'a job'} open for {shown}" if ages else ""
