"""Threads for code that blocks: WSGI apps, and a consumer's plain handlers.

A thread cannot be cancelled. So one that outlives its job is given up for lost: its stack is
logged, another takes its place for now, and the worker asks to be replaced.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from aproc._child.compat import cpython
from aproc._child.worker import stacks

if TYPE_CHECKING:
    from aproc._child.worker.internals import Internals

T = TypeVar("T")


class ThreadCall:
    """One piece of work for a thread."""

    thread = 0  # the one that has taken it
    began = 0.0
    is_dropped = False  # nobody wants it begun any more
    is_lost = False

    def run(self) -> None:
        """Must not raise."""
        raise NotImplementedError


class Threads:
    """Runs at most `count` calls at a time, in the order in which they came."""

    def __init__(self, internals: "Internals", count: int) -> None:
        self.internals = internals
        self.count = count
        self.running: dict[int, ThreadCall] = {}  # by thread
        self.open = 0  # calls that have been submitted, and not yet reported as over
        self.on_vacancy: Callable[[], None] | None = None
        self._queue: SimpleQueue[ThreadCall | None] = SimpleQueue()
        self._started = 0
        # A single thread takes the place of the main one, so it gets the context variables that the
        # import has set.
        self._context = contextvars.copy_context()

    def submit(self, call: ThreadCall) -> None:
        """The caller must report its end with `vacate`, on the loop."""
        self.open += 1
        self._queue.put(call)
        if self._started < self.count and self._started < self.open:
            self._start_one()

    def vacate(self) -> None:
        self.open -= 1
        if self.on_vacancy:
            self.on_vacancy()

    def _start_one(self) -> None:
        self._started += 1
        work = partial(self._context.copy().run, self._work) if self.count == 1 else self._work
        threading.Thread(target=work, name=f"worker-{self._started}", daemon=True).start()

    def _work(self) -> None:
        cpython.hide_daemon_flag()
        me, running = threading.get_ident(), self.running
        while call := self._queue.get():
            call.began, call.thread = monotonic(), me
            if not call.is_dropped:
                running[me] = call
                call.run()
                running.pop(me, None)
            if call.is_lost:
                return
            # Otherwise an idle thread would keep the last call's data alive.
            del call

    def give_up(self, call: ThreadCall, why: str) -> None:
        call.is_dropped = True
        if self.running.get(call.thread) is call:
            call.is_lost = True
            self.running.pop(call.thread, None)
            self._started -= 1
            self._start_one()
            report_loss(self.internals, call.thread, why)

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """Like `asyncio.to_thread`."""
        self.submit(call := _Awaited(self.internals.loop, function, args))
        try:
            result, error = await call.outcome
        except asyncio.CancelledError:
            self.give_up(call, "a thread has outlived its job")
            raise
        finally:
            self.vacate()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        for _ in range(self._started):
            self._queue.put(None)


class _Awaited(ThreadCall):
    """A call of a function, whose outcome a task awaits."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        function: Callable[..., Any],
        args: tuple[object, ...],
    ) -> None:
        self.outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
        self._work = contextvars.copy_context(), function, args

    def run(self) -> None:
        context, function, args = self._work
        try:
            outcome: tuple[Any, BaseException | None] = context.run(function, *args), None
        except BaseException as error:
            outcome = None, error
        if not self.is_dropped:
            self.outcome.get_loop().call_soon_threadsafe(self._deliver, outcome)

    def _deliver(self, outcome: tuple[Any, BaseException | None]) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


def threads_are_real() -> bool:
    """False once a library such as gevent has made them coroutines within one thread."""
    ids: list[int] = []
    (thread := threading.Thread(target=lambda: ids.append(threading.get_native_id()))).start()
    thread.join()
    return ids != [threading.get_native_id()]


def report_loss(internals: "Internals", thread: int, why: str) -> None:
    internals.has_lost_a_thread = True
    internals.ctx.log.error("%s, and cannot be cancelled:\n%s", why, stacks.of_thread(thread))
    internals.retire(why)


class WatchfulExecutor(ThreadPoolExecutor):
    """The executor behind `to_thread`. It notices a call that outlives its job's timeout."""

    def __init__(self, internals: "Internals") -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._internals = internals

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        thread: list[int] = []

        def run() -> T:
            thread.append(threading.get_ident())
            return fn(*args, **kwargs)

        def cancel() -> bool:
            if future.running() and thread and not self._internals.jobs.has_none_overdue:
                report_loss(self._internals, thread[0], "a thread has outlived its job")
            return Future.cancel(future)

        future = super().submit(run)
        future.cancel = cancel  # type: ignore[method-assign]
        # Removing our `cancel` breaks a reference cycle.
        future.add_done_callback(lambda done: vars(done).pop("cancel"))
        return future
