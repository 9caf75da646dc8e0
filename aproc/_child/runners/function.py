"""A worker that is `async def worker(ctx)`."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

from aproc._child.loading import importing
from aproc._child.plan import Entry, Plan
from aproc._child.worker.internals import Internals
from aproc._functions import is_a_generator, is_async, takes, web_interface
from aproc._text import plural
from aproc.errors import AprocError


def load(plan: Plan) -> Entry:
    target, function, args = plan.settings.job, find(plan), arguments(plan)
    if not args and (needed := web_interface(function)):
        raise wrong_interface(target, needed, "add")
    check_shape(target, function, True, len(args))
    if not is_async(function):
        raise AprocError(f"{target} is not async; write `async def`")

    async def enter(internals: Internals) -> Any:
        return await function(internals.ctx, *args)

    return enter


def wrong_interface(target: str, needed: str, verb: str) -> AprocError:
    what = "an ASGI app" if needed == "asgi" else "a WSGI app"
    return AprocError(f"{target} looks like {what}; {verb} --{needed} ({needed} = true in a file)")


def find(plan: Plan) -> Callable[..., Any]:
    target = plan.settings.job
    function: Callable[..., Any] = importing.resolve(target)
    if not callable(function):
        raise AprocError(f"{target} is not a function; its type is {type(function).__name__}")
    plan.function = function
    return function


def arguments(plan: Plan) -> tuple[Any, ...]:
    packed = plan.caller.args
    return pickle.loads(packed.encode("latin-1")) if packed else ()


def check_shape(target: str, function: Callable[..., Any], context: bool, count: int) -> None:
    """Raise unless it can be given the context, if that is asked, and `count` arguments."""
    if is_a_generator(function):
        raise AprocError(f"{target} has a `yield`, so a call would run none of it")
    if not takes(function, context + count):
        shape = f"({', '.join(inspect.signature(function).parameters)})"
        wanted = plural(count, "argument")
        if context:
            wanted = f"the context and {wanted}" if count else "the context alone"
        raise AprocError(f"{target} takes {shape}, but would be given {wanted}")
