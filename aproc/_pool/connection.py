"""A pool's connection to one worker: the calls that it has been sent, and their tickets."""

import asyncio
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from aproc._master.process.worker import Worker
from aproc._wire import frames
from aproc._wire.frames import HEADER, TICKET
from aproc.timers import Timer

_BUFFER = 4 << 20  # asked of the kernel, which may give less


class Call:
    """One call, from when it is made until it is answered."""

    __slots__ = (
        "connection",
        "forced_error",
        "function",
        "future",
        "number",
        "pieces",
        "size",
        "timeout",
        "timer",
    )

    def __init__(
        self,
        future: asyncio.Future[Any],
        function: object,
        pieces: list[bytes],
        timeout: float | None,
    ) -> None:
        self.future = future
        self.function = function
        self.pieces = pieces
        self.size = len(pieces[0]) if len(pieces) == 1 else sum(map(len, pieces))
        self.timeout = timeout
        self.connection: WorkerConnection | None = None
        self.number = 0
        self.timer: Timer | None = None
        # the error that it ends with, whatever its worker answers
        self.forced_error: Exception | None = None


class RemoteTraceback(Exception):
    """The cause of an exception from a pool call: its traceback in the worker."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}".rstrip()


def rebuild_error(body: bytes) -> Exception:
    pickled, reason, trace = pickle.loads(body)
    error = None
    with suppress(BaseException):
        error = pickle.loads(pickled)
    # SystemExit and the like would end the host program, and StopIteration cannot be put in a
    # future. So those become a RuntimeError.
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        error = RuntimeError(f"the call raised {reason}")
    # the exception may be a frozen dataclass
    object.__setattr__(error, "__cause__", RemoteTraceback(trace))
    return error


class WorkerConnection:
    """The socket and the ticket pipe between a pool and one worker."""

    def __init__(
        self,
        worker: Worker,
        on_frames: Callable[["WorkerConnection", list[frames.Frame]], None],
        depth: int,
    ) -> None:
        self.worker = worker
        self.sent: dict[int, Call] = {}
        self.depth = depth  # how many calls it may have at once
        self.answered = 0  # calls that it has answered since the pool's last review
        # calls left until max_jobs; negative if there is no limit
        self.quota = worker.settings.max_jobs or -1
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._number = 0
        self._outbox: deque[bytes | memoryview] = deque()
        self._reading = True
        with ExitStack() as on_failure:
            self._sock, far = map(on_failure.enter_context, socket.socketpair())
            self._tickets_out, self._tickets_in = os.pipe()
            on_failure.callback(os.close, self._tickets_out)
            on_failure.callback(os.close, self._tickets_in)
            tickets = os.dup(self._tickets_out)
            on_failure.pop_all()
        for sock in (self._sock, far):
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self._sock.setblocking(False)
        os.set_blocking(tickets, False)
        self.far_ends = [far.detach(), tickets]
        self._fd = self._sock.fileno()
        self._reader = frames.Reader(self._sock)
        self._loop.add_reader(self._fd, self._read)

    def send(self, calls: list[Call]) -> None:
        tickets, pieces = [], []
        size = 0
        for call in calls:
            call.connection = self
            call.number = self._number = number = self._number + 1
            self.sent[number] = call
            kind = frames.CALL if call.timeout is None else frames.TIMED_CALL
            tickets.append(TICKET.pack(number))
            pieces.append(HEADER.pack(number, kind, call.size))
            pieces += call.pieces
            size += call.size
        self.quota -= len(calls)
        os.write(self._tickets_in, b"".join(tickets))  # within PIPE_BUF, so in one piece
        self._write([b"".join(pieces)] if size < frames.SMALL * len(calls) else pieces)

    def cancel(self, call: Call) -> None:
        self._write([HEADER.pack(call.number, frames.CANCEL, 0)])

    def take_back(self) -> list[Call]:
        """Take back every call that the worker has not started. With no ticket it never will."""
        try:
            tickets = os.read(self._tickets_out, 1 << 16)
        except BlockingIOError:
            return []
        calls = [self.sent.pop(number) for (number,) in TICKET.iter_unpack(tickets)]
        for call in calls:
            call.connection = None
        self.quota += len(calls)
        return calls

    def _write(self, pieces: list[bytes]) -> None:
        idle = not self._outbox
        self._outbox += pieces
        if idle and not self._flush():
            self._loop.add_writer(self._fd, self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._fd)

    def _flush(self) -> bool:
        outbox = self._outbox
        try:
            count = self._sock.sendmsg(islice(outbox, 512))
        except BlockingIOError:
            return False
        except OSError:  # it is dead, and the supervisor will say so
            outbox.clear()
            return True
        while outbox and count >= len(outbox[0]):
            count -= len(outbox.popleft())
        if count:
            outbox[0] = memoryview(outbox[0])[count:]
        return not outbox

    def _read(self) -> bool:
        try:
            received = self._reader.read()
        except BlockingIOError:
            return False
        except EOFError:
            self._reading = False
            self._loop.remove_reader(self._fd)
            return False
        self._on_frames(self, received)
        return True

    def catch_up(self) -> None:
        """Take in the answers that have been sent so far."""
        while self._reading and self._read():
            pass

    def hang_up(self) -> None:
        """Tell the worker that there will be no more calls."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._reading = False
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._sock.close()
        os.close(self._tickets_out)
        os.close(self._tickets_in)
