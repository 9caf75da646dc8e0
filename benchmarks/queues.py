"""No-op jobs a second through Redis, beside arq, saq and taskiq."""

import asyncio
import subprocess
import time
import venv
from contextlib import ExitStack
from statistics import median

from redis.asyncio import Redis

import aproc
from benchmarks.common import (
    APPS,
    DOCS,
    PYTHON,
    Tree,
    environment,
    free_port,
    goals,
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
SHAPES = ((1, 1), (1, 50), (2, 50))  # processes, and concurrency in each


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


def rate(library, processes, concurrency):
    port, script = free_port(), [interpreter(library), APPS / "queue_peer.py", library]
    jobs = JOBS // (4 if concurrency == 1 else 1)
    with ExitStack() as stack:
        directory = stack.enter_context(scratch())
        variables = {"BENCH_PORT": port, "BENCH_JOBS": jobs, "BENCH_CONCURRENCY": concurrency}

        def start(command):
            place = stack.enter_context(scratch())
            stack.enter_context(Tree(command, place, BENCH_DIR=directory, **variables))

        start(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
        time.sleep(0.5)
        subprocess.run([*script, "fill"], env=environment(directory, **variables), check=True)
        if library == "aproc":
            start([tool("aproc"), "run", "queue_peer:aproc", "-n", processes])
        for _ in range(processes * (library != "aproc")):
            start([*script, "work"])
        marks, give_up = [], time.monotonic() + 20
        while len(marks) < jobs // 100 - processes and time.monotonic() < give_up:
            time.sleep(0.25)
            marks = sorted(map(float, (directory / "progress").read_text().split()))
    return (len(marks) - 1) * 100 / (marks[-1] - marks[0])


def slowest(kind):
    """In ms, while 200 consumers take and hold 500 items each, and then die and are taken over."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]

    async def crowd(client):
        queue = getattr(aproc.redis, kind)(client, "jobs")
        async with client.pipeline(transaction=False) as pipe:
            for n in range(100_000):
                pipe.xadd("jobs", {"n": n}) if kind == "Stream" else pipe.lpush("jobs", n)
            await pipe.execute()
        await client.config_set("slowlog-log-slower-than", 1000)
        await client.config_set("slowlog-max-len", 100_000)
        for name in (f"{n}~2" for n in range(200)):
            _, *taken = await queue._step(name, "take", 500, 1, 1)
            await queue._step(name, "release", 0, "", *(entry[0] for entry in taken))
        while await client.zcard(queue.prefix + "alive") > 1:
            await queue._step("heir~2", "tend", "channel", 1, 100, 100, "")
        return max(each["duration"] for each in await client.slowlog_get(100_000)) / 1000

    async def connected():
        async with Redis(host="127.0.0.1", port=port) as client:
            return await crowd(client)

    with scratch() as directory, Tree(command, directory):
        time.sleep(0.5)
        return asyncio.run(connected())


def run():
    names = ("aproc", *PACKAGES)
    rounds = [{(n, shape): rate(n, *shape) for shape in SHAPES for n in names} for _ in range(3)]
    rates = {n: [median(each[n, shape] for each in rounds) for shape in SHAPES] for n in names}
    titles = [f"{processes} x {concurrency}" for processes, concurrency in SHAPES]
    checks = []
    for column, title in enumerate(titles):
        best = max(PACKAGES, key=lambda name: rates[name][column])
        goal = 1 if SHAPES[column][1] == 1 else 10
        checks.append(
            (f"{title}: aproc / {best}", rates["aproc"][column] / rates[best][column], ">=", goal)
        )
    for kind in ("Stream", "ListQueue"):
        checks.append(
            (f"slowest script (ms), {kind} with 200 x 500 in hand", slowest(kind), "<=", 20)
        )
    yield goals(*checks)
    yield table(
        ["jobs a second (processes x concurrency)", *titles], [[n, *r] for n, r in rates.items()]
    )
