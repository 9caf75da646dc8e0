"""Delivering events to readers, at a bounded cost however slow they are."""

import asyncio
import time
from collections import deque
from typing import Self
from weakref import WeakSet

from aproc.reports import Event, EventKind

KEPT = 1000


class Subscription:
    """Events from its creation on. A reader that falls behind gets a "dropped" for the oldest."""

    def __init__(self, ended: bool) -> None:
        self._queue: deque[Event] = deque(maxlen=KEPT)
        self._dropped = 0
        self._ended = ended
        self._changed = asyncio.Event()

    def put(self, event: Event | None) -> None:
        if event is None:
            self._ended = True
        else:
            self._dropped += len(self._queue) == KEPT
            self._queue.append(event)
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._queue:
            if self._ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        if self._dropped:
            count, self._dropped = self._dropped, 0
            return Event("dropped", time.time(), "", f"{count} events were not read in time")
        return self._queue.popleft()


class Events:
    """The readers of one supervisor's events."""

    def __init__(self) -> None:
        self._readers: WeakSet[Subscription] = WeakSet()
        self._ended = False

    def subscribe(self) -> Subscription:
        reader = Subscription(self._ended)
        self._readers.add(reader)
        return reader

    def emit(
        self,
        kind: EventKind,
        group: str,
        detail: str = "",
        pid: int | None = None,
        index: int | None = None,
    ) -> None:
        for reader in self._readers:
            reader.put(Event(kind, time.time(), group, detail, pid, index))

    def end(self) -> None:
        self._ended = True
        for reader in self._readers:
            reader.put(None)
