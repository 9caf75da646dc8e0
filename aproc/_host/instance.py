"""How a master is found: its PID file, its control socket, and its entry in the run directory.

An entry in the run directory says only where to look for a master. Whether that master is running
is always decided by its lock.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from aproc._host import journal
from aproc._host.claim import Claim, directory_names
from aproc._host.pidlock import Holder, PidLock
from aproc._host.rundir import CONFIG_FILES, current_directory, run_directory, run_file, write_file
from aproc.errors import AprocError, NotRunning, SettingsError

FORMAT = 1

T = TypeVar("T")


def named_pidfile(name: str) -> str:
    return run_file(name, "instance", name, suffix=".pid")


def _companion(pidfile: PidLock, suffix: str) -> str:
    return run_file("master", pidfile.path, suffix=suffix)


class Instance:
    """An instance, as its own master sees it. It holds the PID file and the entry."""

    def __init__(
        self,
        name: str | None,
        pidfile: str | None,
        directory: str,
        key: str,
        label: str,
        here: str,
        log_file: str | None,
    ) -> None:
        """With no name and no PID file, `key` tells apart the instances of one directory."""
        self.name = name or label
        paths = [path for path in (pidfile, name and named_pidfile(name)) if path] or [
            run_file(label, "instance", place, key, suffix=".pid")
            for place in directory_names(directory)
        ]
        first = PidLock(paths[0])
        self.socket = _companion(first, ".sock")
        self.claim = Claim(paths, self.name, socket=self.socket)
        self.journal = journal.beside(log_file) or _companion(first, ".events")
        self._touch_at = 0.0
        self._last_run_path = _companion(first, ".last")
        self._entry_path = _companion(first, ".json")
        self._entry = {
            "format": FORMAT,
            "name": self.name,
            "pidfile": first.path,
            "directory": directory,
            "started_from": [*directory_names(here), *directory_names(directory)],
            "journal": self.journal,
        }

    def acquire(self, kept: dict[str, list[int]]) -> None:
        for path in kept.keys() - {self._entry["pidfile"]}:
            with suppress(OSError):
                os.unlink(_companion(PidLock(path), ".json"))
        self.claim.acquire(kept)
        try:
            write_file(self._entry_path, json.dumps(self._entry) + "\n")
        except OSError as error:
            self.claim.release()
            raise AprocError(f"cannot write {self._entry_path}: {error.strerror}") from None
        with suppress(OSError):  # this copy stays, so that the journal can be found afterwards
            write_file(self._last_run_path, json.dumps(self._entry) + "\n")

    def restore_files(self) -> None:
        with suppress(OSError, AprocError):
            if not os.path.exists(self._entry_path):
                run_directory()
                write_file(self._entry_path, json.dumps(self._entry) + "\n")
        self.claim.restore_files()
        # The system's cleaner of /tmp removes files that have not been touched for days.
        if monotonic() >= self._touch_at:
            self._touch_at = monotonic() + 3600
            with suppress(OSError, AprocError):
                for entry in os.scandir(run_directory()):
                    os.utime(entry.path, follow_symlinks=False)

    def release(self) -> None:
        with suppress(OSError):
            os.unlink(self._entry_path)
        self.claim.release()


class Running(NamedTuple):
    """A running instance, as a command such as `aproc status` sees it."""

    name: str
    directory: str
    started_from: list[str]
    pidfile: PidLock
    holder: Holder

    @property
    def socket(self) -> str:
        return str(self.holder.record.get("socket") or _companion(self.pidfile, ".sock"))


def _entries(suffix: str) -> Iterator[dict[str, Any]]:
    folder = run_directory()
    for file in sorted(name for name in os.listdir(folder) if name.endswith(suffix)):
        try:
            with open(os.path.join(folder, file), "rb") as source:
                entry = json.loads(source.read(1 << 16))
            texts = {key: str(entry[key]) for key in ("name", "directory", "pidfile")}
            yield entry | texts | {"started_from": [str(each) for each in entry["started_from"]]}
        except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            # A damaged entry is skipped. If its master is running, that writes it again.
            continue
        except OSError as error:
            raise AprocError(f"cannot read {error.filename}: {error.strerror}") from None


def running() -> list[Running]:
    found = []
    for entry in _entries(".json"):
        with suppress(ValueError):  # the entry's `pidfile` is not a valid path
            if holder := (pidfile := PidLock(entry["pidfile"])).holder():
                found.append(
                    Running(
                        entry["name"], entry["directory"], entry["started_from"], pidfile, holder
                    )
                )
    return found


def _nearest(candidates: list[tuple[T, list[str]]]) -> list[T]:
    """Those that were started from this directory, or else from the nearest one above it.

    The search ends at a directory that has a config file, since that is a project of its own.
    """
    here = os.path.realpath(current_directory())
    places = [(each, set(map(os.path.realpath, started_from))) for each, started_from in candidates]
    while True:
        found = [each for each, started_from in places if here in started_from]
        if found or any(os.path.exists(os.path.join(here, name)) for name in CONFIG_FILES):
            return found
        # The root directory is never searched, since systemd starts many unrelated services there.
        if (here := os.path.dirname(here)) == os.sep:
            return []


def journals(name: str | None, path: str | None) -> list[str]:
    """The journals of the instances that a command could mean, whether or not they are running."""
    entries = [entry for entry in _entries(".last") if isinstance(entry.get("journal"), str)]
    if path:
        entries = [entry for entry in entries if entry["pidfile"] == PidLock(path).path]
    elif name:
        entries = [entry for entry in entries if entry["name"] == name]
    else:
        entries = _nearest([(entry, entry["started_from"]) for entry in entries])
    return list(dict.fromkeys(entry["journal"] for entry in entries))


def _not_running(text: str) -> NotRunning:
    others = "".join(f"\n  {each.name}  {each.directory}" for each in running())
    error = NotRunning(f"{text}; these are, for --name:{others}" if others else text)
    error.others = bool(others)
    return error


def locate(name: str | None, path: str | None) -> Running:
    if not path:
        if name:
            found = [each for each in running() if each.name == name]
        else:
            found = _nearest([(each, each.started_from) for each in running()])
        if len(found) == 1:
            return found[0]
        if found:
            choices = "".join(f"\n  {each.name}  {each.pidfile.path}" for each in found)
            raise SettingsError(f"choose one of these with --name or --pidfile:{choices}")
        if not name:
            raise _not_running("not running: no instance was started from this directory")
    pidfile = PidLock(path or named_pidfile(name or ""))
    if holder := pidfile.holder():
        return Running(name or pidfile.path, "", [], pidfile, holder)
    raise (NotRunning if path else _not_running)(f"{path or name} is not running")
