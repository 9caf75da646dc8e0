"""The run directory, and the names of the files in it.

It depends on the user id alone, so that cron, systemd and a login shell all find the same one.
"""

import os
import stat
from contextlib import suppress

from aproc.errors import AprocError

CONFIG_FILES = ("aproc.toml", "pyproject.toml", "Procfile")  # in the order in which they are tried


def run_directory() -> str:
    """This user's private directory, made if need be."""
    uid = os.geteuid()
    # A container with a read-only root still has /dev/shm.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else "/dev/shm"
    path = os.path.abspath(os.environ.get("APROC_RUN_DIR") or f"{parent}/aproc-{uid}")
    try:
        with suppress(FileExistsError):
            os.makedirs(path, 0o700)
        info = os.lstat(path)
    except OSError as error:
        problem = f"cannot be made ({error.strerror})"
    else:
        if not stat.S_ISDIR(info.st_mode):
            problem = "is a link or a file, not a directory"
        elif info.st_uid != uid:
            problem = f"belongs to user {info.st_uid}"
        elif info.st_mode & 0o022:
            problem = "can be written by other users"
        elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            problem = "cannot be read and written"
        else:
            return path
    raise AprocError(f"the run directory {path} {problem}; fix that, or set APROC_RUN_DIR")


def digest(*parts: str) -> str:
    from hashlib import blake2s

    return blake2s(os.fsencode("\0".join(parts)), digest_size=8).hexdigest()


def run_file(label: str, *key: str, suffix: str) -> str:
    """A path in the run directory. `key` tells files apart; `label` is for people."""
    safe = "".join(c if c.isascii() and c.isalnum() else "-" for c in label[:24]).strip("-")
    return os.path.join(run_directory(), f"{safe or 'aproc'}-{digest(*key)}{suffix}")


def current_directory() -> str:
    """The directory as the shell names it, so that a deploy can repoint a link on the way to it."""
    with suppress(OSError):
        named = os.environ.get("PWD", "")
        if os.path.isabs(named) and os.path.samefile(named, "."):
            return os.path.normpath(named)
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise AprocError("the current directory no longer exists") from None


def write_file(path: str, content: str) -> None:
    """Replace `path` in one step, following no link.

    A file that already has this content is left alone, so that this works on a full disk.
    """
    with suppress(OSError), open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as old:
        if old.read(len(content) + 1) == content.encode():
            return
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
