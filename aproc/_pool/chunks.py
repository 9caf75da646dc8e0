"""Runs in a pool's worker: several items of a map as one call."""

from collections.abc import Callable
from typing import Any

from aproc._functions import is_async


def run_each(function: Callable[[Any], Any], items: list[Any]) -> Any:
    if not is_async(function):
        return [function(item) for item in items]

    async def await_each() -> list[Any]:
        return [await function(item) for item in items]

    return await_each()
