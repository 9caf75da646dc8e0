"""Restarts beside reloads under wrk, and how soon an idle worker stops."""

import signal
import time
from statistics import median

from benchmarks import peers
from benchmarks.common import Tree, free_port, goals, scratch, table, timed, tool
from benchmarks.web import WORKERS, read_wrk, start_wrk

TIMES = 30


def under_load(verb):
    port = free_port()
    with (
        scratch() as directory,
        Tree(peers.aproc_asgi(directory, WORKERS, port=port), directory) as tree,
    ):
        tree.hear(WORKERS)
        time.sleep(0.5)
        wrk, took = start_wrk(port, 600), []
        for _ in range(TIMES):
            seconds, code = timed([tool("aproc"), verb], cwd=directory, env=tree.env)
            assert code == 0, f"aproc {verb} exited with {code}"
            took.append(seconds * 1000)
            time.sleep(max(1.5 - seconds, 0))
            tree.forget()
        wrk.send_signal(signal.SIGINT)
        return read_wrk(wrk) | {"took": median(took)}


def idle_stop(worker):
    command = [tool("aproc"), "run", f"idlers:{worker}", "-n", 8]
    with scratch() as directory, Tree(command, directory) as tree:
        tree.hear(8)
        time.sleep(1.5)
        return tree.stop() * 1000


def run():
    found = {verb: under_load(verb) for verb in ("reload", "restart")}
    stops = {name: median(idle_stop(name) for _ in range(3)) for name in ("cooperative", "plain")}
    pauses = found["restart"]["pause"] / found["reload"]["pause"]
    yield goals(
        ("requests that failed in restarts", found["restart"]["failed"], "<=", 0),
        ("slowest request: restarts / reloads", pauses, "<=", 2),
        ("seconds for an idle plain worker to stop", stops["plain"] / 1000, "<=", 1.5),
    )
    head = ["requests", "failed", "slowest request (ms)", "the command (ms)"]
    rows = [[v, *map(row.get, ("requests", "failed", "pause", "took"))] for v, row in found.items()]
    yield table([f"{TIMES} times", *head], rows)
    yield table(["8 idle workers", "stop (ms)"], list(stops.items()))
