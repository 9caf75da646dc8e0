"""`aproc once`. The guard is tried before asyncio is imported, so a refusal costs little."""

import signal
import time

from aproc._config.settings import GroupSettings, MasterSettings
from aproc._config.sources import overrides
from aproc._host import system
from aproc._host.claim import Claim, job_claim, pack_args, require_lock_name
from aproc._host.launcher import own_interpreter
from aproc._host.rundir import current_directory
from aproc._master.io.spawn import Boot, spawn_template
from aproc._wire.signals import ONCE_SIGNALS
from aproc.cli.commands import ONCE_SETTINGS, Given
from aproc.errors import AlreadyRunning, AprocError, SettingsError


def _settings(words: list[str], given: Given) -> tuple[GroupSettings, MasterSettings]:
    if not words and "command" not in given:
        raise SettingsError("give a job: aproc once app:job, or aproc once -- PROGRAM ARGS")
    if words and ":" not in words[0]:
        raise SettingsError(
            f"{words[0]!r} has no colon; write module:function, or put -- before a program"
        )
    here = current_directory()
    own = {
        "run": next(iter(words), None),
        "command": given.get("command"),
        "job_timeout": given.get("timeout"),
        "lock_name": given.get("name"),
    }
    spelling = {"run": "the target", "job_timeout": "--timeout", "lock_name": "--name"}
    chosen = GroupSettings.parse(own, lambda key: spelling.get(key, "the program"))
    chosen |= {"chdir": here} | overrides(GroupSettings, ONCE_SETTINGS, given, here)
    # Nothing is preloaded, since there is only one fork and the import may want the terminal.
    group = GroupSettings(**chosen, singleton=True, preload=False, stall_timeout=None)
    level = "warning" if given.get("quiet") else "info"
    return group, MasterSettings(
        **overrides(MasterSettings, ["log_format"], given, here), log_level=level
    )


def once_command(words: list[str], given: Given) -> int:
    group, master = _settings(words, given)
    args, wait = pack_args(words[1:]), bool(given.get("wait"))
    if "pidfile" in given and group.lock:
        raise SettingsError("give either --pidfile or --lock, not both")
    require_lock_name(group, args)
    claim = None
    if "pidfile" in given:
        claim = Claim([given["pidfile"]], group.run or group.name)
    elif not group.lock:
        claim = job_claim(group, args, name_alone=True)
    _acquire(claim, wait)
    try:
        try:
            early = spawn_template(Boot.of(group, own_interpreter()), pipes=0)
        except OSError as error:
            raise AprocError(f"cannot start a process: {error.strerror}") from None

        import asyncio

        from aproc._master.core.runtime import Spec
        from aproc._master.front.once import Once
        from aproc._wire import kinds
        from aproc._wire.messages import Caller

        async def supervise() -> tuple[int, list[int]]:
            kind = kinds.ONCE_PROGRAM if group.command else kinds.ONCE
            spec = Spec(group, kind, Caller(args, argv=words))
            code = await (once := Once(spec, master, early)).run(claim, wait)
            return code, once.halted_by

        title = f"once {group.run or group.name}"
        if claim:
            claim.retitle(title)
        else:
            system.set_title(title)
        code, received = asyncio.new_event_loop().run_until_complete(supervise())
        if code == 128 + signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        return code
    finally:
        if claim:
            claim.release()


def _acquire(claim: Claim | None, wait: bool) -> None:
    while True:
        signal.pthread_sigmask(signal.SIG_BLOCK, ONCE_SIGNALS)  # until the loop has its handlers
        try:
            return claim.acquire() if claim else None
        except AlreadyRunning:
            if not wait:
                raise
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ONCE_SIGNALS)
        time.sleep(0.05)
