"""Jobs, consuming, serving and the drain's kinds, through aproc.testing in this process."""

import asyncio
import logging
import random
import time
from math import inf, nan

import pytest
from lab import eventually

from aproc._child.worker import jobs
from aproc._wire import board
from aproc.testing import run_worker


def counts(ctx):
    row = ctx._internals.jobs.row
    return [row[board.DONE], row[board.FAILED], row[board.TIMED_OUT], board.running(row)]


async def idle(ctx):
    ctx.ready()
    await ctx.wait_stop()


async def test_jobs_are_counted_by_outcome_and_time_out_alone():
    async with run_worker(idle, job_timeout=0.02) as ctx:

        async def job(seconds, **options):
            async with ctx.job(**options):
                await asyncio.sleep(seconds)
                return 1 / seconds

        results = await asyncio.gather(
            job(100), job(0.05, timeout=100), job(0, timeout=100), return_exceptions=True
        )
        assert [type(result) for result in results] == [TimeoutError, float, ZeroDivisionError]
        assert "test_context.py" in str(results[0])
        assert counts(ctx) == [1, 1, 1, 0]
        assert (
            ctx._internals.jobs.row[board.DEADLINE],
            ctx._internals.jobs.row[board.OVERDUE],
        ) == (inf, 0)


async def test_a_swallowed_cancellation_is_repeated():
    async with run_worker(idle) as ctx:
        with pytest.raises(TimeoutError):
            async with ctx.job(0.01):
                with pytest.raises(asyncio.CancelledError):
                    await asyncio.sleep(100)
                await asyncio.sleep(100)
        assert not asyncio.current_task().cancelling()


async def test_the_outer_of_nested_jobs_times_out_as_itself():
    async with run_worker(idle) as ctx:
        with pytest.raises(TimeoutError, match=r"0\.01s"):
            async with ctx.job(0.01), ctx.job(100):
                await asyncio.sleep(100)


async def test_closed_jobs_do_not_pile_up_behind_a_long_one():
    async with run_worker(idle) as ctx, ctx.job(100):
        for _ in range(10_000):
            async with ctx.job(200):
                pass
        assert len(ctx._internals.jobs.heap) < 100


async def test_the_master_always_sees_the_earliest_deadline_of_an_open_job():
    chance, opened = random.Random(1), []
    async with run_worker(idle) as ctx:
        row = ctx._internals.jobs.row
        for step in range(5000):
            if opened and chance.random() < len(opened) / 40:
                await opened.pop(chance.randrange(len(opened))).__aexit__(None, None, None)
            else:
                opened.append(ctx.job(chance.choice([1000, 9000 - step, chance.uniform(99, 9000)])))
                await opened[-1].__aenter__()
            assert row[board.DEADLINE] == min((job._deadline for job in opened), default=inf)
            assert board.running(row) == len(opened)
        for job in opened:
            await job.__aexit__(None, None, None)
        with pytest.raises(ValueError, match="not a number"):
            await ctx.job(nan).__aenter__()
        assert not ctx._internals.jobs.busy


async def test_a_long_job_with_no_timeout_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(jobs, "LONG_JOB", 0)

    async def worker(ctx):
        async with ctx.job():
            await idle(ctx)

    async with run_worker(worker) as ctx:
        for _ in range(5):
            ctx._internals.jobs.check_long_jobs(lambda: ctx.log)
    assert caplog.text.count("has been open") == 1 and "await idle(ctx)" in caplog.text


@pytest.mark.parametrize("loops", [1, 5])
async def test_a_worker_of_jobs_is_cancelled_between_them(loops):
    fetched, finished = [], []

    async def loop(ctx, pace):
        while True:
            fetched.append(1)
            async with ctx.job():
                await asyncio.sleep(pace)
                finished.append(1)

    async def worker(ctx):
        ctx.ready()
        await asyncio.gather(*(loop(ctx, 0.02 + 0.013 * n) for n in range(loops)))

    async with run_worker(worker, grace=10):
        while len(finished) < 3:
            await asyncio.sleep(0.001)
    assert len(fetched) == len(finished)


async def test_a_worker_of_jobs_that_has_none_is_cancelled():
    async def worker(ctx):
        async with ctx.job():
            ctx.ready()
        await asyncio.sleep(1000)

    async with run_worker(worker) as ctx:
        pass
    assert ctx._internals.drain.main.cancelled()


async def test_a_cooperative_worker_is_left_alone_until_grace():
    async def worker(ctx):
        await idle(ctx)
        await asyncio.sleep(1000)

    with pytest.raises(TimeoutError, match=r"test_context.py:\d+ in worker"):
        async with run_worker(worker, grace=0.1):
            pass


async def test_the_workers_exception_reaches_the_test():
    async def worker(ctx, divisor):
        return 1 / divisor

    with pytest.raises(ZeroDivisionError):
        async with run_worker(worker, args=(0,)):
            pytest.fail("it was never ready")


async def test_every_stops_at_a_drain_and_its_running_call_finishes():
    events, begun = [], asyncio.Event()

    async def tick():
        events.append("begin")
        begun.set()
        await asyncio.sleep(0.05)
        events.append("end")

    async def worker(ctx):
        ctx.timers.every(0.01, tick)
        await idle(ctx)
        await asyncio.sleep(0.2)

    async with run_worker(worker):
        await begun.wait()
    assert events == ["begin", "end"]


async def test_consume_asks_for_the_free_slots_and_handles_what_a_late_fetch_brings():
    supply, asked, running, handled, errors = list(range(40)), [], set(), [], []
    exhausted = asyncio.Event()

    async def worker(ctx):
        async def fetch(n):
            asked.append(n + len(running))
            if not supply:
                exhausted.set()
                await ctx.wait_stop()
                return ["late"]
            return [supply.pop() for _ in range(min(n, len(supply)))]

        async def handle(item):
            running.add(item)
            try:
                await asyncio.sleep(100 if item == 7 else 0.001)
                assert item != 3
                handled.append(item)
            finally:
                running.remove(item)

        await ctx.consume(
            fetch, handle, concurrency=5, timeout=1, on_error=lambda *e: errors.append(e)
        )

    async with run_worker(worker):
        await exhausted.wait()
    assert set(asked) == {5}
    assert set(handled) == {*range(40), "late"} - {3, 7}
    assert {(item, type(error)) for item, error in errors} == {
        (3, AssertionError),
        (7, TimeoutError),
    }


async def test_a_failing_fetch_lets_open_jobs_finish_and_a_failing_job_is_logged(caplog):
    batches, handled = [[0.05, "x"]], []

    async def fetch(n):
        return batches.pop()

    async def handle(item):
        handled.append(await asyncio.sleep(item, item))

    with pytest.raises(IndexError), caplog.at_level(logging.ERROR):
        async with run_worker(lambda ctx: ctx.consume(fetch, handle, concurrency=5)):
            while not handled:
                await asyncio.sleep(0.01)
    assert handled == [0.05] and "a job failed: TypeError" in caplog.text


async def test_a_fetch_that_is_empty_at_once_does_not_spin():
    times = []

    async def fetch(n):
        times.append(asyncio.get_running_loop().time())
        return []

    async with run_worker(lambda ctx: ctx.consume(fetch, print)):
        while len(times) < 12:
            await asyncio.sleep(0.01)
    assert times[11] - times[0] > 0.2


async def test_serve_waits_for_a_client_that_has_not_spoken_yet():
    async def echo(reader, writer):
        writer.write(await reader.readline() * 200_000)

    async def late_client(ctx, reader, writer):
        await ctx.wait_stop()
        await asyncio.sleep(0.05)
        writer.write(b"hello\n")
        reply = await reader.read()
        writer.close()
        return reply

    async with run_worker(lambda ctx: ctx.serve(echo), bind=0) as ctx:
        streams = await asyncio.open_connection(*ctx.sockets[0].getsockname())
        client = asyncio.create_task(late_client(ctx, *streams))
    assert await client == b"hello\n" * 200_000
    assert counts(ctx) == [1, 0, 0, 0]


async def test_a_timeout_may_be_a_duration_and_a_wrong_one_opens_no_job():
    async with run_worker(idle) as ctx:
        with pytest.raises(TimeoutError, match=r"after 0\.01s"):
            async with ctx.job(timeout="10ms"):
                await asyncio.sleep(100)
        with pytest.raises(ValueError, match="timeout: 'soon'"):
            async with ctx.job(timeout="soon"):
                pass
        with pytest.raises(ValueError, match="timeout: 'soon'"):
            await ctx.consume(None, None, timeout="soon")
        assert not ctx._internals.jobs.busy


async def test_a_wait_takes_a_duration_and_a_limit_may_be_none():
    async with run_worker(idle) as ctx:
        assert await ctx.wait_stop("10ms") is False
        async with ctx.timers.timeout(None) as timer:
            await asyncio.sleep(0.01)
        assert not timer.active


async def test_a_job_cannot_be_entered_twice():
    async with run_worker(idle, grace=5) as ctx:
        job = ctx.job(100)
        async with job:
            with pytest.raises(RuntimeError, match="only once"):
                await job.__aenter__()
        assert counts(ctx) == [1, 0, 0, 0]


async def test_timers_take_durations():
    ticks = []

    async def worker(ctx):
        ctx.timers.every("10ms", ticks.append, "every")
        ctx.timers.call_later("1ms", ticks.append, "later")
        with pytest.raises(ValueError, match="soon"):
            ctx.timers.every("soon", print)
        ctx.ready()
        await ctx.wait_stop()

    async with run_worker(worker):
        await eventually(lambda: {"every", "later"} <= set(ticks))


async def test_a_plain_batch_is_run_to_its_end():
    def batch(day):
        time.sleep(0.05)
        days.append(day)

    days = []
    async with run_worker(batch, args=["Monday"]):
        pass
    assert days == ["Monday"]
    with pytest.raises(ZeroDivisionError):
        async with run_worker(lambda: 1 / 0):
            pass
