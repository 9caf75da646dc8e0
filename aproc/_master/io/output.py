"""Children's output on its way to the master's stdout and stderr, in whole lines.

When the reader falls behind, the master stops reading from the children that go on printing much:
they wait, nothing is lost, and the others and supervision go on.

A child that prints line after line is read at intervals, from a larger pipe. Reading each line as
it came would take the master a whole core, and slow the child with the wake-ups.
"""

import asyncio
import logging
import os
import zlib
from collections.abc import Callable, Iterable
from itertools import cycle
from time import monotonic, strftime

from aproc._host import system
from aproc._master.io.recent import Recent
from aproc._master.io.sink import CHUNK, BufferedSink, Sink
from aproc._master.io.spawn import output_pipes

LONGEST_LINE = 1 << 20  # a longer one is passed on in pieces
READER_STALL_LIMIT = 2.0  # seconds for which an ending master waits for a reader that takes nothing
_PAUSE_AT_WHEN_STOPPING = 64 << 20  # so that a stuck reader does not hold up a drain
_DROP_AT = 96 << 20  # for the master's own records, which cannot wait
_TAIL = 4000  # bytes of each pipe that are kept, to show why its process has failed
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # seconds between two reads of a busy pipe
_HELD_PACE = 0.05
_PROMPT_DELAY = 0.5
_WIDE_PIPE = 1 << 18
_WIDE_PIPES = 32  # Linux gives each user 64 MiB for pipes, and tiny ones after that
_COLOURS = (36, 33, 32, 35, 34, 96, 93, 92, 95, 94)


class Pipe:
    """One pipe from one child."""

    def __init__(
        self,
        fd: int,
        sink: Sink,
        source: tuple[str, str],
        output: "Output",
        on_pause: Callable[[], None],
        unfinished_line: bytes = b"",
    ) -> None:
        """`source` is a group and a label. `on_pause` is called when `is_paused` changes."""
        self._on_pause = on_pause
        self._source = source
        self._excess = 0  # bytes read since the reader fell behind
        self._fd = fd
        self._sink = sink
        self._output = output
        self._partial = bytearray(unfinished_line)
        self._tail = b""
        self._read_at = self._pause = 0.0
        self._prompt_timer: asyncio.TimerHandle | None = None
        self._prefix = _prefix(source[1]) if sink.is_terminal else b""
        os.set_blocking(fd, False)
        self.listen()

    def listen(self) -> None:
        if self._fd >= 0:
            self._output.loop.add_reader(self._fd, self._on_readable)

    @property
    def is_paused(self) -> bool:
        return self in self._sink.paused

    def resume(self) -> None:
        self.listen()
        self._on_pause()

    def _on_readable(self) -> None:
        output = self._output
        if output.is_held:
            output.loop.remove_reader(self._fd)
            output.loop.call_later(_HELD_PACE, self.listen)
            return
        count = self._read()
        if self._fd < 0:
            return
        last, self._read_at = self._read_at, monotonic()
        interval, pause, self._pause = self._read_at - last, self._pause, 0.0
        busy = count >= CHUNK or interval < 2 * pause + 3 * _SHORTEST_PAUSE
        if busy and self not in output.wide and len(output.wide) < _WIDE_PIPES:
            output.wide.add(self)
            system.widen_pipe(self._fd, _WIDE_PIPE)
        self._excess = self._excess + count if self._sink.waiting >= self._sink.pause_at else 0
        if self._excess >= CHUNK:
            output.loop.remove_reader(self._fd)
            self._sink.paused.add(self)
            self._on_pause()
            self._sink.resume()  # the thread may have caught up before it could see us
        elif busy and count < CHUNK:
            # Wait for as long as the child needs, at its present rate, to print half a chunk.
            needed = interval * (CHUNK / 2) / max(count, 1)
            self._pause = min(max(needed, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            output.loop.remove_reader(self._fd)
            output.loop.call_later(self._pause, self.listen)

    def _read(self) -> int:
        try:
            data = os.read(self._fd, _WIDE_PIPE if self in self._output.wide else CHUNK)
        except BlockingIOError:
            return 0
        if not data:
            self._end()
            return 0
        if end := data.rfind(b"\n") + 1:
            self._emit(b"".join((self._partial, memoryview(data)[:end])))
            self._partial = bytearray(data[end:])
        else:
            self._partial += data
            if len(self._partial) >= LONGEST_LINE:
                self._flush()
        if self._partial and not self._prompt_timer:
            self._watch_for_a_prompt()
        return len(data)

    def _watch_for_a_prompt(self) -> None:
        """A prompt or a progress bar has no newline, so a line that stays unfinished is shown."""
        unfinished = self._partial

        def look() -> None:
            self._prompt_timer = None
            is_being_read = not (self.is_paused or self._output.is_held)
            if is_being_read and self._partial is unfinished:
                self._read()  # the master itself may have been held up
                if self._partial is unfinished:
                    self._flush()
            if self._partial and not self._prompt_timer:
                self._watch_for_a_prompt()

        self._prompt_timer = self._output.loop.call_later(_PROMPT_DELAY, look)

    def _flush(self) -> None:
        if self._partial:
            self._emit(bytes(self._partial))
            self._partial.clear()

    def last_lines(self) -> list[str]:
        """The end of what has come through it, without a first line that may have been cut."""
        lines = self._tail.decode(errors="replace").splitlines()
        return lines[1:] if len(self._tail) == _TAIL and lines[1:] else lines

    def _emit(self, lines: bytes) -> None:
        self._tail = (self._tail + lines[-_TAIL:])[-_TAIL:]
        if not isinstance(self._sink, BufferedSink):
            self._output.recent.add(*self._source, lines)
        prefix = self._prefix
        if self._output.stamps_lines and not prefix:
            prefix = os.fsencode(f"{strftime('%Y-%m-%d %H:%M:%S')} [{self._source[1]}] ")
        if prefix:
            first = b"" if self._sink.continues_a_line_of(self) else prefix
            lines = first + lines[:-1].replace(b"\n", b"\n" + prefix) + lines[-1:]
        self._sink.write(lines, self)

    def _end(self) -> None:
        self._flush()
        if self._prompt_timer:
            self._prompt_timer.cancel()
            self._prompt_timer = None
        self._sink.paused.discard(self)
        self._output.wide.discard(self)
        self._output.loop.remove_reader(self._fd)
        os.close(self._fd)
        self._fd = -1

    def close(self) -> None:
        """Pass on what the child left in the pipe."""
        for _ in range(32):  # bounded: a process that escaped its group may still be writing
            if self._fd < 0 or not self._read():
                break
        if self._fd >= 0:
            self._end()

    @property
    def is_open(self) -> bool:
        return self._fd >= 0

    def hand_over(self) -> tuple[int, str]:
        """Its descriptor and the line that it has begun, for `Output.adopt` after a restart."""
        return self._fd, self._partial.decode("latin-1")


def _prefix(label: str) -> bytes:
    text = f"{label:<10} | "
    if not os.environ.get("NO_COLOR"):
        group, _, index = label.rpartition(".")
        shade = zlib.crc32(os.fsencode(group)) + (int(index) if index.isdecimal() else 0)
        text = f"\x1b[{_COLOURS[shade % len(_COLOURS)]}m{text}\x1b[0m"
    return os.fsencode(text)


class Output:
    """All of one master's sinks, and the limits that their pipes share."""

    def __init__(self, capture: bool = True, stamps_lines: bool = False) -> None:
        self.stamps_lines = stamps_lines  # with their time and their worker, unless on a terminal
        self.loop = asyncio.get_running_loop()
        self.is_held = False  # output waits in the pipes, for the next master to read
        self.wide: set[Pipe] = set()
        self.recent = Recent()
        self._sinks = [Sink(fd) for fd in (1, 2)[-output_pipes() :]]
        self.pipes = len(self._sinks) if capture else 0
        self.errors = self._sinks[-1]

    def dropped_lines(self, at_the_end: bool = False) -> int:
        """How many lines could not be written. At the end, those that still wait count too."""
        count = sum(sink.dropped for sink in self._sinks)
        if at_the_end:
            count += sum(sink.unwritten_lines() for sink in self._sinks)
        return count

    def relay(
        self,
        fds: list[int],
        source: tuple[str, str],
        buffered: BufferedSink | None = None,
        on_pause: Callable[[], None] = lambda: None,
    ) -> list[Pipe]:
        pairs = zip(fds, self._sinks, strict=False)
        return [Pipe(fd, buffered or sink, source, self, on_pause) for fd, sink in pairs]

    def adopt(
        self,
        handed: Iterable[tuple[int, str]],
        source: tuple[str, str],
        on_pause: Callable[[], None] = lambda: None,
    ) -> list[Pipe]:
        """Like `relay`, for pipes from before a restart.

        A child may have two where we have one sink.
        """
        pairs = zip(handed, cycle(self._sinks))
        return [
            Pipe(fd, sink, source, self, on_pause, line.encode("latin-1"))
            for (fd, line), sink in pairs
        ]

    def make_room(self) -> None:
        self.is_held = False
        for sink in self._sinks:
            sink.pause_at = _PAUSE_AT_WHEN_STOPPING
            sink.resume()

    async def flush(
        self, stall_limit: float = READER_STALL_LIMIT, until: Callable[[], float] = lambda: 0.0
    ) -> None:
        """Wait for the reader to take all the output.

        It has until the time `until()`, and after that for as long as it takes some every
        `stall_limit` seconds.
        """
        for sink in self._sinks:
            seen, since, pause = sink.written, monotonic(), 0.0
            while sink.waiting and monotonic() < max(since + stall_limit, until()):
                await asyncio.sleep(pause)
                pause = min(pause + 0.0005, 0.05)
                if sink.written != seen:
                    seen, since = sink.written, monotonic()

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()


class SinkHandler(logging.Handler):
    """Puts the master's own records in line with its children's output."""

    def __init__(self, output: Output) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._output.recent.add(getattr(record, "group", ""), "master", line)
        if self._output.errors.waiting < _DROP_AT:
            self._output.errors.write(line, self)
