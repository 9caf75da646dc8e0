"""A template holds the libraries, and yet each worker sees what it would under `python`."""

import gzip
import json
import lzma
import os
import shelve
import sys
import zipfile

import pytest
from lab import get, kill, until

# Says which process ran it, in a way that aproc cannot see.
WITNESS = "importer = int(open('/proc/self/stat').read().split()[0])\n"
REPORT = """
async def worker(ctx):
    shared = [n for n, m in sys.modules.copy().items() if m and vars(m).get("importer", os.getpid()) != os.getpid()]
    note("report", value=value(), shared=sorted(shared))
    await idle(ctx)
"""


def project(lab, source, name="app.py"):
    lab.env["APROC_READY"] = "explicit"  # or a slow worker is ready by age, before its report
    path = lab.app(source, name)
    path.write_text(path.read_text() + REPORT)


def under_python(lab):
    script = "import app, json; print(json.dumps(app.value()))"
    return json.loads(lab.execute([sys.executable, "-c", script]).stdout)


def through_a_life(lab, *words):
    """What each worker reports after a start, a respawn and a reload."""
    master = lab.run("app:worker", "-n", 2, *words)
    kill(master.pids()[0])
    lab.noted("report", 3)
    assert master.ask("reload").returncode == 0
    return master, lab.noted("report", 5)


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
    "an optional import that fails": (
        "try: import not_installed\nexcept ImportError: not_installed = None",
        "import lib; value = lambda: lib.not_installed",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_preloaded_library_sees_what_it_would_under_python(lab, case):
    lab.library("lib.py", WITNESS + CASES[case][0])
    project(lab, CASES[case][1])
    master, reports = through_a_life(lab)
    assert [each.value for each in reports] == [under_python(lab)] * 5
    assert [each.shared for each in reports] == [["lib"]] * 5
    assert master.group()["preload"] == "libraries" and len(master.templates()) == 1


@pytest.mark.parametrize("preload", ["auto", "true", "false"])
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
    master = lab.run("app:app", "--wsgi", "-b", 0, "-n", 1)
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
def test_a_library_that_cannot_be_forked_costs_that_library_alone(lab, case):
    lab.write("settings.py", "import os; pid = os.getpid()")
    lab.library("lib/part.py", WITNESS)
    lab.library("lib/__init__.py", f"{WITNESS}import below, lib.part\n{UNFORKABLE[case][0]}")
    lab.library("above.py", f"{WITNESS}import lib")
    for name in ("below", "beside"):
        lab.library(f"{name}.py", WITNESS)
    setup = "import logging; logging.basicConfig(format='%(name)s'); import above, beside, lib.part"
    project(lab, f"{setup}\nvalue = lambda: lib.part and {UNFORKABLE[case][1]}")
    _, reports = through_a_life(lab)
    values = [each.value for each in reports]
    assert values == [True] * 5 or len(set(values)) == 5
    assert [each.shared for each in reports] == [["below", "beside"]] * 5


@pytest.mark.parametrize("order", ["{setter}; {id}", "{id}; {setter}"], ids=["before", "after"])
def test_what_a_library_sets_is_set_though_its_importer_is_left_to_the_workers(lab, order):
    lab.library("setter.py", f"{WITNESS}os.environ.setdefault('SET', 'x')")
    lab.library("reader.py", f"{WITNESS}seen = os.getenv('SET')")
    lab.library("later.py", "import setter")
    lab.library("adder.py", "sys.path.append('/added')")
    lab.library(
        "lib.py", order.format(setter="import adder, setter, reader", id=UNFORKABLE["id"][0])
    )
    lab.library("beside.py", WITNESS)
    project(
        lab,
        "import lib, later, beside; value = lambda: [os.getenv('SET'), sys.path.count('/added'), lib.reader.seen]",
    )
    _, reports = through_a_life(lab)
    assert [each.value for each in reports] == [["x", 1, "x"]] * 5
    assert [each.shared for each in reports] == [["beside", "reader", "setter"]] * 5


def test_an_optional_import_that_fails_costs_no_library_below_one_that_is_left(lab):
    lab.library("optional.py", "import not_installed")
    lab.library("below.py", f"{WITNESS}try: import optional\nexcept ImportError: pass")
    lab.library("lib.py", f"{UNFORKABLE['id'][0]}; import below")
    project(lab, "import lib; value = int")
    lab.run("app:worker", "-n", 1)
    assert lab.noted("report")[0].shared == ["below"]


def test_a_library_may_be_imported_in_a_directory_that_then_goes(lab):
    project(lab, """
        import contextlib, tempfile
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            import colorsys
        value = os.getcwd
    """)  # fmt: skip
    lab.run("app:worker", "-n", 2)
    assert [each.value for each in lab.noted("report", 2)] == [under_python(lab)] * 2


def test_a_library_below_one_that_is_left_is_imported_in_the_apps_directory(lab):
    lab.library("below.py", f"{WITNESS}place = os.getcwd()")
    lab.library("first.py")
    lab.library("lib.py", f"{UNFORKABLE['id'][0]}; import below")
    project(lab, "import first; os.chdir('/'); import lib; value = lambda: lib.below.place")
    lab.run("app:worker", "-n", 1)
    assert [(each.value, each.shared) for each in lab.noted("report")] == [("/", ["below"])]


LOADERS = {
    "a global": """
        plugins = None
        def load():
            global plugins
            if plugins is None:
                plugins = []
                plugins.append(__import__("plugin").__name__)
            return plugins
    """,
    "an entry point": """
        from importlib.metadata import EntryPoint
        found = {}
        def load():
            if not found:
                found["plugins"] = []
                found["plugins"].append(EntryPoint("one", "plugin", "host").load().__name__)
            return found["plugins"]
    """,
}


PLUGINS = {
    "plain": UNFORKABLE["id"][0],
    "on a thread": """
        import concurrent.futures, uuid
        with concurrent.futures.ThreadPoolExecutor() as pool:
            node = pool.submit(uuid.uuid4).result()
    """,
    "where no error can be raised": """
        import uuid
        class Passing:
            def __del__(self): uuid.uuid4()
        Passing()
    """,
}


@pytest.mark.parametrize("first", ["host", "os"])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_that_cannot_be_forked_is_still_loaded(lab, plugin, loader, first):
    lab.library("host.py", LOADERS[loader])
    lab.library("plugin.py", PLUGINS[plugin])
    lab.library("lib.py", "import host; host.load()")
    lab.library("beside.py", WITNESS)
    project(lab, f"import {first}, lib, beside; value = lib.host.load")
    master, reports = through_a_life(lab)
    assert [(each.value, each.shared) for each in reports] == [(["plugin"], ["beside"])] * 5
    assert "Traceback" not in master.log


@pytest.mark.parametrize(
    "register", ["class Part(host.Base): pass", "host.hooks.append(lambda: 0)"]
)
@pytest.mark.parametrize("where", ["__init__", "part"])
def test_what_a_library_registered_before_it_was_left_is_registered_once(lab, register, where):
    lab.library("host.py", f"{WITNESS}hooks = []\nclass Base: pass")
    for name, rest in {"part": "", "__init__": f"import lib.part; {UNFORKABLE['id'][0]}"}.items():
        lab.library(f"lib/{name}.py", f"import host\n{register * (name == where)}\n{rest}")
    project(lab, "import host, lib; value = lambda: len(host.hooks + host.Base.__subclasses__())")
    _, reports = through_a_life(lab)
    assert [(each.value, each.shared) for each in reports] == [(1, ["host"])] * 5


def test_many_modules_that_spoil_a_template_alike_take_one_line_of_the_log(lab):
    lab.library("host.py", "hooks = []")
    for name in "abc":
        lab.library(f"lib/{name}.py", "import host; host.hooks.append(lambda: 0)")
    lab.library("lib/__init__.py", f"import lib.a, lib.b, lib.c; {UNFORKABLE['id'][0]}")
    project(lab, "import host, lib; value = lambda: len(host.hooks)")
    master = lab.run("app:worker", "-n", 1)
    assert lab.noted("report")[0].value == 3
    assert master.log.count("leaves a part of itself registered") == 1


def test_a_librarys_own_generator_is_seeded_again(lab):
    lab.library(
        "lib.py", f"{WITNESS}import random; dice, fixed = random.Random(), random.Random(1)"
    )
    project(lab, "import lib; value = lambda: [lib.dice.random(), lib.fixed.random()]")
    _, reports = through_a_life(lab)
    assert [len(set(each)) for each in zip(*(r.value for r in reports), strict=True)] == [5, 1]
    assert reports[0].shared == ["lib"]


def test_what_is_imported_after_a_patch_sees_the_patch(lab):
    lab.library("early.py", WITNESS)
    lab.library("lib.py", f"{WITNESS}from time import sleep")
    project(
        lab,
        "import early; time.sleep = lambda _: 'patched'; import lib; value = lambda: lib.sleep(0)",
    )
    _, reports = through_a_life(lab)
    assert [(each.value, each.shared) for each in reports] == [("patched", ["early"])] * 5


PATCHES = {
    "a function": ("import base; base.where = lambda: 1", "from base import where"),
    "a new name": ("import base; base.new = lambda: 1", "import base; where = getattr(base, 'new', int)"),
    "in a function": (
        "def patch():\n    from base import part\n    setattr(part, 'where', lambda: 1)\npatch()",
        "from base.part import where",
    ),
    "by an instrumentor": ("import instrumentation; instrumentation.instrument()", "from base.part import where"),
    "by the library": ("import base; base.choose(lambda: 1)", "from base import *"),
    "of the standard library": ("import shutil; shutil.which = lambda: 1", "import shutil; where = lambda f=shutil.which: int(f.__name__ != 'which')"),
    "one that is undone": ("import base; base.where = lambda: 2", "import base; base.where = lambda: 1; where = lambda: base.where()"),
    "a whole module": (
        "sys.modules['absent'] = type(sys)('absent'); sys.modules['absent'].where = lambda: 1",
        "try: from absent import where\nexcept ImportError: where = int",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", PATCHES)
@pytest.mark.parametrize("is_deployed", [False, True], ids=["at the start", "in a reload"])
def test_a_library_that_uses_what_the_app_has_patched_is_left_alone(lab, case, is_deployed):
    patch, use = PATCHES[case]
    chooser = "where = int\ndef choose(given):\n    global where\n    where = given"
    lab.library("base/__init__.py", f"{WITNESS}from base import part\n{chooser}")
    lab.library("base/part/__init__.py", "where = int")
    lab.library("instrumentation.py", "import base\ndef instrument(): base.part.where = lambda: 1")
    lab.library("lib.py", f"{use}\n{WITNESS}")
    lab.library("beside.py", f"{WITNESS}from base import choose")
    source = "import base\n{}\nimport lib, beside\n{}\nvalue = lambda: lib.where()"
    project(lab, source.format(*(("", patch) if is_deployed else (patch, ""))))
    master = lab.run("app:worker", "-n", 1)
    assert ("lib" in lab.noted("report")[0].shared) == is_deployed
    project(lab, source.format(patch, ""))
    assert master.ask("reload").returncode == 0
    until(lambda: len(master.templates()) == 1)
    templates = master.templates()
    assert master.ask("reload").returncode == 0 and master.templates() == templates
    found = [(each.value, each.shared) for each in lab.noted("report", 3)[is_deployed:]]
    assert found == [(1, ["base", "beside"])] * len(found) and under_python(lab) == 1


def test_a_name_that_a_library_makes_on_first_use_is_no_patch(lab):
    lab.library("lazy.py", "def __getattr__(name): return globals().setdefault(name, None)")
    lab.library("lib.py", f"{WITNESS}from lazy import Model")
    project(lab, "from lazy import Model; import lib; value = int")
    lab.run("app:worker", "-n", 1)
    assert lab.noted("report")[0].shared == ["lib"]


@pytest.mark.parametrize("change", ["base.key = 1", "os.environ['KEY'] = '1'"])
def test_a_part_that_a_package_imports_on_first_use_costs_no_template(lab, change):
    lab.library("base.py")
    lab.library("lib/__init__.py", "def __getattr__(_): import lib.part; return lib.part")
    lab.library("lib/part.py", WITNESS)
    project(lab, f"import base, lib; lib.part; {change}; import lib.part; value = int")
    master = lab.run("app:worker", "-n", 1)
    templates = master.templates()
    assert master.ask("reload").returncode == 0 and master.templates() == templates
    assert [each.shared for each in lab.noted("report", 2)] == [["lib.part"]] * 2


def test_such_a_part_is_checked_if_an_import_statement_names_it(lab):
    lab.library("lib/__init__.py", """
        def __getattr__(name):
            if name != "part": raise AttributeError(name)
            return __import__("importlib").import_module("lib.part")
    """)  # fmt: skip
    lab.library("lib/part.py", "device = os.environ['DEVICE']")
    project(lab, """
        import lib
        os.environ["DEVICE"] = os.environ["APROC_WORKER_INDEX"]
        from lib import part
        value = lambda: part.device
    """)  # fmt: skip
    lab.run("app:worker", "-n", 2)
    assert sorted(each.value for each in lab.noted("report", 2)) == ["0", "1"]


def test_an_import_that_starts_afresh_first_runs_its_exit_hooks(lab):
    lab.library("lib.py")
    lab.app("""
        import atexit, tempfile
        os.environ["CACHE"] = tempfile.mkdtemp(dir=".", prefix="cache")
        atexit.register(os.rmdir, os.environ["CACHE"])
        atexit.register(lambda: lib)
        import lib
    """)
    master = lab.run("app:idle", "-n", 2)
    assert master.ask("reload").returncode == 0 and master.stop() == 0
    assert "CACHE in the environment" in master.log and not list(lab.dir.glob("cache*"))
    assert "NameError" not in master.log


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
    until(lambda: "is up" in master.log)
    assert master.log.count("DEVICE in the environment") == 1
    master.signal(9)
    until(lambda: not lab.processes(), 10)


def test_a_template_outlives_a_reload_until_a_library_or_its_environment_changes(lab):
    def deploy(imports="lib", version=1, mode="a", text="x"):
        if (
            not (path := lab.dir / "site-packages/lib.py").exists()
            or f"({version}," not in path.read_text()
        ):
            lab.library(
                "lib.py", f"{WITNESS}seen = ({version}, os.environ['MODE'], open('rc').read())"
            )
        if not (lab.dir / "rc").exists() or (lab.dir / "rc").read_text() != text:
            lab.write("rc", text)
        project(lab, f"os.environ['MODE'] = {mode!r}; import {imports}; value = lambda: lib.seen")

    def reload(**changes):
        before = master.templates()
        deploy(**state | changes)
        state.update(changes)
        assert master.ask("reload").returncode == 0
        until(lambda: len(master.templates()) == 1)
        report = lab.notes("report")[-1]
        return master.templates() == before, report.value, report.shared

    lab.library("other.py", WITNESS)
    state = {}
    deploy()
    master = lab.run("app:worker", "-n", 1)
    assert reload() == (True, [1, "a", "x"], ["lib"])
    assert reload(version=2) == (False, [2, "a", "x"], ["lib"])
    assert reload(mode="b") == (False, [2, "b", "x"], ["lib"])
    assert reload(text="y") == (False, [2, "b", "y"], ["lib"])
    assert reload(imports="lib, other") == (False, [2, "b", "y"], ["lib", "other"])
    assert reload(imports="other, lib") == (True, [2, "b", "y"], ["lib", "other"])
    assert reload(imports="lib") == (False, [2, "b", "y"], ["lib"])
    lab.write("lib.py", "seen = 'the project has its own'")
    assert reload() == (False, "the project has its own", [])


def test_a_template_is_replaced_when_a_file_comes_that_a_library_looked_for(lab):
    cache = "os.path.exists('cache') or os.mkdir('cache')"
    cache += "\nimport tempfile; tempfile.TemporaryFile(dir='cache').close()"
    lab.library("lib.py", f"{cache}\ntheme = os.path.exists('librc') and open('librc').read()")
    project(lab, "import lib; value = lambda: lib.theme")
    master = lab.run("app:worker", "-n", 1)
    templates = master.templates()
    lab.write("cache/entry", "")
    assert master.ask("reload").returncode == 0 and master.templates() == templates
    lab.write("librc", "dark")
    assert master.ask("reload").returncode == 0
    assert [each.value for each in lab.noted("report", 3)] == [False, False, "dark"]


def test_a_respawn_after_an_edit_still_has_the_templates_libraries(lab):
    lab.library("lib.py", WITNESS)
    project(lab, "import lib; value = int")
    master = lab.run("app:worker", "-n", 1)
    lab.write("app.py", "not yet deployed")
    kill(master.pids()[0])
    assert [each.shared for each in lab.noted("report", 2)] == [["lib"]] * 2


def test_a_template_outlives_another_virtualenv_that_links_to_its_libraries(lab):
    lab.library("lib.py", WITNESS)
    os.link(lab.dir / "site-packages/lib.py", lab.dir / "in uv's cache")
    project(lab, "import lib; value = int")
    master = lab.run("app:worker", "-n", 1)
    before = master.templates()
    os.link(lab.dir / "in uv's cache", lab.dir / "in another virtualenv")
    assert master.ask("reload").returncode == 0 and master.templates() == before


def test_groups_share_a_template_and_a_cron_group_never_costs_one(lab):
    lab.library("lib.py", f"{WITNESS}mode = os.environ.get('MODE')")
    project(lab, "import lib; value = lambda: lib.mode")
    project(lab, "import lib; value = lambda: lib.mode", "twin.py")
    lab.app(
        "def job():\n    os.environ['MODE'] = 'late'; import lib; note('ran', mode=lib.mode)",
        "jobs.py",
    )
    lab.write("aproc.toml", """
        [workers]
        one = { run = "app:worker", count = 1 }
        two = { run = "app:worker", count = 1 }
        three = { run = "twin:worker", count = 1 }
        warm = { run = "app:value", cron = "@yearly" }
        cold = { run = "jobs:job", cron = "* * * * * *" }
    """)  # fmt: skip
    del lab.env["APROC_READY"]  # which a cron group refuses
    master = lab.run()
    until(lambda: len(master.templates()) == 1)
    assert [each.shared for each in lab.noted("report", 3)] == [["lib"]] * 3
    assert [group["preload"] for group in master.status()["groups"]] == ["libraries"] * 4 + ["none"]
    assert lab.noted("ran")[0].mode == "late"
    template = master.templates()
    assert master.ask("reload").returncode == 0 and master.templates() == template


def test_a_cron_group_takes_whichever_template_fits_it(lab):
    for name in "ab":
        lab.library(f"lib_{name}.py")
        lab.app(f"import lib_{name}", f"{name}.py")
        lab.app(f"import lib_{name}\ndef job(): pass", f"jobs_{name}.py")
    lab.write("aproc.toml", """
        [workers]
        a = { run = "a:idle", count = 1 }
        b = { run = "b:idle", count = 1 }
        like_a = { run = "jobs_a:job", cron = "@yearly" }
        like_b = { run = "jobs_b:job", cron = "@yearly" }
    """)  # fmt: skip
    master = lab.run()
    assert [group["preload"] for group in master.status()["groups"]] == ["libraries"] * 4
    until(lambda: len(master.templates()) == 2)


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
    assert lab.execute([sys.executable, "app.py"]).stdout == "libraries\n"
    lab.run("app:job", "--cron", "* * * * * *")
    assert len({note.number for note in lab.noted("drew", 4)[:4]}) == 4


def test_the_scout_has_gone_before_a_worker_wants_what_it_held(lab):
    lab.app("""
        import fcntl
        fcntl.flock(held := open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        threading.Thread(target=time.sleep, args=[999]).start()
    """)
    assert lab.run("app:idle", "-n", 1).group()["restarts"] == 0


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


def test_check_does_not_call_fine_what_it_could_not_import(lab):
    project(lab, f"{HOLDERS['a lock']}; value = lambda: 1")
    lab.run("app:worker", "--singleton")
    assert "is not checked" in lab.aproc("check", "app:worker", "--singleton").stdout


def test_check_imports_a_target_that_is_not_preloaded(lab):
    words = "check", "app:worker", "--preload", "false"
    project(lab, "import colorsys")
    assert lab.aproc(*words).stdout.endswith("is fine\n")
    project(lab, "import absent")
    assert "absent" in (refusal := lab.aproc(*words)).stderr and refusal.returncode == 1


def test_archives_that_are_left_open_are_completed_as_under_python(lab):
    lab.app("""
        import gzip, io, lzma, shelve, zipfile

        text, packed = gzip.open("text.gz", "wt"), lzma.open("packed.xz", "wb")
        archive = zipfile.ZipFile("archive.zip", "w")
        member = io.TextIOWrapper(archive.open("member", "w"))
        shelf = shelve.open("shelf", writeback=True)

        def job():
            text.write("text"), packed.write(b"packed"), member.write("member")
            shelf["list"] = []
            shelf["list"].append(1)
    """)
    assert lab.aproc("once", "app:job").returncode == 0
    assert gzip.decompress((lab.dir / "text.gz").read_bytes()) == b"text"
    assert lzma.decompress((lab.dir / "packed.xz").read_bytes()) == b"packed"
    with zipfile.ZipFile(lab.dir / "archive.zip") as archive:
        assert archive.read("member") == b"member"
    with shelve.open(str(lab.dir / "shelf")) as shelf:
        assert shelf["list"] == [1]


def test_a_stream_that_a_daemon_thread_is_reading_does_not_hold_up_the_end(lab):
    lab.app("""
        import socket

        ends = socket.socketpair()
        streams = [open(os.pipe()[0], "rb"), ends[0].makefile("rwb")]

        def job():
            for stream in streams:
                threading.Thread(target=stream.readline, daemon=True).start()
            time.sleep(0.2)
    """)
    assert lab.aproc("once", "app:job").returncode == 0


def test_a_daemon_thread_whose_file_is_completed_at_the_end_does_not_complain(lab):
    lab.app("""
        import gzip

        class Journal(gzip.GzipFile):
            def close(self):
                super().close()
                closed.set()
                writer.join()

        def write():
            closed.wait()
            journal.write(b"too late")

        journal, closed = Journal("journal.gz", "wb"), threading.Event()
        writer = threading.Thread(target=write, daemon=True)

        def job():
            journal.write(b"in time")
            writer.start()
    """)
    result = lab.aproc("once", "app:job")
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert gzip.decompress((lab.dir / "journal.gz").read_bytes()) == b"in time"


def test_a_worker_ends_as_a_python_program_does(lab):
    lab.app("""
        import atexit, ctypes, multiprocessing

        def slowly(word):
            time.sleep(0.3)
            print(word, flush=True)

        class Held:
            def __del__(self): print("finalized")

        async def worker(ctx):
            global held
            held = Held()
            threading.Thread(target=slowly, args=["thread"]).start()
            multiprocessing.get_context("fork").Process(target=slowly, args=["child"]).start()
            atexit.register(ctypes.CDLL(None).puts, b"native")
    """)
    result = lab.aproc("run", "app:worker", "-n", 1)
    assert sorted(result.stdout.split()) == ["child", "finalized", "native", "thread"]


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


@pytest.mark.parametrize(
    "interference",
    [
        "sys.modules['extra'] = None",
        "class Veto:\n    def find_spec(name, *_):\n        if name == 'extra': raise ImportError\n"
        "sys.meta_path.insert(0, Veto)",
    ],
    ids=["a blocked module", "an import hook"],
)
def test_what_is_imported_after_a_hook_meets_it_though_a_template_had_it(lab, interference):
    lab.library("early.py", WITNESS)
    lab.library("extra.py")
    lab.library("lib.py", f"{WITNESS}try: import extra\nexcept ImportError: extra = None")
    project(lab, source := "import early\nimport lib\nvalue = lambda: bool(lib.extra)")
    master = lab.run("app:worker", "-n", 1)
    project(lab, source.replace("import lib", f"{interference}\nimport lib"))
    assert master.ask("reload").returncode == 0
    found = [(each.value, each.shared) for each in lab.notes("report")]
    assert found == [(True, ["early", "lib"]), (False, ["early"])]


@pytest.mark.parametrize("length", [0.5, 600])
def test_the_scout_finishes_a_job_that_the_import_began_or_says_so(lab, length):
    lab.app(f"""
        from concurrent.futures import ThreadPoolExecutor
        def job():
            note("began"); time.sleep({length}); note("ended")
        (pool := ThreadPoolExecutor()).submit(job)
    """)
    master = lab.run("app:idle", "-n", 1, "--kill-after", 3)
    scout = lab.notes("began")[0].pid
    assert (scout in [each.pid for each in lab.notes("ended")]) == (length < 3)
    until(lambda: "is up" in master.log)
    assert ("cut off after kill_after" in master.log) == (length > 3)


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


def test_old_code_that_cannot_use_an_upgraded_library_goes_back_to_its_templates(lab):
    upgrade(lab, 1)
    project(lab, "import lib\nassert lib.version == 1\nvalue = lambda: lib.version")
    master = lab.run("app:worker", "-n", 1)
    upgrade(lab, 10)
    assert master.ask("reload").returncode == 1
    for count in (2, 3):
        kill(lab.notes("report")[-1].pid)
        assert lab.noted("report", count)[-1].value == 1
    assert master.group()["restarts"] == 3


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
    master = lab.run()
    assert master.ask("reload").returncode == 0
