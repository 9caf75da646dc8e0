"""Bringing some groups of a tree to new specs: all of them, or none."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.core.tasks import together
from aproc._master.deploy import rollout
from aproc._master.deploy.probation import await_first_workers
from aproc._master.deploy.recycling import Recycler
from aproc._master.deploy.rollout import explaining_failure, start_first_groups
from aproc._master.groups.batch import Batch, Cron
from aproc._master.groups.group import BaseGroup, Totals, Wanted
from aproc._master.groups.service import Service
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import clash
from aproc._master.process.generation import Generation
from aproc._master.process.trial import run_trial
from aproc._text import plural
from aproc._wire.messages import Depth
from aproc.errors import AprocError


class Changeover:
    """One attempt at a start or a reload.

    A group that can stay has its workers replaced. If it cannot, as when a service becomes a cron
    group, a new group is made beside it.

    The caller will remove the `outgoing` groups if it succeeds. Only a restart `may_move_ports`,
    since a port refuses connections while it is bound anew.
    """

    def __init__(
        self, tree: Tree, specs: list[Spec], outgoing: Iterable[BaseGroup], may_move_ports: bool
    ) -> None:
        self._tree = tree
        self._outgoing = list(outgoing)
        self._generations: dict[str, Generation] = {}
        self._groups: dict[str, BaseGroup] = {}
        self._new: set[BaseGroup] = set()
        # old groups that were stopped to make way for new ones
        self._displaced: list[BaseGroup] = []
        # Old groups that hold a port which a new group is to bind in another way.
        self._in_the_way = [
            group
            for group in tree.groups.values()
            if may_move_ports and any(clash(group.settings, spec.settings) for spec in specs)
        ]
        self._start_first = start_first_groups([spec.settings for spec in specs])
        self._up = {spec.settings.name: asyncio.Event() for spec in specs}
        for spec in specs:
            self._plan(spec)

    def _plan(self, spec: Spec) -> None:
        tree, name = self._tree, spec.settings.name
        old = tree.groups.get(name)
        before = old.carried_state() if old else tree.before_upgrade.get(name)
        made = Generation(tree.runtime, spec, before.generation + 1 if before else 1)
        self._generations[name] = made
        has_finished = old and old.finished.is_set()
        if old and not has_finished and type(old) is sort_of(spec) and old not in self._in_the_way:
            self._groups[name] = old
            return
        group = self._groups[name] = make_group(made, tree.totals[name])
        self._new.add(group)
        if before and not has_finished:
            group.carry_on_from(before)
        elif not spec.starts_by_itself:
            group.wanted = Wanted.STOPPED

    async def carry_out(self) -> None:
        """Bring every group up, or undo all of it and raise. The caller holds the tree's lock."""
        tree, generations = self._tree, self._generations.values()
        tree.incoming |= self._new
        try:
            for group in self._in_the_way:
                await self._displace(group)
                group.generation.stop_listening()
            for generation in generations:
                generation.listen()
            await together(map(self._load, generations))
            await together(explaining_failure(each, self._bring_up) for each in generations)
        except BaseException:
            await self._abandon()
            raise
        finally:
            tree.incoming -= self._new
        self._commit()

    async def _load(self, generation: Generation) -> None:
        await generation.load()
        if generation.spec.kind.foreground:
            return
        group = self._groups[generation.settings.name]
        is_idle = False
        if isinstance(group, Service) and group not in self._new:
            is_idle = not group.is_wanted or not group.count_for(generation)
        await try_ahead(generation, is_idle)

    async def _bring_up(self, name: str) -> None:
        group, old = self._groups[name], self._tree.groups.get(name)
        generation = self._generations[name]
        settings = generation.settings
        competitors = [old] if old else possible_old_names(settings, self._outgoing)
        go_first = self._start_first if competitors and is_stop_first(settings) else ()
        for other in self._up.keys() & {*settings.after, *go_first}:
            await self._up[other].wait()
        if group not in self._new:
            await group.prepare(generation)
            if isinstance(group, Service):
                await rollout.roll(group, generation)
        elif group.is_wanted:
            await self._start(group, competitors)
        self._up[name].set()

    async def _start(self, group: BaseGroup, competitors: list[BaseGroup]) -> None:
        were_serving = [
            each for each in competitors if each.is_wanted and not each.finished.is_set()
        ]
        is_a_successor = any(each.ready for each in were_serving)
        is_a_successor |= group.name in self._tree.before_upgrade
        for competitor in competitors:
            if is_stop_first(competitor.settings) or is_stop_first(group.settings):
                await self._displace(competitor)
        await group.start()
        if is_a_successor and isinstance(group, Service):
            await await_first_workers(group.slots, group.generation)
        if type(group) is not Batch:
            log.info("%s", summary := _summary(group))
            self._tree.runtime.events.emit("started", group.name, summary)

    async def _displace(self, group: BaseGroup) -> None:
        if group.is_wanted:
            self._displaced.append(group)
        group.stop(Wanted.STOPPED, "reload", patient=True)
        await group.close()

    def _commit(self) -> None:
        tree = self._tree
        for name, group in self._groups.items():
            tree.before_upgrade.pop(name, None)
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
        is_a_deploy = tree.state == "reloading"  # to undo a deploy cuts no job short
        closing = [tree.remove(group, "the start failed", is_a_deploy) for group in new]
        # A new worker may have begun a long job. We wait for that only if the old workers cannot
        # come back while it runs.
        is_exclusive = self._in_the_way or any(is_stop_first(group.settings) for group in new)
        grace = max((group.settings.grace for group in new), default=0)
        rolled = [each for each in self._groups.values() if each not in new]
        try:
            if not tree.runtime.stopping:
                await together(rollout.roll_back(e) for e in rolled if isinstance(e, Service))
                if closing:
                    is_bounded = is_a_deploy and not is_exclusive
                    await asyncio.wait(closing, timeout=grace if is_bounded else None)
        finally:
            for generation in self._generations.values():
                generation.retire()
        if not tree.runtime.stopping:
            await self._bring_back()

    async def _bring_back(self) -> None:
        for old in self._in_the_way:
            with _logged(old):
                old.generation.stop_listening()
                old.generation.listen()
        for old in self._displaced:
            with _logged(old):
                await old.start()


@contextmanager
def _logged(group: BaseGroup) -> Iterator[None]:
    try:
        yield
    except AprocError as error:
        log.error("cannot bring %s back as it was: %s", group.name, error.message)


async def try_out(
    runtime: Runtime, specs: list[Spec], examine: Callable[[Generation], Coroutine[Any, Any, None]]
) -> None:
    """Load every group, `examine` it, and start nothing. Raises what a start would."""
    generations = [Generation(runtime, spec, 1) for spec in specs]
    try:
        for generation in generations:
            make_group(generation, Totals())
        await together(generation.load() for generation in generations)
        # One at a time, since two imports may want the same port or lock.
        for generation in generations:
            await examine(generation)
    finally:
        for generation in generations:
            generation.retire()


async def try_ahead(generation: Generation, is_idle: bool = False) -> None:
    """Compile the code that no new worker will run before the old ones have gone.

    Most code is tested by new workers that start beside the old ones. That does not hold for a cron
    group, a stop-first group, a probe, or a group that `is_idle`, being stopped or scaled to zero.
    """
    settings = generation.settings
    is_idle = is_idle or not settings.count
    is_unproved = settings.cron or is_stop_first(settings) or is_idle or settings.backlog_probe
    if is_unproved and settings.targets and generation.preload != "app":
        doubt, _ = await run_trial(generation, Depth.COMPILE)
        if doubt:
            log.warning("%s is not fully checked: %s", settings.name, doubt)


def possible_old_names(new: GroupSettings, outgoing: Iterable[BaseGroup]) -> list[BaseGroup]:
    """The old groups that a new stop-first group may be a renaming of, and must not run beside."""
    live = [old for old in outgoing if not old.finished.is_set()]
    return [old for old in live if is_stop_first(new) and is_stop_first(old.settings)]


def sort_of(spec: Spec) -> type[BaseGroup]:
    return Cron if spec.settings.cron else Batch if spec.kind.batch else Service


def make_group(generation: Generation, totals: Totals) -> BaseGroup:
    group = sort_of(generation.spec)(generation, totals)
    if isinstance(group, Service):
        group.on_retiring = Recycler(group).add
    return group


def _summary(group: BaseGroup) -> str:
    status = group.status()
    if group.settings.cron:
        return f"{group.name} is scheduled: {group.settings.cron}"
    if status.standby:
        return f"{group.name} is loaded, and will run when its guard is free"
    where = f" on {', '.join(status.addresses)}" if status.addresses else ""
    return f"{group.name} is up with {plural(status.count, 'worker')}{where}"
