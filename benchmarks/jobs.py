"""The cost of a job and of a timer, beside the same uvloop's own."""

import asyncio
import gc
import random
import subprocess
import time
import tracemalloc
from functools import partial
from statistics import median

import uvloop

from aproc import TimerWheel
from aproc.testing import run_worker
from benchmarks.common import APPS, PYTHON, comparisons, environment, scratch, table, tool

BATCH = 2000
ROUNDS = 40


def nothing():
    pass


async def cost(batch):
    """Nanoseconds an operation. The loop turns between batches, to do its share of the work."""
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        await batch()
        await asyncio.sleep(0)
        times.append(time.perf_counter() - began)
    return sorted(times)[ROUNDS // 2] / BATCH * 1e9


async def job_costs(others, their_timeout):
    async def idle(ctx):
        ctx.ready()
        await ctx.wait_stop()

    async def enter(scope):
        for _ in range(BATCH):
            async with scope(60):
                pass

    async def hold(scope, release):
        async with scope(their_timeout):
            await release.wait()

    async with run_worker(idle) as ctx, asyncio.TaskGroup() as group:
        release = asyncio.Event()
        for _ in range(others):
            group.create_task(hold(ctx.job, release))
            group.create_task(hold(asyncio.timeout, release))
        costs = [await cost(partial(enter, scope)) for scope in (ctx.job, asyncio.timeout)]
        release.set()
    return costs


async def timer_costs(call_later, live):
    chance = random.Random(live)
    tracemalloc.start()
    timers = [call_later(chance.uniform(600, 3600), nothing) for _ in range(live)]
    memory = tracemalloc.get_traced_memory()[0] / live
    tracemalloc.stop()
    gc.collect()
    delays = [chance.uniform(1, 60) for _ in range(BATCH)]
    picks = [chance.randrange(live) for _ in range(BATCH)]

    async def arm_and_cancel():
        for delay in delays:
            call_later(delay, nothing).cancel()

    async def reset():
        for pick in picks:
            timers[pick].reset(3600)

    async def rearm():
        for pick in picks:
            timers[pick].cancel()
            timers[pick] = call_later(3600, nothing)

    async def bare_loop():
        for pick in picks:
            _ = timers[pick]

    costs = [await cost(arm_and_cancel)]
    costs += [await cost(reset if hasattr(timers[0], "reset") else rearm) - await cost(bare_loop)]
    for timer in timers:
        timer.cancel()
    timers = [call_later(chance.uniform(0, 0.05), nothing) for _ in range(live)]
    time.sleep(0.06)
    fired = asyncio.Event()
    call_later(0.002, fired.set)
    began = time.process_time()
    await fired.wait()
    firing = (time.process_time() - began) / live * 1e9
    del timers[:]
    return [*costs, await bulk_cost(call_later, live), firing, memory]


async def bulk_cost(call_later, count):
    """To arm them all, and only then to cancel them."""
    chance, times = random.Random(count), []
    delays = [chance.uniform(10, 60) for _ in range(count)]
    for _ in range(5):
        began = time.perf_counter()
        for timer in [call_later(delay, nothing) for delay in delays]:
            timer.cancel()
        await asyncio.sleep(0)
        times.append((time.perf_counter() - began) / count * 1e9)
    return sorted(times)[2]


def cost_of_a_task():
    """In a worker that never looks at `ctx`, over that under plain uvloop."""
    commands = [tool("aproc"), "run", "tasks:worker", "-n", "1"], [PYTHON, APPS / "tasks.py"]
    with scratch() as directory:
        options = {"cwd": directory, "env": environment(directory), "stderr": subprocess.DEVNULL}
        pairs = [[float(subprocess.check_output(c, **options)) for c in commands] for _ in range(7)]
    return median(ours / theirs for ours, theirs in pairs)


async def measure():
    checks, job_rows, timer_rows = [], [], []
    for title, others, their_timeout in [
        ("alone", 0, 0),
        ("beside 1,000 that are due earlier", 1000, 60),
        ("beside 1,000 that are due later", 1000, 1000),
    ]:
        ours, theirs = await job_costs(others, their_timeout)
        job_rows.append([title, ours, theirs])
        checks.append((f"asyncio.timeout / ctx.job, {title}", theirs / ours))
    for live in (1000, 100_000):
        ours = await timer_costs(TimerWheel().call_later, live)
        theirs = await timer_costs(asyncio.get_running_loop().call_later, live)
        timer_rows += [f"TimerWheel, {live:,} live", *ours], [f"uvloop, {live:,} live", *theirs]
        for place, kind in enumerate(["arm and cancel", "reset", "arm all, cancel all"]):
            ratio = theirs[place] / ours[place]
            checks.append((f"{kind}, {live:,} live: uvloop / wheel", ratio))
    checks.append(("making and running a task: a plain worker / uvloop", cost_of_a_task()))
    return [
        comparisons(*checks),
        table(["enter and leave (ns)", "ctx.job", "asyncio.timeout"], job_rows),
        table(
            ["timers (ns)", "arm and cancel", "reset", "arm all, cancel all", "fire", "bytes each"],
            timer_rows,
        ),
    ]


def run():
    return uvloop.run(measure())
