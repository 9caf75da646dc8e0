"""Source files that are read by other means than an import.

An app may run one by itself, as Flask's `from_pyfile` does. And numba and joblib key their caches
on a function's source, which must be that of the code that runs. A worker's `open` is touched only
if it runs such a file as pinned, while the disk has another version.
"""

import builtins
import io
import os
from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

from aproc._host import system
from aproc._wire import pinned
from aproc.child.compat import cpython

_passed_over: dict[str, pinned.Stamp] = {}  # the version on the disk, by path


def as_pinned(paths: Iterable[str]) -> None:
    """From now on `open` gives these as they were pinned, until they are next written."""
    for path in filter(pinned.in_use.differs_on_disk, paths) if pinned.in_use else ():
        _passed_over.setdefault(path, pinned.stamp(path))
        _hook_in()


@cache
def _hook_in() -> None:
    @staticmethod  # type: ignore[misc]  # as a built-in does, it takes no `self` if a class keeps it
    @wraps(original := io.open)
    def pinned_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        if isinstance(path, str) and path.endswith(".py") and set(mode) <= set("rbt"):
            path = os.path.abspath(path)
            if pinned.in_use and _passed_over.get(path) == pinned.stamp(path):
                os.pwrite(copy := system.nameless_file(), pinned.in_use.source(path), 0)
                options["opener"] = lambda *_: copy
        return original(file, mode, *args, **options)

    builtins.open = io.open = pinned_open
    io.open_code = lambda path: pinned_open(path, "rb")
    cpython.open_sources_with(pinned_open)
