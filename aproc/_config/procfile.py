"""A Procfile, as the table that an aproc.toml would give."""

import os
import re
from typing import Any

from aproc._config.variables import from_files
from aproc.errors import SettingsError


def is_procfile(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name.startswith("procfile") and not name.endswith(".toml")


def table_of(text: str, directory: str) -> dict[str, Any]:
    commands: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := re.fullmatch(r"([\w.-]+)\s*:\s*(.+)", line)):
            raise SettingsError(f"line {number} is not NAME: COMMAND")
        if found[1] in commands:
            raise SettingsError(f"line {number} gives {found[1]} a second command")
        commands[found[1]] = found[2]
    table: dict[str, Any] = {"release": commands.pop("release", None)}
    if not commands:
        raise SettingsError("it has no process; add a line like worker: python app.py")
    files = [path for path in [os.path.join(directory, ".env")] if os.path.isfile(path)]
    # As foreman does, each has a PORT: the first has the one that is set, and the next 100 more.
    port = from_files(files).get("PORT") or os.environ.get("PORT") or "5000"
    if not port.isdecimal() or len(port) > 5:
        raise SettingsError("the variable PORT is not the number of a port")
    names = sorted(commands, key=lambda name: name != "web")
    groups = {
        name: {"command": commands[name], "env": {"PORT": int(port) + 100 * place}}
        for place, name in enumerate(names)
    }
    return table | {"env_file": files, "workers": groups}
