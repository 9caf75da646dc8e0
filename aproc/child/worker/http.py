"""HTTP on uvicorn's protocols, with aproc's accepting, counting and draining."""

import asyncio
import inspect
import logging
import sys
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from aproc.child.compat.uvicorn import Config, Engine, hang_up_after, is_answered
from aproc.child.worker.checkup import check_path
from aproc.child.worker.choosy import ChoosyAcceptor
from aproc.child.worker.drain import Drain
from aproc.child.worker.internals import Internals
from aproc.child.worker.jobs import Job, Overrun
from aproc.child.worker.serving import Acceptor
from aproc.child.worker.strays import Strays
from aproc.child.worker.threads import Threads
from aproc.errors import StartError
from aproc.timers import TimerWheel

_CLOSE = (b"connection", b"close")

Event = dict[str, Any]


class _ServerError(Exception):
    """Makes a job fail whose response was 500 or more."""


class _HttpJob(Job):
    """One request. For speed it only notes the head of the response, for whoever looks later."""

    __slots__ = ("drain", "head", "receive", "scope", "send")

    drain: Drain
    head: Event | None
    receive: Any
    scope: Event
    send: Any

    def respond(self, event: Event) -> Any:
        if self.head is None:
            # In a drain each response closes its connection, so clients leave by themselves.
            if self.drain.begun:
                event = {**event, "headers": [*event.get("headers", ()), _CLOSE]}
            self.head = event
        return self.send(event)

    @property
    def is_an_open_stream(self) -> bool:
        """What the app does after the end of one is ordinary work."""
        if not self.head or self.scope["method"] != "GET" or is_answered(self.receive):
            return False
        return any(value[:17] == b"text/event-stream" for _, value in self.head.get("headers", ()))

    @property
    def expects_an_end(self) -> bool:
        """sse-starlette, whose header this is, ends its streams as soon as uvicorn is signalled."""
        headers = self.head.get("headers", ()) if self.head else ()
        return "sse_starlette" in sys.modules and (b"x-accel-buffering", b"no") in headers


class _Requests:
    """The app as uvicorn calls it: each request is a job."""

    def __init__(self, internals: Internals, app: Any, timed: bool) -> None:
        # A middleware is quicker to call by its method.
        self._app = app.__call__ if inspect.ismethod(app.__call__) else app
        self._jobs = internals.jobs
        self._timeout = internals.settings.job_timeout if timed else None
        self._drain = internals.drain
        self._ended: set[_HttpJob] = set()
        self.start_up_errors: list[str] = []

    async def handle(self, scope: Event, receive: Any, send: Any) -> None:
        if not scope.get("client"):
            _trust_the_proxy(scope)
        if scope["type"] != "http":
            return await self._handle_other(scope, receive, send)
        job = self._jobs.of_sort(_HttpJob, self._timeout)
        job.scope, job.receive, job.send = scope, receive, send
        job.drain, job.head = self._drain, None
        job.enter()
        try:
            await self._app(scope, receive, job.respond)
        except BaseException as error:
            return await self._fail(job, error)
        if job.head and job.head.get("status", 0) >= 500:
            job.leave(_ServerError, _ServerError())
        else:
            job.leave()

    async def _fail(self, job: _HttpJob, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError) and job in self._ended:
            job.leave()
        else:
            job.leave(type(error), error)
            if not isinstance(error, Overrun):  # which has been logged, with its stack
                raise error
            if job.head:
                return
            await job.send({"type": "http.response.start", "status": 504, "headers": [_CLOSE]})
        await job.send({"type": "http.response.body"})

    def end_streams(self, all_of_them: bool) -> int:
        """Many would never end. A browser connects again. Returns how many are not yet over."""
        jobs = [job for job in self._jobs.open() if type(job) is _HttpJob]
        streams = [job for job in jobs if job.is_an_open_stream]
        for job in streams:
            if job not in self._ended and (all_of_them or job.expects_an_end):
                self._ended.add(job)
                hang_up_after(job.receive)
                job.task.cancel()
        return len(streams)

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
    protocol = engine.protocol_factory(TimerWheel().call_later, is_wsgi=bool(threads))
    acceptor = Acceptor(internals, protocol, ssl=config.ssl)
    if threads:
        acceptor = ChoosyAcceptor(internals, protocol, threads, engine.allows_brief, ssl=config.ssl)
    if not await _quietly(engine.start_up()):
        raise StartError("the app's lifespan start-up failed", "".join(requests.start_up_errors))
    strays = Strays(internals)
    try:
        await engine.tick()
        internals.timers.every(1, engine.tick)
        if isinstance(path := internals.settings.ready_check, str):
            with internals.jobs.off_the_record():
                await check_path(protocol, path)
        strays.pass_over_those_so_far()
        await acceptor.start()
        internals.imply_ready()
        drain.targets = lambda: engine.requests  # so that the lifespan ends even after grace
        await internals.ctx.wait_stop()
        await acceptor.stop()
        give_up_at = await _see_out(internals, engine, requests, config.timeout_keep_alive)
        await strays.wait(give_up_at)
    finally:
        acceptor.close()
        drain.targets = drain.targets if drain.was_cut else None
        await _quietly(engine.shut_down())
        strays.own_up()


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
) -> float:
    """Returns until when a stop may wait for what the requests have left running."""
    # An idle client may be about to send, so it keeps the time that keep-alive promised it.
    patience = internals.settings.grace / 2
    close_idle_at, give_up_at = monotonic() + min(keep_alive, patience), monotonic() + patience
    end_streams_at = give_up_at  # one may carry a result, as Gradio's do
    told: set[object] = set()
    while engine.requests or (engine.connections and not internals.drain.was_cut):
        streams = requests.end_streams(all_of_them=monotonic() >= end_streams_at)
        if engine.requests:  # any may yet start a task; a stream has had half of grace already
            more = patience if len(engine.requests) > streams else patience / 2
            give_up_at = max(give_up_at, monotonic() + more)
        due = engine.connections if monotonic() >= close_idle_at else engine.open_websockets()
        for connection in set(due) - told:
            told.add(connection)
            engine.close_gently(connection)
        await asyncio.sleep(0.005)
    return give_up_at
