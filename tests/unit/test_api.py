"""What an editor shows of aproc: its names, their types and their docstrings."""

import ast
import asyncio
import functools
import inspect
import re
import tomllib

import pytest
from lab import ROOT

import aproc
from aproc import _extras
from aproc._config.keywords import GroupKeywords
from aproc._config.settings import GroupSettings
from aproc._functions import is_async
from aproc._wire.kinds import KINDS
from aproc.testing import run_worker

PUBLIC = [getattr(aproc, name) for name in aproc.__all__]
PUBLIC += [getattr(aproc.redis, name) for name in aproc.redis.__all__] + [run_worker]


def test_the_keywords_are_the_settings():
    assert GroupKeywords.__annotations__.keys() == GroupSettings.fields.keys()


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_all_that_is_public_has_a_docstring(thing):
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")
    for owner in getattr(thing, "__mro__", ()):
        for name, member in vars(owner).items() if "aproc" in owner.__module__ else ():
            if not name.startswith("_") and isinstance(
                member, property | functools.cached_property | type(is_async)
            ):
                assert inspect.getdoc(getattr(thing, name)), name


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    bare, names = [], []
    for path in ROOT.glob("aproc/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                bare += [f"{path.name}: {node.name}"] * (not ast.get_docstring(node))
                # Messages are named for the wire, and are always used through their module.
                names += [node.name] * (path.parent.name != "_wire" and path.name != "life.py")
    assert not bare
    assert not {name for name in names if names.count(name) > 1}


def test_each_kind_has_its_runner():
    for kind in KINDS.values():
        assert (ROOT / f"aproc/_child/runners/{kind.runner}.py").exists()


async def test_the_context_has_only_its_documented_names():
    manual = (ROOT / "docs/workers.md").read_text()
    async with run_worker(lambda ctx: asyncio.sleep(0)) as ctx:
        for name in (name for name in dir(ctx) if not name.startswith("__")):
            assert name == "_internals" or re.search(rf"^\| .*[` ]{name}[`(]", manual, re.M), name


def test_the_oldest_versions_that_are_checked_are_those_that_are_declared():
    extras = str(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"])
    for library, version in _extras.OLDEST.items():
        below = f",<{_extras.BELOW[library]}" if library in _extras.BELOW else ""
        assert re.search(rf"'{library}(\[\w+\])?>={version}{below}'", extras)


def test_async_is_seen_through_any_wrapper():
    async def work(self=None):
        pass

    class Handler:
        __call__ = work

    wrapped = functools.wraps(work)(lambda: work())
    assert all(map(is_async, [work, Handler(), wrapped, functools.partial(wrapped)]))
    assert not any(map(is_async, [print, Handler, lambda: None]))
