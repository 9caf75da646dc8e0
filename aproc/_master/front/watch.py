"""`--watch`: noticing that a source file or the config has been saved."""

import asyncio
import logging
import os
from collections.abc import Callable

from aproc._extras import missing_extra
from aproc._master.core.runtime import log

try:
    from watchfiles import Change, PythonFilter, awatch
except ImportError:
    raise missing_extra("watch", "watch") from None


async def watch(
    directories: set[str], files: set[str], on_change: Callable[[], object], stop: asyncio.Event
) -> None:
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    sources = PythonFilter(extra_extensions=(".toml",))
    found = filter(os.path.isdir, directories | set(map(os.path.dirname, files)))
    files = files | set(map(os.path.realpath, files))

    def matters(change: Change, path: str) -> bool:
        return path in files or sources(change, path)

    try:
        async for changes in awatch(
            *found,
            watch_filter=matters,
            stop_event=stop,
            debounce=500,
            ignore_permission_denied=True,
        ):
            log.info("%s has changed", min(path for _, path in changes))
            on_change()
    except OSError as error:
        log.error("cannot watch for changes: %s", error)
