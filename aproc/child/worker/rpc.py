"""A `grpc.aio` server, which its quick start never stops.

To cancel its `wait_for_termination` would fail the calls that are on their way, and any later
`stop` too. So a drain stops it first, as its clients expect. That wait is kept from returning
meanwhile, since the clean-up after it may close what other work still uses.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from aproc.child.compat import tasks as inside

_NEVER = 86400  # as the server's own grace, since the drain says when to give up on a call


class RpcServers:
    """Those that a worker's tasks hold when its drain begins."""

    def __init__(self, patience: float) -> None:
        self.waiters: set[asyncio.Task[Any]] = set()  # the tasks in `wait_for_termination`
        self._patience = patience  # for a stream that merely stays open
        self._stopping: list[asyncio.Task[None]] = []
        self._until = 0.0

    def stop(self, tasks: Iterable[asyncio.Task[Any]]) -> list[Callable[[], None]]:
        """Returns what lets each of the waiters go on."""
        kind, servers = getattr(sys.modules.get("grpc.aio"), "Server", None), set()
        for task in tasks if kind else ():
            for frame, _ in inside.chain(task):
                held = {each for each in frame.f_locals.values() if kind in type(each).__mro__}
                servers |= held
                is_waiting = held and frame.f_code.co_name == "wait_for_termination"
                if is_waiting and not inside.is_about_to_run(task):
                    self.waiters.add(task)
        self._stopping = [asyncio.create_task(server.stop(_NEVER)) for server in servers]
        self._until = monotonic() + self._patience
        return list(map(inside.keep_asleep, self.waiters))

    @property
    def are_stopping(self) -> bool:
        return monotonic() < self._until and not all(task.done() for task in self._stopping)
