"""Workers with nothing to do. One watches for the drain, and the others wait for an item."""

import asyncio

from service import announce


async def cooperative(ctx):
    announce()
    await ctx.wait_stop()


async def plain(ctx):
    announce()
    reader = asyncio.StreamReader()
    while True:
        line = await reader.readline()
        print(line)


async def doubtful(ctx):
    """Every turn sleeps, so its first await could be periodic work and not a wait for an item."""
    announce()
    reader = asyncio.StreamReader()
    while True:
        line = await reader.readline()
        await asyncio.sleep(len(line))
