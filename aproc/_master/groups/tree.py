"""The supervisor's core: a set of groups, and the operations on it.

A start or a reload applies to every group that it names or to none. A stop wins over everything,
and neither it nor `status` ever waits for the lock.
"""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Literal, TypeVar

from aproc._config.settings import MasterSettings
from aproc._config.values import nearest
from aproc._logs import Formatter
from aproc._master.core.runtime import Options, Runtime, Spec, log
from aproc._master.core.tasks import shielded
from aproc._master.deploy.changeover import Changeover
from aproc._master.groups.batch import Batch
from aproc._master.groups.group import BaseGroup, Totals, Wanted
from aproc._master.groups.service import Service
from aproc._master.io.output import SinkHandler
from aproc._master.process.generation import Generation
from aproc._wire.kinds import RELEASE
from aproc._wire.messages import Exited
from aproc.errors import AprocError, SettingsError
from aproc.reports import GroupStatus, Status

T = TypeVar("T")


class Tree:
    """All the groups of one master. Each front is a layer over one of these."""

    def __init__(self, options: Options) -> None:
        self.runtime = Runtime(options, self._break_down)
        self.groups: dict[str, BaseGroup] = {}
        self.fault: AprocError | None = None  # the error of our own that ended it
        self.on_reload: Callable[[bool], None] = lambda _: None  # told of its start and its end
        self.on_fault: Callable[[AprocError], None] = lambda _: None
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self.incoming: set[BaseGroup] = set()  # started, and not yet committed
        # For who starts or stops one group while sharing the runtime's lock; by name.
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._leaving: dict[BaseGroup, asyncio.Task[None]] = {}
        self._waiting_reloads: dict[str | None, asyncio.Task[None]] = {}
        self._phase: Literal["starting", "running", "reloading"] = "running"
        self._asked = False  # for any group; if it then has none, a start has failed
        self._born = monotonic()

    def log_to_stderr(self, settings: MasterSettings, label: str) -> None:
        """Set up logging. Only for a process that is ours alone."""
        handler = SinkHandler(self.runtime.output)
        handler.setFormatter(Formatter(settings.log_format, label, pid=os.getpid()))
        logging.root.addHandler(handler)
        log.setLevel(settings.log_level.upper())

    def _break_down(self, fault: AprocError) -> None:
        if not self.fault:
            self.fault = fault
            for group in self.all_groups():
                group.failure = group.failure or fault
            self.on_fault(fault)
            self.begin_stop()

    def _begin(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.runtime.track(self.runtime.loop.create_task(work))

    async def operate(self, work: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
        """Await work that a stop cancels, and then raise an error that says so."""
        try:
            return await (work if asyncio.isfuture(work) else self._begin(work))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.runtime.stopping and caller and not caller.cancelling():
                raise self.fault or AprocError("it was overtaken by a stop") from None
            raise

    async def start(self, specs: list[Spec]) -> None:
        """Add groups, and return once they are ready."""

        async def add() -> None:
            async with self.runtime.lock.reader:
                for spec in specs:
                    if any(group.name == spec.settings.name for group in self.all_groups()):
                        raise SettingsError(f"there is already a group {spec.settings.name!r}")
                await self.apply(specs)

        self._asked = True
        if not self.groups:
            self._phase = "starting"
        try:
            await self.operate(add())
        finally:
            self._phase = "running" if self._phase == "starting" else self._phase

    @asynccontextmanager
    async def reloading(self) -> AsyncIterator[None]:
        async with self.runtime.lock.writer:
            self._phase = "reloading"
            self.runtime.forget_traces()
            self.on_reload(True)
            try:
                yield
            finally:
                self._phase = "running"
                self.on_reload(False)

    async def reload(self, read: Callable[[], list[Spec]], only: str | None = None) -> None:
        """Move to the code and settings as they are now. Requests that overlap share one reload."""

        async def carry_out() -> None:
            async with self.reloading():
                del self._waiting_reloads[only]  # a later request may mean later code
                try:
                    await self._reload(read(), complete=only is None)
                except AprocError as error:
                    message, trace = error.message, self.runtime.unseen(error.trace)
                    log.error("the reload failed, and has been rolled back: %s%s", message, trace)
                    self.runtime.events.emit("failed", only or "", f"reload: {message}")
                    raise
                except Exception as error:  # it has been rolled back like any other
                    log.exception("the reload failed on a fault of aproc's own")
                    raise AprocError(f"aproc has a fault of its own: {error!r}") from None

        if only not in self._waiting_reloads:
            task = self._waiting_reloads[only] = self._begin(carry_out())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await self.operate(shielded(self._waiting_reloads[only]))

    async def _reload(self, specs: list[Spec], complete: bool) -> None:
        log.info("reloading")
        wanted = {spec.settings.name for spec in specs}
        kept = {name for name in wanted if complete and self.is_kept(name, specs)}
        for new in (spec.settings for spec in specs if spec.settings.name in kept):
            is_behind = new.env != self.groups[new.name].settings.env
            note = f"; `aproc reload {new.name}` would give it the new variables" * is_behind
            log.info("keeping %s as it is (on_reload)%s", new.name, note)
        outgoing = [group for name, group in self.groups.items() if complete and name not in wanted]
        await self.apply([spec for spec in specs if spec.settings.name not in kept], outgoing)
        for group in outgoing:
            log.info("removing %s", group.name)
            self.remove(group, "reload", patient=True)
        for name in (wanted - kept) & set(self.groups):
            number = self.groups[name].generation.number
            log.info("reloaded %s; it is at generation %d", name, number)
            self.runtime.events.emit("reloaded", name, f"generation {number}")

    def is_kept(self, name: str, specs: list[Spec]) -> bool:
        new = next(spec.settings for spec in specs if spec.settings.name == name)
        is_needed = any(name in spec.settings.after for spec in specs)
        keep = new.on_reload == "keep" if new.on_reload else bool(new.command and is_needed)
        old = self.groups.get(name)
        return keep and bool(old and not old.finished.is_set() and old.settings.is_like(new))

    async def release(self, specs: list[Spec]) -> list[Spec]:
        """Run the release command, if one is among these, and return the others."""
        for spec in specs:
            if spec.kind is RELEASE:
                self.incoming.add(batch := Batch(Generation(self.runtime, spec, 1), Totals()))
                try:
                    await batch.run_as_gate()
                finally:
                    self.incoming.discard(batch)
                    self.remove(batch)
        return [spec for spec in specs if spec.kind is not RELEASE]

    async def apply(self, specs: list[Spec], outgoing: Iterable[BaseGroup] = ()) -> None:
        """Bring all these groups to these specs, or none. The caller holds the lock."""
        await Changeover(self, await self.release(specs), outgoing).carry_out()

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
            if self._phase == "starting":
                async with self.runtime.lock.writer:
                    pass
            async with self.runtime.lock.reader:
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

    def all_groups(self) -> list[BaseGroup]:
        return list(dict.fromkeys([*self.groups.values(), *self.incoming, *self._leaving]))

    def begin_stop(self) -> None:
        runtime = self.runtime
        if not runtime.stopping:
            runtime.stopping = True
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
        for worker in list(self.runtime.workers):
            worker.kill(reason)

    async def stop(self) -> None:
        """Drain every group, and return when no process is left."""
        runtime = self.runtime
        self.begin_stop()
        while pending := {*runtime.tasks, *self._leaving.values()}:
            await asyncio.wait(pending)
        while runtime.templates:
            await next(iter(runtime.templates)).gone.wait()
        await runtime.wind_down()

    def reap(self) -> None:
        """Collect every dead child, known or adopted. Only for a process that is ours alone."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = found[0], os.waitstatus_to_exitcode(found[1])
                for template in [each for each in self.runtime.templates if each.pid == pid]:
                    template.reaped(code)
                for worker in [each for each in self.runtime.workers if each.pid == pid]:
                    worker.feed(Exited(worker.id, code))

    @property
    def state(self) -> Literal["starting", "running", "reloading", "stopping"]:
        return "stopping" if self.runtime.stopping else self._phase

    @property
    def ready(self) -> bool:
        up = self.state in ("running", "reloading") and bool(self.groups or not self._asked)
        return up and all(group.ready for group in self.groups.values())

    def status(self) -> Status:
        by_name: dict[str, GroupStatus] = {}
        for found in (group.status() for group in self.all_groups()):
            if (first := by_name.setdefault(found.name, found)) is not found:
                first.workers.extend(found.workers)  # of one that it replaces, or is replaced by
        groups = list(by_name.values())
        uptime, dropped = monotonic() - self._born, self.runtime.output.dropped_lines()
        return Status(os.getpid(), self.state, self.ready, uptime, groups, dropped)
