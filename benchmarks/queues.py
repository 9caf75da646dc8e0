"""No-op jobs a second through Redis, beside arq, saq and taskiq."""

import subprocess
import time
import venv
from contextlib import ExitStack
from statistics import median

from benchmarks.common import (
    APPS,
    DOCS,
    PYTHON,
    Tree,
    environment,
    free_port,
    goals,
    scratch,
    table,
    tool,
)

PACKAGES = {
    "arq": ["arq"],
    "saq": ["saq[redis]", "typing_extensions"],
    "taskiq": ["taskiq", "taskiq-redis"],
}
JOBS = 20_000
SHAPES = ((1, 1), (1, 50), (2, 50))  # processes, and concurrency in each


def interpreter(library):
    if library == "aproc":
        return PYTHON
    home = DOCS.parent / "build" / f"bench-{library}"
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        packages = [*PACKAGES[library], "uvloop", "hiredis"]
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def rate(library, processes, concurrency):
    port, script = free_port(), [interpreter(library), APPS / "queue_peer.py", library]
    jobs = JOBS // (4 if concurrency == 1 else 1)
    with ExitStack() as stack:
        directory = stack.enter_context(scratch())
        variables = {"BENCH_PORT": port, "BENCH_JOBS": jobs, "BENCH_CONCURRENCY": concurrency}

        def start(command):
            place = stack.enter_context(scratch())
            stack.enter_context(Tree(command, place, BENCH_DIR=directory, **variables))

        start(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
        time.sleep(0.5)
        subprocess.run([*script, "fill"], env=environment(directory, **variables), check=True)
        if library == "aproc":
            start([tool("aproc"), "run", "queue_peer:aproc", "-n", processes])
        for _ in range(processes * (library != "aproc")):
            start([*script, "work"])
        marks, give_up = [], time.monotonic() + 20
        while len(marks) < jobs // 100 - processes and time.monotonic() < give_up:
            time.sleep(0.25)
            marks = sorted(map(float, (directory / "progress").read_text().split()))
    return (len(marks) - 1) * 100 / (marks[-1] - marks[0])


def run():
    names = ("aproc", *PACKAGES)
    rounds = [{(n, shape): rate(n, *shape) for shape in SHAPES for n in names} for _ in range(3)]
    rates = {n: [median(each[n, shape] for each in rounds) for shape in SHAPES] for n in names}
    titles = [f"{processes} x {concurrency}" for processes, concurrency in SHAPES]
    checks = []
    for column, title in enumerate(titles):
        best = max(PACKAGES, key=lambda name: rates[name][column])
        goal = 1 if SHAPES[column][1] == 1 else 10
        checks.append(
            (f"{title}: aproc / {best}", rates["aproc"][column] / rates[best][column], ">=", goal)
        )
    yield goals(*checks)
    yield table(
        ["jobs a second (processes x concurrency)", *titles], [[n, *r] for n, r in rates.items()]
    )
