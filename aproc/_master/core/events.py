"""The one stream of a supervisor's events, for the journal, `notify`, `status` and a host."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakSet

from aproc._host.journal import Entry
from aproc._master.core.history import History
from aproc.reports import Event, EventKind

KEPT = 1000

# These steps in a worker's life are too frequent for the journal. Only a program that embeds the
# supervisor gets them, from `Supervisor.events()`.
_STEPS = ("spawned", "ready", "draining", "exited")

# What `Supervisor.events()` calls each kind that it gives.
_EMBEDDED_KINDS: dict[str, EventKind] = {
    "spawned": "spawned",
    "ready": "ready",
    "draining": "draining",
    "exited": "exited",
    "scaled": "scaled",
    "deployed": "reloaded",
    "gave_up": "failed",
    "deploy_refused": "failed",
    "cron_failed": "failed",
    "backlog": "alert",
    "dead_letters": "alert",
}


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
    """One supervisor's events, and their readers."""

    def __init__(self) -> None:
        self.history = History()
        # This is called with each event that belongs in the journal, and with whether it is new
        # enough to be passed to `notify`.
        self.on_event: Callable[[Entry, bool], None] = lambda *_: None
        self._readers: WeakSet[Subscription] = WeakSet()
        self._ended = False

    def subscribe(self) -> Subscription:
        reader = Subscription(self._ended)
        self._readers.add(reader)
        return reader

    def emit(self, kind: str, group: str, message: str, **fields: Any) -> None:
        """`group` is empty for the instance as a whole. Fields that are None are left out."""
        now = time.time()
        if kind not in _STEPS:
            entry = {"time": round(now, 3), "kind": kind, "group": group, "message": message}
            entry |= {key: value for key, value in fields.items() if value is not None}
            self.on_event(entry, self.history.note(entry))
        name = _EMBEDDED_KINDS.get(fields["trouble"] if kind == "recovered" else kind)
        if name and (kind != "recovered" or name == "alert"):
            for reader in self._readers:
                reader.put(Event(name, now, group, message, fields.get("pid"), fields.get("index")))

    def begin(self, kind: str, group: str, message: str, **fields: Any) -> bool:
        """Emit a trouble that lasts, unless it is open already. Returns whether it was emitted."""
        if is_new := not self.history.is_open(kind, group):
            self.emit(kind, group, message, lasts=True, **fields)
        return is_new

    def recover(self, kind: str, group: str, message: str) -> bool:
        """Emit the end of a trouble, if it is open. Returns whether it was."""
        if is_open := self.history.is_open(kind, group):
            self.emit("recovered", group, message, trouble=kind)
        return is_open

    def end(self) -> None:
        self._ended = True
        for reader in self._readers:
            reader.put(None)
