"""The smallest worker.

aproc run examples/hello.py:worker -n 4
"""


async def worker(ctx):
    ctx.log.info("hello from slot %d; Ctrl+C stops us all", ctx.index)
    await ctx.wait_stop()
    ctx.log.info("goodbye")
