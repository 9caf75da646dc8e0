"""Both queues, on a real Redis."""

import asyncio
import random
import signal
import sys
import time
from collections import Counter

import psutil
import pytest
from lab import eventually, kill, until
from redis.asyncio import Redis

import aproc
from aproc.testing import run_worker

KINDS = pytest.mark.parametrize("kind", ["Stream", "ListQueue"])

APP = """
queue = aproc.redis.{kind}(os.environ["REDIS_URL"], "jobs", max_attempts=2, retry_delay=0.05)
queue.retention = 0
done = os.open("done", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

async def handle(item):
    body = item.data[b"n"] if isinstance(item.data, dict) else item.data
    {step}
    os.write(done, body + b"\\n")

async def worker(ctx):
    await queue.consume(ctx, handle, concurrency=20, timeout=100)
"""


def fill(server, kind, values):
    with server.client.pipeline(transaction=False) as pipe:
        for value in values:
            pipe.xadd("jobs", {"n": value}) if kind == "Stream" else pipe.lpush("jobs", value)
        pipe.execute()


def done(lab):
    path = lab.dir / "done"
    return Counter(path.read_text().split() if path.exists() else ())


def leftovers(server):
    sizes = {b"stream": server.client.xlen, b"list": server.client.llen}
    keys = [key for key in server.client.scan_iter() if not key.endswith((b":serial", b":steady"))]
    return [key for key in keys if sizes.get(server.client.type(key), len)(key)]


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("violent", [False, True], ids=["exactly-once", "at-least-once"])
def test_20000_items_through_stops_recycling_and_kills(lab, redis_server, kind, violent):
    lab.app(APP.format(kind=kind, step="await asyncio.sleep(0.02)"))
    fill(redis_server, kind, range(20_000))
    chance = random.Random(3)
    for turn in range(6):
        master = lab.run("app:worker", "-n", 3, "--max-jobs", 300, "--max-backoff", 0)
        until(lambda: len(done(lab)) >= 2000 * (turn + 1))
        if violent:
            kill(chance.choice(until(master.pids)))
        if violent and turn % 2:
            for pid in (*master.templates()[: turn % 4 - 1], master.pid):
                kill(pid)
            master.wait()
        else:
            assert master.stop() == 0 or violent
    master = lab.run("app:worker", "-n", 3)
    until(lambda: len(done(lab)) == 20_000, 90)
    until(lambda: len(leftovers(redis_server)) == 1)  # the live consumers
    until(lambda: redis_server.client.zcard("aproc:{jobs}:workers:alive") == 3)
    assert master.stop() == 0
    assert violent or set(done(lab).values()) == {1}
    assert not leftovers(redis_server)
    if kind == "Stream":
        names = [each["name"] for each in redis_server.client.xinfo_consumers("jobs", "workers")]
        assert set(names) <= {b"aproc:waiting"}


def test_an_item_that_succeeds_alone_leaves_no_trace(lab, redis_server):
    lab.app(APP.format(kind="ListQueue", step="item.attempt > 2 or os.kill(os.getpid(), 9)"))
    fill(redis_server, "ListQueue", ["x"])
    lab.run("app:worker", "-n", 1, "--max-backoff", 0)
    until(lambda: done(lab))
    until(lambda: leftovers(redis_server) == [b"aproc:{jobs}:workers:alive"], 15)


@KINDS
def test_an_item_that_kills_its_worker_is_buried_and_no_other_is_blamed(lab, redis_server, kind):
    step = """await asyncio.sleep(0.05 if body == b"poison" else 0.3)
    if body == b"poison":
        note("poisoned")
        os.kill(os.getpid(), 9)"""
    lab.app(APP.format(kind=kind, step=step))
    fill(redis_server, kind, [*range(3), "poison", *range(3, 6)])
    lab.start("run", "app:worker", "-n", 2, "--max-backoff", 0)
    client = redis_server.client
    until(lambda: client.exists("jobs:dead") and len(done(lab)) == 6, 90)
    if kind == "Stream":
        ((_, fields),) = client.xrange("jobs:dead")
        assert fields[b"n"] == b"poison" and b"died" in fields[b"aproc:error"]
    else:
        assert client.lrange("jobs:dead", 0, -1) == [b"poison"]
    assert len(lab.notes("poisoned")) == 5


@KINDS
def test_a_blocked_but_live_worker_keeps_its_item(lab, redis_server, kind):
    lab.app(APP.format(kind=kind, step="note('taken'); time.sleep(7)"))
    master = lab.run("app:worker", "-n", 2)
    fill(redis_server, kind, ["slow"])
    until(lambda: done(lab))
    assert master.stop() == 0
    assert len(lab.notes("taken")) == 1


@KINDS
def test_redis_going_away_loses_nothing_and_spins_nothing(lab, redis_server, kind):
    lab.app(APP.format(kind=kind, step="await asyncio.sleep(0.05)"))
    fill(redis_server, kind, range(2000))
    master = lab.run("app:worker", "-n", 2)
    workers = [psutil.Process(pid) for pid in master.pids()]
    until(lambda: done(lab))
    redis_server.stop(save=True)
    until(lambda: master.log.count("waiting for Redis") == 2)
    used, since = sum(sum(w.cpu_times()[:2]) for w in workers), master.status()["uptime"]
    until(lambda: master.status()["uptime"] > since + 4)
    assert sum(sum(w.cpu_times()[:2]) for w in workers) - used < 1
    redis_server.start()
    until(lambda: len(done(lab)) == 2000)
    assert master.pids() == [worker.pid for worker in workers]
    assert master.stop() == 0
    assert set(done(lab).values()) == {1}


def test_a_redis_that_stops_answering_is_waited_for(lab, redis_server):
    lab.app(APP.format(kind="Stream", step="await asyncio.sleep(0.05)"))
    fill(redis_server, "Stream", range(600))
    url = f"{redis_server.url}?socket_timeout=2"
    master = lab.run("app:worker", "-n", 1, env={"REDIS_URL": url})
    until(lambda: done(lab))
    lab.freeze(redis_server.process.pid)
    try:
        until(lambda: "waiting for Redis" in master.log)
    finally:
        lab.thaw(redis_server.process.pid)
    until(lambda: len(done(lab)) == 600)
    assert master.stop() == 0 and set(done(lab).values()) == {1}


async def test_a_blocked_loop_that_outlasts_the_socket_timeout_repeats_nothing(redis_server):
    attempts = []

    async def handle(item):
        await asyncio.sleep(0)  # so that the next fetch is under way
        time.sleep(1.2 * (not attempts))
        attempts.append(item.attempt)

    fill(redis_server, "ListQueue", ["a"])
    async with Redis.from_url(redis_server.url, socket_timeout=1) as client:
        queue = aproc.redis.ListQueue(client, "jobs")
        async with run_worker(lambda ctx: queue.consume(ctx, handle, concurrency=2)):
            await eventually(
                lambda: attempts and not redis_server.client.exists(queue.prefix + "items")
            )
    assert attempts == [1]


@KINDS
async def test_the_client_is_left_as_it_was_and_a_key_of_another_type_is_named(redis_server, kind):
    async with Redis.from_url(redis_server.url, socket_timeout=7) as client:
        queue = getattr(aproc.redis, kind)(client, "jobs")
        async with run_worker(lambda ctx: queue.consume(ctx, asyncio.sleep)):
            pass
        pool = client.connection_pool
        assert {connection.socket_timeout for connection in pool._available_connections} == {7}
        assert not pool._in_use_connections
        await client.set("jobs", "text")
        with pytest.raises(aproc.AprocError, match=f"jobs does not hold a {kind}"):
            await queue.backlog()


def test_a_vanished_hosts_items_are_reclaimed_after_dead_after(lab, redis_server):
    source = APP.format(kind="Stream", step="note('taken'); await wait_for_flag('go')")
    lab.app(source.replace("retry_delay=0.05", "dead_after=4"))
    lab.run("app:worker", "-n", 2)
    fill(redis_server, "Stream", ["x"])
    kill(lab.noted("taken")[0].pid, signal.SIGSTOP)
    lab.flag("go")
    assert until(lambda: done(lab)) == {"x": 1}


def test_with_redis_down_the_start_fails_without_the_password(lab):
    lab.app(APP.format(kind="Stream", step="pass"))
    url = f"unix://user:secret@{lab.dir}/none.sock"
    result = lab.aproc("run", "app:worker", "-n", 1, env={"REDIS_URL": url})
    assert result.returncode == 1
    assert "none.sock" in result.stderr and "secret" not in result.stderr


async def _drained(queue):
    async with asyncio.timeout(30):
        while await queue.backlog():
            await asyncio.sleep(0.01)


@KINDS
@pytest.mark.parametrize("protocol", [2, 3])
async def test_failures_are_retried_after_a_delay_and_then_buried(redis_server, kind, protocol):
    async with Redis.from_url(redis_server.url, decode_responses=True, protocol=protocol) as client:
        queue = getattr(aproc.redis, kind)(client, "jobs", max_attempts=3, retry_delay=0.2)
        for value in ("bad", "flaky", b"\xff not text"):
            await queue.put({"n": value} if kind == "Stream" else value)
        assert await queue.backlog() == 3
        tries = {"bad": [], "flaky": []}

        async def handle(item):
            body = item.data["n"] if kind == "Stream" else item.data
            tries[body].append((item.attempt, asyncio.get_running_loop().time()))
            if (body, item.attempt) != ("flaky", 2):
                raise OSError

        async with run_worker(lambda ctx: queue.consume(ctx, handle, concurrency=2)):
            await _drained(queue)
        assert [[attempt for attempt, _ in each] for each in tries.values()] == [[1, 2, 3], [1, 2]]
        assert tries["bad"][2][1] - tries["bad"][0][1] >= 0.44
        assert await (client.xlen if kind == "Stream" else client.llen)("jobs:dead") == 2


async def test_a_stream_is_trimmed_only_as_far_as_its_slowest_group(redis_server):
    async with Redis.from_url(redis_server.url) as client:
        await client.xgroup_create("jobs", "slow", "0", mkstream=True)
        fill(redis_server, "Stream", range(10))
        seen = []

        async def consume_all(group):
            queue = aproc.redis.Stream(client, "jobs", group=group, retention=0)
            async with run_worker(
                lambda ctx: queue.consume(ctx, lambda i: asyncio.sleep(0, seen.append(i)))
            ):
                await _drained(queue)

        await consume_all("quick")
        assert await client.xlen("jobs") == 10
        await consume_all("slow")
        assert await client.xlen("jobs") == 0 and len(seen) == 20


@KINDS
async def test_items_whose_reply_was_lost_come_round_again(redis_server, kind, monkeypatch):
    async with Redis.from_url(redis_server.url) as client:
        queue = getattr(aproc.redis, kind)(client, "jobs")
        fill(redis_server, kind, ["x"])
        real, really_read, lost, seen = queue._step, queue._read_directly, [], []

        async def lossy(consumer, step, *args):
            reply = await real(consumer, step, *args)
            if step == "take" and len(reply) > 2 and not lost:
                lost.append(reply.pop())
                reply[0] = b"0-0"
            return reply

        async def lossy_read(consumer, count):
            entries = await really_read(consumer, count)
            if entries and not lost:
                lost.append(entries.pop())
            return entries

        monkeypatch.setattr(queue, "_step", lossy)
        monkeypatch.setattr(queue, "_read_directly", lossy_read)
        async with run_worker(
            lambda ctx: queue.consume(ctx, lambda i: asyncio.sleep(0, seen.append(i)))
        ):
            await _drained(queue)
        assert len(lost) == len(seen) == 1


@KINDS
def test_a_backlog_that_has_filled_redis_is_consumed(lab, redis_server, kind):
    lab.app(APP.format(kind=kind, step="pass"))
    fill(redis_server, kind, range(500))
    redis_server.client.config_set("maxmemory", 1)
    master = lab.run("app:worker", "-n", 1)
    until(lambda: len(done(lab)) == 500)
    assert master.stop() == 0 and not leftovers(redis_server)


def test_workers_that_are_recycled_young_still_take_over_a_dead_ones_items(lab, redis_server):
    step = "body == b'0' and item.attempt == 1 and os._exit(9); await asyncio.sleep(0.05)"
    lab.app(APP.format(kind="Stream", step=step))
    fill(redis_server, "Stream", range(50_000))
    lab.run("app:worker", "-n", 1, "--max-jobs", 100)
    until(lambda: "0" in done(lab))


def test_the_log_says_once_that_an_untrimmed_stream_is_large(lab, redis_server):
    lab.app("""
        queue = aproc.redis.Stream(os.environ["REDIS_URL"], "history")
        async def handle(item): note("item")
        async def worker(ctx): await queue.consume(ctx, handle)
    """)
    client = redis_server.client
    client.eval("for n = 1, 100000 do redis.call('XADD', KEYS[1], '*', 'n', n) end", 1, "history")
    client.xgroup_create("history", "workers")
    master = lab.run("app:worker", "-n", 1)
    until(lambda: "retention" in master.log)
    client.xadd("history", {"n": 0})
    lab.noted("item")
    assert master.stop() == 0 and master.log.count("retention") == 1
    assert client.xlen("history") == 100_001


@KINDS
@pytest.mark.parametrize("by_url", [True, False])
async def test_plain_handlers_can_put_from_their_threads(redis_server, kind, by_url):
    client = redis_server.url if by_url else Redis.from_url(redis_server.url)
    queue, seen = getattr(aproc.redis, kind)(client, "jobs"), []
    fill(redis_server, kind, range(50))

    def handle(item):
        seen.append(n := int(item.data[b"n"] if kind == "Stream" else item.data))
        if n < 50:
            asyncio.run(queue.put({"n": n + 50} if kind == "Stream" else str(n + 50)))

    async with run_worker(lambda ctx: queue.consume(ctx, handle, concurrency=4)):
        await eventually(lambda: len(seen) >= 100)
    await queue.client.aclose()
    assert sorted(seen) == list(range(100))
    await eventually(lambda: redis_server.client.info()["connected_clients"] <= 2)


def test_a_connection_that_django_has_lost_fails_one_item_and_not_the_rest(lab):
    lab.app("""
        from django.conf import settings
        from django.db import connection
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}})
        def handle(item):
            connection.cursor().execute("SELECT 1")
            note("done", item=item)
            if item == 0:
                connection.connection.close()
        async def items():
            for item in range(5):
                yield item
        async def worker(ctx):
            await ctx.consume(items(), handle)
    """)
    assert lab.aproc("run", "app:worker", "-n", 1).returncode == 0
    assert [note.item for note in lab.notes("done")] == [0, 2, 3, 4]


def test_sync_code_can_put_again_and_again_in_silence(lab, redis_server):
    lab.app("""
        from asgiref.sync import async_to_sync
        queue = aproc.redis.ListQueue(os.environ["REDIS_URL"], "jobs")
        for _ in range(50):
            asyncio.run(queue.put("a"))
            async_to_sync(queue.put)("b")
    """)
    assert lab.execute([sys.executable, "app.py"]).stderr == ""
    assert redis_server.client.llen("jobs") == 100
