"""What a drain knows of the objects of particular libraries. It imports none of them."""

import asyncio
import sys
from collections.abc import Sized
from traceback import walk_stack
from types import FrameType
from typing import Any

IN_MEMORY = ("Queue.get", "MemoryObjectReceiveStream.receive")
"""The calls that wait on what `queue_length` measures."""

TRACERS = ("sentry_sdk.integrations.asyncio", "opentelemetry.instrumentation.asyncio")
"""The modules that wrap every task in a coroutine of their own."""

_ACCEPTED = {"ServerConnection", "WebSocketServerProtocol", "WebSocketResponse"}
_DIALLED = {"ClientConnection", "WebSocketClientProtocol", "ClientWebSocketResponse"}


def is_from(frame: FrameType, *modules: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(modules)


def queue_length(source: Any) -> int | None:
    """None unless it is a queue that other tasks of this process fill."""
    if issubclass(type(source), asyncio.Queue):
        return int(source.qsize())
    if type(source).__name__ == "MemoryObjectReceiveStream":  # anyio's
        return int(source.statistics().current_buffer_used)
    return None


def waits_for_an_item(call: FrameType) -> bool:
    """Whether a library's function is one that may never get what it asks for."""
    if call.f_code.co_name == "execute_command" and is_from(call, "redis."):
        return str(call.f_locals.get("args", [""])[0]).startswith(("BL", "BR", "BZ", "XREAD"))
    return call.f_code.co_qualname in IN_MEMORY


def has_unread(client: Any) -> bool:
    """Whether it holds messages that it has taken for good, so that none would be sent again."""
    match type(client).__module__:
        case "aiomqtt.client":
            return isinstance(messages := getattr(client, "messages", 0), Sized) and bool(messages)
        case "nats.aio.subscription":
            return bool(client.pending_msgs)
        case "zmq.asyncio":
            polled = [socket for socket, _ in vars(client).get("sockets", ())]
            return any(map(_is_a_full_inlet, polled or [client]))
    return False


def _is_a_full_inlet(socket: Any) -> bool:
    """Not one of ZeroMQ's that answers: each reply would bring it the next request."""
    zmq = sys.modules["zmq"]
    is_an_inlet = isinstance(socket, zmq.Socket) and not socket.closed
    is_an_inlet = is_an_inlet and socket.type in (zmq.PULL, zmq.SUB)
    return is_an_inlet and bool(socket.get(zmq.EVENTS) & zmq.POLLIN)


def is_accepted(connection: object) -> bool:
    """Whether it is a server's end of a WebSocket."""
    return any(base.__name__ in _ACCEPTED for base in type(connection).__mro__)


def is_dialled(connection: object) -> bool:
    """Whether it is a client's end of one."""
    return any(base.__name__ in _DIALLED for base in type(connection).__mro__)


def is_a_scheduler_ending() -> bool:
    """Whether APScheduler is the caller. Its shutdown cancels the jobs that are running."""
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "apscheduler.executors.asyncio" in callers
