"""Preparing the template's heap, so that its forks copy as little of it as possible."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable
from functools import partial

from aproc._config.settings import GroupSettings
from aproc._wire import board
from aproc.child.worker.context import Context

_RUN = 8192  # this many bytes in a row mean that the allocator has run out of holes
_MOST = 20_000  # fillers of one size; another allocator may never give such a run
_BYTES_OVERHEAD = bytes.__basicsize__

_fillers: list[list[object]] = []


def rehearse(new_loop: Callable[[], asyncio.AbstractEventLoop], settings: GroupSettings) -> None:
    """Take a worker's first steps here. Code writes to itself, and to caches, on its first runs."""
    for _ in range(10):
        loop, row = new_loop(), board.private_row()
        Context(
            settings,
            0,
            0,
            loop=loop,
            row=row,
            make_log=logging.getLogger,
            descriptors=[],
            tell=print,
        )
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            loop.add_reader(sock, print)
            loop.call_later(60, print)
            loop.run_until_complete(asyncio.sleep(0))
            loop.remove_reader(sock)
        loop.close()


def freeze() -> None:
    gc.freeze()  # or a worker's first collection would write to every object
    gc.collect()  # finds nothing now, but hands the interpreter's free lists back
    # An import leaves small holes all over the heap. A worker that allocated into them would copy
    # a page for each, so fill them, and its own objects go side by side on fresh pages.
    _fill(16, object)
    _fill(32, partial(complex, 1, 1))
    for size in range(48, 513, 16):
        _fill(size, partial(b"x".__mul__, size - _BYTES_OVERHEAD))
    gc.freeze()


def _fill(size: int, allocate: Callable[[], object]) -> None:
    made: list[object] = []
    last = run = 0
    while run < _RUN and len(made) < _MOST:
        made.append(filler := allocate())
        run = run + size if id(filler) == last + size else 0
        last = id(filler)
    _fillers.append(made)
