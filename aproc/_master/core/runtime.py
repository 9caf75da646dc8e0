"""What the parts of one supervisor share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from aiorwlock import RWLock

from aproc._config.settings import GroupSettings
from aproc._master.core.events import Events
from aproc._master.io.listeners import Listeners
from aproc._master.io.output import Output
from aproc._wire.protocol import Role
from aproc.timers import Timer, TimerWheel

if TYPE_CHECKING:
    from aproc._master.process.template import Template
    from aproc._master.process.worker import Worker

T = TypeVar("T")

log = logging.getLogger("aproc")

SWEEP = 0.5  # seconds between looks at shared memory; this much is added to any detection


@dataclass(frozen=True)
class Spec:
    """All that it takes to run a group."""

    settings: GroupSettings
    role: Role = Role.WORKER
    args: str | None = None  # a pickle, as Latin-1 text
    path: list[str] | None = None  # a host's sys.path
    main: dict[str, str] | None = None  # where a host's script is
    argv: list[str] | None = None
    attach: Callable[["Worker"], list[int]] | None = None  # more descriptors, given away

    @classmethod
    def of(cls, settings: GroupSettings, **more: Any) -> "Spec":
        return cls(settings, Role.CRON if settings.cron else Role.WORKER, **more)


@dataclass
class Options:
    capture: bool = True  # relay children's output, or let them have our three streams
    log_format: str = "text"
    log_level: str = "info"
    descriptor_limit: int | None = None  # the soft limit that children get
    locks: list[int] = field(default_factory=list)  # the instance's, for every descendant to hold


class Runtime:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.wheel = TimerWheel()
        self.output = Output(options.capture)
        self.listeners = Listeners()
        self.events = Events()
        # Work on one group shares this lock; a reload takes it alone.
        self.lock = RWLock()
        self.templates: set[Template] = set()
        self.workers: set[Worker] = set()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.stopping = False
        self.losses: list[str] = []  # the workers that have ended badly since the stop began
        self._traces: dict[str, float] = {}
        self._swept_at = monotonic()
        self.wheel.every(SWEEP, self._sweep)

    def launch(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that a stop cancels."""
        task = self.loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        if self.stopping:
            task.cancel()
        return task

    def deadline(self, delay: float, callback: Callable[[], object]) -> Timer:
        """A timer for a child's time. If we were stopped meanwhile, so was it, and it gets more."""

        def fire() -> object:
            if monotonic() - timer.deadline < 2 * SWEEP:
                return callback()
            timer.reset(min(delay, 5))
            return None

        timer = self.wheel.call_later(delay, fire)
        return timer

    def unseen(self, trace: str) -> str:
        """The traceback on a line of its own, or nothing if the log has shown it this minute."""
        now = monotonic()
        self._traces = {old: at for old, at in [*self._traces.items()][-32:] if at > now - 60}
        if not trace or trace in self._traces:
            return ""
        self._traces[trace] = now
        return "\n" + trace.rstrip()

    def forget_traces(self) -> None:
        self._traces.clear()

    def _sweep(self) -> None:
        now = monotonic()
        witnessed = 0.0 if self.output.blocked else min(now - self._swept_at, 2 * SWEEP)
        self._swept_at = now
        for worker in list(self.workers):
            worker.health.check(now, witnessed)
