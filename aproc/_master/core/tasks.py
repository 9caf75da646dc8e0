"""Small things that asyncio does not offer as they are."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")


async def together(work: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run all at once. The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def shielded(work: asyncio.Future[T]) -> asyncio.Future[T]:
    """Like `asyncio.shield`, which from 3.14 logs the work's error if its caller has left."""
    if work.done():
        return work
    outcome: asyncio.Future[T] = work.get_loop().create_future()

    def pass_on(_: object) -> None:
        error = None if work.cancelled() else work.exception()
        if work.cancelled() or outcome.done():
            outcome.cancel()
        elif error:
            outcome.set_exception(error)
        else:
            outcome.set_result(work.result())

    work.add_done_callback(pass_on)
    return outcome


async def wait_briefly(event: asyncio.Event, until: float) -> None:
    """Wait for the event, but not past a time on the monotonic clock."""
    while not event.is_set() and (left := until - monotonic()) > 0:
        with suppress(TimeoutError):
            async with asyncio.timeout(left):
                await event.wait()


def hang_up(writer: asyncio.StreamWriter) -> None:
    """Drop a connection. asyncio's `abort` raises on one that closed after a long write."""
    if not writer.is_closing() or writer.transport.get_write_buffer_size():
        writer.transport.abort()
