"""Stopping and starting some groups of a tree, while the others and the master go on."""

from aproc._master.core.group import BaseGroup
from aproc._master.core.tasks import together
from aproc._master.core.tree import Tree
from aproc.errors import AprocError


def _in_order(tree: Tree, names: list[str]) -> list[list[BaseGroup]]:
    """In waves, each of which is `after` only earlier ones."""
    left, waves = list(map(tree.find, dict.fromkeys(names))), []
    while left:
        waiting = {group.name for group in left}
        waves.append([group for group in left if waiting.isdisjoint(group.settings.after)] or left)
        left = [group for group in left if group not in waves[-1]]
    return waves


async def stop_groups(tree: Tree, names: list[str], force: bool = False) -> None:
    """They keep their code and their listeners. Raises if work had to be cut off."""
    running = {group for group in map(tree.find, names) if group.state != "stopped"}
    for group in running if force else ():  # at once, since another stop may hold the lock
        group.pause()
        group.kill("the stop was forced by `aproc stop --force`")
    async with tree.runtime.lock.writer:
        for wave in reversed(_in_order(tree, names)):
            running.update(group for group in wave if group.is_wanted)
            for group in wave:
                group.pause()
            await together(group.close() for group in wave)
    own_up([loss for group in running for loss in group.losses])


def own_up(losses: list[str], done: str = "stopped") -> None:
    if losses:
        raise AprocError("\n  ".join([f"{done}, but work was cut off:", *losses]))


async def start_groups(tree: Tree, names: list[str]) -> None:
    async with tree.runtime.lock.writer:
        for wave in _in_order(tree, names):
            stopped = [g for g in wave if not g.is_wanted or g.finished.is_set()]
            for group in stopped:
                group.pause()  # one that is done has slots to clear
            await together(group.start() for group in stopped)
