"""The descriptors that connect the master to one worker, from before its fork until its end."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aproc._master.core.records import PipeRecord, WiringRecord
from aproc._master.io.output import Output, Pipe
from aproc._master.io.sink import BufferedSink
from aproc._master.io.spawn import open_to_all
from aproc._master.process.link import Link
from aproc._wire import messages
from aproc._wire.channel import Message


class NotifySocket:
    """What one program finds in NOTIFY_SOCKET. Raises OSError if there is no descriptor left."""

    def __init__(self, on_ready: Callable[[], None], kept: int | None = None) -> None:
        """`kept` is its descriptor from before a restart."""
        self.name = f"@aproc-{os.urandom(12).hex()}"
        self._on_ready = on_ready
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, fileno=kept)
        self._sock.setblocking(False)
        if kept is None:
            self._sock.bind("\0" + self.name[1:])
        asyncio.get_running_loop().add_reader(self._sock, self._read)

    def fileno(self) -> int:
        return self._sock.fileno()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if b"READY=1" in self._sock.recv(4096).splitlines():
                self._on_ready()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock)
        self._sock.close()


class FarEnds(NamedTuple):
    """The descriptors that a request for a fork carries."""

    channel: int
    lifeline: int
    lifeline_hold: int
    output: list[int]
    output_read: list[int]


class Wiring:
    """One worker's channel, lifeline and output, and a program's socket for sd_notify."""

    def __init__(self, output: Output, source: tuple[str, str], is_buffered: bool) -> None:
        """`source` is the group and the label under which its output is shown."""
        self.link: Link | None = None
        self.notify: NotifySocket | None = None
        self.pipes: list[Pipe] = []
        self.buffered = BufferedSink(output.errors) if is_buffered else None
        self._output = output
        self._source = source
        self._lifeline: int | None = None
        self._unread: list[int] = []  # the read ends of its output, until its fork is confirmed

    def open(
        self, hear: Callable[[Message], None], for_another_user: bool, to_close: list[int]
    ) -> FarEnds:
        """Adds the worker's own ends to `to_close` as it makes them, since it may raise OSError."""
        near, far = socket.socketpair()
        to_close.append(channel := far.detach())
        self.link = Link(near, messages.FROM_WORKER, hear)
        lifeline, self._lifeline = os.pipe()
        to_close.append(lifeline)
        output = []
        for _ in range(self._output.pipes):
            read, write = os.pipe()
            self._unread.append(read)
            to_close.append(write)
            output.append(write)
            if for_another_user:
                open_to_all(write)
        return FarEnds(channel, lifeline, self._lifeline, output, self._unread.copy())

    def relay_output(self, on_pause: Callable[[], None]) -> None:
        self.pipes += self._output.relay(self._unread, self._source, self.buffered, on_pause)
        self._unread = []

    def finish_output(self) -> None:
        # The worker may have ended before we heard of its start.
        self.relay_output(lambda: None)
        for pipe in self.pipes:
            pipe.close()

    def close(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
        for part in (self.link, self.notify):
            if part:
                part.close()
        self.link = self.notify = self._lifeline = None
        self.pipes.clear()

    def hand_over(self) -> WiringRecord:
        assert self.link and self._lifeline is not None
        pipes = [PipeRecord(*pipe.hand_over()) for pipe in self.pipes if pipe.is_open]
        notify = self.notify.fileno() if self.notify else None
        return WiringRecord(self.link.hand_over(), self._lifeline, pipes, notify)

    def adopt(
        self,
        record: WiringRecord,
        hear: Callable[[Message], None],
        on_ready: Callable[[], None],
        on_pause: Callable[[], None],
    ) -> None:
        self.link = Link.adopt(record.link, messages.FROM_WORKER, hear)
        self._lifeline = record.lifeline
        self.pipes += self._output.adopt(record.pipes, self._source, on_pause)
        if record.notify is not None:
            self.notify = NotifySocket(on_ready, record.notify)
