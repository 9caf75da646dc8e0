"""Finding each generation a template: one that is already running if it fits, or else a new one.

A template never imports anything once it is sealed, so no deploy can change what old code is
forked from. Whether it fits is a scout's word, and in doubt it does not.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import TYPE_CHECKING

from aproc._master.core.life import Change
from aproc._master.core.rules import is_stop_first
from aproc._master.core.runtime import log
from aproc._master.core.tasks import wait_briefly
from aproc._master.process.template import Template, start_error
from aproc._master.process.worker import Post, Worker
from aproc._wire import kinds, messages
from aproc._wire.channel import Message
from aproc._wire.messages import Errand
from aproc.errors import StartError

if TYPE_CHECKING:
    from aproc._master.core.generation import Generation

_TRIES = 4  # templates, each leaving out what spoilt the last; then the workers import everything
_EXIT_HOOKS = 1.0  # seconds for a scout's, once its work is done
# A scout runs beside the old worker, which may have taken a port or a lock at its own import.
_IS_HELD = re.compile(
    "address already in use|resource temporarily unavailable"
    "|database is locked|could not set lock|lock .* could not be acquired",
    re.IGNORECASE,
)


async def house(generation: "Generation") -> Template:
    """A template that can fork this generation's workers. Raises StartError."""
    if generation.preload == "app":
        return await _preload_app(generation)
    try:
        template = await _share_or_learn(generation)
        return template or await _without_libraries(generation, _bare_errand(generation))
    except StartError as error:
        settings = generation.settings
        if not (is_stop_first(settings) and _IS_HELD.search(error.message)):
            raise
        text = "%s is not tried before it starts, since its import needs what another process holds"
        log.warning(text, settings.name)
    generation.is_untried = True
    return await _without_libraries(generation, Errand.PIN)


def _bare_errand(generation: "Generation") -> Errand:
    return Errand.TRY if generation.must_import else Errand.PIN


async def _without_libraries(generation: "Generation", errand: Errand) -> Template:
    generation.preload = "none"
    async with _new_template(generation) as template:
        await template.ask(generation, generation.definition())
        if generation.sources is not None:
            await template.ask(generation, messages.Seal())
            await _scout(generation, template, errand)
        template.open_to_others()
    return template


async def _share_or_learn(generation: "Generation") -> Template | None:
    waited = await _await_likely_sharers(generation)
    candidates = _candidates(generation)
    for old in candidates:
        is_anothers = waited or not all(user.spec.kind.batch for user in old.users)
        # A cron group is not worth a template of its own: if none fits, it runs cold.
        settles = generation.spec.kind.batch and is_anothers and old is candidates[-1]
        if old.is_open and await _move_in(generation, old, settles):
            return old
    for _ in range(_TRIES if generation.preload == "libraries" else 0):
        if template := await _learn(generation):
            return template
    return None


async def _await_likely_sharers(generation: "Generation") -> bool:
    """Let those that began to load earlier finish, if their template will probably do."""
    loading = generation.runtime.loading
    earlier = [each for each in loading[: loading.index(generation)] if each.key == generation.key]
    if generation.spec.kind.batch or generation.preload == "none":
        leaders = [each for each in earlier if not each.spec.kind.batch] or earlier[:1]
    else:
        leaders = [each for each in earlier if each.module == generation.module][:1]
    for leader in leaders:
        await leader.loaded.wait()
    return bool(leaders)


def _candidates(generation: "Generation") -> list[Template]:
    found = [t for t in generation.runtime.templates if t.key == generation.key and t.is_open]
    alike = [t for t in found if any(user.module == generation.module for user in t.users)]
    anything_will_do = generation.spec.kind.batch or generation.preload == "none"
    newest_first = sorted(alike or found * anything_will_do, key=lambda each: -each.sealed_at)
    return newest_first if generation.spec.kind.batch and not alike else newest_first[:1]


async def _move_in(generation: "Generation", template: Template, settles: bool) -> bool:
    """If it `settles`, it does without the template's libraries where those do not fit."""
    errand = Errand.TRY if settles else Errand.CHECK
    errand = _bare_errand(generation) if generation.preload == "none" else errand
    template.users.add(generation)
    fits = False
    try:
        await template.ask(generation, generation.definition())
        unfit = None if generation.sources is None else await _scout(generation, template, errand)
        if unfit:
            log.debug("%s cannot use %s: %s", generation.settings.name, template, unfit.reason)
            template.stale |= unfit.stale
        fits = template.alive and (not unfit or (errand is Errand.TRY and not unfit.stale))
        generation.cold = fits and bool(unfit)
        return fits
    finally:
        if not fits:
            template.release(generation)


@asynccontextmanager
async def _new_template(generation: "Generation") -> AsyncIterator[Template]:
    try:
        template = Template(generation)
    except OSError as error:
        raise start_error(generation.settings.name, str(error.strerror)) from None
    template.users.add(generation)
    try:
        yield template
        if not template.alive:
            raise start_error(
                generation.settings.name, "its template ended as soon as it had loaded"
            )
    except BaseException:
        template.release(generation)
        if template.workers:  # a scout; and the template may be deep in an import behind it
            template.kill()
        raise


async def _preload_app(generation: "Generation") -> Template:
    async with _new_template(generation) as template:
        done = await template.ask(generation, generation.definition())
        await template.ask(generation, messages.Seal())
    for leftover in (done.spoilt_by or {}).values():
        name = generation.settings.name
        log.warning("importing %s left %s, which will not work in a fork", name, leftover)
    return template


async def _learn(generation: "Generation") -> Template | None:
    """A new template that follows a scout. None if a library spoilt it."""
    runtime, began = generation.runtime, next(generation.runtime.serials)
    leave = runtime.unforkable.setdefault(generation.key, set())
    async with _new_template(generation) as template:
        await template.ask(generation, generation.definition())
        await _scout(generation, template, Errand.LEARN, sorted(leave))
        done = await template.ask(generation, messages.Seal())
    for module, why in (done.refused or {}).items():
        log.debug("%s %s, so each worker imports that itself", module, why)
    if done.spoilt_by:
        kinds_of = {(m.partition(".")[0], left): m for m, left in sorted(done.spoilt_by.items())}
        for (_, leftover), module in kinds_of.items():  # a package may have hundreds alike
            log.info("importing %s leaves %s, so each worker imports that itself", module, leftover)
        leave.update(done.spoilt_by)
        template.release(generation)
        return None
    # Another group may have been learning the very same libraries meanwhile.
    for twin in runtime.templates:
        is_same = (twin.key, twin.libraries) == (generation.key, done.libraries)
        if is_same and twin.is_open and twin.sealed_at > began and done.libraries:
            template.release(generation)
            return await _share(generation, twin)
    template.open_to_others(done.libraries)
    return template


async def _share(generation: "Generation", template: Template) -> Template:
    template.users.add(generation)
    try:
        await template.ask(generation, generation.definition())
    except BaseException:
        template.release(generation)
        raise
    return template


async def _scout(
    generation: "Generation", template: Template, errand: Errand, leave: list[str] | None = None
) -> messages.Unfit | None:
    """Send a scout, and wait until it has gone. Raises StartError if the import fails."""
    unfit: list[messages.Unfit] = []

    def hear(message: Message) -> None:
        if isinstance(message, messages.Unfit):
            unfit.append(message)
        elif isinstance(message, messages.Importing | messages.Imported) and leave is not None:
            template.link.send(message)

    def on_change(_: Worker, change: Change) -> None:
        if change is Change.READY:
            generation.seal_sources()

    if not template.alive:
        raise start_error(generation.settings.name, "its template died")
    generation.clear_sources()
    scout = Worker(generation, Post(kinds.SCOUT, errand=errand, template=template), on_change)
    scout.on_message = hear
    scout.fork()
    if leave is not None:
        template.link.send(messages.Learn(leave))
    try:
        await scout.decided.wait()
        await wait_briefly(scout.gone, until=monotonic() + _EXIT_HOOKS)
    finally:
        # It must be gone before any worker starts, since it may hold a port or a lock.
        scout.kill("its work is over")
    await scout.gone.wait()
    if scout.trouble:
        log.warning("the trial import of %s began %s", generation.settings.name, scout.trouble)
    if scout.life.was_ready or (unfit and (errand is not Errand.TRY or unfit[0].stale)):
        return unfit[0] if unfit else None
    scout.show_output()
    assert scout.exit
    if (ending := scout.life.ending) and ending.reason:
        raise start_error(generation.settings.name, ending.reason, ending.trace, ending.code)
    how = scout.exit.reason if scout.exit.failed else "exited with code 0"
    raise start_error(generation.settings.name, f"the process {how} while it imported the app")
