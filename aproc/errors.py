"""Every error that aproc reports, each with the exit code that the command gives it."""

import time


class AprocError(Exception):
    """A failure whose message is meant for the user as it stands."""

    exit_code = 1
    is_done = False  # the request was carried out, but work was cut off

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.trace = trace  # from the user's own code, if the cause lies there

    def __str__(self) -> str:
        return f"{self.message}\n{self.trace}".rstrip()


class SettingsError(AprocError, ValueError):
    """A flag, variable, key or keyword is wrong."""

    exit_code = 2


class StartError(AprocError):
    """Workers could not be started, or a reload failed."""


class Restarting(AprocError):
    """The master is handing over to its successor, which will take the request instead."""


class NotRunning(AprocError):
    """No master answers to that name, PID file or directory."""

    exit_code = 3
    others = False  # other instances are running, so the name or the directory may be wrong


class AlreadyRunning(AprocError):
    """Another process holds the lock. `pid` is 0 if it is not visible from here."""

    exit_code = 75

    is_orphan = False  # the holder is a worker whose master is dead, and is still draining

    def __init__(self, message: str, pid: int = 0) -> None:
        super().__init__(message)
        self.pid = pid

    @classmethod
    def of(cls, what: str, pid: int, since: float | None, host: str = "") -> "AlreadyRunning":
        """The error for a holder, saying as much of it as is known."""
        text = f"{what} is already running"
        if pid:
            text += f" as PID {pid}"
        if host:
            text += f" on {host}"
        if since:
            text += time.strftime(" since %Y-%m-%d %H:%M:%S", time.localtime(since))
        return cls(text, pid)


class CallTimeout(AprocError, TimeoutError):
    """A pool call ran past its timeout and was stopped."""


class WorkerDied(AprocError):
    """The process that was running a pool call ended before it answered."""


class PoolFull(AprocError):
    """`max_queue` calls are already waiting."""


class Retry(Exception):
    """Raise it in a queue's handler to have the item again later. It counts as no failure.

    `after` is seconds or a duration such as "30s"; by default the queue's `retry_delay`.
    """

    def __init__(self, after: float | str | None = None) -> None:
        from aproc._config.values import duration

        super().__init__(after)
        try:
            self.after = None if after is None else duration(after)
        except ValueError as error:
            raise ValueError(f"Retry's after: {after!r} {error}") from None


class Reject(Exception):
    """Raise it in a queue's handler to send the item straight to the dead letters."""
