"""How this master was started, so that it can be started again."""

import sys
from typing import NamedTuple

# Variables from a master to its successor, which may be a later release.
HANDOVER = "_APROC_HANDOVER"  # the descriptors that it inherits
TRIAL = "_APROC_TRIAL"  # start nothing; check all that can be checked, and print this value


class Launcher(NamedTuple):
    """The command that started this process."""

    directory: str

    def command_line(self) -> list[str]:
        return [sys.executable, *sys.orig_argv[1:]]
