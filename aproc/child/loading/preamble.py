"""Trying a cron job's module without doing any of the job.

A script often acts as it is imported: it opens its report for writing, takes a lock, or exits if
there is nothing to do. Under cron that happens only in a run. So a scout runs the module as far as
its last import, and from there only until the first statement that calls something.
"""

import ast
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn

from aproc._config.values import Target
from aproc.child.loading import importing
from aproc.child.loading.project import names_a_file
from aproc.errors import AprocError

_CHANGES_NOTHING = re.compile(r"(.*\.)?(get_?[lL]ogger|getenv|environ\.get|Path|int|float|str)")
_END = "__aproc_enough__"


class _Enough(BaseException):
    """Ends the import, through any package that was in the middle of asking for the module."""


def run_only_that(target: str, load: Callable[[], object]) -> bool:
    """In a scout, which does not live on. False if that is the whole module."""
    source, attribute, _ = Target.of(target)
    file = os.path.realpath(importing.locate(source)[0]) if names_a_file(source) else None
    get_code = SourceFileLoader.get_code

    def shortened(loader: Any, name: str) -> CodeType | None:
        whole = get_code(loader, name)
        if (os.path.realpath(loader.path) != file) if file else (name != source):
            return whole
        tree = ast.parse(loader.get_data(loader.path))
        if (length := _length(tree.body)) == len(tree.body):
            return whole
        if not _may_define(tree, wanted := attribute.partition(".")[0]):
            raise AprocError(f"{loader.path} has no attribute {wanted!r}")
        module = sys.modules[name]
        setattr(module, _END, lambda: _end(module))
        tree.body[length:] = ast.parse(f"{_END}()").body
        return compile(tree, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = shortened  # type: ignore[assignment,method-assign]
    try:
        load()
    except _Enough as enough:
        (module,) = enough.args
        sys.modules[module.__name__] = module  # so that it is pinned, wherever it is
        return True
    return False


def _end(module: ModuleType) -> NoReturn:
    raise _Enough(module)


def _length(body: list[ast.stmt]) -> int:
    imports = [at for at, each in enumerate(body) if isinstance(each, ast.Import | ast.ImportFrom)]
    rest = range(max(imports, default=-1) + 1, len(body))
    return next((at for at in rest if _may_act(body[at])), len(body))


def _may_act(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
            return False
        case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
            return any(map(_may_act, node.orelse))
        case ast.Raise():  # any other error is what a scout is there to find
            return "SystemExit" in ast.unparse(node)
        case ast.Call(func=func) if not _CHANGES_NOTHING.fullmatch(ast.unparse(func)):
            return True
    return any(map(_may_act, ast.iter_child_nodes(node)))


def _may_define(tree: ast.AST, name: str) -> bool:
    """In doubt it does: by a `*`, a `__getattr__` or `globals()`."""
    fields = ("id", "name", "asname")
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in fields}
    return not names.isdisjoint((name, "*", "__getattr__", "globals"))
