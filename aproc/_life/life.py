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
    DrainBegun,
    Ending,
    Exited,
    Forked,
    ForkFailed,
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
    """How far the master has gone to end a worker that does not end by itself."""

    NONE = auto()
    CANCELLED = auto()
    DUMPING = auto()
    KILLED = auto()


class Await(Enum):
    """What a worker's deadline is for."""

    READINESS = auto()
    DRAIN = auto()
    OPEN_JOBS = auto()  # a patient drain has passed `grace`, and waits for open jobs
    CANCELLATION = auto()
    PROCESS_EXIT = auto()  # its function has returned, and its process has yet to exit
    FORK = auto()  # it is to be killed, but has no process yet


class Deadline(NamedTuple):
    """The one time limit that a worker is under."""

    of: Await
    at: float
    span: float


class Terms(NamedTuple):
    """The rules and the time limits of one worker. They are set when it is forked."""

    kind: Kind
    required_milestone: Milestone  # how far it must get to be ready
    start_timeout: float
    grace: float
    kill_after: float
    ready_hint: str = ""  # what may have kept it from being ready
    stop_signal: int = signal.SIGTERM
    checked: bool = False  # a command must pass before it is ready


class Observed(NamedTuple):
    """An event: what the worker's row on the board and its output pipes say now.

    This event is fed before each of the others, so that every step sees fresh figures.
    """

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
    orphaned: bool = False  # its template is dead, so nobody can report its exit code
    seen: Observed = Observed()
    reached: Milestone = Milestone.NONE
    old_enough_at: float = inf  # when it will have run for READY_AGE
    is_old_enough: bool = False
    checking: bool = False  # it will be ready as soon as its `ready_check` passes
    vanished: bool = False  # its process has ended; a program's other processes may not have
    status_by: float = inf  # when to stop waiting to hear how it ended
    retiring: str | None = None  # why it wants a successor
    drained: str | None = None  # why it is draining
    drains_unasked: bool = False  # it began to drain by itself, as after a signal from elsewhere
    drained_by: int = 0  # the number of that signal, if there was one
    patient: bool = False
    was_ready: bool = False
    cancel_reason: str = ""
    verdict: str | None = None  # what the master did to it and why, for the log
    ending: Ending | None = None
    exit: Exit | None = None


class Drain(NamedTuple):
    """An event: ask the worker to finish its work and exit.

    A patient drain, as in a deploy, waits for open jobs even past `grace`. A later drain that is
    not patient, as in a stop, ends that wait.
    """

    reason: str
    patient: bool = False
    signal: int | None = None  # to send in place of the group's `stop_signal`
    within: tuple[float, float] = (inf, inf)  # limits on its grace and its kill_after
    to_all: bool = False  # the signal goes to its whole process group


class Cancel(NamedTuple):
    """An event: cancel all its work now, and kill it if that does not end it."""

    reason: str


class DumpAndKill(NamedTuple):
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


class LogLongDrain(NamedTuple):
    """An action: log that a patient drain has passed `grace`, and goes on waiting."""


class EndLeftovers(NamedTuple):
    """An action: have its template end what a batch has left running."""

    kill_after: float


class KillTemplate(NamedTuple):
    """An action: kill the worker's template, which has not answered the request for a fork."""


Event = (
    (Observed | Drain | Cancel | DumpAndKill | Kill | Notice)  # from the master
    | (Forked | ForkFailed | Exited)  # from its template
    | (Running | Reached | Retire | DrainBegun | Ending)  # from the worker
)
Action = (
    Change
    | Signal
    | PleaseDrain
    | ShowStacks
    | RunCheck
    | LogLongDrain
    | EndLeftovers
    | KillTemplate
)
