"""What aproc tells its users about a running tree, as typed objects."""

from dataclasses import dataclass
from typing import Literal

State = Literal["starting", "ready", "draining", "backoff", "done"]
GroupState = Literal["starting", "running", "stopping", "stopped", "done", "failed"]
EventKind = Literal[
    "spawned", "ready", "draining", "exited", "scaled", "reloaded", "failed", "alert", "dropped"
]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """One process, or a slot that has none (`pid` is None)."""

    pid: int | None
    index: int
    state: State
    generation: int
    restarts: int = 0
    last_exit: str | None = None
    kind: str = "plain"  # how it drains: cooperative, jobs, plain or program
    uptime: float = 0.0
    cpu: float = 0.0  # percent of one core, since the previous status
    cpu_seconds: float = 0.0
    memory: int = 0  # resident bytes
    jobs: int = 0  # finished without error
    running: int = 0
    failed: int = 0
    timed_out: int = 0
    lag: float = 0.0  # seconds by which its loop was, or is, late


@dataclass(frozen=True, slots=True)
class GroupStatus:
    """A group. Its counters include the workers that have gone."""

    name: str
    count: int
    generation: int
    workers: list[WorkerStatus]
    ready: bool
    jobs: int
    failed: int
    timed_out: int
    restarts: int
    addresses: list[str]
    backlog: int | None = None
    standby: str | None = None  # why a singleton is not running here
    next_run: float | None = None  # this and the rest are for cron groups
    last_outcome: str | None = None
    skipped: int = 0
    state: GroupState = "running"


@dataclass(frozen=True, slots=True)
class Status:
    pid: int
    state: Literal["starting", "running", "reloading", "stopping"]
    ready: bool
    uptime: float
    groups: list[GroupStatus]


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    time: float
    group: str
    detail: str = ""
    pid: int | None = None
    index: int | None = None


@dataclass(frozen=True, slots=True)
class Alert:
    """The argument of an alert function. `str(alert)` is a line to send."""

    group: str
    firing: bool  # False when the trouble is over
    backlog: int | None  # None while the probe is failing
    message: str

    def __str__(self) -> str:
        return self.message
