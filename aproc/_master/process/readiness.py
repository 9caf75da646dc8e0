"""Two ways to learn that a worker is ready, apart from its own word: sd_notify, and a command."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from aproc._life.life import Notice, Phase
from aproc._master.core.runtime import log
from aproc._master.core.tasks import wait_briefly
from aproc._wire import kinds

if TYPE_CHECKING:
    from aproc._master.process.worker import Worker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class NotifySocket:
    """What one program finds in NOTIFY_SOCKET. Raises OSError if there is no descriptor left."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.name = f"@aproc-{os.urandom(12).hex()}"
        self._on_ready = on_ready
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._sock.bind("\0" + self.name[1:])
        asyncio.get_running_loop().add_reader(self._sock, self._read)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if b"READY=1" in self._sock.recv(4096).splitlines():
                self._on_ready()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock)
        self._sock.close()


async def run_check(worker: "Worker") -> None:
    """Run the `ready_check` command, as the worker's user, until it passes or nobody cares."""
    from aproc._master.process.worker import Post, Worker

    pause = _FIRST_PAUSE
    while worker.life.phase is Phase.STARTING and worker.generation.template:
        check = Worker(worker.generation, Post(kinds.CHECK, worker.index), lambda *_: None)
        check.fork()
        try:
            while not check.exit and worker.life.phase is Phase.STARTING:
                await wait_briefly(check.gone, until=monotonic() + 0.1)
        finally:
            check.kill("its worker is no longer starting")
        if check.exit and not check.exit.failed:
            worker.feed(Notice.CHECK_PASSED)
            return
        if pause < _LONGEST_PAUSE <= 2 * pause and check.exit:
            log.warning("the ready_check of %s %s; trying on", worker, check.exit.reason)
            check.show_output()
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
