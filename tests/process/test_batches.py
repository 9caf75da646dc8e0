"""`aproc once`, singletons and cron groups, on one host."""

import os
import pty
import select
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from lab import APROC, alive, kill, spans_overlap, until

GATED = """
def job():
    note("begun")
    while not flag("go"):
        time.sleep(0.01)
    note("ended")
"""


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("def job(): asyncio.run(asyncio.sleep(0))", 0),
        ("async def job(ctx): time.sleep(0.01); return 7", 7),
        ("def job(ctx): sys.exit(3)", 3),
        ("def job(): return 256", 1),
        ("async def job(): raise KeyError", 1),
        ("def job(): os.kill(os.getpid(), 9)", 137),
    ],
)
def test_the_jobs_exit_code_passes_through(lab, source, code):
    lab.app(source)
    result = lab.aproc("once", "app:job")
    assert result.returncode == code
    assert "app:job started" in result.stderr and "(took " in result.stderr
    assert result.stderr.count("Traceback") == ("raise" in source)
    assert not lab.run_files()


def test_streams_and_arguments_pass_through_and_quiet_adds_nothing(lab):
    lab.app("def job(ctx, word): print(input(), word, end=''); print('e', end='', file=sys.stderr)")
    script = 'read line; printf "%s %s" "$line" "$0"; printf e >&2'
    for job in (["app:job", "$a b"], ["--", "sh", "-c", script, "$a b"]):
        result = lab.aproc("once", "--quiet", *job, input="in\n")
        assert (result.returncode, result.stdout, result.stderr) == (0, "in $a b", "e")
    assert "exited with code 1" in lab.aproc("once", "-q", "--", "false").stderr


def test_a_running_job_refuses_the_next_or_makes_it_wait(lab):
    lab.app(GATED + "def other(): pass")
    first = lab.start("once", "app:job")
    lab.noted("begun")
    cron_like = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent", "XDG_RUNTIME_DIR": "/other"}
    refused = lab.aproc("once", "./app.py:job", env=cron_like)
    assert refused.returncode == 75 and refused.stderr.count("\n") == 1
    assert f"PID {first.pid} since 20" in refused.stderr
    assert lab.aproc("once", "app:other").returncode == 0
    waiting = lab.start("once", "app:job", "--wait")
    lab.flag("go")
    assert (first.wait(), waiting.wait()) == (0, 0)
    assert [note.kind for note in lab.notes()] == ["begun", "ended"] * 2


@pytest.mark.slow
def test_twenty_launchers_never_overlap(lab):
    lab.app("def job(): begun = time.monotonic(); time.sleep(0.05); note('ran', begun=begun)")

    def keep_launching(_):
        codes = set()
        while len(lab.notes("ran")) < 6:
            codes.add(lab.aproc("once", "app:job").returncode)
        return codes

    with ThreadPoolExecutor(20) as launchers:
        assert set().union(*launchers.map(keep_launching, range(20))) == {0, 75}
    assert not spans_overlap((note.begun, note.at) for note in lab.notes("ran"))


@pytest.mark.parametrize("kind", ["function", "program"])
def test_the_guard_lasts_as_long_as_the_job_whatever_becomes_of_the_launcher(lab, kind):
    lab.app(GATED + "if __name__ == '__main__': os.closerange(3, 1000); job()")
    job = ["app:job"] if kind == "function" else ["--", sys.executable, "app.py"]
    launcher = lab.start("once", *job)
    lab.noted("begun")
    launcher.signal(signal.SIGKILL)
    launcher.wait()
    assert lab.aproc("once", *job).returncode == 75
    lab.flag("go")
    assert lab.aproc("once", "--wait", *job).returncode == 0
    assert [note.kind for note in lab.notes()] == ["begun", "ended"] * 2


def test_what_a_job_leaves_running_does_not_block_the_next(lab):
    job = ["once", "--", "sh", "-c", "setsid -w sh -c 'sleep 1000 <&- >&- 2>&- & echo $!'"]
    results = [lab.aproc(*job) for _ in range(2)]
    for result in results:
        kill(int(result.stdout))
    assert [result.returncode for result in results] == [0, 0]


BLOCKERS = {
    "plain": ("def", "time.sleep(1000)"),
    "async": ("async def", "await asyncio.sleep(1000)"),
    "blocking": ("async def", "time.sleep(1000)"),
}


def test_a_signal_halts_a_job_that_has_already_had_word_of_its_drain(lab):
    lab.app("""
        async def job(ctx):
            note("begun")
            await ctx._internals.drain.event.wait()
            try:
                asyncio.get_running_loop().call_later(0.05, note, "told")
                await asyncio.sleep(1000)
            finally:
                note("cleaned")
    """)
    launcher = lab.start("once", "app:job", "--grace", 1000)
    (job,) = lab.noted("begun")
    launcher.signal(signal.SIGKILL)  # which is word with no signal behind it
    lab.noted("told")
    kill(job.pid, signal.SIGTERM)
    assert lab.noted("cleaned")
    until(lambda: not lab.processes())


@pytest.mark.parametrize("kind", BLOCKERS)
@pytest.mark.parametrize(("how", "code"), [("SIGTERM", 143), ("SIGINT", -2), ("timeout", 124)])
def test_a_halted_job_runs_its_finally(lab, kind, how, code):
    lab.app(f"""
        {BLOCKERS[kind][0]} job():
            try:
                note("begun")
                {BLOCKERS[kind][1]}
            finally:
                {BLOCKERS[kind][1].replace("1000", "0.1")}
                note("cleaned")
    """)
    launcher = lab.start("once", "app:job", "--timeout", 4 if how == "timeout" else 1000)
    lab.noted("begun")
    if how != "timeout":
        launcher.signal(signal.Signals[how])
    assert launcher.wait(15) == code
    assert lab.notes("cleaned")
    assert ("timed out" if how == "timeout" else "halted") in launcher.log


@pytest.mark.parametrize(("job", "end"), [("script", "interrupted"), ("drains", "finished")])
def test_ctrl_c_reaches_the_subprocesses_of_a_job_unless_it_drains(lab, job, end):
    lab.app("""
        def child():
            try:
                note("begun")
                while not flag("go"):
                    time.sleep(0.01)
                note("finished")
            except KeyboardInterrupt:
                note("interrupted")
        def script():
            os.system(f"exec {sys.executable} -c 'import app; app.child()'")
        async def drains(ctx):
            async with ctx.job():
                running = await asyncio.create_subprocess_exec(sys.executable, "-c", "import app; app.child()")
                await ctx.wait_stop()
                note("stopping")
                await running.wait()
    """)
    launcher = lab.start("once", f"app:{job}", "--grace", 1000)
    lab.noted("begun")
    launcher.signal(signal.SIGINT)
    if job == "drains":
        lab.noted("stopping")
        lab.flag("go")
    launcher.wait()
    assert lab.notes()[-1].kind == end


@pytest.mark.parametrize("job", ["app:job", "-- python -c 'import app; app.job()'"])
def test_ctrl_c_ends_the_script_that_runs_a_job(lab, needs, job):
    needs("bash")
    lab.app("def job():\n    note('begun')\n    time.sleep(1000)")
    command = f"{shlex.join(APROC)} once {job.replace('python', sys.executable)}"
    script = lab.spawn(["bash", "-c", f"{command}; touch went_on"])
    lab.noted("begun")
    os.killpg(script.pid, signal.SIGINT)
    assert script.wait() == -signal.SIGINT
    assert not (lab.dir / "went_on").exists()


def test_what_a_batch_leaves_in_the_background_has_grace_to_finish(lab):
    late = "(sleep 3; touch uploaded) &"
    lab.write("aproc.toml", f'[workers.job]\ncommand = "{late}"\ncron = "@yearly"')
    master = lab.run()
    assert master.ask("trigger", "job").returncode == 0
    assert (lab.dir / "uploaded").exists() and "cut off" not in master.log


@pytest.mark.parametrize(("ending", "code"), [("return", 0), ("await asyncio.sleep(1000)", 124)])
def test_a_subprocess_that_outlasts_its_batch_may_clean_up(lab, ending, code):
    lab.app(f"""
        async def job():
            script = "trap 'touch cleaned; exit' TERM; touch begun; sleep 1000 & wait"
            os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", script)
            await wait_for_flag("begun")
            {ending}
    """)
    result = lab.aproc("once", "app:job", "--grace", 0.5, "--timeout", 4 if code else 1000)
    assert result.returncode == code and "left processes running" in result.stderr
    assert (lab.dir / "cleaned").exists() and not lab.processes()


@pytest.mark.parametrize("how", ["timeout", "SIGTERM", "stop"])
def test_what_a_batch_leaves_does_not_change_its_outcome(lab, how):
    lab.app("""
        async def job(ctx):
            script = "trap 'touch cleaned; exit' TERM; touch begun; sleep 1000 & wait"
            os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", script)
            await wait_for_flag("begun")
            assert not ctx.stopping  # so that it is cooperative before the signal
            note("begun")
            if not flag("timeout"):
                await ctx.wait_stop()
    """)
    lab.flag(how)
    words = {
        "timeout": ["once", "app:job", "--grace", 1000, "--timeout", 6],
        "SIGTERM": ["once", "app:job", "--grace", 4],
        "stop": ["run", "app:job", "--grace", 4, "--cron", "* * * * * *"],
    }
    launcher = lab.start(*words[how])
    lab.noted("begun")
    if how != "timeout":
        launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 0
    assert (lab.dir / "cleaned").exists() and "left processes running" in launcher.log


def test_with_no_pidfd_a_batch_that_has_ended_does_not_time_out(lab):
    lab.library("sitecustomize.py", """
        import errno
        def pidfd_open(*_): raise OSError(errno.ENOSYS, "")
        os.pidfd_open = pidfd_open
    """)  # fmt: skip
    result = lab.aproc("once", "--timeout", 4, "--grace", 1000, "--", "sh", "-c", "sleep 1000 &")
    assert result.returncode == 0 and "left processes running" in result.stderr


def test_a_job_that_cannot_be_cancelled_is_killed_at_its_timeout(lab):
    lab.app()
    for job in (["app:hold_gil"], ["--", "sh", "-c", "trap '' TERM; sleep 1000"]):
        assert lab.aproc("once", "--timeout", 0.5, "--kill-after", 0.3, *job).returncode == 124


def test_on_a_terminal_the_job_reads_suspends_and_is_interrupted(lab, needs):
    needs("bash")
    lab.app("""
        def job():
            try:
                while True:
                    print("got", input().upper(), os.isatty(1))
            finally:
                print("CLEANED")
    """)
    terminal, line = pty.openpty()
    shell = ["setsid", "--ctty", "--wait", "bash", "--norc", "-i"]
    lab.spawn(shell, stdin=line, stdout=line, stderr=line)
    os.close(line)
    screen = bytearray()

    def type_and_expect(keys, text):
        screen.clear()
        os.write(terminal, keys.encode())

        def shown():
            if select.select([terminal], [], [], 0.1)[0]:
                screen.extend(os.read(terminal, 4096))
            return text.encode() in screen

        until(shown, 20)

    try:
        script = f"sh -c '{APROC[0]} once app:job; touch went_on'"
        type_and_expect(f"{script}\n", "app:job started")
        type_and_expect("one\n", "got ONE True")
        type_and_expect("\x1a", "Stopped")
        type_and_expect("fg\n", "app:job")
        type_and_expect("two\n", "got TWO True")
        type_and_expect("\x03", "halted")
        assert b"CLEANED" in screen
        type_and_expect("echo code=$?; exit\n", "code=130")
        assert not (lab.dir / "went_on").exists()
    finally:
        os.close(terminal)


SINGLETON = """
async def worker(ctx):
    note("begun", version={version!r})
    try:
        {boot}
        ctx.ready()
        await ctx.wait_stop()
        await asyncio.sleep(0.2)
    finally:
        note("ended")
"""


def test_a_singleton_is_replaced_stop_first_and_a_failed_reload_brings_the_old_back(lab):
    lab.app(SINGLETON.format(version="old", boot="pass"))
    master = lab.run("app:worker", "--singleton")
    lab.app(SINGLETON.format(version="bad", boot="raise OSError"))
    assert master.ask("reload").returncode == 1
    kill(until(master.pids)[0], signal.SIGTERM)
    lab.noted("begun", 4)
    lab.app(SINGLETON.format(version="new", boot="ctx.timers.call_later(1.5, ctx.retire)"))
    assert master.ask("reload").returncode == 0
    lab.noted("begun", 6)
    assert master.ask("scale", 2).returncode == 2
    assert master.stop() == 0
    kinds = [note.kind for note in lab.notes()]
    assert kinds == ["begun", "ended"] * (len(kinds) // 2)
    assert [note.version for note in lab.notes("begun")][:6] == [
        "old",
        "bad",
        "old",
        "old",
        "new",
        "new",
    ]


def test_a_second_instance_of_a_singleton_stands_by(lab):
    lab.app(SINGLETON.format(version="", boot="pass"))
    first = lab.run("app:worker", "--singleton", "--name", "a")
    second = lab.run("app:worker", "--singleton", "--name", "b")
    assert "already running" in second.group()["standby"]
    assert second.ask("health").returncode == 0
    assert lab.aproc("once", "app:worker").returncode == 75
    first.signal(signal.SIGKILL)
    until(second.pids)
    assert [note.kind for note in lab.notes()] == ["begun", "ended", "begun"]


def test_a_cron_run_that_outlasts_its_period_is_left_alone_even_by_a_reload(lab):
    lab.app(GATED)
    master = lab.run("app:job", "--cron", "* * * * * *", "--grace", 0.2, "--kill-after", 0.2)
    (begun,) = lab.noted("begun")
    assert f"already running as PID {begun.pid}" in lab.aproc("once", "app:job").stderr
    lab.app("def job(): note('new'); raise OSError('disk')")
    assert master.ask("reload").returncode == 0
    skipped = master.group()["skipped"]
    until(lambda: master.group()["skipped"] >= skipped + 2)
    assert alive(begun.pid)
    lab.flag("go")
    runs = lab.noted("new", 3)
    assert [note.kind for note in lab.notes()][:3] == ["begun", "ended", "new"]
    assert runs[2].at - runs[0].at > 1
    assert "OSError: disk" in master.group()["last_outcome"]
    assert "next run: 20" in master.ask("status").stdout


def test_a_stop_waits_for_a_cron_run_and_a_timeout_ends_one(lab):
    lab.app(GATED)
    master = lab.run("app:job", "--cron", "* * * * * *", "--job-timeout", 3)
    until(lambda: master.group()["timed_out"] == 1)
    lab.noted("begun", 2)
    master.signal(signal.SIGTERM)
    until(lambda: master.status()["state"] == "stopping")
    lab.flag("go")
    assert master.wait() == 0
    assert [note.kind for note in lab.notes()] == ["begun", "begun", "ended"]


@pytest.mark.parametrize(
    "job", [["app:job"], ["--", sys.executable, "-c", "import app; app.job()"]]
)
def test_under_nohup_a_hang_up_halts_nothing(lab, job):
    lab.app(GATED)
    launcher = lab.spawn(["nohup", *APROC, "once", *job])
    (begun,) = lab.noted("begun")
    for pid in (launcher.pid, begun.pid):
        kill(pid, signal.SIGHUP)
    lab.flag("go")
    assert launcher.wait() == 0 and lab.notes("ended") and "halted" not in launcher.log


def test_a_singleton_whose_guard_changes_still_goes_stop_first_and_rolls_back(lab):
    def configure(release):
        lab.write(
            "aproc.toml", f'[workers.w]\nrun = "app:w"\nsingleton = true\nchdir = "{release}"'
        )

    source = "async def w(ctx): await idle(ctx); await asyncio.sleep(0.5); note('end')"
    lab.app(source, "r1/app.py"), lab.app(source, "r2/app.py")
    lab.app("async def w(ctx): raise KeyError", "r3/app.py")
    configure("r1")
    master = lab.run()
    for release, code in (("r2", 0), ("r3", 1)):
        configure(release)
        assert master.ask("reload").returncode == code
    lab.noted("start", 3)
    assert [note.kind for note in lab.notes()] == ["start", "end", "start", "end", "start"]
    assert lab.aproc("once", "app:w", cwd=lab.dir / "r2").returncode == 75
    assert lab.aproc("once", "app:w", cwd=lab.dir / "r3").returncode == 1


def test_a_reload_gives_a_cron_group_its_new_guard_and_no_second_run(lab):
    lab.app(GATED)
    config = '[workers.c]\nrun = "app:job"\ncron = "* * * * * *"\n'
    lab.write("aproc.toml", config)
    master = lab.run()
    lab.noted("begun")
    lab.write("aproc.toml", config + 'lock_name = "other"')
    assert master.ask("reload").returncode == 0
    skipped = master.group()["skipped"]
    until(lambda: master.group()["skipped"] > skipped)
    (first,) = lab.notes("begun")
    kill(first.pid)
    lab.noted("begun", 2)
    assert lab.aproc("once", "--name", "other", "--", "true").returncode == 75


def test_a_stop_lets_a_cron_run_that_is_still_importing_go_on(lab):
    lab.app(f"{GATED}\nnote('importing')\nwhile not flag('go'): time.sleep(0.01)")
    master = lab.run("app:job", "--cron", "* * * * * *", "--preload", "false")
    lab.noted("importing")
    master.signal(signal.SIGTERM)
    until(lambda: "stopping" in master.log)
    lab.flag("go")
    assert master.wait() == 0 and lab.notes("ended")


@pytest.mark.parametrize(
    ("parameters", "words", "got"),
    [
        ("day='today'", [], "today"),
        ("day, style='csv'", ["x"], "x csv"),
        ("ctx, day='today'", ["x"], "Context x"),
        ("anything: aproc.Context", [], "Context"),
        ("day", ["--", "--x"], "--x"),
    ],
)
def test_which_jobs_get_the_context(lab, parameters, words, got):
    shown = "*(v if type(v) is str else type(v).__name__ for v in locals().values())"
    lab.app(f"def job({parameters}): print({shown})")
    assert lab.aproc("once", "app:job", *words).stdout == got + "\n"


@pytest.mark.parametrize("function", ["bare", "with_argv", "typed"])
def test_a_script_parses_its_own_arguments(lab, function):
    lab.app("""
        import argparse, typer
        def with_argv(argv=None):
            (parser := argparse.ArgumentParser()).add_argument("--days", type=int)
            print(parser.parse_args(argv).days + 1)
        def deaf():
            pass
        def bare():
            with_argv()
        @(typed := typer.Typer()).command()
        def _(days: int = 0):
            print(days + 1)
    """)
    result = lab.aproc("once", f"app:{function}", "--", "--days", 3)
    assert (result.returncode, result.stdout) == (0, "4\n")
    assert "would be given 1 argument" in lab.aproc("once", "app:deaf", "--", "--dry-run").stderr


def test_a_function_that_also_looks_at_argv_still_gets_its_word(lab):
    lab.app("def job(day=None):\n    print(day, len(sys.argv))")
    assert lab.aproc("once", "app:job", "2027-01-31").stdout == "2027-01-31 2\n"


def test_a_job_that_yields_is_no_success(lab):
    lab.app("def job():\n    yield")
    result = lab.aproc("once", "app:job")
    assert result.returncode == 2 and "`yield`" in result.stderr


SCRIPTS = {
    "opens its report": 'out = open("report", "w")',
    "calls itself": 'def work(): open("report", "w")\nwork()',
    "has nothing to do": 'if not os.path.exists("input"):\n    sys.exit(0)',
    "is already running": 'raise SystemExit("already running")',
    "has no input": 'files = []\nif not files:\n    sys.exit("no input")',
    "is switched off": 'if not os.getenv("ON"):\n    sys.exit(0)',
    "is paused": 'if os.getenv("PATH"):\n    sys.exit("paused")',
    "has its library": 'try: import csv\nexcept ImportError: sys.exit(1)\nelse: open("report", "w")',
    "takes a lock": 'os.open("lock", os.O_CREAT | os.O_EXCL)\nopen("report", "w")',
}


@pytest.mark.parametrize("target", ["app:job", "app.py:job"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_only_a_run_does_what_a_cron_script_does_at_its_top_level(lab, script, target):
    (report := lab.dir / "report").write_text("the last run's")
    lab.app(f"{SCRIPTS[script]}\ndef job(): pass")
    master = lab.run(target, "--cron", "@yearly")
    assert master.ask("reload").returncode == 0
    assert report.read_text() == "the last run's"


@pytest.mark.parametrize(
    "take", ["os.mkdir('lock')", "Path('lock').mkdir()", "os.makedirs('lock')"]
)
def test_a_folder_that_a_cron_script_makes_as_its_lock_is_left_to_the_run(lab, take):
    lab.app(f"""
        import atexit
        from pathlib import Path
        {take}
        out = open("report", "w")
        atexit.register(os.rmdir, "lock")
        def job(): pass
    """)
    master = lab.run("app:job", "--cron", "@yearly")
    assert [master.ask("trigger", "job").returncode for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("open('log', 'w')\ndef job(: pass", "SyntaxError"),
        ("import absent\nopen('log', 'w')\ndef job(): pass", "absent"),
        ("LIMIT = 5\nfrom json import renamed\ndef job(): pass", "renamed"),
        ("open('log', 'w')\ndef renamed(): job()", "no attribute 'job'"),
    ],
)
def test_a_broken_cron_script_is_still_refused(lab, source, cause):
    lab.app("out = open('report', 'w')\ndef job(): out.write('old')")
    master = lab.run("app:job", "--cron", "@yearly")
    lab.app(source)
    assert cause in (refusal := master.ask("reload")).stderr and refusal.returncode == 1
    assert master.ask("trigger", "job").returncode == 0
    assert (lab.dir / "report").read_text() == "old"


def test_an_import_that_may_need_a_statement_before_it_only_gets_a_warning(lab):
    lab.write("else-where/helper.py", "")
    lab.app("sys.path.insert(0, 'else-where')\nimport helper\ndef job(): pass")
    words = "app:job", "--cron", "@yearly"
    assert "is not fully checked" in lab.aproc("check", *words).stdout
    master = lab.run(*words)
    assert master.ask("trigger", "job").returncode == 0
    until(lambda: "job is not fully checked" in master.log and "helper" in master.log)


def test_a_cron_script_beside_a_service_runs_its_top_level_once(lab):
    lab.app("import csv", "site_app.py")
    lab.app("open('report', 'w')\nnote('top')\nos.environ['SET'] = '1'\ndef job(): pass")
    groups = '[workers.site]\nrun = "site_app:idle"\ncount = 1\n[workers.job]\nrun = "app:job"'
    lab.write("aproc.toml", f'{groups}\ncron = "@yearly"')
    assert lab.run().ask("trigger", "job").returncode == 0
    assert len(lab.notes("top")) == 1


def test_a_bracket_pattern_in_a_command_is_expanded(lab):
    lab.write("log.5", "")
    lab.write("aproc.toml", '[workers.tidy]\ncommand = "rm -f log.[5-9]"\ncron = "@yearly"')
    assert lab.run().ask("trigger", "tidy").returncode == 0
    assert not (lab.dir / "log.5").exists()


def test_a_crash_reaches_the_file_that_a_job_has_made_its_stderr(lab):
    lab.app("sys.stderr = open('log', 'a')\ndef job(): raise KeyError('lost')")
    assert lab.aproc("once", "app:job").returncode == 1
    assert "KeyError: 'lost'" in (lab.dir / "log").read_text()
