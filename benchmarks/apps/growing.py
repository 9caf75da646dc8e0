"""The workers of the growth suite. BENCH_SIZE is how much of something each has."""

import asyncio
import os


async def idle(ctx):
    ctx.ready()
    await ctx.wait_stop()


async def _consume(queue):
    while True:
        item = await queue.get()
        print(item)


async def loops(ctx):
    from service import announce

    async with asyncio.TaskGroup() as group:
        for _ in range(int(os.environ["BENCH_SIZE"])):
            group.create_task(_consume(asyncio.Queue()))
        announce()
