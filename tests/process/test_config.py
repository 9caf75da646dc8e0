"""aproc.toml: reading it, and applying a changed one."""

import signal

import pytest
from lab import alive, until

from aproc._config import sources as config
from aproc.errors import SettingsError

PLAIN = '[workers.web]\nrun = "app:idle"\ncount = 2\ngrace = "3s"\n'


def read(lab, given=None):
    return config.load([], given or {}, str(lab.dir))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("aproc.toml", b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode()),
        ("aproc.toml", PLAIN.replace("= 2", '= "2"').replace('"3s"', "3").encode()),
        (
            "pyproject.toml",
            PLAIN.replace("[workers", '[project]\nname = "é"\n[tool.aproc.workers').encode(),
        ),
    ],
    ids=["windows", "other-types", "pyproject"],
)
def test_a_file_reads_the_same_however_it_was_saved(lab, name, content):
    clean = lab.write("aproc.toml", PLAIN)
    expected = vars(read(lab).groups[0])
    clean.unlink()
    (lab.dir / name).write_bytes(content)
    assert vars(read(lab).groups[0]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN + "max_job = 3", "workers.web.max_job; did you mean 'max_jobs'"),
        (PLAIN + 'job-timeout = "soon"', "workers.web.job_timeout: 'soon' is not a duration"),
        (PLAIN + "scale = {max = 3, per_woker = 1}", "did you mean 'per_worker'"),
        (PLAIN + 'after = "wbe"', "did you mean 'web'"),
        (PLAIN + 'after = "web"', "circle"),
        (PLAIN + 'bind = 80\n[workers.b]\nrun = "a:b"\nbind = 80', "both bind"),
        (PLAIN + "count = 3", "not valid TOML"),
        (PLAIN.replace("workers", "worker"), "did you mean 'workers'"),
        ("count = 2\n" + PLAIN, "belongs to a group"),
        ('[workers]\nrun = "a:b"', "must be a table"),
        (PLAIN + 'log_file = "x"', "belongs to the master"),
        (PLAIN + "numprocs = 4", "did you mean 'count'"),
        ("[[workers]]", "like [workers.NAME]"),
        ("[workers.web]", "either run"),
        ("", "no group"),
        (PLAIN + "env" + ".a" * 3000 + " = 1", "more than 32 parts"),
        (PLAIN + "env = {a" + ".a" * 3000 + " = 1}", "more than 32 parts"),
        ("#" * (2 << 20), "larger than"),
        (PLAIN.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "bytes",
)
def test_a_wrong_file_names_itself_and_the_cause(lab, content, cause):
    (lab.dir / "aproc.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(SettingsError) as error:
        read(lab)
    assert "aproc.toml" in str(error.value) and cause in str(error.value)


def test_flags_beat_variables_which_beat_the_file_and_paths_follow_their_source(lab, monkeypatch):
    lab.write(
        "etc/a.toml", f'pidfile = "m.pid"\n{PLAIN}kill_after = 1\nchdir = "src"\nbind = "./s"'
    )
    monkeypatch.setenv("APROC_GRACE", "7")
    monkeypatch.setenv("APROC_COUNT", "5")
    loaded = read(lab, {"config": "etc/a.toml", "count": "9", "log_file": "log"})
    (group,) = loaded.groups
    assert (group.count, group.grace, group.kill_after) == (9, 7, 1)
    assert (group.chdir, group.bind) == (f"{lab.dir}/etc/src", [f"unix:{lab.dir}/etc/s"])
    assert (loaded.master.pidfile, loaded.master.log_file) == (
        f"{lab.dir}/etc/m.pid",
        f"{lab.dir}/log",
    )
    monkeypatch.setenv("APROC_GRACE", "later")
    with pytest.raises(SettingsError, match="APROC_GRACE"):
        read(lab, {"config": "etc/a.toml"})


def test_groups_start_in_order_with_their_own_environment_and_stop_in_reverse(lab):
    lab.app(name="sub/app.py", source="""
        async def worker(ctx):
            await asyncio.sleep(float(os.environ["DELAY"]))
            note("up", name=ctx.name, cwd=os.getcwd())
            await idle(ctx)
            await asyncio.sleep(0.3 - float(os.environ["DELAY"]))
            note("down", name=ctx.name)
    """)  # fmt: skip
    lab.write("aproc.toml", """
        [workers]
        second = { run = "app:worker", chdir = "sub", count = 1, env.DELAY = 0, after = "first" }
        first = { run = "app:worker", chdir = "sub", count = 1, env.DELAY = 0.3 }
        "100% shell" = { command = ["sh", "-c", 'bye() { echo "$0"; exit; }; trap bye TERM; sleep 1000 & wait', "a;b"] }
    """)  # fmt: skip
    assert lab.aproc("check").returncode == 0 and not lab.notes()
    master = lab.run()
    assert [(n.name, n.cwd) for n in lab.notes("up")] == [
        (n, f"{lab.dir}/sub") for n in ("first", "second")
    ]
    assert master.group("100% shell")["workers"][0]["kind"] == "program"
    assert master.ask("scale", 2).returncode == 2
    assert master.ask("stop").returncode == 0
    assert "\na;b\n" in master.log
    assert [note.name for note in lab.notes("down")] == ["second", "first"]


def test_a_program_gets_the_listeners_and_ends_with_a_killed_master(lab):
    script = "echo $LISTEN_FDS $((LISTEN_PID - $$)) $(readlink /proc/$$/fd/3); exec sleep 1000"
    master = lab.run("-b", 0, "--", "sh", "-c", script)
    until(lambda: "\n1 0 socket:" in master.log)
    master.signal(signal.SIGKILL)
    until(lambda: not lab.processes(), 10)


def test_a_reload_applies_a_changed_file_wholly_or_not_at_all(lab):
    lab.app("async def broken(ctx): await asyncio.sleep(1.5); raise OSError")

    def configure(**groups):
        tables = (
            f'[workers.{n}]\nrun = "app:{f}"\ncount = {c}\nready = "explicit"\n'
            for n, (f, c) in groups.items()
        )
        lab.write("aproc.toml", "".join(tables))

    def shape():
        return {
            g["name"]: [w["generation"] for w in g["workers"]] for g in master.status()["groups"]
        }

    configure(kept=("idle", 1), grown=("idle", 1), removed=("idle", 1))
    master = lab.run()
    assert master.ask("scale", 2, "--group", "kept").returncode == 0
    before, (leaver,) = shape(), master.pids("removed")
    lab.write("aproc.toml", "[workers")
    result = master.ask("reload")
    assert result.returncode == 1 and "not valid TOML" in result.stderr
    configure(kept=("idle", 1), grown=("idle", 3), added=("idle", 1), bad=("broken", 1))
    assert master.ask("reload").returncode == 1
    until(lambda: shape() == before)
    assert alive(leaver)
    configure(kept=("idle", 1), grown=("idle", 3), added=("idle", 1))
    assert master.ask("reload").returncode == 0
    until(lambda: shape() == {"kept": [2, 2], "grown": [2, 2, 2], "added": [1]})
    assert not alive(leaver)
    assert master.stop() == 0
