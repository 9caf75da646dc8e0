"""The signals that aproc gives a meaning to, in each of its processes."""

import signal

from aproc._host import system

# A worker whose event loop is blocked reads no messages, so these three requests are sent as
# signals.
CANCEL = system.UNCLAIMED_SIGNALS[0]  # the time is up: cancel everything
STACKS = system.UNCLAIMED_SIGNALS[1]  # send the stacks of threads and tasks, from Python
RAW_STACKS = system.UNCLAIMED_SIGNALS[2]  # write those of threads from C, even with the GIL held

# Blocked from before a child exists until it has its own handlers.
HELD_SIGNALS = frozenset(
    {CANCEL, STACKS, RAW_STACKS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
)

# The masters of `aproc once` and `aproc run` block these until they have their handlers.
ONCE_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
MASTER_SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"] for name in ("TERM", "INT", "QUIT", "HUP", "TTIN", "TTOU", "USR1")
)


def by_name(name: str) -> int:
    return int(signal.Signals[f"SIG{name}"])


def without_ignored_hangup(*numbers: int) -> list[int]:
    """These signals, less SIGHUP under nohup. Only `aproc once` passes that on to its children."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (under_nohup and number == signal.SIGHUP)]
