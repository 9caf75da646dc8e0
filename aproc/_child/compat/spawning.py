"""What aproc needs of `multiprocessing` that has no public name. joblib's loky builds on it."""

import os
from typing import Any

FIRST = "multiprocessing.resource_tracker"  # imported before any interpreter is started
TRACKER = "resource_tracker import main"  # in the command line of each tracker of shared memory


def send_along(item: object) -> None:
    """Have each child that is a new interpreter unpickle `item` before any code of the app's."""
    from multiprocessing import current_process, spawn

    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"aproc": item}
    # loky prepares a child in its own way, but every process object has a copy of this.
    current_process()._config["aproc"] = item  # type: ignore[attr-defined]


def descriptor_for_child(fd: int) -> Any:
    """While a child is being pickled: what it can `detach()`. None if it has been given one."""
    from multiprocessing import context, reduction

    launcher: Any = context.get_spawning_popen()
    if not launcher or hasattr(launcher, "has_aprocs"):
        return None
    launcher.has_aprocs = True
    return reduction.DupFd(fd)


def precede_trackers(statement: str) -> None:
    """Have each resource tracker run a statement as it starts."""
    from multiprocessing import util

    def start(path: Any, args: Any, passfds: Any) -> Any:
        if TRACKER in (script := os.fsdecode(args[-1])):
            args = [*args[:-1], f"{statement}; {script}"]
        return original(path, args, passfds)

    original, util.spawnv_passfds = util.spawnv_passfds, start
