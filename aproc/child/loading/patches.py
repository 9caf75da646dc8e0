"""What the app replaces between two imports, as in `certifi.where = ours; import requests`.

A template cannot repeat such a patch. So the scout notes each, and the template leaves to the
workers every library that uses the patched name as it is imported. A patch is written
`module:name`, or `:name` for an entry of `sys.modules`.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from itertools import accumulate
from operator import is_
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any

from aproc.child.compat import cpython
from aproc.child.loading.project import Project, is_installed, is_third_party
from aproc.child.worker.stacks import is_machinery

_ABSENT = object()
_PLAIN = (str, bytes, int, float)
_PATCHES_OTHERS = re.compile(r"instrument|logfire|[.]patch(_all)?$")


def asking_frame() -> FrameType:
    """The code that has asked for the import that is under way."""
    frame = sys._getframe()
    while frame.f_back and is_machinery(frame):
        frame = frame.f_back
    return frame


def is_direct(project: Project, frame: FrameType) -> bool:
    return project.has_frame(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


def _namespace(module: str) -> dict[str, Any]:
    return cpython.namespace(sys.modules.get(module)) if module else sys.modules


class Patches:
    """The scout's half. It watches `sys.modules`, and the libraries that the project names.

    To watch every package takes longer, so that begins only once the project names an instrumentor.
    """

    def __init__(self, project: Project) -> None:
        self.found: set[str] = set()
        self.named: set[str] = set()  # in the project's import statements, so not all are modules
        self._project = project
        self._thread = get_ident()
        self._is_in_a_library = False  # what its import changes, it does in the template too
        self._noticing = ExitStack()  # undone meanwhile, since it slows each import statement
        self._watches_all = False
        self._unwatched = {"sys", "warnings"}  # a lesson sees to these; and the project's own
        self._copies: dict[str, dict[str, Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._copies = self._copy([""])
        with cpython.around_each_load(self._load), self._noticing:
            self._noticing.enter_context(cpython.before_each_import(self._notice))
            yield

    def look(self) -> set[str]:
        for module, old in () if self._is_in_a_library else self._copies.copy().items():
            new = _namespace(module)
            if len(new) != len(old) or not all(map(is_, new.values(), old.values())):
                self._copies[module] = new = new.copy()
                self.found.update(f"{module}:{name}" for name in _patched(module, old, new))
        return self.found

    def blocked(self) -> set[str]:
        """The modules that the app had made impossible to import, at the last look."""
        names = (patch[1:] for patch in self.found if patch.startswith(":"))
        return {name for name in names if sys.modules.get(name, _ABSENT) is None}

    def _notice(self, module: str) -> None:
        if module in self.named or not is_direct(self._project, asking_frame()):
            return
        names = set(accumulate(module.split("."), "{}.{}".format))
        self.named |= names
        if not self._watches_all and _PATCHES_OTHERS.search(module):
            self._watches_all = True
        elif not (sys.modules.keys() & names).difference(self._copies, self._unwatched):
            return
        self._copies = self._copy(self._watched().difference(self._copies)) | self._copies

    def _watched(self) -> set[str]:
        found = sys.modules.keys() & self.named
        if self._watches_all:
            shallow = (name for name in sys.modules.copy() if name.count(".") < 2)
            found.update(n for n in shallow if "__path__" in _namespace(n) and is_third_party(n))
        return found - self._unwatched

    @staticmethod
    def _copy(modules: Iterable[str]) -> dict[str, dict[str, Any]]:
        return {module: _namespace(module).copy() for module in modules}

    def _load(self, spec: ModuleSpec, load: Callable[[ModuleSpec], Any]) -> Any:
        if is_own := self._project.owns(spec):
            self._unwatched.add(spec.name)
        if is_own != self._is_in_a_library or get_ident() != self._thread:
            return load(spec)
        self._cross()
        try:
            return load(spec)
        finally:
            self._cross()

    def _cross(self) -> None:
        """From the project's code into the import of a library, or back."""
        if self._is_in_a_library:
            self._copies = self._copy(["", *self._watched()])
            self._noticing.enter_context(cpython.before_each_import(self._notice))
        else:
            self._noticing.close()
            self.look()
        self._is_in_a_library ^= True


def _patched(module: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name, value in new.items():
        if (was := old.get(name, _ABSENT)) is value:
            continue
        if type(value) is type(was) and type(value) in _PLAIN and value == was:
            continue
        spec = cpython.namespace(value).get("__spec__") if _is_a_module(value) else None
        is_imported = getattr(spec, "name", None) == f"{module}.{name}".lstrip(".")
        is_lazy = was is _ABSENT and "__getattr__" in new  # and is now kept, as pydantic's are
        if not (is_imported or is_lazy):
            yield name


def _is_a_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


@contextmanager
def trapped(patches: Iterable[str], refuse: Callable[[str], None]) -> Iterator[None]:
    """The template's half: call `refuse(why)` from inside a library that uses one of them."""
    names: dict[str, set[str]] = {}
    for module, _, name in (patch.partition(":") for patch in patches):
        names.setdefault(module, set()).add(name)
    stand_ins = names.pop("", set())

    def notice(module: str) -> None:
        if not stand_ins.isdisjoint((module, module.partition(".")[0])):
            refuse(f"imports {module}, which the app has replaced")

    with ExitStack() as undo:
        if stand_ins:
            undo.enter_context(cpython.before_each_import(notice))
        for module, patched in names.items():
            if type(found := sys.modules.get(module)) is ModuleType:
                found.__class__ = trap = _trap(module, patched, refuse)
                undo.callback(_lift, found, trap)
        yield


def _trap(module: str, names: set[str], refuse: Callable[[str], None]) -> type[ModuleType]:
    def use(name: str) -> None:
        if name in names and is_installed(sys._getframe(2).f_code.co_filename):
            refuse(f"uses {module}.{name}, which the app has replaced")

    class Trap(ModuleType):
        """The class of a module in the template, while the app has a patch in it."""

        def __getattribute__(self, name: str) -> Any:
            use(name)
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            use(name)
            super().__setattr__(name, value)

    return Trap


def _lift(module: ModuleType, trap: type[ModuleType]) -> None:
    if type(module) is trap:  # or else a library has given it a class of its own
        module.__class__ = ModuleType
