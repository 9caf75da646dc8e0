"""Finding each generation a template: one that is already running if it fits, or else a new one.

A template fits if it was made for the same key (the list in `preload`, and the environment), and if
every file that it imported is unchanged. Only the template knows the second, so it is asked.
"""

from typing import TYPE_CHECKING

from aproc._master.core.runtime import log
from aproc._master.process.template import Template, start_error

if TYPE_CHECKING:
    from aproc._master.process.generation import Generation


async def house(generation: "Generation") -> Template:
    """A template that can fork this generation's workers. Raises StartError."""
    name = generation.settings.name
    while running := _candidate(generation):
        if await _move_in(generation, running):
            return running
    try:
        template = Template(generation)
    except OSError as error:
        raise start_error(name, str(error.strerror)) from None
    if not await _move_in(generation, template):
        raise start_error(name, "its template ended as soon as it had loaded")
    return template


def _candidate(generation: "Generation") -> Template | None:
    templates = generation.runtime.templates
    return next((each for each in templates if each.key == generation.key and each.is_open), None)


async def _move_in(generation: "Generation", template: Template) -> bool:
    template.users.add(generation)
    fits = False
    try:
        done = await template.ask(generation, generation.definition())
        if done.outdated:
            log.debug("%s is not used again, since %s", template, done.outdated)
            template.is_outdated = True
        for module, leftover in (done.leftovers or {}).items():
            log.warning("importing %s left %s, which will not work in a fork", module, leftover)
        fits = template.alive and not done.outdated
        return fits
    finally:
        if not fits:
            template.release(generation)
