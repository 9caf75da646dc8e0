"""Acting on what a group's backlog probe reports: scaling the group and raising alerts."""

import logging
from collections import deque
from dataclasses import asdict
from time import monotonic
from typing import TYPE_CHECKING

from aproc._master.core import rules
from aproc._master.core.generation import Source
from aproc._master.core.runtime import log
from aproc._master.core.slot import Slot
from aproc._master.process.worker import Change, Worker
from aproc._wire.channel import Message
from aproc._wire.protocol import Role
from aproc.reports import Alert

if TYPE_CHECKING:
    from aproc._master.core.service import Service


class Backlog:
    def __init__(self, group: "Service") -> None:
        self.size: int | None = None
        self.slot: Slot | None = None
        self._group = group
        self._scaler = rules.Scaler()
        self._alarm = rules.Alarm(group.name)
        self._unsent: deque[Alert] = deque(maxlen=10)
        self._failing = False
        self._wanted: int | None = None

    def follow(self, source: Source) -> None:
        """Run the probe of this source from now on."""
        if self.slot:
            self.slot.close("reload")
        self.slot = self.size = None
        if source.settings.backlog_probe:
            self.slot = Slot(self._group, source, 0, Role.PROBE)
            self.slot.ensure()

    def attend(self, helper: Worker) -> Worker:
        def hear(message: Message) -> None:
            if not helper.drained:
                self._read(str(message["error"]) if "error" in message else int(message["value"]))

        helper.on_message = hear
        helper.observers.append(self._observe)
        return helper

    def _observe(self, helper: Worker, change: Change) -> None:
        if change is Change.READY:
            self._deliver()
        elif helper.exit and not helper.drained:
            self._read(f"its process {helper.exit.reason}")

    def _read(self, reading: int | str) -> None:
        group, now = self._group, monotonic()
        settings = group.settings
        if isinstance(reading, str) and not self._failing:
            log.warning("the backlog probe of %s is failing: %s", group.name, reading)
        self._failing = isinstance(reading, str)
        self.size = None if isinstance(reading, str) else min(max(reading, 0), 2**53)
        if settings.scale and self.size is not None:
            wanted = self._scaler.count(settings.scale, group.count, self.size, now)
            if self._wanted is None and wanted != group.count:
                group.runtime.launch(self._scale())
            if self._wanted is not None or wanted != group.count:
                self._wanted = wanted
        if settings.alert and (alert := self._alarm.observe(settings.alert, reading, now)):
            log.log(logging.WARNING if alert.firing else logging.INFO, "%s", alert)
            group.runtime.events.emit("alert", group.name, alert.message)
            self._unsent.append(alert)
            self._deliver()

    async def _scale(self) -> None:
        async with self._group.runtime.lock.reader:
            wanted, self._wanted = self._wanted, None
            if wanted and self._group.settings.scale:
                self._group.scale(wanted, gentle=True)

    def _deliver(self) -> None:
        helper = self.slot and self.slot.worker
        while self._unsent and helper and helper.state is rules.State.READY:
            helper.send("alert", alert=asdict(self._unsent.popleft()))
