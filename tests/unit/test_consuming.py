"""`ctx.consume` with any source, `wait_jobs`, and what a mistake does to a test."""

import asyncio
import os

import pytest
from lab import eventually

from aproc.testing import run_worker


async def numbers(count, then=None):
    for number in range(count):
        yield number
    if then:
        await then()


async def test_an_async_iterable_is_consumed_to_its_end():
    done = []
    async with run_worker(lambda ctx: ctx.consume(numbers(50), done.append, concurrency=4)) as ctx:
        await eventually(ctx._internals.drain.main.done)
    assert sorted(done) == list(range(50))


async def test_an_idle_iterable_is_given_up_at_a_drain_and_its_jobs_finish():
    done = []

    async def handle(item):
        await asyncio.sleep(0.7)
        done.append(item)

    async with run_worker(
        lambda ctx: ctx.consume(numbers(1, asyncio.Future), handle, concurrency=2)
    ):
        pass
    assert done == [0]


async def test_wait_jobs_waits_for_a_callback():
    order = []

    async def worker(ctx):
        async def callback():
            async with ctx.job():
                await asyncio.sleep(0.1)
                order.append("job")

        ctx.ready()
        await ctx.wait_stop()
        task = asyncio.create_task(callback())
        await ctx.wait_jobs()
        order.append(task.done())

    async with run_worker(worker):
        pass
    assert order == ["job", True]


async def test_a_crash_ends_the_test_at_once():
    async def worker(ctx):
        ctx.ready()
        await asyncio.sleep(0.01)
        raise OSError("crashed")

    with pytest.raises(OSError, match="crashed"):
        async with run_worker(worker):
            await asyncio.Future()
    assert not asyncio.current_task().cancelling()


async def test_a_handlers_assert_fails_the_test():
    async def handle(item):
        assert item, "wrong item"

    with pytest.raises(AssertionError, match="wrong item"):
        async with run_worker(lambda ctx: ctx.consume(numbers(1, asyncio.Future), handle)):
            await asyncio.Future()


async def test_env_is_applied_for_the_length_of_the_block():
    async def worker(ctx):
        assert os.environ["COLOUR"] == "red"

    async with run_worker(worker, env={"COLOUR": "red"}):
        pass
    assert "COLOUR" not in os.environ


async def test_a_handler_that_yields_is_refused_before_any_item_is_taken():
    items = [1]

    async def fetch(free):
        return [items.pop()] if items else []

    async def handle(item):
        yield item

    with pytest.raises(TypeError, match="yield"):
        async with run_worker(lambda ctx: ctx.consume(fetch, handle)):
            pass
    assert items == [1]
