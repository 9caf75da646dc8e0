"""Source files that an app reads and runs by itself, as Flask's `from_pyfile` does.

The scout notes which there are. A worker's `open` is touched only if one of them has changed since.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from aproc._host import system
from aproc._wire import pinned
from aproc.child.compat import cpython
from aproc.child.loading.project import is_library


def take_note() -> list[str]:
    """A list that grows for as long as this process lives."""
    found: list[str] = []

    def on_audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and type(path := args[0]) is str and path.endswith(".py"):
            is_an_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            if not is_an_import and not is_library(path := os.path.abspath(path)):
                found.append(path)

    sys.addaudithook(on_audit)
    return found


@contextmanager
def as_pinned() -> Iterator[None]:
    sources = pinned.in_use
    changed = set(filter(sources.differs_on_disk, sources.read)) if sources else set()

    def wrap(original: Any) -> Callable[..., Any]:
        def pinned_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            path = os.path.abspath(file) if isinstance(file, str | os.PathLike) else ""
            if set(mode) - set("rbt"):  # what it writes itself, it must read back
                changed.discard(path)
            if sources and path in changed:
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
