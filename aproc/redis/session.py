"""One worker's time as a consumer of one queue.

A consumer is dead when it has been silent for a few seconds and its connection is gone too, so a
worker whose loop is blocked keeps its items. Silence alone counts only after `dead_after`, which
is for a host that vanished without closing anything.

A death blames none of the items in hand. One that has been near two deaths is run with nothing
beside it, and only a death then counts as a failed attempt.
"""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from aproc._text import redact
from aproc.child.worker.consuming import log_failure
from aproc.errors import AprocError

if TYPE_CHECKING:
    from aproc.child.worker.context import Context
    from aproc.redis.queues import Queue

Data = TypeVar("Data")

_BEAT = 1.0
_QUIET = 3.0  # also how long others get to come back, after Redis itself has been away
_RECOUNT = 2.0
_ACK_DELAY = 0.005  # the longest that an acknowledgement waits for a fetch to ride on
_MOST = 1000  # ids in one step; Lua's stack holds 8000
_TROUBLE = (RedisError, OSError)


@dataclass(slots=True)
class Item(Generic[Data]):
    """One delivery of one item, as a handler gets it."""

    id: str
    """The same in every delivery of the item."""
    data: Data
    """A stream entry's fields, or a list's value. Bytes, or text if the client decodes."""
    attempt: int
    """Which delivery this is, from 1."""


class Session(Generic[Data]):
    """One call of `consume`."""

    def __init__(
        self,
        queue: "Queue[Data]",
        ctx: "Context",
        handle: Callable[[Item[Data]], Awaitable[object]],
        on_error: Callable[[Item[Data], Exception], object] | None,
    ) -> None:
        self._queue = queue
        self._ctx = ctx
        self._handle = handle
        self._on_error = on_error
        self._me = f"{ctx.id}-{os.urandom(2).hex()}"
        self._step = partial(queue._step, self._me)
        encoder = queue.client.get_encoder()  # type: ignore[no-untyped-call]
        self._decode = encoder.decode if encoder.decode_responses else None
        self._policy = queue.max_attempts, int(queue.retry_delay * 1000)
        self._held: dict[str, Item[Any]] = {}  # until Redis has been told the outcome
        self._done: list[str] = []
        self._suspects: deque[Item[Any]] = deque()
        self._isolated = False
        self._presence: PubSub | None = None
        self._acks_due = asyncio.Event()
        self._recount_at = 0.0
        self._steady_since = -inf  # Redis knows how long the group as a whole has been
        self._away = False
        self._closed = False

    async def run(self, concurrency: int, timeout: float | str | None) -> None:
        try:
            await self._tend()
        except _TROUBLE as error:
            raise AprocError(redact(f"cannot use the queue {self._queue.name}: {error}")) from None
        chores = [asyncio.create_task(chore) for chore in (self._keep_alive(), self._keep_acking())]
        try:
            await self._ctx.consume(
                self._fetch,
                self._work,
                concurrency=concurrency,
                timeout=timeout,
                on_error=self._failed,
            )
            while self._held.keys() - {item.id for item in self._suspects}:
                await self._insist(self._take, 0)
                await asyncio.sleep(0 if self._done else 0.001)
        finally:
            self._closed = True
            for chore in chores:
                chore.cancel()
            with suppress(*_TROUBLE):  # then the others take over its items
                async with asyncio.timeout(1):
                    await self._take(0)
                    await self._step("release", 1)
                    await self._drop_presence()

    async def _fetch(self, free: int) -> list[Item[Any]]:
        try:
            if monotonic() >= self._recount_at:
                # A reply that was lost, even one that redis-py retried, leaves us holding items.
                await self._step("release", 0, *self._held)
                self._recount_at = monotonic() + _RECOUNT
            if self._suspects or self._isolated:
                return await self._isolate()
            position, items = await self._take(min(free, _MOST))
            if position is not None:
                await self._queue._wait(position)
                if not self._ctx.stopping:
                    _, items = await self._take(min(free, _MOST))
        except _TROUBLE as error:
            await self._sit_out(error)
            return []
        if self._away:
            self._away = False
            self._ctx.log.info("Redis is back")
        return items

    async def _take(self, count: int) -> tuple[bytes | None, list[Item[Any]]]:
        """Acknowledge what is done, and take new items, or else say where to wait from."""
        acks, self._done = self._done[:_MOST], self._done[_MOST:]
        try:
            position, *entries = await self._step("take", count, *acks)
        except BaseException:
            self._done += acks
            raise
        held, items = self._held, list[Item[Any]]()
        for id in acks:
            held.pop(id, None)
        for id, body, *past in entries:
            item = Item(id.decode(), body, past[0] if past else 1)
            held[item.id] = item
            (self._suspects if past and past[1] > 1 else items).append(item)
        return None if entries else position, items

    async def _isolate(self) -> list[Item[Any]]:
        if len(self._held) > len(self._suspects):
            return []
        self._isolated = bool(self._suspects)
        if not self._suspects:
            return []
        await self._step("isolate", self._suspects[0].id)
        return [self._suspects.popleft()]

    async def _work(self, item: Item[Any]) -> None:
        item.data = self._queue._data(item.data, self._decode)
        await self._handle(item)
        self._done.append(item.id)
        self._acks_due.set()

    async def _failed(self, item: Item[Any], error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace")
        buried = await self._insist(self._step, "fail", item.id, reason, *self._policy)
        if self._held.get(item.id) is item:
            del self._held[item.id]
        if buried:
            self._report_burial(item.id)
        if not self._on_error:
            log_failure(self._ctx, f"attempt {item.attempt} at item {item.id}", error)
        elif isawaitable(outcome := self._on_error(item, error)):
            await outcome

    def _report_burial(self, id: str) -> None:
        self._ctx.log.error(
            "item %s has failed for good; it is in %s", id, self._queue.dead_letters
        )

    async def _insist(self, step: Callable[..., Awaitable[Any]], *args: object) -> Any:
        while True:
            try:
                return await step(*args)
            except _TROUBLE as error:
                await self._sit_out(error)

    async def _sit_out(self, error: Exception) -> None:
        if not self._away:
            self._ctx.log.warning("%s", redact(f"waiting for Redis: {error}"))
        self._away = True
        self._recount_at = 0
        self._steady_since = monotonic()
        await asyncio.sleep(0.5)

    async def _keep_acking(self) -> None:
        while not self._closed:  # redis-py can swallow a cancellation
            await self._acks_due.wait()
            await asyncio.sleep(_ACK_DELAY)
            self._acks_due.clear()
            while self._done and not self._closed:
                await self._insist(self._take, 0)

    async def _keep_alive(self) -> None:
        while not self._closed:
            await asyncio.sleep(_BEAT)
            await self._insist(self._tend)

    async def _tend(self) -> None:
        queue = self._queue
        channel = queue.prefix + "consumer:"
        judge = int(monotonic() - self._steady_since > _QUIET)
        ages = int(_QUIET * 1000), int(queue.dead_after * 1000)
        present, *buried = await self._step("tend", channel, judge, *ages, *self._policy)
        for id in buried:
            self._report_burial(id.decode())
        if not present:
            if self._presence:
                self._steady_since = monotonic()
            await self._drop_presence()
            self._presence = queue.client.pubsub()
            await self._presence.subscribe(channel + self._me)

    async def _drop_presence(self) -> None:
        presence, self._presence = self._presence, None
        if presence:
            await presence.aclose()
