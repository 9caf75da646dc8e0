"""Both sides of `aproc restart` in one master: making way for a successor, and being one.

Whatever can refuse a restart does so before any worker is touched, and again after a long wait.
"""

import asyncio
import os
from collections.abc import Callable
from time import monotonic

from aproc._master.core import succession
from aproc._master.core.runtime import Spec, log
from aproc._master.core.tasks import shielded
from aproc._master.front.launch import Launch
from aproc._master.front.successor import is_upgraded, try_successor
from aproc._master.front.systemd import Notifier
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import port_of
from aproc._wire.kinds import RELEASE
from aproc.errors import AprocError

_UPGRADE_PAUSE = 30.0  # between looks at the aproc on disk


class Restarts:
    """`make_way` is called once the tree can be handed over."""

    def __init__(
        self, tree: Tree, launch: Launch, notifier: Notifier, make_way: Callable[[], None]
    ) -> None:
        self.token = os.urandom(8).hex()  # a restart keeps the PID, and changes this
        self.is_succeeding = launch.estate is not None
        self.failures: list[AprocError] = []  # of the groups that could not be started
        self.losses: list[str] = []  # the programs that were cut off to make way
        self.metrics_port = ""  # which this master holds
        self.testament = succession.Testament(tree)
        self._tree = tree
        self._runtime = tree.runtime
        self._launch = launch
        self._notifier = notifier
        self._make_way = make_way
        self._task: asyncio.Task[None] | None = None
        self._look_for_upgrade_at = 0.0

    async def succeed(self, specs: list[Spec]) -> None:
        """In place of a start. A group that fails keeps its elders, or is tried again."""
        tree, groups = self._tree, [spec for spec in specs if spec.kind is not RELEASE]
        with self._runtime.noting_cuts() as self.losses:
            self.failures = await succession.succeed(tree, groups)
        self.is_succeeding = False
        for error in self.failures:
            trace = self._runtime.unseen(error.trace)
            log.error("the restart failed, and any old workers go on: %s%s", error.message, trace)

    async def restart(self, why: str) -> None:
        """Requests that overlap share one restart."""
        if not self._task or self._task.done():
            self._task = self._runtime.track(self._runtime.loop.create_task(self._prepare(why)))
        await self._tree.operate(shielded(self._task))

    async def _prepare(self, why: str) -> None:
        await self._vet()
        log.info("restarting: %s", why)
        self._notifier.reloading()
        try:
            await self.testament.prepare(self._vet)
        except AprocError:
            self._notifier.ready()
            raise
        self._make_way()

    async def _vet(self) -> None:
        launch, listeners = self._launch, self._runtime.listeners
        settings, groups = launch.reread(True)
        async with self._runtime.lock.reader:
            await self._tree.release(launch.specs(settings, groups, listeners))
        await try_successor(launch.launcher)
        addresses = [address for group in groups for address in group.bind]
        if settings.metrics and port_of(settings.metrics) != self.metrics_port:
            addresses.append(settings.metrics)
        listeners.try_out(addresses)

    def restart_if_upgraded(self) -> None:
        """This master can start no template of the new release, and that may be the trouble."""

        async def restart() -> None:
            try:
                await self.restart("aproc itself has been upgraded")
            except AprocError as error:
                log.error("aproc has been upgraded, but cannot restart: %s", error.message)

        if monotonic() >= self._look_for_upgrade_at and is_upgraded():
            self._look_for_upgrade_at = monotonic() + _UPGRADE_PAUSE
            self._runtime.launch(restart())
