"""Variables from dotenv files, and `${NAME}` in the values of a config file."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from aproc.errors import SettingsError

FILE_LIMIT = 1 << 20
SLOT_VARIABLE = "APROC_WORKER_INDEX"
BY_SLOT = f"${{{SLOT_VARIABLE}}}"  # left in place, for each worker to fill in

_REFERENCE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]{0,4096}))?\}|\$\{")


class Filled(str):
    """A value that came from variables, and so may be secret. Errors show what was `written`."""

    written: str


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(FILE_LIMIT + 1)
    except OSError as error:
        raise SettingsError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError("it is not UTF-8 text; save it as UTF-8") from None
    if len(text) > FILE_LIMIT:
        raise SettingsError("it is larger than 1 MiB")
    if "\0" in text:
        raise SettingsError("it is not UTF-8 text; save it as UTF-8")
    return text


def from_files(paths: Iterable[str]) -> dict[str, str]:
    """The variables of these dotenv files. A later file wins, and may refer to an earlier one."""
    found: dict[str, str] = {}
    for path in paths:
        from dotenv.parser import parse_stream

        try:
            for entry in parse_stream(io.StringIO(read_text(path))):
                if entry.error or (entry.key and (entry.value is None or "=" in entry.key)):
                    before, _ = re.split(r"(?=\S)|$", entry.original.string, maxsplit=1)
                    line = entry.original.line + before.count("\n")
                    raise SettingsError(f"line {line} is not NAME=VALUE")
                if entry.key and entry.original.string.partition("=")[2].lstrip(" \t")[:1] == "'":
                    found[entry.key] = entry.value or ""  # as in a shell
                elif entry.key:
                    known = ChainMap({SLOT_VARIABLE: BY_SLOT}, found, os.environ)
                    found[entry.key] = _expand(entry.value or "", known)
        except SettingsError as error:
            raise SettingsError(f"{path}: {error}") from None
    return found


def _expand(value: str, known: Mapping[str, str]) -> str:
    """As in a shell, the default of `${X:-default}` also stands in for an empty X."""
    from dotenv.variables import parse_variables

    parts = parse_variables(value)
    return "".join(part.resolve(known) or getattr(part, "default", None) or "" for part in parts)


def fill(table: Mapping[str, Any], files: Mapping[str, str], where: str) -> dict[str, Any]:
    """The table with each `${NAME}` replaced, apart from in a command for the shell to expand."""
    known = {**os.environ, **files}

    def one(value: Any, key: str) -> Any:
        def replace(found: re.Match[str]) -> str:
            name, default = found.groups()
            if found[0] == "$${" or (name == SLOT_VARIABLE and key in ("env", "command")):
                return found[0].removeprefix("$") if found[0] == "$${" else BY_SLOT
            if not name:
                raise SettingsError(
                    f"{where}{key} has a ${{ with no NAME}}; write $${{ for the text"
                )
            if name not in known and default is None:
                raise SettingsError(f"{where}{key} needs the variable {name}, which is not set")
            return known[name] if default is None else known.get(name) or default

        if isinstance(value, dict):
            return {name: one(item, key) for name, item in value.items()}
        if isinstance(value, list):
            return [one(item, key) for item in value]
        if not isinstance(value, str) or "${" not in value:
            return value
        filled = Filled(_REFERENCE.sub(replace, value))
        filled.written = value
        return filled

    shells = {key for key in ("command", "release", "notify") if isinstance(table.get(key), str)}
    check = table.get("ready_check")
    shells |= {"ready_check"} if isinstance(check, str) and " " in check.strip() else set()
    return {key: value if key in shells else one(value, key) for key, value in table.items()}
