"""The commands that only look."""

import json
import time

from aproc._config.values import nearest
from aproc._host.instance import running
from aproc._text import one_line
from aproc._wire import requests
from aproc.cli import table
from aproc.cli.client import ask, find
from aproc.cli.commands import Given
from aproc.errors import AprocError, SettingsError


def status_command(words: list[str], given: Given) -> int:
    status = ask(find(given), requests.Status())
    if words:
        known = {group["name"]: group for group in status["groups"]}
        for name in words:
            if name not in known:
                raise SettingsError(f"there is no group {name!r}{nearest(name, known)}")
        status["groups"] = [known[name] for name in words]
    print(json.dumps(status) if given.get("json") else "\n".join(table.status_lines(status)))
    return 0


def list_command(words: list[str], given: Given) -> int:
    entries = [
        {
            "name": each.name,
            "pid": each.holder.pid,
            "since": each.holder.record.get("since"),
            "directory": each.directory,
            "pidfile": each.pidfile.path,
        }
        for each in running()
        if not each.holder.is_orphan
    ]
    if given.get("json"):
        print(json.dumps(entries))
        return 0
    rows = [["NAME", "PID", "UPTIME", "DIRECTORY"]]
    for entry in entries:
        since = entry["since"]
        uptime = table.span(time.time() - since) if isinstance(since, float) else "?"
        rows.append([str(entry["name"]), str(entry["pid"]), uptime, str(entry["directory"])])
    print("\n".join(table.aligned(rows)) if entries else "no instance is running")
    return 0


def health_command(words: list[str], given: Given) -> int:
    health = ask(find(given), requests.Health())
    if not health["ready"] and not given.get("live"):
        down = f"waiting for {', '.join(health['down'])}; `aproc status` says why"
        raise AprocError(f"not ready: {down if health['down'] else 'it is ' + health['state']}")
    print("ready" if health["ready"] else "alive")
    return 0


def dump_command(words: list[str], given: Given) -> int:
    dumps = ask(find(given), requests.Dump(words or None))
    if not dumps:
        print("no worker is running")
    for worker, stacks in dumps:
        print(table.paint(f"== {worker}", table.BOLD))
        print("\n".join(map(one_line, stacks.split("\n"))), end="\n\n")
    return 0
