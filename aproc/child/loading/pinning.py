"""Finding the project's Python sources, so as to pin them.

The modules and packages on the project's part of `sys.path` are all taken, and so is any folder
that the import used. Other folders could be namespace packages, or could be a home directory or a
million images, so they are searched only as far as a budget goes, those inside packages first.
"""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from aproc._wire import pinned
from aproc.child.compat import cpython
from aproc.child.loading import importing
from aproc.child.loading.project import Project, is_library, names_a_file
from aproc.errors import AprocError

MOST_BYTES = 256 << 20
_BUDGET = 5000  # directory entries, in the folders that may hold no code at all
_NEVER = ("__pycache__", "node_modules")


def pin(fd: int, project: Project, read: list[str] | None) -> None:
    """`read` are the files and folders that the app opened by itself; None if that is unknown."""
    roots = [os.path.abspath(entry) for entry in sys.path]
    roots += [importing.locate(source)[1] for source in project.targets if names_a_file(source)]
    roots = [root for root in roots if not is_library(root)]
    for package in project.packages - sys.modules.keys():
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
            roots += map(os.path.abspath, (spec and spec.submodule_search_locations) or ())
    loose = _imported_files(project)
    roots += [os.path.dirname(path) for path in loose if not _is_lone_install(path)]
    search = _Search()
    search.run(roots)
    read = [*search.files, *search.folders] if read is None else sorted(set(read))
    opened = (path for path in read if path.endswith(".py"))
    pinned.write(fd, _read(dict.fromkeys([*search.files, *loose, *opened])), search.folders, read)


def _imported_files(project: Project) -> list[str]:
    found = []
    for module in list(sys.modules.values()):
        spec: Any = cpython.namespace(module).get("__spec__")
        with suppress(AttributeError):
            if spec.has_location and spec.origin.endswith(".py") and project.owns(spec):
                found.append(os.path.abspath(spec.origin))
    return found


def _is_lone_install(path: str) -> bool:
    """A target that is one installed file must not bring all its neighbours with it."""
    return os.path.basename(os.path.dirname(path)) in ("site-packages", "dist-packages")


class _Search:
    """One walk over the project's folders."""

    def __init__(self) -> None:
        self.files: list[str] = []
        self.folders: dict[str, list[str]] = {}
        self._budget = _BUDGET
        self._maybe: deque[str] = deque()

    def run(self, roots: Iterable[str]) -> None:
        certain = list(dict.fromkeys(roots))
        while certain:
            folder = certain.pop()
            in_package = os.path.exists(os.path.join(folder, "__init__.py"))
            for inner in self._scan(folder, sys.maxsize):
                if os.path.exists(os.path.join(inner, "__init__.py")):
                    certain.append(inner)
                else:
                    self._maybe.appendleft(inner) if in_package else self._maybe.append(inner)
        while self._maybe and self._budget > 0:
            self._maybe += self._scan(self._maybe.popleft(), self._budget)

    def _scan(self, folder: str, limit: int) -> list[str]:
        """Take a folder's sources, unless it has too many entries. Returns its subfolders."""
        if folder in self.folders:
            return []
        sources, inner, count = [], [], 0
        try:
            with os.scandir(folder) as entries:
                for count, entry in enumerate(entries, 1):
                    if count > limit:
                        self._budget -= _BUDGET // 10  # one large folder must not spend it all
                        return []
                    if entry.name.endswith(".py") and entry.is_file():
                        sources.append(entry.path)
                    elif entry.is_dir():
                        inner.append(entry)
        except OSError:
            return []
        self._budget -= (count + 1) * (limit < sys.maxsize)
        self.files += sources
        self.folders[folder] = [entry.name for entry in inner]
        return [entry.path for entry in inner if _may_hold_code(entry, folder)]


def _may_hold_code(entry: os.DirEntry[str], parent: str) -> bool:
    if not entry.name.isidentifier() or entry.name in _NEVER or entry.path in ("/proc", "/sys"):
        return False
    if entry.is_symlink():  # which may lead back up
        return not (os.path.realpath(parent) + os.sep).startswith(os.path.realpath(entry) + os.sep)
    return True


def _read(paths: Iterable[str]) -> Iterator[tuple[str, pinned.Stamp, bytes]]:
    room = MOST_BYTES
    for path in paths:
        with suppress(OSError), open(path, "rb") as file:  # an import would fail on it too
            seen = pinned.stamp(file.fileno())
            room -= os.fstat(file.fileno()).st_size
            if room < 0:
                limit = f"more than {MOST_BYTES >> 20} MiB of Python sources, counting {path}"
                raise AprocError(f"the project has {limit}; install its libraries in a virtualenv")
            yield path, seen, file.read()
