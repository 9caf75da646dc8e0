"""Ending a forked process: its own exit hooks and output, once, and none of its template's.

`sys.exit` would repeat the template's hooks and buffered output in every worker, and a bare
`os._exit` would lose the worker's own.
"""

import gc
import io
import sys
from contextlib import suppress

from aproc.child.compat import cpython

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
    cpython.forget_exit_hooks()
    cpython.disown_finalizers()


def run_hooks() -> None:
    cpython.run_exit_hooks()
    if logging := sys.modules.get("logging"):
        logging.shutdown()
    _flush(_shared_files + _open_files())


def reseed() -> None:
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # unlike `random`, it would repeat in every worker
