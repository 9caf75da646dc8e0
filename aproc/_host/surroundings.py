"""Giving a process the user, the directory and the search path of a group."""

import os
import sys

from aproc._config.settings import GroupSettings
from aproc._host import accounts
from aproc.errors import AprocError


def enter_as(directory: str, pwd: str, user: str | None, env: dict[str, str]) -> None:
    if user:
        try:
            account = accounts.look_up(user)
            accounts.become(account)
        except (OSError, ValueError) as error:
            reason = "only root can do that" if isinstance(error, OSError) else f"it {error}"
            raise AprocError(f"cannot run as user {user!r}: {reason}") from None
        os.environ.update(account.variables | env)
    try:
        os.chdir(directory)
    except OSError as error:
        raise AprocError(f"cannot enter {pwd}: {error.strerror}") from None
    os.environ["PWD"] = pwd


def search_path(settings: GroupSettings) -> str:
    """The PATH for a group's programs, with aproc's own virtualenv on it.

    A project's programs are installed there, and systemd and cron do not activate it.
    """
    path = os.environ.get("PATH", os.defpath)
    if sys.prefix == sys.base_prefix or "PATH" in settings.env:
        return path
    ours, theirs = os.path.dirname(sys.executable), path.split(os.pathsep)
    folders = [ours, *theirs] if settings.is_in_an_app else [*theirs, ours]
    return os.pathsep.join(dict.fromkeys(folders))
