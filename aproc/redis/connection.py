"""The one connection on which a consumer takes its steps.

It is borrowed from the client's pool for as long as the consumer runs, and used directly, with the
client's retry policy and time limit. Going through the client costs a quarter of a short job.
"""

import asyncio
from typing import Any

from redis import exceptions
from redis.asyncio import Redis

from aproc.text import seconds
from aproc.timers import TimerWheel

_TICKS = 5  # in one socket timeout. A blocked loop makes only one, so Redis is not blamed for it


class OwnConnection:
    def __init__(self, client: Redis) -> None:
        self._pool: Any = client.connection_pool
        self._connection: Any = None
        self._patience: float | None = None
        self._turn = asyncio.Lock()
        self._wheel = TimerWheel()
        self._watched: asyncio.Timeout | None = None
        self._ticks = 0

    async def open(self) -> None:
        self._connection = await self._pool.get_connection()
        self._patience = self._connection.socket_timeout
        if self._patience:
            self._wheel.every(self._patience / _TICKS, self._tick)

    async def close(self) -> None:
        try:
            async with self._turn:
                connection, self._connection = self._connection, None
                if connection:
                    connection.socket_timeout = self._patience
                    await self._pool.release(connection)
        finally:
            self._wheel.close()

    async def command(self, *words: object) -> Any:
        async with self._turn:
            if not (connection := self._connection):
                raise asyncio.CancelledError  # which redis-py has swallowed once
            return await connection.retry.call_with_retry(
                lambda: self._exchange(connection, words), lambda _: connection.disconnect()
            )

    async def _exchange(self, connection: Any, words: tuple[object, ...]) -> Any:
        """redis-py disconnects on an error or a cancellation, and connects again to send."""
        if connection.should_reconnect():
            await connection.disconnect()
        # Its own time limit starts a task for each write, so it is left only the connecting.
        connected = connection.is_connected
        connection.socket_timeout = None if connected else self._patience
        try:
            async with asyncio.timeout(None) as limit:
                self._watched, self._ticks = limit if connected else None, 0
                await connection.send_packed_command(connection.pack_command(*words))
                return await connection.read_response(disable_decoding=True)
        except TimeoutError:
            raise exceptions.TimeoutError(f"no answer in {seconds(self._patience or 0)}") from None
        finally:
            self._watched = None

    def _tick(self) -> None:
        self._ticks += 1
        if self._watched and self._ticks == _TICKS + 1:
            self._watched.reschedule(0)
