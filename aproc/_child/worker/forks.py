"""Signal handlers that the app's own forks do not inherit.

A `multiprocessing` child that kept them would survive `terminate()`, and would report its SIGTERM
to the master as the worker's.
"""

import os
import signal
from _thread import get_ident
from collections.abc import Callable, Iterable

handlers: dict[int, Callable[..., object]] = {}
_masks: dict[int, Iterable[int]] = {}  # of the threads that are forking


def handle(handler: Callable[..., object], *numbers: int) -> None:
    for number in numbers:
        handlers[number] = handler
        signal.signal(number, handler)


def _hold() -> None:
    # Python loses a signal that reaches a child before its fork has returned, so ours are blocked
    # until then.
    if handlers:
        _masks[get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)


def _release() -> None:
    if (mask := _masks.pop(get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore() -> None:
    while handlers:
        number, handler = handlers.popitem()
        if signal.getsignal(number) == handler:  # or else the app has set its own
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_restore)
