"""`nox` runs the tests, the linter and the type checker. The other sessions run on request."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint", "types"]

VERSIONS = ("3.11", "3.12", "3.13", "3.14")


def interpreter(version):
    """A working Python of this version, on PATH or among pyenv's. A pyenv shim may not work."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for path in filter(None, candidates):
        if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return str(path)
    return None


PRESENT = {version: path for version in VERSIONS if (path := interpreter(version))}


@nox.session
@nox.parametrize("python", list(PRESENT.values()), ids=list(PRESENT))
def tests(session):
    """The test suite, on each supported Python that is present."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "8", *session.posargs)


@nox.session(python=PRESENT.get("3.11"))
def lowest(session):
    """The test suite, with each dependency at the lower bound that pyproject.toml gives it."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    extras = project["optional-dependencies"]
    bounds = project["dependencies"] + [
        each for extra in ("asgi", "metrics", "redis", "watch") for each in extras[extra]
    ]
    session.install("-e", ".[test]")
    session.install(*(re.sub(">=", "==", bound.partition(",")[0], count=1) for bound in bounds))
    session.run("pytest", "-n", "8", *session.posargs)


@nox.session
def coverage(session):
    """The test suite under coverage.py, masters and workers included."""
    session.install("-e", ".[test]")
    env = {"COVERAGE_FILE": str(Path(".coverage").resolve())}
    session.run("coverage", "erase", env=env)
    session.run("coverage", "run", "-m", "pytest", "-n", "4", *session.posargs, env=env)
    session.run("coverage", "combine", "--quiet", env=env)
    session.run("coverage", "report", "--skip-covered", env=env)


@nox.session
def libraries(session):
    """Real libraries under aproc and under plain Python, the heavy numeric ones included."""
    lists = ["-r", "tests/libraries/requirements.txt", "-r", "tests/libraries/heavy.txt"]
    session.install("-e", ".[test]", *lists)
    session.run("pytest", "-n", "3", "tests/libraries", *session.posargs)


@nox.session
def lint(session):
    """ruff, on all code."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """mypy --strict, on the source."""
    session.install("-e", ".[all]", "mypy")
    session.run("mypy", "--strict", "aproc")


@nox.session
def docs(session):
    """The manual as a site, in build/site. A broken link or a page left out fails the build."""
    session.install("-e", ".[docs]")
    session.run("sphinx-build", "-q", "-W", "-E", "-c", "docs", ".", "build/site")


@nox.session
def bench(session):
    """Every benchmark, or those named after --. Rewrites the figures in docs/performance.md."""
    session.install("-e", ".[bench]")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def chaos(session):
    """Random faults under load, and 10,000 respawns. Takes --seed, --faults and --respawns."""
    session.install("-e", ".[test]")
    long_run = ["--faults", "150", "--respawns", "10000", "--timeout", "3600"]
    session.run("pytest", "tests/chaos", "-s", *long_run, *session.posargs)
