"""Status as text that fits 80 columns."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

from aproc._text import one_line, seconds
from aproc._wire.board import BOUNDS

WIDTH = 80
BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"
_STATE_COLOURS = {"ready": GREEN, "starting": CYAN, "draining": YELLOW, "backoff": RED, "done": DIM}
_COLUMNS = (
    *(("#", 4), ("PID", 7), ("STATE", -8), ("KIND", -5), ("UP", 6), ("CPU", 4), ("MEM", 5)),
    *(("DONE", 5), ("RUN", 4), ("FAIL", 4), ("T/O", 4), ("LAG", 5), ("RESTART", 7)),
)
_KINDS = {"cooperative": "coop", "program": "prog"}


def paint(text: str, colour: str) -> str:
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{colour}m{text}\x1b[0m" if wanted and colour else text


def span(seconds: float) -> str:
    whole = int(seconds)
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            major = f"{whole // large}{names[0]}"
            return major if len(major) > 3 else f"{major}{whole % large // small:02}{names[1]}"
    return f"{whole}s"


def brief(number: float, width: int = 5, units: str = "kMGTP", step: int = 1000) -> str:
    text = f"{number:.0f}"
    for unit in units:
        if len(text) <= width:
            break
        number /= step
        text = f"{number:.1f}{unit}" if number < 9.95 else f"{number:.0f}{unit}"
    return text


def aligned(rows: list[list[str]]) -> Iterator[str]:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _clip(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= WIDTH else text[: WIDTH - 3] + "..."


def _row(cells: Iterable[object], state_colour: str = "") -> str:
    padded = [
        str(cell).rjust(width) if width > 0 else str(cell).ljust(-width)
        for cell, (_, width) in zip(cells, _COLUMNS, strict=True)
    ]
    padded[2] = paint(padded[2], state_colour)
    return " ".join(padded)


def _worker_lines(worker: dict[str, Any]) -> Iterator[str]:
    lag = worker["lag"]
    figures = [
        _KINDS.get(worker["kind"], worker["kind"]),
        span(worker["uptime"]),
        brief(worker["cpu"], 3) + "%",
        brief(worker["memory"] / 1024, 0, "M", 1024)
        if worker["memory"] < 9999 << 20
        else f"{worker['memory'] >> 30}G",
        brief(worker["jobs"]),
        *(brief(worker[key], 4) for key in ("running", "failed", "timed_out")),
        f"{lag * 1000:.0f}ms" if lag < 0.9995 else f"{lag:.0f}s",
    ]
    if not worker["pid"]:
        figures = ["-"] * len(figures)
    cells = [worker["index"], worker["pid"] or "-", worker["state"], *figures]
    yield _row([*cells, brief(worker["restarts"])], _STATE_COLOURS[worker["state"]])
    if worker.get("overstays"):
        yield paint(
            f"{'':13}still taking new work, {span(worker['draining_for'])} into its drain", RED
        )
    if place := worker.get("waiting_at"):
        yield paint(_clip(f"{'':13}waiting at {place.rpartition(os.sep)[2]}"), DIM)
    if worker["last_exit"]:
        yield paint(_clip(f"{'':13}last: {worker['last_exit']}"), DIM)


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def _percentile(counts: list[int], share: int) -> str:
    """To the nearest bound of the histogram above it."""
    wanted = sum(counts) * share / 100
    place = next(place for place, total in enumerate(accumulate(counts)) if total >= wanted)
    bound = BOUNDS[min(place, len(BOUNDS) - 1)]
    text = f"{bound * 1000:g}ms" if bound < 1 else f"{bound:g}s"
    return ("<" if place < len(BOUNDS) else ">") + text


def _heading(group: dict[str, Any]) -> Iterator[str]:
    ready = sum(worker["state"] == "ready" for worker in group["workers"])
    facts = [f"{ready}/{group['count']} ready"] if group["next_run"] is None else []
    if group.get("state") == "stopped":
        facts = ["stopped"]
    if group["backlog"] is not None:
        facts.append(f"backlog {group['backlog']:,}")
    facts += f"generation {group['generation']}", f"{brief(group['jobs'])} done"
    mishaps = [key for key in ("failed", "timed_out", "dead", "skipped") if group.get(key)]
    facts += [f"{brief(group[key])} {key.replace('_', ' ')}" for key in mishaps]
    line = _clip(f"{group['name']}: {', '.join(facts)}")
    yield paint(line, BOLD if group["ready"] else f"{BOLD};{RED}")
    notes = [f"listening on {address}" for address in group["addresses"]]
    if any(counts := group.get("durations", ())):
        notes.append(f"job times: p50 {_percentile(counts, 50)}, p99 {_percentile(counts, 99)}")
    if group.get("trouble"):
        notes.append(f"not ready: {group['trouble']}")
    elif group["standby"]:
        notes.append(f"standing by: {group['standby']}")
    if group["next_run"] is not None:
        notes.append(f"next run: {group.get('next_run_local') or _moment(group['next_run'])}")
        ended = f", at {_moment(group['last_run'])}" if group.get("last_run") else ""
        notes.append(f"last run: {group['last_outcome'] or 'none yet'}{ended}")
        if group.get("last_success") != group.get("last_run") and group["last_success"]:
            notes.append(f"last success: {_moment(group['last_success'])}")
    for run in reversed(group.get("recent_runs", ())):
        outcome = "succeeded" if run["kind"] == "cron_succeeded" else "failed"
        took = "" if run["duration"] is None else f" after {seconds(run['duration'])}"
        notes.append(f"  {_moment(run['time'])}  {outcome}{took}")
    yield from (_clip(f"  {note}") for note in notes)
    yield from _trouble_lines(group.get("last_trouble"), indent="  ")


def _trouble_lines(trouble: dict[str, Any] | None, indent: str = "") -> Iterator[str]:
    if trouble:
        title, colour = ("trouble", RED) if trouble["is_open"] else ("last trouble", DIM)
        yield paint(
            _clip(f"{indent}{title}: {trouble['kind']}, at {_moment(trouble['time'])}"), colour
        )
        yield paint(_clip(f"{indent}  {trouble['message']}"), colour)


def status_lines(
    status: dict[str, Any], extra: Callable[[dict[str, Any]], Iterable[str]] = lambda _: ()
) -> Iterator[str]:
    yield _clip(
        f"{status['name']}: {status['state']}, PID {status['pid']}, up {span(status['uptime'])}"
    )
    if status.get("log_file"):
        yield f"log file: {one_line(status['log_file'])}"
    yield from _trouble_lines(status.get("last_trouble"))
    for group in status["groups"]:
        yield ""
        yield from _heading(group)
        yield from extra(group)
        if group["workers"]:
            yield paint(_row(name for name, _ in _COLUMNS), DIM)
        for worker in group["workers"]:
            yield from _worker_lines(worker)
