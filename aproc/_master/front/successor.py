"""The master that a restart will turn this one into: trying it first, and becoming it.

It may be of another release, so all that passes between the two is a command line, a few variables
and some descriptors. docs/reference.md has their format.
"""

import asyncio
import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from typing import Any, NoReturn

from aproc._host import system
from aproc._host.launcher import HANDOVER, LINKED_PYTHON, TRIAL, Launcher
from aproc._wire import messages
from aproc.errors import AprocError


def is_upgraded() -> bool:
    """Whether the aproc on disk is of another protocol than the one that is running."""
    try:
        with open(messages.__file__, "rb") as source:
            return f"\nPROTOCOL = {messages.PROTOCOL}\n".encode() not in source.read()
    except OSError:
        return False


async def try_successor(launcher: Launcher) -> int:
    """Have the new aproc check the settings. Raises what it would, and returns its protocol."""
    token, command = os.urandom(8).hex(), launcher.command_line()
    try:
        trial = subprocess.Popen(
            command,
            cwd=launcher.directory,
            env={**os.environ, "PWD": launcher.directory, TRIAL: token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
        )
    except OSError as error:
        raise AprocError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        output, errors = await asyncio.to_thread(trial.communicate)
    except asyncio.CancelledError:
        system.signal_group(trial.pid, signal.SIGKILL)
        raise
    # Success is told by the token in its output. Its exit code may have been taken by this master's
    # own reaping.
    if not (found := re.search(rf"{token}( \d+)?".encode(), output)):
        text = errors.decode(errors="replace")[-20_000:].strip()
        raise AprocError(text.removeprefix("aproc: ") or "the new master ended without a word")
    return int(found[1] or 1)


def become_successor(
    launcher: Launcher, variables: dict[str, str], kept: dict[str, Any], old_groups: object
) -> NoReturn:
    """Exec the new master. The PID stays the same, as a shell, systemd or a container needs."""
    with suppress(OSError):
        os.chdir(launcher.directory)
    # The groups go in a file and not in a variable, since they can be large and may hold secrets.
    with open(system.nameless_file(), "w", closefd=False) as file:
        json.dump(old_groups, file)
        os.set_inheritable(file.fileno(), True)
        kept = kept | {"estate": file.fileno()}
    command = launcher.command_line()
    more = {
        "PWD": launcher.directory,
        LINKED_PYTHON: launcher.linked_python,
        HANDOVER: json.dumps(kept),
    }
    os.execve(command[0], command, {**os.environ, **variables, **more})
