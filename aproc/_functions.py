"""Questions about a user's function, each answered in this one place."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any


def is_async(function: Any) -> bool:
    """Whether calling it makes a coroutine, however it has been wrapped.

    A decorator that uses `functools.wraps` is often a plain `def` that returns the coroutine.
    """
    while isinstance(function, partial):
        function = function.func
    if inspect.iscoroutinefunction(function):
        return True
    return any(
        map(inspect.iscoroutinefunction, (type(function).__call__, inspect.unwrap(function)))
    )


def is_a_generator(function: Any) -> bool:
    """Whether it has a `yield`, so that to call it runs none of it. A decorator may drive one."""
    while type(function) in (partial, MethodType):
        function = function.func if type(function) is partial else function.__func__
    flags = function.__code__.co_flags if type(function) is FunctionType else 0
    yields = flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    return bool(yields and not flags & inspect.CO_ITERABLE_COROUTINE)


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with this many positional arguments."""
    if type(function) is FunctionType and not vars(function):  # the usual case, and far cheaper
        code = function.__code__
        if code.co_argcount == count and not code.co_kwonlyargcount:
            return True
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        pass
    return True


def web_interface(app: Callable[..., Any]) -> str | None:
    """The setting that this object needs, if it looks like a web app and not like a worker."""
    if takes(app, 1):
        return None
    if takes(app, 3):
        return "asgi"
    return "wsgi" if takes(app, 2) and not is_async(app) else None


def names_used(code: CodeType, module: Mapping[str, Any]) -> set[str]:
    """The names that this code uses, and those that the functions it names in its module use."""
    named = (module.get(name) for name in code.co_names)
    helpers = (each.__code__ for each in named if type(each) is FunctionType)
    return {name for each in (code, *helpers) for name in each.co_names}
