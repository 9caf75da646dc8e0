"""The two kinds of queue, which differ only in how items are stored and waited for."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import redis
from redis.asyncio import Redis
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError, ResponseError

from aproc._config import values
from aproc._extras import check_version
from aproc.errors import AprocError
from aproc.redis import scripts
from aproc.redis.session import Item, Session

if TYPE_CHECKING:
    from aproc.child.worker.context import Context

check_version("redis", redis.__version__)

Data = TypeVar("Data")

_WAIT = 0.5  # well inside redis-py's socket timeout, and a drain waits this long at most


def _command(client: Redis, *words: object) -> Any:
    # Undecoded, or one item that is not text would fail every read that includes it.
    return client.execute_command(*words, **{NEVER_DECODE: True})  # type: ignore[no-untyped-call]


class Queue(ABC, Generic[Data]):
    """What a Stream and a ListQueue have in common."""

    _scripts: ClassVar[dict[str, str]]
    _keys: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        client: Redis | str,
        name: str,
        *,
        group: str = "workers",
        max_attempts: int = 5,
        retry_delay: float | str = 1.0,
        dead_after: float | str = 60.0,
    ) -> None:
        """`client` is a `redis.asyncio.Redis` or a URL. Nothing connects until it is used."""
        self.client = Redis.from_url(client) if isinstance(client, str) else client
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
        self.prefix = f"aproc:{{{name}}}:{group}:"
        keys = [name, self.dead_letters, *(self.prefix + key for key in self._keys)]
        encode = self.client.get_encoder().encode  # type: ignore[no-untyped-call]
        self._preamble = [encode(word) for word in (len(keys), *keys, group)]
        self._digests = {
            step: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
            for step, source in self._scripts.items()
        }

    async def consume(
        self,
        ctx: "Context",
        handle: Callable[[Item[Data]], Awaitable[object]],
        *,
        concurrency: int = 1,
        timeout: float | str | None = None,
        on_error: Callable[[Item[Data], Exception], object] | None = None,
    ) -> None:
        """Run `handle(item)` for each item until drained. One that raises is tried again later."""
        await Session(self, ctx, handle, on_error).run(concurrency, timeout)

    async def backlog(self) -> int:
        """The items that this group has not finished: new, in hand, or waiting for a retry."""
        try:
            return int(await self._step("", "backlog"))
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            kind = type(self).__name__
            raise AprocError(f"the Redis key {self.name} does not hold a {kind}") from None

    async def _step(self, consumer: str, step: str, *args: object) -> Any:
        rest = (*self._preamble, consumer, *args)
        try:
            return await _command(self.client, "EVALSHA", self._digests[step], *rest)
        except NoScriptError:
            return await _command(self.client, "EVAL", self._scripts[step], *rest)

    @abstractmethod
    async def _wait(self, position: bytes) -> None:
        """Return when there may be a new item, or soon. It takes nothing, so loses nothing."""

    @abstractmethod
    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Data: ...


class Stream(Queue[dict[Any, Any]]):
    """A Redis stream, read through a consumer group. An item's data is its fields."""

    _scripts = scripts.build(scripts.STREAM)
    _keys = scripts.STREAM_KEYS

    async def put(self, fields: Mapping[Any, Any]) -> None:
        """Add an item, as XADD does."""
        if not isinstance(fields, Mapping):
            raise TypeError(f"a stream's item is a dict of fields, not {type(fields).__name__}")
        await self.client.xadd(self.name, dict(fields))

    async def _wait(self, position: bytes) -> None:
        limits = "COUNT", 1, "BLOCK", int(_WAIT * 1000)
        await _command(self.client, "XREAD", *limits, "STREAMS", self.name, position)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> dict[Any, Any]:
        parts = map(decode, body) if decode else iter(body)
        return dict(zip(parts, parts, strict=True))


class ListQueue(Queue[Any]):
    """A Redis list that producers LPUSH to. An item's data is the value that was pushed."""

    _scripts = scripts.build(scripts.LIST)
    _keys = scripts.LIST_KEYS

    async def put(self, value: bytes | str) -> None:
        """Add an item, as LPUSH does."""
        await _command(self.client, "LPUSH", self.name, value)

    async def _wait(self, position: bytes) -> None:
        await _command(self.client, "BLMOVE", self.name, self.name, "RIGHT", "RIGHT", _WAIT)

    def _data(self, body: Any, decode: Callable[[bytes], Any] | None) -> Any:
        return decode(body) if decode else body
