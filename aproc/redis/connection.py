"""A queue's way to Redis, from any event loop and any thread.

redis-py's connections belong to the loop that made them. But a queue at the top of a module may be
used by one test's loop after another, or by sync code that makes a loop for each call.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from threading import current_thread, main_thread
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.cluster import RedisCluster
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError, ResponseError

from aproc._redis import Client, clone, close, pools_of, server_of

ANSWER_TIMEOUT = 10.0  # a primary that has vanished closes no connection


class QueueConnection:
    """Sends a queue's commands. Replies stay bytes, since one item may not be valid text."""

    def __init__(self, client: Client, url: str | None, key: str) -> None:
        self.client = client
        self._url = url
        self._key = key
        self._loop: asyncio.AbstractEventLoop | None = None
        self._clones: dict[asyncio.AbstractEventLoop, Client] = {}

    def move_to_this_loop(self) -> None:
        loop = asyncio.get_running_loop()
        if self._loop not in (None, loop):
            if isinstance(self.client, RedisCluster):
                self.client = clone(self.client, self._url)
            for pool in pools_of(self.client):
                pool.reset()
        self._loop = loop

    def _client_of_this_loop(self) -> tuple[Client, bool]:
        """The client for the running event loop, and whether that loop is new to us."""
        if (loop := asyncio.get_running_loop()) is self._loop:
            return self.client, False
        if current_thread() is main_thread() and not (self._loop and self._loop.is_running()):
            self.move_to_this_loop()
            return self.client, True
        if found := self._clones.get(loop):
            return found, False
        live = {each: kept for each, kept in self._clones.items() if not each.is_closed()}
        # The dict is replaced and not changed, since other threads may be reading it.
        self._clones = live | {loop: (made := clone(self.client, self._url))}
        return made, True

    async def command(self, *words: object, after: Sequence[object] = (), script: str = "") -> Any:
        """Send `after` first, if it is given. For EVALSHA, `script` is the script's source."""
        client: Any
        client, is_new = self._client_of_this_loop()
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                if after:
                    await client.execute_command(*after)
                try:
                    return await client.execute_command(*words, **{NEVER_DECODE: True})
                except NoScriptError:
                    words = "EVAL", script, *words[2:]
                    return await client.execute_command(*words, **{NEVER_DECODE: True})
        finally:
            if is_new:
                await _close_after_sync_code(client)

    @asynccontextmanager
    async def several_commands(self) -> AsyncIterator[None]:
        """For a method that sends more than one, so that sync code's client is closed after all."""
        client, is_new = self._client_of_this_loop()
        try:
            yield
        finally:
            if is_new:
                await _close_after_sync_code(client)

    async def server(self) -> Redis:
        """For a consumer: the one server that has the queue."""
        return await server_of(self.client, self._key)

    async def raw(self, *words: Any) -> Any:
        """For a consumer: the reply as Redis gives it, without redis-py's own parsing."""
        async with asyncio.timeout(ANSWER_TIMEOUT), (await self.server()).client() as one:
            line: Any = one.connection
            await line.send_command(*words)
            return await line.read_response(disable_decoding=True)

    async def block(self, *words: Any) -> None:
        """Send a blocking command, only to wait for an item.

        Its reply is turned off, or Redis would send the item to every idle consumer.
        """
        quiet = [("CLIENT", "REPLY", "OFF"), words, ("CLIENT", "REPLY", "ON"), ("ECHO", "over")]
        async with asyncio.timeout(ANSWER_TIMEOUT), (await self.server()).client() as one:
            line: Any = one.connection
            await line.send_packed_command(line.pack_commands(quiet))
            reply = None
            while reply != b"over":
                with suppress(ResponseError):  # an ACL may forbid CLIENT
                    reply = await line.read_response(disable_decoding=True)


async def _close_after_sync_code(client: Client) -> None:
    """Sync code makes a new event loop for each call, so its connection is never used again."""
    if len(asyncio.all_tasks()) == 1:
        await close(client)
