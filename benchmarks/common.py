"""What the suites share: starting a tree in its own session, hearing from it, and tables."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

APPS = Path(__file__).parent / "apps"
ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PYTHON = sys.executable


def tool(name):
    return str(Path(PYTHON).parent / name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def environment(directory, **more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "APROC_"))}
    own = {"PYTHONPATH": APPS, "APROC_RUN_DIR": directory, "BENCH_DIR": directory, **more}
    return inherited | {"XDG_RUNTIME_DIR": str(directory)} | {k: str(v) for k, v in own.items()}


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench") as name:
        yield Path(name)


class Tree:
    """A master and its descendants. Each worker sends a datagram when it is running."""

    def __init__(self, command, directory, stdout=subprocess.DEVNULL, cwd=None, **variables):
        self.env = environment(directory, **variables)
        self._inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._inbox.bind(str(directory / "inbox"))
        self._inbox.settimeout(120)
        self._known = set()
        self.began = time.monotonic()
        self.master = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd or directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def hear(self, count):
        """The PIDs of the next workers to run, and when the last of them did."""
        reports = [self._inbox.recv(100).split() for _ in range(count)]
        return [int(pid) for pid, _ in reports], max(float(at) for _, at in reports)

    def forget(self):
        self._inbox.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                self._inbox.recv(100)
        self._inbox.settimeout(120)

    def processes(self):
        master = psutil.Process(self.master.pid)
        found = [master, *master.children(recursive=True)]
        self._known.update(found)
        return found

    def pss(self):
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):  # a helper that has just ended
                total += process.memory_full_info().pss
        return total / 2**20

    def cpu(self):
        """Seconds on a CPU so far, from the scheduler's own count."""
        tasks = (Path(f"/proc/{p.pid}/task").glob("*/schedstat") for p in self.processes())
        return sum(int(path.read_text().split()[0]) for each in tasks for path in each) / 1e9

    def settle(self):
        """Wait for a second and a half in which the tree does next to nothing."""
        before = -1
        while True:
            with suppress(psutil.Error, OSError):  # a helper has just ended
                if abs((now := self.cpu()) - before) < 0.02:
                    return
                before = now
            time.sleep(1.5)

    def quiet_since(self):
        """Wait for a second in which it uses under a quarter of a core. Returns its start."""
        samples = []
        while True:
            with suppress(psutil.Error, OSError):  # a helper has just ended
                samples.append((time.monotonic(), self.cpu()))
            steps = list(pairwise(samples))
            busy = [end for (start, a), (end, b) in steps if abs(b - a) > (end - start) / 4]
            if steps and samples[-1][0] - (since := max(busy, default=samples[0][0])) > 1:
                return since
            time.sleep(0.02)

    def stop(self):
        """Seconds from SIGTERM to the master's exit."""
        self.processes()
        began = time.monotonic()
        self.master.terminate()
        self.master.wait()
        return time.monotonic() - began

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.master.poll() is None:
            self.processes()
            self.master.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.master.wait(40)
        for process in self._known:  # psutil checks that each PID is still the same process
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.master.wait()
        self._inbox.close()


def timed(command, **options):
    began = time.monotonic()
    code = subprocess.run(list(map(str, command)), capture_output=True, **options).returncode
    return time.monotonic() - began, code


def number(value):
    if isinstance(value, str | None):
        return value or "-"
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"


def table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *([*map(number, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def comparisons(*rows):
    """Each row says what is compared, and has the figure, which is usually a ratio."""
    return table(["comparison", "measured"], [[what, f"{value:.2f}"] for what, value in rows])
