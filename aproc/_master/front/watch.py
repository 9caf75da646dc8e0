"""`--watch`: noticing that a source file or the config has been saved."""

import asyncio
import logging
import os
from collections.abc import Callable

from aproc._config.settings import GroupSettings
from aproc._extras import missing_extra
from aproc._master.core.runtime import log

try:
    from watchfiles import Change, PythonFilter, awatch
except ImportError:
    raise missing_extra("watch", "watch") from None


class Watcher:
    """Watches the service's directory, and the directories and `env_file`s of its groups."""

    def __init__(self, directory: str, on_change: Callable[[], object]) -> None:
        self._directory = directory
        self._on_change = on_change
        self._watched: object = None
        self._over = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def follow(self, groups: list[GroupSettings]) -> None:
        places = {self._directory, *(group.chdir for group in groups)}
        files = {path for group in groups for path in group.env_file}
        if self._watched != (places, files):
            self._watched = places, files
            self._over.set()
            self._over = asyncio.Event()
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks.append(asyncio.create_task(self._watch(places, files, self._over)))

    async def close(self) -> None:
        self._over.set()
        await asyncio.wait(self._tasks)

    async def _watch(self, directories: set[str], files: set[str], over: asyncio.Event) -> None:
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
                stop_event=over,
                debounce=500,
                ignore_permission_denied=True,
            ):
                log.info("%s has changed", min(path for _, path in changes))
                self._on_change()
        except OSError as error:
            log.error("cannot watch for changes: %s", error)
