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
from aproc._pool.connection import Call, WorkerConnection, rebuild_error
from aproc._text import seconds
from aproc._wire import frames
from aproc.errors import AprocError, CallTimeout, WorkerDied
from aproc.timers import TimerWheel

_REVIEW_INTERVAL = 0.004  # seconds between two reviews of how many calls each worker is sent ahead
_MOST_AHEAD = 256
_TO_CANCEL = 1.0  # seconds for an async call to honour its cancellation
_TO_FINISH = 0.1  # seconds for a cancelled plain call to finish, before its process is killed


class Dispatcher:
    """The calls that a pool has not answered yet, and the connections to its workers."""

    def __init__(self, concurrency: int) -> None:
        self.unfinished = 0
        self.idle = asyncio.Event()
        self._concurrency = concurrency
        self._loop = asyncio.get_running_loop()
        self._wheel = TimerWheel()
        self._packer = frames.Packer()
        self._queue: deque[Call] = deque()
        self._connections: dict[Worker, WorkerConnection] = {}
        self._open: list[WorkerConnection] = []  # the connections that take calls
        self._scheduled = False
        self._review_timer: asyncio.TimerHandle | None = None
        self._last_large: list[bytes] = []
        self._failed_starts = 0
        self._abandoned = 0  # cancelled calls that are still in the queue

    def submit(self, function: Any, args: Any, kwargs: Any, timeout: float | None) -> Call:
        try:
            pieces = self._packer.pack((function, args, kwargs))
        except Exception as error:
            raise pickle.PicklingError(f"the call cannot be pickled: {error}") from error
        # Many waiting calls may have the same large argument, so equal pieces are kept only once.
        if len(pieces) > 1 and self.unfinished:
            pairs = zip_longest(pieces, self._last_large[: len(pieces)])
            pieces = self._last_large = [old if old == new else new for new, old in pairs]
        call = Call(self._loop.create_future(), function, pieces, timeout)
        self._queue.append(call)
        self.unfinished += 1
        if self.unfinished == 1:
            self._dispatch()
        elif not self._scheduled:
            # Calls that are made in one pass of the event loop are sent in one write.
            self._scheduled = True
            self._loop.call_soon(self._dispatch)
        return call

    def _dispatch(self) -> None:
        self._scheduled = False
        queue, connections, concurrency = self._queue, self._open, self._concurrency
        if len(connections) > 1 and queue:
            connections.sort(key=_load)
        for ahead in (False, True):
            for place, connection in enumerate(connections):
                if not queue:
                    return
                share = -(-len(queue) // (len(connections) - place))
                room = min(
                    share, (connection.depth if ahead else concurrency) - len(connection.sent), 500
                )
                if calls := self._take(
                    min(room, connection.quota) if connection.quota >= 0 else room, ahead
                ):
                    connection.send(calls)
                    if ahead and not self._review_timer:
                        self._review_timer = self._loop.call_later(_REVIEW_INTERVAL, self._review)

    def _take(self, count: int, only_small: bool) -> list[Call]:
        queue, calls = self._queue, list[Call]()
        while queue and len(calls) < count and not (only_small and queue[0].size > frames.SMALL):
            call = queue.popleft()
            if call.pieces:
                calls.append(call)
        return calls

    def _review(self) -> None:
        self._review_timer = None
        concurrency = self._concurrency
        for connection in self._open.copy():
            connection.catch_up()
        someone_idle = any(
            len(connection.sent) < concurrency and connection.quota for connection in self._open
        )
        for connection in self._open:
            connection.depth = max(concurrency, min(2 * connection.answered, _MOST_AHEAD))
            connection.answered = 0
            if len(connection.sent) > (concurrency if someone_idle else connection.depth):
                self._take_back(connection)
        self._dispatch()
        if not self._review_timer and any(
            len(connection.sent) > concurrency for connection in self._open
        ):
            self._review_timer = self._loop.call_later(_REVIEW_INTERVAL, self._review)

    def _take_back(self, connection: WorkerConnection) -> None:
        self._queue.extendleft(reversed(connection.take_back()))

    def _on_frames(self, connection: WorkerConnection, received: list[frames.Frame]) -> None:
        sent = connection.sent
        for number, kind, body in received:
            if kind == frames.STARTED:
                call = sent[number]
                if not call.timer:
                    call.timer = self._wheel.call_later(call.timeout or 0, self._time_out, call)
                continue
            call = sent.pop(number)
            connection.answered += 1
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
        if connection.depth == self._concurrency and connection.answered:
            # Only a worker that is sent calls ahead is reviewed, so one that answers is given one
            # more.
            connection.depth += 1
        if not connection.quota and not sent:
            connection.worker.retire(f"it reached max_jobs ({connection.worker.settings.max_jobs})")
        if connection.worker.life.drained and not sent:
            connection.hang_up()
        if self._queue and not self._scheduled:
            self._dispatch()

    def _conclude(self, call: Call, result: object, error: Exception | None) -> None:
        if call.timer:
            call.timer.cancel()
        call.pieces, call.connection = [], None
        self.unfinished -= 1
        if not self.unfinished:
            self._last_large = []
            self.idle.set()
        if call.future.done():
            return
        if (error := call.forced_error or error) is not None:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)

    def cancel(self, call: Call) -> None:
        """Nobody wants the outcome any more."""
        if not call.future.cancel() and not call.future.cancelled():
            # This marks the error as retrieved, or asyncio would log it.
            call.future.exception()
        if connection := call.connection:
            self._take_back(connection)
            if not self._scheduled:
                self._scheduled = True
                self._loop.call_soon(self._dispatch)
        if call.connection:
            self._stop(call, _TO_FINISH, "a call was cancelled")
        elif call.pieces:
            self._conclude(call, None, None)
            self._abandoned += 1
            if self._abandoned > 2 * self.unfinished + 64:
                self._queue = deque(each for each in self._queue if each.pieces)
                self._abandoned = 0

    def _time_out(self, call: Call) -> None:
        if connection := call.connection:
            connection.catch_up()
        if call.connection:
            name = getattr(call.function, "__qualname__", "the call")
            call.forced_error = CallTimeout(
                f"{name} ran past its timeout of {seconds(call.timeout or 0)}"
            )
            self._stop(call, 0, "a call ran past its timeout")

    def _stop(self, call: Call, time_to_finish: float, reason: str) -> None:
        assert call.connection
        call.connection.cancel(call)
        if call.timer:
            call.timer.cancel()
        if is_async(call.function):
            time_to_finish = _TO_CANCEL
        call.timer = self._wheel.call_later(time_to_finish, self._kill, call, reason)

    def _kill(self, call: Call, reason: str) -> None:
        if not (connection := call.connection):
            return
        # The call may have just ended. So the worker's other calls are taken back and its answers
        # are read first, or the kill could hit another call.
        was_open = self._stop_sending(connection)
        connection.catch_up()
        if call.connection:
            connection.worker.kill(reason)
        elif was_open:
            self._open.append(connection)
        self._dispatch()

    def _stop_sending(self, connection: WorkerConnection) -> bool:
        self._take_back(connection)
        was_open = connection in self._open
        if was_open:
            self._open.remove(connection)
        return was_open

    def attach(self, worker: Worker) -> list[int]:
        """Make the connection to a worker that is about to be forked."""
        connection = self._connections[worker] = WorkerConnection(
            worker, self._on_frames, self._concurrency + 1
        )
        return connection.far_ends

    def on_change(self, worker: Worker, change: Change) -> None:
        connection = self._connections.get(worker)
        if not connection:  # there were no descriptors left to connect to it
            return
        if change is Change.READY:
            self._failed_starts = 0
            self._open.append(connection)
        elif change is Change.DRAINING:
            self._stop_sending(connection)
            if not connection.sent:
                connection.hang_up()
        elif change is Change.EXITED and worker.exit:
            del self._connections[worker]
            self._stop_sending(connection)
            connection.catch_up()
            connection.close()
            text = f"{worker} {worker.exit.reason}"
            for call in connection.sent.values():
                self._conclude(call, None, WorkerDied(text))
            self._failed_starts += not worker.life.was_ready
            if self._failed_starts >= START_TRIES and not any(each.quota for each in self._open):
                self.fail_waiting(WorkerDied(f"no worker can start: {text}", worker.exit.trace))
        self._dispatch()

    def on_trouble(self) -> None:
        if not self._connections:
            self.fail_waiting(WorkerDied("no worker can start: the pool's template cannot"))

    def fail_waiting(self, error: AprocError) -> None:
        for connection in self._open:
            self._take_back(connection)
        for call in self._take(len(self._queue), False):
            self._conclude(call, None, error)

    def close(self) -> None:
        self._wheel.close()
        if self._review_timer:
            self._review_timer.cancel()


def _load(connection: WorkerConnection) -> int:
    return len(connection.sent)
