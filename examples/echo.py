"""A TCP echo server. Try `aproc reload` while a client is connected.

aproc run examples/echo.py:worker --bind 7000
"""


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()


async def worker(ctx):
    await ctx.serve(echo)
