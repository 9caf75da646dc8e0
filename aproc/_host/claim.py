"""The PID files that make a process the only one on this host to run an instance or a job."""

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
        return [file.shared_fd for file in self.files]

    def acquire(self, kept: dict[str, list[int]] | None = None) -> None:
        kept = kept or {}
        with ExitStack() as taken:
            for file in self.files:
                file.acquire(kept.pop(file.path, None))
                taken.callback(file.release)
            taken.pop_all()
        # A restart may have changed the instance's name, so the files that are left over are given
        # up.
        for path, fds in kept.items():
            (old := PidLock(path)).acquire(fds)
            old.release()
            self._former.append(old)

    def try_out(self, successor: "Claim") -> None:
        """Check that a successor could take its files. Those that we hold ourselves are skipped."""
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

    def restore_files(self) -> None:
        for file in self.files:
            file.restore_files()

    def release(self) -> None:
        for file in reversed(self.files):
            file.release()
        # Workers from before a restart may have kept a former lock file in place until now.
        for file in self._former:
            with suppress(AprocError):
                file.acquire()
                file.release()


def directory_names(directory: str) -> list[str]:
    """The real path of a directory, and the path as it was given.

    Behind a link such as `current`, the real path changes with each deploy while the other stays. A
    claim takes both, so that it keeps out a rival which uses either.
    """
    return [os.path.realpath(directory), directory]


def job_key(settings: GroupSettings) -> str:
    """What identifies a job. `app:job` and `./app.py:job` have the same key."""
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
    """Refuse a `lock` with no `lock_name`, since two apps on other hosts may have one target."""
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
    # A target that names a file is the same job from whichever directory it is started.
    if source.endswith(".py") or os.sep in source:
        folder, file = os.path.split(os.path.realpath(os.path.join(settings.chdir, source)))
        places.append((folder, f"{file.removesuffix('.py')}:{function}{call}"))
    twin = [settings.name] if settings.has_a_twin else []
    paths = [run_file(name, "job", name, suffix=".pid")] if name else []
    if name and name_alone:
        places = []
    for directory, job in places:
        title = os.path.basename(label) if settings.command else job
        paths.append(run_file(title, "job", directory, job, args or "", *twin, suffix=".pid"))
    # On a full disk the guard is taken with empty files, since this job may be the one that frees
    # space.
    return Claim(paths, name or settings.run or label, may_stay_blank=True, **notes)
