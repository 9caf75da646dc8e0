"""Shared memory in which each worker keeps its counters, so that a job costs no message.

This memory is called the board. Each template has one, with a row for each of its workers. The
worker writes its row, and the master and the worker's peers read it. Cells are stored through a
typed memoryview, since that writes each in one piece and `struct.pack_into` does not.
"""

import mmap
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeAlias

Row: TypeAlias = "memoryview[float]"

(
    DONE,
    FAILED,
    TIMED_OUT,
    STARTED,
    DEADLINE,  # the deadline of the next job to time out; 0 or infinity if there is none
    OVERDUE,  # the deadline of the oldest cancelled job that has not ended; 0 if there is none
    HEARTBEAT,  # when the event loop must next write this cell; 0 while it is not watched
    LAG,
    COOPERATIVE,  # 1 once the worker watches for a drain itself, as with `ctx.stopping`
    CONNECTIONS,  # how many of the open jobs are connections that merely stay open
    WORK_IN_HAND,  # 1 while a draining worker has work that is no job, such as a turn of a loop
    LAST_DEADLINE,  # the latest deadline of the jobs that were open when the drain began
    DEAD,  # items that it has sent to the dead letters
    SECONDS,  # the total time that its jobs have taken
    # The master writes these.
    SIGNALLED,  # how much of a program has been asked to end; 0 if none of it
    BLOCKED_AT,  # when the worker last had to wait for the reader of the log
) = range(16)

# The cells after those count the jobs that took up to each of these times, and then longer.
BOUNDS = [ms / 1000 for ms in (1, 2.5, 5, 10, 25, 50, 100, 250, 500)]
BOUNDS += [1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0]
BUCKETS = range(16, 16 + len(BOUNDS) + 1)

# The worker writes these too.
IMPORTING = BUCKETS.stop  # 1 while it imports the app, and so has no work in hand
PEERS = IMPORTING + 1  # the id of its generation, while it accepts connections; otherwise 0
LOAD = IMPORTING + 2  # its connections, as http/spreading.py counts them
CONSUMERS = IMPORTING + 3  # how many of aproc's own queues it is consuming
DEAD_LETTERS = IMPORTING + 4  # whether those queues have dead letters; 0 if it does not know
LONG_JOBS = IMPORTING + 5  # how many of its jobs have no timeout and have been open for very long

TOP_PROCESS, WHOLE_GROUP = 1.0, 2.0
NONE_WAITING, SOME_WAITING = 1.0, 2.0

LONGEST_DRAIN = 3600.0  # seconds for which a patient drain waits for a job that has no timeout

WIDTH = 40  # whole cache lines, so that neighbours share none
ROWS = 8192
_ROWS_IN_USE = ROWS * WIDTH  # one more cell, after the last row
SIZE = (_ROWS_IN_USE + 1) * 8


class Board:
    """The rows of one template's workers."""

    def __init__(self, fd: int) -> None:
        self._cells = memoryview(mmap.mmap(fd, SIZE)).cast("d")

    def row(self, number: int) -> Row:
        return self._cells[number * WIDTH : (number + 1) * WIDTH]

    def clear(self, number: int) -> None:
        """In the master, before it gives a worker this row."""
        self.row(number)[:] = private_row()
        self._cells[_ROWS_IN_USE] = max(read(self._cells, _ROWS_IN_USE), number + 1)

    def loads(self, generation: int) -> dict[int, float]:
        """By row, the load of each worker that accepts connections for a generation."""
        cells = self._cells
        ids = cells[PEERS : int(cells[_ROWS_IN_USE]) * WIDTH : WIDTH].tolist()
        return {row: cells[row * WIDTH + LOAD] for row, id in enumerate(ids) if id == generation}


def private_row() -> Row:
    return memoryview(bytearray(WIDTH * 8)).cast("d")


def running(row: Row) -> int:
    """How many jobs are open. This is worked out from the counters, to save each job a write."""
    # The counters are copied in one step. Read one by one, they could show a job as open that began
    # and ended between two reads.
    cells = row[: STARTED + 1].tolist()
    ended = read(cells, DONE) + read(cells, FAILED) + read(cells, TIMED_OUT)
    return max(int(read(cells, STARTED) - ended), 0)


def bucket_of(seconds: float) -> int:
    return BUCKETS.start + bisect_left(BOUNDS, seconds)


def has_open_jobs(row: Row) -> bool:
    """Whether a job is open, apart from connections that merely stay open."""
    return running(row) > read(row, CONNECTIONS)


def busy_until(row: Row, asked_at: float, kill_after: float) -> float:
    """How long a patient drain that began at `asked_at` should wait. 0 if nothing is in hand."""
    if not (has_open_jobs(row) or read(row, WORK_IN_HAND)):
        return 0.0
    return max(asked_at + LONGEST_DRAIN, read(row, LAST_DEADLINE) + kill_after)


def read(row: Sequence[float], cell: int) -> float:
    """Read a cell. A worker can write anything there, so a value that is out of range gives 0."""
    value = row[cell]
    return value if 0 <= value < 2**53 else 0.0
