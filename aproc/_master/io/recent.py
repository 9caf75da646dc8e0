"""The last of each group's output, for `aproc logs`. One group's flood pushes out no other's."""

from collections import Counter, defaultdict, deque
from heapq import merge
from time import monotonic
from typing import Any

_KEPT = 128 << 10  # bytes for each group
_OVERHEAD = 100  # of one piece


class Recent:
    """Pieces of output as they came: when, from which worker, and whole lines."""

    def __init__(self) -> None:
        self._pieces: defaultdict[str, deque[tuple[float, str, bytes]]] = defaultdict(deque)
        self._sizes: Counter[str] = Counter()
        self._lost_until: dict[str, float] = {}

    def add(self, group: str, label: str, lines: bytes, at: float | None = None) -> None:
        pieces, now = self._pieces[group], at or monotonic()
        if len(lines) > _KEPT:
            tail = lines[-_KEPT:]
            lines, self._lost_until[group] = tail.partition(b"\n")[2] or tail, now
        pieces.append((now, label, lines))
        self._sizes[group] += len(lines) + _OVERHEAD
        while self._sizes[group] > _KEPT and len(pieces) > 1:
            at, _, old = pieces.popleft()
            self._sizes[group] -= len(old) + _OVERHEAD
            self._lost_until[group] = max(at, self._lost_until.get(group, 0))

    def forget(self, group: str) -> None:
        for table in (self._pieces, self._sizes, self._lost_until):
            table.pop(group, None)

    def hand_over(self) -> list[list[Any]]:
        """As JSON data, for `adopt` after a restart."""
        return [
            [at, group, label, lines.decode("latin-1")]
            for group, pieces in self._pieces.items()
            for at, label, lines in pieces
        ]

    def adopt(self, pieces: list[list[Any]]) -> None:
        for at, group, label, lines in pieces:
            self.add(group, label, lines.encode("latin-1"), at)

    def since(self, cursor: float, group: str | None, most: int) -> dict[str, Any]:
        """The cursor is a time on the monotonic clock, so it holds through a restart."""
        groups = [name for name in self._pieces if group in (None, name)]
        found: list[tuple[str, str]] = []
        for at, label, lines in merge(*(reversed(self._pieces[g]) for g in groups), reverse=True):
            if at <= cursor or len(found) >= most:
                break
            text = lines.decode(errors="replace").removesuffix("\n")
            found += ((label, line) for line in reversed(text.split("\n")))
        missed = any(self._lost_until.get(name, 0) > cursor for name in groups)
        return {"lines": found[:most][::-1], "cursor": monotonic(), "missed": missed}
