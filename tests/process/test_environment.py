"""Variables, dotenv files, the shell, Procfiles, guards, and input as it is typed."""

import os
import sys

import pytest
from lab import until

DOTENV = "\ufeff# settings\r\nexport GREETING=\"hello there\"\r\nPREFIX=/opt  # why\r\nODD='$(touch hacked); x'\r\n"


def lines(lab, count):
    path = lab.dir / "out"
    until(lambda: path.exists() and path.read_text().count("\n") >= count)
    return path.read_text().splitlines()


def test_variables_reach_commands_and_a_reload_reads_them_again(lab):
    lab.write("prod.env", DOTENV)
    lab.write("aproc.toml", """
        env_file = "prod.env"
        env = { LITERAL = "$${X}" }
        [workers.greet]
        command = "echo $GREETING $TOOLS $SLOT $ODD $LITERAL >> out && exec sleep 600"
        count = "${GREETERS:-2}"
        grace = "2 minutes"
        ready_check = "test -n $PREFIX"
        env = { TOOLS = "${PREFIX}/tools", SLOT = "${APROC_WORKER_INDEX}" }
    """)  # fmt: skip
    master = lab.run()
    wanted = [f"hello there /opt/tools {n} $(touch hacked); x ${{X}}" for n in (0, 1)]
    assert sorted(lines(lab, 2)) == wanted and not (lab.dir / "hacked").exists()
    lab.write("prod.env", DOTENV + "GREETING=bye\n")
    assert master.ask("reload").returncode == 0 and lines(lab, 4)[-1].startswith("bye")


def test_a_python_worker_finds_its_slot_in_a_variable_at_import(lab):
    lab.library("early.py", "SLOT = os.environ['SLOT']")
    lab.app("import early\nasync def worker(ctx): note('slot', same=early.SLOT == str(ctx.index))")
    lab.write(
        "aproc.toml",
        '[workers.w]\nrun = "app:worker"\ncount = 2\nenv.SLOT = "${APROC_WORKER_INDEX}"',
    )
    assert lab.aproc("run").returncode == 0 and [note.same for note in lab.notes()] == [True] * 2


def test_a_procfile_is_found_and_run_with_its_dotenv(lab):
    lab.write(".env", DOTENV)
    lab.write("pyproject.toml", '[project]\nname = "x"')
    lab.write(
        "Procfile",
        "# x\r\nrelease: sleep 0.3 && echo migrated >> out\r\n\r\nweb:echo $GREETING $PORT >> out; exec sleep 600\r\n",
    )
    assert lab.run().stop() == 0 and lines(lab, 2) == ["migrated", "hello there 5000"]


def test_watch_follows_an_env_file(lab):
    lab.app("async def worker(ctx): note('value', value=os.environ['A']); await idle(ctx)")
    lab.write("settings/local", "A=1")
    lab.run("app:worker", "-n", 1, "--watch", "--env-file", "settings/local")
    lab.write("settings/local", "A=2")
    assert lab.noted("value", 2)[1].value == "2"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('count = "${MISSING}"', "needs the variable MISSING"),
        ('count = "${SECRET}"', "'${SECRET}' is not"),
        ('env_file = "bad.env"', "bad.env: line 3 is not NAME=VALUE"),
        ('env_file = "none.env"', "none.env: cannot read it"),
        ('env = "A=1,B=2"', "write a table"),
        ('bind = ":8000"', "8000 for loopback, or 0.0.0.0:8000"),
        ("port = 8000", "did you mean 'bind'"),
        ('cron = "@daily"\nrestart = "always"', "cron cannot be combined with restart"),
        ("asgi = true", "nothing to serve on"),
        ('singleton = true\nlock = "redis://hunter2@host"', "the key that 0.1 used is 'app:idle'"),
        ('backlog_probe = "app.size"', "like app:size"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_shown(lab, line, said):
    lab.app()
    lab.write("bad.env", "A=1\n\nhunter2 oops\n")
    lab.write("aproc.toml", f'[workers.w]\nrun = "app:idle"\n{line}')
    result = lab.aproc("check", env={"SECRET": "hunter2"})
    assert result.returncode == 2 and said in result.stderr and "hunter2" not in result.stderr


def test_other_tools_spellings_are_taken_where_they_are_plain(lab):
    lab.app()
    lab.write("aproc.toml", f"""
        [workers.w]
        run = "app:idle"
        workers = 2
        max_jobs = 0
        bind = ["0/tcp", "unix://{lab.dir}/a.sock"]
        [workers.c]
        command = "sleep\xa0600"
    """)  # fmt: skip
    master = lab.run(env={"APROC_LOCK": "redis://unused"})
    assert len(master.pids("w")) == 2 and (lab.dir / "a.sock").exists() and master.stop() == 0
    assert len(lab.run("app:idle", "-w", 3).pids()) == 3


def test_groups_of_one_file_never_share_a_guard(lab):
    job = 'command = "echo $REGION >> out; sleep 0.3"\ncron = "* * * * * *"'
    lab.write(
        "aproc.toml", "".join(f'[workers.{n}]\n{job}\nenv.REGION = "{n}"\n' for n in ("eu", "us"))
    )
    master = lab.run()
    assert set(lines(lab, 4)) == {"eu", "us"} and "already running" not in master.log


@pytest.mark.parametrize("guard", ["none", "lock_name", "lock"])
def test_the_same_job_always_shares_one(lab, redis_server, guard):
    lab.app("async def job(): note('run'); await wait_for_flag('go')")
    words = ["--lock-name", "job"] * (guard != "none") + ["--lock", redis_server.url] * (
        guard == "lock"
    )
    lab.run("app:job", "--cron", "* * * * * *", *words)
    lab.noted("run")
    (lab.dir / "elsewhere").mkdir()
    assert lab.aproc("once", "app:job").returncode == 75
    assert lab.aproc("once", f"{lab.dir}/app.py:job", cwd=lab.dir / "elsewhere").returncode == 75
    lab.flag("go")


def test_a_lease_of_0_1_excludes_a_holder_that_has_its_name(lab, redis_server, release_0_1):
    lab.app("async def job(): note('run'); await wait_for_flag('go')")
    words = ("once", "app:job", "--lock", redis_server.url)
    elsewhere = {"PYTHONPATH": str(release_0_1), "APROC_RUN_DIR": str(lab.dir / "other")}
    old = lab.spawn([sys.executable, "-m", "aproc", *words], env=elsewhere)
    lab.noted("run")
    name = lab.aproc(*words).stderr.split("'")[-2]
    assert lab.aproc(*words, "--name", name).returncode == 75
    lab.flag("go")
    assert old.wait() == 0


def test_once_gives_the_context_only_to_a_parameter_that_asks(lab):
    lab.app("def report(day): ...\ndef typed(c: aproc.Context): print(c.name)")
    result = lab.aproc("once", "app:report")
    assert result.returncode == 2 and "(day)" in result.stderr
    assert lab.aproc("once", "app:typed").stdout == "typed\n"


def test_a_password_in_an_error_is_hidden_from_status(lab):
    lab.app(
        "async def worker(ctx): await idle(ctx) if flag('once') else open('once', 'w') and int('amqp://u:hunter2@h')"
    )
    master = lab.run("app:worker", "-n", 1)
    assert "u:***@h" in master.ask("status", "--json").stdout


def test_the_run_directory_is_kept_from_ageing(lab):
    lab.app()
    lab.run_dir.mkdir(0o700)
    os.utime(old := lab.write("run/old.log", ""), (0, 0))
    lab.run("app:idle", "-n", 1)
    until(lambda: old.stat().st_mtime)


def test_a_dotenv_file_may_refer_to_an_earlier_one_and_to_the_slot(lab):
    lab.write("a.env", "HOST=db")
    lab.write("b.env", "URL=${HOST}/${APROC_WORKER_INDEX}")
    words = ("--env-file", "a.env", "--env-file", "b.env", "--command", "printenv URL # which")
    assert sorted(lab.aproc("run", "-n", 2, *words).stdout.split()) == ["db/0", "db/1"]


@pytest.mark.parametrize("beside_python", [True, False])
def test_programs_find_the_virtualenv_that_was_not_activated(lab, beside_python):
    lab.app()
    lab.write("other/python", "#!/bin/sh\necho another python").chmod(0o755)
    lab.write("aproc.toml", f"""
        release = "python -c 'import aproc; print(6 * 7, aproc.__name__)'"
        workers.own = {{ command = "aproc --version" }}
        {'workers.app = { run = "app:idle", count = 1 }' * beside_python}
    """)  # fmt: skip
    master = lab.start("run", env={"PATH": f"{lab.dir}/other:/usr/bin:/bin"})
    until(lambda: "own.0" in master.log)
    assert "finished" in master.log.partition("own.0")[2]
    assert ("42 aproc" if beside_python else "another python") in master.log


def test_the_lock_is_withheld_from_another_user(lab, root):
    secret = "redis://:hunter2@127.0.0.1:9"
    result = lab.aproc("run", "--user", 65534, "--", "env", env={"APROC_LOCK": secret})
    assert "APROC_WORKER_INDEX=0" in result.stdout and "hunter2" not in result.stdout


def test_watch_follows_an_env_file_that_is_added_later(lab):
    lab.app("async def worker(ctx):\n    note(os.environ.get('WORD', 'none')); await idle(ctx)")
    lab.write("aproc.toml", config := '[workers.w]\nrun = "app:worker"\ncount = 1')
    lab.run("--watch")
    lab.write("local", "WORD=first")
    lab.write("aproc.toml", f'env_file = "local"\n{config}')
    lab.noted("first")
    lab.write("local", "WORD=second")
    lab.noted("second")


def test_a_default_in_a_dotenv_file_stands_in_for_an_empty_variable(lab):
    lab.write(".env", "EMPTY=\nFILLED=${EMPTY:-default}")
    result = lab.aproc("once", "--env-file", ".env", "--", "sh", "-c", "echo $FILLED")
    assert result.stdout == "default\n"
