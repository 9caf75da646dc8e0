"""Running the `notify` command, for one event at a time.

The event goes only to the command's stdin, so nothing that a worker has printed can reach a shell.
"""

import asyncio
import json
import os
import signal
from collections import deque
from contextlib import ExitStack

from aproc._config.settings import GroupSettings
from aproc._host import surroundings, system
from aproc._host.journal import Entry
from aproc._life.verdicts import describe_code
from aproc._master.core.runtime import Runtime, log
from aproc._text import redact, seconds

TIME_LIMIT = 30.0
_MOST_WAITING = 50


class NotifyCommand:
    """`settings` has the command, with the directory and the variables that it runs with."""

    def __init__(self, runtime: Runtime, settings: GroupSettings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._waiting: deque[Entry] = deque(maxlen=_MOST_WAITING)
        self._task: asyncio.Task[None] | None = None
        self._is_cancelled = False

    def send(self, entry: Entry) -> None:
        if len(self._waiting) == _MOST_WAITING:
            log.warning("notify is too slow, so it will not hear: %s", self._waiting[0]["message"])
        self._waiting.append(entry)
        if not self._is_cancelled and (not self._task or self._task.done()):
            self._task = self._runtime.loop.create_task(self._work())

    async def finish(self) -> None:
        """Wait for what is still to be sent, but in all no longer than one command may take."""
        if self._task:
            await asyncio.wait([self._task], timeout=TIME_LIMIT)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task:
            self._task.cancel()

    async def _work(self) -> None:
        while self._waiting:
            entry = self._waiting.popleft()
            try:
                failure = await self._run(entry)
            except OSError as error:
                failure = f"could not be run: {error}"
            if failure:
                log.error("notify, for the event %s, %s", entry["kind"], redact(failure))

    async def _run(self, entry: Entry) -> str | None:
        """Returns what went wrong, if anything did."""
        import subprocess

        settings = self._settings
        with ExitStack() as stack:
            event, output = (
                stack.enter_context(open(system.nameless_file(), "rb+", 0)) for _ in range(2)
            )
            os.pwrite(event.fileno(), json.dumps(entry).encode() + b"\n", 0)
            for fd in (lifeline := os.pipe()):
                stack.callback(os.close, fd)
            process = subprocess.Popen(
                settings.command or [],
                cwd=settings.chdir,
                env={**os.environ, "PATH": surroundings.search_path(settings), **settings.env},
                stdin=event,
                stdout=output,
                stderr=output,
                pass_fds=lifeline[:1],
                process_group=0,
                # The master can be killed at any moment, so the child arms its own lifeline.
                preexec_fn=lambda: system.kill_group_at_eof(lifeline[0]),
            )
            process.returncode = 0  # the master reaps every child itself, so Popen must not
            stack.callback(system.signal_group, process.pid, signal.SIGKILL)
            ended: asyncio.Future[int] = self._runtime.loop.create_future()
            self._runtime.on_reaped[process.pid] = ended.set_result
            if not (await asyncio.wait([ended], timeout=TIME_LIMIT))[0]:
                return f"was killed after {seconds(TIME_LIMIT)}"
            output.seek(max(output.tell() - 500, 0))
            said = output.read().decode(errors="replace").strip()
            return f"{describe_code(ended.result())}\n{said}" if ended.result() else None
