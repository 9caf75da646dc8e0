"""Passing a running tree through the exec of `aproc restart`, so that no supervision is lost.

The templates and workers are told nothing. Their descriptors stay open through the exec, and what
they say meanwhile waits in those. The new master builds the same objects from a `TreeRecord`, and
then moves them to the new code with an ordinary reload.
"""

import asyncio
import itertools

from aproc._master.core.records import TreeRecord, WorkerRecord
from aproc._master.core.runtime import Mode
from aproc._master.deploy.changeover import make_group
from aproc._master.groups.group import BaseGroup, Wanted
from aproc._master.groups.tree import Tree
from aproc._master.process.generation import Generation
from aproc._master.process.template import Template
from aproc._master.process.worker import Owner, Worker

_LOOK_AGAIN = 0.005


def freeze(tree: Tree) -> None:
    """Start nothing more. The caller has the lock, so no deploy is under way."""
    tree.runtime.mode = Mode.HANDING_OVER
    for group in tree.all_groups():
        group.generation.stop_replacing_template()


async def settle(tree: Tree) -> None:
    """Return at a moment when `record` can be called, or when a stop has overtaken the restart."""
    runtime, output = tree.runtime, tree.runtime.output

    def is_settled() -> bool:
        parts: list[Worker | Template | BaseGroup] = [
            *runtime.live(Worker),
            *runtime.live(Template),
        ]
        return all(part.is_settled for part in (*parts, *tree.all_groups()))

    while not runtime.stopping:
        output.is_held = is_settled()
        if output.is_held:
            await output.flush()
            if is_settled():
                return
        await asyncio.sleep(_LOOK_AGAIN)


def record(tree: Tree) -> TreeRecord:
    """The loop must not run again between this and the exec."""
    runtime = tree.runtime
    workers = runtime.live(Worker)
    groups = [each for each in tree.all_groups() if each.wanted is not Wanted.GONE or each.workers]
    generations = {each.generation for each in workers} | {each.generation for each in groups}
    templates = {each.template for each in workers}
    templates |= {each.template for each in generations if each.template}
    return TreeRecord(
        next_id=next(runtime.serials),
        templates=[template.hand_over() for template in templates],
        generations=[generation.hand_over() for generation in generations],
        groups=[group.hand_over() for group in groups],
        helpers=[worker.hand_over() for worker in workers if worker.kind.helper],
        output=runtime.output.recent.hand_over(),
    )


def adopt(tree: Tree, handed: TreeRecord) -> None:
    """Rebuild the tree in the new master. Its loop must not have reaped any child yet."""
    runtime = tree.runtime
    runtime.serials = itertools.count(handed.next_id)
    runtime.output.recent.adopt(handed.output)
    templates = {each.pid: Template.adopt(runtime, each) for each in handed.templates}
    generations = {
        each.id: Generation.adopt(runtime, each, templates) for each in handed.generations
    }

    def adopt_worker(worker: WorkerRecord, owner: Owner) -> Worker:
        return Worker.adopt(
            worker, generations[worker.generation], templates[worker.template], owner
        )

    # Nothing may be forked until every row that is in use on a board is known.
    runtime.mode = Mode.HANDING_OVER
    # Helpers are ended. A group that needs one starts another.
    for helper in handed.helpers:
        adopt_worker(helper, lambda *_: None).drain("restart")
    for each in handed.groups:
        generation = generations[each.generation]
        group = make_group(generation, tree.totals[generation.settings.name])
        group.adopt(each, adopt_worker)
        if group.wanted is Wanted.GONE:
            tree.remove(group, "reload", patient=True)
        else:
            tree.groups[group.name] = group
    runtime.mode = Mode.RUNNING
    tree.expects_groups = True
    for group in tree.groups.values():
        group.generation.listen()
        group.generation.replace_template()
        group.fill()
