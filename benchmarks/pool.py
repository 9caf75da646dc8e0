"""Calls through a pool of two, beside the other ways to call into a process from asyncio."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from statistics import median

import aiomultiprocess
import anyio
import pebble
import uvloop

import aproc
from benchmarks.apps.calls import async_identity, identity
from benchmarks.common import comparisons, table

SPAWN = multiprocessing.get_context("spawn")
MAP_ITEMS = 1_000_000
PEER_MAP_ITEMS = 30_000  # one call an item; the rate is what is compared


async def _count(results):
    return sum([1 async for _ in results])


@asynccontextmanager
async def with_aproc():
    async with aproc.Pool(2) as pool:
        yield (
            lambda value: pool.call(identity, value),
            lambda items, size: _count(pool.map(identity, items, chunksize=size)),
        )


@asynccontextmanager
async def with_executor():
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(2, SPAWN) as pool:

        async def mapped(items, size):
            return sum(1 for _ in pool.map(identity, items, chunksize=size))

        yield lambda value: loop.run_in_executor(pool, identity, value), mapped


@asynccontextmanager
async def with_pebble():
    with pebble.ProcessPool(2, context=SPAWN) as pool:

        async def mapped(items, size):
            return sum(1 for _ in pool.map(identity, items, chunksize=size).result())

        yield lambda value: asyncio.wrap_future(pool.schedule(identity, [value])), mapped


@asynccontextmanager
async def with_aiomultiprocess():
    async with aiomultiprocess.Pool(2) as pool:

        async def mapped(items, size):
            return len(await pool.map(async_identity, items)) if size == 1 else None

        yield lambda value: pool.apply(async_identity, (value,)), mapped


@asynccontextmanager
async def with_anyio():
    limiter = anyio.CapacityLimiter(2)
    yield lambda value: anyio.to_process.run_sync(identity, value, limiter=limiter), None


POOLS = {
    "aproc": with_aproc,
    "ProcessPoolExecutor": with_executor,
    "pebble": with_pebble,
    "aiomultiprocess": with_aiomultiprocess,
    "anyio.to_process": with_anyio,
}
# a title, and whether more is better
MEASURES = [
    ("calls a second, 100 in flight", True),
    ("round trip (µs)", False),
    ("1 MB there and back (ms)", False),
    ("100 MB there and back (ms)", False),
    ("map, items a second", True),
    ("map in chunks of 1,000, items a second", True),
]


async def in_flight(call, seconds=2):
    async def keep_calling():
        count = 0
        while time.perf_counter() < began + seconds:
            await call(count)
            count += 1
        return count

    began = time.perf_counter()
    return sum(await asyncio.gather(*(keep_calling() for _ in range(100)))) / (
        time.perf_counter() - began
    )


async def round_trip(call, value, seconds=1.5):
    times, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(times) < 3:
        await call(value)
        times.append(time.perf_counter() - began)
    return median(times)


async def map_rate(mapped, items, size):
    began = time.perf_counter()
    count = mapped and await mapped(range(items), size)
    return count and count / (time.perf_counter() - began)


async def measure(name):
    async with POOLS[name]() as (call, mapped):
        await in_flight(call, 1)
        return [
            await in_flight(call),
            await round_trip(call, 1) * 1e6,
            await round_trip(call, b"x" * 10**6) * 1e3,
            await round_trip(call, b"x" * 10**8) * 1e3,
            await map_rate(mapped, MAP_ITEMS if name == "aproc" else PEER_MAP_ITEMS, 1),
            await map_rate(mapped, MAP_ITEMS, 1000),
        ]


def run():
    found = {name: uvloop.run(measure(name)) for name in POOLS}
    checks = []
    for column, (title, more_is_better) in enumerate(MEASURES):
        ours, sign = found["aproc"][column], 1 if more_is_better else -1
        leads = {
            n: (ours / row[column]) ** sign
            for n, row in found.items()
            if n != "aproc" and row[column]
        }
        best = min(leads, key=leads.get)
        checks.append((f"{title}: lead over {best}", leads[best]))
    yield comparisons(*checks)
    yield table(
        ["", *(title for title, *_ in MEASURES)], [[name, *row] for name, row in found.items()]
    )
