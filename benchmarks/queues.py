"""No-op jobs a second through Redis, beside arq, saq and taskiq."""

import asyncio
import subprocess
import time
import venv
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from redis.asyncio import Redis

import aproc
from aproc.testing import run_worker
from benchmarks.common import (
    APPS,
    DOCS,
    PYTHON,
    Tree,
    comparisons,
    environment,
    free_port,
    scratch,
    table,
    tool,
)

PACKAGES = {
    "arq": ["arq"],
    "saq": ["saq[redis]", "typing_extensions"],
    "taskiq": ["taskiq", "taskiq-redis"],
}
JOBS = 20_000
# Processes, the concurrency in each, and the bytes of an item.
SHAPES = ((1, 1, 0), (1, 50, 0), (2, 50, 0), (1, 50, 100 << 10))


def interpreter(library):
    if library == "aproc":
        return PYTHON
    home = DOCS.parent / "build" / f"bench-{library}"
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        packages = [*PACKAGES[library], "uvloop", "hiredis"]
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def rate(library, processes, concurrency, size):
    port, script = free_port(), [interpreter(library), APPS / "queue_peer.py", library]
    jobs = JOBS // 4 if concurrency == 1 or size else JOBS
    with ExitStack() as stack:
        directory = stack.enter_context(scratch())
        variables = {"BENCH_PORT": port, "BENCH_JOBS": jobs, "BENCH_CONCURRENCY": concurrency}
        variables["BENCH_BYTES"] = size

        def start(command):
            place = stack.enter_context(scratch())
            stack.enter_context(Tree(command, place, BENCH_DIR=directory, **variables))

        start(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
        time.sleep(0.5)
        subprocess.run([*script, "fill"], env=environment(directory, **variables), check=True)
        if library == "aproc":
            start([tool("aproc"), "run", "queue_peer:aproc", "-n", processes])
        else:
            for _ in range(processes):
                start([*script, "work"])
        marks, give_up = [], time.monotonic() + 20
        while len(marks) < jobs // 100 - processes and time.monotonic() < give_up:
            time.sleep(0.25)
            marks = sorted(map(float, (directory / "progress").read_text().split()))
    return (len(marks) - 1) * 100 / (marks[-1] - marks[0])


@contextmanager
def redis_server():
    """Gives the port of a fresh Redis on loopback."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with scratch() as directory, Tree(command, directory):
        time.sleep(0.5)
        yield port


def with_a_client(work):
    async def connected(port):
        async with Redis(host="127.0.0.1", port=port) as client:
            return await work(client)

    with redis_server() as port:
        return asyncio.run(connected(port))


async def slowest_script(kind, client):
    """In ms, while 200 consumers take and hold 500 items each, and then die and are taken over."""
    queue = getattr(aproc.redis, kind)(client, "jobs")
    async with client.pipeline(transaction=False) as pipe:
        for n in range(100_000):
            if kind == "Stream":
                pipe.xadd("jobs", {"n": n})
            else:
                pipe.lpush("jobs", n)
        await pipe.execute()
    await client.config_set("slowlog-log-slower-than", 1000)
    await client.config_set("slowlog-max-len", 100_000)
    for name in (f"{n}~2" for n in range(200)):
        _, _, *taken = await queue._step(name, "take", 500, 1, 1, 1 << 22, 10, 0)
        await queue._step(name, "release", 0, "", *(entry[0] for entry in taken))
    while await client.zcard(queue.prefix + "alive") > 1:
        await queue._step("heir~2", "tend", "channel", 1, 100, 100, "", "")
    return max(each["duration"] for each in await client.slowlog_get(100_000)) / 1000


async def cost_of_large_items(client, count=500):
    """Redis's CPU time for items of 1 MiB: under a `Stream`, over that of plain commands."""

    async def plainly(name):
        await client.xgroup_create(name, "g", "0")
        while found := await client.xreadgroup("g", "c", {name: ">"}, count=4):
            ((_, entries),) = dict(found).items()
            await client.xack(name, "g", *(id for id, _ in entries))

    async def through_a_stream(name):
        queue, seen = aproc.redis.Stream(client, name), []

        async def note(item):
            seen.append(item.id)

        async with run_worker(lambda ctx: queue.consume(ctx, note, concurrency=50)):
            while len(seen) < count:
                await asyncio.sleep(0.01)

    async def cpu():
        info = await client.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    async def cost(consume):
        await client.flushall()
        for _ in range(count):
            await client.xadd("large", {"data": bytes(1 << 20)})
        before = await cpu()
        await consume("large")
        return await cpu() - before

    return median([await cost(through_a_stream) / await cost(plainly) for _ in range(3)])


def run():
    names = ("aproc", *PACKAGES)
    rounds = [{(n, shape): rate(n, *shape) for shape in SHAPES for n in names} for _ in range(3)]
    rates = {n: [median(each[n, shape] for each in rounds) for shape in SHAPES] for n in names}
    titles = [f"{n} x {width}" + (", 100 KiB" if size else "") for n, width, size in SHAPES]
    yield table(
        ["jobs a second (processes x concurrency)", *titles], [[n, *r] for n, r in rates.items()]
    )
    checks = []
    for column, title in enumerate(titles):
        best = max(PACKAGES, key=lambda name: rates[name][column])
        checks.append((f"{title}: aproc / {best}", rates["aproc"][column] / rates[best][column]))
    for kind in ("Stream", "ListQueue"):
        slowest = with_a_client(partial(slowest_script, kind))
        checks.append((f"slowest script (ms), {kind} with 200 x 500 in hand", slowest))
    cost = with_a_client(cost_of_large_items)
    yield comparisons(*checks, ("Redis's CPU for items of 1 MiB: aproc / plain XREADGROUP", cost))
