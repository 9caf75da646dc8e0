"""Spreading connections evenly over the workers of a group.

The workers share one queue, and left alone the first to wake would take all that is in it. A proxy
then keeps those connections for hours. So each worker publishes its load on the board, and follows
two rules:

1. If it has more connections than another worker, it leaves a new one in the queue. After a few
   milliseconds it takes that anyway, so a blocked worker delays nobody for long.
2. If it has well over its share, as when another worker has just joined, it asks a few HTTP clients
   to connect again.

While clients connect anew for each request there is nothing to spread, so the first rule is
suspended.
"""

from math import inf
from time import monotonic

from aproc._wire.board import HEARTBEAT, LOAD, PEERS, Board, Row

_LONGEST_WAIT = 0.004  # seconds for which a connection is left to a worker that has fewer
# Seconds for which a worker is not waited for again, once it has failed to take a connection.
_PASSED_OVER = 0.05
_BRIEF = 0.1  # seconds; a connection that ends within this was not worth placing
_STREAK = 16  # so many brief connections in a row show that clients do not keep theirs
_SHEDDING_INTERVAL = 0.05
_LATE_BEAT = 0.5  # a worker whose loop is this late is blocked, and cannot take a share
_SLACK = 1.1  # among many connections, a difference within this ratio is not worth a wait

# A proxy may hold many connections and use few. So a load is the number in use, and the number that
# are held only breaks a tie, as this fraction.
_TIE_BREAK = 2.0**-24


class Spread:
    """One worker's connections, and how their number compares with that of its peers."""

    def __init__(self, row: Row, board: Board | None, generation: int) -> None:
        """With no `board` the worker has a queue of its own, or is alone."""
        self.held: dict[object, float] = {}  # the protocol of each connection, and when it came
        self.unused: set[object] = set()  # those of them that have been idle for a while
        self._row = row
        self._board = board
        self._generation = generation
        self._take_anyway_at = inf
        self._passed_over: dict[int, float] = {}  # by row, until when
        self._brief_in_a_row = 0
        self._resting_until = 0.0
        self._shed_at = 0.0
        self._to_shed = 0

    def join(self) -> None:
        self._row[PEERS] = self._generation

    def leave(self) -> None:
        self._row[PEERS] = 0

    def hold(self, connection: object) -> None:
        """Count a connection as in use."""
        self.held.setdefault(connection, monotonic())
        self.unused.discard(connection)
        self.publish()

    def release(self, connection: object) -> None:
        now = monotonic()
        is_brief = now - self.held.pop(connection, 0) < _BRIEF
        self._brief_in_a_row = self._brief_in_a_row + 1 if is_brief else 0
        self._resting_until = now + _BRIEF / 4 if self._brief_in_a_row >= _STREAK else 0
        self.unused.discard(connection)
        self.publish()

    def publish(self) -> None:
        held = len(self.held)
        self._row[LOAD] = held - len(self.unused) + held * _TIE_BREAK

    def _loads(self) -> dict[int, float]:
        """By row, of all that accept for this generation, this worker among them."""
        return self._board.loads(self._generation) if self._board else {}

    def may_take(self) -> bool:
        """Whether to accept a connection that is waiting. If not, ask again in a moment."""
        ours, now = self._row[LOAD], monotonic()
        if ours and now >= self._resting_until:
            passed_over = self._passed_over
            lighter = [
                row
                for row, load in self._loads().items()
                if _is_lighter(load, ours) and now >= passed_over.get(row, 0)
            ]
            if lighter:
                self._take_anyway_at = min(self._take_anyway_at, now + _LONGEST_WAIT)
                if now < self._take_anyway_at:
                    return False
                passed_over.update(dict.fromkeys(lighter, now + _PASSED_OVER))
        self._take_anyway_at = inf
        return True

    def note_an_empty_queue(self) -> None:
        self._take_anyway_at = inf

    def should_shed(self) -> bool:
        """Whether the response that is beginning should close its connection."""
        if (now := monotonic()) >= self._shed_at:
            self._shed_at, self._to_shed = now + _SHEDDING_INTERVAL, self._surplus(now)
        self._to_shed -= 1
        return self._to_shed >= 0

    def _surplus(self, now: float) -> int:
        """How many connections to give up for now: a quarter of those over an even share."""
        board, ours = self._board, int(self._row[LOAD])
        if not board or ours < 2:
            return 0
        loads = self._loads().items()
        counts = [int(load) for row, load in loads if board.row(row)[HEARTBEAT] > now - _LATE_BEAT]
        least = min(counts, default=ours)
        share = sum(counts) / max(len(counts), 1)
        if ours < least + 2 or ours <= least * _SLACK**2 or ours <= share:
            return 0
        return max(int(ours - share) // 4, 1)


def _is_lighter(theirs: float, ours: float) -> bool:
    if ours < 1 / (_SLACK - 1):
        return theirs < ours
    return theirs * _SLACK < ours
