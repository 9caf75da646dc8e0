"""Seeing into suspended tasks, and hearing of lines as they run. CPython has no names for these."""

import asyncio
import dis
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from enum import Enum
from functools import lru_cache, partial
from types import AsyncGeneratorType, CodeType, FrameType
from typing import Any

from aproc._child.compat.cpython import set_running_loop


class How(Enum):
    """The kind of construct at which a frame is suspended."""

    AWAIT, ENTER, EXIT = range(3)  # as in the argument of GET_AWAITABLE
    NEXT, YIELD = 3, 4


# For a coroutine, an async generator and a generator: its frame, and what it is waiting for.
_LINKS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def chain(task: asyncio.Task[Any]) -> Iterator[tuple[FrameType, Any]]:
    """Each suspended frame of a task with its coroutine or generator, outermost first."""
    step: Any = task.get_coro()
    step = getattr(step, "_coro", step)  # aiohttp's requests only pass for coroutines
    while step is not None:
        for its_frame, its_next in _LINKS:
            if frame := getattr(step, its_frame, None):
                yield frame, step
                step = getattr(step, its_next)
                break
        else:  # the awaitable of `async for`, `anext` or Cython, which does not say what it wraps
            parts = gc.get_referents(step) if _is_native(step) else []
            step = next((part for part in parts if _is_native(part) and _runs(part)), None)


def _is_native(part: object) -> bool:
    return str(type(part).__module__).startswith(("builtins", "_cython"))


def _runs(part: object) -> bool:
    return hasattr(part, "send") or isinstance(part, AsyncGeneratorType)


def generators_of(step: Any) -> list[Any]:
    """The async generators that a suspended coroutine holds, as its `async for` does."""
    return [g for g in gc.get_referents(step) if type(g) is AsyncGeneratorType and g.ag_frame]


def awaited_by_step(step: Any) -> object:
    return getattr(step, "cr_await", None) or getattr(step, "ag_await", None)


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR)


def is_running(task: asyncio.Task[Any]) -> bool:
    """Whether a task is in the middle of a step, as the current task and any held task are."""
    return bool(getattr(task.get_coro(), "cr_running", False))


def waiter_of(task: asyncio.Task[Any]) -> Any:
    """The future that will wake it, or None if it is due to run."""
    return task._fut_waiter  # type: ignore[attr-defined]


def waits_for_a_thread(task: asyncio.Task[Any]) -> bool:
    callbacks = getattr(waiter_of(task), "_callbacks", None) or ()
    return any(getattr(each, "__module__", "") == "asyncio.futures" for each, _ in callbacks)


@lru_cache(maxsize=1024)
def suspension(code: CodeType, offset: int) -> tuple[int, int | None, How]:
    """The line and column at which a frame is suspended, and by what kind of construct."""
    found = code.co_firstlineno, None, How.AWAIT
    for step in dis.get_instructions(code):
        if step.offset > offset:
            break
        how = None
        if step.opname == "GET_AWAITABLE":
            how = How(step.arg or 0)
        elif step.opname == "GET_ANEXT":
            how = How.NEXT
        elif "ASYNC_GEN_WRAP" in step.opname + step.argrepr:
            how = How.YIELD
        if how and step.positions and step.positions.lineno:
            found = step.positions.lineno, step.positions.col_offset, how  # type: ignore[assignment]
    return found


def is_about_to_run(task: asyncio.Task[Any]) -> bool:
    """Whether what a task awaits has arrived. To cancel it now would throw that away."""
    waiter = task._fut_waiter  # type: ignore[attr-defined]
    return waiter is None or waiter.done()


def awaited_by(
    task: asyncio.Task[Any], frames: Iterable[FrameType] | None = None
) -> set[asyncio.Task[Any]]:
    """The tasks that it waits for: by name, or in a `gather`, a `wait` or a `TaskGroup`."""
    waiter = waiter_of(task)
    found = [waiter, *getattr(waiter, "_children", ())]
    for frame in (frame for frame, _ in chain(task)) if frames is None else frames:
        if frame.f_code is asyncio.wait.__code__:
            found += frame.f_locals["fs"]
        elif frame.f_code is asyncio.wait_for.__code__:  # which makes a task, before 3.12
            found.append(frame.f_locals["fut"])
        elif frame.f_code.co_qualname == "TaskGroup.__aexit__":  # asyncio's or anyio's
            found += getattr(frame.f_locals["self"], "_tasks", ())
    return {each for each in found if isinstance(each, asyncio.Task)}


def wake(sleeper: asyncio.Task[Any]) -> None:
    sleeper._fut_waiter.set_result(None)  # type: ignore[attr-defined]


def when_any_wakes(tasks: Iterable[asyncio.Task[Any]], callback: Callable[[], object]) -> None:
    """Call back once, as soon as one of these has got what it awaits."""
    waiters = [task._fut_waiter for task in tasks]  # type: ignore[attr-defined]

    def on_wake(_: object) -> None:
        if waiters:
            while waiters:
                waiters.pop().remove_done_callback(on_wake)
            callback()

    if None in waiters:
        callback()
    else:
        for waiter in waiters:
            waiter.add_done_callback(on_wake)


def withhold_result(task: asyncio.Task[Any]) -> Callable[[], None]:
    """Keep those who await a task from hearing of its end, until the result of this is called."""
    callbacks = task._callbacks or []
    for callback, _ in callbacks:
        task.remove_done_callback(callback)

    def release() -> None:
        for callback, context in callbacks:
            task.add_done_callback(callback, context=context)

    return release


def _restore_cancel(task: Any) -> None:
    with suppress(AttributeError):  # a task written in C takes attributes, but has no `__dict__`
        del task.cancel


def defer_cancel(task: Any, by: Container[object]) -> Callable[[], None]:
    """Have a `task.cancel()` by one of these tasks wait until the result of this is called."""
    asked: list[object] = []

    def cancel(msg: object = None) -> bool:
        if asyncio.current_task(task.get_loop()) not in by:
            return bool(type(task).cancel(task, msg))
        asked.append(msg)
        return True

    def release() -> None:
        _restore_cancel(task)
        if asked:
            task.cancel()

    task.cancel = cancel
    return release


@contextmanager
def ignoring_cancel(task: asyncio.Task[Any]) -> Iterator[None]:
    """Ignore `task.cancel()`, for a task in which CancelledError is about to be raised anyway."""

    # Without this, a timeout that has expired would take our CancelledError for its own.
    def disown() -> int:
        del changed.uncancel
        return task.cancelling() + 1

    def cancel(msg: object = None) -> bool:
        changed.uncancel = disown
        return True

    changed: Any = task
    changed.cancel = cancel
    try:
        yield
    finally:
        _restore_cancel(task)


def has_begun(task: asyncio.Task[Any]) -> bool:
    work = task.get_coro()
    return not inspect.iscoroutine(work) or inspect.getcoroutinestate(work) != "CORO_CREATED"


def context_of(task: asyncio.Task[Any]) -> Context | None:
    return next((part for part in gc.get_referents(task) if type(part) is Context), None)


def _seem_to_run(loop: asyncio.AbstractEventLoop, is_running: bool) -> None:
    set_running_loop(loop if is_running else None)
    vars(loop).pop("is_running", None)
    if is_running:
        vars(loop)["is_running"] = lambda: True


@contextmanager
def running(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have a loop that is between two runs look as it does to its callbacks."""
    _seem_to_run(loop, True)
    try:
        yield
    finally:
        _seem_to_run(loop, False)


@contextmanager
def interrupted(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """In a task's step under `running`: have the loop look as if it were free to be run."""
    task: Any = asyncio.current_task(loop)
    asyncio._leave_task(loop, task)
    _seem_to_run(loop, False)
    try:
        yield
    finally:
        _seem_to_run(loop, True)
        asyncio._enter_task(loop, task)


def _line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


class LineWatch:
    """Calls `on_line(frame, line)` before each line of chosen frames. What it raises, they raise.

    From 3.12 this disturbs no debugger and no coverage. 3.11 has one trace function for each
    thread, so there the one that was set is passed each call, and is put back by `close`.
    """

    def __init__(self, on_line: Callable[[FrameType, int], None]) -> None:
        self._on_line = on_line
        self._frames: dict[FrameType, Any] = {}  # with the trace function that each had
        self._codes: set[CodeType] = set()
        self._every_call: set[CodeType] = set()
        self._tool: int | None = None
        self._previous: Any = None

    def add(self, frame: FrameType) -> None:
        if frame not in self._frames:
            self._begin(frame.f_code)
            self._frames[frame] = frame.f_trace
            if sys.version_info < (3, 12):
                frame.f_trace = self._on_event

    def add_every_call(self, code: CodeType) -> None:
        self._begin(code)
        self._every_call.add(code)

    def _begin(self, code: CodeType) -> None:
        if code in self._codes:
            return
        if sys.version_info >= (3, 12):
            self._monitor(code)
        elif not self._codes:
            self._previous = sys.gettrace()
            sys.settrace(self._on_call)
        self._codes.add(code)

    def close(self) -> None:
        if sys.version_info >= (3, 12):
            if self._tool is not None:
                for code in self._codes:
                    sys.monitoring.set_local_events(self._tool, code, 0)
                sys.monitoring.free_tool_id(self._tool)
                self._tool = None
        elif self._codes:
            for frame, trace in self._frames.items():
                frame.f_trace = trace
            sys.settrace(self._previous)
        self._frames, self._codes, self._every_call = {}, set(), set()

    def _monitor(self, code: CodeType) -> None:
        monitoring = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
        if self._tool is None:
            self._tool = next(id for id in (4, 3, 5, 2) if not monitoring.get_tool(id))
            monitoring.use_tool_id(self._tool, "aproc")
            monitoring.register_callback(self._tool, monitoring.events.LINE, self._on_monitored)
            monitoring.register_callback(self._tool, monitoring.events.JUMP, self._on_jump)
        monitoring.set_local_events(
            self._tool, code, monitoring.events.LINE | monitoring.events.JUMP
        )

    def _on_jump(self, code: CodeType, source: int, target: int) -> None:
        """A jump back within one line counts as that line again, as it does on 3.11."""
        frame = sys._getframe(1)
        if target < source and frame in self._frames and _line_at(code, target) == frame.f_lineno:
            self._on_line(frame, frame.f_lineno)

    def _on_monitored(self, code: CodeType, line: int) -> None:
        if (frame := sys._getframe(1)) in self._frames or code in self._every_call:
            self._on_line(frame, line)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        theirs = self._previous and self._previous(frame, event, arg)
        if self._previous:
            sys.settrace(self._on_call)  # coverage's puts itself back whenever it is called
        if frame not in self._frames and frame.f_code not in self._every_call:
            return theirs
        self._frames[frame] = theirs
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, arg: object) -> Any:
        if theirs := self._frames.get(frame):
            theirs(frame, event, arg)
        if event == "line":
            try:
                self._on_line(frame, frame.f_lineno)
            except BaseException:
                _ = frame.f_locals  # Python writes these back, and a closure may have changed one
                # When a trace function raises, Python turns all tracing off and drops that
                # function. A finalizer on the function turns tracing on again.
                frame.f_trace = resumer = partial(self._on_event)
                weakref.finalize(resumer, self._resume, frame)
                del resumer
                raise
        return self._on_event

    def _resume(self, frame: FrameType) -> None:
        frame.f_trace = self._on_event
        sys.settrace(self._on_call)
