"""The helper process that measures a group's backlog and calls its alert function.

It only reports and obeys. What the numbers mean is the master's business, so that nothing is
forgotten when this process is replaced.
"""

import asyncio
import operator
from collections.abc import Callable
from inspect import isawaitable, iscoroutinefunction
from typing import TYPE_CHECKING, Any

from aproc.child.worker import stacks
from aproc.child.worker.consuming import log_failure
from aproc.reports import Alert

if TYPE_CHECKING:
    from aproc.child.worker.context import Context

INTERVAL = 1.0
PROBE_TIMEOUT = 10.0
ALERT_TIMEOUT = 30.0


async def _call(function: Callable[..., Any], *args: object) -> Any:
    if iscoroutinefunction(function):
        return await function(*args)
    result = await asyncio.to_thread(function, *args)
    return await result if isawaitable(result) else result


async def watch_backlog(
    ctx: "Context", probe: Callable[[], Any], page: Callable[[Alert], Any] | None
) -> None:
    in_order = asyncio.Lock()

    async def deliver(message: dict[str, Any]) -> None:
        assert page
        try:
            async with in_order, ctx.job(ALERT_TIMEOUT):
                await _call(page, Alert(**message["alert"]))
        except Exception as error:
            log_failure(ctx, "the alert function", error)

    ctx._on_message = lambda message: ctx.timers.call_later(0, deliver, message)
    ctx.ready()
    while not ctx.stopping:
        try:
            async with ctx.job(PROBE_TIMEOUT):
                backlog = operator.index(await _call(probe))
        except Exception as error:
            ctx._tell("backlog", error=stacks.describe(error)["reason"])
        else:
            ctx._tell("backlog", value=backlog)
        await ctx.wait_stop(INTERVAL)
