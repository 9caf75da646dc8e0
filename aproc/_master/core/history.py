"""What a supervisor remembers of its events: which troubles are open, and the latest of some kinds.

All of it follows from the events themselves. So a new master learns it by reading the journal, and
does not report again a trouble that the last one has reported.
"""

from collections import defaultdict, deque
from math import inf

from aproc._host.journal import TROUBLES, Entry
from aproc.reports import PastEvent

# Some troubles, such as work being cut off, are over as soon as they have happened, so no recovery
# follows. One that comes within this many seconds of the last counts as a repeat.
_REPEAT_WITHIN = 3600.0
_RUNS_KEPT = 5


class History:
    """A trouble *lasts* if its event says so, and is then open until a `recovered` names it."""

    def __init__(self) -> None:
        self._open: set[tuple[str, str]] = set()  # by group and kind
        self._last_seen: dict[tuple[str, str], float] = {}
        self._latest: dict[str, Entry] = {}  # the last trouble of each group
        self._runs: defaultdict[str, deque[Entry]] = defaultdict(lambda: deque(maxlen=_RUNS_KEPT))

    def note(self, entry: Entry) -> bool:
        """Returns whether it is news: a recovery, or a trouble that is not a repeat."""
        kind, group = entry["kind"], entry["group"]
        if kind in ("cron_succeeded", "cron_failed"):
            self._runs[group].append(entry)
        if kind == "recovered":
            self._open.discard((group, str(entry.get("trouble"))))
            return True
        if kind not in TROUBLES:
            return False
        key = group, kind
        self._latest[group] = entry
        if entry.get("lasts"):
            is_news = key not in self._open
            self._open.add(key)
        else:
            is_news = entry["time"] - self._last_seen.get(key, -inf) > _REPEAT_WITHIN
            self._last_seen[key] = entry["time"]
        return is_news

    def is_open(self, kind: str, group: str) -> bool:
        return (group, kind) in self._open

    def groups_with(self, kind: str) -> list[str]:
        return [group for group, its_kind in self._open if its_kind == kind]

    def last_trouble(self, group: str) -> PastEvent | None:
        return self._report(self._latest[group]) if group in self._latest else None

    def recent_runs(self, group: str) -> list[PastEvent]:
        return [self._report(entry) for entry in self._runs.get(group, ())]

    def _report(self, entry: Entry) -> PastEvent:
        kind, took = entry["kind"], entry.get("duration")
        duration = took if isinstance(took, int | float) else None
        is_open = self.is_open(kind, entry["group"])
        return PastEvent(kind, entry["time"], entry["message"], duration, is_open)
