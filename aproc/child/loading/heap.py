"""Preparing the template's heap, so that its forks copy as little of it as possible."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_RUN = 8192  # this many bytes in a row mean that the allocator has run out of holes
_MOST = 20_000  # fillers of one size; another allocator may never give such a run
_BYTES_OVERHEAD = bytes.__basicsize__

_fillers: list[list[object]] = []


@contextmanager
def few_collections() -> Iterator[None]:
    """Collections during an import find little, and cost a tenth of its time."""
    usual, lazy = gc.get_threshold(), (100_000, 10, 10)
    gc.set_threshold(*lazy)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == lazy[0]:  # or else the app has set its own
            gc.set_threshold(*usual)


def freeze() -> None:
    gc.freeze()  # or a worker's first collection would write to every object
    gc.collect()  # finds nothing now, but hands the interpreter's free lists back
    # An import leaves small holes all over the heap. A worker that allocated into them would copy
    # a page for each, so fill them, and its own objects go side by side on fresh pages.
    if _fill(16, object):  # or else this is another allocator, as under -X dev
        _fill(32, partial(complex, 1, 1))
        for size in range(48, 513, 16):
            _fill(size, partial(b"x".__mul__, size - _BYTES_OVERHEAD))
    gc.freeze()


def _fill(size: int, allocate: Callable[[], object]) -> bool:
    made: list[object] = []
    last = run = 0
    while run < _RUN and len(made) < _MOST:
        made.append(filler := allocate())
        run = run + size if id(filler) == last + size else 0
        last = id(filler)
    _fillers.append(made)
    return run >= _RUN
