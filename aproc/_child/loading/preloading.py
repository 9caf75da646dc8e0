"""What a template imports before it forks, and whether that is still what a worker would import.

A template is used for another generation only while every file that it imported is unchanged.
"""

import sys

from aproc._child.compat import cpython
from aproc._child.loading import entering, heap, importing, sources
from aproc._child.loading.leftovers import Leftovers
from aproc._child.plan import Plan
from aproc._child.worker import exits
from aproc._wire import pinned
from aproc._wire.messages import CHANNEL_FD


class Preloaded:
    """The modules that a template holds: aproc's own, and those that `preload` names."""

    def __init__(self) -> None:
        self._stamps: dict[str, pinned.Stamp] = {}
        self._stamp_new_files(None)

    def _stamp_new_files(self, ours: pinned.Pinned | None) -> None:
        for module in list(sys.modules.values()):
            names = cpython.namespace(module)
            archive = cpython.namespace(names.get("__loader__")).get("archive")  # of a zip import
            path = archive or names.get("__file__")
            if isinstance(path, str) and path not in self._stamps:
                self._stamps[path] = ours.stamp(path) if ours else pinned.stamp(path)

    def changed_file(self, plan: Plan) -> str | None:
        """A file of which this generation would import another version than the one held here."""
        ours = plan.pinned_sources()
        stamp = ours.stamp if ours else pinned.stamp
        return next((path for path, seen in self._stamps.items() if stamp(path) != seen), None)

    def note_our_own_imports(self) -> None:
        self._stamp_new_files(None)

    def load(self, plan: Plan) -> dict[str, str]:
        """Import what `preload` names. Returns what each module left that a fork cannot use."""
        found = self._import(plan) if plan.settings.preload else {}
        # Each worker will use the pinned sources of its own generation.
        if plan.settings.preload is not True:
            sources.use(None)
        heap.freeze()
        return found

    def _import(self, plan: Plan) -> dict[str, str]:
        preload, leftovers = plan.settings.preload, Leftovers()
        with entering.import_of(plan, CHANNEL_FD, is_whole=preload is True):
            if isinstance(preload, list):
                for module in preload:
                    importing.import_module(module)
                    leftovers.look(module, closely=True)
            else:
                for kind in plan.python_kinds:
                    plan.load(kind)
                leftovers.look(plan.settings.name, closely=True)
            found = leftovers.lasting()
            exits.before_forking(leftovers.files_are_open)
            heap.keep_all()
        self._stamp_new_files(pinned.in_use)
        return found


def reseed() -> None:
    """In a new worker. `random` reseeds itself at every fork, but these would repeat."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    # torch's own seeds have 64 bits, so a small one was chosen by the app, and is kept.
    if torchs and torchs.initial_seed() >> 32:
        torchs.seed()
