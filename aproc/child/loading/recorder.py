"""The scout's notes: each library that the app imports, in order, and under what conditions."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import FrameType
from typing import Any

from aproc._wire.channel import Message
from aproc._wire.messages import Imported, Importing
from aproc.child.compat import cpython
from aproc.child.loading import conditions
from aproc.child.loading.conditions import Surroundings
from aproc.child.loading.project import Project
from aproc.child.worker.stacks import is_machinery

_NOT_INPUT = ("/proc/", "/sys/", "/dev/")


def _patches() -> tuple[object, set[str], object]:
    return conditions.patches(), conditions.hooks(), conditions.blocked()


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
        self._gauge = conditions.Gauge()
        self._patches = _patches()
        self._patched = False

    def recording(self) -> AbstractContextManager[None]:
        return cpython.around_each_load(self._load)

    def note_file(self, path: str) -> None:
        if self._open:
            is_code = path.endswith(".py") or "__pycache__" in path
            if not is_code and not path.startswith(_NOT_INPUT) and len(self._open.files) < 1000:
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
        # The template cannot repeat a patch, so what comes after one is for each worker to import.
        self._patched |= (before := _patches()) != self._patches
        under = None if self._patched else Surroundings.now().against(self._base)
        self._tell(Importing(spec.name, under, self._is_direct()))
        self._open = report = Imported([], [], [], [], [])
        try:
            return load(spec)
        finally:
            self._patches = _patches()  # a library's own patches, it can
            report.hooks.extend(self._patches[1] - before[1])
            self._tell(report)

    def _is_direct(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and is_machinery(frame):
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "") if frame else ""
        return bool(frame and self._project.has_frame(frame.f_code.co_filename, module))
