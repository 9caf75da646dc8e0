"""A timer wheel over a single `loop.call_later` handle.

Timers sit in buckets, and each bucket has the time at which it is next looked at. For a near
deadline that is the next tick, and for a far one a whole second. A timer's bucket is never later
than the tick after its deadline. So to postpone a timer only rewrites its deadline, and the timer
moves when its bucket comes up.

Most timers are cancelled before the wheel next wakes, so new ones first wait in an unsorted inbox.
uvloop's own timers can fire early, so a timer fires only after the clock has been read at or past
its deadline.
"""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from heapq import heapify, heappop, heappush
from inspect import isawaitable
from math import inf, nextafter
from operator import attrgetter
from typing import Any

_FAR = 2.0  # seconds; from here on a timer waits in a whole-second bucket
_INBOX = 256

Delay = float | str | timedelta
"""Seconds, or a duration such as "500ms" or "2h"."""


def _seconds(delay: Delay) -> float:
    if isinstance(delay, int | float):
        return delay
    from aproc._config.values import duration

    try:
        return duration(delay)
    except ValueError as error:
        raise ValueError(f"the delay {delay!r:.80} {error}") from None


class Timer:
    """A pending call. It can be reset after it has fired or been cancelled."""

    __slots__ = ("_args", "_bucket", "_callback", "_floor", "_wheel", "deadline")

    deadline: float
    _args: tuple[Any, ...]
    _bucket: "set[Timer] | None"
    _callback: Callable[..., object]
    _floor: float  # the earliest deadline that its bucket serves in time; inf when not pending
    _wheel: "TimerWheel"

    @property
    def active(self) -> bool:
        """Whether it is still to fire."""
        return self._bucket is not None

    def reset(self, delay: float) -> None:
        """Fire `delay` seconds from now instead."""
        clock = self._wheel._clock
        deadline = clock() + delay
        if deadline > self._floor:
            self.deadline = deadline
        else:
            self.cancel()
            self._wheel._place(self, deadline, delay)

    def cancel(self) -> None:
        """Do not fire. This does nothing to a timer that is not active."""
        bucket = self._bucket
        if bucket is not None:
            bucket.remove(self)
            self._bucket = None
            self._floor = inf
            if not bucket:
                wheel = self._wheel
                if bucket is not wheel._inbox:
                    wheel._filled -= 1
                if not wheel._filled and not wheel._inbox:
                    wheel._go_idle()


class Periodic:
    """What `every` returns. Calls keep to the grid of the first, and missed ones are skipped."""

    def __init__(
        self, wheel: "TimerWheel", interval: float, callback: Callable[..., object], *args: Any
    ) -> None:
        self._wheel = wheel
        self._interval = interval
        self._call = partial(callback, *args)
        self._running: asyncio.Future[Any] | None = None
        self._timer = wheel.call_later(interval, self._tick)
        self._due = self._timer.deadline

    def cancel(self) -> None:
        """Make no further call. One that is under way goes on."""
        self._timer.cancel()
        self._wheel._periodic.discard(self)

    def _tick(self) -> None:
        try:
            if self._running is None or self._running.done():
                self._running = self._wheel._follow(self._call())
        finally:
            if self in self._wheel._periodic:
                now = self._wheel._clock()
                self._due += (max(now - self._due, 0) // self._interval + 1) * self._interval
                self._timer.reset(self._due - now)


class TimerWheel:
    """Many cheap timers on the monotonic clock.

    With no `resolution` the wheel sleeps until the nearest deadline. With one it ticks at that
    interval while it holds timers, and `now` is the time of the last tick.
    """

    def __init__(
        self,
        resolution: float | None = None,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if resolution is not None and not 0 < resolution < inf:
            raise ValueError(f"resolution must be more than zero, not {resolution!r}")
        self.resolution = resolution
        self._tick = resolution or 0.001
        self._loop = loop
        self._clock = clock
        self._now = 0.0
        self._buckets: dict[float, set[Timer]] = {}
        self._keys: list[float] = []
        self._inbox: set[Timer] = set()
        self._earliest = inf  # no timer in the inbox is due before this
        self._due: set[Timer] = set()  # the bucket of the turn that is under way
        self._filled = 0  # buckets that are not empty, apart from the inbox
        self._handle: asyncio.TimerHandle | None = None
        self._wake_at = inf
        self._periodic: set[Periodic] = set()
        self._finished = False
        self._tasks: set[asyncio.Future[Any]] = set()

    def __len__(self) -> int:
        return sum(map(len, (self._inbox, self._due, *self._buckets.values())))

    @property
    def now(self) -> float:
        """The monotonic time; with a `resolution`, as of the last tick."""
        return self._now if self.resolution and (self._filled or self._inbox) else self._clock()

    def call_later(self, delay: Delay, callback: Callable[..., object], *args: Any) -> Timer:
        """Call `callback(*args)` after `delay`. An async callback runs as a task."""
        timer = Timer()
        timer._wheel = self
        timer._callback = callback
        timer._args = args
        clock = self._clock
        seconds: Any = delay
        try:
            timer.deadline = deadline = clock() + seconds
        except TypeError:
            return self.call_later(_seconds(delay), callback, *args)
        inbox = self._inbox
        if self._wake_at <= deadline < inf and len(inbox) < _INBOX:
            inbox.add(timer)
            timer._bucket = inbox
            timer._floor = deadline
            if deadline < self._earliest:
                self._earliest = deadline
        else:
            self._place(timer, deadline, seconds)
            if len(inbox) >= _INBOX:
                self._inbox_to_bucket()
        return timer

    def every(self, interval: Delay, callback: Callable[..., object], *args: Any) -> Periodic:
        """Call `callback(*args)` at each `interval`, never while its last call still runs."""
        interval = _seconds(interval)
        if not 0 < interval < inf:
            raise ValueError(f"interval must be more than zero, not {interval!r}")
        periodic = Periodic(self, interval, callback, *args)
        self._periodic.add(periodic)
        if self._finished:
            periodic.cancel()
        return periodic

    @asynccontextmanager
    async def timeout(self, delay: Delay | None) -> AsyncIterator[Timer]:
        """Raise TimeoutError in the block after `delay`, or never if that is None.

        `async with wheel.timeout(5) as timer:` gives the timer. Reset it to move the limit.
        """
        async with asyncio.timeout(None) as limit:
            timer = self.call_later(delay or 0, limit.reschedule, 0)
            if delay is None:
                timer.cancel()
            try:
                yield timer
            finally:
                timer.cancel()

    def finish(self) -> set[asyncio.Future[Any]]:
        """End every periodic timer for good. Returns the live set of running async callbacks."""
        self._finished = True
        for periodic in list(self._periodic):
            periodic.cancel()
        return self._tasks

    def close(self) -> None:
        """Cancel every timer."""
        self.finish()
        for bucket in (self._inbox, self._due, *self._buckets.values()):
            for timer in list(bucket):
                timer.cancel()

    def _inbox_to_bucket(self) -> None:
        """Turn a full inbox into a bucket, to be sorted when its first timer is nearly due."""
        bucket, self._inbox = self._inbox, set()
        key, self._earliest = self._earliest - self._tick, inf
        while key in self._buckets:
            key = nextafter(key, -inf)
        self._filled += 1
        self._open(key, bucket)

    def _sort_inbox(self) -> None:
        now, self._earliest = self._clock(), inf
        while self._inbox:
            timer = self._inbox.pop()
            self._place(timer, timer.deadline, timer.deadline - now)

    def _place(self, timer: Timer, deadline: float, delay: float) -> None:
        if delay > _FAR:
            key = timer._floor = deadline - deadline % 1.0
        else:
            tick = self._tick
            floor = timer._floor = deadline // tick * tick
            key = floor + tick
        bucket = self._buckets.get(key)
        if bucket is None:
            if key != key:
                timer._floor = inf
                raise ValueError(f"the delay must be a finite number, not {delay!r}")
            bucket = self._open(key, set())
        if not bucket:
            self._filled += 1
        bucket.add(timer)
        timer._bucket = bucket
        timer.deadline = deadline

    def _open(self, key: float, bucket: set[Timer]) -> set[Timer]:
        if len(self._keys) > 2 * self._filled + 64:
            self._buckets = {key: bucket for key, bucket in self._buckets.items() if bucket}
            self._keys[:] = self._buckets
            heapify(self._keys)
        if key < self._wake_at:
            self._sleep(key)
        self._buckets[key] = bucket
        heappush(self._keys, key)
        return bucket

    def _sleep(self, key: float) -> None:
        loop = self._loop = self._loop or asyncio.get_running_loop()
        now = self._now = self._clock()
        if self._handle:
            self._handle.cancel()
        self._wake_at = min(key, (now // self._tick + 1) * self._tick) if self.resolution else key
        # Below a millisecond uvloop would not sleep at all, and the wheel would spin.
        delay = max(self._wake_at - now, 0.001)
        self._handle = loop.call_later(delay, self._run_due, context=contextvars.Context())

    def _go_idle(self) -> None:
        self._buckets.clear()
        self._keys.clear()
        if self._handle:
            self._handle.cancel()
        self._handle = None
        self._wake_at = inf

    def _run_due(self) -> None:
        now = self._now = self._clock()
        self._handle = None
        self._wake_at = -inf  # no re-arming until the turn is over
        self._sort_inbox()
        keys = self._keys
        found: list[Timer] = []
        while keys and keys[0] <= now:
            found += (bucket := self._buckets.pop(heappop(keys)))
            self._filled -= bool(bucket)
        found.sort(key=attrgetter("deadline"))
        taken = self._due = set(found)
        self._filled += bool(taken)
        for timer in found:
            timer._bucket = taken
        try:
            for timer in found:
                if timer._bucket is taken:  # an earlier callback may have cancelled or moved it
                    self._fire(timer, now)
        finally:
            self._wake_at = -inf
            self._sort_inbox()
            while keys and not self._buckets[keys[0]]:
                del self._buckets[heappop(keys)]
            if keys:
                self._sleep(keys[0])
            else:
                self._go_idle()

    def _fire(self, timer: Timer, now: float) -> None:
        self._due.remove(timer)
        if not self._due:
            self._filled -= 1
        if timer.deadline > now:
            self._place(timer, timer.deadline, timer.deadline - now)
            return
        timer._bucket = None
        timer._floor = inf
        try:
            if (result := timer._callback(*timer._args)) is not None:
                self._follow(result)
        except (Exception, asyncio.CancelledError) as error:
            self._report(error)

    def _follow(self, result: object) -> asyncio.Future[Any] | None:
        if not isawaitable(result):
            return None
        task = asyncio.ensure_future(result, loop=self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._collect)
        return task

    def _collect(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._report(error)

    def _report(self, error: BaseException) -> None:
        assert self._loop
        self._loop.call_exception_handler(
            {"message": "a timer callback failed", "exception": error}
        )
