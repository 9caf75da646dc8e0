"""HTTP on uvicorn's protocols, with aproc's accepting, counting and draining."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from aproc._config.values import nearest
from aproc.child.compat.uvicorn import Config, Engine
from aproc.child.plan import Plan
from aproc.child.worker.checkup import check_path
from aproc.child.worker.internals import Internals
from aproc.child.worker.serving import Acceptor
from aproc.errors import SettingsError, StartError

# uvicorn's options for what aproc does itself, with the setting to use instead.
_OURS = {
    **dict.fromkeys(("host", "port", "uds", "fd", "backlog"), "bind"),
    **dict.fromkeys(("limit_max_requests", "limit_max_requests_jitter"), "max_jobs"),
    **dict.fromkeys(("timeout_graceful_shutdown", "timeout_lame_duck"), "grace"),
    "app": "run",
    "workers": "count",
    "loop": "loop",
    "reload": "watch",
}
_CLOSE = (b"connection", b"close")

Event = dict[str, Any]


def configure(plan: Plan) -> Config:
    options, known = plan.settings.uvicorn, inspect.signature(Config).parameters
    for key in options:
        if key in _OURS:
            raise SettingsError(f"uvicorn's {key} has no effect here; use aproc's {_OURS[key]}")
        if key not in known:
            raise SettingsError(f"uvicorn has no option {key!r}{nearest(key, known)}")
    config: Config = _as_setting(lambda: Config("", **options))
    return config


def install(config: Config, app: Callable[..., Any]) -> None:
    config.app, config.factory = app, False
    _as_setting(config.load)


def _as_setting(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception as error:
        raise SettingsError(f"uvicorn refused its options: {error!r}") from None


class _Requests:
    """The app as uvicorn calls it: each request is a job."""

    def __init__(self, internals: Internals, app: Any) -> None:
        # A middleware is quicker to call by its method.
        self._app = app.__call__ if inspect.ismethod(app.__call__) else app
        self._jobs = internals.jobs
        self._drain = internals.drain
        self.start_up_errors: list[str] = []

    async def handle(self, scope: Event, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._handle_other(scope, receive, send)

        def respond(event: Event) -> Any:
            # In a drain each response closes its connection, so clients leave of their own accord.
            if self._drain.begun and event["type"] == "http.response.start":
                event = {**event, "headers": [*event.get("headers", ()), _CLOSE]}
            return send(event)

        async with self._jobs.job():
            await self._app(scope, receive, respond)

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


async def serve(internals: Internals, config: Config) -> None:
    requests = _Requests(internals, config.loaded_app)
    engine = Engine(config, requests.handle)
    acceptor = Acceptor(internals, engine.protocol_factory(), ssl=config.ssl)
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
        await internals.ctx.wait_stop()
        await acceptor.stop()
        await _see_out(engine, min(config.timeout_keep_alive, internals.settings.grace / 2))
    finally:
        acceptor.close()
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


async def _see_out(engine: Engine, keep_alive: float) -> None:
    # An idle client may be about to send, so it keeps the time that keep-alive promised it.
    close_idle_at = monotonic() + keep_alive
    told: set[object] = set()
    while engine.connections or engine.requests:
        due = engine.connections if monotonic() >= close_idle_at else engine.open_websockets()
        for connection in set(due) - told:
            told.add(connection)
            engine.close_gently(connection)
        await asyncio.sleep(0.005)
