"""Judging how a worker ended, and saying it in words. No I/O."""

import signal
from typing import NamedTuple

from aproc._text import plural, redact
from aproc._wire.messages import Ending

IN_THE_FOREGROUND = (
    "A program can be supervised only in the foreground; see if it has an option such as"
    " nginx's `daemon off`"
)


class Exit(NamedTuple):
    """How a worker ended."""

    code: int | None  # negative for a signal; None if it is not known
    reason: str  # completes "worker.3 (PID 42) ..."
    failed: bool
    trace: str = ""
    forced: bool = False  # the master had to cancel or kill it


def cutting_off(jobs: int) -> str:
    return f", cutting off {plural(jobs, 'job')}" if jobs else ""


def describe_code(code: int | None) -> str:
    if code is None:
        return "ended, and its status was lost with its template"
    if code >= 0:
        return f"exited with code {code}"
    if -code == signal.SIGXCPU:
        return "was killed by SIGXCPU: it has used up its limit of CPU time (RLIMIT_CPU)"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def judge(
    code: int | None,
    ending: Ending | None,
    verdict: str | None,
    drained: str | None,
    stop_signal: int | None,
    open_jobs: int,
) -> Exit:
    """Decide whether a worker has failed, and put the reason into words.

    What the master did to it counts first, then what the worker itself reported, and last its exit
    code.

    `stop_signal` is given only for a program. To die of that signal in a drain is no failure.
    """
    if code is None and ending and not verdict:
        code = ending.code
    _, reason, trace, place = (ending or Ending(0))[:4]
    if verdict:
        first = f"failed: {redact(reason)}; it then " if reason else ""
        last = f"; it was at {place}" if place else ""
        return Exit(code, first + verdict + last, True, trace, True)
    if reason:
        return Exit(code, f"failed: {redact(reason)}", True, trace)
    obeyed = stop_signal and code in (-stop_signal, 128 + stop_signal, None)
    if drained and (code == 0 or obeyed):
        how = f"was cancelled at {place}" if place else "stopped"
        return Exit(code, how if drained == "stop" else f"{how} ({drained})", False)
    if code == 0:
        return Exit(0, "finished", False)
    return Exit(code, describe_code(code) + cutting_off(open_jobs), True)
