"""`ctx.serve`: each connection to the group's listeners as a job."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from aproc._child.http.accepting import Acceptor
from aproc._child.http.spreading import Spread
from aproc._child.worker.consuming import cancel_and_wait

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[object] | None]


class _StreamProtocol(asyncio.StreamReaderProtocol):
    """Counts as a part of the worker's load for as long as its connection lasts."""

    spread: Spread

    def connection_lost(self, exc: Exception | None) -> None:
        self.spread.release(self)
        super().connection_lost(exc)


async def serve(
    internals: "Internals", handler: Handler, *, limit: int = 2**16, **options: Any
) -> None:
    ctx, loop = internals.ctx, internals.loop
    tasks: set[asyncio.Task[Any]] = set()

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with internals.jobs.connection():
                if inspect.isawaitable(outcome := handler(reader, writer)):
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
        task = loop.create_task(serve_connection(reader, writer))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    def protocol() -> asyncio.Protocol:
        made = _StreamProtocol(asyncio.StreamReader(limit, loop), connected, loop)
        made.spread = internals.spread
        return made

    # The other options of `start_server` are for the listener, which is the master's.
    inspect.signature(asyncio.AbstractEventLoop.create_server).bind(loop, protocol, **options)
    tls = {key: value for key, value in options.items() if key.startswith("ssl")}
    acceptor = Acceptor(internals, protocol, **tls)
    internals.drain.mark_cooperative()
    try:
        acceptor.start()
        internals.imply_ready()
        await ctx.wait_stop()
        await acceptor.stop()
        while tasks:
            await asyncio.wait(tasks)
    finally:
        acceptor.close()
        await cancel_and_wait(tasks)
