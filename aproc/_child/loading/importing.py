"""Finding the object that a target names."""

import importlib
import importlib.util
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from aproc._child.loading import sources
from aproc._child.loading.project import names_a_file
from aproc._config.values import Target, nearest
from aproc._wire.messages import MAIN_ALIAS
from aproc.errors import AprocError


def search_path(host_path: list[str] | None) -> list[str]:
    """A worker's `sys.path`: a host's if there is one, the current directory, and our own."""
    # This is the real path, since a late import must not follow a link that a deploy has repointed.
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise AprocError("its directory has been removed; put that back, or reload") from None
    return list(dict.fromkeys([*(host_path or ()), here, *sys.path]))


def set_path(host_path: list[str] | None, main: dict[str, str] | None) -> None:
    """Make the current directory importable, and a host's modules and script."""
    sys.path[:] = search_path(host_path)
    if main:
        # The alias is set too, since multiprocessing has taken it if the template has imported
        # that.
        sys.modules["__main__"] = sys.modules[MAIN_ALIAS] = _HostScript(main)


class _HostScript(types.ModuleType):
    """Stands for the host's `__main__`, which is imported only if something in it is wanted."""

    def __init__(self, origin: dict[str, str]) -> None:
        super().__init__("__main__")
        self.__origin = origin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if MAIN_ALIAS not in sys.modules or sys.modules[MAIN_ALIAS] is self:
            self.__load()
        try:
            return getattr(sys.modules[MAIN_ALIAS], name)
        except AttributeError:
            raise AttributeError(
                f"{name!r} is not defined when {self.__origin['file']} is imported;"
                " define it at the top level, outside `if __name__ == '__main__':`"
            ) from None

    def __load(self) -> None:
        file = self.__origin["file"]
        module = sys.modules[MAIN_ALIAS] = types.ModuleType(MAIN_ALIAS)
        module.__file__ = file
        module.__package__ = self.__origin["package"]
        module.__aproc_importing__ = True  # type: ignore[attr-defined]
        try:
            source = SourceFileLoader(MAIN_ALIAS, file).get_data(file)
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[MAIN_ALIAS]
            raise
        del module.__aproc_importing__


def resolve(target: str) -> Any:
    """The object that `module:attribute` or `path.py:attribute` names, or a factory makes."""
    source, attribute, call = parts = Target.of(target)
    found: Any = _import_file(source) if names_a_file(source) else import_module(source)
    for part in attribute.split("."):
        try:
            found = getattr(found, part)
        except AttributeError as error:
            if isinstance(found, _HostScript):
                raise AprocError(str(error)) from None
            names = [name for name in dir(found) if not name.startswith("_")]
            hint = nearest(part, names[:30]) if names else ""
            place = getattr(found, "__file__", None) or source
            raise AprocError(f"{place} has no attribute {part!r}{hint}") from None
    if not call:
        return found
    if not callable(found):
        raise AprocError(f"{source}:{attribute} is no factory; leave out the brackets")
    args, keywords = parts.arguments()
    return found(*args, **keywords)


def import_django_urls() -> None:
    """Import a Django site's URLs and views now.

    Django does that at the first request, which is too late to refuse a deploy.
    """
    is_a_site = "django.core.wsgi" in sys.modules or "django.core.asgi" in sys.modules
    if is_a_site and sys.modules["django.apps"].apps.ready:
        urls = getattr(sys.modules["django.conf"].settings, "ROOT_URLCONF", None)
        if isinstance(urls, str):
            importlib.import_module(urls)


def import_module(name: str) -> types.ModuleType:
    if not all(name.split(".")):
        raise AprocError(f"{name!r} is not a module's name")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise no_such_module(name) from None
        raise


def no_such_module(name: str) -> AprocError:
    return AprocError(f"no module named {name!r} in {os.getcwd()} or installed")


def locate(path: str) -> tuple[str, str, list[str]]:
    """A target's file, the folder to import it from, and the parts of its module's name."""
    file = os.path.abspath(path if os.path.isfile(path) else path.removesuffix(".py") + ".py")
    folder, name = os.path.split(file.removesuffix(".py"))
    parts = [name]
    while sources.exists(os.path.join(folder, "__init__.py")):  # so that relative imports work
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return file, os.path.realpath(folder), parts


def _import_file(path: str) -> types.ModuleType:
    file, folder, parts = locate(path)
    if not sources.exists(file) and not os.path.isfile(file):
        raise AprocError(f"no file {file}")
    name = parts[-1]
    sys.path.insert(0, folder)
    module = None if "." in name else importlib.import_module(".".join(parts))
    if module and os.path.realpath(module.__file__ or os.devnull) == os.path.realpath(file):
        return module
    # The file's name is taken, as queue.py's is, or cannot be a module's.
    name = f"_aproc_{name.replace('.', '_')}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, file)
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]
