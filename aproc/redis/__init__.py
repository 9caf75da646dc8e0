"""Queues on Redis that lose nothing: `Stream` and `ListQueue`. Needs the `redis` extra."""

from importlib.util import find_spec

from aproc._extras import missing_extra

if not find_spec("redis"):
    raise ImportError(missing_extra("aproc.redis", "redis").message)

from aproc.redis.queues import DeadLetter, ListQueue, Stream
from aproc.redis.session import Item

__all__ = ["DeadLetter", "Item", "ListQueue", "Stream"]
