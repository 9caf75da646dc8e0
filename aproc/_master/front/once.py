"""The master of `aproc once`: one run of one batch, and an exit code."""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from time import monotonic

from aproc._config.settings import MasterSettings
from aproc._host.claim import Claim
from aproc._life.life import Drain
from aproc._master.core.rules import Interrupts
from aproc._master.core.runtime import Options, Spec, log
from aproc._master.deploy import deploys
from aproc._master.front.terminal import Terminal
from aproc._master.groups.batch import Batch, Run
from aproc._master.groups.tree import Tree
from aproc._master.guards.guard import Guard, HostGuard, open_guard
from aproc._master.io.spawn import Boot, Spawned
from aproc._master.process.worker import Worker
from aproc._text import seconds
from aproc._wire import board
from aproc._wire.signals import ONCE_SIGNALS, without_ignored_hangup
from aproc.errors import AlreadyRunning

TIMED_OUT = 124


class Once:
    """A master that lives for one run."""

    def __init__(self, spec: Spec, settings: MasterSettings, early: Spawned) -> None:
        self._spec = spec
        self._name = spec.settings.run or spec.settings.name
        options = Options(False, settings.log_format, settings.log_level)
        options.early.append((Boot.of(spec.settings, options.interpreter()), early))
        self._tree = Tree(options)
        self._tree.log_to_stderr(settings, "aproc")
        self._worker: Worker | None = None
        self.halted_by: list[int] = []
        self._interrupts = Interrupts()

    async def run(self, claim: Claim | None, wait: bool) -> int:
        """Run the job, and return the exit code. With no `claim`, its guard is a lease in Redis."""
        tree, runtime = self._tree, self._tree.runtime
        self._task = asyncio.current_task()
        for number in without_ignored_hangup(*ONCE_SIGNALS):
            runtime.loop.add_signal_handler(number, self._on_signal, number)
        runtime.loop.add_signal_handler(signal.SIGCHLD, tree.reap)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ONCE_SIGNALS)
        guard: Guard | None = HostGuard(claim, held=True) if claim else None
        if claim:
            runtime.wheel.every(1, claim.restore_files)
        try:
            await deploys.start(tree, [self._spec])
            if not guard:
                guard = await open_guard(runtime, self._spec)
                await _acquire(guard, wait)
            return self._conclude(await self._execute(guard))
        except asyncio.CancelledError:
            return 128 + self.halted_by[0]
        finally:
            self._task = None
            await tree.stop()
            if guard:
                await guard.release()
            await runtime.output.flush()
            signal.pthread_sigmask(signal.SIG_BLOCK, ONCE_SIGNALS)

    async def _execute(self, guard: Guard) -> Run:
        (group,) = self._tree.groups.values()
        assert isinstance(group, Batch)
        log.info("%s started", self._name)
        await self._tree.runtime.output.flush(1)  # so that it comes before the job's own output
        self._worker, outcome = group.launch(guard)
        terminal = None
        with suppress(OSError):
            terminal = Terminal(self._worker)
        try:
            return await outcome
        finally:
            if terminal and terminal.close() and not self.halted_by:
                self.halted_by.append(signal.SIGINT)
                # The job had the terminal, so the script that runs us has missed that Ctrl+C.
                os.killpg(0, signal.SIGINT)

    def _on_signal(self, number: int) -> None:
        self.halted_by.append(number)
        name = signal.Signals(number).name
        if not self._worker:
            if self._task:
                self._task.cancel()
        elif number == signal.SIGQUIT or (
            number == signal.SIGINT and self._interrupts.is_a_second_press(monotonic())
        ):
            self._worker.kill(f"the stop was forced by {name}")
        else:
            # Under plain Python, a terminal sends SIGINT and SIGHUP to every process of the job, so
            # we do too. But a job that drains by itself still needs its subprocesses.
            health = self._worker.health
            drains = health.count(board.COOPERATIVE) or health.count(board.STARTED)
            to_all = number in (signal.SIGINT, signal.SIGHUP) and not drains
            self._worker.feed(Drain(f"it received {name}", signal=number, to_all=to_all))

    def _conclude(self, run: Run) -> int:
        assert self._worker
        code = run.exit.code
        if run.timed_out:
            code, outcome = TIMED_OUT, f"timed out: it {run.exit.reason}"
        elif self._worker.life.drained:
            outcome = f"was halted: {self._worker.life.drained}"
            outcome += f"; it {run.exit.reason}" if run.exit.forced or run.exit.trace else ""
            code = code or (128 + signal.SIGTERM if run.exit.forced else code)
        else:
            outcome = run.exit.reason
        code = 1 if code is None else 128 - code if code < 0 else code
        level = logging.ERROR if code else logging.INFO
        log.log(
            level, "%s %s (took %s)\n%s", self._name, outcome, seconds(run.took), run.exit.trace
        )
        return code


async def _acquire(guard: Guard, wait: bool) -> None:
    while True:
        try:
            await guard.acquire()
            return
        except AlreadyRunning:
            if not wait:
                raise
        await asyncio.sleep(0.25)
