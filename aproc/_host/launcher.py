"""How this master was started, so that its children, and its successor, start the same way.

A deploy may repoint a link such as `current` at a release that has a virtualenv of its own. A
console script names its interpreter by the real path, which would stay with the old release. So the
interpreter's path through the link is worked out here, once, and is resolved again at each reload
and restart.
"""

import os
import sys

# Variables from a master to its successor, which may be a later release.
HANDOVER = "_APROC_HANDOVER"  # the descriptors that it inherits
TRIAL = "_APROC_TRIAL"  # start nothing; check all that can be checked, and print this value
LINKED_PYTHON = "_APROC_PYTHON"  # the interpreter's path through any link


def _pinned(python: str) -> str:
    """This path with its folder resolved, so that it stays the same when a link is repointed.

    The file itself is not resolved, since a virtualenv's `python` is a link to the system's.
    """
    folder, name = os.path.split(python)
    return os.path.join(os.path.realpath(folder), name)


_OWN = _pinned(sys.executable)


def own_interpreter() -> str:
    return _OWN


def interpreter_flags() -> list[str]:
    """The interpreter's flags that this process was given, and that change how a program runs."""
    flags = sys.flags
    counts = {"O": flags.optimize, "B": flags.dont_write_bytecode, "b": flags.bytes_warning}
    counts |= {"I": flags.isolated, "E": flags.ignore_environment, "s": flags.no_user_site}
    words = [f"-{letter}" for letter, count in counts.items() for _ in range(count)]
    words += [f"-W{option}" for option in sys.warnoptions]
    options = sys._xoptions.items()
    return words + [f"-X{key}" if value is True else f"-X{key}={value}" for key, value in options]


class Launcher:
    """The command that started this process, from the directory that the user named."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._words = sys.orig_argv[1:]
        at = len(self._words) - len(sys.argv)
        self._script_at = at if at >= 0 and self._words[at] == sys.argv[0] != "-c" else None
        typed = sys.orig_argv[0] if self._script_at is None else sys.argv[0]
        real_home, real_here = os.path.dirname(_OWN), os.path.realpath(directory)
        candidates = [
            os.environ.pop(LINKED_PYTHON, ""),
            os.path.join(directory, typed),
            sys.executable,
        ]
        homes = [
            os.path.normpath(os.path.dirname(linked_python))
            for linked_python in candidates
            if linked_python
        ]
        if real_home.startswith(real_here + os.sep):  # an activated virtualenv, or `uv run`
            homes.insert(-1, directory + real_home.removeprefix(real_here))
        homes = [home for home in homes if os.path.realpath(home) == real_home]
        self._home = next((home for home in homes if home != real_home), real_home)
        # The next virtualenv may be of another version, and so have no python3.11.
        plain = os.path.realpath(os.path.join(real_home, "python")) == os.path.realpath(_OWN)
        self.linked_python = os.path.join(self._home, "python" if plain else os.path.basename(_OWN))

    def interpreter(self) -> str:
        """The Python that the same command would start now."""
        now = _pinned(self.linked_python)
        moved = os.path.dirname(now) != os.path.dirname(_OWN)
        return now if moved and os.path.exists(now) else _OWN

    def command_line(self) -> list[str]:
        python, words = self.interpreter(), self._words.copy()
        if self._script_at is not None and python != _OWN:
            script = os.path.join(os.path.dirname(python), os.path.basename(sys.argv[0]))
            words[self._script_at] = script if os.path.exists(script) else sys.argv[0]
        return [python, *words]
