"""Accepting on the master's listeners, and `ctx.serve`.

A connection that has been accepted is always served: closing one that has not yet sent its
request is how other servers lose requests in a reload.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from aproc._wire.messages import BACKLOG
from aproc.child.worker.consuming import cancel_and_wait
from aproc.errors import AprocError

if TYPE_CHECKING:
    from aproc.child.worker.internals import Internals

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[object] | None]

HANDSHAKE = 1.0  # how long a drain waits for a TLS handshake that may be under way


class Acceptor:
    """Gives the connections of this worker's listeners to a protocol."""

    def __init__(
        self, internals: "Internals", factory: Callable[[], asyncio.Protocol], **options: Any
    ) -> None:
        if not internals.descriptors:
            raise AprocError("there is no socket to serve; add --bind (bind in a file)")
        self._ctx = internals.ctx
        self._factory = factory
        self._options = options
        self._servers: dict[asyncio.Server, int] = {}
        self._accepted_at = 0.0

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        factory = self._noting_time if self._options.get("ssl") else self._factory
        for sock in self._ctx.sockets:
            own = sock.dup()
            fd = own.fileno()
            # Without `backlog`, this would shorten the queue that all workers share to 100.
            server = await loop.create_server(factory, sock=own, backlog=BACKLOG, **self._options)
            self._servers[server] = fd

    def _noting_time(self) -> asyncio.Protocol:
        self._accepted_at = monotonic()
        return self._factory()

    async def stop(self) -> None:
        """Stop accepting. On return, every accepted connection has reached its protocol."""
        loop = asyncio.get_running_loop()
        if isinstance(loop, asyncio.SelectorEventLoop):
            # The stock Server.close() drops a connection that it has only just accepted.
            for fd in self._servers.values():
                loop.remove_reader(fd)
            await _turn_loop()
        self.close()
        # If we are the last to hold a listener, closing it resets whoever is in its queue.
        queued = []
        for sock in self._ctx.sockets:
            with sock, suppress(OSError):
                for _ in range(BACKLOG * self._takes_the_queue()):
                    queued.append(sock.accept()[0])
        for connection in queued:
            connection.setblocking(False)
        adoptions = [asyncio.ensure_future(self._adopt(connection)) for connection in queued]
        if adoptions:
            await asyncio.wait(adoptions, timeout=HANDSHAKE)
        await asyncio.sleep(self._accepted_at + HANDSHAKE - monotonic())
        await _turn_loop()

    def _takes_the_queue(self) -> bool:
        return True

    async def _adopt(self, connection: socket.socket) -> None:
        with suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._factory, connection, **self._options)

    def close(self) -> None:
        # Not wait_closed(): whether it waits for clients depends on the loop and the version.
        while self._servers:
            self._servers.popitem()[0].close()


async def _turn_loop() -> None:
    for _ in range(4):  # accept, build the transport, connection_made, the handler's first step
        await asyncio.sleep(0)


async def serve(
    internals: "Internals", handler: Handler, *, limit: int = 2**16, **options: Any
) -> None:
    ctx, loop = internals.ctx, internals.loop
    tasks: set[asyncio.Task[Any]] = set()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with internals.jobs.connection():
                if isawaitable(outcome := handler(reader, writer)):
                    await outcome
                writer.close()
                with suppress(OSError):
                    await writer.wait_closed()  # the reply may still be in our buffer
        except (ConnectionError, asyncio.IncompleteReadError):
            pass  # the client left; the job counts as failed, but there is nothing to fix
        except Exception as error:
            internals.failures.note("a connection", error)
        finally:
            writer.close()

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = loop.create_task(converse(reader, writer))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    def protocol() -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(limit, loop), connected, loop)

    options.pop("backlog", None)  # the master sets it
    acceptor = Acceptor(internals, protocol, **options)
    internals.drain.claim()
    try:
        await acceptor.start()
        internals.imply_ready()
        await ctx.wait_stop()
        await acceptor.stop()
        while tasks:
            await asyncio.wait(tasks)
    finally:
        acceptor.close()
        await cancel_and_wait(tasks)
