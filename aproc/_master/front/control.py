"""The control socket: one bounded JSON request per connection, from the owner only.

A request is acknowledged at once and answered when its outcome is known. It is carried out
whether or not the client waits.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aproc._host import system
from aproc._master.core.runtime import log
from aproc._master.core.tasks import hang_up
from aproc._wire import channel, requests
from aproc._wire.channel import Message
from aproc.errors import AprocError, Restarting

REQUEST_LIMIT = 4096
_CLIENT_TIMEOUT = 5.0


class Control:
    """Takes requests, and has `answer` carry them out."""

    def __init__(self, path: str, answer: Callable[[Message], Awaitable[object]]) -> None:
        self._path = path
        self._carry_out = answer
        self._server: asyncio.Server | None = None
        self._clients: set[asyncio.Task[Any]] = set()
        self._answering: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}
        self.closing_message = "the master ended before it answered"

    async def open(self) -> None:
        """Listen on the socket.

        The caller has the instance's lock, so an existing file is stale.
        """
        sock = socket.socket(socket.AF_UNIX)
        try:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            with system.socket_address(self._path) as address:
                sock.bind(address)
            os.chmod(self._path, 0o600)  # before listen(), so nobody gets in earlier
        except OSError as error:
            sock.close()
            raise AprocError(f"cannot make the control socket {self._path}: {error}") from None
        if self._server:
            self._server.close()
        self._server = await asyncio.start_server(self._accept, sock=sock, limit=REQUEST_LIMIT)

    async def restore_files(self) -> None:
        """Put back the socket if something has removed it, unless that was `close`."""
        if self._server and not os.path.exists(self._path):
            with suppress(AprocError):
                await self.open()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve_client(reader, writer))
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)
        task.add_done_callback(lambda _: self._answering.pop(task, None))

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            peer = system.peer(writer.get_extra_info("socket"))
            if peer and peer[1] not in (0, os.geteuid()):
                return
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                (request,) = channel.Decoder(requests.REQUESTS).feed(await reader.readuntil())
            task = asyncio.current_task()
            assert task
            self._answering[task] = writer
            writer.write(channel.line(requests.Accepted()))
            writer.write(channel.line(await self._answer(request)))
            writer.close()
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                await writer.wait_closed()
        except (OSError, EOFError, asyncio.LimitOverrunError):
            pass
        finally:
            hang_up(writer)

    async def _answer(self, request: Message) -> Message:
        if isinstance(request, channel.Malformed):
            return requests.Error("the master does not know that request")
        try:
            return requests.Done(await self._carry_out(request))
        except AprocError as error:
            ask_again = isinstance(error, Restarting)
            return requests.Error(str(error), error.exit_code, error.is_done, ask_again)
        except Exception as error:
            log.exception("a control request failed")
            return requests.Error(f"the request failed: {error!r}")

    async def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
            with suppress(OSError):
                os.unlink(self._path)
        if self._answering:
            await asyncio.wait(self._answering, timeout=1)
        for writer in self._answering.values():
            if not writer.is_closing():
                writer.write(channel.line(requests.Error(self.closing_message)))
        for task in self._clients:
            task.cancel()
