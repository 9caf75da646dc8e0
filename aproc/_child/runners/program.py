"""A worker that is another program: the fork sets up its descriptors and becomes it."""

import fcntl
import os
import shutil
import signal
from typing import NoReturn

from aproc._child.plan import Plan
from aproc._config.variables import BY_SLOT
from aproc._host import surroundings
from aproc._host.pidlock import WORKERS, share_lock
from aproc._wire import channel, messages, signals
from aproc._wire.kinds import KINDS
from aproc.errors import AprocError

_FIRST_SOCKET = 3  # where systemd's LISTEN_FDS convention puts them
_OUT_OF_REACH = 64  # above the descriptors that shell scripts redirect


def _search_path(plan: Plan) -> str:
    if plan.kind.foreground:  # it is found as the user's shell would find it
        return os.environ.get("PATH", os.defpath)
    return surroundings.search_path(plan.settings)


def check(plan: Plan) -> None:
    program = (plan.settings.command or [""])[0]
    if not shutil.which(program, path=_search_path(plan)):
        found = os.path.exists(program) and os.sep in program
        error = AprocError(f"{program!r} is not executable" if found else f"no program {program!r}")
        error.exit_code = 126 if found else 127
        raise error


def _as_under_honcho(slot: int, floor: int) -> None:
    """Each worker has a port of its own, and a stdin that never ends, which watchers wait on."""
    if os.environ.get("PORT", "").isdecimal():
        os.environ["PORT"] = str(int(os.environ["PORT"]) + slot)
    read, write = os.pipe()
    os.dup2(read, 0)
    # The program keeps the write end open, so its stdin never ends.
    fcntl.fcntl(write, fcntl.F_DUPFD, floor)


def become(plan: Plan, fork: messages.Fork, keep: list[int]) -> NoReturn:
    settings = plan.settings
    command = list((settings.ready_check if KINDS[fork.kind].helper else settings.command) or ())
    if not KINDS[fork.kind].foreground and command[:2] != ["/bin/sh", "-c"]:
        command = [word.replace(BY_SLOT, str(fork.slot)) for word in command]
    if not KINDS[fork.kind].foreground:  # its output is a pipe, which Python would buffer
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ["PATH"] = _search_path(plan)
    if fork.notify:
        os.environ["NOTIFY_SOCKET"] = fork.notify
    floor = _OUT_OF_REACH + len(fork.sockets)
    if settings.is_from_a_procfile and not fork.terminal:
        _as_under_honcho(fork.slot, floor)
    report = fcntl.fcntl(fork.channel, fcntl.F_DUPFD_CLOEXEC, floor)
    sockets = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for fd in fork.sockets]
    kept = [fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for fd in keep]
    for fd in keep:
        os.close(fd)
    for fd in kept[1:]:  # closing the originals dropped the locks
        share_lock(fd, WORKERS)
    for place, fd in enumerate(sockets, _FIRST_SOCKET):
        os.dup2(fd, place)
    if sockets:
        os.environ.update(LISTEN_FDS=str(len(sockets)), LISTEN_PID=str(os.getpid()))
    for number in signals.without_ignored_hangup(
        *signals.HELD_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ
    ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execvp(command[0], command)
    except OSError as error:
        reason = f"cannot run {command[0]!r}: {error.strerror}"
        code = 127 if isinstance(error, FileNotFoundError) else 126
        os.write(report, channel.line(messages.Ending(code, reason)))
        os._exit(code)
