"""`ctx`: all that a worker function sees of aproc."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import cached_property
from typing import Any, TypeVar

from aproc._config.settings import GroupSettings
from aproc._wire.board import Row
from aproc.child.worker import consuming, serving
from aproc.child.worker.drain import Drain
from aproc.child.worker.jobs import Jobs
from aproc.timers import TimerWheel

T = TypeVar("T")


class Context:
    """Made by aproc, or by `aproc.testing.run_worker`, and passed to the worker function."""

    name: str
    """The group's name."""
    index: int
    """The slot, from 0. A replacement keeps it."""
    generation: int
    """The version of the code, from 1."""
    timers: TimerWheel

    def __init__(
        self,
        settings: GroupSettings,
        index: int,
        generation: int,
        *,
        loop: asyncio.AbstractEventLoop,
        row: Row,
        make_log: Callable[[], logging.Logger],
        descriptors: list[int],
        tell: Callable[..., None],
    ) -> None:
        self.name = settings.name
        self.index = index
        self.generation = generation
        self._make_log = make_log
        self.timers = TimerWheel(loop=loop)
        self._settings = settings
        self._descriptors = descriptors
        self._tell = tell
        self._told: set[str] = set()
        self._on_message: Callable[[dict[str, Any]], object] = lambda _: None
        self._jobs = Jobs(
            loop, row, timeout=settings.job_timeout, limit=settings.max_jobs, on_limit=self._spent
        )
        self._drain = Drain(self._jobs, self.timers)
        vars(self)["job"] = self._jobs.job  # one call less on the hot path

    @cached_property
    def log(self) -> logging.Logger:
        """With no set-up its INFO records are shown, labelled with this worker."""
        return self._make_log()

    @cached_property
    def id(self) -> str:
        """Unique to this process, across hosts and time."""
        return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(6).hex()}"

    @cached_property
    def sockets(self) -> list[socket.socket]:
        """The master's listeners, in the order of `bind`."""
        self._tell_once("clock")
        sockets = [socket.socket(fileno=fd) for fd in self._descriptors]
        for sock in sockets:
            sock.setblocking(False)
        return sockets

    @property
    def stopping(self) -> bool:
        """Whether a drain has begun. A worker that reads this is left to end by itself."""
        drain = self._drain
        if not drain.cooperative:
            drain.claim()
        return drain.begun

    async def wait_stop(self, timeout: float | None = None) -> bool:
        """Wait for a drain, at most `timeout` seconds, and return `stopping`."""
        self._drain.claim()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._drain.event.wait()
        return self._drain.begun

    def ready(self) -> None:
        """Say that it is safe to stop this worker's predecessor."""
        self._tell_once("ready")

    def retire(self) -> None:
        """Ask to be replaced. The drain begins once the replacement is ready."""
        self._tell_once("retire", reason="it asked to retire")

    def job(self, timeout: float | str | None = None) -> AbstractAsyncContextManager[None, None]:
        """One unit of work: counted, waited for by a drain, and TimeoutError past its timeout."""
        return self._jobs.job(timeout)

    async def consume(
        self,
        fetch: Callable[[int], Awaitable[Sequence[T] | None]],
        handle: Callable[[T], Awaitable[object]],
        *,
        concurrency: int = 1,
        timeout: float | str | None = None,
        on_error: Callable[[T, Exception], object] | None = None,
    ) -> None:
        """Run `handle(item)` as a job for each item that `fetch(n)` brings, until drained."""
        await consuming.Consumer(self, handle, concurrency, timeout, on_error).run(fetch)

    async def serve(self, handler: serving.Handler, **options: Any) -> None:
        """Run `handler(reader, writer)` as a job for each connection, until drained.

        The options are those of `asyncio.start_server`, such as `limit` and `ssl`.
        """
        await serving.serve(self, handler, **options)

    def _implicitly_ready(self) -> None:
        if self._settings.ready != "explicit":
            self.ready()

    def _spent(self) -> None:
        self._tell_once("retire", reason=f"it reached max_jobs ({self._settings.max_jobs})")

    def _tell_once(self, op: str, **fields: object) -> None:
        if op not in self._told:
            self._told.add(op)
            self._tell(op, **fields)
