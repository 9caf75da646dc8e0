"""What aproc needs of CPython that has no public name."""

import atexit
import sys


def set_running_loop(loop: object) -> None:
    """With None, code that the loop has called may itself call `asyncio.run`."""
    sys.modules["asyncio"].events._set_running_loop(loop)


def join_threads() -> None:
    """Wait for the threads that are not daemons, as the interpreter does at its end."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()


def forget_exit_hooks() -> None:
    atexit._clear()


def disown_finalizers() -> None:
    """Leave the finalizers made so far, such as a TemporaryDirectory's, to the parent process."""
    if weakref := sys.modules.get("weakref"):
        for finalizer in list(weakref.finalize._registry):
            finalizer.atexit = False
        weakref.finalize._registered_with_atexit = False
