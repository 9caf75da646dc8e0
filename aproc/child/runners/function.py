"""A worker that is `async def worker(ctx)`."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

from aproc._functions import is_async, takes
from aproc._text import plural
from aproc.child.loading import importing
from aproc.child.plan import Entry, Plan
from aproc.child.worker.internals import Internals
from aproc.errors import AprocError


def load(plan: Plan) -> Entry:
    target, function, args = plan.settings.job, find(plan), arguments(plan)
    if not takes(function, 1 + len(args)) and not args and takes(function, 3):
        raise AprocError(f"{target} looks like an ASGI app; add --asgi (asgi = true in a file)")
    check_shape(target, function, True, len(args))
    if not is_async(function):
        raise AprocError(f"{target} is not async; write `async def`")

    async def enter(internals: Internals) -> Any:
        return await function(internals.ctx, *args)

    return enter


def find(plan: Plan) -> Callable[..., Any]:
    target = plan.settings.job
    function: Callable[..., Any] = importing.resolve(target)
    if not callable(function):
        raise AprocError(f"{target} is not a function; its type is {type(function).__name__}")
    return function


def arguments(plan: Plan) -> tuple[Any, ...]:
    packed = plan.caller.args
    return pickle.loads(packed.encode("latin-1")) if packed else ()


def check_shape(target: str, function: Callable[..., Any], context: bool, count: int) -> None:
    """Raise unless it can be given the context, if that is asked, and `count` arguments."""
    if not takes(function, context + count):
        shape = f"({', '.join(inspect.signature(function).parameters)})"
        wanted = plural(count, "argument")
        if context:
            wanted = f"the context and {wanted}" if count else "the context alone"
        raise AprocError(f"{target} must take {wanted}, but it takes {shape}")
