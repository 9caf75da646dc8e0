"""What aproc tells its users about a running tree, as typed objects."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["starting", "ready", "draining", "backoff", "done"]
GroupState = Literal["starting", "running", "stopping", "stopped", "done", "failed"]
Preload = Literal["libraries", "app", "none"]
EventKind = Literal[
    "spawned", "ready", "draining", "exited", "scaled", "reloaded", "failed", "alert", "dropped"
]


@dataclass(frozen=True, slots=True)
class PastEvent:
    """A trouble or a cron run, as a status remembers it."""

    kind: str
    """As in the journal, such as `crash_loop` or `cron_succeeded`."""
    time: float
    """Unix time."""
    message: str
    duration: float | None = None
    """The seconds that a cron run took."""
    is_open: bool = False
    """Whether that trouble is still going on."""


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """One process, or a slot that has none."""

    pid: int | None
    """None for a slot that has no process now."""
    index: int
    """Its slot, from 0."""
    state: State
    generation: int
    """The version of the code that it runs."""
    restarts: int = 0
    """How often its slot has been filled again after a worker ended unasked."""
    last_exit: str | None = None
    """How the last of those ended."""
    kind: str = "plain"
    """How it drains: cooperative, plain or program."""
    uptime: float = 0.0
    cpu: float = 0.0
    """Percent of one core, since the previous status."""
    cpu_seconds: float = 0.0
    memory: int = 0
    """Resident bytes."""
    jobs: int = 0
    """Jobs that finished without error."""
    running: int = 0
    """Jobs that are open now."""
    failed: int = 0
    timed_out: int = 0
    lag: float = 0.0
    """Seconds by which its loop was, or is, late."""
    draining_for: float = 0.0
    """Seconds since its drain began."""
    waiting_at: str | None = None
    """The file, line and function that its drain is waiting for."""
    takes_work: bool = False
    """It is draining, but a loop of it has had to begin another turn."""
    overstays: bool = False
    """It has done so even after `grace`, so old code is still taking new work."""


@dataclass(frozen=True, slots=True)
class GroupStatus:
    """A group. Its counters include the workers that have gone, so they never fall."""

    name: str
    count: int
    """How many workers it should have."""
    generation: int
    """The version of the code, from 1. Each reload adds one."""
    workers: list[WorkerStatus]
    ready: bool
    """Whether it is doing what is wanted of it."""
    jobs: int
    """Jobs that finished without error."""
    failed: int
    timed_out: int
    restarts: int
    addresses: list[str]
    """Where it listens, with the real port if `bind` was 0."""
    backlog: int | None = None
    """The last reading of `backlog_probe`; None if there is none, or it is failing."""
    standby: str | None = None
    """Why a singleton is not running here."""
    next_run: float | None = None
    """For a cron group: the Unix time of its next tick."""
    last_outcome: str | None = None
    """For a cron group: how its last run ended."""
    skipped: int = 0
    """For a cron group: the ticks that did not run."""
    state: GroupState = "running"
    """What it is actually doing."""
    preload: Preload = "none"
    """What its workers find already imported."""
    dead: int = 0
    """Items that its workers have sent to the dead letters."""
    trouble: str | None = None
    """Why it cannot do its work, as when its queue or its lock is out of reach."""
    durations: list[int] = field(default_factory=list)
    """A histogram of how long its jobs took. docs/reference.md has the bounds."""
    job_seconds: float = 0.0
    """The sum of those times."""
    next_run_local: str | None = None
    """For a cron group: `next_run` in words, with its zone."""
    last_run: float | None = None
    """For a cron group: the Unix time at which its last run ended."""
    last_success: float | None = None
    """The same for the last that succeeded."""
    recent_runs: list[PastEvent] = field(default_factory=list)
    """For a cron group: its last five runs, oldest first."""
    last_trouble: PastEvent | None = None
    """The latest trouble of this group, even if it is over."""


@dataclass(frozen=True, slots=True)
class Status:
    """A master and all its groups, at one moment."""

    pid: int
    state: Literal["starting", "running", "reloading", "stopping"]
    ready: bool
    """Whether every group is."""
    uptime: float
    groups: list[GroupStatus]
    dropped_lines: int = 0
    """Lines of output that could not be written, as when the disk is full."""
    last_trouble: PastEvent | None = None
    """The latest trouble of the instance as a whole, such as a refused deploy."""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that has happened to a group or to one of its workers."""

    kind: EventKind
    time: float
    """Unix time."""
    group: str
    detail: str = ""
    """The reason or the outcome, for people to read."""
    pid: int | None = None
    index: int | None = None


@dataclass(frozen=True, slots=True)
class Alert:
    """The argument of an alert function. `str(alert)` is a line to send."""

    group: str
    firing: bool
    """False when the trouble is over."""
    backlog: int | None
    """None while the probe is failing."""
    message: str

    def __str__(self) -> str:
        return self.message
