"""The template's half of learning: importing each library that the scout reports, as it did.

A module that fails here, wants the project's code or makes something personal is left to the
workers, along with whatever imports it. That costs those modules alone. One that leaves a thread
or a socket, or whose failure cannot be tidied away, spoils this template: the master starts
another, which leaves it out from the beginning.
"""

import dis
import gc
import importlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from inspect import CO_OPTIMIZED
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

from aproc._wire import pinned
from aproc._wire.messages import Done, Imported, Importing
from aproc.child.compat import cpython
from aproc.child.loading import conditions, heap, patches, personal
from aproc.child.loading.conditions import Surroundings
from aproc.child.loading.leftovers import Leftovers
from aproc.child.loading.loggers import LoggerState
from aproc.child.loading.project import Project, is_third_party
from aproc.child.loading.warmth import Lesson, Warmth
from aproc.child.worker import exits

_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]


class _Refused(BaseException):
    """Unwinds an import that is to be left to the workers. No `except Exception` stops it."""


class Follower:
    """Fills a `Warmth`, one report at a time."""

    def __init__(self, warmth: Warmth, project: Project, leave: list[str]) -> None:
        self._warmth = warmth
        self._project = project
        self._spoilers, self._leave = frozenset(leave), set(leave)
        self._base = Surroundings.now()
        self._leftovers = Leftovers()
        self._watch = personal.Watch(lambda: self._stack[-1], self._refuse)
        self._spoilt_by: dict[str, str] = {}
        self._open: list[Lesson | None] = []  # begun, and not yet reported as over
        self._stack = [""]  # the modules that are running
        self._loaded: list[ModuleSpec] = []  # in the present attempt
        self._failed: list[str] = []
        self._effects: list[tuple[Lesson, list[str]]] = []  # each with the modules above it
        self._gauge = conditions.Gauge()
        self._misled: set[str] = set()  # they may believe that they have loaded what was refused
        self._refusal = ""
        self._reasons: dict[str, str] = {}
        self._until_sealed = ExitStack()
        self._until_sealed.enter_context(heap.few_collections())
        cpython.keep_asyncios_loggers_on()  # a library may call `dictConfig` too

    def begin(self, report: Importing) -> None:
        warmth = self._warmth
        warmth.known.add(report.module)
        if not report.conditions:
            self._open.append(None)
            return
        conditions.impose(report.conditions)
        lesson = Lesson(report.module, Surroundings.now(), report.direct)
        lesson.lazy, lesson.patches = report.lazy, tuple(report.patches)
        warmth.add(lesson)
        self._open.append(lesson)
        with self._taking(lesson):
            if (
                self._attempt(report.module, lesson)
                and (now := Surroundings.now()) != lesson.before
            ):
                lesson.after = now

    def end(self, report: Imported) -> None:
        self._warmth.known.update(report.modules, report.failed)
        self._warmth.hooks.update(report.hooks)
        if not (lesson := self._open.pop()):
            return
        conditions.impose(lesson.before.against(self._base))
        with self._taking(lesson):
            self._warmth.stamps |= {path: pinned.stamp(path) for path in report.files}
            if lesson.module not in sys.modules:
                self._salvage(lesson, report)

    def _salvage(self, lesson: Lesson, report: Imported) -> None:
        """Most of what a failed import needs can be had, where the conditions are as they were."""
        self._leave -= set(report.failed) - self._spoilers  # whoever asks must see them fail
        for module, mark in zip(report.modules, report.marks, strict=True):
            before, our_mark = self._gauge.read()
            if mark == our_mark:
                if module not in sys.modules:
                    self._attempt(module, lesson)
                    conditions.impose(before.against(Surroundings.now()))
                if (own := self._warmth.lesson_of.get(module)) and own.module == module:
                    conditions.impose(own.after.against(own.before))

    @contextmanager
    def _taking(self, lesson: Lesson) -> Iterator[None]:
        """Import under watch, and keep for each worker what would have been its own to see."""
        loggers = logging.root.manager.loggerDict
        old = {name for name, each in loggers.items() if isinstance(each, logging.Logger)}
        old_handlers, is_over = cpython.live_handlers().copy(), False

        def keep(show: Any, message: Any, category: Any, *args: Any, **options: Any) -> None:
            if is_over:  # a library has kept this, to pass on the warnings that are not its own
                return show(message, category, *args, **options)  # type: ignore[no-any-return]
            path, line = (*args, *options.values())[:2]
            frames = (f for f, _ in walk_stack(sys._getframe()) if f.f_code.co_filename == path)
            module = next((frame.f_globals.get("__name__") for frame in frames), None)
            lesson.warnings.append((message, category, path, line, module or path))

        def unless_ours(report: Callable[[Any], None], ignored: Any) -> None:
            if not isinstance(ignored.exc_value, _Refused):  # as native code could not pass it on
                report(ignored)

        self._leftovers.look("", closely=True)  # the template's own come and go between reports
        try:
            with (
                self._watch.watching(),
                patches.trapped(lesson.patches, self._refuse),
                cpython.around_each_load(self._load),
                cpython.diverted(warnings, "showwarning", keep),
                cpython.diverted(sys, "unraisablehook", unless_ours),
            ):
                yield
        finally:
            is_over = True
            self._leftovers.look(lesson.module, closely=True)
            for name in loggers.keys() - old:
                if isinstance(logger := loggers[name], logging.Logger):
                    lesson.loggers.append(LoggerState.of(logger))
            for handler in [each for each in cpython.live_handlers() if each not in old_handlers]:
                cpython.live_handlers().remove(handler)
                lesson.handlers.append(handler)
            conditions.impose(self._base.against(Surroundings.now()))

    def _attempt(self, module: str, lesson: Lesson) -> bool:
        if module in sys.modules:
            return True
        self._loaded, self._failed, self._misled, self._refusal = [], [], set(), ""
        self._effects = []
        warned = len(lesson.warnings)
        gone: set[str] = set()
        gc.freeze()  # so that a collection looks only at what this attempt makes
        try:
            importlib.import_module(module)
        except BaseException:
            del lesson.warnings[warned:]
            gone = self._tidy_up()
        for name in _still_held(gone):  # a worker would register it once more
            self._spoilt_by.setdefault(name, "a part of itself registered")
        if lesson.module not in sys.modules:
            self._keep_effects(lesson)
        for spec in self._loaded:
            self._warmth.lesson_of.setdefault(spec.name, lesson)
        return module in sys.modules

    def _keep_effects(self, lesson: Lesson) -> None:
        """A worker runs what has failed here, and must then meet the effects of what has not."""
        kept = [each for each in self._effects if each[0].module in sys.modules]
        for own, importers in kept:
            if not any(other.module in importers for other, _ in kept):
                own.patches = lesson.patches
                self._warmth.add(own)

    def _refuse(self, why: str) -> None:
        if not self._refusal and self._stack[-1] and len(self._reasons) < 50:
            self._reasons.setdefault(self._stack[-1], why)
        self._refusal = self._refusal or why
        self._misled.update(_plugin_loaders())
        raise _Refused(why)

    def _load(self, spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        name = spec.name
        if name in self._leave or self._project.owns(spec):
            self._refuse(f"imports {name}")
        self._look()
        if spec.has_location and spec.origin:
            self._warmth.stamps[spec.origin] = pinned.stamp(spec.origin)
        before, _ = self._gauge.read()
        self._stack.append(name)
        try:
            module = load(spec)
            self._look()
            self._watch.before_end(name)
            if self._refusal:  # a bare `except` has swallowed it, and the module went another way
                raise _Refused(self._refusal)
        except BaseException:
            self._leftovers.look(name)
            self._failed.append(name)
            if isinstance(spec.loader, ExtensionFileLoader) and self._refusal:
                self._spoilt_by[name] = "a native module half loaded"
            raise
        finally:
            self._stack.pop()
        self._loaded.append(spec)
        if (after := self._gauge.read()[0]) is not before and after != before:
            effect = Lesson(name, before, direct=False, after=after)
            self._effects.append((effect, self._stack.copy()))
        self._watch.after_load(name)
        return module

    def _look(self) -> None:
        if running := self._stack[-1]:
            self._leftovers.look(running)
            self._watch.look()

    def _tidy_up(self) -> set[str]:
        """Forget the failed modules, and those that hold parts of them, so workers start clean."""
        gone = set(self._failed)
        self._warmth.has_failures |= bool(gone)
        for name in self._misled - gone - {spec.name for spec in self._loaded}:
            self._spoilt_by[name] = "its plugins half loaded"
        while more := [
            spec
            for spec in self._loaded
            if spec.name in self._misled or _holds_part_of(spec.name, gone)
        ]:
            for spec in more:
                self._loaded.remove(spec)
                gone.add(spec.name)
                if isinstance(spec.loader, ExtensionFileLoader):  # few can be loaded twice
                    self._spoilt_by[self._failed[-1]] = "a native module half loaded"
        self._leave |= gone
        for name in gone:
            parent, _, child = name.rpartition(".")
            if (module := sys.modules.pop(name, None)) and parent in sys.modules:
                with suppress(AttributeError):
                    if getattr(sys.modules[parent], child) is module:
                        delattr(sys.modules[parent], child)
        return gone

    def seal(self) -> Done:
        gc.unfreeze()
        self._warmth.generators = self._watch.generators
        spoilt_by = self._spoilt_by | self._leftovers.lasting()
        exits.before_forking(self._leftovers.files_are_open)
        heap.keep_all()
        self._until_sealed.close()
        return Done(spoilt_by or None, self._warmth.summary(), self._reasons)


def _plugin_loaders() -> Iterator[str]:
    """The modules whose functions began the imports under way, and keep note of what they load.

    Those are functions that load an entry point, or set a global. They will not try twice. What was
    refused may have been a call on another thread, which the import waits for.
    """
    is_importing, callee = False, ""
    for frame, _ in walk_stack(sys._current_frames()[threading.main_thread().ident or 0]):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_importing |= code is Follower._load.__code__
        is_a_loader = is_importing and code.co_flags & CO_OPTIMIZED and is_third_party(module)
        if is_a_loader and (callee == "EntryPoint.load" or _STORE_GLOBAL in code.co_code[::2]):
            yield module
        callee = code.co_qualname


def _still_held(gone: set[str]) -> set[str]:
    """Free what these modules made, and name those of which a function or a class lives on."""
    for _ in range(2 if gone else 0):
        gc.collect()
        made = (o for o in gc.get_objects() if type(o) is FunctionType or issubclass(type(o), type))
        gone = gone.intersection(str(getattr(each, "__module__", "")) for each in made)
        if not gone:
            break
        cpython.forget_lookups()  # a cache is no register
    return gone


def _holds_part_of(module: str, gone: set[str]) -> bool:
    if module.rpartition(".")[0] in gone:
        return True
    # By type alone: to look at a lazy object's attributes, even its class, would evaluate it.
    for value in list(cpython.namespace(sys.modules.get(module)).values()):
        kind = type(value)
        if kind is ModuleType and value.__name__ in gone:
            return True
        if (kind is FunctionType or issubclass(kind, type)) and value.__module__ in gone:
            return True
    return False
