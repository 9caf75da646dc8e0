"""Replacing the workers of a service, for a reload or for recycling.

Normally a worker is drained only after its successor has proved itself. In a stop-first group the
old worker ends first, so that no two ever have the same index. If the successor then fails, the
slot goes back to the old code.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from time import monotonic

from aproc._config.settings import GroupSettings
from aproc._master.core import rules
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import log
from aproc._master.core.tasks import together, wait_briefly
from aproc._master.deploy.probation import Probation, await_probation, probation_of, unproven
from aproc._master.groups.service import Service
from aproc._master.groups.slot import Slot
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Worker
from aproc.errors import AprocError, StartError


def start_first_groups(groups: list[GroupSettings]) -> set[str]:
    """The groups that can try the new code before any old worker has to stop.

    The other groups wait for these. So a bad deploy is usually found before it has stopped a
    program, whose old code cannot be started again.
    """
    stop_first = {group.name for group in groups if is_stop_first(group)}
    return {group.name for group in groups} - rules.with_dependants(stop_first, groups)


async def explaining_failure(
    generation: Generation, bring_up: Callable[[str], Awaitable[None]]
) -> None:
    """Bring a group up, and explain a program's failure, since that has no traceback."""
    settings = generation.settings
    try:
        await bring_up(settings.name)
    except StartError as error:
        if not settings.command:
            raise
        message = error.message
        if is_stop_first(settings) and generation.number > 1:
            message += "; the old one was stopped first, and can only start from the code on disk"
        raise StartError(message, generation.runtime.as_trace(generation.last_lines)) from None


async def roll(group: Service, generation: Generation) -> None:
    """Move a service to a generation, or raise StartError. `commit` or `roll_back` must follow."""
    if group.is_wanted:
        count = group.count_for(generation)
        for slot in group.extend(count):
            slot.hold()
        await _move(group, group.slots[:count], generation, "reload")


async def roll_back(group: Service) -> None:
    if not group.is_wanted:
        return
    reason, old = "the reload failed", group.generation
    group.close_slots_from(group.count, reason)
    try:
        await _move(
            group, [slot for slot in group.slots if slot.generation is not old], old, reason
        )
    except StartError as error:
        log.error("cannot bring the old code back, so the new workers stay: %s", error.message)
    group.settle_on(old, group.count, reason)
    await await_exits([each.gone for each in group.workers if each.generation is not old])


async def replace_one(group: Service, slot: Slot, reason: str) -> None:
    """Replace a slot's worker with one of the same generation, or raise StartError.

    In a stop-first group this only begins the drain. The slot refills itself once that is over.
    """
    if not is_stop_first(slot.generation.settings):
        await _start_first(group, [slot], slot.generation, reason, Probation(0))
    elif slot.worker:
        slot.worker.drain(reason, patient=True)


async def _move(group: Service, slots: list[Slot], generation: Generation, reason: str) -> None:
    """Put these slots on a generation, a few at a time. Raises StartError at the first failure."""
    slots = [slot for slot in slots if not slot.is_done]
    sides = [generation.settings, *(slot.generation.settings for slot in slots)]
    stop_first = any(map(is_stop_first, sides))
    if generation.settings.singleton:  # the workers from before it was one must all go first
        group.close_slots_from(1, reason)
    width = 1 if stop_first else generation.settings.surge or len(slots) or 1
    if group.workers_with_another_count(generation):
        group.close_slots_from(group.count_for(generation), reason)
        width = len(slots) or 1
    replace = _stop_first if stop_first else _start_first
    new: list[Worker] = []
    leaving: list[Worker] = []
    for start in range(0, len(slots), width):
        for worker in leaving:  # a draining worker still counts towards `surge`
            await worker.gone.wait()
        batch = slots[start : start + width]
        leaving = await replace(
            group, batch, generation, reason, probation_of(generation, is_first=not start)
        )
        for worker in new:
            if worker.exit and worker.exit.failed:
                raise unproven(worker)
        new += [slot.worker for slot in batch if slot.worker]
    await await_exits(worker.gone for worker in leaving)


async def await_exits(exits: Iterable[asyncio.Event]) -> None:
    """Give drained workers a second to exit.

    Most do so at once, and then whoever asked for the deploy sees only the workers that stay.
    """
    give_up_at = monotonic() + 1
    for gone in exits:
        await wait_briefly(gone, until=give_up_at)


async def _start_first(
    group: Service,
    slots: list[Slot],
    generation: Generation,
    reason: str,
    probation: Probation,
) -> list[Worker]:
    """Put a proven worker in each slot, or change nothing. Returns those that are leaving."""
    if not group.is_wanted or not generation.template:
        raise StartError("its template is dead" if group.is_wanted else f"{group.name} has stopped")
    try:
        new = [slot.propose(generation) for slot in slots]
        await together(await_probation(worker, probation) for worker in new)
        for worker in new:
            if not worker.is_ready:
                raise unproven(worker)
    except BaseException:
        for slot in slots:
            slot.withdraw("it was not needed after all")
        raise
    return [old for slot in slots if (old := slot.promote(generation, reason))]


async def _stop_first(
    group: Service,
    slots: list[Slot],
    generation: Generation,
    reason: str,
    probation: Probation,
) -> list[Worker]:
    """Like `_start_first`, but after the old workers have gone. A failure restores the old code."""
    before = slots[0].generation
    try:
        for slot in slots:
            slot.hold()
            if slot.worker:
                slot.worker.drain(reason, patient=True)
        for slot in slots:
            await group.await_vacant(slot.index)
        for worker in group.workers_with_another_count(generation):
            worker.drain(reason, patient=True)
            await worker.gone.wait()
        # If the generation stays, the slots are simply refilled.
        if generation is not before:
            await group.guard_holder.follow(generation.spec)
            if group.guard_holder.allows_a_worker:
                await _start_first(group, slots, generation, reason, probation)
        for slot in slots:
            slot.generation = generation
        return []
    except BaseException:
        with suppress(AprocError):  # without its guard, the group stands by
            await group.guard_holder.follow(before.spec)
        raise
    finally:
        for slot in slots:
            slot.release()
            slot.ensure()
