"""A Python worker's process: its event loop, its signals and its channel to the master."""

import asyncio
import faulthandler
import os
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

from aproc._child.compat import cpython
from aproc._child.http.spreading import Spread
from aproc._child.loading import entering, preloading
from aproc._child.plan import Entry, Plan
from aproc._child.worker import exits, forks, gauges, stacks
from aproc._child.worker.halting import Halted, raise_reliably
from aproc._child.worker.internals import Identity, Internals
from aproc._child.worker.logger import make_logger
from aproc._child.worker.threads import WatchfulExecutor
from aproc._config.settings import GroupSettings
from aproc._wire import board, channel, messages, signals
from aproc._wire.channel import Message
from aproc._wire.kinds import KINDS, OnStop

_CHECK_INTERVAL = 10.0


def _loop_maker(settings: GroupSettings) -> Callable[[], asyncio.AbstractEventLoop]:
    if settings.loop == "asyncio":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


class WorkerProcess:
    """Runs one runner's entry, and turns the master's signals and messages into a drain."""

    def __init__(self, plan: Plan, fork: messages.Fork, shared: board.Board) -> None:
        row = shared.row(fork.row)
        self._plan = plan
        self._fork = fork
        self._settings = plan.settings
        self._kind = KINDS[fork.kind]
        self._sock = socket.socket(fileno=fork.channel)
        self._decoder = channel.Decoder(messages.TO_WORKER)
        self._outbox: deque[bytes] = deque()
        self._sending = threading.Lock()
        self._is_unheard = False  # its master has died, or has restarted
        self._row = row
        self._loop = _loop_maker(plan.settings)()
        self._internals = Internals(
            plan.settings,
            Identity(fork.slot, fork.group_count, plan.definition.generation),
            on_stop=self._kind.on_stop,
            project=plan.project,
            tasks=partial(asyncio.all_tasks, self._loop),
            loop=self._loop,
            row=row,
            descriptors=fork.sockets,
            spread=Spread(row, None if plan.settings.reuse_port else shared, fork.plan),
            make_log=partial(make_logger, plan, fork),
            tell=self._tell,
        )
        self._drain = self._internals.drain
        self._internals.jobs.on_overdue = self._job_overdue
        # Whether user code is running outside the event loop, as an import or a plain def does.
        self._is_outside_the_loop = False
        self._halted_by = 0
        self._apps_handler: Callable[..., object] | None = None  # for SIGTERM, set at import
        self._called_back = False
        self._check_at = 0.0

    def run(self) -> int:
        self._handle_signals()
        code, reason, trace, uncaught = 0, "", "", None
        try:
            try:
                result = self._call(self._load())
            finally:
                self._is_outside_the_loop = False
            if self._kind.batch and type(result) is int:
                code = result if 0 <= result < 256 else 1
        except SystemExit as request:
            if isinstance(request.code, int | None):
                code = (request.code or 0) if 0 <= (request.code or 0) < 256 else 1
            else:
                code, reason = 1, str(request.code)[:1000]
        except BaseException as error:
            # If the master is dead, the template sends the stop signal. The app's own handler may
            # have taken that, and then only the board shows the drain.
            if (self._drain.begun or self._row[board.SIGNALLED]) and _is_from_a_drain(error):
                code = 128 + self._halted_by if self._kind.batch else 0
            else:
                reason, trace, code = stacks.failure_of(error)
                uncaught = error
        self._row[board.HEARTBEAT] = 0
        if self._drain.begun and self._drain.main and not code:
            with suppress(BaseException):  # other loops may still be in a turn
                self._internals.driver.run(self._drain.quiet())
        reason, in_import = reason or self._drain.doubt, bool(self._row[board.IMPORTING])
        self._tell(messages.Ending(code, reason, trace, self._drain.cancelled_at, in_import))
        if reason and self._is_unheard:
            with suppress(OSError, ValueError):
                print(trace.rstrip() or reason, file=sys.stderr)
        if uncaught is not None:
            exits.announce_uncaught(uncaught)
        self._wind_up()
        return code

    def _load(self) -> Entry:
        plan = self._plan
        preloading.reseed()
        self._is_outside_the_loop = imports = not plan.entries and not self._fork.depth
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if imports:
            self._row[board.IMPORTING] = 1
            entry = self._import()
            self._row[board.IMPORTING] = 0
            self._apps_handler = self._handler_of_the_app()
            self._handle_signals()  # again, since the app may have set its own
        else:
            entry = plan.load(self._kind)
        if not self._settings.bind:
            self._tell(messages.Running())
        return entry

    def _import(self) -> Entry:
        try:
            with entering.import_of(self._plan, self._fork.channel):
                return self._plan.load(self._kind)
        except Exception:
            if self._halted_by and self._kind.on_stop is not OnStop.LET_FINISH:
                raise Halted from None  # a native module or a class turns a halt into any error
            raise
        finally:
            self._is_outside_the_loop = False

    def _call(self, entry: Entry) -> object:
        drain, loop = self._drain, self._loop
        if drain.was_cancelled or (drain.begun and self._kind.on_stop is not OnStop.LET_FINISH):
            raise Halted
        self._is_outside_the_loop = self._kind.batch  # which may be a plain def, and run right here
        work = entry(self._internals)
        self._is_outside_the_loop = False
        if not asyncio.iscoroutine(work):
            return work
        asyncio.set_event_loop(loop)
        loop.set_default_executor(WatchfulExecutor(self._internals))
        main = self._internals.start(work)
        loop.add_reader(self._sock, self._read)
        self._sock.setblocking(True)  # after add_reader, which on uvloop turns this off
        self._heartbeat(monotonic())
        return self._internals.driver.run(main)

    def _wind_up(self) -> None:
        run = self._internals.driver.run
        if self._drain.main:
            with suppress(BaseException):
                run(self._internals.wind_up())
            with suppress(BaseException):
                run(self._loop.shutdown_asyncgens())
        if not self._internals.has_lost_a_thread:
            cpython.join_threads()
        exits.run_hooks(self._plan.project.has_module)
        gauges.forget_the_dead(and_us=True)

    def _heartbeat(self, due: float) -> None:
        if self._drain.main and self._drain.main.done():
            return
        now = monotonic()
        interval = min((self._settings.stall_timeout or 20) / 10, 2)
        self._row[board.LAG] = max(now - due, 0)
        self._row[board.HEARTBEAT] = now + interval
        self._loop.call_later(interval, self._heartbeat, now + interval)
        if now >= self._check_at:
            self._check_at = now + _CHECK_INTERVAL
            gauges.forget_the_dead()
            self._internals.jobs.check_long_jobs(lambda: self._internals.ctx.log)

    def _job_overdue(self, late: float) -> None:
        # A job ignores its cancellation, so the master is going to kill this process. Drain now, so
        # that the other jobs can finish first.
        if late > self._settings.kill_after / 4 and not self._drain.begun and not self._kind.batch:
            self._tell(messages.DrainBegun("a job ignores its cancellation"))
            self._drain.begin()

    def _tell(self, message: Message) -> None:
        """Safe from any thread, and from a signal handler that interrupts another send."""
        self._outbox.append(channel.line(message))
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                with suppress(IndexError):
                    self._sock.sendall(self._outbox.popleft(), socket.MSG_NOSIGNAL)
            except OSError:
                self._is_unheard = True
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
        for message in self._decoder.feed(data) if data else [messages.PleaseDrain()]:
            if isinstance(message, messages.PleaseDrain):
                # If the app has a handler for SIGTERM, the signal that follows must reach that
                # first.
                if not self._apps_handler:
                    self._begin_drain(interrupt=not self._kind.batch)
                if not message.patient:
                    self._drain.hold_to_grace()
            elif isinstance(message, messages.Detach):
                # The channel is about to close, though the master has not died.
                self._loop.remove_reader(self._sock)
                self._internals.ignores_max_jobs = True
            elif isinstance(message, messages.KeepWorking):
                self._internals.ignores_max_jobs = True
            else:
                self._internals.on_message(message)

    def _handle_signals(self) -> None:
        # These are not set through the event loop, since they must run while it is blocked.
        forks.handle(self._on_stop, signal.SIGTERM, signal.SIGINT)
        forks.handle(self._on_cancel, signals.CANCEL)
        forks.handle(self._on_stacks, signals.STACKS)
        faulthandler.unregister(signals.RAW_STACKS)
        faulthandler.register(signals.RAW_STACKS, self._sock.fileno())
        if self._kind.foreground:
            forks.handle(self._on_stop, *signals.without_ignored_hangup(signal.SIGHUP))

    def _handler_of_the_app(self) -> Callable[..., object] | None:
        handler = signal.getsignal(signal.SIGTERM)
        return handler if callable(handler) and handler != self._on_stop else None

    def _begin_drain(self, interrupt: bool) -> None:
        if self._handler_of_the_app():  # it has taken SIGTERM over, as it would under `python`
            self._drain.mark_cooperative()
        self._drain.begin(interrupt=interrupt)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        """Call the handler that the app has set for SIGTERM.

        If that sets a flag, the app will end its own loop, so it is left alone. If it just calls
        `sys.exit()`, that is suppressed and the worker drains instead.
        """
        if self._apps_handler and not self._drain.cooperative and not self._is_outside_the_loop:
            self._called_back = False
            with suppress(SystemExit, KeyboardInterrupt):
                self._apps_handler(number, frame)
                # A handler that calls ours is a library's, which only passes each signal on.
                if not self._called_back:
                    self._drain.mark_cooperative()

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        on_stop, drain = self._kind.on_stop, self._drain
        self._called_back = True
        if self._halted_by or (on_stop is OnStop.HANG_UP and not self._is_outside_the_loop):
            return
        self._halted_by = number
        self._tell(messages.DrainBegun(f"it received {signal.Signals(number).name}", number))
        self._pass_on(number, frame)
        self._begin_drain(interrupt=True)
        if on_stop is OnStop.LET_FINISH or drain.cooperative or self._internals.jobs.used:
            return
        if self._is_outside_the_loop or on_stop is OnStop.INTERRUPT:
            self._interrupt(frame)

    def _on_cancel(self, number: int, frame: FrameType | None) -> None:
        drain, loop = self._drain, self._loop
        if drain.was_cancelled:
            return
        drain.was_cancelled = True
        self._halted_by = self._halted_by or signal.SIGTERM
        self._tell(messages.DrainBegun("it was cancelled"))
        drain.begin(interrupt=False)
        pause = min(1, self._settings.kill_after / 4)
        tasks = self._internals.tasks
        if self._is_outside_the_loop or (self._kind.batch and self._is_blocking(frame)):
            loop.call_soon_threadsafe(loop.call_later, pause, drain.cancel_all, tasks, 0.1)
            self._interrupt(frame)
        else:
            loop.call_soon_threadsafe(drain.cancel_all, tasks, pause)

    def _is_blocking(self, frame: FrameType | None) -> bool:
        return bool(frame and asyncio.current_task(self._loop) and not stacks.is_machinery(frame))

    def _interrupt(self, frame: FrameType | None) -> None:
        """Unwind code that would not see a cancellation, so that its `finally` runs."""
        if self._is_outside_the_loop:
            halt = KeyboardInterrupt() if self._halted_by == signal.SIGINT else Halted()
            raise_reliably(halt, lambda _: self._is_outside_the_loop)
        elif self._is_blocking(frame):
            self._drain.cancel_main()
            raise_reliably(asyncio.CancelledError(), self._is_blocking)

    def _on_stacks(self, number: int, frame: FrameType | None) -> None:
        with suppress(Exception):
            self._tell(
                messages.Stacks(stacks.of_process(self._loop, frame, self._internals.jobs.ages()))
            )


def _is_from_a_drain(error: Any) -> bool:
    return isinstance(error, asyncio.CancelledError | Halted | KeyboardInterrupt)


def main(plan: Plan, fork: messages.Fork, shared: board.Board) -> NoReturn:
    cpython.disown_finalizers()
    os._exit(WorkerProcess(plan, fork, shared).run())
