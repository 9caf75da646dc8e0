"""Passing a running tree from a master to the one that it execs, with no pause in its work.

The estate is a list of legacies, one for each group. docs/reference.md has its format.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count, product
from time import monotonic

from aproc._config.settings import GroupSettings
from aproc._master.core import rules
from aproc._master.core.elders import ElderLink, Elders
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import Spec, log
from aproc._master.core.tasks import together
from aproc._master.deploy.changeover import former_selves
from aproc._master.deploy.rollout import see_off, start_first_groups
from aproc._master.deploy.singles import supplant
from aproc._master.groups.group import BaseGroup, Legacy, Wanted
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import port_of
from aproc._master.process.template import Template
from aproc._wire import board, messages
from aproc.errors import AprocError

_STALE = 2.0  # seconds


class Testament:
    """The old master's side."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._runtime = tree.runtime

    async def prepare(self, vet: Callable[[], Awaitable[None]]) -> None:
        """End what cannot do without a master, and let go of the rest.

        If that takes long, what is on disk may have changed, and `vet` may still refuse.
        """
        tree, runtime, began = self._tree, self._runtime, monotonic()
        await self._pause([g for g in tree.groups.values() if g.settings.lock and g.settings.cron])
        async with runtime.lock.writer:
            await self._pause([group for group in tree.groups.values() if group.settings.lock])
            await self._drain_orphans()
            if monotonic() - began > _STALE:
                await self._vet_or_resume(vet)
            runtime.frozen = True
            for group in tree.all_groups():
                if isinstance(group, Elders):
                    group.bequeath()
            await together(self._let_go(each) for each in list(runtime.templates) if each.workers)
            await self._drain_orphans()

    async def _vet_or_resume(self, vet: Callable[[], Awaitable[None]]) -> None:
        try:
            await vet()
        except AprocError:
            for group in [group for group in self._tree.groups.values() if group.resumes]:
                group.resumes = False
                with suppress(AprocError):  # it goes on trying
                    await group.start()
            raise

    async def _pause(self, groups: list[BaseGroup]) -> None:
        """Nobody would renew their leases."""
        for group in groups:
            if group.is_wanted:
                group.resumes = True
                group.stop(Wanted.STOPPED, "restart", patient=True)
        await together(group.close() for group in groups)

    async def _drain_orphans(self) -> None:
        """With no template to hold their lifelines, they would die at the exec."""
        orphans = [worker for worker in self._runtime.workers if not worker.template.alive]
        for worker in orphans:
            worker.drain("restart", patient=True)
        for worker in orphans:
            await worker.gone.wait()

    async def _let_go(self, template: Template) -> None:
        workers = list(template.workers.values())
        with suppress(AprocError):  # then it is dead, and they are orphans
            await template.ask(workers[0].generation, messages.Bequeath())
        for worker in workers:
            for pipe in worker.pipes:  # or a line that we read at the last moment would be lost
                pipe.close()
            worker.health.note_blocking()
            worker.health.note_a_programs_work()
            worker.send(messages.Bequeath())
            if worker.life.drained:
                worker.row[board.DISMISSED] = board.TOP

    def estate(self) -> list[Legacy]:
        """At the last moment: the loop must not turn again."""
        estate = []
        for group in self._tree.all_groups():
            legacy = group.legacy().copy()
            legacy["gone"] = self._tree.groups.get(group.name) is not group
            legacy["totals"] = group.totals.read()
            legacy["last_outcome"] = group.totals.last_outcome
            legacy["workers"] = group.members()
            estate.append(legacy)
        return estate


def inherit(tree: Tree, estate: list[Legacy]) -> None:
    """The new master's side: take in the old workers."""
    fds = {member["line"] for legacy in estate for member in legacy["workers"]}
    lines = {fd: ElderLink(fd) for fd in fds}
    for legacy in estate:
        totals = tree.totals[legacy["settings"]["name"]]
        totals.past |= legacy["totals"]
        totals.last_outcome = legacy["last_outcome"]
        elders = Elders(tree.runtime, legacy, lines, totals)
        if legacy["gone"]:
            tree.remove(elders, "restart", patient=True)
        else:
            tree.groups[elders.name] = elders
            elders.generation.listen()


async def succeed(tree: Tree, specs: list[Spec]) -> list[AprocError]:
    """Start each group in place of its elders. Returns why some could not be.

    Unlike a reload this is not all or nothing, since no group could be taken back to the old code.
    """
    failures: dict[str, AprocError] = {}
    kept = {spec.settings.name for spec in specs if tree.is_kept(spec.settings.name, specs)}
    harmless = start_first_groups([s.settings for s in specs if s.settings.name not in kept])
    settled = {spec.settings.name: asyncio.Event() for spec in specs}
    outgoing = [group for name, group in tree.groups.items() if name not in settled]
    # A new group that fails is tried again when one of these falls short.
    unclaimed = outgoing.copy()

    async def replace(spec: Spec) -> None:
        name = spec.settings.name
        old = tree.groups.get(name)
        must_stop = old and old.ready and is_stop_first(spec.settings) and name not in kept
        displaces = must_stop if old else former_selves(spec.settings, outgoing)
        trials = harmless if displaces else set()
        for other in (*spec.settings.after, *trials):
            await settled[other].wait()
        try:
            if trials.isdisjoint(failures) and not tree.is_kept(name, specs):
                await tree.apply([spec], outgoing)
        except AprocError as error:
            failures[name] = error
        alike = [group for group in unclaimed if _job(group.settings) == _job(spec.settings)]
        forebears = [*alike, *former_selves(spec.settings, unclaimed), *unclaimed, None]
        if isinstance(elders := tree.groups.get(name) or forebears[0], Elders):
            unclaimed[:] = [group for group in unclaimed if group is not elders]
            elders.heir = spec
            tree.runtime.launch(_stand_by(tree, elders))
        settled[name].set()

    async with tree.reloading():
        for group in (before := list(tree.groups.values())):
            if any(_is_in_the_way(group.settings, spec.settings) for spec in specs):
                group.stop(Wanted.STOPPED, "restart", patient=True)
                await group.close()
                group.generation.retire()
        await together(map(replace, specs))
        for name in filter(tree.groups.__contains__, settled):  # back into the order of the file
            tree.groups[name] = tree.groups.pop(name)
        for group in () if failures else outgoing:  # the one that failed may have been renamed
            tree.remove(group, "restart", patient=True)
        for elders in [each for each in tree.groups.values() if isinstance(each, Elders)]:
            elders.take_output()
        await see_off(group.finished for group in before if group.wanted is Wanted.GONE)
    return list(failures.values())


def _job(settings: GroupSettings) -> object:
    return settings.run, settings.command


def _is_in_the_way(old: GroupSettings, new: GroupSettings) -> bool:
    """Whether the old workers hold a port that is now to be bound in another way."""
    return any(
        port_of(ours) == port_of(theirs) and (ours, old.reuse_port) != (theirs, new.reuse_port)
        for ours, theirs in product(old.bind, new.bind)
        if not ours.startswith(("unix:", "systemd"))
    )


async def _stand_by(tree: Tree, elders: Elders) -> None:
    """Nothing respawns an elder, so once one is lost the group is started after all."""
    await elders.short.wait()
    for failures in count(2):
        await asyncio.sleep(
            rules.backoff(failures, elders.heir.settings.max_backoff, random.random())
        )
        async with tree.runtime.lock.reader, tree.turns[elders.name]:
            if tree.groups.get(elders.name) is not elders:
                return
            try:
                await supplant(tree, elders)
            except AprocError as error:
                log.error("%s%s", error.message, tree.runtime.unseen(error.trace))
