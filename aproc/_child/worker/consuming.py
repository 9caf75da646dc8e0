"""`ctx.consume`: fetch as many items as there are free slots, and run each as a job.

Whatever a fetch returns is handled, even if a drain began while it waited.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Sequence, Set
from contextlib import closing, contextmanager, suppress
from inspect import isawaitable
from time import monotonic
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aproc._child.worker import stacks
from aproc._child.worker.threads import Threads
from aproc._config import values
from aproc._functions import is_a_generator, is_async

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

T = TypeVar("T")
Fetch = Callable[[int], Awaitable[Sequence[T] | None]]

_QUIET_FOR = 60.0
_LAST_CALL = 0.5  # seconds that a drain waits for an item that may be on its way
_IDLE_PAUSE = 0.05  # the longest pause between fetches that come back empty at once


class FailureLog:
    """Logs each sort of failure once a minute, so that an outage does not flood the log."""

    def __init__(self, log: Callable[[], logging.Logger]) -> None:
        self._log = log
        # For each sort of failure: until when it is not logged, and how many there have been since.
        self._sorts: dict[object, list[float]] = {}
        self.on_failure: Callable[[Exception], None] = lambda _: None

    def allows(self, sort: object) -> str | None:
        """Whether to log this failure. None means no; otherwise it is a note on those left out."""
        until, count = entry = self._sorts.setdefault(sort, [0, 0])
        entry[1] += 1
        if monotonic() < until:
            return None
        entry[:] = monotonic() + _QUIET_FOR, 0
        return f" (and {count:.0f} like it since the last that was logged)" if count else ""

    def note(self, what: str, error: Exception) -> None:
        self.on_failure(error)
        # Sentry's integrations for task queues report each failed task, so we do too.
        if sentry := sys.modules.get("sentry_sdk"):
            sentry.capture_exception(error)
        trail = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
        if (more := self.allows((type(error), *trail[-1:]))) is None:
            return
        log, found = self._log(), stacks.failure_of(error)
        words, cause = (what, found.reason, more), (type(error), error, error.__traceback__)
        record = log.makeRecord(log.name, logging.ERROR, "", 0, "%s failed: %s%s", words, cause)
        # a timeout's message already names the line
        is_ours = isinstance(error.__cause__, asyncio.CancelledError)
        record.exc_text = found.reason if is_ours else found.trace.rstrip()  # none of our frames
        if log.isEnabledFor(logging.ERROR):
            log.handle(record)


@contextmanager
def awaitable(
    internals: "Internals", handle: Callable[[T], object], concurrency: int
) -> Iterator[Callable[[T], Any]]:
    """Give an async version of a handler, for the length of a block.

    A plain function is run on threads. If its first call returns a coroutine, it is only a wrapper,
    and later calls are made on the event loop.
    """
    if is_a_generator(handle):
        raise TypeError("the handler has a `yield`, so a call would run none of it")
    if is_async(handle):
        yield handle
        return
    threads, makes_coroutines = Threads(internals, concurrency), False

    def on_a_thread(item: T) -> object:
        try:
            return handle(item)
        except Exception:  # Django would keep a broken connection for as long as the thread lives
            with suppress(Exception):
                sys.modules["django.db"].close_old_connections()
            raise

    async def run(item: T) -> None:
        nonlocal makes_coroutines
        result = handle(item) if makes_coroutines else await threads.call(on_a_thread, item)
        if isawaitable(result):
            makes_coroutines = True
            await result

    with closing(threads):
        yield run


class IteratorFetch(Generic[T]):
    """An async iterable as a `fetch`. A wait for its next item is given up only at a drain."""

    def __init__(self, items: AsyncIterable[T], drain: asyncio.Event) -> None:
        self.is_over = False
        self._items = aiter(items)
        self._drain = drain

    async def fetch(self, _: int) -> list[T]:
        coming = asyncio.ensure_future(anext(self._items))
        stop = asyncio.ensure_future(self._drain.wait())
        try:
            await asyncio.wait([coming, stop], return_when=asyncio.FIRST_COMPLETED)
            if not coming.done():
                await asyncio.wait([coming], timeout=_LAST_CALL)
        finally:
            stop.cancel()
            await cancel_and_wait({coming} if not coming.done() else set())
        self.is_over = coming.cancelled() or isinstance(coming.exception(), StopAsyncIteration)
        return [] if self.is_over else [coming.result()]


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
        self._iterator_fetch: IteratorFetch[T] | None = None

    async def run(self, source: "Fetch[T] | AsyncIterable[T]") -> None:
        if isinstance(source, AsyncIterable):
            self._iterator_fetch = IteratorFetch(source, self._internals.drain.event)
            source = self._iterator_fetch.fetch
        fetch = source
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

    async def _feed(self, fetch: Fetch[T]) -> None:
        ctx, tasks = self._ctx, self._tasks
        create_task = asyncio.get_running_loop().create_task
        pause = 0.0
        while not (ctx.stopping or (self._iterator_fetch and self._iterator_fetch.is_over)):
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
        except SystemExit as error:  # which asyncio would let end the worker
            failure = RuntimeError(f"the job raised {error!r}")
            await self._report(item, failure.with_traceback(error.__traceback__))
        except asyncio.CancelledError as error:
            if task.cancelling():
                raise
            # Nobody has cancelled this task. The handler awaited something else that had been
            # cancelled, so this counts as its failure.
            failure = RuntimeError("the job raised CancelledError")
            await self._report(item, failure.with_traceback(error.__traceback__))
        finally:
            self._tasks.discard(task)
            self._freed.set()

    async def _report(self, item: T, error: Exception) -> None:
        if not self._on_error:
            self._internals.failures.note("a job", error)
            return
        try:
            if isawaitable(outcome := self._on_error(item, error)):
                await outcome
        except Exception as second:
            self._internals.failures.note("on_error", second)


async def cancel_and_wait(tasks: Set[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
