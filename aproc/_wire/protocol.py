"""The terms that the master, its templates and their workers agree on.

master to template:  load, fork (with descriptors), lease
template to master:  loaded, failed, forked, fork-failed, stopped, exited
master to worker:    drain, alert
worker to master:    clock, ready, retire, draining, ending, stacks, backlog

A template forks for no master of another version, so a change to these or to the board needs a new
one. But it must still answer an older master's `load`, which a restart after an upgrade sends.
"""

import signal
from enum import StrEnum

# A blocked loop reads no messages, so these go as signals, ones that applications leave alone.
CANCEL = signal.SIGXCPU  # the time is up: cancel everything
STACKS = signal.SIGURG  # send the stacks of threads and tasks, from Python
RAW_STACKS = signal.SIGVTALRM  # write the stacks of threads, from C, even with the GIL held

# Blocked from before a child exists until it has its own handlers.
HELD_SIGNALS = frozenset(
    {CANCEL, STACKS, RAW_STACKS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
)

# Likewise for the master of `once` and of `run`.
ONCE_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
MASTER_SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"] for name in ("TERM", "INT", "QUIT", "HUP", "TTIN", "TTOU", "USR1")
)

# A template's descriptors. The spare ones are where output goes once the master is dead.
CHANNEL_FD, LIFELINE_FD, SPARE_OUT_FD, SPARE_ERR_FD = 3, 4, 5, 6

BACKLOG = 4096  # the length of a listener's queue

MAIN_ALIAS = "__mp_main__"  # what a host's script is called in a child, as in multiprocessing


class Role(StrEnum):
    WORKER = "worker"  # a slot of a group
    POOL = "pool"  # a slot of a Pool
    PROBE = "probe"  # the helper that measures the backlog
    CRON = "cron"  # one run of a cron group
    ONCE = "once"  # the job of `aproc once`

    @property
    def batch(self) -> bool:
        return self in (Role.CRON, Role.ONCE)


def label(group: str, role: Role, index: int) -> str:
    if role.batch:
        return group
    return f"{group}.probe" if role is Role.PROBE else f"{group}.{index}"


def heeded(*numbers: int) -> list[int]:
    """These signals, less SIGHUP under nohup. Only `aproc once` passes that on to its children."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (under_nohup and number == signal.SIGHUP)]
