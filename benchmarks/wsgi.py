"""Flask and Django under wrk, beside gunicorn and granian at equal workers and threads."""

import http.client
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from benchmarks.common import Tree, comparisons, free_port, scratch, table, tool
from benchmarks.web import CLOSE, WORKERS, read_wrk, start_wrk, through_reloads

ROUNDS = 5
GUNICORNS = ("gunicorn sync", "gunicorn gthread")
SERVERS = ("aproc", *GUNICORNS, "granian")


def command(name, port, threads):
    address = f"127.0.0.1:{port}"
    if name == "aproc":
        options = ["--wsgi", "-n", WORKERS, "--threads", threads, "-b", address]
        return [tool("aproc"), "run", "sites:app", *options]
    if name == "granian":
        options = ["--workers", WORKERS, "--blocking-threads", threads, "--port", port]
        return [tool("granian"), "--interface", "wsgi", *options, "sites:app"]
    options = ["-k", name.split()[1], "-w", WORKERS, "--threads", threads, "-b", address]
    return [tool("gunicorn"), *options, "sites:app"]


@contextmanager
def serving(name, app, threads=1):
    port = free_port()
    with scratch() as folder, Tree(command(name, port, threads), folder, BENCH_APP=app) as tree:
        tree.hear(WORKERS)
        time.sleep(0.5)
        yield port


def rate(port, headers=(), path="/"):
    return read_wrk(start_wrk(port, 1, headers, path))["rate"]


def upload(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body, began = bytes(100 * 2**20), time.monotonic()
    connection.request("POST", "/upload", body)
    assert int(connection.getresponse().read()) == len(body)
    connection.close()
    return (time.monotonic() - began) * 1000


def slowest_percent(port):
    url = f"http://127.0.0.1:{port}/slow"
    words = ["wrk", "-t1", "-c8", "-d8s", "--timeout", "30s", "--latency", url]
    report = subprocess.run(words, capture_output=True, text=True).stdout
    value, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    return float(value) * {"us": 0.001, "ms": 1, "s": 1000}[unit]


def compare(measure, ports, rounds=ROUNDS):
    """The servers take turns, so that a slow moment of the machine favours none."""
    found = [{name: measure(port) for name, port in ports.items()} for _ in range(rounds)]
    return {name: median(each[name] for each in found) for name in ports}


def measure(app, threads):
    title = app + ", 4 threads" * (threads > 1)
    names = [name for name in SERVERS if name != "gunicorn sync" or threads == 1]
    with ExitStack() as stack:
        ports = {name: stack.enter_context(serving(name, app, threads)) for name in names}
        yield f"{title}, keep-alive", compare(rate, ports)
        yield f"{title}, close", compare(partial(rate, headers=CLOSE), ports)
        if title == "Flask":
            yield "1 MB responses", compare(partial(rate, path="/large"), ports, 3)
            yield "100 MB upload (ms)", compare(upload, ports)
            yield "99th percentile (ms)", compare(slowest_percent, ports, 1)


def run():
    shapes = (("Flask", 1), ("Django", 1), ("Flask", 4))
    found, checks = dict(row for shape in shapes for row in measure(*shape)), []
    for key, row in found.items():
        value, theirs = row["aproc"], [row[name] for name in GUNICORNS if name in row]
        if "(ms)" in key:
            checks.append((f"{key}: gunicorn / aproc", min(theirs) / value))
            continue
        checks.append((f"{key}: aproc / gunicorn", value / max(theirs)))
    row = through_reloads(lambda port: command("aproc", port, 1), 100, BENCH_APP="Flask")
    yield comparisons(*checks, ("requests that failed in 100 reloads", row[2]))
    rows = [[key, *map(row.get, SERVERS)] for key, row in found.items()]
    yield table(["requests a second, or ms", *SERVERS], rows)
