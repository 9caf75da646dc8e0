"""Finding the project's Python sources, and copying them into the generation's file.

That happens in two steps. Before any worker starts, the template pins what can be found without
running the app. Then the first import of the app adds what only it can show: the folders that it
puts on `sys.path`, and the modules that it generates.

The modules and packages on the project's part of `sys.path` are all taken. Other folders could be
namespace packages, or could be a home directory or a million images, so they are searched only as
far as a budget goes, those inside packages first.
"""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder

from aproc._child.loading import importing
from aproc._child.loading.project import Project, editable_folders, is_library, names_a_file
from aproc._wire import pinned
from aproc.errors import AprocError

MOST_BYTES = 256 << 20
_BUDGET = 5000  # directory entries, in the folders that may hold no code at all
_NEVER = ("__pycache__", "node_modules")


def pin(fd: int, project: Project, path: list[str]) -> None:
    """The first step. `path` is the `sys.path` that the workers will begin with."""
    with pinned.locked(fd):
        if not pinned.is_written(fd):
            search = _Search({})
            search.run(_roots(project, path))
            pinned.write(fd, {}, _read(search.files), search.folders, final=False)


def complete(
    fd: int, project: Project, loaded: dict[str, pinned.Stamp], from_disk: bool, final: bool
) -> None:
    """The second step, after an import. `loaded` has the sources that it ran, as they were then.

    If the import ran `from_disk`, then what has changed since the first step is taken for its own
    work. Otherwise the disk may hold a deploy that was refused, so all that is pinned stays.
    """
    with pinned.locked(fd):
        if pinned.is_final(fd):
            return
        old = pinned.Pinned(fd)
        unpinned = [path for path in loaded if path not in old.files]
        search = _Search({} if from_disk else old.folders)
        search.run([*_roots(project, sys.path), *unpinned, *map(os.path.dirname, unpinned)])

        as_pinned = {path for path in loaded if loaded[path] == old.stamp(path)}
        # An import does not rewrite the modules that it has run. If one of them has changed, then
        # somebody is deploying, and the changes to the files that it has not run are theirs too.
        is_deploying = any(map(old.differs_on_disk, as_pinned))

        def is_kept(path: str) -> bool:
            if not from_disk or path in as_pinned or (is_deploying and path not in loaded):
                return True
            return os.path.dirname(path) not in search.folders or not old.differs_on_disk(path)

        kept = {path: entry for path, entry in old.files.items() if is_kept(path)}
        new = _read(path for path in search.files if path not in kept)
        pinned.write(fd, kept, new, old.folders | search.folders, final)


def _roots(project: Project, path: list[str]) -> list[str]:
    """The folders, and the single files such as a zip archive, in which the search begins."""
    roots = [*map(os.path.abspath, path), *editable_folders(path)]
    roots += [importing.locate(source)[1] for source in project.targets if names_a_file(source)]
    roots = [root for root in roots if not is_library(root)]
    for package in project.packages:
        if spec := PathFinder.find_spec(package, path):
            roots += map(os.path.abspath, spec.submodule_search_locations or [spec.origin or ""])
    return roots


class _Search:
    """One walk over the project's folders, which passes over those that are `known`."""

    def __init__(self, known: dict[str, list[str]]) -> None:
        self.files: dict[str, None] = {}
        self.folders = known.copy()
        self._budget = _BUDGET
        self._maybe: deque[str] = deque()
        self._followed: set[str] = set()  # where the links so far have led

    def run(self, roots: list[str]) -> None:
        certain = []
        for root in dict.fromkeys(roots):
            if os.path.isdir(root):
                certain.append(root)
            elif file := _file_at_or_above(root):
                self.files[file] = None
        while certain:
            folder = certain.pop()
            in_package = _is_a_package(folder)
            for inner in self._scan(folder, limit=None):
                if _is_a_package(inner):
                    certain.append(inner)
                elif in_package:
                    self._maybe.appendleft(inner)
                else:
                    self._maybe.append(inner)
        while self._maybe and self._budget > 0:
            self._maybe += self._scan(self._maybe.popleft(), self._budget)

    def _scan(self, folder: str, limit: int | None) -> list[str]:
        """Take a folder's sources, unless it has too many entries. Returns its subfolders."""
        if folder in self.folders:
            return []
        sources, inner, count = [], [], 0
        try:
            with os.scandir(folder) as entries:
                for count, entry in enumerate(entries, 1):
                    if limit is not None and count > limit:
                        self._budget -= _BUDGET // 10  # one large folder must not spend it all
                        return []
                    try:
                        if entry.is_dir():
                            inner.append(entry)
                        elif entry.name.endswith(".py") and entry.is_file():
                            sources.append(entry.path)
                    except OSError:  # such as a link to itself, which no import could follow
                        continue
        except OSError:
            return []
        if limit is not None:
            self._budget -= count + 1
        self.files |= dict.fromkeys(sources)
        self.folders[folder] = [entry.name for entry in inner]
        return [entry.path for entry in inner if self._may_hold_code(entry, folder)]

    def _may_hold_code(self, entry: os.DirEntry[str], parent: str) -> bool:
        if not entry.name.isidentifier() or entry.name in _NEVER or entry.path in ("/proc", "/sys"):
            return False
        if not entry.is_symlink():
            return True
        # Links can form circles, so none is followed upwards, or to where another has led.
        place = os.path.join(os.path.realpath(entry), "")
        if place in self._followed or os.path.join(os.path.realpath(parent), "").startswith(place):
            return False
        self._followed.add(place)
        return True


def _is_a_package(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "__init__.py"))


def _file_at_or_above(path: str) -> str | None:
    """An entry of `sys.path` may name a folder inside a zip archive, as `libs.zip/src` does."""
    while not os.path.exists(path) and path != os.sep:
        path = os.path.dirname(path)
    return path if os.path.isfile(path) else None


def _read(paths: Iterable[str]) -> Iterator[tuple[str, pinned.Stamp, bytes]]:
    room = MOST_BYTES
    for path in paths:
        with suppress(OSError), open(path, "rb", 0) as file:  # an import would fail on it too
            seen = pinned.stamp(file.fileno())
            room -= os.fstat(file.fileno()).st_size
            if room < 0:
                limit = f"more than {MOST_BYTES >> 20} MiB of Python sources, counting {path}"
                raise AprocError(f"the project has {limit}; install its libraries in a virtualenv")
            yield path, seen, file.read()
