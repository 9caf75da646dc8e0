"""A service's backlog probe: keeping its helper process alive, and acting on its readings.

The helper is no worker of the group. It has no slot, and no count or status includes it.
"""

import random
from collections import deque
from collections.abc import Callable
from time import monotonic

from aproc._life.life import Change
from aproc._master.core import rules
from aproc._master.core.runtime import log
from aproc._master.groups.group import BaseGroup, report_exit
from aproc._master.process.generation import Generation
from aproc._master.process.worker import Assignment, Worker
from aproc._wire import kinds, messages
from aproc._wire.channel import Message
from aproc.timers import Timer


class Probe:
    """What is known of a group's backlog. It outlives each helper and each generation."""

    def __init__(
        self, group: BaseGroup, count: Callable[[], int], set_count: Callable[[int], None]
    ) -> None:
        self._count, self._set_count = count, set_count
        self.size: int | None = None
        self._group = group
        self._generation: Generation | None = None
        self._helper: Worker | None = None
        self._alive: set[Worker] = set()  # the helper, and those that are draining
        self._pause: Timer | None = None
        self._failures = 0
        self._scaler = rules.Scaler()
        self._alarm = rules.Alarm()
        self._unsent: deque[messages.SendAlert] = deque(maxlen=10)
        self._failing = False
        self._wanted: int | None = None

    def follow(self, generation: Generation | None) -> None:
        """Run the probe of this generation from now on, or none."""
        helper, self._helper, self.size = self._helper, None, None
        self._generation = generation if generation and generation.settings.backlog_probe else None
        if helper:
            helper.drain("reload" if generation else "stop")
        self.ensure()

    def ensure(self) -> None:
        generation, paused = self._generation, self._pause and self._pause.active
        is_needed = self._group.runtime.may_fork and not (self._helper or paused)
        if is_needed and generation and generation.template:
            self._helper = helper = Worker(generation, Assignment(kinds.PROBE), self._on_change)
            helper.on_message = lambda message: self._hear(helper, message)
            self._alive.add(helper)
            helper.fork()

    async def await_gone(self) -> None:
        for helper in list(self._alive):
            await helper.gone.wait()

    def _on_change(self, helper: Worker, change: Change) -> None:
        if change is Change.READY:
            self._deliver()
        elif change is Change.EXITED and helper.exit:
            self._alive.discard(helper)
            if helper is not self._helper:
                return
            self._helper = None
            healthy = monotonic() - helper.life.born >= rules.HEALTHY_AFTER
            self._failures = 1 if healthy else self._failures + 1
            pause = rules.backoff(self._failures, helper.settings.max_backoff, random.random())
            self._pause = self._group.runtime.wheel.call_later(pause, self.ensure)
            report_exit(helper, "restarting it")
            if not helper.life.drained:
                self._read(f"its process {helper.exit.reason}")

    def _hear(self, helper: Worker, message: Message) -> None:
        if isinstance(message, messages.Backlog) and helper is self._helper:
            with self._group.runtime.fatal_on_error():
                self._read(message.error if message.size is None else message.size)

    def _read(self, reading: int | str) -> None:
        group, now = self._group, monotonic()
        settings = group.settings
        if isinstance(reading, str) and not self._failing:
            log.warning("the backlog probe of %s is failing: %s", group.name, reading)
        self._failing = isinstance(reading, str)
        self.size = None if isinstance(reading, str) else min(max(reading, 0), 2**53)
        if settings.scale and self.size is not None:
            wanted = self._scaler.count(settings.scale, self._count(), self.size, now)
            if self._wanted is None and wanted != self._count():
                group.runtime.launch(self._scale())
            if self._wanted is not None or wanted != self._count():
                self._wanted = wanted
        if settings.alert and (found := self._alarm.observe(settings.alert, reading, now)):
            is_trouble, text = found
            if is_trouble:
                self.raise_alert("backlog", text)
            else:
                self.end_alert("backlog", text)

    def raise_alert(self, kind: str, text: str) -> None:
        """For a backlog, or for dead letters. Each is told once, until it has ended."""
        name = self._group.name
        if self._group.runtime.events.begin(kind, name, f"{name}: {text}", backlog=self.size):
            log.warning("%s: %s", name, text)
            self._call_alert_function(True, f"{name}: {text}")

    def end_alert(self, kind: str, text: str) -> None:
        name, events = self._group.name, self._group.runtime.events
        if events.recover(kind, name, message := f"{name}: recovered; {text}"):
            log.info("%s", message)
            if not any(events.history.is_open(each, name) for each in ("backlog", "dead_letters")):
                self._call_alert_function(False, message)

    def _call_alert_function(self, is_firing: bool, message: str) -> None:
        if (rule := self._group.settings.alert) and rule["call"]:
            self._unsent.append(messages.SendAlert(self._group.name, is_firing, self.size, message))
            self._deliver()

    async def _scale(self) -> None:
        async with self._group.runtime.locked():
            wanted, self._wanted = self._wanted, None
            if wanted is not None and self._group.settings.scale:
                self._set_count(wanted)

    def _deliver(self) -> None:
        while self._unsent and self._helper and self._helper.is_ready:
            self._helper.send(self._unsent.popleft())
