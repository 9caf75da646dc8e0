"""Source files that are read by other means than an import.

An app may run one by itself, as Flask's `from_pyfile` does. A worker's `open` is touched only
while it imports, and only if a pinned source has changed on the disk.

And numba and joblib key their caches on a function's source, which must be that of the code that
runs.
"""

import builtins
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from aproc._child.compat import cpython
from aproc._host import system
from aproc._wire import pinned

_passed_over: dict[str, pinned.Stamp] = {}  # the disk's version of each module that ran as pinned


def _open(
    changed: dict[str, pinned.Stamp],
    original: Any,
    file: Any,
    mode: str = "r",
    *args: Any,
    **options: Any,
) -> Any:
    path = os.path.abspath(file) if isinstance(file, str | os.PathLike) else ""
    # What it has written itself since, it must read back.
    if pinned.in_use and set(mode) <= set("rbt") and changed.get(path) == pinned.stamp(path):
        os.pwrite(copy := system.nameless_file(), pinned.in_use.source(path), 0)
        options["opener"] = lambda *_: copy
    return original(file, mode, *args, **options)


@contextmanager
def as_pinned() -> Iterator[None]:
    sources = pinned.in_use
    differing = filter(sources.differs_on_disk, sources.files) if sources else ()
    with ExitStack() as undo:
        if changed := {path: pinned.stamp(path) for path in differing}:
            for owner in (builtins, io):
                undo.enter_context(cpython.diverted(owner, "open", partial(_open, changed)))
            undo.enter_context(cpython.replaced(io, "open_code", lambda _: _open_code))
        yield


def _open_code(path: str) -> io.BufferedReader:
    return open(path, "rb")


def open_archive(path: str) -> Any:
    """A zip archive on `sys.path` is pinned whole."""
    whole, sources = os.path.abspath(path), pinned.in_use
    if sources and sources.differs_on_disk(whole):
        return io.BytesIO(sources.source(whole))
    return io.open_code(path)


_for_caches = partial(_open, _passed_over, open)


def keep_caches_right(path: str) -> None:
    """As each module is loaded, since numba may come after the one that differs on the disk."""
    if pinned.in_use and pinned.in_use.differs_on_disk(path):
        _passed_over[path] = pinned.stamp(path)
    if _passed_over:
        cpython.open_sources_with(_for_caches)
