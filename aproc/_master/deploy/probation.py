"""When a new worker has proved itself, so that a deploy may let it replace a good one.

A Python worker has proved itself once it is ready and has run for a second since its import.

A program says nothing of its import, or says READY=1 before it, as gunicorn does. So unless it has
a `ready_check`, the first new one must live for five seconds and must then have gone quiet. One
that is still computing or reading the disk may still be starting, and may yet fail.
"""

from collections import deque
from time import monotonic
from typing import NamedTuple

from aproc._host import processes
from aproc._life.lifecycle import began
from aproc._master.core import rules
from aproc._master.core.runtime import log
from aproc._master.core.tasks import wait_briefly
from aproc._master.groups.slot import Slot
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Worker
from aproc._text import seconds
from aproc.errors import StartError

# Looks in a second. A program is quiet if it was idle at most of the last so many.
_LOOKS = 10


class Probation(NamedTuple):
    """What a new worker has to get through."""

    seconds: float
    must_go_quiet: bool = False


def probation_of(generation: Generation, is_first: bool) -> Probation:
    if is_first and generation.spec.kind.program and not generation.settings.ready_check:
        return Probation(rules.PROGRAM_PROBATION, must_go_quiet=True)
    return Probation(rules.PROBATION)


async def await_probation(worker: Worker, probation: Probation) -> None:
    """Raises StartError unless the worker becomes ready, and stays so for its probation."""
    await worker.decided.wait()
    if worker.is_ready:
        await _watch(worker, probation)
    if not worker.is_ready:
        raise unproven(worker)


async def await_first_workers(slots: list[Slot], generation: Generation) -> None:
    """Put the workers of a new group through probation. One may finish, but none may fail."""
    for worker in [slot.worker for slot in slots if slot.worker]:
        await _watch(worker, probation_of(generation, is_first=True))
    for slot in slots:
        if (last := slot.last_exit) and last.failed:
            name = f"{generation.settings.name}.{slot.index}"
            raise StartError(f"the new {name} {last.reason}", last.trace)


async def _watch(worker: Worker, probation: Probation) -> None:
    """Return when the probation is over, or the worker has ended."""
    ends_at = began(worker.life, monotonic()) + probation.seconds
    if probation.must_go_quiet:
        await wait_briefly(worker.gone, until=ends_at - 1)
        await _await_quiet(worker)
    await wait_briefly(worker.gone, until=ends_at)


async def _await_quiet(worker: Worker) -> None:
    """Wait for a program to go quiet, but not past `start_timeout`.

    Some never do, such as a consumer that has a backlog.
    """
    limit, has_said = worker.settings.start_timeout, False
    was_busy: deque[bool] = deque(maxlen=_LOOKS)
    while worker.pid and worker.is_ready and monotonic() < worker.life.born + limit:
        was_busy.append(processes.is_busy(worker.pid))
        if len(was_busy) == _LOOKS:
            if sum(was_busy) < _LOOKS / 2 and not was_busy[-1]:
                return
            if not has_said:
                has_said = True
                log.info(
                    "%s is busy, so it may still be starting. Waiting up to %s (start_timeout)"
                    " for it to go quiet; a ready_check would decide sooner",
                    *(worker, seconds(limit)),
                )
        await wait_briefly(worker.gone, until=monotonic() + 1 / _LOOKS)


def unproven(worker: Worker) -> StartError:
    if worker.exit:
        return StartError(f"the new {worker} {worker.exit.reason}", worker.exit.trace)
    return StartError(f"the new {worker} was drained: {worker.life.drained}")
