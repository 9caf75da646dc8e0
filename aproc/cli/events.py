"""`aproc events`: reading the journal. It needs no master."""

import json
import os
import sys
import time
from contextlib import suppress
from operator import itemgetter

from aproc._config import values
from aproc._host import journal
from aproc._host.instance import journals
from aproc._host.journal import Entry
from aproc._host.rundir import current_directory
from aproc._text import one_line, seconds
from aproc.cli import table
from aproc.cli.client import named_instance
from aproc.cli.commands import Given
from aproc.errors import AprocError, NotRunning, SettingsError


def events_command(words: list[str], given: Given) -> int:
    try:
        since = time.time() - values.duration(given["since"]) if "since" in given else 0.0
    except ValueError as error:
        raise SettingsError(f"--since: {given['since']!r:.200} {error}") from None
    followers = [Follower(path) for path in _find(given)]
    while True:
        entries = sorted((e for each in followers for e in each.read()), key=itemgetter("time"))
        chosen = [e for e in entries if e["time"] >= since and (not words or e["group"] in words)]
        lines = map(json.dumps if given.get("json") else _describe, chosen)
        sys.stdout.write("".join(f"{line}\n" for line in lines))
        sys.stdout.flush()
        if not given.get("follow"):
            for name in sorted(set(words) - {entry["group"] for entry in entries}):
                print(f"aproc: the journal has no events of {name!r}", file=sys.stderr)
            return 0
        time.sleep(0.1)


def _find(given: Given) -> list[str]:
    """The journals to read.

    If several instances have run in one directory, all of theirs are shown.
    """
    name, pidfile = named_instance(given)
    found = [] if given.get("config") else journals(name, pidfile)
    if not found and not pidfile:  # a reboot empties the run directory, but not the log's
        from aproc._config import sources

        if given.get("config") or sources.has_a_file(current_directory()):
            config = sources.load([], {"config": given.get("config")}, current_directory())
            if name in (None, config.master.name, config.label):
                path = journal.beside(config.master.log_file)
                found = [path] if path else journals(config.master.name or config.label, None)
    if not any(map(os.path.exists, found)):
        raise NotRunning(
            f"there is no journal of {name or pidfile or 'an instance in this directory'}"
        )
    return found


class Follower:
    """Gives each event of one journal once, even when the master writes the file anew."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = self._offset = 0  # its inode, and how much of it has been read
        self._last_line = b""

    def read(self) -> list[Entry]:
        try:
            with suppress(FileNotFoundError), open(self._path, "rb") as file:
                info = os.fstat(file.fileno())
                is_anew = info.st_ino != self._file or info.st_size < self._offset
                self._file, self._offset = info.st_ino, 0 if is_anew else self._offset
                file.seek(self._offset)
                lines = [line for line in file.readlines() if line.endswith(b"\n")]
                self._offset += sum(map(len, lines))
                if is_anew and self._last_line in lines:
                    lines = lines[len(lines) - lines[::-1].index(self._last_line) :]
                self._last_line = lines[-1] if lines else self._last_line
                return list(journal.parse(lines))[-journal.KEPT :]
        except OSError as error:
            raise AprocError(f"cannot read {self._path}: {error.strerror}") from None
        return []


def _describe(entry: Entry) -> str:
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
    kind, took = entry["kind"], entry.get("duration")
    more = f" (took {seconds(took)})" if isinstance(took, int | float) else ""
    line = one_line(f"{moment}  {kind:<14}  {entry['group'] or '-':<10}  {entry['message']}{more}")
    return table.paint(line, table.RED) if kind in journal.TROUBLES else line
