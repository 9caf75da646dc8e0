"""Job control for `aproc once`, whose job has a process group of its own.

The job is handed the terminal when it first stops for want of it, and not before, so that it takes
nothing from the rest of a pipeline. Ctrl+Z stops both sides, and `fg` resumes both.
"""

import os
import signal
from contextlib import suppress

from aproc._host import system
from aproc._master.process.worker import Worker
from aproc._wire.channel import Message
from aproc._wire.messages import Suspended


class Terminal:
    """The controlling terminal, on loan to one job."""

    def __init__(self, worker: Worker) -> None:
        """Raises OSError if there is no controlling terminal."""
        self._fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
        self._worker = worker
        worker.on_message = self._on_stopped
        signal.signal(signal.SIGTSTP, lambda *_: self._suspend())

    def _on_stopped(self, message: Message) -> None:
        number = message.signal if isinstance(message, Suspended) else None
        if number in (signal.SIGTTIN, signal.SIGTTOU) and self._worker.pid:
            if not self._pass(os.getpgrp(), self._worker.pid):
                self._suspend()  # we are in the background ourselves
            self._signal(signal.SIGCONT)
        elif number == signal.SIGTSTP and self._pass(self._worker.pid, os.getpgrp()):
            os.killpg(0, signal.SIGTSTP)

    def _suspend(self) -> None:
        self._signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._worker.pid and not self._worker.exit:
            system.signal_group(self._worker.pid, number)

    def _pass(self, holder: int | None, heir: int) -> bool:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        try:
            with suppress(OSError):
                if os.tcgetpgrp(self._fd) == holder:
                    os.tcsetpgrp(self._fd, heir)
                    return True
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> bool:
        """Take the terminal back. True if the job had it, and so had a Ctrl+C to itself."""
        had_it = self._pass(self._worker.pid, os.getpgrp())
        os.close(self._fd)
        exit, number = self._worker.exit, self._worker.life.drained_by
        return had_it and bool(exit and (exit.code == -signal.SIGINT or number == signal.SIGINT))
