"""The master's end of a template process.

A template lives while a generation uses it or a worker of it is alive, and no longer.
"""

import asyncio
import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from aproc._host import system
from aproc._life.life import Event, Notice
from aproc._life.verdicts import describe_code
from aproc._master.core.records import PipeRecord, TemplateRecord
from aproc._master.core.runtime import Runtime
from aproc._master.core.tasks import shielded
from aproc._master.io.output import Pipe
from aproc._master.io.spawn import Boot
from aproc._master.process.link import ExitWatch, Link
from aproc._text import seconds
from aproc._wire import board, messages
from aproc._wire.channel import Message
from aproc._wire.messages import Done, Failed
from aproc.errors import StartError


class TemplateUser(Protocol):
    """What a template needs of a generation that it forks workers for."""

    id: int

    def lose_template(self, template: "Template", how: str) -> None: ...


class TemplateChild(Protocol):
    """What a template needs of a worker that it has forked."""

    id: int

    def hear_of(self, message: Message) -> None: ...

    def feed(self, event: Event) -> None: ...


class Template:
    """One template process. Use `start` or `adopt` to get one."""

    link: Link

    def __init__(self, runtime: Runtime, name: str, kill_after: float, board_fd: int) -> None:
        self.pid = 0
        self.key: object = None  # a generation with an equal key may share it
        self.is_outdated = False  # a file that it imported has changed
        self.gone = asyncio.Event()
        self.board = board.Board(board_fd)
        self.users: set[TemplateUser] = set()
        self.workers: dict[int, TemplateChild] = {}
        self._runtime = runtime
        self._name = name
        self._kill_after = kill_after
        self._board_fd: int | None = board_fd
        self._lifeline: int | None = None
        self._pipes: list[Pipe] = []
        self._rows: dict[int, int] = {}  # by worker id
        self._free_rows: deque[int] = deque()
        self._answers: deque[asyncio.Future[Done | Failed]] = deque()
        self._set_up: asyncio.Future[Done | Failed] | None = None
        self._failure: Failed | None = None
        self._code: int | None = None

    @classmethod
    def start(
        cls,
        runtime: Runtime,
        name: str,
        kill_after: float,
        boot: Boot,
        setup: Callable[[int], messages.Setup],
    ) -> "Template":
        """Raises OSError if the system is out of processes or descriptors."""
        with ExitStack() as on_failure:
            on_failure.callback(os.close, board_fd := system.nameless_file())
            os.ftruncate(board_fd, board.SIZE)
            system.seal_size(board_fd)
            self = cls(runtime, name, kill_after, board_fd)
            self.pid, sock, self._lifeline, output = runtime.spawn(boot)
            on_failure.pop_all()
        self._connect(sock)
        self._pipes = runtime.output.relay(output, (name, name))
        self._watch_for_exit()
        self._set_up = self._request(setup(board_fd))
        return self

    def _connect(self, sock: socket.socket) -> None:
        self.link = Link(sock, messages.FROM_TEMPLATE, self._hear, self._on_hangup)
        self.link.listen()

    def _watch_for_exit(self) -> None:
        self._watch = ExitWatch(self.pid, self._ended, self._try_reap)
        self._runtime.live(Template).add(self)

    def hand_over(self) -> TemplateRecord:
        assert self._board_fd is not None
        pipes = [PipeRecord(*pipe.hand_over()) for pipe in self._pipes if pipe.is_open]
        link = self.link.hand_over()
        return TemplateRecord(
            self.pid, self._name, self._kill_after, self._board_fd, link, self._lifeline, pipes
        )

    @classmethod
    def adopt(cls, runtime: Runtime, record: TemplateRecord) -> "Template":
        """Go on with a template from before a restart.

        It has no key, so no new generation shares it.
        """
        self = cls(runtime, record.name, record.kill_after, record.board)
        self.pid, self._lifeline = record.pid, record.lifeline
        self.link = Link.adopt(record.link, messages.FROM_TEMPLATE, self._hear, self._on_hangup)
        self._pipes = runtime.output.adopt(record.pipes, (record.name, record.name))
        if record.lifeline is None:
            self.gone.set()
        else:
            self._watch_for_exit()
            if not record.link:
                self._on_hangup()
        return self

    def __str__(self) -> str:
        return f"the template with PID {self.pid}"

    @property
    def alive(self) -> bool:
        return not self.gone.is_set()

    @property
    def is_open(self) -> bool:
        """Whether another generation may try it."""
        return bool(self.users) and not (self.is_outdated or self._failure or self.link.closed)

    @property
    def is_settled(self) -> bool:
        """Whether no request to it is under way, so that a restart can hand it over."""
        return not (self._answers or self.link.has_descriptors_to_send)

    def _request(self, message: Message) -> "asyncio.Future[Done | Failed]":
        self.link.send(message)
        self._answers.append(answer := self._runtime.loop.create_future())
        if self._failure:
            self._fail(self._failure)
        return answer

    async def ask(self, message: Message, group: str, timeout: float) -> Done:
        """Send a request that has an answer. Raises StartError, in the group's name."""
        limit = f"its import took over {seconds(timeout)} (start_timeout)"
        timer = self._runtime.deadline(timeout, lambda: self._give_up(limit))
        try:
            answer = await shielded(self._request(message))
        finally:
            timer.cancel()
        if self._set_up and isinstance(first := self._set_up.result(), Failed):
            answer = first
        if isinstance(answer, Failed):
            raise start_error(group, *answer)
        return answer

    def _give_up(self, reason: str) -> None:
        self._fail(Failed(reason))
        self.kill()

    def _fail(self, failure: Failed) -> None:
        self._failure = self._failure or failure
        while self._answers:
            self._answers.popleft().set_result(self._failure)

    def add_worker(self, worker: TemplateChild) -> int:
        """Give a new worker a row on the board."""
        row = self._free_rows.popleft() if self._free_rows else len(self._rows)
        if row >= board.ROWS:
            raise OSError(0, f"{board.ROWS} workers of this template are still running")
        self.workers[worker.id], self._rows[worker.id] = worker, row
        self.board.clear(row)
        return row

    def adopt_worker(self, worker: TemplateChild, row: int) -> None:
        """A worker from before a restart keeps its row. Any gap below that row is free."""
        self._free_rows += range(len(self._rows) + len(self._free_rows), row + 1)
        self._free_rows.remove(row)
        self.workers[worker.id], self._rows[worker.id] = worker, row

    def row_of(self, worker: TemplateChild) -> int:
        return self._rows[worker.id]

    def remove_worker(self, worker: TemplateChild) -> None:
        if self.workers.pop(worker.id, None):
            self._free_rows.append(row := self._rows.pop(worker.id))
            # Its peers must not go on leaving connections for it.
            self.board.row(row)[board.PEERS] = 0
            self._end_if_unused()

    def release(self, generation: TemplateUser) -> None:
        self.users.discard(generation)
        self.link.send(messages.Forget(generation.id))
        self._end_if_unused()

    def _end_if_unused(self) -> None:
        if not self.alive and not self.workers:
            self._close_board()
        elif self._answers and not (self.users or self.workers):
            self.kill()  # nobody wants what it is importing
        elif not (self.users or self.workers or self.link.closed):
            self.link.close()
            self._runtime.deadline(self._kill_after, self.kill)  # its exit hooks may hang

    def _close_board(self) -> None:
        if self._board_fd is not None:
            os.close(self._board_fd)
            self._board_fd = None
            del self.board  # the mapping holds a descriptor of its own

    def kill(self) -> None:
        if self.alive:
            system.signal_group(self.pid, signal.SIGKILL)

    def _hear(self, message: Message) -> None:
        match message:
            case Done() | Failed() if self._answers:
                self._answers.popleft().set_result(message)
            case (
                messages.Forked() | messages.ForkFailed() | messages.Suspended() | messages.Exited()
            ) if worker := self.workers.get(message.worker):
                # there is none if the master has given up on it
                worker.hear_of(message)

    def _on_hangup(self) -> None:
        self._runtime.deadline(1, self.kill)  # a template is of no use without its channel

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
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
        for pipe in self._pipes:
            pipe.close()
        self._runtime.live(Template).discard(self)
        how = describe_code(self._code) if self._code is not None else "ended"
        self._fail(Failed(f"the process {how} while it imported the app"))
        for generation in list(self.users):
            generation.lose_template(self, how)
        self._end_if_unused()
        for worker in list(self.workers.values()):
            worker.feed(Notice.TEMPLATE_LOST)


def start_error(group: str, reason: str, trace: str = "", code: int | None = 1) -> StartError:
    error = StartError(f"cannot start {group}: {reason}", trace)
    if code in (2, 126, 127):  # a wrong setting, or a program that cannot be run
        error.exit_code = code
    return error
