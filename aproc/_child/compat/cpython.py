"""What aproc needs of CPython that has no public name."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, update_wrapper
from types import SimpleNamespace
from typing import Any


def set_running_loop(loop: object) -> None:
    """With None, code that the loop has called may itself call `asyncio.run`."""
    sys.modules["asyncio"].events._set_running_loop(loop)


def join_threads() -> None:
    """Wait for the threads that are not daemons, as the interpreter does at its end."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def hide_daemon_flag() -> None:
    """Keep the threads that this one starts from being daemons.

    A new thread copies that flag from its starter. This thread stays a daemon, but its flag is
    cleared.
    """
    sys.modules["threading"].current_thread()._daemonic = False


def forgotten_subprocesses() -> set[int]:
    """The subprocesses that still run, though the program has dropped their `Popen`."""
    forgotten = getattr(sys.modules.get("subprocess"), "_active", ())
    return {each.pid for each in list(forgotten) if each.poll() is None}


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()


def disown_finalizers() -> None:
    """Leave the finalizers made so far, such as a TemporaryDirectory's, to the parent process."""
    if weakref := sys.modules.get("weakref"):
        finalize = weakref.finalize
        first_own, select = next(finalize._index_iter), finalize._select_for_exit
        # They are filtered only at the exit. To go through them now would copy a shared page for
        # each.
        finalize._select_for_exit = lambda: [
            each for each in select() if finalize._registry[each].index > first_own
        ]


def forget_lookups() -> None:
    """Empty the interpreter's cache of the attributes of classes, and that of `typing`."""
    for clear in sys.modules["typing"]._cleanups:
        clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def namespace(module: object) -> dict[str, Any]:
    """The `__dict__` of an object, read without running its code, so a lazy module stays lazy."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


@contextmanager
def replaced(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Put `wrap(original)` in an attribute's place for the length of a block."""
    original = vars(owner)[name]
    setattr(owner, name, stand_in := wrap(original))
    try:
        yield
    finally:
        if vars(owner)[name] is stand_in:  # or else someone has wrapped it in turn
            setattr(owner, name, original)


def diverted(owner: object, name: str, to: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have a function's calls go to `to(original, ...)`. Like a builtin, it is never a method."""
    return replaced(owner, name, lambda real: staticmethod(update_wrapper(partial(to, real), real)))


@contextmanager
def scandir_diverted(to: Callable[..., Any]) -> Iterator[None]:
    """Python 3.13's `Path.glob` keeps `os.scandir` on a class."""
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    with ExitStack() as undo:
        if globber and globber.scandir is os.scandir:
            undo.enter_context(diverted(globber, "scandir", to))
        undo.enter_context(diverted(os, "scandir", to))
        yield


def around_each_load(
    wrapper: Callable[..., Any],
) -> AbstractContextManager[None]:
    """Have `wrapper(spec, load)` run each module that an import has found and must execute."""
    bootstrap = sys.modules["_frozen_importlib"]
    return replaced(bootstrap, "_load_unlocked", lambda load: partial(wrapper, load=load))


def supply_lines(lines_of: Callable[[str], list[str] | None]) -> None:
    """Have tracebacks and `inspect` ask `lines_of(path)` before they read a file."""
    import linecache

    def update(path: str, module_globals: Any = None) -> list[str]:
        if (lines := lines_of(path)) is None:
            return from_disk(path, module_globals)
        linecache.cache[path] = 0, None, lines, path  # with no mtime it is never checked again
        return lines

    from_disk, linecache.updatecache = linecache.updatecache, update  # type: ignore[assignment]


def open_sources_with(opener: Callable[..., Any]) -> None:
    """For `tokenize.open`, which joblib uses, and for numba. Each looks the name up as a global."""
    for module, name in (("tokenize", "_builtin_open"), ("numba.core.caching", "open")):
        namespace(sys.modules.get(module))[name] = opener


def open_archives_with(opener: Callable[[str], Any]) -> None:
    """Have `zipimport` open each archive through `opener`, and forget what it knows of them."""
    import zipimport

    names = vars(zipimport)
    names["_io"] = SimpleNamespace(open_code=opener)
    names["_zip_directory_cache"].clear()


@contextmanager
def logging_limited_to(*names: str) -> Iterator[None]:
    """Hide all handlers and other loggers from `dictConfig`, which closes and rewrites them."""
    logging: Any = sys.modules["logging"]
    manager = logging.root.manager
    loggers, handlers, named = hidden = manager.loggerDict, logging._handlerList, logging._handlers
    manager.loggerDict = {name: loggers[name] for name in names if name in loggers}
    logging._handlerList, logging._handlers = [], {}
    try:
        yield
    finally:
        loggers.update(manager.loggerDict)
        handlers += logging._handlerList
        named.update(logging._handlers)
        manager.loggerDict, logging._handlerList, logging._handlers = hidden


@cache
def keep_asyncios_loggers_on() -> None:
    """Keep `dictConfig` from disabling the loggers that report the errors of tasks.

    It disables every logger that exists. Under `python` these would not exist yet, but aproc has
    imported asyncio.
    """
    import logging

    def set_attribute(logger: object, name: str, value: object) -> None:
        if name != "disabled" or sys._getframe(1).f_code.co_name != "_handle_existing_loggers":
            object.__setattr__(logger, name, value)

    for logger in map(logging.getLogger, ("asyncio", "concurrent.futures")):
        logger.__class__ = type("Logger", (type(logger),), {"__setattr__": set_attribute})
