"""Preparing the template's heap, so that its forks copy as little of it as possible."""

import gc
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from aproc._child.compat import cpython
from aproc._host import system

_DURING_AN_IMPORT = 200_000  # new objects between two collections
_RUN = 8192  # bytes
_LARGE = 256 << 10  # KiB
_MOST = 2 << 20  # bytes of one size; another allocator may never give such a run

_fillers: list[list[object]] = []


@contextmanager
def few_collections() -> Iterator[None]:
    """Make garbage collections rare during an import, where they find little and cost a tenth.

    Some apps work their own threshold out from the present one, so the app never sees ours: its
    first look at the threshold, or change of it, puts the usual one back.
    """
    usual, set_threshold = gc.get_threshold(), gc.set_threshold

    def put_back_first(original: Callable[..., Any], *args: int) -> Any:
        undo.close()
        return original(*args)

    with ExitStack() as undo:
        if usual[0]:  # or else the collector has been turned off
            set_threshold(max(usual[0], _DURING_AN_IMPORT), *usual[1:])
            undo.callback(set_threshold, *usual)
            for name in ("get_threshold", "set_threshold"):
                undo.enter_context(cpython.diverted(gc, name, put_back_first))
        yield


def keep_all() -> None:
    """Freeze what the import has made, before `few_collections` ends and collects it all."""
    if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _LARGE:  # a cycle may hold a lot of it
        gc.collect()
    gc.freeze()


def freeze() -> None:
    # Otherwise a worker's first collection would write to every object, and so copy every page.
    gc.freeze()
    # A worker that replaced an entry in these caches would write to a shared page.
    cpython.forget_lookups()
    gc.collect()  # finds nothing now, but hands the interpreter's free lists back
    # An import leaves small holes all over the heap. A worker that allocated into them would copy
    # a page for each, so fill them, and its own objects go side by side on fresh pages.
    # This fails under another allocator, as with -X dev.
    if _fill(16, object):
        _fill(32, partial(complex, 1, 1))
        for size in range(48, 513, 16):
            _fill(size, partial(b"x".__mul__, size - bytes.__basicsize__))
    # Native modules use the C heap, so its holes are filled too. It adds 8 bytes to each block.
    if malloc := system.glibc_malloc():
        for size in (4096, 2048, *range(1040, 31, -16)):  # it keeps a list for each small size
            _fill(size, partial(malloc, size - 8), address=int)
    gc.freeze()


def _fill(size: int, allocate: Callable[[], Any], address: Callable[[Any], int] = id) -> bool:
    """Allocate until a long run of blocks lies side by side, which means that no hole is left."""
    count = max(_RUN // size, 4)
    places = range(count)
    for _ in range(_MOST // size // count):
        # The list is made whole first, since growing it would allocate between the blocks.
        made: list[Any] = [None] * count
        for place in places:
            made[place] = allocate()
        _fillers.append(made)
        if address(made[-1]) - address(made[0]) == (count - 1) * size:
            return True
    return False
