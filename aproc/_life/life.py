"""The state of one worker, the events that change it and the actions that follow, as plain values.

`lifecycle.step` is the only code that makes one state from another.
"""

import signal
from enum import Enum, IntEnum, auto
from math import inf
from typing import NamedTuple

from aproc._life.verdicts import Exit
from aproc._wire.kinds import Kind
from aproc._wire.messages import (
    Ending,
    Exited,
    Forked,
    ForkFailed,
    Leaving,
    Milestone,
    PleaseDrain,
    Reached,
    Retire,
    Running,
)


class Phase(IntEnum):
    """Where a worker is in its life."""

    STARTING = auto()
    READY = auto()
    DRAINING = auto()
    EXITED = auto()


class Force(IntEnum):
    """How hard the master has tried to end it."""

    NONE = auto()
    CUT = auto()
    CONDEMNED = auto()
    KILLED = auto()


class Await(Enum):
    """What a worker's deadline is for."""

    READINESS = auto()
    DRAIN = auto()
    OPEN_JOBS = auto()  # a patient drain has outlasted grace
    CANCELLATION = auto()
    WIND_UP = auto()  # its function has ended, unasked
    FORK = auto()  # it is to be killed, but has no process yet


class Deadline(NamedTuple):
    """The one time limit that a worker is under."""

    of: Await
    at: float
    span: float


class Terms(NamedTuple):
    """All that is fixed for the length of a life."""

    kind: Kind
    bar: Milestone  # how far it must get to be ready
    start_timeout: float
    grace: float
    kill_after: float
    ready_hint: str = ""  # what may have kept it from being ready
    stop_signal: int = signal.SIGTERM
    checked: bool = False  # a command must pass before it is ready


class Observed(NamedTuple):
    """An event: what the board and the pipes say now. It comes before each of the others."""

    open_jobs: int = 0
    wait_until: float = 0.0  # how long a patient drain would wait for those
    output_blocked: bool = False


class Life(NamedTuple):
    """The whole state of one worker."""

    terms: Terms
    born: float
    deadline: Deadline | None
    phase: Phase = Phase.STARTING
    force: Force = Force.NONE
    forked: bool = False
    orphaned: bool = False  # its template is dead, so no status will come
    seen: Observed = Observed()
    reached: Milestone = Milestone.NONE
    of_age_at: float = inf  # when it will have run for READY_AGE
    of_age: bool = False
    checking: bool = False  # only that command is left
    vanished: bool = False  # its process has ended; a program's other processes may not have
    status_by: float = inf  # when to stop waiting to hear how it ended
    retiring: str | None = None  # why it wants a successor
    drained: str | None = None  # why it is draining
    unbidden: bool = False  # the drain was not the master's idea
    drained_by: int = 0  # the signal, if it was one from elsewhere
    patient: bool = False
    was_ready: bool = False
    cut_for: str = ""
    verdict: str | None = None  # what the master did to it and why, for the log
    ending: Ending | None = None
    exit: Exit | None = None


class Drain(NamedTuple):
    """An event: ask it to end. A patient drain waits for open jobs, until another drain follows."""

    reason: str
    patient: bool = False
    signal: int | None = None  # in place of its own
    within: tuple[float, float] = (inf, inf)  # limits on its grace and its kill_after
    to_all: bool = False  # the signal goes to its whole process group


class Cut(NamedTuple):
    """An event: cancel all its work now, and kill it if that does not end it."""

    reason: str


class Condemn(NamedTuple):
    """An event: log where it is stuck, and then kill it."""

    reason: str


class Kill(NamedTuple):
    """An event: kill its process group."""

    reason: str


class Notice(Enum):
    """The events that carry nothing."""

    TICK = auto()  # the time that `due` named has come
    VANISHED = auto()  # the kernel says that its process has ended
    TEMPLATE_LOST = auto()
    CHECK_PASSED = auto()


class Change(Enum):
    """An action: tell the worker's owner."""

    SPAWNED = auto()
    READY = auto()
    RETIRING = auto()
    DRAINING = auto()
    EXITED = auto()


class Signal(NamedTuple):
    """An action: signal its process, or its whole process group."""

    number: int
    group: bool = False


class ShowStacks(NamedTuple):
    """An action: log its stacks, and answer with `Kill`."""

    reason: str


class RunCheck(NamedTuple):
    """An action: run `ready_check` until it passes, and answer with `Notice.CHECK_PASSED`."""


class Overstay(NamedTuple):
    """An action: log that a patient drain has outlasted grace."""


class EndLeftovers(NamedTuple):
    """An action: have its template end what a batch has left running."""

    kill_after: float


class KillTemplate(NamedTuple):
    """An action: a template that does not fork is no use."""


Event = (
    (Observed | Drain | Cut | Condemn | Kill | Notice)  # from the master
    | (Forked | ForkFailed | Exited)  # from its template
    | (Running | Reached | Retire | Leaving | Ending)  # from the worker
)
Action = (
    Change | Signal | PleaseDrain | ShowStacks | RunCheck | Overstay | EndLeftovers | KillTemplate
)
