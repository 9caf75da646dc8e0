"""The journal of an instance's events: a file of JSON lines that outlives its master.

docs/reference.md has the format. A master may be killed in the middle of a line, and a disk may
fill up, so a reader skips any line that is not a whole event.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

Entry = dict[str, Any]

KEPT = 10_000
_SLACK = 500  # extra lines that may gather before the file is shortened

TROUBLES = frozenset(
    {
        *("crash_loop", "gave_up", "stuck", "deploy_refused", "work_cut_off"),
        *("cron_failed", "dead_letters", "unreachable", "backlog"),
    }
)


def beside(log_file: str | None) -> str | None:
    """Where the journal goes for this log. None if there is none, or it is a device or a pipe."""
    if not log_file or log_file.startswith(("/dev/", "/proc/")):
        return None
    return (
        f"{log_file}.events" if os.path.isfile(log_file) or not os.path.exists(log_file) else None
    )


def parse(lines: Iterable[bytes]) -> Iterator[Entry]:
    for line in lines:
        try:
            entry = json.loads(line)
            texts = entry["kind"], entry["group"], entry["message"]
            is_whole = 0 <= entry["time"] < 1e11 and all(type(text) is str for text in texts)
        except (ValueError, TypeError, LookupError, RecursionError):
            continue
        if is_whole:
            yield entry


def read_lines(path: str) -> list[bytes]:
    """The lines of a journal, or none if it does not exist yet. Other errors raise OSError."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.readlines()
    return []


class Appender:
    """Writes a journal. Its methods may block, so a master calls them on a thread."""

    def __init__(self, path: str, lines: int) -> None:
        """`lines` is how many the file has now."""
        self._path = path
        self._lines = lines

    def append(self, lines: list[bytes]) -> None:
        """The file is opened each time, so that it comes back if something has removed it."""
        with open(self._path, "ab+", buffering=0, opener=_privately) as file:
            size = os.fstat(file.fileno()).st_size
            is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"".join([b"\n", *lines] if is_torn else lines))
        self._lines = (self._lines if size else 0) + len(lines)
        if self._lines > KEPT + _SLACK:
            self._shorten()

    def _shorten(self) -> None:
        draft, kept = f"{self._path}.new", read_lines(self._path)[-KEPT:]
        self._lines = len(kept)  # also if this fails, so that it is not tried at every event
        try:
            with open(draft, "wb", opener=_privately) as file:
                file.writelines(kept)
            os.replace(draft, self._path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
