"""A group that never has two workers: it holds a guard, and replaces a worker stop-first."""

import asyncio
from contextlib import suppress
from typing import Any

from aproc._master.core.generation import Source
from aproc._master.core.group import Group
from aproc._master.core.runtime import log
from aproc._master.core.service import Service
from aproc._master.core.slot import Slot
from aproc._master.guards.guard import Guard, guard_key, open_guard
from aproc._master.process.worker import Worker
from aproc._wire.protocol import Role
from aproc.errors import AlreadyRunning, AprocError, StartError

_POLL = 0.25


class Singleton(Service):
    _guard: Guard | None = None
    _key: object = None
    _standby: str | None = None
    _keeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._guard_for(self.source)
        if self._standby:
            self._resize(1, "start")
            self.backlog.follow(self.source)
        else:
            await super().start()

    async def _guard_for(self, source: Source) -> None:
        """With no worker running: hold the guard that this source needs, or stand by for it."""
        if self.stopped or (key := guard_key(source.spec)) == self._key:
            return
        guard = await open_guard(self.runtime, source.spec)
        self._key = None
        await self._let_go()
        if self.stopped:
            return
        self._guard, self._key, self._standby = guard, key, None
        try:
            await guard.acquire()
        except AlreadyRunning as refusal:
            self._stand_by(refusal)
        except AprocError as error:
            raise StartError(f"cannot start {self.name}: {error}") from None
        finally:
            self._keeper = self.runtime.launch(self._keep(guard))

    async def _let_go(self) -> None:
        if self._keeper:
            self._keeper.cancel()
        await self._vacated()
        if self._guard:
            await self._guard.release()

    def _stand_by(self, why: AprocError) -> None:
        if self._standby != str(why):
            log.info("%s stands by: %s", self.name, why)
        self._standby = str(why)

    async def _keep(self, guard: Guard) -> None:
        while True:
            await asyncio.sleep(_POLL)
            if self.finished.is_set():
                await guard.release()
                return
            if guard.held:
                continue
            if not self._standby:
                await self._vacated()
                await guard.release()
            try:
                await guard.acquire()
            except AprocError as error:
                self._stand_by(error)
            else:
                log.info("%s takes over", self.name)
                self._standby = None
                self._fill()

    def _occupant(self) -> Worker | None:
        return next((worker for worker in self.workers if worker.role is not Role.PROBE), None)

    async def _vacated(self) -> None:
        while worker := self._occupant():
            await worker.gone.wait()

    def may_spawn(self, slot: Slot) -> bool:
        free = bool(self._guard and self._guard.held) and not self._occupant()
        return super().may_spawn(slot) and (free or slot.role is Role.PROBE)

    def _guards(self) -> list[int]:
        return self._guard.descriptors if self._guard else []

    def spawn_for(self, slot: Slot, source: Source) -> Worker:
        worker = super().spawn_for(slot, source)
        if self._guard and slot.role is not Role.PROBE:
            self._guard.protect(worker)
        return worker

    def scale(self, count: int, *, gentle: bool = False) -> None:
        if count != 1:
            Group.scale(self, count)

    async def _replace(
        self, slots: list[Slot], source: Source, reason: str, gentle: bool = False, age: float = 0
    ) -> list[Worker]:
        (slot,) = slots
        slot.held = True
        try:
            if slot.worker:
                slot.worker.drain(reason, gentle=gentle)
            await self._vacated()
            if not gentle:
                await self._guard_for(source)
                if self.may_spawn(slot):
                    await super()._replace(slots, source, reason, age=age)
            slot.source = source
            return []
        except BaseException:
            with suppress(AprocError):  # then it stands by
                await self._guard_for(slot.source)
            raise
        finally:
            slot.held = self.stopped
            slot.ensure()

    async def close(self) -> None:
        await self._let_go()
        await super().close()

    @property
    def ready(self) -> bool:
        return super().ready or (bool(self._standby) and not self.stopped)

    def _details(self) -> dict[str, Any]:
        details = super()._details()
        return details | {"standby": self._standby, "workers": []} if self._standby else details
