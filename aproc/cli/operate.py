"""The commands that change a running instance. Each waits for the outcome."""

import signal
import sys
import time
from contextlib import suppress

from aproc._config import values
from aproc._host import processes
from aproc._host.instance import Running, running
from aproc._text import cut_off, one_line
from aproc._wire import requests
from aproc._wire.requests import Verb
from aproc.cli.client import NoSocket, ask, find
from aproc.cli.commands import Given
from aproc.cli.progress import progress, report_old_workers
from aproc.errors import AprocError, NotRunning, SettingsError


def _say(instance: Running, outcome: str) -> None:
    """The instance may have been found in a directory above, so each outcome names it."""
    print(one_line(f"{instance.name}: {outcome}"))


def _await_end(instance: Running) -> None:
    old = instance.holder
    while (now := instance.pidfile.holder()) and (now.is_orphan or now.pid == old.pid):
        time.sleep(0.002)
    # A master lets go of its lock just before it exits; other holders may go on for good.
    give_up = time.monotonic() + 0.5
    while old.pid and processes.alive(old.pid) and time.monotonic() < give_up:
        time.sleep(0.001)


def _mention_stopped(instance: Running, names: list[str]) -> None:
    for group in ask(instance, requests.Status())["groups"]:
        if group["name"] in names and group["state"] == "stopped":
            print(f"{group['name']} is still stopped; `aproc start {group['name']}` runs it")


def _single(verb: Verb, past: str, words: list[str], given: Given) -> int:
    instance = find(given)
    with progress(instance, f"waiting for {', '.join(words)}") as show:
        ask(instance, requests.Single(verb, words, bool(given.get("force"))), show)
    _say(instance, f"{past} {', '.join(words)}")
    if verb is Verb.RELOAD:
        _mention_stopped(instance, words)
        report_old_workers(instance, words)
    return 0


def start_command(words: list[str], given: Given) -> int:
    if not words or ":" in words[0]:
        raise SettingsError("start is for a stopped group; to start a service, use `aproc run`")
    return _single(Verb.START, "started", words, given)


def trigger_command(words: list[str], given: Given) -> int:
    if len(words) != 1:
        raise SettingsError("name one cron group, like: aproc trigger nightly")
    instance = find(given)
    _say(instance, f"{words[0]} {ask(instance, requests.Trigger(words[0]))}")
    return 0


def stop_command(words: list[str], given: Given) -> int:
    if words:
        return _single(Verb.STOP, "stopped", words, given)
    try:
        instance = find(given)
    except NotRunning as error:
        if error.others:
            raise
        print(error)
        return 0
    try:
        with progress(instance, "stopping") as show:
            loss = ask(instance, requests.Stop(bool(given.get("force"))), show)
        if loss:
            print(f"aproc: {loss}", file=sys.stderr)
    except (NoSocket, NotRunning):
        # The master may be restarting. A signal then waits for the new one.
        if (now := instance.pidfile.holder()) and now.pid == instance.holder.pid:
            instance.pidfile.signal(signal.SIGQUIT if given.get("force") else signal.SIGTERM)
    except AprocError as error:
        if error.is_done:
            _await_end(instance)
        raise
    _await_end(instance)
    _say(instance, "stopped")
    return 0


def reload_command(words: list[str], given: Given) -> int:
    if words:
        return _single(Verb.RELOAD, "reloaded", words, given)
    instance = find(given)
    try:
        with progress(instance, "reloading") as show:
            generations = ask(instance, requests.Reload(), show)
    except NotRunning:
        raise
    except AprocError as error:
        if error.is_done:
            raise
        raise AprocError(f"the reload failed: {error}") from None
    outcome = ", ".join(f"{name} is at generation {n}" for name, n in generations.items())
    _say(instance, f"reloaded; {outcome}")
    with suppress(AprocError):
        for key in ask(instance, requests.Health()).get("needs_restart", ()):
            print(f"aproc: the change to {key} needs `aproc restart`", file=sys.stderr)
    report_old_workers(instance)
    return 0


def restart_command(words: list[str], given: Given) -> int:
    if words:
        return _single(Verb.RELOAD, "restarted", words, given)
    instance = find(given)
    with progress(instance, "restarting") as show:
        try:
            old = ask(instance, requests.Restart(), show)
        except NotRunning:
            raise
        except AprocError as error:
            raise AprocError(f"nothing was restarted: {error}") from None
        give_up = time.monotonic() + 60  # for a master whose PID cannot be seen from here
        while (
            processes.alive(instance.holder.pid)
            if instance.holder.pid
            else time.monotonic() < give_up
        ):
            with suppress(AprocError):
                # Its name or its PID file may be what has changed.
                same = (each for each in running() if each.holder.pid == instance.holder.pid != 0)
                now = ask(next(same, instance), requests.Health())
                is_up = now["state"] in ("running", "reloading") and not now.get("restarting")
                if now["token"] != old["token"] and is_up:
                    break
            show()
            time.sleep(0.02)
        else:
            raise AprocError("the new master did not start; its log says why")
    if now.get("failures"):
        raise AprocError("\n".join(["the restart failed; any old workers go on", *now["failures"]]))
    if losses := old["losses"] + now.get("losses", []):
        raise AprocError(cut_off("restarted", losses))
    _say(instance, "restarted")
    report_old_workers(instance)
    return 0


def scale_command(words: list[str], given: Given) -> int:
    if len(words) != 1:
        raise SettingsError("give the new number of workers, like: aproc scale 8")
    try:
        count, is_step = values.recount(words[0])
    except ValueError as error:
        raise SettingsError(f"the count: {words[0]!r:.200} {error}") from None
    instance, group = find(given), given.get("group")
    with progress(instance, "scaling") as show:
        if is_step:
            name, count = ask(instance, requests.Step(count, group), show)
        else:
            name = ask(instance, requests.Scale(count, group), show)
    _say(instance, f"{name} is scaled to {count}")
    with suppress(AprocError):  # the master ends when its last worker has finished
        _mention_stopped(instance, [name])
    return 0
