"""What a server's requests have started and left running: tasks, and subprocesses.

The lifespan's shutdown may close what those use, so in a drain it waits for them. What the lifespan
itself has started is its own to stop, as under uvicorn.
"""

import asyncio
from collections.abc import Coroutine
from contextvars import ContextVar, copy_context
from time import monotonic, thread_time
from typing import Any, TypeVar

from aproc._child.compat import cpython
from aproc._child.compat import tasks as inside
from aproc._child.drain import adapters
from aproc._child.drain.drain import pause_after_a_look
from aproc._child.drain.origins import Task
from aproc._child.drain.states import Observation, State
from aproc._child.worker import stacks
from aproc._child.worker.internals import Internals
from aproc._wire.board import WORK_IN_HAND

T = TypeVar("T")

# Each task inherits this from the one that starts it, through any library.
_is_the_lifespans: ContextVar[bool] = ContextVar("is_the_lifespans")


class BackgroundWork:
    """The background tasks and subprocesses of one HTTP worker."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._early_processes: set[int] = set()
        self._given_up: dict[Task, str | None] = {}  # with where each was

    async def start_the_lifespan(self, start_up: Coroutine[Any, Any, T]) -> T:
        (context := copy_context()).run(_is_the_lifespans.set, True)
        outcome = await asyncio.create_task(start_up, context=context)
        self._early_processes = cpython.forgotten_subprocesses()
        return outcome

    def _at_work(self) -> dict[Task, Observation]:
        def counts(task: Task, seen: Observation) -> bool:
            context = inside.context_of(task)
            if context and context.get(_is_the_lifespans):
                return adapters.is_a_scheduled_job(task)
            return seen.state_now(is_late=True) is State.AT_WORK

        observed = self._internals.loops.scanner.look()
        return {task: seen for task, seen in observed.items() if counts(task, seen)}

    async def wait(self, give_up_at: float) -> None:
        """Wait for the background tasks that have work in hand.

        A task that is in no loop will end, so a deploy waits for it as for a job. The others may
        never end, so they have only until `give_up_at`.
        """
        internals = self._internals
        adapters.pause_schedulers()
        # A loop may start new tasks for ever. So a later task counts only if one of these waits for
        # it.
        owed = internals.tasks()
        while not internals.drain.was_cancelled:
            began, busy = thread_time(), self._at_work()
            internals.loops.busy = list(busy)
            if not (busy or cpython.forgotten_subprocesses() - self._early_processes):
                break
            owed = {task for task in owed if not task.done()}
            owed |= {child for task in owed for child in inside.awaited_by(task)}
            finite = {task for task in owed & busy.keys() if not busy[task].reading.turn}
            internals.row[WORK_IN_HAND] = is_patient = (
                bool(finite) and not internals.drain.is_held_to_grace
            )
            if is_patient:
                give_up_at = monotonic() + internals.settings.grace / 2
            elif monotonic() >= give_up_at:
                self._given_up = {task: stacks.place(task) for task in finite}
                what = "tasks" if busy else "subprocesses"
                internals.ctx.log.warning(
                    "no longer waiting for the %s that requests left running", what
                )
                break
            await asyncio.sleep(pause_after_a_look(began))
        internals.row[WORK_IN_HAND] = 0
        internals.loops.scanner.forget()

    def record_losses(self) -> None:
        """Record the tasks that were cut off.

        The lifespan's shutdown may have waited for some of them.
        """
        for task, place in self._given_up.items():
            if not task.done() or task.cancelled():
                self._internals.loops.record.cut_off_at = place
