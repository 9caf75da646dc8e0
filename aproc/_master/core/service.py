"""A group of long-running workers: keeping its slots filled, scaling, recycling and rolling.

A worker is drained to make way for another only after that other has proved itself.
"""

import asyncio
import random
from time import monotonic
from typing import Any

from aproc._master.core import rules
from aproc._master.core.generation import Source
from aproc._master.core.group import Group, worker_status
from aproc._master.core.probe import Backlog
from aproc._master.core.rules import State
from aproc._master.core.runtime import Runtime, log
from aproc._master.core.slot import Slot
from aproc._master.core.tasks import together, wait_briefly
from aproc._master.process.worker import Change, Worker
from aproc._text import plural, seconds
from aproc._wire.protocol import BACKLOG, Role
from aproc.errors import AprocError, StartError


class Service(Group):
    def __init__(self, runtime: Runtime, source: Source) -> None:
        super().__init__(runtime, source)
        self.slots: list[Slot] = []
        self.count = source.settings.count
        self.backlog = Backlog(self)
        self._done: set[Slot] = set()
        self._announces = False  # its workers say when they are ready
        self._budget = rules.RestartBudget()
        self._to_recycle: dict[Slot, None] = {}
        self._recyclers = 0
        self._recycling_failures = 0
        source.on_revival = self._fill

    async def start(self) -> None:
        self._resize(self.count, "start")
        self.backlog.follow(self.source)
        for slot in self.slots.copy():
            await slot.settled.wait()
        if not any(slot.served for slot in self.slots):
            raise self._never_ready(self.slots[0])

    def _never_ready(self, slot: Slot) -> StartError:
        if not (last := slot.last_exit):
            return StartError(f"{self.name} was stopped before it was ready")
        return StartError(f"{self.name} did not become ready: its worker {last.reason}", last.trace)

    def scale(self, count: int, *, gentle: bool = False) -> None:
        if count != self.count and not self.stopped:
            log.info("scaling %s from %d to %d", self.name, self.count, count)
            self.runtime.events.emit("scaled", self.name, f"from {self.count} to {count}")
            self._resize(count, "scaled down", gentle)

    async def settle(self) -> None:
        for slot in self.slots.copy():
            await slot.settled.wait()
            if not slot.served and slot in self.slots[slot.index : slot.index + 1]:
                raise self._never_ready(slot)
        for worker in [worker for worker in self.workers if worker.index >= self.count]:
            await worker.gone.wait()

    def _resize(self, count: int, reason: str, gentle: bool = False) -> None:
        self.count = count
        while len(self.slots) > count:
            slot = self.slots.pop()
            self._done.discard(slot)
            slot.close(reason, gentle)
        for listener in self.source.listeners:
            listener.trim(count)
        for slot in self._extend(count):
            slot.ensure()
        self.check_finished()

    def _extend(self, count: int) -> list[Slot]:
        role = self.source.spec.role
        added = [Slot(self, self.source, index, role) for index in range(len(self.slots), count)]
        self.slots += added
        return added

    def _fill(self) -> None:
        for slot in (*self.slots, self.backlog.slot):
            if slot:
                slot.ensure()

    def stop(self, reason: str = "stop") -> None:
        self.stopped = True
        for slot in (*self.slots, self.backlog.slot):
            if slot:
                slot.close(reason)
        super().stop(reason)

    # What slots ask of their group.

    def may_spawn(self, slot: Slot) -> bool:
        return not self.stopped

    def spawn_for(self, slot: Slot, source: Source) -> Worker:
        if slot.role is Role.PROBE:
            return self.backlog.attend(self.spawn(source, 0, slot.role, must_announce=True))
        settings = source.settings
        must_announce = self._announces or settings.asgi or settings.ready == "explicit"
        worker = self.spawn(source, slot.index, slot.role, must_announce, self._guards())
        if source.listeners:
            worker.observers.append(lambda _, change: _restore_queues(source, slot.index, change))
        worker.observers.append(self._note_announcement)
        return worker

    def _guards(self) -> list[int]:
        return []

    def _note_announcement(self, worker: Worker, change: Change) -> None:
        if worker.announced and worker.template is self.source.template:
            self._announces = True

    def may_restart(self, slot: Slot) -> bool:
        limit, window = self.settings.max_restarts, self.settings.restart_window
        if slot.role is Role.PROBE or self._budget.spend(monotonic(), limit, window):
            return True
        assert slot.last_exit and limit is not None
        self.failure = StartError(
            f"{self.name} gave up after {plural(limit, 'restart')} within {seconds(window)}"
            f" (max_restarts); its last worker {slot.last_exit.reason}",
            slot.last_exit.trace,
        )
        self.runtime.events.emit("failed", self.name, self.failure.message)
        self.stop("the group gave up")
        return False

    def set_done(self, slot: Slot, done: bool) -> None:
        slot.done = done
        (self._done.add if done else self._done.discard)(slot)

    def check_finished(self) -> None:
        if not (self.stopped or len(self._done) == len(self.slots)):
            self.finished.clear()
        elif all(worker.role is Role.PROBE for worker in self.workers):
            self.finished.set()

    def outcome(self) -> AprocError | None:
        for slot in () if self.failure else self._done:
            if slot.last_exit and slot.last_exit.failed:
                text = f"{self.name}.{slot.index} {slot.last_exit.reason}"
                return StartError(text, slot.last_exit.trace)
        return self.failure

    # Recycling.

    def recycle(self, slot: Slot) -> None:
        if slot.role is not Role.PROBE and not self.stopped:
            self._to_recycle[slot] = None
            width = self.count if slot.role is Role.POOL else rules.recycling_width(self.count)
            if self._recyclers < width:  # a spent pool worker takes no calls, so none need wait
                self._recyclers += 1
                self.runtime.launch(self._recycle_all())

    async def _recycle_all(self) -> None:
        try:
            while self._to_recycle and not self.stopped:
                del self._to_recycle[slot := next(iter(self._to_recycle))]
                if pause := await self._recycle(slot):
                    await asyncio.sleep(pause)
                    self._to_recycle[slot] = None
        finally:
            self._recyclers -= 1

    async def _recycle(self, slot: Slot) -> float:
        """Returns how long to wait before another try, if it failed."""
        async with self.runtime.lock.reader:
            worker = slot.worker
            if not worker or not worker.retiring or slot.successor:
                return 0
            try:
                await self._replace([slot], slot.source, worker.retiring, gentle=True)
            except StartError as error:
                if slot.worker is not worker:
                    return 0
                self._recycling_failures += 1
                cap = self.settings.max_backoff
                pause = rules.backoff(self._recycling_failures + 1, cap, random.random()) or 0.1
                log.error("cannot recycle %s, so it stays: %s", worker, error.message)
                return pause
            self._recycling_failures = 0
            return 0

    # Reloading.

    def _count_for(self, source: Source) -> int:
        """A count that was set by hand stays, unless the settings ask for a different one."""
        new = source.settings
        if new.scale:
            return int(min(max(self.count, new.scale["min"]), new.scale["max"]))
        return self.count if new.count == self.settings.count else new.count

    async def roll(self, source: Source) -> None:
        source.on_revival = self._fill
        self._announces |= any(slot.worker and slot.worker.announced for slot in self.slots)
        count = self._count_for(source)
        for slot in self._extend(count):
            slot.held = True
        await self._move(self.slots[:count], source, "reload")

    async def roll_back(self) -> None:
        self._resize(self.count, "the reload failed")
        moved = [slot for slot in self.slots if slot.source is not self.source]
        try:
            await self._move(moved, self.source, "the reload failed")
        except StartError as error:
            log.error("cannot bring the old code back, so the new workers stay: %s", error.message)
        for slot in moved:
            slot.source = self.source
            slot.ensure()

    def commit(self, source: Source) -> None:
        count = self._count_for(source)
        super().commit(source)
        self._resize(count, "reload")
        for slot in self.slots:
            slot.source, slot.held = source, False
            slot.ensure()
        self.backlog.follow(source)

    async def _move(self, slots: list[Slot], source: Source, reason: str) -> None:
        slots = [slot for slot in slots if not slot.done]
        surge = source.settings.surge or len(slots) or 1
        new: list[Worker] = []
        leaving: list[Worker] = []
        for start in range(0, len(slots), surge):
            for worker in leaving:  # they still count as extra
                await worker.gone.wait()
            batch = slots[start : start + surge]
            leaving = await self._replace(batch, source, reason, age=rules.PROBATION)
            for worker in new:
                if worker.exit and worker.exit.failed:
                    raise _unproven(worker)
            new += [slot.worker for slot in batch if slot.worker]
        patience = monotonic() + 1
        for worker in leaving:  # most go at once, and then the caller finds only new ones
            await wait_briefly(worker.gone, until=patience)

    async def _replace(
        self, slots: list[Slot], source: Source, reason: str, gentle: bool = False, age: float = 0
    ) -> list[Worker]:
        """Put a proven worker in each slot, or change nothing. Returns those that are leaving."""
        if self.stopped or not source.template:
            raise StartError(f"{self.name} has stopped" if self.stopped else "its template is dead")
        try:
            new = [slot.propose(source) for slot in slots]
            await together(_prove(worker, age) for worker in new)
            for worker in new:
                if worker.state is not State.READY:
                    raise _unproven(worker)
        except BaseException:
            for slot in slots:
                slot.withdraw(f"the {'recycling' if gentle else 'reload'} was called off")
            raise
        return [old for slot in slots if (old := slot.promote(source, reason, gentle))]

    # Reporting.

    @property
    def ready(self) -> bool:
        serving = any(slot.worker and slot.worker.state is State.READY for slot in self.slots)
        return not self.stopped and (serving or self.finished.is_set())

    def _details(self) -> dict[str, Any]:
        rows = []
        for worker in self.workers:
            if worker.role is not Role.PROBE:
                slot = self.slots[worker.index] if worker.index < len(self.slots) else None
                last = slot.last_exit.reason if slot and slot.last_exit else None
                rows.append(worker_status(worker, slot.restarts if slot else 0, last))
        present = {row.index for row in rows}
        rows += [
            slot.vacancy() for slot in self.slots if slot.index not in present and not slot.held
        ]
        rows.sort(key=lambda row: row.index)
        return {"count": self.count, "workers": rows, "backlog": self.backlog.size}


def _restore_queues(source: Source, index: int, change: Change) -> None:
    """Any server that a worker builds on a listener shortens its queue, for everyone."""
    for listener in source.listeners if change is Change.READY else ():
        if sock := listener.sockets.get(index if listener.reuse_port else 0):
            sock.listen(BACKLOG)


async def _prove(worker: Worker, age: float) -> None:
    await worker.settled.wait()
    if worker.state is State.READY:
        await wait_briefly(worker.gone, until=worker.born + age)
    if worker.state is not State.READY:
        raise _unproven(worker)


def _unproven(worker: Worker) -> StartError:
    if worker.exit:
        return StartError(f"the new {worker} {worker.exit.reason}", worker.exit.trace)
    return StartError(f"the new {worker} was drained: {worker.drained}")
