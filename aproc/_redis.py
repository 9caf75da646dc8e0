"""Connecting queues and leases to Redis: to one server, through Sentinel, or to a cluster."""

import asyncio
import inspect
from contextlib import suppress
from copy import copy
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from weakref import WeakKeyDictionary

from redis.asyncio import ConnectionPool, Redis, Sentinel, SSLConnection
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.exceptions import AskError, ClusterCrossSlotError, RedisClusterException, RedisError

from aproc._config import values

Client = Redis | RedisCluster

TROUBLE = (RedisError, RedisClusterException, OSError)
"""What is raised while Redis is out of reach."""

_OPTIONS: dict[str, values.Parser] = {  # of a Sentinel or cluster URL
    **dict.fromkeys(("ssl", "ssl_check_hostname", "decode_responses"), values.boolean),
    **dict.fromkeys(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"), str),
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), values.positive_duration),
    **dict.fromkeys(("username", "password", "client_name"), str),
    **dict.fromkeys(("protocol", "health_check_interval"), values.integer(0)),
}
_SENTINEL_OPTIONS = {"db": values.integer(0), "sentinel_username": str, "sentinel_password": str}

# For each cluster client, a plain client of each node that we have needed one for.
_node_clients: WeakKeyDictionary[RedisCluster, dict[str, Redis]] = WeakKeyDictionary()


def connect(url: str, **options: Any) -> Client:
    """Make a client from one of redis-py's URLs or one of these two. Raises ValueError.

    redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE[/DB][?OPTION=VALUE]
    redis+cluster://[USER:PASSWORD@]HOST:PORT,HOST:PORT[?OPTION=VALUE]
    """
    scheme, _, kind = url.partition("://")[0].partition("+")
    if kind not in ("sentinel", "cluster"):
        return Redis.from_url(url, **options)
    parts = urlsplit(url)
    hosts = [urlsplit(f"//{each}") for each in parts.netloc.rpartition("@")[2].split(",")]
    given = {"username": parts.username, "password": parts.password}
    given = {key: unquote(value) for key, value in given.items() if value}
    known = _OPTIONS | _SENTINEL_OPTIONS if kind == "sentinel" else _OPTIONS
    options = {"ssl": scheme == "rediss"} | given | _read_options(parts.query, known) | options
    if not options["ssl"] and (unused := [key for key in options if key.startswith("ssl_")]):
        raise ValueError(f"the option {unused[0]} needs ssl=true")
    if kind == "sentinel":
        places = [(each.hostname or "", each.port or 26379) for each in hosts]
        return _through_sentinel(places, parts.path, options)
    nodes = [ClusterNode(each.hostname or "", each.port or 6379) for each in hosts]
    options = {"socket_timeout": 5, "socket_connect_timeout": 1} | options
    return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)


def _read_options(query: str, known: dict[str, values.Parser]) -> dict[str, Any]:
    options = {}
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key not in known:
            raise ValueError(
                f"the URL has an unknown option {key[:50]!r}{values.nearest(key, known)}"
            )
        try:
            options[key] = known[key](value)
        except ValueError as error:
            raise ValueError(f"the URL's option {key} {error}") from None
    return options


def _through_sentinel(places: list[tuple[str, int]], path: str, options: dict[str, Any]) -> Redis:
    service, _, db = path.strip("/").partition("/")
    if not service:
        raise ValueError("a Sentinel URL must end with the name of the service")
    options.setdefault("db", int(db or 0))
    plain = {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": None}
    plain |= {key: value for key, value in options.items() if key.startswith("ssl")}
    own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    login = own if own["password"] else {key: options.get(key) for key in own}
    sentinels = Sentinel(places, sentinel_kwargs=plain | login)
    if login["password"] and not own["password"]:
        # The sentinels may share the primary's password, or have none. One that refuses a login
        # is passed over, so each is listed again without it.
        sentinels.sentinels += Sentinel(places, sentinel_kwargs=plain).sentinels
    return sentinels.master_for(unquote(service), **options)  # type: ignore[no-any-return]


def clone(client: Client, url: str | None) -> Client:
    """A client of the same server, with connections of its own."""
    if url:
        return connect(url)
    if isinstance(client, RedisCluster):
        known, given = inspect.signature(RedisCluster).parameters, client.get_connection_kwargs()
        options: dict[str, Any] = {key: value for key, value in given.items() if key in known}
        options["ssl"] = given.get("connection_class") is SSLConnection
        nodes = [ClusterNode(n.host, n.port) for n in client.nodes_manager.startup_nodes.values()]
        return RedisCluster(startup_nodes=nodes, **options)
    pool = client.connection_pool
    options = {"connection_class": pool.connection_class, **pool.connection_kwargs}
    made = copy(client)
    made.connection_pool, made.connection = ConnectionPool(**options), None
    made.single_connection_client = False
    return made


async def server_of(client: Client, key: str) -> Redis:
    """A client of the one server that has this key, for a command that a cluster cannot route."""
    if not isinstance(client, RedisCluster):
        return client
    await client.initialize()
    node = client.nodes_manager.get_node_from_slot(client.keyslot(key))
    known = _node_clients.setdefault(client, {})
    if node.name not in known:
        options = {**node.connection_kwargs, "connection_class": node.connection_class}
        options.pop("redis_connect_func", None)  # it is the cluster client's own method
        known[node.name] = Redis(connection_pool=ConnectionPool(**options))
    return known[node.name]


def pools_of(client: Client) -> list[Any]:
    if isinstance(client, RedisCluster):
        return [each.connection_pool for each in _node_clients.get(client, {}).values()]
    pool = client.connection_pool
    sentinels = getattr(getattr(pool, "sentinel_manager", None), "sentinels", [])
    return [pool, *(sentinel.connection_pool for sentinel in sentinels)]


async def hang_up(client: Client) -> None:
    """Drop the idle connections. The next ones go to whichever server is the primary by then."""
    for each in pools_of(client):
        with suppress(*TROUBLE):
            await each.disconnect(inuse_connections=False)


async def find_the_primary_anew(client: Client) -> None:
    """Forget where the primary is, after an error. One that has died cannot redirect us."""
    await hang_up(client)
    if isinstance(client, RedisCluster):
        with suppress(*TROUBLE):
            async with asyncio.timeout(2):
                await client.nodes_manager.initialize()


async def close(client: Client) -> None:
    """Close a client's connections. It can still be used afterwards, and then connects again."""
    await hang_up(client)
    if isinstance(client, RedisCluster):
        await client.aclose()


def explain(error: BaseException, client: Client | None) -> str:
    is_redirected = isinstance(error, AskError | ClusterCrossSlotError)  # MovedError is an AskError
    if is_redirected and not isinstance(client, RedisCluster):
        return "it is a Redis Cluster; give a redis+cluster:// URL, or a RedisCluster client"
    return str(error) or "no answer in time"
