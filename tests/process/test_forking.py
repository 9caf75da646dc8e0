"""What workers inherit from the import under `preload = true`, and what they never do."""

import pytest
from lab import until


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import socket; held = socket.socketpair()", "left a socket open"),
        ("held = open('app.py')", "app.py open"),
        ("threading.Thread(target=time.sleep, args=(999,), name='t', daemon=True).start()", "'t'"),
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


@pytest.mark.parametrize("preload", ["auto", "true"])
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
