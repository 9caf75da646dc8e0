"""What aproc needs of uvicorn beyond `Config`: its protocols, without its listening and signals."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from aproc._extras import check_version, missing_extra
from aproc.child.compat.upgrades import declining
from aproc.child.worker.transports import joining

try:
    import uvicorn
except ImportError:
    raise missing_extra("serving HTTP", "asgi") from None

check_version("uvicorn", uvicorn.__version__)

Config = uvicorn.Config


class Engine:
    """One worker's share of a uvicorn server: a lifespan, and the connections that it is given."""

    def __init__(self, config: Config, app: Callable[..., Any]) -> None:
        """`app` stands in for the loaded one, which it is expected to call."""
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
        # Whether a connection may begin as a `Brief`, which cannot change to another protocol.
        self.allows_brief = self._is_http_1 and not (config.ssl or config.ws_protocol_class)

    def protocol_factory(
        self, call_later: Callable[..., Any], is_wsgi: bool = False
    ) -> Callable[[], asyncio.Protocol]:
        """uvicorn arms and cancels a timer for each request, so it is given a quicker way to."""
        loop = asyncio.get_running_loop()
        names = (name for name in vars(asyncio.AbstractEventLoop) if not name.startswith("_"))
        # Copied, since a `__getattr__` would slow down every look-up.
        methods = {name: getattr(loop, name) for name in names if hasattr(loop, name)}
        quicker = SimpleNamespace(**methods | {"call_later": call_later})
        make: Any = self._config.http_protocol_class
        make = declining(make) if make.__name__ == "HttpToolsProtocol" else make
        make = joining(make, loop) if self._is_http_1 else make
        if is_wsgi and self._is_http_1 and not self._config.ssl:
            make.eof_received = _answer_before_closing
        return partial(make, self._config, self._state, self._lifespan.state, quicker)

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


def stays_open(protocol: Any) -> bool:
    """After the response to the request that it has."""
    return bool(protocol.cycle.keep_alive)


def has_left(receive: Any) -> bool:
    """Whether the client of a request has gone. To ask `receive` would take a part of the body."""
    return bool(getattr(getattr(receive, "__self__", None), "disconnected", False))


def is_answered(receive: Any) -> bool:
    return bool(getattr(getattr(receive, "__self__", None), "response_complete", False))


def hang_up_after(receive: Any) -> None:
    """Have the connection of a request closed when its response ends."""
    if cycle := getattr(receive, "__self__", None):
        cycle.keep_alive = False


def send_unchunked(receive: Any, size: int) -> None:
    """For each part of a response to HTTP/1.0, which has no chunks, though uvicorn sends them."""
    if cycle := getattr(receive, "__self__", None):
        cycle.chunked_encoding, cycle.expected_content_length = False, size


def hang_up(receive: Any) -> None:
    if cycle := getattr(receive, "__self__", None):
        cycle.transport.abort()


def unsent_bytes(receive: Any) -> int:
    cycle = getattr(receive, "__self__", None)
    return int(cycle.transport.get_write_buffer_size()) if cycle else 0
