"""The master's end of a template process.

A template lives while a generation uses it or a worker of it is alive, and no longer.
"""

import asyncio
import os
import signal
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

import aproc
from aproc._host import system
from aproc._life.life import Notice
from aproc._life.verdicts import describe_code
from aproc._master.core.tasks import shielded
from aproc._master.process.link import ExitWatch, Link
from aproc._text import seconds
from aproc._wire import board, messages
from aproc._wire.channel import Message
from aproc._wire.messages import Done, Failed
from aproc.errors import StartError

if TYPE_CHECKING:
    from aproc._master.process.generation import Generation
    from aproc._master.process.worker import Worker


class Template:
    """One template process, made for `first` and then open to other generations."""

    def __init__(self, first: "Generation") -> None:
        """Raises OSError if the system is out of processes or descriptors."""
        self._runtime = runtime = first.runtime
        self.key = first.key
        self.is_outdated = False  # a file that it imported has changed
        self.gone = asyncio.Event()
        self.users: set[Generation] = set()
        self.workers: dict[int, Worker] = {}
        self._rows: dict[int, int] = {}  # by worker id
        self._free_rows: deque[int] = deque()
        self._answers: deque[asyncio.Future[Done | Failed]] = deque()
        self._failure: Failed | None = None
        self._kill_after = first.settings.kill_after
        self._code: int | None = None
        memory = system.nameless_file()
        try:
            os.ftruncate(memory, board.SIZE)
            system.seal_size(memory)
            self.board = board.Board(memory)
            self.pid, sock, self._lifeline, output = runtime.spawn(first.boot)
            self.link = Link(sock, messages.FROM_TEMPLATE, self._hear, self._on_hangup)
            self._set_up = self._request(_setup(first, memory))
        finally:
            os.close(memory)
        self.link.listen()
        self._pipes = runtime.output.relay(output, (first.settings.name, first.settings.name))
        self._watch = ExitWatch(self.pid, self._ended, self._try_reap)
        runtime.templates.add(self)

    @property
    def alive(self) -> bool:
        return not self.gone.is_set()

    def __str__(self) -> str:
        return f"the template with PID {self.pid}"

    @property
    def is_open(self) -> bool:
        """Whether another generation may try it."""
        return bool(self.users) and not (self.is_outdated or self._failure or self.link.closed)

    def _request(self, message: Message) -> "asyncio.Future[Done | Failed]":
        self.link.send(message)
        self._answers.append(answer := self._runtime.loop.create_future())
        if self._failure:
            self._fail(self._failure)
        return answer

    async def ask(self, generation: "Generation", message: Message) -> Done:
        """Send a request that has an answer. Raises StartError, in the generation's name."""
        settings = generation.settings
        limit = f"its import took over {seconds(settings.start_timeout)} (start_timeout)"
        timer = self._runtime.deadline(settings.start_timeout, lambda: self._give_up(limit))
        try:
            answer = await shielded(self._request(message))
        finally:
            timer.cancel()
        if isinstance(first := self._set_up.result(), Failed):
            answer = first
        if isinstance(answer, Failed):
            raise start_error(settings.name, *answer)
        return answer

    def _give_up(self, reason: str) -> None:
        self._fail(Failed(reason))
        self.kill()

    def _fail(self, failure: Failed) -> None:
        self._failure = self._failure or failure
        while self._answers:
            self._answers.popleft().set_result(self._failure)

    def enrol(self, worker: "Worker") -> int:
        """Give a worker a row on the board."""
        row = self._free_rows.popleft() if self._free_rows else len(self._rows)
        if row >= board.ROWS:
            raise OSError(0, f"{board.ROWS} workers of this template are still running")
        self.workers[worker.id], self._rows[worker.id] = worker, row
        self.board.clear(row)
        return row

    def discharge(self, worker: "Worker") -> None:
        if self.workers.pop(worker.id, None):
            self._free_rows.append(row := self._rows.pop(worker.id))
            self.board.row(row)[board.PEERS] = 0  # or the others would leave connections to it
            self._end_if_unused()

    def release(self, generation: "Generation") -> None:
        self.users.discard(generation)
        self.link.send(messages.Forget(generation.id))
        self._end_if_unused()

    def _end_if_unused(self) -> None:
        if not self.alive and not self.workers:
            vars(self).pop("board", None)  # the mapping holds a descriptor
        elif self._answers and not (self.users or self.workers):
            self.kill()  # nobody wants what it is importing
        elif not (self.users or self.workers or self.link.closed):
            self.link.close()
            self._runtime.deadline(self._kill_after, self.kill)  # its exit hooks may hang

    def kill(self) -> None:
        if self.alive:
            system.signal_group(self.pid, signal.SIGKILL)

    def _hear(self, message: Message) -> None:
        match message:
            case Done() | Failed() if self._answers:
                self._answers.popleft().set_result(message)
            case (
                messages.Forked() | messages.ForkFailed() | messages.Suspended() | messages.Exited()
            ) if worker := self.workers.get(message.worker):  # or it has been given up on
                worker.hear_of(message)

    def _on_hangup(self) -> None:
        self._runtime.deadline(1, self.kill)  # it is no use without its channel

    def _try_reap(self) -> bool:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # the host has reaped it, or ignores SIGCHLD
            return True
        if pid:
            self._code = os.waitstatus_to_exitcode(status)
        return bool(pid)

    def reaped(self, code: int) -> None:
        self._code = code
        self._ended()

    def _ended(self) -> None:
        if not self.alive:
            return
        if self._code is None:
            self._try_reap()
        self.link.catch_up()
        self.gone.set()
        self.link.close()
        self._watch.close()
        system.signal_group(self.pid, signal.SIGKILL)  # whatever the import started
        with suppress(OSError):
            os.close(self._lifeline)
        for pipe in self._pipes:
            pipe.close()
        self._runtime.templates.discard(self)
        how = describe_code(self._code) if self._code is not None else "ended"
        self._fail(Failed(f"the process {how} while it imported the app"))
        for generation in list(self.users):
            generation.lose_template(self, how)
        self._end_if_unused()
        for worker in list(self.workers.values()):
            worker.feed(Notice.TEMPLATE_LOST)


def _setup(first: "Generation", memory: int) -> messages.Setup:
    settings, options = first.settings, first.runtime.options
    return messages.Setup(
        version=aproc.__version__,
        board=memory,
        locks=options.locks,
        kind=first.spec.kind.name,
        directory=first.directory,
        pwd=settings.chdir,
        user=settings.user,
        env=settings.env,
        descriptor_limit=options.descriptor_limit,
    )


def start_error(group: str, reason: str, trace: str = "", code: int | None = 1) -> StartError:
    error = StartError(f"cannot start {group}: {reason}", trace)
    if code in (2, 126, 127):  # a wrong setting, or a program that cannot be run
        error.exit_code = code
    return error
