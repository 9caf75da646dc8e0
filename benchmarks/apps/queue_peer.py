"""`queue_peer.py LIBRARY fill|work`: no-op jobs through each queue library.

Each library has an interpreter of its own, since they need different versions of redis-py. Jobs are
acknowledged, and no result is kept. A worker logs the time of every hundredth job.
"""

import asyncio
import itertools
import os
import sys
import time

import uvloop

PORT, JOBS = int(os.environ["BENCH_PORT"]), int(os.environ["BENCH_JOBS"])
CONCURRENCY = int(os.environ["BENCH_CONCURRENCY"])
PAYLOAD = "x" * int(os.environ["BENCH_BYTES"])
ARGS = {"data": PAYLOAD} if PAYLOAD else {}
URL = f"redis://127.0.0.1:{PORT}"
done = itertools.count(1)
progress = os.open(os.environ["BENCH_DIR"] + "/progress", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def noop(_=None, data=None):
    if next(done) % 100 == 0:
        os.write(progress, b"%f\n" % time.monotonic())


async def fill(put):
    for _ in range(JOBS // 20):
        await asyncio.gather(*(put() for _ in range(20)))


async def aproc(ctx):
    from aproc.redis import Stream

    queue = Stream(URL, "jobs")
    if ctx == "fill":
        return await fill(lambda: queue.put({"task": "noop", **ARGS}))
    await queue.consume(ctx, noop, concurrency=CONCURRENCY, timeout=60)


async def arq(mode):
    from arq.connections import RedisSettings, create_pool
    from arq.worker import Worker

    pool = await create_pool(RedisSettings("127.0.0.1", PORT))
    if mode == "fill":
        return await fill(lambda: pool.enqueue_job("noop", **ARGS))
    options = {"keep_result": 0, "poll_delay": 0.001, "handle_signals": False}
    await Worker([noop], redis_pool=pool, max_jobs=CONCURRENCY, **options).async_run()


async def saq(mode):
    from saq import Queue, Worker

    queue = Queue.from_url(URL)
    if mode == "fill":
        return await fill(lambda: queue.enqueue("noop", ttl=-1, **ARGS))
    await Worker(queue, functions=[noop], concurrency=CONCURRENCY).start()


async def taskiq(mode):
    from taskiq.receiver import Receiver
    from taskiq_redis import RedisStreamBroker

    broker = RedisStreamBroker(URL, consumer_id="0", max_connection_pool_size=4 * CONCURRENCY + 20)
    task = broker.register_task(noop, "noop")
    await broker.startup()
    if mode == "fill":
        return await fill(lambda: task.kiq(**ARGS))
    await Receiver(broker, max_async_tasks=CONCURRENCY, run_startup=False).listen(asyncio.Event())


if __name__ == "__main__":
    uvloop.run(globals()[sys.argv[1]](sys.argv[2]))
