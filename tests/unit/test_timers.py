import asyncio
import gc
import heapq
import itertools
import time
import weakref

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from aproc import TimerWheel


class FakeLoop:
    """A clock that moves when told, with a call_later that fires early as uvloop's can."""

    def __init__(self, early=0.0):
        self.now = 1000.0
        self.early = early
        self.handles = []
        self.wakes = 0
        self.errors = []
        self.order = itertools.count()

    def call_later(self, delay, callback, context=None):
        handle = Handle(callback)
        heapq.heappush(self.handles, (self.now + delay - self.early, next(self.order), handle))
        return handle

    def call_exception_handler(self, context):
        self.errors.append(context["exception"])

    def advance(self, seconds):
        end = self.now + seconds
        while self.handles and self.handles[0][0] <= end:
            when, _, handle = heapq.heappop(self.handles)
            if handle.callback:
                self.now = max(self.now, when)
                self.wakes += 1
                handle.callback()
        self.now = max(self.now, end)

    def wheel(self, resolution=None):
        return TimerWheel(resolution, loop=self, clock=lambda: self.now)


class Handle:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


DELAY = st.floats(0, 0.05) | st.floats(0, 6)
STEPS = st.lists(
    st.tuples(st.sampled_from(["arm", "reset", "cancel", "advance"]), st.integers(0, 7), DELAY),
    max_size=40,
)


@pytest.mark.parametrize("inbox", [2, 256])
@given(STEPS, st.sampled_from([None, 0.1, 0.25, 3.0]), st.sampled_from([0, 0.0005]))
def test_the_wheel_matches_a_simple_model(monkeypatch, inbox, steps, resolution, early):
    monkeypatch.setattr("aproc.timers._INBOX", inbox)
    loop = FakeLoop(early)
    wheel = loop.wheel(resolution)
    slack = (resolution or 0.001) + 0.0011
    timers, model, fired = [], {}, []

    def fire(number):
        deadline = model.pop(number)
        assert deadline <= loop.now <= deadline + slack
        fired.append(deadline)

    for action, pick, delay in [*steps, ("advance", 0, 10)]:
        if action == "advance":
            fired.clear()
            loop.advance(delay)
            assert all(deadline > loop.now - slack for deadline in model.values())
            assert all(a <= b + slack for a, b in itertools.pairwise(fired))
        elif action == "arm" or not timers:
            model[len(timers)] = loop.now + delay
            timers.append(wheel.call_later(delay, fire, len(timers)))
        elif action == "reset":
            model[pick % len(timers)] = loop.now + delay
            timers[pick % len(timers)].reset(delay)
        else:
            model.pop(pick % len(timers), None)
            timers[pick % len(timers)].cancel()
        assert not loop.errors
        assert len(wheel) == len(model)
        assert sum(bool(handle.callback) for *_, handle in loop.handles) == bool(model)


@pytest.mark.parametrize("resolution", [None, 0.1])
def test_an_empty_wheel_wakes_nobody(resolution):
    loop = FakeLoop()
    wheel = loop.wheel(resolution)
    wheel.call_later(5, print).cancel()
    loop.advance(100)
    assert loop.wakes == 0 and wheel.now == loop.now


def test_with_a_resolution_now_is_cached_between_ticks():
    loop = FakeLoop()
    wheel = loop.wheel(0.5)
    wheel.call_later(60, print)
    loop.advance(10.2)
    assert wheel.now == pytest.approx(1010, abs=0.01)


def test_callbacks_can_raise_cancel_and_postpone_each_other():
    loop = FakeLoop()
    wheel, fired = loop.wheel(1), []
    wheel.call_later(0.1, lambda: 1 / 0)
    wheel.call_later(0.2, lambda: (cancelled.cancel(), postponed.reset(5)))
    cancelled = wheel.call_later(0.3, fired.append, "cancelled")
    postponed = wheel.call_later(0.4, fired.append, "postponed")
    wheel.call_later(0.5, fired.append, "last")
    loop.advance(2)
    assert fired == ["last"] and len(loop.errors) == 1
    loop.advance(6)
    assert fired == ["last", "postponed"]


def test_every_keeps_to_its_grid_and_skips_what_it_missed():
    loop = FakeLoop()
    wheel, calls = loop.wheel(), []

    def slow():
        calls.append(loop.now - 1000)
        loop.now += 5.5 if len(calls) == 3 else 0.3
        raise ValueError

    periodic = wheel.every(1, slow)
    loop.advance(1000.5)
    assert [round(call) for call in calls] == [1, 2, 3, *range(9, 1001)]
    assert calls[-1] - 1000 < 0.003
    periodic.cancel()
    assert not len(wheel)


def test_cancelled_timers_free_their_memory():
    loop = FakeLoop()
    wheel = loop.wheel()
    wheel.call_later(0.5, print)
    payload = Handle(None)
    gone = weakref.ref(payload)
    for delay in range(3, 20_000):
        wheel.call_later(delay, print, payload).cancel()
    del payload
    gc.collect()
    assert gone() is None and len(wheel._keys) < 100


@pytest.mark.parametrize("delay", [float("nan"), float("inf")])
def test_a_delay_that_is_no_number_is_refused(delay):
    with pytest.raises(ValueError, match="finite"):
        FakeLoop().wheel().call_later(delay, print)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("resolution", [None, 0.01])
def test_no_timer_is_early_on_a_real_loop(run, resolution):
    async def main():
        wheel = TimerWheel(resolution)
        for trial in range(100):
            delay, fired = trial % 7 * 0.0007, asyncio.Event()
            start = time.monotonic()
            wheel.call_later(delay, fired.set)
            await fired.wait()
            assert time.monotonic() - start >= delay

    run(main())


async def test_an_async_every_never_overlaps_itself():
    wheel, running, peaks, enough = TimerWheel(), [], [], asyncio.Event()

    async def slow():
        running.append(1)
        peaks.append(len(running))
        await asyncio.sleep(0.02)
        running.pop()
        if len(peaks) == 4:
            enough.set()

    periodic = wheel.every(0.002, slow)
    await enough.wait()
    periodic.cancel()
    assert set(peaks) == {1}


async def test_timeout_raises_and_otherwise_leaves_no_timer():
    wheel = TimerWheel()
    with pytest.raises(TimeoutError):
        async with wheel.timeout(0.01):
            await asyncio.sleep(100)
    async with wheel.timeout(100):
        pass
    assert not len(wheel)
