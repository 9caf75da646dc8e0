"""An ASGI app on uvicorn's protocols, with aproc's accepting, counting and draining."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from aproc._config.settings import GroupSettings
from aproc._config.values import nearest
from aproc._wire.board import DONE, FAILED, STARTED
from aproc.child.loading import importing
from aproc.child.worker.serving import Acceptor
from aproc.errors import AprocError, SettingsError, StartError, missing_extra
from aproc.timers import TimerWheel

try:
    import uvicorn
except ImportError:
    raise missing_extra("asgi", "asgi") from None

if TYPE_CHECKING:
    from aproc.child.worker.context import Context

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


def load(settings: GroupSettings) -> Callable[["Context"], Awaitable[None]]:
    known = inspect.signature(uvicorn.Config).parameters
    for key in settings.uvicorn:
        if key in _OURS:
            raise SettingsError(f"uvicorn's {key} has no effect here; use aproc's {_OURS[key]}")
        if key not in known:
            raise SettingsError(f"uvicorn has no option {key!r}{nearest(key, known)}")
    # Before the import, as under uvicorn, so that the app's own logging set-up has the last word.
    config = _configure(lambda: uvicorn.Config("", **settings.uvicorn))
    config.app = importing.resolve(settings.job)
    if not callable(config.app) or not (config.factory or _takes_a_scope(config.app)):
        raise AprocError(f"{settings.job} is not an ASGI app, which takes (scope, receive, send)")
    if config.factory:
        config.app, config.factory = config.app(), False
    _configure(config.load)
    return partial(_serve, config=config)


def _configure(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception as error:
        raise SettingsError(f"uvicorn refused its options: {error!r}") from None


def _takes_a_scope(app: Callable[..., Any]) -> bool:
    try:
        inspect.signature(app).bind(1, 2, 3)
    except TypeError:
        return False
    return True


def _loop_with_wheel(timers: TimerWheel) -> object:
    """uvicorn arms and cancels a timer for each request. The wheel does that in half the time.

    The methods are copied, since a `__getattr__` would slow down every lookup.
    """
    loop = asyncio.get_running_loop()
    names = (name for name in vars(asyncio.AbstractEventLoop) if not name.startswith("_"))
    methods = {name: getattr(loop, name) for name in names if hasattr(loop, name)}
    return SimpleNamespace(**methods | {"call_later": timers.call_later})


async def _serve(ctx: "Context", config: uvicorn.Config) -> None:
    server = uvicorn.Server(config)
    state = server.server_state
    app, jobs = config.loaded_app, ctx._jobs
    if inspect.ismethod(app.__call__):
        app = app.__call__  # a middleware is quicker to call this way
    row, untimed = jobs.row, ctx._settings.job_timeout is None
    jobs.requests = state.tasks
    failures: list[str] = []

    async def counted(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if untimed and scope["type"] == "http":
            # uvicorn tracks it and the drain waits for it; a whole Job would cost 6% more.
            row[STARTED] += 1.0
            try:
                await app(scope, receive, send)
                row[DONE] += 1.0
            except BaseException:
                row[FAILED] += 1.0
                raise
            finally:
                jobs.allowance -= 1
                if not jobs.allowance:
                    jobs.on_limit()
        elif scope["type"] == "http":
            async with jobs.job():
                await app(scope, receive, send)
        elif scope["type"] == "websocket":
            async with jobs.endless():
                await app(scope, receive, send)
        else:

            async def noting_failure(message: dict[str, Any]) -> None:
                if message["type"] == "lifespan.startup.failed":
                    message = dict(message)
                    failures.append(message.pop("message", ""))  # the master shows it, once
                await send(message)

            await app(scope, receive, noting_failure)

    config.loaded_app = counted
    lifespan = config.lifespan_class(config)
    loop = _loop_with_wheel(ctx.timers)
    protocol = partial(config.http_protocol_class, config, state, lifespan.state, loop)  # type: ignore[call-arg]
    acceptor = Acceptor(ctx, protocol, ssl=config.ssl)
    await _quietly(lifespan.startup())
    if lifespan.should_exit:
        raise StartError("the app's lifespan start-up failed", "".join(failures))
    try:
        await server.on_tick(0)  # sets the Date header
        ctx.timers.every(1, server.on_tick, 0)
        await acceptor.start()
        ctx._implicitly_ready()
        await ctx.wait_stop()
        await _drain(ctx, server, acceptor)
    finally:
        acceptor.close()
        await _quietly(lifespan.shutdown())


async def _quietly(step: Awaitable[None]) -> None:
    """uvicorn narrates each step of a lifespan; with many workers that buries everything else."""

    def not_narration(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or "lifespan" not in record.pathname

    logger = logging.getLogger("uvicorn.error")
    logger.addFilter(not_narration)
    try:
        await step
    finally:
        logger.removeFilter(not_narration)


async def _drain(ctx: "Context", server: uvicorn.Server, acceptor: Acceptor) -> None:
    state, config = server.server_state, server.config
    # From here every response says `Connection: close`, so clients leave of their own accord.
    state.lame_duck = True
    for connection in list(state.connections):
        connection.retire(within=0)
    await acceptor.stop()
    # An idle client may be about to send, so it keeps the time that keep-alive promised it.
    close_idle_at = monotonic() + min(config.timeout_keep_alive, ctx._settings.grace / 2)
    told: set[object] = set()
    while state.connections or state.tasks:
        for connection in state.connections - told:
            is_websocket = type(connection) is config.ws_protocol_class
            if monotonic() >= close_idle_at or (is_websocket and _is_open(connection)):
                told.add(connection)
                connection.shutdown()  # lets a request finish; closes a WebSocket with 1012
        await asyncio.sleep(0.005)


def _is_open(websocket: object) -> bool:
    """Shutting one down in mid-handshake would answer it with a 500."""
    return bool(getattr(websocket, "handshake_complete", True))
