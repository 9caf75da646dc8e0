"""The master's end of one worker process.

It decides nothing. It feeds the lifecycle with what the kernel, the template and the worker say,
and carries out the actions that come back, strictly in order. Whatever happens, even a failed fork,
its owner hears `Change.EXITED` once, and last.
"""

import asyncio
import os
import signal
import socket
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from aproc._host import processes, system
from aproc._life import life, lifecycle
from aproc._life.life import Action, Change, Event, Notice, Phase, Terms
from aproc._life.verdicts import Exit
from aproc._master.core.runtime import log
from aproc._master.io.output import Muted, Pipe
from aproc._master.io.spawn import open_to_all
from aproc._master.process import readiness
from aproc._master.process.dumps import StackReader
from aproc._master.process.health import Health
from aproc._master.process.link import ExitWatch, Link, close_all
from aproc._wire import board, messages, signals
from aproc._wire.channel import Malformed, Message
from aproc._wire.kinds import Kind, Ready
from aproc._wire.messages import Milestone

if TYPE_CHECKING:
    from aproc._master.process.generation import Generation


class Post(NamedTuple):
    """The place that a worker is forked to fill."""

    kind: Kind
    slot: int = 0
    group_count: int = 1
    bar: Milestone = Milestone.NONE  # how far its predecessor had got
    guards: Sequence[int] = ()
    depth: messages.Depth | None = None  # for a trial


class Worker:
    """One process, from the request for its fork until it is gone."""

    def __init__(
        self, generation: "Generation", post: Post, owner: Callable[["Worker", Change], None]
    ) -> None:
        template = generation.template
        assert template
        self.generation = generation
        self.template = template
        self.settings = generation.settings
        self.kind = post.kind
        self.index = post.slot
        self.group_count = post.group_count
        self.label = post.kind.label.format(group=self.settings.name, index=post.slot)
        self.life = lifecycle.begin(_terms(generation, post), monotonic())
        self.pid: int | None = None
        self.row = board.private_row()
        self.pipes: list[Pipe] = []
        self.health = Health(weakref.proxy(self))
        self.on_message: Callable[[Message], object] = lambda _: None  # for what is not ours
        self.trouble: str | None = None
        self.called_off = False  # it was a successor that never got to be ready
        self.decided = asyncio.Event()  # it is no longer starting
        self.gone = asyncio.Event()
        self._runtime = runtime = generation.runtime
        self.id = next(runtime.serials)
        self._post = post
        self._owner = owner
        self._stacks = StackReader()
        self._muted = Muted(runtime.output) if post.kind.helper and post.kind.batch else None
        self._link: Link | None = None
        self._watch: ExitWatch | None = None
        self._notify: readiness.NotifySocket | None = None
        self._held: list[int] = []  # the lifeline, and until the fork the output
        self._unsent: list[life.Signal] = []
        self._actions: deque[Action] = deque()
        self._timer = runtime.wheel.call_later(self.settings.start_timeout, self.feed, Notice.TICK)

    def __str__(self) -> str:
        return f"{self.label} (PID {self.pid})" if self.pid else self.label

    @property
    def exit(self) -> Exit | None:
        return self.life.exit

    @property
    def is_ready(self) -> bool:
        return self.life.phase is Phase.READY

    def fork(self) -> None:
        """Ask the template for the process. A failure comes as an exit, in a later turn."""
        runtime, generation, post = self._runtime, self.generation, self._post
        runtime.workers.add(self)
        theirs: list[int] = []

        def pipe(we_read: bool) -> tuple[int, int]:
            read, write = os.pipe()
            self._held.append(read if we_read else write)
            theirs.append(write if we_read else read)
            return read, write

        try:
            row = self.template.enrol(self)
            self.row = self.template.board.row(row)
            near, far = socket.socketpair()
            theirs.append(channel := far.detach())
            self._link = Link(near, messages.FROM_WORKER, self._hear)
            lifeline, hold = pipe(we_read=False)
            output = [pipe(we_read=True) for _ in range(runtime.output.pipes)]
            for _, write in output if self.settings.user else ():
                open_to_all(write)
            attendant = None if self.kind.helper else generation.spec.attendant
            theirs += (line := attendant.attach(self) if attendant else [])
            listeners = [] if self.kind.helper else generation.listeners
            if self.kind.program and not self.kind.batch and system.LINUX:
                announce = partial(self.feed, messages.Reached(Milestone.ANNOUNCED))
                self._notify = readiness.NotifySocket(announce)
            request = messages.Fork(
                worker=self.id,
                plan=generation.id,
                kind=self.kind.name,
                slot=self.index,
                group_count=post.group_count,
                row=row,
                channel=channel,
                lifeline=lifeline,
                lifeline_hold=hold,
                output=[write for _, write in output],
                output_read=[read for read, _ in output],
                guards=list(post.guards),
                sockets=[each.socket(self.index).fileno() for each in listeners] + line,
                depth=post.depth,
                terminal=runtime.options.debug,
                notify=self._notify.name if self._notify else None,
            )
            self.template.link.send(request)
        except OSError as error:
            runtime.loop.call_soon(self.feed, messages.ForkFailed(self.id, str(error.strerror)))
        finally:
            close_all(theirs)

    def drain(self, reason: str, *, patient: bool = False) -> None:
        within = self._runtime.time_left()
        if patient:
            self.health.note_a_programs_work()
        self.feed(life.Drain(reason, patient and not self._runtime.stopping, None, within))

    def retire(self, reason: str) -> None:
        self.feed(messages.Retire(reason))

    def cut(self, reason: str) -> None:
        self.feed(life.Cut(reason))

    def condemn(self, reason: str) -> None:
        self.feed(life.Condemn(reason))

    def kill(self, reason: str) -> None:
        self.feed(life.Kill(reason))

    def send(self, message: Message) -> None:
        if self._link and not self.kind.program:
            self._link.send(message)

    async def stacks(self) -> str:
        return (
            "(not a Python worker)" if self.kind.program else await self._stacks.read(self._signal)
        )

    def show_output(self) -> None:
        """The output of a trial or a check would be noise, so it is shown only if that fails."""
        if self._muted:
            self._muted.pass_on()

    def feed(self, event: Event) -> None:
        """Take one step. The state changes at once; the actions queue behind any under way."""
        if event is Notice.TICK and self.life.orphaned and self.life.vanished:
            event = self._reap() or event  # a timer that is late comes before the SIGCHLD
        if self._link and (isinstance(event, messages.Exited) or self.life.status_by < inf):
            self._link.catch_up()  # its last words count towards how it ended
        if self.exit:
            return
        now, idle = monotonic(), not self._actions
        self.life, _ = lifecycle.step(self.life, self.health.observe(), now)
        self.life, actions = lifecycle.step(self.life, event, now)
        due = lifecycle.due(self.life)
        self._timer.reset(due - now) if due < inf else self._timer.cancel()
        if self.life.phase is not Phase.STARTING:
            self.decided.set()
        self._actions += actions
        while idle and self._actions:
            with self._runtime.vital():
                self._carry_out(self._actions[0])
            self._actions.popleft()

    def _reap(self) -> messages.Exited | None:
        with suppress(ChildProcessError):  # only a master that adopts orphans is its parent
            if self.pid and not self.exit and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
                return messages.Exited(self.id, os.waitstatus_to_exitcode(found[1]))
        return None

    def _carry_out(self, action: Action) -> None:
        match action:
            case Change.EXITED:
                self._bury()
            case Change():
                self._owner(self, action)
            case life.Signal(number, group):
                self._signal(number, group)
            case messages.PleaseDrain():
                self.send(action)
            case life.ShowStacks(reason):
                self._runtime.launch(self._show_stacks(reason), through_stop=True)
            case life.Overstay() if self.kind.program and not self.kind.batch:
                log.info("%s has an hour to finish its work; to allow less, set grace", self)
            case life.Overstay():
                log.info("%s has work in hand, so its drain goes on; `aproc dump` shows it", self)
            case life.RunCheck():
                self._runtime.launch(readiness.run_check(self))
            case life.EndLeftovers(kill_after):
                self.template.link.send(messages.Dismiss(self.id, grace=0, kill_after=kill_after))
            case life.KillTemplate():
                self.template.kill()

    async def _show_stacks(self, reason: str) -> None:
        stacks = await self.stacks()
        if not self.exit:
            log.error("%s is being killed because %s\n%s", self, reason, stacks)
            self.kill(reason)

    def _signal(self, number: int, group: bool = False) -> None:
        if self.exit:
            return
        if self.kind.program and number != signal.SIGKILL:  # for its template, and before it dies
            self.row[board.DISMISSED] = board.ALL if group else board.TOP
        if not self.pid:
            self._unsent.append(life.Signal(number, group))
        elif group:
            system.signal_group(self.pid, number)
        elif not self.life.vanished:
            system.send_signal(self.pid, None, number)

    def hear_of(self, message: Message) -> None:
        """What its template says of it."""
        match message:
            case messages.Forked() if not self.pid and self._is_templates_child(message.pid):
                self._adopt(message)
            case messages.Exited(left_some=True):
                log.warning("%s left processes running, which have been cut off", self)
                self.feed(message)
            case messages.ForkFailed() | messages.Exited():
                self.feed(message)
            case messages.Suspended():
                self.on_message(message)

    def _is_templates_child(self, pid: int) -> bool:
        """A template that runs as another user must not aim our signals at a stranger."""
        process = processes.look_up(pid) if self.settings.user else None
        return not self.settings.user or bool(process and process.parent == self.template.pid)

    def _adopt(self, forked: messages.Forked) -> None:
        assert self._link
        self.pid = pid = forked.pid
        is_batch = self.kind.is_a_users_batch
        self._watch = ExitWatch(
            pid,
            lambda: self.feed(Notice.VANISHED),
            # Its template reports the end, but that of a batch only once all of it has gone.
            lambda: (is_batch or not self.template.alive) and not processes.alive(pid),
        )
        self._relay_output()
        self._link.listen()
        while self._unsent:
            self._signal(*self._unsent.pop(0))
        self.feed(forked)

    def _relay_output(self) -> None:
        self.pipes += self._runtime.output.relay(
            self._held[1:], (self.settings.name, self.label), self._muted, self.health.note_blocking
        )
        del self._held[1:]

    def _hear(self, message: Message) -> None:
        """What the worker says itself."""
        match message:
            case messages.Stacks(text) | Malformed(text):  # faulthandler writes plain lines
                self._stacks.hear(text)
            case messages.Waiting():
                self.health.hear(message)
            case messages.Trouble(reason):
                self.trouble = reason and reason[:500]
            case _ if isinstance(message, Event):
                self.feed(message)
            case _:
                self.on_message(message)

    def _bury(self) -> None:
        assert self.exit
        if self.pid and (self.life.status_by < inf or not self.template.alive):
            system.signal_group(self.pid, signal.SIGKILL)  # the template may not have done it
        self._relay_output()  # it may have ended before we had word of its start
        for pipe in self.pipes:
            pipe.close()
        self._runtime.workers.discard(self)
        try:
            self._owner(self, Change.EXITED)  # before the tidying, so that its heir starts sooner
        finally:
            close_all(self._held)
            for part in (self._link, self._watch, self._notify):
                if part:
                    part.close()
            # With no cycle left it is freed at once, however seldom the collector runs.
            self._link = self._watch = self._notify = None
            del self._timer, self._owner
            self.row = board.private_row()
            self.template.discharge(self)
            self.gone.set()


def _terms(generation: "Generation", post: Post) -> Terms:
    settings, kind = generation.settings, post.kind
    by_word = kind.ready is Ready.BY_WORD or settings.ready == "explicit"
    hint = ""
    if post.bar and not by_word:
        hint = "; the worker before it announced when it was ready, so this one must too"
        if post.bar is Milestone.WORKING:
            hint = "; it never reached a loop or looked at ctx.stopping, as the one before it had"
    elif kind.program:
        hint = "; it never sent READY=1 to NOTIFY_SOCKET"
    elif settings.bind and not by_word:
        hint = ", having never used ctx.serve() or ctx.sockets"
    bar = Milestone.ANNOUNCED if by_word else post.bar
    times = settings.start_timeout, settings.grace, settings.kill_after
    checked = isinstance(settings.ready_check, list) and not kind.helper
    return Terms(kind, bar, *times, hint, signals.by_name(settings.stop_signal), checked)
