"""What the parts of one supervisor share."""

import asyncio
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import Any, Protocol, TypeVar

from aiorwlock import RWLock

from aproc._config.settings import GroupSettings
from aproc._host.launcher import own_interpreter
from aproc._life.life import Change
from aproc._master.core.events import Events
from aproc._master.io.listeners import Listeners
from aproc._master.io.output import Output
from aproc._master.io.spawn import Boot, Spawned, spawn_template
from aproc._wire.kinds import Kind, kind_of
from aproc._wire.messages import Caller
from aproc.errors import AprocError, Restarting
from aproc.timers import Timer, TimerWheel

T = TypeVar("T")

log = logging.getLogger("aproc")

SWEEP = 0.5  # seconds between looks at shared memory; this much is added to any detection


class WorkerObserver(Protocol):
    """An object outside the core that deals with a group's workers directly, as a Pool does."""

    def attach(self, worker: Any) -> list[int]:
        """Descriptors for a worker that is about to be forked. The caller closes them."""

    def on_change(self, worker: Any, change: Change) -> None:
        """Called after the group has counted the change, and before the slot acts on it."""


@dataclass(frozen=True)
class Spec:
    """All that it takes to run a group."""

    settings: GroupSettings
    kind: Kind
    caller: Caller = field(default_factory=Caller)
    observer: WorkerObserver | None = None
    starts_by_itself: bool = True  # if False, the group is created stopped, as with --only

    @classmethod
    def of(cls, settings: GroupSettings, **more: Any) -> "Spec":
        return cls(settings, kind_of(settings), **more)


@dataclass
class Options:
    """How the master's children are to be run. The command and `Supervisor` choose differently."""

    capture: bool = True  # relay the children's output; if False, they share our three streams
    debug: bool = field(default=False, kw_only=True)  # let workers read the terminal
    log_labels: bool = field(default=False, kw_only=True)
    log_format: str = "text"
    log_level: str = "info"
    descriptor_limit: int | None = None  # the soft limit that children get
    # the instance's locks, which every descendant holds too
    locks: list[int] = field(default_factory=list)
    # Templates that were started before the event loop, to save time.
    early: list[tuple[Boot, Spawned]] = field(default_factory=list)
    interpreter: Callable[[], str] = own_interpreter  # the Python for a generation that loads now


class Mode(Enum):
    """What a supervisor as a whole is doing. Only a running one starts processes."""

    RUNNING = auto()
    HANDING_OVER = auto()  # to the master that a restart will turn it into
    STOPPING = auto()


class Runtime:
    """The loop, the clock, the I/O and the live processes of one supervisor."""

    def __init__(self, options: Options, on_fault: Callable[[AprocError], None]) -> None:
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.wheel = TimerWheel()
        self.output = Output(options.capture, options.log_labels)
        self.listeners = Listeners()
        self.events = Events()
        self.serials = itertools.count(1)  # ids for workers and generations
        self.tasks: set[asyncio.Task[Any]] = set()  # those that a stop cancels
        self.mode = Mode.RUNNING
        self.on_trouble: Callable[[], None] = lambda: None  # a worker or a template has failed
        self.on_reaped: dict[int, Callable[[int], None]] = {}  # by the PID of some other child
        self.stop_by: tuple[float, float] | None = None  # when a stop's grace ends, and all of it
        self.cut_off_lists: dict[object, list[str]] = {}
        self.losses: list[str] = []  # the workers that have ended badly since the stop began
        self._on_fault = on_fault
        self._lasting: set[asyncio.Task[Any]] = set()
        self._traces: dict[str, float] = {}
        self._lock = RWLock()
        self._live: defaultdict[type, set[Any]] = defaultdict(set)

    def live(self, sort: type[T]) -> set[T]:
        """The workers, or the templates, that have not ended. Each adds and removes itself."""
        return self._live[sort]

    @asynccontextmanager
    async def locked(self, *, alone: bool = False) -> AsyncIterator[None]:
        """Work on one group shares the supervisor's lock, and a deploy takes it `alone`.

        Raises Restarting if a restart has had the lock first.
        """
        async with self._lock.writer if alone else self._lock.reader:
            if self.mode is Mode.HANDING_OVER:
                raise Restarting("the master is restarting")
            yield

    def spawn(self, boot: Boot) -> Spawned:
        early = self.options.early
        for place, (wanted, _) in enumerate(early):
            if wanted == boot:
                return early.pop(place)[1]
        return spawn_template(boot, self.output.pipes)

    def dismiss_early(self) -> None:
        """End the templates that were started early and not needed, by closing their channels."""
        while self.options.early:
            _, (_, sock, lifeline, output) = self.options.early.pop()
            sock.close()
            for fd in (lifeline, *output):
                os.close(fd)

    @contextmanager
    def fatal_on_error(self) -> Iterator[None]:
        """Stop the master if the block raises.

        This is for code that supervision depends on. After an error there, no state can be trusted.
        """
        try:
            yield
        except Exception as error:
            self.fault(error)

    def fault(self, error: BaseException) -> None:
        log.critical("aproc has a fault of its own, and cannot go on supervising", exc_info=error)
        failure = AprocError(f"aproc stopped on a fault of its own: {error!r}")
        self.loop.call_soon(self._on_fault, failure)

    def launch(self, work: Coroutine[Any, Any, T], through_stop: bool = False) -> asyncio.Task[T]:
        """Start a task that nobody awaits.

        Since nobody would see its error, one stops the master.
        """
        task = self.loop.create_task(work)
        task.add_done_callback(self._check)
        return self._keep(task, self._lasting) if through_stop else self.track(task)

    def track(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        """Have a stop cancel this task, and wait for it."""
        if self.stopping:
            task.cancel()
        return self._keep(task, self.tasks)

    @staticmethod
    def _keep(task: asyncio.Task[T], among: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
        among.add(task)
        task.add_done_callback(among.discard)
        return task

    def _check(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        # Work that a restart has interrupted is taken up again by the next master.
        if error and not isinstance(error, Restarting):
            self.fault(error)

    async def wind_down(self) -> None:
        """Cancel the remaining tasks and close what is open. The last child must have ended."""
        for task in self._lasting:
            task.cancel()
        if self._lasting:
            await asyncio.wait(self._lasting)
        self.listeners.close_unused()
        self.wheel.close()
        self.events.end()

    def deadline(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Set a time limit for a child process.

        A timer that fires very late shows that the master was paused. The child probably was too,
        so it gets more time.
        """

        def fire() -> object:
            if monotonic() - timer.deadline < 2 * SWEEP:
                return callback()
            timer.reset(min(delay, 5))
            return None

        timer = self.wheel.call_later(delay, fire)
        return timer

    @property
    def stopping(self) -> bool:
        return self.mode is Mode.STOPPING

    @property
    def may_fork(self) -> bool:
        return self.mode is Mode.RUNNING

    def time_left(self) -> tuple[float, float]:
        """The most grace and kill_after that a drain which begins now can have."""
        if not self.stop_by:
            return inf, inf
        grace, whole = (max(moment - monotonic(), 0) for moment in self.stop_by)
        grace = max(grace, whole / 2)
        return round(grace, 1), max(whole - grace, 0.1)

    def trace_unless_logged(self, trace: str) -> str:
        """The traceback on a line of its own, or nothing if the log has shown it this minute."""
        now = monotonic()
        self._traces = {old: at for old, at in [*self._traces.items()][-32:] if at > now - 60}
        if not trace or trace in self._traces:
            return ""
        self._traces[trace] = now
        return "\n" + trace.rstrip()

    def as_trace(self, lines: list[str]) -> str:
        """A program's last output, to show in place of a traceback. The log will not repeat it."""
        self.trace_unless_logged(text := "\n".join(lines[-20:]))
        return text

    @contextmanager
    def collecting_cut_offs(self) -> Iterator[list[str]]:
        """Collect a line for each program that drains too slowly and is cut off meanwhile."""
        self.cut_off_lists[key := object()] = []
        try:
            yield self.cut_off_lists[key]
        finally:
            del self.cut_off_lists[key]

    def forget_traces(self) -> None:
        self._traces.clear()
