"""Starting a worker again from a fresh interpreter, when its template's libraries do not fit it.

A native module cannot be unloaded, so it takes an exec. The PID, the descriptors and the locks
stay, and the master notices nothing but the delay.
"""

import os
import pickle
import signal
import sys
from typing import NoReturn

import aproc
from aproc._host import system
from aproc._wire import signals
from aproc._wire.board import Board
from aproc._wire.messages import UPGRADED
from aproc.child.plan import Birth, Inheritance, Plan


def start_afresh(plan: Plan, birth: Birth) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.HELD_SIGNALS)
    fork, inherited = birth.fork._replace(output=[], cold=False), birth.inherited
    note = system.nameless_file()
    kept = [*fork.for_worker, *fork.guards, *inherited.locks, inherited.board_fd]
    kept += filter(None, [plan.definition.sources])
    with open(note, "wb", closefd=False) as file:
        pickle.dump((plan.definition, fork, inherited.board_fd, inherited.locks, kept), file)
    for fd in (note, *kept):
        os.set_inheritable(fd, True)
    if birth.directory:
        os.chdir(birth.directory)
    script = sys.orig_argv[-1].replace("child.template", "child.cold")
    script = f"{script.rpartition('main(')[0]}main({aproc.__version__!r}, {note}){' ' * 40}"
    os.execve(sys.executable, [*sys.orig_argv[:-1], script], birth.environment)


def main(version: str, note: int) -> NoReturn:
    if version != aproc.__version__:
        sys.exit(UPGRADED)
    with open(note, "rb") as file:
        file.seek(0)
        definition, fork, board_fd, locks, kept = pickle.load(file)
    for fd in kept:
        os.set_inheritable(fd, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    plan = Plan(definition)
    plan.open_sources()
    plan.start(fork, Inheritance(Board(board_fd), board_fd, locks, None))
