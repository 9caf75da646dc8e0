"""An asyncio-native process manager.

The public names load on first use, so that each process imports only its own part.
"""

import sys

__version__ = "0.3.0"

if sys.platform == "win32":
    raise SystemExit("aproc needs fork() and Unix signals, so it does not run on Windows; use WSL.")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from aproc import redis as redis
    from aproc import testing as testing
    from aproc._child.runners.pool import setup_result as setup_result
    from aproc._child.worker.context import Context as Context
    from aproc._host.pidfile import PidFile as PidFile
    from aproc._master.front.embedded import Group as Group
    from aproc._master.front.embedded import Supervisor as Supervisor
    from aproc._pool.pool import Pool as Pool
    from aproc.errors import AlreadyRunning as AlreadyRunning
    from aproc.errors import AprocError as AprocError
    from aproc.errors import CallTimeout as CallTimeout
    from aproc.errors import PoolFull as PoolFull
    from aproc.errors import Reject as Reject
    from aproc.errors import Retry as Retry
    from aproc.errors import SettingsError as SettingsError
    from aproc.errors import StartError as StartError
    from aproc.errors import WorkerDied as WorkerDied
    from aproc.reports import Alert as Alert
    from aproc.reports import Event as Event
    from aproc.reports import GroupStatus as GroupStatus
    from aproc.reports import PastEvent as PastEvent
    from aproc.reports import Status as Status
    from aproc.reports import WorkerStatus as WorkerStatus
    from aproc.timers import Timer as Timer
    from aproc.timers import TimerWheel as TimerWheel

_HOMES = {
    name: module
    for module, names in {
        "_child.runners.pool": "setup_result",
        "_child.worker.context": "Context",
        "errors": "AlreadyRunning AprocError CallTimeout PoolFull SettingsError StartError"
        " Reject Retry WorkerDied",
        "_master.front.embedded": "Group Supervisor",
        "_host.pidfile": "PidFile",
        "_pool.pool": "Pool",
        "reports": "Alert Event GroupStatus PastEvent Status WorkerStatus",
        "timers": "Timer TimerWheel",
    }.items()
    for name in names.split()
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("redis", "testing"):
            return import_module(f"aproc.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'aproc' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"aproc.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "redis", "testing"]
