"""The two kinds of queue, which differ only in how items are stored and waited for."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from threading import current_thread, main_thread
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypedDict, TypeVar, Unpack

import redis
from redis.asyncio import Redis
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError, ResponseError

from aproc._child.worker.consuming import awaitable
from aproc._config import values
from aproc._extras import check_version
from aproc._redis import connect, hang_up, pools_of, twin
from aproc.errors import AprocError
from aproc.redis import primitives, scripts
from aproc.redis.session import Item, Session, lenient

if TYPE_CHECKING:
    from aproc._child.worker.context import Context

check_version("redis", redis.__version__)

Data = TypeVar("Data")

_RETENTION = 600.0
_PAGE = 100
_ANSWER = 10.0  # a primary that has vanished closes no connection
_WAIT = 0.5  # well inside redis-py's socket timeout, and a drain waits this long at most


@dataclass(frozen=True, slots=True)
class DeadLetter(Generic[Data]):
    """An item that has failed for good. A list keeps only its data."""

    id: str
    data: Data
    error: str


class QueueKeywords(TypedDict, total=False):
    """The options that both kinds of queue take. docs/queues.md explains each."""

    group: str
    max_attempts: int
    retry_delay: float | str
    dead_after: float | str


class Queue(ABC, Generic[Data]):
    """What a Stream and a ListQueue have in common."""

    _scripts: ClassVar[dict[str, str]]
    _length: ClassVar[str]  # the command

    def __init__(
        self,
        client: Redis | str,
        name: str,
        *,
        group: str = "workers",
        max_attempts: int = 20,
        retry_delay: float | str = 1.0,
        dead_after: float | str = 60.0,
    ) -> None:
        """`client` is a `redis.asyncio.Redis` or a URL. Nothing connects until it is used."""
        self.client = connect(client) if isinstance(client, str) else client
        if not isinstance(self.client, Redis):
            raise TypeError("the client must be a redis.asyncio.Redis, or a URL")
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {max_attempts!r}")
        self.name = name
        self.group = group
        self.dead_letters = f"{name}:dead"
        self.max_attempts = max_attempts
        self.retry_delay = values.duration(retry_delay)
        self.dead_after = values.positive_duration(dead_after)
        self.retention: float | None = None
        self.prefix = f"aproc:{{{name}}}:{group}:"
        self._retention_key = f"aproc:{{{name}}}:retention"
        keys = [name, self.dead_letters, self._retention_key]
        keys += [self.prefix + key for key in scripts.KEYS]
        encoder = self.client.get_encoder()  # type: ignore[no-untyped-call]
        encode, self._decode = encoder.encode, encoder.decode if encoder.decode_responses else None
        self._url = client if isinstance(client, str) else None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._twins: dict[asyncio.AbstractEventLoop, Redis] = {}
        self._preamble = [encode(word) for word in (len(keys), *keys, group)]
        self._digests = {
            step: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
            for step, source in self._scripts.items()
        }

    async def consume(
        self,
        ctx: "Context",
        handle: Callable[[Item[Data]], object],
        *,
        concurrency: int = 1,
        timeout: float | str | None = None,
        on_error: Callable[[Item[Data], Exception], object] | None = None,
    ) -> None:
        """Run `handle(item)` for each item until drained. One that raises is tried again later.

        A plain function runs on one of `concurrency` threads. `handle` may raise `aproc.Retry` or
        `aproc.Reject`. `timeout` and `on_error` are those of `ctx.consume`.
        """
        if asyncio.get_running_loop() is not self._loop:
            self._settle()
        with awaitable(ctx._internals, handle, concurrency) as run:
            await Session(self, ctx, run, on_error).run(concurrency, timeout)

    async def oldest_age(self) -> float:
        """Seconds since the oldest item that this group has not finished was added, or 0.

        A list does not say when a value was pushed, so there it counts from when it was taken.
        """
        return int(await self._step("", "age")) / 1000

    async def dead(self, limit: int = 100) -> list[DeadLetter[Data]]:
        """This group's dead letters, oldest first."""
        found: list[DeadLetter[Data]] = []
        cursor = None
        while cursor != b"" and len(found) < limit:
            cursor, page = await self._step("", "dead", cursor or "", _PAGE, 0)
            for id, body, error in page:
                data = self._data(body, self._decode and lenient)
                found.append(DeadLetter(id.decode(), data, lenient(error)))
        return found[:limit]

    async def replay(self) -> int:
        """Hand this group's dead letters to it again, and to no other. Returns how many."""
        count, cursor, most = 0, None, await self._command(self._length, self.dead_letters)
        for done in range(0, most, _PAGE):  # not those that fail again meanwhile
            cursor, page = await self._step("", "dead", cursor or "", min(_PAGE, most - done), 1)
            count += len(page)
        return count

    async def backlog(self) -> int:
        """The items that this group has not finished: new, in hand, or waiting for a retry."""
        try:
            return int(await self._step("", "backlog"))
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            kind = type(self).__name__
            raise AprocError(f"the Redis key {self.name} does not hold a {kind}") from None

    def _settle(self) -> None:
        """Connections belong to a loop, and each of a user's tests has a new one."""
        for pool in pools_of(self.client) if self._loop else ():
            pool.reset()
        self._loop = asyncio.get_running_loop()

    async def _command(self, *words: object, after: Sequence[object] = ()) -> Any:
        """The reply is undecoded, or one item that is not text would fail every read."""
        client, is_new = self.client, False
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if current_thread() is main_thread() and not (self._loop and self._loop.is_running()):
                self._settle()
                is_new = True
            else:
                client, is_new = self._twin_for(loop)
        try:
            async with asyncio.timeout(_ANSWER):
                if after:
                    await client.execute_command(*after)  # type: ignore[no-untyped-call]
                return await client.execute_command(*words, **{NEVER_DECODE: True})  # type: ignore[no-untyped-call]
        finally:
            if is_new and len(asyncio.all_tasks()) == 1:  # sync code makes a loop for each call
                await hang_up(client)

    def _twin_for(self, loop: asyncio.AbstractEventLoop) -> tuple[Redis, bool]:
        """The client of another thread's loop, and whether it has just been made."""
        if found := self._twins.get(loop):
            return found, False
        live = {each: kept for each, kept in self._twins.items() if not each.is_closed()}
        self._twins = live | {loop: (made := twin(self.client, self._url))}  # others may read it
        return made, True

    async def _block(self, *words: Any) -> None:
        """Send a blocking command with its reply off, or every idle consumer would get the item."""
        quiet = [("CLIENT", "REPLY", "OFF"), words, ("CLIENT", "REPLY", "ON"), ("ECHO", "over")]
        async with asyncio.timeout(_ANSWER), self.client.client() as one:
            line: Any = one.connection
            await line.send_packed_command(line.pack_commands(quiet))
            reply = None
            while reply != b"over":
                with suppress(ResponseError):  # an ACL may forbid CLIENT
                    reply = await line.read_response(disable_decoding=True)

    async def _step(self, consumer: str, step: str, *args: object) -> Any:
        rest = (*self._preamble, consumer, *args)
        try:
            return await self._command("EVALSHA", self._digests[step], *rest)
        except NoScriptError:
            return await self._command("EVAL", self._scripts[step], *rest)

    @abstractmethod
    async def _wait(self, position: bytes) -> None:
        """Return when there may be a new item, or soon. It takes nothing, so loses nothing."""

    @abstractmethod
    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Data: ...


class Stream(Queue[dict[Any, Any]]):
    """A Redis stream, read through a consumer group. An item's data is its fields."""

    _scripts = scripts.build(primitives.STREAM)
    _length = "XLEN"

    def __init__(
        self,
        client: Redis | str,
        name: str,
        *,
        retention: float | str | None = None,
        **options: Unpack[QueueKeywords],
    ) -> None:
        """An entry that every group has finished is trimmed once it is older than `retention`.

        By default that is 10 minutes for a stream that `put` writes to, and otherwise for ever.
        """
        super().__init__(client, name, **options)
        self.retention = None if retention is None else values.duration(retention)
        self._mark_at = 0.0

    async def put(self, fields: Mapping[Any, Any]) -> str:
        """Add an item, as XADD does, and return its id."""
        if not isinstance(fields, Mapping):
            raise TypeError(f"a stream's item is a dict of fields, not {type(fields).__name__}")
        if not fields:
            raise ValueError("a stream's item must have at least one field")
        mark: Sequence[object] = ()
        if monotonic() >= self._mark_at:  # for its consumers, who may be told nothing else
            kept_for = int(1000 * (_RETENTION if self.retention is None else self.retention))
            mark = "SET", self._retention_key, kept_for, *["NX"] * (self.retention is None)
        id = await self._command("XADD", self.name, "*", *chain(*fields.items()), after=mark)
        self._mark_at = monotonic() + 60 if mark else self._mark_at
        return id if isinstance(id, str) else str(id.decode())

    async def _wait(self, position: bytes) -> None:
        limits = "COUNT", 1, "BLOCK", int(_WAIT * 1000)
        await self._block("XREAD", *limits, "STREAMS", self.name, position)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> dict[Any, Any]:
        parts = map(decode, body) if decode else iter(body)
        return dict(zip(parts, parts, strict=True))


class ListQueue(Queue[Any]):
    """A Redis list that producers LPUSH to. An item's data is the value that was pushed."""

    _scripts = scripts.build(primitives.LIST)
    _length = "LLEN"

    async def put(self, value: bytes | str) -> None:
        """Add an item, as LPUSH does."""
        await self._command("LPUSH", self.name, value)

    async def _wait(self, position: bytes) -> None:
        await self._block("BLMOVE", self.name, self.name, "RIGHT", "RIGHT", _WAIT)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Any:
        return decode(body) if decode else body
