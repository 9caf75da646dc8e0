"""The fork that waits to be the next worker."""

import signal

import psutil
import pytest
from lab import alive, kill, talk, until


def test_the_spare_replaces_a_worker_and_runs_no_code_of_the_app_before(lab):
    lab.app("""
        import random, socket
        socket.setdefaulttimeout(0.001)
        os.register_at_fork(after_in_child=lambda: note("hook", drew=random.random()))
    """)
    master = lab.run("app:idle", "-n", 1, "--max-backoff", 0)
    served = master.pids()
    for _ in range(3):
        spare = master.spare()
        until(lambda: psutil.Process(spare).status() == psutil.STATUS_SLEEPING)
        assert [note.pid for note in lab.notes("hook")] == served
        kill(served[-1])
        served.append(spare)
        until(lambda: master.pids() == served[-1:])
    assert len({note.drew for note in lab.notes("hook")}) == 4


def test_a_worker_made_of_a_spare_is_like_any_other(lab):
    lab.app("""
        import resource
        async def worker(ctx):
            print("hello from", os.getpid())
            async def reply(reader, writer):
                await reader.readline()
                handlers = [getattr(signal.getsignal(n), "__name__", "") for n in range(1, 32)]
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
                limit = resource.getrlimit(resource.RLIMIT_NOFILE)
                opened = len(os.listdir("/proc/self/fd"))
                leads = os.getpgid(0) == os.getpid()
                writer.write(repr((handlers, mask, limit, opened, leads)).encode())
            await ctx.serve(reply)
    """)
    master = lab.run("app:worker", "-n", 1, "--bind", 0)
    spare, forked = master.spare(), talk(master.port())
    kill(master.pids()[0])
    until(lambda: master.pids() == [spare])
    assert talk(master.port()) == forked and forked.endswith("True)")
    until(lambda: f"hello from {spare}" in master.log)
    kill(master.templates()[0])
    kill(master.pid)
    until(lambda: not alive(spare))


def test_a_fork_hook_may_fork(lab):
    lab.app("""
        nested = []
        def hook():
            if not nested:
                nested.append(True)
                if not (pid := os.fork()):
                    os._exit(7)
                note("forked", status=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os.register_at_fork(after_in_child=hook)
    """)
    master = lab.run("app:idle", "-n", 1)
    spare = master.spare()
    kill(master.pids()[0])
    until(lambda: master.pids() == [spare])
    assert [note.status for note in lab.notes("forked")] == [7, 7]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGXCPU, signal.SIGKILL, signal.SIGSTOP])
def test_a_spare_that_is_signalled_is_quietly_replaced(lab, number):
    lab.app()
    master = lab.run("app:idle", "-n", 1)
    first, (worker,) = master.spare(), master.pids()
    kill(first, number)
    until(lambda: not psutil.pid_exists(first))
    second = master.spare()
    assert master.pids() == [worker] and "ERROR" not in master.log
    kill(worker)
    until(lambda: master.pids() == [second])


def test_a_signal_that_follows_the_request_is_the_workers(lab):
    lab.app("""
        def dawdle():
            if flag("slow"):
                note("starting")
                while not flag("go"):
                    time.sleep(0.01)
        os.register_at_fork(after_in_child=dawdle)
    """)
    master = lab.run("app:idle", "-n", 1)
    spare = master.spare()
    lab.flag("slow")
    kill(master.pids()[0])
    lab.noted("starting")
    kill(spare, signal.SIGTERM)
    lab.flag("go")
    until(lambda: f"(PID {spare}) stopped (it received SIGTERM)" in master.log)


@pytest.mark.parametrize("victim", ["master", "template"])
@pytest.mark.parametrize("env", [{}, {"APROC_PORTABLE": "1"}], ids=["linux", "posix"])
def test_a_spare_ends_with_its_template_or_its_master(lab, victim, env):
    lab.app("async def worker(ctx): await idle(ctx); await wait_for_flag('go')")
    master = lab.run("app:worker", "-n", 1, env=env)
    spare = master.spare()
    kill(master.pid if victim == "master" else master.templates()[0])
    until(lambda: not alive(spare))
    lab.flag("go")


def test_there_is_none_for_a_batch(lab):
    lab.app("""
        import psutil
        def job():
            time.sleep(0.3)
            note("family", size=len(psutil.Process().parent().children()))
    """)
    assert lab.aproc("once", "app:job").returncode == 0
    assert [note.size for note in lab.notes()] == [1]
