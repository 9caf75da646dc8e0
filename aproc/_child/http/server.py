"""One worker's HTTP server, from the start of the app's lifespan to the end of its drain."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

from aproc._child.compat.uvicorn import Config, Engine
from aproc._child.drain.background import BackgroundWork
from aproc._child.http import limits
from aproc._child.http.accepting import Acceptor
from aproc._child.http.access_log import AccessLog
from aproc._child.http.ready_check import check_path
from aproc._child.http.requests import App, Requests
from aproc._child.http.wsgi_accepting import WsgiAcceptor
from aproc._child.worker.internals import Internals
from aproc._child.worker.threads import Threads
from aproc._wire.board import WORK_IN_HAND
from aproc.errors import StartError

_IDLE_IN_A_DRAIN = 5.0  # seconds; an idle client may be just about to send
_CHECK_INTERVAL = 1.0
_NO_LIMIT = 86400.0


class HttpServer:
    """An HTTP server for one app.

    `threads` is given for WSGI, whose bridge applies the timeouts.
    """

    def __init__(
        self,
        internals: Internals,
        config: Config,
        app: App,
        log: AccessLog | None,
        threads: Threads | None = None,
    ) -> None:
        self._internals = internals
        self._config = config
        self._threads = threads
        timeout = None if threads else internals.settings.job_timeout
        self._requests = Requests(internals, app, timeout, log)
        self._connections = limits.Connections(internals.spread, internals.loop)
        # uvicorn calls this one for the lifespan and for WebSockets, which need no limits.
        unlimited = partial(self._requests.handle, limits.Connection(self._connections))
        self._engine = Engine(config, unlimited)
        make = self._engine.protocol_maker(limits.Connection, self._requests.handle, bool(threads))
        self._new_protocol: Callable[[], asyncio.Protocol] = partial(make, self._connections)
        tls: dict[str, Any] = {}
        if config.ssl:  # asyncio's limit on closing would cut a download that is still moving
            tls = {"ssl_handshake_timeout": limits.STALL, "ssl_shutdown_timeout": _NO_LIMIT}
            tls["ssl"] = config.ssl
        if threads:
            one_shot = self._engine.allows_one_shot
            acceptor: Acceptor = WsgiAcceptor(
                internals, self._new_protocol, threads, one_shot, **tls
            )
        else:
            acceptor = Acceptor(internals, self._new_protocol, **tls)
        acceptor.close_idle = self._connections.close_idle
        self._acceptor = acceptor
        internals.drain.keeps_origins = not threads

    async def run(self) -> None:
        internals, engine, drain = self._internals, self._engine, self._internals.drain
        background = BackgroundWork(internals)
        if not await _quietly(background.start_the_lifespan(engine.start_up())):
            errors = "".join(self._requests.start_up_errors)
            raise StartError("the app's lifespan start-up failed", errors)
        try:
            await engine.tick()
            internals.timers.every(1, engine.tick)
            self._check_periodically()
            if isinstance(path := internals.settings.ready_check, str):
                with internals.jobs.uncounted():
                    await check_path(self._new_protocol, path)
            self._acceptor.start()
            internals.imply_ready()
            drain.targets = lambda: engine.requests  # so that the lifespan ends even after grace
            await internals.ctx.wait_stop()
            await self._acceptor.stop()
            give_up_at = await self._await_requests()
            await self._await_threads(give_up_at)
            await background.wait(give_up_at)
        finally:
            self._acceptor.close()
            drain.targets = drain.targets if drain.was_cancelled else None
            await _quietly(engine.shut_down())
            background.record_losses()

    def _check_periodically(self) -> None:
        self._internals.loop.call_later(_CHECK_INTERVAL, self._check_periodically)
        self._connections.check_limits()

    async def _await_requests(self) -> float:
        """Wait for the requests and connections to end, in a drain.

        Returns until when a stop may then wait for the tasks that they have left running.
        """
        internals, engine, connections = self._internals, self._engine, self._connections
        half_of_grace, began = internals.settings.grace / 2, monotonic()
        idle_time = min(_IDLE_IN_A_DRAIN, self._config.timeout_keep_alive, half_of_grace)
        give_up_at = began + half_of_grace
        told: set[object] = set()
        while engine.requests or (
            (engine.connections or connections.lingering) and not internals.drain.was_cancelled
        ):
            elapsed = monotonic() - began
            if internals.drain.is_held_to_grace:
                # A client that has stalled must not use up all of grace.
                connections.stall = min(limits.STALL, half_of_grace)
            internals.row[WORK_IN_HAND] = connections.have_unsent()  # a deploy waits as for a job
            # A stream has half of grace, since it may be bringing a result, as Gradio's do.
            streams = self._requests.end_streams(elapsed >= half_of_grace, engine.close_gently)
            # Any request may still start a task. A stream has had half of grace already, so it adds
            # less.
            if engine.requests:
                more = half_of_grace if len(engine.requests) > streams else half_of_grace / 2
                give_up_at = max(give_up_at, monotonic() + more)
            due = engine.connections if elapsed >= idle_time else engine.open_websockets()
            for connection in set(due) - told:
                told.add(connection)
                engine.close_gently(connection)
            await asyncio.sleep(0.005 + len(engine.connections) * 1e-5)
        internals.row[WORK_IN_HAND] = 0
        return give_up_at

    async def _await_threads(self, give_up_at: float) -> None:
        """A WSGI app learns at its next write that its stream was ended, and then cleans up."""
        while self._threads and self._threads.running and not self._internals.drain.was_cancelled:
            if monotonic() >= give_up_at:
                self._internals.ctx.log.warning(
                    "an event stream wrote no more, so it was not closed"
                )
                return
            await asyncio.sleep(0.005)


async def _quietly(step: Awaitable[Any]) -> Any:
    """uvicorn narrates each step of a lifespan; with many workers that buries everything else."""

    def not_narration(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or "lifespan" not in record.pathname

    logger = logging.getLogger("uvicorn.error")
    logger.addFilter(not_narration)
    try:
        return await step
    finally:
        logger.removeFilter(not_narration)
