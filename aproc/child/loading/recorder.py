"""The scout's notes: each library that the app imports, in order, and under what conditions."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from threading import get_ident
from typing import Any

from aproc._wire.channel import Message
from aproc._wire.messages import Imported, Importing
from aproc.child.compat import cpython
from aproc.child.loading import conditions
from aproc.child.loading.conditions import Surroundings
from aproc.child.loading.patches import Patches, asking_frame, is_direct
from aproc.child.loading.project import Project, is_library

_NOT_INPUT = ("/proc/", "/sys/", "/dev/")


def _foundations() -> tuple[object, set[str]]:
    return conditions.staples(), conditions.hooks()


class Recorder:
    """Reports an import as it begins, so that the template can do the same on another core."""

    def __init__(
        self, project: Project, base: Surroundings, tell: Callable[[Message], None]
    ) -> None:
        self._project = project
        self._base = base
        self._tell = tell
        self._thread = get_ident()
        self._open: Imported | None = None  # of the library import that is running now
        self._missed: set[str] = set()  # the files that it has looked for in vain
        self._gauge = conditions.Gauge()
        self._patches = Patches(project)
        self._foundations = _foundations()
        self._is_shaken = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            cpython.around_each_load(self._load),
            cpython.diverted(os, "stat", self._stat),
            self._patches.watching(),
        ):
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                able.add(os.stat)  # shutil asks
            yield

    def _stat(self, stat: Callable[..., Any], path: Any, **options: Any) -> Any:
        """A file that a library does not find, such as its config, may come with a later deploy."""
        try:
            return stat(path, **options)
        except FileNotFoundError:
            if self._open and isinstance(path, str | os.PathLike):
                with suppress(OSError):
                    self._missed.add(os.path.abspath(os.fsdecode(path)))
            raise

    def note_file(self, path: str) -> None:
        if self._open:
            is_code = path.endswith(".py") or "__pycache__" in path
            is_input = not (is_code or path.startswith(_NOT_INPUT) or os.path.isdir(path))
            if is_input and len(self._open.files) < 1000:
                self._open.files.append(path)

    def _load(self, spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        if get_ident() != self._thread:
            return load(spec)
        outer = self._open
        try:
            if self._project.owns(spec):
                self._open = None
                return load(spec)
            if not self._open:
                return self._load_outermost(spec, load)
            _, mark = self._gauge.read()
            try:
                module = load(spec)
            except BaseException:
                self._open.failed.append(spec.name)
                raise
            self._open.modules.append(spec.name)
            self._open.marks.append(mark)
            return module
        finally:
            self._open = outer

    def _load_outermost(self, spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        # Any library may rest on these, so all that comes after a change is for each worker.
        self._is_shaken |= (before := _foundations()) != self._foundations
        self._is_shaken |= bool(self._patches.blocked())
        under = None if self._is_shaken else Surroundings.now().against(self._base)
        patches = sorted(self._patches.found)
        asker = asking_frame()
        is_lazy = asker.f_code.co_name == "__getattr__" and spec.name not in self._patches.named
        self._tell(Importing(spec.name, under, is_direct(self._project, asker), is_lazy, patches))
        self._open = report = Imported([], [], [], [], [])
        try:
            return load(spec)
        finally:
            for path in self._missed.difference(report.files):
                if not (is_library(path) or os.path.lexists(path)):  # it may have made its cache
                    self.note_file(path)
            self._missed.clear()
            self._foundations = _foundations()  # a library's own changes, the template repeats
            report.hooks.extend(self._foundations[1] - before[1])
            self._tell(report)
