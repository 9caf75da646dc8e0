"""The supervisor's core: a set of groups, and the operations on it.

A start or a reload applies to every group that it names or to none. A stop wins over everything,
and neither it nor `status` ever waits for the lock.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, TypeVar

from aproc._config.settings import MasterSettings
from aproc._config.values import nearest
from aproc._logs import Formatter
from aproc._master.core.batch import Batch, Cron
from aproc._master.core.generation import Source
from aproc._master.core.group import Group
from aproc._master.core.runtime import Options, Runtime, Spec, log
from aproc._master.core.service import Service
from aproc._master.core.singleton import Singleton
from aproc._master.core.tasks import together
from aproc._master.io.output import SinkHandler
from aproc._master.process.spawn import Spawned
from aproc._text import plural
from aproc._wire.protocol import Role
from aproc.errors import AprocError, SettingsError
from aproc.reports import Status

T = TypeVar("T")


def _kind(spec: Spec) -> type[Group]:
    if spec.role.batch:
        return Cron if spec.role is Role.CRON else Batch
    return Singleton if spec.settings.singleton else Service


class Tree:
    def __init__(self, options: Options) -> None:
        self.runtime = Runtime(options)
        self.groups: dict[str, Group] = {}
        self.on_reload: Callable[[bool], None] = lambda _: None  # told of its start and its end
        self._leaving: dict[Group, asyncio.Task[None]] = {}
        self._incoming: set[Group] = set()
        self._waiting_reloads: dict[str | None, asyncio.Task[None]] = {}
        self._phase: Literal["starting", "running", "reloading"] = "running"
        self._born = monotonic()

    def log_to_stderr(self, settings: MasterSettings, label: str) -> None:
        """Set up logging. Only for a process that is ours alone."""
        handler = SinkHandler(self.runtime.output.errors)
        handler.setFormatter(Formatter(settings.log_format, label, pid=os.getpid()))
        logging.root.addHandler(handler)
        log.setLevel(settings.log_level.upper())

    async def _operate(self, work: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
        try:
            return await (work if asyncio.isfuture(work) else self.runtime.launch(work))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.runtime.stopping and caller and not caller.cancelling():
                raise AprocError("it was overtaken by a stop") from None
            raise

    async def start(self, specs: list[Spec], early: dict[str, Spawned] | None = None) -> None:
        """Add groups, and return once they are ready."""

        async def add() -> None:
            async with self.runtime.lock.reader:
                for spec in specs:
                    if any(group.name == spec.settings.name for group in self._all()):
                        raise SettingsError(f"there is already a group {spec.settings.name!r}")
                await self._apply(specs, early or {})

        if not self.groups:
            self._phase = "starting"
        try:
            await self._operate(add())
        finally:
            self._phase = "running" if self._phase == "starting" else self._phase

    async def reload(self, read: Callable[[], list[Spec]], only: str | None = None) -> None:
        """Move to the code and settings as they are now. Requests that overlap share one reload."""

        async def carry_out() -> None:
            async with self.runtime.lock.writer:
                del self._waiting_reloads[only]  # a later request may mean later code
                self._phase = "reloading"
                self.runtime.forget_traces()
                self.on_reload(True)
                try:
                    await self._reload(read(), complete=only is None)
                except AprocError as error:
                    message, trace = error.message, self.runtime.unseen(error.trace)
                    log.error("the reload failed, and the old code goes on: %s%s", message, trace)
                    self.runtime.events.emit("failed", only or "", f"reload: {message}")
                    raise
                finally:
                    self._phase = "running"
                    self.on_reload(False)

        if only not in self._waiting_reloads:
            task = self._waiting_reloads[only] = self.runtime.launch(carry_out())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await self._operate(asyncio.shield(self._waiting_reloads[only]))

    async def _reload(self, specs: list[Spec], complete: bool) -> None:
        log.info("reloading")
        await self._apply(specs, {})
        wanted = {spec.settings.name for spec in specs}
        for name in [name for name in self.groups if complete and name not in wanted]:
            log.info("removing %s", name)
            self.remove(self.groups[name], "reload")
        for name in wanted & set(self.groups):
            generation = self.groups[name].source.generation
            log.info("reloaded %s; it is at generation %d", name, generation)
            self.runtime.events.emit("reloaded", name, f"generation {generation}")

    async def _apply(self, specs: list[Spec], early: dict[str, Spawned]) -> None:
        sources: dict[str, Source] = {}
        groups: dict[str, Group] = {}
        for spec in specs:
            old = self.groups.get(name := spec.settings.name)
            sources[name] = Source(self.runtime, spec, old.source.generation + 1 if old else 1)
            stays = old and not old.finished.is_set() and type(old) is _kind(spec)
            groups[name] = old if old and stays else _kind(spec)(self.runtime, sources[name])
        new = {group for name, group in groups.items() if group is not self.groups.get(name)}
        up = {name: asyncio.Event() for name in groups}

        async def bring_up(name: str) -> None:
            for other in sources[name].settings.after:
                if other in up:
                    await up[other].wait()
            group = groups[name]
            await (group.start() if group in new else group.roll(sources[name]))
            if group in new and type(group) is not Batch:
                log.info("%s", _describe(group))
            up[name].set()

        self._incoming |= new
        try:
            for source in sources.values():
                source.listen()
            await together(source.load(early.pop(name, None)) for name, source in sources.items())
            await together(map(bring_up, groups))
        except BaseException:
            await self._abandon(sources, set(groups.values()) - new, new)
            raise
        finally:
            self._incoming -= new
        for name, group in groups.items():
            if group in new:
                if old := self.groups.get(name):
                    group.totals += old.totals
                    self.remove(old, "reload")
                self.groups[name] = group
            elif group.stopped:
                sources[name].retire()
            else:
                group.commit(sources[name])

    async def _abandon(self, sources: dict[str, Source], kept: set[Group], new: set[Group]) -> None:
        closing = [self.remove(group, "the start failed") for group in new]
        try:
            if not self.runtime.stopping:
                await together(group.roll_back() for group in kept if not group.stopped)
                if closing:
                    await asyncio.wait(closing)
        finally:
            for source in sources.values():
                source.retire()

    async def rehearse(self, specs: list[Spec]) -> None:
        """Import every target and start nothing. Raises what a start would."""
        sources = [Source(self.runtime, spec, 1) for spec in specs]
        try:
            await self._operate(together(source.load() for source in sources))
        finally:
            for source in sources:
                source.retire()

    def find(self, name: str | None) -> Group:
        if name is None:
            scalable = [group for group in self.groups.values() if type(group) is Service]
            found: list[Group] = [*(scalable or self.groups.values())]
            if len(found) == 1:
                return found[0]
            raise SettingsError(f"say which group with --group: {', '.join(self.groups)}")
        if name not in self.groups:
            raise SettingsError(f"there is no group {name!r}{nearest(name, self.groups)}")
        return self.groups[name]

    async def scale(self, name: str | None, count: Callable[[int], int]) -> Group:
        """Change a group's count, given as a function of the present one, and await the outcome."""

        async def carry_out() -> Group:
            if self._phase == "starting":
                async with self.runtime.lock.writer:
                    pass
            async with self.runtime.lock.reader:
                group = self.find(name)
                if group.settings.scale:
                    raise SettingsError(f"{group.name} follows its backlog; change its scale rule")
                group.scale(count(getattr(group, "count", 1)))
            await group.settle()
            return group

        return await self._operate(carry_out())

    def remove(self, group: Group, reason: str = "stop") -> asyncio.Task[None]:
        """Drain a group. The task ends when nothing of it is left."""
        if self.groups.get(group.name) is group:
            del self.groups[group.name]
        group.stop(reason)
        if group not in self._leaving:
            task = self._leaving[group] = self.runtime.loop.create_task(group.close())
            task.add_done_callback(lambda _: self._leaving.pop(group))
        return self._leaving[group]

    def _all(self) -> list[Group]:
        return list(dict.fromkeys([*self.groups.values(), *self._incoming, *self._leaving]))

    def begin_stop(self) -> None:
        runtime = self.runtime
        if not runtime.stopping:
            runtime.stopping = True
            runtime.output.make_room()
            for task in runtime.tasks:
                task.cancel()
            for group in self._all():
                self.remove(group)

    def kill(self, reason: str) -> None:
        self.begin_stop()
        for worker in list(self.runtime.workers):
            worker.kill(reason)

    async def stop(self) -> None:
        """Drain every group at once, and return when no process is left."""
        runtime = self.runtime
        self.begin_stop()
        while pending := {*runtime.tasks, *self._leaving.values()}:
            await asyncio.wait(pending)
        for template in list(runtime.templates):
            template.retire()
        while runtime.templates:
            await next(iter(runtime.templates)).gone.wait()
        runtime.listeners.close_unused()
        runtime.wheel.close()
        runtime.events.end()

    def reap(self) -> None:
        """Collect every dead child, known or adopted. Only for a process that is ours alone."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = found[0], os.waitstatus_to_exitcode(found[1])
                for template in [each for each in self.runtime.templates if each.pid == pid]:
                    template.reaped(code)
                for worker in [each for each in self.runtime.workers if each.pid == pid]:
                    worker.finish(code)

    @property
    def state(self) -> Literal["starting", "running", "reloading", "stopping"]:
        return "stopping" if self.runtime.stopping else self._phase

    @property
    def ready(self) -> bool:
        up = self.state in ("running", "reloading")
        return up and all(group.ready for group in self.groups.values())

    def status(self) -> Status:
        groups = [group.status() for group in self._all()]
        return Status(os.getpid(), self.state, self.ready, monotonic() - self._born, groups)


def _describe(group: Group) -> str:
    status = group.status()
    if group.settings.cron:
        return f"{group.name} is scheduled: {group.settings.cron}"
    if status.standby:
        return f"{group.name} is loaded, and will run when its guard is free"
    where = f" on {', '.join(status.addresses)}" if status.addresses else ""
    return f"{group.name} is up with {plural(status.count, 'worker')}{where}"
