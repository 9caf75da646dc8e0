"""Settings from flags, APROC_* variables and a file, in that order of precedence."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from aproc._config import procfile, values, variables
from aproc._config.base import NAMES_IN_OTHER_TOOLS, Given, Settings, flag
from aproc._config.combining import fits
from aproc._config.settings import GroupSettings, MasterSettings
from aproc._host.claim import job_key, require_lock_name
from aproc._host.rundir import CONFIG_FILES
from aproc.errors import SettingsError

# The time that tomllib takes grows with the square of a dotted key's parts, so deeper keys are
# refused.
_DEEPEST = 32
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
    if "env_file" in parsed:
        files = map(os.path.expanduser, parsed["env_file"])
        parsed["env_file"] = [os.path.normpath(os.path.join(directory, path)) for path in files]
    if "bind" in parsed:
        parsed["bind"] = [values.anchor(address, directory) for address in parsed["bind"]]
    return parsed


def load(words: list[str], given: Given, here: str) -> Config:
    config = _load(words, given, here)
    guarded = [group for group in config.groups if group.cron or group.singleton]
    jobs = Counter((job_key(group), group.chdir) for group in guarded)
    is_an_app = any(group.run for group in config.groups)
    groups = []
    for group in config.groups:
        require_lock_name(group, None)
        has_a_twin = jobs[job_key(group), group.chdir] > 1
        group = group.replace(is_in_an_app=is_an_app, has_a_twin=has_a_twin)
        groups.append(_for_debugging(group) if config.master.debug else group)
    return config._replace(groups=groups)


def settings_for_command(
    groups: list[GroupSettings], name: str, command: list[str], directory: str
) -> GroupSettings:
    """The settings for a command that belongs to no group, such as `release` or `notify`.

    It gets the user and the variables that all the groups of the project's own code share.
    """
    first, *others = [group for group in groups if group.run] or groups
    env = {k: v for k, v in first.env.items() if all(each.env.get(k) == v for each in others)}
    user = first.user if all(each.user == first.user for each in others) else None
    made = GroupSettings(name=name, command=command, chdir=directory, env=env, user=user)
    return made.replace(is_in_an_app=first.is_in_an_app)


def _for_debugging(group: GroupSettings) -> GroupSettings:
    """The settings under --debug: one worker, with no time limit on its prompt."""
    one_worker = group.replace(count=min(group.count, 1), surge=0, scale=None, preload=False)
    return one_worker.replace(
        is_debugged=True, stall_timeout=None, job_timeout=None, start_timeout=86400.0
    )


def _load(words: list[str], given: Given, here: str) -> Config:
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
        "wsgi": common.get("wsgi"),  # under wsgi, a target with no colon means `application`
    }
    # APROC_LOCK may have been set for another command, so it is ignored where it does not fit.
    if "lock" not in given and not fits("lock", common):
        common.pop("lock", None)
    spelling = {"run": "the target", "command": "--command", "name": "--group"}
    group = GroupSettings(
        **{"chdir": here} | common | GroupSettings.parse(own, spelling.__getitem__)
    )
    label = group.run or group.name
    return Config(MasterSettings(**master), [group], group.chdir, job_key(group), label)


def has_a_file(here: str) -> bool:
    """Whether `load` would find a config file of aproc's, without being told of one."""
    with suppress(SettingsError):
        path = _find(None, here)
        return not path.endswith("pyproject.toml") or "tool.aproc" in variables.read_text(path)
    return False


def _find(named: str | None, here: str) -> str:
    if named := named or os.environ.get("APROC_CONFIG"):
        return os.path.normpath(os.path.join(here, os.path.expanduser(named)))
    found = [path for name in CONFIG_FILES if os.path.exists(path := os.path.join(here, name))]
    if found[1:] and found[0].endswith("pyproject.toml"):
        with suppress(SettingsError):
            return found[0] if "tool.aproc" in variables.read_text(found[0]) else found[1]
    if found:
        return found[0]
    raise SettingsError(f"give a target, like app:worker, or write an aproc.toml in {here}")


def _read(path: str) -> tuple[dict[str, Any], str]:
    """aproc's table, and what its keys start with in this file."""
    import tomllib

    text = variables.read_text(path)
    if procfile.is_procfile(path):
        return procfile.table_of(text, os.path.dirname(path)), ""
    if re.search(_DEEP_KEY, text):
        raise SettingsError(f"it has a key of more than {_DEEPEST} parts")
    try:
        table = tomllib.loads(text)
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
        if isinstance(top.get("workers"), int):
            raise SettingsError(
                f"workers is for groups; write count = N under [{prefix}workers.NAME]"
            )
        tables = _table(top.pop("workers", {}), f"{prefix}workers", rename=False)
        shared: dict[str, Any] = {key: top.pop(key) for key in ("env", "env_file") if key in top}
        shared, known = _parsed(shared, prefix, directory, [], common)
        top = variables.fill(top, known, prefix)
        for key in top.keys() - MasterSettings.fields.keys():
            if key in GroupSettings.fields:
                raise SettingsError(f"{key} belongs to a group, under [{prefix}workers.NAME]")
            hint = values.nearest(
                NAMES_IN_OTHER_TOOLS.get(key, key), [*MasterSettings.fields, "workers"]
            )
            raise SettingsError(f"unknown setting {prefix}{key[:100]}{hint}")
        master = _anchored(MasterSettings.parse(top, lambda key: prefix + key), directory) | master
        if not tables:
            raise SettingsError(f"it has no group; add [{prefix}workers.NAME] with run = ...")
        groups = [
            _group(name, table, f"{prefix}workers.{name}", directory, shared, common)
            for name, table in tables.items()
        ]
        _check_together(groups)
        if procfile.is_procfile(path):
            groups = [group.replace(is_from_a_procfile=True) for group in groups]
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    except RecursionError:
        raise SettingsError(f"{path}: its tables are nested too deeply") from None
    label = os.path.basename(directory) or "aproc"
    return Config(MasterSettings(**master), groups, directory, os.path.basename(path), label)


def _parsed(
    given: dict[str, Any], where: str, directory: str, files: list[str], common: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """A group's settings with `${NAME}` filled in, and the variables of their dotenv files."""

    def parse(table: dict[str, Any], known: dict[str, str]) -> dict[str, Any]:
        filled = variables.fill(table, known, where)
        return _anchored(GroupSettings.parse(filled, lambda key: where + key), directory)

    own = parse({"env_file": given.get("env_file")}, variables.from_files(files))
    known = variables.from_files([*files, *own.get("env_file", ()), *common.get("env_file", ())])
    return parse(given, known), known


def _group(
    name: str,
    table: object,
    where: str,
    directory: str,
    shared: dict[str, Any],
    common: dict[str, Any],
) -> GroupSettings:
    given = _table(table, where) | {"name": name}
    for key in given.keys() & MasterSettings.fields.keys() - GroupSettings.fields.keys():
        raise SettingsError(f"{key} belongs to the master; move it out of [{where}], to the top")
    own, _ = _parsed(given, f"{where}.", directory, shared.get("env_file", []), common)
    merged = {"chdir": directory} | own
    merged |= {key: value for key, value in common.items() if fits(key, own | common)}
    merged["env"] = shared.get("env", {}) | own.get("env", {}) | common.get("env", {})
    merged["env_file"] = [
        path for each in (shared, own, common) for path in each.get("env_file", ())
    ]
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
