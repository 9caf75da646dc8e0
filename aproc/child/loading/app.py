"""The user's app in a template: imported, checked, and found safe to fork or not."""

import fcntl
import gc
import inspect
import os
import stat
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._host import system
from aproc._text import plural
from aproc._wire.channel import Message
from aproc._wire.protocol import Role
from aproc.child.loading import heap, importing
from aproc.child.worker import exits
from aproc.errors import AprocError


class App:
    def __init__(self, settings: GroupSettings, role: Role, request: Message) -> None:
        """Imports all of aproc that the app will need, before the user and the path change."""
        self._settings = settings
        self._role = role
        self._request = request
        self._entries: dict[Role, Callable[..., Any]] = {}
        if settings.loop == "uvloop":
            from uvloop import new_event_loop
        else:
            from asyncio import new_event_loop  # type: ignore[assignment]
        self.new_loop = new_event_loop
        if settings.asgi:
            from aproc.child.runners import asgi

            self._asgi = asgi
        if settings.backlog_probe:
            from aproc.child.runners.probe import watch_backlog

            self._watch_backlog = watch_backlog
        if request["args"]:
            import pickle

            self._unpickle = pickle.loads

    @property
    def loaded(self) -> bool:
        return bool(self._entries)

    def prepare(self, preload: bool | str) -> str | None:
        """Returns what makes the imported app unsafe to fork, if `preload` is "auto"."""
        importing.set_path(self._request["path"], self._request["main"])
        before = system.open_descriptors()
        if preload:
            # Collections during an import find little and cost a tenth of its time.
            usual, lazy = gc.get_threshold(), (100_000, 10, 10)
            gc.set_threshold(*lazy)
            self._load()
            if gc.get_threshold() == lazy:
                gc.set_threshold(*usual)
        if any(map(_shared_state, system.open_descriptors() - before)):
            gc.collect()  # it may be garbage that holds them open
        opened = system.open_descriptors() - before
        exits.before_forking(files_are_open=bool(opened))
        cause = None
        if preload == "auto":
            cause = next(filter(None, map(_shared_state, opened)), None) or _lasting_thread()
        if self._role is not Role.ONCE:  # which forks only once
            heap.rehearse(self.new_loop, self._settings)
            heap.freeze()
        else:
            gc.freeze()
        return cause

    def entry(self, role: Role) -> Callable[..., Any]:
        """The function that a worker in this role calls with its context."""
        if not self.loaded:
            self._load()
        elif numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # unlike `random`, it would repeat in every worker
        return self._entries[role]

    def _load(self) -> None:
        settings = self._settings
        if settings.asgi:
            self._entries[self._role] = self._asgi.load(settings)
        elif settings.run:
            function = importing.resolve(settings.run)
            args = self._request["args"]
            args = self._unpickle(args.encode("latin-1")) if args else ()
            self._entries[self._role] = _adapt(settings.run, function, args, self._role.batch)
        if settings.backlog_probe:
            probe = _callable(settings.backlog_probe, 0)
            page = _callable(settings.alert["call"], 1) if settings.alert else None
            self._entries[Role.PROBE] = partial(self._watch_backlog, probe=probe, page=page)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a builtin that does not say
        pass
    return True


def is_async(function: object) -> bool:
    candidates = (function, type(function).__call__, inspect.unwrap(function))  # type: ignore[arg-type]
    return any(map(inspect.iscoroutinefunction, candidates))


def _callable(target: str, arguments: int) -> Callable[..., Any]:
    function: Callable[..., Any] = importing.resolve(target)
    if not callable(function) or not _takes(function, arguments):
        raise AprocError(f"{target} must be a function of {'one' if arguments else 'no'} argument")
    return function


def _wants_context(function: Callable[..., Any], count: int) -> bool:
    """For a batch that is given `count` arguments."""
    with suppress(ValueError):
        if next(iter(inspect.signature(function).parameters), "") in ("ctx", "context"):
            return True
    return not _takes(function, count) and _takes(function, count + 1)


def _adapt(target: str, function: Any, args: tuple[Any, ...], batch: bool) -> Callable[..., Any]:
    if not callable(function):
        raise AprocError(f"{target} is not a function; its type is {type(function).__name__}")
    given = int(not batch or _wants_context(function, len(args)))
    if not _takes(function, given + len(args)):
        if not batch and not args and _takes(function, 3):
            raise AprocError(f"{target} looks like an ASGI app; add --asgi (asgi = true in a file)")
        shape = f"({', '.join(inspect.signature(function).parameters)})"
        arguments = plural(len(args), "argument")
        if given:
            arguments = f"the context and {arguments}" if args else "the context alone"
        raise AprocError(f"{target} must take {arguments}, but it takes {shape}")
    if is_async(function):

        async def enter(*ctx: object) -> Any:
            return await function(*ctx[:given], *args)

        return enter
    if not batch:
        raise AprocError(f"{target} is not async; write `async def`")
    return lambda *ctx: function(*ctx[:given], *args)


def _shared_state(fd: int) -> str | None:
    """What forks would share through this descriptor, if it matters."""
    mode = os.fstat(fd).st_mode
    appends = stat.S_ISREG(mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
    is_output = any(os.path.sameopenfile(fd, stream) for stream in (1, 2))
    if appends or is_output or stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
        return None
    return "a socket open" if stat.S_ISSOCK(mode) else f"{system.descriptor_name(fd)} open"


def _lasting_thread() -> str | None:
    """Some libraries, numpy for one, stop their threads for a fork. Only the others matter."""
    if system.thread_count() == 1:
        return None
    with warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(20):  # a joined thread stays listed for a moment
        if system.thread_count() == 1:
            return None
        time.sleep(0.001)
    import threading

    names = [thread.name for thread in threading.enumerate()[1:]]
    return f"the thread {names[0]!r} running" if names else "a native thread running"
