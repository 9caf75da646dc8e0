"""Which worker gets which call, and what becomes of calls when time or a worker runs out.

A worker is sent as many calls ahead as it has lately been getting through in a few milliseconds.
When it slows down they are taken back, so no call waits behind a long one.
"""

import asyncio
import pickle
from collections import deque
from itertools import zip_longest
from typing import Any

from aproc._functions import is_async
from aproc._life.life import Change
from aproc._master.core.rules import START_TRIES
from aproc._master.process.worker import Worker
from aproc._pool.line import Call, Line, rebuild_error
from aproc._text import seconds
from aproc._wire import frames
from aproc.errors import AprocError, CallTimeout, WorkerDied
from aproc.timers import TimerWheel

_LOOK = 0.004  # how often the depth of each line is reconsidered, while calls are waiting
_DEEPEST = 256
_TO_CANCEL = 1.0  # for an async call to honour its cancellation
_TO_FINISH = 0.1  # for a plain call that nobody wants any more, before its process is killed


class Dispatcher:
    """The calls that a pool has not answered yet, and the lines to its workers."""

    def __init__(self, concurrency: int) -> None:
        self.unfinished = 0
        self.idle = asyncio.Event()
        self._concurrency = concurrency
        self._loop = asyncio.get_running_loop()
        self._wheel = TimerWheel()
        self._packer = frames.Packer()
        self._queue: deque[Call] = deque()
        self._lines: dict[Worker, Line] = {}
        self._open: list[Line] = []  # the lines that take calls
        self._scheduled = False
        self._looking: asyncio.TimerHandle | None = None
        self._last_large: list[bytes] = []
        self._failed_starts = 0
        self._abandoned = 0  # cancelled calls that are still in the queue

    def submit(self, function: Any, args: Any, kwargs: Any, timeout: float | None) -> Call:
        try:
            pieces = self._packer.pack((function, args, kwargs))
        except Exception as error:
            raise pickle.PicklingError(f"the call cannot be pickled: {error}") from error
        if len(pieces) > 1 and self.unfinished:  # many calls may wait with one large argument
            pairs = zip_longest(pieces, self._last_large[: len(pieces)])
            pieces = self._last_large = [old if old == new else new for new, old in pairs]
        call = Call(self._loop.create_future(), function, pieces, timeout)
        self._queue.append(call)
        self.unfinished += 1
        if self.unfinished == 1:
            self._dispatch()
        elif not self._scheduled:  # calls made in one turn of the loop go in one write
            self._scheduled = True
            self._loop.call_soon(self._dispatch)
        return call

    def _dispatch(self) -> None:
        self._scheduled = False
        queue, lines, concurrency = self._queue, self._open, self._concurrency
        if len(lines) > 1 and queue:
            lines.sort(key=_load)
        for ahead in (False, True):
            for place, line in enumerate(lines):
                if not queue:
                    return
                share = -(-len(queue) // (len(lines) - place))
                room = min(share, (line.depth if ahead else concurrency) - len(line.sent), 500)
                if calls := self._take(min(room, line.quota) if line.quota >= 0 else room, ahead):
                    line.send(calls)
                    if ahead and not self._looking:
                        self._looking = self._loop.call_later(_LOOK, self._look)

    def _take(self, count: int, only_small: bool) -> list[Call]:
        queue, calls = self._queue, list[Call]()
        while queue and len(calls) < count and not (only_small and queue[0].size > frames.SMALL):
            call = queue.popleft()
            if call.pieces:
                calls.append(call)
        return calls

    def _look(self) -> None:
        self._looking = None
        concurrency = self._concurrency
        for line in self._open.copy():
            line.catch_up()
        someone_idle = any(len(line.sent) < concurrency and line.quota for line in self._open)
        for line in self._open:
            line.depth = max(concurrency, min(2 * line.answered, _DEEPEST))
            line.answered = 0
            if len(line.sent) > (concurrency if someone_idle else line.depth):
                self._take_back(line)
        self._dispatch()
        if not self._looking and any(len(line.sent) > concurrency for line in self._open):
            self._looking = self._loop.call_later(_LOOK, self._look)

    def _take_back(self, line: Line) -> None:
        self._queue.extendleft(reversed(line.take_back()))

    def _on_frames(self, line: Line, received: list[frames.Frame]) -> None:
        sent = line.sent
        for number, kind, body in received:
            if kind == frames.STARTED:
                call = sent[number]
                if not call.timer:
                    call.timer = self._wheel.call_later(call.timeout or 0, self._time_out, call)
                continue
            call = sent.pop(number)
            line.answered += 1
            if kind == frames.ERROR:
                self._conclude(call, None, rebuild_error(body))
                continue
            try:
                result = pickle.loads(body)
            except BaseException as error:  # even SystemExit fails only its own call
                problem = pickle.UnpicklingError(f"the result cannot be unpickled: {error!r}")
                self._conclude(call, None, problem)
            else:
                call.size += len(body)
                self._conclude(call, result, None)
        if line.depth == self._concurrency and line.answered:
            line.depth += 1  # so that there is something to look at again
        if not line.quota and not sent:
            line.worker.retire(f"it reached max_jobs ({line.worker.settings.max_jobs})")
        if line.worker.life.drained and not sent:
            line.hang_up()
        if self._queue and not self._scheduled:
            self._dispatch()

    def _conclude(self, call: Call, result: object, error: Exception | None) -> None:
        if call.timer:
            call.timer.cancel()
        call.pieces, call.line = [], None
        self.unfinished -= 1
        if not self.unfinished:
            self._last_large = []
            self.idle.set()
        if call.future.done():
            return
        if (error := call.verdict or error) is not None:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)

    def cancel(self, call: Call) -> None:
        """Nobody wants the outcome any more."""
        if not call.future.cancel() and not call.future.cancelled():
            call.future.exception()  # or asyncio reports that it was never retrieved
        if line := call.line:
            self._take_back(line)
            if not self._scheduled:
                self._scheduled = True
                self._loop.call_soon(self._dispatch)
        if call.line:
            self._stop(call, _TO_FINISH, "a call was cancelled")
        elif call.pieces:
            self._conclude(call, None, None)
            self._abandoned += 1
            if self._abandoned > 2 * self.unfinished + 64:
                self._queue = deque(each for each in self._queue if each.pieces)
                self._abandoned = 0

    def _time_out(self, call: Call) -> None:
        if line := call.line:
            line.catch_up()
        if call.line:
            name = getattr(call.function, "__qualname__", "the call")
            call.verdict = CallTimeout(
                f"{name} ran past its timeout of {seconds(call.timeout or 0)}"
            )
            self._stop(call, 0, "a call ran past its timeout")

    def _stop(self, call: Call, patience: float, reason: str) -> None:
        assert call.line
        call.line.cancel(call)
        if call.timer:
            call.timer.cancel()
        if is_async(call.function):
            patience = _TO_CANCEL
        call.timer = self._wheel.call_later(patience, self._kill, call, reason)

    def _kill(self, call: Call, reason: str) -> None:
        if not (line := call.line):
            return
        # In this order, so that if the call has just ended no other can be killed in its place.
        was_open = self._shut(line)
        line.catch_up()
        if call.line:
            line.worker.kill(reason)
        elif was_open:
            self._open.append(line)
        self._dispatch()

    def _shut(self, line: Line) -> bool:
        self._take_back(line)
        was_open = line in self._open
        if was_open:
            self._open.remove(line)
        return was_open

    def attach(self, worker: Worker) -> list[int]:
        """Make a line for a worker that is about to be forked."""
        line = self._lines[worker] = Line(worker, self._on_frames, self._concurrency + 1)
        return line.far_ends

    def on_change(self, worker: Worker, change: Change) -> None:
        if not (line := self._lines.get(worker)):  # there were no descriptors to make it of
            return
        if change is Change.READY:
            self._failed_starts = 0
            self._open.append(line)
        elif change is Change.DRAINING:
            self._shut(line)
            if not line.sent:
                line.hang_up()
        elif change is Change.EXITED and worker.exit:
            del self._lines[worker]
            self._shut(line)
            line.catch_up()
            line.close()
            text = f"{worker} {worker.exit.reason}"
            for call in line.sent.values():
                self._conclude(call, None, WorkerDied(text))
            self._failed_starts += not worker.life.was_ready
            if self._failed_starts >= START_TRIES and not any(each.quota for each in self._open):
                self.fail_waiting(WorkerDied(f"no worker can start: {text}", worker.exit.trace))
        self._dispatch()

    def on_trouble(self) -> None:
        if not self._lines:
            self.fail_waiting(WorkerDied("no worker can start: the pool's template cannot"))

    def fail_waiting(self, error: AprocError) -> None:
        for line in self._open:
            self._take_back(line)
        for call in self._take(len(self._queue), False):
            self._conclude(call, None, error)

    def close(self) -> None:
        self._wheel.close()
        if self._looking:
            self._looking.cancel()


def _load(line: Line) -> int:
    return len(line.sent)
