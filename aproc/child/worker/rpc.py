"""A `grpc.aio` server, which its quick start never stops.

To cancel its `wait_for_termination` would fail the calls that are on their way, and any later
`stop` too. So a drain stops it first, as its clients expect.
"""

import asyncio
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

from aproc.child.compat import tasks as inside

_NEVER = 86400  # as the server's own grace, since the drain says when to give up on a call


class RpcServers:
    """Those that a worker's tasks hold when its drain begins."""

    def __init__(self, patience: float) -> None:
        self._patience = patience  # for a stream that merely stays open
        self._stopping: list[asyncio.Task[None]] = []
        self._until = 0.0

    def stop(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        if kind := getattr(sys.modules.get("grpc.aio"), "Server", None):
            frames = (frame for task in tasks for frame, _ in inside.chain(task))
            held = (value for frame in frames for value in frame.f_locals.values())
            servers = {value for value in held if kind in type(value).__mro__}
            self._stopping = [asyncio.create_task(server.stop(_NEVER)) for server in servers]
            self._until = monotonic() + self._patience

    @property
    def are_stopping(self) -> bool:
        return monotonic() < self._until and not all(task.done() for task in self._stopping)
