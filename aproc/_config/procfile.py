"""A Procfile, as the table that an aproc.toml would give."""

import os
import re
from typing import Any

from aproc._config.variables import from_files
from aproc.errors import SettingsError


def is_procfile(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name.startswith("procfile") and not name.endswith(".toml")


def _settings(text: str, number: int) -> dict[str, Any]:
    """Read a comment such as `# aproc: count = 2`. Other tools that use the file ignore it."""
    import tomllib

    try:
        table: dict[str, Any] = tomllib.loads(f"settings = {{{text[:4096]}}}")["settings"]
    except (ValueError, RecursionError):
        raise SettingsError(f'line {number} is not like # aproc: on_reload = "keep"') from None
    if table.keys() & {"command", "env"}:
        raise SettingsError(f"line {number} cannot set command or env; use the line below, or .env")
    return table


def table_of(text: str, directory: str) -> dict[str, Any]:
    commands: dict[str, str] = {}
    settings: dict[str, dict[str, Any]] = {}
    waiting: dict[str, Any] = {}  # the settings for the next process
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := re.fullmatch(r"#\s*aproc:\s*(\w+\s*=.*)", line):
            waiting |= _settings(found[1], number)
        if not line or line.startswith("#"):
            continue
        if not (found := re.fullmatch(r"([\w.-]+)\s*:\s*(.+)", line)):
            raise SettingsError(f"line {number} is not NAME: COMMAND")
        if found[1] in commands:
            raise SettingsError(f"line {number} gives {found[1]} a second command")
        commands[found[1]], settings[found[1]], waiting = found[2], waiting, {}
    if waiting or settings.get("release"):
        raise SettingsError("an `# aproc:` comment must stand above the process that it is for")
    table: dict[str, Any] = {"release": commands.pop("release", None)}
    if not commands:
        raise SettingsError("it has no process; add a line like worker: python app.py")
    files = [path for path in [os.path.join(directory, ".env")] if os.path.isfile(path)]
    # As under foreman, each process gets a PORT. The first has the one that is set, and each next
    # one has 100 more.
    port = from_files(files).get("PORT") or os.environ.get("PORT") or "5000"
    if not port.isdecimal() or len(port) > 5:
        raise SettingsError("the variable PORT is not the number of a port")
    names = sorted(commands, key=lambda name: name != "web")
    groups = {
        name: {"command": commands[name], "env": {"PORT": int(port) + 100 * place}} | settings[name]
        for place, name in enumerate(names)
    }
    return table | {"env_file": files, "workers": groups}
