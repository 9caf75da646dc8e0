"""Messages over a stream socket: one JSON object a line, never a pickle, and bounded in size."""

import array
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

LIMIT = 1 << 20


def encode(op: str, **fields: object) -> bytes:
    return json.dumps({"op": op, **fields}).encode() + b"\n"


def send(sock: socket.socket, data: bytes, fds: Sequence[int]) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    return sock.sendmsg([data], rights)


def receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    """A read ends with the first message that carries descriptors. No bytes mean the end."""
    try:
        data, fds, _, _ = socket.recv_fds(sock, 16384, 253)
    except ConnectionError:
        return b"", []
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds


class Decoder:
    """Turns received bytes into messages. A line that is not one comes out with the op "text"."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._limit = limit
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Raises ValueError when a line passes the limit."""
        head, newline, tail = data.rpartition(b"\n")
        lines = []
        if newline:
            lines = (self._pending + head).split(b"\n")
            self._pending.clear()
        self._pending += tail
        if max(map(len, [self._pending, *lines])) > self._limit:
            raise ValueError(f"a message is longer than {self._limit} bytes")
        return [_decode(line.decode(errors="replace")) for line in lines]


def _decode(line: str) -> Message:
    try:
        message = json.loads(line)
        if isinstance(message, dict) and isinstance(message.get("op"), str):
            return message
    except (ValueError, RecursionError):
        pass
    return {"op": "text", "text": line}
