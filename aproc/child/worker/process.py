"""A worker process: its loop, its signals and its line to the master, from fork to exit."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from aproc import _logs as logs
from aproc._host import system
from aproc._wire import board, channel, protocol
from aproc._wire.protocol import Role
from aproc.child.worker import exits, forks, stacks
from aproc.child.worker.context import Context

if TYPE_CHECKING:
    from aproc.child.plan import Inheritance, Plan

_PATROL = 10.0


class Halted(BaseException):
    """Raised from a signal handler, in code that has no loop to be cancelled on."""


class _FallbackHandler(logging.Handler):
    """Shows `ctx.log` until the app sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            try:
                sys.stderr.write(self.format(record) + "\n")
            except Exception:
                self.handleError(record)


class Worker:
    def __init__(self, plan: "Plan", given: "Inheritance") -> None:
        assert plan.app
        self._app = plan.app
        self._settings = plan.settings
        self._role = given.role
        self._sock = socket.socket(fileno=given.channel)
        self._decoder = channel.Decoder()
        self._outbox: deque[bytes] = deque()
        self._sending = threading.Lock()
        self._row = plan.board.row(given.row)
        self._loop = self._app.new_loop()
        self._ctx = Context(
            plan.settings,
            given.slot,
            plan.request["number"],
            loop=self._loop,
            row=self._row,
            make_log=lambda: _logger(plan, given),
            descriptors=given.sockets,
            tell=self._tell,
        )
        self._drain = self._ctx._drain
        self._ctx._jobs.on_overdue = self._job_overdue
        self._loopless = False  # user code is running outside the loop: an import, or a plain def
        self._halted_by = 0
        self._patrol_at = 0.0

    def run(self) -> int:
        self._handle_signals()
        ending: dict[str, Any] = {}
        code = 0
        try:
            result = self._call(self._load())
            if self._role.batch and type(result) is int:
                code = result if 0 <= result < 256 else 1
        except SystemExit as request:
            if isinstance(request.code, int | None):
                code = (request.code or 0) if 0 <= (request.code or 0) < 256 else 1
            else:
                code, ending = 1, {"reason": str(request.code)[:1000]}
        except BaseException as error:
            if self._drain.begun and _is_our_doing(error):
                code = 128 + self._halted_by if self._role.batch else 0
            else:
                ending = stacks.describe(error)
                code = ending.pop("code", 1)
        finally:
            self._loopless = False
        self._row[board.BEAT] = 0
        self._tell("ending", failed=bool(code), cancelled_at=self._drain.cancelled_at, **ending)
        self._wind_up()
        return code

    def _load(self) -> Callable[..., Any]:
        imports = not self._app.loaded
        self._loopless = imports
        system.set_mask(signal.SIG_SETMASK, ())
        entry = self._app.entry(self._role)
        self._loopless = False
        if imports:
            self._handle_signals()  # again, since the app may have set its own
            if not self._settings.bind:
                self._tell("clock")
        return entry

    def _call(self, entry: Callable[..., Any]) -> object:
        if self._drain.was_cut or (self._drain.begun and self._role is not Role.CRON):
            raise Halted
        if self._role.batch and not asyncio.iscoroutinefunction(entry):
            self._loopless = True
            entry = entry(self._ctx)
            self._loopless = False
            if not asyncio.iscoroutine(entry):
                return entry
            work = entry
        else:
            work = entry(self._ctx)
        loop = self._loop
        asyncio.set_event_loop(loop)
        self._drain.main = loop.create_task(work, name=self._ctx.name)
        loop.add_reader(self._sock, self._read)
        self._sock.setblocking(True)  # after add_reader, which on uvloop turns this off
        self._beat(monotonic())
        return loop.run_until_complete(self._drain.main)

    def _wind_up(self) -> None:
        loop = self._loop
        if self._drain.main:
            with suppress(BaseException):
                if not (settled := self._drain.settled()).done():
                    loop.run_until_complete(settled)
                if left := asyncio.all_tasks(loop):
                    for task in left:
                        task.cancel()
                    loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
                loop.run_until_complete(loop.shutdown_asyncgens())
        exits.join_threads()
        exits.run_hooks()

    def _beat(self, due: float) -> None:
        if self._drain.main and self._drain.main.done():
            return
        now = monotonic()
        interval = min((self._settings.stall_timeout or 20) / 10, 2)
        self._row[board.LAG] = max(now - due, 0)
        self._row[board.BEAT] = now + interval
        self._loop.call_later(interval, self._beat, now + interval)
        if now >= self._patrol_at and board.running(self._row):
            self._patrol_at = now + _PATROL
            self._ctx._jobs.patrol(self._ctx.log)

    def _job_overdue(self, late: float) -> None:
        # The master is going to kill this process, so let the other jobs out first.
        if late > self._settings.kill_after / 4 and not self._drain.begun and not self._role.batch:
            self._tell("draining", reason="a job ignores its cancellation")
            self._drain.begin()

    def _tell(self, op: str, **fields: object) -> None:
        """Safe from any thread, and from a signal handler that interrupts another send."""
        self._outbox.append(channel.encode(op, **fields))
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                with suppress(OSError, IndexError):
                    self._sock.sendall(self._outbox.popleft())
            finally:
                self._sending.release()

    def _read(self) -> None:
        try:
            data = self._sock.recv(65536, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:  # the master is dead
            self._loop.remove_reader(self._sock)
        for message in self._decoder.feed(data) if data else [{"op": "drain"}]:
            if message["op"] == "drain":
                self._drain.begin(interrupt=not self._role.batch)
            else:
                self._ctx._on_message(message)

    def _handle_signals(self) -> None:
        # Not the loop's handlers: these must run while it is blocked.
        forks.handle(self._on_stop, signal.SIGTERM, signal.SIGINT)
        forks.handle(self._on_cancel, protocol.CANCEL)
        forks.handle(self._on_stacks, protocol.STACKS)
        faulthandler.unregister(protocol.RAW_STACKS)
        faulthandler.register(protocol.RAW_STACKS, self._sock.fileno())
        if self._role is Role.ONCE:
            forks.handle(self._on_stop, *protocol.heeded(signal.SIGHUP))

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        if self._halted_by or (self._role is Role.POOL and not self._loopless):
            return
        self._halted_by = number
        self._tell("draining", reason=f"it received {signal.Signals(number).name}")
        self._drain.begin(interrupt=self._role is not Role.CRON)  # a cron run counts as one job
        if self._role is Role.CRON or self._drain.cooperative or self._ctx._jobs.used:
            return
        if self._loopless or self._role is Role.ONCE:
            self._interrupt(frame)

    def _on_cancel(self, number: int, frame: FrameType | None) -> None:
        if self._drain.was_cut:
            return
        self._drain.was_cut = True
        self._halted_by = self._halted_by or signal.SIGTERM
        self._tell("draining", reason="it was cancelled")
        self._drain.begin(interrupt=False)
        pause = min(1, self._settings.kill_after / 4)
        tasks = lambda: asyncio.all_tasks(self._loop)  # noqa: E731
        if self._loopless or (self._role.batch and self._is_blocking(frame)):
            self._loop.call_soon_threadsafe(
                self._loop.call_later, pause, self._drain.cut, tasks, 0.1
            )
            self._interrupt(frame)
        self._loop.call_soon_threadsafe(self._drain.cut, tasks, pause)

    def _is_blocking(self, frame: FrameType | None) -> bool:
        return bool(frame and asyncio.current_task(self._loop) and not stacks.is_machinery(frame))

    def _interrupt(self, frame: FrameType | None) -> None:
        """Unwind code that would not see a cancellation, so that its `finally` runs."""
        if self._loopless:
            raise KeyboardInterrupt if self._halted_by == signal.SIGINT else Halted
        if self._is_blocking(frame):
            self._drain.cancel_main()
            raise asyncio.CancelledError

    def _on_stacks(self, number: int, frame: FrameType | None) -> None:
        with suppress(Exception):
            self._tell("stacks", text=stacks.of_process(self._loop, frame))


def _is_our_doing(error: BaseException) -> bool:
    return isinstance(error, asyncio.CancelledError | Halted | KeyboardInterrupt)


def _logger(plan: "Plan", given: "Inheritance") -> logging.Logger:
    options, group = plan.request["log"], plan.settings.name
    label = protocol.label(group, given.role, given.slot)
    handler = _FallbackHandler()
    handler.formatter = logs.Formatter(
        options["format"],
        "" if options["labelled"] else label,
        worker=label,
        group=group,
        index=given.slot,
        pid=os.getpid(),
    )
    log = logging.getLogger(f"aproc.worker.{label}")
    log.level = logging.getLevelNamesMapping()[options["level"].upper()]
    log.addHandler(handler)
    return log


def main(plan: "Plan", given: "Inheritance") -> NoReturn:
    exits.after_fork()
    os._exit(Worker(plan, given).run())
