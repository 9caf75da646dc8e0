"""Questions about a user's function, each answered in this one place."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


def is_async(function: Any) -> bool:
    """Whether calling it makes a coroutine, however it has been wrapped.

    A decorator that uses `functools.wraps` is often a plain `def` that returns the coroutine.
    """
    while isinstance(function, partial):
        function = function.func
    candidates = (function, type(function).__call__, inspect.unwrap(function))
    return any(map(inspect.iscoroutinefunction, candidates))


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a builtin that does not say
        pass
    return True
