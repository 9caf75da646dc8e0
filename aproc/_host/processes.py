"""What the kernel says of processes: from /proc, or else from `ps` where that knows it."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from aproc._host.system import LINUX, has_own_proc, read_text

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "busybox")
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags for a process


class Process(NamedTuple):
    """What the kernel says of a process."""

    parent: int
    zombie: bool
    start: str  # opaque; equal only for the same process within one boot
    cpu: float  # seconds
    memory: int  # resident bytes
    is_a_copy: bool = False  # it has run no program of its own since its fork


def _ps(pid: int, columns: str) -> str:
    import subprocess

    command = ["ps", "-o", columns, "-p", str(pid)]
    environment = {**os.environ, "LC_ALL": "C", "TZ": "UTC"}
    return os.fsdecode(subprocess.run(command, capture_output=True, env=environment).stdout).strip()


def look_up(pid: int) -> Process | None:
    """What the kernel says of a process, or None if that cannot be read."""
    try:
        if has_own_proc():
            # The name before the ")" may itself hold spaces and brackets.
            fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
            cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            memory = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
            is_a_copy = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
            return Process(int(fields[1]), fields[0] == "Z", fields[19], cpu, memory, is_a_copy)
        if LINUX:
            return None
        parent, state, kib, clock, start = _ps(pid, "ppid=,state=,rss=,time=,lstart=").split(
            None, 4
        )
        parts = reversed(clock.replace("-", ":").split(":"))
        cpu = sum(float(n) * unit for n, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
        return Process(int(parent), state[0] == "Z", start, cpu, int(kib) * 1024)
    except (OSError, ValueError, IndexError):
        return None


def age(process: Process) -> float:
    """In seconds, for one that was read from /proc."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(process.start) / os.sysconf("SC_CLK_TCK")


def cmdline(pid: int) -> str | None:
    try:
        if LINUX:
            return read_text(f"/proc/{pid}/cmdline").replace("\0", " ").strip()
        return _ps(pid, "command=")
    except OSError:
        return None


def alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    found = look_up(pid)
    return not (found and found.zombie)


def children(pid: int | None = None) -> set[int]:
    """The children of this process's main thread, or of every thread of another process."""
    found: set[int] = set()
    with suppress(OSError):
        if has_own_proc():
            for thread in os.listdir(f"/proc/{pid}/task") if pid else [os.getpid()]:
                found.update(
                    map(int, read_text(f"/proc/{pid or 'self'}/task/{thread}/children").split())
                )
    return found


def _with_descendants(pid: int) -> list[int]:
    family = [pid]
    for member in family:
        family += children(member)
    return family


def is_busy(pid: int) -> bool:
    """Whether any thread of a process or its descendants wants the CPU, or waits for the disk."""
    if not has_own_proc():
        return False
    for member in _with_descendants(pid):
        with suppress(OSError):  # it has ended meanwhile
            for thread in os.listdir(folder := f"/proc/{member}/task"):
                if read_text(f"{folder}/{thread}/stat").rpartition(") ")[2][:1] in ("R", "D"):
                    return True
    return False


def marks(pid: int, variable: str) -> set[str]:
    """What shows where a process came from: its open pipes, and this variable with its value."""
    found: set[str] = set()
    with suppress(OSError):
        entries = read_text(f"/proc/{pid}/environ").split("\0")
        found.update(entry for entry in entries if entry.startswith(f"{variable}="))
    return found | {name for name in _open_files(pid) if name.startswith("pipe:")}


def _open_files(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for fd in os.listdir(folder := f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"{folder}/{fd}"))
    return found


def catches(pid: int, number: int) -> bool:
    """Whether a signal is known to meet a handler in a process, or in those that its death leaves.

    A shell's handler does not count. A shell runs it only after its current command has ended, and
    that command never gets the signal.
    """
    with suppress(OSError, IndexError):  # a sandbox's /proc may lack these fields
        if has_own_proc():
            masks = (_field(f"/proc/{pid}/status", key) for key in ("SigCgt", "SigIgn"))
            caught, ignored = (int(mask, 16) >> (number - 1) & 1 for mask in masks)
            if caught:
                return os.path.basename(os.readlink(f"/proc/{pid}/exe")) not in _SHELLS
            return not ignored and any(catches(child, number) for child in children(pid))
    return False


def listens(pid: int) -> bool:
    """Whether a process or a descendant has a socket on which it takes connections."""
    held = {name for member in _with_descendants(pid) for name in _open_files(member)}
    return any(f"socket:[{inode}]" in held for inode in _listening_inodes(pid))


def _listening_inodes(pid: int) -> Iterator[int]:
    for table in ("tcp", "tcp6", "unix"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}", "rb") as file:
            rows = map(bytes.split, islice(file, 1, None))
            # The kernel lists the listeners first, so the many connections after them need not be
            # read.
            if table != "unix":
                yield from (int(row[9]) for row in takewhile(lambda row: row[3] == b"0A", rows))
            else:  # `multiprocessing` listens only for its own processes
                found = (row for row in rows if row[3:4] == [b"00010000"])
                yield from (int(row[6]) for row in found if b"/pymp-" not in row[-1])


def own_memory(pid: int, template: int, threshold: int) -> int:
    """The bytes that a process and its descendants do not share with their template.

    The exact figure takes milliseconds to read. So if their resident size, which is never smaller,
    is within `threshold`, that is returned instead.
    """
    family = _with_descendants(pid)
    resident = sum(found.memory for member in family if (found := look_up(member)))
    if resident <= threshold or not has_own_proc():
        return resident
    private = sum(_size_in(f"/proc/{member}/smaps_rollup", "Private_Dirty") for member in family)
    # What it shares with its own forks is private to none of them.
    own, inherited = (_size_in(f"/proc/{each}/status", "RssAnon") for each in (pid, template))
    return max(private, own - inherited)


def _field(path: str, name: str) -> str:
    return read_text(path).partition(f"\n{name}:")[2].split(None, 1)[0]


def _size_in(path: str, field: str) -> int:
    try:
        return int(_field(path, field)) << 10
    except (OSError, ValueError, IndexError):
        return 0


def end_children(kept: frozenset[int] = frozenset()) -> None:
    """Kill and reap every child, and the children that their deaths hand to us."""
    while found := children() - kept:
        for pid in found:
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except OSError:
                kept |= {pid}
