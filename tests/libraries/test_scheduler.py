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
        scheduler.add_job(tick, "interval", seconds={every}, max_instances={at_once})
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
    ("words", "every", "at_once"),
    [(["app:worker"], 0.1, 100), (["app:app", "--asgi", "-b", 0], 2, 1)],
    ids=["overlapping in a worker", "in a lifespan"],
)
def test_its_jobs_finish_in_a_stop(lab, words, every, at_once):
    lab.app(APP.format(every=every, at_once=at_once))
    master = lab.run(*words, "-n", 1)
    lab.noted("began", 2)
    assert master.stop() == 0
    assert len(lab.notes("began")) == len(lab.notes("finished"))
