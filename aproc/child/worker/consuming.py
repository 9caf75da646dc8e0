"""`ctx.consume`: fetch as many items as there are free slots, and run each as a job.

Whatever a fetch returns is handled, even if a drain began while it waited.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aproc._config import values
from aproc.child.worker import stacks

if TYPE_CHECKING:
    from aproc.child.worker.context import Context
    from aproc.child.worker.internals import Internals

T = TypeVar("T")

_IDLE_PAUSE = 0.05  # the longest pause between fetches that come back empty at once


def log_failure(ctx: "Context", what: str, error: Exception) -> None:
    found = stacks.failure_of(error)
    ours = isinstance(error.__cause__, asyncio.CancelledError)  # a timeout names its line already
    ctx.log.error("%s failed: %s\n%s", what, found.reason, "" if ours else found.trace)


class Consumer(Generic[T]):
    """One call of `ctx.consume`."""

    def __init__(
        self,
        internals: "Internals",
        handle: Callable[[T], Awaitable[object]],
        concurrency: int,
        timeout: float | str | None,
        on_error: Callable[[T, Exception], object] | None,
    ) -> None:
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency!r}")
        self._internals = internals
        self._ctx = internals.ctx
        self._handle = handle
        self._concurrency = concurrency
        self._timeout = None if timeout is None else values.timeout(timeout)
        self._on_error = on_error
        self._tasks: set[asyncio.Task[Any]] = set()
        self._freed = asyncio.Event()

    async def run(self, fetch: Callable[[int], Awaitable[Sequence[T] | None]]) -> None:
        ready = self._ctx.timers.call_later(1, self._internals.imply_ready)
        try:
            try:
                await self._feed(fetch)
            except Exception:
                ready.cancel()
                await self._until_fewer_than(1)  # a broken fetch is no reason to cut jobs off
                raise
            await self._until_fewer_than(1)
        finally:
            ready.cancel()
            await cancel_and_wait(self._tasks)

    async def _feed(self, fetch: Callable[[int], Awaitable[Sequence[T] | None]]) -> None:
        ctx, tasks = self._ctx, self._tasks
        create_task = asyncio.get_running_loop().create_task
        pause = 0.0
        while not ctx.stopping:
            began = monotonic()
            if not (room := await self._internals.room_for_jobs(self._concurrency - len(tasks))):
                continue
            items = await fetch(room)
            self._internals.imply_ready()
            if isinstance(items, str | bytes | dict):
                raise TypeError(f"fetch must return a list of items, not a {type(items).__name__}")
            for item in items or ():
                if len(tasks) >= self._concurrency:  # it brought more than was asked for
                    await self._until_fewer_than(self._concurrency)
                tasks.add(create_task(self._work(item)))
            pause = 0 if items else min(2 * pause + 0.001, _IDLE_PAUSE)
            await asyncio.sleep(pause and began + pause - monotonic())
            await self._until_fewer_than(self._concurrency)

    async def _until_fewer_than(self, count: int) -> None:
        while len(self._tasks) >= count:
            self._freed.clear()
            await self._freed.wait()

    async def _work(self, item: T) -> None:
        task = asyncio.current_task()
        assert task
        try:
            async with self._ctx.job(self._timeout):
                await self._handle(item)
        except Exception as error:
            await self._report(item, error)
        except asyncio.CancelledError as error:
            if task.cancelling():
                raise
            # Not meant for this task: the handler awaited something that had been cancelled.
            failure = RuntimeError("the job raised CancelledError")
            await self._report(item, failure.with_traceback(error.__traceback__))
        finally:
            self._tasks.discard(task)
            self._freed.set()

    async def _report(self, item: T, error: Exception) -> None:
        if not self._on_error:
            log_failure(self._ctx, "a job", error)
            return
        try:
            if isawaitable(outcome := self._on_error(item, error)):
                await outcome
        except Exception as second:
            log_failure(self._ctx, "on_error", second)


async def cancel_and_wait(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
