"""Running a worker in a test's own loop, with the real context and the real drain."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._master.io.listeners import Listener
from aproc._wire.board import private_row
from aproc.child.worker.context import Context


@asynccontextmanager
async def run_worker(
    worker: Callable[..., Coroutine[Any, Any, object]],
    *,
    args: Sequence[object] = (),
    index: int = 0,
    **settings: Any,
) -> AsyncIterator[Context]:
    """Enter once `worker(ctx, *args)` is ready or has ended, and drain it on leaving.

    The keywords are a group's settings. The worker's exception is raised here, and a drain that
    has to cancel it at `grace` raises TimeoutError.
    """
    if not callable(worker):
        raise TypeError(f"give the worker function itself, not {worker!r:.80}")
    name = getattr(worker, "__name__", "worker")
    group = GroupSettings(**{"name": name, "run": "test:worker", **settings})
    loop = asyncio.get_running_loop()
    settled = asyncio.Event()

    def told(op: str, **_: object) -> None:
        if op == "ready":
            settled.set()
        elif op == "retire":
            ctx._drain.begin()

    listeners = [Listener(address) for address in group.bind]
    descriptors = [listener.socket(0).dup().detach() for listener in listeners]
    log = logging.getLogger(f"aproc.worker.{group.name}.{index}")
    log.setLevel(logging.INFO)
    ctx = Context(
        group,
        index,
        1,
        loop=loop,
        row=private_row(),
        make_log=lambda: log,
        descriptors=descriptors,
        tell=told,
    )
    task = ctx._drain.main = loop.create_task(worker(ctx, *args))
    task.add_done_callback(lambda _: settled.set())
    if group.ready == "auto":
        ctx.timers.call_later(1, settled.set)
    try:
        async with asyncio.timeout(group.start_timeout):
            await settled.wait()
        if task.done():
            task.result()
        yield ctx
    finally:
        try:
            await _drain(ctx, task, group)
        finally:
            for sock in ctx.sockets:
                sock.close()
            for listener in listeners:
                listener.close()


async def _drain(ctx: Context, task: asyncio.Task[Any], group: GroupSettings) -> None:
    drain = ctx._drain

    async def ended() -> None:
        await asyncio.wait([task])
        await drain.settled()

    drain.begin()
    try:
        await asyncio.wait_for(ended(), group.grace)
    except TimeoutError:
        tasks = lambda: {task, *ctx._jobs.tasks(), *ctx.timers.finish()}  # noqa: E731
        drain.cut(tasks, min(1, group.kill_after / 4))
        await asyncio.wait([task], timeout=group.kill_after)
        where = f"; it was at {drain.cancelled_at}" if drain.cancelled_at else ""
        raise TimeoutError(f"the worker did not drain within grace{where}") from None
    finally:
        ctx.timers.close()
    if not task.cancelled():
        task.result()
