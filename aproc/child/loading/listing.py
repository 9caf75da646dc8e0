"""Folders of code that an app lists as it is imported, to find its plugins.

A listing leaves out the code that has come since the pin, which the app could not import. The scout
notes which folders are listed. A worker's `os` is touched only if one of them has gained some.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

from aproc._wire import pinned
from aproc.child.compat import cpython


class _Entries(chain[os.DirEntry[str]]):
    """What `os.scandir` returns."""

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _holds_code(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entry.name.endswith(".py") for entry in entries)
    return False


def _newcomers(sources: pinned.Pinned, folder: str) -> dict[str, pinned.Stamp]:
    def is_new_code(entry: os.DirEntry[str]) -> bool:
        if entry.is_dir():
            return entry.name not in sources.folders[folder] and _holds_code(entry.path)
        return entry.name.endswith(".py") and entry.path not in sources.files

    with suppress(OSError), os.scandir(folder) as entries:
        return {entry.name: pinned.stamp(entry.path) for entry in entries if is_new_code(entry)}
    return {}


@contextmanager
def as_pinned() -> Iterator[None]:
    hidden = {}
    if sources := pinned.in_use:
        listed = sources.folders.keys() & sources.read
        hidden = {folder: new for folder in listed if (new := _newcomers(sources, folder))}

    def hidden_in(path: Any) -> set[str]:
        """What the import has written anew is its own."""
        path = os.fspath(path) if isinstance(path, os.PathLike) else path or os.curdir
        new = hidden.get(os.path.abspath(path), {}) if isinstance(path, str) else {}
        return {name for name in new if pinned.stamp(os.path.join(path, name)) == new[name]}

    def scandir(original: Any, path: Any = None) -> Any:
        entries, names = original(path), hidden_in(path)
        return _Entries([each for each in entries if each.name not in names]) if names else entries

    def listdir(original: Any, path: Any = None) -> list[Any]:
        found, names = original(path), hidden_in(path)
        return [name for name in found if name not in names]

    with ExitStack() as undo:
        if hidden:
            undo.callback(hidden.clear)  # a library may have kept a stand-in
            undo.enter_context(cpython.scandir_replaced(partial(_unbound, scandir)))
            undo.enter_context(cpython.replaced(os, "listdir", partial(_unbound, listdir)))
        yield


def _unbound(stand_in: Any, original: Any) -> Any:
    """As a built-in does, it takes no `self` when a class keeps it."""
    return staticmethod(partial(stand_in, original))
