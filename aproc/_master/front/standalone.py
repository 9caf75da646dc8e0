"""A master that has its process to itself: signals, the control socket, and a reason to end."""

import asyncio
import errno
import math
import os
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from time import monotonic
from typing import Any

from aproc._config import values
from aproc._config.settings import GroupSettings
from aproc._host import processes
from aproc._master.core import rules
from aproc._master.core.runtime import Options, Spec, log
from aproc._master.deploy import deploys, handover
from aproc._master.deploy.single_groups import raise_for_losses, refuse_doubles
from aproc._master.front import group_requests
from aproc._master.front.control import Control
from aproc._master.front.launch import Launch, has_terminal
from aproc._master.front.restarts import Restarts
from aproc._master.front.systemd import Notifier, activated_sockets
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import port_of
from aproc._master.io.output import READER_STALL_LIMIT
from aproc._master.io.rotation import Rotation
from aproc._master.io.sink import describe_loss
from aproc._master.process.worker import Worker
from aproc._wire import requests
from aproc._wire.channel import Message
from aproc._wire.kinds import RELEASE
from aproc._wire.signals import MASTER_SIGNALS
from aproc.errors import AprocError, SettingsError

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Standalone:
    """The master of `aproc run`."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        settings = launch.settings
        locks = launch.instance.claim.descriptors
        self._tree = Tree(
            Options(
                not settings.debug,
                settings.log_format,
                settings.log_level,
                launch.descriptor_limit,
                locks,
                launch.early,
                launch.launcher.interpreter,
                debug=settings.debug,
                log_labels=settings.log_labels,
            )
        )
        self._runtime = self._tree.runtime
        self._notifier = Notifier(launch.systemd, self._summary)
        self._control = Control(launch.instance.socket, self._answer)
        self._ending = asyncio.Event()
        self._stopped = asyncio.Event()
        self._changed = asyncio.Event()
        self._interrupts = rules.Interrupts()
        self._had_terminal = any(map(os.isatty, range(3))) and has_terminal()
        self._reporter = launch.reporter(self._runtime)
        self._restarts = Restarts(self._tree, launch, self._reporter, self._make_way)
        self._flush_by = math.inf
        self._code = 0
        self._up = False
        self._needs_restart: list[str] = []  # the master's settings that a reload found changed
        self._on_reread: Callable[[list[GroupSettings]], None] = lambda _: None
        self._quiet_until = 0.0
        self.restarting = False

    async def run(self) -> int:
        launch, runtime = self._launch, self._runtime
        self._tree.log_to_stderr(launch.settings, "master")
        self._tree.on_reload = self._note_reload
        self._tree.on_fault = self._fail
        runtime.loop.set_exception_handler(self._on_loop_error)
        runtime.listeners = launch.listeners or runtime.listeners
        if launch.log_file and (limit := launch.settings.log_max_size):
            runtime.output.errors.rotation = Rotation(launch.log_file, limit, launch.reopen_log)
        self._reporter.learn_secrets(launch.groups)
        self._reporter.open()
        with runtime.fatal_on_error():
            self._restarts.take_over()
        self._handle_signals()
        self._tree.reap()  # any that ended during a restart
        async with AsyncExitStack() as services:
            try:
                await self._open(services)
            except AprocError as error:
                self._fail(error)
            except Exception as error:
                runtime.fault(error)
            else:
                runtime.launch(self._supervise())
            await self._ending.wait()
            if not self.restarting:
                await self._shut_down()
        if self.restarting:
            await handover.settle(self._tree)
        if not self.restarting and not self._stopped.is_set():  # a stop came during the handover
            await self._shut_down()
        self._reporter.close()
        # Closing the loop restores the default handlers, and a late signal would then kill us.
        signal.pthread_sigmask(signal.SIG_BLOCK, MASTER_SIGNALS)
        return self._code or int(bool(runtime.losses))

    async def _shut_down(self) -> None:
        runtime = self._runtime
        if self._restarts.old_workers:
            await self._restarts.old_workers.stop()
        await self._tree.stop()
        await self._reporter.finish_notifying()
        self._reporter.stop_notifying()
        processes.end_children(kept=self._restarts.foreign_children)
        if self._up:
            log.info("%s", outcome := "stopped, with work cut off" if runtime.losses else "stopped")
            runtime.events.emit("stopped", "", f"{self._launch.instance.name} has {outcome}")
        self._reporter.close()
        await runtime.output.flush(until=lambda: self._flush_by)
        if loss := self._loss_of_output():
            # This line may be lost too, unless stderr goes somewhere else than stdout.
            log.error("%s", loss)
            await runtime.output.flush(0.1)
        self._stopped.set()

    def _loss_of_output(self) -> str | None:
        lines = self._runtime.output.dropped_lines(at_the_end=True)
        return describe_loss(lines) if lines else None

    def hand_over(self) -> tuple[dict[str, Any], object]:
        return self._runtime.listeners.hand_over(), self._restarts.hand_over()

    async def _open(self, services: AsyncExitStack) -> None:
        launch, runtime = self._launch, self._runtime
        if not launch.listeners:
            runtime.listeners.activated = activated_sockets(launch.systemd)
        await self._control.open()
        services.push_async_callback(self._control.close)
        runtime.wheel.every(1, self._restore_files)
        self._notifier.keep_up(runtime.wheel)
        if launch.settings.metrics:
            from aproc._master.front.metrics import Metrics

            metrics = Metrics(self._tree, launch.settings.metrics)
            await metrics.open()
            services.callback(metrics.close)
            self._restarts.metrics_port = port_of(metrics.address)
            log.info("metrics are at http://%s/metrics", metrics.address)
        if launch.settings.watch:
            from aproc._master.front.watch import Watcher

            watcher = Watcher(launch.directory, lambda: self._in_background(self._reload()))
            watcher.follow(launch.groups)
            self._on_reread = watcher.follow
            services.push_async_callback(watcher.close)

    async def _supervise(self) -> None:
        launch, tree, restarts = self._launch, self._tree, self._restarts
        log.info("starting %s as PID %d", launch.instance.name, os.getpid())
        is_a_restart = restarts.is_under_way
        try:
            specs = launch.specs(launch.settings, launch.groups, self._runtime.listeners)
            await (restarts.reload(specs) if is_a_restart else deploys.start(tree, specs))
        except AprocError as error:
            if self._runtime.stopping:
                return
            text, output = (
                f"{launch.instance.name} could not start: {error.message}",
                error.trace or None,
            )
            self._runtime.events.emit("gave_up", "", text, lasts=True, output=output)
            if not launch.settings.watch:
                self._fail(error)
                return
            self._report(error)
            log.info("waiting for a file to change")
        else:
            text = f"{launch.instance.name} is running as PID {os.getpid()}"
            self._runtime.events.emit("started", "", text, pid=os.getpid())
            self._runtime.events.recover("gave_up", "", text)
            if not is_a_restart:  # a restart gets here even if it has been refused
                deploys.end_refusals(tree)
        if self._runtime.stopping:
            return
        self._up = True
        self._runtime.on_trouble = restarts.restart_if_upgraded
        self._runtime.dismiss_early()
        self._runtime.listeners.close_unused()
        launch.on_outcome(None)
        self._notifier.ready()
        while not launch.settings.watch:
            groups = list(tree.groups.values())
            ended = [group for group in groups if group.finished.is_set()]
            gave_up = any(group.failure for group in ended)
            if gave_up or (groups and ended == groups and tree.state == "running"):
                for failure in filter(None, (group.outcome() for group in ended)):
                    self._fail(failure)
                self._end("every worker is done")
                return
            self._changed.clear()
            events = [self._changed, *(group.finished for group in groups if group not in ended)]
            waits = [asyncio.ensure_future(event.wait()) for event in events]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()

    def _make_way(self) -> None:
        self.restarting = True
        self._control.closing_message = (
            "the master has restarted; a run or a drain that had begun goes on"
        )
        self._ending.set()

    def _on_loop_error(self, _: object, context: dict[str, Any]) -> None:
        """The loop's last resort, for an error in a callback or a task that nobody awaits."""
        error = context.get("exception")
        # a shortage is temporary, so go on
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            if monotonic() >= self._quiet_until:
                self._quiet_until = monotonic() + 10
                log.warning("the master cannot take requests for now: %s", error.strerror)
        elif error:
            self._runtime.fault(error)
        else:
            log.error("%s", context["message"])

    def _report(self, error: AprocError) -> None:
        log.error("%s%s", error.message, self._runtime.trace_unless_logged(error.trace))

    def _fail(self, error: AprocError) -> None:
        self._report(error)
        self._code = error.exit_code if error.exit_code == 2 else 1
        self._launch.on_outcome(error)
        self._end("that failure")

    def _end(self, why: str) -> None:
        self.restarting = False
        if not self._runtime.stopping:
            if not self._code:
                log.info("stopping: %s", why)
            self._tree.begin_stop()
            self._notifier.stopping()
        self._ending.set()

    def _handle_signals(self) -> None:
        actions: dict[int, Callable[[], object]] = {
            signal.SIGTERM: lambda: self._on_stop("received SIGTERM"),
            signal.SIGINT: self._on_interrupt,
            signal.SIGQUIT: lambda: self._force("SIGQUIT"),
            signal.SIGHUP: self._on_hangup,
            signal.SIGTTIN: lambda: self._in_background(self._step(+1)),
            signal.SIGTTOU: lambda: self._in_background(self._step(-1)),
            signal.SIGUSR1: self._reopen_log,
            signal.SIGCHLD: self._tree.reap,
        }
        for number, action in actions.items():
            self._runtime.loop.add_signal_handler(number, action)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, MASTER_SIGNALS)

    def _on_stop(self, why: str) -> None:
        self._end(why)
        grace_ends = self._runtime.stop_by[0] if self._runtime.stop_by else 0
        self._flush_by = min(self._flush_by, max(grace_ends, monotonic() + READER_STALL_LIMIT))

    def _on_interrupt(self) -> None:
        if self._interrupts.is_a_second_press(monotonic()):
            self._force("a second SIGINT")
        else:
            self._on_stop("received SIGINT; another one forces")

    def _on_hangup(self) -> None:
        if self._had_terminal and not has_terminal():
            self._on_stop("its terminal has closed")
        else:
            self._in_background(self._reload())

    def _force(self, why: str) -> None:
        self._on_stop(f"received {why}")
        self._flush_by = monotonic()
        self._tree.kill(f"the stop was forced by {why}")
        self._reporter.stop_notifying()
        if self._restarts.old_workers:
            self._restarts.old_workers.kill()

    def _in_background(self, work: Coroutine[Any, Any, object]) -> None:
        async def quietly() -> None:
            with suppress(AprocError):  # it has been logged, and there is nobody else to tell
                await work

        self._runtime.launch(quietly())

    async def _step(self, change: int) -> None:
        try:
            await self._tree.scale(None, lambda now: min(max(now + change, 1), values.MAX_WORKERS))
        except AprocError as error:
            log.warning("cannot scale: %s", error.message)

    def _reopen_log(self) -> None:
        try:
            self._launch.reopen_log()
        except AprocError as error:
            self._report(error)

    async def _restore_files(self) -> None:
        instance = self._launch.instance
        instance.restore_files()
        self._runtime.options.locks = instance.claim.descriptors
        await self._control.restore_files()

    def _note_reload(self, begun: bool) -> None:
        self._changed.set()
        if begun and self._runtime.may_fork:
            self._notifier.reloading()
        elif self._runtime.may_fork:  # after a handover, the next master says that it is ready
            self._restarts.after_a_reload()
            self._notifier.ready()

    def _summary(self) -> str:
        workers = [worker for worker in self._runtime.live(Worker) if not worker.kind.helper]
        ready = sum(worker.is_ready for worker in workers)
        return f"{self._tree.state}: {ready} of {len(workers)} workers ready"

    # The control socket's commands.

    async def _answer(self, request: Message) -> object:
        match request:
            case requests.Status():
                return self._status()
            case requests.Health():
                return self._health()
            case requests.Stop(force):
                return await self._stop(force)
            case requests.Reload():
                return await self._reload()
            case requests.Restart():
                await self._restarts.restart("received `aproc restart`")
                return {"token": self._restarts.token, "losses": []}
            case requests.Single(requests.Verb.RELOAD, names):
                return await self._reload(names)
            case _:
                return await group_requests.answer(self._tree, request)

    def _status(self) -> object:
        status, launch = self._tree.status(), self._launch
        return {"name": launch.instance.name, "log_file": launch.log_file, **asdict(status)}

    def _health(self) -> object:
        tree, restarts = self._tree, self._restarts
        return {
            "ready": tree.ready,
            "state": tree.state,
            "down": [name for name, group in tree.groups.items() if not group.ready],
            "token": restarts.token,
            "needs_restart": self._needs_restart,
            "restarting": restarts.is_under_way,
            "losses": restarts.losses,
            "failures": [str(restarts.failure)] if restarts.failure else [],
        }

    async def _stop(self, force: bool) -> object:
        if force:
            self._force("`aproc stop --force`")
        self._on_stop("received `aproc stop`")
        await self._stopped.wait()
        raise_for_losses(self._runtime.losses)
        return self._loss_of_output()

    async def _reload(self, names: Sequence[str] = ()) -> object:
        def read() -> list[Spec]:
            settings, groups = self._launch.reread(False)
            self._on_reread(groups)
            self._reporter.learn_secrets(groups)
            now = vars(self._launch.settings)
            changed = [k for k, v in vars(settings).items() if v != now[k] and k != "release"]
            self._needs_restart = changed
            for key in changed:
                log.warning("the change to %s takes effect only with `aproc restart`", key)
            known = [group.name for group in groups]
            for name in set(names) - set(known):
                raise SettingsError(f"there is no group {name!r}{values.nearest(name, known)}")
            refuse_doubles(self._tree, groups, names)
            specs = self._launch.specs(settings, groups, self._runtime.listeners)
            return [s for s in specs if s.settings.name in (names or known) or s.kind is RELEASE]

        with self._runtime.collecting_cut_offs() as losses:
            await deploys.reload(self._tree, read, only=", ".join(names) or None)
        raise_for_losses(losses, "reloaded")
        return {name: group.generation.number for name, group in self._tree.groups.items()}
