"""The helper process that measures a group's backlog and calls its alert function.

It only reports and obeys. What the numbers mean is the master's business, so that nothing is
forgotten when this process is replaced.
"""

import asyncio
import operator
import sys
from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from aproc._child.loading import importing
from aproc._child.plan import Entry, Plan
from aproc._child.worker import stacks
from aproc._child.worker.internals import Internals
from aproc._functions import is_async, takes
from aproc._wire import messages
from aproc.errors import AprocError
from aproc.reports import Alert

INTERVAL = 1.0
PROBE_TIMEOUT = 10.0
ALERT_TIMEOUT = 30.0


def load(plan: Plan) -> Entry:
    settings = plan.settings
    probe = _callable(settings.backlog_probe or "", 0)
    call = settings.alert and settings.alert["call"]
    page = _callable(call, 1) if call else None
    return partial(_watch_backlog, probe=probe, page=page)


def _callable(target: str, arguments: int) -> Callable[..., Any]:
    function: Callable[..., Any] = importing.resolve(target)
    queues = sys.modules.get("aproc.redis.queues")
    if queues and not arguments and isinstance(function, queues.Queue):
        function = function.backlog
    if not callable(function) or not takes(function, arguments):
        raise AprocError(f"{target} must be a function of {'one' if arguments else 'no'} argument")
    return function


async def _call(function: Callable[..., Any], *args: object) -> Any:
    if is_async(function):
        return await function(*args)
    result = await asyncio.to_thread(function, *args)
    return await result if isawaitable(result) else result


async def _watch_backlog(
    internals: Internals, probe: Callable[[], Any], page: Callable[[Alert], Any] | None
) -> None:
    ctx = internals.ctx
    in_order = asyncio.Lock()

    async def deliver(message: messages.SendAlert) -> None:
        assert page
        try:
            async with in_order, ctx.job(ALERT_TIMEOUT):
                await _call(page, Alert(*message))
        except Exception as error:
            ctx._internals.failures.note("the alert function", error)

    internals.on_message = lambda message: ctx.timers.call_later(0, deliver, message)
    ctx.ready()
    while not ctx.stopping:
        try:
            async with ctx.job(PROBE_TIMEOUT):
                backlog = operator.index(await _call(probe))
        except Exception as error:
            internals.tell(messages.Backlog(error=stacks.failure_of(error).reason))
        else:
            internals.tell(messages.Backlog(int(backlog)))
        await ctx.wait_stop(INTERVAL)
