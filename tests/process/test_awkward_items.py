"""Queues with items that kill their worker, are large or are dead, and Redis's own oddities."""

import asyncio
import json
import sys
import time

import pytest
from lab import fixed_port, until
from redis.asyncio import Redis

import aproc
from aproc._redis import close
from aproc.testing import run_worker

KINDS = pytest.mark.parametrize("kind", ["Stream", "ListQueue"])
APP = """
    queue = aproc.redis.ListQueue(os.environ["REDIS_URL"], "jobs")
    async def handle(item):
        await asyncio.sleep(0.01)
        if item.data.startswith(b"poison"):
            os.kill(os.getpid(), 9)
        if item.data.startswith(b"bad") and not flag("mended"):
            raise aproc.Reject(f"it is {item.data.decode()}")
        note("done", body=item.data.decode())
    async def worker(ctx):
        await queue.consume(ctx, handle, concurrency=20)
    def page(alert):
        note("page", firing=alert.firing)
"""


@pytest.fixture
async def client(redis_server):
    async with Redis.from_url(redis_server.url) as client:
        yield client


def item_of(kind, value):
    return {"n": value} if kind == "Stream" else value


async def work_off(queue, handle, **options):
    async with run_worker(lambda ctx: queue.consume(ctx, handle, **options)), asyncio.timeout(60):
        while await queue.backlog():
            await asyncio.sleep(0.05)


@pytest.mark.slow
def test_twenty_items_that_kill_their_worker_are_buried_while_the_others_flow(lab, redis_server):
    lab.app(APP)
    client, sent = redis_server.client, []
    master = lab.run("app:worker", "-n", 2)
    client.lpush("jobs", *(f"poison {n}" for n in range(20)))
    while client.llen("jobs:dead") < 20:
        assert len(sent) < 20 * 150
        sent.append(time.monotonic())
        client.lpush("jobs", sent[-1])
        time.sleep(0.05)
    until(lambda: len({note.body for note in lab.notes("done")}) == len(sent))
    assert all(each.startswith(b"poison") for each in client.lrange("jobs:dead", 0, -1))
    assert "restarting it in" not in master.log


@pytest.mark.slow
def test_an_item_that_kills_its_worker_harms_none_of_the_workers_other_queue(lab, redis_server):
    lab.app("""
        first, second = (aproc.redis.ListQueue(os.environ["REDIS_URL"], name) for name in "ab")
        async def crash(item):
            await asyncio.sleep(0.5)
            os._exit(9)
        async def take_long(item):
            await asyncio.sleep(3)
            note("done")
        async def worker(ctx):
            ctx.ready()
            await asyncio.gather(first.consume(ctx, crash), second.consume(ctx, take_long))
    """)
    lab.run("app:worker", "-n", 1)
    with redis_server.client.pipeline() as pipe:
        pipe.lpush("a", "poison").lpush("b", "healthy").execute()
    until(lambda: redis_server.client.llen("a:dead") and lab.notes("done"), 120)
    assert not redis_server.client.llen("b:dead")


@KINDS
def test_the_wrong_kind_of_queue_fails_the_start(lab, redis_server, kind):
    other = ("XADD", "jobs", "*", "n", 1) if kind == "ListQueue" else ("LPUSH", "jobs", 1)
    redis_server.client.execute_command(*other)
    lab.app(APP.replace("ListQueue", kind))
    result = lab.aproc("run", "app:worker", "-n", 1)
    assert result.returncode and f"does not hold a {kind}" in result.stderr


def test_sync_code_leaves_no_connection_open_whichever_method_it_calls(lab, redis_server):
    lab.app("""
        queue = aproc.redis.ListQueue(os.environ["REDIS_URL"], "jobs")
        for method in (queue.dead, queue.backlog, queue.replay, queue.purge, queue.oldest_age):
            asyncio.run(method())
    """)
    redis_server.client.lpush("jobs:dead", "a")
    result = lab.execute([sys.executable, "-X", "dev", "app.py"])
    assert (result.returncode, result.stderr) == (0, "")


@KINDS
async def test_a_take_is_bounded_by_bytes(client, kind, monkeypatch):
    async def handle(item):
        done.append(item.id)
        if item.attempt == 1 and len(done) % 2:
            raise aproc.Retry(0)

    async def measured(session, *args):
        position, entries = await take(session, *args)
        sizes.append(len(entries))
        return position, entries

    queue, done, sizes = getattr(aproc.redis, kind)(client, "jobs"), [], []
    take = aproc.redis.session.Session._take_entries
    monkeypatch.setattr(aproc.redis.session.Session, "_take_entries", measured)
    for _ in range(30):
        await queue.put(item_of(kind, bytes(3 << 20)))
    await work_off(queue, handle, concurrency=200)
    assert len(set(done)) == 30 and max(sizes) <= 2


async def test_a_take_is_smaller_after_a_timeout(client, monkeypatch):
    async def read(consumer, count):
        counts.append(count)
        entries = await read_directly(consumer, count)
        if len(counts) == 2:
            raise TimeoutError
        return entries

    queue, counts, done = aproc.redis.Stream(client, "jobs"), [], []
    read_directly = queue._read_directly
    monkeypatch.setattr(queue, "_read_directly", read)
    for _ in range(40):
        await queue.put({"n": bytes(400_000)})
    await work_off(queue, lambda item: done.append(item.id), concurrency=50)
    assert len(done) == len(set(done)) == 40 and counts[2] < counts[1] / 2


async def test_the_backlog_is_true_after_an_entry_has_been_deleted(client):
    async def add(count):
        async with client.pipeline(transaction=False) as pipe:
            for n in range(count):
                pipe.xadd("jobs", {"n": n})
            return await pipe.execute()

    queue = aproc.redis.Stream(client, "jobs")
    await add(5000)
    await work_off(queue, lambda item: asyncio.sleep(0), concurrency=500)
    await client.xdel("jobs", (await add(2))[1])
    assert await queue.backlog() == 1
    await add(3500)
    assert await queue.backlog() == 3501
    ((_, entries),) = dict(
        await client.xreadgroup("workers", "x", {"jobs": ">"}, count=1200)
    ).items()
    await client.xtrim("jobs", maxlen=5000)
    await client.xack("jobs", "workers", *(id for id, _ in entries))
    await add(7)
    assert await queue.backlog() == 3501 - 1200 + 7


@KINDS
async def test_each_dead_letter_keeps_its_id_and_reason_and_can_be_chosen(client, kind):
    async def refuse(item):
        ids.append(item.id)
        raise aproc.Reject(f"reason {len(ids)}")

    queue, ids, again = getattr(aproc.redis, kind)(client, "jobs"), [], []
    for value in ("same", "other", "same", "same"):
        await queue.put(item_of(kind, value))
    await work_off(queue, refuse)
    expected = [(id, f"Reject: reason {n}") for n, id in enumerate(ids, 1)]
    assert [(each.id, each.error) for each in await queue.dead()] == expected
    assert await queue.purge([]) == await queue.replay(["0-0"]) == 0
    assert (await queue.purge([ids[2]]), await queue.replay([ids[1]])) == (1, 1)
    await work_off(queue, lambda item: again.append(item.data))
    assert again in ([b"other"], [{b"n": b"other"}])
    assert [(each.id, each.error) for each in await queue.dead()] == expected[::3]
    assert await queue.purge() == 2 and not await client.exists("aproc:{jobs}:reasons")


def test_dead_letters_from_a_shell_and_an_alert_that_lasts_while_they_do(lab, redis_server):
    def queue(*words):
        return lab.aproc("queue", "app:queue", *words)

    lab.app(APP)
    lab.write(".env", f"REDIS_URL={lab.env.pop('REDIS_URL')}")
    lab.write("aproc.toml", """
        env_file = ".env"
        [workers.w]
        run = "app:worker"
        count = 1
        backlog_probe = "app:queue"
        alert = { above = 100, for = 0, call = "app:page" }
    """)  # fmt: skip
    master = lab.run()
    redis_server.client.lpush("jobs", "bad one", "bad \x1b two")
    lab.noted("page")
    assert "dead letters: 2" in queue().stdout and master.group()["backlog"] == 0
    assert "Reject: it is bad \\x1b two" in queue("dead").stdout
    first, second = (json.loads(line) for line in queue("dead", "--json").stdout.splitlines())
    lab.flag("mended")
    assert queue("replay", first["id"]).stdout == "replayed 1 dead letter\n"
    assert lab.noted("done")[0].body == first["data"] and queue("purge", "7-7").returncode == 1
    time.sleep(3)  # more than 0.2 took to say that it had recovered
    assert len(lab.notes("page")) == 1 and queue("purge", second["id"]).returncode == 0
    assert [note.firing for note in lab.noted("page", 2)] == [True, False]
    assert queue("replya").returncode == lab.aproc("queue", "app:handle").returncode == 2


@pytest.mark.parametrize("command", ["ECHO", "TIME", "XCLAIM", "EVAL"])
async def test_a_user_who_lacks_a_command_is_refused_at_the_start(client, redis_server, command):
    await client.execute_command(
        "ACL", "SETUSER", "u", "on", ">pw", "~*", "&*", "+@all", f"-{command}"
    )
    async with Redis.from_url(redis_server.url, username="u", password="pw") as limited:
        with pytest.raises(aproc.AprocError, match=f"may not run {command}\\. It needs .* ZADD"):
            async with run_worker(lambda ctx: aproc.redis.Stream(limited, "q").consume(ctx, print)):
                pass


@KINDS
async def test_the_commands_that_are_asked_for_are_enough(client, redis_server, kind):
    async def handle(item):
        tries.append(item)
        assert len(tries) > 1 or await asyncio.Future()

    sort, tries = getattr(aproc.redis, kind), []
    allowed = {f"+{each.split()[0]}" for each in sort._commands.split(",")}
    rights = "~jobs*", "~aproc:*", "&aproc:*", "+EVAL", *allowed
    await client.execute_command("ACL", "SETUSER", "u", "on", ">pw", *rights)
    async with Redis.from_url(redis_server.url, username="u", password="pw") as limited:
        queue = sort(limited, "jobs", max_attempts=1)
        await queue.put(item_of(kind, "x"))
        await work_off(queue, handle, timeout=0.01)
        assert await queue.dead() and await queue.replay() == 1
        await queue.oldest_age()
        await work_off(queue, handle)
    denied = {each["object"] for each in await client.acl_log(100)}
    assert len(tries) == 2 and all(each.startswith("client") for each in denied)


@pytest.mark.parametrize("sentinels_password", [None, "pw", "another"])
async def test_sentinel_with_passwords_and_tls(lab, needs, sentinels_password):
    needs("openssl")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    more = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    lab.execute(["openssl", *request.split(), *more.split()], check=True)

    def start(*lines, flags=()):
        port = fixed_port()
        tls = "tls-cert-file cert.pem", "tls-key-file key.pem", "tls-ca-cert-file cert.pem"
        basics = "port 0", f"tls-port {port}", "bind 127.0.0.1", "tls-auth-clients no"
        path = lab.write(f"{port}.conf", "\n".join([*basics, *tls, "tls-replication yes", *lines]))
        server = lab.spawn(["redis-server", path, *flags])
        until(lambda: "eady to accept" in server.log or "+monitor" in server.log)
        return port

    primary = start('save ""', "requirepass pw")
    lines = [f"sentinel monitor main 127.0.0.1 {primary} 1", "sentinel auth-pass main pw"]
    lines += [f"requirepass {sentinels_password}"] if sentinels_password else []
    url = f"redis+sentinel://:pw@127.0.0.1:{start(*lines, flags=['--sentinel'])}/main"
    url += f"?ssl=true&ssl_ca_certs={lab.dir}/cert.pem"
    url += "&sentinel_password=another" if sentinels_password == "another" else ""
    queue = aproc.redis.ListQueue(url, "jobs")
    await queue.put("x")
    assert await queue.backlog() == 1
    await close(queue.client)
    with pytest.raises(ValueError, match="unknown option 'tls'"):
        aproc.redis.ListQueue(f"{url}&tls=true", "jobs")
