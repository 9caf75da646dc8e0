"""Stopping and starting some groups of a tree, while the others and the master go on."""

from collections.abc import Sequence

from aproc._config.settings import GroupSettings
from aproc._master.core.rules import in_waves
from aproc._master.core.tasks import together
from aproc._master.deploy.changeover import possible_old_names
from aproc._master.groups.service import Service
from aproc._master.groups.tree import Tree
from aproc._text import cut_off
from aproc.errors import AprocError, SettingsError


def _in_order(tree: Tree, names: list[str]) -> list[list[GroupSettings]]:
    return in_waves([tree.find(name).settings for name in dict.fromkeys(names)])


async def stop_groups(tree: Tree, names: list[str], force: bool = False) -> None:
    """Stop groups, which keep their code and their listeners. Raises if work was cut off."""
    found = [tree.find(name) for name in names if name not in tree.before_upgrade]
    running = {group for group in found if group.state != "stopped"}
    # A forced stop kills before it takes any lock, since a reload or a stop may hold those.
    if force:
        for group in running:
            group.pause()
            group.kill("the stop was forced by `aproc stop --force`")

    async def stop(name: str) -> None:
        async with tree.group_locks[name]:
            if (group := tree.find(name)).is_wanted:
                running.add(group)
            group.pause()
            await group.close()

    async with tree.runtime.locked():
        for wave in reversed(_in_order(tree, names)):
            await together(stop(group.name) for group in wave)
    raise_for_losses([loss for group in running for loss in group.losses])


def raise_for_losses(losses: list[str], done: str = "stopped") -> None:
    if losses:
        error = AprocError(cut_off(done, losses))
        error.is_done = True
        raise error


async def start_groups(tree: Tree, names: list[str]) -> None:
    async def start(name: str) -> None:
        async with tree.group_locks[name]:
            if (group := tree.find(name)).is_wanted and not group.finished.is_set():
                if isinstance(group, Service):
                    group.reopen()
                return
            group.pause()  # this clears the slots of a group that is done
            await group.start()
            tree.runtime.events.emit("started", name, f"{name} was started")

    async with tree.runtime.locked():
        for wave in _in_order(tree, names):
            await together(start(group.name) for group in wave)


def refuse_doubles(tree: Tree, in_file: list[GroupSettings], names: Sequence[str]) -> None:
    """A reload of some groups removes no other, so it cannot carry a renaming out."""
    known = {group.name for group in in_file}
    left = [group for name, group in tree.groups.items() if name not in known and group.is_wanted]
    for new in in_file:
        if new.name in names and new.name not in tree.groups:
            for old in possible_old_names(new, left):
                raise SettingsError(
                    f"{new.name} may be {old.name} renamed, and would run beside it;"
                    f" reload all groups, or first stop {old.name}"
                )
