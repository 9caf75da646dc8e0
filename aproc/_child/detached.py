"""Ending the processes that a worker has started in a session or a process group of their own.

A signal to the worker's process group misses those. But once their parent has ended the kernel
makes them the template's children, and they still show where they came from: they have the worker's
variable in their environment, or they hold one of its pipes. A process that has dropped both cannot
be told from a live worker's, so it is left until the template ends.
"""

import os
import signal
from collections.abc import Container
from contextlib import suppress
from time import monotonic

from aproc._host import processes, system
from aproc._wire.messages import Fork

VARIABLE = "_APROC_WORKER"  # each worker sets it to its own PID


def marks_of(pid: int, fork: Fork) -> set[str]:
    pipes = (fork.lifeline_hold, *fork.output_read)
    return {f"{VARIABLE}={pid}", *(f"pipe:[{os.fstat(fd).st_ino}]" for fd in pipes)}


class Detached:
    """Each such process gets SIGTERM when its worker has ended, and SIGKILL after `grace`."""

    def __init__(self) -> None:
        self._ending: list[tuple[set[str], float]] = []  # a worker's marks, and when to kill
        self._asked: set[int] = set()

    @property
    def are_alive(self) -> bool:
        return bool(self._ending)

    def end(self, marks: set[str], worker: int, grace: float, workers: Container[int]) -> bool:
        """For a worker that has ended. Returns whether it has left any such process."""
        found = [pid for pid in _with(marks, workers) if _group_of(pid) != worker]
        if found:
            self._ending.append((marks, monotonic() + grace))
        return bool(found)

    def sweep(self, workers: Container[int]) -> None:
        """The end of one such process may hand us its children, so this looks again each time."""
        ending, self._ending, seen = self._ending, [], set()
        for marks, kill_at in ending:
            if found := _with(marks, workers):
                self._ending.append((marks, kill_at))
            seen.update(found)
            for pid in found:
                if monotonic() >= kill_at:
                    _signal(pid, signal.SIGKILL)
                elif pid not in self._asked:
                    _signal(pid, signal.SIGTERM)
        self._asked = seen


def _with(marks: set[str], workers: Container[int]) -> list[int]:
    orphans = (pid for pid in processes.children() if pid not in workers)
    return [pid for pid in orphans if not marks.isdisjoint(processes.marks(pid, VARIABLE))]


def _group_of(pid: int) -> int | None:
    with suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None


def _signal(pid: int, number: int) -> None:
    if _group_of(pid) == pid:
        system.signal_group(pid, number)
    else:
        with suppress(PermissionError):
            system.send_signal(pid, None, number)
