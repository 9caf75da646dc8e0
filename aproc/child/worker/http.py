"""HTTP on uvicorn's protocols, with aproc's accepting, counting and draining."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from aproc.child.compat.uvicorn import Config, Engine, hang_up_after
from aproc.child.worker.checkup import check_path
from aproc.child.worker.internals import Internals
from aproc.child.worker.jobs import Overrun
from aproc.child.worker.serving import Acceptor, ChoosyAcceptor
from aproc.child.worker.threads import Threads
from aproc.errors import StartError

_CLOSE = (b"connection", b"close")

Event = dict[str, Any]


class _ServerError(Exception):
    """Makes a job fail whose response was 500 or more."""


class _Requests:
    """The app as uvicorn calls it: each request is a job."""

    def __init__(self, internals: Internals, app: Any, timed: bool) -> None:
        # A middleware is quicker to call by its method.
        self._app = app.__call__ if inspect.ismethod(app.__call__) else app
        self._jobs = internals.jobs
        self._job = internals.jobs.job if timed else internals.jobs.untimed_job
        self._drain = internals.drain
        self._streams: dict[Any, Any] = {}  # the `receive` of each event stream, by its task
        self._ended: set[Any] = set()
        self.start_up_errors: list[str] = []

    async def handle(self, scope: Event, receive: Any, send: Any) -> None:
        if not scope.get("client"):
            _trust_the_proxy(scope)
        if scope["type"] != "http":
            return await self._handle_other(scope, receive, send)
        status, job = 0, self._job()

        def respond(event: Event) -> Any:
            nonlocal status
            if not status:
                status, headers = event.get("status", 0), event.get("headers", ())
                for _, value in headers if type(headers) is list else ():
                    if value[:17] == b"text/event-stream" and scope["method"] == "GET":
                        self._streams[job.task] = receive
                # In a drain each response closes its connection, so clients leave by themselves.
                if self._drain.begun:
                    event = {**event, "headers": [*headers, _CLOSE]}
            elif self._streams and not event.get("more_body"):  # what follows is ordinary work
                self._streams.pop(job.task, None)
            return send(event)

        try:
            async with job:
                try:
                    await self._app(scope, receive, respond)
                except asyncio.CancelledError:
                    if job.task not in self._ended:
                        raise
                    await send({"type": "http.response.body"})
                if status >= 500:
                    raise _ServerError
        except _ServerError:
            pass
        except Overrun:  # which has been logged, with its stack
            if not status:
                await send({"type": "http.response.start", "status": 504, "headers": [_CLOSE]})
                await send({"type": "http.response.body"})
        finally:
            if self._streams:
                self._streams.pop(job.task, None)

    def end_streams(self) -> None:
        """They would never end. A browser connects again, and says how far it had got."""
        for task in self._streams.keys() - self._ended:
            self._ended.add(task)
            hang_up_after(self._streams[task])
            task.cancel()

    async def _handle_other(self, scope: Event, receive: Any, send: Any) -> None:
        async def noting_failure(event: Event) -> None:
            if event["type"] == "lifespan.startup.failed":
                event = dict(event)
                self.start_up_errors.append(event.pop("message", ""))  # the master shows it, once
            await send(event)

        if scope["type"] == "websocket":
            async with self._jobs.endless():
                await self._app(scope, receive, send)
        else:
            await self._app(scope, receive, noting_failure)


def _trust_the_proxy(scope: Event) -> None:
    """On a Unix socket there is no address, so uvicorn would not, as it does on loopback."""
    if any(name.startswith(b"x-forwarded-") for name, _ in scope.get("headers", ())):
        scope["client"] = ("127.0.0.1", 0)


async def serve(internals: Internals, config: Config, threads: Threads | None = None) -> None:
    """With `threads`, the app keeps its own time, and a connection is taken only for a free one."""
    requests = _Requests(internals, config.loaded_app, timed=not threads)
    engine, drain = Engine(config, requests.handle), internals.drain
    acceptor = Acceptor(internals, engine.protocol_factory(), ssl=config.ssl)
    if threads:
        acceptor = ChoosyAcceptor(internals, engine.protocol_factory(), threads, ssl=config.ssl)
    if not await _quietly(engine.start_up()):
        raise StartError("the app's lifespan start-up failed", "".join(requests.start_up_errors))
    try:
        await engine.tick()
        internals.timers.every(1, engine.tick)
        if isinstance(path := internals.settings.ready_check, str):
            with internals.jobs.off_the_record():
                await check_path(engine.protocol_factory(), path)
        await acceptor.start()
        internals.imply_ready()
        drain.targets = lambda: engine.requests  # so that the lifespan ends even after grace
        await internals.ctx.wait_stop()
        await acceptor.stop()
        await _see_out(internals, engine, requests, config.timeout_keep_alive)
    finally:
        acceptor.close()
        drain.targets = drain.targets if drain.was_cut else None
        await _quietly(engine.shut_down())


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


async def _see_out(
    internals: Internals, engine: Engine, requests: _Requests, keep_alive: float
) -> None:
    # An idle client may be about to send, so it keeps the time that keep-alive promised it.
    close_idle_at = monotonic() + min(keep_alive, internals.settings.grace / 2)
    told: set[object] = set()
    while engine.requests or (engine.connections and not internals.drain.was_cut):
        requests.end_streams()
        due = engine.connections if monotonic() >= close_idle_at else engine.open_websockets()
        for connection in set(due) - told:
            told.add(connection)
            engine.close_gently(connection)
        await asyncio.sleep(0.005)
