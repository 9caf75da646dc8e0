"""Importing the whole app in the template, and finding what that leaves for forks to share."""

import fcntl
import gc
import os
import stat
import time
import warnings

from aproc._host import system
from aproc._wire.messages import CHANNEL_FD
from aproc.child.loading import heap
from aproc.child.loading.descriptors import kept_open
from aproc.child.plan import Plan
from aproc.child.worker import exits
from aproc.child.worker.process import loop_maker


def prepare(plan: Plan) -> str | None:
    """Returns what makes the imported app unsafe to fork, if anything does."""
    loop_maker(plan.settings)
    before = system.open_descriptors()
    if plan.definition.whole:
        plan.enter()
        with kept_open(CHANNEL_FD), heap.few_collections():
            for kind in plan.python_kinds:
                plan.load(kind)
    if any(map(_shared_state, system.open_descriptors() - before)):
        gc.collect()  # it may be garbage that holds them open
    opened = system.open_descriptors() - before
    exits.before_forking(files_are_open=bool(opened))
    cause = next(filter(None, map(_shared_state, opened)), None) or _lasting_thread()
    gc.freeze() if plan.kind.foreground else heap.freeze()  # that one forks only once
    return cause


def _shared_state(fd: int) -> str | None:
    """What forks would share through this descriptor, if it matters."""
    mode = os.fstat(fd).st_mode
    appends = stat.S_ISREG(mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
    is_output = any(os.path.sameopenfile(fd, stream) for stream in (1, 2))
    if appends or is_output or stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
        return None
    return "a socket open" if stat.S_ISSOCK(mode) else f"{system.descriptor_name(fd)} open"


def _lasting_thread() -> str | None:
    """Some libraries, numpy for one, stop their threads for a fork. Only the others matter."""
    if system.thread_count() == 1:
        return None
    with warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(20):  # a joined thread stays listed for a moment
        if system.thread_count() == 1:
            return None
        time.sleep(0.001)
    import threading

    names = [thread.name for thread in threading.enumerate()[1:]]
    return f"the thread {names[0]!r} running" if names else "a native thread running"
