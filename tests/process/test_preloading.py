"""What workers inherit from their template under `preload`, and when a template is kept."""

import os
import sys
import tomllib

import pytest
from lab import get, kill, until
from witness import WITNESS, project, through_a_life


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import socket; held = socket.socketpair()", "left a socket open"),
        ("held = open('app.py')", "app.py open"),
        ("threading.Thread(target=time.sleep, args=(999,), name='t', daemon=True).start()", "'t'"),
        ("signal.signal(15, print)", "left a handler for SIGTERM"),
        ("held = open('audit.log', 'a')", None),
        ("import numpy", None),
    ],
)
def test_what_a_whole_import_leaves_is_named(lab, source, cause):
    lab.app(f"""
        {source}
        importer = os.getpid()
        async def worker(ctx):
            note("own", own=importer == os.getpid())
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 2, "--preload", "true")
    assert [note.own for note in lab.noted("own", 2)] == [False] * 2
    assert master.group()["preload"] == "app"
    until(lambda: "is up" in master.log)
    assert master.log.count("WARNING") == bool(cause) and (cause or "") in master.log


@pytest.mark.parametrize("preload", ["numpy.random", "true"])
def test_workers_do_not_repeat_each_others_random_numbers(lab, preload):
    lab.app("""
        import random, numpy.random
        async def worker(ctx):
            note("drew", values=[random.random(), numpy.random.random()])
    """)
    lab.aproc("run", "app:worker", "-n", 3, "--preload", preload)
    assert len({value for note in lab.notes("drew") for value in note.values}) == 6


def test_every_worker_runs_the_exit_hooks_and_leaves_the_templates_files_alone(lab):
    lab.app("""
        import atexit, tempfile
        atexit.register(print, "import hook")
        shared = tempfile.TemporaryDirectory(dir=".")
        audit = open("audit", "a")
        audit.write("import line\\n")
        print("unflushed import", end=" ")
        kept = []
        async def worker(ctx):
            atexit.register(print, "worker hook")
            kept.extend([tempfile.TemporaryDirectory(dir=".", prefix="own"), open(f"f{ctx.index}", "w")])
            kept[1].write("unclosed")
            audit.write("worker line\\n")
            if ctx.index:
                await wait_for_flag("go")
            note("shared", there=os.path.isdir(shared.name))
    """)
    master = lab.start("run", "app:worker", "-n", 2, "--pidfile", "m.pid", "--preload", "true")
    until(lambda: "finished" in master.log)
    assert (lab.dir / "m.pid").read_text() == f"{master.pid}\n"
    lab.flag("go")
    assert master.wait() == 0
    counts = [master.log.count(text) for text in ("import hook", "unflushed", "worker hook")]
    assert counts == [3, 1, 2]
    assert (lab.dir / "audit").read_text() == "import line\n" + "worker line\n" * 2
    assert (lab.dir / "f1").read_text() == "unclosed"
    assert all(note.there for note in lab.notes("shared"))
    assert not [*lab.dir.glob("own*"), *lab.dir.glob("tmp*")]


@pytest.mark.parametrize("command", [("once",), ("run", "-n", 1)], ids=lambda words: words[0])
def test_the_apps_own_forks_can_be_terminated_without_draining_it(lab, command):
    lab.app("""
        import multiprocessing

        def terminated():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
            child.start()
            child.terminate()
            child.join()
            return child.exitcode

        at_import = terminated()

        async def worker(ctx):
            note("codes", codes=[at_import, *(terminated() for _ in range(20))])
    """)
    result = lab.aproc(*command, "app:worker")
    assert result.returncode == 0 and "SIGTERM" not in result.stderr
    assert [note.codes for note in lab.notes()] == [[-15] * 21]


def test_large_garbage_that_an_import_leaves_is_not_kept(lab):
    lab.app("""
        import weakref
        class Checkpoint: pass
        checkpoint = Checkpoint()
        checkpoint.itself, checkpoint.weights = checkpoint, b"x" * (300 << 20)
        checkpoint = weakref.ref(checkpoint)

        async def worker(ctx):
            note("kept", found=bool(checkpoint()))
    """)
    assert lab.aproc("run", "app:worker", "-n", 1, "--preload", "true").returncode == 0
    assert [note.found for note in lab.notes("kept")] == [False]


def test_a_list_is_imported_in_its_order_with_the_groups_environment(lab):
    for name in ("first", "second", "unlisted"):
        lab.library(f"{name}.py", f"{WITNESS}os.environ['ORDER'] += ' {name}'")
    lab.write("own.py", WITNESS)
    project(lab, "import unlisted, second, first, own; value = lambda: os.environ['ORDER']")
    master, reports = through_a_life(lab, "--preload", "first,second, own", "--env", "ORDER=env")
    assert {each.value for each in reports} == {"env first second unlisted"}
    assert [each.shared for each in reports] == [["first", "own", "second"]] * 5
    assert master.group()["preload"] == "libraries"


def test_what_a_listed_module_leaves_is_logged_by_its_name(lab):
    lab.library("tidy.py")
    lab.library("messy.py", "import socket; held = socket.socketpair()")
    lab.app()
    master = lab.run("app:idle", "-n", 1, "--preload", "tidy,messy")
    until(lambda: "is up" in master.log)
    assert "importing messy left a socket open" in master.log and "tidy" not in master.log


@pytest.mark.parametrize(
    ("preload", "code", "cause"),
    [("absent", 1, "no module named 'absent'"), ("a b", 2, "a list of modules")],
)
def test_a_bad_list_is_refused(lab, preload, code, cause):
    lab.app()
    result = lab.aproc("run", "app:idle", "--preload", preload)
    assert result.returncode == code and cause in result.stderr
    assert "Traceback" not in result.stderr


def test_auto_from_an_old_config_file_preloads_nothing(lab):
    lab.app()
    lab.write("aproc.toml", '[workers.one]\nrun = "app:idle"\ncount = 1\npreload = "auto"')
    assert lab.run().group()["preload"] == "none"


def test_a_template_is_kept_until_its_list_its_environment_or_one_of_its_files_changes(lab):
    def configure(preload='["lib", "own"]', mode="a"):
        group = f'run = "app:worker"\ncount = 1\npreload = {preload}\nenv = {{ MODE = "{mode}" }}'
        lab.write("aproc.toml", f"[workers.one]\n{group}")

    def reload():
        before = master.templates()
        assert master.ask("reload").returncode == 0
        until(lambda: len(master.templates()) == 1)
        return master.templates() == before, lab.notes("report")[-1].value

    lab.library("lib.py", "seen = [1, os.environ['MODE']]")
    os.link(lab.dir / "site-packages/lib.py", lab.dir / "in uv's cache")
    lab.write("own.py", "V = 1")
    project(lab, source := "import lib, own; value = lambda: [*lib.seen, own.V, 'old']")
    configure()
    master = lab.run()
    project(lab, source.replace("old", "new"))
    os.link(lab.dir / "in uv's cache", lab.dir / "in another virtualenv")
    assert reload() == (True, [1, "a", 1, "new"])
    lab.library("lib.py", "seen = [22, os.environ['MODE']]")
    assert reload() == (False, [22, "a", 1, "new"])
    lab.write("own.py", "V = 2")
    assert reload() == (False, [22, "a", 2, "new"])
    configure(mode="b")
    assert reload() == (False, [22, "b", 2, "new"])
    configure('["lib"]', "b")
    assert reload() == (False, [22, "b", 2, "new"])
    lab.write("own.py", "V = 3")
    assert reload() == (True, [22, "b", 3, "new"])


def test_a_template_that_dies_preloads_the_pinned_version_of_the_projects_module(lab):
    lab.write("own.py", f"{WITNESS}V = 1")
    project(lab, "import own; value = lambda: own.V")
    master = lab.run("app:worker", "-n", 1, "--preload", "own")
    lab.write("own.py", "V = refused")
    assert master.ask("reload").returncode == 1
    for pid in (*master.templates(), *master.pids()):
        kill(pid)
    assert [(each.value, each.shared) for each in lab.noted("report", 2)] == [(1, ["own"])] * 2
    lab.write("own.py", "V = 2")
    assert master.ask("reload").returncode == 0 and lab.notes("report")[-1].value == 2


def test_groups_with_the_same_list_share_a_template(lab):
    lab.app("def job(): note('ran')")
    lab.app(name="other.py")
    lab.write("aproc.toml", """
        [workers]
        one = { run = "app:idle", count = 1, preload = ["csv"] }
        two = { run = "other:idle", count = 1, preload = ["csv"] }
        three = { run = "app:idle", count = 1 }
        nightly = { run = "app:job", cron = "@yearly" }
    """)  # fmt: skip
    master = lab.run()
    templates = master.templates()
    assert len(templates) == 2 and master.ask("trigger", "nightly").returncode == 0
    assert master.ask("reload").returncode == 0 and master.templates() == templates


def test_a_pool_takes_a_list(lab):
    lab.app("""
        def has(module): return module in sys.modules
        async def main():
            async with aproc.Pool(1, preload=["colorsys"]) as pool:
                print(pool.status().preload, await pool.call(has, "colorsys"))
        if __name__ == "__main__":
            asyncio.run(main())
    """)
    assert lab.execute([sys.executable, "app.py"]).stdout == "libraries True\n"


def test_a_profile_lists_the_libraries_that_can_be_shared_and_names_the_others(lab):
    ballast = "ballast = b'x' * (4 << 20)\n"
    lab.library("plain.py", ballast)
    lab.library("below.py", ballast)
    lab.library("messy.py", f"{ballast}import below, socket; held = socket.socketpair()")
    lab.library("needy.py", f"{ballast}try: import settings\nexcept ImportError: pass")
    lab.write("settings.py", ballast)
    lab.app("note('imported'); os.environ['MODE'] = 'x'; import plain, messy, needy")
    result = lab.aproc("profile", "app:idle", "-n", 5)
    assert result.returncode == 0, result.stderr
    assert tomllib.loads(result.stdout.splitlines()[-1]) == {"preload": ["plain", "below"]}
    for text in ("messy leaves a socket open", "The app sets MODE", "5 workers", "incomplete"):
        assert text in result.stdout
    assert "the list saves 32 MiB" in result.stdout and len(lab.notes("imported")) == 1


def test_a_profile_of_a_broken_app_shows_its_error(lab):
    lab.app("import absent")
    result = lab.aproc("profile", "app:idle")
    assert result.returncode == 1 and "absent" in result.stderr and not result.stdout


def test_a_profile_gives_a_django_project_a_list_that_works(lab):
    assert (
        lab.execute([sys.executable, "-m", "django", "startproject", "site_", "."]).returncode == 0
    )
    words = "site_.wsgi:application", "--wsgi", "-b", 0, "-n", 1
    modules = tomllib.loads(lab.aproc("profile", *words).stdout.splitlines()[-1])["preload"]
    assert any(module.startswith("django.") for module in modules)
    master = lab.run(*words, "--preload", ",".join(modules))
    assert get(master.port(), "/admin/login/")[0] == 200 and "left" not in master.log
