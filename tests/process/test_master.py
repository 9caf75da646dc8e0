"""A master in trouble: faults of its own, a late template, and a machine that runs short."""

import resource
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest
from lab import APROC, OUR_TRACEBACK, ROOT, Load, get, kill, until


def sabotaged(lab, sabotage, *words):
    """A master with a fault planted in it. Its traceback is expected, so it goes to another log."""
    script = f"{sabotage}\nfrom aproc.cli.main import main\nmain()"
    with open(lab.dir / "faults", "w") as log:
        return lab.spawn([sys.executable, "-c", script, "run", *words], stdout=log, stderr=log)


@pytest.mark.parametrize(
    "mode", [(), ("--daemon", "--log-file", "faults")], ids=["front", "daemon"]
)
@pytest.mark.parametrize("place", ["service.Service.start", "slot.Slot.on_change"])
def test_a_fault_of_its_own_is_logged_and_ends_the_master_with_1(lab, place, mode):
    lab.app()
    module = place.split(".")[0]
    sabotage = f"from aproc._master.groups import {module}\n{place} = lambda *_: {{}}['planted']"
    assert sabotaged(lab, sabotage, "app:idle", "-n", 2, *mode).wait() == 1
    log = (lab.dir / "faults").read_text()
    assert "KeyError: 'planted'" in log and OUR_TRACEBACK.search(log) and "malformed" not in log


def test_a_fault_in_a_stop_does_not_hang_it(lab):
    lab.app()
    sabotage = "from aproc._master.groups import slot\nslot.report_exit = lambda *_: {}['planted']"
    master = sabotaged(lab, sabotage, "app:idle", "-n", 2).up()
    assert master.stop() == 1
    assert "KeyError: 'planted'" in (lab.dir / "faults").read_text()


def test_late_word_from_a_paused_template_lands_on_no_other_worker(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 3)
    (template,) = master.templates()
    lab.freeze(template)
    for victim in master.pids():
        kill(victim)
        until(lambda: f"(PID {victim})" in master.log)  # the master has given up on its status
    lab.thaw(template)
    until(lambda: len(master.pids()) == 3)
    assert {child.pid for child in psutil.Process(template).children()} == set(master.pids())
    assert master.stop() == 0


def test_a_cron_group_runs_in_a_posix_zone(lab):
    lab.app("def job(): pass")
    master = lab.run("app:job", "--cron", "0 9 * * *", env={"TZ": "JST-9"})
    assert master.group()["next_run"] % 86400 == 0
    result = lab.aproc("run", "app:job", "--cron", "@daily", "--name", "x", env={"TZ": "Mars/X"})
    assert result.returncode == 2 and "Mars/X" in result.stderr


def test_a_watching_master_with_no_code_that_runs_is_not_ready(lab):
    lab.app("def (")
    master = lab.run("app:idle", "-n", 1, "--watch")
    assert master.ask("health").returncode == 1
    lab.app()
    until(lambda: master.ask("health").returncode == 0)


def test_systemd_is_not_told_of_the_probe(lab):
    lab.app("def backlog(): return 0")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(lab.dir / "notify"))
        manager.settimeout(30)
        env = {"NOTIFY_SOCKET": str(lab.dir / "notify")}
        lab.start("run", "app:idle", "-n", 2, "--backlog-probe", "app:backlog", env=env)
        while "READY=1" not in (told := manager.recv(4096).decode()):
            pass
    assert "2 of 2 workers" in told


def test_counters_never_fall_when_a_reload_makes_a_singleton_and_it_never_overlaps(lab):
    lab.app("""
        async def worker(ctx):
            async with ctx.job():
                pass
            await idle(ctx)
            await asyncio.sleep(0.5)
            note("end")
    """)
    lab.write("aproc.toml", '[workers.w]\nrun = "app:worker"\ncount = 3')
    master = lab.run()
    lab.write("aproc.toml", '[workers.w]\nrun = "app:worker"\nsingleton = true')
    reload, seen = lab.start("reload"), []
    while reload.process.poll() is None:
        seen.append(master.group()["jobs"])
    assert reload.wait() == 0 and [3, *seen] == sorted([3, *seen])
    assert [note.kind for note in lab.notes()] == ["start"] * 3 + ["end"] * 3 + ["start"]
    assert (master.group()["jobs"], master.group()["count"]) == (4, 1)


@pytest.mark.slow
def test_a_long_status_leaves_no_traceback(lab):
    lab.write("app.py", "async def worker(ctx): pass")
    name = "n" * 100
    master = lab.start("run", "app:worker", "-n", 1024, "--group", name, "--watch")
    until(lambda: master.log.count("finished") == 1024, 150)
    assert len(master.group()["workers"]) == 1024
    assert master.stop() == 0 and "Traceback" not in master.log


def test_signals_that_libraries_use_are_left_to_them(lab):
    lab.app("""
        heard = []
        for number in (signal.SIGURG, signal.SIGVTALRM, signal.SIGPROF):
            signal.signal(number, lambda number, _: heard.append(number))
        async def worker(ctx):
            for number in (signal.SIGURG, signal.SIGVTALRM, signal.SIGPROF):
                signal.raise_signal(number)
            note("heard", count=len(heard))
    """)
    assert lab.aproc("run", "app:worker", "-n", 1).returncode == 0
    assert lab.notes("heard")[0].count == 3


def test_a_limit_of_cpu_time_is_named_as_the_cause(lab):
    lab.app("""
        import resource
        async def worker(ctx):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (1, 100))
            hold_gil()
    """)
    result = lab.aproc("run", "app:worker", "-n", 1, "--restart", "never")
    assert result.returncode == 1 and "RLIMIT_CPU" in result.stderr


@pytest.mark.parametrize("preload", ["app", "true", "false"])
def test_an_import_that_closes_every_descriptor_gets_a_clear_error(lab, preload):
    lab.app("os.closerange(3, 1000)")
    result = lab.aproc("run", "app:idle", "-n", 1, "--preload", preload)
    assert result.returncode == 1 and "os.closerange" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_unix_socket_may_be_in_a_directory_with_a_comma(lab):
    lab.app(name="a,b/app.py", source="async def worker(ctx): await ctx.serve(print)")
    master = lab.run(
        "app:worker", "-n", 1, "-b", "unix:s.sock,0", "--name", "x", cwd=lab.dir / "a,b"
    )
    assert master.group()["addresses"][0] == f"unix:{lab.dir}/a,b/s.sock"
    assert len(master.group()["addresses"]) == 2


def test_a_master_that_is_out_of_descriptors_says_so_now_and_then(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 1)
    process = psutil.Process(master.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    (path,) = lab.run_dir.glob("*.sock")
    process.rlimit(resource.RLIMIT_NOFILE, (8, limits[1]))
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(path))
        until(lambda: "Too many open files" in master.log)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert until(master.pids) and master.stop() == 0
    assert master.log.count("Too many open files") <= 2 and "Traceback" not in master.log


@pytest.mark.parametrize(
    ("library", "words"),
    [
        ("uvicorn", ("--asgi", "-b", 0)),
        ("redis", ("--singleton", "--lock-name", "j", "--lock", "unix:///none")),
    ],
)
def test_a_library_that_is_too_old_is_named_at_the_start(lab, library, words):
    lab.app()
    lab.write(f"old/{library}/__init__.py", "__version__ = '0.9.1'")
    lab.write(f"old/{library}/asyncio.py", "")
    result = lab.aproc("run", "app:idle", *words, env={"PYTHONPATH": str(lab.dir / "old")})
    assert result.returncode == 2 and f"{library} 0.9.1 is too old" in result.stderr


@pytest.mark.slow
def test_a_master_of_0_2_restarts_into_this_release_under_load(lab, release_0_2):
    lab.app("""
        async def web(scope, receive, send):
            assert scope["type"] == "http"
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": aproc.__version__.encode()})
        def job(): pass
    """)
    lab.write("aproc.toml", """
        [workers]
        web = { run = "app:web", asgi = true, bind = 0, count = 2, uvicorn.access_log = false }
        single = { run = "app:idle", singleton = true }
        nightly = { run = "app:job", cron = "@daily" }
        program = { command = "sleep 1000" }
    """)  # fmt: skip
    installed = lab.dir / "site/aproc"
    installed.parent.mkdir()
    installed.symlink_to(release_0_2 / "aproc")
    master = lab.spawn([*APROC, "run"], env={"PYTHONPATH": str(installed.parent)}).up()
    port = master.port("web")
    with Load(lambda: get(port)) as load:
        until(lambda: load.replies[200, "0.2.0"])
        installed.unlink()
        installed.symlink_to(ROOT / "aproc")
        assert "aproc restart" in master.ask("reload").stderr
        assert master.ask("status").returncode == 0
        result = master.ask("restart")
        assert result.returncode == 0, result.stderr
        until(lambda: len(load.replies) == 2)
    assert {status for status, _ in load.replies} == {200}
    assert master.status()["pid"] == master.pid and master.ask("reload").returncode == 0
    master.signal(signal.SIGTERM)
    assert master.wait() == 0
