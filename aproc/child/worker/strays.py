"""What a server's requests have started and left running: tasks, and subprocesses.

The lifespan's shutdown may close what those use, so in a drain it waits for them. It also cancels
what the lifespan started, so it waits for a moment at which that is at rest.
"""

import asyncio
from time import monotonic, thread_time
from typing import Any

from aproc._wire.board import TURN
from aproc.child.compat import cpython
from aproc.child.compat.tasks import awaited_by
from aproc.child.worker import stacks
from aproc.child.worker.drain import pause_after_a_look
from aproc.child.worker.internals import Internals


class Strays:
    """Those of one worker."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._early_processes: set[int] = set()
        self._given_up: dict[asyncio.Task[Any], str | None] = {}  # with where each was

    def pass_over_those_so_far(self) -> None:
        """Before the first request."""
        self._internals.loops.offshoots.fixtures.update(self._internals.tasks())
        self._early_processes = cpython.forgotten_subprocesses()

    async def wait(self, give_up_at: float) -> None:
        """A deploy waits as for a job for a task that will end. The rest may well not."""
        internals, census = self._internals, self._internals.loops.census
        # Of later tasks only those that these wait for, since a loop may start new ones for ever.
        owed = internals.tasks().difference(census.offshoots.fixtures)
        while not internals.drain.was_cut:
            began = thread_time()
            owed = {task for task in owed if not task.done()}
            for task in owed.copy():
                if (awaited := awaited_by(task)) and not census.lasting(task):
                    owed |= awaited
            tasks = census.find_offshoots()
            has_processes = bool(cpython.forgotten_subprocesses() - self._early_processes)
            if not (tasks or has_processes or census.have_work_in_hand()):
                break
            finite = set(filter(census.is_on_its_way_to_an_end, tasks & owed))
            internals.row[TURN] = is_patient = bool(finite) and not internals.drain.is_hurried
            if is_patient:
                give_up_at = monotonic() + internals.settings.grace / 2
            elif monotonic() >= give_up_at:
                busy = finite.union(filter(census.is_in_a_turn, tasks & owed))
                self._given_up = {task: stacks.place(task) for task in busy}
                what = "subprocesses" if has_processes else "tasks"
                whose = "requests left running" if tasks or has_processes else "are still at work"
                internals.ctx.log.warning("no longer waiting for the %s that %s", what, whose)
                break
            await asyncio.sleep(pause_after_a_look(began))
        internals.row[TURN] = 0

    def own_up(self) -> None:
        """After the lifespan's shutdown, which may itself have waited for them."""
        for task, place in self._given_up.items():
            if not task.done() or task.cancelled():
                self._internals.loops.forced_at = place
