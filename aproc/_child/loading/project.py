"""Which code is the project's own, and which is a library.

The project is whatever is outside the standard library and the installed packages, and also the
top-level package of each target, wherever that is, with any that were installed along with it.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from urllib.parse import unquote

import aproc
from aproc._config.settings import GroupSettings
from aproc._config.values import Target

_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(aproc.__file__) + os.sep


def is_installed(path: str) -> bool:
    path += os.sep
    return "/site-packages/" in path or "/dist-packages/" in path


def is_library(path: str) -> bool:
    """By where a file or a folder is."""
    return is_installed(path) or (path + os.sep).startswith((_STANDARD, _OURS))


def is_third_party(module: str) -> bool:
    top = module.partition(".")[0]
    return (
        top not in sys.stdlib_module_names and top != "aproc" and not top.startswith("_sysconfig")
    )


def names_a_file(source: str) -> bool:
    """For the part of a target before its colon."""
    return source.endswith(".py") or os.sep in source


def _metadata(folder: str, file: str) -> Iterator[str]:
    """The text of this file in each distribution that is installed in a folder."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info"):
                with suppress(OSError), open(f"{folder}/{name}/{file}", errors="replace") as text:
                    yield text.read()


def _installed_with(package: str) -> set[str]:
    """The top-level names of the wheel that brought it, such as a Django project's apps."""
    found: set[str] = set()
    for folder in filter(is_installed, sys.path):
        if any(os.path.exists(f"{folder}/{package}{ending}") for ending in ("", ".py")):
            for record in (f"\n{text}" for text in _metadata(folder, "RECORD")):
                if f"\n{package}/" in record or f"\n{package}.py," in record:
                    found.update(re.findall(r"\n(\w+)(?:/|\.py,)", record))
    return found - {"__pycache__"}


def editable_folders(path: list[str]) -> Iterator[str]:
    """The source trees of `pip install -e`, which may be found by a hook and not on the path."""
    for folder in filter(is_installed, path):
        for text in _metadata(folder, "direct_url.json"):  # as PEP 610 defines it
            with suppress(ValueError, LookupError, TypeError):
                origin = json.loads(text)
                if origin["dir_info"]["editable"]:
                    yield os.path.normpath(unquote(origin["url"].removeprefix("file://")))


class Project:
    """The project of one group."""

    def __init__(self, settings: GroupSettings) -> None:
        self.targets = [Target.of(target).source for target in settings.targets]
        tops = (source.partition(".")[0] for source in self.targets if not names_a_file(source))
        self.packages = set(filter(is_third_party, tops))
        self.packages.update(*map(_installed_with, self.packages))

    def owns(self, spec: ModuleSpec) -> bool:
        if spec.name.partition(".")[0] in self.packages:
            return True
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        return not all(is_library(place or "") for place in places)

    def has_module(self, name: str) -> bool:
        return self.has_frame(getattr(sys.modules.get(name), "__file__", None) or "<>", name)

    def has_frame(self, filename: str, module: str) -> bool:
        """Whether code from this file, running in this module, is the project's."""
        if filename.startswith("<") or filename.endswith((".pyx", ".pxi")):  # those are relative
            return False
        return not is_library(filename) or module.partition(".")[0] in self.packages
