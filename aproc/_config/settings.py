"""The one definition of each setting, which serves its flag, variable, TOML key and keyword.

A Settings object is valid once built, never changes, and holds only JSON data. So it can be sent to
a template.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from aproc._config import access_format, combining, values
from aproc._config.base import Settings, setting
from aproc._config.values import (
    boolean,
    choice,
    duration,
    integer,
    optional,
    positive_duration,
    text,
)
from aproc.errors import SettingsError


def _preload(value: Any) -> bool | list[str]:
    if isinstance(value, list | tuple) and not value:
        return False
    # Version 0.2 stored "auto", and `status` shows "none".
    if str(value).strip().lower() in ("auto", "none"):
        return False
    with suppress(ValueError):
        return boolean(value)
    modules: list[str] = values.several(lambda name: str(name).strip())(value)
    if not all(part.isidentifier() for module in modules for part in module.split(".")):
        raise ValueError("must be true, false or a list of modules, like fastapi,sqlalchemy.orm")
    return modules


def _job_limit(value: Any) -> int | None:
    return optional(integer(0))(value) or None  # as in gunicorn, 0 is no limit


def _cron(value: Any) -> str:
    from aproc._config.schedule import check_expression

    return check_expression(text(value))


def _timezone(value: Any) -> str:
    from aproc._config.schedule import check_zone

    return check_zone(text(value).strip())


def _user(value: Any) -> str:
    from aproc._host.accounts import look_up

    look_up(text(str(value)))
    return str(value)


_limit = optional(positive_duration)
_scale = values.table(
    {"min": values.count, "max": values.count, "per_worker": integer(1), "down_after": duration},
    {"min": 1, "down_after": 30.0},
)
_alert = values.table(
    {"above": integer(0), "for": duration, "call": optional(values.target)},
    {"for": 60.0, "call": None},
)


class GroupSettings(Settings):
    """What a group runs, and how."""

    name: str = setting("", values.name, "NAME", "The group's name.")
    run: str | None = setting(None, values.target, "TARGET", "The worker, as module:function.")
    command: list[str] | None = setting(
        None, values.command, "PROGRAM", "A program to run instead of a Python function."
    )
    count: int = setting(
        None, values.count_or_none, "N", "How many workers. Default: the CPUs, or 1 for a program."
    )
    asgi: bool = setting(False, boolean, "", "The target is an ASGI app; serve it with uvicorn.")
    wsgi: bool = setting(False, boolean, "", "The target is a WSGI app, such as Django or Flask.")
    threads: int = setting(1, values.count, "N", "Requests that a WSGI worker runs at a time.")
    access_log: bool | str | None = setting(
        None, access_format.parse, "FORMAT", "Log each request: true, false, or a format."
    )
    uvicorn: dict[str, Any] = setting(
        {}, values.keywords, "KEY=VALUE...", "An option for uvicorn, such as root_path=/api."
    )
    bind: list[str] = setting(
        [],
        values.addresses,
        "ADDRESS...",
        "Listen on PORT, HOST:PORT, unix:PATH or systemd.",
    )
    reuse_port: bool = setting(False, boolean, "", "Give each worker its own TCP queue.")
    grace: float = setting(20.0, duration, "TIME", "How long a drain waits before it cancels.")
    kill_after: float = setting(
        5.0, positive_duration, "TIME", "How long cancelled work has before the kill."
    )
    start_timeout: float = setting(
        60.0, positive_duration, "TIME", "How long an import, or becoming ready, may take."
    )
    ready: str = setting(
        "auto", choice("auto", "explicit"), "MODE", "explicit: only ctx.ready() makes it ready."
    )
    surge: int | None = setting(
        None, values.count_or_none, "N", "Extra workers in a reload; 0 stops the old one first."
    )
    ready_check: str | list[str] | None = setting(
        None, optional(values.check), "CHECK", "A path or a command that a new worker must pass."
    )
    stop_signal: str = setting("TERM", values.signal_name, "SIGNAL", "What asks a program to end.")
    on_reload: str | None = setting(
        None, choice("replace", "keep"), "MODE", "keep: a reload leaves it unless it has changed."
    )
    job_timeout: float | None = setting(None, _limit, "TIME", "The time limit of each job.")
    stall_timeout: float | None = setting(
        30.0, _limit, "TIME", "Replace a worker whose loop is blocked this long, or none."
    )
    max_jobs: int | None = setting(None, _job_limit, "N", "Recycle a worker after this many jobs.")
    max_memory: int | None = setting(
        None, optional(values.size), "SIZE", "Recycle a worker whose own memory passes this."
    )
    max_age: float | None = setting(None, _limit, "TIME", "Recycle a worker at this age.")
    restart: str = setting(
        "on-failure",
        choice("on-failure", "always", "never"),
        "POLICY",
        "on-failure, always or never.",
    )
    max_restarts: int | None = setting(
        None, optional(integer(0)), "N", "Give up after this many restarts in the window."
    )
    restart_window: float = setting(60.0, positive_duration, "TIME", "The window for that count.")
    max_backoff: float = setting(30.0, duration, "TIME", "The longest wait before a restart.")
    preload: bool | list[str] = setting(
        False, _preload, "MODULES", "Import these once, before the fork; true for the whole app."
    )
    loop: str = setting("uvloop", choice("uvloop", "asyncio"), "LOOP", "uvloop or asyncio.")
    singleton: bool = setting(False, boolean, "", "Never run two at once, even in a reload.")
    lock: str | None = setting(
        None, optional(values.redis_url), "URL", "A Redis that makes it exclusive across hosts."
    )
    lock_name: str | None = setting(
        None, values.name, "NAME", "The guard's name. Default: from the target."
    )
    lock_ttl: float = setting(15.0, positive_duration, "TIME", "The length of a Redis lease.")
    cron: str | None = setting(None, _cron, "EXPRESSION", "Run as a batch on this schedule.")
    timezone: str | None = setting(None, _timezone, "ZONE", "The schedule's zone. Default: local.")
    backlog_probe: str | None = setting(
        None, values.target, "TARGET", "A queue, or a function that says how much work is waiting."
    )
    scale: dict[str, Any] | None = setting(
        None, _scale, "RULE", "Follow the backlog: min=2,max=16,per_worker=500."
    )
    alert: dict[str, Any] | None = setting(
        None, _alert, "RULE", "Report a backlog: above=10000,for=1m,call=app:page."
    )
    env: dict[str, str] = setting({}, values.environment, "KEY=VALUE...", "Set a variable.")
    env_file: list[str] = setting(
        [], values.several(text, "\0"), "PATH...", "Read variables from a dotenv file."
    )
    chdir: str = setting("", text, "DIR", "The directory to import from and run in.")
    user: str | None = setting(None, _user, "USER[:GROUP]", "Run as this user.")
    after: list[str] = setting(
        [], values.several(values.name), "GROUP...", "Start once these groups are ready."
    )

    # Another group of its file runs the same target, so each of them needs a guard of its own.
    has_a_twin = False
    # A group of its file runs Python code, so aproc's virtualenv is also the project's.
    is_in_an_app = False
    # Each worker of a Procfile gets a PORT of its own, and a stdin that stays open.
    is_from_a_procfile = False
    # Under --debug a worker may wait at a prompt, so no time limit applies.
    is_debugged = False
    # The user has set `grace`, so it also limits how long a deploy waits for a program.
    has_own_grace = True

    _own_env: dict[str, str]  # as it was given, without what the files add

    @classmethod
    def restore(cls, data: Mapping[str, Any]) -> Self:
        return super().restore({**data, "preload": _preload(data.get("preload", False))})

    @classmethod
    def _completed(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        target = given.get("run")
        with suppress(ValueError):
            if isinstance(target, str) and ":" not in target and boolean(given.get("wsgi")):
                return {**given, "run": f"{target.strip()}:application"}  # as under gunicorn
        return given

    def is_like(self, other: "GroupSettings") -> bool:
        """Whether a reload would change nothing that matters to a program with these settings.

        A dotenv file is usually shared by all groups. So of its variables, only those that the
        command or its `ready_check` names are compared.
        """
        keys = {*self.fields, "has_a_twin", "_own_env"} - {"env"}
        named = re.findall(r"\$\{?(\w+)", str([self.command, self.ready_check]))
        return all(getattr(self, key) == getattr(other, key) for key in keys) and all(
            self.env.get(name) == other.env.get(name) for name in named
        )

    def with_fresh_env(self) -> Self:
        """A copy that has the dotenv files as they are now."""
        return self.replace(env=combining.environment(self.chdir, self.env_file, self._own_env))

    _derive = staticmethod(combining.derive)

    @property
    def targets(self) -> list[str]:
        """Each Python object that the group names."""
        targets = (self.run, self.backlog_probe, self.alert["call"] if self.alert else None)
        return [target for target in targets if target]

    @property
    def job(self) -> str:
        """What this group runs, as the user would type it."""
        if self.run:
            return self.run
        import shlex

        return shlex.join(self.command or ())


def _tcp_address(value: Any) -> str:
    address = values.address(value)
    if address.startswith(("unix:", "systemd")):
        raise ValueError("must be PORT or HOST:PORT")
    return address


class MasterSettings(Settings):
    """What belongs to the instance as a whole."""

    name: str | None = setting(None, values.name, "NAME", "The instance's name.")
    pidfile: str | None = setting(None, text, "PATH", "The instance's PID file.")
    daemon: bool = setting(False, boolean, "", "Go to the background once the workers are ready.")
    watch: bool = setting(False, boolean, "", "Reload when a source file is saved.")
    release: list[str] | None = setting(
        None, optional(values.command), "PROGRAM", "Must exit 0 before a start or a reload."
    )
    log_file: str | None = setting(None, text, "PATH", "Append all output here; USR1 reopens it.")
    log_max_size: int | None = setting(
        None, optional(values.size), "SIZE", "Rotate the log file at this size, keeping five."
    )
    log_labels: bool = setting(False, boolean, "", "Start each line with its time and its worker.")
    notify: list[str] | None = setting(
        None, optional(values.command), "PROGRAM", "Run for each trouble and each recovery."
    )
    debug: bool = setting(False, boolean, "", "One worker, with the terminal, for breakpoint().")
    log_level: str = setting(
        "info",
        choice("debug", "info", "warning", "error"),
        "LEVEL",
        "debug, info, warning or error.",
    )
    log_format: str = setting("text", choice("text", "json"), "FORMAT", "text or json.")
    metrics: str | None = setting(
        None, optional(_tcp_address), "HOST:PORT", "Serve /metrics, /healthz and /readyz here."
    )

    @staticmethod
    def _derive(settings: Mapping[str, Any], given: set[str], /) -> dict[str, Any]:
        if settings["debug"] and (settings["daemon"] or settings["log_file"]):
            raise SettingsError("debug needs the terminal, so it excludes daemon and log_file")
        if settings["log_max_size"] and not (settings["log_file"] or settings["daemon"]):
            raise SettingsError("log_max_size needs log_file or daemon")
        if settings["log_labels"] and settings["log_format"] == "json":
            raise SettingsError("log_labels would spoil the lines of log_format json")
        if settings["pidfile"] and settings["pidfile"] == settings["log_file"]:
            raise SettingsError("pidfile and log_file must be different files")
        return {}
