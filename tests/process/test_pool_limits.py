"""A pool with exact limits, awkward functions and awkward values."""

import sys

import pytest

HOST = """
    import functools, multiprocessing, pickle

    def decorated(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)
        return wrapper

    @decorated
    async def nap(seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

    def span(_):
        began = time.monotonic()
        time.sleep(0.02)
        return os.getpid(), began, time.monotonic(), os.environ["APROC_WORKER_INDEX"]

    class Fatal:
        def __reduce__(self):
            return sys.exit, ()

    def count(values, _):
        return len(values)

    def die():
        os._exit(1)  # which coverage replaces with a function that cannot be pickled

    def add_to(shared):
        shared.append(1)

    async def failure(call):
        (outcome,) = await asyncio.gather(call, return_exceptions=True)
        return type(outcome)

    async def max_jobs_is_exact():
        async with aproc.Pool(1, max_jobs=5) as pool:
            spans = await asyncio.gather(*(pool.call(span, n) for n in range(15)))
        pids = [each[0] for each in spans]
        assert [pids.count(pid) for pid in set(pids)] == [5] * 3 and spans[0][3] == "0"
        assert all(a[2] <= b[1] for a, b in zip(spans, spans[1:]))

    async def a_wrapped_async_function_is_async():
        async with aproc.Pool(1, concurrency=2) as pool:
            assert len([each async for each in pool.map(nap, [0] * 4, chunksize=2)]) == 4
            other = asyncio.create_task(pool.call(nap, 0.5))
            assert await failure(pool.call(nap, 60, timeout=0.1)) is aproc.CallTimeout
            assert await other

    async def awkward_values_cross_or_fail_alone():
        with multiprocessing.get_context("spawn").Manager() as manager:
            async with aproc.Pool(1) as pool:
                await pool.call(add_to, shared := manager.list())
                assert list(shared) == [1]
                assert await failure(pool.call(Fatal)) is pickle.UnpicklingError

    async def waiting_calls_share_a_large_argument():
        text = "x" * 5_000_000
        async with aproc.Pool(1) as pool:
            await asyncio.gather(*(pool.call(count, text, n) for n in range(200)))
        # Not ru_maxrss, which begins at the size of the process that started this one.
        assert int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 300_000

    async def calls_fail_if_the_template_cannot_come_back():
        os.mkdir("home")
        async with aproc.Pool(1, chdir="home") as pool:
            template = await pool.call(os.getppid)
            os.rmdir("home")
            os.kill(template, signal.SIGKILL)
            assert await failure(pool.call(die)) is aproc.WorkerDied
            assert await failure(pool.call(os.getpid)) is aproc.WorkerDied

    if __name__ == "__main__":
        asyncio.run(globals()[sys.argv[1]]())
"""
CASES = [
    line.split()[2][:-3]
    for line in HOST.splitlines()
    if line.startswith("    async def") and line.endswith("():")
]


@pytest.mark.parametrize("case", CASES)
def test_a_pool(lab, case):
    lab.app(HOST)
    result = lab.execute([sys.executable, "app.py", case])
    assert result.returncode == 0, result.stderr
