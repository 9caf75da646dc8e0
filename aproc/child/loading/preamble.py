"""Trying a cron job's module without doing any of the job.

A script may act as it is imported: it opens its report for writing, takes a lock, or exits if there
is nothing to do. Under cron that happens only in a run. So a scout stops at the first statement
whose source shows such an act, unless an import follows it. An exit for want of a library or a
variable is none: every run would take it.
"""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn

from aproc._config.values import Target
from aproc.child.loading import importing
from aproc.child.loading.project import names_a_file
from aproc.child.worker.syntax import names_in
from aproc.errors import AprocError

_ACTS = re.compile(
    "_?exit|quit|SystemExit|flock|lockf|acquire|.*Writer|write_(text|bytes)|to_(csv|excel|sql)"
    "|doRollover|unlink|rmtree|truncate|(os|shutil)[.](remove|rename|replace|move|system)"
    "|asyncio[.]run"
)
_EMPTIES = re.compile(r"[wx][bt+]*([:|]\w*)?")  # a file's mode
_OPENS = re.compile("open|File")
_SETTING = re.compile(r"os[.](getenv|environ)\b")
_WANT = re.compile(r"^not |(is|==|(?<!not) in) [(\[]?(None|'')|not in os[.]environ|^sys[.]")
_DYNAMIC = ("*", "__getattr__", "globals", "locals", "vars", "setattr", "exec")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_END = "__aproc_enough__"


class _Enough(BaseException):
    """Ends the import, through any package that was in the middle of asking for the module."""


def run_short_of_acts(target: str, load: Callable[[], object]) -> bool:
    """In a scout, which does not live on. False if the whole module was run."""
    source, attribute, _ = Target.of(target)
    file = os.path.realpath(importing.locate(source)[0]) if names_a_file(source) else None
    get_code = SourceFileLoader.get_code

    def shortened(loader: Any, name: str) -> CodeType | None:
        whole = get_code(loader, name)
        if (os.path.realpath(loader.path) != file) if file else (name != source):
            return whole
        tree = ast.parse(loader.get_data(loader.path))
        if (length := _length(tree.body, attribute)) == len(tree.body):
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


def _length(body: list[ast.stmt], job: str) -> int:
    functions = {each.name: each for each in body if isinstance(each, _Function)}
    imports = [at for at, each in enumerate(body) if _bears_on_imports(each)]
    for at in range(max(imports, default=-1) + 1, len(body)):
        if _claims_a_folder(body[at]) or _acts(_short_of_a_complaint(body, at), job, functions):
            return at
    return len(body)


def _claims_a_folder(statement: ast.stmt) -> bool:
    """With nothing round it, it fails if the folder is there. So that serves as a lock."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="mkdir" | "makedirs"), keywords=keywords)):
            return all(each.arg != "exist_ok" for each in keywords)
    return False


def _short_of_a_complaint(body: list[ast.stmt], at: int) -> ast.AST:
    """The statement, without the exit by which it says that the job is not set up."""
    match body[at]:
        case ast.Try() as attempt if all(map(_bears_on_imports, attempt.body)):
            return ast.Module([*attempt.orelse, *attempt.finalbody], [])
        case ast.If(test=test, body=[*first, last], orelse=[]) if _is_a_failure(last):
            known = {"os", "sys"}
            for each in body[:at]:
                if isinstance(each, ast.Assign) and _SETTING.match(ast.unparse(each.value)):
                    known.update(map(ast.unparse, each.targets))
            calls = (ast.unparse(each) for each in ast.walk(test) if isinstance(each, ast.Call))
            is_fixed = known >= names_in([test], ast.Load) and all(map(_SETTING.match, calls))
            if is_fixed and _WANT.search(ast.unparse(test)):
                return ast.Module(first, [])
    return body[at]


def _is_a_failure(statement: ast.stmt) -> bool:
    return bool(
        re.match(r"(sys[.]exit|exit|raise SystemExit)\((f?['\"]|[1-9])", ast.unparse(statement))
    )


def _bears_on_imports(statement: ast.stmt) -> bool:
    """A folder that it adds must be pinned."""
    is_on_the_path = isinstance(statement, ast.Expr) and "sys.path." in ast.unparse(statement)
    return is_on_the_path or isinstance(statement, ast.Import | ast.ImportFrom)


def _acts(node: ast.AST, job: str, functions: dict[str, Any]) -> bool:
    """It follows each of the module's `functions` once, and takes that out."""
    parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            return False
        case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
            parts = node.orelse
        case ast.Raise(exc=ast.Name(id="SystemExit")) | ast.Attribute(attr="O_EXCL"):
            return True
        case ast.Call():
            name = ast.unparse(node.func)
            modes = [each.value for each in node.keywords if "mode" in (each.arg or "")]
            modes += node.args * bool(_OPENS.search(name))
            if name == job or any(map(_ACTS.fullmatch, (name, name.rpartition(".")[2]))):
                return True
            if any(_EMPTIES.fullmatch(str(getattr(each, "value", ""))) for each in modes):
                return True
            parts = [*parts, *getattr(functions.pop(name, None), "body", ())]
    return any(_acts(part, job, functions) for part in parts)


def _may_define(tree: ast.AST, name: str) -> bool:
    """In doubt it does. Importing a package's module also gives the package that name."""
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (type(node.ctx) is ast.Store or node.id in _DYNAMIC):
            bound.add(node.id)
        for field in ("name", "asname", "module"):
            bound.update(str(getattr(node, field, "")).split("."))
    return not bound.isdisjoint((name, *_DYNAMIC))
