"""A group of long-running workers: keeping its slots filled, and scaling it.

A singleton is a service of one slot that has a guard, and whose workers are replaced stop-first.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from aproc._life.life import Change
from aproc._master.core import rules
from aproc._master.core.records import GroupRecord
from aproc._master.core.runtime import log
from aproc._master.groups import troubles
from aproc._master.groups.group import Adopt, BaseGroup, CarriedState, Totals, Wanted, worker_status
from aproc._master.groups.guard_holder import GuardHolder
from aproc._master.groups.probe import Probe
from aproc._master.groups.slot import Slot, SlotState
from aproc._master.process.generation import Generation
from aproc._master.process.template import start_error
from aproc._master.process.worker import Assignment, Owner, Worker
from aproc._text import plural, redact, seconds
from aproc._wire.messages import BACKLOG, Milestone
from aproc.errors import AprocError, SettingsError, StartError


class Service(BaseGroup):
    """`count` slots, each of which should have a ready worker."""

    def __init__(self, generation: Generation, totals: Totals) -> None:
        super().__init__(generation, totals)
        self.slots: list[Slot] = []
        self.count = generation.settings.count
        self.probe = Probe(self, lambda: self.count, self.set_count)
        self.guard_holder = GuardHolder(self, self.fill)
        self.on_retiring: Callable[[Slot], None] = lambda _: None
        self._milestone = Milestone.NONE  # how far its workers are known to get
        self._occupants: Counter[int] = Counter()  # live workers, by index
        self._budget = rules.RestartBudget()
        generation.on_new_template = self.fill

    async def start(self) -> None:
        self.wanted = Wanted.RUNNING
        await self.guard_holder.follow(self.generation.spec)
        self._resize(self.count, "start")
        self.probe.follow(self.generation)
        slots = self._slots_to_fill()
        for slot in slots:
            await slot.decided.wait()
        if slots and not any(slot.served for slot in slots):
            raise self._never_ready(slots[0])

    def _slots_to_fill(self) -> list[Slot]:
        return [] if self.guard_holder.standby else self.slots.copy()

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
        self.set_count(wanted)

    def set_count(self, count: int) -> None:
        if count != self.count and self.wanted is not Wanted.GONE:
            log.info("scaling %s from %d to %d", self.name, self.count, count)
            text = f"from {self.count} to {count}"
            self.runtime.events.emit("scaled", self.name, text, before=self.count, count=count)
            self._resize(count, "scaled down" if count < self.count else "scaled up")

    async def await_scaled(self) -> None:
        for slot in self._slots_to_fill():
            await slot.decided.wait()
            if not slot.served and slot.state is not SlotState.CLOSED:
                raise self._never_ready(slot)
        for worker in [worker for worker in self.workers if worker.index >= self.count]:
            await worker.gone.wait()

    def _resize(self, count: int, reason: str) -> None:
        self.count = count
        wanted = count if self.is_wanted else 0
        self.close_slots_from(
            0 if self.workers_with_another_count(self.generation) else wanted, reason
        )
        for listener in self.generation.listeners:
            listener.trim(max(count, 1))
        for slot in self.extend(wanted):
            slot.ensure()
        self._check_finished()

    def close_slots_from(self, count: int, reason: str, patient: bool = True) -> None:
        while len(self.slots) > count:
            self.slots.pop().close(reason, patient)

    def extend(self, count: int) -> list[Slot]:
        added = [Slot(self, self.generation, index) for index in range(len(self.slots), count)]
        self.slots += added
        return added

    def reopen(self) -> None:
        """Fill the slots that are done, as a group that is all done is started anew."""
        for slot in self.slots:
            slot.reopen()
        self._check_finished()
        self.fill()

    def fill(self) -> None:
        for slot in self.slots:
            slot.ensure()
        self.probe.ensure()

    def stop(self, wanted: Wanted, reason: str, patient: bool = False) -> None:
        if self.wanted is not Wanted.GONE:
            # This is set before the slots close, so that none of them asks for a replacement.
            self.wanted = wanted
        self.close_slots_from(0, reason, patient)
        self.probe.follow(None)
        super().stop(wanted, reason, patient)

    def pause(self) -> None:
        super().pause()
        # Forget how far the old workers got. That is the way to bring in code which announces less.
        self._milestone = Milestone.NONE

    async def close(self) -> None:
        await self.guard_holder.release_guard()
        await self.probe.await_gone()
        await super().close()

    # What slots ask of their group.

    def may_spawn(self, slot: Slot, generation: Generation) -> bool:
        if rules.is_stop_first(generation.settings):
            is_surplus = slot.index >= self.count_for(generation)
            if (
                self._occupants[slot.index]
                or is_surplus
                or self.workers_with_another_count(generation)
            ):
                return False
        return self.is_wanted and self.guard_holder.allows_a_worker and self.runtime.may_fork

    def workers_with_another_count(self, generation: Generation) -> list[Worker]:
        """The workers that were started with another `ctx.count` than this generation has.

        Under `surge = 0` workers may share the work out by that number, so they must all agree on
        it.
        """
        if generation.settings.surge != 0 or generation.spec.kind.program:
            return []
        count = self.count_for(generation)
        return [worker for worker in self.workers if worker.group_count != count]

    def spawn_for(self, slot: Slot, generation: Generation) -> Worker:
        if slot.worker and slot.worker.generation is self.generation:
            self._milestone = max(self._milestone, slot.worker.life.reached)
        count, guards = self.count_for(generation), self.guard_holder.descriptors
        assignment = Assignment(
            generation.spec.kind, slot.index, count, self._milestone_for(generation), guards
        )
        self._occupants[slot.index] += 1
        worker = self.spawn(generation, assignment, self._owner_in(slot))
        self.guard_holder.protect(worker)
        return worker

    def _milestone_for(self, generation: Generation) -> Milestone:
        """How far a new worker must get to be ready. Nothing is known of another target."""
        return self._milestone if generation.settings.job == self.settings.job else Milestone.NONE

    def _owner_in(self, slot: Slot) -> Owner:
        def on_change(worker: Worker, change: Change) -> None:
            if worker.generation is self.generation and self.is_wanted:
                self._milestone = max(self._milestone, worker.life.reached)
            if change is Change.READY:
                _restore_queues(worker.generation, slot.index)
            elif change is Change.EXITED:
                self._occupants[slot.index] -= 1
            slot.on_change(worker, change)
            if change is Change.EXITED:
                # Under stop-first, the slot with this index was waiting for this worker to end, and
                # every slot may have been waiting for the last worker.
                waiting = self.slots[slot.index : slot.index + 1] if self.workers else self.slots
                for each in waiting:
                    each.ensure()
                self._check_finished()

        return on_change

    def recycle(self, slot: Slot) -> None:
        self.on_retiring(slot)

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
        text = self.failure.message
        self.runtime.events.emit("gave_up", self.name, text, lasts=True, **slot.last_crash)
        self.stop(Wanted.GONE, "the group gave up")
        return False

    def predecessors(self, slot: Slot) -> list[Worker]:
        """The workers that have left this slot, and are still draining."""
        found = (each for each in self.workers if each.index == slot.index)
        return [each for each in found if each not in (slot.worker, slot.successor)]

    def _check_finished(self) -> None:
        done = self.is_wanted and self.slots and all(slot.is_done for slot in self.slots)
        if not (done or self.wanted is Wanted.GONE):
            self.finished.clear()
        elif not self.workers:
            self.finished.set()

    def outcome(self) -> AprocError | None:
        if self.failure:
            return self.failure
        for slot in self.slots:
            if slot.is_done and slot.last_exit and slot.last_exit.failed:
                text = f"{self.name}.{slot.index} {slot.last_exit.reason}"
                return StartError(text, slot.last_exit.trace)
        return None

    # Reloading.

    def count_for(self, generation: Generation) -> int:
        return rules.next_count(self.count, self.settings.count, generation.settings)

    def carried_state(self) -> CarriedState:
        reached = max([self._milestone, *(worker.life.reached for worker in self.workers)])
        return super().carried_state()._replace(group_count=self.count, milestone=reached)

    def carry_on_from(self, old: CarriedState) -> None:
        super().carry_on_from(old)
        if old.settings.job == self.settings.job:
            self._milestone = old.milestone
        self.count = rules.next_count(old.group_count, old.settings.count, self.settings)

    async def prepare(self, generation: Generation) -> None:
        generation.on_new_template = self.fill

    def commit(self, generation: Generation) -> None:
        count, self._milestone = self.count_for(generation), self._milestone_for(generation)
        super().commit(generation)
        for slot in self.slots:
            # This slot was done under the old code, and the new code gets another go.
            if slot.generation is not generation:
                slot.reopen()
        self.settle_on(generation, count, "reload")
        self.probe.follow(generation if self.is_wanted else None)

    def settle_on(self, generation: Generation, count: int, reason: str) -> None:
        """At the end of a deploy, every slot is refilled from this generation."""
        for slot in self.slots:
            slot.generation = generation
            slot.release()
        self._resize(count, reason)
        self.fill()

    # Restarting.

    def hand_over(self) -> GroupRecord:
        guard, guard_key = self.guard_holder.hand_over()
        return (
            super()
            .hand_over()
            ._replace(
                group_count=self.count,
                milestone=int(self._milestone),
                slots=[slot.hand_over() for slot in self.slots],
                guard=guard,
                guard_key=guard_key,
            )
        )

    def adopt(self, record: GroupRecord, adopt_worker: Adopt) -> None:
        super().adopt(record, adopt_worker)
        self.count, self._milestone = record.group_count, Milestone(record.milestone)
        slots, workers = record.slots or [], {}
        self.extend(len(slots))
        for each in record.workers:
            self._occupants[each.slot] += 1
            owner = self._before(self._owner_in(self._slot_at(each.slot)))
            workers[each.id] = self._add(adopt_worker(each, owner))
        for slot, state in zip(self.slots, slots, strict=True):
            slot.adopt(state, workers[state.worker] if state.worker else None)
        self.guard_holder.adopt(record.guard, record.guard_key)
        self.probe.follow(self.generation if self.is_wanted else None)
        self._check_finished()

    def _slot_at(self, index: int) -> Slot:
        """A worker may still be draining in a slot that has been closed."""
        if index < len(self.slots):
            return self.slots[index]
        closed = Slot(self, self.generation, index)
        closed.close("scaled down")
        return closed

    # Reporting.

    def report_troubles(self) -> None:
        events = self.runtime.events
        troubles.report(events, self.name, self.slots, self.guard_holder.trouble, self.probe)
        if self.guard_holder.standby and not self.guard_holder.trouble:  # its lock has answered
            events.recover("unreachable", self.name, f"{self.name} can reach its lock again")
        has_given_up = events.history.is_open("gave_up", self.name)
        if has_given_up and self.is_wanted and all(slot.has_settled for slot in self.slots):
            events.recover("gave_up", self.name, f"{self.name} is running again")

    @property
    def trouble(self) -> str | None:
        """Why the group as a whole cannot do its work."""
        if self.guard_holder.trouble:
            return self.guard_holder.trouble
        reports = [slot.worker.trouble for slot in self.slots if slot.worker and slot.is_ready]
        if reports:
            return reports[0] if all(reports) else None
        for slot in self.slots:
            if slot.is_crash_looping and slot.last_exit:
                return f"it is in a crash loop; its last worker {slot.last_exit.reason}"
        return None

    @property
    def ready(self) -> bool:
        if self.trouble:
            return False
        if (
            not (self.is_wanted and self.count)
            or self.guard_holder.standby
            or self.finished.is_set()
        ):
            return super().ready
        return any(slot.is_ready for slot in self.slots)

    def _details(self) -> dict[str, Any]:
        rows = []
        for worker in self.workers:
            slot = self.slots[worker.index] if worker.index < len(self.slots) else None
            last = slot.last_exit.reason if slot and slot.last_exit else None
            row = worker_status(worker, slot.restarts if slot else 0, last)
            is_unproved = slot and slot.worker is worker and slot.is_crash_looping
            rows.append(replace(row, state="starting") if is_unproved else row)
        standby = self.guard_holder.standby
        rows += [
            slot.vacancy()
            for slot in self.slots
            if not (self._occupants[slot.index] or slot.state is SlotState.HELD or standby)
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
    """Restore the length of each listener's queue.

    A server that a worker builds on a listener calls `listen` with its own, shorter length, and
    that applies to every worker.
    """
    for listener in generation.listeners:
        if sock := listener.sockets.get(index if listener.reuse_port else 0):
            sock.listen(BACKLOG)
