"""Counting a stream's unread entries, where Redis cannot say how many there are.

The only way is to read them. A probe asks every second, so each full page that has been counted is
remembered for a while, and only the two ends of a long backlog are read again.
"""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple

_REMEMBERED_FOR = 30.0  # seconds; an entry that is deleted by hand may be counted for that long


class Page(NamedTuple):
    """The entries whose ids are above `after`, up to and including `last`."""

    after: bytes
    last: bytes
    entries: int


def _order(id: bytes) -> list[int]:
    return [int(part) for part in id.split(b"-")]


class UnreadCounter:
    """`count(after, last)` gives one page: its size, its last id and whether it is full."""

    def __init__(self, count: Callable[[bytes, bytes], Awaitable[Any]]) -> None:
        self._count = count
        self._pages: list[Page] = []
        self._forget_at = 0.0

    async def after(self, position: bytes) -> int:
        """How many entries have an id above this one."""
        if monotonic() >= self._forget_at:
            self._pages, self._forget_at = [], monotonic() + _REMEMBERED_FOR
        kept = [page for page in self._pages if _order(page.after) >= _order(position)]
        head = await self._read(position, kept[0].after) if kept else []
        tail = await self._read(kept[-1].last if kept else position, b"+")
        self._pages = kept + tail[:-1]
        return sum(page.entries for page in head + kept + tail)

    async def _read(self, after: bytes, last: bytes) -> list[Page]:
        pages, is_full = [], True
        while is_full:
            entries, end, is_full = await self._count(after, last)
            pages.append(Page(after, end, entries))
            after = end
        return pages
