"""Noticing when the lasting troubles of a service begin and end.

Each has a condition for its beginning and a stricter one for its end. In between, as while a
replacement is starting, nothing is said, so that one trouble is not reported again and again.
"""

from aproc._master.core.events import Events
from aproc._master.groups.probe import Probe
from aproc._master.groups.slot import Slot
from aproc._text import plural
from aproc._wire import board


def report(
    events: Events, group: str, slots: list[Slot], lock_trouble: str | None, probe: Probe
) -> None:
    """This runs twice a second, so a healthy worker must cost next to nothing."""
    crashing, troubled, with_long_jobs, dead_letters = None, None, None, 0.0
    for slot in slots:
        if slot.last_exit and slot.has_crashed_repeatedly:
            crashing = slot
        if worker := slot.worker:
            row = worker.health.row
            if worker.trouble:
                troubled = worker
            if row[board.LONG_JOBS]:
                with_long_jobs = worker
            if row[board.DEAD_LETTERS] > dead_letters:
                dead_letters = row[board.DEAD_LETTERS]

    if crashing and crashing.last_exit:
        restarts, how = plural(crashing.restarts, "restart"), crashing.last_exit.reason
        text = f"{group}.{crashing.index} keeps crashing; after {restarts} it {how}"
        events.begin("crash_loop", group, text, **crashing.last_crash)
    elif events.history.is_open("crash_loop", group) and all(slot.has_settled for slot in slots):
        events.recover("crash_loop", group, f"{group} is no longer crashing")

    if reason := lock_trouble or (troubled and troubled.trouble):
        events.begin("unreachable", group, f"{group} cannot do its work: {reason}")
    elif events.history.is_open("unreachable", group) and any(slot.is_ready for slot in slots):
        events.recover("unreachable", group, f"{group} can reach what it needs again")

    if with_long_jobs:
        text = f"{with_long_jobs} has a job with no timeout that has been open for five minutes"
        events.begin("stuck", group, f"{text}; `aproc dump` shows it", pid=with_long_jobs.pid)
    else:
        events.recover("stuck", group, f"{group} no longer has a job that is stuck")

    if dead_letters == board.SOME_WAITING:
        probe.raise_alert(
            "dead_letters", "items went to the dead letters; `aproc queue` shows them"
        )
    elif dead_letters == board.NONE_WAITING:
        probe.end_alert("dead_letters", "its dead letters have been replayed or purged")
