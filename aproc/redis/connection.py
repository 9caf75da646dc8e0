"""The one connection on which a consumer takes its steps.

It is borrowed from the client's pool for as long as the consumer runs, and used directly: going
through the client for each step costs a quarter of a short job. Nothing is retried here.
"""

import asyncio
from typing import Any

from redis.asyncio import Redis

from aproc.text import seconds


class OwnConnection:
    def __init__(self, client: Redis) -> None:
        self._pool: Any = client.connection_pool
        self._connection: Any = None
        self._patience: float | None = None
        self._turn = asyncio.Lock()

    async def open(self) -> None:
        self._connection = connection = await self._pool.get_connection()
        # One limit for a whole command. redis-py's own starts a task for each write, on 3.11.
        self._patience, connection.socket_timeout = connection.socket_timeout, None

    async def close(self) -> None:
        async with self._turn:
            connection, self._connection = self._connection, None
            if connection:
                connection.socket_timeout = self._patience
                await self._pool.release(connection)

    async def command(self, *words: object) -> Any:
        """After an error or a cancellation, redis-py connects anew for the next."""
        try:
            async with self._turn, asyncio.timeout(self._patience or None):
                if not (connection := self._connection):
                    raise asyncio.CancelledError  # which redis-py has swallowed once
                await connection.send_packed_command(connection.pack_command(*words))
                return await connection.read_response(disable_decoding=True)
        except TimeoutError:
            raise TimeoutError(f"no answer within {seconds(self._patience or 0)}") from None
