"""A Pool's worker: takes a call's ticket, runs it, and answers before it starts the next."""

import asyncio
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable, Coroutine
from multiprocessing import current_process
from types import CoroutineType
from typing import Any

from aproc._child.compat.cpython import set_running_loop
from aproc._child.plan import Entry, Plan
from aproc._child.runners.function import arguments
from aproc._child.worker import stacks
from aproc._child.worker.internals import Internals
from aproc._wire import frames
from aproc._wire.frames import HEADER, TICKET

_made: list[Any] = []


def setup_result() -> Any:
    """In a pool call: what the pool's `setup` returned in this process.

    Raises RuntimeError anywhere else, and in a pool that was given no `setup`.
    """
    if not _made:
        raise RuntimeError("setup_result() is for calls in a Pool that was given `setup`")
    return _made[0]


def load(plan: Plan) -> Entry:
    setup, concurrency, key = arguments(plan)
    current_process().authkey = key  # the host's, so that its Manager's proxies work here
    return lambda internals: _serve_calls(internals, setup, concurrency)


async def _serve_calls(
    internals: Internals, setup: Callable[[], Any] | None, concurrency: int
) -> None:
    loop = asyncio.get_running_loop()
    if setup:
        set_running_loop(None)
        try:
            made = setup()
        finally:
            set_running_loop(loop)
        _made.append(await made if isinstance(made, CoroutineType) else made)
    internals.drain.mark_cooperative()  # the pool ends this worker, by closing the socket
    server = _Server(internals, concurrency)
    internals.ctx.ready()
    await server.closed.wait()
    while server.running:
        await asyncio.wait(server.running.values())


class _Server:
    """This worker's end of its connection to the pool."""

    def __init__(self, internals: Internals, concurrency: int) -> None:
        data, self._tickets = internals.descriptors
        self._sock = socket.socket(fileno=data)
        self._reader = frames.Reader(self._sock)
        self._packer = frames.Packer()
        self._loop = asyncio.get_running_loop()
        self._jobs = internals.jobs
        self._concurrency = concurrency
        self._pending: deque[frames.Frame] = deque()
        self._ticket = 0
        self.running: dict[int, asyncio.Task[Any]] = {}
        self.closed = asyncio.Event()
        self._loop.add_reader(data, self._read)
        self._sock.setblocking(True)  # after add_reader, which on uvloop turns this off

    def _read(self) -> None:
        try:
            received = self._reader.read()
        except BlockingIOError:
            return
        except EOFError:
            self._close()
            return
        for frame in received:
            if frame[1] != frames.CANCEL:
                self._pending.append(frame)
                continue
            self._pump()  # its call may have come in the same read
            if task := self.running.get(frame[0]):
                task.cancel()
        self._pump()

    def _close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._pending.clear()
        self.closed.set()

    def _pump(self) -> None:
        pending, running = self._pending, self.running
        set_running_loop(None)  # so that a plain function can call asyncio.run()
        try:
            while pending and len(running) < self._concurrency:
                number, kind, body = pending.popleft()
                if self._ticket < number:
                    try:
                        (self._ticket,) = TICKET.unpack(os.read(self._tickets, 8))
                    except Exception:  # the pipe is empty, or the pool has gone
                        continue
                # Without its ticket, the call has been taken back by the pool.
                if self._ticket == number:
                    self._jobs.count_start()
                    self._run(number, kind, body)
        finally:
            set_running_loop(self._loop)

    def _run(self, number: int, kind: int, body: bytes) -> None:
        try:
            function, args, kwargs = pickle.loads(body)
            del body
            if kind == frames.TIMED_CALL:
                self._send(number, frames.STARTED, [b""])
            result = function(*args, **kwargs)
        except BaseException as error:
            self._fail(number, error)
            return
        if type(result) is CoroutineType:
            task = self.running[number] = self._loop.create_task(_guarded(result))
            task.add_done_callback(lambda _: self._finish(number, task, result))
        else:
            self._answer(number, result)

    def _finish(self, number: int, task: asyncio.Task[Any], work: Coroutine[Any, Any, Any]) -> None:
        work.close()  # it may have been cancelled before its first step
        del self.running[number]
        result, error = (None, asyncio.CancelledError()) if task.cancelled() else task.result()
        if error is not None:
            self._fail(number, error)
        else:
            self._answer(number, result)
        self._pump()

    def _answer(self, number: int, result: object) -> None:
        try:
            pieces = self._packer.pack(result)
        except Exception as error:
            self._fail(number, pickle.PicklingError(f"the result cannot be pickled: {error}"))
        else:
            self._jobs.count_end(failed=False)
            self._send(number, frames.RESULT, pieces)

    def _fail(self, number: int, error: BaseException) -> None:
        found, pickled = stacks.failure_of(error), frames.pack_error(error)
        self._jobs.count_end(failed=True)
        self._send(number, frames.ERROR, [pickle.dumps((pickled, found.reason, found.trace))])

    def _send(self, number: int, kind: int, pieces: list[bytes]) -> None:
        try:
            if len(pieces) == 1:
                self._sock.sendall(HEADER.pack(number, kind, len(pieces[0])) + pieces[0])
                return
            header = HEADER.pack(number, kind, sum(map(len, pieces)))
            for piece in (header + pieces[0], *pieces[1:]):
                self._sock.sendall(piece)
        except OSError:
            self._close()


async def _guarded(work: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    try:
        return await work, None
    except BaseException as error:  # even SystemExit fails only its own call
        return None, error
