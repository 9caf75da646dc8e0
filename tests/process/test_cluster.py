"""Queues and leases on a real Redis Cluster, through a failover and the migration of their slot."""

import asyncio

import pytest
from lab import eventually, spans_overlap, until
from redis.asyncio import RedisCluster
from redis_setups import ClusterSetup

import aproc
from aproc._redis import close
from aproc.testing import run_worker

pytestmark = pytest.mark.slow

APP = """
    queue = getattr(aproc.redis, os.environ["KIND"])(os.environ["REDIS_URL"], "jobs")
    async def handle(item):
        await asyncio.sleep(0.02 if flag("hurry") else 0.3)
        note("done", n=int(item.data[b"n"] if isinstance(item.data, dict) else item.data))
    async def worker(ctx):
        await queue.consume(ctx, handle, concurrency=10)
    async def single(ctx):
        ctx.ready()
        while not await ctx.wait_stop(0.05):
            note("holding")
"""


@pytest.fixture
def cluster(lab, needs):
    needs("redis-server")
    with ClusterSetup(lab, "jobs") as cluster:
        lab.env["REDIS_URL"] = cluster.url
        yield cluster


@pytest.mark.parametrize("kind", ["Stream", "ListQueue"])
def test_no_item_is_lost_and_no_lease_has_two_holders(lab, cluster, kind):
    def done():
        return {note.n for note in lab.notes("done")}

    lab.app(APP)
    lab.env["KIND"] = kind
    for n in range(2000):
        client = cluster.primary.client
        client.xadd("jobs", {"n": n}) if kind == "Stream" else client.lpush("jobs", n)
    consumers = lab.run("app:worker", "-n", 2, "--backlog-probe", "app:queue", "--name", "c")
    lease = "--singleton", "--lock", cluster.url, "--lock-name", "jobs", "--lock-ttl", 6
    hosts = [lab.run("app:single", *lease, env={"APROC_RUN_DIR": str(lab.dir / h)}) for h in "ab"]
    for upheaval in (cluster.fail_over, cluster.migrate):
        upheaval()
        items, turns = len(done()), len(lab.notes("holding"))
        until(lambda: len(done()) > items + 20 and len(lab.notes("holding")) > turns + 3)
    lab.flag("hurry")
    until(lambda: done() == set(range(2000)) and consumers.group()["backlog"] == 0)
    until(lambda: sum(len(host.pids()) for host in hosts) == 1)
    assert [master.stop() for master in (consumers, *hosts)] == [0, 0, 0]
    times = {}
    for note in lab.notes("holding"):
        times.setdefault(note.pid, []).append(note.at)
    assert not spans_overlap((each[0], each[-1]) for each in times.values())


def test_a_client_of_ones_own_serves_any_loop_and_any_name(lab, cluster):
    client = RedisCluster(host="127.0.0.1", port=cluster.primary.port, decode_responses=True)
    queues = [aproc.redis.Stream(client, "plain"), aproc.redis.ListQueue(client, "{mail}:urgent")]

    async def refuse(item):
        raise aproc.Reject("no")

    async def bury_and_purge():
        for queue in queues:
            async with run_worker(lambda ctx: queue.consume(ctx, refuse)) as ctx:
                await eventually(lambda: ctx._internals.queues_with_dead_letters)
            assert [letter.error for letter in await queue.dead()] == ["Reject: no"]
            assert await queue.purge() == 1
            await close(queue._connection.client)

    for queue, item in zip(queues, ({"n": 1}, "value"), strict=True):
        asyncio.run(queue.put(item))
    asyncio.run(bury_and_purge())
    lab.app(APP)
    plain = {"KIND": "Stream", "REDIS_URL": f"redis://127.0.0.1:{cluster.others[0].port}"}
    assert "redis+cluster://" in lab.aproc("run", "app:worker", "-n", 1, env=plain).stderr
