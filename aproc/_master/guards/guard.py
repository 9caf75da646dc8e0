"""What keeps a job from running twice: a claim on this host, or a lease in Redis."""

import asyncio
from typing import Protocol

from aproc._extras import check_version, missing_extra
from aproc._host.claim import Claim, directory_names, job_claim
from aproc._master.core.runtime import Runtime, Spec
from aproc._master.process.worker import Worker


class Guard(Protocol):
    """The right to run one job."""

    @property
    def held(self) -> bool: ...

    @property
    def descriptors(self) -> list[int]:
        """Locks for the job and its template to hold too."""

    async def acquire(self, tick: float | None = None) -> bool:
        """Raises AlreadyRunning, or AprocError. False if another host has taken this cron tick."""

    def protect(self, worker: Worker) -> None:
        """End this worker before the guard can pass to anyone else."""

    async def release(self) -> None: ...


class HostGuard:
    """A guard among the processes of one user on this host."""

    def __init__(self, claim: Claim, held: bool = False) -> None:
        self._claim = claim
        self.held = held

    @property
    def descriptors(self) -> list[int]:
        return self._claim.descriptors

    async def acquire(self, tick: float | None = None) -> bool:
        self._claim.acquire()
        self.held = True
        return True

    def protect(self, worker: Worker) -> None:
        """The worker holds the lock itself."""

    async def release(self) -> None:
        self.held = False
        self._claim.release()


def guard_key(spec: Spec) -> object:
    """Two versions of a group with the same key can use one guard."""
    settings = spec.settings
    place = settings.lock_ttl if settings.lock else directory_names(settings.chdir)
    return settings.job, settings.lock, settings.lock_name, place


async def open_guard(runtime: Runtime, spec: Spec) -> Guard:
    if not spec.settings.lock:
        return HostGuard(job_claim(spec.settings, spec.caller.args, supervised=True))
    try:
        redis = await asyncio.to_thread(__import__, "redis.asyncio")  # too slow for the loop
    except ImportError:
        raise missing_extra("lock", "redis") from None
    check_version("redis", redis.__version__)
    from aproc._master.guards.lease import Lease

    return Lease(runtime, spec)
