"""Making a template's process what its workers should inherit: user, directory and limits."""

import os
import resource
import sys
from contextlib import suppress

from aproc._child.plan import Inheritance, runner_of
from aproc._host.pidlock import TEMPLATES, share_lock
from aproc._host.surroundings import enter_as
from aproc._wire.board import Board
from aproc._wire.kinds import KINDS
from aproc._wire.messages import Setup


def set_up(request: Setup) -> Inheritance:
    board = Board(request.board)
    for fd in request.locks:
        share_lock(fd, TEMPLATES)
    # Import the runner before we change user, since that user may not be able to read it.
    runner_of(KINDS[request.kind])
    if request.descriptor_limit:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (request.descriptor_limit, hard))
    enter_as(request.directory, request.pwd, request.user, request.env)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.close(request.board)  # the mapping has a descriptor of its own
    return Inheritance(board, request.locks)


def reenter_directory(directory: str) -> None:
    """A deploy may have removed the directory, and put another in its place."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with suppress(OSError):
            os.chdir(directory)
