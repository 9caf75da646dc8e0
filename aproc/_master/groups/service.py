"""A group of long-running workers: keeping its slots filled, and scaling it.

A singleton is a service of one slot that has a guard, and whose workers are replaced stop-first.
"""

from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Any

from aproc._life.life import Change
from aproc._master.core import rules
from aproc._master.core.runtime import log
from aproc._master.deploy import rollout
from aproc._master.groups.group import BaseGroup, Legacy, Totals, Wanted, worker_status
from aproc._master.groups.keeper import Keeper
from aproc._master.groups.probe import Probe
from aproc._master.groups.slot import Slot
from aproc._master.process.generation import Generation
from aproc._master.process.template import start_error
from aproc._master.process.worker import Post, Worker
from aproc._text import plural, redact, seconds
from aproc._wire.messages import BACKLOG, Milestone
from aproc.errors import AprocError, SettingsError, StartError


class Service(BaseGroup):
    """`count` slots, each of which should have a ready worker."""

    def __init__(self, generation: Generation, totals: Totals) -> None:
        super().__init__(generation, totals)
        self.slots: list[Slot] = []
        self.count = generation.settings.count
        self.probe = Probe(self)
        self.keeper = Keeper(self, self._fill)
        self.recycler = rollout.Recycler(self)
        self._bar = Milestone.NONE  # how far its workers are known to get
        self._occupants: Counter[int] = Counter()  # live workers, by index
        self._budget = rules.RestartBudget()
        generation.on_revival = self._fill

    async def start(self) -> None:
        self.wanted = Wanted.RUNNING
        await self.keeper.follow(self.generation.spec)
        self._resize(self.count, "start")
        self.probe.follow(self.generation)
        slots = [] if self.keeper.standby else self.slots.copy()
        for slot in slots:
            await slot.decided.wait()
        if slots and not any(slot.served for slot in slots):
            raise self._never_ready(slots[0])

    async def prove(self) -> None:
        await rollout.await_probation(self.slots, self.generation)

    def _never_ready(self, slot: Slot) -> StartError:
        if (ending := slot.failed_import) and ending.reason:
            return start_error(self.name, redact(ending.reason), ending.trace, ending.code)
        if not (last := slot.last_exit):
            return StartError(f"{self.name} was stopped before it was ready")
        return StartError(f"{self.name} did not become ready: its worker {last.reason}", last.trace)

    async def scale(self, count: Callable[[int], int]) -> None:
        wanted = count(self.count)
        if self.settings.singleton and wanted != 1:
            await super().scale(count)
        if self.settings.scale:
            raise SettingsError(f"{self.name} follows its backlog; change its scale rule")
        await self.set_count(wanted)

    async def set_count(self, count: int) -> None:
        if count != self.count and self.wanted is not Wanted.GONE:
            log.info("scaling %s from %d to %d", self.name, self.count, count)
            self.runtime.events.emit("scaled", self.name, f"from {self.count} to {count}")
            self._resize(count, "scaled down" if count < self.count else "scaled up")

    async def await_scaled(self) -> None:
        for slot in [] if self.keeper.standby else self.slots.copy():
            await slot.decided.wait()
            if not slot.served and slot in self.slots[slot.index : slot.index + 1]:
                raise self._never_ready(slot)
        for worker in [worker for worker in self.workers if worker.index >= self.count]:
            await worker.gone.wait()

    def _resize(self, count: int, reason: str) -> None:
        self.count = count
        wanted = count if self.is_wanted else 0
        self.shed(0 if self.miscounted(self.generation) else wanted, reason)
        for listener in self.generation.listeners:
            listener.trim(max(count, 1))
        for slot in self.extend(wanted):
            slot.ensure()
        self._check_finished()

    def shed(self, count: int, reason: str, patient: bool = True) -> None:
        while len(self.slots) > count:
            self.slots.pop().close(reason, patient)

    def extend(self, count: int) -> list[Slot]:
        added = [Slot(self, self.generation, index) for index in range(len(self.slots), count)]
        self.slots += added
        return added

    def reopen(self) -> None:
        """Fill the slots that are done, as a group that is all done is started anew."""
        for slot in self.slots:
            slot.done = False
        self._check_finished()
        self._fill()

    def _fill(self) -> None:
        for slot in self.slots:
            slot.ensure()
        self.probe.ensure()

    def stop(self, wanted: Wanted, reason: str, patient: bool = False) -> None:
        if self.wanted is not Wanted.GONE:
            self.wanted = wanted  # before any slot can ask for a replacement
        self.shed(0, reason, patient)
        self.probe.follow(None)
        super().stop(wanted, reason, patient)

    async def close(self) -> None:
        await self.keeper.let_go()
        await self.probe.await_gone()
        await super().close()

    # What slots ask of their group.

    def may_spawn(self, slot: Slot, generation: Generation) -> bool:
        if rules.is_stop_first(generation.settings):
            is_surplus = slot.index >= self.count_for(generation)
            if self._occupants[slot.index] or is_surplus or self.miscounted(generation):
                return False
        return self.is_wanted and self.keeper.allows_a_worker and self.runtime.may_fork

    def miscounted(self, generation: Generation) -> list[Worker]:
        """Workers that share the work out by `ctx.count` must all agree on it."""
        if generation.settings.surge != 0 or generation.spec.kind.program:
            return []
        count = self.count_for(generation)
        return [worker for worker in self.workers if worker.group_count != count]

    def spawn_for(self, slot: Slot, generation: Generation) -> Worker:
        def on_change(worker: Worker, change: Change) -> None:
            if generation is self.generation:
                self._bar = max(self._bar, worker.life.reached)
            if change is Change.READY:
                _restore_queues(generation, slot.index)
            elif change is Change.EXITED:
                self._occupants[slot.index] -= 1
            slot.on_change(worker, change)
            if change is Change.EXITED:
                for heir in self.slots[slot.index : slot.index + 1] if self.workers else self.slots:
                    heir.ensure()  # one that is replaced stop-first has been waiting for this
                self._check_finished()

        if slot.worker:
            self._bar = max(self._bar, slot.worker.life.reached)
        count = self.count_for(generation)
        post = Post(generation.spec.kind, slot.index, count, self._bar, self.keeper.descriptors)
        self._occupants[slot.index] += 1
        worker = self.spawn(generation, post, on_change)
        self.keeper.protect(worker)
        return worker

    def may_restart(self, slot: Slot) -> bool:
        limit, window = self.settings.max_restarts, self.settings.restart_window
        if self._budget.spend(monotonic(), limit, window):
            return True
        assert slot.last_exit and limit is not None
        self.failure = StartError(
            f"{self.name} gave up after {plural(limit, 'restart')} within {seconds(window)}"
            f" (max_restarts); its last worker {slot.last_exit.reason}",
            slot.last_exit.trace,
        )
        self.runtime.events.emit("failed", self.name, self.failure.message)
        self.stop(Wanted.GONE, "the group gave up")
        return False

    def predecessors(self, slot: Slot) -> list[Worker]:
        """Those that have left this slot, and are still draining."""
        found = (each for each in self.workers if each.index == slot.index)
        return [each for each in found if each not in (slot.worker, slot.successor)]

    def _check_finished(self) -> None:
        done = self.is_wanted and self.slots and all(slot.done for slot in self.slots)
        if not (done or self.wanted is Wanted.GONE):
            self.finished.clear()
        elif not self.workers:
            self.finished.set()

    def outcome(self) -> AprocError | None:
        for slot in () if self.failure else self.slots:
            if slot.done and slot.last_exit and slot.last_exit.failed:
                text = f"{self.name}.{slot.index} {slot.last_exit.reason}"
                return StartError(text, slot.last_exit.trace)
        return self.failure

    # Reloading.

    def count_for(self, generation: Generation) -> int:
        return rules.next_count(self.count, self.settings.count, generation.settings)

    def legacy(self) -> Legacy:
        bar = max([self._bar, *(worker.life.reached for worker in self.workers)])
        return super().legacy() | {"count": self.count, "bar": bar}

    def inherit(self, legacy: Legacy) -> None:
        super().inherit(legacy)
        before, now = legacy["settings"], self.settings
        is_alike = (before["run"], before["command"]) == (now.run, now.command)
        if is_alike and not rules.is_stop_first(now):  # or no old worker is left to keep
            self._bar = Milestone(legacy["bar"])
        self.count = rules.next_count(legacy["count"], legacy["settings"]["count"], self.settings)

    async def roll(self, generation: Generation) -> None:
        generation.on_revival = self._fill
        if self.is_wanted:
            count = self.count_for(generation)
            for slot in self.extend(count):
                slot.held = True
            await rollout.move(self, self.slots[:count], generation, "reload")

    async def roll_back(self) -> None:
        if not self.is_wanted:
            return
        self.shed(self.count, "the reload failed")
        moved = [slot for slot in self.slots if slot.generation is not self.generation]
        try:
            await rollout.move(self, moved, self.generation, "the reload failed")
        except StartError as error:
            log.error("cannot bring the old code back, so the new workers stay: %s", error.message)
        self._stand_on(self.generation, self.count, "the reload failed")
        refused = [each for each in self.workers if each.generation is not self.generation]
        await rollout.see_off(each.gone for each in refused)

    def commit(self, generation: Generation) -> None:
        count = self.count_for(generation)
        super().commit(generation)
        for slot in self.slots:  # those that the old code finished; `roll` has passed them over
            slot.done &= slot.generation is generation
        self._stand_on(generation, count, "reload")
        self.probe.follow(generation if self.is_wanted else None)

    def _stand_on(self, generation: Generation, count: int, reason: str) -> None:
        for slot in self.slots:
            slot.generation, slot.held = generation, False
        self._resize(count, reason)
        self._fill()

    # Reporting.

    @property
    def trouble(self) -> str | None:
        found = [slot.worker.trouble for slot in self.slots if slot.worker and slot.worker.is_ready]
        return self.keeper.trouble or (found[0] if found and all(found) else None)

    @property
    def ready(self) -> bool:
        if self.trouble:
            return False
        if not (self.is_wanted and self.count) or self.keeper.standby or self.finished.is_set():
            return super().ready
        return any(slot.worker and slot.worker.is_ready for slot in self.slots)

    def _details(self) -> dict[str, Any]:
        rows = []
        for worker in self.workers:
            slot = self.slots[worker.index] if worker.index < len(self.slots) else None
            last = slot.last_exit.reason if slot and slot.last_exit else None
            rows.append(worker_status(worker, slot.restarts if slot else 0, last))
        standby = self.keeper.standby
        rows += [
            slot.vacancy()
            for slot in self.slots
            if not (self._occupants[slot.index] or slot.held or standby)
        ]
        rows.sort(key=lambda row: row.index)
        return {
            "count": self.count,
            "workers": rows,
            "backlog": self.probe.size,
            "standby": standby,
            "trouble": self.trouble,
        }


def _restore_queues(generation: Generation, index: int) -> None:
    """Any server that a worker builds on a listener shortens its queue, for everyone."""
    for listener in generation.listeners:
        if sock := listener.sockets.get(index if listener.reuse_port else 0):
            sock.listen(BACKLOG)
