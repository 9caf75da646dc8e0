"""Unwinding code that has no loop to be cancelled on, from a signal handler.

Python drops an exception that is raised in a `__del__` or a weakref callback, and every import runs
some of those. It then tells `sys.unraisablehook`, so a halt that lands in one can be raised again,
at the next call. An exception that is raised in that hook itself is dropped for good. So if a
second signal interrupts the hook, its halt waits for the next call too.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any


class Halted(BaseException):
    """What SIGTERM raises in such code, as SIGINT raises KeyboardInterrupt."""


def raise_reliably(halt: BaseException, applies: Callable[[FrameType], bool]) -> None:
    """Raise `halt` now or, if it cannot last here, in the next frame to which it `applies`."""
    previous = sys.unraisablehook

    def on_dropped(dropped: Any) -> None:
        if dropped.exc_value is halt:
            sys.setprofile(on_event)
        else:
            previous(dropped)

    def is_in_the_hook(frame: FrameType) -> bool:
        return any(each.f_code is on_dropped.__code__ for each, _ in walk_stack(frame))

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event.endswith("call") and applies(frame) and not is_in_the_hook(frame):
            raise halt.with_traceback(None)  # on which Python removes this function

    sys.unraisablehook = on_dropped
    if not is_in_the_hook(sys._getframe()):
        raise halt
    sys.setprofile(on_event)
