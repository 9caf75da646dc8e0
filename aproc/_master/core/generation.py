"""One version of a group: its settings, its listeners, and a template to fork it from."""

import asyncio
import random
from collections.abc import Callable
from itertools import count

from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.io.listeners import Listener
from aproc._master.process.spawn import Boot
from aproc._master.process.template import Template, start_error
from aproc._text import seconds
from aproc._wire import messages
from aproc.errors import StartError


class Generation:
    """What one start or reload made of a group. Call `retire` when no more workers are wanted."""

    def __init__(self, runtime: Runtime, spec: Spec, number: int) -> None:
        self.runtime = runtime
        self.spec = spec
        self.settings = spec.settings
        self.number = number
        self.id = next(runtime.serials)
        self.boot = Boot.of(spec.settings)
        self.listeners: list[Listener] = []
        self.template: Template | None = None
        self.on_revival: Callable[[], None] = lambda: None
        self._whole = bool(spec.settings.preload) and not spec.settings.command
        self._reviving: asyncio.Task[None] | None = None

    def listen(self) -> None:
        settings = self.settings
        for address in settings.bind:
            found = self.runtime.listeners.take(settings.name, address, settings.reuse_port)
            self.listeners += found

    async def load(self) -> None:
        """Get a template ready. Raises StartError."""
        name, runtime = self.settings.name, self.runtime
        try:
            template = Template(self)
        except OSError as error:
            raise start_error(name, str(error.strerror)) from None
        template.users.add(self)
        labelled = bool(runtime.output.pipes) and runtime.output.errors.is_terminal
        definition = messages.Define(
            self.id,
            vars(self.settings) | {"lock": None},  # its URL may hold a password
            self.spec.kind.name,
            self.number,
            self.spec.caller,
            messages.LogStyle(runtime.options.log_format, runtime.options.log_level, labelled),
            self._whole,
        )
        try:
            cause = (await template.ask(self, definition)).leftover
            if not template.alive:
                raise start_error(name, "its template ended as soon as it had loaded")
        except BaseException:
            template.release(self)
            raise
        if cause and self.settings.preload == "auto":
            log.warning("importing %s left %s, so each worker imports it by itself", name, cause)
            template.release(self)
            self._whole = False
            return await self.load()
        self.template = template

    def lose_template(self, template: Template, how: str) -> None:
        template.users.discard(self)
        if template is not self.template:
            return
        text = "the template of %s (PID %d) %s; its workers go on, and a new one is starting"
        log.error(text, self.settings.name, template.pid, how)
        self.template = None
        self.number += 1
        self._reviving = self.runtime.launch(self._revive())

    async def _revive(self) -> None:
        for failures in count(2):
            try:
                await self.load()
            except StartError as error:
                pause = rules.backoff(failures, self.settings.max_backoff, random.random())
                log.error(
                    "%s; keeping the workers that are left, and trying again in %s%s",
                    error.message,
                    seconds(pause),
                    self.runtime.unseen(error.trace),
                )
                await asyncio.sleep(pause)
            else:
                self.on_revival()
                return

    def retire(self) -> None:
        if self._reviving:
            self._reviving.cancel()
        template, self.template = self.template, None
        if template:
            template.release(self)
        self.runtime.listeners.release(self.listeners)
        self.listeners = []
