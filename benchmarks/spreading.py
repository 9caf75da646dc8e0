"""Keep-alive connections: how evenly each server spreads them, and what that does for real apps."""

import asyncio
import os
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from statistics import median

import uvloop

from benchmarks import real_apps
from benchmarks.common import Tree, comparisons, free_port, scratch, table, tool

TRIALS, SECONDS = 20, 1.0
WORK = 0.003  # seconds of CPU for each request to apps/busy.py
REQUEST = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"
SERVERS = {
    "aproc, ASGI": "aproc run busy:asgi --asgi --access-log false -n {n} -b {port}",
    "aproc, WSGI": "aproc run busy:wsgi --wsgi --threads 4 -n {n} -b {port}",
    "uvicorn": "uvicorn busy:asgi --no-access-log --workers {n} --host 127.0.0.1 --port {port}",
    "granian": "granian busy:asgi --interface asgi --workers {n} --host 127.0.0.1 --port {port}",
    "gunicorn gthread": "gunicorn busy:wsgi --threads 4 -w {n} -b 127.0.0.1:{port}",
    "gunicorn sync": "gunicorn busy:wsgi -w {n} -b 127.0.0.1:{port}",
}


@contextmanager
def serving(name, workers):
    port = free_port()
    program, *words = SERVERS[name].format(n=workers, port=port).split()
    with scratch() as folder, Tree([tool(program), *words], folder) as tree:
        tree.hear(workers)
        tree.quiet_since()
        yield tree, port


async def client(port, answers, until):
    """Asks again as soon as it has an answer, and notes when each came and from which worker."""
    while time.monotonic() < until:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = b""
        try:
            while time.monotonic() < until and b"connection: close" not in head:
                writer.write(REQUEST)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                size = int(re.search(rb"content-length: (\d+)", head)[1])
                answers.append((int(await reader.readexactly(size)), time.monotonic()))
        except (ConnectionError, asyncio.IncompleteReadError):  # its worker has been killed
            pass
        writer.close()


def load(port, connections, seconds, meanwhile=lambda answers: None):
    async def run():
        answers, until = [], time.monotonic() + seconds
        asyncio.get_running_loop().call_later(1, meanwhile, answers)
        await asyncio.gather(*(client(port, answers, until) for _ in range(connections)))
        return [answer for answer in answers if answer[1] <= until]

    return uvloop.run(run())


def busiest(answers, workers):
    """The busiest worker's requests, as a multiple of an even share."""
    return max(Counter(pid for pid, _ in answers).values()) * workers / len(answers)


def worst_trial(name, workers):
    """Its busiest worker's share, and its rate as a part of what the clients leave of the cores."""
    shares, rates = [], []
    with serving(name, workers) as (_, port):
        for _ in range(TRIALS):
            before = time.process_time()
            answers = load(port, 2 * workers, SECONDS)
            left = os.cpu_count() * SECONDS - (time.process_time() - before)
            shares.append(busiest(answers, workers))
            rates.append(len(answers) * WORK / min(left, workers * SECONDS))
    return max(shares), min(rates)


def seconds_to_even_out(name, event):
    """From the event to the end of the first half second in which two workers do an even share."""
    with serving(name, 1 if event == "scale" else 2) as (tree, port):
        moments = []

        def act(answers):
            moments.append(time.monotonic())
            if event == "scale":
                tree.master.send_signal(signal.SIGTTIN)
            else:
                os.kill(answers[-1][0], signal.SIGKILL)

        answers = load(port, 32, 8, act)
    for tenths in range(65):
        begin = moments[0] + tenths / 10
        window = [each for each in answers if begin <= each[1] < begin + 0.5]
        if window and busiest(window, 2) <= 1.25:
            return tenths / 10 + 0.5
    return float("inf")


def synthetic():
    found = {name: [worst_trial(name, count) for count in (2, 8)] for name in SERVERS}
    head = [f"{count} workers: {what}" for count in (2, 8) for what in ("busiest", "rate")]
    yield table(["the worst of 20 trials", *head], [[n, *a, *b] for n, (a, b) in found.items()])
    ours = [name for name in SERVERS if name.startswith("aproc")]
    shares, rates = zip(*(trial for name in ours for trial in found[name]), strict=True)
    checks = [
        ("aproc's busiest worker / an even share", max(shares)),
        ("aproc's rate / what the cores allow", min(rates)),
    ]
    for event in ("scale", "respawn"):
        seconds = max(seconds_to_even_out(name, event) for name in ours)
        checks.append((f"seconds until even again after a {event}", seconds))
    yield comparisons(*checks)


def rate_and_slowest_percent(app, port):
    url = f"http://127.0.0.1:{port}{app.page}"
    words = ["wrk", "-t1", "-c4", "-d2s", "--timeout", "30s", "--latency", url]
    report = subprocess.run(words, capture_output=True, text=True).stdout
    assert "Non-2xx" not in report, report
    value, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    rate = float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])
    return rate, float(value) * {"us": 0.001, "ms": 1, "s": 1000}[unit]


def real():
    rows, checks = [], []
    for app in real_apps.APPS:
        real_apps.prepare(app)
        peers = ["uvicorn"] if app.is_asgi else ["gunicorn --threads 1", "gunicorn --threads 4"]
        with ExitStack() as stack:
            ports = {
                server: stack.enter_context(real_apps.serving(app, server, 2))[1]
                for server in ("aproc", *peers, "granian")
            }
            rounds = [
                {server: rate_and_slowest_percent(app, port) for server, port in ports.items()}
                for _ in range(6)
            ][1:]  # the first warms the app up
        found = {}
        for server in ports:
            rates, slowest = zip(*(each[server] for each in rounds), strict=True)
            found[server] = median(rates), min(rates), median(slowest)
            name = server.replace("--threads 1", "sync").replace("--threads 4", "gthread")
            rows.append([f"{app.name}, {name}", *found[server]])
        _, worst, slowest = found.pop("aproc")
        best = max(found.values())
        checks.append((f"{app.name}: aproc's worst rate / the best peer's median", worst / best[0]))
        checks.append((f"{app.name}: aproc's 99th percentile / that peer's", slowest / best[2]))
    yield table(
        ["2 workers, 4 connections", "median rate", "worst rate", "99th percentile (ms)"], rows
    )
    yield comparisons(*checks)


def run():
    yield from real()
    yield from synthetic()
