"""The workers that a master inherits from the one that it was before `aproc restart`.

They go on serving until their successors are ready. They may be of another release, so all that
this master can do is to take their output, to have their template dismiss them, and to hear that
they have ended.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._host import processes
from aproc._life.verdicts import describe_code
from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.groups.group import BaseGroup, Legacy, Totals, Wanted
from aproc._master.io.output import Pipe
from aproc._master.process.generation import Generation
from aproc._master.process.link import Link, close_all
from aproc._wire import messages, signals
from aproc._wire.channel import Message
from aproc.errors import SettingsError
from aproc.reports import GroupState, WorkerStatus


class ElderLink:
    """The channel to a template of an earlier master."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.on_exit: dict[int, Callable[[messages.Exited | None], None]] = {}  # by worker id
        self.on_output: dict[int, Callable[[list[int]], None]] = {}
        types = messages.Exited, messages.Reclaimed
        self.link = Link(socket.socket(fileno=fd), types, self._hear, self._on_hangup, True)
        self.link.listen()

    def _hear(self, message: Message) -> None:
        if isinstance(message, messages.Exited) and message.worker in self.on_exit:
            self.on_exit.pop(message.worker)(message)
        elif isinstance(message, messages.Reclaimed):
            self.on_output.pop(message.worker, close_all)([fd for fd in message.output if fd >= 0])

    def _on_hangup(self) -> None:
        while self.on_exit:  # it held their lifelines, so they have died with it
            self.on_exit.popitem()[1](None)


class Elders(BaseGroup):
    """What is left of one group. It starts nothing; its successor is a new group of that name."""

    def __init__(
        self, runtime: Runtime, legacy: Legacy, lines: dict[int, ElderLink], totals: Totals
    ) -> None:
        spec = Spec.of(GroupSettings.restore(legacy["settings"]))
        super().__init__(Generation(runtime, spec, legacy["generation"]), totals)
        self.short = asyncio.Event()  # it is doing less than the group should
        self.heir = spec  # what to start in its place
        self._legacy = legacy
        self._lines = lines
        self._members = legacy["workers"].copy()
        self._pipes: dict[int, list[Pipe]] = {}  # by PID
        self._vacant = asyncio.Event()
        self._done = 0  # those that have ended, and are not to be restarted
        for member in self._members:
            self._await_exit(member)
            if member["draining"]:
                self._dismiss(member, patient=True)
        self._take_stock()

    def _await_exit(self, member: dict[str, Any]) -> None:
        def on_exit(word: messages.Exited | None) -> None:
            self._members.remove(member)
            self._close_pipes(member)
            failed = self._report(member, word)
            if not member["draining"] and not rules.restarts(self.settings.restart, failed):
                self._done += 1
            self._take_stock()

        self._lines[member["line"]].on_exit[member["id"]] = on_exit

    def take_output(self) -> None:
        """For those that will stay. Their template knows no label, and no log that was rotated."""
        for member in self._members:
            line = self._lines[member["line"]]
            line.on_output[member["id"]] = partial(self._relay, member)
            line.link.send(messages.Reclaim(member["id"]))

    def _relay(self, member: dict[str, Any], fds: list[int]) -> None:
        source = self.name, f"{self.name}.{member['index']}"
        self._pipes[member["pid"]] = self.runtime.output.relay(fds, source)

    def _close_pipes(self, member: dict[str, Any]) -> None:
        self._lines[member["line"]].on_output.pop(member["id"], None)
        for pipe in self._pipes.pop(member["pid"], ()):
            pipe.close()

    def bequeath(self) -> None:
        """At the next restart, their template must take their output back."""
        for member in self._members:
            self._close_pipes(member)
            self._lines[member["line"]].link.send(messages.Bequeath())

    def _report(self, member: dict[str, Any], word: messages.Exited | None) -> bool:
        """Returns whether it failed."""
        number = signals.by_name(self.settings.stop_signal)
        obeyed = (0, -number, 128 + number) if self.settings.command else (0,)
        failed = not word or word.forced or word.code not in obeyed
        how = describe_code(word.code if word else None) if failed else "stopped"
        how = "was cancelled because its time was up" if word and word.forced else how
        text = (
            f"{self.name}.{member['index']} (PID {member['pid']}), from before the restart, {how}"
        )
        log.log(logging.ERROR if failed else logging.INFO, "%s", text)
        if self.settings.cron:
            took = monotonic() - member["born"]
            is_late = word and word.forced and took >= (self.settings.job_timeout or inf)
            self.totals.count_a_run(took, how if failed else "finished", failed, bool(is_late))
        if failed:
            self._note_loss(text, bool(word and word.forced))
        return failed

    def _take_stock(self) -> None:
        if not self._members:
            self._vacant.set()
        if self.settings.cron or self._serving + self._done < self._legacy["count"]:
            self.short.set()
        elif self._done and not self._members:
            self.finished.set()

    @property
    def _serving(self) -> int:
        return sum(not member["draining"] for member in self._members)

    def _dismiss(self, member: dict[str, Any], patient: bool, *limits: float) -> None:
        member["draining"] = True
        self._lines[member["line"]].link.send(messages.Dismiss(member["id"], patient, *limits))

    async def start(self) -> None:
        """Those that have gone cannot be brought back."""

    async def scale(self, count: Callable[[int], int]) -> None:
        raise SettingsError(
            f"{self.name} is inherited from before a restart; change its count, and reload"
        )

    def stop(self, wanted: Wanted, reason: str, patient: bool = False) -> None:
        for member in self._members:
            self._dismiss(member, patient, *self.runtime.time_left())
        self.short.set()
        super().stop(wanted, reason, patient)

    def pause(self) -> None:
        self._legacy["stopped"] = True
        super().pause()

    def kill(self, reason: str) -> None:
        for member in self._members:
            self._dismiss(member, False, 0, 0)

    async def close(self) -> None:
        await self._vacant.wait()
        await super().close()

    def legacy(self) -> Legacy:
        return self._legacy

    def members(self) -> list[dict[str, Any]]:
        for member in self._members:
            self._lines[member["line"]].link.hand_over()
        return self._members

    @property
    def ready(self) -> bool:
        needs_none = self.settings.cron or self._legacy["stopped"] or not self._legacy["count"]
        return self.wanted is not Wanted.GONE and bool(self._serving or self._done or needs_none)

    @property
    def state(self) -> GroupState:
        return "inherited" if self.is_wanted else "stopping" if self._members else "stopped"

    def _details(self) -> dict[str, Any]:
        rows = [
            WorkerStatus(
                member["pid"],
                member["index"],
                "draining" if member["draining"] else "ready",
                self.generation.number,
                0,
                None,
                uptime=round(monotonic() - member["born"], 3),
                memory=process.memory if (process := processes.look_up(member["pid"])) else 0,
            )
            for member in self._members
        ]
        return {"count": self._legacy["count"], "workers": rows}
