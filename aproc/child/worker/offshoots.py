"""Keeping a loop from unwinding while other tasks still need what its `finally` closes.

Those are the tasks that it started for its items, and those that it feeds through a queue. Nothing
records who started a task, so its source must suggest it. A loop waits only for those that there
were when it stopped, so a stream of new ones cannot keep it for ever.
"""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakSet

from aproc.child.compat import tasks as inside
from aproc.child.worker.driver import Driver
from aproc.child.worker.sightings import Sighting, is_connection
from aproc.child.worker.turns import Stance

Task = asyncio.Task[Any]


class Offshoots:
    """The tasks that work on a loop's items, and the loops that are held for them."""

    def __init__(self, driver: Driver) -> None:
        self.held: dict[asyncio.Future[None], set[Task]] = {}  # with whom each waits for
        self.fixtures: WeakSet[Task] = WeakSet()  # those that came with the worker's start
        self._driver = driver
        self.handlers: set[str] = set()  # the functions that loops give their items to

    def among(self, sighted: Mapping[Task, Sighting]) -> set[Task]:
        self.handlers.update(*(seen.handlers for seen in sighted.values()))
        return {task for task, seen in sighted.items() if self._is_one(task, seen)}

    def _is_one(self, task: Task, seen: Sighting) -> bool:
        if seen.stance is not Stance.IN_HAND or seen.stops:
            return False
        if seen.backlog is not None or seen.entry.f_code.co_name in self.handlers:
            return True
        # What a server or a client calls, or what loops, may go on until that `finally` ends it.
        loops = any(frame is seen.root and loop.kind != "for" for frame, loop in seen.loops)
        return bool(seen.root and not (loops or is_connection(seen.root) or task in self.fixtures))

    def is_a_companion(self, task: Task, seen: Sighting) -> bool:
        """It has been there from the start, and only waits to be told of the end."""
        is_idle = seen.awaits_an_event and not seen.loops and task in self.fixtures
        return is_idle and seen.entry.f_code.co_name not in self.handlers

    def came_with_an_item(self, task: Task, seen: Sighting) -> bool:
        is_later = bool(self.fixtures) and task not in self.fixtures
        is_called = not seen.root or is_connection(seen.root)  # by a client or a server
        return is_later or is_called or seen.entry.f_code.co_name in self.handlers

    def prepare(self, task: Task | None) -> None:
        """So that it can be held, from its next step on."""
        if self._driver.has_room:
            self._driver.set_aside(task)

    def must_prepare(self, offshoots: set[Task]) -> bool:
        return bool(offshoots) and self._driver.has_room and not self._driver.is_between_runs

    def hold(self, task: Task, offshoots: set[Task]) -> None:
        """The task that is running, if it can be. No other could enter its context meanwhile."""
        context = inside.context_of(task)
        is_shared = any(inside.context_of(other) is context for other in offshoots)
        if offshoots and self._driver.has_room and not is_shared:
            self.held[until := task.get_loop().create_future()] = offshoots
            try:
                with inside.deaf(task):
                    self._driver.hold(until)
            finally:
                del self.held[until]

    def let_go(self, busy: Iterable[Task] | None) -> None:
        """Of each loop that waits for none of these, or with None of all."""
        for until, offshoots in self.held.items():
            begun = all(map(inside.has_begun, offshoots))
            if not until.done() and (busy is None or (begun and offshoots.isdisjoint(busy))):
                until.set_result(None)
