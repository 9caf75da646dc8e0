"""Where a drain has ended each task, and how that is told to the user."""

import logging
from collections import Counter

from aproc._text import plural

_CURE = "put `async with ctx.job():` round the work, or look at `ctx.stopping` in the loop"


class Record:
    """What one drain has done, by place. A place is a file, a line and a function."""

    def __init__(self) -> None:
        self.main_ended_at: str | None = None  # if that was at the top of a loop
        self.cut_off_at: str | None = None  # where a task had to be ended with work in hand
        self.places: list[str] = []  # of all that were not ended between two turns
        self._lines: Counter[tuple[int, str]] = Counter()

    def _note(self, place: str, level: int, text: str) -> None:
        if (level, text) not in self._lines:
            self.places.append(place)
        self._lines[level, text] += 1

    def note_an_idle_task(self, place: str, is_main: bool) -> None:
        level = logging.DEBUG if is_main else logging.INFO  # the master logs the main task's place
        self._note(place, level, f"that waited with nothing in hand at {place}")

    def note_a_guess(self, place: str) -> None:
        text = f"at {place}, and had to guess that no work was in hand. To be sure, {_CURE}"
        self._note(place, logging.WARNING, text)

    def note_unread_code(self, place: str) -> None:
        text = (
            f"at {place}, in code that is a library's or whose source cannot be read, so it does"
            f" not know whether work was in hand. To be sure, {_CURE}"
        )
        self._note(place, logging.WARNING, text)

    @property
    def has_lines(self) -> bool:
        return any(level > logging.DEBUG for level, _ in self._lines)

    def write_to(self, log: logging.Logger) -> None:
        for (level, text), count in self._lines.items():
            log.log(level, "the drain cancelled %s %s", plural(count, "task"), text)
        self._lines.clear()
