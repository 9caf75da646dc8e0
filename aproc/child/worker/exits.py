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

from aproc._host import system
from aproc.child.compat import cpython

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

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
        if previous is not sys.__excepthook__ or not any(error is each for each in _reported):
            previous(kind, error, trace)

    sys.excepthook = hook


def announce_uncaught(error: BaseException) -> None:
    """Give `sys.excepthook` an error that the master has been told of, and will log."""
    _reported.append(error)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception:
        sys.__excepthook__(*sys.exc_info())


def run_hooks(is_own: Callable[[str], bool] = lambda _: False) -> None:
    """`is_own(module)` says whose objects should have their `__del__`, besides temporary files."""
    cpython.run_exit_hooks()
    gc.disable()
    objects = gc.get_objects()  # the template's are frozen, and not listed
    kinds = list(map(type, objects))
    ids = list(map(id, kinds))  # a class need not be hashable
    distinct = dict(zip(ids, kinds, strict=True))
    wanted = {
        key for key, kind in distinct.items() if kind in _FILES or _has_finalizer(kind, is_own)
    }
    found = list(compress(objects, map(wanted.__contains__, ids)))
    for item in found:
        with suppress(Exception):
            if type(item) not in _FILES:
                type(item).__del__(item)
    _flush(_shared_files + [item for item in found if type(item) in _FILES])


def _has_finalizer(kind: type, is_own: Callable[[str], bool]) -> bool:
    method = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    module = getattr(method, "__module__", None)
    return isinstance(module, str) and (module == "tempfile" or is_own(module))
