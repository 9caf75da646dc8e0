"""`nox` runs the tests, the linter and the type checker. `bench` and `chaos` run on request."""

import os
import shutil
import subprocess
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint", "types"]


def interpreter(version):
    """A working Python of this version, on PATH or among pyenv's. A pyenv shim may not work."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for path in filter(None, candidates):
        if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return str(path)
    return None


PRESENT = {version: path for version in ("3.11", "3.12", "3.13") if (path := interpreter(version))}


@nox.session
@nox.parametrize("python", list(PRESENT.values()), ids=list(PRESENT))
def tests(session):
    """The test suite, on each supported Python that is present."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "6", *session.posargs)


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
