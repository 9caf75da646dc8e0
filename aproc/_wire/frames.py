"""Pickled calls and answers between a Pool and its workers, and the tickets that start them.

Calls are sent ahead, so that a busy worker never waits for the next. Each has a ticket in a pipe
that both sides can read, and whoever reads the ticket owns the call: the worker to run it, or the
pool to take it back. The kernel hands a ticket to one reader only, so no call runs twice, and what
is left in the pipe after a death is exactly what had not started.
"""

import mmap
import pickle
import socket
from contextlib import suppress
from struct import Struct
from types import SimpleNamespace
from typing import Any

HEADER = Struct("=QBQ")  # the call's number, the kind, the length of the body
TICKET = Struct("=Q")

CALL, TIMED_CALL, CANCEL, STARTED, RESULT, ERROR = range(6)

SMALL = 32 * 1024
_READ = 64 * 1024

Frame = tuple[int, int, Any]


class Packer:
    """Pickles a value into a list of pieces, so that large `bytes` need not be copied."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._pickler = pickle.Pickler(SimpleNamespace(write=self._pieces.append), 5)

    def pack(self, value: object) -> list[bytes]:
        try:
            self._pickler.dump(value)
            if len(self._pieces) == 1:
                return [self._pieces[0]]
            # A piece may be a buffer that the caller can still change, so those are copied.
            return list(map(bytes, self._pieces))
        finally:
            # A new memo is used, since `clear_memo()` would keep a large table and wipe all of it
            # for every call.
            self._pickler.memo = {}
            self._pieces.clear()


class Reader:
    """Cuts what a socket brings into frames."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._rest = b""
        self._large: Frame | None = None
        self._filled = 0
        self._spare: Any = b""

    def read(self) -> list[Frame]:
        """The frames that one more read completes. Raises EOFError, or BlockingIOError.

        The body of a large frame is valid only until the next read.
        """
        try:
            return self._read_large(self._large) if self._large else self._read_small()
        except ConnectionError:
            raise EOFError from None

    def _read_small(self) -> list[Frame]:
        data = self._sock.recv(_READ, socket.MSG_DONTWAIT)
        if not data:
            raise EOFError
        if self._rest:
            data = self._rest + data
        frames = []
        at, size = 0, len(data)
        while (start := at + 17) <= size:
            number, kind, length = HEADER.unpack_from(data, at)
            if start + length <= size:
                at = start + length
                frames.append((number, kind, data[start:at]))
                continue
            if length > _READ:
                body = self._buffer(length)
                self._filled = size - start
                body[: self._filled] = data[start:]
                self._large, at = (number, kind, body), size
            break
        self._rest = data[at:]
        return frames

    def _buffer(self, length: int) -> memoryview:
        """Memory for a large frame. Mapping pages costs more than filling them, so some is kept."""
        if len(self._spare) >= length:
            return memoryview(self._spare)[:length]
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
        buffer = mmap.mmap(-1, length, flags=flags)
        if length <= 8 << 20:
            self._spare = buffer
        return memoryview(buffer)

    def _read_large(self, frame: Frame) -> list[Frame]:
        count = self._sock.recv_into(frame[2][self._filled :], 0, socket.MSG_DONTWAIT)
        if not count:
            raise EOFError
        self._filled += count
        if self._filled < len(frame[2]):
            return []
        self._large = None
        return [frame]


def pack_error(error: BaseException) -> bytes | None:
    """Pickle an exception so that it can be loaded again. Returns None if there is no way.

    Pickle rebuilds an exception by calling its class with its `args`, and many classes take other
    parameters. Such an exception is pickled without its `__init__`.
    """
    loadable = None
    with suppress(Exception):
        copy = pickle.loads(pickled := pickle.dumps(error))
        loadable = pickled
        if not all(type(each) is str for each in error.args) or copy.args == error.args:
            return loadable
    with suppress(Exception):
        pickle.loads(pickled := pickle.dumps(_Uninitialised(error)))  # a native class may refuse
        return pickled
    return loadable


class _Uninitialised:
    """Is unpickled as a copy of an exception, made without its own `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        base: Any = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        return _copy_error, (type(error), base, base.__reduce__(error)[1], vars(error))


def _copy_error(kind: Any, base: Any, args: tuple[Any, ...], state: Any) -> Any:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    vars(error).update(state)
    return error
