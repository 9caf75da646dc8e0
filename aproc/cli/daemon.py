"""Where a master's output goes, and who is told whether it started."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from aproc._host import system
from aproc.errors import AprocError

Outcome = Callable[[AprocError | None], None]


def open_log(path: str) -> None:
    """Make the file our stdout and stderr. dup2 is atomic, so reopening loses no line."""
    fd = _open(path)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def try_log(path: str) -> None:
    os.close(_open(path, os.O_NONBLOCK))  # it may be a FIFO that nobody reads


def _open(path: str, flags: int = 0) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | flags, 0o640)
    except OSError as error:
        raise AprocError(f"cannot open the log file {path}: {error.strerror}") from None


def report_to(fd: int, encode: Callable[[AprocError | None], str]) -> Outcome:
    """Write the first outcome to a descriptor, and close it."""
    unused = [fd]

    def report(error: AprocError | None) -> None:
        if unused:
            with suppress(OSError), open(unused.pop(), "w", errors="backslashreplace") as file:
                file.write(encode(error))

    return report


def detach(name: str, log_file: str) -> Outcome:
    """Go to the background. This returns only in the new process, which has its own session.

    The original process waits for the outcome of the start, and then exits with that.
    """
    read, write = os.pipe()
    if not (pid := os.fork()):
        os.close(read)
        os.setsid()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        return report_to(write, lambda error: json.dumps(error and [str(error), error.exit_code]))
    os.close(write)
    system.set_title(f"starting {name}")  # the command line may hold a password
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(pid, signal.SIGTERM))
    with open(read) as pipe:
        report = pipe.read()
    if report == "null":
        print(f"{name} is running as PID {pid}; its log is {log_file}", flush=True)
        os._exit(0)
    os.waitpid(pid, 0)  # so that nothing is left when we return
    message, code = json.loads(report) if report else (f"it ended early; see {log_file}", 1)
    error = AprocError(message)
    error.exit_code = code
    raise error
