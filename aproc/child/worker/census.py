"""What each of a worker's tasks is: a consumer, the work on an item, or a mere onlooker.

A sighting shows one task alone. This adds when the task came, and what the tasks below it do.
"""

import asyncio
from collections.abc import Callable, Mapping
from itertools import filterfalse
from types import FrameType
from typing import Any
from weakref import WeakSet

from aproc.child.compat import tasks as inside
from aproc.child.loading.project import Project
from aproc.child.worker import sightings
from aproc.child.worker.families import awaits_work, is_a_thread, is_an_errand
from aproc.child.worker.offshoots import Offshoots
from aproc.child.worker.sightings import Sighting
from aproc.child.worker.turns import Loop, Stance

Task = asyncio.Task[Any]


class Census:
    """The tasks of one worker."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        tasks: Callable[[], set[Task]],
        project: Project,
        offshoots: Offshoots,
        is_kept_back: Callable[[Task], bool],
        grace: float,
    ) -> None:
        self.main: Task | None = None
        self.is_taken = False  # the consumers have been looked for
        self.offshoots = offshoots
        self._loop = loop
        self._tasks = tasks
        self._project = project
        self._is_kept_back = is_kept_back
        self._grace = grace
        self._consumers: WeakSet[Task] = WeakSet()

    def find_consumers(self) -> bool:
        """Note the tasks that are in a loop now. True if one that lasts is past its setting up."""
        self.is_taken, found = True, False
        tasks = self.own_tasks()
        if not any(sightings.might_loop(task, self._project) for task in tasks):
            return False
        self.offshoots.fixtures.update(tasks)
        sighted = {task: seen for task in tasks if (seen := self.sight(task, True))}
        handlers = {name for seen in sighted.values() for name in seen.handlers}
        self.offshoots.handlers |= handlers
        for task, seen in sighted.items():
            if not seen.loops:
                continue
            # A handler may loop too, but it was given its item before it began.
            root = seen.root
            is_own = (
                root and root.f_code.co_name not in handlers and not sightings.is_connection(root)
            )
            if task is self.main or (is_own and sightings.began_empty_handed(seen)):
                self._consumers.add(task)
                lasts = any(not loop.sets_up for loop in seen.lasting)
                found |= lasts and seen.stance is not Stance.SETTING_UP
        return found

    def adopt_readers(self) -> None:
        """A consumer that has reconnected has new tasks to read for it, which hold no item."""
        for parent in list(self._consumers):
            seen = self._sight_alone(parent)
            if seen and seen.stance is not Stance.IN_HAND and not seen.has_fanned_out:
                for task in inside.awaited_by(parent):
                    if (child := self._sight_alone(task)) and sightings.reads_a_feed(child):
                        self._consumers.add(task)

    def own_tasks(self) -> set[Task]:
        tasks = self._tasks()
        return tasks.difference(*map(inside.deputies, tasks))

    def sight(self, task: Task, is_consumer: bool = False) -> Sighting | None:
        is_consumer |= task is self.main or task in self._consumers
        seen = self._sight_alone(task, is_consumer)
        if not seen:
            return None
        if seen.stance is Stance.IN_HAND:
            below = () if seen.loops else inside.awaited_by(task)
            only_supervises = below and all(map(self._never_returns, below))
            return seen._replace(stance=Stance.RESTING) if only_supervises else seen
        if seen.has_fanned_out or not (is_consumer or seen.loops):
            has_an_item = seen.has_fanned_out or self.offshoots.came_with_an_item(task, seen)
            if awaits_work(task, has_an_item, self._sight_alone, self._is_kept_back, self._grace):
                return seen._replace(stance=Stance.IN_HAND)
        return seen

    def _sight_alone(self, task: Task, is_consumer: bool = False) -> Sighting | None:
        is_consumer |= task in self._consumers
        seen = sightings.sight(task, self._project, is_consumer, self._grace)
        if seen and self.offshoots.is_a_companion(task, seen):
            return seen._replace(stance=Stance.RESTING)
        return seen

    def _never_returns(self, task: Task) -> bool:
        if self._is_kept_back(task):
            return True
        seen = self._sight_alone(task)
        return bool(seen and (seen.stops or any(loop.endless for loop in seen.lasting)))

    def sight_others(self, than: Task | None = None) -> dict[Task, Sighting]:
        tasks = set(filterfalse(self._is_kept_back, self.own_tasks()))
        tasks -= {than, asyncio.current_task(self._loop)}
        return {task: seen for task in tasks if (seen := self.sight(task))}

    def calls_at_work(self, sighted: Mapping[Task, Sighting]) -> set[FrameType]:
        """Those that were given an item. Each is a frame, since one task may make many."""
        return {
            seen.entry
            for task, seen in sighted.items()
            if self.offshoots.came_with_an_item(task, seen) and seen.is_at_work(self._grace)
        }

    def find_offshoots(self, of: Task | None = None) -> set[Task]:
        return (self.offshoots.among(self.sight_others(of)) | self._errands()) - {self.main}

    def _errands(self) -> set[Task]:
        """Those that came after the start, and have none of the project's code."""
        fixtures = self.offshoots.fixtures
        later = self.own_tasks().difference(fixtures) if fixtures else ()
        return {task for task in later if is_an_errand(task) and not self._sight_alone(task)}

    def errands_for_items(self, sighted: Mapping[Task, Sighting]) -> set[Task]:
        """Not a loop's wait for its item, nor a thread unless a loop starts tasks in each turn."""
        errands = self._errands()
        for task, seen in sighted.items() if errands else ():
            if seen.stops and seen.stance is not Stance.IN_HAND and not seen.has_fanned_out:
                errands -= inside.awaited_by(task)
        if any(seen.lasting[-1].spawns for seen in sighted.values() if seen.lasting):
            return errands
        return set(filterfalse(is_a_thread, errands))

    def have_work_in_hand(self) -> bool:
        """In a server: whether a loop from its start-up, or a call since then, is in mid-turn."""
        for task in self.own_tasks() - {self.main}:
            is_a_fixture = task in self.offshoots.fixtures
            seen = self.sight(task, is_consumer=is_a_fixture)
            if seen and (seen.loops or not is_a_fixture) and seen.is_at_work(self._grace / 2):
                return True
        return False

    def lasting(self, task: Task) -> list[Loop]:
        seen = self.sight(task)
        return seen.lasting if seen else []

    def is_on_its_way_to_an_end(self, task: Task) -> bool:
        """It is at work and in no lasting loop, nor does it wait for a task that never ends."""
        seen = self.sight(task)
        if not seen or not seen.is_at_work(self._grace) or seen.lasting:
            return False
        return not any(each.endless for t in inside.awaited_by(task) for each in self.lasting(t))

    def is_in_a_turn(self, task: Task) -> bool:
        seen = self.sight(task, is_consumer=True)
        return bool(seen and seen.is_at_work(self._grace))
