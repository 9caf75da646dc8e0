"""Unwinding code that has no loop to be cancelled on, from a signal handler.

Python drops an exception that is raised in a `__del__` or a weakref callback, and every import runs
some of those. So a halt that lands in one is raised again, at the next call.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn


class Halted(BaseException):
    """What SIGTERM raises in such code, as SIGINT raises KeyboardInterrupt."""


def raise_reliably(halt: BaseException, applies: Callable[[FrameType], bool]) -> NoReturn:
    """Raise `halt`. If it is dropped, raise it again in the first frame to which it `applies`."""
    previous = sys.unraisablehook

    def on_dropped(dropped: Any) -> None:
        if dropped.exc_value is halt:
            sys.setprofile(on_event)
        else:
            previous(dropped)

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event.endswith("call") and applies(frame):
            raise halt.with_traceback(None)  # on which Python removes this function

    sys.unraisablehook = on_dropped
    raise halt
