"""`aproc run`.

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
from typing import Any

from aproc._config import sources
from aproc._config.settings import GroupSettings, MasterSettings
from aproc._config.values import nearest
from aproc._host import surroundings, system
from aproc._host.instance import Instance
from aproc._host.launcher import HANDOVER, TRIAL, Launcher
from aproc._host.rundir import current_directory
from aproc._master.io.spawn import Boot, Spawned, output_pipes, spawn_template
from aproc._wire.messages import PROTOCOL
from aproc._wire.signals import MASTER_SIGNALS
from aproc.cli import daemon
from aproc.cli.commands import Given
from aproc.errors import AlreadyRunning, AprocError, SettingsError

_SYSTEMD = (
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"),
    *("LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES"),
)


def run_command(words: list[str], given: Given) -> int:
    if token := os.environ.pop(TRIAL, None):
        from aproc.cli.check import check_for_restart

        check_for_restart(loaded := sources.load(words, given, current_directory()))
        check_notify(loaded)
        _chosen(given, loaded.groups)
        print(token, PROTOCOL)
        return 0
    here = current_directory()
    launcher = Launcher(here)
    handover = json.loads(os.environ.pop(HANDOVER, "null"))
    listeners = handed = None
    if handover:
        from aproc._master.io.listeners import Listeners

        listeners = Listeners.taken_over(handover["sockets"])
        handed = _read_handed(handover["estate"])
    systemd = {key: os.environ.pop(key) for key in _SYSTEMD if key in os.environ}
    loaded = sources.load(words, given, here)
    settings = loaded.master
    only = _chosen(given, loaded.groups)
    if not handover:  # a restart has checked this before its exec, when it could still refuse
        check_notify(loaded)
    instance = _instance(loaded, here)
    log_file = settings.log_file
    default_log = handover["log"] if handover else instance.socket.removesuffix(".sock") + ".log"
    on_outcome: daemon.Outcome = lambda _: None  # noqa: E731
    if settings.daemon:
        log_file = log_file or default_log
        if not handover:
            on_outcome = daemon.detach(instance.name, log_file)
            if "LISTEN_PID" in systemd:
                systemd["LISTEN_PID"] = str(os.getpid())
    try:
        _acquire(instance, handover["locks"] if handover else {})
        try:
            if log_file:
                # A failed start is also reported on the original stderr.
                if not settings.daemon and not handover:
                    on_outcome = daemon.report_to(os.dup(2), lambda e: f"aproc: {e}\n" if e else "")
                daemon.open_log(log_file)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            workers_limit = handover.get("descriptor_limit", limits[0]) if handover else limits[0]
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
                workers_limit,
                systemd,
                listeners,
                handed,
                log_file,
                lambda: daemon.open_log(log_file) if log_file else None,
                on_outcome,
                only,
            )

            async def supervise() -> int:
                master = Standalone(launch)
                code = await master.run()
                # The exec happens here, while the master's objects still keep its descriptors open.
                if master.restarting:
                    sockets, tree = master.hand_over()
                    kept = {"sockets": sockets, "locks": instance.claim.hand_over()}
                    more = {"log": default_log, "descriptor_limit": workers_limit}
                    become_successor(launcher, systemd, kept | more, tree)
                return code

            instance.claim.retitle(f"master {instance.name}")
            system.adopt_orphans()
            code = asyncio.new_event_loop().run_until_complete(supervise())
        finally:
            instance.release()
    except AprocError as error:
        if not settings.daemon or handover:
            raise
        on_outcome(error)
        return error.exit_code
    return code


def check_notify(config: sources.Config) -> None:
    """A mistyped `notify` would otherwise show only when there is trouble to report."""
    if not (command := config.master.notify):
        return
    from shutil import which

    settings = sources.settings_for_command(config.groups, "notify", command, config.directory)
    program = os.path.join(settings.chdir, command[0]) if os.sep in command[0] else command[0]
    if not which(program, path=settings.env.get("PATH") or surroundings.search_path(settings)):
        raise SettingsError(f"notify: there is no program {command[0]!r} that can be run")


def _chosen(given: Given, groups: list[GroupSettings]) -> list[str]:
    """The groups that `--only` names."""
    known = [group.name for group in groups]
    names = [name.strip() for each in given.get("only", ()) for name in each.split(",")]
    for name in names:
        if name not in known:
            raise SettingsError(f"--only: there is no group {name!r}{nearest(name, known)}")
    return names


def _read_handed(fd: int) -> Any:
    """What the master before a restart has left. No child that we start may inherit any of it."""
    with open(fd, "rb") as file:
        file.seek(0)
        handed = json.load(file)
    if isinstance(handed, dict):
        for kept in handed["descriptors"]:
            os.set_inheritable(kept, False)
    return handed


def _instance(loaded: sources.Config, here: str) -> Instance:
    settings = loaded.master
    return Instance(
        settings.name,
        settings.pidfile,
        loaded.directory,
        loaded.key,
        loaded.label,
        here,
        settings.log_file,
    )


def _acquire(instance: Instance, kept: dict[str, list[int]]) -> None:
    """Take the instance's lock, after waiting out the workers of a master that was killed."""
    told = False
    while True:
        signal.pthread_sigmask(signal.SIG_BLOCK, MASTER_SIGNALS)  # until the loop has its handlers
        try:
            return instance.acquire(kept)
        except AlreadyRunning as refusal:
            if not refusal.is_orphan:
                raise
            if not told:
                told = True
                text = f"aproc: waiting for PID {refusal.pid} of the last run to finish draining"
                print(text, file=sys.stderr, flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
        time.sleep(0.02)


def _spawn_early(groups: list[GroupSettings], python: str) -> list[tuple[Boot, Spawned]]:
    """Start an interpreter for each template that will probably be needed."""
    early, seen = [], set()
    with suppress(OSError):  # the master tries again, and reports it
        for group in groups:
            boot = Boot.of(group, python)
            key = boot.key, group.name if group.preload is True else str(group.preload)
            if key not in seen:
                seen.add(key)
                early.append((boot, spawn_template(boot, output_pipes())))
    return early
