"""What a terminal and a slow or broken log do to a stop."""

import fcntl
import os
import signal
import subprocess
import sys
import termios
import time

import pytest
from lab import APROC, until

from aproc._master.core.rules import Interrupts

SLOW_END = """
    async def worker(ctx):
        await idle(ctx)
        note("draining")
        await wait_for_flag("go")
"""
FLOOD = """
    async def flood(ctx):
        ctx.ready()
        while not ctx.stopping:
            async with ctx.job(1):
                print("x" * 1000)
                await asyncio.sleep(0)
"""


@pytest.fixture
def terminal(lab):
    """Starts a master on a terminal of its own, and gives the far end of that too."""
    ours, theirs = os.openpty()

    def start(*words):
        def own_it():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        return lab.spawn([*APROC, "run", *words], stdin=theirs, preexec_fn=own_it).up(), far

    with open(ours, "wb", 0) as far, open(theirs, "rb", 0):
        yield start


def test_an_echo_of_ctrl_c_does_not_force(lab):
    lab.app(SLOW_END)
    script = lab.write("slow_clock.py", """
        from aproc._master.core.rules import Interrupts
        from aproc.cli.main import main

        def is_a_second_press(self, now, real=Interrupts.is_a_second_press):  # on a clock that no pause can outrun
            print("heard SIGINT", flush=True)
            return real(self, now / 1000)

        Interrupts.is_a_second_press = is_a_second_press
        main()
    """)  # fmt: skip
    master = lab.spawn([sys.executable, script, "run", "app:worker", "-n", 1]).up()
    lab.noted("start")
    for count in (1, 2):
        master.signal(signal.SIGINT)
        until(lambda: master.log.count("heard SIGINT") == count)
    lab.noted("draining")
    lab.flag("go")
    assert master.wait() == 0


def test_an_echo_is_what_comes_within_a_quarter_of_a_second():
    assert list(map(Interrupts().is_a_second_press, [7, 7.005, 7.24, 7.26])) == [
        False,
        False,
        False,
        True,
    ]


def test_closing_the_terminal_drains_and_exits(lab, terminal):
    lab.app()
    master, far = terminal("app:idle", "-n", 1)
    master.signal(signal.SIGHUP)
    until(lambda: "reloaded" in master.log)
    far.close()
    assert master.wait() == 0 and "its terminal has closed" in master.log


def test_a_subprocess_that_touches_the_terminal_freezes_nobody(lab, terminal):
    lab.app("""
        async def worker(ctx):
            subprocess.run("stty sane </dev/tty; head -c1 </dev/tty", shell=True)
            await idle(ctx)
    """)
    master, _ = terminal("app:worker", "-n", 1)
    assert lab.noted("start") and master.stop() == 0


def paused_reader(lab, *words):
    lab.app("""
        async def worker(ctx):
            await idle(ctx)
            print("\\n".join(f"line {n}" for n in range(30_000)))
            note("printed")
    """)
    return lab.run("app:worker", "-n", 1, *words, stdout=subprocess.PIPE)


def test_a_stop_waits_for_a_reader_that_has_paused(lab):
    master = paused_reader(lab)
    master.signal(signal.SIGTERM)
    lab.noted("printed")
    time.sleep(3)
    assert master.process.stdout.read().count(b"line ") == 30_000 and master.wait() == 0


def test_a_stop_says_how_many_lines_the_reader_never_took(lab):
    master = paused_reader(lab, "--grace", 3)
    said = master.ask("stop").stderr
    master.wait()
    lost = 30_000 - master.process.stdout.read().count(b"\n")
    assert f" {lost} lines of output could not be written" in said and str(lost) in master.log


def test_lines_that_a_full_disk_refuses_are_counted(lab):
    lab.app("async def worker(ctx):\n    print('a\\nb\\nc'); await idle(ctx)")
    with open("/dev/full", "wb") as full:
        master = lab.run("app:worker", "-n", 1, stdout=full)
    until(lambda: master.status()["dropped_lines"] == 3)
    assert "3 lines of output could not be written" in master.ask("stop").stderr


def test_a_flood_hides_no_stall_and_times_no_job_out(lab):
    lab.app(FLOOD + """
    async def stuck(ctx):
        await idle(ctx) if flag("once") else await wait_for_flag("now")
        print("about to stall")
        open("once", "w")
        time.sleep(600 * (not ctx.stopping))
    """)  # fmt: skip
    lab.write("aproc.toml", """
        [workers.flood]
        run = "app:flood"
        count = 1
        stall_timeout = 1
        [workers.stuck]
        run = "app:stuck"
        count = 1
        stall_timeout = 1
    """)  # fmt: skip
    master = lab.run(stdout=subprocess.PIPE)
    until(lambda: master.group("flood")["workers"][0]["lag"] > 2)
    lab.flag("now")
    until(lambda: master.group("stuck")["restarts"])
    before = master.group("flood")["jobs"]
    while master.group("flood")["jobs"] < before + 10:
        master.process.stdout.read1()
        master.process.stdout.read(1 << 20)
    assert (master.group("flood")["timed_out"], master.group("flood")["restarts"]) == (0, 0)
