"""The rules for slots and groups, as functions of values and of the time they are given. No I/O."""

import math
from collections import deque
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._text import seconds

HEALTHY_AFTER = 10.0  # a worker that lives this long clears its slot's failures
PROBATION = 1.0  # seconds that a new worker must run after its import, before a reload trusts it
PROGRAM_PROBATION = 5.0  # the same for a group's first new program, unless that has a ready_check
START_TRIES = 3  # crashes in a row, each soon after its start, make a crash loop


def is_stop_first(settings: GroupSettings) -> bool:
    return not settings.cron and (settings.singleton or settings.surge == 0)


def in_waves(groups: list[GroupSettings]) -> list[list[GroupSettings]]:
    """Sort groups into waves, so that each is `after` only groups of the earlier waves."""
    waves = []
    while groups:
        waiting = {group.name for group in groups}
        waves.append([group for group in groups if waiting.isdisjoint(group.after)] or groups)
        groups = [group for group in groups if group not in waves[-1]]
    return waves


def with_dependants(names: set[str], groups: list[GroupSettings]) -> set[str]:
    """These groups, and all that are `after` any of them, directly or not."""
    while more := {group.name for group in groups if not names.isdisjoint(group.after)} - names:
        names = names | more
    return names


def with_dependencies(names: set[str], groups: list[GroupSettings]) -> set[str]:
    """These groups, and all that any of them is `after`, directly or not."""
    while more := {name for group in groups if group.name in names for name in group.after} - names:
        names = names | more
    return names


def restarts(policy: str, failed: bool) -> bool:
    return policy == "always" or (policy == "on-failure" and failed)


def backoff(failures: int, cap: float, jitter: float) -> float:
    """The wait after this many failures in a row; `jitter` is a random number from 0 to 1."""
    if failures <= 1:
        return 0.0
    return min(0.1 * 2.0 ** min(failures - 2, 64), cap) * (1 - jitter / 5)


def short_life(settings: GroupSettings) -> float:
    """A crash within this time counts towards a crash loop.

    A program does not say when it has finished starting, so it is given all of `start_timeout`.
    """
    return max(settings.start_timeout, HEALTHY_AFTER) if settings.command else HEALTHY_AFTER


def recovery_time(short_lives: list[float]) -> float:
    """How long a slot's next worker must live to end a crash loop. It is 0 if there is none."""
    return 1.5 * max(short_lives) + 0.5 if len(short_lives) >= START_TRIES else 0.0


def recycling_width(count: int) -> int:
    """How many workers of a group may be recycled at one time."""
    return max(1, count // 4)


def next_count(now: int, configured: int, new: GroupSettings) -> int:
    """A count that was set by hand stays, unless the new settings ask for a different one."""
    if new.scale:
        return int(min(max(now, new.scale["min"]), new.scale["max"]))
    return now if new.count == configured and not new.singleton else new.count


class Interrupts:
    """Tells a real second Ctrl+C from an echo, since `timeout` and npm pass the first one on."""

    def __init__(self) -> None:
        self._first = math.inf

    def is_a_second_press(self, now: float) -> bool:
        self._first = min(self._first, now)
        return now - self._first > 0.25


class RestartBudget:
    """Counts the restarts of one group within `restart_window`, for `max_restarts`."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def spend(self, now: float, limit: int | None, window: float) -> bool:
        """False if one more restart would be too many."""
        if limit is None:
            return True
        while self._times and self._times[0] <= now - window:
            self._times.popleft()
        self._times.append(now)
        return len(self._times) <= limit


class Lateness:
    """For how long a deadline has been missed, counting only the time that the master has watched.

    If the master was paused or the host was asleep, so was the worker, and it is not to blame.
    """

    __slots__ = ("_deadline", "_late")

    def __init__(self) -> None:
        self._deadline = self._late = 0.0

    def measure(self, deadline: float, now: float, watched: float) -> float:
        if deadline != self._deadline:
            self._deadline, self._late = deadline, 0.0
        if 0 < deadline < now:
            self._late += min(watched, now - deadline)
        return self._late


class Scaler:
    """Follows a backlog. It adds workers at once, and removes half the excess each `down_after`."""

    def __init__(self) -> None:
        self._low_since: float | None = None
        self._peak = 0

    def count(self, rule: dict[str, Any], current: int, backlog: int, now: float) -> int:
        wanted: int = min(max(-(-backlog // rule["per_worker"]), rule["min"]), rule["max"])
        if wanted >= current:
            self._low_since = None
            return wanted
        if self._low_since is None:
            self._low_since, self._peak = now, wanted
        self._peak = max(self._peak, wanted)
        if now - self._low_since < rule["down_after"]:
            return current
        self._low_since = None
        return current - math.ceil((current - self._peak) / 2)


class Alarm:
    """Says when a backlog, or a probe that is failing, has gone on for long enough to report."""

    def __init__(self) -> None:
        self._since: float | None = None

    def observe(
        self, rule: dict[str, Any], reading: int | str, now: float
    ) -> tuple[bool, str] | None:
        """`reading` is the backlog, or why the probe failed.

        Returns whether there is trouble, with the words for that, or None if it is too soon to say.
        """
        if isinstance(reading, int) and reading <= rule["above"]:
            self._since = None
            return False, f"the backlog is {reading}"
        self._since = now if self._since is None else self._since
        if now - self._since < rule["for"]:
            return None
        if isinstance(reading, str):
            return True, f"the backlog probe is failing: {reading}"
        return True, f"the backlog is {reading}, above {rule['above']} for {seconds(rule['for'])}"
