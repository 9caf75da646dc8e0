"""What the master reads of one worker, from shared memory and from the kernel."""

from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from aproc._host import processes
from aproc._life.life import Observed, Phase
from aproc._master.core.rules import Lateness
from aproc._master.core.runtime import log
from aproc._text import seconds
from aproc._wire import board
from aproc._wire.messages import Waiting

if TYPE_CHECKING:
    from aproc._master.process.worker import Worker

_LONG_WAIT = 2.0  # seconds of a drain, after which the log says what it is waiting for


class Health:
    """Finds out that a worker is stuck or spent, and measures it for `status`."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._loop_late = Lateness()
        self._job_late = Lateness()
        self._sample = (worker.life.born, 0.0)  # a time, and the CPU seconds used by then
        self._cpu = 0.0
        self._asked_at = worker.life.born  # to drain
        self._waiting = Waiting()
        self._has_named_its_wait = False
        self._weight = 0  # its own memory, when it was last ready

    def hear(self, waiting: Waiting) -> None:
        worker, before = self._worker, self._waiting
        self._waiting = waiting._replace(place=waiting.place and waiting.place[:500])
        if not self._has_named_its_wait and waiting.place and self._draining_for >= _LONG_WAIT:
            self._has_named_its_wait = True
            log.info("the drain of %s is waiting at %s", worker, self._waiting.place)
        if waiting.overstays and not before.overstays:
            log.warning(
                "%s is still taking new work, %s into its drain, at %s. To end it, have its loop"
                " look at `ctx.stopping`",
                *(worker, seconds(round(self._draining_for)), self._waiting.place),
            )

    @property
    def _draining_for(self) -> float:
        return monotonic() - self._asked_at if self._worker.life.phase is Phase.DRAINING else 0.0

    def count(self, cell: int) -> int:
        return int(board.read(self._worker.row, cell))

    @property
    def running(self) -> int:
        return board.running(self._worker.row)

    @property
    def is_blocked(self) -> bool:
        """Whether it may be waiting for the reader of the log, through no fault of its own."""
        return any(pipe.is_paused for pipe in self._worker.pipes)

    def note_blocking(self) -> None:
        self._worker.row[board.BLOCKED_AT] = inf if self.is_blocked else monotonic()

    def note_a_programs_work(self) -> None:
        """Before a deploy's signal. A program that handles it and stays is finishing its work.

        A server is not given that credit: it may be waiting for an idle client, with its port shut.
        """
        worker, settings = self._worker, self._worker.settings
        if worker.kind.program and worker.is_ready and worker.pid and not settings.has_own_grace:
            heeds = processes.catches(worker.pid, worker.life.terms.stop_signal)
            worker.row[board.TURN] = heeds and not processes.listens(worker.pid)

    def observe(self) -> Observed:
        worker = self._worker
        if worker.life.phase is not Phase.DRAINING:
            self._asked_at = monotonic()
        until = board.busy_until(worker.row, self._asked_at, worker.settings.kill_after)
        return Observed(self.running, inf if worker.kind.batch else until, self.is_blocked)

    def check(self, now: float, witnessed: float) -> None:
        worker = self._worker
        settings, row = worker.settings, worker.row
        deadline, beat = row[board.OVERDUE] or row[board.DEADLINE], row[board.BEAT]
        if 0 < deadline < now or 0 < beat < now:
            self._judge_lateness(deadline, beat, now, 0.0 if self.is_blocked else witnessed)
        if settings.max_age and worker.is_ready and now - worker.life.born >= settings.max_age:
            worker.retire(f"it reached max_age ({seconds(settings.max_age)})")
        if settings.max_memory and not worker.kind.helper and not self._is_starting:
            self._weigh(settings.max_memory)

    @property
    def _is_starting(self) -> bool:
        """Then `start_timeout` covers it."""
        return self._worker.life.phase is Phase.STARTING

    def _judge_lateness(self, deadline: float, beat: float, now: float, witnessed: float) -> None:
        worker, settings = self._worker, self._worker.settings
        # A job that has been given longer may block the loop for that long.
        limit = None if now < deadline < inf or self._is_starting else settings.stall_timeout
        if self._job_late.measure(deadline, now, witnessed) >= settings.kill_after:
            worker.condemn("a job ran past its timeout and could not be cancelled")
        elif limit and self._loop_late.measure(beat, now, witnessed) >= limit:
            worker.condemn(f"its loop was blocked for {seconds(limit)} (stall_timeout)")

    def _weigh(self, limit: int) -> None:
        worker = self._worker
        if not worker.pid:
            return
        used = processes.own_memory(worker.pid, worker.template.pid, worry=limit)
        if worker.is_ready:
            self._weight = used
            if used > limit:
                worker.retire(f"it uses {used >> 20} MiB, above max_memory")
        elif used > max(self._weight, limit) + limit:  # it may finish, but not sink the host
            worker.cut(f"it grew by max_memory again as it drained, to {used >> 20} MiB")

    def figures(self) -> dict[str, Any]:
        """The measured fields of a WorkerStatus."""
        worker, now = self._worker, monotonic()
        process = processes.look_up(worker.pid) if worker.pid else None
        if process and now - self._sample[0] >= 0.5:
            self._cpu = 100 * (process.cpu - self._sample[1]) / (now - self._sample[0])
            self._sample = now, process.cpu
        counts = {
            "jobs": self.count(board.DONE),
            "running": self.running,
            "failed": self.count(board.FAILED),
            "timed_out": self.count(board.TIMED_OUT),
        }
        beat = board.read(worker.row, board.BEAT)
        kind = "plain"
        if worker.kind.program or self.count(board.COOPERATIVE):
            kind = "program" if worker.kind.program else "cooperative"
        return counts | {
            "kind": kind,
            "draining_for": round(self._draining_for, 3),
            "waiting_at": self._waiting.place,
            "takes_work": self._waiting.takes_work,
            "overstays": self._waiting.overstays,
            "uptime": round(now - worker.life.born, 3),
            "cpu": round(self._cpu, 1),
            "cpu_seconds": process.cpu if process else 0.0,
            "memory": process.memory if process else 0,
            "lag": round(max(board.read(worker.row, board.LAG), now - beat if beat else 0), 4),
        }
