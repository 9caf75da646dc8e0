"""Runs in a pool's worker: several items of a map as one call."""

import asyncio
from collections.abc import Callable
from typing import Any


def run_each(function: Callable[[Any], Any], items: list[Any]) -> Any:
    if not asyncio.iscoroutinefunction(function):
        return [function(item) for item in items]

    async def await_each() -> list[Any]:
        return [await function(item) for item in items]

    return await_each()
