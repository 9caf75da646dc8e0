"""Stopping, starting, reloading, scaling, triggering and reading one group of a service."""

import asyncio
import gc
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest
from lab import APROC, fixed_port, get, talk, until

import aproc

APP = """
    async def web(ctx):
        await ctx.serve(lambda reader, writer: writer.write(b"hello"))
    async def chatty(ctx):
        print("from", ctx.name, "\\x1b[31m")
        await idle(ctx)
    async def flood(ctx):
        await wait_for_flag("flood")
        for n in range(200_000):
            print("line", n)
        await idle(ctx)
    def nightly():
        note("run")
        while flag("slow"):
            time.sleep(0.01)
        return 7 * flag("fail")
"""
CONFIG = """
    [workers]
    web = { run = "app:web", bind = 0, count = 1 }
    mail = { run = "app:chatty", count = 2 }
    flood = { run = "app:flood", count = 1 }
    nightly = { run = "app:nightly", cron = "@yearly", timezone = "Europe/Paris" }
"""


@pytest.fixture
def master(lab):
    lab.app(APP)
    lab.write("aproc.toml", CONFIG)
    return lab.run(
        "--metrics", lab.env.setdefault("METRICS", str(fixed_port())), "--log-file", "out"
    )


def test_a_stopped_group_keeps_its_listener_and_stays_stopped(master):
    port, mail = master.port("web"), master.pids("mail")
    assert master.ask("stop", "web", "nightly").stdout.endswith(": stopped web, nightly\n")
    assert master.pids("mail") == mail and "web: stopped" in master.ask("status").stdout
    with socket.create_connection(("127.0.0.1", port), timeout=40) as waiting:
        for verb in ("reload", "restart", "reload", "health"):
            assert master.ask(verb).returncode == 0
        assert [master.group(name)["state"] for name in ("web", "nightly")] == ["stopped"] * 2
        assert master.ask("start", "web", "nightly").returncode == 0
        assert waiting.recv(9) == b"hello" and master.group("nightly")["next_run"]


def test_the_master_outlives_the_stop_of_every_group(master):
    assert master.ask("stop", "web", "mail", "flood", "nightly").returncode == 0
    assert master.ask("start", "web").returncode == 0 and talk(master.port("web"), b"") == "hello"


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_one_group_is_replaced_and_no_other(master, verb):
    web, mail = master.pids("web"), master.pids("mail")
    assert master.ask(verb, "mail").returncode == 0
    assert master.pids("web") == web and not set(master.pids("mail")) & set(mail)
    for word in (verb, "stop", "start", "logs", "trigger"):
        result = master.ask(word, "mial")
        assert result.returncode == 2 and "did you mean 'mail'" in result.stderr


def test_scale_takes_steps(master):
    assert master.ask("scale", "+1", "-g", "mail").stdout.endswith(": mail is scaled to 3\n")
    assert master.ask("scale", "-1", "-g", "mail").stdout.endswith(": mail is scaled to 2\n")
    assert master.ask("scale", "-9", "-g", "mail").stdout.endswith(": mail is scaled to 0\n")


def test_group_names_complete_in_the_shell(lab, master):
    asked = {"_APROC_COMPLETE": "complete_bash", "COMP_WORDS": "aproc stop m", "COMP_CWORD": "2"}
    assert lab.aproc(env=asked).stdout.split() == ["mail"]


def test_trigger_gives_the_outcome_and_the_times_are_kept(lab, master):
    assert master.ask("trigger", "nightly").returncode == 0
    success = master.group("nightly")["last_success"]
    fail, slow = lab.flag("fail"), lab.flag("slow")
    first = lab.start("trigger", "nightly")
    lab.noted("run", 2)
    assert (
        master.ask("trigger", "nightly").returncode
        == lab.aproc("once", "app:nightly").returncode
        == 75
    )
    slow.unlink()
    assert first.wait() == 7 and fail.exists() and master.ask("trigger", "web").returncode == 2
    assert master.ask("reload").returncode == master.ask("restart").returncode == 0
    group = master.group("nightly")
    assert group["last_run"] >= group["last_success"] == success and "7" in group["last_outcome"]
    assert "-01-01 00:00:00 Europe/Paris" in master.ask("status").stdout
    assert (
        "aproc_cron_last_success_timestamp_seconds{" in get(int(lab.env["METRICS"]), "/metrics")[1]
    )


def test_logs_shows_one_group_whatever_another_floods(lab, master):
    stuck = lab.start("logs", "-f", stdout=subprocess.PIPE)
    lab.flag("flood")
    until(lambda: master.ask("logs", "flood", "-n", 1).stdout == "flood.0    | line 199999\n")
    lines = sorted(master.ask("logs", "mail").stdout.splitlines())
    assert [line[:22] for line in lines] == [f"mail.{n}     | from mail" for n in (0, 1)]
    assert "\x1b" not in lines[0] and len(master.ask("logs", "-n", 10**6).stdout) < 1 << 20
    assert f"log file: {lab.dir}/out" in master.ask("status").stdout
    stuck.stop()


def test_logs_follows_through_a_restart_until_the_end(lab, master):
    follower = lab.start("logs", "mail", "-f")
    until(lambda: follower.log.count("from mail") == 2)
    assert master.ask("restart").returncode == 0
    until(lambda: follower.log.count("from mail") == 4)
    assert master.stop() == follower.wait() == 0


def test_a_command_finds_its_instance_from_below_or_lists_what_runs(lab, master):
    (lab.dir / "deep" / "er").mkdir(parents=True)
    result = lab.aproc("stop", "--name", "typo")
    assert result.returncode == 3 and str(lab.dir) in result.stderr
    assert lab.aproc("stop", cwd=lab.dir / "deep" / "er").returncode == master.wait() == 0
    assert lab.aproc("stop", "--name", "typo").returncode == 0


async def test_an_embedded_group_steps_stops_and_starts(lab):
    lab.app()
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start("app:idle", count=1, chdir=lab.dir)
        await group.scale("+1")
        assert group.status().count == 2
        await group.stop()
        await group.start()
        assert group.status().ready


def test_debug_gives_a_prompt(lab):
    lab.app("async def worker(ctx):\n    answer = 41\n    breakpoint()\n    await idle(ctx)")
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", "--wait", *APROC, "run", "app:worker", "--debug"]
    with open(ours, "wb", 0) as keyboard, open(theirs, "rb", 0):
        master = lab.spawn(command, stdin=theirs)
        until(lambda: "(Pdb)" in master.log)
        keyboard.write(b"p answer + 1\nc\n")
        assert len(lab.noted("start")) == 1 and "42" in master.log
        keyboard.write(b"\x03")
        assert master.wait() == 0


def test_force_ends_a_stop_that_is_waiting(lab):
    lab.app("async def worker(ctx): await idle(ctx); note('draining'); await asyncio.Future()")
    master = lab.run("app:worker", "-n", 1, "--grace", "10m")
    patient = lab.start("stop", "worker")
    lab.noted("draining")
    master.ask("stop", "worker", "--force")
    assert patient.wait() == 1 and master.group()["state"] == "stopped"


KEPT = """
    [workers]
    cache = { command = "while :; do echo tick $$; sleep 0.05; done", max_backoff = 60 }
    web = { run = "app:idle", count = 1, after = ["cache"] }
"""


def test_a_group_that_a_restart_has_kept_can_be_stopped_and_started(lab):
    lab.app()
    lab.write("aproc.toml", KEPT)
    master = lab.run()
    assert master.ask("restart").returncode == 0 and master.group("cache")["state"] == "running"
    assert master.ask("stop", "cache").returncode == master.ask("start", "cache").returncode == 0
    assert master.group("cache")["state"] == "running" and master.pids("cache")


def test_a_slow_stop_of_one_group_holds_no_other_up(lab):
    lab.app("async def slow(ctx):\n    await idle(ctx); await wait_for_flag('go')")
    lab.write("aproc.toml", """
        [workers]
        slow = { run = "app:slow", count = 1, grace = "10m" }
        other = { run = "app:idle", count = 1 }
    """)  # fmt: skip
    master = lab.run()
    stop = lab.start("stop", "slow")
    until(lambda: master.group("slow")["state"] == "stopping")
    start = lab.start("start", "slow")
    until(start.is_connected)
    assert master.ask("scale", 2, "-g", "other").returncode == 0
    assert master.ask("stop", "other").returncode == 0
    lab.flag("go")
    assert stop.wait() == start.wait() == 0 and master.pids("slow")


def test_a_kept_groups_output_follows_the_log_through_restarts(lab):
    lab.app()
    lab.write("aproc.toml", KEPT.replace("echo tick $$", "echo tick $((n=n+1))"))
    master = lab.run("--log-file", "out")
    for turn in range(2):
        assert master.ask("restart").returncode == 0
        (lab.dir / "out").rename(lab.dir / f"out{turn}")
        master.signal(signal.SIGUSR1)
        until(lambda: (lab.dir / "out").exists() and "tick" in (lab.dir / "out").read_text())
        assert "tick" in master.ask("logs", "cache").stdout
    assert master.group("cache")["workers"][0]["memory"] and master.stop() == 0
    text = "".join(path.read_text() for path in lab.dir.glob("out*"))
    ticks = sorted(map(int, re.findall(r"tick (\d+)", text)))
    assert ticks == list(range(1, len(ticks) + 1))


def test_a_restart_of_a_stopped_group_says_that_it_stays_so(master):
    assert master.ask("stop", "mail").returncode == 0
    assert "mail is still stopped" in master.ask("restart", "mail").stdout


@pytest.mark.parametrize("words", ["reload", "restart worker", "start worker"])
def test_a_slot_that_is_done_is_filled_again(lab, words):
    lab.app("""
        async def worker(ctx):
            if ctx.index or flag("again"):
                await idle(ctx)
    """)
    master = lab.start("run", "app:worker", "-n", 2)
    until(lambda: "it will not be restarted" in master.log and "is up" in master.log)
    lab.flag("again")
    assert master.ask(*words.split()).returncode == 0
    until(lambda: [each["state"] for each in master.group()["workers"]] == ["ready"] * 2)


def test_a_slot_that_the_new_code_finishes_during_a_reload_stays_done(lab):
    lab.app("""
        async def shard(ctx):
            ctx.ready()
            await wait_for_flag(f"finish{ctx.generation}.{ctx.index}")
        async def slow(ctx):
            if ctx.generation == 2:
                await wait_for_flag("go")
            ctx.ready()
            await ctx.wait_stop()
    """)
    lab.write("aproc.toml", """
        [workers]
        shard = { run = "app:shard", count = 2 }
        slow = { run = "app:slow", count = 1, ready = "explicit" }
    """)  # fmt: skip
    master = lab.run()
    master.signal(signal.SIGHUP)
    until(lambda: [each["generation"] for each in master.group("shard")["workers"]] == [2, 2])
    lab.flag("finish2.0")
    until(lambda: "it will not be restarted" in master.log)
    lab.flag("go")
    until(lambda: "reloaded slow" in master.log)
    assert master.group("shard")["restarts"] == 0
    assert master.log.count("it will not be restarted") == 1
    assert [each["state"] for each in master.group("shard")["workers"]] == ["done", "ready"]


def test_a_command_does_not_look_above_a_project_of_its_own(lab, master):
    lab.write("staging/aproc.toml", CONFIG)
    result = lab.aproc("stop", cwd=lab.dir / "staging")
    assert result.returncode == 3 and "not running" in result.stderr
    assert master.ask("stop").stdout == f"{lab.dir.name}: stopped\n"


def test_a_verb_that_the_master_does_not_know_does_nothing(lab, master):
    assert master.ask("stop", "mail").returncode == 0
    (path,) = lab.run_dir.glob("*.sock")
    reply = talk(path, b'{"op": "single", "verb": "pause", "groups": ["mail"]}\n')
    assert "does not know that request" in reply and master.group("mail")["state"] == "stopped"


def test_no_timeout_applies_under_debug(lab):
    lab.app("""
        async def worker(ctx):
            async with ctx.job(timeout=0.01):
                time.sleep(1.2)
                await asyncio.sleep(0.1)
    """)
    result = lab.aproc("run", "app:worker", "--debug", "--kill-after", 0.1, "--restart", "never")
    assert result.returncode == 0, result.stderr


async def test_a_stop_during_the_start_of_an_embedded_group_leaves_it_stopped(lab):
    lab.app()
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start("app:idle", count=1, chdir=lab.dir)
        await group.stop()
        await asyncio.gather(group.start(), group.stop())
        assert not supervisor.status().groups


@pytest.mark.parametrize("sort", ["Pool", "Supervisor"])
async def test_an_opening_that_is_cancelled_at_any_moment_leaves_nothing(lab, sort):
    async def open_one():
        if sort == "Pool":
            async with aproc.Pool(2):
                return
        async with aproc.Supervisor() as supervisor:
            await supervisor.start("app:idle", count=2, chdir=lab.dir)

    lab.app()
    await open_one()
    gc.collect()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        for delay in (0, 0.001, 0.03, 0.06, 0.1, 0.15, 0.25):
            task = asyncio.create_task(open_one())
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
            assert psutil.Process().num_fds() == before and not lab.processes(), delay
    finally:
        gc.enable()
