"""Bringing some groups of a tree to new specs: all of them, or none."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from aproc._config.settings import GroupSettings
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.core.tasks import together
from aproc._master.deploy.rollout import explained, start_first_groups
from aproc._master.groups.batch import Batch, Cron
from aproc._master.groups.group import BaseGroup, Totals, Wanted
from aproc._master.groups.service import Service
from aproc._master.process.generation import Generation
from aproc._master.process.trial import run_trial
from aproc._text import plural
from aproc._wire.messages import Depth
from aproc.errors import AprocError

if TYPE_CHECKING:
    from aproc._master.groups.tree import Tree


class Changeover:
    """One attempt. A group stays and is rolled if it can be, and otherwise a new one is made.

    The caller will remove the `outgoing` groups if it succeeds.
    """

    def __init__(self, tree: "Tree", specs: list[Spec], outgoing: Iterable[BaseGroup]) -> None:
        self._tree = tree
        self._outgoing = list(outgoing)
        self._generations: dict[str, Generation] = {}
        self._groups: dict[str, BaseGroup] = {}
        self._new: set[BaseGroup] = set()
        self._displaced: list[BaseGroup] = []  # stopped to make way
        self._harmless = start_first_groups([spec.settings for spec in specs])
        self._up = {spec.settings.name: asyncio.Event() for spec in specs}
        for spec in specs:
            self._plan(spec)

    def _plan(self, spec: Spec) -> None:
        tree, name = self._tree, spec.settings.name
        old = tree.groups.get(name)
        made = Generation(tree.runtime, spec, old.generation.number + 1 if old else 1)
        self._generations[name] = made
        live = old if old and not old.finished.is_set() else None
        if live and type(live) is _sort_of(spec):
            self._groups[name] = live
            return
        group = self._groups[name] = _sort_of(spec)(made, tree.totals[name])
        self._new.add(group)
        if live:
            group.inherit(live.legacy())

    async def carry_out(self) -> None:
        """The caller holds the lock."""
        tree, generations = self._tree, self._generations.values()
        tree.incoming |= self._new
        try:
            for generation in generations:
                generation.listen()
            await together(map(_load, generations))
            await together(explained(each, self._bring_up) for each in generations)
        except BaseException:
            await self._abandon()
            raise
        finally:
            tree.incoming -= self._new
        self._commit()

    async def _bring_up(self, name: str) -> None:
        group, old = self._groups[name], self._tree.groups.get(name)
        settings = self._generations[name].settings
        rivals = [old] if old else former_selves(settings, self._outgoing)
        trials = self._harmless if rivals and is_stop_first(settings) else ()
        for other in self._up.keys() & {*settings.after, *trials}:
            await self._up[other].wait()
        if group not in self._new:
            await group.roll(self._generations[name])
        elif group.is_wanted:
            is_a_successor = any(
                r.is_wanted and r.ready and not r.finished.is_set() for r in rivals
            )
            for rival in rivals:
                if is_stop_first(rival.settings) or is_stop_first(settings):
                    self._displaced += [rival] * rival.is_wanted
                    rival.stop(Wanted.STOPPED, "reload", patient=True)
                    await rival.close()
            await group.start()
            if is_a_successor:
                await group.prove()
            if type(group) is not Batch:
                log.info("%s", _summary(group))
        self._up[name].set()

    def _commit(self) -> None:
        tree = self._tree
        for name, group in self._groups.items():
            if group in self._new:
                if old := tree.groups.get(name):
                    tree.remove(old, "reload", patient=True)
                tree.groups[name] = group
            elif group.wanted is Wanted.GONE:
                self._generations[name].retire()
            else:
                group.commit(self._generations[name])

    async def _abandon(self) -> None:
        tree, new = self._tree, self._new
        is_a_deploy = tree.state == "reloading"  # which cuts no job short
        closing = [tree.remove(group, "the start failed", is_a_deploy) for group in new]
        # But a long job is not waited for, unless the old workers cannot come back beside it.
        is_bounded = is_a_deploy and not any(is_stop_first(group.settings) for group in new)
        patience = max((group.settings.grace for group in new), default=0) if is_bounded else None
        try:
            if not tree.runtime.stopping:
                await together(group.roll_back() for group in set(self._groups.values()) - new)
                if closing:
                    await asyncio.wait(closing, timeout=patience)
        finally:
            for generation in self._generations.values():
                generation.retire()
        for old in () if tree.runtime.stopping else self._displaced:
            with suppress(AprocError):
                await old.start()


async def try_out(
    runtime: Runtime, specs: list[Spec], examine: Callable[[Generation], Coroutine[Any, Any, None]]
) -> None:
    """Load every group, `examine` it, and start nothing. Raises what a start would."""
    generations = [Generation(runtime, spec, 1) for spec in specs]
    try:
        for generation in generations:
            _sort_of(generation.spec)(generation, Totals())
        await together(generation.load() for generation in generations)
        for generation in generations:  # in turn, since two imports may want the same port or lock
            await examine(generation)
    finally:
        for generation in generations:
            generation.retire()


async def try_ahead(generation: Generation) -> None:
    """Most code is proved by new workers that start beside the old ones. This tries the rest."""
    settings = generation.settings
    is_unproved = (
        settings.cron or is_stop_first(settings) or not settings.count or settings.backlog_probe
    )
    if is_unproved and settings.targets and generation.preload != "app":
        doubt, _ = await run_trial(generation, Depth.COMPILE)
        if doubt:
            log.warning("%s is not fully checked: %s", settings.name, doubt)


def former_selves(new: GroupSettings, outgoing: Iterable[BaseGroup]) -> list[BaseGroup]:
    """Those that a new stop-first group may have been renamed from, and so must not run beside."""
    live = [old for old in outgoing if not old.finished.is_set()]
    return [old for old in live if is_stop_first(new) and is_stop_first(old.settings)]


async def _load(generation: Generation) -> None:
    await generation.load()
    if not generation.spec.kind.foreground:
        await try_ahead(generation)


def _sort_of(spec: Spec) -> type[BaseGroup]:
    return Cron if spec.settings.cron else Batch if spec.kind.batch else Service


def _summary(group: BaseGroup) -> str:
    status = group.status()
    if group.settings.cron:
        return f"{group.name} is scheduled: {group.settings.cron}"
    if status.standby:
        return f"{group.name} is loaded, and will run when its guard is free"
    where = f" on {', '.join(status.addresses)}" if status.addresses else ""
    return f"{group.name} is up with {plural(status.count, 'worker')}{where}"
