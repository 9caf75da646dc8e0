"""The supervisor's core: a set of groups, and the operations on it that are not deploys.

A stop wins over everything, and neither it nor `status` ever waits for the lock.
"""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Literal, TypeVar

from aproc._config.settings import MasterSettings
from aproc._config.values import nearest
from aproc._logs import Formatter
from aproc._master.core.runtime import SWEEP, Mode, Options, Runtime, log
from aproc._master.groups.group import BaseGroup, CarriedState, Totals, Wanted
from aproc._master.groups.service import Service
from aproc._master.io.output import SinkHandler
from aproc._master.process.template import Template
from aproc._master.process.worker import Worker
from aproc._wire.messages import Exited
from aproc.errors import AprocError, SettingsError
from aproc.reports import GroupStatus, Status

T = TypeVar("T")


class Tree:
    """All the groups of one master. `aproc run`, `aproc once` and `Supervisor` each drive one."""

    def __init__(self, options: Options) -> None:
        self.runtime = Runtime(options, self._stop_on_fault)
        self.groups: dict[str, BaseGroup] = {}
        self.fault: AprocError | None = None  # the error of our own that ended it
        self.on_reload: Callable[[bool], None] = lambda _: None  # told of its start and its end
        self.on_fault: Callable[[AprocError], None] = lambda _: None
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self.incoming: set[BaseGroup] = set()  # started, and not yet committed
        # A lock for each group, by name. Starting or stopping one group only shares the runtime's
        # lock, so it takes this one too.
        self.group_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Reloads that are waiting for the lock, by the groups that they are for.
        self.waiting_reloads: dict[str | None, asyncio.Task[None]] = {}
        # Groups that ran before an upgrade, and have not yet been started again.
        self.before_upgrade: dict[str, CarriedState] = {}
        self.phase: Literal["starting", "running", "reloading"] = "running"
        # a start has been tried, so having no group means that it failed
        self.expects_groups = False
        self._leaving: dict[BaseGroup, asyncio.Task[None]] = {}
        self._born = self._swept_at = monotonic()
        self.runtime.wheel.every(SWEEP, self._sweep)

    def _sweep(self) -> None:
        now = monotonic()
        watched = min(now - self._swept_at, 2 * SWEEP)
        self._swept_at = now
        with self.runtime.fatal_on_error():
            for worker in list(self.runtime.live(Worker)):
                worker.check_health(now, watched)
            if self.runtime.may_fork:
                for group in self.groups.values():
                    group.report_troubles()

    def log_to_stderr(self, settings: MasterSettings, label: str) -> None:
        """Set up logging. Only for a process that is ours alone."""
        handler = SinkHandler(self.runtime.output)
        handler.setFormatter(Formatter(settings.log_format, label, pid=os.getpid()))
        logging.root.addHandler(handler)
        log.setLevel(settings.log_level.upper())

    def _stop_on_fault(self, fault: AprocError) -> None:
        if not self.fault:
            self.fault = fault
            for group in self.all_groups():
                group.failure = group.failure or fault
            self.on_fault(fault)
            self.begin_stop()

    def begin(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.runtime.track(self.runtime.loop.create_task(work))

    async def operate(self, work: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
        """Await work that a stop cancels, and then raise an error that says so."""
        try:
            return await (work if asyncio.isfuture(work) else self.begin(work))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.runtime.stopping and caller and not caller.cancelling():
                raise self.fault or AprocError("it was overtaken by a stop") from None
            raise

    @asynccontextmanager
    async def reloading(self) -> AsyncIterator[None]:
        async with self.runtime.locked(alone=True):
            self.phase = "reloading"
            self.runtime.forget_traces()
            self.on_reload(True)
            try:
                yield
            finally:
                self.phase = "running"
                self.on_reload(False)

    def find(self, name: str | None) -> BaseGroup:
        """The group of that name, or with no name the only one that can be scaled."""
        if name is None:
            groups = list(self.groups.values())
            scalable = [g for g in groups if isinstance(g, Service) and not g.settings.singleton]
            if len(found := scalable or groups) == 1:
                return found[0]
            raise SettingsError(f"say which group with --group: {', '.join(self.groups)}")
        if name not in self.groups:
            raise SettingsError(f"there is no group {name!r}{nearest(name, self.groups)}")
        return self.groups[name]

    async def scale(self, name: str | None, count: Callable[[int], int]) -> BaseGroup:
        """Change a group's count, given as a function of the present one, and await the outcome."""

        async def carry_out() -> BaseGroup:
            if self.phase == "starting":
                # getting this lock waits for the start to end
                async with self.runtime.locked(alone=True):
                    pass
            async with self.runtime.locked():
                group = self.find(name)
                await group.scale(count)
            await group.await_scaled()
            return group

        return await self.operate(carry_out())

    def remove(
        self, group: BaseGroup, reason: str = "stop", patient: bool = False
    ) -> asyncio.Task[None]:
        """Drain a group. The task ends when nothing of it is left."""
        if self.groups.get(group.name) is group:
            del self.groups[group.name]
        group.stop(Wanted.GONE, reason, patient)
        if group not in self._leaving:
            task = self._leaving[group] = self.runtime.launch(group.close(), through_stop=True)
            task.add_done_callback(lambda _: self._forget(group))
        return self._leaving[group]

    def _forget(self, group: BaseGroup) -> None:
        self._leaving.pop(group, None)
        if all(other.name != group.name for other in self.all_groups()):
            self.totals.pop(group.name, None)
            self.runtime.output.recent.forget(group.name)

    @property
    def leaving(self) -> list[BaseGroup]:
        return list(self._leaving)

    def all_groups(self) -> list[BaseGroup]:
        return list(dict.fromkeys([*self.groups.values(), *self.incoming, *self._leaving]))

    def begin_stop(self) -> None:
        runtime = self.runtime
        if not runtime.stopping:
            runtime.mode = Mode.STOPPING
            runtime.output.make_room()
            for task in runtime.tasks:
                task.cancel()
            groups, now = self.all_groups(), monotonic()
            grace = max((group.settings.grace for group in groups), default=0)
            whole = max(
                (each.settings.grace + each.settings.kill_after for each in groups), default=0
            )
            for group in groups:
                users = [each for each in groups if group.name in each.settings.after]
                if users and group not in self._leaving:
                    waiting = self._remove_after(users, group, by=now + (grace + whole) / 2)
                    self._leaving[group] = runtime.launch(waiting, through_stop=True)
                else:
                    self.remove(group)
            runtime.stop_by = now + grace, now + whole

    async def _remove_after(self, users: list[BaseGroup], group: BaseGroup, by: float) -> None:
        """Groups stop in the reverse of `after`."""
        for user in users:
            while user in self._leaving and monotonic() < by:
                await asyncio.wait([self._leaving[user]], timeout=by - monotonic())
        del self._leaving[group]
        await self.remove(group)

    def kill(self, reason: str) -> None:
        self.begin_stop()
        for group in self.all_groups():
            group.stop(Wanted.GONE, reason)
            group.kill(reason)
        for worker in list(self.runtime.live(Worker)):
            worker.kill(reason)

    async def stop(self) -> None:
        """Drain every group, and return when no process is left."""
        runtime = self.runtime
        self.begin_stop()
        while pending := {*runtime.tasks, *self._leaving.values()}:
            await asyncio.wait(pending)
        while templates := runtime.live(Template):
            await next(iter(templates)).gone.wait()
        await runtime.wind_down()

    def reap(self) -> None:
        """Collect every dead child, known or adopted. Only for a process that is ours alone."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = found[0], os.waitstatus_to_exitcode(found[1])
                for template in [each for each in self.runtime.live(Template) if each.pid == pid]:
                    template.reaped(code)
                for worker in [each for each in self.runtime.live(Worker) if each.pid == pid]:
                    worker.feed(Exited(worker.id, code))
                if tell := self.runtime.on_reaped.pop(pid, None):
                    tell(code)

    @property
    def state(self) -> Literal["starting", "running", "reloading", "stopping"]:
        return "stopping" if self.runtime.stopping else self.phase

    @property
    def ready(self) -> bool:
        up = self.state in ("running", "reloading") and bool(self.groups or not self.expects_groups)
        return up and all(group.ready for group in self.groups.values())

    def status(self) -> Status:
        by_name: dict[str, GroupStatus] = {}
        for found in (group.status() for group in self.all_groups()):
            if (first := by_name.setdefault(found.name, found)) is not found:
                first.workers.extend(found.workers)  # of one that it replaces, or is replaced by
        groups = list(by_name.values())
        uptime, dropped = monotonic() - self._born, self.runtime.output.dropped_lines()
        trouble = self.runtime.events.history.last_trouble("")
        return Status(os.getpid(), self.state, self.ready, uptime, groups, dropped, trouble)
