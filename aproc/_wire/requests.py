"""What a command asks of a master over its control socket, and the replies.

After an upgrade the command is newer than the master, so all of these cross releases: a field may
be added if it has a default, and none may change its meaning.
"""

from enum import Enum
from typing import Any, NamedTuple


class Status(NamedTuple):
    """Report on every group and worker."""


class Health(NamedTuple):
    """Say whether every group is ready."""


class Dump(NamedTuple):
    """Collect the stacks of the workers of these groups, or of all."""

    groups: list[str] | None = None


class Stop(NamedTuple):
    """Drain and end, or with `force` kill and end."""

    force: bool = False


class Reload(NamedTuple):
    """Move to the code and the config on disk."""


class Restart(NamedTuple):
    """Replace the master too."""


class Scale(NamedTuple):
    """Change a group's count."""

    count: int  # type: ignore[assignment]  # a tuple has a method of this name
    group: str | None = None


class Step(NamedTuple):
    """Change a group's count by this much."""

    change: int
    group: str | None = None


class Verb(Enum):
    """What can be done to some groups of an instance."""

    START = "start"
    STOP = "stop"
    RELOAD = "reload"


class Single(NamedTuple):
    """Stop, start or reload only these groups. A master that does not know this refuses it."""

    verb: Verb
    groups: list[str]
    force: bool = False


class Trigger(NamedTuple):
    """Run a cron group now."""

    group: str


class Logs(NamedTuple):
    """Give recent output: the last `lines` of what has come since an earlier answer's cursor."""

    group: str | None = None
    lines: int = 50
    cursor: float = 0.0


class Accepted(NamedTuple):
    """The request has been read. Its outcome follows."""


class Done(NamedTuple):
    """The request was carried out."""

    result: Any = None


class Error(NamedTuple):
    """The request failed. `code` is for the command to exit with."""

    message: str
    code: int = 1
    is_done: bool = False  # the request was carried out, but work was cut off
    ask_again: bool = False  # the master is restarting, and the new one can carry it out


REQUESTS = (Status, Health, Dump, Stop, Reload, Restart, Scale, Step, Single, Trigger, Logs)
REPLIES = (Accepted, Done, Error)
