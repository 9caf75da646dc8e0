"""Queues and leases through a failover, an outage, an upgrade and awkward items."""

import asyncio
import gc
import sys
import time
from collections import Counter

import pytest
from lab import ROOT, eventually, fixed_port, get, until
from redis.asyncio import BlockingConnectionPool, Redis
from redis_setups import SentinelSetup

import aproc
from aproc.testing import run_worker

pytestmark = pytest.mark.slow

KINDS = pytest.mark.parametrize("kind", ["Stream", "ListQueue"])
APP = """
    queue = getattr(aproc.redis, os.environ.get("KIND", "ListQueue"))(
        os.environ["REDIS_URL"], "jobs", max_attempts=3, retry_delay=float(os.environ.get("DELAY", 0.05))
    )
    def body(item):
        return (item.data[b"n"] if isinstance(item.data, dict) else item.data).decode()
    async def handle(item):
        note("tried", body=body(item))
        if body(item) == "bad" or (body(item) == "flaky" and not flag("mended")):
            raise OSError("down")
        if body(item) == "held" and not flag("mended"):
            await asyncio.Future()
        note("done", body=body(item))
    async def worker(ctx):
        await queue.consume(ctx, handle, concurrency=8)
"""


def push(client, kind, *values):
    for value in values:
        client.xadd("jobs", {"n": value}) if kind == "Stream" else client.lpush("jobs", value)


def bodies(lab, kind="done"):
    return Counter(note.body for note in lab.notes(kind))


@pytest.fixture
def cluster(lab, needs):
    needs("redis-server")
    with SentinelSetup(lab, down_after=1.5) as cluster:
        lab.env["REDIS_URL"] = cluster.url
        yield cluster


@KINDS
def test_consumers_and_a_lease_follow_sentinel(lab, cluster, kind):
    old, new = cluster.primary.client, cluster.replica.client
    lab.app(APP)
    lock = ("--singleton", "--lock", lab.env["REDIS_URL"], "--lock-name", "one", "--lock-ttl", 60)
    master = lab.run("app:worker", *lock, "--env", f"KIND={kind}")
    (worker,) = master.pids()
    push(old, kind, "before")
    until(lambda: bodies(lab) and old.wait(1, 1000))
    cluster.crash(cluster.primary)
    until(lambda: "waiting for Redis" in (master.group()["trouble"] or ""))
    assert master.ask("health").returncode == 1
    # Sentinel is asked, since it drops the replica's clients as it promotes it.
    watcher = cluster.sentinel.client
    until(lambda: watcher.sentinel_master("main")["port"] == cluster.replica.port, 90)
    push(new, kind, "after")
    until(lambda: "after" in bodies(lab) and master.group()["ready"])
    new.pexpire("aproc:{one}:lease", 20_000)
    until(lambda: new.pttl("aproc:{one}:lease") > 50_000)
    assert master.pids() == [worker] and master.stop() == 0


def test_a_demoted_primary_is_left_for_whatever_is_at_its_address(lab, redis_server):
    lab.app(APP)
    link = lab.dir / "primary.sock"
    link.symlink_to(redis_server.path)
    (lab.dir / "heir").mkdir()
    (heir := type(redis_server)(lab.dir / "heir")).start()
    try:
        url = f"unix://{link}"
        master = lab.run("app:worker", "-n", 1, env={"REDIS_URL": url})
        redis_server.client.replicaof("127.0.0.1", fixed_port())
        until(lambda: "not ready: waiting for Redis" in master.ask("status").stdout)
        link.unlink()
        link.symlink_to(heir.path)
        push(heir.client, "ListQueue", "after")
        until(lambda: "after" in bodies(lab) and master.group()["ready"])
        assert master.stop() == 0
    finally:
        heir.stop()


def test_a_lease_is_kept_at_maxmemory(lab, redis_server):
    lab.app()
    lock = ("--lock", redis_server.url, "--lock-name", "one", "--lock-ttl", 4)
    master = lab.run("app:idle", "--singleton", *lock)
    redis_server.client.config_set("maxmemory", 1)
    time.sleep(3)
    assert len(lab.notes("start")) == len(master.pids()) == 1 and "renewed" not in master.log


@KINDS
@pytest.mark.parametrize("release", ["release_0_1", "release_0_2"])
def test_what_a_release_stored_opens_whole_and_both_share_a_queue(
    lab, redis_server, request, release, kind
):
    old_code = request.getfixturevalue(release)
    lab.app(APP)
    client, words = redis_server.client, ("run", "app:worker", "-n", 1, "--env", f"KIND={kind}")

    def start_old(*more):
        command = [sys.executable, "-m", "aproc", *words, "--name", "old", *more]
        env = {"PYTHONPATH": str(old_code)}
        return lab.spawn(command, env=env, address=("--name", "old")).up()

    old = start_old()
    push(client, kind, "bad")
    until(lambda: client.exists("jobs:dead"))
    assert old.stop() == 0
    old = start_old("--env", "DELAY=4")
    push(client, kind, "flaky", "held")
    until(lambda: len(bodies(lab, "tried")) == 3 and client.zcard("aproc:{jobs}:workers:retry"))
    assert old.ask("stop", "--force").returncode
    lab.flag("mended")
    push(client, kind, "new")
    new, old = lab.run(*words[1:], "--name", "new"), start_old()
    push(client, kind, *range(2000))
    until(lambda: len(bodies(lab)) == 2003)
    assert set(bodies(lab).values()) == {1} and len({n.pid for n in lab.notes("done")}) == 2
    assert new.stop() == old.stop() == 0

    async def dead():
        async with Redis.from_url(redis_server.url) as own:
            return await getattr(aproc.redis, kind)(own, "jobs").dead()

    assert [each.data for each in asyncio.run(dead())] in ([b"bad"], [{b"n": b"bad"}])


def test_dead_letters_show_in_status_metrics_and_an_alert_without_a_flood(lab, redis_server):
    lab.app(
        APP
        + "\n    async def backlog(): return 0\n    def page(alert): note('page', text=str(alert))"
    )
    alert = ("--backlog-probe", "app:backlog", "--alert", "above=9,call=app:page")
    master = lab.run("app:worker", "-n", 1, "--metrics", port := fixed_port(), *alert)
    push(redis_server.client, "ListQueue", *["bad"] * 100, "good")
    until(lambda: master.group()["dead"] == 100)
    assert "went to the dead letters" in lab.noted("page")[0].text
    metrics, status = get(port, "/metrics")[1], master.ask("status").stdout
    assert 'aproc_jobs_dead_total{group="worker"} 100.0' in metrics
    assert 'aproc_job_duration_seconds_bucket{group="worker",le="+Inf"} 301.0' in metrics
    assert "100 dead" in status and "p99 <" in status
    assert master.log.count("Traceback") == master.log.count("failed for good") == 1


@pytest.mark.parametrize("shape", ["exiting", "plain", "stuck_plain", "stuck_to_thread"])
def test_any_handler_harms_only_its_own_item(lab, redis_server, shape):
    lab.app(APP + """
    def send(item, pause=0):
        time.sleep(pause) if body(item) == "bad" else note("done", body=body(item))
    async def leave(item):
        sys.exit() if body(item) == "bad" else send(item)
    async def exiting(ctx):
        await queue.consume(ctx, leave)
    async def plain(ctx):
        await queue.consume(ctx, send, concurrency=4)
    async def stuck_plain(ctx):
        await queue.consume(ctx, lambda item: send(item, 3600), concurrency=4, timeout=1)
    async def stuck_to_thread(ctx):
        async def handle(item):
            await asyncio.to_thread(send, item, 3600)
        await queue.consume(ctx, handle, concurrency=4, timeout=1)
    """)  # fmt: skip
    push(redis_server.client, "ListQueue", *["bad"] * 4, *range(20))
    master = lab.run(f"app:{shape}", "-n", 1)
    until(lambda: len(bodies(lab)) == 20)
    if "stuck" in shape:
        until(lambda: "stopped (a thread has outlived its job)" in master.log)
        assert "in send" in master.log
    assert master.stop() == 0 and set(bodies(lab).values()) == {1}


def test_an_item_that_kills_its_worker_does_not_hold_the_others_up(lab, redis_server):
    lab.app(APP + """
    async def slow(item):
        await asyncio.sleep(0.3)
        os._exit(1) if body(item) == "poison" else note("done", body=body(item))
    async def busy(ctx):
        await queue.consume(ctx, slow, concurrency=200)
    """)  # fmt: skip
    redis_server.client.lpush("jobs", *range(100), "poison", *range(100, 3000))
    lab.run("app:busy", "-n", 2, "--max-backoff", 0)
    until(lambda: len(bodies(lab)) == 3000 and redis_server.client.llen("jobs:dead"), 100)
    assert redis_server.client.lrange("jobs:dead", 0, -1) == [b"poison"]


@pytest.fixture
async def client(redis_server):
    async with Redis.from_url(redis_server.url, decode_responses=True) as client:
        yield client


async def work_off(queue, handle):
    async with run_worker(lambda ctx: queue.consume(ctx, handle)), asyncio.timeout(40):
        while await queue.backlog():
            await asyncio.sleep(0.01)


@KINDS
async def test_retry_reject_and_replay(client, kind):
    queue, tries = getattr(aproc.redis, kind)(client, "jobs", max_attempts=1), Counter()
    for value in ("later", "never"):
        await queue.put({"n": value} if kind == "Stream" else value)

    async def handle(item):
        tries[body := item.data["n"] if kind == "Stream" else item.data] += 1
        if body == "later" and tries[body] < 3:
            assert await queue.oldest_age() < 60
            raise aproc.Retry(after="50ms")
        if body == "never" and tries[body] < 3:
            raise aproc.Reject("no such device")

    for _ in range(2):
        await work_off(queue, handle)
        (letter,) = await queue.dead()
        assert "never" in str(letter.data) and (kind != "Stream" or "no such" in letter.error)
        assert await queue.replay() == 1
    await work_off(queue, handle)
    assert tries == {"later": 3, "never": 3} and not await queue.dead()
    assert await queue.oldest_age() == 0
    if kind == "Stream":
        assert await client.xlen("jobs") == 2, "another group would see a replay"


async def test_no_entry_is_trimmed_that_someone_may_want(client):
    async def nothing(item):
        pass

    await client.xadd("jobs", {"n": "history"}, id="1-0")
    await work_off(queue := aproc.redis.Stream(client, "jobs"), nothing)
    assert await client.xlen("jobs") == 1
    recent = await aproc.redis.Stream(client, "jobs").put({"n": "recent"})
    await asyncio.sleep(0.05)
    assert 0.04 < await queue.oldest_age() < 60
    await work_off(queue, nothing)
    assert [id for id, _ in await client.xrange("jobs")] == [recent]


async def test_a_huge_item_is_buried_and_a_wrong_dead_letter_key_loses_nothing(client, caplog):
    queue = aproc.redis.Stream(client, "jobs", max_attempts=1, retry_delay=0.05)
    await queue.put(fields := {str(n): "x" for n in range(4500)})
    await client.set("jobs:dead", "in the way")

    async def handle(item):
        if item.attempt == 3:
            await client.delete("jobs:dead")
        raise OSError

    await work_off(queue, handle)
    assert [each.data for each in await queue.dead()] == [fields] and "WRONGTYPE" in caplog.text


@KINDS
async def test_only_the_consumer_that_takes_an_item_downloads_it(client, kind):
    queue, taken = getattr(aproc.redis, kind)(client, "jobs"), []

    async def handle(item):
        taken.append(item)

    async def worker(ctx):
        await asyncio.gather(*(queue.consume(ctx, handle) for _ in range(10)))

    async with run_worker(worker):
        await queue.put({"n": "x" * 5_000_000} if kind == "Stream" else "x" * 5_000_000)
        await eventually(lambda: taken)
    assert (await client.info())["total_net_output_bytes"] < 7_000_000


async def test_a_client_that_could_not_work_is_refused_at_the_start(client, redis_server):
    await client.execute_command(
        "ACL", "SETUSER", "mute", "on", ">pw", "~*", "+@all", "resetchannels"
    )
    mute = Redis.from_url(redis_server.url, username="mute", password="pw")
    small = Redis(
        connection_pool=BlockingConnectionPool.from_url(redis_server.url, max_connections=2)
    )
    for each, why in ((mute, "channel"), (small, "at least 3")):
        with pytest.raises(aproc.AprocError, match=why):
            await work_off(aproc.redis.ListQueue(each, "jobs"), print)
        await each.aclose()


@pytest.mark.filterwarnings("ignore")
def test_a_module_level_queue_serves_one_test_after_another(redis_server):
    queue, seen = aproc.redis.ListQueue(redis_server.url, "jobs"), []

    async def one_test(last):
        await queue.put("x")
        await work_off(queue, seen.append)
        await queue.client.aclose() if last else None

    asyncio.run(one_test(False))
    asyncio.run(one_test(True))
    gc.collect()  # here, since pytest keeps a socket whose finalizer fails until this phase ends
    assert len(seen) == 2


async def test_the_recipe_for_a_producer_that_is_not_async(lab, client):
    recipe = (ROOT / "docs/brokers.md").read_text().split("```python")[-1].partition("```")[0]
    assert lab.execute([sys.executable, "-c", "import os" + recipe]).returncode == 0
    seen = []
    await work_off(aproc.redis.Stream(client, "push"), seen.append)
    await work_off(aproc.redis.ListQueue(client, "mail"), seen.append)
    assert [item.data for item in seen] == [{"device": "42"}, "42"]
