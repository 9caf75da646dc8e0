"""A directory in which to run real masters, and ways to wait for what they do."""

import asyncio
import http.client
import inspect
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from aproc._host.instance import running
from aproc._wire import requests
from aproc.cli import client
from aproc.errors import AprocError

APROC = [os.path.join(os.path.dirname(sys.executable), "aproc")]
# uvicorn reports a failed request itself, with the frames of the wrapper that counts it.
OUR_TRACEBACK = re.compile(
    r'File ".*/aproc/(_\w+|cli)/(\w+/)?(?!requests|wsgi|jobs)\w+\.py", line \d+, in'
)
ROOT = Path(__file__).parent.parent

# Every test app starts with this. note() leaves a record for the test to wait for.
PRELUDE = """\
import asyncio, json, os, signal, subprocess, sys, threading, time
import aproc

def note(kind, **fields):
    line = json.dumps({"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields})
    with open(os.path.join(os.environ["LAB"], "notes"), "a") as file:
        file.write(line + "\\n")

def flag(name):
    return os.path.exists(os.path.join(os.environ["LAB"], name))

async def wait_for_flag(name):
    while not flag(name):
        await asyncio.sleep(0.01)

async def idle(ctx):
    note("start", index=ctx.index, generation=ctx.generation)
    ctx.ready()
    await ctx.wait_stop()

def hold_gil():
    sum(range(10**15))  # one C call, which lets no thread and no signal handler run

"""


def until(condition, timeout=40):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while True:
        began = _cpu_used()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"after {timeout}s, {_what_was_seen(condition, value)}"
        # A costly condition is asked less often, to leave the CPU to what it is waiting for.
        time.sleep(min(0.01 + 10 * (_cpu_used() - began), 0.25))


def _cpu_used():
    times = os.times()
    return time.thread_time() + times.children_user + times.children_system


def _what_was_seen(condition, value):
    """The condition, and the state of each master and lab that it looks at."""
    lines = [f"this gave {value!r}: {inspect.getsource(condition).strip()}"]
    cells = getattr(condition, "__closure__", None) or ()
    for thing in [getattr(condition, "__self__", None), *(cell.cell_contents for cell in cells)]:
        if isinstance(thing, Master):
            lines.append(thing.ask("status").stdout)
        elif isinstance(thing, Lab):
            lines.append(f"notes: {dict(Counter(note.kind for note in thing.notes()))}")
    return "\n".join(lines)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid, number=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def get(port, path="/", timeout=20):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def _claim_ports():
    """A hundred for this process alone, whatever other test runs the machine has."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in range(14000, 32000, 100):
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            claim.detach()  # it is held until the process ends
            return range(first, first + 100)


_PORTS = _claim_ports()


def fixed_port():
    """A free port below those that the kernel hands out, so that it stays free while unbound."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def talk(address, data=b"hello\n"):
    """Send to a port or a Unix path, and read to the end."""
    is_port = isinstance(address, int)
    with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(("127.0.0.1", address) if is_port else str(address))
        sock.sendall(data)
        with sock.makefile("rb") as reply:
            return reply.read().decode(errors="replace")


def spans_overlap(spans):
    ordered = sorted(spans)
    return any(b[0] < a[1] for a, b in itertools.pairwise(ordered))


def raise_protocol(package):
    """Make a copy of aproc a version that cannot work with the present one's templates."""
    path = package / "_wire/messages.py"
    path.write_text(path.read_text().replace("\nPROTOCOL = ", "\nPROTOCOL = 10"))


class Load:
    """Calls `request` from a few threads for the length of a block. Any error fails the test."""

    def __init__(self, request, threads=3):
        self.replies = Counter()
        self._request = request
        self._over = threading.Event()
        self._pool = ThreadPoolExecutor(threads)
        self._runs = [self._pool.submit(self._run) for _ in range(threads)]

    def _run(self):
        for _ in range(100_000):
            self.replies[self._request()] += 1
            if self._over.wait(0.002):
                break

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._over.set()
        self._pool.shutdown()
        for run in self._runs if kind is None else ():
            run.result()


class Master:
    def __init__(self, lab, process, log_path, address):
        self.lab = lab
        self.process = process
        self.pid = process.pid
        self.log_path = log_path
        self.address = address
        self.host = {}  # the variable that gives it a run directory of its own

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def ask(self, *words, **options):
        return self.lab.aproc(*words, *self.address, **{"env": self.host} | options)

    def status(self):
        """None while the master cannot be asked."""
        has_our_run_dir = not self.host and self.lab.env.get("APROC_RUN_DIR") == str(
            self.lab.run_dir
        )
        is_ordinary = self.process.args[0] == APROC[0] and has_our_run_dir
        status = self._ask_socket() if is_ordinary else self._ask_command()
        assert self.process.poll() is None, self.log
        return status

    def _ask_socket(self):
        """The same as `aproc status --json`, without the cost of a process for each look."""
        with suppress(AprocError):
            for instance in running():
                if instance.holder.pid == self.pid:
                    return client.ask(instance, requests.Status())

    def _ask_command(self):
        result = self.ask("status", "--json")
        return json.loads(result.stdout) if result.returncode == 0 else None

    def group(self, name=None):
        groups = until(self.status)["groups"]
        return next(group for group in groups if name in (None, group["name"]))

    def pids(self, name=None):
        workers = self.group(name)["workers"]
        return [worker["pid"] for worker in workers if worker["state"] == "ready"]

    def up(self, timeout=40):
        until(lambda: (self.status() or {}).get("state") == "running", timeout)
        return self

    def port(self, name=None):
        return int(self.group(name)["addresses"][0].rpartition(":")[2])

    def tree(self):
        return psutil.Process(self.pid).children(recursive=True)

    def templates(self):
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.Error):
                found += [child.pid] * ("aproc: template" in " ".join(child.cmdline()))
        return found

    def is_connected(self):
        """Whether this client has reached a control socket, and is waiting for the answer."""
        process = psutil.Process(self.pid)
        return process.net_connections("unix") and process.status() == psutil.STATUS_SLEEPING

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=40):
        return self.process.wait(timeout)

    def stop(self, timeout=40):
        self.signal(signal.SIGTERM)
        return self.wait(timeout)


class Lab:
    def __init__(self, directory):
        self.dir = directory
        self.run_dir = directory / "run"
        self.marker = uuid.uuid4().hex
        self.variables = {
            "LAB": str(directory),
            "LAB_MARKER": self.marker,
            "APROC_RUN_DIR": str(self.run_dir),
        }
        unwanted = ("APROC_", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "NO_COLOR", "PWD")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self.env |= self.variables
        self.masters = []

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def app(self, source="", name="app.py"):
        return self.write(name, PRELUDE + textwrap.dedent(source))

    def library(self, name, source=""):
        """Install a module, as far as aproc can tell."""
        self.env["PYTHONPATH"] = str(self.dir / "site-packages")
        return self.write(f"site-packages/{name}", "import os, sys\n" + textwrap.dedent(source))

    def flag(self, name):
        return self.write(name, "")

    def run_files(self):
        """Those in the run directory, apart from the journal and its entry, which are meant to stay."""
        return [path for path in self.run_dir.glob("*") if path.suffix not in (".events", ".last")]

    def notes(self, kind=None):
        path = self.dir / "notes"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        records = (SimpleNamespace(**json.loads(line)) for line in lines)
        return [record for record in records if kind in (None, record.kind)]

    def noted(self, kind, count=1):
        return until(lambda: found if len(found := self.notes(kind)) >= count else None)

    def freeze(self, pid):
        kill(pid, signal.SIGSTOP)
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)

    def thaw(self, pid):
        kill(pid, signal.SIGCONT)

    def spawn(self, command, env=None, address=(), **options):
        log_path = self.dir / f"log-{len(self.masters)}"
        with open(log_path, "ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            process = subprocess.Popen(
                list(map(str, command)),
                env=self.env | (env or {}),
                start_new_session=True,
                **{"cwd": self.dir} | options,
            )
        self.masters.append(Master(self, process, log_path, address))
        self.masters[-1].host = {k: v for k, v in (env or {}).items() if k == "APROC_RUN_DIR"}
        return self.masters[-1]

    def start(self, *words, **options):
        words = list(map(str, words))
        at = [n for n, word in enumerate(words) if word in ("--name", "--pidfile")]
        address = words[at[0] : at[0] + 2] if at else ()
        return self.spawn([*APROC, *words], address=address, **options)

    def run(self, *words, **options):
        return self.start("run", *words, **options).up()

    def execute(self, command, env=None, **options):
        return subprocess.run(
            list(map(str, command)),
            env=self.env | (env or {}),
            start_new_session=True,
            capture_output=True,
            **{"cwd": self.dir, "timeout": 90, "text": True} | options,
        )

    def aproc(self, *words, **options):
        return self.execute([*APROC, *words], **options)

    def processes(self):
        """Everything that descends from this test, found by a variable that it inherits."""
        found = []
        for pid in sorted(set(psutil.pids()) - {os.getpid()}):
            with suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb") as variables:
                if f"LAB_MARKER={self.marker}".encode() in variables.read():
                    found.append(psutil.Process(pid))
        return found

    def close(self):
        """Stop the masters that the test left running; whatever is still there then is a leak."""
        for master in self.masters:
            if master.process.poll() is None:
                master.signal(signal.SIGCONT)
                master.signal(signal.SIGQUIT)
                with suppress(subprocess.TimeoutExpired):
                    master.wait(15)
        with suppress(AssertionError):
            until(lambda: not self.processes(), 5)
        left = {}
        for process in self.processes():
            with suppress(psutil.Error):
                left[process.pid] = " ".join(process.cmdline())
                process.kill()
        for master in self.masters:
            master.process.kill()
            with master.process:
                print(f"--- {master.process.args}\n{master.log[-6000:]}")
        assert not left, f"the test left processes behind: {left}"
        for master in self.masters:
            assert not OUR_TRACEBACK.search(master.log), "a traceback of aproc's own"


class RedisServer:
    def __init__(self, directory):
        self.path = str(directory / "redis.sock")
        self.url = f"unix://{self.path}"
        self.directory = directory
        self.process = None

    def start(self, *options):
        import redis

        command = ["redis-server", "--port", "0", "--unixsocket", self.path, "--save", ""]
        self.process = subprocess.Popen(
            [*command, "--dir", str(self.directory), *options],
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.client = redis.Redis.from_url(self.url)

        def answers():
            with suppress(redis.ConnectionError), redis.Redis.from_url(self.url) as client:
                return client.ping()

        until(lambda: os.path.exists(self.path) and answers())

    def stop(self, save=False):
        if save:
            self.client.shutdown(save=True)
        self.client.close()
        self.process.terminate()
        self.process.wait()


async def eventually(condition):
    async with asyncio.timeout(40):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value
