"""A deploy cuts no job short, and yet old workers neither pile up nor leak without bound."""

import socket
import sys
import time

import pytest
from lab import alive, until
from websockets.sync.client import connect

LONG_JOB = """
    async def worker(ctx):
        ctx.ready()
        if ctx.index == 1 and ctx.generation == 1:
            async with ctx.job(600):
                note("open")
                await wait_for_flag("go")
                note("done")
        await ctx.wait_stop()
"""
HASTY = ("--grace", 0.2, "--kill-after", 0.5)


@pytest.mark.parametrize("words", [["reload"], ["restart"], ["scale", 1]], ids=lambda w: w[0])
def test_an_open_job_outlasts_grace(lab, words):
    lab.app(LONG_JOB)
    master = lab.run("app:worker", "-n", 2, *HASTY)
    (job,) = lab.noted("open")
    client = lab.start(*words)
    until(
        lambda: (
            {"draining"}
            & {
                w["state"]
                for g in (master.status() or {"groups": ()})["groups"]
                for w in g["workers"]
                if w["pid"] == job.pid
            }
        )
    )
    time.sleep(1.5)
    lab.flag("go")
    assert lab.noted("done")[0].pid == job.pid and client.wait() == 0
    until(lambda: not alive(job.pid))


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_stop_holds_that_job_to_grace(lab, verb):
    lab.app(LONG_JOB)
    master = lab.run("app:worker", "-n", 2, *HASTY)
    lab.noted("open")
    assert master.ask(verb).returncode == 0
    assert master.stop() == 1 and not lab.notes("done")


def test_a_jobs_timeout_outranks_stall_timeout(lab):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            async with ctx.job(60):
                time.sleep(3)
            note("done")
            time.sleep(600)
    """)
    master = lab.run("app:worker", "-n", 1, "--stall-timeout", 1)
    until(lambda: "(stall_timeout)" in master.log)
    assert lab.notes("done")


def test_idle_connections_do_not_make_old_workers_pile_up(lab):
    lab.app("""
        async def worker(ctx):
            note("start")
            await ctx.serve(lambda reader, writer: reader.read())
    """)
    master = lab.run("app:worker", "-b", 0, "-n", 1, "--max-age", 0.3, "--grace", 2)
    port, clients, most = master.port(), [], 0
    while "had not drained" not in master.log:
        clients.append(socket.create_connection(("127.0.0.1", port)))
        most = max(most, len(master.group()["workers"]))
    for client in clients:
        client.close()
    assert most == 2


def test_a_job_that_leaks_while_its_worker_drains_is_cut(lab):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            async with ctx.job():
                await ctx.wait_stop()
                leak = [b"x" * 2**20 * n for n in [200]]
                await asyncio.sleep(600 * (ctx.generation == 1))
    """)
    master = lab.run("app:worker", "-n", 1, "--max-memory", "60M")
    assert master.ask("reload").returncode == 0
    until(lambda: "grew by max_memory again" in master.log)


def test_max_memory_leaves_out_what_is_shared(lab):
    lab.app("model = b'x' * 200 * 2**20")
    master = lab.run("app:idle", "-n", 1, "--preload", "true", "--max-memory", "150M")
    until(lambda: master.group()["workers"][0]["uptime"] > 2)
    assert len(lab.notes("start")) == 1


def test_max_memory_counts_descendants(lab):
    lab.app("heap = b'x' * 150 * 2**20 * (not flag('once')); open('once', 'w'); time.sleep(600)")
    script = f"{sys.executable} app.py; true"
    master = lab.run("--max-memory", "100M", "--", "sh", "-c", script)
    until(lambda: "above max_memory" in master.log)


def test_a_consumer_stops_fetching_at_max_jobs(lab):
    lab.app("""
        async def worker(ctx):
            async def fetch(room):
                return [0] * room
            async def handle(item):
                note("job")
            await ctx.consume(fetch, handle, concurrency=30)
    """)
    master = lab.run("app:worker", "-n", 1, "--max-jobs", 1)
    lab.noted("job", 10)
    assert master.stop() == 0
    assert len({note.pid for note in lab.notes()}) == len(lab.notes())


def test_a_websocket_that_will_not_end_has_only_grace_in_a_reload(lab):
    lab.app("""
        async def web(scope, receive, send):
            assert scope["type"] == "websocket"
            await receive()
            await send({"type": "websocket.accept"})
            await asyncio.Future()
    """)
    master = lab.run("app:web", "--asgi", "-b", 0, "-n", 1, "--grace", 0.5)
    (old,) = master.pids()
    with connect(f"ws://127.0.0.1:{master.port()}", open_timeout=40):
        assert master.ask("reload").returncode == 0
        until(lambda: not alive(old))
    until(lambda: "(grace), cutting off 1 job" in master.log)
