"""One version of a group: its settings, its listeners, its sources, and a template.

The sources are pinned when it loads. If its template dies, another is made from those same sources.
"""

import asyncio
import os
import random
from collections.abc import Callable
from itertools import count

from aproc._host import system
from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.io.listeners import Listener
from aproc._master.io.spawn import Boot
from aproc._master.process import housing
from aproc._master.process.template import Template, start_error
from aproc._text import seconds
from aproc._wire import messages, pinned
from aproc.errors import StartError
from aproc.reports import Preload


class Generation:
    """What one start or reload made of a group. Call `retire` when no more workers are wanted."""

    def __init__(self, runtime: Runtime, spec: Spec, number: int) -> None:
        self.runtime = runtime
        self.spec = spec
        self.settings = spec.settings
        self.number = number
        self.id = next(runtime.serials)
        self.boot = Boot.of(spec.settings, runtime.options.interpreter())
        self.listeners: list[Listener] = []
        self.template: Template | None = None
        self.on_revival: Callable[[], None] = lambda: None
        self.directory = os.path.realpath(spec.settings.chdir)  # a deploy may repoint the link
        self.preload = _preload_of(spec)
        self.sources: int | None = None  # the file of its pinned sources
        self.key = self._template_key()
        self._tls: dict[str, str] = {}
        self._reviving: asyncio.Task[None] | None = None

    def _template_key(self) -> object:
        """Only generations with equal keys can share a template."""
        settings, caller = self.settings, self.spec.caller
        if self.preload == "app":  # every deploy imports the app anew
            return self.id
        place = settings.chdir, self.directory, pinned.stamp(self.directory)[:1]
        imports = (settings.preload, caller.path) if self.preload == "libraries" else None
        return self.boot.key, settings.user, place, imports

    def listen(self) -> None:
        settings = self.settings
        for address in settings.bind:
            found = self.runtime.listeners.take(settings.name, address, settings.reuse_port)
            self.listeners += found

    async def load(self) -> None:
        """Get a template ready. Raises StartError."""
        self._open_sources()
        self._read_tls()
        self.template = await housing.house(self)

    def _read_tls(self) -> None:
        """A key that only root may read is read here, before the workers give root up."""
        settings = self.settings
        for key in ("ssl_certfile", "ssl_keyfile") if settings.user and not self._tls else ():
            if path := settings.uvicorn.get(key):
                try:
                    with open(os.path.join(self.directory, path), encoding="latin-1") as file:
                        self._tls[key] = file.read(1 << 20)
                except OSError as error:
                    raise start_error(settings.name, f"{key}: {path}: {error.strerror}") from None

    def _open_sources(self) -> None:
        if self.sources is not None or not self.boot.warm or self.spec.kind.foreground:
            return
        # A Pool inside a worker is part of that worker's code, and must not pick up a newer one.
        inherited = pinned.in_use if self.number == 1 else None
        try:
            self.sources = os.dup(inherited.fd) if inherited else system.nameless_file()
        except OSError as error:
            raise start_error(self.settings.name, str(error.strerror)) from None

    def definition(self) -> messages.Define:
        options, output = self.runtime.options, self.runtime.output
        labelled = bool(output.pipes) and output.errors.is_terminal
        return messages.Define(
            self.id,
            vars(self.settings) | {"lock": None},  # its URL may hold a password
            self.spec.kind.name,
            self.number,
            self.spec.caller,
            messages.LogStyle(options.log_format, options.log_level, labelled),
            self.sources,
            tls=self._tls,
        )

    def lose_template(self, template: Template, how: str) -> None:
        template.users.discard(self)
        if template is not self.template:
            return
        text = "the template of %s (PID %d) %s; its workers go on, and a new one is starting"
        log.error(text, self.settings.name, template.pid, how)
        self.template = None
        self._reviving = self.runtime.launch(self._revive())

    async def _revive(self) -> None:
        for failures in count(2):
            try:
                await self.load()
            except StartError as error:
                self.runtime.on_trouble()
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
        sources, self.sources = self.sources, None
        if sources is not None:
            os.close(sources)


def _preload_of(spec: Spec) -> Preload:
    settings = spec.settings
    if not settings.preload or not settings.targets:
        return "none"
    return "app" if settings.preload is True else "libraries"
