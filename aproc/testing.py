"""Running a worker in a test's own loop, with the real context and the real drain."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, Unpack
from weakref import WeakSet

from aproc._child.loading.project import Project
from aproc._child.worker.context import Context
from aproc._child.worker.internals import Identity, Internals
from aproc._config.keywords import GroupKeywords
from aproc._config.settings import GroupSettings
from aproc._functions import is_async, takes
from aproc._master.core.tasks import shielded
from aproc._master.io.listeners import Listener
from aproc._wire import messages
from aproc._wire.board import private_row
from aproc._wire.channel import Message
from aproc._wire.kinds import OnStop

__all__ = ["cancelled_at", "run_worker"]

_BUGS = (AssertionError, AttributeError, NameError, TypeError)
_descendants: ContextVar[WeakSet[asyncio.Task[Any]]] = ContextVar("family")


@asynccontextmanager
async def run_worker(
    worker: Callable[..., object],
    *,
    args: Sequence[object] = (),
    index: int = 0,
    **settings: Unpack[GroupKeywords],
) -> AsyncIterator[Context]:
    """Run `worker(ctx, *args)` for the length of an `async with` block, and drain it on leaving.

    The block is entered, with the worker's `ctx`, once the worker is ready or has ended.

    Args:
        worker: The function itself. It runs in this process, so it need not be importable. A
            batch may leave `ctx` out, and one that is a plain `def` runs on a thread.
        args: Passed after the context.
        index: What `ctx.index` says.
        settings: A group's settings. With `bind=0`, `ctx.sockets` has a real socket.

    Raises:
        TimeoutError: The worker did not drain within `grace`, and was cancelled.
        Exception: Whatever the worker raised, at once. Also a handler's failed `assert`, or its
            AttributeError, NameError or TypeError, unless `on_error` takes that.
    """
    if not callable(worker):
        raise TypeError(f"give the worker function itself, not {worker!r:.80}")
    name = getattr(worker, "__name__", "worker")
    group = GroupSettings(
        **{
            "name": name,
            "run": f"{getattr(worker, '__module__', None) or 'test'}:worker",
            **settings,
        }
    )
    loop = asyncio.get_running_loop()
    entered = asyncio.Event()
    descendants: WeakSet[asyncio.Task[Any]] = WeakSet()

    def hear(message: Message) -> None:
        match message:
            case messages.Reached(messages.Milestone.ANNOUNCED):
                entered.set()
            case messages.Retire():
                internals.drain.begin()

    listeners = [Listener(address) for address in group.bind]
    log = logging.getLogger(f"aproc.worker.{group.name}.{index}")
    log.setLevel(logging.INFO)
    internals = Internals(
        group,
        Identity(index, (settings.get("count") and group.count) or index + 1, 1),
        on_stop=OnStop.FINISH_TURN,
        project=Project(group),
        tasks=lambda: {task for task in descendants if not task.done()},
        loop=loop,
        row=private_row(),
        descriptors=[listener.socket(0).dup().detach() for listener in listeners],
        make_log=lambda: log,
        tell=hear,
    )
    host, mistakes, is_inside = asyncio.current_task(), list[BaseException](), False

    def fail(error: BaseException | None) -> None:
        if error and not mistakes:
            mistakes.append(error)
            if host and is_inside:
                host.cancel()

    internals.failures.on_failure = lambda error: fail(error if isinstance(error, _BUGS) else None)
    before = {key: os.environ.get(key) for key in group.env}
    os.environ.update(group.env)
    given = (internals.ctx, *args) if takes(worker, 1 + len(args)) else args
    thread = None if is_async(worker) else loop.run_in_executor(None, worker, *given)
    work: Any = _after(thread) if thread else worker(*given)
    task = _start_tracked(internals, work, descendants)
    task.add_done_callback(lambda _: entered.set())
    task.add_done_callback(lambda _: fail(None if task.cancelled() else task.exception()))
    if group.ready == "auto":
        internals.timers.call_later(1, entered.set)
    try:
        async with asyncio.timeout(group.start_timeout):
            await entered.wait()
        if task.done():
            task.result()
        if not mistakes:
            is_inside = True
            yield internals.ctx
    except asyncio.CancelledError:
        if not (mistakes and host and is_inside) or host.uncancel():
            raise
    finally:
        is_inside = False
        try:
            await _drain(internals, task, thread)
            if mistakes:
                raise mistakes[0]
        finally:
            for key, value in before.items():
                if value is None:
                    os.environ.pop(key, None)
                else:
                    os.environ[key] = value
            for sock in internals.ctx.sockets:
                sock.close()
            for listener in listeners:
                listener.close()


def cancelled_at(ctx: Context) -> list[str]:
    """After the block of `run_worker`: where its drain cancelled a task at an `await`.

    Each place reads `file:line in function`. A task that ended between two turns has none.
    """
    return ctx._internals.loops.record.places.copy()


def _start_tracked(
    internals: Internals, work: Coroutine[Any, Any, object], descendants: WeakSet[asyncio.Task[Any]]
) -> asyncio.Task[Any]:
    """Start the worker's main task, and collect every task that descends from it.

    The event loop also runs the test's own tasks, and a drain must leave those alone.
    """
    loop = internals.loop
    if not isinstance(factory := loop.get_task_factory(), _Tracker):
        loop.set_task_factory(_Tracker(factory))
    token = _descendants.set(descendants)
    try:
        return internals.start(work)
    finally:
        _descendants.reset(token)


class _Tracker:
    """A task factory that adds each task to the family of the task that made it."""

    def __init__(self, factory: Any) -> None:
        self._factory = factory or (
            lambda loop, work, **more: asyncio.Task(work, loop=loop, **more)
        )

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        task = self._factory(loop, work, **options)
        if (family := _descendants.get(None)) is not None:
            family.add(task)
        return task


async def _drain(
    internals: Internals, task: asyncio.Task[Any], thread: asyncio.Future[object] | None
) -> None:
    """Do what a master does in a stop: ask the worker to drain, wait for `grace`, and cancel."""
    drain, settings = internals.drain, internals.settings

    async def ended() -> None:
        await asyncio.wait([task, thread or task])
        await internals.wind_up()

    drain.begin()
    drain.hold_to_grace()
    try:
        await asyncio.wait_for(ended(), settings.grace)
    except TimeoutError:
        drain.cancel_all(internals.tasks, min(1, settings.kill_after / 4))
        await asyncio.wait([task], timeout=settings.kill_after)
        where = f"; it was at {drain.cancelled_at}" if drain.cancelled_at else ""
        raise TimeoutError(f"the worker did not drain within grace{where}") from None
    finally:
        internals.timers.close()
        internals.loops.end()
    if drain.doubt:
        raise TimeoutError(drain.doubt)
    for outcome in (thread or task, task):
        if not outcome.cancelled():
            outcome.result()


async def _after(thread: asyncio.Future[object]) -> None:
    """Wait for a plain function on its thread, which a drain cannot cancel.

    A decorator may make an async function look plain. Then its result is awaited too.
    """
    if isawaitable(result := await shielded(thread)):
        await result
