"""Connecting to Redis, for queues and for leases."""

from contextlib import suppress
from copy import copy
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis, Sentinel
from redis.exceptions import RedisError


def connect(url: str, **options: Any) -> Redis:
    """Also takes redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE[/DB]."""
    if not url.startswith("redis+sentinel://"):
        return Redis.from_url(url, **options)
    parts = urlsplit(url)
    hosts = [urlsplit(f"//{each}") for each in parts.netloc.rpartition("@")[2].split(",")]
    service, _, db = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("a Sentinel URL must end with the name of the service")
    sentinels = Sentinel(
        [(each.hostname or "", each.port or 26379) for each in hosts],
        sentinel_kwargs={"socket_timeout": 1, "socket_connect_timeout": 1, "retry": None},
    )
    user, password = (each and unquote(each) for each in (parts.username, parts.password))
    options |= {"username": user or None, "password": password, "db": int(db or 0)}
    return sentinels.master_for(unquote(service), **options)  # type: ignore[no-any-return]


def twin(client: Redis, url: str | None) -> Redis:
    """A client of the same server, with connections of its own."""
    if url:
        return connect(url)
    pool = client.connection_pool
    options = {"connection_class": pool.connection_class, **pool.connection_kwargs}
    made = copy(client)
    made.connection_pool, made.connection = ConnectionPool(**options), None
    made.single_connection_client = False
    return made


def pools_of(client: Redis) -> list[Any]:
    pool = client.connection_pool
    sentinels = getattr(getattr(pool, "sentinel_manager", None), "sentinels", [])
    return [pool, *(sentinel.connection_pool for sentinel in sentinels)]


async def hang_up(client: Redis) -> None:
    """Drop the idle connections. The next ones go to whichever server is the primary by then."""
    for each in pools_of(client):
        with suppress(RedisError, OSError):
            await each.disconnect(inuse_connections=False)
