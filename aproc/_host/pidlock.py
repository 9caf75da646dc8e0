"""A PID file that cannot go stale.

The file itself only holds the PID, for `kill $(cat FILE)`; nothing here ever believes it. Being
alive means holding a lock on FILE.lock, which also records who the holder is. On Linux the holder
binds an abstract socket too, which no `rm` can take away.

The locks are POSIX record locks: a fork does not inherit them, and asking who holds one takes no
lock. Their drawback is that closing any descriptor of the file drops them, so the holder never
opens the file a second time.
"""

import errno
import fcntl
import json
import os
import socket
import stat
import time
from _thread import RLock
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from aproc._host import processes, system
from aproc._host.rundir import digest, write_file
from aproc._text import redact
from aproc.errors import AlreadyRunning, AprocError

FORMAT = 1

# Bytes of the lock file. The owner locks the first; its templates and workers share the others.
OWNER, TEMPLATES, WORKERS = range(3)

_held: dict[str, "PidLock"] = {}
_mutex = RLock()


class Holder(NamedTuple):
    """The process that holds a lock."""

    pid: int  # 0 if it lives in another PID namespace
    record: dict[str, Any]  # empty if the lock file is lost or describes another process
    is_orphan: bool = False  # the owner is dead, and this process of its tree is still draining
    worker: int | None = None


class PidLock:
    """A PID file with its lock and its abstract socket: taking them, or asking who holds them."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        what: str = "",
        may_stay_blank: bool = False,
        **notes: object,
    ) -> None:
        """With `may_stay_blank` it can be taken on a full disk, and then only its lock is known."""
        self._may_stay_blank = may_stay_blank
        folder, name = os.path.split(os.path.abspath(path))
        self.path = os.path.join(os.path.realpath(folder), name)
        self._lock_path = self.path + ".lock"
        self._what = what or f"the owner of {self.path}"
        self._record: dict[str, Any] = dict(notes)
        self._fd = -1
        self._abstract_socket: socket.socket | None = None
        self.shared_fd = -1  # read-only, for the owner's descendants to lock

    def acquire(self, kept: list[int] | None = None) -> None:
        """`kept` is what `hand_over` returned before this process's exec."""
        with _mutex:
            if self.path in _held:
                raise self.refusal(self.holder())
            try:
                if kept:
                    self._fd, self.shared_fd = kept
                    for fd in kept:
                        os.set_inheritable(fd, False)
                else:
                    self._check_path()
                    self._lock()
                self._bind_abstract_socket()
                self._record |= {"format": FORMAT, "since": time.time()}
                self._publish()
            except BaseException as error:
                if self._fd >= 0:
                    self._remove(self._lock_path, self._fd)
                    self._close()
                if isinstance(error, OSError):
                    raise self._failure(error) from None
                raise
            _held[self.path] = self

    def release(self) -> None:
        with _mutex:
            if self._fd >= 0:
                with suppress(OSError):
                    os.unlink(self.path)
                self._remove(self._lock_path, self._fd)
                self._close()
                del _held[self.path]

    def hand_over(self) -> list[int]:
        """Keep the lock through an exec."""
        for fd in (kept := [self._fd, self.shared_fd]):
            os.set_inheritable(fd, True)
        return kept

    def holder(self) -> Holder | None:
        """Who is running, if anyone. Takes no lock, no sleep, and sends no signal."""
        with _mutex:
            if own := _held.get(self.path):
                return Holder(os.getpid(), own._record, False, system.lock_holder(own._fd, WORKERS))
            try:
                with suppress(FileNotFoundError):
                    fd = os.open(self._lock_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                    try:
                        if found := _examine(fd):
                            return found
                    finally:
                        os.close(fd)
                return self._holder_of_abstract_socket()
            except OSError as error:
                raise self._failure(error) from None

    def signal(self, number: int) -> bool:
        """Signal the holder, and nobody else. False if there is none."""
        holder = self.holder()
        if holder is None or holder.is_orphan:
            return False
        pidfd = system.open_pidfd(holder.pid) if holder.pid else None
        try:
            # Checked once the pidfd is open, so that the PID cannot change hands in between.
            again = self.holder()
            if again is None or again.pid != holder.pid:
                return False
            if not holder.pid or (again.record and not is_same(again.record, holder.pid)):
                raise AprocError(f"cannot tell which process holds {self.path}, so sent no signal")
            system.send_signal(holder.pid, pidfd, number)
        except PermissionError:
            raise AprocError(f"not permitted to signal PID {holder.pid}") from None
        finally:
            if pidfd is not None:
                os.close(pidfd)
        return True

    def restore_files(self) -> None:
        """Put back the files if something, such as a cleaner of /tmp, has removed them."""
        with _mutex, suppress(OSError, AlreadyRunning):
            if not _is_at(self._lock_path, self._fd):
                lost = self._fd, self.shared_fd
                self._lock()
                for fd in lost:
                    os.close(fd)
                self._publish()
            elif not os.path.lexists(self.path):
                self._publish()

    def record_identity(self) -> None:
        """Write down who holds the lock. Call this again after a change of the process's title.

        Where there is no boot id, the recorded command line is the only proof of identity.
        """
        self._record |= _identity(os.getpid())
        content = json.dumps(self._record).encode() + b"\n"
        with self._unless_the_disk_is_full():
            os.pwrite(self._fd, content, 0)
            os.ftruncate(self._fd, len(content))

    @contextmanager
    def _unless_the_disk_is_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (self._may_stay_blank and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise

    def refusal(self, holder: Holder | None) -> AlreadyRunning:
        pid, record, is_orphan, worker = holder or Holder(0, {})
        if record.get("supervised"):  # the owner is a master, which runs more than this job
            pid = worker or pid
        since = record.get("since")
        known = isinstance(since, float) and 0 < since < 1e11
        error = AlreadyRunning.of(self._what, pid, since if known else None)
        error.is_orphan = is_orphan
        return error

    def _check_path(self) -> None:
        with suppress(FileNotFoundError):
            mode = os.lstat(self.path).st_mode
            if not stat.S_ISREG(mode):
                kind = "a symbolic link" if stat.S_ISLNK(mode) else "not a regular file"
                raise OSError(errno.EINVAL, f"it is {kind}")
            # A file with another name may have been given by mistake, so it is replaced only if it
            # holds a PID or nothing.
            if not self.path.lower().endswith(("pid", "pidfile")):
                with open(self.path, "rb") as file:
                    content = file.read(64).strip(b"\0 \r\n")
                if content and not (content.isdigit() and len(content) < 11):
                    raise OSError(errno.EEXIST, "it holds something else, which would be lost")

    def _lock(self) -> None:
        while True:
            fd = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                info = os.fstat(fd)
                if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
                    raise OSError(errno.EINVAL, f"{self._lock_path} is not a file of its own")
                if holder := _examine(fd):
                    raise self.refusal(holder)
                with suppress(BlockingIOError, FileNotFoundError, PermissionError):
                    fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, OWNER)
                    # The last owner may have unlinked this file after we opened it.
                    if _is_at(self._lock_path, fd) and not _examine(fd):
                        self.shared_fd = os.open(self._lock_path, os.O_RDONLY | os.O_NOFOLLOW)
                        self._fd, fd = fd, -1
                        return
            finally:
                if fd >= 0:
                    os.close(fd)

    def _bind_abstract_socket(self) -> None:
        if address := system.abstract_address(digest(self.path)):
            self._abstract_socket = socket.socket(socket.AF_UNIX)
            try:
                self._abstract_socket.bind(address)
                self._abstract_socket.listen(socket.SOMAXCONN)
            except OSError:
                if holder := self._holder_of_abstract_socket():
                    raise self.refusal(holder) from None

    def _holder_of_abstract_socket(self) -> Holder | None:
        if not (address := system.abstract_address(digest(self.path))):
            return None
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            if code := sock.connect_ex(address):
                return Holder(0, {}) if code == errno.EAGAIN else None
            pid, uid = system.peer(sock) or (0, -1)
        # Any user can bind any abstract name, so another user's claim counts for nothing.
        return Holder(pid, {}) if uid in (0, os.geteuid()) and processes.alive(pid) else None

    def _publish(self) -> None:
        self.record_identity()
        with self._unless_the_disk_is_full():
            write_file(self.path, f"{os.getpid()}\n")

    def _remove(self, path: str, fd: int) -> None:
        # A descendant that still holds its lock must stay findable.
        with suppress(OSError):
            if _is_at(path, fd) and not _examine(fd):
                os.unlink(path)

    def _close(self) -> None:
        if self._abstract_socket:
            self._abstract_socket.close()
        os.close(self.shared_fd)
        os.close(self._fd)
        self._fd = self.shared_fd = -1

    def _failure(self, error: OSError) -> AprocError:
        reason = error.strerror
        if error.errno == errno.ELOOP:
            reason = f"{self._lock_path} is a symbolic link"
        return AprocError(f"cannot use the PID file {self.path}: {reason}")


def share_lock(fd: int, byte: int) -> None:
    """Keep the next owner out for as long as this process lives and keeps `fd` open."""
    fcntl.lockf(fd, fcntl.LOCK_SH, 1, byte)


def is_same(record: dict[str, Any], pid: int) -> bool:
    """Whether `pid` is the process that wrote `record`."""
    now = _identity(pid)
    proofs = [(record.get(key), now[key]) for key in ("boot_id", "start_time")]
    if any(old and new and old != new for old, new in proofs):
        return False
    # A process can rewrite its title. So a command line that differs is accepted, but only if both
    # the boot id and the start time are known and match.
    return all(old and new for old, new in proofs) or record.get("cmdline") == now["cmdline"]


def _identity(pid: int) -> dict[str, Any]:
    process, cmdline = processes.look_up(pid), processes.cmdline(pid)
    return {
        "pid": pid,
        "boot_id": system.boot_id(),
        "start_time": process and process.start,
        "cmdline": cmdline and redact(cmdline[:4096]),
    }


def _examine(fd: int) -> Holder | None:
    for byte in (OWNER, WORKERS, TEMPLATES):
        pid = system.lock_holder(fd, byte)
        if pid is not None:
            try:
                record = json.loads(os.pread(fd, 65536, 0))
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict) or (
                byte == OWNER and pid not in (0, record.get("pid"))
            ):
                record = {}
            return Holder(pid, record, byte != OWNER, system.lock_holder(fd, WORKERS))
    return None


def _is_at(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(fd))
    except FileNotFoundError:
        return False


def _forget_in_child() -> None:
    """A fork does not own its parent's locks, so it only closes their descriptors."""
    _mutex.release()
    while _held:
        _held.popitem()[1]._close()


os.register_at_fork(
    before=_mutex.acquire, after_in_parent=_mutex.release, after_in_child=_forget_in_child
)
