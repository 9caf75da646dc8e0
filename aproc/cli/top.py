"""`aproc top`: the status table, redrawn, with graphs of job rate and backlog."""

import os
import re
import select
import signal
import sys
import termios
import tty
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from aproc._config import values
from aproc._wire import requests
from aproc.cli import table
from aproc.cli.client import ask, find
from aproc.cli.commands import Given
from aproc.errors import SettingsError

_POINTS = 60


class Graphs:
    """The recent history of each group, as bars."""

    def __init__(self, bars: str = "▁▂▃▄▅▆▇█") -> None:
        self._bars = bars
        self._series: dict[tuple[str, str], deque[float]] = defaultdict(
            lambda: deque(maxlen=_POINTS)
        )
        self._last: dict[str, tuple[float, int]] = {}

    def record(self, status: dict[str, Any]) -> None:
        for group in status["groups"]:
            name, now = group["name"], status["uptime"]
            total = group["jobs"] + group["failed"] + group["timed_out"]
            then, before = self._last.get(name, (now, total))
            self._last[name] = now, total
            if now > then:
                self._series[name, "jobs/s"].append(max(total - before, 0) / (now - then))
            if group["backlog"] is not None:
                self._series[name, "backlog"].append(group["backlog"])

    def lines(self, group: dict[str, Any]) -> Iterator[str]:
        for title, colour in (("jobs/s", table.GREEN), ("backlog", table.YELLOW)):
            if points := self._series.get((group["name"], title)):
                scale = (len(self._bars) - 1) / (max(points) or 1)
                bars = "".join(self._bars[round(point * scale)] for point in points)
                yield f"  {title:<8}{table.brief(points[-1]):>6} {table.paint(bars, colour)}"


def _fit(line: str, width: int) -> str:
    """Cut a line to the terminal's width. The terminal itself would keep its last character."""
    cells = re.findall(r"(?:\x1b\[[\d;]*m)*[^\x1b]", re.sub(r"(\x1b\[[\d;]*m)+$", "", line))
    return line if len(cells) <= width else "".join(cells[: width - 1]) + "\x1b[0m>"


def top_command(words: list[str], given: Given) -> int:
    try:
        interval = values.positive_duration(given.get("interval", 1))
    except ValueError as error:
        raise SettingsError(f"--interval: {given['interval']!r} {error}") from None
    instance = find(given)
    if not sys.stdout.isatty():
        print("\n".join(table.status_lines(ask(instance, requests.Status()))))
        return 0
    graphs = Graphs() if sys.stdout.encoding.lower() == "utf-8" else Graphs("_.-=*#")
    keys = [0] if os.isatty(0) else []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
    with ExitStack() as restore:
        if keys:
            restore.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        print("\x1b[?1049h\x1b[?25l\x1b[?7l", end="")  # another screen, no cursor, no wrapping
        restore.callback(print, "\x1b[?7h\x1b[?25h\x1b[?1049l", end="", flush=True)
        while True:
            status = ask(instance, requests.Status())
            graphs.record(status)
            lines = list(table.status_lines(status, graphs.lines))
            width, height = os.get_terminal_size()
            room = (height or 24) - 1
            more = f"{len(lines) - room} more lines; " if len(lines) > room else ""
            lines = [
                *(_fit(line, width or 80) for line in lines[:room]),
                table.paint(f"{more}q quits", table.DIM),
            ]
            # Each line is cleared first: clearing after a full one would take its last character.
            print("\x1b[H\x1b[K" + "\n\x1b[K".join(lines) + "\x1b[J", end="", flush=True)
            if select.select(keys, [], [], interval)[0] and os.read(0, 64) in (b"q", b"Q", b""):
                return 0
