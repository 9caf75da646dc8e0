"""What aproc needs of uvicorn beyond `Config`: its protocols, without its listening and signals."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from aproc._extras import check_version, missing_extra

try:
    import httptools  # noqa: F401
    import uvicorn
except ImportError:
    raise missing_extra("serving HTTP", "asgi") from None

check_version("uvicorn", uvicorn.__version__)

# These are imported only once the version is known to fit.
from uvicorn.middleware import proxy_headers  # noqa: E402

from aproc._child.compat import parsing  # noqa: E402

Config = uvicorn.Config
ProxyHeadersMiddleware = proxy_headers.ProxyHeadersMiddleware
LARGEST_HEAD = parsing.LARGEST_HEAD


class Engine:
    """One worker's share of a uvicorn server: a lifespan, and the connections that it is given."""

    def __init__(self, config: Config, app: Callable[..., Any]) -> None:
        """`app` stands in for the loaded one, for the lifespan and for WebSockets."""
        config.loaded_app = app
        self._config = config
        self._server = uvicorn.Server(config)
        self._state = self._server.server_state
        self._lifespan = config.lifespan_class(config)
        self.requests: set[asyncio.Task[Any]] = self._state.tasks
        self._is_http_1 = config.http_protocol_class.__name__ in (
            "HttpToolsProtocol",
            "H11Protocol",
        )
        # Whether a connection may begin on a `OneShotTransport`, which cannot change to another
        # protocol.
        self.allows_one_shot = self._is_http_1 and not (config.ssl or config.ws_protocol_class)

    def protocol_maker(
        self, mixin: type, handle: Callable[..., Any], is_wsgi: bool
    ) -> Callable[[Any], asyncio.Protocol]:
        """Makes protocols of a class that has `mixin` in front of uvicorn's.

        The result takes the mixin's own argument. Requests go to `handle(protocol, scope, ...)`.
        """
        base: type = self._config.http_protocol_class
        if base is parsing.HttpToolsProtocol:  # type: ignore[attr-defined]
            base = parsing.GuardedProtocol
        # uvicorn calls `self.app`, and sets that to the loaded app, which is ignored here.
        names: dict[str, Any] = {"app": property(partial(MethodType, handle), lambda *_: None)}
        if is_wsgi and self._is_http_1 and not self._config.ssl:
            names["eof_received"] = _answer_before_closing
        protocol = type("HttpProtocol", (mixin, base), names)
        shared = self._config, self._state, self._lifespan.state, asyncio.get_running_loop()
        return lambda own: protocol(own, *shared)

    async def start_up(self) -> bool:
        """Run the start of the lifespan. False if it failed."""
        await self._lifespan.startup()
        return not self._lifespan.should_exit

    async def shut_down(self) -> None:
        await self._lifespan.shutdown()

    async def tick(self) -> None:
        """Bring the Date header up to date."""
        await self._server.on_tick(0)

    @property
    def connections(self) -> set[Any]:
        return self._state.connections

    def open_websockets(self) -> Iterator[Any]:
        """Those that are past their handshake. Closing one earlier would answer it with a 500."""
        websocket: Any = self._config.ws_protocol_class
        for connection in self.connections:
            if type(connection) is websocket:
                shaken = getattr(connection, "handshake_completed_event", None)  # ws=websockets
                if shaken.is_set() if shaken else connection.handshake_complete:
                    yield connection

    @staticmethod
    def close_gently(connection: Any) -> None:
        """Lets a request finish, and closes a WebSocket with 1012."""
        connection.shutdown()


def _answer_before_closing(protocol: Any) -> bool:
    """A client may close its half once it has asked, and WSGI servers still answer it."""
    if is_owed := has_a_whole_request(protocol) and not protocol.cycle.response_complete:
        protocol.cycle.keep_alive = False
    return is_owed


def has_a_whole_request(protocol: Any) -> bool:
    return bool(protocol.cycle and not protocol.cycle.more_body)


def lacks_its_body(send: Any) -> bool:
    """Whether the client has yet to send a part of the request that `send` answers."""
    return bool(getattr(getattr(send, "__self__", None), "more_body", False))


def stays_open(protocol: Any) -> bool:
    """Whether the connection will stay open after the response to its present request."""
    return bool(protocol.cycle.keep_alive)


def mark_disconnected(send: Any) -> None:
    """Of several pipelined requests, uvicorn tells only the last that the client has left."""
    if (cycle := getattr(send, "__self__", None)) and hasattr(cycle, "message_event"):
        cycle.disconnected = True
        cycle.message_event.set()


def end_by_closing(send: Any, size: int) -> None:
    """Have the next part of a response, of this size, sent as it is, whatever its head has said.

    Only the end of the connection then shows where the response ends.
    """
    if cycle := getattr(send, "__self__", None):
        cycle.chunked_encoding, cycle.expected_content_length, cycle.keep_alive = False, size, False
