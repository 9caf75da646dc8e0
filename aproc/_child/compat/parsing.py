"""What uvicorn's httptools protocol lacks for facing real clients.

It has no limit on the size of a head or on pipelined requests, and it adds a body's trailers to the
headers. And httptools takes all that follows an `Upgrade` for another protocol, so a request whose
upgrade will not be granted, such as the `h2c` that Java's client asks for, would lose its body.
"""

import logging
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

LARGEST_HEAD = 256 << 10  # bytes
MOST_FIELDS = 1000
MOST_PIPELINED = 1000  # the connection is closed after these, and the client sends the rest again

_TOO_LARGE = b"The request's header fields are too large."
_RESPONSE_431 = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: text/plain\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_TOO_LARGE), _TOO_LARGE)
)

_Base: Any = HttpToolsProtocol


class GuardedProtocol(_Base):  # type: ignore[misc]
    """The `on_` methods are httptools' callbacks."""

    is_sending = False  # more of a request may be on its way from the client
    _unparsed = 0  # bytes since the parser last finished a head or gave a part of a body
    _is_too_large = False
    _has_had_enough = False
    _body_at: int | None = None

    def data_received(self, data: bytes) -> None:
        if self._has_had_enough:
            return
        self._unparsed += len(data)
        _Base.data_received(self, data)
        while self._body_at is not None:  # parse it again without the upgrade
            data, self._body_at = self._head_without_upgrade() + data[self._body_at :], None
            self.parser: Any = type(self.parser)(self)
            with suppress(AttributeError):  # as uvicorn sets it, where httptools has it
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            _Base.data_received(self, data)
        if self._unparsed > LARGEST_HEAD and not self.transport.is_closing():
            self._is_too_large = True
            self.send_400_response("")

    def on_headers_complete(self) -> None:
        headers = self.headers
        if len(self.pipeline) >= MOST_PIPELINED:
            self._has_had_enough = self.is_sending = True
            self.cycle.keep_alive = False
            return
        if len(headers) > MOST_FIELDS or (
            self._unparsed > LARGEST_HEAD
            and len(self.url) + sum(len(name) + len(value) + 4 for name, value in headers)
            > LARGEST_HEAD
        ):
            self._is_too_large = True
            raise ValueError("the head is too large")  # uvicorn then calls `send_400_response`
        self._unparsed, self.is_sending = 0, True
        self.scope["headers"] = headers.copy()  # the parser goes on to add any trailers to the list
        _Base.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        if not self._has_had_enough:
            self._unparsed = 0
            _Base.on_body(self, body)

    def on_message_complete(self) -> None:
        if not self._has_had_enough:
            self.is_sending = False
            _Base.on_message_complete(self)

    def send_400_response(self, msg: str) -> None:
        self._has_had_enough = self.is_sending = True
        if not self._is_too_large:
            return _Base.send_400_response(self, msg)  # type: ignore[no-any-return]
        self.transport.write(_RESPONSE_431)
        self.transport.close()

    # uvicorn does not call the app for a request that it takes for a WebSocket's. So an upgrade
    # that we decline is passed off as one, and is then parsed again without that header.

    def _should_upgrade(self) -> Any:
        return self._declines() or super()._should_upgrade()

    def _should_upgrade_to_ws(self, *upgrade: object) -> Any:
        return self._declines() or super()._should_upgrade_to_ws(*upgrade)

    def handle_websocket_upgrade(self) -> Any:
        if not self._declines():
            return super().handle_websocket_upgrade()
        if b"websocket" in self._upgrades():
            _say_that_websockets_are_off()
        upgrade: Any = sys.exception()  # the parser's, which uvicorn is handling
        self._body_at = upgrade.args[0]

    def _upgrades(self) -> list[bytes]:
        return [value.lower() for name, value in self.headers if name == b"upgrade"]

    def _declines(self) -> bool:
        wanted = self._upgrades()
        is_granted = self.ws_protocol_class and b"websocket" in wanted
        return bool(wanted) and not is_granted and self.scope["method"] != "CONNECT"

    def _head_without_upgrade(self) -> bytes:
        method, version = (self.scope[key].encode() for key in ("method", "http_version"))
        lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%s %s HTTP/%s" % (method, self.url, version), *lines, b"", b""])


@cache
def _say_that_websockets_are_off() -> None:
    logging.getLogger("uvicorn.error").warning(
        "A client asked for a WebSocket, and is served as plain HTTP. WebSockets need an ASGI app"
        " (asgi = true). For flask-sock, run gunicorn as the group's command."
    )
