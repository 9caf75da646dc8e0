"""The two kinds of queue, which differ only in how items are stored and waited for."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypedDict, TypeVar, Unpack

import redis
from redis.asyncio.cluster import RedisCluster
from redis.exceptions import ResponseError

from aproc._child.worker.consuming import awaitable
from aproc._config import values
from aproc._extras import check_version
from aproc._redis import Client, connect
from aproc.errors import AprocError
from aproc.redis import access, primitives, scripts
from aproc.redis.connection import QueueConnection
from aproc.redis.counting import UnreadCounter
from aproc.redis.session import Item, Session, lenient

if TYPE_CHECKING:
    from aproc._child.worker.context import Context

check_version("redis", redis.__version__)

Data = TypeVar("Data")

_RETENTION = 600.0
_PAGE = 100
# Seconds of one wait for an item. It is well inside redis-py's socket timeout, and is the longest
# that an idle consumer delays a drain.
_WAIT = 0.5


@dataclass(frozen=True, slots=True)
class DeadLetter(Generic[Data]):
    """An item that has failed for good."""

    id: str
    """The id that the item had. `replay` and `purge` take it."""
    data: Data
    """As in `Item.data`."""
    error: str
    """Why it failed. Empty for a list's letter that a version before 0.3 has buried."""


class QueueKeywords(TypedDict, total=False):
    """The options that both kinds of queue take. docs/queues.md explains each."""

    group: str
    max_attempts: int
    retry_delay: float | str
    dead_after: float | str


class Queue(ABC, Generic[Data]):
    """What a Stream and a ListQueue have in common."""

    _scripts: ClassVar[dict[str, str]]
    _length: ClassVar[str]  # the command that counts its dead letters
    _commands: ClassVar[str]  # every command that it needs, for the check of an ACL
    _can_read_directly = False

    def __init__(
        self,
        client: Client | str,
        name: str,
        *,
        group: str = "workers",
        max_attempts: int = 20,
        retry_delay: float | str = 1.0,
        dead_after: float | str = 60.0,
    ) -> None:
        """`client` is redis-py's async `Redis` or `RedisCluster`, or a URL."""
        self.client = connect(client) if isinstance(client, str) else client
        if not isinstance(self.client, Client):
            raise TypeError("the client must be a redis.asyncio.Redis or RedisCluster, or a URL")
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {max_attempts!r}")
        self.name = name
        self.group = group
        tagged, self.dead_letters = f"{{{name}}}", f"{name}:dead"
        if isinstance(self.client, RedisCluster):
            tagged = _in_its_slot(name)
            self.dead_letters = f"{tagged}:dead"
        self.max_attempts = max_attempts
        self.retry_delay = values.duration(retry_delay)
        self.dead_after = values.positive_duration(dead_after)
        self.retention: float | None = None
        self.prefix = f"aproc:{tagged}:{group}:"
        self._retention_key = f"aproc:{tagged}:retention"
        keys = [name, self.dead_letters, self._retention_key, f"aproc:{tagged}:reasons"]
        keys += [self.prefix + key for key in scripts.KEYS]
        encoder = self.client.get_encoder()
        encode, self._decode = encoder.encode, encoder.decode if encoder.decode_responses else None
        self._connection = QueueConnection(
            self.client, client if isinstance(client, str) else None, name
        )
        self._unread = UnreadCounter(lambda after, last: self._step("", "count", after, last))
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
        self._connection.move_to_this_loop()
        with awaitable(ctx._internals, handle, concurrency) as run:
            await Session(self, ctx, run, on_error).run(concurrency, timeout)

    async def oldest_age(self) -> float:
        """Seconds since the oldest item that this group has not finished was added, or 0.

        A list does not say when a value was pushed, so there it counts from when it was taken.
        """
        return int(await self._step("", "age")) / 1000

    async def dead(self, limit: int = 100) -> list[DeadLetter[Data]]:
        """This group's dead letters, oldest first. The groups of a list share theirs."""
        found: list[DeadLetter[Data]] = []
        cursor, seen = b"", 1
        async with self._connection.several_commands():
            while seen and len(found) < limit:
                cursor, seen, page = await self._step("", "dead", cursor, _PAGE, "list")
                for id, body, error in page:
                    data = self._data(body, self._decode and lenient)
                    found.append(DeadLetter(id.decode(), data, lenient(error)))
        return found[:limit]

    async def replay(self, ids: Iterable[str] | None = None) -> int:
        """Hand the dead letters with these ids, or all, to this group again. Returns how many."""
        async with self._connection.several_commands():
            return len(await self._remove_dead("replay", ids))

    async def purge(self, ids: Iterable[str] | None = None) -> int:
        """Delete this group's dead letters with these ids, or all of them. Returns how many."""
        async with self._connection.several_commands():
            return len(await self._remove_dead("purge", ids))

    async def _count_dead(self) -> int:
        count, cursor, seen = 0, b"", 1
        while seen:
            cursor, seen, page = await self._step("", "dead", cursor, _PAGE, "count")
            count += len(page)
        return count

    async def _remove_dead(self, action: str, ids: Iterable[str] | None) -> list[str]:
        wanted = None if ids is None else [ids] if isinstance(ids, str) else list(ids)
        removed: list[str] = []
        # A replayed item may fail again while this runs. So only the letters that are there now are
        # looked at, or that item would be replayed twice.
        left = await self._connection.command(self._length, self.dead_letters)
        cursor, seen = b"", 1
        while seen and left > 0 and wanted != []:
            words = cursor, min(_PAGE, left), action, *(wanted or ())
            cursor, seen, page = await self._step("", "dead", *words)
            left -= seen
            removed += (id.decode() for id in page)
        return removed

    async def backlog(self) -> int:
        """The items that this group has not finished: new, in hand, or waiting for a retry."""
        async with self._connection.several_commands():
            count, *uncounted = await self._known_backlog()
            return int(count) + (await self._unread.after(*uncounted) if uncounted else 0)

    async def _known_backlog(self) -> Any:
        """What Redis can count at once, and then the id after which it cannot, if there is one."""
        try:
            return await self._step("", "backlog")
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            kind = type(self).__name__
            raise AprocError(f"the Redis key {self.name} does not hold a {kind}") from None

    async def _step(self, consumer: str, step: str, *args: object) -> Any:
        rest = (*self._preamble, consumer, *args)
        digest, source = self._digests[step], self._scripts[step]
        return await self._connection.command("EVALSHA", digest, *rest, script=source)

    async def _read_directly(self, consumer: str, count: int) -> list[Any]:
        """Take new entries with a plain command, if this kind of queue has one."""
        raise NotImplementedError

    @abstractmethod
    async def _wait(self, position: bytes) -> None:
        """Wait a short time for a new item. This takes no item, so cancelling it loses none."""

    @abstractmethod
    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Data: ...


def _in_its_slot(name: str) -> str:
    """What another key must contain, for a cluster to keep it on the same node as this one."""
    if re.match(r"[^{]*\{[^}]+\}", name):
        return name  # it has a hash tag of its own
    if "}" in name:
        raise ValueError(f"on a cluster, a queue's name can have a }} only in a hash tag: {name!r}")
    return f"{{{name}}}"


class Stream(Queue[dict[Any, Any]]):
    """A Redis stream, read through a consumer group. An item's data is its fields."""

    _scripts = scripts.build(primitives.STREAM)
    _length = "XLEN"
    _commands = access.STREAM
    _can_read_directly = True

    def __init__(
        self,
        client: Client | str,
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
        # The consumers may have been given no `retention`, so the producer leaves one in Redis for
        # them.
        if monotonic() >= self._mark_at:
            kept_for = int(1000 * (_RETENTION if self.retention is None else self.retention))
            only_if_unset = ["NX"] if self.retention is None else []
            mark = "SET", self._retention_key, kept_for, *only_if_unset
        id = await self._connection.command(
            "XADD", self.name, "*", *chain(*fields.items()), after=mark
        )
        self._mark_at = monotonic() + 60 if mark else self._mark_at
        return id if isinstance(id, str) else str(id.decode())

    async def _read_directly(self, consumer: str, count: int) -> list[Any]:
        words = "GROUP", self.group, consumer, "COUNT", count, "STREAMS", self.name, ">"
        reply = await self._connection.raw("XREADGROUP", *words) or {}
        return [entry for entries in dict(reply).values() for entry in entries]

    async def _wait(self, position: bytes) -> None:
        limits = "COUNT", 1, "BLOCK", int(_WAIT * 1000)
        await self._connection.block("XREAD", *limits, "STREAMS", self.name, position)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> dict[Any, Any]:
        parts = map(decode, body) if decode else iter(body)
        return dict(zip(parts, parts, strict=True))


class ListQueue(Queue[Any]):
    """A Redis list that producers LPUSH to. An item's data is the value that was pushed."""

    _scripts = scripts.build(primitives.LIST)
    _length = "LLEN"
    _commands = access.LIST

    async def put(self, value: bytes | str) -> None:
        """Add an item, as LPUSH does."""
        await self._connection.command("LPUSH", self.name, value)

    async def _wait(self, position: bytes) -> None:
        await self._connection.block("BLMOVE", self.name, self.name, "RIGHT", "RIGHT", _WAIT)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Any:
        return decode(body) if decode else body
