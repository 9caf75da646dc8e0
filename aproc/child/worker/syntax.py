"""Small questions about a syntax tree: what is awaited, called and named, and in what order."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

FOR_EVER = re.compile("forever|^serve|polling|^listen|^idle$|future$", re.IGNORECASE)
ON_OTHERS = re.compile("^(run|start|consume|wait|gather|join)", re.IGNORECASE)  # it waits on them

AnyLoop = ast.While | ast.AsyncFor | ast.For
Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and all within them, apart from what nested functions hold."""
    for node in nodes:
        yield node
        if not isinstance(node, Scope):
            yield from own_nodes(ast.iter_child_nodes(node))


def end_of(node: ast.AST) -> tuple[int, int]:
    """Of an await, or of the head of a statement. Awaits run in this order."""
    last = getattr(node, "iter", None) or getattr(node, "context_expr", None) or node
    if isinstance(node, ast.While):
        return node.lineno, node.col_offset
    return getattr(last, "end_lineno", 0) or 0, getattr(last, "end_col_offset", 0) or 0


def waits_in(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    found: list[ast.AST] = []
    for node in own_nodes(nodes):
        found += node.items if isinstance(node, ast.AsyncWith) else ()
        found += [node] * isinstance(node, ast.Await | ast.AsyncFor)
    return sorted(found, key=end_of)


def path_to(node: ast.AST, goal: ast.AST) -> list[ast.AST]:
    if node is goal:
        return [node]
    for child in ast.iter_child_nodes(node):
        if path := path_to(child, goal):
            return [node, *path]
    return []


def operand_of(node: ast.AST) -> ast.AST:
    for field in ("context_expr", "iter", "test", "value"):
        if found := getattr(node, field, None):
            return found  # type: ignore[no-any-return]
    return node


def dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return *(dotted(node.value) or ("",)), node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def callee_of(node: ast.AST) -> tuple[str, ...]:
    call = operand_of(node)
    if isinstance(node, ast.withitem) and isinstance(call, ast.Await):
        call = call.value
    if not isinstance(call, ast.Call):
        return ()
    name = dotted(call.func)
    is_wrapper = name[-1:] == ("wait_for",) and call.args and isinstance(call.args[0], ast.Call)
    return dotted(call.args[0].func) if is_wrapper else name  # type: ignore[attr-defined]


def calls_in(nodes: Iterable[ast.AST]) -> list[tuple[str, ...]]:
    return [callee_of(each) for each in own_nodes(nodes) if isinstance(each, ast.Call)]


def called(node: ast.AST) -> str:
    return "".join(callee_of(node)[-1:])


def uses(node: ast.AST, names: set[str]) -> bool:
    """Whether one of these names is passed in the call, as an item would be."""
    for call in own_nodes([operand_of(node)]):
        for given in [*call.args, *call.keywords] if isinstance(call, ast.Call) else ():
            if not isinstance(given, ast.Call) and names & names_in([given], ast.Load):
                return True
    return False


def names_in(nodes: Iterable[ast.AST], role: type) -> set[str]:
    own = own_nodes(nodes)
    return {node.id for node in own if isinstance(node, ast.Name) and isinstance(node.ctx, role)}


def parts_of(level: ast.AST) -> list[ast.AST]:
    """What runs in each turn of a loop, or each call of a function."""
    head = [getattr(level, field) for field in ("test", "target") if hasattr(level, field)]
    return [*head, *level.body]  # type: ignore[attr-defined]


def discarded_in(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    """The awaits whose result is not used, and so is no item."""
    return {node.value for node in own_nodes(nodes) if isinstance(node, ast.Expr)}


@lru_cache(maxsize=64)
def coroutines_in(tree: ast.AST) -> list[ast.AsyncFunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.AsyncFunctionDef)]
