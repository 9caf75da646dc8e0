"""All that a drain knows about particular libraries. It imports none of them.

The names here are those libraries' own. A library that is not here is judged by the rule alone.
"""

import asyncio
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum, auto
from types import FrameType, ModuleType
from typing import Any

from aproc._child.compat import cpython
from aproc._child.compat import tasks as inside
from aproc._child.drain import values

# These start tasks and wait on behalf of their caller, and do no work of their own.
_PLUMBING = (
    *("asyncio.", "anyio.", "uvloop.", "contextlib.", "concurrent."),
    *("sentry_sdk.integrations.asyncio.", "opentelemetry.instrumentation.asyncio."),
)


class Wait(IntEnum):
    """What a task waits for. Of several, the highest counts."""

    FOR_EVER = auto()  # a server's end, which only a cancellation brings
    QUEUE = auto()  # an item from another task
    SLEEP = auto()
    SIGNAL = auto()  # an event, a lock or a semaphore
    FUTURE = auto()  # a bare one
    CALL = auto()  # anything else that a library does
    THREAD = auto()


_WAITS = {
    **dict.fromkeys(("Queue.get", "MemoryObjectReceiveStream.receive"), Wait.QUEUE),
    **dict.fromkeys(("sleep", "sleep_forever"), Wait.SLEEP),
    **dict.fromkeys(("Event.wait", "Condition.wait", "Condition.wait_for"), Wait.SIGNAL),
    **dict.fromkeys(("Semaphore.acquire", "Lock.acquire", "Queue.join"), Wait.SIGNAL),
    **dict.fromkeys(("_ContextManagerMixin.__aenter__", "Semaphore.__aenter__"), Wait.SIGNAL),
    **dict.fromkeys(("wait_for", "wait", "TaskGroup.__aexit__"), Wait.FUTURE),
}
_ENDLESS = ("serve_forever", "wait_for_termination")  # of asyncio, websockets and gRPC
# These coroutines of a gRPC server only keep it going, and run no call's handler.
_RPC_UPKEEP = ("_server_main_loop", "_schedule_rpc_coro", "shutdown", "wait_for_termination")


def is_plumbing(module: str, file: str) -> bool:
    return f"{module}.".startswith(_PLUMBING) or file.startswith("uvloop/")


def sleeps() -> list[object]:
    return [asyncio.sleep, cpython.namespace(sys.modules.get("anyio")).get("sleep", asyncio.sleep)]


def wait_in(frames: list[FrameType], is_all_plumbing: bool) -> Wait:
    """What a task waits for, from its frames below the project's."""
    if any(frame.f_code.co_name in _ENDLESS for frame in frames):
        return Wait.FOR_EVER
    if not is_all_plumbing:
        return Wait.CALL
    named = (frame for frame in frames if not is_a_wrapper(frame))
    waits = (_WAITS.get(frame.f_code.co_qualname, Wait.CALL) for frame in named)
    return next((wait for wait in waits if wait is not Wait.FUTURE), Wait.FUTURE)


def is_a_wrapper(frame: FrameType) -> bool:
    """Tracers, and anyio, wrap a task's coroutine in one of their own."""
    module = str(frame.f_globals.get("__name__"))
    is_anyios = module.startswith("anyio.") and "TaskHandle" in frame.f_code.co_qualname
    return is_anyios or f"{module}.".startswith(_PLUMBING[-2:])


def queue_length(source: Any) -> int | None:
    """None unless it is a queue that other tasks of this process fill."""
    if values.is_a(source, asyncio.Queue):
        return int(source.qsize())
    if type(source).__module__ == "anyio.streams.memory":
        return int(source.statistics().current_buffer_used)
    return None


def is_a_semaphore(value: object) -> bool:
    anyios = cpython.namespace(sys.modules.get("anyio")).get("Semaphore", asyncio.Semaphore)
    return values.is_a(value, (asyncio.Semaphore, anyios))


def _zmq_has_unread(source: Any) -> bool:
    """Whether a ZeroMQ socket has messages waiting.

    Only PULL and SUB count. On a socket that answers, each reply would bring the next request.
    """
    zmq = sys.modules["zmq"]
    sockets = [socket for socket, _ in vars(source).get("sockets", ())] or [source]  # a Poller's
    inlets = (each for each in sockets if isinstance(each, zmq.Socket) and not each.closed)
    return any(e.type in (zmq.PULL, zmq.SUB) and e.get(zmq.EVENTS) & zmq.POLLIN for e in inlets)


# By the module of a client: whether it holds messages that would not be sent again.
_HAS_UNREAD: dict[str, Callable[[Any], bool]] = {
    "aiomqtt.": lambda client: any(_buffers_in(client)),
    "nats.aio.subscription.": lambda subscription: bool(subscription.pending_msgs),
    "zmq.asyncio.": _zmq_has_unread,
    **dict.fromkeys(("aio_pika.", "nats.js.", "aiokafka.", "redis."), lambda _: False),
}


def has_unread(source: object) -> bool | None:
    """Whether a client holds messages that would be lost.

    The answer is None for an unknown library that has a buffer which is not empty.
    """
    module = f"{type(source).__module__}."
    for prefix, check in _HAS_UNREAD.items():
        if module.startswith(prefix):
            return check(source)
    return None if any(_buffers_in(source)) else False


def _buffers_in(owner: object, depth: int = 2) -> Iterator[bool]:
    """Whether each deque in an object has something, other than the futures of those who wait."""
    if values.is_a(owner, ModuleType | type):
        return
    slots = [name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ())]
    for name in [*slots, *cpython.namespace(owner)]:
        part = values.attribute(owner, name)
        if type(part) is deque:
            yield bool(part) and part.maxlen is None and not asyncio.isfuture(part[0])
        elif depth > 1 and type(part).__module__ != "builtins":
            yield from _buffers_in(part, depth - 1)


def is_delivered_again(message: Any) -> bool:
    """Whether a broker sends this again, if the callback that is given it never runs."""
    match type(message).__module__:
        case "aio_pika.message":
            return not getattr(message, "processed", True)  # as it is at once under `no_ack`
        case "nats.aio.msg":
            return str(message.reply).startswith("$JS.ACK.")
    return False


def pause_schedulers() -> None:
    """APScheduler's shutdown cancels the jobs that are running, so it must first begin no more."""
    if module := sys.modules.get("apscheduler.schedulers.asyncio"):
        for each in gc.get_objects():
            if values.is_a(each, module.AsyncIOScheduler) and each.running:
                each.pause()


def is_a_scheduled_job(task: asyncio.Task[Any]) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in inside.chain(task))
    return any(module.startswith("apscheduler.executors.") for module in modules)


def stop_rpc_servers(
    tasks: Iterable[asyncio.Task[Any]], at_rest: asyncio.Future[None]
) -> tuple[list[asyncio.Task[None]], set[asyncio.Task[Any]]]:
    """Begin to stop each `grpc.aio` server. Returns those stops, and the tasks that await them.

    gRPC's quick start never stops its server, and to cancel `wait_for_termination` would fail the
    calls that are on their way. The caller completes `at_rest` when no call is at work any more.
    """
    kind, servers, waiters = getattr(sys.modules.get("grpc.aio"), "Server", None), set(), set()
    if not kind:
        return [], set()
    for task in tasks:
        for frame, _ in inside.chain(task):
            held = {each for each in frame.f_locals.values() if values.is_a(each, kind)}
            servers |= held
            if held and frame.f_code.co_name in _ENDLESS and not inside.is_about_to_run(task):
                waiters.add(task)
    return [asyncio.create_task(_stop_rpc_server(each, at_rest)) for each in servers], waiters


def serves_an_rpc(task: asyncio.Task[Any]) -> bool:
    """Whether a task runs the handler of a gRPC call, or sends what that handler has produced."""
    codes = (frame.f_code for frame, _ in inside.chain(task))
    outermost = next((c for c in codes if c.co_filename.endswith("aio/server.pyx.pxi")), None)
    return outermost is not None and outermost.co_name not in _RPC_UPKEEP


async def _stop_rpc_server(server: Any, at_rest: asyncio.Future[None]) -> None:
    """Let the calls finish, and then end those that would keep the server from ever stopping.

    Such a call is an idle stream, or one that came in the instant of the stop, which gRPC may
    neither run nor answer.
    """
    never = 86400  # as the server's own grace, since the drain says when to give up on a call
    stopping = asyncio.create_task(server.stop(never))
    await asyncio.wait([stopping, at_rest], return_when=asyncio.FIRST_COMPLETED)
    await server.stop(0)
