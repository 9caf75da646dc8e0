"""Replacing the workers that reach `max_jobs`, `max_memory` or `max_age`, or ask to retire."""

import asyncio
import random
from time import monotonic

from aproc._master.core import rules
from aproc._master.core.runtime import log
from aproc._master.core.tasks import wait_briefly
from aproc._master.deploy.rollout import replace_one
from aproc._master.groups.service import Service
from aproc._master.groups.slot import Slot
from aproc._master.process.worker import Worker
from aproc._wire.messages import KeepWorking
from aproc.errors import StartError


class Recycler:
    """Replaces the workers that have asked to retire, only a part of the group at a time."""

    def __init__(self, group: Service) -> None:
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
        # A pool's worker takes no calls past max_jobs, so to make it wait would only leave it idle.
        if self._running < (group.count if expendable else rules.recycling_width(group.count)):
            self._running += 1
            group.runtime.launch(self._work())

    async def _add_after(self, draining: list[Worker], slot: Slot) -> None:
        """Recycle a slot only once its earlier workers have gone.

        Otherwise old workers would pile up behind a long job or an idle connection.
        """
        give_up_at = monotonic() + self._group.settings.grace
        for old in draining:
            await wait_briefly(old.gone, until=give_up_at)
            if not old.exit and slot.worker:
                log.info("%s is recycled only once %s has drained", slot.worker, old)
                slot.worker.send(KeepWorking())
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

    def _tell_to_keep_working(self, first: Slot) -> None:
        for slot in (first, *self._waiting):
            if slot.worker and slot.worker.life.retiring:
                slot.worker.send(KeepWorking())

    async def _recycle(self, slot: Slot) -> float:
        """Returns how long to wait before another try, if it failed."""
        group = self._group
        # A reload may hold the lock for a long time, as while `release` runs. Meanwhile the workers
        # that wait to be recycled are told to go on working.
        while_kept_waiting = group.runtime.wheel.every(0.5, self._tell_to_keep_working, slot)
        async with group.runtime.locked():
            while_kept_waiting.cancel()
            worker = slot.worker
            if not worker or not worker.life.retiring or slot.successor:
                return 0
            try:
                await replace_one(group, slot, worker.life.retiring)
            except StartError as error:
                if slot.worker is not worker:
                    return 0
                self._failures += 1
                log.error("cannot recycle %s, so it stays: %s", worker, error.message)
                worker.send(KeepWorking())
                cap = group.settings.max_backoff
                return rules.backoff(self._failures + 1, cap, random.random()) or 0.1
        if rules.is_stop_first(worker.settings):
            # This may take an hour, so the lock has been released for other groups and commands.
            await worker.gone.wait()
        self._failures = 0
        text = f"{worker} was replaced because {worker.life.retiring}"
        group.runtime.events.emit("recycled", group.name, text, pid=worker.pid, index=slot.index)
        return 0
