"""A helper that imports the app once, as `python -c "import app"` would, and then ends.

It is what finds a broken import before any worker is touched, which libraries a template should
hold, and whether an existing template's will do. Last, it pins the project's sources.
"""

import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NoReturn

from aproc._wire.messages import Errand, Trouble, Unfit
from aproc.child import cold
from aproc.child.compat import cpython
from aproc.child.loading import entering, preamble
from aproc.child.loading.conditions import Surroundings
from aproc.child.loading.patches import Patches
from aproc.child.loading.project import is_library, is_third_party
from aproc.child.loading.recorder import Recorder
from aproc.child.loading.warmth import Warmth
from aproc.child.plan import Entry, Plan
from aproc.child.worker import exits
from aproc.child.worker.internals import Internals


class _Files:
    """What the import does with files. One hook, since each slows the whole import down."""

    def __init__(self) -> None:
        self.saw_all = True  # or else a part of the import was not run
        self.made_one = False  # a temporary one
        self.read: list[str] = []  # the project's sources and folders that it opened by itself
        self.on_open: Callable[[str], None] = lambda _: None

        def on_audit(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and type(args[0]) is str:
                self._note(args[0], opener=sys._getframe(1).f_code.co_filename)
            elif event in ("os.listdir", "os.scandir"):
                self._note_listing(args[0] or os.curdir, sys._getframe(1).f_code.co_filename)
            elif event == "tempfile.mkstemp":
                self.made_one = True

        sys.addaudithook(on_audit)  # which cannot be removed, but a scout does not live on

    def _note(self, path: str, opener: str) -> None:
        self.on_open(path)
        is_by_hand = path.endswith(".py") and not opener.startswith("<frozen importlib")
        if is_by_hand and not is_library(path := os.path.abspath(path)):
            self.read.append(path)

    def _note_listing(self, folder: Any, lister: str) -> None:
        # What `importlib.metadata` looks for, on all of `sys.path`, is not code.
        if isinstance(folder, str | os.PathLike) and "importlib" not in lister:
            self.read.append(os.path.abspath(os.fsdecode(folder)))


def load(plan: Plan) -> Entry:
    return partial(_scout, plan)


def _scout(plan: Plan, internals: Internals) -> NoReturn:
    assert plan.birth
    errand, warmth = plan.birth.fork.errand, plan.birth.inherited.warmth
    if errand is not Errand.LEARN and warmth and (path := warmth.changed_file()):
        internals.tell(Unfit(f"{path} has changed", stale=True))
        os._exit(0)
    files = _Files()
    if errand is Errand.PIN:
        plan.enter()
        files.saw_all = False
    elif errand is Errand.LEARN or not warmth:
        _learn(plan, internals, files)
    else:
        _check(plan, internals, warmth, files)
    plan.pin(files.read.copy() if files.saw_all else None)
    if not cpython.finish_pools(plan.settings.kill_after):
        internals.tell(Trouble("work on a thread, which was cut off after kill_after"))
    internals.ctx.ready()
    # These may undo what the import did. Looking for finalizers too would add a tenth to a start.
    exits.run_hooks() if files.made_one else cpython.run_exit_hooks()
    os._exit(0)


def _import_app(plan: Plan, files: _Files) -> None:
    for kind in plan.python_kinds:
        if kind.batch:
            files.saw_all = not preamble.run_short_of_acts(
                plan.settings.job, partial(plan.load, kind)
            )
        else:
            plan.load(kind)
    gc.disable()  # or the collection that the import has put off would come now, and for nothing


def _learn(plan: Plan, internals: Internals, files: _Files) -> None:
    assert plan.birth
    tell = internals.tell if plan.birth.fork.errand is Errand.LEARN else lambda _: None
    recorder = Recorder(plan.project, Surroundings.now(), tell)
    files.on_open = recorder.note_file
    with entering.importing(plan, plan.birth, print), recorder.recording():
        _import_app(plan, files)


def _check(plan: Plan, internals: Internals, warmth: Warmth, files: _Files) -> None:
    assert plan.birth
    birth, added = plan.birth, list[str]()

    def unfit(reason: str) -> NoReturn:
        internals.tell(Unfit(reason))
        exits.undo_a_partial_import()
        if birth.fork.errand is Errand.TRY:
            cold.start_afresh(plan, birth)
        os._exit(0)

    def note(spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        if (
            is_third_party(spec.name)
            and spec.name not in warmth.known
            and not plan.project.owns(spec)
        ):
            added.append(spec.name)
        return load(spec)

    patches = Patches(plan.project)
    with entering.importing(plan, birth, unfit, patches.look) as gate:
        if name := _hidden_library(plan, warmth):
            unfit(f"the project has a {name} of its own")
        with cpython.around_each_load(note), patches.watching():
            _import_app(plan, files)
    if name := _hidden_library(plan, warmth):  # again, since the import may have added folders
        unfit(f"the project has a {name} of its own")
    patches.look()
    if blocked := patches.blocked() & warmth.lesson_of.keys():
        unfit(f"the app blocks the import of {min(blocked)}")
    if not files.saw_all:  # a run that found it unfit would do again all that it had done
        internals.tell(Unfit("only a run imports all of it"))
    elif unused := gate and gate.unused():
        internals.tell(Unfit(f"the app does not import {min(unused)}"))
    elif added and birth.fork.errand is Errand.CHECK:
        internals.tell(Unfit(f"the app imports {added[0]} as well"))


def _hidden_library(plan: Plan, warmth: Warmth) -> str | None:
    """A module that the template holds, where `python` would now find the project's own."""
    first_library = next((at for at, entry in enumerate(sys.path) if is_library(entry)), None)
    folders = [entry for entry in sys.path[:first_library] if not is_library(entry)]
    for name in warmth.lesson_of:
        if "." not in name and name in sys.modules:
            spec = PathFinder.find_spec(name, folders)
            if name in plan.project.packages or (spec and spec.loader):
                return name
    return None
