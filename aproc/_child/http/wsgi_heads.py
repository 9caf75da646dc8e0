"""The head of a response, from what a WSGI app gives to `start_response`."""

import re
from math import inf
from typing import Any

_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# These describe one hop, or the server, so they are the server's to send. An app that relays
# another server's response often passes them on.
_THE_SERVERS = {
    *(b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te", b"trailers"),
    *(b"transfer-encoding", b"upgrade", b"date"),
}
_MOST_NAMES = 1000


class Heads:
    """Checks and encodes heads. `has_server` says whether uvicorn sends its own `Server`."""

    def __init__(self, has_server: bool) -> None:
        self._dropped = _THE_SERVERS | {b"server"} if has_server else _THE_SERVERS
        self._names: dict[str, bytes] = {}  # each that has been seen, encoded; empty if dropped

    def of(self, status: str, headers: list[tuple[str, str]]) -> tuple[dict[str, Any], float]:
        """The ASGI event, and the length of the body, which is infinite if that is not known.

        Raises ValueError for what cannot be sent, while the client can still be given a 500.
        """
        code = int(status[:3])
        if not 200 <= code < 600:
            raise ValueError(f"a WSGI app cannot answer with the status {status!r}")
        has_a_body = code not in (204, 304)
        encoded, length = [], inf if has_a_body else 0
        for given, value in headers:
            name = self._names.get(given)
            if name is None:
                name = self._learn(given)
            if not value.isprintable() and _CONTROL.search(value):
                raise ValueError(f"the value of the header {given} has a control character")
            if name == b"content-length":
                if not has_a_body:
                    continue
                length = int(value)
            elif not name or (name == b"connection" and value.lower() != "close"):
                continue
            encoded.append((name, value.strip(" \t").encode("latin-1")))
        return {"type": "http.response.start", "status": code, "headers": encoded}, length

    def _learn(self, given: str) -> bytes:
        if not _TOKEN.fullmatch(given):
            raise ValueError(f"{given!r} cannot be the name of a header")
        name = given.lower().encode()
        if name in self._dropped:
            name = b""
        if len(self._names) < _MOST_NAMES:
            self._names[given] = name
        return name
