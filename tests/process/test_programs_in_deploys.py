"""Programs that start slowly, crash in a loop or detach themselves, and the lines of a Procfile."""

import sys

import pytest
from lab import alive, until


def test_a_program_that_is_still_busy_starting_has_not_proved_itself(lab):
    lab.write("program.py", "import time; time.sleep(1000)")
    master = lab.run("--surge", 1, "--", sys.executable, "program.py")
    old = master.pids()
    lab.write("program.py", """
        import time
        until = time.monotonic() + 7
        while time.monotonic() < until: pass
        raise SystemExit("broken")
    """)  # fmt: skip
    result = master.ask("reload")
    assert result.returncode == 1 and "broken" in result.stderr and master.pids() == old


def test_a_group_in_a_crash_loop_is_not_ready_until_a_worker_lasts(lab):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            while not await ctx.wait_stop(0.3):
                assert not flag("broken")
    """)
    master = lab.run("app:worker", "-n", 1, "--max-backoff", 0)
    broken = lab.flag("broken")
    until(lambda: "crash loop" in (master.group()["trouble"] or ""))
    assert [master.ask("health").returncode for _ in range(3)] == [1, 1, 1]
    assert "0/1 ready" in master.ask("status").stdout
    broken.unlink()
    until(lambda: master.ask("health").returncode == 0)


def test_a_program_that_puts_itself_in_the_background_is_an_error(lab):
    result = lab.aproc("run", "--", "sh", "-c", "setsid sleep 1000 &")
    assert "A program can be supervised only in the foreground" in result.stderr
    assert not lab.processes()


@pytest.mark.parametrize("options", ["", "env={}", "stdout=subprocess.DEVNULL, stderr=-2"])
def test_a_child_in_a_session_of_its_own_ends_with_its_worker_and_no_other(lab, options):
    lab.app(f"""
        async def worker(ctx):
            child = subprocess.Popen(["/bin/sleep", "100"], start_new_session=True, {options})
            note("child", child=child.pid, index=ctx.index)
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 2)
    children = {note.index: note.child for note in lab.noted("child", 2)}
    assert master.ask("scale", 1).returncode == 0
    until(lambda: not alive(children[1]))
    assert alive(children[0]) and master.stop() == 0


def test_each_worker_of_a_procfile_has_a_port_and_a_stdin_that_stays_open(lab):
    lab.write("Procfile", "web: echo port $PORT; cat\n")
    master = lab.run("-n", 2, env={"PORT": "7000"})
    assert "port 7000" in master.log and "port 7001" in master.log and len(master.pids()) == 2


def test_a_comment_gives_a_line_of_a_procfile_its_settings(lab):
    lab.write("Procfile", '# aproc: on_reload = "keep", count = 2\nstore: sleep 1000\n')
    master = lab.run()
    old = master.pids()
    assert master.ask("reload").returncode == 0 and master.pids() == old and len(old) == 2
    lab.write("Procfile", "# aproc: count = two\nstore: sleep 1000\n")
    assert "line 1 is not like" in master.ask("reload").stderr


def test_a_full_run_directory_stops_no_cron_job(lab, pid_namespace):
    lab.app("def job(): pass")
    lab.run_dir.mkdir(0o700)
    aproc = f"{sys.executable} -m aproc"
    script = f"""
        mount -t tmpfs -o size=64k,mode=700 tmpfs run
        {aproc} run app:job --cron @yearly &
        until {aproc} health; do sleep 0.1; done
        cat /dev/zero > run/filler
        {aproc} trigger job && {aproc} once app:job && echo both ran
        kill $!; wait
    """
    result = lab.execute(["unshare", "--mount", "sh", "-c", script])
    assert "both ran" in result.stdout, result.stderr


def test_a_refused_reload_shows_the_new_programs_output_and_not_the_old_ones(lab):
    lab.write("serve.sh", "while sleep 0.01; do seq 30; done")
    master = lab.run("--surge", 1, "--", "sh", "serve.sh")
    lab.write("new.sh", "echo no licence; sleep 0.2; exit 3").rename(lab.dir / "serve.sh")
    refusal = master.ask("reload")
    assert refusal.returncode == 1 and refusal.stderr.splitlines()[1:] == ["no licence"]
