"""What PEP 3333 gives a WSGI app, from the scope of an ASGI request."""

import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any
from urllib.parse import unquote_to_bytes
from wsgiref.util import FileWrapper

from aproc._config.settings import GroupSettings

SMALL = 1 << 20  # bytes of a body that are kept in memory for one request, each way
_MOST_SPOOLED = 1 << 30
_BLOCK = 1 << 18
_ALWAYS = (
    *("PATH_INFO", "QUERY_STRING", "RAW_URI", "REQUEST_METHOD", "REMOTE_ADDR", "REMOTE_PORT"),
    *("SERVER_PROTOCOL", "SERVER_NAME", "SERVER_PORT", "wsgi.url_scheme", "wsgi.input"),
)


class _FileWrapper(FileWrapper):
    """`wsgi.file_wrapper`, which apps expect to be a class."""

    def __init__(self, filelike: Any, blksize: int = 8192) -> None:
        # Each block is a hop between threads. But a large read from a pipe would wait to be filled.
        is_stored = getattr(filelike, "seekable", bool)()
        super().__init__(filelike, max(blksize, _BLOCK) if is_stored else blksize)


def constants(settings: GroupSettings) -> dict[str, Any]:
    return {
        **dict.fromkeys(_ALWAYS, ""),  # so that a copy seldom has to grow
        "wsgi.version": (1, 0),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": settings.threads > 1,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
        "wsgi.input_terminated": True,
        "wsgi.file_wrapper": _FileWrapper,
        "SERVER_SOFTWARE": "aproc",
        "SCRIPT_NAME": os.fsencode(os.environ.get("SCRIPT_NAME", "").rstrip("/")).decode("latin-1"),
    }


@lru_cache(maxsize=256)
def _key(header: bytes) -> str | None:
    if b"_" in header:  # it could pass for one with a hyphen, which a proxy has vetted
        return None
    key = header.upper().replace(b"-", b"_").decode("latin-1")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


def environ_of(scope: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """All but `wsgi.input`, and what `add_origin` adds."""
    environ = base.copy()
    for name, raw in scope["headers"]:
        if key := _key(name):
            value = raw.decode("latin-1")
            if key in environ:
                value = f"{environ[key]}{'; ' if key == 'HTTP_COOKIE' else ','}{value}"
            environ[key] = value
    raw, query = scope["raw_path"], scope["query_string"].decode("latin-1")
    path = (unquote_to_bytes(raw) if b"%" in raw else raw).decode("latin-1")
    if scope["root_path"]:
        environ["SCRIPT_NAME"] = scope["root_path"].encode().decode("latin-1")
    if (script := environ["SCRIPT_NAME"]) and f"{path}/".startswith(f"{script}/"):
        path = path[len(script) :]
    host, port = scope["server"] or ("", None)
    environ["PATH_INFO"] = path
    environ["QUERY_STRING"] = query
    environ["RAW_URI"] = f"{raw.decode('latin-1')}?{query}" if query else raw.decode("latin-1")
    environ["REQUEST_METHOD"] = scope["method"]
    environ["SERVER_PROTOCOL"] = f"HTTP/{scope['http_version']}"
    environ["SERVER_NAME"] = host if port else "localhost"
    return environ


def add_origin(environ: dict[str, Any], scope: dict[str, Any]) -> None:
    """What a proxy's headers may have changed."""
    port = (scope["server"] or ("", None))[1]
    client = scope["client"] or ("", 0)
    environ["SERVER_PORT"] = str(port) if port else "443" if scope["scheme"] == "https" else "80"
    environ["REMOTE_ADDR"] = client[0]
    environ["REMOTE_PORT"] = str(client[1])
    environ["wsgi.url_scheme"] = scope["scheme"]


async def take_body(
    environ: dict[str, Any], receive: Any, send: Any, more: Callable[[], bytes]
) -> bool:
    """Set `wsgi.input`, having read all of a small body. False if the app is not to be called.

    Django reads no body whose length it is not told, so for it a chunked one waits in a file.
    """
    is_chunked = "HTTP_TRANSFER_ENCODING" in environ
    spools = is_chunked and "django.core.handlers.wsgi" in sys.modules
    body: IO[bytes] = tempfile.SpooledTemporaryFile(SMALL) if spools else io.BytesIO()  # noqa: SIM115
    while spools or body.tell() < SMALL:
        event = await receive()
        if event["type"] != "http.request" or not await _keep(event["body"], body, send):
            with suppress(OSError):
                body.close()
            return False
        if not event["more_body"]:
            if is_chunked:
                del environ["HTTP_TRANSFER_ENCODING"]
                environ["CONTENT_LENGTH"] = str(body.tell())
            body.seek(0)
            environ["wsgi.input"] = body
            return True
    body.seek(0)
    environ["wsgi.input"] = io.BufferedReader(_Upload(body.read(), more), 1 << 16)
    return True


async def _keep(part: bytes, body: IO[bytes], send: Any) -> bool:
    """Or else answer that there is no room for it."""
    with suppress(OSError):
        if body.tell() + body.write(part) <= _MOST_SPOOLED:
            body.flush()
            return True
    headers = [(b"connection", b"close")]
    await send({"type": "http.response.start", "status": 413, "headers": headers})
    await send({"type": "http.response.body"})
    return False


class _Upload(io.RawIOBase):
    """A body that is still arriving. `more()` blocks for the next part, or gives none."""

    def __init__(self, first: bytes, more: Callable[[], bytes]) -> None:
        self._part = memoryview(first)
        self._more = more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part = self._part or memoryview(self._more())
        count = min(len(part), len(buffer))
        buffer[:count] = part[:count]
        self._part = part[count:]
        return count
