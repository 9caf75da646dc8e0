"""Restarts beside reloads under wrk, and how soon an idle worker stops."""

import signal
import time
from statistics import median

from benchmarks import peers
from benchmarks.common import Tree, comparisons, free_port, scratch, table, timed, tool
from benchmarks.web import WORKERS, read_wrk, start_wrk

TIMES = 30


def under_load():
    """Reloads and restarts take turns, each under a wrk of its own."""
    port, runs = free_port(), {"reload": [], "restart": []}
    with (
        scratch() as directory,
        Tree(peers.aproc_asgi(directory, WORKERS, port=port), directory) as tree,
    ):
        tree.hear(WORKERS)
        for verb in [*runs] * TIMES:
            wrk = start_wrk(port, 600)
            time.sleep(0.2)
            seconds, code = timed([tool("aproc"), verb], cwd=directory, env=tree.env)
            assert code == 0, f"aproc {verb} exited with {code}"
            time.sleep(0.3)
            wrk.send_signal(signal.SIGINT)
            runs[verb].append(read_wrk(wrk) | {"took": seconds * 1000})
            tree.forget()
    return {verb: summary(found) for verb, found in runs.items()}


def summary(runs):
    column = {key: [run[key] for run in runs] for key in runs[0]}
    return {
        "requests": sum(column["requests"]),
        "failed": sum(column["failed"]),
        "pause": max(column["pause"]),
        "usual pause": median(column["pause"]),
        "took": median(column["took"]),
    }


def idle_stop(worker):
    command = [tool("aproc"), "run", f"idlers:{worker}", "-n", 8]
    with scratch() as directory, Tree(command, directory) as tree:
        tree.hear(8)
        time.sleep(1.5)
        return tree.stop() * 1000


def run():
    found = under_load()
    workers = "cooperative", "plain", "doubtful"
    stops = {name: median(idle_stop(name) for _ in range(3)) for name in workers}
    pauses = found["restart"]["pause"] / found["reload"]["pause"]
    yield comparisons(
        ("requests that failed in restarts", found["restart"]["failed"]),
        ("slowest request: restarts / reloads", pauses),
        ("seconds for an idle plain worker to stop", stops["plain"] / 1000),
    )
    head = [
        "requests",
        "failed",
        "slowest request (ms)",
        "in the median one (ms)",
        "the command (ms)",
    ]
    rows = [[v, *row.values()] for v, row in found.items()]
    yield table([f"{TIMES} times", *head], rows)
    yield table(["8 idle workers", "stop (ms)"], list(stops.items()))
