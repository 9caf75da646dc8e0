"""Stuck workers are found, shown and replaced; slow ones are not. And recycling."""

import signal
import time

import psutil
import pytest
from lab import until


@pytest.mark.parametrize(
    ("stuck", "shown", "replaced"),
    [
        ("await asyncio.sleep(1000)", "in stuck", False),
        ("time.sleep(1000)", "time.sleep(1000)", True),
        ("hold_gil()", "in hold_gil", True),
        ("await ignore_cancellation()", "in ignore_cancellation", True),
    ],
)
def test_a_job_past_its_timeout(lab, stuck, shown, replaced):
    lab.app(f"""
        async def ignore_cancellation():
            while True:
                try:
                    await asyncio.sleep(1000)
                except asyncio.CancelledError:
                    pass

        async def stuck():
            await wait_for_flag("go")
            {stuck}

        async def short():
            await wait_for_flag("go")
            await asyncio.sleep(0.1)
            note("short")

        async def worker(ctx):
            batches = [] if flag("go") else [[stuck, short]]
            async def fetch(n):
                return batches.pop() if batches else open("go", "w").close()
            await ctx.consume(fetch, lambda job: job(), concurrency=3, timeout=1)
    """)
    master = lab.run("app:worker", "-n", 1, "--kill-after", 1)
    until(lambda: shown in master.log)
    until(lambda: master.pids() and master.group()["restarts"] == replaced)
    if "await" in stuck:
        lab.noted("short")
    if replaced:
        until(lambda: f"cutting off {'1 job' if 'await' in stuck else '2 jobs'}" in master.log)
    else:
        until(lambda: master.group()["timed_out"] == 1)


@pytest.mark.parametrize("block", ["time.sleep(1000)", "hold_gil()"])
def test_a_blocked_loop_is_shown_and_replaced(lab, block):
    lab.app(f"""
        async def worker(ctx):
            if not flag("go"):
                ctx.ready()
                await wait_for_flag("go")
                {block}
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--stall-timeout", 2)
    lab.flag("go")
    lab.noted("start")
    assert "stall_timeout" in master.group()["workers"][0]["last_exit"]
    until(lambda: "in worker" in master.log)


def test_a_slow_import_and_a_short_block_kill_nobody(lab):
    lab.app("""
        end = time.monotonic() + 3.5
        while time.monotonic() < end:
            pass
        async def worker(ctx):
            ctx.ready()
            async with ctx.job(0.1):  # over, so its deadline must not count below
                pass
            for _ in range(3):
                time.sleep(1.5)
                await asyncio.sleep(0.01)
            await idle(ctx)
    """)
    words = ("--stall-timeout", 3, "--kill-after", 0.2, "--preload", "false")
    master = lab.run("app:worker", "-n", 1, *words)
    lab.noted("start")
    assert master.group()["restarts"] == 0


def test_a_stopped_tree_is_not_a_stalled_one(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 3, "--stall-timeout", 2)
    pids = master.pids()
    tree = [psutil.Process(master.pid), *master.tree()]
    for process in tree:
        process.suspend()
    time.sleep(4)
    for process in tree:
        process.resume()
    resumed = master.status()["uptime"]
    until(lambda: master.status()["uptime"] > resumed + 2.5)
    assert master.pids() == pids


def test_stepping_the_wall_clock_kills_nobody_and_bunches_no_timers(lab, faketime):
    lab.app("""
        async def worker(ctx):
            ctx.timers.every(0.1, lambda: note("tick", wall=time.time()))
            await idle(ctx)
    """)
    master = lab.run(
        "app:worker", "-n", 1, "--stall-timeout", 3, "--max-age", "30m", env=faketime.env
    )
    pids = master.pids()
    for offset in (3600, -3600):
        faketime.step(offset)
        until(lambda: sum(abs(n.wall - time.time() - offset) < 60 for n in lab.notes("tick")) > 12)
    ticks = lab.notes("tick")
    assert master.pids() == pids
    assert len(ticks) <= (ticks[-1].at - ticks[0].at) / 0.1 + 3


def test_dump_shows_every_worker_and_harms_none(lab):
    lab.app("""
        async def side_task(): await asyncio.sleep(1000)
        async def worker(ctx):
            task = asyncio.create_task(side_task())
            threading.Thread(target=time.sleep, args=(999,), name="helper", daemon=True).start()
            await asyncio.sleep(0)
            ctx.ready()
            if ctx.index == 1:
                time.sleep(1000)
            if ctx.index == 2:
                hold_gil()
            await ctx.wait_stop()
    """)
    master = lab.run("app:worker", "-n", 3)
    pids = master.pids()
    until(lambda: master.group()["workers"][2]["cpu_seconds"] > 0.1)
    _, waiting, sleeping, spinning = master.ask("dump").stdout.split("== ")
    assert "Thread helper" in waiting and "in side_task" in waiting
    assert "time.sleep(1000)" in sleeping and "in side_task" in sleeping
    assert "in hold_gil" in spinning
    assert master.pids() == pids


def test_recycling_never_lowers_the_ready_count_or_takes_all_at_once(lab):
    lab.app("""
        async def worker(ctx):
            await asyncio.sleep(1.5)
            note("up")
            ctx.ready()
            while not ctx.stopping:
                async with ctx.job():
                    await asyncio.sleep(0.002)
            note("down")
    """)
    master = lab.run("app:worker", "-n", 4, "--max-jobs", 100, "--ready", "explicit")
    while len(lab.notes("down")) < 5:
        states = [worker["state"] for worker in master.group()["workers"]]
        assert states.count("ready") >= 4 and states.count("starting") <= 1
    level = 0
    for number, note in enumerate(lab.notes()):
        level += 1 if note.kind == "up" else -1
        assert level >= min(number + 1, 4)
    assert master.group()["restarts"] == 0


@pytest.mark.parametrize(
    ("words", "act", "reason"),
    [
        (("--max-age", 0.5), "pass", "max_age"),
        (("--max-memory", "100M"), "held = b'x' * (150 << 20)", "max_memory"),
        ((), "ctx.retire()", "asked to retire"),
    ],
)
def test_recycling_lets_a_job_run_past_grace(lab, words, act, reason):
    lab.app(f"""
        async def worker(ctx):
            if flag("first"):
                return await idle(ctx)
            open("first", "w").close()
            async with ctx.job():
                ctx.ready()
                {act}
                await ctx.wait_stop()
                await asyncio.sleep(2.5)
                note("finished")
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 1, "--kill-after", 0.2, *words)
    assert lab.noted("finished")[0].at > lab.notes("start")[0].at
    until(lambda: reason in master.log)


def test_a_replacement_that_fails_leaves_the_old_worker(lab):
    lab.app("""
        async def worker(ctx):
            assert not flag("broken")
            if not flag("first"):
                open("first", "w").close()
                open("broken", "w").close()
                ctx.retire()
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--max-backoff", 0.2)
    (old,) = master.pids()
    until(lambda: master.log.count("cannot recycle") >= 2)
    assert master.pids() == [old]
    (lab.dir / "broken").unlink()
    until(lambda: master.pids() not in ([], [old]))


def test_the_backlog_scales_the_group_and_raises_alerts(lab):
    lab.app("""
        async def backlog():
            note("probed")
            return int(open("backlog").read())
        async def page(alert):
            note("alert", firing=alert.firing, text=str(alert))
    """)

    def report(text):
        lab.write("draft", text).rename(lab.dir / "backlog")

    report("0")
    master = lab.run(
        *("app:idle", "--backlog-probe", "app:backlog"),
        *("--scale", "min=1,max=4,per_worker=10,down_after=0.5"),
        *("--alert", "above=100,for=0,call=app:page"),
    )
    assert len(master.pids()) == 1
    report("500")
    until(lambda: len(master.pids()) == 4)
    assert master.group()["backlog"] == 500
    (prober,) = {note.pid for note in lab.notes("probed")}
    assert prober not in (master.pid, *master.pids())
    lab.noted("alert")
    master.signal(signal.SIGHUP)
    until(lambda: master.group()["generation"] == 2)
    assert len(master.pids()) == 4
    report("0")
    until(lambda: len(master.group()["workers"]) == 1)
    report("not a number")
    lab.noted("alert", 3)
    report("0")
    alerts = lab.noted("alert", 4)
    assert [note.firing for note in alerts] == [True, False, True, False]
    assert "500" in alerts[0].text and "ValueError" in alerts[2].text
    assert master.stop() == 0
