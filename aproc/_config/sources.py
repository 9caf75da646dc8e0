"""Settings from flags, APROC_* variables and a file, in that order of precedence."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from aproc._config import values
from aproc._config.settings import Given, GroupSettings, MasterSettings, Settings, flag
from aproc._host.claim import job_key
from aproc.errors import SettingsError

FILE_LIMIT = 1 << 20
_DEEPEST = 32  # tomllib takes time by the square of a key's parts
_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_PART}){{{_DEEPEST}}}"
_PER_GROUP = ("name", "run", "command", "after")  # no variable sets these for every group


class Config(NamedTuple):
    """All the settings of one instance."""

    master: MasterSettings
    groups: list[GroupSettings]
    directory: str
    key: str  # with the directory, what makes this the same instance as another
    label: str


def overrides(kind: type[Settings], keys: Iterable[str], given: Given, here: str) -> dict[str, Any]:
    """The values that variables and flags give for these keys."""

    def variable(key: str) -> str:
        return f"APROC_{key.upper()}"

    keys = list(keys)
    inherited = {key: os.environ[variable(key)] for key in keys if os.environ.get(variable(key))}
    flags = {key: given[key] for key in keys if key in given}
    inherited = {key: value for key, value in inherited.items() if key not in flags}
    return _anchored(kind.parse(inherited, variable) | kind.parse(flags, flag), here)


def _anchored(parsed: dict[str, Any], directory: str) -> dict[str, Any]:
    for key in parsed.keys() & {"chdir", "pidfile", "log_file"}:
        parsed[key] = os.path.normpath(os.path.join(directory, os.path.expanduser(parsed[key])))
    if "bind" in parsed:
        parsed["bind"] = [values.anchor(address, directory) for address in parsed["bind"]]
    return parsed


def load(words: list[str], given: Given, here: str) -> Config:
    master = overrides(MasterSettings, MasterSettings.fields, given, here)
    shared = [key for key in GroupSettings.fields if key not in _PER_GROUP]
    common = overrides(GroupSettings, shared, given, here)
    if len(words) > 1:
        raise SettingsError(f"one target at a time, not {' and '.join(words)}; use a config file")
    if not words and "command" not in given:
        if "group" in given:
            raise SettingsError("--group names the group of a target; a file names its own")
        return _from_file(_find(given.get("config"), here), master, common)
    if "config" in given:
        raise SettingsError("give either a target or --config, not both")
    own = {
        "run": next(iter(words), None),
        "command": given.get("command"),
        "name": given.get("group"),
    }
    spelling = {"run": "the target", "command": "--command", "name": "--group"}
    group = GroupSettings(
        **{"chdir": here} | common | GroupSettings.parse(own, spelling.__getitem__)
    )
    label = group.run or group.name
    return Config(MasterSettings(**master), [group], group.chdir, job_key(group), label)


def _find(named: str | None, here: str) -> str:
    if named := named or os.environ.get("APROC_CONFIG"):
        return os.path.normpath(os.path.join(here, os.path.expanduser(named)))
    for name in ("aproc.toml", "pyproject.toml"):
        if os.path.exists(path := os.path.join(here, name)):
            return path
    raise SettingsError(f"give a target, like app:worker, or write an aproc.toml in {here}")


def _read(path: str) -> tuple[dict[str, Any], str]:
    """aproc's table, and what its keys start with in this file."""
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(FILE_LIMIT + 1)
        if len(text) > FILE_LIMIT:
            raise SettingsError("it is larger than 1 MiB")
        if re.search(_DEEP_KEY, text):
            raise SettingsError(f"it has a key of more than {_DEEPEST} parts")
        table = tomllib.loads(text)
    except OSError as error:
        raise SettingsError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError("it is not UTF-8 text; save it as UTF-8") from None
    except SettingsError:
        raise
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"it is not valid TOML: {error}") from None
    tools = table.get("tool")
    if isinstance(tools, dict) and "aproc" in tools:
        return _table(tools["aproc"], "tool.aproc"), "tool.aproc."
    if os.path.basename(path) == "pyproject.toml":
        raise SettingsError("it has no [tool.aproc]; add that, or give a target like app:worker")
    return _table(table, ""), ""


def _table(value: object, where: str, rename: bool = True) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SettingsError(f"{where} must be a table, like [{where}{'' if rename else '.NAME'}]")
    table = {key.replace("-", "_") if rename else key: item for key, item in value.items()}
    if len(table) < len(value):
        raise SettingsError(f"{where or 'it'} has a key twice, once with - and once with _")
    return table


def _from_file(path: str, master: dict[str, Any], common: dict[str, Any]) -> Config:
    directory = os.path.dirname(path)
    try:
        top, prefix = _read(path)
        tables = _table(top.pop("workers", {}), f"{prefix}workers", rename=False)
        for key in top.keys() - MasterSettings.fields.keys():
            if key in GroupSettings.fields:
                raise SettingsError(f"{key} belongs to a group, under [{prefix}workers.NAME]")
            hint = values.nearest(key, [*MasterSettings.fields, "workers"])
            raise SettingsError(f"unknown setting {prefix}{key}{hint}")
        master = _anchored(MasterSettings.parse(top, lambda key: prefix + key), directory) | master
        if not tables:
            raise SettingsError(f"it has no group; add [{prefix}workers.NAME] with run = ...")
        groups = [
            _group(name, table, f"{prefix}workers.{name}", directory, common)
            for name, table in tables.items()
        ]
        _check_together(groups)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    label = os.path.basename(directory) or "aproc"
    return Config(MasterSettings(**master), groups, directory, os.path.basename(path), label)


def _group(
    name: str, table: object, where: str, directory: str, common: dict[str, Any]
) -> GroupSettings:
    given = _table(table, where) | {"name": name}
    for key in given.keys() & MasterSettings.fields.keys() - GroupSettings.fields.keys():
        raise SettingsError(f"{key} belongs to the master; move it out of [{where}], to the top")
    own = _anchored(GroupSettings.parse(given, lambda key: f"{where}.{key}"), directory)
    merged = {"chdir": directory} | own | common
    merged["env"] = own.get("env", {}) | common.get("env", {})
    if (own.get("singleton") or own.get("cron")) and "count" not in own:
        merged.pop("count", None)  # -n is for the groups that can have several
    try:
        return GroupSettings(**merged)
    except SettingsError as error:
        raise SettingsError(f"{where}: {error}") from None


def _check_together(groups: list[GroupSettings]) -> None:
    from graphlib import CycleError, TopologicalSorter

    order = {group.name: group.after for group in groups}
    if len(order) < len(groups):
        raise SettingsError("two groups have names that differ only in spaces")
    owners: dict[str, str] = {}
    for group in groups:
        for other in group.after:
            if other not in order:
                hint = values.nearest(other, order)
                raise SettingsError(f"{group.name} is after {other!r}, which is no group{hint}")
        for address in group.bind:
            if owners.setdefault(address, group.name) != group.name and not address.endswith(":0"):
                raise SettingsError(f"{owners[address]} and {group.name} both bind {address}")
    try:
        TopologicalSorter(order).prepare()
    except CycleError as error:
        raise SettingsError(f"after goes in a circle: {' -> '.join(error.args[1])}") from None
