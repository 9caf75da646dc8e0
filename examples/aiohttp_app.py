"""aiohttp's own server on the master's sockets.

aproc run examples/aiohttp_app.py:worker --bind 8000
"""

import asyncio

from aiohttp import web

LINGER = 1.0


async def worker(ctx):
    async def index(request):
        return web.Response(text=f"hello from slot {ctx.index}, generation {ctx.generation}\n")

    @web.middleware
    async def as_job(request, handler):
        async with ctx.job():
            return await handler(request)

    async def close_if_stopping(request, response):
        if ctx.stopping:
            response.headers["Connection"] = "close"
            response.force_close()

    app = web.Application(middlewares=[as_job])
    app.on_response_prepare.append(close_if_stopping)
    app.router.add_get("/", index)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        sites = [web.SockSite(runner, sock) for sock in ctx.sockets]
        for site in sites:
            await site.start()
        ctx.ready()
        await ctx.wait_stop()
        for site in sites:
            await site.stop()
        # cleanup() closes idle connections, even one whose request is on its way.
        await asyncio.sleep(LINGER)
    finally:
        await runner.cleanup()
