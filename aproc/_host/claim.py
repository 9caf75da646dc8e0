"""The right to be the one process on this host that runs an instance or a job."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from aproc._config.settings import GroupSettings
from aproc._config.values import Target
from aproc._host import system
from aproc._host.pidlock import PidLock
from aproc._host.rundir import run_file
from aproc.errors import AprocError


class Claim:
    """PID files that are held together, one for each name that the thing goes by."""

    def __init__(self, paths: Iterable[str], what: str, **notes: object) -> None:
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
        for file in self._former:  # inherited workers may have kept its lock file in place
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


def job_claim(settings: GroupSettings, args: str | None, **notes: object) -> Claim:
    """The guard that `once`, a cron group and a singleton all share for one job."""
    if name := settings.lock_name:
        return Claim([run_file(name, "job", name, suffix=".pid")], name, **notes)
    key = job_key(settings)
    label = settings.command[0] if settings.command else key
    paths = [
        run_file(os.path.basename(label), "job", directory, key, args or "", suffix=".pid")
        for directory in directory_names(settings.chdir)
    ]
    return Claim(paths, settings.run or label, **notes)
