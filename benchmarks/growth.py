"""Each feature through each interface, on a small input and on one that is ten times larger."""

import asyncio
import json
import time
from statistics import median

from redis import Redis

import aproc
from benchmarks.apps.calls import identity
from benchmarks.common import APPS, Tree, environment, scratch, table, timed, tool
from benchmarks.queues import redis_server


def command(directory, *words):
    seconds, code = timed([tool("aproc"), *words], cwd=directory, env=environment(directory))
    assert code == 0, f"aproc {words[0]} exited with {code}"
    return seconds


def commands_on_workers(count):
    with scratch() as directory:
        yield (
            "aproc run --daemon",
            command(directory, "run", "growing:idle", "-n", count, "--daemon"),
        )
        try:
            for verb in ("status", "dump", "logs", "reload", "restart"):
                yield f"aproc {verb}", command(directory, verb)
            yield "aproc scale, to twice as many", command(directory, "scale", 2 * count)
            command(directory, "scale", count)
        finally:
            stopping = command(directory, "stop")
        yield "aproc stop", stopping


def supervisor(count):
    async def live():
        moments = [time.monotonic()]
        async with aproc.Supervisor() as supervisor:
            group = await supervisor.start(f"{APPS}/growing.py:idle", count=count)
            moments.append(time.monotonic())
            await group.reload()
            moments.append(time.monotonic())
        return [*moments, time.monotonic()]

    began, started, reloaded, stopped = asyncio.run(live())
    yield "Supervisor.start", started - began
    yield "Group.reload", reloaded - started
    yield "leaving a Supervisor", stopped - reloaded


def config_file(groups):
    with scratch() as directory:
        table = '[workers.g{}]\nrun = "growing:idle"\ncount = 1\n'
        (directory / "aproc.toml").write_text("".join(map(table.format, range(groups))))
        yield "aproc check", command(directory, "check")
        yield "aproc exec", command(directory, "exec", "true")
        starting = command(directory, "run", "--daemon")
        command(directory, "stop")
        yield "aproc run --daemon", starting


def sources(files):
    with scratch() as directory:
        (directory / "project").mkdir()
        for name in ("__init__", *(f"module{number}" for number in range(files))):
            (directory / f"project/{name}.py").write_text("NUMBER = 1\n" * 500)
        starting = command(directory, "run", "growing:idle", "-n", 2, "--daemon")
        command(directory, "stop")
        yield "aproc run --daemon", starting


def idle_loops(count):
    words = [tool("aproc"), "run", "growing:loops", "-n", 1]
    with scratch() as directory, Tree(words, directory, BENCH_SIZE=count) as tree:
        tree.hear(1)
        tree.quiet_since()
        yield "a stop", tree.stop()
        assert tree.master.returncode == 0


def journal(events):
    with scratch() as directory:
        (directory / "aproc.toml").write_text('log_file = "log"\n[workers.a]\ncommand = "true"\n')
        entry = {"kind": "crashed", "group": "a", "message": "a.0 (PID 42) exited with code 1"}
        entry |= {"time": time.time(), "pid": 42, "exit": 1, "output": "a line of output\n" * 10}
        (directory / "log.events").write_text(f"{json.dumps(entry)}\n" * events)
        yield "aproc events", command(directory, "events")
        yield "aproc events --json", command(directory, "events", "--json")


def dead_letters(count):
    with scratch() as directory, redis_server() as port, Redis("127.0.0.1", port) as client:
        url = f"redis://127.0.0.1:{port}"

        def bury():
            marks = {"aproc:group": "workers", "aproc:error": "no"}
            with client.pipeline(transaction=False) as pipe:
                for n in range(count):
                    pipe.xadd("Stream:dead", {"aproc:id": f"1-{n}", **marks, "n": n})
                    pipe.lpush("ListQueue:dead", n)
                pipe.execute()

        for kind in ("Stream", "ListQueue"):
            source = f"import aproc\nqueue = aproc.redis.{kind}({url!r}, {kind!r})\n"
            (directory / f"a_{kind}.py").write_text(source)
            client.flushall()
            bury()
            yield f"aproc queue, a {kind}", command(directory, "queue", f"a_{kind}:queue")
            replaying = command(directory, "queue", f"a_{kind}:queue", "replay")
            yield f"aproc queue replay, a {kind}", replaying
            bury()
            began = time.monotonic()
            assert asyncio.run(getattr(aproc.redis, kind)(url, kind).purge()) == count
            yield f"{kind}.purge", time.monotonic() - began


def pool(items):
    async def mapped():
        async with aproc.Pool(2) as pool:
            began = time.monotonic()
            async for _ in pool.map(identity, range(items)):
                pass
            return time.monotonic() - began

    yield "Pool.map", asyncio.run(mapped())


CASES = [
    (commands_on_workers, 8, "workers"),
    (supervisor, 8, "workers"),
    (config_file, 5, "groups"),
    (sources, 500, "source files"),
    (idle_loops, 2000, "idle loops"),
    (journal, 1000, "events"),
    (dead_letters, 2000, "dead letters"),
    (pool, 20_000, "items"),
]


def milliseconds(case, size):
    rounds = [dict(case(size)) for _ in range(3)]
    return {what: median(each[what] for each in rounds) * 1000 for what in rounds[0]}


def run():
    rows = []
    for case, size, unit in CASES:
        small, large = milliseconds(case, size), milliseconds(case, 10 * size)
        rows += [[what, f"{size:,} {unit}", small[what], large[what]] for what in small]
    yield table(["", "the small input", "its time (ms)", "ten times the input (ms)"], rows)
