"""APScheduler, whose shutdown cancels the jobs that are running."""

import pytest

APP = """
    from contextlib import asynccontextmanager
    from apscheduler.schedulers.asyncio import AsyncIOScheduler
    from starlette.applications import Starlette

    async def tick():
        note("began")
        await asyncio.sleep(0.5)
        note("finished")

    @asynccontextmanager
    async def lifespan(app):
        scheduler = AsyncIOScheduler()
        scheduler.add_job(tick, "interval", seconds=0.1, max_instances=100)
        scheduler.start()
        try:
            yield
        finally:
            scheduler.shutdown()

    async def worker(ctx):
        async with lifespan(None):
            await asyncio.Event().wait()

    app = Starlette(lifespan=lifespan)
"""


@pytest.mark.parametrize(
    "words", [["app:worker"], ["app:app", "--asgi", "-b", 0]], ids=lambda w: w[0]
)
def test_jobs_that_overlap_finish_in_a_stop(lab, words):
    lab.app(APP)
    master = lab.run(*words, "-n", 1)
    lab.noted("finished")
    assert master.stop() == 0
    assert len(lab.notes("began")) == len(lab.notes("finished"))
