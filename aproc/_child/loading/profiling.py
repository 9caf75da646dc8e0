"""Measuring the app's import, and finding the modules that a template could preload.

The app is imported in a fork, so that this process stays as a template would be before it preloads.
Each library that the app used is then tried in a fork of its own. If that import works by itself
and leaves nothing behind, the library is imported here too, and goes on the list.

This is advice. A library can pass and still be unfit to share, as one is that draws a random id.
"""

import importlib
import os
import pickle
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, TypeVar

from aproc._child.compat import cpython
from aproc._child.loading import entering, heap, importing
from aproc._child.loading.leftovers import Leftovers
from aproc._child.loading.project import Project
from aproc._child.plan import Plan
from aproc._child.worker import exits, stacks
from aproc._host import system
from aproc._wire.messages import Failed, Profile
from aproc.errors import AprocError

T = TypeVar("T")

_WORTH_LISTING = 256 << 10  # bytes; a smaller module only makes the list longer


class _Module(NamedTuple):
    """One module that the app imported, with those that it was the first to import."""

    name: str
    is_own: bool
    size: int  # in bytes, with the inner ones
    inner: list["_Module"]


class _Meter:
    """Charges the time and the memory of an import to the module that is running at the moment."""

    def __init__(self, project: Project) -> None:
        self.packages: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.leftovers = Leftovers()
        self.variables: set[str] = set()
        self.root = _Module("(other)", True, 0, [])
        self._project = project
        self._stack = [self.root]
        self._environment = os.environ.copy()
        self._unread: set[str] = set()  # set by the project, with no library imported since
        self._last = time.perf_counter(), system.heap_size()

    def charge(self) -> None:
        running, (began, size) = self._stack[-1], self._last
        cost = self.packages[running.name.partition(".")[0]]
        cost[0] += time.perf_counter() - began
        cost[1] += system.heap_size() - size
        self.leftovers.look(running.name, closely=running is self.root)
        if running.is_own or len(os.environ) != len(self._environment):
            before, self._environment = self._environment, os.environ.copy()
            if running.is_own:
                self._unread |= {key for key, _ in self._environment.items() - before.items()}
        self._last = time.perf_counter(), system.heap_size()

    def load(self, spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return load(spec)
        self.charge()
        module = _Module(spec.name, self._project.owns(spec), self._last[1], [])
        if not module.is_own:
            self.variables |= self._unread
        self._stack.append(module)
        try:
            return load(spec)
        finally:
            self.charge()
            self._stack.pop()
            self._stack[-1].inner.append(module._replace(size=self._last[1] - module.size))


def profile(plan: Plan, channel: int, import_app: Callable[[], None]) -> Profile:
    def measure() -> tuple[Profile, _Module]:
        meter = _Meter(plan.project)
        with entering.import_of(plan, channel), cpython.around_each_load(meter.load):
            import_app()
            meter.charge()
        leftovers = meter.leftovers.lasting()
        exits.run_hooks()  # they may undo what the import did
        return Profile(dict(meter.packages), leftovers, sorted(meter.variables), [], []), meter.root

    found, root = _in_a_fork(measure)
    importing.set_path(plan.caller.path, plan.caller.main)
    chosen, cost = list[str](), [0.0, 0.0]

    def choose(module: _Module) -> None:
        if module.size < _WORTH_LISTING or module.name in sys.modules:
            return
        if not module.is_own and _is_clean(module.name, plan.project):
            began, size = time.perf_counter(), system.heap_size()
            importlib.import_module(module.name)
            cost[0] += time.perf_counter() - began
            cost[1] += system.heap_size() - size
            chosen.append(module.name)
        for inner in module.inner:
            choose(inner)

    with heap.few_collections():
        for module in root.inner:
            choose(module)
    return found._replace(preload=chosen, preloaded=cost)


def _is_clean(module: str, project: Project) -> bool:
    """Whether importing it now would work, load none of the project, and leave nothing behind."""

    def attempt() -> bool:
        leftovers, is_library = Leftovers(), True

        def load(spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
            nonlocal is_library
            if project.owns(spec):
                is_library = False
                raise ImportError("the project's code is not run here")
            return load(spec)

        with cpython.around_each_load(load):
            importlib.import_module(module)
        leftovers.look(module, closely=True)
        return is_library and not leftovers.lasting()

    try:
        return _in_a_fork(attempt)
    except AprocError:
        return False


def _in_a_fork(work: Callable[[], T]) -> T:
    """Its result, with none of its effects on this process. Raises AprocError if it fails."""
    with open(system.nameless_file(), "w+b") as file:
        if not (pid := os.fork()):
            try:
                try:
                    outcome: object = work()
                except BaseException as error:
                    outcome = stacks.failure_of(error)
                pickle.dump(outcome, file)
                file.flush()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        file.seek(0)
        answer = file.read()
    result: T = pickle.loads(answer) if answer else Failed("the import ended its process")  # type: ignore[assignment]
    if isinstance(result, Failed):
        raise AprocError(result.reason, result.trace)
    return result
