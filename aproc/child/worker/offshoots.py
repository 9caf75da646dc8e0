"""Keeping a loop from unwinding while the tasks that it started use what its `finally` closes.

Nothing records who started a task, so its source must suggest it. A loop waits only for those that
there were when it stopped, so a stream of new ones cannot keep it for ever.
"""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from aproc.child.compat import tasks as inside
from aproc.child.worker.driver import Driver
from aproc.child.worker.sightings import Sighting, is_connection
from aproc.child.worker.turns import Stance

Task = asyncio.Task[Any]


class Offshoots:
    """The tasks that loops have started for their items, and the loops that are held for them."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.held: dict[asyncio.Future[None], set[Task]] = {}  # with whom each waits for
        self._handlers: set[str] = set()

    def among(self, sighted: Mapping[Task, Sighting]) -> set[Task]:
        """None, if no loop could be held for them."""
        self._handlers.update(*(seen.handlers for seen in sighted.values()))
        room = self.driver.has_room
        return {task for task, seen in sighted.items() if room and self._is_one(seen)}

    def _is_one(self, seen: Sighting) -> bool:
        if seen.stance is not Stance.IN_HAND or seen.stops:
            return False
        # What a server or a client calls, or what loops, may go on until that `finally` ends it.
        loops = any(frame is seen.root and loop.kind != "for" for frame, loop in seen.loops)
        is_plain = seen.root and not loops and not is_connection(seen.root)
        return bool(is_plain) or seen.entry.f_code.co_name in self._handlers

    def hold(self, task: Task, offshoots: set[Task]) -> None:
        until = task.get_loop().create_future()
        self.held[until] = offshoots
        # It is about to be cancelled anyway, and a second cancellation would hit its clean-up.
        inside.intercept_cancel(task, lambda: until not in self.held)
        try:
            self.driver.hold(until)
        finally:
            del self.held[until]

    def let_go(self, busy: Iterable[Task]) -> None:
        """Of each loop that waits for none of these."""
        for until, offshoots in self.held.items():
            if not until.done() and offshoots.isdisjoint(busy):
                until.set_result(None)
