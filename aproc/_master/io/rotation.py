"""`log_max_size`: beginning a new log file between two lines, on the thread that writes the log."""

import os
from collections.abc import Callable
from contextlib import suppress

from aproc.errors import AprocError

_KEPT = 5  # as FILE.1, the newest, to FILE.5


class Rotation:
    """`reopen` makes a file of that name the master's stdout and stderr."""

    def __init__(self, path: str, limit: int, reopen: Callable[[], None]) -> None:
        self._path = path
        self._limit = limit
        self._reopen = reopen

    def make_room(self, fd: int, data: memoryview, is_at_a_line: bool) -> memoryview:
        """Returns the part of the data to write now, after rotating if that is due."""
        size = os.fstat(fd).st_size  # which is 0 for a device or a pipe
        if size + len(data) <= self._limit:
            return data
        if not is_at_a_line:  # first the line that has been begun is finished
            return data[: bytes(data).find(b"\n") + 1 or None]
        if size:
            self._rotate()
        return data

    def _rotate(self) -> None:
        names = [self._path, *(f"{self._path}.{number}" for number in range(1, _KEPT + 1))]
        with suppress(OSError, AprocError):  # then the file that is open goes on growing
            for number in reversed(range(_KEPT)):
                with suppress(FileNotFoundError):
                    os.replace(names[number], names[number + 1])
            self._reopen()
