"""Flask and Django under wrk, beside gunicorn and granian at equal workers and threads."""

import http.client
import re
import subprocess
import time
from contextlib import contextmanager
from statistics import median

from benchmarks.common import Tree, free_port, goals, scratch, table, tool
from benchmarks.web import CLOSE, WORKERS, read_wrk, start_wrk, through_reloads

ROUNDS = 3
GUNICORNS = ("gunicorn sync", "gunicorn gthread")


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
        tree.hear(WORKERS + (name == "aproc"))  # its scout imports the app too
        time.sleep(0.5)
        yield port


def rate(port, headers=(), path="/"):
    return median(read_wrk(start_wrk(port, 1, headers, path))["rate"] for _ in range(ROUNDS))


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


def measure(name):
    found = {}
    for app, threads in (("Flask", 1), ("Django", 1), ("Flask", 4)):
        if name == "gunicorn sync" and threads > 1:
            continue
        with serving(name, app, threads) as port:
            title = app + ", 4 threads" * (threads > 1)
            found[f"{title}, keep-alive"], found[f"{title}, close"] = rate(port), rate(port, CLOSE)
            if title == "Flask":
                found["1 MB responses"] = rate(port, path="/large")
                found["100 MB upload (ms)"] = median(upload(port) for _ in range(ROUNDS))
                found["99th percentile (ms)"] = slowest_percent(port)
    return found


def run():
    found = {name: measure(name) for name in ("aproc", *GUNICORNS, "granian")}
    ours, checks = found["aproc"], []
    for key, value in ours.items():
        theirs = [found[name][key] for name in GUNICORNS if key in found[name]]
        if "(ms)" in key:
            checks.append((f"{key}: gunicorn / aproc", min(theirs) / value, ">=", 1))
            continue
        goal = 2 if "keep-alive" in key else 1.5 if "close" in key else 1
        checks.append((f"{key}: aproc / gunicorn", value / max(theirs), ">=", goal))
        if "keep-alive" in key:
            checks.append((f"{key}: aproc / granian", value / found["granian"][key], ">=", 0.9))
    row = through_reloads(lambda port: command("aproc", port, 1), 100, BENCH_APP="Flask")
    yield goals(*checks, ("requests that failed in 100 reloads", row[2], "<=", 0))
    rows = [[key, *(each.get(key) for each in found.values())] for key in ours]
    yield table(["requests a second, or ms", *found], rows)
