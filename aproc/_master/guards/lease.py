"""A guard that spans hosts: a Redis key that expires unless the master renews it.

Time is counted from before each request was sent, so the holder's idea of the expiry is never
later than Redis's. A holder that has not renewed drains its job at half of `lock_ttl`, cancels it
at seven tenths and kills it at nine tenths. The template keeps the last two deadlines as well, for
when the master is dead or stopped.
"""

import asyncio
import json
import os
import socket
import time
from contextlib import suppress
from time import monotonic
from typing import Any

from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE

from aproc._master.core.records import GuardRecord
from aproc._master.core.runtime import Runtime, Spec, log
from aproc._master.process.worker import Worker
from aproc._redis import TROUBLE, Client, close, connect, explain, find_the_primary_anew, server_of
from aproc._text import redact
from aproc._wire.messages import Deadlines
from aproc.errors import AlreadyRunning, AprocError, SettingsError

_DRAIN, _CANCEL, _KILL = 0.5, 0.7, 0.9
_RETRY = 0.2
# A restarted Redis may have lost the lease. Other hosts wait this many seconds, so that its holder
# can reclaim it.
_AFTER_A_RESTART_OF_REDIS = 3

# KEYS: the lease, the last cron tick, the last holder to let go. ARGV: us, ttl, tick, token.
_ACQUIRE = """
if ARGV[3] ~= '' and tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[3]) then
  return {'taken'}
end
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return {'held', holder, redis.call('PTTL', KEYS[1])} end
if ARGV[4] ~= '' and redis.call('EXISTS', KEYS[3]) == 0 then return {'held', ARGV[4], 0} end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
if ARGV[3] ~= '' then redis.call('SET', KEYS[2], ARGV[3], 'EX', 86400) end
return {'ours'}
"""
_RENEW = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_RELEASE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[3], ARGV[1], 'PX', ARGV[2])
"""
# At maxmemory Redis refuses a script whose first write could need memory. This one changes nothing,
# since that key never exists. For the same reason a cluster runs none of these scripts while it
# moves their keys to another node, when a script might see only some of them.
_EVEN_IF_FULL = "redis.call('DEL', KEYS[4])"


class Lease:
    """A guard among all the hosts that share a Redis."""

    def __init__(self, runtime: Runtime, spec: Spec) -> None:
        settings = spec.settings
        name = settings.lock_name
        self._keys = [
            f"aproc:{{{name}}}:{part}" for part in ("lease", "tick", "released", "lease:")
        ]
        self._what = name or ""
        self._url = settings.lock or ""
        self._ttl = settings.lock_ttl
        self._runtime = runtime
        self._client: Client | None = None
        self._value = ""
        self._renewed_at: float | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._worker: Worker | None = None
        self._seen = ("", 0.0)  # another holder, and when its lease would run out
        self._timers = [
            (share, runtime.wheel.call_later(0, self._expire, share))
            for share in (_DRAIN, _CANCEL, _KILL)
        ]
        self._disarm()

    @property
    def descriptors(self) -> list[int]:
        return []

    @property
    def held(self) -> bool:
        renewed_at = self._renewed_at
        return renewed_at is not None and monotonic() < renewed_at + _DRAIN * self._ttl

    async def _ask(self, *command: object) -> Any:
        """Send a command, and raise any cancellation that redis-py has swallowed meanwhile.

        On Python 3.11 it loses one that comes just as a write ends.
        """
        task = asyncio.current_task()
        assert task
        before = task.cancelling()
        answer = await self._execute(*command)
        if task.cancelling() > before:
            raise asyncio.CancelledError
        return answer

    async def _execute(self, *command: object) -> Any:
        try:
            if not self._client:
                self._client = connect(self._url, retry=Retry(NoBackoff(), 1))
            async with asyncio.timeout(min(self._ttl / 5, 3)):
                # Other commands must go to the very server that has the key.
                is_routed = command[0] == "EVAL"
                client: Any = (
                    self._client if is_routed else await server_of(self._client, self._keys[0])
                )
                return await client.execute_command(*command, **{NEVER_DECODE: True})
        except (ValueError, TypeError) as error:
            raise SettingsError(
                redact(f"lock: the value is not a valid Redis URL: {error}")
            ) from None
        except TROUBLE as error:
            if self._client:
                await find_the_primary_anew(self._client)
            reason = explain(error, self._client)
            text = f"cannot reach the lock of {self._what} at {self._url}: {reason}"
            raise AprocError(redact(text)) from None

    async def _run(self, script: str, *args: object) -> Any:
        ttl = int(self._ttl * 1000)
        return await self._ask(
            "EVAL", _EVEN_IF_FULL + script, 4, *self._keys, self._value, ttl, *args
        )

    async def acquire(self, tick: float | None = None) -> bool:
        await self._let_holder_return()
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "since": time.time()}
        self._value = json.dumps({"format": 1, **holder, "token": os.urandom(8).hex()})
        asked_at = monotonic()
        # If a key that we saw has gone before its expiry, with no release, then Redis has lost it.
        # Its holder may still be running, so it counts as held.
        remembered = self._seen[0] if asked_at < self._seen[1] else ""
        answer, *more = await self._run(_ACQUIRE, "" if tick is None else int(tick), remembered)
        if answer == b"held":
            if more[1] > 0:
                self._seen = more[0], monotonic() + more[1] / 1000
            raise self._refusal(more[0])
        if answer == b"ours":
            self.hold(self._value, asked_at)
        return bool(answer == b"ours")

    def hold(self, value: str, renewed_at: float) -> None:
        """Go on renewing a key that Redis has given this value."""
        self._value = value
        self._extend(renewed_at)
        self._renewing = self._runtime.launch(self._renew(), through_stop=True)

    def hand_over(self) -> GuardRecord:
        return GuardRecord({}, self._value, self._renewed_at or 0.0)

    async def _let_holder_return(self) -> None:
        await self._ask("PING")
        with suppress(AprocError):  # an ACL may forbid INFO
            uptime = (await self._ask("INFO", "server"))["uptime_in_seconds"]
            await asyncio.sleep(min(_AFTER_A_RESTART_OF_REDIS - uptime, self._ttl))

    def _refusal(self, value: bytes) -> AlreadyRunning:
        try:
            holder = json.loads(value)
            return AlreadyRunning.of(self._what, holder["pid"], holder["since"], holder["host"])
        except (ValueError, LookupError, TypeError):
            return AlreadyRunning.of(self._what, 0, None)

    async def _renew(self) -> None:
        pause, warned = min(self._ttl / 10, 1), False
        while True:
            since_renewal = monotonic() - (self._renewed_at or 0)
            await asyncio.sleep(_RETRY if warned else pause - since_renewal)
            if not self.held or self._renewing is not asyncio.current_task():
                return
            asked_at = monotonic()
            try:
                ours = await self._run(_RENEW)
            except AprocError as error:
                if not warned:
                    log.warning("%s", error)
                warned = True
                continue
            warned = False
            if not ours:
                self._renewed_at = None
                if self._worker:
                    self._worker.cancel("another host has taken its lease")
            elif self.held:
                self._extend(asked_at)

    def _extend(self, asked_at: float) -> None:
        self._renewed_at = asked_at
        for share, timer in self._timers:
            timer.reset(asked_at + share * self._ttl - monotonic())
        if self._worker and not self._worker.exit:
            cancel_at, kill_at = (asked_at + share * self._ttl for share in (_CANCEL, _KILL))
            self._worker.template.link.send(Deadlines(self._worker.id, cancel_at, kill_at))

    def protect(self, worker: Worker) -> None:
        self._worker = worker
        self._extend(self._renewed_at or 0)

    def _expire(self, share: float) -> None:
        if worker := self._worker:
            act = {_DRAIN: worker.drain, _CANCEL: worker.cancel, _KILL: worker.kill}[share]
            act("its lease could not be renewed")

    def _disarm(self) -> None:
        for _, timer in self._timers:
            timer.cancel()

    async def release(self) -> None:
        renewing, self._renewing, self._renewed_at = self._renewing, None, None
        self._disarm()
        if renewing:
            renewing.cancel()
            await asyncio.wait([renewing])
            with suppress(AprocError):  # if Redis is out of reach, the key expires by itself
                await self._run(_RELEASE)
        client, self._client = self._client, None
        if client:
            await close(client)
            await client.aclose()
