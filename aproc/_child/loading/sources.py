"""Importing the project's code as it was pinned, whatever is on disk now.

Loaders and paths stay Python's own, so `__file__`, resources, coverage and debuggers see the real
files. Only what a source file holds, and which modules a folder has, come from the pin.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib import machinery
from importlib.util import decode_source, spec_from_file_location
from itertools import dropwhile
from types import ModuleType
from typing import Any

from aproc._child.compat import cpython, spawning
from aproc._child.loading import reading, spawned
from aproc._child.loading.project import is_library
from aproc._wire import pinned

_Loader = machinery.SourceFileLoader
_disk_data, _disk_stats = _Loader.get_data, _Loader.path_stats
_COPY = 2_000_000_000  # nanoseconds; a copy of a tree reaches a source and its bytecode within this
_TEMPLATE = b"from mako import runtime"  # Mako's cache, which it rewrites when a template changes

_loaded: dict[str, pinned.Stamp] | None = None


def use(sources: pinned.Pinned | None) -> None:
    """From now on import through these sources, or with None from the disk."""
    _hook_in()
    if spawning.FIRST in sys.modules:
        spawned.prepare_for_children()
    pinned.in_use = sources
    # A finder that was made for a folder of the project would go on reading the wrong sources.
    for entry, finder in list(sys.path_importer_cache.items()):
        is_pinned = isinstance(finder, _Finder) or (sources and entry in sources.folders)
        if is_pinned or not is_library(entry):
            del sys.path_importer_cache[entry]
    if not sources:
        return
    for entry in sys.path:
        pkgutil.get_importer(entry)  # only a finder that exists hears of `invalidate_caches`
    if not all(path.endswith(".py") for path in sources.files):
        cpython.open_archives_with(reading.open_archive)


def loading() -> AbstractContextManager[None]:
    """Mark the app's own import. The modules that it generates were pinned by the first one."""
    return cpython.replaced(_Finder, "is_loading", lambda _: True)


@contextmanager
def noting_loads() -> Iterator[dict[str, pinned.Stamp]]:
    """The sources outside the libraries that the block imports, each as the disk has it then."""
    global _loaded
    _loaded = {}
    try:
        yield _loaded
    finally:
        _loaded = None


@cache
def _hook_in() -> None:
    _Loader.get_data, _Loader.path_stats = _get_data, _path_stats  # type: ignore[method-assign]
    cpython.supply_lines(_lines)
    sys.path_hooks.insert(0, _Finder)
    pkgutil.iter_importer_modules.register(_Finder, _Finder.iter_modules)  # type: ignore[attr-defined]


def exists(path: str) -> bool:
    """Whether there is a source file at an absolute path."""
    if (sources := pinned.in_use) and os.path.dirname(path) in sources.folders:
        return path in sources.files
    return os.path.isfile(path)


def _lines(path: str) -> list[str] | None:
    sources, path = pinned.in_use, os.path.abspath(path)
    if sources and path in sources.files:
        with suppress(SyntaxError, UnicodeError):
            return [f"{line}\n" for line in decode_source(sources.source(path)).split("\n")]
    return None


def _path_stats(self: Any, path: str) -> Mapping[str, Any]:
    if _loaded is not None and not is_library(path):
        _loaded[os.path.abspath(path)] = pinned.stamp(path)
    if pinned.in_use and pinned.in_use.differs_on_disk(os.path.abspath(path)):
        raise OSError("so no bytecode is read for it, and none is written")
    return _disk_stats(self, path)


def _get_data(self: Any, path: str) -> bytes:
    reading.keep_caches_right(os.path.abspath(path) if path == getattr(self, "path", 0) else "")
    if getattr(self, "name", 0) == spawning.FIRST:
        spawned.prepare_for_children()
    if os.fspath(path).endswith(".pyc"):
        if path != self.path and not is_library(self.path) and _is_outdated(path, self.path):
            raise OSError("the source has changed since this was compiled")
    elif pinned.in_use and (whole := os.path.abspath(path)) in pinned.in_use.files:
        source = pinned.in_use.source(whole)
        return _disk_data(self, path) if _TEMPLATE in source[:100] else source
    return _disk_data(self, path)


def _is_outdated(bytecode: str, source: str) -> bool:
    """Python itself trusts bytecode if the source has the same size and second of change."""
    made, edited = os.stat(bytecode), os.stat(source)
    if made.st_ctime_ns - made.st_mtime_ns < 50_000_000:  # it was compiled right here
        return edited.st_ctime_ns >= made.st_mtime_ns
    # A copy, as into an image, renews each ctime in no useful order, and keeps each mtime.
    edited_since = edited.st_ctime_ns > made.st_ctime_ns + _COPY
    return edited.st_mtime_ns > made.st_mtime_ns or edited_since


def _disk_finder(path: str) -> Any:
    """The one that Python would use, which may be of a hook such as beartype's."""
    for hook in dropwhile(lambda hook: hook is not _Finder, sys.path_hooks):
        with suppress(ImportError):
            if hook is not _Finder:  # an earlier one has declined, or is the one that asks us
                return hook(path)
    return machinery.FileFinder(path)  # the folder has gone


class _Finder(machinery.FileFinder):
    """Finds the modules that one pinned folder had.

    It is a `FileFinder` because other code, such as `pkg_resources`, goes by a finder's class.
    """

    is_loading = False
    _any_expects_more = False  # a folder's finder may be made only after the program has said so

    def __init__(self, path: str) -> None:
        self._folder = os.path.abspath(path)
        if not pinned.in_use or self._folder not in pinned.in_use.folders:
            raise ImportError("not a pinned folder")
        super().__init__(path)
        self._sources = pinned.in_use
        self._disk = _disk_finder(path)
        self._expects_more = False

    def invalidate_caches(self) -> None:
        """This is how a program says that it has written a module of its own."""
        self._expects_more = True
        _Finder._any_expects_more |= not _Finder.is_loading
        self._disk.invalidate_caches()

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        return self._find(name, target, new_too=self._expects_more or self._any_expects_more)

    def _find(
        self, name: str, target: ModuleType | None, new_too: bool
    ) -> machinery.ModuleSpec | None:
        sources, tail = self._sources, name.rpartition(".")[2]
        known, shown = os.path.join(self._folder, tail), os.path.join(self.path, tail)
        on_disk: machinery.ModuleSpec | None = self._disk.find_spec(name, target)
        if on_disk and isinstance(on_disk.loader, machinery.ExtensionFileLoader):
            return on_disk
        for ending in (f"{os.sep}__init__.py", ".py"):
            if known + ending in sources.files:
                is_there = on_disk and on_disk.origin == shown + ending
                return on_disk if is_there else spec_from_file_location(name, shown + ending)
        unsearched = known not in sources.folders and tail in sources.folders[self._folder]
        is_of_another_sort = on_disk and not (on_disk.origin or ".py").endswith(".py")
        if unsearched or is_of_another_sort or (on_disk and new_too):
            return on_disk
        if known not in sources.folders:
            return None
        portion = machinery.ModuleSpec(name, None)  # of a namespace package
        portion.submodule_search_locations = [shown]
        return portion

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For pkgutil."""
        names = {name for name, _ in pkgutil.iter_importer_modules(self._disk)}  # type: ignore[attr-defined]
        names.update(self._sources.folders[self._folder])
        files = self._sources.files
        names.update(os.path.basename(p)[:-3] for p in files if os.path.dirname(p) == self._folder)
        for name in sorted(names - {"__init__"}):
            if (
                "." not in name
                and (spec := self._find(name, None, self._expects_more))
                and spec.loader
            ):
                yield prefix + name, spec.submodule_search_locations is not None
