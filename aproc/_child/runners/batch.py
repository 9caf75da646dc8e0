"""A worker that is one run of a function, plain or async, which may want the context."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aproc._child.plan import Entry, Plan
from aproc._child.runners import function as functions
from aproc._child.worker.internals import Internals
from aproc._functions import is_async, names_used, takes
from aproc.errors import AprocError, SettingsError


def load(plan: Plan) -> Entry:
    function, args = functions.find(plan), functions.arguments(plan)
    wanted = _wants_context(function)
    args = () if not wanted and _is_a_command(function) else args
    try:
        functions.check_shape(plan.settings.job, function, wanted, len(args))
    except AprocError as error:
        raise SettingsError(error.message) from None

    def call(internals: Internals) -> Any:
        return function(internals.ctx, *args) if wanted else function(*args)

    async def call_in_loop(internals: Internals) -> Any:
        return await call(internals)

    return call_in_loop if is_async(function) and not _is_plain_wrapper(function) else call


def _is_a_command(function: Callable[..., Any]) -> bool:
    """Whether it reads `sys.argv` itself, as the `main` of a script does."""
    if any(base.__module__.startswith(("click.", "typer.")) for base in type(function).__mro__):
        return True
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    code = function.__code__
    given = code.co_varnames[: code.co_argcount]
    # a function with any other parameter is given the words
    if given not in ((), ("argv",), ("args",)):
        return False
    names = {*names_used(code, function.__globals__), *given}
    parses = not names.isdisjoint(("argv", "parse_args", "parse_known_args"))
    return parses and takes(function, 0) and not takes(function, 2)


def _is_plain_wrapper(function: Callable[..., Any]) -> bool:
    """Whether a plain `def` wraps it.

    That may call `asyncio.run` itself, so no loop must be running.
    """
    return inspect.isfunction(function) and not function.__code__.co_flags & inspect.CO_COROUTINE


def _wants_context(function: Callable[..., Any]) -> bool:
    with suppress(ValueError):
        for first in list(inspect.signature(function).parameters.values())[:1]:
            annotation = getattr(first.annotation, "__name__", str(first.annotation))
            return first.name in ("ctx", "context") or annotation.split(".")[-1] == "Context"
    return False
