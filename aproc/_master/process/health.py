"""What the master reads of one worker, from shared memory and from the kernel."""

from math import inf
from time import monotonic
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._host import processes
from aproc._life.life import Cancel, DumpAndKill, Event, Life, Observed, Phase
from aproc._master.core.rules import Lateness
from aproc._master.core.runtime import log
from aproc._master.io.output import Pipe
from aproc._text import seconds
from aproc._wire import board
from aproc._wire.messages import Retire, Waiting

_LONG_WAIT = 2.0  # seconds of a drain, after which the log says what it is waiting for


class Health:
    """Finds out when a worker is stuck or is due for recycling, and measures it for `status`."""

    def __init__(self, settings: GroupSettings, born: float, pipes: list[Pipe]) -> None:
        self.row = board.private_row()  # until the worker has one on its template's board
        self.drain_began_at = born  # until a drain has begun, this follows the clock
        self._settings = settings
        self._pipes = pipes
        self._loop_late = Lateness()
        self._job_late = Lateness()
        self._sample = (born, 0.0)  # a time, and the CPU seconds used by then
        self._cpu = 0.0
        self._waiting = Waiting()
        self._has_named_its_wait = False
        self._memory_when_ready = 0  # its own memory, when it was last ready

    def hear(self, waiting: Waiting, life: Life, name: str) -> None:
        before, lasted = self._waiting, self._draining_for(life)
        self._waiting = waiting._replace(place=waiting.place and waiting.place[:500])
        if not self._has_named_its_wait and waiting.place and lasted >= _LONG_WAIT:
            self._has_named_its_wait = True
            log.info("the drain of %s is waiting at %s", name, self._waiting.place)
        if waiting.overstays and not before.overstays:
            log.warning(
                "%s is still taking new work, %s into its drain, at %s. To end it, have its loop"
                " look at `ctx.stopping`",
                *(name, seconds(round(lasted)), self._waiting.place),
            )

    def _draining_for(self, life: Life) -> float:
        return monotonic() - self.drain_began_at if life.phase is Phase.DRAINING else 0.0

    def count(self, cell: int) -> int:
        return int(board.read(self.row, cell))

    @property
    def is_blocked(self) -> bool:
        """Whether it may be waiting for the reader of the log, through no fault of its own."""
        return any(pipe.is_paused for pipe in self._pipes)

    def note_blocking(self) -> None:
        self.row[board.BLOCKED_AT] = inf if self.is_blocked else monotonic()

    def note_a_programs_work(self, life: Life, pid: int | None) -> None:
        """Before a deploy signals a program, decide whether it counts as having work in hand.

        aproc cannot see a program's work. One that handles the signal and stays is taken to be
        finishing some.

        That does not hold for a server, which may only be waiting for an idle client with its port
        shut.
        """
        is_a_ready_program = life.terms.kind.program and life.phase is Phase.READY
        if is_a_ready_program and pid and not self._settings.has_own_grace:
            heeds = processes.catches(pid, life.terms.stop_signal)
            self.row[board.WORK_IN_HAND] = heeds and not processes.listens(pid)

    def observe(self, life: Life, was_called_off: bool) -> Observed:
        if life.phase is not Phase.DRAINING:
            self.drain_began_at = monotonic()
        until = board.busy_until(self.row, self.drain_began_at, self._settings.kill_after)
        # A successor that never got ready may hang in its start-up, which can look like a turn of a
        # loop. So only its jobs count as work in hand.
        if was_called_off and not board.has_open_jobs(self.row):
            until = 0.0
        is_one_job = life.terms.kind.batch
        return Observed(board.running(self.row), inf if is_one_job else until, self.is_blocked)

    def check_time(self, life: Life, now: float, watched: float) -> Event | None:
        """The event that ends the worker, if it is stuck or has reached `max_age`."""
        settings, row = self._settings, self.row
        deadline, beat = row[board.OVERDUE] or row[board.DEADLINE], row[board.HEARTBEAT]
        if 0 < deadline < now or 0 < beat < now:
            watched = 0.0 if self.is_blocked else watched
            if self._job_late.measure(deadline, now, watched) >= settings.kill_after:
                return DumpAndKill("a job ran past its timeout and could not be cancelled")
            # A job that has a later deadline may block the loop until then, and a worker that is
            # still starting is covered by `start_timeout`.
            is_excused = now < deadline < inf or life.phase is Phase.STARTING
            limit = None if is_excused else settings.stall_timeout
            if limit and self._loop_late.measure(beat, now, watched) >= limit:
                return DumpAndKill(f"its loop was blocked for {seconds(limit)} (stall_timeout)")
        if settings.max_age and life.phase is Phase.READY and now - life.born >= settings.max_age:
            return Retire(f"it reached max_age ({seconds(settings.max_age)})")
        return None

    def check_memory(self, life: Life, pid: int, template: int) -> Event | None:
        """The event that ends the worker, if it has outgrown `max_memory`."""
        limit = self._settings.max_memory
        if not limit or life.terms.kind.helper or life.phase is Phase.STARTING:
            return None
        used = processes.own_memory(pid, template, threshold=limit)
        if life.phase is Phase.READY:
            self._memory_when_ready = used
            if used > limit:
                return Retire(f"it uses {used >> 20} MiB, above max_memory")
        elif used > max(self._memory_when_ready, limit) + limit:
            # A draining worker may finish its work, but not use up the host's memory.
            return Cancel(f"it grew by max_memory again as it drained, to {used >> 20} MiB")
        return None

    def figures(self, life: Life, pid: int | None) -> dict[str, Any]:
        """The measured fields of a WorkerStatus."""
        now, process = monotonic(), processes.look_up(pid) if pid else None
        if process and now - self._sample[0] >= 0.5:
            self._cpu = 100 * (process.cpu - self._sample[1]) / (now - self._sample[0])
            self._sample = now, process.cpu
        beat = board.read(self.row, board.HEARTBEAT)
        kind = "cooperative" if self.count(board.COOPERATIVE) else "plain"
        return {
            "jobs": self.count(board.DONE),
            "running": board.running(self.row),
            "failed": self.count(board.FAILED),
            "timed_out": self.count(board.TIMED_OUT),
            "kind": "program" if life.terms.kind.program else kind,
            "draining_for": round(self._draining_for(life), 3),
            "waiting_at": self._waiting.place,
            "takes_work": self._waiting.takes_work,
            "overstays": self._waiting.overstays,
            "uptime": round(now - life.born, 3),
            "cpu": round(self._cpu, 1),
            "cpu_seconds": process.cpu if process else 0.0,
            "memory": process.memory if process else 0,
            "lag": round(max(board.read(self.row, board.LAG), now - beat if beat else 0), 4),
        }
