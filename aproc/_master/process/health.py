"""What the master reads of one worker, from shared memory and from the kernel."""

from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from aproc._host import system
from aproc._master.core.lifecycle import Observed, Phase
from aproc._master.core.rules import Lateness
from aproc._text import seconds
from aproc._wire import board

if TYPE_CHECKING:
    from aproc._master.process.worker import Worker


class Health:
    """Finds out that a worker is stuck or spent, and measures it for `status`."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._loop_late = Lateness()
        self._job_late = Lateness()
        self._sample = (worker.life.born, 0.0)  # a time, and the CPU seconds used by then
        self._cpu = 0.0

    def count(self, cell: int) -> int:
        return int(board.read(self._worker.row, cell))

    @property
    def running(self) -> int:
        return board.running(self._worker.row)

    def observe(self) -> Observed:
        running = self.running
        blocked = self._worker.generation.runtime.output.blocked
        return Observed(running, inf if running or self._worker.kind.batch else 0.0, blocked)

    def check(self, now: float, witnessed: float) -> None:
        worker = self._worker
        settings, row = worker.settings, worker.row
        limit = settings.stall_timeout
        deadline = row[board.OVERDUE] or row[board.DEADLINE]
        if self._job_late.measure(deadline, now, witnessed) >= settings.kill_after:
            worker.condemn("a job ran past its timeout and could not be cancelled")
        elif worker.life.phase is Phase.STARTING:
            return  # start_timeout covers it
        elif limit and self._loop_late.measure(row[board.BEAT], now, witnessed) >= limit:
            worker.condemn(f"its loop was blocked for {seconds(limit)} (stall_timeout)")
        if not worker.is_ready or worker.life.retiring or not worker.pid:
            return
        if settings.max_age and now - worker.life.born >= settings.max_age:
            worker.retire(f"it reached max_age ({seconds(settings.max_age)})")
        elif settings.max_memory:
            process = system.process(worker.pid)
            if process and process.memory > settings.max_memory:
                worker.retire(f"it uses {process.memory >> 20} MiB, above max_memory")

    def figures(self) -> dict[str, Any]:
        """The measured fields of a WorkerStatus."""
        worker, now = self._worker, monotonic()
        process = system.process(worker.pid) if worker.pid else None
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
            "uptime": round(now - worker.life.born, 3),
            "cpu": round(self._cpu, 1),
            "cpu_seconds": process.cpu if process else 0.0,
            "memory": process.memory if process else 0,
            "lag": round(max(board.read(worker.row, board.LAG), now - beat if beat else 0), 4),
        }
