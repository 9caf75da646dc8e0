"""Serving a request whose `Upgrade` will not be granted, such as the `h2c` that Java's client asks.

httptools takes all that follows such a head for another protocol, so uvicorn would give the app no
body. Here the request is parsed again without that header.
"""

import sys
from contextlib import suppress
from typing import Any


def declining(protocol: Any) -> Any:
    """A subclass of uvicorn's `HttpToolsProtocol`."""
    data_received = protocol.data_received

    class Declining(protocol):  # type: ignore[misc]
        """Has uvicorn take such a request for a WebSocket's, for which it starts nothing."""

        _body_at: int | None = None

        def data_received(self, data: bytes) -> None:
            data_received(self, data)
            while self._body_at is not None:
                data, self._body_at = _head_of(self) + data[self._body_at :], None
                self.parser: Any = type(self.parser)(self)
                with suppress(AttributeError):  # as uvicorn sets it, where httptools has it
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                data_received(self, data)

        def _should_upgrade(self) -> Any:
            return _declines(self) or super()._should_upgrade()

        def _should_upgrade_to_ws(self, *upgrade: object) -> Any:
            return _declines(self) or super()._should_upgrade_to_ws(*upgrade)

        def handle_websocket_upgrade(self) -> Any:
            if not _declines(self):
                return super().handle_websocket_upgrade()
            upgrade: Any = sys.exception()  # the parser's, which uvicorn is handling
            self._body_at = upgrade.args[0]

    return Declining


def _declines(protocol: Any) -> bool:
    wanted = [value.lower() for name, value in protocol.headers if name == b"upgrade"]
    is_granted = protocol.ws_protocol_class and b"websocket" in wanted
    return bool(wanted) and not is_granted and protocol.scope["method"] != "CONNECT"


def _head_of(protocol: Any) -> bytes:
    method, version = (protocol.scope[key].encode() for key in ("method", "http_version"))
    lines = [b"%s: %s" % header for header in protocol.headers if header[0] != b"upgrade"]
    return b"\r\n".join([b"%s %s HTTP/%s" % (method, protocol.url, version), *lines, b"", b""])
