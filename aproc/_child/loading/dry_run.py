"""Finding what is wrong with a target's module without running it.

A cron script may act as it is imported: it opens its report for writing, takes a lock, or exits if
there is nothing to do. Only a run may do that. So a deploy compiles the module and tries its
top-level `import` statements, and runs none of its other statements.
"""

import ast
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec

from aproc._child.loading import importing, sources
from aproc._child.loading.project import names_a_file
from aproc._config.values import Target
from aproc.errors import AprocError

# A module that uses one of these can define a name that its source does not show.
_DYNAMIC = {"*", "__getattr__", "globals", "locals", "vars", "setattr", "exec"}


class Script:
    """A target's module, which has been found and compiled. Raises if either fails."""

    def __init__(self, target: str) -> None:
        source, attribute, _ = Target.of(target)
        self._path, self._package = _locate(source)
        self._body: list[ast.stmt] = []
        if self._path:
            tree = ast.parse(SourceFileLoader("", self._path).get_data(self._path), self._path)
            compile(tree, self._path, "exec", dont_inherit=True)
            name = attribute.partition(".")[0]
            if _names_bound_in(tree).isdisjoint({name, *_DYNAMIC}):
                raise AprocError(f"{self._path} has no attribute {name!r}")
            self._body = tree.body

    def try_imports(self) -> str | None:
        """Raises what an import raises, unless a statement that was not run could be the cause.

        A script may call `django.setup()`, or add to `sys.path`, before an import that needs it.
        The failure of such an import proves nothing, so it is only returned, as a warning.
        """
        path, skipped = self._path or "", None
        namespace = {"__name__": "__dry_run__", "__package__": self._package}
        for statement in self._body:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                if not skipped and _could_prepare_an_import(statement):
                    skipped = statement
                continue
            try:
                exec(
                    compile(ast.Module([statement], []), path, "exec", dont_inherit=True), namespace
                )
            except (Exception, SystemExit) as error:
                if not skipped or isinstance(error, SyntaxError):
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
                return (
                    f"the import at {path}:{statement.lineno} failed ({cause[:200]}), but it may"
                    f" need line {skipped.lineno}, which only a run executes"
                )
        return None


def _locate(source: str) -> tuple[str | None, str]:
    """The module's source file and its package. No file if only an import could find one."""
    if names_a_file(source):
        file, folder, parts = importing.locate(source)
        if not sources.exists(file) and not os.path.isfile(file):
            raise AprocError(f"no file {file}")
        sys.path.insert(0, folder)
        return file, ".".join(parts[:-1])
    top, *inner = source.split(".")
    if top in sys.modules:  # a host's script, or a package that is preloaded
        spec: ModuleSpec | None = getattr(sys.modules[top], "__spec__", None)
    elif not top or not (spec := find_spec(top)):
        raise importing.no_such_module(source)
    for part in inner:  # by hand, since `find_spec` would run each package's `__init__`
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    if not spec or not isinstance(spec.loader, SourceFileLoader):
        return None, ""
    return spec.origin, source if spec.submodule_search_locations else source.rpartition(".")[0]


def _could_prepare_an_import(statement: ast.stmt) -> bool:
    """Whether it calls something, or changes an object, as `os.environ["A"] = "1"` does."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return any(
        isinstance(node, ast.Call)
        or (isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is not ast.Load)
        for node in ast.walk(statement)
    )


def _names_bound_in(tree: ast.AST) -> set[str]:
    """Rather too many than too few. Importing a package's module also binds that module's name."""
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (type(node.ctx) is ast.Store or node.id in _DYNAMIC):
            bound.add(node.id)
        for field in ("name", "asname", "module"):
            bound.update(str(getattr(node, field, "")).split("."))
    return bound
