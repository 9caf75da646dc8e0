"""The master's end of a child: its channel, and the notice of its exit. Neither ever blocks."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from aproc._host import system
from aproc._master.core.records import LinkRecord
from aproc._wire import channel
from aproc._wire.channel import Message


class Link:
    """The channel to one child.

    That may run as a less trusted user, so each message is validated.
    """

    def __init__(
        self,
        sock: socket.socket,
        types: Iterable[type],
        on_message: Callable[[Message], None],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._on_close = on_close
        self._decoder = channel.Decoder(types)
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self.closed = False

    def listen(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._fd, self._read)

    def send(self, message: Message) -> None:
        """The caller keeps its descriptors. Raises OSError only if there are none left to copy."""
        if self.closed:
            return
        data, fds = channel.encode(message)
        sent = 0 if self._outbox else self._try(data, fds)
        if sent < len(data):
            self._outbox.append((data[sent:], [] if sent else copies(fds)))
            self._loop.add_writer(self._fd, self._write)

    def _try(self, data: bytes, fds: Sequence[int]) -> int:
        try:
            return channel.send(self._sock, data, fds)
        except ConnectionError:
            return len(data)  # the child's exit is reported by other means
        except OSError:  # no room, or too many descriptors in flight
            return 0

    def _write(self) -> None:
        while self._outbox:
            data, fds = self._outbox[0]
            if not (sent := self._try(data, fds)):
                return
            close_all(fds)
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
        self._loop.remove_writer(self._fd)

    def _read(self) -> bool:
        try:
            messages = self._decoder.receive(self._sock, with_descriptors=False)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            messages = None
        for message in messages or ():
            self._on_message(message)
        if messages is None and not self.closed:
            self.close()
            self._on_close()
        return messages is not None

    def catch_up(self) -> None:
        """Take in what the child sent before it ended."""
        # This has a limit, since a process that the child started may still be writing.
        for _ in range(32):
            if self.closed or not self._read():
                break

    @property
    def has_descriptors_to_send(self) -> bool:
        return any(fds for _, fds in self._outbox)

    def hand_over(self) -> LinkRecord | None:
        if self.closed:
            return None
        unsent = [data.decode("latin-1") for data, _ in self._outbox]
        return LinkRecord(self._fd, self._decoder.unfinished_line.decode("latin-1"), unsent)

    @classmethod
    def adopt(
        cls,
        record: LinkRecord | None,
        types: Iterable[type],
        on_message: Callable[[Message], None],
        on_close: Callable[[], None] = lambda: None,
    ) -> "Link":
        """Go on where the master before a restart left off. With no record, the link is closed."""
        sock = socket.socket(fileno=record.fd) if record else socket.socket(socket.AF_UNIX)
        link = cls(sock, types, on_message, on_close)
        if not record:
            link.close()
            return link
        link._decoder.feed(record.unread.encode("latin-1"))
        link._outbox += ((data.encode("latin-1"), []) for data in record.unsent)
        link._loop.add_writer(link._fd, link._write)
        link.listen()
        return link

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            while self._outbox:
                close_all(self._outbox.pop()[1])
            self._sock.close()


class ExitWatch:
    """Calls back once when a process has ended. Where there is no pidfd it has to poll."""

    def __init__(self, pid: int, callback: Callable[[], None], ended: Callable[[], bool]) -> None:
        self._loop = asyncio.get_running_loop()
        self._callback = callback
        self._ended = ended
        self._timer: asyncio.Handle | None = None
        self._pidfd = system.open_pidfd(pid)
        if self._pidfd is None:
            self._timer = self._loop.call_soon(self._poll)
        else:
            self._loop.add_reader(self._pidfd, self._fire)

    def _poll(self) -> None:
        if self._ended():
            self._fire()
        else:
            self._timer = self._loop.call_later(0.05, self._poll)

    def _fire(self) -> None:
        self.close()
        self._callback()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None


def copies(fds: Sequence[int]) -> list[int]:
    made: list[int] = []
    try:
        made.extend(map(os.dup, fds))
    except OSError:
        close_all(made)
        raise
    return made


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
