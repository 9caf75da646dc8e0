"""What `aproc run` gives its master to begin with."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from aproc._config.settings import GroupSettings, MasterSettings
from aproc._config.sources import settings_for_command
from aproc._host.instance import Instance
from aproc._host.launcher import Launcher
from aproc._master.core.rules import with_dependencies
from aproc._master.core.runtime import Runtime, Spec
from aproc._master.front.notify import NotifyCommand
from aproc._master.front.reporter import Reporter
from aproc._master.io.listeners import Listeners
from aproc._master.io.spawn import Boot, Spawned
from aproc._wire.kinds import RELEASE
from aproc.errors import AprocError


class Launch(NamedTuple):
    """What the command has prepared."""

    settings: MasterSettings
    groups: list[GroupSettings]
    reread: Callable[[bool], tuple[MasterSettings, list[GroupSettings]]]  # True for a restart
    launcher: Launcher
    directory: str
    instance: Instance
    early: list[tuple[Boot, Spawned]]
    descriptor_limit: int
    systemd: dict[str, str]  # systemd's variables, which children must not see
    listeners: Listeners | None  # from the master before a restart
    # What the master before a restart has handed over: its tree, or across protocols a list of
    # groups.
    handed: dict[str, Any] | list[Any] | None
    log_file: str | None
    reopen_log: Callable[[], None]
    on_outcome: Callable[[AprocError | None], None]  # is told whether the start has succeeded
    only: list[str]  # the groups that `--only` has named

    def reporter(self, runtime: Runtime) -> Reporter:
        notify = None
        if command := self.settings.notify:
            notify = NotifyCommand(
                runtime, settings_for_command(self.groups, "notify", command, self.directory)
            )
        return Reporter(runtime, self.instance.journal, self.instance.name, notify)

    def specs(
        self, settings: MasterSettings, groups: list[GroupSettings], listeners: Listeners
    ) -> list[Spec]:
        """What to run for these settings, which may have been read again."""
        if listeners.activated and len(groups) == 1 and not groups[0].bind:
            groups = [groups[0].replace(bind=["systemd"])]
        chosen = with_dependencies(set(self.only), groups)
        specs = [Spec.of(g, starts_by_itself=g.name in chosen or not chosen) for g in groups]
        if settings.release:
            specs.append(
                Spec(
                    settings_for_command(groups, "release", settings.release, self.directory),
                    RELEASE,
                )
            )
        return specs


def load_extras(settings: MasterSettings) -> None:
    """Raises if a setting needs an extra that is not installed."""
    for extra in ("metrics", "watch"):
        if getattr(settings, extra):
            import_module(f"aproc._master.front.{extra}")


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
