"""Noticing that a library's import makes something that each process must make for itself.

A random id, the PID, a handler on the root logger and a look at Django's settings leave no thread
and no socket behind. But a module that kept one would give every worker the template's.
"""

import gc
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

from aproc.child.compat import cpython
from aproc.child.loading.project import is_installed, is_third_party

# These take such things at import, and renew them after a fork or are renewed by `reseed`.
_FORK_AWARE = {"billiard", "bson", "filelock", "multiprocess", "prometheus_client"}
_FORK_AWARE |= {"numpy", "torch"}
# Nothing that these do shows outside their process.
_HARMLESS = (
    # These draw names for their own keys and links.
    *("opentelemetry.context", "rich.style", "litestar.constants", "litestar.openapi.controller"),
    "openai.lib.bedrock",
    "google.cloud.pubsub_v1.subscriber._protocol.helper_threads",
    "django.dispatch.dispatcher",  # reads the settings only to check a receiver in debug mode
    "joblib._multiprocessing_helpers",  # names a semaphore, which it removes at once
    "scipy.stats._new_distributions",  # examples for its docstrings
    # Defaults of an argument that is always given.
    *(f"sklearn.ensemble._hist_gradient_boosting.{part}" for part in ("grower", "splitting")),
)


class Watch:
    """Calls `refuse(why)` from inside the module that is at fault."""

    def __init__(self, running: Callable[[], str], refuse: Callable[[str], None]) -> None:
        self.generators: list[random.Random] = []  # seeded by the system, so to be seeded again
        self._running = running
        self._refuse = refuse
        self._undo = ExitStack()
        self._pid = os.getpid()
        self._asked_for_pid: set[str] = set()
        self._twin = random.Random(0)  # draws what `random` does, while nobody else touches that
        self._twin.setstate(random.getstate())
        self._root = logging.root.handlers.copy(), logging.root.level
        self._hooks = sys.excepthook, threading.excepthook

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo as undo:
            drawing = partial(self._object, "draws random bytes")
            undo.enter_context(cpython.before_system_random(drawing))
            self._precede(os, "urandom", lambda *_: drawing())
            self._precede(os, "getpid", self._on_getpid)
            self._precede(random.Random, "seed", self._on_seed)
            for module in ("django.conf", "django.apps.registry", "tempfile"):
                if module in sys.modules:
                    self.after_load(module)
            yield

    def _precede(self, owner: object, name: str, notice: Callable[..., None]) -> None:
        def call(original: Any, *args: Any, **options: Any) -> Any:
            notice(*args, **options)
            return original(*args, **options)

        def in_a_class(original: Any) -> Any:
            if isinstance(original, property):
                return property(partial(call, original.fget))
            return lambda *args, **options: call(original, *args, **options)

        if isinstance(owner, type):
            self._undo.enter_context(cpython.replaced(owner, name, in_a_class))
        else:
            self._undo.enter_context(cpython.diverted(owner, name, call))

    def _object(self, why: str) -> None:
        module = self._running()
        if module and is_third_party(module) and module.partition(".")[0] not in _FORK_AWARE:
            callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
            if not any(name in _HARMLESS for name in (module, *callers)):
                self._refuse(why)

    def _on_getpid(self) -> None:
        if self._running() and is_installed(sys._getframe(2).f_code.co_filename):
            self._asked_for_pid.add(self._running())

    def _on_seed(self, generator: random.Random, a: object = None, version: int = 2) -> None:
        if a is None and self._running():
            self.generators.append(generator)

    def after_load(self, module: str) -> None:
        """Django answers differently once the project has set it up, and callers may not say so.

        A temporary directory would be shared, and the first worker to end would remove it.
        """

        def on_setting(_: object, name: str = "X") -> None:
            if name.isupper():
                self._object("reads Django's settings")

        if module == "django.conf":
            for name in ("__getattr__", "configured"):
                self._precede(sys.modules[module].LazySettings, name, on_setting)
        elif module == "django.apps.registry":
            self._precede(sys.modules[module].Apps, "check_apps_ready", on_setting)
        elif module == "tempfile":
            making = partial(self._object, "makes a temporary directory")
            self._precede(sys.modules[module], "mkdtemp", lambda *_, **__: making())

    def before_end(self, module: str) -> None:
        """Many ask for the PID only to read their /proc. It matters if they keep it."""
        if module in self._asked_for_pid and _holds(
            cpython.namespace(sys.modules.get(module)), self._pid, 3
        ):
            self._object("keeps its PID")

    def look(self) -> None:
        """For what no call announces. The module that is running has just done it."""
        root = logging.root
        if (root.handlers, root.level) != self._root:
            root.handlers[:] = self._root[0]
            root.setLevel(self._root[1])
            self._refuse("sets up the root logger")
        if (sys.excepthook, threading.excepthook) != self._hooks:
            sys.excepthook, threading.excepthook = self._hooks
            self._refuse("takes over uncaught errors")  # it must find the app's hook, to chain it
        if random.getrandbits(64) != self._twin.getrandbits(64):
            self._twin.setstate(random.getstate())
            self._object("draws random numbers")


def _holds(value: object, pid: int, depth: int) -> bool:
    kind = type(value)
    if kind in (int, str, bytes):
        return value == pid if kind is int else str(pid) in str(value)
    if not depth or kind in (ModuleType, FunctionType):
        return False
    # Not by its attributes: to read those could run its code.
    return any(_holds(part, pid, depth - 1) for part in gc.get_referents(value))


def reseed(generators: list[random.Random]) -> None:
    """In a new worker. `random` itself does this at every fork; these would repeat."""
    for generator in generators:
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    if torchs and torchs.initial_seed() >> 32:  # a smaller one was chosen by an app
        torchs.seed()
