"""The libraries that a template holds, and the check that they are what a worker would import.

Nothing is taken on trust. Each worker, as the project's code first asks for a library, compares
its own surroundings with those that the template imported that library under.
"""

import os
import random
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aproc._wire import pinned
from aproc.child.compat import cpython
from aproc.child.loading import conditions
from aproc.child.loading.conditions import Surroundings
from aproc.child.loading.loggers import Canary, LoggerState
from aproc.child.loading.project import is_installed, is_ours, is_third_party


class Lesson:
    """One import that the template has repeated, with all the modules that came with it."""

    def __init__(
        self, module: str, before: Surroundings, direct: bool, after: Surroundings | None = None
    ) -> None:
        self.module = module
        self.before, self.after = before, after or before
        self.direct = direct  # the project's own code asked for it
        self.lazy = False  # its turn cannot be seen, since its package now has it at hand
        self.place = 0
        self.patches: tuple[str, ...] = ()  # the app's so far; the template holds no user of one
        self.loggers: list[LoggerState] = []
        self.handlers: list[Any] = []  # hidden from `logging` until its turn, so none is closed
        self.warnings: list[tuple[Any, Any, str, int, str]] = []

    def replay(self, logging_was_reset: bool) -> None:
        """Have the effects that the import would have had at this point."""
        if self.after is not self.before:
            conditions.impose(self.after.against(self.before))
        for state in self.loggers if logging_was_reset else ():
            state.restore()
        for warning in self.warnings:
            warnings.warn_explicit(*warning)


def _listing(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return set()


class Warmth:
    """All that a template knows about the modules that it has imported."""

    def __init__(self) -> None:
        self.lessons: list[Lesson] = []
        self.lesson_of: dict[str, Lesson] = {}
        self.known: set[str] = set()  # each module that the scout imported, held here or not
        self.hooks: set[str] = set()  # the import hooks that those installed
        self.stamps: dict[str, pinned.Stamp] = {}
        self.generators: list[random.Random] = []
        self.canary = Canary()
        self.has_failures = False  # an import ran part of the way here, and will run again
        self._installed = {folder: _listing(folder) for folder in filter(is_installed, sys.path)}
        self._folders = {folder: pinned.stamp(folder) for folder in self._installed}
        self.stamp_own_modules()

    def stamp_own_modules(self) -> None:
        """Those that came in for aproc's sake."""
        files = [cpython.namespace(module).get("__file__") for module in sys.modules.values()]
        for path in {each for each in files if isinstance(each, str)} - self.stamps.keys():
            self.stamps[path] = pinned.stamp(path)

    def add(self, lesson: Lesson) -> None:
        lesson.place = len(self.lessons)
        if self.lessons and lesson.before == (same := self.lessons[-1].before):
            # One copy, for fewer pages in each worker.
            lesson.before, lesson.after = same, same if lesson.after == same else lesson.after
        self.lessons.append(lesson)
        self.lesson_of.setdefault(lesson.module, lesson)

    def changed_file(self) -> str | None:
        """A new package counts too, since a library may have looked for it and done without."""
        files = (path for path, seen in self.stamps.items() if pinned.stamp(path) != seen)
        folders = (path for path, seen in self._installed.items() if _listing(path) != seen)
        return next(files, None) or next(folders, None)

    def upgraded_file(self) -> str | None:
        """One that an installer has replaced. Quick if none has been at work.

        None if aproc has been replaced too, since a fresh interpreter would then be of no use.
        """
        if all(pinned.stamp(folder) == seen for folder, seen in self._folders.items()):
            return None
        changed = [p for p, seen in self.stamps.items() if pinned.stamp(p) not in (seen, ())]
        return None if any(map(is_ours, changed)) else next(filter(is_installed, changed), None)

    def summary(self) -> str:
        theirs = (each for each in self.lessons if is_third_party(each.module))
        kept = [(each.module, each.before, each.patches) for each in theirs]
        text = os.fsencode(repr(kept))
        # Not hashlib, which would set OpenSSL up before the app has had its say.
        return f"{len(text)}-{zlib.crc32(text)}-{zlib.adler32(text)}"


class Gate:
    """One import of the project on a warm template. `unfit(why)` must not return."""

    def __init__(
        self, warmth: Warmth, unfit: Callable[[str], None], find_patches: Callable[[], set[str]]
    ) -> None:
        self._warmth = warmth
        self._leave = unfit
        self._find_patches = find_patches
        self._seen: set[str] = set()
        self._checked: set[int] = set()
        self._replayed = 0  # this many lessons, from the first
        self._last = Surroundings.now()
        self._staples = conditions.staples()
        self._hooks = conditions.hooks() | warmth.hooks
        self._open = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        self._open = True
        try:
            with cpython.before_each_import(self._notice):
                yield
            self._catch_up(len(self._warmth.lessons), Surroundings.now())
        finally:
            self._open = False  # a library may have kept our hook

    def unused(self) -> set[str]:
        """The libraries that the scout's project imported by name, and this one has not."""
        lessons = self._warmth.lessons
        wanted = {each.module.partition(".")[0] for each in lessons if each.direct}
        return set(filter(is_third_party, wanted - self._seen))

    def _unfit(self, why: str) -> None:
        self._open = False  # an exit hook may yet import something
        self._leave(why)

    def _notice(self, module: str) -> None:
        if not self._open or module in self._seen:
            return
        self._seen.add(module)
        if parent := module.rpartition(".")[0]:
            self._notice(parent)
        lesson = self._warmth.lesson_of.get(module)
        if lesson and lesson.place not in self._checked:
            self._checked.add(lesson.place)
            is_its_turn = lesson.direct or lesson.place >= self._replayed
            self._catch_up(lesson.place, Surroundings.now())
            if not lesson.lazy:
                self._check(lesson, self._find_patches() if is_its_turn else set())
            self._catch_up(lesson.place + 1, lesson.before)

    def _check(self, lesson: Lesson, patches: set[str]) -> None:
        self._require(lesson, Surroundings.now())
        if new := patches.difference(lesson.patches):
            name = min(new).replace(":", ".").lstrip(".")
            self._unfit(f"{name} was replaced before {lesson.module} was imported")
        if conditions.staples() != self._staples:
            self._unfit(f"the standard library was patched before {lesson.module} was imported")
        if conditions.hooks() - self._hooks:
            self._unfit(f"an import hook was installed before {lesson.module} was imported")

    def _catch_up(self, count: int, now: Surroundings) -> None:
        """A later library may have needed these, or a function have found them already there."""
        while self._replayed < count:
            lesson = self._warmth.lessons[self._replayed]
            self._replayed += 1
            cpython.live_handlers().extend(lesson.handlers)
            if lesson.direct or lesson.before != self._last:
                self._require(lesson, now)
            if lesson.before == now:
                lesson.replay(self._warmth.canary.is_closed)
                now = lesson.after
            self._last = lesson.after

    def _require(self, lesson: Lesson, now: Surroundings) -> None:
        if now != lesson.before and not (lesson.place < self._replayed and now == lesson.after):
            what = now.difference(lesson.before)
            self._unfit(f"{what} is not as it was when the template imported {lesson.module}")
