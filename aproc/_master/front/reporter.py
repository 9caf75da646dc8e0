"""Where the events of `aproc run` go: into the journal, and to the `notify` command.

A thread writes the journal, so that a slow or full disk never holds the master up. Secrets are
masked first, since a message or a worker's last words may quote one.
"""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue

from aproc._config.settings import GroupSettings
from aproc._host import journal
from aproc._host.journal import Entry
from aproc._master.core.runtime import Runtime, log
from aproc._master.front.notify import NotifyCommand
from aproc._text import redact

_LONGEST_TEXT = 2000  # characters, of a message or of a worker's output
_SHORTEST_SECRET = 8  # a shorter value, such as "1" or "true", would match in any text
_LAST_WRITE = 1.0  # seconds for which an ending master waits for the disk


class Reporter:
    """The reader of one master's events."""

    def __init__(
        self, runtime: Runtime, path: str, instance: str, notify: NotifyCommand | None
    ) -> None:
        self._runtime = runtime
        self._path = path
        self._instance = instance
        self._notify = notify
        self._variables: dict[str, str] = {}  # names, by value
        self._unwritten: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer: threading.Thread | None = None

    def open(self) -> None:
        """Learn from the journal what earlier masters have reported, and begin to add to it."""
        lines: list[bytes] = []
        with suppress(OSError):  # if it cannot be read, the first write will log that
            lines = journal.read_lines(self._path)
        for entry in journal.parse(lines):
            self._runtime.events.history.note(entry)
        appender = journal.Appender(self._path, len(lines))
        writer = threading.Thread(
            target=self._write, args=[appender], name="aproc-journal", daemon=True
        )
        with suppress(RuntimeError):  # with no thread there is no journal, but supervision goes on
            writer.start()
            self._writer = writer
        self._runtime.events.on_event = self._on_event

    def learn_secrets(self, groups: Iterable[GroupSettings]) -> None:
        """Note the values to mask.

        Any variable may be a secret, so all count, except paths of files.
        """
        for variables in (os.environ, *(group.env for group in groups)):
            for name, value in variables.items():
                if len(value) >= _SHORTEST_SECRET and not os.path.exists(value):
                    self._variables[value] = name

    def _mask(self, text: str) -> str:
        for value in sorted(self._variables, key=len, reverse=True):
            text = text.replace(value, f"${{{self._variables[value]}}}")
        return redact(text)

    def _on_event(self, entry: Entry, is_news: bool) -> None:
        entry["message"] = self._mask(entry["message"])[:_LONGEST_TEXT]
        if "output" in entry:
            entry["output"] = self._mask(entry["output"])[-_LONGEST_TEXT:]
        if self._writer and self._unwritten.qsize() < journal.KEPT:
            self._unwritten.put(json.dumps(entry).encode() + b"\n")
        if is_news and self._notify:
            self._notify.send(entry | {"instance": self._instance, "host": os.uname().nodename})

    def _write(self, appender: journal.Appender) -> None:
        is_failing = False
        while True:
            batch = [self._unwritten.get()]
            batch += (self._unwritten.get() for _ in range(self._unwritten.qsize()))
            try:
                if lines := [line for line in batch if line]:
                    appender.append(lines)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    text = f"cannot write the journal {self._path}: {error.strerror}"
                    self._runtime.loop.call_soon_threadsafe(log.warning, "%s", text)
                is_failing = True
            if None in batch:
                return

    async def finish_notifying(self) -> None:
        if self._notify:
            await self._notify.finish()

    def stop_notifying(self) -> None:
        if self._notify:
            self._notify.cancel()

    def close(self) -> None:
        if writer := self._writer:
            self._writer = None
            self._unwritten.put(None)
            writer.join(_LAST_WRITE)
