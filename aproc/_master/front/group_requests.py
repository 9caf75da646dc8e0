"""The requests that concern groups and workers, and leave the master itself as it is."""

import asyncio
from collections.abc import Awaitable, Callable

from aproc._config import values
from aproc._config.settings import GroupSettings
from aproc._master.deploy import single_groups
from aproc._master.groups.group import BaseGroup
from aproc._master.groups.tree import Tree
from aproc._master.process.worker import Worker
from aproc._wire import requests
from aproc._wire.channel import Message


async def _scale(tree: Tree, name: str | None, count: Callable[[int], int]) -> BaseGroup:
    with tree.runtime.collecting_cut_offs() as losses:
        group = await tree.scale(name, count)
    single_groups.raise_for_losses(losses, "scaled")
    return group


async def _trigger(tree: Tree, name: str) -> Awaitable[str]:
    """The lock makes it wait for a deploy, so that the run has the new code."""
    async with tree.runtime.locked():
        return tree.find(name).trigger()


async def answer(tree: Tree, request: Message) -> object:
    match request:
        case requests.Scale(count, name):
            wanted = GroupSettings.parse({"count": count}, str)["count"]
            return (await _scale(tree, name, lambda _: wanted)).name
        case requests.Step(change, name):
            group = await _scale(tree, name, lambda now: values.stepped(now, change))
            return group.name, group.status().count
        case requests.Single(requests.Verb.STOP, names, force):
            await tree.operate(single_groups.stop_groups(tree, names, force))
            return None
        case requests.Single(requests.Verb.START, names):
            await tree.operate(single_groups.start_groups(tree, names))
            return None
        case requests.Trigger(name):
            return await (await tree.operate(_trigger(tree, name)))
        case requests.Logs(name, lines, cursor):
            name = name if cursor or name is None else tree.find(name).name
            return tree.runtime.output.recent.since(cursor, name, lines)
    workers = sorted(tree.runtime.live(Worker), key=lambda each: (each.settings.name, each.index))
    if isinstance(request, requests.Dump) and request.groups:
        chosen = {tree.find(name).name for name in request.groups}
        workers = [worker for worker in workers if worker.settings.name in chosen]
    stacks = await asyncio.gather(*(worker.stacks() for worker in workers))
    return [(str(worker), text) for worker, text in zip(workers, stacks, strict=True)]
