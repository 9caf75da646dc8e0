"""Starting, scaling, draining and dying."""

import os
import random
import re
import resource
import signal
import time
from contextlib import suppress

import psutil
import pytest
from lab import APROC, alive, kill, until

from aproc._wire import signals

PORTABLE = pytest.mark.parametrize("env", [{}, {"APROC_PORTABLE": "1"}], ids=["linux", "posix"])


@PORTABLE
@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_workers_run_under_titles_and_stop_cleanly(lab, env, loop):
    lab.app("""
        async def worker(ctx):
            ctx.log.info("100% here")
            note("loop", module=type(asyncio.get_running_loop()).__module__, id=ctx.id, name=ctx.name)
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 3, "--loop", loop, env=env)
    assert sorted(note.index for note in lab.notes("start")) == [0, 1, 2]
    assert {note.module.split(".")[0] for note in lab.notes("loop")} == {loop}
    assert len({note.id for note in lab.notes("loop")}) == 3
    titles = [" ".join(p.cmdline()).strip() for p in (psutil.Process(master.pid), *master.tree())]
    assert sorted(titles) == [
        "aproc: master app:worker",
        "aproc: template worker",
        *(f"aproc: worker worker.{index}" for index in range(3)),
    ]
    victim = master.pids()[0]
    kill(victim)
    until(lambda: len(set(master.pids()) - {victim}) == 3)
    assert master.ask("stop", env=env).returncode == 0
    assert master.wait() == 0
    assert "INFO [worker.2] 100% here" in master.log
    assert not lab.processes() and not lab.run_files()


def test_sigterm_to_each_new_worker_takes_only_that_worker(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 2)
    bystander, victim = master.pids()
    template = psutil.Process(master.templates()[0])

    def newcomer():
        for child in template.children():
            with suppress(ProcessLookupError):
                if child.pid not in seen and os.getpgid(child.pid) == child.pid:
                    return child.pid

    seen = {bystander}
    for _ in range(50):
        kill(victim, signal.SIGTERM)
        seen.add(victim)
        while not (victim := newcomer()):
            pass
    until(lambda: set(master.pids()) == {bystander, victim})


@pytest.mark.parametrize(
    "place",
    [
        "type('Litter', (), {'__del__': lambda _: halt()})()",
        "type('Litter', (), {'__del__': lambda _: halt_and_cancel()})()",
        "try: halt()\n            except BaseException: raise ImportError('half loaded')",
    ],
    ids=["a finalizer", "a finalizer, with a cancellation", "a module that turns it into an error"],
)
def test_a_sigterm_ends_an_import_wherever_it_lands(lab, place):
    lab.app(f"""
        def halt():
            signal.raise_signal(signal.SIGTERM)
        def halt_and_cancel():
            # Python runs no handler during this call, so it finds both signals waiting after it.
            os.system("kill -TERM $PPID; kill -{signals.CANCEL:d} $PPID")
        if flag("halt"):
            os.unlink("halt")
            {place}
            time.sleep(600)
    """)
    master = lab.run("app:idle", "-n", 1, "--grace", 600)
    lab.flag("halt")
    kill(master.pids()[0])
    until(lambda: "stopped (it received SIGTERM)" in master.log)
    assert "Traceback" not in master.log


@pytest.mark.slow
def test_sigterm_at_any_moment_of_the_start_leaves_nothing(lab):
    lab.app("time.sleep(0.2)")
    chance = random.Random(1)
    for _ in range(25):
        master = lab.start("run", "app:idle", "-n", 4, "--pidfile", "m.pid")
        time.sleep(chance.uniform(0, 0.5))
        master.signal(signal.SIGTERM)
        assert master.wait(10) in (0, -signal.SIGTERM), master.log
        assert not lab.processes()
        assert master.ask("status").returncode == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_one_signal_to_the_whole_tree_lets_jobs_finish(lab, number):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            while True:
                async with ctx.job():
                    note("begun")
                    await wait_for_flag("go")
                    await asyncio.sleep(0)  # or, once the flag is there, it would block its loop
                    note("finished")
    """)
    master = lab.run("app:worker", "-n", 3)
    lab.noted("begun", 3)
    for process in (psutil.Process(master.pid), *master.tree()):
        process.send_signal(number)
    master.signal(signal.SIGTERM)
    until(lambda: master.status()["state"] == "stopping")
    lab.flag("go")
    assert master.wait() == 0
    assert len(lab.notes("finished")) == len(lab.notes("begun"))


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGQUIT])
def test_a_second_interrupt_or_quit_forces(lab, second):
    lab.app("async def worker(ctx): await idle(ctx); await asyncio.sleep(1000)")
    master = lab.run("app:worker", "-n", 2, "--grace", 500)
    master.signal(signal.SIGINT)
    until(lambda: master.status()["state"] == "stopping")
    time.sleep(0.3)  # or it is an echo of the first
    master.signal(second)
    assert master.wait() == 1


@pytest.mark.slow
def test_mass_kills_are_each_logged_once_and_leak_nothing(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 16, "--max-backoff", 0)
    process = psutil.Process(master.pid)
    (template,) = map(psutil.Process, master.templates())
    before = process.num_fds(), template.num_fds()
    killed = []
    for _ in range(20):
        pids = until(lambda: len(now := set(master.pids()) - set(killed)) == 16 and now)
        killed += pids
        for pid in pids:
            kill(pid)
    until(lambda: len(set(master.pids()) - set(killed)) == 16)
    # The master does not wait over a second for a template that is kept from the CPU.
    death = (
        r"\(PID (\d+)\) (?:was killed by SIGKILL|ended, and its status was lost.*); restarting it"
    )
    until(lambda: len(re.findall(death, master.log)) >= len(killed))
    assert sorted(map(int, re.findall(death, master.log))) == sorted(killed)
    until(lambda: process.num_fds() <= before[0] and template.num_fds() <= before[1])
    assert len(master.tree()) == 17


@PORTABLE
def test_killed_master_drains_its_workers_and_the_next_waits_for_them(lab, env):
    lab.app("""
        async def worker(ctx):
            if flag("second"):
                return await idle(ctx)
            ctx.ready()
            note("first")
            if ctx.index == 1:
                async with ctx.job():
                    await wait_for_flag("second")
                    await asyncio.sleep(0.3)
                    print("x" * 200_000)
                    note("finished")
            elif ctx.index == 2:
                hold_gil()
            await ctx.wait_stop()
    """)
    words = ("app:worker", "-n", 3, "--grace", 2, "--kill-after", 1)
    first = lab.run(*words, env=env)
    old = [note.pid for note in lab.noted("first", 3)]
    first.signal(signal.SIGKILL)
    first.wait()
    lab.flag("second")
    second = lab.start("run", *words, env=env)
    lab.noted("start")
    assert not any(map(alive, old))
    assert len(lab.notes("finished")) == 1
    assert "x" * 200_000 + "\n" in first.log
    assert second.up().stop() == 0


def test_workers_outlive_their_template_but_not_both_parents(lab):
    lab.app("""
        async def worker(ctx):
            note("child", child=subprocess.Popen(["sleep", "1000"]).pid)
            ctx.ready()
            await wait_for_flag("block")
            note("blocking")
            hold_gil()
    """)
    master = lab.run("app:worker", "-n", 3)
    pids = master.pids()
    kill(first := master.templates()[0])
    until(lambda: master.templates() not in ([], [first]))
    assert master.pids() == pids
    kill(pids[0])
    until(lambda: len(set(master.pids()) - {pids[0]}) == 3)
    until(lambda: f"(PID {pids[0]}) was killed by SIGKILL" in master.log)
    until(lambda: not alive(next(n.child for n in lab.notes("child") if n.pid == pids[0])))
    lab.flag("block")
    lab.noted("blocking", 3)
    for pid in (*master.templates(), master.pid):
        kill(pid)
    until(lambda: not lab.processes(), 10)


def test_while_no_template_can_be_made_the_survivors_go_on(lab):
    lab.app("assert not flag('down')")
    master = lab.run("app:idle", "-n", 2, "--max-backoff", 0.2, "--preload", "true")
    is_orphan, victim = master.pids()
    down = lab.flag("down")
    kill(master.templates()[0])
    kill(victim)
    until(lambda: "keeping the workers that are left" in master.log)
    assert [w["state"] for w in master.group()["workers"]] == ["ready", "backoff"]
    down.unlink()
    until(lambda: len(master.pids()) == 2)
    assert is_orphan in master.pids()


@pytest.mark.parametrize("preload", ["false", "true"])
def test_a_hanging_import_dies_with_its_master(lab, preload):
    lab.app("note('importing'); hold_gil()")
    master = lab.start("run", "app:idle", "--preload", preload, "--kill-after", 1)
    lab.noted("importing")
    master.signal(signal.SIGKILL)
    until(lambda: not lab.processes(), 10)


def test_a_workers_subprocess_goes_with_it_and_no_other_does(lab):
    lab.app("""
        async def worker(ctx):
            note("child", index=ctx.index, child=subprocess.Popen(["sleep", "1000"]).pid)
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            signal.signal(signal.SIGUSR2, lambda *_: os._exit(3))
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 4)
    children = {note.index: note for note in lab.notes("child")}
    for index, number in enumerate((signal.SIGUSR2, signal.SIGKILL, signal.SIGTERM)):
        kill(children[index].pid, number)
        until(lambda: not alive(children[index].child))
        assert alive(children[3].child)
    assert master.stop() == 0
    assert not lab.processes()


def test_a_plain_worker_is_cancelled_at_once_and_the_log_says_where(lab):
    lab.app("""
        async def worker(ctx):
            try:
                while True:
                    await asyncio.sleep(1)
            finally:
                await asyncio.sleep(0.1)
                note("cleaned")
    """)
    master = lab.run("app:worker", "-n", 1, "--grace", 500)
    assert master.group()["workers"][0]["kind"] == "plain"
    assert master.stop() == 0
    assert lab.notes("cleaned")
    assert re.search(r"was cancelled at \S+app.py:\d+ in worker", master.log)


@pytest.mark.parametrize(
    ("body", "evidence"),
    [
        (
            """
            while True:
                try:
                    await asyncio.sleep(1000)
                except asyncio.CancelledError:
                    pass
            """,
            "await asyncio.sleep(1000)",
        ),
        (
            """
            threading.Thread(target=time.sleep, args=(1000,), name="straggler").start()
            await ctx.wait_stop()
            """,
            "Thread straggler",
        ),
    ],
    ids=["swallows-cancellation", "will-not-exit"],
)
def test_a_stubborn_worker_ends_by_the_deadline(lab, body, evidence):
    lab.app("\n        async def worker(ctx):\n            ctx.ready(); ctx.stopping" + body)
    master = lab.run("app:worker", "-n", 1, "--grace", 0.3, "--kill-after", 0.5)
    result = master.ask("stop")
    assert (result.returncode, master.wait()) == (1, 1)
    assert "kill_after" in result.stderr
    assert evidence in master.log


def test_scale_by_command_and_by_signal(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 2)
    first = master.pids()
    assert master.ask("scale", 5).returncode == 0
    assert master.pids()[:2] == first and len(master.pids()) == 5
    assert master.ask("scale", 1).returncode == 0
    assert [w["pid"] for w in master.group()["workers"]] == first[:1]
    master.signal(signal.SIGTTIN)
    until(lambda: len(master.pids()) == 2)
    master.signal(signal.SIGTTOU)
    until(lambda: master.pids() == first[:1])
    assert master.ask("scale", 1025).returncode == 2
    assert "did you mean 'idle'" in master.ask("scale", 2, "--group", "idel").stderr


@pytest.mark.slow
def test_256_workers_start_under_a_soft_limit_of_1024_and_keep_that_limit(lab):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048:
        pytest.skip("the hard limit is too low")
    lab.app("""
        import resource
        async def worker(ctx):
            note("limit", soft=resource.getrlimit(resource.RLIMIT_NOFILE)[0], fds=len(os.listdir("/dev/fd")))
            await idle(ctx)
    """)
    shell = ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"]
    master = lab.spawn([*shell, *APROC, "run", "app:worker", "-n", 256]).up()
    assert len(master.pids()) == 256
    assert len({(note.soft, note.fds) for note in lab.notes("limit")}) == 1
    assert lab.notes("limit")[0].soft == 1024
    assert master.stop() == 0


@pytest.mark.parametrize("how", ["alone", "in a forced stop"])
def test_the_shared_memory_of_a_killed_worker_is_removed(lab, how):
    lab.app("""
        async def worker(ctx):
            from multiprocessing.shared_memory import SharedMemory
            memory = SharedMemory(create=True, size=1)
            while not any(os.getpgid(int(pid)) == int(pid) for pid in children()):
                await asyncio.sleep(0.01)
            note("made", name=memory.name)
            await idle(ctx)

        def children():
            with open(f"/proc/self/task/{os.getpid()}/children") as file:
                return file.read().split()
    """)
    master = lab.run("app:worker", "-n", 1)
    (made,) = lab.noted("made")
    path = f"/dev/shm/{made.name}"
    assert os.path.exists(path)
    kill(made.pid) if how == "alone" else master.ask("stop", "--force")
    until(lambda: not os.path.exists(path))
