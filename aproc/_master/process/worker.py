"""The master's side of one worker process: its state, its deadlines and its end.

starting -> ready -> draining -> exited, with any step skipped. Whatever happens, even a failed
fork, it reaches `exited` once, and its observers hear of that last.
"""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence
from enum import Enum, auto
from time import monotonic
from typing import NamedTuple

from aproc._host import system
from aproc._master.core import rules
from aproc._master.core.rules import State
from aproc._master.core.runtime import log
from aproc._master.io.output import Stream
from aproc._master.process.dumps import StackReader
from aproc._master.process.health import Health
from aproc._master.process.link import ExitWatch, Link, close_all
from aproc._master.process.template import Template
from aproc._text import plural, seconds
from aproc._wire import board, protocol
from aproc._wire.channel import Message
from aproc._wire.protocol import Role
from aproc.timers import Timer


class Change(Enum):
    SPAWNED = auto()
    READY = auto()
    RETIRING = auto()
    DRAINING = auto()
    EXITED = auto()


class Exit(NamedTuple):
    code: int | None
    reason: str  # completes "worker.3 (PID 42) ..."
    failed: bool
    trace: str = ""
    forced: bool = False  # the master had to cancel or kill it


class Worker:
    def __init__(self, template: Template, index: int, role: Role, must_announce: bool) -> None:
        self.template = template
        self.settings = template.settings
        self.index = index
        self.role = role
        self.label = protocol.label(self.settings.name, role, index)
        self.is_program = bool(self.settings.command) and role is not Role.PROBE
        self.born = monotonic()
        self.state = State.STARTING
        self.pid: int | None = None
        self.row = board.private_row()
        self.health = Health(self)
        self.observers: list[Callable[[Worker, Change], None]] = []
        self.on_message: Callable[[Message], object] = lambda _: None
        self.announced = False  # it said that it was ready, rather than living long enough
        self.retiring: str | None = None
        self.drained: str | None = None  # why it was drained
        self.unbidden = False  # the drain was not the master's idea
        self.withdrawn = False  # it was called off before it was ready, so its end loses nothing
        self.exit: Exit | None = None
        self.settled = asyncio.Event()  # no longer starting
        self.gone = asyncio.Event()
        self._runtime = template.runtime
        self._must_announce = must_announce and not self.is_program
        self._stacks = StackReader(self.signal)
        self._number: int | None = None
        self._link: Link | None = None
        self._watch: ExitWatch | None = None
        self._held: list[int] = []  # the lifeline, and until the fork the output
        self._streams: list[Stream] = []
        self._timers: dict[str, Timer] = {}
        self._unsent: list[int] = []
        self._gentle = False
        self._ending: Message = {}
        self._verdict: str | None = None  # why the master cancelled or killed it

    def __str__(self) -> str:
        return f"{self.label} (PID {self.pid})" if self.pid else self.label

    def fork(self, sockets: Callable[[], list[int]], guards: Sequence[int]) -> None:
        runtime, spec = self._runtime, self.template.spec
        runtime.workers.add(self)
        theirs: list[int] = []
        try:
            self._number = self.template.enrol(self)
            self.row = self.template.board.row(self._number)
            near, far = socket.socketpair()
            theirs.append(far.detach())
            self._link = Link(near, self._on_message)
            fds = theirs.copy()
            for pipe in range(1 + runtime.output.pipes):
                read, write = os.pipe()
                self._held.append(read if pipe else write)
                theirs.append(write if pipe else read)
                fds += read, write
            attached = spec.attach(self) if spec.attach else []
            theirs += attached
            fds += *guards, *sockets(), *attached
            self.template.link.send(
                "fork",
                fds,
                fds=len(fds),
                row=self._number,
                index=self.index,
                role=self.role,
                pipes=runtime.output.pipes,
                guards=len(guards),
            )
        except OSError as error:
            runtime.loop.call_soon(self._never_started, error.strerror)
        finally:
            close_all(theirs)
        self._after("deadline", self.settings.start_timeout, self._start_timed_out)

    def hear_of(self, message: Message) -> None:
        """What the template says of this worker."""
        if message["op"] == "forked" and not self.pid:
            self._forked(int(message["pid"]))
        elif message["op"] == "fork-failed":
            self._never_started(message["reason"])
        elif message["op"] == "exited":
            self.finish(int(message["code"]))
        else:
            self.on_message(message)

    def _forked(self, pid: int) -> None:
        if self.settings.user:  # a less trusted template must not aim our signals at a stranger
            process = system.process(pid)
            if not process or process.parent != self.template.pid:
                return
        assert self._link
        self.pid = pid
        self._watch = ExitWatch(pid, self._vanished, self._is_lost)
        self._streams = self._runtime.output.relay(self._held[1:], self.label)
        del self._held[1:]
        self._link.listen()
        while self._unsent:
            self.signal(self._unsent.pop(0))
        self._notify(Change.SPAWNED)
        if self.role.batch:
            self._become_ready()
        elif self.is_program or (self.template.preloaded and not self.settings.bind):
            self._start_clock()

    def _on_message(self, message: Message) -> None:
        op = message["op"]
        if op == "ready":
            self.announced = True
            self._become_ready()
        elif op == "clock":
            self._start_clock()
        elif op == "retire":
            self.retire(str(message["reason"]))
        elif op == "draining" and not self.drained:
            self.unbidden = True
            self._begin_drain(str(message["reason"]))
        elif op == "ending" and not self._ending:
            self._note_ending(message)
        elif op in ("stacks", "text"):
            self._stacks.hear(message)
        else:
            self.on_message(message)

    def _note_ending(self, message: Message) -> None:
        self._ending = message
        self._cancel("clock")
        if self.state is not State.DRAINING and not self.role.batch:
            crashed = message.get("failed") and not self.health.running
            self._after("deadline", 0 if crashed else self.settings.grace, self._ending_overdue)

    def _ending_overdue(self) -> None:
        reason = "its function had ended, but a task or a thread kept the process alive"
        self._after("deadline", self.settings.kill_after, lambda: self.condemn(reason))

    def _start_clock(self) -> None:
        if not self._must_announce and "clock" not in self._timers:
            self._after("clock", rules.IMPLICIT_READY, self._become_ready)

    def _become_ready(self) -> None:
        if self._move(State.READY):
            self._cancel("deadline", "clock")
            self._notify(Change.READY)

    def _start_timed_out(self) -> None:
        if self._runtime.output.blocked:
            self._after("deadline", self.settings.start_timeout, self._start_timed_out)
            return
        reason = f"it was not ready within {seconds(self.settings.start_timeout)} (start_timeout)"
        if self.settings.bind and not self._must_announce:
            reason += ", having never used ctx.serve() or ctx.sockets"
        elif self.settings.ready == "auto" and not self.settings.asgi and self._must_announce:
            reason += "; the worker before it announced when it was ready, so this one must too"
        self.condemn(reason)

    def retire(self, reason: str) -> None:
        if not self.retiring:
            self.retiring = reason
            self._notify(Change.RETIRING)

    def drain(self, reason: str, *, gentle: bool = False, number: int = signal.SIGTERM) -> None:
        """A gentle drain waits for open jobs however long they take, until a normal one follows."""
        if self.state is State.DRAINING and self._gentle and not gentle:
            self._gentle = False
            self._after("deadline", self.settings.grace, self._grace_over)
        if not rules.may_move(self.state, State.DRAINING):
            return
        self._gentle = gentle
        self.send("drain")
        if not (self.is_program and self.role is Role.CRON):  # a cron run counts as one job
            self.signal(number)
        self._begin_drain(reason)

    def _begin_drain(self, reason: str) -> None:
        if self._move(State.DRAINING):
            self.drained = reason
            self._cancel("clock")
            if not self._verdict:
                self._after("deadline", self.settings.grace, self._grace_over)
            self._notify(Change.DRAINING)

    def _grace_over(self, was_busy: bool = False) -> None:
        grace = self.settings.grace
        if self._gentle and self.health.running:
            self._after("deadline", 0.1, lambda: self._grace_over(True))
        elif self._gentle and was_busy:  # it still gets the time to clean up
            self._after("deadline", grace, self._grace_over)
        else:
            self.cut(f"it had not drained after {seconds(grace)} (grace)")

    def cut(self, reason: str) -> None:
        """Cancel all its work now, and kill it if that does not end it."""
        if self._verdict or self.exit:
            return
        self._verdict = f"was cancelled because {reason}{self._open_jobs()}"
        self.signal(signal.SIGTERM if self.is_program else protocol.CANCEL)
        kill_after = self.settings.kill_after
        reason += f", and was still running {seconds(kill_after)} later (kill_after)"
        self._begin_drain(reason)
        self._after("deadline", kill_after, lambda: self.condemn(reason))

    def condemn(self, reason: str) -> None:
        """Log where it is stuck, and kill it."""

        async def carry_out() -> None:
            stacks = await self.stacks()
            if not self.exit:
                log.error("%s is being killed because %s\n%s", self, reason, stacks)
                self.kill(reason)

        if "condemned" not in self._timers:
            self._timers["condemned"] = self._runtime.wheel.call_later(0, carry_out)

    def kill(self, reason: str) -> None:
        if not self.exit:
            self._verdict = f"was killed because {reason}{self._open_jobs()}"
            self.signal(signal.SIGKILL)
            if not self.pid:  # a template that does not answer is no use
                self._after("unanswered", 1, lambda: None if self.pid else self.template.kill())

    def _open_jobs(self) -> str:
        running = self.health.running
        return f", cutting off {plural(running, 'job')}" if running else ""

    async def stacks(self) -> str:
        return "(not a Python worker)" if self.is_program else await self._stacks.read()

    def send(self, op: str, **fields: object) -> None:
        if self._link and not self.is_program:
            self._link.send(op, **fields)

    def signal(self, number: int) -> None:
        if self.exit:
            return
        if not self.pid:
            self._unsent.append(number)
        elif self.is_program or number == signal.SIGKILL:
            system.signal_group(self.pid, number)
        else:
            system.send_signal(self.pid, None, number)

    def orphaned(self) -> None:
        """Its template is dead, so no status will come."""
        if not self.pid:
            self._never_started("its template died")
        elif "status" in self._timers:
            self._timers["status"].reset(0.01)

    def _is_lost(self) -> bool:
        return not self.template.alive and not system.alive(self.pid or 0)

    def _vanished(self) -> None:
        """The process has ended. Its status is on its way, from the template or from SIGCHLD."""
        self._after("status", 1 if self.template.alive else 0.01, lambda: self.finish(None))

    def _never_started(self, why: object) -> None:
        self._verdict = f"could not be started: {why}"
        self.finish(None)

    def finish(self, code: int | None) -> None:
        if self.exit:
            return
        if self._link:
            self._link.catch_up()
        if self.pid and (code is None or not self.template.alive):
            system.signal_group(self.pid, signal.SIGKILL)  # otherwise the template has done this
        if len(self._held) > 1:  # it ended before we had word of its start
            self._streams = self._runtime.output.relay(self._held[1:], self.label)
            del self._held[1:]
        for stream in self._streams:
            stream.close()
        self.exit = self._judge(code)
        self._move(State.EXITED)
        self._runtime.workers.discard(self)
        self._notify(Change.EXITED)  # before the tidying, so that a replacement starts sooner
        self._cancel(*self._timers)
        close_all(self._held)
        for part in (self._link, self._watch):
            if part:
                part.close()
        self.row = board.private_row()
        self.observers.clear()
        if self._number is not None:
            self.template.discharge(self._number)
        self.gone.set()

    def _judge(self, code: int | None) -> Exit:
        ending = self._ending
        if code is None and ending and not self._verdict:
            code = int(bool(ending.get("failed")))
        place = f"; it was at {ending['cancelled_at']}" if ending.get("cancelled_at") else ""
        trace = str(ending.get("trace", ""))
        if self._verdict:
            return Exit(code, self._verdict + place, True, trace, forced=True)
        if ending.get("reason"):
            return Exit(code, f"failed: {ending['reason']}", True, trace)
        obeyed = self.is_program and code in (-signal.SIGTERM, 128 + signal.SIGTERM, None)
        if self.drained and (code == 0 or obeyed):
            how = f"was cancelled at {ending['cancelled_at']}" if place else "stopped"
            return Exit(code, f"{how} ({self.drained})", False)
        if code == 0:
            return Exit(0, "finished", False)
        return Exit(code, rules.describe_code(code) + self._open_jobs(), True)

    def _move(self, state: State) -> bool:
        if not rules.may_move(self.state, state):
            return False
        self.state = state
        self.settled.set()
        return True

    def _notify(self, change: Change) -> None:
        for observer in list(self.observers):
            observer(self, change)

    def _after(self, name: str, delay: float, callback: Callable[[], object]) -> None:
        self._cancel(name)
        if not self.exit:
            self._timers[name] = self._runtime.deadline(delay, callback)

    def _cancel(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()
