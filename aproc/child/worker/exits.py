"""Ending a forked process: its own exit hooks and output, once, and none of its template's.

`sys.exit` would repeat the template's hooks and buffered output in every worker, and a bare
`os._exit` would lose the worker's own.
"""

import atexit
import gc
import io
import sys
from contextlib import suppress

_shared_files: list[io.IOBase] = []


def _open_files() -> list[io.IOBase]:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [item for item in gc.get_objects() if type(item) in kinds]  # frozen ones are not listed


def _flush(files: list[io.IOBase]) -> None:
    for file in (*files, sys.stdout, sys.stderr):
        with suppress(Exception):
            file.flush()


def before_forking(files_are_open: bool) -> None:
    if files_are_open:
        _shared_files[:] = _open_files()
    _flush(_shared_files)


def after_fork() -> None:
    atexit._clear()
    if weakref := sys.modules.get("weakref"):
        # Finalizers, such as a TemporaryDirectory's, share one hook that is registered once.
        for finalizer in list(weakref.finalize._registry):
            finalizer.atexit = False
        weakref.finalize._registered_with_atexit = False


def join_threads() -> None:
    """Wait for the threads that are not daemons, as the interpreter does."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def run_hooks() -> None:
    atexit._run_exitfuncs()
    if logging := sys.modules.get("logging"):
        logging.shutdown()
    _flush(_shared_files + _open_files())
