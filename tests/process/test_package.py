"""The package as a whole: what it ships, and which way its imports run."""

import ast
import sys
import zipfile
from graphlib import TopologicalSorter

from lab import ROOT

# Each part may import the shared ones, and these.
SHARED = {"", "_config", "_host"}
MAY_IMPORT = {
    **{part: set() for part in (*SHARED, "_wire")},
    "_life": {"_wire"},
    "child": {"_wire"},
    "_child": {"_life", "_wire"},
    "_master": {"_life", "_wire"},
    "cli": {"_child", "_master", "_wire", "redis"},
    "_pool": {"_life", "_master", "_wire"},
    "redis": {"_child", "_wire"},
    "testing": {"_child", "_master", "_wire"},
}


def part_of(module):
    first = [*module.split("."), ""][1]
    return first if first in MAY_IMPORT else ""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    entry_points = {ROOT / "aproc/__init__.py", ROOT / "aproc/__main__.py"}
    wrong = []
    for path in set(ROOT.glob("aproc/**/*.py")) - entry_points:
        own = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports_of(path):
            crosses = name.startswith("aproc.") and part_of(name) not in {
                *SHARED,
                own,
                *MAY_IMPORT[own],
            }
            if crosses or (name.startswith("typer") and path.name != "typer_app.py"):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not wrong


def test_the_modules_of_the_master_import_one_another_in_no_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("aproc/_master/*/*.py")
    }
    graph = {
        module: {each for name in imports_of(path) for each in (name, name.rpartition(".")[0])}
        for module, path in paths.items()
    }
    assert len([each for each in TopologicalSorter(graph).static_order() if each in paths]) > 40


def test_the_wheel_is_typed_and_runs_away_from_the_checkout(lab):
    built = lab.execute(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.dir], cwd=ROOT
    )
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(*lab.dir.glob("*.whl")) as wheel:
        wheel.extractall(lab.dir / "site")
    assert (lab.dir / "site/aproc/py.typed").exists()
    lab.app("async def worker(ctx): print(aproc.__file__)")
    command = [sys.executable, "-m", "aproc", "run", "app:worker", "-n", 1]
    result = lab.execute(command, env={"PYTHONPATH": str(lab.dir / "site")})
    assert (result.returncode, result.stdout) == (0, f"{lab.dir}/site/aproc/__init__.py\n")
