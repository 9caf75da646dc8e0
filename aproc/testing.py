"""Running a worker in a test's own loop, with the real context and the real drain."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, Unpack

from aproc._config.keywords import GroupKeywords
from aproc._config.settings import GroupSettings
from aproc._master.io.listeners import Listener
from aproc._wire import messages
from aproc._wire.board import private_row
from aproc._wire.channel import Message
from aproc.child.worker.context import Context
from aproc.child.worker.internals import Identity, Internals

__all__ = ["run_worker"]


@asynccontextmanager
async def run_worker(
    worker: Callable[..., Coroutine[Any, Any, object]],
    *,
    args: Sequence[object] = (),
    index: int = 0,
    **settings: Unpack[GroupKeywords],
) -> AsyncIterator[Context]:
    """Run `worker(ctx, *args)` for the length of an `async with` block, and drain it on leaving.

    The block is entered, with the worker's `ctx`, once the worker is ready or has ended.

    Args:
        worker: The function itself. It runs in this process, so it need not be importable.
        args: Passed after the context.
        index: What `ctx.index` says.
        settings: A group's settings. With `bind=0`, `ctx.sockets` has a real socket.

    Raises:
        TimeoutError: The worker did not drain within `grace`, and was cancelled.
        Exception: Whatever the worker raised.
    """
    if not callable(worker):
        raise TypeError(f"give the worker function itself, not {worker!r:.80}")
    name = getattr(worker, "__name__", "worker")
    group = GroupSettings(**{"name": name, "run": "test:worker", **settings})
    loop = asyncio.get_running_loop()
    entered = asyncio.Event()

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
        loop=loop,
        row=private_row(),
        descriptors=[listener.socket(0).dup().detach() for listener in listeners],
        make_log=lambda: log,
        tell=hear,
    )
    task = internals.drain.main = loop.create_task(worker(internals.ctx, *args))
    task.add_done_callback(lambda _: entered.set())
    if group.ready == "auto":
        internals.timers.call_later(1, entered.set)
    try:
        async with asyncio.timeout(group.start_timeout):
            await entered.wait()
        if task.done():
            task.result()
        yield internals.ctx
    finally:
        try:
            await _drain(internals, task)
        finally:
            for sock in internals.ctx.sockets:
                sock.close()
            for listener in listeners:
                listener.close()


async def _drain(internals: Internals, task: asyncio.Task[Any]) -> None:
    """The master's part: ask, wait for `grace`, and cancel."""
    drain, settings = internals.drain, internals.settings

    def tasks() -> set[Any]:  # the loop is the test's, so only these are known to be the worker's
        return {task, *internals.jobs.tasks(), *internals.timers.finish()}

    async def ended() -> None:
        await asyncio.wait([task])
        await internals.wind_up(tasks)

    drain.begin()
    try:
        await asyncio.wait_for(ended(), settings.grace)
    except TimeoutError:
        drain.cut(tasks, min(1, settings.kill_after / 4))
        await asyncio.wait([task], timeout=settings.kill_after)
        where = f"; it was at {drain.cancelled_at}" if drain.cancelled_at else ""
        raise TimeoutError(f"the worker did not drain within grace{where}") from None
    finally:
        internals.timers.close()
    if not task.cancelled():
        task.result()
