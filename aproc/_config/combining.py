"""How the settings of a group depend on one another.

Everything here reads values that have already been parsed, and changes none of them.
"""

import os
from collections.abc import Mapping
from typing import Any

from aproc._config import values, variables
from aproc._host import system
from aproc.errors import SettingsError

Parsed = Mapping[str, Any]

_NEEDS = {
    "uvicorn": ["asgi", "wsgi"],
    "access_log": ["asgi", "wsgi"],
    "threads": ["wsgi"],
    "timezone": ["cron"],
    "stop_signal": ["command"],
    "scale": ["backlog_probe"],
    "alert": ["backlog_probe"],
    "lock": ["singleton", "cron"],
    "lock_name": ["singleton", "cron"],
}
_EXCLUDES = {
    "asgi": ["wsgi"],
    "command": ["asgi", "wsgi", "max_jobs", "stall_timeout"],
    "cron": [
        *("asgi", "wsgi", "bind", "backlog_probe", "max_jobs", "max_memory", "max_age"),
        *("ready", "ready_check", "restart", "max_restarts", "surge"),
    ],
    "singleton": ["scale"],
}


def fits(key: str, group: Parsed) -> bool:
    """Whether a setting that was given for every group makes sense for this one."""
    needs = ["lock"] if key == "lock_ttl" else _NEEDS.get(key, [])
    if any(group.get(other) and key in excluded for other, excluded in _EXCLUDES.items()):
        return False
    return not needs or any(map(group.get, needs))


def derive(group: Parsed, given: set[str]) -> dict[str, Any]:
    """Check a group, and return the values that follow from it. `given` are the user's own keys."""
    env = environment(group["chdir"], group["env_file"], group["env"])
    _check(group, given)
    command = group["command"]
    default_name = (
        os.path.basename(command[0]) if command else values.Target.of(group["run"]).attribute
    )
    derived = {
        "name": group["name"] or default_name,
        "count": _count(group, given, env),
        "ready_check": _ready_check(group),
        "env": env,
        "_own_env": group["env"],
        "has_own_grace": "grace" in given,
    }
    if command or (group["cron"] and "stall_timeout" not in given):
        derived["stall_timeout"] = None
    if command and not group["bind"] and "surge" not in given:
        # Two copies of an unknown program could fight over a port, a file or a schedule.
        derived["surge"] = 0
    return derived


def environment(directory: str, files: list[str], own: dict[str, str]) -> dict[str, str]:
    """The variables of a group's dotenv files as they are now, and then those of `env`."""
    return variables.from_files(os.path.join(directory, path) for path in files) | own


def _check(group: Parsed, given: set[str]) -> None:
    if bool(group["run"]) == bool(group["command"]):
        raise SettingsError("give either run (module:function) or command (a program)")
    in_use = {key for key in given if group[key]}
    for key, needs in _NEEDS.items():
        if key in in_use and in_use.isdisjoint(needs):
            raise SettingsError(f"{key} needs {' or '.join(needs)}")
    for key, others in _EXCLUDES.items():
        if key in in_use and (clash := [other for other in others if other in in_use]):
            raise SettingsError(f"{key} cannot be combined with {clash[0]}")
    if group["lock_ttl"] < 1:
        raise SettingsError(f"lock_ttl must be at least 1s, not {group['lock_ttl']:g}s")


def _count(group: Parsed, given: set[str], env: dict[str, str]) -> int:
    count: int = group["count"]
    runs_alone = group["singleton"] or group["cron"]
    if runs_alone and "count" in given and count != 1:
        raise SettingsError(f"count must be 1 for a singleton or a cron job, not {count}")
    if group["scale"]:
        low, high = group["scale"]["min"], group["scale"]["max"]
        if low > high:
            raise SettingsError(f"scale has min {low} above max {high}")
        return int(min(max(count or low, low), high))
    if "count" in given:
        return count
    if runs_alone or group["command"]:
        return 1
    concurrency = env.get("WEB_CONCURRENCY") or os.environ.get("WEB_CONCURRENCY")
    if not (concurrency and (group["asgi"] or group["wsgi"])):
        return system.usable_cpus()
    try:
        return int(values.count_or_none(concurrency))
    except ValueError as error:
        raise SettingsError(f"WEB_CONCURRENCY: {concurrency!r:.200} {error}") from None


def _ready_check(group: Parsed) -> str | list[str] | None:
    """A single word that starts with a slash is a URL's path for a web app, and else a program."""
    check: str | list[str] | None = group["ready_check"]
    if not isinstance(check, str) or group["asgi"] or group["wsgi"]:
        return check
    if not check.startswith("/"):
        raise SettingsError("a URL as ready_check needs asgi or wsgi; or give a command")
    return [check]
