"""One worker as a consumer of one queue, from the call of `consume` until its drain.

A consumer is dead when it has been silent for a few seconds and its connection is gone too, so a
worker whose loop is blocked keeps its items. Silence alone counts only after `dead_after`, which
is for a host that vanished without closing anything.

When a worker dies, nothing says which of its items was to blame, so none has a failure counted.
Instead, items that were in progress during several deaths are retried in smaller batches, while new
items go on. After two deaths only a few run at a time, after three only one, and after four it runs
with nothing beside it. If the worker dies then, that item goes to the dead letters.
"""

import asyncio
import os
import random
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
from redis.exceptions import TimeoutError as RedisTimeoutError

from aproc._redis import TROUBLE, explain, find_the_primary_anew
from aproc._text import redact
from aproc._wire.board import CONSUMERS, DEAD, DEAD_LETTERS, NONE_WAITING, SOME_WAITING
from aproc._wire.messages import Trouble
from aproc.errors import AprocError, Reject, Retry
from aproc.redis import access
from aproc.redis.scripts import ALONE, CHUNK, FEW_AT_A_TIME, MOST_BYTES, ONE_AT_A_TIME

if TYPE_CHECKING:
    from aproc._child.worker.context import Context
    from aproc.redis.queues import Queue

Data = TypeVar("Data")

_HEARTBEAT_INTERVAL = 1.0
# Seconds of silence after which a consumer with no connection is dead. After an outage of Redis,
# consumers have as long to come back.
_DEAD_AFTER_SILENCE = 3.0
_RECONCILE_INTERVAL = 2.0
_ACK_DELAY = 0.005  # the longest that an acknowledgement waits for a fetch to ride on
_MOST_IDS = 1000  # ids in one step; Lua's stack holds 8000
_CONNECTIONS = 3  # one to show that the consumer lives, one to wait for items, and one for the rest
_LONG_STREAM = 100_000
# A script copies what it reads several times over. So from this size on, in bytes, a consumer reads
# new entries with a plain command, although that takes a second round trip.
_LARGE_ITEM = 16 << 10


@dataclass(slots=True)
class Item(Generic[Data]):
    """One delivery of one item, as a handler gets it."""

    id: str
    """The same in every retry of the item. A dead letter that is replayed gets a new id."""
    data: Data
    """A stream entry's fields, or a list's value. Bytes, or text if the client decodes."""
    attempt: int
    """Which delivery this is, from 1."""


def lenient(data: bytes) -> str:
    """Decode a dead letter, which may be dead for the very reason that it is not valid text."""
    return data.decode(errors="backslashreplace")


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
        # The ending ~2 tells other consumers that this one keeps a set of the ids that it holds.
        self._me = f"{ctx.id}-{os.urandom(2).hex()}~2"
        self._step = partial(queue._step, self._me)
        self._internals = ctx._internals
        self._retention = "" if queue.retention is None else int(queue.retention * 1000)
        # How much of `_room` each item in hand takes. Only items that were in progress during
        # several deaths take any.
        self._weights: dict[str, int] = {}
        self._room = 1  # how many such items may run at a time
        self._has_warned = False
        self._most_bytes = MOST_BYTES  # the limit of one take; it shrinks after a timeout
        self._item_size = MOST_BYTES  # the largest of the last take; the first takes one item
        self._letters_from = b""  # where to look for this group's dead letters
        self._channel = queue.prefix + "consumer:"
        self._held: dict[str, Item[Any]] = {}  # the items in hand, until Redis has their outcome
        self._done: list[str] = []
        self._suspects: deque[Item[Any]] = deque()  # items that are waiting to run alone
        self._isolated = False  # whether a suspect is running, with nothing beside it
        self._is_taking = False
        self._presence: PubSub | None = None
        self._acks_due = asyncio.Event()
        self._sending_heartbeat = asyncio.Lock()
        self._reconcile_at = 0.0
        # Since when this consumer has reached Redis with no gap. Redis keeps the same time for the
        # group as a whole.
        self._steady_since = -inf
        self._redis_is_away = False
        self._closed = False

    async def run(self, concurrency: int, timeout: float | str | None) -> None:
        self._room = max(concurrency // 16, 1)
        await self._begin()
        self._internals.row[CONSUMERS] += 1
        self._internals.consumers.add(self)
        background = [
            asyncio.create_task(task) for task in (self._keep_alive(), self._keep_acking())
        ]
        try:
            await self._ctx.consume(
                self._fetch,
                self._work,
                concurrency=concurrency,
                timeout=timeout,
                on_error=self._failed,
            )
            while self._held.keys() - {item.id for item in self._suspects}:
                await self._retry_through_outages(self._take, 0)
                await asyncio.sleep(0 if self._done else 0.001)
        finally:
            self._closed = True
            self._internals.row[CONSUMERS] -= 1
            self._internals.consumers.discard(self)
            self._publish_dead_letters(False)
            await self._leave(background)

    async def _leave(self, background: list[asyncio.Task[None]]) -> None:
        """Give back what this consumer holds. If Redis is away, the others take that over later."""
        try:
            # A heartbeat that is on its way must arrive first, or it would list us as alive again.
            with suppress(*TROUBLE):
                async with asyncio.timeout(1), self._sending_heartbeat:
                    await self._take(0)
                    await self._step("release", 1, self._retention)
                    await self._drop_presence()
        finally:
            for task in background:
                task.cancel()

    async def _begin(self) -> None:
        queue, connection = self._queue, self._queue._connection
        try:
            if (await connection.server()).connection_pool.max_connections < _CONNECTIONS:
                raise AprocError(
                    f"a queue's client needs a pool of at least {_CONNECTIONS} connections"
                )
            await access.check(connection, queue.name, self._channel + self._me, queue._commands)
            await queue._known_backlog()  # this raises if the key holds another kind of queue
            await self._heartbeat()
        except TROUBLE as error:
            reason = explain(error, queue.client)
            raise AprocError(redact(f"cannot use the queue {queue.name}: {reason}")) from None

    async def _fetch(self, free: int) -> list[Item[Any]]:
        try:
            if monotonic() >= self._reconcile_at:
                # If the reply to a take is lost, Redis counts items as ours that we never got, even
                # when redis-py has retried. So we regularly give back all but those that we know
                # of.
                await self._step("release", 0, "", *self._held)
                self._reconcile_at = monotonic() + _RECONCILE_INTERVAL
            if self._is_isolating():
                return await self._isolate()
            position, items = await self._take_new(free)
            if position is not None:
                await self._queue._wait(position)
                if not (self._ctx.stopping or self._is_isolating()):
                    _, items = await self._take_new(free)
        except TROUBLE as error:
            if isinstance(error, TimeoutError | RedisTimeoutError):
                self._most_bytes, self._item_size = self._most_bytes // 4 + 1, MOST_BYTES
            await self._wait_for_redis(error)
            return []
        return items

    async def _take_new(self, free: int) -> tuple[bytes | None, list[Item[Any]]]:
        self._is_taking = True
        try:
            return await self._take(min(free, _MOST_IDS))
        finally:
            self._is_taking = False

    async def _take(self, count: int) -> tuple[bytes | None, list[Item[Any]]]:
        """Acknowledge what is done, and take new items, or else say where to wait from."""
        acks, self._done = self._done[:_MOST_IDS], self._done[_MOST_IDS:]
        try:
            if self._weights:
                self._weights = {id: n for id, n in self._weights.items() if id in self._held}
            room = self._room - sum(n for id, n in self._weights.items() if id not in acks)
            position, entries = await self._take_entries(count, room, acks)
        except BaseException:
            self._done += acks
            raise
        held, items = self._held, list[Item[Any]]()
        for id in acks:
            held.pop(id, None)
        for id, body, *past in entries:
            item = Item(id.decode(), body, past[0] if past else 1)
            held[item.id] = item
            deaths = past[1] if past else 0
            if deaths >= FEW_AT_A_TIME:
                self._weights[item.id] = self._room if deaths >= ONE_AT_A_TIME else 1
            if deaths >= ALONE:
                self._suspects.append(item)
            else:
                items.append(item)
        return None if entries else position, items

    async def _take_entries(
        self, count: int, room: int, acks: list[str]
    ) -> tuple[bytes, list[Any]]:
        is_direct = self._queue._can_read_directly and self._item_size >= _LARGE_ITEM
        limits = count, room, self._room, self._most_bytes, self._item_size, int(is_direct)
        position, largest, *entries = await self._step("take", *limits, *acks)
        if is_direct and count and not entries:
            fits = max(self._most_bytes // self._item_size, 1)
            entries = await self._queue._read_directly(self._me, min(count, CHUNK, fits))
            largest = max((sum(map(len, fields)) for _, fields in entries), default=0)
        if entries:
            self._item_size = largest
            self._most_bytes = min(self._most_bytes + self._most_bytes // 8 + 1, MOST_BYTES)
        return position, entries

    def _is_isolating(self) -> bool:
        """A suspect must be alone in its process, so all the queues of a worker pause for it."""
        return any(each._suspects or each._isolated for each in self._internals.consumers)

    async def _isolate(self) -> list[Item[Any]]:
        """Gives this consumer's next suspect, once the worker has no other item in progress."""
        for each in self._internals.consumers:
            if each._is_taking or len(each._held) > len(each._suspects):
                return []
        self._isolated = bool(self._suspects)
        if not self._suspects:
            return []
        # It leaves the list before the await, so that the other consumers see it as running.
        suspect = self._suspects.popleft()
        try:
            await self._step("isolate", suspect.id)
        except BaseException:
            self._suspects.appendleft(suspect)
            raise
        return [suspect]

    async def _work(self, item: Item[Any]) -> None:
        try:
            item.data = self._queue._data(item.data, self._queue._decode)
        except UnicodeDecodeError as error:  # no retry would cure that
            item.data = self._queue._data(item.data, lenient)
            raise Reject(f"it is not text: {error}") from None
        try:
            await self._handle(item)
        except Retry as request:
            wait = self._queue.retry_delay if request.after is None else request.after
            await self._give_back(item, "", 0, wait * 1000)
        else:
            self._done.append(item.id)
            self._acks_due.set()

    async def _give_back(
        self, item: Item[Any], reason: bytes | str, attempts: int, wait: float
    ) -> Any:
        delay = int(self._queue.retry_delay * 1000)
        outcome = await self._retry_through_outages(
            self._step, "fail", item.id, reason, attempts, delay, wait
        )
        if self._held.get(item.id) is item:
            del self._held[item.id]
        return outcome

    async def _failed(self, item: Item[Any], error: Exception) -> None:
        reason = redact(f"{type(error).__name__}: {error}")[:1000].encode(errors="replace")
        attempts = 0 if isinstance(error, Reject) else self._queue.max_attempts
        outcome = await self._give_back(item, reason, attempts, random.uniform(0.75, 1.25))
        if isinstance(outcome, bytes):
            text = f"cannot add to {self._queue.dead_letters}, so it will be tried again"
            self._log_error("burial", f"item {item.id}: {text}: {outcome.decode()}")
        elif outcome:
            self._report_burial(item.id)
        if not self._on_error:
            self._internals.failures.note(f"attempt {item.attempt} at item {item.id}", error)
        elif isawaitable(outcome := self._on_error(item, error)):
            await outcome

    def _report_burial(self, id: str) -> None:
        self._internals.row[DEAD] += 1
        self._log_error(
            "dead", f"item {id} has failed for good; it is in {self._queue.dead_letters}"
        )

    def _log_error(self, sort: str, text: str) -> None:
        if (more := self._internals.failures.allows(sort)) is not None:
            self._ctx.log.error("%s%s", text, more)

    async def _retry_through_outages(
        self, step: Callable[..., Awaitable[Any]], *args: object
    ) -> Any:
        while True:
            try:
                return await step(*args)
            except TROUBLE as error:
                await self._wait_for_redis(error)

    async def _wait_for_redis(self, error: Exception) -> None:
        if not self._redis_is_away:
            why = redact(f"waiting for Redis: {explain(error, self._queue.client)}")
            self._ctx.log.warning("%s", why)
            self._internals.tell(Trouble(why))
        self._redis_is_away = True
        self._reconcile_at = 0
        self._steady_since = monotonic()
        await find_the_primary_anew(self._queue._connection.client)
        await asyncio.sleep(0.5)

    async def _keep_acking(self) -> None:
        while not self._closed:  # redis-py can swallow a cancellation
            await self._acks_due.wait()
            await asyncio.sleep(_ACK_DELAY)
            self._acks_due.clear()
            while self._done and not self._closed:
                await self._retry_through_outages(self._take, 0)

    async def _keep_alive(self) -> None:
        while not self._closed:
            await asyncio.sleep(_HEARTBEAT_INTERVAL)
            async with self._sending_heartbeat:
                while not self._closed and await self._retry_through_outages(self._heartbeat):
                    pass
            if self._redis_is_away:
                self._redis_is_away = False
                self._ctx.log.info("Redis is back")
                self._internals.tell(Trouble(None))

    async def _heartbeat(self) -> bool:
        """Show that this consumer lives, and take over the items of dead ones.

        One step moves only so many items, so this returns whether there are more.
        """
        queue, channel = self._queue, self._channel
        judge = int(monotonic() - self._steady_since > _DEAD_AFTER_SILENCE)
        ages = int(_DEAD_AFTER_SILENCE * 1000), int(queue.dead_after * 1000)
        report = await self._step(
            "tend", channel, judge, *ages, self._retention, self._letters_from
        )
        present, more, length, has_letters, self._letters_from, *buried = report
        if has_letters >= 0:
            self._publish_dead_letters(bool(has_letters))
        if length >= _LONG_STREAM and not self._has_warned and not self._ctx.index:
            self._has_warned = True
            text = "the stream %s has %d entries, and nothing trims it; give Stream a retention"
            self._ctx.log.warning(text, queue.name, length)
        for id in buried:
            self._report_burial(id.decode())
        if not present:
            if self._presence:
                self._steady_since = monotonic()
            await self._drop_presence()
            self._presence = (await queue._connection.server()).pubsub()
            async with asyncio.timeout(_DEAD_AFTER_SILENCE):
                await self._presence.subscribe(channel + self._me)
                # This raises if an ACL forbids the channel.
                await self._presence.get_message(timeout=_DEAD_AFTER_SILENCE)
        return bool(more)

    def _publish_dead_letters(self, has_some: bool) -> None:
        """Tell the master whether any queue of this worker has dead letters, for its alert."""
        queues = self._internals.queues_with_dead_letters
        if has_some:
            queues.add(self)
        else:
            queues.discard(self)
        without_any = 0 if self._closed else NONE_WAITING  # a closed consumer no longer knows
        self._internals.row[DEAD_LETTERS] = SOME_WAITING if queues else without_any

    async def _drop_presence(self) -> None:
        presence, self._presence = self._presence, None
        if presence:
            await presence.aclose()
