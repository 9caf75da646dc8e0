"""The master's side of a template process."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import aproc
from aproc._host import system
from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, Spec
from aproc._master.process.link import ExitWatch, Link
from aproc._master.process.spawn import Spawned, spawn_template
from aproc._text import seconds
from aproc._wire import board
from aproc._wire.channel import Message
from aproc.errors import StartError

if TYPE_CHECKING:
    from aproc._master.process.worker import Worker


class Template:
    def __init__(
        self, runtime: Runtime, spec: Spec, number: int, preload: bool | str, early: Spawned | None
    ) -> None:
        """Raises OSError if the system is out of processes or descriptors."""
        self.runtime = runtime
        self.spec = spec
        self.settings = spec.settings
        self.number = number
        self.preloaded = bool(preload)
        self.on_death: Callable[[str], None] = lambda _: None
        self.gone = asyncio.Event()
        self.workers: dict[int, Worker] = {}
        self._free_rows: deque[int] = deque()
        self._retired = False
        self._code: int | None = None
        self._outcome: asyncio.Future[Message] = runtime.loop.create_future()
        memory = system.shared_file(board.SIZE)
        try:
            self.board = board.Board(memory)
            spawned = early or spawn_template(spec.settings, runtime.output.pipes)
            self.pid, sock, self._lifeline, output = spawned
            self.link = Link(sock, self._on_message, self._on_hangup)
            self._request_load(preload, memory)
        finally:
            os.close(memory)
        self.link.listen()
        self._streams = runtime.output.relay(output, self.settings.name)
        self._watch = ExitWatch(self.pid, self._ended, self._try_reap)
        self._timer = runtime.deadline(self.settings.start_timeout, self._timed_out)
        runtime.templates.add(self)

    def _request_load(self, preload: bool | str, memory: int) -> None:
        spec, options, output = self.spec, self.runtime.options, self.runtime.output
        self.link.send(
            "load",
            [memory, *options.locks],
            version=aproc.__version__,
            settings=vars(spec.settings) | {"lock": None},  # its URL may hold a password
            role=spec.role,
            number=self.number,
            preload=preload,
            args=spec.args,
            path=spec.path,
            main=spec.main,
            argv=spec.argv,
            descriptor_limit=options.descriptor_limit,
            log={
                "format": options.log_format,
                "level": options.log_level,
                "labelled": bool(output.pipes) and output.errors.is_terminal,
            },
        )

    @property
    def alive(self) -> bool:
        return not self.gone.is_set()

    async def loaded(self) -> str | None:
        """Wait for the import. Returns what makes the app unsafe to fork, if anything does."""
        try:
            outcome = await self._outcome
        except asyncio.CancelledError:
            self.kill()
            raise
        if outcome["op"] == "loaded":
            return str(outcome["unsafe"]) if outcome.get("unsafe") else None
        self.retire()
        reason, trace = str(outcome.get("reason")), str(outcome.get("trace", ""))
        error = StartError(f"cannot start {self.settings.name}: {reason}", trace)
        if outcome.get("code") in (2, 126, 127):
            error.exit_code = outcome["code"]
        raise error

    def enrol(self, worker: "Worker") -> int:
        """Give a worker a row on the board."""
        row = self._free_rows.popleft() if self._free_rows else len(self.workers)
        if row >= board.ROWS:
            raise OSError(0, f"{board.ROWS} workers of this generation are still running")
        self.workers[row] = worker
        self.board.row(row)[:] = board.private_row()
        return row

    def discharge(self, row: int) -> None:
        del self.workers[row]
        self._free_rows.append(row)
        self._unmap()
        if self._retired:
            self.retire()

    def _unmap(self) -> None:
        if not self.alive and not self.workers:
            vars(self).pop("board", None)  # the mapping holds a descriptor

    def retire(self) -> None:
        """Let it end, once its last worker has."""
        self._retired = True
        if not self._outcome.done():
            self.kill()
        elif not self.workers and self.alive:
            self.link.close()
            self._timer.cancel()
            self._timer = self.runtime.deadline(self.settings.kill_after, self.kill)

    def kill(self) -> None:
        if self.alive:
            system.signal_group(self.pid, signal.SIGKILL)

    def _timed_out(self) -> None:
        limit = seconds(self.settings.start_timeout)
        self._settle({"op": "failed", "reason": f"its import took over {limit} (start_timeout)"})
        self.kill()

    def _settle(self, outcome: Message) -> None:
        if not self._outcome.done():
            self._timer.cancel()
            self._outcome.set_result(outcome)

    def _on_message(self, message: Message) -> None:
        if message["op"] in ("loaded", "failed"):
            self._settle(message)
        else:
            self.workers[message["row"]].hear_of(message)

    def _on_hangup(self) -> None:
        self._timer.cancel()
        self._timer = self.runtime.deadline(1, self.kill)  # it is no use without its channel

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
        for stream in self._streams:
            stream.close()
        self.runtime.templates.discard(self)
        how = rules.describe_code(self._code) if self._code is not None else "ended"
        self._settle({"op": "failed", "reason": f"the process {how} while it imported the app"})
        self._timer.cancel()
        if not self._retired:
            self.on_death(how)
        self._unmap()
        for worker in list(self.workers.values()):
            worker.orphaned()
