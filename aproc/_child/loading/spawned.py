"""The interpreters that a worker starts through `multiprocessing`, or a library on top of it.

They run the worker's pinned sources, and what they share is cleared away even if it is killed.
"""

import os
from functools import cache
from typing import Any

from aproc._child.compat import spawning
from aproc._wire import pinned


class _Pin:
    """Unpickling it puts a child on its parent's sources, if the disk no longer has those."""

    def __reduce__(self) -> tuple[Any, ...]:
        ours = pinned.in_use
        if ours and any(map(ours.differs_on_disk, ours.files)):
            if descriptor := spawning.descriptor_for_child(ours.fd):
                return _take_up, (descriptor,)
            return _Pin, ()
        return tuple, ()  # so that the child need not import aproc


def _take_up(descriptor: Any) -> _Pin:
    from aproc._child.loading import sources

    os.set_inheritable(fd := descriptor.detach(), False)
    sources.use(pinned.Pinned(fd))
    return _Pin()


@cache
def prepare_for_children() -> None:
    """Set this up, once `multiprocessing` is about to start an interpreter.

    Other apps never import it.
    """
    spawning.send_along(_Pin())
    # A tracker removes shared memory once its users have died, so it must not die with their group.
    spawning.precede_trackers("import os; os.setpgid(0, 0)")
