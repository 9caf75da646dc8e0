"""What a drain knows of the objects of particular libraries. It imports none of them."""

import asyncio
import sys
from collections.abc import Sized
from traceback import walk_stack
from typing import Any

IN_MEMORY = ("Queue.get", "MemoryObjectReceiveStream.receive")
"""The calls that wait on what `queue_length` measures."""

_ACCEPTED = {"ServerConnection", "WebSocketServerProtocol", "WebSocketResponse"}


def queue_length(source: Any) -> int | None:
    """None unless it is a queue that other tasks of this process fill."""
    if issubclass(type(source), asyncio.Queue):
        return int(source.qsize())
    if type(source).__name__ == "MemoryObjectReceiveStream":  # anyio's
        return int(source.statistics().current_buffer_used)
    return None


def has_unread(client: Any) -> bool:
    """Whether it holds messages that it has taken for good, so that none would be sent again."""
    match type(client).__module__:
        case "aiomqtt.client":
            return isinstance(messages := getattr(client, "messages", 0), Sized) and bool(messages)
        case "nats.aio.subscription":
            return bool(client.pending_msgs)
        case "zmq.asyncio" if isinstance(client, (zmq := sys.modules["zmq"]).Socket):
            return not client.closed and bool(client.get(zmq.EVENTS) & zmq.POLLIN)
    return False


def is_accepted(connection: object) -> bool:
    """Whether it is a server's end of a WebSocket."""
    return any(base.__name__ in _ACCEPTED for base in type(connection).__mro__)


def is_a_scheduler_ending() -> bool:
    """Whether APScheduler is the caller. Its shutdown cancels the jobs that are running."""
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "apscheduler.executors.asyncio" in callers
