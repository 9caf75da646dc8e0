"""`aproc restart`: the old workers serve until the new ones are ready, and on if they never are."""

import itertools
import os
import resource
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from lab import ROOT, Load, alive, fixed_port, get, kill, raise_protocol, until

pytestmark = pytest.mark.slow

WEB = """
    async def web(scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            note("starting")
            while flag("slow"):
                await asyncio.sleep(0.01)
            await send({"type": "lifespan.startup." + ("failed" if flag("down") else "complete")})
            await receive()
            return await send({"type": "lifespan.shutdown.complete"})
        if scope["path"] == "/long":
            note("open")
            await wait_for_flag("go")
        print("served", scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": str(os.getpid()).encode()})
"""


@pytest.fixture
def master(lab):
    lab.app(WEB)
    return lab.run("app:web", "--asgi", "-b", 0, "-n", 2, "--uvicorn", "access_log=false")


def serving(port):
    return int(get(port)[1])


def test_an_open_request_delays_nobody(lab, master):
    port, old = master.port(), master.pids()
    with ThreadPoolExecutor() as pool, Load(lambda: get(port)[0]) as load:
        long = pool.submit(get, port, "/long", 90)
        lab.noted("open")
        for _ in range(3):
            assert master.ask("restart").returncode == 0
        assert serving(port) not in old
        (group,) = master.status()["groups"]
        assert any(each["pid"] in old and each["state"] == "draining" for each in group["workers"])
        lab.flag("go")
        assert int(long.result()[1]) in old
    assert set(load.replies) == {200} and master.stop() == 0
    assert master.log.count("served /\n") == load.replies[200] + 1


def test_the_old_workers_serve_and_count_as_ready_meanwhile(lab, master):
    port, old = master.port(), master.pids()
    slow, client = lab.flag("slow"), lab.start("restart")
    lab.noted("starting", 4)
    assert serving(port) in old and master.ask("health").returncode == 0
    assert master.group()["state"] == "running" and master.pids() == old
    slow.unlink()
    assert client.wait() == 0
    until(lambda: not any(map(alive, old)))


@pytest.mark.parametrize("then", ["reload", "restart", "crash", "stop", "kill"])
def test_a_start_that_fails_leaves_the_old_workers_serving(lab, master, then):
    port, old = master.port(), master.pids()
    down = lab.flag("down")
    result = master.ask("restart")
    assert result.returncode == 1 and "lifespan start-up failed" in result.stderr
    assert serving(port) in old and master.ask("health").returncode == 0
    down.unlink()
    if then == "crash":
        kill(old[0])
    elif then == "kill":
        master.signal(signal.SIGKILL)
    else:
        assert master.ask(then).returncode == 0
    if then == "crash":
        until(lambda: len(set(master.pids()) - {old[0]}) == 2)
        assert old[1] in master.pids() and master.group()["generation"] == 1
        return
    until(lambda: not any(map(alive, old)))
    assert then in ("stop", "kill") or serving(port) not in old


@pytest.mark.parametrize(
    "flaw",
    ["ctx.ready(); await asyncio.sleep(0); 1 / ctx.index", "await asyncio.sleep(2); 1 / 0"],
    ids=["one of them dies once it is ready", "a connect fails late"],
)
def test_new_workers_are_held_to_the_test_of_a_reload(lab, flaw):
    lab.app("worker = idle")
    master = lab.run("app:worker", "-n", 2, "--max-backoff", 0)
    old = master.pids()
    lab.app(f"async def worker(ctx):\n    {flaw}\n    await idle(ctx)")
    result = master.ask("restart")
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr
    assert master.pids() == old


def test_a_scaled_count_and_the_counters_are_kept(lab, master):
    assert master.ask("scale", 3).returncode == 0 and serving(master.port())
    until(lambda: master.group()["jobs"] == 1)
    assert master.ask("restart").returncode == 0
    assert (len(master.pids()), master.group()["jobs"]) == (3, 1)


def test_the_groups_stay_in_the_order_of_the_file(lab):
    lab.app("def job(): pass")
    web, tick = '[workers.web]\nrun = "app:idle"\ncount = 1', '[workers.tick]\nrun = "app:job"'
    lab.write("aproc.toml", f'{web}\n{tick}\ncron = "@yearly"')
    master = lab.run()
    assert master.ask("restart").returncode == 0
    assert [group["name"] for group in master.status()["groups"]] == ["web", "tick"]


def test_a_batch_finishes_and_is_not_run_twice(lab):
    lab.app("async def job():\n    note('run'); await wait_for_flag('go'); note('done')")
    master = lab.run("app:job", "--cron", "* * * * * *", "--grace", 0.1, "--kill-after", 0.1)
    (run,) = lab.noted("run")
    assert master.ask("restart").returncode == 0
    until(lambda: master.group()["skipped"] > 1)
    assert len(lab.notes("run")) == 1
    lab.flag("go")
    assert lab.noted("done")[0].pid == run.pid and lab.noted("run", 2)


def test_a_batch_from_before_that_fails_shows_why(lab):
    lab.app("""
        async def job():
            if not flag("go"):
                note("run"); await wait_for_flag("go")
                raise ValueError("no such" + " table")
    """)
    master = lab.run("app:job", "--cron", "* * * * * *")
    lab.noted("run")
    assert master.ask("restart").returncode == 0
    lab.flag("go")
    until(lambda: "failed: ValueError" in master.log)
    until(lambda: master.log.count("Traceback") == 1)


def test_a_batch_from_before_keeps_its_timeout(lab):
    lab.app("async def job():\n    note('run'); await asyncio.sleep(600)")
    master = lab.run("app:job", "--cron", "* * * * * *", "--job-timeout", 5, "--grace", 0)
    (run,) = lab.noted("run")
    assert master.ask("restart").returncode == 0
    until(lambda: not alive(run.pid))


def test_a_tick_that_falls_in_a_restart_runs_late(lab):
    lab.app("""
        note("import")
        while flag("slow") and os.path.getsize("notes") and open("notes").read().count("import") > 2:
            time.sleep(0.01)
        def job():
            note("run")
    """)
    tick = time.gmtime(due := time.time() + 12)
    schedule = f"{tick.tm_sec} {tick.tm_min} * * * *"
    master = lab.run("app:job", "--cron", schedule, "--timezone", "UTC")
    slow, client = lab.flag("slow"), lab.start("restart")
    until(lambda: time.time() > due + 1)
    slow.unlink()
    assert client.wait() == 0 and lab.noted("run") and master.stop() == 0
    assert len(lab.notes("run")) == 1


def test_a_singleton_with_a_lease_never_overlaps_itself(lab, redis_server):
    lab.app("async def one(ctx):\n    await idle(ctx); await asyncio.sleep(0.2); note('end')")
    master = lab.run("app:one", "--singleton", "--lock", redis_server.url, "--lock-name", "one")
    assert master.ask("restart").returncode == 0
    lab.noted("start", 2)
    assert master.stop() == 0
    assert [note.kind for note in lab.notes()] == ["start", "end"] * 2


def test_a_reload_says_what_needs_a_restart(lab):
    lab.app()
    lab.write("aproc.toml", group := '[workers.w]\nrun = "app:idle"\ncount = 1')
    master = lab.run()
    lab.write("aproc.toml", f"metrics = 0\n{group}")
    assert "the change to metrics needs `aproc restart`" in master.ask("reload").stderr
    assert master.ask("restart").returncode == 0 and "/metrics" in master.log


@pytest.fixture
def installed(lab):
    """A copy of aproc that a test can upgrade or break."""
    home = lab.dir / "site-packages" / "aproc"
    shutil.copytree(ROOT / "aproc", home, ignore=shutil.ignore_patterns("__pycache__"))
    lab.env["PYTHONPATH"] = str(home.parent)
    return home


def test_a_template_that_is_slow_to_start_holds_no_port_that_a_restart_moves(lab):
    def configure(host):
        lab.write("aproc.toml", f'[workers.w]\nrun = "app:idle"\nbind = "{host}:{port}"\ncount = 1')

    slow = "if 'aproc._child.template' in sys.orig_argv[-1]: __import__('time').sleep(1.5)"
    lab.library("sitecustomize.py", slow)
    lab.app("async def idle(ctx): await ctx.serve(print)")
    port = fixed_port()
    configure("127.0.0.1")
    master = lab.run()
    configure("localhost")
    assert master.ask("restart").returncode == 0


def test_a_missing_dependency_of_the_master_refuses_the_restart(lab, installed, master):
    (installed.parent / "aiorwlock.py").write_text("raise ImportError('gone')")
    result = master.ask("restart")
    assert "nothing was restarted" in result.stderr and serving(master.port())


@pytest.mark.parametrize("loss", ["template", "worker"])
def test_an_upgraded_master_that_loses_something_restarts_by_itself(lab, installed, loss):
    lab.app("""
        async def worker(ctx):
            async with aproc.Pool(1) as pool:
                note("sum", value=await pool.call(sum, [1, 2]))
                ctx.ready()
                await ctx.wait_stop()
    """)
    master = lab.spawn([sys.executable, "-m", "aproc", "run", "app:worker", "-n", 1]).up()
    lab.noted("sum")
    raise_protocol(installed)
    kill((master.templates() if loss == "template" else master.pids())[0])
    lab.noted("sum", 2)
    assert "restarting: aproc itself has been upgraded" in master.log


def test_a_full_run_directory_does_not_end_the_service(lab, pid_namespace):
    lab.app(WEB)
    lab.run_dir.mkdir(0o700)
    script = f"""
        mount -t tmpfs -o size=64k,mode=700 tmpfs run
        {sys.executable} -m aproc run app:web --asgi -b 0 -n 1 &
        until {sys.executable} -m aproc health; do sleep 0.1; done
        cat /dev/zero > run/filler
        {sys.executable} -m aproc restart && {sys.executable} -m aproc stop && echo survived
        kill $!; wait
    """
    result = lab.execute(["unshare", "--mount", "sh", "-c", script])
    assert "survived" in result.stdout, result.stderr


def test_a_kept_worker_that_finishes_is_not_run_again(lab):
    lab.app("async def once(ctx): note('run'); ctx.ready(); await wait_for_flag('go')")
    master = lab.run("app:once", "-n", 1, "--on-reload", "keep")
    assert master.ask("restart").returncode == 0
    lab.flag("go")
    assert master.wait() == 0 and len(lab.notes("run")) == 1


def test_a_forced_stop_of_a_kept_group_kills_it_and_says_so(lab):
    lab.app("async def deaf(ctx): ctx.ready(); ctx.stopping; await asyncio.sleep(600)")
    master = lab.run("app:deaf", "-n", 1, "--on-reload", "keep", "--grace", 600)
    (pid,) = master.pids()
    assert master.ask("restart").returncode == 0
    gentle = lab.start("stop", "deaf")
    until(lambda: master.group()["state"] == "stopping")
    result = master.ask("stop", "deaf", "--force")
    assert gentle.wait() == 1
    assert result.returncode == 1 and f"(PID {pid})" in result.stderr and not alive(pid)
    assert master.ask("stop", "deaf").returncode == 0


def test_a_restart_that_fails_cuts_no_job_of_the_new_workers_short(lab):
    lab.app("worker = idle")
    master = lab.run("app:worker", "-n", 2, "--grace", 0.2, "--max-backoff", 0)
    lab.app("""
        async def worker(ctx):
            if ctx.index:
                await wait_for_flag("working")
                raise OSError("no database")
            ctx.ready()
            async with ctx.job():
                open("working", "w").close()
                await wait_for_flag("go")
                note("finished")
    """)
    assert master.ask("restart").returncode == 1
    until(lambda: "has work in hand" in master.log)
    lab.flag("go")
    lab.noted("finished")


def test_a_restart_can_bring_in_a_program_that_says_less(lab):
    lab.write("quiet.py", "import time; time.sleep(1000)")
    lab.write("loud.py", """
        import os, socket, time
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
        time.sleep(1000)
    """)  # fmt: skip
    lab.write("aproc.toml", 'workers.p = { command = "python loud.py", ready = "explicit" }')
    master = lab.run()
    lab.write("aproc.toml", 'workers.p = { command = "python quiet.py", start_timeout = 20 }')
    assert master.ask("restart").returncode == 0


def test_a_renamed_group_that_fails_leaves_the_old_one_serving(lab):
    lab.app(WEB)
    config = f'[workers.web]\nrun = "app:web"\nasgi = true\nbind = {fixed_port()}\ncount = 1'
    lab.write("aproc.toml", config)
    master = lab.run()
    port, old = master.port(), master.pids()
    lab.write("aproc.toml", config.replace("workers.web", "workers.site"))
    down = lab.flag("down")
    assert master.ask("restart").returncode == 1
    assert master.pids("web") == old and serving(port) in old
    down.unlink()
    assert master.ask("reload").returncode == 0 and master.pids("site")
    until(lambda: not alive(old[0]))


def test_a_lone_stop_first_group_that_fails_is_tried_again(lab):
    lab.app("async def one(ctx):\n    assert not flag('down')\n    await idle(ctx)")
    master = lab.run("app:one", "--singleton", "--max-backoff", 0.2)
    down = lab.flag("down")
    assert master.ask("restart").returncode == 1 and master.ask("health").returncode == 1
    down.unlink()
    until(lambda: master.ask("health").returncode == 0)


@pytest.fixture
def held_up(lab, redis_server, installed):
    """A master, and an upgrade that is waiting for its batch."""
    lab.app("async def job():\n    note('run'); await wait_for_flag('go')")
    lab.write("aproc.toml", f"""
        [workers.n]
        run = "app:job"
        cron = "* * * * * *"
        lock = "{redis_server.url}"
        lock_name = "n"
    """)  # fmt: skip
    master = lab.run()
    lab.noted("run")
    raise_protocol(installed)
    client = lab.start("restart")
    until(lambda: master.group()["state"] == "stopping")
    return master, client


def test_a_file_that_is_broken_while_a_restart_waits_refuses_it(lab, held_up):
    master, client = held_up
    lab.write("aproc.toml", "[workers")
    lab.flag("go")
    assert client.wait() == 1 and "nothing was restarted" in client.log
    assert lab.noted("run", 2) and master.group()["state"] == "running"


def test_a_group_that_is_stopped_while_a_restart_waits_stays_stopped(lab, held_up):
    master, client = held_up
    stop = lab.start("stop", "n", "--force")
    assert client.wait() == stop.wait() == 0
    assert master.group()["state"] == "stopped"


def test_a_run_that_spans_a_restart_is_recorded(lab):
    lab.app("async def job():\n    note('run'); await wait_for_flag('go')")
    master = lab.run("app:job", "--cron", "@yearly")
    trigger = lab.start("trigger", master.group()["name"])
    lab.noted("run")
    assert master.ask("restart").returncode == 0
    assert trigger.wait() == 1 and "a run or a drain that had begun goes on" in trigger.log
    lab.flag("go")
    until(lambda: master.group()["last_success"])
    assert master.ask("restart").returncode == 0
    assert (master.group()["last_outcome"], master.group()["jobs"]) == ("finished", 1)


def test_a_kept_group_still_alerts_scales_and_is_watched_for_stalls(lab):
    lab.app("""
        def backlog(): return 1000 * flag("flood")
        def page(alert): note("alert")
        async def worker(ctx):
            ctx.ready()
            while not await ctx.wait_stop(0.02):
                while flag(f"stall{os.getpid()}"): time.sleep(0.02)
    """)
    lab.write("aproc.toml", """
        [workers.w]
        run = "app:worker"
        on_reload = "keep"
        stall_timeout = 2
        backlog_probe = "app:backlog"
        scale = { min = 1, max = 3, per_worker = 10 }
        alert = { above = 10, for = 0, call = "app:page" }
    """)  # fmt: skip
    master = lab.run()
    (old,) = master.pids()
    assert master.ask("restart").returncode == 0 and master.pids() == [old]
    lab.flag("flood")
    assert lab.noted("alert") and until(lambda: len(master.pids()) == 3)
    lab.flag(f"stall{old}")
    until(lambda: f"(PID {old}) was killed because its loop was blocked" in master.log)


@pytest.mark.parametrize("has_a_lease", [False, True])
def test_a_singleton_with_a_bug_goes_back_to_the_old_code(lab, redis_server, has_a_lease):
    lab.app("one = idle")
    lease = ["--lock", redis_server.url, "--lock-name", "one"] if has_a_lease else []
    master = lab.run("app:one", "--singleton", *lease)
    lab.app("async def one(ctx): undefined")
    result = master.ask("restart")
    assert result.returncode == 1 and "NameError" in result.stderr
    assert [note.generation for note in lab.noted("start", 2)] == [1, 1]
    until(lambda: master.ask("health").returncode == 0)


def test_a_kept_singleton_holds_its_guard_and_its_lease_throughout(lab, redis_server):
    lab.app()
    lease = "--lock", redis_server.url, "--lock-name", "one", "--lock-ttl", 12
    master = lab.run("app:idle", "--singleton", "--on-reload", "keep", *lease)
    old, value = master.pids(), redis_server.client.get("aproc:{one}:lease")
    assert master.ask("restart").returncode == 0
    assert lab.aproc("once", "app:idle").returncode == 75
    redis_server.client.pexpire("aproc:{one}:lease", 5000)
    until(lambda: redis_server.client.pttl("aproc:{one}:lease") > 5000)
    assert master.pids() == old and redis_server.client.get("aproc:{one}:lease") == value
    assert master.stop() == 0 and not redis_server.client.exists("aproc:{one}:lease")


@pytest.mark.parametrize("when", ["before", "after"])
def test_kept_workers_outlive_their_template(lab, when):
    lab.app()
    master = lab.run("app:idle", "-n", 2, "--on-reload", "keep")
    old, (template,) = master.pids(), master.templates()
    lab.app("raise SystemExit('the new code must not run')")
    if when == "after":
        assert master.ask("restart").returncode == 0
    kill(template)
    until(lambda: "a new one is starting" in master.log)
    assert master.ask("restart").returncode == 0 and master.pids() == old
    kill(old[0])
    assert lab.noted("start", 3) and old[1] in master.pids() and master.stop() == 0


def test_commands_that_come_during_a_restart_wait_for_it(lab):
    lab.app("def job(): note('run')")
    lab.write("aproc.toml", """
        release = "touch releasing; while test -e slow; do sleep 0.02; done"
        workers.nightly = { run = "app:job", cron = "@yearly" }
        workers.w = { run = "app:idle", count = 1 }
    """)  # fmt: skip
    master = lab.run()
    (lab.dir / "releasing").unlink()
    slow, restart = lab.flag("slow"), lab.start("restart")
    until((lab.dir / "releasing").exists)
    others = [lab.start("trigger", "nightly"), lab.start("scale", 2)]
    until(lambda: all(each.is_connected() for each in others))
    slow.unlink()
    assert [each.wait() for each in (restart, *others)] == [0, 0, 0]
    assert len(lab.notes("run")) == 1 and len(master.pids("w")) == 2


def test_a_restart_with_no_descriptors_left_names_the_cause(lab, master):
    process = psutil.Process(master.pid)
    limits, taken = process.rlimit(resource.RLIMIT_NOFILE), os.listdir(f"/proc/{master.pid}/fd")
    free = (number for number in itertools.count() if str(number) not in taken)
    process.rlimit(resource.RLIMIT_NOFILE, (next(itertools.islice(free, 3, None)), limits[1]))
    result = master.ask("restart")
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert "Too many open files" in result.stderr and "None" not in result.stderr
    assert serving(master.port())


def test_restarts_leave_the_master_with_the_same_descriptors_and_its_recent_output(lab, master):
    def count():
        until(lambda: len(master.group()["workers"]) == 2 and len(master.templates()) == 1)
        return psutil.Process(master.pid).num_fds()

    get(master.port(), "/before")
    before = count()
    for _ in range(2):
        assert master.ask("restart").returncode == 0
    until(lambda: count() <= before)
    assert "served /before" in master.ask("logs").stdout


def test_a_reload_works_across_versions_of_one_protocol(lab, installed, master):
    with open(installed / "__init__.py", "a") as file:
        file.write('__version__ = "99"\n')
    assert master.ask("reload").returncode == 0 and serving(master.port())


def test_an_upgrade_that_cannot_start_leaves_the_old_workers_serving(lab, installed, master):
    port, old = master.port(), master.pids()
    raise_protocol(installed)
    down = lab.flag("down")
    with Load(lambda: get(port)[0]) as load:
        assert master.ask("restart").returncode == 1 and serving(port) in old
        down.unlink()
        assert master.ask("reload").returncode == 0
        until(lambda: not any(map(alive, old)))
    assert set(load.replies) == {200} and master.stop() == 0
