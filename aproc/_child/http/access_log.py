"""A line on stdout for each request, as text or as JSON. A client cannot forge or break a line."""

import base64
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from aproc._config.access_format import COMBINED, FIELD
from aproc._logs import Formatter

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 256))}
_ESCAPES |= {ord('"'): '\\"', ord("\\"): "\\\\"}


class _Entry(NamedTuple):
    """One request that has ended."""

    scope: dict[str, Any]
    head: dict[str, Any]  # of the response
    size: int
    seconds: float

    @property
    def client(self) -> str | None:
        return str(client[0]) if (client := self.scope.get("client")) else None

    @property
    def path(self) -> str:
        return str(self.scope["raw_path"].decode("latin-1"))

    @property
    def query(self) -> str:
        return str(self.scope["query_string"].decode("latin-1"))

    @property
    def request_line(self) -> str:
        target = f"{self.path}?{self.query}" if self.query else self.path
        return f"{self.scope['method']} {target} HTTP/{self.scope['http_version']}"

    @property
    def user(self) -> str | None:
        scheme, _, secret = (self.header(b"authorization") or "").partition(" ")
        with suppress(ValueError):
            if scheme.lower() == "basic":
                name, colon, _ = base64.b64decode(secret).decode("latin-1").partition(":")
                return name.replace(" ", "_") if colon else None
        return None

    def header(self, name: bytes) -> str | None:
        return _find(self.scope["headers"], name)


def _find(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> str | None:
    found = [value for name, value in headers if name.lower() == wanted]
    return b",".join(found).decode("latin-1") if found else None


@lru_cache(maxsize=1)
def _moment(second: int) -> str:
    return time.strftime("[%d/%b/%Y:%H:%M:%S %z]", time.localtime(second))


_FIELDS: dict[str, Callable[[_Entry], object]] = {
    "h": lambda entry: entry.client,
    "l": lambda entry: None,
    "u": lambda entry: entry.user,
    "t": lambda entry: _moment(int(time.time())),
    "r": lambda entry: entry.request_line,
    "m": lambda entry: entry.scope["method"],
    "U": lambda entry: entry.path,
    "q": lambda entry: entry.query,
    "H": lambda entry: f"HTTP/{entry.scope['http_version']}",
    "s": lambda entry: int(entry.head.get("status", 0)),
    "B": lambda entry: entry.size,
    "b": lambda entry: entry.size,
    "f": lambda entry: entry.header(b"referer"),
    "a": lambda entry: entry.header(b"user-agent"),
    "T": lambda entry: int(entry.seconds),
    "M": lambda entry: int(entry.seconds * 1e3),
    "D": lambda entry: int(entry.seconds * 1e6),
    "L": lambda entry: f"{entry.seconds:.6f}",
    "p": lambda entry: f"<{os.getpid()}>",
}
_JSON_NAMES = {"client": "h", "user": "u", "method": "m", "path": "U", "query": "q"}
_JSON_NAMES |= {"protocol": "H", "status": "s", "bytes": "B", "referer": "f", "user_agent": "a"}


def _reader(field: str) -> Callable[[_Entry], object]:
    if field in _FIELDS:
        return _FIELDS[field]
    name = field[1:-2].lower().encode()
    if field.endswith("i"):
        return lambda entry: entry.header(name)
    return lambda entry: _find(entry.head.get("headers", ()), name)


class AccessLog:
    """`setting` is true or a format. With a `json` formatter, each line is an object."""

    def __init__(self, setting: bool | str, json: Formatter | None) -> None:
        self._json = json
        self._has_fields = bool(json) and setting is True
        default = "%(r)s %(s)s" if json else COMBINED
        self._format = setting if isinstance(setting, str) else default
        self._readers = {
            field: _reader(field) for field in FIELD.findall(self._format.replace("%%", ""))
        }

    def write(self, scope: dict[str, Any], head: dict[str, Any], size: int, seconds: float) -> None:
        entry = _Entry(scope, head, 0 if scope["method"] == "HEAD" else size, seconds)
        line = self._format % {
            field: "-" if (value := read(entry)) is None else str(value).translate(_ESCAPES)
            for field, read in self._readers.items()
        }
        if self._json:
            fields: dict[str, object] = {"msg": line, "levelname": "INFO"}
            if self._has_fields:
                fields |= {name: _FIELDS[letter](entry) for name, letter in _JSON_NAMES.items()}
                fields["duration"] = round(seconds, 6)
            line = self._json.format(logging.makeLogRecord(fields))
        with suppress(OSError, ValueError):  # the app may have closed it
            sys.stdout.write(line + "\n")
