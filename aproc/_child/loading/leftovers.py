"""What an import leaves behind that a fork would lose or share: threads, descriptors, a handler."""

import fcntl
import gc
import os
import signal
import stat
import threading
import time
import warnings

from aproc._host import system


class Leftovers:
    """Blames each new thread and descriptor on the module that was running when it appeared."""

    def __init__(self) -> None:
        self._fds = dict.fromkeys(system.open_descriptors(), "")
        self._threads = dict.fromkeys(system.threads(), "")
        self._glance = self._take_glance()
        self._handler, self._handler_set_by = signal.getsignal(signal.SIGTERM), ""

    @staticmethod
    def _take_glance() -> tuple[int, int]:
        """Two quick numbers, which nearly always change when a thread or a descriptor comes."""
        os.close(lowest_free := os.dup(0))
        return lowest_free, system.thread_count()

    def look(self, module: str, closely: bool = False) -> None:
        """`module` is what has been running since the last look, or "" for aproc itself."""
        if (handler := signal.getsignal(signal.SIGTERM)) != self._handler:
            self._handler, self._handler_set_by = handler, module
        if (glance := self._take_glance()) != self._glance or closely:
            self._glance = glance
            self._fds = {fd: self._fds.get(fd, module) for fd in system.open_descriptors()}
            self._threads = {id: self._threads.get(id, module) for id in system.threads()}

    @property
    def files_are_open(self) -> bool:
        return any(self._fds.values())

    def lasting(self) -> dict[str, str]:
        """The modules whose leftovers matter, and what each left."""
        if any(module and _shared_state(fd) for fd, module in self._fds.items()):
            gc.collect()  # it may be garbage that holds them open
        if any(self._threads.values()):
            self._try_a_fork()
        self.look("", closely=True)
        names = {thread.native_id: repr(thread.name) for thread in threading.enumerate()}
        threads = {
            module: f"the thread {names[id]} running" if id in names else "a native thread running"
            for id, module in self._threads.items()
            if module
        }
        fds = {m: state for fd, m in self._fds.items() if m and (state := _shared_state(fd))}
        # A worker has its own handler for this signal, so the template's would never be called.
        handlers = {self._handler_set_by: "a handler for SIGTERM"} if self._handler_set_by else {}
        kinds = threads, fds, handlers
        modules = threads | fds | handlers
        return {m: " and ".join(kind[m] for kind in kinds if m in kind) for m in modules}

    def _try_a_fork(self) -> None:
        """Some libraries, numpy for one, stop their threads for a fork. Only the others matter."""
        with warnings.catch_warnings(action="ignore"):
            if not (pid := os.fork()):
                os._exit(0)
        os.waitpid(pid, 0)
        for _ in range(20):  # a joined thread stays listed for a moment
            if not any(self._threads.get(id) for id in system.threads()):
                break
            time.sleep(0.001)


def _shared_state(fd: int) -> str | None:
    """What forks would share through this descriptor, if it matters."""
    try:
        mode, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
    except OSError:
        return None
    name = system.descriptor_name(fd)
    appends = stat.S_ISREG(mode) and flags & os.O_APPEND
    is_output = any(os.path.sameopenfile(fd, stream) for stream in (1, 2))
    is_kernels = name.startswith("/sys/") and flags & os.O_ACCMODE == os.O_RDONLY
    if appends or is_output or is_kernels or stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
        return None
    return "a socket open" if stat.S_ISSOCK(mode) else f"{name} open"
