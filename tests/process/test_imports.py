"""By default each worker imports the app exactly as `python` would."""

import sys
import venv
import zipapp

import pytest
from lab import ROOT, get, kill
from witness import WITNESS, project, through_a_life, under_python

pytestmark = pytest.mark.slow


def test_what_the_project_makes_at_import_is_each_workers_own(lab):
    lab.app("""
        import atexit, random, tempfile, uuid
        node, dice, unsent = uuid.uuid4().hex, random.Random(), []
        scratch = tempfile.NamedTemporaryFile(dir=".", prefix="scratch")
        index = os.environ["APROC_WORKER_INDEX"]
        atexit.register(lambda: print("flushed", len(unsent)))
        sys.excepthook = lambda kind, *_: print("hook", kind.__name__)
        print("imported")

        async def worker(ctx):
            ctx.ready()
            note("made", node=node, number=dice.random(), index=index)
            unsent.append("an event")
            raise ValueError
    """)
    result = lab.aproc("run", "app:worker", "-n", 3, "--restart", "never")
    made = lab.notes("made")
    assert len({each.node for each in made}) == len({each.number for each in made}) == 3
    assert sorted(each.index for each in made) == ["0", "1", "2"]
    assert sorted(result.stdout.splitlines()) == sorted(
        ["imported", "hook ValueError", "flushed 1"] * 3
    )
    assert not list(lab.dir.glob("scratch*"))


CASES = {
    "a variable before the import": (
        "mode = os.environ.get('MODE')",
        "os.environ['MODE'] = 'set'; import lib; value = lambda: lib.mode",
    ),
    "a variable after it": (
        "mode = os.environ.get('MODE')",
        "import lib; os.environ['MODE'] = 'set'; value = lambda: lib.mode",
    ),
    "a variable that it sets": (
        "os.environ['SET'] = os.environ.get('SET', '') + 'x'",
        "before = os.environ.get('SET'); import lib; value = lambda: [before, os.environ['SET']]",
    ),
    "a path that it adds": (
        "sys.path.append('/added')",
        "import lib; value = lambda: sys.path[-1]",
    ),
    "a change of directory": (
        "place = os.getcwd()",
        "os.chdir('/'); import lib; value = lambda: lib.place",
    ),
    "loggers disabled before it": (
        "import logging; log = logging.getLogger('lib.part'); log.setLevel(30)",
        "import logging.config; logging.config.dictConfig({'version': 1, 'loggers': {'lib': {}}})\n"
        "old = logging.getLogger('old'); logging.config.dictConfig({'version': 1})\n"
        "import lib; value = lambda: [lib.log.disabled, lib.log.level, old.disabled]",
    ),
    "loggers disabled after it": (
        "import logging; log = logging.getLogger('lib')",
        "import lib, logging.config; logging.config.dictConfig({'version': 1}); value = lambda: lib.log.disabled",
    ),
    "handlers closed before it": (
        "import logging.handlers as h; kept = h.MemoryHandler(9, target=h.BufferingHandler(9))",
        "import logging.config; logging.config.dictConfig({'version': 1}); import lib\n"
        "was_open = bool(lib.kept.target); logging.shutdown(); value = lambda: [was_open, lib.kept.target]",
    ),
    "a warning": (
        "import warnings; warnings.warn('old')",
        "import warnings\nwith warnings.catch_warnings(record=True) as seen: import lib\n"
        "value = lambda: [str(each.message) for each in seen]",
    ),
    "a warning that is filtered by its module": (
        "import warnings; warnings.warn('old')",
        "import warnings; warnings.simplefilter('error', UserWarning)\n"
        "warnings.filterwarnings('ignore', module='lib'); import lib; value = int",
    ),
    "warnings that it passes on": (
        "import warnings; show = warnings.showwarning; warnings.showwarning = lambda *w: show(*w)",
        "import contextlib, io, lib, warnings\n"
        "with contextlib.redirect_stderr(io.StringIO()) as shown: warnings.warn('mine')\n"
        "value = lambda: 'mine' in shown.getvalue()",
    ),
    "the frames of an import that fails": (
        "",
        "import importlib, lib, traceback\n"
        "depths = []; value = lambda: depths\n"
        "for load in (__import__, importlib.import_module):\n"
        "    try: load('absent')\n"
        "    except ImportError as e: depths.append(len(traceback.extract_tb(e.__traceback__)))",
    ),
    "a built-in that a class keeps": (
        "class Node: draw, pid = os.urandom, os.getpid",
        "import lib; value = lambda: [len(lib.Node().draw(4)), lib.Node().pid() == os.getpid()]",
    ),
    "a link that the app copies": (
        "",
        "import lib, shutil; os.symlink('app.py', link := str(os.getpid()))\n"
        "shutil.copy2(link, link + 'x', follow_symlinks=False); value = int",
    ),
    "the name of a built-in that it keeps": (
        "draw = os.urandom",
        "import lib; value = lambda: [lib.draw.__name__, lib.draw.__doc__]",
    ),
    "a patch before it": (
        "from time import sleep",
        "time.sleep = lambda _: 'patched'; import lib; value = lambda: lib.sleep(0)",
    ),
    "an option of another library before it": (
        "import fastapi.openapi.models as models",
        "import pydantic; pydantic.BaseModel.model_config['extra'] = 'forbid'; import lib\n"
        "value = lambda: lib.models.Reference.model_config.get('extra')",
    ),
    "a function that it keeps, pickled": (
        "draw = os.urandom",
        "import lib, pickle; value = lambda: pickle.loads(pickle.dumps(lib.draw)).__name__",
    ),
    "the collector's thresholds, tripled": (
        "",
        "import gc; gc.set_threshold(*(3 * each for each in gc.get_threshold()))\n"
        "value = gc.get_threshold",
    ),
    "the collector, turned off": ("", "import gc; gc.disable(); value = gc.isenabled"),
    "the collector, left alone": ("", "import gc; value = lambda: gc.get_threshold()"),
    "an optional import that fails": (
        "try: import not_installed\nexcept ImportError: not_installed = None",
        "import lib; value = lambda: lib.not_installed",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_library_sees_what_it_would_under_python(lab, case):
    lab.library("lib.py", WITNESS + CASES[case][0])
    project(lab, CASES[case][1])
    master = lab.run("app:worker", "-n", 1)
    kill(master.pids()[0])  # the first import reads the disk, and the second the pinned sources
    reports = lab.noted("report", 2)
    assert [(each.value, each.shared) for each in reports] == [(under_python(lab), [])] * 2
    assert master.group()["preload"] == "none"


@pytest.mark.parametrize("preload", ["json", "true", "false"])
def test_asyncio_still_logs_if_logging_was_set_up_before_its_import(lab, preload):
    lab.write("app.py", """
        import logging.config
        logging.config.dictConfig({"version": 1})

        async def worker(ctx):
            import asyncio, concurrent.futures
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(int).add_done_callback(lambda _: int("gone"))
            asyncio.get_running_loop().call_soon(int, "lost")
            await asyncio.sleep(0)
    """)  # fmt: skip
    plain = lab.execute([sys.executable, "-c", "import app, asyncio; asyncio.run(app.worker(0))"])
    for result in (plain, lab.aproc("run", "app:worker", "-n", 1, "--preload", preload)):
        assert "'lost'" in result.stderr and "'gone'" in result.stderr


def test_asyncio_still_logs_where_python_would_have_disabled_it(lab):
    lab.write("app.py", """
        import asyncio, logging.config
        logging.config.dictConfig({"version": 1})

        async def worker(ctx):
            asyncio.get_running_loop().call_soon(int, "lost")
            await asyncio.sleep(0)
    """)  # fmt: skip
    plain = lab.execute([sys.executable, "-c", "import app, asyncio; asyncio.run(app.worker(0))"])
    assert (plain.returncode, plain.stderr) == (0, "")
    assert "'lost'" in lab.aproc("run", "app:worker", "-n", 1).stderr


@pytest.mark.parametrize(
    ("then", "is_logged"),
    [
        ("dictConfig({'version': 1, 'loggers': {'concurrent.futures': {}}})", True),
        ("logging.getLogger('asyncio').disabled = True", False),
    ],
)
@pytest.mark.parametrize("at_import", ["pass", "import asyncio; asyncio.run(worker(0)); exit()"])
def test_only_the_app_itself_turns_asyncios_logger_off(lab, then, is_logged, at_import):
    lab.write("app.py", f"""
        import logging
        from logging.config import dictConfig
        dictConfig({{"version": 1}})
        {then}

        async def worker(ctx):
            import asyncio
            asyncio.get_running_loop().call_soon(int, "lost")
            await asyncio.sleep(0)

        {at_import}
    """)  # fmt: skip
    assert ("'lost'" in lab.aproc("once", "app:worker").stderr) == is_logged


def test_uvicorns_logging_closes_no_handler_of_a_library(lab):
    handler = "logging.handlers.MemoryHandler(99, target=logging.FileHandler('lib.log'))"
    lab.library(
        "lib.py",
        f"import logging.handlers\nlog = logging.getLogger('lib')\nlog.addHandler({handler})",
    )
    lab.app("""
        import lib

        def app(environ, start):
            lib.log.warning("kept until the exit")
            start("200 OK", [])
            return []
    """)
    master = lab.run("app:app", "--wsgi", "-b", 0, "-n", 1, "--preload", "lib")
    assert get(master.port())[0] == 200 and master.group()["preload"] == "libraries"
    assert master.stop() == 0 and (lab.dir / "lib.log").read_text() == "kept until the exit\n"


UNFORKABLE = {
    "thread": (
        "import threading, time; t = threading.Thread(target=time.sleep, args=[999], daemon=True); t.start()",
        "lib.t.is_alive()",
    ),
    "socket": (
        "import socket; s = socket.socket(socket.AF_UNIX)",
        "os.fstat(lib.s.fileno()).st_ino",
    ),
    "id": ("import uuid; node = uuid.uuid4().hex", "lib.node"),
    "token": ("import secrets; node = secrets.token_hex()", "lib.node"),
    "number": ("import random; node = random.random()", "lib.node"),
    "folder": ("import tempfile; home = tempfile.mkdtemp(dir='.')", "lib.home"),
    "pid": ("names = {'log': f'x-{os.getpid()}'}", "lib.names['log']"),
    "project": ("import settings", "lib.settings.pid"),
    "swallowed": ("try: from settings import pid\nexcept: pid = 0", "lib.pid"),
    "root logger": (
        "import logging; logging.basicConfig(format='%(message)s')",
        "logging.root.handlers[0].formatter._fmt == '%(name)s'",
    ),
}


@pytest.mark.parametrize("case", UNFORKABLE)
def test_what_a_library_makes_at_import_is_each_workers_own(lab, case):
    lab.write("settings.py", "import os; pid = os.getpid()")
    lab.library("lib.py", WITNESS + UNFORKABLE[case][0])
    setup = "import logging; logging.basicConfig(format='%(name)s'); import lib"
    project(lab, f"{setup}\nvalue = lambda: {UNFORKABLE[case][1]}")
    lab.run("app:worker", "-n", 2)
    first, second = (each.value for each in lab.noted("report", 2))
    assert first is second is True or first != second


def test_the_import_runs_once_in_each_worker_and_nowhere_else(lab):
    project(lab, "note('imported'); value = int")
    master, _ = through_a_life(lab)
    assert master.ask("restart").returncode == 0
    workers = sorted(each.pid for each in lab.noted("report", 7))
    assert sorted(each.pid for each in lab.notes("imported")) == workers


def test_a_prometheus_gauge_has_only_the_workers_values(lab):
    (lab.dir / "metrics").mkdir()
    project(lab, """
        from prometheus_client import Gauge, multiprocess
        gauge = Gauge("lowest", "", multiprocess_mode="min")
        def value():
            gauge.set(7)
            return [each.samples[0].value for each in multiprocess.MultiProcessCollector(None).collect()]
    """)  # fmt: skip
    lab.run("app:worker", "-n", 1, "--env", "PROMETHEUS_MULTIPROC_DIR=metrics")
    assert lab.noted("report")[0].value == [7]


def test_a_librarys_lock_is_not_left_held_by_a_worker_that_is_killed(lab):
    lab.library("lib.py", "import multiprocessing; lock = multiprocessing.Lock()")
    project(lab, "import lib; value = lambda: lib.lock.acquire(timeout=5)")
    kill(lab.run("app:worker", "-n", 1).pids()[0])
    assert [each.value for each in lab.noted("report", 2)] == [True, True]


def test_a_librarys_handler_for_sigterm_is_called(lab):
    lab.library(
        "lib.py", "import signal; heard = []; signal.signal(15, lambda *_: heard.append(1))"
    )
    lab.app("""
        import lib
        async def worker(ctx):
            note("start")
            while not lib.heard:
                await asyncio.sleep(0.01)
            note("flushed")
    """)
    master = lab.run("app:worker", "-n", 1)
    lab.noted("start")
    assert master.stop() == 0 and lab.notes("flushed")


def test_a_library_may_be_imported_in_a_directory_that_then_goes(lab):
    project(lab, """
        import contextlib, tempfile
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            import colorsys
        value = os.getcwd
    """)  # fmt: skip
    lab.run("app:worker", "-n", 2)
    assert [each.value for each in lab.noted("report", 2)] == [under_python(lab)] * 2


def test_a_variable_that_differs_by_worker_reaches_the_library(lab):
    lab.library("lib.py", "device = os.environ['DEVICE']")
    project(lab, """
        os.environ["DEVICE"] = os.environ["APROC_WORKER_INDEX"]
        import lib
        value = lambda: lib.device
    """)  # fmt: skip
    master = lab.run("app:worker", "-n", 3)
    assert {each.pid: each.value for each in lab.notes("report")} == dict(
        zip(master.pids(), "012", strict=True)
    )


def test_each_cron_run_and_each_pool_worker_draws_its_own_numbers(lab):
    lab.app("""
        import numpy
        dice = numpy.random.default_rng()
        def job(): note("drew", number=dice.random())
        async def main():
            async with aproc.Pool(2, setup=job) as pool:
                print(pool.status().preload)
        if __name__ == "__main__":
            asyncio.run(main())
    """)
    assert lab.execute([sys.executable, "app.py"]).stdout == "none\n"
    lab.run("app:job", "--cron", "* * * * * *")
    assert len({note.number for note in lab.noted("drew", 4)[:4]}) == 4


HOLDERS = {
    "a port": "import socket; held = socket.socket(socket.AF_UNIX); held.bind('\\0' + os.getcwd())",
    "a lock": "import fcntl; fcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_singleton_that_takes_something_at_import_can_be_deployed(lab, verb, holder):
    project(lab, f"{HOLDERS[holder]}; value = lambda: 1")
    master = lab.run("app:worker", "--singleton")
    project(lab, f"{HOLDERS[holder]}; value = lambda: 22")
    assert master.ask(verb).returncode == 0
    project(lab, f"{HOLDERS[holder]}; value = absent")
    assert master.ask("reload").returncode == 1
    assert [each.value for each in lab.noted("report", 3)] == [1, 22, 22]


def test_what_an_import_error_says_makes_no_difference(lab):
    project(lab, "value = lambda: 1")
    master = lab.run("app:worker", "--singleton")
    project(lab, "raise OSError('database is locked')")
    for result in (lab.aproc("check", "app:worker", "--singleton"), master.ask("reload")):
        assert result.returncode == 1 and "database is locked" in result.stderr
    assert [each.value for each in lab.noted("report", 2)] == [1, 1]


@pytest.mark.parametrize("source", ["def broken(", "renamed = idle"])
@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_singleton_is_not_stopped_for_code_that_plainly_cannot_run(lab, verb, source):
    lab.app("worker = idle")
    master = lab.run("app:worker", "--singleton")
    before = master.pids()
    lab.app(source)
    assert master.ask(verb).returncode == 1 and master.pids() == before


def test_check_imports_the_app(lab):
    words = "check", "app:worker"
    project(lab, "import colorsys")
    assert lab.aproc(*words).stdout.endswith("is fine\n")
    project(lab, "import absent")
    assert "absent" in (refusal := lab.aproc(*words)).stderr and refusal.returncode == 1


def test_coverage_measures_workers_with_no_advice(lab):
    lab.write(
        "app.py",
        "async def worker(ctx):\n    if ctx.index:\n        print(1)\n    else:\n        print(0)\n",
    )
    lab.write(".coveragerc", "[run]\npatch = subprocess\ninclude = app.py")
    coverage, env = (
        [sys.executable, "-m", "coverage"],
        {"COVERAGE_FILE": str(lab.dir / ".coverage")},
    )
    lab.execute([*coverage, "run", "-m", "aproc", "run", "app:worker", "-n", 2], env=env)
    lab.execute([*coverage, "combine"], env=env)
    assert lab.execute([*coverage, "report", "--format=total"], env=env).stdout == "100\n"


def test_the_interpreters_flags_reach_workers(lab):
    lab.app("""
        import warnings
        async def worker(ctx):
            note("flags", dev=sys.flags.dev_mode, optimize=sys.flags.optimize)
            warnings.warn("raised")
    """)
    python = [sys.executable, "-O", "-X", "dev", "-W", "error::UserWarning"]
    result = lab.execute(
        [*python, "-m", "aproc", "run", "app:worker", "-n", 1, "--restart", "never"]
    )
    assert result.returncode == 1 and "failed: UserWarning" in result.stderr
    assert [(note.dev, note.optimize) for note in lab.notes()] == [(True, 1)]


def upgrade(lab, version):
    """As an installer does it. The package has a part that is only imported when it is used."""
    lab.library("lib/__init__.py", f"version = {version}")
    lab.library("lib/late.py", f"version = {version}")
    lab.library(f"lib-{version}.dist-info/METADATA")


def test_a_respawn_after_an_upgrade_runs_one_version_of_a_library(lab):
    upgrade(lab, 9)
    project(lab, "import lib\nvalue = lambda: [lib.version, __import__('lib.late').late.version]")
    master = lab.run("app:worker", "-n", 1)
    upgrade(lab, 10)
    kill(master.pids()[0])
    assert [each.value for each in lab.noted("report", 2)] == [[9, 9], [10, 10]]


def test_a_cron_run_that_fails_after_an_upgrade_brings_no_old_version_back(lab):
    upgrade(lab, 9)
    lab.app("import lib\ndef job():\n    note('ran', version=lib.version)\n    raise OSError")
    master = lab.run("app:job", "--cron", "@yearly")
    upgrade(lab, 10)
    assert [master.ask("trigger", "job").returncode for _ in range(2)] == [1, 1]
    assert [each.version for each in lab.notes("ran")] == [10, 10]


def test_anything_may_stand_in_sys_modules(lab):
    lab.library("lib.py", """
        class Native:  # as cffi's libraries do
            __slots__, __class__ = (), type(sys)
        sys.modules["lib.native"] = Native()
    """)  # fmt: skip
    lab.app("import lib\nworker = idle")
    lab.write("aproc.toml", """
        [workers]
        one = { run = "app:worker", count = 1 }
        two = { run = "app:worker", count = 1 }
    """)  # fmt: skip
    master = lab.run("--preload", "lib")
    assert master.ask("reload").returncode == 0


def test_a_zipapp_that_brings_its_own_packages_can_be_run(lab):
    """Its launcher adds them to `sys.path`, as shiv's does, and the interpreter has none."""
    venv.create(lab.dir / "bare", symlinks=True)
    packages = next(entry for entry in sys.path if entry.endswith("site-packages"))
    lab.write("launcher/__main__.py", f"""
        import sys
        sys.path += [{packages!r}, {str(ROOT)!r}]
        from aproc.cli.main import main
        main()
    """)  # fmt: skip
    zipapp.create_archive(lab.dir / "launcher", lab.dir / "service.pyz")
    lab.write("app.py", "import typer\nasync def worker(ctx): print('ran')")
    result = lab.execute(["bare/bin/python", "service.pyz", "run", "app:worker", "-n", 1])
    assert (result.returncode, result.stdout) == (0, "ran\n"), result.stderr


def test_what_sitecustomize_opens_stays_open(lab):
    lab.library(
        "sitecustomize.py", "agent = os.open(os.devnull, os.O_WRONLY); seen = os.fstat(agent)"
    )
    project(
        lab,
        "import sitecustomize as s; value = lambda: os.path.samestat(os.fstat(s.agent), s.seen)",
    )
    lab.run("app:worker", "-n", 1)
    assert lab.noted("report")[0].value is True
