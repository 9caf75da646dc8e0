"""Each broker client's own consumer, and each of our recipes, through reloads and stops.

A message is lost if no handler finished it and the broker no longer holds it. It is repeated if a
handler began it and the broker then delivered it again, or still holds it.
"""

import asyncio
import importlib.util
import itertools
import os
import re
import shutil
import socket
import tempfile
import textwrap
import uuid
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from lab import ROOT, Lab, alive, fixed_port, until

ROUNDS = 10  # of a reload and a stop
BACKLOG = 200  # added before each of those: more than a worker can finish within its grace

HANDLER = """
async def handle(body):
    note("began", id=int(body))
    for _ in range(3):
        await asyncio.sleep(0.05)
    note("finished", id=int(body))
"""

CONSUMERS = {
    "aio_pika-iterator": """
        async def worker(ctx):
            connection = await aio_pika.connect_robust(os.environ["URL"])
            async with connection:
                channel = await connection.channel()
                await channel.set_qos(prefetch_count=10)
                queue = await channel.declare_queue(os.environ["QUEUE"], durable=True)
                async with queue.iterator() as messages:
                    async for message in messages:
                        async with message.process():
                            await handle(message.body)
    """,
    "aio_pika-tasks": """
        async def process(message):
            async with message.process():
                await handle(message.body)

        async def worker(ctx):
            async with await aio_pika.connect_robust(os.environ["URL"]) as connection:
                channel = await connection.channel()
                await channel.set_qos(prefetch_count=3)
                queue = await channel.declare_queue(os.environ["QUEUE"], durable=True)
                async with queue.iterator() as messages:
                    async for message in messages:
                        asyncio.create_task(process(message))
    """,
    "aio_pika-callback": """
        async def on_message(message):
            async with message.process():
                await handle(message.body)

        async def worker(ctx):
            connection = await aio_pika.connect_robust(os.environ["URL"])
            channel = await connection.channel()
            await channel.set_qos(prefetch_count=3)
            queue = await channel.declare_queue(os.environ["QUEUE"], durable=True)
            await queue.consume(on_message)
            try:
                await asyncio.Future()
            finally:
                await connection.close()
    """,
    "nats-fetch": """
        async def worker(ctx):
            nc = await nats.connect(os.environ["URL"])
            sub = await nc.jetstream().pull_subscribe("jobs.*", "workers", config=CONFIG)
            while True:
                try:
                    messages = await sub.fetch(3, timeout=float(os.environ["POLL"]))
                except nats.errors.TimeoutError:
                    continue
                for msg in messages:
                    await handle(msg.data)
                    await msg.ack()
    """,
    "nats-iterator": """
        async def worker(ctx):
            nc = await nats.connect(os.environ["URL"])
            sub = await nc.jetstream().subscribe("jobs.*", "workers", config=CONFIG)
            async for msg in sub.messages:
                await handle(msg.data)
                await msg.ack()
    """,
    "nats-callback": """
        async def on_message(msg):
            await handle(msg.data)
            await msg.ack()

        async def worker(ctx):
            nc = await nats.connect(os.environ["URL"])
            js = nc.jetstream()
            await js.subscribe("jobs.*", "workers", cb=on_message, manual_ack=True, config=CONFIG)
            try:
                await asyncio.Future()
            finally:
                await nc.close()
    """,
    "asyncpg-poll": """
        async def worker(ctx):
            connection = await asyncpg.connect()
            while True:
                async with connection.transaction():
                    row = await connection.fetchrow(NEXT)
                    if row:
                        await handle(row["id"])
                        await connection.execute("DELETE FROM jobs WHERE id = $1", row["id"])
                if not row:
                    await asyncio.sleep(float(os.environ["POLL"]))
    """,
    "psycopg-poll": """
        async def worker(ctx):
            async with await psycopg.AsyncConnection.connect(autocommit=True) as connection:
                while True:
                    async with connection.transaction():
                        cursor = await connection.execute(NEXT)
                        if row := await cursor.fetchone():
                            await handle(row[0])
                            await connection.execute("DELETE FROM jobs WHERE id = %s", row)
                    if not row:
                        await asyncio.sleep(float(os.environ["POLL"]))
    """,
}
RECIPES = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/brokers.md").read_text())
CONSUMERS |= zip(("aio_pika-recipe", "nats-recipe", "asyncpg-recipe"), RECIPES, strict=False)


def need(what, is_there):
    if not is_there:
        is_needed = os.environ.get("APROC_TESTS_NEED_ALL")
        (pytest.fail if is_needed else pytest.skip)(f"{what} is not installed")


@pytest.fixture(scope="module")
def rabbitmq():
    """The URL of a node with an epmd of its own. It is slow to start, so the tests share it."""
    script = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")  # the one on PATH changes user
    need("rabbitmq-server", script.exists())
    with ExitStack() as held:
        sockets = (socket.create_server(("127.0.0.1", fixed_port())) for _ in range(3))
        amqp, epmd_port, cluster = (held.enter_context(each).getsockname()[1] for each in sockets)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        lab = Lab(Path(directory))
        stack.callback(lab.close)
        config = f"listeners.tcp.1 = 127.0.0.1:{amqp}\n"
        lab.env = {k: v for k, v in lab.env.items() if not k.startswith(("RABBITMQ_", "ERL_"))}
        lab.env |= {
            "HOME": directory,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            # Unlike RabbitMQ's own variables, this also reaches the helper nodes that it starts.
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "lab@localhost",
            "RABBITMQ_DIST_PORT": str(cluster),
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_CONFIG_FILE": str(lab.write("rabbitmq.conf", config)),
            "RABBITMQ_CONF_ENV_FILE": str(lab.write("rabbitmq-env.conf", "")),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(lab.write("plugins", "[].")),
            "RABBITMQ_MNESIA_BASE": f"{directory}/data",
            "RABBITMQ_LOG_BASE": directory,
            "RABBITMQ_LOGS": "-",
        }
        epmd = lab.spawn(["epmd"])
        stack.callback(epmd.stop)
        until(lambda: psutil.Process(epmd.pid).net_connections())
        node = lab.spawn([script])
        stack.callback(node.stop)
        until(lambda: "startup complete" in node.log or node.process.poll() is not None, 150)
        assert node.process.poll() is None, node.log
        hosts = {each.laddr.ip for one in lab.processes() for each in one.net_connections()}
        assert hosts <= {"127.0.0.1", "::1"}
        yield f"amqp://guest:guest@127.0.0.1:{amqp}/"


class RabbitMQ:
    source = ""

    def __init__(self, lab, request):
        self.url, self.name = request.getfixturevalue("rabbitmq"), uuid.uuid4().hex
        lab.env |= {"URL": self.url, "QUEUE": self.name}

    async def publish(self, ids):
        import aio_pika

        async with await aio_pika.connect(self.url) as connection:
            channel = await connection.channel()
            await channel.declare_queue(self.name, durable=True)
            publish = channel.default_exchange.publish
            await asyncio.gather(*(publish(aio_pika.Message(b"%d" % n), self.name) for n in ids))

    async def held(self):
        import aio_pika

        async with await aio_pika.connect(self.url) as connection:
            channel = await connection.channel()
            # What a consumer had not acknowledged comes back once it is seen to be gone.
            while True:
                queue = await channel.declare_queue(self.name, durable=True)
                if not queue.declaration_result.consumer_count:
                    break
                await asyncio.sleep(0.01)
            ids = set()
            while message := await queue.get(no_ack=True, fail=False, timeout=40):
                ids.add(int(message.body))
            return ids


class JetStream:
    # Nothing is delivered again for being slow, and what a past worker had buffered blocks nobody.
    source = "CONFIG = nats.js.api.ConsumerConfig(ack_wait=3600, max_ack_pending=100_000)\n"

    def __init__(self, lab, request):
        need("nats-server", shutil.which("nats-server"))
        server = lab.spawn(["nats-server", "-a", "127.0.0.1", "-p", -1, "-js", "-sd", lab.dir])
        request.addfinalizer(server.stop)
        until(lambda: "Server is ready" in server.log)
        address = re.search(r"client connections on (\S+)", server.log)[1]
        self.url = lab.env["URL"] = f"nats://{address}"

    async def publish(self, ids):
        import nats

        async with await nats.connect(self.url) as nc:
            js = nc.jetstream(timeout=40)
            await js.add_stream(name="jobs", subjects=["jobs.*"], retention="workqueue")
            await asyncio.gather(*(js.publish(f"jobs.{n}", b"%d" % n) for n in ids))

    async def held(self):
        import nats

        async with await nats.connect(self.url) as nc:
            info = await nc.jetstream(timeout=40).stream_info("jobs", subjects_filter="jobs.*")
            return {int(subject.removeprefix("jobs.")) for subject in info.state.subjects or ()}


class PostgreSQL:
    source = 'NEXT = "SELECT id FROM jobs ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"\n'

    def __init__(self, lab, request):
        need("asyncpg", importlib.util.find_spec("asyncpg"))
        lab.env = {k: v for k, v in lab.env.items() if not k.startswith("PG")}
        request.getfixturevalue("postgres")
        self.host = lab.env["PGHOST"]

    async def query(self, *query):
        import asyncpg

        connection = await asyncpg.connect(
            host=self.host, port=5432, user="lab", database="postgres"
        )
        try:
            return await connection.fetch(*query)
        finally:
            await connection.close()

    async def publish(self, ids):
        await self.query("CREATE TABLE IF NOT EXISTS jobs (id int PRIMARY KEY)")
        await self.query("INSERT INTO jobs SELECT unnest($1::int[])", ids)

    async def held(self):
        return {row["id"] for row in await self.query("SELECT id FROM jobs")}


BROKERS = {"aio_pika": RabbitMQ, "nats": JetStream, "asyncpg": PostgreSQL, "psycopg": PostgreSQL}


class Queue:
    """A consumer's app in a lab, and the numbered messages that were sent to it."""

    def __init__(self, lab, request):
        client, _, self.style = request.param.partition("-")
        need(client, importlib.util.find_spec(client))
        self.lab, self.sent = lab, 0
        self.broker = BROKERS[client](lab, request)
        consumer = textwrap.dedent(CONSUMERS[request.param])
        lab.app(f"import {client}\n{self.broker.source}{HANDLER}{consumer}")

    def send(self, count):
        asyncio.run(self.broker.publish(list(range(self.sent, self.sent + count))))
        self.sent += count

    def keep_busy(self, master, messages):
        """Give the one worker a backlog, and return its PID once it has begun this many."""
        (pid,) = master.pids()
        self.send(BACKLOG)
        until(lambda: sum(note.pid == pid for note in self.lab.notes("began")) >= messages)
        return pid

    def outcome(self):
        """Once no worker is left: the messages that were lost, and those that are repeated."""
        began = Counter(note.id for note in self.lab.notes("began"))
        finished = {note.id for note in self.lab.notes("finished")}
        held = asyncio.run(self.broker.held())
        lost = set(range(self.sent)) - finished - held
        return sorted(lost), sorted(n for n, times in began.items() if times + (n in held) > 1)


@pytest.fixture(params=CONSUMERS)
def queue(lab, request):
    return Queue(lab, request)


@pytest.mark.timeout(600)
def test_a_busy_consumer_loses_nothing_through_reloads_and_stops(lab, queue):
    queue.send(1)
    depths = itertools.cycle([1, 2, 3])  # so that drains meet each place in a fetched batch
    codes = []
    while len(codes) < ROUNDS and not any(codes):
        master = lab.run("app:worker", "-n", 1, "--grace", 10, env={"POLL": "0.2"})
        old = queue.keep_busy(master, next(depths))
        reload = master.ask("reload")
        assert reload.returncode == 0, reload.stderr
        until(lambda: not alive(old))
        queue.keep_busy(master, next(depths))
        codes.append(master.stop())

    lost, repeated = queue.outcome()
    if queue.style == "callback":  # it has no turn to finish, so the broker may deliver again
        repeated = []
    assert {"lost": lost, "repeated": repeated, "codes": codes} == {
        "lost": [],
        "repeated": [],
        "codes": [0] * ROUNDS,
    }


def test_an_idle_consumer_stops_without_waiting_for_its_grace(lab, queue):
    queue.send(3)
    master = lab.run("app:worker", "-n", 1, "--grace", "1h", env={"POLL": "3600"})
    lab.noted("finished", 3)
    (old,) = master.pids()
    assert master.ask("reload").returncode == 0  # its successor never sees a message
    until(lambda: not alive(old))
    assert master.stop() == 0
    assert queue.outcome() == ([], [])
    assert "Traceback" not in master.log


BUFFERED = {
    "nats": """
        async def worker(ctx):
            nc = await nats.connect(f"nats://127.0.0.1:{os.environ['NATS']}")
            sub = await nc.subscribe("orders")
            for number in range(20):
                await nc.publish("orders", b"%d" % number)
            await nc.flush()
            ctx.ready()
            async for msg in sub.messages:
                await handle(msg.data)
    """,
    "aiomqtt": """
        async def worker(ctx):
            async with aiomqtt.Client("127.0.0.1", int(os.environ["MQTT"])) as client:
                await client.subscribe("orders")
                for number in range(20):
                    await client.publish("orders", b"%d" % number)
                while len(client.messages) < 20:
                    await asyncio.sleep(0.01)
                ctx.ready()
                async for message in client.messages:
                    await handle(message.payload)
    """,
    "zmq.asyncio polled": """
        async def worker(ctx):
            context, poller = zmq.asyncio.Context(), zmq.asyncio.Poller()
            with context.socket(zmq.PUSH) as push, context.socket(zmq.PULL) as pull:
                pull.bind("inproc://orders")
                push.connect("inproc://orders")
                poller.register(pull, zmq.POLLIN)
                for number in range(20):
                    await push.send(b"%d" % number)
                ctx.ready()
                while True:
                    if pull in dict(await poller.poll()):
                        await handle(await pull.recv())
    """,
    "zmq.asyncio": """
        async def worker(ctx):
            context = zmq.asyncio.Context()
            with context.socket(zmq.PUSH) as push, context.socket(zmq.PULL) as pull:
                pull.bind("inproc://orders")
                push.connect("inproc://orders")
                for number in range(20):
                    await push.send(b"%d" % number)
                ctx.ready()
                while True:
                    body = await pull.recv()
                    await handle(body)
    """,
}


@pytest.mark.parametrize("client", BUFFERED)
def test_what_a_client_has_taken_for_good_is_worked_off(lab, request, client):
    need("nats-server", shutil.which("nats-server"))
    (lab.dir / "nats.conf").write_text('mqtt { listen: "127.0.0.1:-1" }')
    options = ["-a", "127.0.0.1", "-p", -1, "-js", "-sd", lab.dir, "-n", "lab", "-c", "nats.conf"]
    server = lab.spawn(["nats-server", *options])
    request.addfinalizer(server.stop)
    until(lambda: "Server is ready" in server.log)
    for name, words in {"NATS": "client connections", "MQTT": "MQTT clients"}.items():
        lab.env[name] = re.search(rf"{words} on \S+:(\d+)", server.log)[1]
    lab.app(f"import {client.split()[0]}" + HANDLER + textwrap.dedent(BUFFERED[client]))
    master = lab.run("app:worker", "-n", 1, "--grace", "10m", "--ready", "explicit")
    assert master.stop() == 0
    assert [note.id for note in lab.notes("finished")] == list(range(20))
