"""One version of a group: its settings, its listeners, and a template to fork it from.

A template that dies is replaced from the code on disk, as a new generation.
"""

import asyncio
import random
from collections.abc import Callable
from itertools import count

from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.io.listeners import Listener
from aproc._master.process.spawn import Spawned
from aproc._master.process.template import Template
from aproc._text import seconds
from aproc.errors import StartError


class Source:
    def __init__(self, runtime: Runtime, spec: Spec, generation: int) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.generation = generation
        self.listeners: list[Listener] = []
        self.template: Template | None = None
        self.on_revival: Callable[[], None] = lambda: None
        self._runtime = runtime
        self._preload = spec.settings.preload
        self._reviving: asyncio.Task[None] | None = None

    def listen(self) -> None:
        settings = self.settings
        for address in settings.bind:
            found = self._runtime.listeners.take(settings.name, address, settings.reuse_port)
            self.listeners += found

    async def load(self, early: Spawned | None = None) -> None:
        self.template = await self._start_template(self.generation, early)

    async def _start_template(self, number: int, early: Spawned | None = None) -> Template:
        name = self.settings.name
        try:
            template = Template(self._runtime, self.spec, number, self._preload, early)
        except OSError as error:
            raise StartError(f"cannot start {name}: {error.strerror}") from None
        if cause := await template.loaded():
            log.warning("importing %s left %s, so each worker imports it by itself", name, cause)
            template.retire()
            self._preload = False
            return await self._start_template(number)
        if not template.alive:
            raise StartError(f"cannot start {name}: its template ended as soon as it had loaded")
        template.on_death = self._lost
        return template

    def _lost(self, how: str) -> None:
        assert self.template
        log.error(
            "the template of %s (PID %d) %s; its workers go on, and a new one is starting",
            self.settings.name,
            self.template.pid,
            how,
        )
        self.template = None
        self._reviving = self._runtime.launch(self._revive())

    async def _revive(self) -> None:
        for failures in count(2):
            try:
                self.template = await self._start_template(self.generation + 1)
            except StartError as error:
                pause = rules.backoff(failures, self.settings.max_backoff, random.random())
                log.error(
                    "%s; keeping the workers that are left, and trying again in %s%s",
                    error.message,
                    seconds(pause),
                    self._runtime.unseen(error.trace),
                )
                await asyncio.sleep(pause)
            else:
                self.generation += 1
                self.on_revival()
                return

    def retire(self) -> None:
        if self._reviving:
            self._reviving.cancel()
        if self.template:
            self.template.retire()
        self.template = None
        self._runtime.listeners.release(self.listeners)
        self.listeners = []
