"""HTTP under wrk: requests lost and the longest pause through reloads, and plain throughput."""

import re
import signal
import subprocess
import time
from contextlib import ExitStack
from statistics import median

from benchmarks import peers
from benchmarks.common import Tree, free_port, scratch, table

WORKERS = 2
SERVERS = {
    "aproc": (peers.aproc_asgi, "--max-jobs", 20),
    "gunicorn": (peers.gunicorn, "--max-requests", 20),
    "uvicorn": (peers.uvicorn, "--limit-max-requests", 20),
}
CLOSE = ("-H", "Connection: close")


def start_wrk(port, seconds, headers=(), path="/"):
    options = ["-t1", "-c32", f"-d{seconds}s", "--timeout", "30s", *headers]
    command = ["wrk", *options, f"http://127.0.0.1:{port}{path}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def read_wrk(wrk):
    report = wrk.communicate()[0]
    value, unit = re.search(r"Latency(?:\s+\S+){2}\s+([\d.]+)(\w+)", report).groups()
    errors = re.findall(
        r"(?:connect|read,|read|write|timeout|responses:) (\d+)", report.split("read\n")[1]
    )
    return {
        "requests": int(re.search(r"(\d+) requests in", report)[1]),
        "failed": sum(map(int, errors)),
        "pause": float(value) * {"us": 0.001, "ms": 1, "s": 1000}[unit],
        "rate": float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]),
    }


def reloading(name, headers):
    command, flag, reloads = SERVERS[name]
    with scratch() as directory:

        def words(port):
            return [*command(directory, WORKERS, port=port), flag, 5000]

        return through_reloads(words, reloads, headers)


def through_reloads(words, reloads, headers=(), **variables):
    port = free_port()
    with scratch() as directory, Tree(words(port), directory, **variables) as tree:
        tree.hear(WORKERS)
        time.sleep(0.5)
        wrk = start_wrk(port, 600, headers)
        for _ in range(reloads):
            tree.master.send_signal(signal.SIGHUP)
            for _ in range(17):  # long enough that no two reloads coalesce
                time.sleep(0.1)
                tree.forget()
        wrk.send_signal(signal.SIGINT)
        found = read_wrk(wrk)
    return [reloads, found["requests"], found["failed"], found["pause"]]


def side_by_side(app, headers):
    """Pairs of rates, aproc's and uvicorn's, a second apart so that both meet the same machine."""
    ports = []
    with ExitStack() as stack:
        for name in ("aproc", "uvicorn"):
            directory, port = stack.enter_context(scratch()), free_port()
            command = SERVERS[name][0](directory, WORKERS, app, port)
            stack.enter_context(Tree(command, directory)).hear(WORKERS)
            ports.append(port)
        time.sleep(0.5)
        pairs = []
        for order in (ports, ports[::-1]) * 2:  # so that neither gains from going first
            rates = {port: read_wrk(start_wrk(port, 1, headers))["rate"] for port in order}
            pairs.append([rates[port] for port in ports])
        return pairs


def throughputs():
    rows = []
    for title, app, headers in [
        ("bare ASGI, keep-alive", "service:app", ()),
        ("FastAPI, keep-alive", "api:app", ()),
        ("FastAPI, close", "api:app", CLOSE),
    ]:
        pairs = [pair for _ in range(2) for pair in side_by_side(app, headers)]
        rows.append([title, *map(median, zip(*pairs, strict=True))])
    yield table(["requests a second", "aproc --asgi", "uvicorn --workers"], rows)


def run():
    yield from throughputs()
    loads = {
        "keep-alive": (),
        "close": CLOSE,
    }
    rows = [
        [f"{name}, {title}", *reloading(name, headers)]
        for title, headers in loads.items()
        for name in SERVERS
    ]
    yield table(["under load", "reloads", "requests", "failed", "slowest request (ms)"], rows)
