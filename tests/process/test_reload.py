"""Deploys: reload, rollback, restart and --watch, with requests arriving throughout."""

import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lab import ROOT, Load, alive, fixed_port, kill, raise_protocol, talk, until

from aproc import PidFile
from aproc._master.io.listeners import Listeners

SERVER = """
VERSION = {version!r}
async def answer(reader, writer):
    await reader.readline()
    writer.write(VERSION.encode())
async def worker(ctx):
    note("boot", version=VERSION)
    {boot}
    await ctx.serve(answer)
"""


def deploy(lab, version, boot="pass", name="app.py"):
    return lab.app(SERVER.format(version=version, boot=boot), name)


@pytest.mark.parametrize("count", [1, 4])
def test_the_old_code_serves_until_a_slow_new_one_is_ready(lab, count):
    deploy(lab, "old")
    master = lab.run("app:worker", "-n", count, "--bind", 0)
    port, old = master.port(), master.pids()
    with Load(lambda: talk(port)) as load:
        deploy(lab, "new", "await wait_for_flag('go')")
        reload = lab.start("reload")
        newest = lab.noted("boot", 2 * count)[-1]
        until(
            lambda: any(
                w["pid"] == newest.pid and w["uptime"] > 2.5 for w in master.group()["workers"]
            )
        )
        assert master.pids() == old and talk(port) == "old"
        lab.flag("go")
        assert reload.wait() == 0
        until(lambda: not any(map(alive, old)))
        assert talk(port) == "new"
    assert set(load.replies) <= {"old", "new"}


def test_failed_reloads_give_their_cause_and_leave_the_old_code_serving(lab):
    deploy(lab, "old")
    master = lab.run("app:worker", "-n", 2, "--bind", 0, "--start-timeout", 3)
    port = master.port()
    crash = "asyncio.get_running_loop().call_later(0.2, os._exit, 7)"
    for boot, cause in [
        ("def (", "SyntaxError"),
        ("await asyncio.sleep(1000)", "start_timeout"),
        (crash, "exited with code 7"),
        ("raise KeyError('config')", "raise KeyError('config')"),
        ("return", "finished"),
    ]:
        old = master.pids()
        deploy(lab, "new", boot)
        result = master.ask("reload")
        assert result.returncode == 1 and cause in result.stderr
        until(lambda: [w["pid"] for w in master.group()["workers"]] == old)
        kill(old[0])
        until(lambda: len(set(master.pids()) - {old[0]}) == 2)
        assert {talk(port) for _ in range(20)} == {"old"}
    deploy(lab, "fix")
    assert master.ask("reload").returncode == 0
    assert talk(port) == "fix" and master.group()["generation"] == 2
    until(lambda: len(master.templates()) == 1)


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_slow_import_does_not_use_up_a_new_workers_probation(lab, verb):
    lab.app("""
        time.sleep(1.2 * flag("broken"))
        async def worker(ctx):
            if flag("broken"):
                asyncio.get_running_loop().call_later(0.1, os._exit, 7)
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1)
    (old,) = lab.noted("start")
    lab.flag("broken")
    result = master.ask(verb)
    assert result.returncode == 1 and "exited with code 7" in result.stderr and alive(old.pid)


def test_a_failure_late_in_a_rollout_brings_back_the_slots_already_moved(lab):
    deploy(lab, "old")
    master = lab.run("app:worker", "-n", 3, "--bind", 0, "--surge", 1)
    port = master.port()
    deploy(lab, "new", "assert ctx.index < 2")
    with Load(lambda: talk(port)):
        reload = lab.start("reload")
        while reload.process.poll() is None:
            states = [worker["state"] for worker in master.group()["workers"]]
            assert states.count("ready") >= 3 and len(states) <= 4
    assert reload.wait() == 1
    until(lambda: [w["generation"] for w in master.group()["workers"]] == [1, 1, 1])
    assert [n.version for n in lab.notes("boot")][3:] == ["new"] * 3 + ["old"] * 2


def test_a_refused_reload_gives_its_workers_a_second_to_go_before_it_answers(lab):
    deploy(lab, "old")
    master = lab.run("app:worker", "-n", 2, "--bind", 0)
    lab.app("""
        async def worker(ctx):
            if ctx.index:
                await wait_for_flag("up")
                note("failing")
                raise ValueError
            ctx.ready()
            open("up", "w").close()
            await ctx.wait_stop()
            await asyncio.sleep(0.5)
            note("gone")
    """)
    assert master.ask("reload").returncode == 1
    answered = time.monotonic()
    assert (
        any(n.at < answered for n in lab.notes("gone")) or answered > lab.notes("failing")[0].at + 1
    )


def test_requests_during_a_slow_reload_end_on_the_newest_code(lab):
    deploy(lab, "v1")
    master = lab.run("app:worker", "-n", 2, "--bind", 0)
    deploy(lab, "v2", "await wait_for_flag('go')")
    master.signal(signal.SIGHUP)
    lab.noted("boot", 4)
    deploy(lab, "v3")
    waiting = [lab.start("reload"), lab.start("scale", 3)]
    for _ in range(3):
        master.signal(signal.SIGHUP)
        assert master.status()["state"] == "reloading"
    until(lambda: all(each.is_connected() for each in waiting))
    lab.flag("go")
    assert [each.wait() for each in waiting] == [0, 0]
    until(lambda: [w["generation"] for w in master.group()["workers"]] == [3, 3, 3])
    assert master.status()["state"] == "running" and talk(master.port()) == "v3"


@pytest.mark.parametrize("stage", ["import", "boot"])
def test_a_stop_wins_over_a_reload(lab, stage):
    deploy(lab, "v1")
    master = lab.run("app:worker", "-n", 1, "--bind", 0)
    if stage == "import":
        lab.app("note('boot'); time.sleep(1000)")
    else:
        deploy(lab, "v2", "await asyncio.sleep(1000)")
    reload = lab.start("reload")
    lab.noted("boot", 2)
    assert master.ask("stop").returncode == 0
    assert (master.wait(), reload.wait()) == (0, 1)
    assert "stop" in reload.log


@pytest.mark.parametrize("way", ["same-size-edit", "link", "rename", "lazy-import"])
def test_every_usual_way_to_deploy_is_picked_up(lab, way):
    def release(name, version):
        lab.write(
            f"{name}/aproc.toml",
            f'[workers.w]\nrun = "app:worker"\nbind = 0\ncount = 1\nenv.V = "{version}"',
        )
        path = lab.write(f"{name}/version.py", f"V = {version!r}")
        os.utime(path, (1e9, 1e9))
        lab.app(
            ("" if way == "lazy-import" else "import version\n")
            + "async def answer(reader, writer):\n"
            + "    await reader.readline()\n"
            + "    import version\n"
            + "    writer.write((version.V + os.environ['V']).encode())\n"
            + "async def worker(ctx): await ctx.serve(answer)",
            f"{name}/app.py",
        )

    current = lab.dir / "current"
    linked = way in ("link", "lazy-import")
    release("one" if linked else "current", "1")
    if linked:
        current.symlink_to("one")
    master = lab.run("--name", "site", cwd=current, env={"PWD": str(current)})
    release("current" if way == "same-size-edit" else "two", "2")
    if linked:
        (lab.dir / "next").symlink_to("two")
        (lab.dir / "next").rename(current)
    elif way == "rename":
        current.rename(lab.dir / "previous")
        (lab.dir / "two").rename(current)
    assert talk(master.port()) == "11"
    assert lab.aproc("reload", cwd=current).returncode == 0
    assert talk(master.port()) == "22"


def test_a_repointed_link_is_still_the_same_instance(lab):
    for name in ("one", "two"):
        lab.app(name=f"{name}/app.py")
    current = lab.dir / "current"
    current.symlink_to("one")
    lab.start("run", "app:idle", "-n", 1, cwd=current, env={"PWD": str(current)})
    lab.noted("start")
    current.unlink()
    current.symlink_to("two")
    assert lab.aproc("run", "app:idle", cwd=current, env={"PWD": str(current)}).returncode == 75


@pytest.mark.parametrize("daemon", [False, True])
def test_restart_replaces_the_master_and_refuses_no_client(lab, daemon):
    deploy(lab, "old")
    words = ("run", "app:worker", "-n", 2, "--bind", "unix:s.sock", "--pidfile", "m.pid")
    lab.start(*words, "--daemon").wait() if daemon else lab.start(*words).up()
    pid = (lab.dir / "m.pid").read_text()
    try:
        with Load(lambda: talk(lab.dir / "s.sock")):
            lab.app("def (")
            result = lab.aproc("restart")
            assert result.returncode == 1 and "SyntaxError" in result.stderr
            deploy(lab, "new")
            assert lab.aproc("restart").returncode == 0
            assert talk(lab.dir / "s.sock") == "new"
        assert (lab.dir / "m.pid").read_text() == pid
    finally:
        assert lab.aproc("stop").returncode == 0
    assert not (lab.dir / "s.sock").exists()


def test_watch_reloads_on_save_and_survives_broken_edits(lab):
    lab.app("def (")
    master = lab.run("app:worker", "-n", 1, "--bind", "unix:s.sock", "--watch")
    deploy(lab, "v1")
    until(lambda: "worker is up" in master.log)
    lab.app("import nothing_here")
    until(lambda: "nothing_here" in master.log)
    assert talk(lab.dir / "s.sock") == "v1"
    deploy(lab, "v2")
    until(lambda: talk(lab.dir / "s.sock") == "v2")
    assert master.stop() == 0


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_5000_fresh_connections_through_constant_recycling(lab, loop):
    deploy(lab, "ok")
    master = lab.run("app:worker", "-n", 2, "--bind", 0, "--max-jobs", 10, "--loop", loop)
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(talk, [master.port()] * 5000)) == ["ok"] * 5000
    assert len(lab.notes("boot")) > 10
    if listing := subprocess.run(
        f"ss -Hltn sport = :{master.port()}", shell=True, capture_output=True
    ).stdout:
        assert int(listing.split()[2]) > 100  # the shared queue has kept its length
    assert master.stop() == 0


def test_a_worker_that_a_failed_reload_called_off_does_not_fail_a_later_stop(lab):
    lab.app("async def worker(ctx): await idle(ctx)")
    master = lab.run("app:worker", "-n", 2)
    lab.app("""
        async def worker(ctx):
            if ctx.index:
                await wait_for_flag("waiting")
            else:
                assert not ctx.stopping
                open("waiting", "w").close()
                await wait_for_flag("fail")
            raise OSError("no database")
    """)
    assert master.ask("reload").returncode == 1
    master.signal(signal.SIGTERM)
    until(lambda: "stopping" in master.log)
    lab.flag("fail")
    assert master.wait() == 0


def test_a_failed_reload_waits_for_the_job_of_a_worker_that_was_not_yet_ready(lab):
    lab.app("worker = idle")
    master = lab.run("app:worker", "-n", 2, "--grace", 0.2, "--ready", "explicit")
    lab.app("""
        async def worker(ctx):
            if ctx.index:
                await wait_for_flag("working")
                raise OSError("no database")
            async with ctx.job():
                open("working", "w").close()
                await wait_for_flag("go")
                note("finished")
    """)
    assert master.ask("reload").returncode == 1
    until(lambda: "has work in hand" in master.log or "cutting off" in master.log)
    assert "cutting off" not in master.log
    lab.flag("go")
    lab.noted("finished")


def test_a_failed_reload_gives_only_grace_to_a_worker_that_hangs_as_it_starts(lab):
    lab.app("worker = idle")
    master = lab.run("app:worker", "-n", 2, "--grace", 0.2, "--ready", "explicit")
    lab.app("""
        async def worker(ctx):
            if ctx.index:
                await wait_for_flag("connecting")
                raise OSError("no database")
            while True:
                note("connecting")
                open("connecting", "w").close()
                await asyncio.sleep(0)
                await asyncio.get_running_loop().create_future()
    """)
    assert master.ask("reload").returncode == 1
    until(lambda: not alive(lab.notes("connecting")[0].pid))


def test_restart_takes_a_new_name_and_a_new_host_but_not_a_port_in_use(lab):
    def configure(name, bind, metrics=0):
        group = f'[workers.w]\nrun = "app:worker"\nbind = "{bind}"\ncount = 1'
        lab.write("aproc.toml", f'name = "{name}"\nmetrics = "{metrics}"\n{group}')

    deploy(lab, "v1")
    configure("one", f"127.0.0.1:{(port := fixed_port())}")
    master = lab.run()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        configure("one", taken.getsockname()[1])
        assert "nothing was restarted" in lab.aproc("restart").stderr
        configure("one", port, metrics=taken.getsockname()[1])
        assert "nothing was restarted" in lab.aproc("restart").stderr
    configure("two", f"localhost:{port}")
    assert "needs `aproc restart`" in lab.aproc("reload").stderr
    assert lab.aproc("restart").returncode == 0
    assert master.status()["name"] == "two" and talk(port) == "v1"
    assert master.stop() == 0 and not lab.run_files()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('pidfile = "nowhere/m.pid"', "nowhere/m.pid"),
        ('pidfile = "taken.pid"', "already running"),
        ('log_file = "nowhere/m.log"', "cannot open the log file"),
    ],
)
def test_restart_keeps_the_master_if_the_new_one_could_not_have_its_files(lab, setting, cause):
    group = '[workers.w]\nrun = "app:worker"\nbind = "unix:s.sock"\ncount = 1'
    deploy(lab, "v1")
    lab.write("aproc.toml", group)
    master = lab.run()
    lab.write("aproc.toml", f"{setting}\n{group}")
    with PidFile(lab.dir / "taken.pid"):
        result = lab.aproc("restart")
    assert result.returncode == 1 and "nothing was restarted" in result.stderr
    assert cause in result.stderr and talk(lab.dir / "s.sock") == "v1"
    lab.write("aproc.toml", f'pidfile = "new.pid"\nlog_file = "new.log"\n{group}')
    assert lab.aproc("restart").returncode == 0
    assert (lab.dir / "new.pid").exists() and "starting" in (lab.dir / "new.log").read_text()
    assert master.stop() == 0


def test_moving_an_ipv4_listener_keeps_the_queue_of_the_ipv6_one_on_its_port():
    old, port = Listeners(), fixed_port()
    for host in ("127.0.0.1", "[::1]"):
        old.take("w", f"{host}:{port}", False)
    with socket.create_connection(("::1", port)) as waiting:
        new = Listeners.taken_over(old.hand_over())
        taken = [new.take("w", f"{host}:{port}", False)[0] for host in ("localhost", "[::1]")]
        try:
            taken[1].socket(0).settimeout(5)
            with taken[1].socket(0).accept()[0] as served:
                assert served.getpeername() == waiting.getsockname()
        finally:
            new.release(taken)


def test_after_an_upgrade_of_aproc_a_reload_is_refused_and_a_restart_works(lab):
    deploy(lab, "v1")
    package = lab.dir / "lib" / "aproc"
    shutil.copytree(ROOT / "aproc", package, ignore=shutil.ignore_patterns("__pycache__"))
    lab.env["PYTHONPATH"] = str(package.parent)
    master = lab.run("app:worker", "-n", 1, "--bind", "unix:s.sock")
    raise_protocol(package)
    deploy(lab, "v2")
    assert "use `aproc restart`" in master.ask("reload").stderr
    assert talk(lab.dir / "s.sock") == "v1"
    assert master.ask("restart").returncode == 0
    assert talk(lab.dir / "s.sock") == "v2"
    assert master.ask("reload").returncode == 0


def pending(pid):
    mask = int(Path(f"/proc/{pid}/status").read_text().split("ShdPnd:")[1].split()[0], 16)
    return {number for number in range(1, 32) if mask >> (number - 1) & 1}


def test_a_stop_in_the_middle_of_a_restart_wins(lab):
    deploy(lab, "v1")
    lab.write("slow/sitecustomize.py", """
        import os, time
        while "_APROC_HANDOVER" in os.environ and not os.path.exists("go"):
            open("between", "w").close()
            time.sleep(0.01)
    """)  # fmt: skip
    master = lab.run("app:worker", "-n", 1, "--bind", 0, env={"PYTHONPATH": "slow"})
    restart = lab.start("restart")
    until((lab.dir / "between").exists)
    assert lab.aproc("run", "app:worker").returncode == 75
    stop = lab.start("stop")
    until(lambda: signal.SIGTERM in pending(master.pid))
    lab.flag("go")
    assert master.wait() == 0
    restart.wait()
    assert stop.wait() == 0 and "stopped" in stop.log


def test_a_daemon_restarts_behind_a_repointed_link_and_keeps_its_log(lab):
    link = lab.dir / "current"
    for version in ("v1", "v2"):
        deploy(lab, version, name=f"{version}/app.py")
    link.symlink_to("v1")
    inside = {"cwd": link, "env": {"PWD": str(link)}}
    log = lab.aproc("run", "app:worker", "-n", 1, "-b", 0, "--daemon", **inside).stdout.split()[-1]
    try:
        link.unlink()
        link.symlink_to("v2")
        assert lab.aproc("restart", **inside).returncode == 0
    finally:
        assert lab.aproc("stop", **inside).returncode == 0
    assert [note.version for note in lab.notes()] == ["v1", "v2"]
    assert Path(log).read_text().count("starting app:worker") == 2
