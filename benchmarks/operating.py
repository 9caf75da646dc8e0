"""Output through the master, an idle tree's CPU, and the cost of asking for status."""

import time
from statistics import median

from benchmarks import peers
from benchmarks.common import Tree, goals, scratch, table, timed, tool

WORKERS = 64


def line_rate(command, workers, width, lines):
    """From the first worker's start until every line is in the file."""
    with scratch() as directory, open(directory / "out", "ab") as out:
        variables = {"BENCH_WIDTH": width, "BENCH_LINES": lines}
        with Tree(command(directory, workers, "printer"), directory, out, **variables) as tree:
            _, began = tree.hear(1)
            while (directory / "out").stat().st_size < workers * lines * (width + 1):
                time.sleep(0.005)
            return workers * lines / (time.monotonic() - began)


def idle(command, *questions):
    """CPU milliseconds a second, then the milliseconds that each question takes."""
    with scratch() as directory, Tree(command(directory, WORKERS), directory) as tree:
        tree.hear(WORKERS)
        time.sleep(3)
        before = tree.cpu()
        time.sleep(20)
        found = [(tree.cpu() - before) / 20 * 1000]
        for question in questions:
            runs = [timed(question, cwd=directory, env=tree.env) for _ in range(15)]
            assert {code for _, code in runs} == {0}
            found.append(median(seconds for seconds, _ in runs) * 1000)
        return found


def run():
    rates = []
    for workers, width, lines in ((1, 100, 500_000), (8, 100, 100_000), (8, 100_000, 300)):
        both = [
            median(line_rate(c, workers, width, lines) for _ in range(3))
            for c in (peers.aproc, peers.supervisor)
        ]
        rates.append([f"{workers} printing {width:,}-byte lines", *both])
    ours = idle(peers.aproc, [tool("aproc"), "status"], [tool("aproc"), "health"])
    (gunicorn,) = idle(peers.gunicorn_preload)
    supervisor = idle(peers.supervisor, [tool("supervisorctl"), "-c", "supervisord.conf", "status"])
    yield goals(
        *((f"{title}: aproc / supervisor", a / b, ">=", 2) for title, a, b in rates),
        ("idle CPU: aproc / gunicorn", ours[0] / gunicorn, "<=", 0.5),
        ("status: aproc / supervisorctl", ours[1] / supervisor[1], "<=", 1),
    )
    yield table(["lines a second", "aproc", "supervisor"], rates)
    yield table(
        [f"{WORKERS} idle workers", "CPU (ms a second)", "status (ms)", "health (ms)"],
        [
            ["aproc", *ours],
            ["gunicorn --preload", gunicorn, None, None],
            ["supervisor", *supervisor, None],
        ],
    )
