"""Holding a singleton's guard for as long as it runs, or standing by until the guard is free."""

import asyncio
from collections.abc import Callable

from aproc._master.core.records import GuardRecord
from aproc._master.core.runtime import Spec, log
from aproc._master.groups.group import BaseGroup
from aproc._master.guards.guard import Guard, adopt_guard, guard_key, make_guard, open_guard
from aproc._master.process.worker import Worker
from aproc.errors import AlreadyRunning, AprocError, StartError

_POLL = 0.25
# This equals no guard's key, so the next call of `follow` takes a guard afresh.
_RELEASED = ""


class GuardHolder:
    """Holds the guard of one service.

    If that is no singleton there is none, and any worker may start.
    """

    def __init__(self, group: BaseGroup, on_taken: Callable[[], None]) -> None:
        self.standby: str | None = None  # why the guard cannot be had
        # why it cannot be had, unless that is because another holds it
        self.trouble: str | None = None
        self._group = group
        self._on_taken = on_taken
        self._guard: Guard | None = None
        self._key: str | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def allows_a_worker(self) -> bool:
        return not self._guard or self._guard.held

    @property
    def descriptors(self) -> list[int]:
        return self._guard.descriptors if self._guard else []

    def protect(self, worker: Worker) -> None:
        if self._guard:
            self._guard.protect(worker)

    async def follow(self, spec: Spec) -> None:
        """Hold the guard that this spec needs, or stand by. A change waits for every worker."""
        group = self._group
        key = guard_key(spec) if spec.settings.singleton else None
        if not group.is_wanted or key == self._key:
            return
        guard = await open_guard(group.runtime, spec) if key else None
        await self.release_guard()
        self._guard, self._key = guard, key
        if not guard or not group.is_wanted:
            return
        try:
            await guard.acquire()
        except AlreadyRunning as refusal:
            self._stand_by(refusal)
        except AprocError as error:
            raise StartError(f"cannot start {group.name}: {error}") from None
        finally:
            self._task = group.runtime.launch(self._keep(guard))

    async def release_guard(self) -> None:
        """Release the guard, once the last worker has gone."""
        if self._task:
            self._task.cancel()
        if self._guard:
            self._key = _RELEASED
        await self._group.await_vacant()
        self.standby = self.trouble = None
        if self._guard:
            await self._guard.release()

    def hand_over(self) -> tuple[GuardRecord | None, str | None]:
        """The guard, if it is held or a worker still depends on it, and its key."""
        is_in_use = self._guard and (self._guard.held or self._group.workers)
        return self._guard.hand_over() if self._guard and is_in_use else None, self._key

    def adopt(self, record: GuardRecord | None, key: str | None) -> None:
        group, spec = self._group, self._group.generation.spec
        if record:
            self._guard = adopt_guard(group.runtime, spec, record)
        elif key:
            self._guard = make_guard(group.runtime, spec)
        self._key = key
        for worker in group.workers:
            self.protect(worker)
        if self._guard and key:
            self._task = group.runtime.launch(self._keep(self._guard))

    def _stand_by(self, why: AprocError) -> None:
        if self.standby != str(why):
            log.info("%s stands by: %s", self._group.name, why)
        self.standby = str(why)
        self.trouble = None if isinstance(why, AlreadyRunning) else str(why)

    async def _keep(self, guard: Guard) -> None:
        group = self._group
        while True:
            await asyncio.sleep(_POLL)
            if group.finished.is_set():
                await guard.release()
                return
            if guard.held or not group.runtime.may_fork:
                continue
            if not self.standby:
                await group.await_vacant()
                await guard.release()
            try:
                await guard.acquire()
            except AprocError as error:
                self._stand_by(error)
            else:
                log.info("%s takes over", group.name)
                self.standby = self.trouble = None
                self._on_taken()
