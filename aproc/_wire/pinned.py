"""The file in which a generation keeps the project's Python sources as they were when it loaded.

It is the sources end to end, then an index, then where the index begins. A child writes it once,
the master seals it and never reads it, and every worker of the generation imports through it.
"""

import marshal
import os
from collections.abc import Iterable
from os import stat  # the real one, whatever stands in for it during an import
from stat import S_ISREG

Stamp = tuple[int, ...]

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


def write(
    fd: int,
    files: Iterable[tuple[str, Stamp, bytes]],
    folders: dict[str, list[str]],
    read: list[str],
) -> None:
    """`folders` has the subfolders of each folder whose sources are all among `files`."""
    index, size = {}, 0
    with open(fd, "wb", closefd=False) as out:
        out.seek(0)
        for path, seen, source in files:
            index[path] = size, len(source), seen
            size += out.write(source)
        out.write(marshal.dumps((index, folders, read)) + size.to_bytes(8))


class Pinned:
    """A file of pinned sources, open for reading. Paths are absolute and normalised."""

    def __init__(self, fd: int) -> None:
        end = os.fstat(fd).st_size - 8
        start = int.from_bytes(os.pread(fd, 8, end))
        self.fd = fd
        self.files: dict[str, tuple[int, int, Stamp]]
        self.folders: dict[str, list[str]]
        self.read: list[str]  # the files that the app may open by itself, and folders that it lists
        self.files, self.folders, self.read = marshal.loads(os.pread(fd, end - start, start))

    def source(self, path: str) -> bytes:
        offset, size, _ = self.files[path]
        return os.pread(self.fd, size, offset)

    def differs_on_disk(self, path: str) -> bool:
        return path in self.files and stamp(path) != self.files[path][2]
