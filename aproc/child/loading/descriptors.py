"""Noticing that an import has closed descriptors that were not its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def kept_open(channel: int) -> Iterator[None]:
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
