"""The master's end of one worker process.

This module decides nothing. It feeds the lifecycle with what the kernel, the template and the
worker say, and carries out the actions that come back, strictly in order. Whatever happens, even a
failed fork, the worker's owner hears `Change.EXITED` exactly once, as the last change.
"""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import NamedTuple

from aproc._host import processes, system
from aproc._life import life, lifecycle
from aproc._life.life import Action, Change, Event, Force, Notice, Phase, Terms
from aproc._life.verdicts import IN_THE_FOREGROUND, Exit
from aproc._master.core.records import WorkerRecord
from aproc._master.core.runtime import log
from aproc._master.core.tasks import wait_briefly
from aproc._master.process.dumps import StackReader
from aproc._master.process.generation import Generation
from aproc._master.process.health import Health
from aproc._master.process.link import ExitWatch, close_all
from aproc._master.process.template import Template
from aproc._master.process.wiring import NotifySocket, Wiring
from aproc._wire import board, kinds, messages, signals
from aproc._wire.channel import Malformed, Message
from aproc._wire.kinds import Kind, Ready
from aproc._wire.messages import Milestone

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # between two runs of a ready_check

Owner = Callable[["Worker", Change], None]


class Assignment(NamedTuple):
    """What a new worker is for: its kind, its slot, and what it must do to be ready."""

    kind: Kind
    slot: int = 0
    group_count: int = 1
    required_milestone: Milestone = Milestone.NONE  # how far its predecessor had got
    guards: Sequence[int] = ()
    depth: messages.Depth | None = None  # for a trial


class Worker:
    """One process, from the request for its fork until it is gone."""

    def __init__(
        self,
        generation: Generation,
        assignment: Assignment,
        owner: Owner,
        template: Template | None = None,
    ) -> None:
        """`template` is given only for a worker from before a restart."""
        template = template or generation.template
        assert template
        self._runtime = runtime = generation.runtime
        self.id = next(runtime.serials)
        self.generation = generation
        self.template = template
        self.settings = settings = generation.settings
        self.kind = kind = assignment.kind
        self.index = assignment.slot
        self.group_count = assignment.group_count
        self.label = kind.label.format(group=settings.name, index=assignment.slot)
        self.life = lifecycle.begin(_terms(generation, assignment), monotonic())
        self.pid: int | None = None
        # The output of a trial or a check would be noise, so it is shown only if that fails.
        self.wiring = Wiring(
            runtime.output, (settings.name, self.label), kind.helper and kind.batch
        )
        self.health = Health(settings, self.life.born, self.wiring.pipes)
        # for the messages that are a helper's own
        self.on_message: Callable[[Message], object] = lambda _: None
        self.trouble: str | None = None
        self.last_lines: list[str] = []  # of its output, once it has ended
        self.called_off = False  # it was a successor that never got to be ready
        self.decided = asyncio.Event()  # it is no longer starting
        self.gone = asyncio.Event()
        self._assignment = assignment
        self._owner = owner
        self._stacks = StackReader()
        self._watch: ExitWatch | None = None
        self._unsent: list[life.Signal] = []
        self._actions: deque[Action] = deque()
        self._timer = runtime.wheel.call_later(settings.start_timeout, self.feed, Notice.TICK)

    def __str__(self) -> str:
        return f"{self.label} (PID {self.pid})" if self.pid else self.label

    @property
    def exit(self) -> Exit | None:
        return self.life.exit

    @property
    def is_ready(self) -> bool:
        return self.life.phase is Phase.READY

    def fork(self) -> None:
        """Ask the template for the process. A failure comes as an exit, a moment later."""
        self._runtime.live(Worker).add(self)
        theirs: list[int] = []
        try:
            self.template.link.send(self._fork_request(theirs))
        except OSError as error:
            failure = messages.ForkFailed(self.id, str(error.strerror))
            self._runtime.loop.call_soon(self.feed, failure)
        finally:
            close_all(theirs)

    def _fork_request(self, theirs: list[int]) -> messages.Fork:
        generation, assignment, kind = self.generation, self._assignment, self.kind
        row = self.template.add_worker(self)
        self.health.row = self.template.board.row(row)
        ends = self.wiring.open(self._hear, bool(self.settings.user), theirs)
        observer = None if kind.helper else generation.spec.observer
        theirs += (line := observer.attach(self) if observer else [])
        listeners = [] if kind.helper else generation.listeners
        if kind.program and not kind.batch and system.LINUX:
            self.wiring.notify = NotifySocket(self._announce)
        return messages.Fork(
            worker=self.id,
            plan=generation.id,
            kind=kind.name,
            slot=self.index,
            group_count=assignment.group_count,
            row=row,
            guards=list(assignment.guards),
            sockets=[each.socket(self.index).fileno() for each in listeners] + line,
            depth=assignment.depth,
            terminal=self._runtime.options.debug,
            notify=self.wiring.notify.name if self.wiring.notify else None,
            **ends._asdict(),
        )

    def _announce(self) -> None:
        self.feed(messages.Reached(Milestone.ANNOUNCED))

    @property
    def is_settled(self) -> bool:
        """Whether all of its state is in `life`, so that a restart can hand it over."""
        return bool(self.pid) and self.life.force is not Force.DUMPING

    def hand_over(self) -> WorkerRecord:
        assert self.pid
        return WorkerRecord(
            id=self.id,
            pid=self.pid,
            generation=self.generation.id,
            template=self.template.pid,
            row=self.template.row_of(self),
            slot=self.index,
            group_count=self.group_count,
            life=self.life,
            wiring=self.wiring.hand_over(),
            drain_began_at=self.health.drain_began_at,
            trouble=self.trouble,
            called_off=self.called_off,
        )

    @classmethod
    def adopt(
        cls, record: WorkerRecord, generation: Generation, template: Template, owner: Owner
    ) -> "Worker":
        """Go on supervising a worker from before a restart, with the deadlines that it had."""
        assignment = Assignment(record.life.terms.kind, record.slot, record.group_count)
        self = cls(generation, assignment, owner, template)
        self.id, self.pid, self.life = record.id, record.pid, record.life
        self.trouble, self.called_off = record.trouble, record.called_off
        self._runtime.live(Worker).add(self)
        template.adopt_worker(self, record.row)
        self.health.row = template.board.row(record.row)
        self.health.drain_began_at = record.drain_began_at
        self.wiring.adopt(record.wiring, self._hear, self._announce, self.health.note_blocking)
        if self.health.row[board.BLOCKED_AT] == inf:
            self.health.note_blocking()
        self._watch_for_exit(record.pid)
        self._timer.reset(0)
        if self.life.checking:
            self._runtime.launch(self._run_check())
        return self

    def check_health(self, now: float, watched: float) -> None:
        """Act on the worker's limits.

        `watched` is how long the master has watched since the last check.
        """
        if event := self.health.check_time(self.life, now, watched):
            if isinstance(event, life.DumpAndKill) and self.life.force < Force.DUMPING:
                text = f"{self} is being killed because {event.reason}"
                self._runtime.events.emit("stuck", self.settings.name, text, pid=self.pid)
            self.feed(event)
        if not (self.settings.max_memory and self.pid):
            return
        if event := self.health.check_memory(self.life, self.pid, self.template.pid):
            self.feed(event)

    def drain(self, reason: str, *, patient: bool = False) -> None:
        within = self._runtime.time_left()
        if patient:
            self.health.note_a_programs_work(self.life, self.pid)
        self.feed(life.Drain(reason, patient and not self._runtime.stopping, None, within))

    def retire(self, reason: str) -> None:
        self.feed(messages.Retire(reason))

    def cancel(self, reason: str) -> None:
        self.feed(life.Cancel(reason))

    def kill(self, reason: str) -> None:
        self.feed(life.Kill(reason))

    def send(self, message: Message) -> None:
        if self.wiring.link and not self.kind.program:
            self.wiring.link.send(message)

    async def stacks(self) -> str:
        return (
            "(not a Python worker)" if self.kind.program else await self._stacks.read(self._signal)
        )

    def show_output(self) -> None:
        """For a trial or a check that has failed."""
        if self.wiring.buffered:
            self.wiring.buffered.pass_on()

    def feed(self, event: Event) -> None:
        """Take one step. The state changes at once; the actions queue behind any under way."""
        if event is Notice.TICK and self.life.orphaned and self.life.vanished:
            # A late timer runs before the SIGCHLD handler, so look for the exit code first.
            event = self._reap() or event
        if self.wiring.link and (isinstance(event, messages.Exited) or self.life.status_by < inf):
            # What it sent just before it ended counts towards how it ended.
            self.wiring.link.catch_up()
        if self.exit:
            return
        now, idle = monotonic(), not self._actions
        seen = self.health.observe(self.life, self.called_off)
        self.life, _ = lifecycle.step(self.life, seen, now)
        self.life, actions = lifecycle.step(self.life, event, now)
        due = lifecycle.due(self.life)
        if due < inf:
            self._timer.reset(due - now)
        else:
            self._timer.cancel()
        if self.life.phase is not Phase.STARTING:
            self.decided.set()
        self._actions += actions
        while idle and self._actions:
            with self._runtime.fatal_on_error():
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
                self._clean_up()
            case Change():
                self._owner(self, action)
            case life.Signal(number, group):
                self._signal(number, group)
            case messages.PleaseDrain():
                self.send(action)
            case life.ShowStacks(reason):
                self._runtime.launch(self._show_stacks(reason), through_stop=True)
            case life.LogLongDrain() if self.kind.program and not self.kind.batch:
                log.info("%s has an hour to finish its work; to allow less, set grace", self)
            case life.LogLongDrain():
                log.info("%s has work in hand, so its drain goes on; `aproc dump` shows it", self)
            case life.RunCheck():
                self._runtime.launch(self._run_check())
            case life.EndLeftovers(kill_after):
                self.template.link.send(messages.Dismiss(self.id, grace=0, kill_after=kill_after))
            case life.KillTemplate():
                self.template.kill()

    async def _show_stacks(self, reason: str) -> None:
        stacks = await self.stacks()
        if not self.exit:
            log.error("%s is being killed because %s\n%s", self, reason, stacks)
            self.kill(reason)

    async def _run_check(self) -> None:
        """Run the `ready_check` command, as the worker's user, until it passes or nobody cares."""
        pause = _FIRST_PAUSE
        while (
            self.life.phase is Phase.STARTING
            and self.generation.template
            and self._runtime.may_fork
        ):
            check = Worker(self.generation, Assignment(kinds.CHECK, self.index), lambda *_: None)
            check.fork()
            try:
                while not check.exit and self.life.phase is Phase.STARTING:
                    await wait_briefly(check.gone, until=monotonic() + 0.1)
            finally:
                check.kill("its worker is no longer starting")
            if check.exit and not check.exit.failed:
                self.feed(Notice.CHECK_PASSED)
                return
            if pause < _LONGEST_PAUSE <= 2 * pause and check.exit:
                log.warning("the ready_check of %s %s; trying on", self, check.exit.reason)
                check.show_output()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _signal(self, number: int, group: bool = False) -> None:
        if self.exit:
            return
        # The template must know that the program was asked to end. This is written before the
        # signal, since the program may die at once.
        if self.kind.program and number != signal.SIGKILL:
            self.health.row[board.SIGNALLED] = board.WHOLE_GROUP if group else board.TOP_PROCESS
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
                self._on_forked(message)
            case messages.Exited(left_some=True):
                log.warning(
                    "%s left processes running, which have been cut off%s", self, self._advice()
                )
                self.feed(message)
            case messages.ForkFailed() | messages.Exited():
                self.feed(message)
            case messages.Suspended():
                self.on_message(message)

    def _advice(self) -> str:
        return "" if self.kind.batch else f". {IN_THE_FOREGROUND}"

    def _is_templates_child(self, pid: int) -> bool:
        """Whether a PID really is a child of the template.

        A template that runs as another user must not be able to aim our signals at any process it
        likes.
        """
        process = processes.look_up(pid) if self.settings.user else None
        return not self.settings.user or bool(process and process.parent == self.template.pid)

    def _on_forked(self, forked: messages.Forked) -> None:
        assert self.wiring.link
        self.pid = forked.pid
        self._watch_for_exit(forked.pid)
        self.wiring.relay_output(self.health.note_blocking)
        self.wiring.link.listen()
        while self._unsent:
            self._signal(*self._unsent.pop(0))
        self.feed(forked)

    def _watch_for_exit(self, pid: int) -> None:
        def has_ended() -> bool:
            # The template reports a worker's end, so we look ourselves only if it is dead. But it
            # reports a batch only once all of that batch's processes have gone.
            must_look = self.kind.is_a_users_batch or not self.template.alive
            return must_look and not processes.alive(pid)

        self._watch = ExitWatch(pid, lambda: self.feed(Notice.VANISHED), has_ended)

    def _hear(self, message: Message) -> None:
        """What the worker says itself."""
        match message:
            case messages.Stacks(text) | Malformed(text):  # faulthandler writes plain lines
                self._stacks.hear(text)
            case messages.Waiting():
                self.health.hear(message, self.life, str(self))
            case messages.Trouble(reason):
                self.trouble = reason and reason[:500]
            case _ if isinstance(message, Event):
                self.feed(message)
            case _:
                self.on_message(message)

    def _clean_up(self) -> None:
        if self.pid and (self.life.status_by < inf or not self.template.alive):
            system.signal_group(self.pid, signal.SIGKILL)  # the template may not have done it
        self.wiring.finish_output()
        self.last_lines = [line for pipe in self.wiring.pipes for line in pipe.last_lines()]
        if self.exit and self.exit.failed and not (self.kind.helper or self.called_off):
            self.generation.last_lines = self.last_lines
        self._runtime.live(Worker).discard(self)
        try:
            self._owner(self, Change.EXITED)  # first, so that its replacement starts sooner
        finally:
            self.wiring.close()
            if self._watch:
                self._watch.close()
            # This breaks the reference cycles, so that the worker is freed at once, however seldom
            # the garbage collector runs.
            del self._timer, self._owner, self._watch
            self.health.row = board.private_row()
            self.template.remove_worker(self)
            self.gone.set()


def _terms(generation: Generation, assignment: Assignment) -> Terms:
    settings, kind = generation.settings, assignment.kind
    by_word = kind.ready is Ready.BY_WORD or settings.ready == "explicit"
    hint = ""
    if assignment.required_milestone and not by_word:
        hint = "; the worker before it announced when it was ready, so this one must too"
        if assignment.required_milestone is Milestone.WORKING:
            hint = "; it never reached a loop or looked at ctx.stopping, as the one before it had"
    elif kind.program:
        hint = "; it never sent READY=1 to NOTIFY_SOCKET"
    elif settings.bind and not by_word:
        hint = ", having never used ctx.serve() or ctx.sockets"
    required_milestone = Milestone.ANNOUNCED if by_word else assignment.required_milestone
    times = settings.start_timeout, settings.grace, settings.kill_after
    checked = isinstance(settings.ready_check, list) and not kind.helper
    return Terms(
        kind, required_milestone, *times, hint, signals.by_name(settings.stop_signal), checked
    )
