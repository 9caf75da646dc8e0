"""One version of a group: its settings, its listeners, its sources, and a template.

The sources are pinned when it loads. If its template dies, another is made from those same sources.

A running template is used again if it was made for the same key (the list in `preload`, and the
environment), and if every file that it imported is unchanged. Only the template knows the second,
so it is asked.
"""

import asyncio
import os
import random
from collections.abc import Callable
from itertools import count

from aproc._config.settings import GroupSettings
from aproc._host import system
from aproc._master.core import rules
from aproc._master.core.records import GenerationRecord
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.io.listeners import Listener
from aproc._master.io.spawn import Boot
from aproc._master.process.template import Template, start_error
from aproc._text import seconds
from aproc._wire import messages, pinned
from aproc._wire.kinds import KINDS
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
        self.on_new_template: Callable[[], None] = lambda: None
        self.directory = os.path.realpath(spec.settings.chdir)  # a deploy may repoint the link
        self.preload = _preload_of(spec)
        self.sources: int | None = None  # the file of its pinned sources
        self.last_lines: list[str] = []  # of the output of its last worker that has failed
        self._tls: dict[str, str] = {}
        self._replacing_template: asyncio.Task[None] | None = None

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

    def stop_listening(self) -> None:
        self.runtime.listeners.release(self.listeners)
        self.listeners = []

    async def load(self) -> None:
        """Get a template ready. Raises StartError."""
        self._open_sources()
        self._read_tls()
        key = self._template_key()
        while running := self._running_template(key):
            if await self._use_template(running):
                return
        name, kill_after = self.settings.name, self.settings.kill_after
        try:
            template = Template.start(self.runtime, name, kill_after, self.boot, self._setup)
        except OSError as error:
            raise start_error(name, str(error.strerror)) from None
        template.key = key
        if not await self._use_template(template):
            raise start_error(name, "its template ended as soon as it had loaded")

    def _running_template(self, key: object) -> Template | None:
        templates = self.runtime.live(Template)
        return next((each for each in templates if each.key == key and each.is_open), None)

    async def _use_template(self, template: Template) -> bool:
        """Ask a template to fork this generation's workers. Returns whether it can."""
        template.users.add(self)
        try:
            done = await template.ask(
                self._definition(), self.settings.name, self.settings.start_timeout
            )
            if done.outdated:
                log.debug("%s is not used again, since %s", template, done.outdated)
                template.is_outdated = True
            elif template.alive:
                self.template = template
            for module, leftover in (done.leftovers or {}).items():
                log.warning("importing %s left %s, which will not work in a fork", module, leftover)
        finally:
            if self.template is not template:
                template.release(self)
        return self.template is template

    def _setup(self, board: int) -> messages.Setup:
        settings, options = self.settings, self.runtime.options
        return messages.Setup(
            protocol=messages.PROTOCOL,
            board=board,
            locks=options.locks,
            kind=self.spec.kind.name,
            directory=self.directory,
            pwd=settings.chdir,
            user=settings.user,
            env=settings.env,
            descriptor_limit=options.descriptor_limit,
        )

    def _read_tls(self) -> None:
        """Read the TLS files for workers of another user, since only root may have the right."""
        settings = self.settings
        if not settings.user or self._tls:
            return
        for key in ("ssl_certfile", "ssl_keyfile"):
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

    def _definition(self) -> messages.Define:
        options, output = self.runtime.options, self.runtime.output
        labelled = bool(output.pipes) and (output.errors.is_terminal or output.stamps_lines)
        stamped = labelled and not output.errors.is_terminal
        return messages.Define(
            self.id,
            vars(self.settings) | {"lock": None},  # its URL may hold a password
            self.spec.kind.name,
            self.number,
            self.spec.caller,
            messages.LogStyle(options.log_format, options.log_level, labelled, stamped),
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
        self.replace_template()

    def replace_template(self) -> None:
        """Go on trying for a new template, if it has none."""
        if not self.template and self.runtime.may_fork:
            self._replacing_template = self.runtime.launch(self._try_for_a_template())

    def stop_replacing_template(self) -> None:
        if self._replacing_template:
            self._replacing_template.cancel()

    async def _try_for_a_template(self) -> None:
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
                    self.runtime.trace_unless_logged(error.trace),
                )
                await asyncio.sleep(pause)
            else:
                self.on_new_template()
                return

    def retire(self) -> None:
        self.stop_replacing_template()
        template, self.template = self.template, None
        if template:
            template.release(self)
        self.stop_listening()
        sources, self.sources = self.sources, None
        if sources is not None:
            os.close(sources)

    def hand_over(self) -> GenerationRecord:
        return GenerationRecord(
            id=self.id,
            number=self.number,
            settings=vars(self.settings),
            kind=self.spec.kind.name,
            python=self.boot.python,
            environment=self.boot.environment,
            directory=self.directory,
            template=self.template.pid if self.template else None,
            sources=self.sources,
            tls=self._tls,
        )

    @classmethod
    def adopt(
        cls, runtime: Runtime, record: GenerationRecord, templates: dict[int, Template]
    ) -> "Generation":
        """It keeps its sources and its Python, so any new worker of it runs the old code."""
        spec = Spec(GroupSettings.restore(record.settings), KINDS[record.kind])
        self = cls(runtime, spec, record.number)
        self.id, self.directory = record.id, record.directory
        self.boot = Boot(record.python, record.environment, self.boot.warm)
        self.sources, self._tls = record.sources, record.tls
        if record.template:
            self.template = templates[record.template]
            self.template.users.add(self)
        return self


def _preload_of(spec: Spec) -> Preload:
    settings = spec.settings
    if not settings.preload or not settings.targets:
        return "none"
    return "app" if settings.preload is True else "libraries"
