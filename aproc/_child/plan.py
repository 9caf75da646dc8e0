"""What a template knows of one generation, and how a fresh fork becomes its worker."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from aproc._child import detached
from aproc._child.loading.project import Project
from aproc._config.settings import GroupSettings
from aproc._config.variables import BY_SLOT, SLOT_VARIABLE
from aproc._host import system
from aproc._host.pidlock import WORKERS, share_lock
from aproc._wire import pinned
from aproc._wire.board import Board
from aproc._wire.kinds import KINDS, PROBE, Kind
from aproc._wire.messages import Define, Fork

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

Entry = Callable[["Internals"], Any]
"""What a runner's `load(plan)` returns. A worker calls it once, and awaits what it returns."""


class Inheritance(NamedTuple):
    """What every worker of a template gets from it."""

    board: Board
    locks: list[int]


def runner_of(kind: Kind) -> Any:
    return import_module(f"aproc._child.runners.{kind.runner}")


class Plan:
    """The settings and the code of one generation."""

    def __init__(self, definition: Define) -> None:
        self.definition = definition
        self.settings = GroupSettings.restore(definition.settings)
        self.kind = KINDS[definition.kind]
        self.caller = definition.caller
        # Filled in the template under `preload = true`, and otherwise in each worker.
        self.entries: dict[Kind, Entry] = {}
        self.function: Any = None  # the target, once a runner has found it
        self.argv = self.caller.argv or [self.settings.run or self.settings.name]
        self.project = Project(self.settings)
        self.fork: Fork | None = None  # set in a worker
        self._sources: pinned.Pinned | None = None

    @property
    def python_kinds(self) -> list[Kind]:
        """The kinds of its workers that run the user's Python code."""
        kinds = [] if self.kind.program else [self.kind]
        if self.settings.backlog_probe:
            kinds.append(PROBE)
        return kinds

    def share_pinned_sources(self) -> None:
        """In the template: read their index once it is final, so that the workers share it."""
        fd = self.definition.sources
        if fd is not None and not self._sources and pinned.is_final(fd):
            self._sources = pinned.Pinned(fd)

    def pinned_sources(self) -> pinned.Pinned | None:
        """As they are now. None if this kind of group has none."""
        fd = self.definition.sources
        return self._sources or (None if fd is None else pinned.Pinned(fd))

    def load(self, kind: Kind) -> Entry:
        """Import what a worker of this kind runs, unless the template has."""
        if kind not in self.entries:
            self.entries[kind] = runner_of(kind).load(self)
        return self.entries[kind]

    def label(self, fork: Fork) -> str:
        return KINDS[fork.kind].label.format(group=self.settings.name, index=fork.slot)

    def start(self, fork: Fork, inherited: Inheritance) -> NoReturn:
        """Turn a fresh fork into a worker."""
        # Job control stops a background process that reads its own session's terminal. So a worker
        # that may read the terminal gets a session of its own.
        if fork.terminal:
            os.setsid()
        else:
            os.setpgid(0, 0)
        system.arm_lifeline(fork.lifeline)
        for fd in inherited.locks + fork.guards:
            share_lock(fd, WORKERS)
        if fork.output:
            os.dup2(fork.output[0], 1)
            os.dup2(fork.output[-1], 2)
            for fd in fork.output:
                os.close(fd)
        os.environ[detached.VARIABLE] = str(os.getpid())
        os.environ[SLOT_VARIABLE] = slot = str(fork.slot)
        for key, value in self.settings.env.items():
            if BY_SLOT in value:
                os.environ[key] = value.replace(BY_SLOT, slot)
        if KINDS[fork.kind].program:
            from aproc._child.runners import program

            program.become(self, fork, keep=[fork.lifeline, *inherited.locks, *fork.guards])
        from aproc._child.worker import process

        self.fork = fork
        system.set_title(f"worker {self.label(fork)}")
        process.main(self, fork, inherited.board)
