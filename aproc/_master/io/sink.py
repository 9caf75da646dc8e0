"""Writing to the master's own stdout or stderr, without ever blocking its loop.

A thread does the writing, because the streams may be shared with other programs and so cannot be
made non-blocking.
"""

import asyncio
import os
import select
import threading
from collections import deque
from contextlib import suppress
from typing import Protocol

from aproc._master.io.rotation import Rotation
from aproc._text import plural

CHUNK = 1 << 16
_PAUSE_AT = 4 << 20


class Pausable(Protocol):
    """A source of output that waits for a sink to catch up."""

    def resume(self) -> None: ...


class Sink:
    """One of the master's own streams, and the thread that writes to it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.paused: set[Pausable] = set()
        self.pause_at = _PAUSE_AT  # pipes are paused while this many bytes are waiting
        self.taken = self.written = self.dropped = 0  # each is changed by one thread only
        self.rotation: Rotation | None = None
        self._is_at_a_line = True  # the last byte that was written ended one
        self._unreported = 0  # dropped lines that the log has not yet reported
        self._writing = memoryview(b"")
        self._loop = asyncio.get_running_loop()
        self._queue: deque[bytes] = deque()
        self._wake = threading.Condition()
        self._thread: threading.Thread | None = None
        self._open_line: object = None
        self._closed = False

    @property
    def waiting(self) -> int:
        return self.taken - self.written

    def continues_a_line_of(self, source: object) -> bool:
        return self._open_line is source

    def write(self, data: bytes, source: object) -> None:
        with self._wake:
            if self._open_line not in (None, source):
                data = b"\n" + data
            self._open_line = None if data.endswith(b"\n") else source
            self.taken += len(data)
            self._queue.append(data)
            self._wake.notify()
            if not self._thread:
                thread = threading.Thread(target=self._run, name="aproc-output", daemon=True)
                with suppress(RuntimeError):  # out of threads; the next write tries again
                    thread.start()
                    self._thread = thread

    def _run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                pieces, size = [], 0
                while self._queue and size < CHUNK:  # a large one alone needs no copy
                    pieces.append(self._queue.popleft())
                    size += len(pieces[-1])
                self._writing = memoryview(b"".join(pieces))
            while self._writing:
                count = self._write_some(self._writing[:CHUNK])
                self._writing = self._writing[count:]
                self.written += count
            with suppress(RuntimeError):  # the loop has closed
                if self.paused and self.waiting < self.pause_at / 2:
                    self._loop.call_soon_threadsafe(self.resume)

    def _write_some(self, data: memoryview) -> int:
        try:
            if self._unreported:
                os.write(self.fd, f"\naproc: {describe_loss(self._unreported)}\n".encode())
                self._unreported = 0
            if self.rotation:
                data = self.rotation.make_room(self.fd, data, self._is_at_a_line)
            count = os.write(self.fd, data)
            self._is_at_a_line = bytes(data[count - 1 : count]) == b"\n"
            return count
        except BlockingIOError:
            select.select([], [self.fd], [])
            return 0
        except OSError:  # the reader has gone, or the disk is full; work matters more than its log
            self.dropped += (lines := bytes(data).count(b"\n"))
            self._unreported += lines
            return len(data)

    def unwritten_lines(self) -> int:
        with self._wake:
            return sum(bytes(piece).count(b"\n") for piece in (self._writing, *self._queue))

    def resume(self) -> None:
        while self.paused and self.waiting < self.pause_at:
            self.paused.pop().resume()

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        if self._thread and not self.waiting:
            self._thread.join()


class BufferedSink(Sink):
    """A sink that keeps the last of its output, and writes it only if asked to."""

    def __init__(self, target: Sink) -> None:
        super().__init__(target.fd)
        self._target = target
        self._tail = b""

    def write(self, data: bytes, source: object) -> None:
        self._tail = (self._tail + data)[-CHUNK:]

    def pass_on(self) -> None:
        if self._tail:
            self._target.write(self._tail, self)


def describe_loss(lines: int) -> str:
    return f"{plural(lines, 'line')} of output could not be written, and had to be dropped"
