"""The kinds of worker, as a table. Other code asks a kind for a trait, never for its name."""

from enum import Enum, auto
from typing import NamedTuple

from aproc._config.settings import GroupSettings


class Ready(Enum):
    """What makes a worker ready."""

    AT_FORK = auto()
    BY_AGE = auto()  # by announcing it, or by running for a second
    BY_WORD = auto()  # only by announcing it


class OnStop(Enum):
    """What a drain does to the user's code, short of its deadline."""

    FINISH_TURN = auto()  # cancel it between two turns, unless it watches for the drain itself
    LET_FINISH = auto()  # do nothing, since the whole run is one job
    INTERRUPT = auto()  # cancel it at once, as Ctrl+C does to a script
    HANG_UP = auto()  # do nothing, since its pool ends it by closing its socket


class Kind(NamedTuple):
    """How one sort of worker is started, judged and ended."""

    name: str
    runner: str  # a module of aproc._child.runners
    ready: Ready
    on_stop: OnStop = OnStop.FINISH_TURN
    label: str = "{group}.{index}"
    batch: bool = False  # it runs to an end, and its exit code is its outcome
    foreground: bool = False  # it stands in for a command that the user typed
    # a call may kill it or use it up, so its end is no sign of a crash loop
    expendable: bool = False
    helper: bool = False  # it works for aproc: it gets no listeners, and no count includes it

    @property
    def program(self) -> bool:
        """Whether it is another program, which has no channel to the master."""
        return self.runner == "program"

    @property
    def is_a_users_batch(self) -> bool:
        """Whether the processes that it leaves behind may be a part of its work."""
        return self.batch and not self.helper


FUNCTION = Kind("function", "function", Ready.BY_AGE)
ASGI = Kind("asgi", "asgi", Ready.BY_WORD)
WSGI = Kind("wsgi", "wsgi", Ready.BY_WORD)
PROGRAM = Kind("program", "program", Ready.BY_AGE)
POOL = Kind("pool", "pool", Ready.BY_WORD, OnStop.HANG_UP, expendable=True)
PROBE = Kind("probe", "probe", Ready.BY_WORD, label="{group}.probe", helper=True)
TRIAL = Kind("trial", "trial", Ready.BY_WORD, OnStop.INTERRUPT, "{group}.trial", True, helper=True)
CRON = Kind("cron", "batch", Ready.AT_FORK, OnStop.LET_FINISH, "{group}", batch=True)
CRON_PROGRAM = CRON._replace(name="cron program", runner="program")
ONCE = CRON._replace(name="once", on_stop=OnStop.INTERRUPT, foreground=True)
ONCE_PROGRAM = ONCE._replace(name="once program", runner="program")
RELEASE = CRON_PROGRAM._replace(name="release")
CHECK = CRON_PROGRAM._replace(
    name="check", on_stop=OnStop.INTERRUPT, label="{group}.check", helper=True
)

KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}


def kind_of(settings: GroupSettings) -> Kind:
    """The kind that a group's settings ask for."""
    if settings.cron:
        return CRON_PROGRAM if settings.command else CRON
    if settings.asgi or settings.wsgi:
        return ASGI if settings.asgi else WSGI
    return PROGRAM if settings.command else FUNCTION
