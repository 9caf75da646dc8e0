"""Running an import of the user's code, in a worker or in a template that preloads.

The first import of a generation reads the disk, exactly as `python` would, and then completes the
pinned sources. Every later import reads those, so it runs the same code whatever is on disk by
then. If the disk changes before the first import begins, that one reads the pinned sources too.
"""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aproc._child.compat import cpython
from aproc._child.loading import heap, importing, listing, pinning, reading, sources
from aproc._child.plan import Plan
from aproc._child.worker import exits
from aproc._host import system
from aproc._wire import pinned

# The workers that are importing from the disk share a lock on this byte of the pinned sources.
_FROM_DISK = 1


@contextmanager
def import_of(plan: Plan, channel: int, is_whole: bool = True) -> Iterator[None]:
    """The block imports the app, or if not `is_whole` only some of the modules that it needs."""
    exits.take_uncaught_errors()
    cpython.keep_asyncios_loggers_on()
    sys.argv[:] = plan.argv
    importing.set_path(plan.caller.path, plan.caller.main)
    sources.use(None)
    with _kept_open(channel), heap.few_collections():
        if (fd := plan.definition.sources) is None:  # as under `aproc once`
            yield
            return
        from_disk = _may_read_the_disk(fd)
        with sources.noting_loads() as loaded:
            if from_disk:
                yield
            else:
                sources.use(plan.pinned_sources())
                with sources.loading(), reading.as_pinned(), listing.as_pinned():
                    yield
    pinning.complete(fd, plan.project, loaded, from_disk, final=is_whole)
    fcntl.lockf(fd, fcntl.LOCK_UN, 1, _FROM_DISK)
    sources.use(plan.pinned_sources())


def _may_read_the_disk(fd: int) -> bool:
    if pinned.is_final(fd):
        return False
    with pinned.locked(fd):
        ours = pinned.Pinned(fd)
        if ours.is_final:
            return False
        # Another worker that began on an unchanged disk may have generated modules since.
        is_second = system.lock_holder(fd, _FROM_DISK) is not None
        if not is_second and (any(map(ours.differs_on_disk, ours.files)) or listing.differs(ours)):
            return False
        fcntl.lockf(fd, fcntl.LOCK_SH, 1, _FROM_DISK)
    return True


@contextmanager
def _kept_open(channel: int) -> Iterator[None]:
    """Ends the process if the block closes its channel, since no error could then be reported."""
    before = os.fstat(channel)
    try:
        yield
    finally:
        intact = False
        with suppress(OSError):
            intact = os.path.samestat(before, os.fstat(channel))
        if not intact:
            text = "aproc: the app closed descriptors that it did not open, as os.closerange does"
            print(text, "as it was imported; aproc needs those", file=sys.stderr, flush=True)
            os._exit(1)
