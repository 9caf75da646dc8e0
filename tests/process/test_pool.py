import asyncio
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import aclosing

import pytest
import work
from lab import ROOT, alive, eventually, kill

import aproc


def test_calls_of_every_size_and_kind(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(2, setup=work.load_model) as pool:
            assert await pool.call(work.later, "a", delay=0.01) == "a"
            sizes = [0, 1, 32_700, 65_519, 65_536, 70_000, 1 << 20, 20 << 20, 3]
            payloads = [kind(os.urandom(size)) for size in sizes for kind in (bytes, bytearray)]
            assert (
                await asyncio.gather(*(pool.call(work.identity, p) for p in payloads)) == payloads
            )
            workers = {worker.pid for worker in pool.status().workers}
            assert {await pool.call(work.model_pid) for _ in range(5)} <= workers
            assert work.marks() == ["setup"] * 2
        with pytest.raises(aproc.AprocError, match="not open"):
            await pool.call(work.pid)


def test_a_death_fails_only_its_own_call_and_none_runs_twice(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(2) as pool:
            calls = (pool.call(work.fatal_at_50, number) for number in range(100))
            results = await asyncio.gather(*calls, return_exceptions=True)
        died = results.pop(50)
        assert isinstance(died, aproc.WorkerDied) and "SIGKILL" in str(died)
        assert results == [number for number in range(100) if number != 50]
        assert sorted(map(int, work.marks())) == list(range(100))


def test_a_timeout_counts_from_the_start_and_really_stops_the_call(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(1) as pool:
            first, queued = await asyncio.gather(
                pool.call(work.pid, 1.2), pool.call(work.pid, timeout=1)
            )
            assert first == queued
            with pytest.raises(aproc.CallTimeout):
                await pool.call(work.later, 1, 1000, timeout=0.05)
            assert await pool.call(work.pid) == first
            for stuck in (time.sleep, work.blocking) * 2:
                before = await pool.call(work.pid)
                calls = pool.call(stuck, 1000, timeout=0.05), pool.call(work.pid)
                error, after = await asyncio.gather(*calls, return_exceptions=True)
                assert isinstance(error, aproc.CallTimeout) and isinstance(error, TimeoutError)
                assert after != before and not alive(before)


def test_a_native_exception_keeps_its_class(on_loop):
    import pydantic

    @on_loop
    async def _():
        async with aproc.Pool(1) as pool:
            with pytest.raises(pydantic.ValidationError, match="valid integer"):
                await pool.call(work.validate, "x")


def test_what_cannot_cross_fails_only_its_call(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(1) as pool:
            before = await pool.call(work.pid)
            with pytest.raises(KeyError) as caught:
                await pool.call(work.misbehave, "plain")
            assert "in misbehave" in "".join(traceback.format_exception(caught.value))
            for how, kind, text in [
                ("result", pickle.PicklingError, "result"),
                ("unloadable", pickle.UnpicklingError, "result"),
                ("fussy", work.Fussy, None),
                ("locked", RuntimeError, "ValueError"),
                ("exit", RuntimeError, "SystemExit"),
                ("stop", RuntimeError, "StopIteration"),
            ]:
                with pytest.raises(kind, match=text):
                    await pool.call(work.misbehave, how)
            for call in ((work.identity, threading.Lock()), (lambda: 1,)):
                with pytest.raises(pickle.PicklingError):
                    await pool.call(*call)
            with pytest.raises(ValueError, match="not a number"):
                await pool.call(work.identity, work.Unloadable())
            assert await pool.call(work.pid) == before


@pytest.mark.parametrize("function", [work.gated, work.async_gated])
def test_a_cancelled_call_frees_its_worker_and_a_waiting_one_never_runs(on_loop, function):
    @on_loop
    async def _():
        async with aproc.Pool(1) as pool:
            tasks = [asyncio.create_task(pool.call(function, name)) for name in "abc"]
            await eventually(work.marks)
            for task in reversed(tasks):
                task.cancel()
            assert await pool.call(work.identity, 1) == 1
        assert work.marks() == ["a"]


def test_max_queue_bounds_the_wait_and_leaving_finishes_what_was_accepted(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(1, max_queue=2) as pool:
            assert [n async for n in pool.map(abs, range(50))] == list(range(50))
            tasks = [asyncio.create_task(pool.call(work.gated, name)) for name in "abc"]
            await eventually(work.marks)
            with pytest.raises(aproc.PoolFull):
                await pool.call(work.pid)
            work.mark("go")
        assert len(set(await asyncio.gather(*tasks))) == 1


def test_short_calls_never_stay_behind_a_long_one(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(2) as pool:
            await asyncio.gather(*(pool.call(abs, n) for n in range(3000)))  # deepens the lines
            long = asyncio.create_task(pool.call(work.gated, "long"))
            short = await asyncio.gather(*(pool.call(work.pid) for _ in range(500)))
            work.mark("go")
            assert await long not in short


def test_concurrency_is_one_by_default_and_more_on_request(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(1) as single, aproc.Pool(2, concurrency=3) as several:
            calls = [single.call(work.async_gated, "s") for _ in range(3)]
            calls += [several.call(work.async_gated, "m") for _ in range(9)]
            everything = asyncio.gather(*calls)
            await eventually(lambda: len(work.marks()) >= 7)
            assert sorted(work.marks()) == ["m"] * 6 + ["s"]
            work.mark("go")
            await everything


def test_map_is_lazy_ordered_or_not_and_takes_any_iterable(on_loop):
    async def trickle():
        for number in range(7):
            yield await asyncio.sleep(0.002, number)

    def faulty():
        yield 1
        raise OSError

    @on_loop
    async def _():
        async with aproc.Pool(2) as pool:
            for ordered, chunksize, function in itertools.product(
                (True, False), (1, 3), (abs, work.later)
            ):
                for items, count in ((range(500), 500), (trickle(), 7), ([], 0)):
                    got = [
                        n
                        async for n in pool.map(
                            function, items, ordered=ordered, chunksize=chunksize
                        )
                    ]
                    assert (got if ordered else sorted(got)) == list(range(count))
            endless = itertools.count()
            async with aclosing(pool.map(abs, endless)) as results:
                assert [await anext(results) for _ in range(2000)] == list(range(2000))
            assert next(endless) < 2300
            got = []
            with pytest.raises(OSError):
                async for number in pool.map(abs, faulty()):
                    got.append(number)
            assert got == [1]
            with pytest.raises(TypeError):
                [n async for n in pool.map(abs, [1, "x", 3])]


def test_max_jobs_and_max_memory_apply(on_loop):
    @on_loop
    async def _():
        async with aproc.Pool(2, max_jobs=3) as pool:
            pids = await asyncio.gather(*(pool.call(work.pid) for _ in range(60)))
            assert max(map(pids.count, pids)) == 3
        async with aproc.Pool(1, max_memory="150M") as pool:
            bloated = await pool.call(work.grow)
            await eventually(lambda: not alive(bloated))
            assert await pool.call(work.pid) != bloated


def test_a_failing_setup_fails_the_pool(on_loop):
    @on_loop
    async def _():
        with pytest.raises(aproc.StartError, match="no model"):
            async with aproc.Pool(1, setup=work.broken_setup):
                pass


def test_sigterm_to_every_process_lets_calls_finish(on_loop, lab):
    @on_loop
    async def _():
        async with aproc.Pool(1) as pool:
            calls = asyncio.gather(pool.call(work.gated, "a"), pool.call(work.gated, "b"))
            await eventually(work.marks)
            for process in lab.processes():
                kill(process.pid, signal.SIGTERM)
            work.mark("go")
            assert len(set(await calls)) == 1


def test_a_checker_sees_the_arguments_and_the_result(scratch):
    (scratch / "use.py").write_text("""
import aproc
def plain(a: int, b: str = "") -> bytes: return b""
async def waits(a: int) -> float: return 0
async def main(pool: aproc.Pool) -> None:
    reveal_type(await pool.call(plain, 1, "x", timeout=1))
    reveal_type(await pool.call(waits, a=1))
    reveal_type([x async for x in pool.map(waits, [1])])
    await pool.call(plain, "wrong")
    await aproc.Supervisor().start("a:b", cuont="four")
    aproc.Pool(grace=[1])
""")
    command = [sys.executable, "-m", "mypy", "--cache-dir", scratch / "cache", scratch / "use.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.replace(
        "builtins.", ""
    )
    assert all(f'is "{kind}"' in report for kind in ("bytes", "float", "list[float]"))
    assert report.count("error:") == 3 and all(f"use.py:{n}" in report for n in (9, 10, 11))


async def test_frozen_and_falsy_exceptions_and_iterators(lab):
    class Countdown(list):
        def __iter__(self):
            return self

        def __next__(self):
            return self.pop() if self else next(iter(()))

    async with aproc.Pool(1) as pool:
        for throw, error in itertools.product(
            (work.throw, work.async_throw), (work.Frozen(3), work.Empty())
        ):
            with pytest.raises(type(error)):
                await pool.call(throw, error)
        assert [n async for n in pool.map(work.identity, Countdown([1, 2]))] == [2, 1]


async def test_a_name_in_place_of_a_function_is_refused(lab):
    async with aproc.Pool(1) as pool:
        with pytest.raises(TypeError, match="not 'work:pid'"):
            await pool.call("work:pid")
        with pytest.raises(TypeError, match="not 'work:pid'"):
            pool.map("work:pid", [1])
    with pytest.raises(TypeError, match="not 'app:idle'"):
        await aproc.testing.run_worker("app:idle").__aenter__()


async def test_calls_fail_when_a_spent_worker_cannot_be_replaced(lab):
    async with aproc.Pool(1, setup=work.fragile_setup, max_jobs=1) as pool:
        work.mark("down")
        await pool.call(work.pid)
        with pytest.raises(aproc.WorkerDied, match="no worker can start"):
            await pool.call(work.pid)


async def test_stopping_async_calls_spares_the_others_in_their_worker(lab):
    async with aproc.Pool(1, concurrency=8) as pool:
        bystander = asyncio.ensure_future(pool.call(work.async_gated, "bystander"))
        await eventually(work.marks)
        for turn in range(2000):
            call = asyncio.ensure_future(pool.call(work.later, None, 1000))
            await asyncio.sleep(0)
            sum(range(turn % 100 * 100))  # so that the cancellation meets each stage of the call
            call.cancel()
            await asyncio.sleep(0)
        with pytest.raises(aproc.CallTimeout, match="async_gated"):
            await anext(pool.map(work.async_gated, "ab", timeout=1.2, chunksize=2))
        work.mark("go")
        assert await bystander == pool.status().workers[0].pid
