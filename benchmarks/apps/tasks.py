"""Prints the seconds that it takes to make and run a batch of empty tasks, at the median."""

import asyncio
import time
from statistics import median

import uvloop


async def nothing():
    pass


async def worker(ctx=None):
    times = []
    for _ in range(100):
        began = time.perf_counter()
        tasks = [asyncio.create_task(nothing()) for _ in range(1000)]
        await tasks[-1]
        times.append(time.perf_counter() - began)
    print(median(times))


if __name__ == "__main__":
    uvloop.run(worker())
