"""The right to be the one process on this host that runs an instance or a job."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._config.values import Target
from aproc._host import system
from aproc._host.pidlock import PidLock
from aproc._host.rundir import digest, run_file
from aproc.errors import AprocError, SettingsError


class Claim:
    """PID files that are held together, one for each name that the thing goes by."""

    def __init__(self, paths: Iterable[str], what: str, **notes: Any) -> None:
        files = (PidLock(path, what=what, **notes) for path in paths)
        self._former: list[PidLock] = []
        self.files = list({file.path: file for file in files}.values())

    @property
    def descriptors(self) -> list[int]:
        return [file.family_fd for file in self.files]

    def acquire(self, kept: dict[str, list[int]] | None = None) -> None:
        kept = kept or {}
        with ExitStack() as taken:
            for file in self.files:
                file.acquire(kept.pop(file.path, None))
                taken.callback(file.release)
            taken.pop_all()
        for path, fds in kept.items():  # names that it no longer goes by
            (old := PidLock(path)).acquire(fds)
            old.release()
            self._former.append(old)

    def try_out(self, successor: "Claim") -> None:
        """Raise what taking its files would, for those that we do not hold."""
        held = {file.path for file in self.files}
        for file in successor.files:
            if file.path not in held:
                file.acquire()
                file.release()

    def hand_over(self) -> dict[str, list[int]]:
        return {file.path: file.hand_over() for file in self.files}

    def retitle(self, title: str) -> None:
        system.set_title(title)
        for file in self.files:
            file.record_identity()

    def mend(self) -> None:
        for file in self.files:
            file.mend()

    def release(self) -> None:
        for file in reversed(self.files):
            file.release()
        for (
            file
        ) in self._former:  # workers from before a restart may have kept its lock file in place
            with suppress(AprocError):
                file.acquire()
                file.release()


def directory_names(directory: str) -> list[str]:
    """Behind a link such as `current`, the real name changes with a deploy and the other stays."""
    return [os.path.realpath(directory), directory]


def job_key(settings: GroupSettings) -> str:
    """The same for app:job and ./app.py:job."""
    if not settings.run:
        return settings.job
    module, function, call = Target.of(settings.run)
    if module.endswith(".py") or os.sep in module:
        path = os.path.relpath(os.path.join(settings.chdir, module), settings.chdir)
        module = path.removesuffix(".py").replace(os.sep, ".")
    return f"{module}:{function}{call}"


def pack_args(args: Sequence[object]) -> str | None:
    """A job's arguments as text, both to send and to key its guard on."""
    if not args:
        return None
    import pickle

    return pickle.dumps(tuple(args), 4).decode("latin-1")


def require_lock_name(settings: GroupSettings, args: str | None) -> None:
    """Nothing else says which job it is across hosts: two apps may have one target."""
    if settings.lock and not settings.lock_name:
        key = job_key(settings)
        what = settings.run or os.path.basename((settings.command or [""])[0])
        former = key if settings.run and not args else f"{what}:{digest(key, args or '')}"
        raise SettingsError(
            f"lock needs a lock_name (--name for once); the key that 0.1 used is {former!r}"
        )


def job_claim(
    settings: GroupSettings, args: str | None, name_alone: bool = False, **notes: object
) -> Claim:
    """The guard that `once`, a cron group and a singleton all share for one job."""
    key, name = job_key(settings), settings.lock_name
    label = settings.command[0] if settings.command else key
    places = [(directory, key) for directory in directory_names(settings.chdir)]
    source, function, call = Target.of(settings.run or "")
    if source.endswith(".py") or os.sep in source:  # the same file, from whichever directory
        folder, file = os.path.split(os.path.realpath(os.path.join(settings.chdir, source)))
        places.append((folder, f"{file.removesuffix('.py')}:{function}{call}"))
    twin = [settings.name] if settings.has_a_twin else []
    paths = [run_file(name, "job", name, suffix=".pid")] if name else []
    for directory, job in () if name and name_alone else places:
        title = os.path.basename(label) if settings.command else job
        paths.append(run_file(title, "job", directory, job, args or "", *twin, suffix=".pid"))
    # The job may be the one that would make room on a full disk.
    return Claim(paths, name or settings.run or label, may_stay_blank=True, **notes)
