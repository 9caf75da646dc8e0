"""Telling the user what a command is waiting for, and what it leaves draining."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from aproc._host.instance import Running
from aproc._text import one_line, plural, seconds
from aproc._wire import requests
from aproc.cli.client import ask
from aproc.errors import AprocError

_LONG_WAIT = 2.0  # seconds, after which a drain is named
_MOST_NAMED = 10
_CLEAR_LINE = "\r\x1b[K"

_Worker = dict[str, Any]


def _workers(instance: Running, groups: Sequence[str] = ()) -> list[_Worker]:
    with suppress(AprocError):
        return [
            worker | {"name": f"{group['name']}.{worker['index']} (PID {worker['pid']})"}
            for group in ask(instance, requests.Status())["groups"]
            for worker in group["workers"]
            if not groups or group["name"] in groups
        ]
    return []


def _describe(worker: _Worker) -> str:
    place = f" at {worker['waiting_at']}" if worker.get("waiting_at") else ""
    return one_line(f"{worker['name']}{place}, for {seconds(round(worker['draining_for']))}")


@contextmanager
def progress(instance: Running, doing: str) -> Iterator[Callable[[], None]]:
    """Yield a function that reports on the wait. The block calls it now and then.

    It names each long drain once, and on a terminal it also keeps a line of counts up to date.
    """
    is_terminal, began = sys.stderr.isatty(), time.monotonic()
    named: set[int] = set()

    def show() -> None:
        if not is_terminal and time.monotonic() - began < _LONG_WAIT:
            return
        workers, clear = _workers(instance), _CLEAR_LINE if is_terminal else ""
        for worker in workers:
            is_new = worker["pid"] not in named and len(named) < _MOST_NAMED
            if is_new and worker.get("draining_for", 0) >= _LONG_WAIT:
                named.add(worker["pid"])
                print(f"{clear}waiting for {_describe(worker)}", file=sys.stderr, flush=True)
        if is_terminal and workers:
            parts = [f"{n} {state}" for state, n in Counter(w["state"] for w in workers).items()]
            if jobs := sum(worker["running"] for worker in workers):
                parts.append(f"{jobs} jobs open")
            print(f"{clear}{doing}: {', '.join(parts)}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if is_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def report_old_workers(instance: Running, groups: Sequence[str] = ()) -> None:
    """After a reload, say how many old workers are still draining.

    Raises if old code is still taking new work once its `grace` has passed.
    """
    with progress(instance, "draining") as show:
        while True:
            old = [each for each in _workers(instance, groups) if each["state"] == "draining"]
            if not any(each.get("takes_work") and not each["overstays"] for each in old):
                break
            show()
            time.sleep(0.25)
    if old:
        print(f"{plural(len(old), 'old worker')} {'is' if len(old) == 1 else 'are'} still draining")
    if late := [_describe(each) for each in old if each.get("overstays")]:
        raise AprocError("\n  ".join(["the old code is still taking new work:", *late]))
