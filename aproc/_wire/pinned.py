"""The file in which a generation keeps its copy of the project's Python sources.

The file holds a header, then sources and indexes end to end. The header says which index is the
current one. A writer only appends, and changes the header last, so a reader needs no lock and a
writer that is killed spoils nothing. The master holds the file open, and never reads it.
"""

import fcntl
import marshal
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Imported by name, since `os.stat` may be replaced while the app is imported.
from os import stat
from stat import S_ISREG
from struct import Struct

Stamp = tuple[int, ...]
Entry = tuple[int, int, Stamp]  # where a source begins, its size, and the stamp of its original

_HEADER = Struct("=QQ?")  # where the index begins, its size, and whether it is final

in_use: "Pinned | None" = None
"""What this process imports through. A Supervisor or a Pool inside a worker passes it on."""


def stamp(path: str | int) -> Stamp:
    """Differs whenever a file has been written, replaced or removed.

    uv links each virtualenv's files to one cache, and every new link changes their ctime.
    """
    try:
        info = stat(path)
    except OSError:
        return ()
    is_linked = info.st_nlink > 1 and S_ISREG(info.st_mode)
    return info.st_ino, info.st_size, info.st_mtime_ns, 0 if is_linked else info.st_ctime_ns


def _read_header(fd: int) -> tuple[int, int, bool]:
    return _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


def is_written(fd: int) -> bool:
    return _read_header(fd)[1] > 0


def is_final(fd: int) -> bool:
    """Whether the app has been imported once. From then on the pinned sources never change."""
    return _read_header(fd)[2]


@contextmanager
def locked(fd: int) -> Iterator[None]:
    """Keep other processes from writing the file. The lock ends with a process that dies."""
    fcntl.lockf(fd, fcntl.LOCK_EX, 1)
    try:
        yield
    finally:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1)


def write(
    fd: int,
    kept: dict[str, Entry],
    new: Iterable[tuple[str, Stamp, bytes]],
    folders: dict[str, list[str]],
    final: bool,
) -> None:
    """Add the `new` sources, and an index of those and the `kept` ones. The caller has the lock."""
    files = kept.copy()
    end = max(os.fstat(fd).st_size, _HEADER.size)
    with open(fd, "wb", closefd=False) as out:
        out.seek(end)
        for path, seen, source in new:
            files[path] = end, len(source), seen
            end += out.write(source)
        size = out.write(marshal.dumps((files, folders)))
    os.pwrite(fd, _HEADER.pack(end, size, final), 0)


class Pinned:
    """The pinned sources as they are now, for reading. Paths are absolute and normalised."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        start, size, self.is_final = _read_header(fd)
        self.files: dict[str, Entry]
        # Each folder whose sources are all among the files, with the names of its subfolders.
        self.folders: dict[str, list[str]]
        self.files, self.folders = marshal.loads(os.pread(fd, size, start)) if size else ({}, {})

    def source(self, path: str) -> bytes:
        offset, size, _ = self.files[path]
        return os.pread(self.fd, size, offset)

    def differs_on_disk(self, path: str) -> bool:
        return path in self.files and stamp(path) != self.files[path][2]

    def stamp(self, path: str) -> Stamp:
        """The stamp of the version of a file that an import through these sources would run."""
        return self.files[path][2] if path in self.files else stamp(path)
