"""What a library can see of its process as it is imported: reading that, and making it so again."""

import os
import sys
import zlib
from typing import Any, NamedTuple, Self

from aproc._config.variables import SLOT_VARIABLE
from aproc._wire.messages import Conditions
from aproc.child.compat import cpython

# What programs replace before they import a library that is to use the replacement: gevent,
# truststore, pysqlite3, a logger class of their own, and their like.
_STAPLES = [
    *(("socket", "socket"), ("socket", "getaddrinfo"), ("ssl", "SSLContext"), ("select", "select")),
    *(("threading", "Thread"), ("threading", "local"), ("time", "sleep"), ("time", "time")),
    *(("queue", "Queue"), ("subprocess", "Popen"), ("asyncio", "run"), ("datetime", "datetime")),
    *(("json", "dumps"), ("json", "loads"), ("json", "JSONEncoder"), ("builtins", "open")),
    *(("sys", "stdout"), ("sys", "stderr")),
]


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class Surroundings(NamedTuple):
    """The same as `Conditions`, in a form that is quick to take and to compare."""

    env: dict[bytes, bytes]
    path: list[str]
    directory: str

    @classmethod
    def now(cls) -> Self:
        env = cpython.environment()
        env.pop(SLOT_VARIABLE.encode(), None)
        return cls(env, [os.fspath(entry) for entry in sys.path], _directory())

    def against(self, base: "Surroundings") -> Conditions:
        changed = {key for key, _ in self.env.items() ^ base.env.items()}
        env = {os.fsdecode(k): os.fsdecode(self.env[k]) if k in self.env else None for k in changed}
        return Conditions(env, self.path, self.directory)

    def difference(self, other: "Surroundings") -> str:
        """In words, with no value: those may be secret."""
        if names := sorted(self.against(other).env):
            return f"{', '.join(names[:3])} in the environment"
        return "sys.path" if self.path != other.path else "the current directory"


class Gauge:
    """The surroundings at every module of an import, read quickly unless they have changed."""

    def __init__(self) -> None:
        self._glance: object = None

    def read(self) -> tuple[Surroundings, int]:
        """With a number that is the same in another process that has the same."""
        if (glance := (cpython.environment(), sys.path.copy(), _directory())) != self._glance:
            self._glance, now = glance, Surroundings.now()
            self._reading = now, zlib.crc32(ascii((sorted(now.env.items()), *now[1:])).encode())
        return self._reading


def impose(conditions: Conditions) -> None:
    for key, value in conditions.env.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value
    sys.path[:] = conditions.path
    if conditions.directory != _directory() and os.path.isdir(conditions.directory):
        os.chdir(conditions.directory)


def staples() -> list[object]:
    """Equal from one moment to the next unless something well known has been replaced."""
    modules = sys.modules
    found = [getattr(modules.get(module), name, None) for module, name in _STAPLES]
    sqlite = getattr(modules.get("sqlite3"), "__name__", "sqlite3")
    return [*found, sqlite, modules["logging"].getLoggerClass()]


def hooks() -> set[str]:
    """What has a say in each import. A library that is already there would get past a new one."""
    given: list[Any] = [*sys.meta_path, *sys.path_hooks]
    found = (each if hasattr(each, "__qualname__") else type(each) for each in given)
    names = [each.__qualname__ for each in found if not str(each.__module__).startswith("aproc.")]
    return {f"{name} {names[:at].count(name)}" for at, name in enumerate(names)}
