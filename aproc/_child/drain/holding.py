"""Stopping a task at the top of its loop, in such a way that no other task notices yet.

A task's clean-up may close what other tasks still use. So one that has any is held still, and is
cancelled only when all are at rest. One that has none, or for which there is no room, ends at once,
and the news of that is kept back.
"""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from aproc._child.compat import tasks as inside
from aproc._child.drain.driver import Driver
from aproc._child.drain.in_hand import LoopAt, Reading
from aproc._child.drain.origins import Task
from aproc._child.drain.scanner import TaskScanner


class HeldTasks:
    """The tasks of one worker that a drain has stopped."""

    def __init__(
        self, scanner: TaskScanner, driver: Driver, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.stopped: dict[Task, list[LoopAt]] = {}  # each with the loops that it was in
        self._scanner, self._driver = scanner, driver
        self._over: asyncio.Future[None] = loop.create_future()
        self._releases: list[Callable[[], None]] = []
        self._is_shielding = False

    @property
    def is_over(self) -> bool:
        return self._over.done()

    def _would_hold(self, task: Task, reading: Reading) -> bool:
        return self._driver.has_room and (reading.has_clean_up or task is self._scanner.main)

    def prepare(self, task: Task, reading: Reading) -> None:
        """A task can be held only in a step that the driver takes."""
        if self._would_hold(task, reading) and not self._driver.is_crowded:
            self._driver.set_aside(task)

    def can_stop(self, task: Task, reading: Reading) -> bool:
        """Whether a task can be stopped now. If not, it can be at the top of its next turn."""
        if self._would_hold(task, reading) and not self._driver.is_between_runs:
            if self._driver.is_crowded:
                return True
            self._driver.set_aside(task)
            return False
        return True

    def stop(self, task: Task, reading: Reading) -> NoReturn:
        """Stop the task that is running.

        This holds it if need be, and then raises CancelledError.
        """
        self.stopped[task] = reading.loops
        if self._would_hold(task, reading) and self._driver.is_between_runs:
            with inside.ignoring_cancel(task):
                self._driver.hold(self._over)
        else:
            if task is not self._scanner.main:
                self._releases.append(inside.withhold_result(task))
            if reading.has_clean_up:
                self._shield_the_others()
        raise asyncio.CancelledError

    def keep_asleep(self, task: Task) -> None:
        """Keep a task from waking, if the drain would end its wait and so start its clean-up."""
        self.stopped[task] = []
        self._releases.append(inside.withhold_result(inside.waiter_of(task)))

    def _shield_the_others(self) -> None:
        """As it unwinds, a task may cancel others that are still in a turn."""

        def shield(task: Task) -> None:
            if task not in self.stopped:
                self._releases.append(inside.defer_cancel(task, by=self.stopped))

        if not self._is_shielding:
            self._is_shielding, self._scanner.origins.on_new_task = True, shield
            for task in self._scanner.tasks():
                shield(task)

    def release(self) -> None:
        """Let the held tasks go on, and deliver what was held back from the others."""
        self._scanner.origins.on_new_task = None
        self._over.set_result(None)
        while self._releases:
            self._releases.pop()()
