"""Two workers with nothing to do: one watches for the drain, and one waits for an item."""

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
        await asyncio.sleep(len(line))
