"""Starting a template's interpreter.

This module does without asyncio, so that the command can start its templates first and do its own
imports while they do theirs.
"""

import fcntl
import os
import signal
import site
import socket
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple

import aproc
from aproc._config.settings import GroupSettings
from aproc._host.launcher import interpreter_flags, own_interpreter
from aproc._wire import messages, signals

# `libraries` is for a launcher that adds its own folder of packages, as a zipapp's does. `home` is
# for a host that found aproc by editing its own sys.path. The spaces make room for the longest
# process title. Our imports make no garbage, so `main` collects only after them.
_BOOT = (
    "import gc, sys; gc.disable();"
    " [sys.path.insert(*each) for each in {libraries!r} if each[1] not in sys.path];"
    " sys.path.append({home!r});"
    " from aproc._child.template import main; sys.path.pop(); main({warm})" + " " * 40
)


class Boot(NamedTuple):
    """All that is fixed when a template's interpreter starts."""

    python: str
    environment: dict[str, str]
    # It will fork Python workers, so it imports their modules at once.
    warm: bool

    @classmethod
    def of(cls, settings: GroupSettings, python: str) -> "Boot":
        warm = bool(settings.targets)
        # The lock's URL may hold a password, which is not for another user.
        kept = {k: v for k, v in os.environ.items() if not (settings.user and k == "APROC_LOCK")}
        return cls(python, kept | settings.env, warm)

    @property
    def key(self) -> object:
        return self.python, frozenset(self.environment.items()), self.warm


class Spawned(NamedTuple):
    """A template that has been started, and not yet told anything."""

    pid: int
    sock: socket.socket
    lifeline: int
    output: list[int]


def output_pipes() -> int:
    """One pipe keeps the order of stdout and stderr, and is enough if they end in one place."""
    return 1 if os.path.sameopenfile(1, 2) else 2


def open_to_all(pipe: int) -> None:
    """Let a worker of another user open this pipe as /dev/stdout. No other process can reach it."""
    with suppress(OSError):
        os.fchmod(pipe, 0o622)


def _libraries() -> list[tuple[int, str]]:
    """The folders of packages that this process has added to `sys.path`, each with its place."""
    usual = {*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    return [
        (place, entry)
        for place, entry in enumerate(map(str, sys.path[1:]))
        if os.path.basename(entry) == "site-packages" and entry not in usual
    ]


def spawn_template(boot: Boot, pipes: int) -> Spawned:
    """With no pipes, the template and its workers use the caller's own three streams."""
    with ExitStack() as theirs, ExitStack() as ours:

        def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
            read, write = os.pipe()
            reader.callback(os.close, read)
            writer.callback(os.close, write)
            return read, write

        sock, far_end = socket.socketpair()
        ours.enter_context(sock)
        theirs.enter_context(far_end)
        lifeline, hold = pipe(theirs, ours)
        output = [pipe(ours, theirs) for _ in range(pipes)]
        for _, write in output:
            open_to_all(write)
        places = {
            messages.CHANNEL_FD: far_end.fileno(),
            messages.LIFELINE_FD: lifeline,
            messages.LAST_OUT_FD: 1,
            messages.LAST_ERR_FD: 2,
        }
        actions: list[tuple[int | str, ...]] = []
        if output:
            places |= {1: output[0][1], 2: output[-1][1]}
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        for place, fd in places.items():
            # Each descriptor is first copied above the target numbers, or one move could overwrite
            # the source of another.
            high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, messages.LAST_ERR_FD + 1)
            theirs.callback(os.close, high)
            actions.append((os.POSIX_SPAWN_DUP2, high, place))
        home = os.path.dirname(os.path.dirname(aproc.__file__))
        libraries = _libraries() if boot.python == own_interpreter() else []
        script = _BOOT.format(libraries=libraries, home=home, warm=boot.warm)
        hangup = [signal.SIGHUP] if pipes else []  # a batch under nohup keeps ignoring it
        pid = os.posix_spawn(
            boot.python,
            [boot.python, *interpreter_flags(), "-P", "-c", script],
            boot.environment,
            file_actions=actions,
            setpgroup=0,  # Ctrl+C is for the master alone
            setsigmask=signals.HELD_SIGNALS,
            setsigdef=(signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU, *hangup),
        )
        ours.pop_all()
        return Spawned(pid, sock, hold, [read for read, _ in output])
