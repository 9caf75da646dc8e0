"""Both sides of `aproc restart` in one master: making way for a successor, and being one.

A restart is a check, an exec and then an ordinary reload. Whatever can refuse it does so in the
check, before any worker is touched.
"""

import asyncio
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from aproc._host import processes
from aproc._master.core.records import TreeRecord
from aproc._master.core.runtime import Spec, log
from aproc._master.core.tasks import shielded
from aproc._master.deploy import deploys, handover, upgrade
from aproc._master.front.launch import Launch
from aproc._master.front.reporter import Reporter
from aproc._master.front.successor import is_upgraded, try_successor
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import port_of
from aproc._wire import channel
from aproc._wire.kinds import RELEASE
from aproc._wire.messages import PROTOCOL
from aproc.errors import AprocError, Restarting

_UPGRADE_PAUSE = 30.0  # between looks at the aproc on disk


class Restarts:
    """The restarts of one master. It calls `make_way` when the tree is ready to be handed over."""

    def __init__(
        self, tree: Tree, launch: Launch, reporter: Reporter, make_way: Callable[[], None]
    ) -> None:
        self.token = os.urandom(8).hex()  # a restart keeps the PID, and changes this
        self.is_under_way = launch.handed is not None  # the reload after the exec has not ended
        self.failure: AprocError | None = None  # of that reload
        self.losses: list[str] = []  # the programs that it cut off
        self.metrics_port = ""  # which this master holds
        self.old_workers: upgrade.NewMasterSide | None = None  # from a master of another protocol
        self.foreign_children: frozenset[int] = frozenset()  # children that aproc has not started
        self._tree = tree
        self._runtime = tree.runtime
        self._launch = launch
        self._reporter = reporter
        self._make_way = make_way
        self._old_master_side: upgrade.OldMasterSide | None = None
        self._task: asyncio.Task[None] | None = None
        self._look_for_upgrade_at = 0.0

    # After the exec.

    def take_over(self) -> None:
        """Adopt what the last master has handed over. No child must have been reaped yet."""
        handed, early = self._launch.handed, {each.pid for _, each in self._launch.early}
        self.foreign_children = frozenset(processes.children() - early)
        if isinstance(handed, dict):
            self.foreign_children = frozenset(handed["foreign_children"])
            handover.adopt(self._tree, channel.from_data(TreeRecord, handed["tree"]))
        elif handed is not None:
            self.old_workers = upgrade.NewMasterSide(self._tree, handed)

    async def reload(self, specs: list[Spec]) -> None:
        """Move the adopted groups to the new code. If that fails, the old workers go on."""
        tree = self._tree
        # `release` has already run, before the exec.
        groups = [spec for spec in specs if spec.kind is not RELEASE]
        with self._runtime.collecting_cut_offs() as self.losses:
            async with tree.reloading():
                try:
                    if self.old_workers:
                        await self.old_workers.make_way([spec.settings for spec in groups])
                    await deploys.move_to(tree, lambda: groups, is_a_restart=True)
                except AprocError as error:
                    self.failure = error
        tree.expects_groups, self.is_under_way = True, False

    def after_a_reload(self) -> None:
        """The workers from before an upgrade serve until some reload has started the new ones."""
        if self.old_workers and self._tree.groups:
            self.old_workers.dismiss_all()

    # Before the exec.

    async def restart(self, why: str) -> None:
        """Requests that overlap share one restart."""
        if not self._task or self._task.done():
            self._task = self._tree.begin(self._prepare(why))
        await self._tree.operate(shielded(self._task))

    async def _prepare(self, why: str) -> None:
        try:
            await self._check_and_freeze(why)
        except AprocError as error:
            if not isinstance(error, Restarting):
                text = f"the restart was refused: {error.message}"
                self._runtime.events.emit("deploy_refused", "", text, lasts=True)
            raise
        self._make_way()

    async def _check_and_freeze(self, why: str) -> None:
        async with self._tree.reloading():
            if self.old_workers and not self._tree.groups:
                raise AprocError("the upgrade has not started its groups yet; use `aproc reload`")
            await deploys.run_release(self._tree, self._read())
            protocol = await self._check()
            log.info("restarting: %s", why)
            # The next master would not know of the workers from before an upgrade, so they must end
            # first.
            if self.old_workers:
                await self.old_workers.await_end()
            await self._reporter.finish_notifying()
            if protocol == PROTOCOL:
                handover.freeze(self._tree)
            else:
                old_side = upgrade.OldMasterSide(self._tree)
                await old_side.prepare(self._check)
                self._old_master_side = old_side

    def _read(self) -> list[Spec]:
        return self._launch.specs(*self._launch.reread(True), self._runtime.listeners)

    async def _check(self) -> int:
        """Raises what would keep the next master from starting. Returns its protocol."""
        settings, groups = self._launch.reread(True)
        protocol = await try_successor(self._launch.launcher)
        addresses = [address for group in groups for address in group.bind]
        if settings.metrics and port_of(settings.metrics) != self.metrics_port:
            addresses.append(settings.metrics)
        self._runtime.listeners.try_out(addresses)
        return protocol

    def hand_over(self) -> object:
        """What the next master finds as `Launch.handed`. The loop must not run again."""
        if self._old_master_side:
            return self._old_master_side.old_groups()
        descriptors: list[int] = []

        def keep(fd: int) -> int:
            os.set_inheritable(fd, True)
            descriptors.append(fd)
            return fd

        tree: Any = channel.to_data(handover.record(self._tree), keep)
        return {
            "tree": tree,
            "descriptors": descriptors,
            "foreign_children": list(self.foreign_children),
        }

    def restart_if_upgraded(self) -> None:
        """Restart, if a failure may be due to an upgrade of aproc on disk.

        This master cannot start a template of another protocol, but its successor can.
        """

        async def restart() -> None:
            try:
                await self.restart("aproc itself has been upgraded")
            except AprocError as error:
                log.error("aproc has been upgraded, but cannot restart: %s", error.message)

        if monotonic() >= self._look_for_upgrade_at and is_upgraded():
            self._look_for_upgrade_at = monotonic() + _UPGRADE_PAUSE
            self._runtime.launch(restart())
