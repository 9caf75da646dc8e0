"""Typed messages over a stream socket: one JSON object a line, never a pickle, bounded in size.

A message is a NamedTuple, sent under the lower-case name of its class. Its annotations are its
schema, so whoever gets one from a `Decoder` can trust the type of every field. A field that the
sender left out takes its default, and an unknown field is ignored, so two releases can talk to each
other. A line that does not fit in any other way comes out as `Malformed`.
"""

import array
import json
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, Union, get_args, get_origin

Message: TypeAlias = tuple[Any, ...]
Record = TypeVar("Record", bound=Message)

Fd: TypeAlias = Annotated[int, "descriptor"]
"""A field that travels as an open descriptor. It is -1 if the receiver had no room for it."""

LIMIT = 1 << 20


class Malformed(NamedTuple):
    """A line that is no message of the expected types."""

    text: str


def _convert(schema: Any, value: Any, swap: Callable[[int], int], is_encoding: bool) -> Any:
    """`value` as JSON data, or back. Raises TypeError or ValueError if it is not of that type."""
    if schema in (str, int, bool, NoneType):
        if type(value) is not schema:
            raise TypeError(f"{value!r:.40} is not {schema.__name__}")
        return value
    if schema is Any or (schema is float and type(value) in (int, float)):
        return value
    if schema is Fd:
        return swap(_convert(int, value, swap, is_encoding))
    origin, inner = get_origin(schema), get_args(schema)
    if origin in (Union, UnionType):  # the only union that messages use is `X | None`
        return None if value is None else _convert(inner[0], value, swap, is_encoding)
    if origin is list and isinstance(value, list):
        return [_convert(inner[0], item, swap, is_encoding) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(inner[1], item, swap, is_encoding) for key, item in value.items()}
    if origin is None and issubclass(schema, Enum):
        return value.value if is_encoding else schema(value)
    if hasattr(schema, "_fields") and (is_encoding or isinstance(value, dict)):
        given = value._asdict() if is_encoding else value
        fields = {
            key: _convert(part, given[key], swap, is_encoding)
            for key, part in schema.__annotations__.items()
            if key in given
        }
        return fields if is_encoding else schema(**fields)
    raise TypeError(f"{value!r:.40} is not {schema}")


def to_data(record: Message, on_descriptor: Callable[[int], int]) -> Any:
    """Any NamedTuple as JSON data. Each descriptor is replaced by what `on_descriptor` returns."""
    return _convert(type(record), record, on_descriptor, True)


def from_data(schema: type[Record], data: Any) -> Record:
    """The reverse of `to_data`, for descriptors that have kept their numbers."""
    record: Record = _convert(schema, data, int, False)
    return record


def encode(message: Message) -> tuple[bytes, list[int]]:
    """The line to send, and the descriptors that must go with its first byte."""
    fds: list[int] = []

    def collect(fd: int) -> int:
        fds.append(fd)
        return len(fds) - 1

    fields = to_data(message, collect)
    head = {"op": type(message).__name__.lower()} | ({"fds": len(fds)} if fds else {})
    return json.dumps(head | fields).encode() + b"\n", fds


def line(message: Message) -> bytes:
    """The line to send for a message that has no descriptors."""
    return encode(message)[0]


def send(sock: socket.socket, data: bytes, fds: Sequence[int]) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    return sock.sendmsg([data], rights)


class Decoder:
    """Turns received bytes into messages of the given types."""

    def __init__(self, types: Iterable[type], limit: int = LIMIT) -> None:
        self._types = {each.__name__.lower(): each for each in types}
        self._limit = limit
        self._pending = bytearray()
        self._received_descriptors: deque[list[int]] = deque()

    @property
    def unfinished_line(self) -> bytes:
        return bytes(self._pending)

    def receive(self, sock: socket.socket, with_descriptors: bool = True) -> list[Message] | None:
        """The messages that one read completes, with their descriptors; None at the end."""
        try:
            if not with_descriptors:  # the kernel then closes any that were sent
                return self.feed(data) if (data := sock.recv(65536)) else None
            data, fds, flags, _ = socket.recv_fds(sock, 65536, 253)
        except ConnectionError:
            return None
        # The kernel ends a read where descriptors were sent, so these are all of one message.
        if fds or flags & socket.MSG_CTRUNC:
            self._received_descriptors.append(fds)
        for fd in fds:
            os.set_inheritable(fd, False)
        return self.feed(data) if data else None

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
        return [self._decode(each.decode(errors="replace")) for each in lines]

    def _decode(self, text: str) -> Message:
        try:
            fields = json.loads(text)
            schema = self._types[fields["op"]]
            fds = (
                self._received_descriptors.popleft()
                if "fds" in fields and self._received_descriptors
                else []
            )
            found = dict(enumerate(fds))
            message: Message = _convert(schema, fields, lambda at: found.get(at, -1), False)
        except (ValueError, TypeError, LookupError, RecursionError):
            return Malformed(text)
        return message
