"""The commands and their options, as data that both readers of a command line share."""

from collections.abc import Iterable
from typing import NamedTuple

from aproc._config.base import Given as Given
from aproc._config.base import Settings
from aproc._config.base import flag as flag
from aproc._config.settings import GroupSettings, MasterSettings


class Option(NamedTuple):
    """One flag."""

    key: str
    metavar: str  # as in Setting
    help: str
    panel: str = "Options"
    short: str = ""

    @property
    def flag(self) -> str:
        return flag(self.key)


class Command(NamedTuple):
    """One subcommand."""

    module: str  # in this package; it has a function of the command's name
    help: str
    options: list[Option]
    argument: tuple[str, str] | None = None  # how the words that are not options are shown


def _settings(kind: type[Settings], panel: str, keys: Iterable[str]) -> list[Option]:
    options = []
    for key in keys:
        default, _, metavar, text = kind.fields[key]
        if metavar and default:
            text += f" Default: {default:g}s." if metavar == "TIME" else f" Default: {default}."
        options.append(
            Option(key, metavar, text, panel, {"count": "-n", "bind": "-b"}.get(key, ""))
        )
    return options


_PANELS = {
    "Workers": "count command preload loop env env_file chdir user",
    "Serving": "bind reuse_port asgi wsgi threads access_log uvicorn",
    "Starting and reloading": "ready ready_check start_timeout surge on_reload",
    "Draining": "stop_signal grace kill_after",
    "Restarting": "restart max_restarts restart_window max_backoff",
    "Limits": "job_timeout stall_timeout max_jobs max_memory max_age",
    "Backlog": "backlog_probe scale alert",
    "Batches and singletons": "cron timezone singleton lock lock_name lock_ttl",
}
_CONFIG = Option("config", "FILE", "Default: aproc.toml, pyproject.toml or Procfile.", short="-c")
_RUN = [
    _CONFIG,
    Option("group", "NAME", "The group's name. Default: the function's.", "Workers"),
    *(o for panel, keys in _PANELS.items() for o in _settings(GroupSettings, panel, keys.split())),
    *_settings(MasterSettings, "Master", MasterSettings.fields),
]
ONCE_SETTINGS = [
    "lock",
    "lock_ttl",
    "grace",
    "kill_after",
    "env",
    "env_file",
    "chdir",
    "user",
    "loop",
]
_ONCE = [
    Option("timeout", "TIME", "Cancel the job after this long, and exit 124."),
    Option("wait", "", "If it is running, wait for it to end and then run."),
    Option("quiet", "", "Log nothing unless the job fails.", short="-q"),
    Option("name", "NAME", "Name the guard. Default: by directory, target and arguments."),
    Option("pidfile", "PATH", "Use this PID file as the guard."),
    *_settings(GroupSettings, "Options", ONCE_SETTINGS),
    *_settings(MasterSettings, "Options", ["log_format"]),
]
_INSTANCE = [
    Option("name", "NAME", "The instance. Default: the one started from this directory."),
    Option("pidfile", "PATH", "The instance, by its PID file."),
]
_OF_A_GROUP = [
    _CONFIG,
    Option(
        "group", "NAME", "The group whose settings to use. Default: what they share.", short="-g"
    ),
]
_ONLY = Option("only", "GROUPS...", "Start only these, and what they are after.", "Master")
_JSON = Option("json", "", "Print JSON.")
_GROUPS = ("GROUP", "Only these groups.")
_TARGET = ("TARGET", "module:function or path.py:function. Leave it out to use a config file.")

COMMANDS = {
    "run": Command("run", "Run workers until they are done or stopped.", [*_RUN, _ONLY], _TARGET),
    "once": Command(
        "once",
        "Run one batch, unless it is already running.",
        _ONCE,
        ("JOB", "module:function and its arguments, or -- and then a program and its."),
    ),
    "check": Command(
        "check", "Validate settings and import targets; start nothing.", _RUN, _TARGET
    ),
    "profile": Command(
        "profile", "Measure the app's import, and suggest what to preload.", _RUN, _TARGET
    ),
    "status": Command("report", "Show the workers.", [*_INSTANCE, _JSON], _GROUPS),
    "top": Command(
        "top",
        "Show the workers, live.",
        [*_INSTANCE, Option("interval", "TIME", "Between updates. Default: 1s.")],
    ),
    "list": Command("report", "List this user's instances.", [_JSON]),
    "stop": Command(
        "operate",
        "Drain the workers and end the master, or stop only these groups.",
        [*_INSTANCE, Option("force", "", "Kill the workers instead.")],
        _GROUPS,
    ),
    "start": Command("operate", "Start groups that were stopped.", _INSTANCE, _GROUPS),
    "reload": Command(
        "operate", "Move to the code and config on disk, or stay.", _INSTANCE, _GROUPS
    ),
    "restart": Command("operate", "Replace the workers, and the master too.", _INSTANCE, _GROUPS),
    "trigger": Command(
        "operate", "Run a cron group now, and wait.", _INSTANCE, ("GROUP", "Its name.")
    ),
    "logs": Command(
        "logs",
        "Show recent output.",
        [
            *_INSTANCE,
            Option("follow", "", "Go on showing it as it comes.", short="-f"),
            Option("lines", "N", "How many to begin with. Default: 50.", short="-n"),
        ],
        ("GROUP", "Only this group's."),
    ),
    "events": Command(
        "events",
        "Show what has happened, even if nothing is running now.",
        [
            *_INSTANCE,
            _CONFIG,
            Option("since", "TIME", "Only the last so long, such as 12h."),
            Option("follow", "", "Go on showing events as they come.", short="-f"),
            _JSON,
        ],
        _GROUPS,
    ),
    "scale": Command(
        "operate",
        "Change the number of workers.",
        [*_INSTANCE, Option("group", "NAME", "Which group, if there are several.", short="-g")],
        ("N", "The new count, or +N or -N."),
    ),
    "health": Command(
        "report",
        "Exit 0 if every group is ready, for a probe.",
        [*_INSTANCE, Option("live", "", "Only check that the master answers.")],
    ),
    "dump": Command("report", "Print every worker's thread and task stacks.", _INSTANCE, _GROUPS),
    "exec": Command(
        "execute",
        "Run a command with a group's variables, directory and user.",
        _OF_A_GROUP,
        ("COMMAND", "Put -- before it, if it has options of its own."),
    ),
    "queue": Command(
        "queue",
        "Show a queue's backlog and dead letters, or replay or purge those.",
        [*_OF_A_GROUP, _JSON],
        ("QUEUE", "module:name, and then nothing, or dead, or replay [ID...], or purge [ID...]."),
    ),
}
