"""Source files that an app reads and runs by itself, as Flask's `from_pyfile` does.

The scout notes which there are. A worker's `open` is touched only if one of them has changed since.
"""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from aproc._host import system
from aproc._wire import pinned
from aproc.child.compat import cpython


@contextmanager
def as_pinned() -> Iterator[None]:
    sources = pinned.in_use
    differing = filter(sources.differs_on_disk, sources.read) if sources else ()
    changed = {path: pinned.stamp(path) for path in differing}

    def wrap(original: Any) -> Callable[..., Any]:
        def pinned_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            path = os.path.abspath(file) if isinstance(file, str | os.PathLike) else ""
            # What it has written itself since, it must read back.
            if sources and set(mode) <= set("rbt") and changed.get(path) == pinned.stamp(path):
                os.pwrite(copy := system.nameless_file(), sources.source(path), 0)
                options["opener"] = lambda *_: copy
            return original(file, mode, *args, **options)

        return pinned_open

    with ExitStack() as undo:
        if changed:
            for owner in (builtins, io):
                undo.enter_context(cpython.replaced(owner, "open", wrap))
            undo.enter_context(cpython.replaced(io, "open_code", lambda _: _open_code))
        yield


def _open_code(path: str) -> io.BufferedReader:
    return open(path, "rb")
