"""Ending a forked process as a Python program ends, without tearing the interpreter down.

A full teardown would write to every page that the process shares with its template, and take longer
than the rest of a stop. So only the steps that a program can observe are taken here, in Python's
own order.
"""

import gc
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from types import TracebackType
from typing import Any

from aproc._child.compat import cpython
from aproc._host import system

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# An object that has one of these methods and a `__del__` may complete its file only in that
# `__del__`, as a gzip file, a zip archive and a shelf do.
_WRITING = ("write", "writeframes", "sync")
_UNBUFFERED = io.FileIO.__base__
_OWN, _WRITERS, _TEMPORARY = 1, 2, 3

_shared_files: list[io.IOBase] = []
_reported: list[BaseException] = []


def _flush(files: list[io.IOBase]) -> None:
    for file in (*files, sys.stdout, sys.stderr):
        with suppress(Exception):
            file.flush()
    system.flush_c_streams()


def before_forking(files_are_open: bool) -> None:
    """Flush the template's open files. Otherwise every worker would write their buffers again."""
    if files_are_open:
        _shared_files[:] = [item for item in gc.get_objects() if type(item) in _FILES]
    _flush(_shared_files)


def take_uncaught_errors() -> None:
    """Keep an uncaught error from being printed twice, since the master logs it too.

    This is set before the app's import, so that an app's hook which calls the previous one reaches
    ours.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        would_repeat = previous is sys.__excepthook__ and _is_the_log(sys.stderr)
        if not (would_repeat and any(error is each for each in _reported)):
            previous(kind, error, trace)

    sys.excepthook = hook


def _is_the_log(stream: Any) -> bool:
    with suppress(Exception):
        return bool(stream.fileno() == 2)
    return False


def announce_uncaught(error: BaseException) -> None:
    """Give `sys.excepthook` an error that the master has been told of, and will log."""
    _reported.append(error)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception:
        sys.__excepthook__(*sys.exc_info())


def run_hooks(is_own: Callable[[str], bool] = lambda _: False) -> None:
    """Run the exit hooks, and finalize the objects whose end can be observed.

    Those are writers, temporary files, and objects of the modules for which `is_own` is true.
    """
    cpython.run_exit_hooks()
    gc.disable()
    objects = gc.get_objects()  # the template's are frozen, and not listed
    kinds = list(map(type, objects))
    ids = list(map(id, kinds))  # a class need not be hashable
    distinct = dict(zip(ids, kinds, strict=True))
    stages = {key: stage for key, kind in distinct.items() if (stage := _stage_of(kind, is_own))}
    found = list(compress(objects, map(stages.__contains__, ids)))
    own, writers, temporary = (
        [item for item in found if stages[id(type(item))] == stage]
        for stage in (_OWN, _WRITERS, _TEMPORARY)
    )
    writers = _outermost_first(list(filter(_is_for_writing, writers)))
    # Daemon threads may now fail on closed files. Under `python` they would be dead by now, so
    # their errors are not shown.
    cpython.namespace(sys.modules.get("threading"))["excepthook"] = lambda _: None
    for item in own + writers + temporary:
        with suppress(Exception):
            if type(item) in _FILES:
                item.flush()
            else:
                type(item).__del__(item)
    # Flush once more. A wrapper of the app's may have hidden from us that one file lies below
    # another.
    _flush(_shared_files + [item for item in writers if type(item) in _FILES])


def _is_for_writing(item: object) -> bool:
    """Whether to finalize this object. Closing a stream that a daemon thread reads would hang."""
    with suppress(Exception):
        if isinstance(item, io.IOBase):
            return not item.readable() or (item.writable() and type(item) is not io.BufferedRWPair)
        return True
    return False


def _stage_of(kind: type, is_own: Callable[[str], bool]) -> int | None:
    """The stage at which objects of this class are finalized, or None if they are not."""
    if kind in _FILES:
        return _WRITERS
    spaces = list(map(vars, kind.__mro__))
    if not (method := next((each["__del__"] for each in spaces if "__del__" in each), None)):
        return None
    if (module := getattr(method, "__module__", None)) == "tempfile":
        return _TEMPORARY
    if isinstance(module, str) and is_own(module):
        return _OWN
    writes = any(name in each for each in spaces for name in _WRITING)
    return _WRITERS if writes and _UNBUFFERED not in kind.__mro__ else None


def _outermost_first(writers: list[Any]) -> list[Any]:
    """Order writers so that each comes before the one that it writes to."""
    left, order = {id(each): each for each in writers}, []

    def place(writer: object) -> None:
        parts = gc.get_referents(writer)
        parts += [value for part in parts if type(part) is dict for value in list(part.values())]
        for key in map(id, parts):
            if key in left:
                place(left.pop(key))
        order.append(writer)

    while left:
        place(left.popitem()[1])
    return order[::-1]
