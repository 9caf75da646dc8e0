"""`ctx`: all that a worker function sees of aproc."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from aproc._child.worker import consuming, serving
from aproc._config import values
from aproc._wire.messages import Milestone, Running
from aproc.timers import TimerWheel

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

T = TypeVar("T")


class Context:
    """A worker's view of aproc, passed to `async def worker(ctx)`.

    aproc makes it, as does `aproc.testing.run_worker`; do not make one yourself.
    """

    name: str
    """The group's name."""
    index: int
    """The slot, from 0. A replacement keeps it."""
    count: int
    """The group's size when this worker started. With `surge = 0` that is always its size now."""
    generation: int
    """The version of the code, from 1."""
    timers: TimerWheel
    """This worker's timers. Periodic ones stop at a drain, which waits for a call under way."""

    def __init__(self, internals: "Internals") -> None:
        self._internals = internals
        self.name = internals.settings.name
        self.index = internals.identity.slot
        self.count = internals.identity.group_count
        self.generation = internals.identity.generation
        self.timers = internals.timers
        vars(self)["job"] = internals.jobs.job  # one call less on the hot path

    @cached_property
    def log(self) -> logging.Logger:
        """A logger for this worker. It shows its own records until the app sets up logging."""
        return self._internals.make_log()

    @cached_property
    def id(self) -> str:
        """A string that is unique to this process, across hosts and time."""
        return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(6).hex()}"

    @cached_property
    def sockets(self) -> list[socket.socket]:
        """The master's listeners, non-blocking, in the order of `bind`."""
        self._internals.tell(Running())
        sockets = [socket.socket(fileno=fd) for fd in self._internals.descriptors]
        for sock in sockets:
            sock.setblocking(False)
        return sockets

    @property
    def stopping(self) -> bool:
        """Whether a drain has begun. A worker that reads this is left to end by itself."""
        drain = self._internals.drain
        if not drain.cooperative:
            drain.mark_cooperative()
        return drain.begun

    async def wait_stop(self, timeout: float | str | None = None) -> bool:
        """Wait until a drain begins, and return `stopping`.

        `timeout` is seconds or a duration such as "5s". When it passes the result is False, so
        `while not await ctx.wait_stop(60):` is a loop that turns once a minute and stops at once.
        """
        drain = self._internals.drain
        drain.mark_cooperative()
        if isinstance(timeout, str) or hasattr(timeout, "total_seconds"):
            timeout = values.timeout(timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await drain.event.wait()
        return drain.begun

    def ready(self) -> None:
        """Say that this worker can do its work, so that its predecessor may be stopped.

        Once a worker of a group has called this, its successors are ready only when they have.
        """
        self._internals.reach(Milestone.ANNOUNCED)

    def retire(self) -> None:
        """Ask to be replaced by a fresh worker. The drain begins once that one is ready."""
        self._internals.retire("it asked to retire")

    def job(self, timeout: float | str | None = None) -> AbstractAsyncContextManager[None, None]:
        """Mark one unit of work: `async with ctx.job(timeout=5):`.

        A job is counted in `status` and the metrics, and a drain waits for it. Past `timeout`
        (seconds or a duration; by default `job_timeout`) it is cancelled, and the block raises
        TimeoutError. Each call makes a job that can be entered once.
        """
        return self._internals.jobs.job(timeout)

    async def consume(
        self,
        fetch: Callable[[int], Awaitable[Sequence[T] | None]] | AsyncIterable[T],
        handle: Callable[[T], object],
        *,
        concurrency: int = 1,
        timeout: float | str | None = None,
        on_error: Callable[[T, Exception], object] | None = None,
    ) -> None:
        """Run `handle(item)` as a job for each item, until a drain has finished them all.

        Args:
            fetch: Returns at most `n` items. It should wait only a second or so, since a drain
                does not cancel it. If it raises, the open jobs finish and then this raises.
                Or an async iterable of items, whose end ends this too.
            handle: Does one item. Its failure harms no other job. A plain one runs on a thread.
            concurrency: How many items are handled at a time.
            timeout: The limit of each job; by default `job_timeout`.
            on_error: Gets the item and the error of a failed job, which is otherwise logged.
        """
        internals = self._internals
        with consuming.awaitable(internals, handle, concurrency) as run:
            await consuming.Consumer(internals, run, concurrency, timeout, on_error).run(fetch)

    async def wait_jobs(self) -> None:
        """Wait until no job is open: for a client that calls back, before it is closed."""
        jobs = self._internals.jobs
        while True:
            await asyncio.sleep(0.01)  # first, for a callback that has been scheduled and not begun
            if not jobs.tasks() - {asyncio.current_task()}:
                return

    async def serve(self, handler: serving.Handler, **options: Any) -> None:
        """Run `handler(reader, writer)` as a job for each connection to `bind`, until drained.

        The options are those of `asyncio.start_server`, such as `limit` and `ssl`. A connection is
        closed when its handler returns.
        """
        await serving.serve(self._internals, handler, **options)
