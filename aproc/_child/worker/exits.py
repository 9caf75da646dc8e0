"""Ending a forked process as a Python program ends, without tearing the interpreter down.

That would write to every page that it shares with its template, and take longer than the rest of
a stop. So the steps that a program can observe are taken here, in Python's own order.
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
# With one of these and a `__del__`, an object completes its file only then: a gzip, a zip, a shelf.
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
    """In the template, or each worker would write what is in its buffers once more."""
    if files_are_open:
        _shared_files[:] = [item for item in gc.get_objects() if type(item) in _FILES]
    _flush(_shared_files)


def take_uncaught_errors() -> None:
    """Before the app's import, so that a hook which passes an error on does not print it twice."""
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
    """`is_own(module)` says whose objects have their `__del__`, besides writers and tempfile's."""
    cpython.run_exit_hooks()
    gc.disable()
    objects = gc.get_objects()  # the template's are frozen, and not listed
    kinds = list(map(type, objects))
    ids = list(map(id, kinds))  # a class need not be hashable
    distinct = dict(zip(ids, kinds, strict=True))
    turns = {key: turn for key, kind in distinct.items() if (turn := _turn_of(kind, is_own))}
    found = list(compress(objects, map(turns.__contains__, ids)))
    own, writers, temporary = (
        [item for item in found if turns[id(type(item))] == turn]
        for turn in (_OWN, _WRITERS, _TEMPORARY)
    )
    writers = _outermost_first(list(filter(_is_for_writing, writers)))
    # Under `python` no daemon thread would live to find these closed.
    cpython.namespace(sys.modules.get("threading"))["excepthook"] = lambda _: None
    for item in own + writers + temporary:
        with suppress(Exception):
            item.flush() if type(item) in _FILES else type(item).__del__(item)
    # Again, since a wrapper of the app's may have hidden that one is below another.
    _flush(_shared_files + [item for item in writers if type(item) in _FILES])


def _is_for_writing(item: object) -> bool:
    """Every stream has a `write`. To close one that a daemon thread is reading would hang."""
    with suppress(Exception):
        if isinstance(item, io.IOBase):
            return not item.readable() or (item.writable() and type(item) is not io.BufferedRWPair)
        return True
    return False


def _turn_of(kind: type, is_own: Callable[[str], bool]) -> int | None:
    """When its objects are finalized, if they are."""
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
    """As a text file is over a gzip, and that over a plain one."""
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
