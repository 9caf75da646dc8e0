"""Folders of code that an app lists as it is imported, to find its plugins or its migrations.

A listing lacks the code that has come since the pin, and has the code that has gone. A worker's
`os` is touched only while it imports, and only if a pinned folder has changed in that way.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any, Self

from aproc._child.compat import cpython
from aproc._wire import pinned

_SEARCHED = 50  # subfolders of a new folder, for any code in it


class _Lost:
    """The directory entry of a module or a folder of them that has left the disk."""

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

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)


class _Entries(chain[Any]):
    """What `os.scandir` returns."""

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _is_new_code(sources: pinned.Pinned, folder: str, entry: os.DirEntry[str]) -> bool:
    if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
        return (
            entry.name.endswith(".py") and entry.path not in sources.files and os.path.isfile(entry)
        )
    if entry.name in sources.folders[folder]:
        return False
    below = islice(os.walk(entry), _SEARCHED)
    return any(name.endswith(".py") for _, _, names in below for name in names)


def _whole(path: Any) -> str:
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    return os.path.abspath(path or os.curdir) if isinstance(path, str | None) else ""


class _View:
    """How the listed folders differ from the pin. Each stand-in is first given its original."""

    def __init__(self, sources: pinned.Pinned) -> None:
        self.new: dict[str, pinned.Stamp] = {}
        self.lost: set[str] = set()
        self._sources = sources
        there = set()
        for folder in sources.folders:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    there.add(entry.path)
                    if _is_new_code(sources, folder, entry):
                        self.new[entry.path] = pinned.stamp(entry.path)
        there.add(os.sep)
        for path in sources.files:
            while path not in there and (folder := os.path.dirname(path)) in sources.folders:
                self.lost.add(path)
                path = folder
        self.changed = set(map(os.path.dirname, [*self.new, *self.lost]))

    def scandir(self, original: Any, path: Any = None) -> Any:
        if (folder := _whole(path)) not in self.changed:
            return original(path)
        lost = (name for within, name in map(os.path.split, self.lost) if within == folder)
        found = {name: _Lost(path or os.curdir, name) for name in lost}
        with suppress(FileNotFoundError):
            found |= {entry.name: entry for entry in original(path)}
        return _Entries(found[name] for name in found if not self._hides(folder, name))

    def _hides(self, folder: str, name: str) -> bool:
        """What the import has written anew is its own."""
        path = os.path.join(folder, name)
        return path in self.new and self.new[path] == pinned.stamp(path)

    def listdir(self, original: Any, path: Any = None) -> Any:
        is_changed = _whole(path) in self.changed
        return [entry.name for entry in os.scandir(path)] if is_changed else original(path)

    def stat(self, original: Any, path: Any, **options: Any) -> Any:
        """What is lost passes for a file or a folder, though with another's size and times."""
        try:
            return original(path, **options)
        except FileNotFoundError:
            whole, sources = _whole(path), self._sources
            is_lost = any(f"{whole}/".startswith(f"{each}/") for each in self.lost)
            if is_lost and whole in sources.files:
                return original(sources.fd)
            if (is_lost or whole in self.changed) and whole in sources.folders:
                return original(os.sep)
            raise

    def unlink(self, original: Any, path: Any, **options: Any) -> None:
        """A module that the app generates may have been cleared away by another worker."""
        try:
            original(path, **options)
        except FileNotFoundError:
            if _whole(path) not in self.lost:
                raise
        self.lost.discard(_whole(path))


def differs(sources: pinned.Pinned) -> bool:
    """Whether a pinned folder has gained or lost code."""
    return bool(_View(sources).changed)


@contextmanager
def as_pinned() -> Iterator[None]:
    with ExitStack() as undo:
        if pinned.in_use and (view := _View(pinned.in_use)).changed:
            undo.callback(view.changed.clear)  # a library may have kept a stand-in
            undo.callback(view.lost.clear)
            undo.enter_context(cpython.scandir_diverted(view.scandir))
            others: dict[str, Any] = {"listdir": view.listdir}
            if view.lost:
                others |= {"stat": view.stat, "unlink": view.unlink, "remove": view.unlink}
            for name, method in others.items():
                undo.enter_context(cpython.diverted(os, name, method))
        yield
