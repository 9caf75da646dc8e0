"""What only Linux offers, each piece beside its plain POSIX stand-in.

processes.py does the same for looking at processes. APROC_PORTABLE=1 forces the stand-ins.
"""

import _thread
import fcntl
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from aproc._host.rundir import run_directory

LINUX = sys.platform == "linux" and not os.environ.get("APROC_PORTABLE")

# Three signals that no library wants. Go preempts with SIGURG, RLIMIT_CPU sends SIGXCPU, and
# profilers take the timers'. Runtimes that use real-time signals take those at the two ends.
UNCLAIMED_SIGNALS: list[int] = (
    [signal.SIGRTMAX - offset for offset in (8, 7, 6)]
    if hasattr(signal, "SIGRTMAX")
    else [signal.Signals[name] for name in ("SIGEMT", "SIGINFO", "SIGVTALRM")]
)

# A Python that was built against an old C library, as conda-forge's is, lacks the wrappers and the
# names for these, though the kernel that it runs on has them. They are the same on every CPU.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _SEAL_SIZE = 1033, 6


@cache
def _c_function(name: str) -> Callable[..., int]:
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), name)  # type: ignore[no-any-return]


def flush_c_streams() -> None:
    """What native code has written with printf, which `os._exit` would lose."""
    _c_function("fflush")(None)


def glibc_malloc() -> Callable[[int], int] | None:
    """None with another C library, whose heap is laid out otherwise."""
    import ctypes

    with suppress(AttributeError):
        _c_function("gnu_get_libc_version")
        _c_function("malloc").restype = ctypes.c_void_p  # type: ignore[attr-defined]
        return _c_function("malloc")
    return None


def _libc(function: str, *args: object) -> int:
    import ctypes

    result = _c_function(function)(*args)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def has_own_proc() -> bool:
    """In a new PID namespace /proc may still show the old one, where our PIDs are strangers'."""
    try:
        return LINUX and os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def boot_id() -> str | None:
    with suppress(OSError):
        if LINUX:
            return read_text("/proc/sys/kernel/random/boot_id").strip()
    return None


def open_pidfd(pid: int) -> int | None:
    """A descriptor that stays with this very process, or None where there is none to be had."""
    with suppress(OSError):
        if LINUX and hasattr(os, "pidfd_open"):
            return os.pidfd_open(pid)
        if LINUX:
            return _libc("syscall", _PIDFD_OPEN, pid, 0)
    return None


def widen_pipe(fd: int, size: int) -> None:
    with suppress(OSError):  # the user has reached the kernel's limit on pipe memory
        if LINUX:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def send_signal(pid: int, pidfd: int | None, number: int) -> None:
    with suppress(ProcessLookupError):
        if pidfd is None:
            os.kill(pid, number)
        else:
            _libc("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, None, 0)


def signal_group(leader: int, number: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def arm_lifeline(fd: int) -> None:
    """Have this process group killed once nobody holds the write end of this pipe.

    The master and the template hold that end, so no worker outlives both. The pipe is called a
    lifeline.
    """
    if LINUX:
        kill_group_at_eof(fd)
        _die_at_eof(fd, 0)  # an EOF from before the arming raises no signal
    else:
        _thread.start_new_thread(_die_at_eof, (fd, None))


def kill_group_at_eof(fd: int) -> None:
    """Have the group that this process leads killed when the pipe's last writer closes it.

    The kernel sends the signal itself, so this works while C code holds the GIL, and after an exec.
    """
    if LINUX:
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _die_at_eof(fd: int, patience: int | None) -> None:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    if poll.poll(patience):
        os.killpg(0, signal.SIGKILL)


@contextmanager
def on_lifeline(fd: int) -> Iterator[None]:
    """Arm a lifeline for one block only, in a process that will fork and so can have no thread."""
    if LINUX:
        arm_lifeline(fd)
    try:
        yield
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none gets away."""
    with suppress(OSError):
        if LINUX:
            set_child_subreaper = 36
            _libc("prctl", set_child_subreaper, 1, 0, 0, 0)


def group_exists(group: int) -> bool:
    """Whether it has a member that we could signal."""
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def threads() -> set[int]:
    """The ids of this process's threads; native ones too, where they can be seen."""
    if has_own_proc():
        return set(map(int, os.listdir("/proc/self/task")))
    import threading

    return {thread.native_id or 0 for thread in threading.enumerate()}


def thread_count() -> int:
    """A number that changes with `threads`, at a tenth of the cost."""
    with suppress(OSError):
        if LINUX:
            return os.stat("/proc/self/task").st_nlink
    return len(sys._current_frames())


def heap_size() -> int:
    """The bytes of this process's memory that no file backs. Without /proc, its peak size."""
    if LINUX:
        _, resident, from_files, *_ = map(int, read_text("/proc/self/statm").split())
        return (resident - from_files) * os.sysconf("SC_PAGESIZE")
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def open_descriptors() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd" if LINUX else "/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            os.fstat(fd)
            found.add(fd)
    return found


def descriptor_name(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}") if LINUX else f"descriptor {fd}"


def nameless_file() -> int:
    """A file to share with children, in memory where that can be had."""
    with suppress(AttributeError, PermissionError):  # an old C library, or a seccomp filter
        if LINUX and hasattr(os, "memfd_create"):
            return os.memfd_create("aproc", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if LINUX:
            return _libc("memfd_create", b"aproc", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    import tempfile

    with tempfile.TemporaryFile(dir=run_directory()) as file:  # /tmp may be read-only
        return os.dup(file.fileno())


def seal_size(fd: int) -> None:
    """Fix a nameless file's size. If a child could shrink it, a read of its mapping would crash."""
    with suppress(OSError):  # a file on disk cannot be sealed
        if LINUX:
            fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SIZE)


def lock_holder(fd: int, byte: int) -> int | None:
    """The PID of another process that locks this byte (0 if not visible). Takes no lock."""
    if sys.platform == "linux":
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0)
        kind, _, _, _, pid = struct.unpack("hhqqi4x", fcntl.fcntl(fd, fcntl.F_GETLK, query))
    else:
        query = struct.pack("qqihh4x", byte, 1, 0, fcntl.F_WRLCK, 0)
        _, _, pid, kind, _ = struct.unpack("qqihh4x", fcntl.fcntl(fd, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def unsent_bytes(fd: int) -> int:
    """What the kernel holds for a socket that its peer has not yet taken. 0 if that is unknown."""
    import termios

    with suppress(OSError, ValueError):
        if LINUX:
            return int(struct.unpack("i", fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def peer(sock: socket.socket) -> tuple[int, int] | None:
    """The PID and user id at the other end of a Unix socket."""
    if not LINUX:
        return None
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def abstract_address(name: str) -> str | None:
    """A socket address with no file to delete. Containers that share a network each get theirs."""
    with suppress(OSError):
        if LINUX:
            return f"\0aproc/{os.stat('/proc/self/ns/pid').st_ino}/{name}"
    return None


@contextmanager
def socket_address(path: str) -> Iterator[str]:
    """A name for `path` that fits in the hundred or so bytes of a Unix socket address."""
    if len(os.fsencode(path)) < 100 or not LINUX:
        yield path
        return
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)


def usable_cpus(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The CPUs that this process may use, within the quota of its cgroup and those above it."""
    if not LINUX:
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    with suppress(OSError):
        for line in read_text(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            parts = path.split("/")
            for depth in range(1, len(parts) + 1):
                folder = os.path.join(cgroups, controllers, *parts[:depth])
                with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                    quota, period = " ".join(read_text(f"{folder}/{f}") for f in files).split()
                    if int(quota) > 0:
                        limits.append(-(-int(quota) // int(period)))
    return min(limits)


def set_title(title: str) -> None:
    _title_setter()(f"aproc: {title}".encode(errors="replace").decode())


@cache
def _title_setter() -> Callable[[str], None]:
    # Without SPT_NOENV the first call wipes /proc/PID/environ to make room.
    os.putenv("SPT_NOENV", "1")
    from setproctitle import getproctitle, setproctitle

    getproctitle()
    os.unsetenv("SPT_NOENV")
    return setproctitle
