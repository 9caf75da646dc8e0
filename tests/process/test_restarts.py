"""Failed starts, restart policies and backoff."""

import re
import resource

import psutil
import pytest
from lab import kill, until


def test_run_exits_when_every_worker_has_returned(lab):
    lab.app("async def worker(ctx): note('ran')")
    assert lab.aproc("run", "app:worker", "-n", 3).returncode == 0
    assert len(lab.notes("ran")) == 3


@pytest.mark.parametrize(
    ("policy", "ending", "runs", "code"),
    [
        ("on-failure", "return", 1, 0),
        ("on-failure", "sys.exit(0)", 1, 0),
        ("on-failure", "raise ValueError", 3, 1),
        ("on-failure", "os.kill(os.getpid(), 9)", 3, 1),
        ("always", "return", 3, 1),
        ("never", "raise ValueError", 1, 1),
    ],
)
def test_restart_policy_against_each_way_to_end(lab, policy, ending, runs, code):
    lab.app(f"async def worker(ctx): note('ran'); ctx.ready(); {ending}")
    result = lab.aproc("run", "app:worker", "-n", 1, "--restart", policy, "--max-restarts", 2)
    assert (len(lab.notes("ran")), result.returncode) == (runs, code)
    assert ("max_restarts" in result.stderr) == (runs == 3)


@pytest.mark.parametrize("mode", [(), ("--daemon",), ("--preload", "true")], ids=str)
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import missing_dependency", "No module named 'missing_dependency'"),
        ("os._exit(1)", "exited with code 1"),
        ("async def idle(ctx): note('try'); raise KeyError('early')", "KeyError: 'early'"),
    ],
    ids=["import", "exit", "exception"],
)
def test_a_failed_start_gives_its_cause_once_and_leaves_nothing(lab, source, cause, mode):
    lab.app(source)
    result = lab.aproc("run", "app:idle", "-n", 2, "--pidfile", "m.pid", *mode)
    assert result.returncode == 1
    assert cause in result.stderr
    assert result.stderr.count("Traceback") == ("exit" not in source)
    assert "/aproc/_child/" not in result.stderr
    assert len(lab.notes("try")) <= 8
    assert not lab.processes() and not list(lab.dir.glob("m.pid*"))


def test_backoff_grows_to_its_cap_shows_in_status_and_recovers(lab):
    lab.app("""
        async def worker(ctx):
            note("try")
            ctx.ready()
            while not ctx.stopping:
                assert not flag("broken")
                await ctx.wait_stop(0.01)
    """)
    master = lab.run("app:worker", "-n", 1, "--max-backoff", 0.8)
    broken = lab.flag("broken")
    pauses = until(lambda: len(found := re.findall(r"it in ([\d.]+)s", master.log)) >= 5 and found)
    assert "restarting it now" in master.log
    for pause, nominal in zip(pauses, (0.1, 0.2, 0.4, 0.8, 0.8), strict=False):
        assert nominal * 0.79 <= float(pause) <= nominal
    until(lambda: master.group()["workers"][0]["state"] == "backoff")
    assert master.log.count("Traceback") == 1
    broken.unlink()
    until(master.pids)
    lab.flag("broken")
    until(lambda: master.group()["workers"][0]["state"] == "backoff")
    assert master.stop() == 0


@pytest.mark.parametrize("short_of", ["master", "template"])
def test_running_out_of_descriptors_is_retried(lab, short_of):
    lab.app()
    master = lab.run("app:idle", "-n", 2, "--max-backoff", 0.2)
    process = psutil.Process(master.pid if short_of == "master" else master.templates()[0])
    victim = master.pids()[0]
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (8, limits[1]))
    kill(victim)
    until(lambda: master.log.count("could not be started: Too many open files") >= 3)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    until(lambda: len(master.pids()) == 2)


def test_a_failed_fork_is_retried(lab):
    lab.app("""
        fork = os.fork
        def limited():
            if flag("full"):
                raise BlockingIOError(11, "Resource temporarily unavailable")
            return fork()
        os.fork = limited
    """)
    master = lab.run("app:idle", "-n", 1, "--max-backoff", 0.2, "--preload", "true")
    full = lab.flag("full")
    kill(master.pids()[0])
    until(lambda: master.log.count("could not be started: Resource temporarily") >= 3)
    full.unlink()
    until(master.pids)


def test_explicit_readiness_is_awaited_and_bounded(lab):
    lab.app("async def worker(ctx): note('try'); await ctx.wait_stop()")
    words = ("--ready", "explicit", "--start-timeout", 1.5)
    result = lab.aproc("run", "app:worker", "-n", 1, *words)
    assert result.returncode == 1
    assert "start_timeout" in result.stderr and "await ctx.wait_stop()" in result.stderr
