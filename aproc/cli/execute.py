"""`aproc exec`: run a command as a group's workers would be run. It needs no master."""

import os
import signal

from aproc._config import sources, values
from aproc._config.settings import GroupSettings
from aproc._config.variables import BY_SLOT, SLOT_VARIABLE
from aproc._host import surroundings
from aproc._host.rundir import CONFIG_FILES, current_directory
from aproc.cli.commands import Given
from aproc.errors import AprocError, SettingsError


def exec_command(words: list[str], given: Given) -> int:
    if not (command := words + given.get("command", [])):
        raise SettingsError("give a command, like: aproc exec -- python manage.py shell")
    if not enter_a_group(given):
        raise SettingsError(
            f"there is no config file here; aproc looks for {', '.join(CONFIG_FILES)}"
        )
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as failure:
        error = AprocError(f"cannot run {command[0]!r}: {failure.strerror}")
        error.exit_code = 127 if isinstance(failure, FileNotFoundError) else 126
        raise error from None


def enter_a_group(given: Given, module: str | None = None) -> bool:
    """Take on the variables, the directory and the user of a group. False if there is no config.

    With no `--group`, that is the first which runs `module`, or else what the groups share.
    """
    here = current_directory()
    if not (given.get("config") or sources.has_a_file(here)):
        return False
    config = sources.load([], {"config": given.get("config")}, here)
    group = _choose(config, given.get("group"), module)
    env = {key: value.replace(BY_SLOT, "0") for key, value in group.env.items()}
    os.environ.update({SLOT_VARIABLE: "0"} | env)
    os.environ["PATH"] = surroundings.search_path(group)
    surroundings.enter_as(group.chdir, group.chdir, group.user, env)
    return True


def _choose(config: sources.Config, name: str | None, module: str | None) -> GroupSettings:
    by_name = {group.name: group for group in config.groups}
    if name:
        if name not in by_name:
            raise SettingsError(f"there is no group {name!r}{values.nearest(name, by_name)}")
        return by_name[name]
    for group in config.groups:
        if any(values.Target.of(target).source == module for target in group.targets):
            return group
    return sources.settings_for_command(config.groups, "exec", ["exec"], config.directory)
