"""`Pool`: calls in supervised processes, with a timeout that really stops them."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing import current_process
from typing import Any, ParamSpec, Self, TypeVar, TypeVarTuple, Unpack, overload

from aproc._config import values
from aproc._config.keywords import PoolKeywords
from aproc._master.front import embedded
from aproc._pool import mapping
from aproc._pool.chunks import run_each
from aproc._pool.connection import Call
from aproc._pool.dispatch import Dispatcher
from aproc._wire import kinds
from aproc.errors import AprocError, PoolFull, SettingsError
from aproc.reports import GroupStatus

T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")
P = ParamSpec("P")

_SETTINGS = list(PoolKeywords.__annotations__)


def _check_call(function: object, timeout: object) -> float | None:
    """Check the function and the timeout of a call. Returns the timeout in seconds."""
    if not callable(function):
        raise TypeError(f"give the function itself, not {function!r:.80}")
    return None if timeout is None else values.timeout(timeout)


def _checked(key: str, value: Any, parse: values.Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise SettingsError(f"{key}: {value!r} {error}") from None


class Pool:
    """A pool of supervised processes, for the life of an `async with` block.

        async with aproc.Pool(4) as pool:
            page = await pool.call(render, document, timeout=5)

    Leaving the block finishes the calls that have been made.

    Args:
        size: The number of processes. By default, one for each usable CPU.
        setup: Runs once in each worker. Calls get what it returned from `aproc.setup_result()`.
        concurrency: How many async calls one worker runs at a time.
        max_queue: With this many calls waiting, the next raises PoolFull.
        settings: Those of a group's settings that make sense for a pool.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        setup: Callable[[], object] | None = None,
        concurrency: int = 1,
        max_queue: int | None = None,
        **settings: Unpack[PoolKeywords],
    ) -> None:
        for key in settings.keys() - _SETTINGS:
            raise SettingsError(f"a Pool has no setting {key}{values.nearest(key, _SETTINGS)}")
        self._concurrency = _checked("concurrency", concurrency, values.integer(1, 4096))
        self._max_queue = _checked("max_queue", max_queue, values.optional(values.integer(0)))
        if setup and not isinstance(setup, partial):
            embedded.import_name(setup)
        given = {"name": "pool", "stall_timeout": None, "restart": "always"}
        self._spec = embedded.make_spec(
            "aproc:Pool",
            (setup, self._concurrency, bytes(current_process().authkey)),
            {**given, **settings, "count": size},
        )
        self._places: int = self._spec.settings.count * self._concurrency
        self._limit = sys.maxsize if max_queue is None else self._places + self._max_queue
        self._supervisor = embedded.Supervisor()
        self._dispatcher: Dispatcher | None = None

    async def __aenter__(self) -> Self:
        await self._supervisor.__aenter__()
        dispatcher = Dispatcher(self._concurrency)
        try:
            spec = replace(self._spec, kind=kinds.POOL, observer=dispatcher)
            self._group = await self._supervisor._start(spec)
        except BaseException:
            with closing(dispatcher):
                await self._supervisor.__aexit__()
            raise
        self._supervisor._tree.runtime.on_trouble = dispatcher.on_trouble
        self._dispatcher = dispatcher
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finish the calls that have been made. If cancelled, only those that have started."""
        dispatcher, self._dispatcher = self._dispatcher, None
        assert dispatcher
        try:
            while dispatcher.unfinished and (kind is None or issubclass(kind, Exception)):
                dispatcher.idle.clear()
                await dispatcher.idle.wait()
        except asyncio.CancelledError:
            self._supervisor._tree.kill("the pool was cancelled while it drained")
            raise
        finally:
            closed = AprocError("the pool was closed before this call started")
            dispatcher.fail_waiting(closed)
            try:
                await self._supervisor.__aexit__()
            finally:
                dispatcher.fail_waiting(closed)
                dispatcher.close()

    def status(self) -> GroupStatus:
        """The pool's workers and its counts of calls, now."""
        return self._group.status()

    def _open(self) -> Dispatcher:
        if not self._dispatcher:
            raise AprocError(
                "the pool is not open; use it inside `async with aproc.Pool() as ...:`"
            )
        return self._dispatcher

    @overload
    async def call(
        self,
        function: Callable[[*Args], Coroutine[Any, Any, R]],
        /,
        *args: *Args,
        timeout: float | str | None = None,
    ) -> R: ...
    @overload
    async def call(
        self, function: Callable[[*Args], R], /, *args: *Args, timeout: float | str | None = None
    ) -> R: ...
    @overload
    async def call(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def call(  # type: ignore[misc]  # mypy cannot match *Args against Any here
        self, function: Any, /, *args: Any, timeout: Any = None, **kwargs: Any
    ) -> Any:
        """Run `function(*args, **kwargs)` in a worker, and return or raise what it does.

        The function may be plain or async, and must be at the top level of a file. Cancelling this
        stops the call. `timeout` counts from when the call starts in its worker.

        Raises:
            CallTimeout: It ran past `timeout`, and was stopped.
            WorkerDied: Its process ended. The call is not run again.
            PoolFull: `max_queue` calls are already waiting.
            pickle.PicklingError: An argument or the result cannot cross between processes.
        """
        dispatcher = self._open()
        timeout = _check_call(function, timeout)
        if dispatcher.unfinished >= self._limit:
            raise PoolFull(f"{self._max_queue} calls are already waiting (max_queue)")
        call = dispatcher.submit(function, args, kwargs, timeout)
        try:
            return await call.future
        except asyncio.CancelledError:
            dispatcher.cancel(call)
            raise

    @overload
    def map(
        self,
        function: Callable[[T], Coroutine[Any, Any, R]],
        items: Iterable[T] | AsyncIterable[T],
        *,
        ordered: bool = True,
        timeout: float | str | None = None,
        chunksize: int = 1,
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T] | AsyncIterable[T],
        *,
        ordered: bool = True,
        timeout: float | str | None = None,
        chunksize: int = 1,
    ) -> AsyncGenerator[R, None]: ...
    def map(
        self,
        function: Any,
        items: Any,
        *,
        ordered: bool = True,
        timeout: Any = None,
        chunksize: int = 1,
    ) -> AsyncGenerator[Any, None]:
        """`function(item)` for each item, taking items only as results are read.

        `items` may be plain or async. Results come in its order unless `ordered` is False. The
        first failure is raised, and cancels the rest. Each `chunksize` items are one call, with
        one timeout and one fate.
        """
        dispatcher = self._open()
        timeout = _check_call(function, timeout)
        chunked = _checked("chunksize", chunksize, values.integer(1)) > 1

        def submit(item: Any) -> Call:
            if chunked:
                call = self._open().submit(run_each, (function, item), {}, timeout)
                call.function = function  # whether that is async decides how the call is stopped
                return call
            return self._open().submit(function, (item,), {}, timeout)

        source = mapping.Items(items, chunksize)
        return mapping.results(
            submit, dispatcher.cancel, source, ordered, chunked, 2 * self._places, self._limit
        )
