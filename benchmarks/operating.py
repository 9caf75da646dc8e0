"""Output through the master, an idle tree's CPU, and the cost of asking for status."""

import time
from statistics import median

import psutil

from benchmarks import peers
from benchmarks.common import Tree, comparisons, free_port, scratch, table, timed, tool
from benchmarks.web import read_wrk, start_wrk

WORKERS = 64


def line_rate(command, workers, width, lines):
    """From the first worker's start until every line is in the file."""
    with scratch() as directory, open(directory / "out", "ab") as out:
        variables = {"BENCH_WIDTH": width, "BENCH_LINES": lines}
        with Tree(command(directory, workers, "printer"), directory, out, **variables) as tree:
            _, began = tree.hear(1)
            while (directory / "out").stat().st_size < workers * lines * (width + 1):
                time.sleep(0.005)
                tree.forget()
            return workers * lines / (time.monotonic() - began)


def line_limit(workers, width, lines):
    """The same workers with no manager, printing to /dev/null."""
    variables = {"BENCH_WIDTH": width, "BENCH_LINES": lines}
    with (
        scratch() as directory,
        Tree(peers.limit(directory, workers, "printer"), directory, **variables) as tree,
    ):
        _, began = tree.hear(1)
        return workers * lines / (tree.hear(2 * workers - 1)[1] - began)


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


def share_of_the_master():
    """Its percentage of the tree's CPU time, while FastAPI logs each request under wrk."""
    port = free_port()
    command = [tool("aproc"), "run", "api:app", "--asgi", "-n", 2, "-b", port]
    with (
        scratch() as directory,
        open(directory / "out", "ab") as out,
        Tree([*command, "--access-log", "true"], directory, out) as tree,
    ):
        tree.hear(2)
        master = psutil.Process(tree.master.pid)
        before = sum(master.cpu_times()[:2]), tree.cpu()
        read_wrk(start_wrk(port, 10))
        return 100 * (sum(master.cpu_times()[:2]) - before[0]) / (tree.cpu() - before[1])


def line_rates():
    rows = []
    for workers, width, lines in ((1, 100, 500_000), (8, 100, 100_000), (8, 100_000, 300)):
        shape, systems = (workers, width, lines), (peers.aproc, peers.supervisor, peers.limit)
        rounds = [[*(line_rate(s, *shape) for s in systems), line_limit(*shape)] for _ in range(5)]
        medians = map(median, zip(*rounds, strict=True))
        rows.append([f"{workers} printing {width:,}-byte lines", *medians])
    return rows


def run():
    rates = line_rates()
    ours = idle(peers.aproc, [tool("aproc"), "status"], [tool("aproc"), "health"])
    (gunicorn,) = idle(peers.gunicorn_preload)
    supervisor = idle(peers.supervisor, [tool("supervisorctl"), "-c", "supervisord.conf", "status"])
    yield comparisons(
        ("idle CPU: aproc / gunicorn", ours[0] / gunicorn),
        ("status: aproc / supervisorctl", ours[1] / supervisor[1]),
        ("the master's share of the CPU with an access log (%)", share_of_the_master()),
    )
    yield table(
        ["lines a second", "aproc", "supervisor", "no manager", "no manager, /dev/null"], rates
    )
    yield table(
        [f"{WORKERS} idle workers", "CPU (ms a second)", "status (ms)", "health (ms)"],
        [
            ["aproc", *ours],
            ["gunicorn --preload", gunicorn, None, None],
            ["supervisor", *supervisor, None],
        ],
    )
