"""Folders of code that an app lists as it is imported, to find its plugins.

The scout notes which there are. A worker's `os` is touched only if one of them has changed since.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, Self

from aproc._wire import pinned
from aproc.child.compat import cpython


class _Lost:
    """The directory entry of a module or a package that has left the disk."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.name.endswith(".py")

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return not self.is_file()

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink


class _Entries(chain[Any]):
    """What `os.scandir` returns."""

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _code_on_disk(folder: str) -> set[str]:
    found = set()
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            source = os.path.join(entry, "__init__.py") if entry.is_dir() else entry.path
            if source.endswith(".py") and os.path.isfile(source):
                found.add(entry.name)
    return found


def _changes(sources: pinned.Pinned) -> dict[str, tuple[set[str], set[str]]]:
    """The modules and packages that each folder has gained since the pin, and has lost."""
    if not (listed := sources.folders.keys() & sources.read):
        return {}
    before = defaultdict[str, set[str]](set)
    for path in sources.files:
        folder, _, name = path.rpartition(os.sep)
        before[folder].add(name)
        if name == "__init__.py":
            before[os.path.dirname(folder)].add(os.path.basename(folder))
    return {
        folder: (now - before[folder] - set(sources.folders[folder]), before[folder] - now)
        for folder in listed
        if (now := _code_on_disk(folder)) != before[folder]
    }


@contextmanager
def as_pinned() -> Iterator[None]:
    changes = _changes(pinned.in_use) if pinned.in_use else {}
    on_disk = os.scandir

    def entries(path: Any) -> _Entries | None:
        path = os.fspath(path) if isinstance(path, os.PathLike) else path or os.curdir
        if not isinstance(path, str) or not (change := changes.get(os.path.abspath(path))):
            return None
        gained, lost = change
        found = {name: _Lost(path, name) for name in lost}
        there = {entry.name: entry for entry in on_disk(path)} if os.path.isdir(path) else {}
        return _Entries(entry for name, entry in (found | there).items() if name not in gained)

    def scandir(original: Any) -> Callable[..., Any]:
        return lambda path=None: entries(path) or original(path)

    def listdir(original: Any) -> Callable[..., Any]:
        return lambda path=None: (
            [entry.name for entry in found] if (found := entries(path)) else original(path)
        )

    with ExitStack() as undo:
        if changes:
            undo.callback(changes.clear)  # a library may have kept a stand-in
            undo.enter_context(cpython.scandir_replaced(scandir))
            undo.enter_context(cpython.replaced(os, "listdir", listdir))
        yield
