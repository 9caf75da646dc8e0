"""A worker's own import of the project, on top of whatever its template holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aproc.child.loading import heap, listing, personal, reading, sources
from aproc.child.loading.descriptors import kept_open
from aproc.child.loading.warmth import Gate
from aproc.child.plan import Birth, Plan


@contextmanager
def importing(
    plan: Plan,
    birth: Birth,
    unfit: Callable[[str], None],
    find_patches: Callable[[], set[str]] = set,
) -> Iterator[Gate | None]:
    """The block imports the project. `unfit(why)` must leave this process image for good.

    A scout looks for patches, on behalf of all the workers of its generation.
    """
    warmth = birth.inherited.warmth
    plan.enter()
    with (
        kept_open(birth.fork.channel),
        heap.few_collections(),
        sources.loading(),
        reading.as_pinned(),
        listing.as_pinned(),
    ):
        if not warmth or not warmth.lessons:
            yield None
            return
        personal.reseed(warmth.generators)
        gate = Gate(warmth, unfit, find_patches)
        try:
            with gate.guarding():
                yield gate
        except Exception as error:
            # A library that ran part of the way in the template may object to running again.
            if warmth.has_failures:
                unfit(f"the import raised {type(error).__name__} on the template's libraries")
            raise
