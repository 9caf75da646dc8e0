"""`aproc.PidFile`: the lock behind every instance and guard, for a program's own use."""

import os
from typing import Self

from aproc._host.pidlock import PidLock


class PidFile:
    """Runs a `with` block in one process at a time.

    The file holds the PID, for `kill $(cat FILE)`, but nothing believes it: being alive means
    holding a lock, so a file that a crash or a reboot left behind is harmless. The files are
    removed however the block ends.

    Entering raises AlreadyRunning, with the holder's `pid`, or AprocError if the path is unusable.
    """

    path: str
    """The file's absolute path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._lock = PidLock(path)
        self.path = self._lock.path

    def __enter__(self) -> Self:
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
