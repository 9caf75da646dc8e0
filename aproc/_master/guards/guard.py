"""What keeps a job from running twice: a claim on this host, or a lease in Redis."""

import asyncio
from typing import Protocol

from aproc._extras import check_version, missing_extra
from aproc._host.claim import Claim, directory_names, job_claim, require_lock_name
from aproc._master.core.records import GuardRecord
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

    def hand_over(self) -> GuardRecord:
        """For a guard that is held, so that `adopt_guard` can hold it after a restart."""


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
        """There is nothing to do, since the worker holds the lock itself until it ends."""

    async def release(self) -> None:
        self.held = False
        self._claim.release()

    def hand_over(self) -> GuardRecord:
        return GuardRecord(self._claim.hand_over())


def guard_key(spec: Spec) -> str:
    """Two versions of a group with the same key can use one guard."""
    settings = spec.settings
    place = settings.lock_ttl, directory_names(settings.chdir), settings.has_a_twin
    return repr((settings.job, settings.lock, settings.lock_name, place))


class Both:
    """A claim and a lease, so that a launcher on this host that has no `lock` is kept out too."""

    def __init__(self, host: Guard, lease: Guard) -> None:
        self._host = host
        self._lease = lease

    @property
    def held(self) -> bool:
        return self._lease.held

    @property
    def descriptors(self) -> list[int]:
        return self._host.descriptors

    async def acquire(self, tick: float | None = None) -> bool:
        await self._host.acquire()
        try:
            return await self._lease.acquire(tick)
        finally:
            if not self._lease.held:
                await self._host.release()

    def protect(self, worker: Worker) -> None:
        self._lease.protect(worker)

    async def release(self) -> None:
        await self._host.release()
        await self._lease.release()

    def hand_over(self) -> GuardRecord:
        return self._lease.hand_over()._replace(files=self._host.hand_over().files)


async def open_guard(runtime: Runtime, spec: Spec) -> Guard:
    if spec.settings.lock:
        try:
            # The import takes long enough to hold the event loop up, so it runs on a thread.
            redis = await asyncio.to_thread(__import__, "redis.asyncio")
        except ImportError:
            raise missing_extra("lock", "redis") from None
        check_version("redis", redis.__version__)
    return make_guard(runtime, spec)


def make_guard(runtime: Runtime, spec: Spec) -> Guard:
    settings = spec.settings
    require_lock_name(settings, spec.caller.args)
    host = HostGuard(job_claim(settings, spec.caller.args, supervised=True))
    if not settings.lock:
        return host
    from aproc._master.guards.lease import Lease

    return Both(host, Lease(runtime, spec))


def adopt_guard(runtime: Runtime, spec: Spec, record: GuardRecord) -> Guard:
    """Go on holding a guard after a restart. Its locks have lasted through the exec."""
    settings = spec.settings
    claim = Claim(
        record.files, settings.lock_name or settings.job, may_stay_blank=True, supervised=True
    )
    claim.acquire(dict(record.files))
    host = HostGuard(claim, held=True)
    if record.lease is None:
        return host
    from aproc._master.guards.lease import Lease

    lease = Lease(runtime, spec)
    lease.hold(record.lease, record.renewed_at)
    return Both(host, lease)
