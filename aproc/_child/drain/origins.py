"""Who started each task, which says whether it was given work.

This runs for every task that a worker makes before its drain, so it does as little as it can.
"""

import asyncio
import sys
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, Literal

from aproc._child.drain import adapters, shapes
from aproc._child.loading.project import Project

Task = asyncio.Task[Any]
Author = Literal["project", "library", "plumbing", "aproc"]


class Origin(Enum):
    """For a task that the project's own code has started. One that a library starts has none."""

    AT_THE_START = auto()  # it came with the worker's start: no loop was running above it
    IN_A_TURN = auto()  # it was started for an item
    IN_A_CALL = auto()  # it was started by code that a library had called


def origin_of(task: Task | None) -> Origin | None:
    return getattr(task, "aproc_origin", None)


class Origins:
    """Tells the project's code from the rest, and marks each new task of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, project: Project) -> None:
        self.on_new_task: Any = None  # in a drain
        self._loop, self._project = loop, project
        self._authors: dict[str, Author] = {}  # by file
        self._in_a_loop: dict[tuple[str, int, int], bool] = {}  # by file, function and offset
        self._before: Any = None
        self._hook: Any = None

    def author(self, code: CodeType, names: dict[str, Any]) -> Author:
        if not (found := self._authors.get(file := code.co_filename)):
            module = str(names.get("__name__"))
            if self._project.has_frame(file, module):
                found = "project"
            elif module.partition(".")[0] == "aproc":
                found = "aproc"
            else:
                found = "plumbing" if adapters.is_plumbing(module, file) else "library"
            self._authors[file] = found
        return found

    def author_of(self, frame: FrameType) -> Author:
        return self.author(frame.f_code, frame.f_globals)

    def is_own(self, code: CodeType, names: dict[str, Any]) -> bool:
        return self.author(code, names) == "project"

    def begin(self, main: Any) -> None:
        main.aproc_origin = Origin.AT_THE_START
        loop, create, authors = self._loop, self._loop.create_task, self._authors
        current_task, get_frame, is_in_a_turn = (
            asyncio.current_task,
            sys._getframe,
            self._is_in_a_turn,
        )
        at_the_start, in_a_turn, in_a_call = Origin

        def create_task(work: Any, **options: Any) -> Any:
            task: Any = create(work, **options) if options else create(work)
            frame: Any = get_frame(1)
            while (author := authors.get(frame.f_code.co_filename)) != "project":
                if (author or self.author_of(frame)) == "project":
                    break
                if authors[frame.f_code.co_filename] != "plumbing" or not (frame := frame.f_back):
                    return task
            origin = getattr(current_task(loop), "aproc_origin", in_a_call)
            task.aproc_origin = (
                in_a_turn if origin is at_the_start and is_in_a_turn(frame) else origin
            )
            if self.on_new_task:
                self.on_new_task(task)
            return task

        self._before, self._hook = vars(loop).get("create_task"), create_task
        vars(loop)["create_task"] = create_task

    def end(self) -> None:
        hook, self._hook, names = self._hook, None, vars(self._loop)
        if hook and names.get("create_task") is hook:
            del names["create_task"]
            if self._before:
                names["create_task"] = self._before

    def _is_in_a_turn(self, frame: Any) -> bool:
        """Whether a frame, or one that has called it, is in a loop that waits."""
        while frame and (author := self._authors.get(frame.f_code.co_filename)) != "aproc":
            if (author or self.author_of(frame)) == "project":
                code = frame.f_code
                place = code.co_filename, code.co_firstlineno, frame.f_lasti
                if (found := self._in_a_loop.get(place)) is None:
                    loops, line = filter(shapes.waits, shapes.loops_of(code)), frame.f_lineno
                    found = any(each.lineno <= line <= each.end_lineno for each in loops)
                    self._in_a_loop[place] = found
                if found:
                    return True
            frame = frame.f_back
        return False
