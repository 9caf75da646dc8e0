"""Replacing the workers of a service, for a reload or for recycling.

Start-first, a worker is drained only after its successor has proved itself. Stop-first, no two
workers ever have the same index, and a successor that fails gives the slot back to the old code.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from aproc._config.settings import GroupSettings
from aproc._life.lifecycle import began
from aproc._master.core import rules
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import log
from aproc._master.core.tasks import together, wait_briefly
from aproc._master.groups.slot import Slot
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Worker
from aproc._wire.messages import Reprieve
from aproc.errors import AprocError, StartError

if TYPE_CHECKING:
    from aproc._master.groups.service import Service


def start_first_groups(groups: list[GroupSettings]) -> set[str]:
    """Those that can try the new code before any old worker has to stop. The others wait for them.

    So a bad deploy is usually found before it touches a program, which cannot be taken back.
    """
    later = {group.name for group in groups if is_stop_first(group)}
    while more := {g.name for g in groups if not later.isdisjoint(g.after)} - later:
        later |= more
    return {group.name for group in groups} - later


async def explained(generation: Generation, bring_up: Callable[[str], Awaitable[None]]) -> None:
    """A program that fails leaves no traceback, and has no old code to go back to."""
    settings, began = generation.settings, monotonic()
    try:
        await bring_up(settings.name)
    except StartError as error:
        if not settings.command:
            raise
        message, last_words = error.message, generation.runtime.last_words(settings.name, began)
        if is_stop_first(settings) and generation.number > 1:
            message += "; the old one was stopped first, and can only start from the code on disk"
        raise StartError(message, last_words) from None


async def move(group: "Service", slots: list[Slot], generation: Generation, reason: str) -> None:
    """Put these slots on a generation, a few at a time. Raises StartError at the first failure."""
    slots = [slot for slot in slots if not slot.done]
    sides = [generation.settings, *(slot.generation.settings for slot in slots)]
    stop_first = any(map(is_stop_first, sides))
    if generation.settings.singleton:  # the workers from before it was one must all go first
        group.shed(1, reason)
    width = 1 if stop_first else generation.settings.surge or len(slots) or 1
    if group.miscounted(generation):
        group.shed(group.count_for(generation), reason)
        width = len(slots) or 1
    replace = _stop_first if stop_first else _start_first
    new: list[Worker] = []
    leaving: list[Worker] = []
    for start in range(0, len(slots), width):
        for worker in leaving:  # they still count as extra
            await worker.gone.wait()
        batch = slots[start : start + width]
        leaving = await replace(group, batch, generation, reason, _probation(generation, start))
        for worker in new:
            if worker.exit and worker.exit.failed:
                raise _unproven(worker)
        new += [slot.worker for slot in batch if slot.worker]
    await see_off(worker.gone for worker in leaving)


async def see_off(departures: Iterable[asyncio.Event]) -> None:
    """Most workers go at once, and then whoever asked for the deploy finds only those that stay."""
    patience = monotonic() + 1
    for departure in departures:
        await wait_briefly(departure, until=patience)


def _probation(generation: Generation, place: int) -> float:
    """A program says nothing of its import, or says READY=1 before it, as gunicorn does."""
    is_opaque = generation.spec.kind.program and not generation.settings.ready_check
    return rules.PROGRAM_PROBATION if is_opaque and not place else rules.PROBATION


async def _start_first(
    group: "Service",
    slots: list[Slot],
    generation: Generation,
    reason: str,
    probation: float,
) -> list[Worker]:
    """Put a proven worker in each slot, or change nothing. Returns those that are leaving."""
    if not group.is_wanted or not generation.template:
        raise StartError("its template is dead" if group.is_wanted else f"{group.name} has stopped")
    try:
        new = [slot.propose(generation) for slot in slots]
        await together(_prove(worker, probation) for worker in new)
        for worker in new:
            if not worker.is_ready:
                raise _unproven(worker)
    except BaseException:
        for slot in slots:
            slot.withdraw("it was not needed after all")
        raise
    return [old for slot in slots if (old := slot.promote(generation, reason))]


async def _stop_first(
    group: "Service",
    slots: list[Slot],
    generation: Generation,
    reason: str,
    probation: float,
) -> list[Worker]:
    """The same, after the old workers have gone. On a failure the slots fill up as they were."""
    before = slots[0].generation
    try:
        for slot in slots:
            slot.held = True
            if slot.worker:
                slot.worker.drain(reason, patient=True)
        for slot in slots:
            await group.await_vacant(slot.index)
        for worker in group.miscounted(generation):
            worker.drain(reason, patient=True)
            await worker.gone.wait()
        if generation is not before:  # or else it is a respawn like any other
            await group.keeper.follow(generation.spec)
            if group.keeper.allows_a_worker:
                await _start_first(group, slots, generation, reason, probation)
        for slot in slots:
            slot.generation = generation
        return []
    except BaseException:
        with suppress(AprocError):  # then it stands by
            await group.keeper.follow(before.spec)
        raise
    finally:
        for slot in slots:
            slot.held = slot not in group.slots
            slot.ensure()


async def await_probation(slots: list[Slot], generation: Generation) -> None:
    """For slots that have just been filled. Raises StartError unless each first worker lasts."""
    probation, now = _probation(generation, 0), monotonic()
    for worker in [slot.worker for slot in slots if slot.worker]:
        await wait_briefly(worker.gone, until=began(worker.life, now) + probation)
    for slot in slots:
        if (last := slot.last_exit) and last.failed:
            name = f"{generation.settings.name}.{slot.index}"
            raise StartError(f"the new {name} {last.reason}", last.trace)


async def _prove(worker: Worker, probation: float) -> None:
    await worker.decided.wait()
    if worker.is_ready:
        await wait_briefly(worker.gone, until=began(worker.life, monotonic()) + probation)
    if not worker.is_ready:
        raise _unproven(worker)


def _unproven(worker: Worker) -> StartError:
    if worker.exit:
        return StartError(f"the new {worker} {worker.exit.reason}", worker.exit.trace)
    return StartError(f"the new {worker} was drained: {worker.life.drained}")


class Recycler:
    """Replaces the workers that have asked to retire, only a part of the group at a time."""

    def __init__(self, group: "Service") -> None:
        self._group = group
        self._waiting: dict[Slot, None] = {}
        self._put_off: set[Slot] = set()
        self._running = 0
        self._failures = 0

    def add(self, slot: Slot) -> None:
        group = self._group
        expendable = slot.generation.spec.kind.expendable
        if not expendable and (draining := group.predecessors(slot)):
            if slot not in self._put_off:
                self._put_off.add(slot)
                group.runtime.launch(self._add_after(draining, slot))
            return
        self._waiting[slot] = None
        # A pool's spent worker takes no calls, so making it wait would only leave it idle.
        if self._running < (group.count if expendable else rules.recycling_width(group.count)):
            self._running += 1
            group.runtime.launch(self._work())

    async def _add_after(self, draining: list[Worker], slot: Slot) -> None:
        """Or old workers would pile up behind a long job or an idle connection."""
        patience = monotonic() + self._group.settings.grace
        for old in draining:
            await wait_briefly(old.gone, until=patience)
            if not old.exit and slot.worker:
                log.info("%s is recycled only once %s has drained", slot.worker, old)
                slot.worker.send(Reprieve())
            await old.gone.wait()
        self._put_off.discard(slot)
        self.add(slot)

    async def _work(self) -> None:
        try:
            while self._waiting:
                del self._waiting[slot := next(iter(self._waiting))]
                if pause := await self._recycle(slot):
                    await asyncio.sleep(pause)
                    self._waiting[slot] = None
        finally:
            self._running -= 1

    def _reprieve(self, first: Slot) -> None:
        for slot in (first, *self._waiting):
            if slot.worker and slot.worker.life.retiring:
                slot.worker.send(Reprieve())

    async def _recycle(self, slot: Slot) -> float:
        """Returns how long to wait before another try, if it failed."""
        group = self._group
        while_kept_waiting = group.runtime.wheel.every(0.5, self._reprieve, slot)
        async with group.runtime.lock.reader:  # which a reload holds through its `release`
            while_kept_waiting.cancel()
            worker, generation = slot.worker, slot.generation
            if not worker or not worker.life.retiring or slot.successor:
                return 0
            replace = _stop_first if is_stop_first(generation.settings) else _start_first
            try:
                await replace(group, [slot], generation, worker.life.retiring, 0)
            except StartError as error:
                if slot.worker is not worker:
                    return 0
                self._failures += 1
                log.error("cannot recycle %s, so it stays: %s", worker, error.message)
                worker.send(Reprieve())
                cap = group.settings.max_backoff
                return rules.backoff(self._failures + 1, cap, random.random()) or 0.1
            self._failures = 0
            return 0
