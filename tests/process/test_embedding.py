"""The Supervisor inside somebody else's program."""

import asyncio
import functools
import re
import signal
import sys

import pytest
import work
from lab import eventually, kill, until

import aproc
from aproc._master.core import events


def pids(group):
    return [worker.pid for worker in group.status().workers if worker.state == "ready"]


def test_start_scale_reload_stop_and_their_events(on_loop):
    @on_loop
    async def _():
        async with aproc.Supervisor() as supervisor:
            stream = supervisor.events()
            group = await supervisor.start(work.idle, count=2, args=("hello",))
            other = await supervisor.start("work:idle", name="other", count=1)
            assert work.marks() == ["hello", "hello", "idle"]
            await group.scale(3)
            victim = pids(group)[0]
            kill(victim)
            await eventually(lambda: len(set(pids(group)) - {victim}) == 3)
            await group.reload()
            status = supervisor.status()
            assert [(g.name, g.count, g.generation) for g in status.groups] == [
                ("idle", 3, 2),
                ("other", 1, 1),
            ]
            with pytest.raises(aproc.SettingsError, match="already a group"):
                await supervisor.start(work.idle)
            await group.stop()
            await group.wait()
            assert len(pids(other)) == 1 and len(supervisor.status().groups) == 1
        seen = [event async for event in stream]
        assert {"spawned", "ready", "scaled", "reloaded", "draining", "exited"} == {
            e.kind for e in seen
        }
        assert [e.pid for e in seen if "SIGKILL" in e.detail] == [victim]
        assert work.marks().count("drained") == 7


def test_failures_are_raised_and_the_supervisor_goes_on(on_loop):
    @on_loop
    async def _():
        async with aproc.Supervisor() as supervisor:
            with pytest.raises(aproc.StartError, match='raise KeyError\\("at boot"\\)'):
                await supervisor.start(work.crash, count=1)
            for target in (lambda ctx: None, functools.partial(work.idle), _nested()):
                with pytest.raises(aproc.SettingsError, match="top level"):
                    await supervisor.start(target)
            with pytest.raises(aproc.SettingsError, match="pickled"):
                await supervisor.start(work.idle, args=(lambda: 1,))
            with pytest.raises(aproc.SettingsError, match="did you mean 'count'"):
                await supervisor.start(work.idle, cuont=1)
            await (await supervisor.start(work.brief, count=2)).wait()
            doomed = await supervisor.start(work.idle, count=1, max_restarts=0)
            kill(pids(doomed)[0])
            with pytest.raises(aproc.StartError, match="max_restarts"):
                await doomed.wait()


def _nested():
    async def worker(ctx):
        pass

    return worker


@pytest.mark.parametrize("moment", ["starting", "running", "draining"])
def test_cancelling_leaves_no_process(on_loop, lab, moment):
    @on_loop
    async def _():
        async def host():
            async with aproc.Supervisor() as supervisor:
                await supervisor.start(
                    work.stubborn if moment == "draining" else work.idle, count=2, grace=500
                )
                if moment != "draining":
                    await asyncio.Future()

        task = asyncio.create_task(host())
        awaited = {"running": "idle", "draining": "drained"}.get(moment)
        await eventually(lambda: work.marks().count(awaited) == 2 if awaited else lab.processes())
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_slow_reader_of_events_costs_bounded_memory():
    source = events.Events()
    reader = source.subscribe()
    for number in range(5000):
        source.emit("ready", "g", "", index=number)
    source.end()
    dropped, *kept = [event async for event in reader]
    assert dropped.kind == "dropped" and "4000" in dropped.detail
    assert [event.index for event in kept] == list(range(4000, 5000))


def test_the_host_keeps_its_handlers_logging_and_subprocesses(lab):
    lab.app("""
        import logging, uvloop

        async def supervise(name, until):
            async with aproc.Supervisor() as supervisor:
                await supervisor.start(idle, name=name, count=2)
                await until()

        def snapshot():
            handlers = [signal.getsignal(n) for n in signal.valid_signals()]
            logger = logging.getLogger("aproc")
            return handlers, logging.root.handlers[:], logger.handlers[:], logger.level

        async def main():
            termed, over = asyncio.Event(), threading.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, termed.set)
            before = snapshot()
            off_main = threading.Thread(
                target=lambda: asyncio.run(supervise("b", lambda: asyncio.to_thread(over.wait)))
            )
            off_main.start()
            here = asyncio.create_task(supervise("a", asyncio.Future))
            child = await asyncio.create_subprocess_shell("sleep 0.5; exit 7")
            note("waiting")
            await termed.wait()
            assert await child.wait() == 7 and snapshot() == before
            here.cancel()
            await asyncio.wait([here])
            note("cancelled")
            await wait_for_flag("go")
            over.set()
            await asyncio.to_thread(off_main.join)

        if __name__ == "__main__":
            uvloop.run(main())
    """)
    host = lab.spawn([sys.executable, "app.py"])
    lab.noted("start", 4)
    host.signal(signal.SIGTERM)
    lab.noted("cancelled")
    assert len(host.tree()) == 3
    lab.flag("go")
    assert host.wait() == 0 and not host.log


SCRIPT = """
import dataclasses

@dataclasses.dataclass
class Point:
    x: int

def double(point):
    return Point(point.x * 2)

async def greet(ctx, point):
    print("worker", point.x)

async def main():
    async with aproc.Supervisor() as supervisor:
        await (await supervisor.start(greet, count=1, args=(Point(1),))).wait()
    async with aproc.Pool(1) as pool:
        print(await pool.call(double, Point(2)) == Point(4))
"""


@pytest.mark.parametrize("how", [["pkg/app.py"], ["-m", "pkg.app"]], ids=["script", "module"])
def test_functions_and_classes_of_a_guarded_main_work(lab, how):
    lab.write("pkg/__init__.py", "")
    relative = "import pkg; from . import __name__ as _\n" * ("-m" in how)
    lab.app(relative + SCRIPT + "if __name__ == '__main__': asyncio.run(main())", "pkg/app.py")
    result = lab.execute([sys.executable, *how])
    assert (result.stdout, result.stderr) == ("worker 1\nTrue\n", "")


@pytest.mark.parametrize("user", ["supervisor", "pool"])
def test_a_script_with_no_guard_gets_an_error_and_no_fork_loop(lab, user):
    source = SCRIPT if user == "supervisor" else re.sub(r"await \(await.*", "pass", SCRIPT)
    lab.app(source + "note('imported'); asyncio.run(main())")
    result = lab.execute([sys.executable, "app.py"])
    assert result.returncode == 1 and "if __name__ == '__main__'" in result.stderr
    assert len(lab.notes("imported")) == 2


def test_a_supervisor_and_a_pool_work_inside_a_worker_and_die_with_it(lab):
    lab.app("""
        async def worker(ctx):
            async with aproc.Supervisor() as inner, aproc.Pool(1) as pool:
                await inner.start(idle, count=1)
                note("nested", helper=await pool.call(os.getpid))
                ctx.ready()
                await ctx.wait_stop()
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit")
    count = len(lab.processes())
    kill(lab.notes("nested")[0].pid)
    lab.noted("nested", 2)
    until(lambda: len(lab.processes()) == count)
    assert master.stop() == 0


@pytest.mark.parametrize("env", [{}, {"APROC_PORTABLE": "1"}], ids=["linux", "posix"])
def test_a_killed_host_leaves_no_orphan(lab, env):
    lab.app("""
        async def main():
            async with aproc.Supervisor() as supervisor, aproc.Pool(2, grace=0.5, kill_after=0.5) as pool:
                await supervisor.start(idle, count=1)
                note("up")
                await pool.call(hold_gil)
        if __name__ == "__main__":
            asyncio.run(main())
    """)
    host = lab.spawn([sys.executable, "app.py"], env=env)
    lab.noted("up")
    host.signal(signal.SIGKILL)
    until(lambda: not lab.processes(), 15)


async def test_a_reload_that_waits_its_turn_does_not_undo_a_stop(lab):
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start(work.idle, count=1)
        first = asyncio.ensure_future(group.reload())
        await eventually(lambda: len(work.marks()) == 2)
        second = asyncio.ensure_future(group.reload())
        await asyncio.sleep(0)
        await group.stop()
        await asyncio.gather(first, second, return_exceptions=True)
        assert second.exception() and not supervisor.status().groups


async def test_a_restart_reads_the_env_file_again(lab):
    path = lab.write(".env", "GREETING=hello\nWHOM=nobody")
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start(work.greeter, count=1, env_file=path, env={"WHOM": "you"})
        lab.write(".env", "GREETING=goodbye\nWHOM=nobody")
        await group.restart()
    assert [mark for mark in work.marks() if "-" in mark] == ["hello-you", "goodbye-you"]


async def test_a_group_comes_back_with_the_count_that_it_was_scaled_to():
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start(command=["sleep", "600"], count=1)
        await group.scale(2)
        await group.stop()
        await group.start()
        assert len(group.status().workers) == 2


async def test_a_reload_that_fails_after_its_caller_has_left_is_no_error_of_the_loop(lab):
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    path = lab.app("")
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start(f"{path}:idle", count=1)
        lab.app("note('importing')\nwhile not flag('go'): time.sleep(0.01)\nraise KeyError")
        caller = asyncio.ensure_future(group.reload())
        await eventually(lambda: lab.notes("importing"))
        caller.cancel()
        await asyncio.wait([caller])
        lab.flag("go")
        await eventually(lambda: supervisor.status().state == "running")
    assert not errors
