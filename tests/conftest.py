import asyncio
import gc
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import uvloop
from hypothesis import HealthCheck, settings
from lab import ROOT, Lab, RedisServer, until

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell ignores these in its background jobs, and every process under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    chaos = parser.getgroup("chaos")
    chaos.addoption("--seed", type=int, default=1, help="which faults, in which order")
    chaos.addoption("--faults", type=int, default=12, help="how many bursts of faults")
    chaos.addoption("--respawns", type=int, default=600)


def pytest_collection_finish():
    uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop on
    gc.collect()
    gc.freeze()  # so that the collections around each test have little to look at


def _descriptors():
    gc.collect()
    return psutil.Process().num_fds()


@pytest.fixture
def scratch():
    """Short enough for a Unix socket's path, and open to a test that changes user."""
    directory = Path(tempfile.mkdtemp(prefix="lab")).resolve()
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def lab(scratch, monkeypatch):
    """Fails any test that leaves a process or a descriptor behind."""
    before = _descriptors()
    lab = Lab(scratch)
    for key, value in lab.variables.items():
        monkeypatch.setenv(key, value)
    yield lab
    lab.close()
    # A library may close its descriptors a moment later, in a thread of its own, as gRPC does.
    until(lambda: _descriptors() <= before, 10)


@pytest.fixture
def redis_server(lab):
    if not shutil.which("redis-server"):
        missing("redis-server is not installed")
    server = RedisServer(lab.dir)
    server.start()
    lab.env["REDIS_URL"] = server.url
    yield server
    server.stop()


def _release(commit, folder):
    """A folder with the package as it was released, from the repository's history."""
    archive = subprocess.run(["git", "archive", commit, "aproc"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing("the history of the repository is not here")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def release_0_1(tmp_path_factory):
    if not hasattr(os, "memfd_create"):
        pytest.skip("0.1.1 does not start on this build of Python")
    pytest.importorskip("uvicorn", "0.58", "0.1.1 needs a later uvicorn")
    return _release("5e6ef20", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def release_0_2(tmp_path_factory):
    return _release("6f1c2d4", tmp_path_factory.mktemp("release"))


def missing(reason):
    """A reason to skip, except in CI, which installs everything."""
    (pytest.fail if os.environ.get("APROC_TESTS_NEED_ALL") else pytest.skip)(reason)


@pytest.fixture
def needs():
    def check(program):
        if not shutil.which(program):
            missing(f"{program} is not installed")

    return check


@pytest.fixture
def pid_namespace():
    command = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*command, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot make a PID namespace here")
    return command


@pytest.fixture
def root():
    if os.geteuid():
        pytest.skip("needs root, to act as another user")


@pytest.fixture
def faketime(lab):
    """Steps the wall clock of the processes that get `env`, and not their monotonic one."""
    libraries = list(Path("/usr/lib").glob("**/faketime/libfaketime.so.1"))
    if not libraries:
        missing("libfaketime is not installed")

    def step(seconds):
        lab.write("offset.new", f"{seconds:+}\n").rename(lab.dir / "offset")

    step(0)
    env = {
        "LD_PRELOAD": str(libraries[0]),
        "FAKETIME_TIMESTAMP_FILE": str(lab.dir / "offset"),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    return SimpleNamespace(env=env, step=step)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def on_loop(request, lab):
    """Runs an async function at once, on each kind of loop."""

    def run(function):
        request.param(function())
        assert not lab.processes()

    return run
