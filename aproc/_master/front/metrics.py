"""/metrics, /healthz and /readyz.

The loop collects a request's head, within a size and a time, so no client can hold anything up.
The standard library's handler then parses it and writes the response, both in memory.
"""

import asyncio
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from typing import Any, get_args

from aproc._extras import missing_extra
from aproc._master.core.tasks import hang_up
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import Listener
from aproc._wire.board import BOUNDS
from aproc.reports import GroupStatus, State

try:
    from prometheus_client import generate_latest
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
except ImportError:
    raise missing_extra("metrics", "metrics") from None

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_HEAD_LIMIT = 16384
_CLIENT_TIMEOUT = 5.0
_MOST_CLIENTS = 64

_COUNTERS = {
    "jobs": ("jobs_done", "Jobs that finished without error."),
    "failed": ("jobs_failed", "Jobs that raised."),
    "timed_out": ("jobs_timed_out", "Jobs that ran past their timeout."),
    "dead": ("jobs_dead", "Items sent to the dead letters."),
    "restarts": ("restarts", "Workers started again after ending unasked."),
    "skipped": ("cron_skipped", "Cron ticks that did not run."),
}


def _gauges(group: GroupStatus) -> Iterator[tuple[str, str, float | None]]:
    workers = group.workers
    yield "workers_wanted", "The group's count.", group.count
    yield "generation", "The version of the code.", group.generation
    yield "jobs_running", "Jobs open now.", sum(each.running for each in workers)
    yield "backlog", "The backlog probe's last reading.", group.backlog
    yield "memory_bytes", "Resident memory, summed.", sum(each.memory for each in workers)
    yield "cpu_cores", "Recent CPU use, summed.", sum(each.cpu for each in workers) / 100
    yield "loop_lag_seconds", "The worst loop lag.", max((each.lag for each in workers), default=0)
    yield "cron_next_run_timestamp_seconds", "When the next tick is due.", group.next_run
    yield "cron_last_run_timestamp_seconds", "When the last run ended.", group.last_run
    yield "cron_last_success_timestamp_seconds", "When a run last succeeded.", group.last_success


def _durations(groups: list[GroupStatus]) -> Metric:
    family = HistogramMetricFamily("aproc_job_duration_seconds", "Jobs by time.", labels=["group"])
    for group in groups:
        buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(group.durations), strict=True)
        family.add_metric([group.name], list(buckets), group.job_seconds)
    return family


class Metrics:
    """The HTTP endpoint, and the collector that prometheus-client reads."""

    def __init__(self, tree: Tree, address: str) -> None:
        self.tree = tree
        self._listener = Listener(address)
        self.address = self._listener.name
        self._clients: dict[asyncio.Task[None], None] = {}

    async def open(self) -> None:
        sock = self._listener.socket(0)
        self._server = await asyncio.start_server(self._accept, sock=sock, limit=_HEAD_LIMIT)

    def close(self) -> None:
        self._server.close()
        for task in self._clients:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest client is dropped, so that a health probe always gets in.
        if len(self._clients) >= _MOST_CLIENTS:
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._serve_client(reader, writer))
        self._clients[task] = None
        task.add_done_callback(lambda _: self._clients.pop(task, None))
        task.add_done_callback(lambda _: hang_up(writer))

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                writer.write(_Exchange(await reader.readuntil(b"\r\n\r\n"), self).response)
                writer.close()
                await writer.wait_closed()

    def collect(self) -> Iterator[Metric]:
        status = self.tree.status()
        yield GaugeMetricFamily("aproc_ready", "Whether /readyz passes.", int(status.ready))
        yield _durations(status.groups)
        states = GaugeMetricFamily("aproc_workers", "Workers by state.", labels=["group", "state"])
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}

        def add(kind: Any, name: str, text: str, group: GroupStatus, value: float | None) -> None:
            if value is not None:
                family = families.setdefault(name, kind(f"aproc_{name}", text, labels=["group"]))
                family.add_metric([group.name], value)

        for group in status.groups:
            counts = Counter(worker.state for worker in group.workers)
            for state in get_args(State):
                states.add_metric([group.name, state], counts[state])
            for field, (name, text) in _COUNTERS.items():
                add(CounterMetricFamily, name, text, group, getattr(group, field))
            for name, text, value in _gauges(group):
                add(GaugeMetricFamily, name, text, group, value)
        yield states
        yield from families.values()


class _Exchange(BaseHTTPRequestHandler):
    """One request and its response, in memory."""

    def __init__(self, head: bytes, metrics: Metrics) -> None:
        self._metrics = metrics
        self.rfile, self.wfile = io.BytesIO(head), (written := io.BytesIO())
        self.handle_one_request()
        self.response = written.getvalue()

    def do_GET(self) -> None:
        path, tree = self.path.partition("?")[0], self._metrics.tree
        code, kind, body = 200, "text/plain", b"ok\n"
        if path == "/metrics":
            kind, body = _TEXT_FORMAT, generate_latest(self._metrics)
        elif path == "/readyz" and not tree.ready:
            code, body = 503, f"not ready ({tree.state})\n".encode()
        elif path not in ("/readyz", "/healthz"):
            code, body = 404, b"try /metrics, /healthz or /readyz\n"
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "aproc"

    def log_message(self, format: str, *args: Any) -> None:
        pass
