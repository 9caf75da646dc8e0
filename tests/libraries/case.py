"""What a case is."""

import os
import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder


@dataclass
class Case:
    """An app that sets a library up as it is imported.

    `source` has `os` and `probe`, and defines any of these, plain or async:

    - `start()` and `stop()`, the first and the last thing that a process does.
    - `same()`, which every process answers alike: with `expect`, if that is given.
    - `own()`, a dict in which each value differs from process to process.
    - `send(text)`, which gets the text to a stand-in, a Redis list or the file `received`. It is
      called once as the process works, and once more just before it ends.
    - `broadcast(text)`, which makes every process call `probe.heard(text)`.
    """

    uses: str  # the modules that it needs
    source: str
    expect: object = None
    left: str = ""  # those of `uses` that cannot be preloaded
    server: str = ""  # "redis", "postgres", or a stand-in, whose port is in $PORT
    files: dict[str, str] = field(default_factory=dict)
    heavy: bool = False  # from heavy.txt

    @property
    def preload(self):
        return [name for name in self.uses.split() if name not in self.left.split()]

    def defines(self, function):
        return f"def {function}(" in self.source

    def absent(self):
        return [name for name in self.uses.split() if not _is_installed(name)]


def _is_installed(module):
    """By its package, and without importing it. Other packages may share a namespace."""
    places = None
    for name in module.split("."):
        if not (spec := PathFinder.find_spec(name, places)) or spec.has_location:
            break
        places = [os.path.join(each, name) for each in places or sys.path]
    return spec is not None
