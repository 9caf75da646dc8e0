"""A periodic timer. It keeps to its grid, never overlaps itself, and stops at a drain.

aproc run examples/ticker.py:worker -n 1
"""

import asyncio
import itertools


async def worker(ctx):
    ticks = itertools.count(1)

    async def tick():
        await asyncio.sleep(0.1)  # a stop lets this finish
        ctx.log.info("tick %d", next(ticks))

    ctx.timers.every(0.5, tick)
    await ctx.wait_stop()
