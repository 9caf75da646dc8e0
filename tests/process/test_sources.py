"""A generation runs the sources that it was loaded with, and a deploy brings exactly the new ones."""

import compileall
import json
import shutil
import sys
import time
import venv
import zipfile

import pytest
from lab import ROOT, kill, talk, until

APP = """
import importlib, inspect, pkgutil, traceback
import pkg
VERSION = {version!r}

def late():
    from pkg import late
    from spaced.inner import deep
    names = [each.name for each in pkgutil.iter_modules(pkg.__path__)]
    try:
        late.fail()
    except KeyError:
        shown = traceback.format_exc()
    new = importlib.util.find_spec("pkg.added") is not None
    return [VERSION, late.V, deep.V, names, new, "'v1'" in shown and "'v1'" in inspect.getsource(late), late.__file__]

async def answer(reader, writer):
    await reader.readline()
    async with aproc.Pool(1) as pool:
        writer.write(json.dumps([late(), await pool.call(late)]).encode())

async def worker(ctx):
    assert VERSION != "refused"
    await ctx.serve(answer)

def job():
    note("ran", version=late()[:3])
"""


def deploy(lab, version):
    lab.app(APP.format(version=version))
    lab.write("pkg/__init__.py", "")
    lab.write("pkg/late.py", f"V = {version!r}\ndef fail(): raise KeyError({version!r})")
    lab.write("spaced/inner/deep.py", f"V = {version!r}")


@pytest.mark.parametrize("preload", ["json", "true", "false"])
def test_code_that_a_reload_refused_never_runs_by_any_road(lab, preload):
    def answers():
        return {str(each) for _ in range(3) for each in json.loads(talk(lab.dir / "s.sock"))}

    deploy(lab, "v1")
    lab.write("aproc.toml", """
        [workers]
        web = { run = "app:worker", count = 1, bind = "unix:s.sock" }
        cron = { run = "app:job", cron = "* * * * * *" }
    """)  # fmt: skip
    master = lab.run("--preload", preload)
    lab.noted("ran")  # an edit during a first import has a test of its own
    deploy(lab, "refused")
    lab.write("pkg/added.py", "")
    assert master.ask("reload").returncode == 1
    shutil.rmtree(lab.dir / "spaced")
    old = {str(["v1", "v1", "v1", ["late"], False, True, f"{lab.dir}/pkg/late.py"])}
    assert answers() == old
    assert master.ask("scale", 2, "--group", "web").returncode == 0 and answers() == old
    before = master.pids("web")
    for pid in (*master.templates(), *before):
        kill(pid)
    until(lambda: len(set(master.pids("web")) - set(before)) == 2)
    assert answers() == old
    assert {tuple(note.version) for note in lab.noted("ran", len(lab.notes("ran")) + 1)} == {
        ("v1",) * 3
    }
    deploy(lab, "v2")
    assert master.ask("reload").returncode == 0
    assert all(each.startswith("['v2', 'v2', 'v2', ['added', 'late'], True") for each in answers())


CHILDREN = """
    import multiprocessing, part

    def report(method, depth):
        import late
        note("child", seen=[part.V, late.V])
        if depth:
            start(method, depth - 1)

    def start(method, depth=1):
        class_ = multiprocessing.get_context(method).Process if depth else part.Own
        (child := class_(target=report, args=[method, depth])).start()
        child.join()
"""


@pytest.mark.parametrize("preload", ["json", "true", "false"])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_of_multiprocessing_runs_its_workers_sources(lab, method, preload):
    lab.app(CHILDREN + f"\n    def job(): start({method!r})")
    own = "import multiprocessing\nclass Own(multiprocessing.get_context('spawn').Process): pass"
    lab.write("part.py", f"V = 1\n{own}")
    late = lab.write("late.py", "V = 1")
    master = lab.run("app:job", "--cron", "@yearly", "--preload", preload)
    assert master.ask("trigger", "job").returncode == 0
    lab.write("part.py", "raise ValueError('refused')")
    late.unlink()
    assert master.ask("trigger", "job").returncode == 0
    assert [each.seen for each in lab.notes("child")] == [[1, 1]] * 4


def test_a_cache_that_is_keyed_on_source_reads_the_source_that_runs(lab):
    lab.app("""
        import pathlib, tokenize

        def job():
            import late
            with tokenize.open(late.__file__) as source:
                note("read", texts=[source.read(), pathlib.Path(late.__file__).read_text()])
    """)
    lab.write("late.py", "V = 1")
    master = lab.run("app:job", "--cron", "@yearly")
    lab.write("late.py", "V = 22")
    assert master.ask("trigger", "job").returncode == 0
    assert [each.texts for each in lab.notes("read")] == [["V = 1", "V = 22"]]


def test_a_module_that_the_app_writes_itself_can_be_imported(lab):
    lab.app("""
        import importlib
        open("at_import.py", "w").write("V = 1"); importlib.invalidate_caches(); import at_import
        async def worker(ctx):
            open("later.py", "w").write("V = 2"); importlib.invalidate_caches(); import later
            import generator, made.stub
            print(at_import.V, later.V, made.stub.V)
    """)
    lab.write("made/__init__.py", "")
    lab.write("generator.py", """\
        import importlib
        open("made/stub.py", "w").write("V = 3"); importlib.invalidate_caches()
    """)  # fmt: skip
    assert lab.aproc("run", "app:worker", "-n", 1).stdout == "1 2 3\n"


def test_a_folder_that_the_app_puts_on_the_path_is_pinned_too(lab):
    lab.write("else-where/early.py", "")
    lab.write("else-where/late.py", "V = 'old'")
    lab.app(name="site/app.py", source="""
        sys.path.insert(0, "../else-where"); import early
        async def worker(ctx):
            ctx.ready(); await wait_for_flag("go"); import late; print(late.V)
    """)  # fmt: skip
    master = lab.run("app:worker", "-n", 1, "--chdir", "site")
    lab.write("else-where/late.py", "V = 'new'")
    lab.flag("go")
    assert master.wait() == 0 and "\nold\n" in master.log


def test_a_project_past_the_limit_is_refused_and_a_folder_of_data_is_passed_over(lab):
    lab.app("async def worker(ctx): print('ran')")
    for number in range(6000):
        lab.write(f"images/{number}.png", "")
    (lab.dir / "loop").symlink_to(".")
    assert lab.aproc("run", "app:worker", "-n", 1).stdout == "ran\n"
    with open(lab.dir / "huge.py", "w") as file:
        file.truncate(300 << 20)
    result = lab.aproc("run", "app:worker", "-n", 1)
    assert result.returncode == 1 and "256 MiB" in result.stderr and "huge.py" in result.stderr


@pytest.mark.parametrize("place", ["copy", "dist-packages"])
def test_a_copy_of_a_compiled_app_is_not_compiled_again(lab, place):
    for name in "abcdefgh":
        lab.write(f"built/{name}.py", "")
    lab.write("built/app.py", "import a, b, c, d, e, f, g, h\nasync def worker(ctx): pass")
    compileall.compile_dir(lab.dir / "built", quiet=1)
    until(lambda: time.time() > max(p.stat().st_mtime for p in lab.dir.glob("built/*/*")) + 0.1)
    # The bytecode first, so that each source has the later ctime.
    script = f"mkdir {place} && cp -a built/__pycache__ {place} && sleep 0.02 && cp -a built/*.py {place}"
    lab.execute(["sh", "-c", script])
    before = {path: path.stat().st_mtime_ns for path in lab.dir.glob(f"{place}/*/*")}
    assert lab.aproc("run", "app:worker", "-n", 1, "--chdir", place).returncode == 0
    assert len(before) == 9 and before == {path: path.stat().st_mtime_ns for path in before}


def test_every_package_of_the_projects_wheel_is_pinned(lab):
    def install(version, rest=""):
        lab.library("orders/__init__.py", f"V = {version}\n{rest}")
        lab.write("site-packages/shop-1.dist-info/RECORD", "conf.py,,\norders/__init__.py,,\n")

    install(1)
    lab.app(
        "import orders\nasync def worker(ctx): note('on', v=orders.V); await idle(ctx)",
        "site-packages/conf.py",
    )
    master = lab.run("conf:worker", "-n", 1, "--ready", "explicit")
    install(2, "assert not os.path.exists('no')")
    lab.flag("no")
    assert master.ask("reload").returncode == 1
    (lab.dir / "no").unlink()
    kill(master.pids()[0])
    assert [each.v for each in lab.noted("on", 2)] == [1, 1]


def release(lab, name):
    """A release with a virtualenv of its own, which has aproc's script and one dependency."""
    home = lab.dir / name / ".venv"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(
        "\n".join([str(ROOT), *(p for p in sys.path if "site-packages" in p)])
    )
    (packages / "dependency.py").write_text(f"V = {name!r}")
    script = home / "bin/aproc"
    script.write_text(f"#!{home}/bin/python\nfrom aproc.cli.main import main\nmain()\n")
    script.chmod(0o755)
    lab.app(
        f"import dependency\nasync def worker(ctx): note('on', v=[{name!r}, dependency.V]); await idle(ctx)",
        f"{name}/app.py",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["current/.venv/bin/aproc", "current/.venv/bin/python -m aproc"]
)
def test_reloads_and_restarts_follow_a_link_to_a_new_virtualenv(lab, command):
    def switch(name):
        release(lab, name)
        (lab.dir / "next").symlink_to(name)
        (lab.dir / "next").rename(lab.dir / "current")

    switch("r1")
    words = ["run", "app:worker", "-n", 1, "--chdir", "current"]
    master = lab.spawn([*f"{lab.dir}/{command}".split(), *words]).up()
    for old, new, how in [
        ("r1", "r2", "reload"),
        ("r2", "r3", "restart"),
        ("r3", "r4", "reload"),
        ("r4", "r5", "restart"),
    ]:
        switch(new)
        result = master.ask(how)
        assert result.returncode == 0, result.stderr
        shutil.rmtree(lab.dir / old)
        seen = len(lab.notes("on"))
        for pid in (*master.templates(), *master.pids()):
            kill(pid)
        assert [note.v for note in lab.noted("on", seen + 1)][-2:] == [[new, new]] * 2
        until(master.pids)
    assert master.stop() == 0


def test_a_release_that_has_been_pruned_refuses_no_restart(lab):
    for release in ("r1", "r2"):
        lab.app(name=f"{release}/app.py")
    (current := lab.dir / "current").symlink_to("r1")
    master = lab.run("app:idle", "-n", 1, "--name", "x", cwd=current, env={"PWD": str(current)})
    current.unlink()
    current.symlink_to("r2")
    assert master.ask("reload").returncode == 0
    shutil.rmtree(lab.dir / "r1")
    assert master.ask("restart").returncode == 0


def test_old_code_respawns_after_its_directory_has_been_replaced(lab):
    lab.app(name="home/app.py")
    master = lab.run("app:idle", "-n", 1, "--chdir", "home", "--name", "x", "--max-backoff", 0.2)
    lab.noted("start")
    shutil.rmtree(lab.dir / "home")
    kill(master.pids()[0])
    until(lambda: "its directory has been removed" in master.log)
    lab.write("home/app.py", "def broken(")
    assert master.ask("reload").returncode == 1
    assert lab.noted("start", 2) and "FileNotFoundError" not in master.log


def test_an_import_hook_of_the_apps_is_asked_about_its_modules(lab):
    lab.write("hooked.py", "V = 1")
    lab.app("""
        from importlib import machinery
        class Loader(machinery.SourceFileLoader):
            def exec_module(self, module):
                super().exec_module(module)
                module.seen = True
        natives = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        sys.path_hooks.insert(-1, machinery.FileFinder.path_hook(natives, (Loader, [".py"])))
        def passing_on(path):
            return sys.path_hooks[1](path)
        sys.path_hooks.insert(0, passing_on)
        sys.path_importer_cache.clear()
        import hooked
        async def worker(ctx):
            note("found", value=[hooked.seen, hooked.V]); await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit")
    lab.write("hooked.py", "V = 22")
    kill(master.pids()[0])
    assert [each.value for each in lab.noted("found", 2)] == [[True, 1]] * 2


@pytest.mark.parametrize("preload", ["json", "false"])
def test_a_file_that_the_app_reads_and_runs_by_itself_is_pinned_too(lab, preload):
    lab.write("settings.py", "V = 'old'")
    lab.app("""
        import flask, pathlib, runpy
        (config := flask.Config(".")).from_pyfile("settings.py")
        found = [config["V"], runpy.run_path("settings.py")["V"], pathlib.Path("settings.py").read_text()]
        pathlib.Path("draft").write_text(str(os.getpid())); os.replace("draft", "made.py")
        assert open("made.py").read() == str(os.getpid())
        async def worker(ctx):
            note("found", value=found); await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit", "--preload", preload)
    lab.write("settings.py", "V = refused")
    assert master.ask("reload").returncode == 1
    kill(master.pids()[0])
    assert [each.value for each in lab.noted("found", 2)] == [["old", "old", "V = 'old'"]] * 2


@pytest.mark.parametrize("preload", ["json", "false"])
def test_a_folder_of_plugins_is_listed_as_it_was_pinned(lab, preload):
    for name in ("kept.py", "dropped.py", "pack/__init__.py"):
        lab.write(f"plugins/{name}", "")
    lab.app("""
        import glob, importlib, pathlib
        import importlib.util, pkgutil
        folder = pathlib.Path("plugins")
        class Files:
            listdir = os.listdir
        importlib.invalidate_caches()
        assert not importlib.util.find_spec("plugins.new")
        assert "new" not in [each.name for each in pkgutil.iter_modules(["plugins"])]
        ways = [
            Files().listdir("plugins"),
            [os.path.basename(path) for path in glob.glob("plugins/*")],
            [path.name for path in folder.iterdir()],
            [path.name for path in folder.resolve().glob("*")],
            sum(next(os.walk("plugins"))[1:], []),
            [path.name for path in folder.iterdir() if path.is_file() or (path / "__init__.py").exists()],
        ]
        found = [sorted(set(names) - {"__pycache__"}) for names in ways]
        for name in set(found[0]) - {"notes.txt"}:
            importlib.import_module("plugins." + name.removesuffix(".py"))
        assert {open(path).read() for path in folder.glob("*.py")} == {""}
        async def worker(ctx):
            note("found", value=found, later=os.path.exists("plugins/new.py") and "new.py" in os.listdir("plugins"))
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit", "--preload", preload)
    for name in ("new.py", "more/__init__.py", "loose/deep/one.py", "notes.txt"):
        lab.write(f"plugins/{name}", "refused")
    (lab.dir / "plugins/dropped.py").unlink()
    shutil.rmtree(lab.dir / "plugins/pack")
    assert master.ask("reload").returncode == 1
    kill(master.pids()[0])
    first, second = lab.noted("found", 2)
    assert first.value == [["dropped.py", "kept.py", "pack"]] * 6
    assert second.value == [["dropped.py", "kept.py", "notes.txt", "pack"]] * 6 and second.later


@pytest.mark.parametrize("preload", ["json", "false"])
def test_an_import_may_clear_and_list_the_modules_that_it_generates(lab, preload):
    lab.write("made/__init__.py", "")
    lab.app("""
        import glob
        for path in glob.glob("made/stub_*.py"):
            os.unlink(path)
        for name in ("always", os.getpid()):
            open(f"made/stub_{name}.py", "w").close()
        found = sorted(entry.name for entry in os.scandir("made") if entry.stat())
        async def worker(ctx):
            note("found", own={"stub_always.py", f"stub_{os.getpid()}.py"} <= set(found))
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit", "--preload", preload)
    kill(master.pids()[0])
    assert [each.own for each in lab.noted("found", 2)] == [True, True]


def respawned_after_a_refused_deploy(lab, source, deploy):
    """What `value()` gives in the first worker, and in one that follows a refused deploy."""
    app = f"{source}\nasync def worker(ctx):\n    ctx.ready(); await wait_for_flag('go'); note('found', value=value()); await idle(ctx)"
    lab.app(app)
    master = lab.run("app:worker", "-n", 1, "--ready", "explicit")
    deploy()
    lab.app("refused")
    assert master.ask("reload").returncode == 1
    lab.flag("go")
    kill(lab.noted("found")[0].pid)
    return [each.value for each in lab.noted("found", 2)]


LATE = "def value():\n    import late\n    return late.V"


def test_a_link_to_itself_does_not_keep_a_folder_from_being_pinned(lab):
    lab.write("late.py", "V = 1")
    for name in ("circle", "circle.py"):
        (lab.dir / name).symlink_to(name)
    assert respawned_after_a_refused_deploy(lab, LATE, lambda: lab.write("late.py", "")) == [1, 1]


def test_packages_that_link_to_one_another_are_pinned(lab):
    for name in "abcdef":
        lab.write(f"{name}/__init__.py", "V = 1")
        for other in set("abcdef") - {name}:
            (lab.dir / name / other).symlink_to(f"../{other}")
    source, deploy = LATE.replace("late", "a"), lambda: lab.write("a/__init__.py", "")
    assert respawned_after_a_refused_deploy(lab, source, deploy) == [1, 1]


def test_a_zip_on_the_path_is_pinned(lab):
    def pack(text):
        with zipfile.ZipFile(lab.dir / "code.zip", "w") as archive:
            archive.writestr("src/late.py", text)

    pack("V = 1")
    lab.env["PYTHONPATH"] = str(lab.dir / "code.zip/src")
    assert respawned_after_a_refused_deploy(lab, LATE, lambda: pack("V = 'refused'")) == [1, 1]


def test_an_editable_install_is_pinned_though_it_is_first_imported_late(lab):
    """As setuptools makes one: a hook finds its modules, and its folder is not on the path."""
    late = lab.write("else where/late.py", "V = 1")
    origin = {"url": late.parent.as_uri(), "dir_info": {"editable": True}}
    lab.write("site-packages/late-1.dist-info/direct_url.json", json.dumps(origin))
    lab.library("sitecustomize.py", f"""
        from importlib.util import spec_from_file_location
        class Finder:
            def find_spec(name, *_):
                return spec_from_file_location(name, {str(late)!r}) if name == "late" else None
        sys.meta_path.append(Finder)
    """)  # fmt: skip
    assert respawned_after_a_refused_deploy(lab, LATE, lambda: late.write_text("")) == [1, 1]


def test_a_file_from_elsewhere_that_the_app_imports_by_its_path_is_pinned(lab):
    config = lab.write("etc.d/config.py", "V = 1")
    source = (
        "import importlib.util as util; spec = util.spec_from_file_location('c', 'etc.d/config.py')\n"
        "spec.loader.exec_module(config := util.module_from_spec(spec)); value = lambda: config.V"
    )
    assert respawned_after_a_refused_deploy(lab, source, lambda: config.write_text("")) == [1, 1]


def test_the_finder_of_a_pinned_folder_is_a_file_finder(lab):
    lab.write("late.py", "")
    source = (
        "import importlib.machinery, pkgutil; finder = pkgutil.get_importer(os.getcwd())\n"
        "found = sys.version_info >= (3, 12) or bool(finder.find_module('late'))\n"
        "value = lambda: found and isinstance(finder, importlib.machinery.FileFinder)"
    )
    assert respawned_after_a_refused_deploy(lab, source, int) == [True, True]


def test_a_module_that_the_import_generates_is_the_new_one_after_a_deploy(lab):
    def deploy(version):
        lab.write("schema", version)
        lab.app("""
            with open(f"draft{os.getpid()}", "w") as draft:
                draft.write(f"V = {open('schema').read()}")
            os.replace(draft.name, "stub.py")
            import stub
            async def worker(ctx): note("found", value=stub.V); await idle(ctx)
        """)

    deploy("1")
    master = lab.run("app:worker", "-n", 3, "--ready", "explicit")
    deploy("22")
    assert master.ask("reload").returncode == 0
    kill(master.pids()[0])
    assert [each.value for each in lab.noted("found", 7)] == [1] * 3 + [22] * 4


def test_an_edit_during_the_first_import_is_not_pinned(lab):
    source = """
        note("importing")
        while not flag("go"): time.sleep(0.01)
        async def worker(ctx): note("found", value={}); await idle(ctx)
    """
    lab.app(source.format(1))
    master = lab.start("run", "app:worker", "-n", 1, "--ready", "explicit")
    lab.noted("importing")
    lab.app(source.format(22))
    lab.flag("go")
    kill(master.up().pids()[0])
    assert [each.value for each in lab.noted("found", 2)] == [1, 1]


def test_a_deploy_during_the_first_import_is_not_pinned_in_part(lab):
    def deploy(value):
        lab.write("late.py", f"V = {value}")
        lab.app("""
            note("importing")
            while not flag("go"): time.sleep(0.01)
            async def worker(ctx):
                import late
                note("found", value=late.V)
                await idle(ctx)
        """)

    deploy(1)
    master = lab.start("run", "app:worker", "-n", 1, "--ready", "explicit")
    lab.noted("importing")
    deploy(22)
    lab.flag("go")
    kill(master.up().pids()[0])
    assert [each.value for each in lab.noted("found", 2)] == [1, 1]
