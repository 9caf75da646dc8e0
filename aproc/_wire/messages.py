"""All that a master, its templates and their workers say to each other.

A master and a template of different versions can work together if their `PROTOCOL` is the same. The
few messages that are also understood across protocols say so, and may only gain fields that have
defaults.

A worker is named by an id that its master never uses again. So a late message about a worker that
has gone cannot be taken for one about another, even if that has the same row on the board.
"""

from enum import Enum, IntEnum, auto
from math import inf
from typing import Any, NamedTuple

from aproc._wire.channel import Fd

# Raise this whenever a message, the board or the handover of a restart changes its shape or its
# meaning. A test notices a change of shape. Version 0.2 had no number, and counts as 1.
PROTOCOL = 2

UPGRADED = "aproc itself has been upgraded; use `aproc restart`"

MAIN_ALIAS = "__mp_main__"  # what a host's script is called in a child, as in multiprocessing

BACKLOG = 4096  # the length of a listener's queue

# Where a template finds its descriptors. Output goes to the last two once the master is dead.
CHANNEL_FD, LIFELINE_FD, LAST_OUT_FD, LAST_ERR_FD = 3, 4, 5, 6


class Milestone(IntEnum):
    """How far a worker has got. A successor is ready only when it has got as far."""

    NONE = 0
    WORKING = 1  # it has looked at `stopping`, or is in its loop
    ANNOUNCED = 2  # it has said that it is ready, serves, or has fetched


class Depth(Enum):
    """How far a trial goes. At any depth, only the imports of a cron job's module are run."""

    COMPILE = auto()  # for a deploy: find and compile each target's module
    IMPORT = auto()  # for `aproc check`: import the app
    PROFILE = auto()  # for `aproc profile`: import the app, and measure that


class LogStyle(NamedTuple):
    """How `ctx.log` looks."""

    format: str = "text"
    level: str = "info"
    labelled: bool = False  # the master puts the worker's label before each line itself
    stamped: bool = False  # and the time too


class Caller(NamedTuple):
    """What a worker needs of the Python program that asked for it."""

    args: str | None = None  # a pickle, as Latin-1 text
    path: list[str] | None = None  # its sys.path
    main: dict[str, str] | None = None  # its script's file and package
    argv: list[str] | None = None


# From the master to a template. `Setup` and `Define` each get `Done` or `Failed`.


class Setup(NamedTuple):
    """The first message. A template of another protocol answers it with `Failed`."""

    protocol: int
    board: Fd
    locks: list[Fd]  # the instance's locks, which every descendant holds too
    kind: str  # the first worker's kind; its runner is imported before root is given up
    directory: str  # the real path, which stays the same when a deploy repoints a link
    pwd: str  # the same directory, as the user named it
    user: str | None
    env: dict[str, str]  # the variables that outrank those of the user's account
    descriptor_limit: int | None


class Define(NamedTuple):
    """Keep what it takes to start the workers of one generation."""

    plan: int
    settings: dict[str, Any]
    kind: str
    generation: int
    caller: Caller
    log: LogStyle
    sources: Fd | None = None  # the pinned sources, or an empty file to pin them in
    tls: dict[str, str] | None = None  # the text of uvicorn's files, by its option


class Forget(NamedTuple):
    """No more workers of that generation will be asked for."""

    plan: int


class Fork(NamedTuple):
    """Start a worker. The answer is `Forked` or `ForkFailed`."""

    worker: int
    plan: int
    kind: str
    slot: int
    group_count: int
    row: int
    channel: Fd
    lifeline: Fd
    lifeline_hold: Fd  # the write end, which the template keeps
    output: list[Fd]  # none, one for both streams, or one each
    output_read: list[Fd]  # the read ends, so that the template can take over if the master dies
    guards: list[Fd]
    sockets: list[Fd]  # listeners, or the descriptors that connect it to its pool
    depth: Depth | None = None  # for a trial
    notify: str | None = None  # for a program: its NOTIFY_SOCKET
    terminal: bool = False  # whether it may read the master's terminal

    @property
    def for_worker(self) -> list[int]:
        return [self.channel, self.lifeline, *self.output, *self.sockets]

    @property
    def for_template(self) -> list[int]:
        return [self.lifeline_hold, *self.output_read, *self.guards]


class Deadlines(NamedTuple):
    """When to cancel and to kill a worker that holds a lease, unless later ones come first."""

    worker: int
    cancel_at: float
    kill_at: float


class Detach(NamedTuple):
    """The master is about to become a version of aproc that cannot supervise these workers.

    A template then takes over its workers' output, and answers `Done`. A worker stops reading its
    channel, so that it does not take the end of that for the master's death.
    """


class Dismiss(NamedTuple):
    """Drain this worker within these limits. This message is understood across protocols."""

    worker: int
    patient: bool = False
    grace: float = inf
    kill_after: float = inf


# From a template to the master.


class Done(NamedTuple):
    """The request was carried out."""

    # The preloaded modules whose import left something that a fork cannot use, and what that is.
    leftovers: dict[str, str] | None = None
    outdated: str | None = None  # why this template cannot take the generation after all


class Failed(NamedTuple):
    """The request has failed. This message is understood across protocols."""

    reason: str
    trace: str = ""
    code: int = 1


class Forked(NamedTuple):
    """The worker has a process."""

    worker: int
    pid: int


class ForkFailed(NamedTuple):
    """The worker's process could not be made."""

    worker: int
    reason: str


class Suspended(NamedTuple):
    """A signal has stopped the worker, as Ctrl+Z does."""

    worker: int
    signal: int


class Exited(NamedTuple):
    """The worker and its process group have ended. This message is understood across protocols."""

    worker: int
    code: int
    forced: bool = False  # the template had to cancel or kill it
    left_some: bool = False  # it left processes running, which the template had to end
    # it is a program that exited with 0 unasked, and left processes running
    is_a_daemon: bool = False


# From the master to a worker.


class PleaseDrain(NamedTuple):
    """Finish what is in hand, and end. A patient drain waits for that however long it takes."""

    patient: bool = False


class KeepWorking(NamedTuple):
    """It cannot be replaced for now, so it should go on working past max_jobs."""


class SendAlert(NamedTuple):
    """For the probe: call the alert function."""

    group: str
    firing: bool
    backlog: int | None
    message: str


# From a worker to the master.


class Running(NamedTuple):
    """The user's function has begun, and has taken its listeners if it has any."""


class Reached(NamedTuple):
    """It has got this far."""

    milestone: Milestone


class Retire(NamedTuple):
    """Replace me, and then drain me."""

    reason: str


class Trouble(NamedTuple):
    """Why it cannot do its work for now, or None once it can again."""

    reason: str | None


class DrainBegun(NamedTuple):
    """It has begun to drain, whether or not the master asked."""

    reason: str
    signal: int = 0  # the signal that began the drain, if one did


class Waiting(NamedTuple):
    """What its drain is waiting for. It says so twice a second."""

    place: str | None = None
    takes_work: bool = False  # a loop of it has lately begun another turn
    overstays: bool = False  # a loop of it has begun a turn even after `grace`


class Ending(NamedTuple):
    """The user's function is over; threads and exit hooks may follow."""

    code: int
    reason: str = ""
    trace: str = ""
    cancelled_at: str | None = None
    in_import: bool = False  # it ended while it imported the app


class Stacks(NamedTuple):
    """Where its threads and tasks are."""

    text: str


class Backlog(NamedTuple):
    """From the probe: a reading, or why there is none."""

    size: int | None = None
    error: str = ""


class LoopList(NamedTuple):
    """From a trial: a sentence about each loop of a worker that never looks at `ctx`."""

    lines: list[str]


class Profile(NamedTuple):
    """From a trial: what the app's import costs. Each cost is in seconds and in bytes."""

    packages: dict[str, list[float]]  # the cost of each top-level package
    leftovers: dict[str, str]  # by module: what a fork would share or lose
    variables: list[str]  # those that the project set or changed before it imported a library
    preload: list[str]  # the modules that a template could import
    preloaded: list[float]  # the cost of those


TO_TEMPLATE = (Setup, Define, Forget, Fork, Deadlines, Detach, Dismiss)
FROM_TEMPLATE = (Done, Failed, Forked, ForkFailed, Suspended, Exited)
TO_WORKER = (PleaseDrain, KeepWorking, SendAlert, Detach)
FROM_WORKER = (
    *(Running, Reached, Retire, Trouble, DrainBegun, Waiting, Ending),
    *(Stacks, Backlog, LoopList, Profile),
)
