"""`ready_check` as a path: the app answers one request, over a private socket, before any other."""

import asyncio
import socket
from collections.abc import Callable
from urllib.parse import quote, urlsplit

from aproc.errors import StartError

_NOT_YET = 503
_PAUSE = 0.1


async def check_path(factory: Callable[[], asyncio.Protocol], url: str) -> None:
    """Asks again for as long as the answer is 503. Raises StartError at any other from 400 up."""
    while (status := await _get(factory, url)) == _NOT_YET:
        await asyncio.sleep(_PAUSE)
    if not 0 < status < 400:
        answer = str(status or "nothing")
        if status == 400 and url.startswith("/"):  # as Django answers a host that it does not allow
            answer += f"; its Host was localhost, so try http://YOUR.HOST{url}"
        raise StartError(f"its ready_check, {url}, was answered with {answer}")


async def _get(factory: Callable[[], asyncio.Protocol], url: str) -> int:
    parts = urlsplit(url)
    target = quote(f"{parts.path or '/'}?{parts.query}".rstrip("?"), safe="/?&=%:+,;@")
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(factory, theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        host = parts.netloc or "localhost"
        writer.write(f"GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
        status = b"".join((await reader.readline()).split()[1:2])
        while await reader.read(1 << 16):
            pass
        return int(status or 0)
    finally:
        writer.close()
