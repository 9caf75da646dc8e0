"""`aproc run` and `aproc check`.

The order here is for speed: the templates are started before asyncio is imported, so that they
load while the master does.
"""

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import Any

from aproc._config import sources
from aproc._config.settings import GroupSettings, MasterSettings
from aproc._config.values import Target
from aproc._host import system
from aproc._host.instance import Instance
from aproc._host.launcher import HANDOVER, TRIAL, Launcher
from aproc._host.rundir import current_directory
from aproc._master.process.spawn import Boot, Spawned, output_pipes, spawn_template
from aproc._wire.signals import MASTER_SIGNALS
from aproc.cli import daemon
from aproc.cli.commands import Given
from aproc.errors import AlreadyRunning, AprocError, SettingsError, StartError

_SYSTEMD = (
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"),
    *("LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES"),
)


def run_command(words: list[str], given: Given) -> int:
    if token := os.environ.pop(TRIAL, None):
        _check(sources.load(words, given, current_directory()), imports_all=False)
        print(token)
        return 0
    here = current_directory()
    launcher = Launcher(here)
    handover = json.loads(os.environ.pop(HANDOVER, "null"))
    listeners = None
    if handover:
        from aproc._master.io.listeners import Listeners

        listeners = Listeners.taken_over(handover["sockets"])
    systemd = {key: os.environ.pop(key) for key in _SYSTEMD if key in os.environ}
    loaded = sources.load(words, given, here)
    settings = loaded.master
    instance = _instance(loaded, here)
    log_file = settings.log_file
    default_log = handover["log"] if handover else instance.socket.removesuffix(".sock") + ".log"
    on_outcome: daemon.Outcome = lambda _: None  # noqa: E731
    if settings.daemon:
        log_file = log_file or default_log
        if not handover:
            on_outcome = daemon.detach(instance.name, log_file)
            systemd |= {"LISTEN_PID": str(os.getpid())} if "LISTEN_PID" in systemd else {}
    try:
        _acquire(instance, handover["locks"] if handover else {})
        try:
            if log_file:
                if not settings.daemon and not handover:  # a failed start is told here too
                    on_outcome = daemon.report_to(os.dup(2), lambda e: f"aproc: {e}\n" * bool(e))
                daemon.open_log(log_file)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[1], 1 << 20), limits[1]))
            early = _spawn_early([] if settings.debug else loaded.groups, launcher.interpreter())

            import asyncio

            from aproc._master.front.launch import Launch
            from aproc._master.front.standalone import Standalone
            from aproc._master.front.successor import become_successor

            def reread(for_restart: bool) -> tuple[MasterSettings, list[GroupSettings]]:
                fresh = sources.load(words, given, here)
                if for_restart:
                    instance.claim.try_out(_instance(fresh, here).claim)
                    if fresh.master.log_file:
                        daemon.try_log(fresh.master.log_file)
                return fresh.master, fresh.groups

            launch = Launch(
                settings,
                loaded.groups,
                reread,
                launcher,
                loaded.directory,
                instance,
                early,
                limits[0],
                systemd,
                listeners,
                _read_estate(handover.get("estate")) if handover else None,
                log_file,
                lambda: daemon.open_log(log_file) if log_file else None,
                on_outcome,
            )

            async def supervise() -> tuple[int, tuple[dict[str, Any], object] | None]:
                master = Standalone(launch)
                return await master.run(), master.hand_over() if master.restarting else None

            instance.claim.retitle(f"master {instance.name}")
            system.adopt_orphans()
            code, left = asyncio.new_event_loop().run_until_complete(supervise())
            if left:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                kept = {"sockets": left[0], "locks": instance.claim.hand_over(), "log": default_log}
                become_successor(launcher, systemd, kept, left[1])
        finally:
            instance.release()
    except AprocError as error:
        if not settings.daemon or handover:
            raise
        on_outcome(error)
        return error.exit_code
    return code


def _read_estate(fd: int | None) -> Any:
    """A 0.1 master leaves none, having stopped its workers."""
    if fd is None:
        return None
    with open(fd, "rb") as file:
        file.seek(0)
        return json.load(file)


def _instance(loaded: sources.Config, here: str) -> Instance:
    settings = loaded.master
    return Instance(
        settings.name, settings.pidfile, loaded.directory, loaded.key, loaded.label, here
    )


def _acquire(instance: Instance, kept: dict[str, list[int]]) -> None:
    """Take the instance's lock, after waiting out the workers of a master that was killed."""
    told = False
    while True:
        signal.pthread_sigmask(signal.SIG_BLOCK, MASTER_SIGNALS)  # until the loop has its handlers
        try:
            return instance.acquire(kept)
        except AlreadyRunning as refusal:
            if not refusal.survivor:
                raise
            if not told:
                told = True
                text = f"aproc: waiting for PID {refusal.pid} of the last run to finish draining"
                print(text, file=sys.stderr, flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
        time.sleep(0.02)


def _spawn_early(groups: list[GroupSettings], python: str) -> list[tuple[Boot, Spawned]]:
    """One for each template that will probably be needed."""
    early, seen = [], set()
    with suppress(OSError):  # the master tries again, and reports it
        for group in sorted(groups, key=lambda group: bool(group.cron)):
            boot = Boot.of(group, python)
            module = Target.of(group.run or "").source
            if (boot.key, None if group.cron else module) not in seen:
                seen |= {(boot.key, module), (boot.key, None)}
                early.append((boot, spawn_template(boot, output_pipes())))
    return early


def check_command(words: list[str], given: Given) -> int:
    loaded = sources.load(words, given, current_directory())
    for group in loaded.groups:
        if (group.asgi or group.wsgi) and not group.bind and "LISTEN_FDS" not in os.environ:
            raise SettingsError(
                f"{group.name} has nothing to serve on; give bind a port, or systemd"
            )
    untried = _check(loaded, imports_all=True)
    for group in loaded.groups:
        what = group.run or (group.command or [""])[0]
        verdict = "is there, but its script is not checked" if what == "/bin/sh" else "is fine"
        if group.name in untried:
            verdict = "is not checked, since its import needs what another process holds"
        print(f"{group.name}: {what} {verdict}")
    return 0


def _check(loaded: sources.Config, imports_all: bool) -> set[str]:
    import asyncio

    from aproc._master.core import changeover
    from aproc._master.core.runtime import Options, Spec
    from aproc._master.core.tree import Tree
    from aproc._master.front.launch import load_extras
    from aproc._master.guards.guard import open_guard

    import_module("aproc._master.front.standalone")  # which a restart is about to need
    load_extras(loaded.master)

    async def try_out() -> set[str]:
        tree = Tree(Options())
        specs = [Spec.of(group) for group in loaded.groups]
        try:
            for spec in specs:
                if spec.settings.lock:
                    await open_guard(tree.runtime, spec)
            return await tree.operate(changeover.try_out(tree.runtime, specs, imports_all))
        finally:
            await tree.stop()
            await tree.runtime.output.flush()

    try:
        return asyncio.run(try_out())
    except StartError as error:
        error.exit_code = 2 if error.exit_code == 2 else 1  # as a start would
        raise
