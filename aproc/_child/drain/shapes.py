"""What the source of a function says about the place at which it is suspended.

A *turn* is one pass through a loop, from its top. Nothing here looks at a live value.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from aproc._child.compat.tasks import How, suspension

Path = tuple[str, ...]  # a variable and its attributes, as in `self.queue.get`
Node = Any  # of the syntax tree. Each has been given its `parent`.

LOOPS = (ast.While, ast.AsyncFor, ast.For)
WAITS = (ast.Await, ast.AsyncFor, ast.AsyncWith)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_NODE_OF = {How.AWAIT: ast.Await, How.NEXT: ast.AsyncFor, How.YIELD: ast.Yield}


class Level(NamedTuple):
    """What has run up to a place: in this turn of one loop, or in a function before its loop."""

    loop: Node | None
    awaited: list[Path]  # the variables that an await, or the loop itself, has set
    computed: list[Path]  # those that a plain call or a `with` has set, and that are used later
    passed: list[Path]  # the same, but whose only further use is by the await at this place
    has_unnamed_result: bool  # an await has brought a value that is in no variable
    waited_on: list[Path]  # for each wait, the object that it was on; empty if that has no name
    has_acted: bool  # it has waited, or has called something for its effect


def walk(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all below them, in the order of the source, but not nested functions."""
    return [each for node in nodes for each in _subtree(node)]


@lru_cache(maxsize=16384)
def _subtree(node: Node) -> list[Node]:
    return [node] if isinstance(node, _SCOPES) else [node, *walk(ast.iter_child_nodes(node))]


def has(nodes: Iterable[Node], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in walk(nodes))


def path_of(node: Node) -> Path:
    """Empty unless the node is a variable, or an attribute of one."""
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value)
        return (*owner, node.attr) if owner else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def paths(nodes: Iterable[Node], role: type = ast.Load) -> list[Path]:
    """Those that the nodes read, or with `ast.Store` those that they set."""
    named = (node for node in walk(nodes) if isinstance(getattr(node, "ctx", None), role))
    return [path for node in named if (path := path_of(node))]


@lru_cache(maxsize=256)
def _functions_in(filename: str) -> dict[int, Node]:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found = {}
    node: Node
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[min(each.lineno for each in (node, *node.decorator_list))] = node
    return found


def function_of(code: CodeType) -> Node | None:
    """None if its source is not there."""
    function = _functions_in(code.co_filename).get(code.co_firstlineno)
    try:
        return function if function and code.co_name[0] != "<" and _subtrees(function) else None
    except RecursionError:  # generated code may nest more deeply than we can follow
        return None


@lru_cache(maxsize=4096)
def _subtrees(function: Node) -> list[Node]:
    return walk(function.body)


def loops_of(code: CodeType) -> list[Node]:
    function = function_of(code)
    return _loops_in(function) if function else []


@lru_cache(maxsize=4096)
def _loops_in(function: Node) -> list[Node]:
    return [node for node in _subtrees(function) if isinstance(node, LOOPS)]


@lru_cache(maxsize=4096)
def place_of(code: CodeType, offset: int) -> tuple[Node | None, How]:
    """The await, yield, `async for` or `async with` at which a frame stands, and how."""
    line, column, how = suspension(code, offset)
    function, kind = function_of(code), _NODE_OF.get(how, ast.AsyncWith)
    nodes = _subtrees(function) if function else []
    candidates: list[Node] = [node for node in nodes if type(node) is kind]
    around = [node for node in candidates if node.lineno <= line <= (node.end_lineno or line)]
    exact = [node for node in around if (node.lineno, node.col_offset) == (line, column)]
    return (exact or around or [None])[-1], how


def turn_of(block: Node) -> list[Node]:
    """What each turn of a loop runs, or each call of a function."""
    return [block.test, *block.body] if isinstance(block, ast.While) else list(block.body)


def returns_to_top(loop: Node, before: int, line: int) -> bool:
    """Whether a frame that goes from the line `before` to this one is about to begin a turn."""
    if loop.lineno < loop.body[0].lineno:
        return bool(loop.lineno <= line < loop.body[0].lineno <= before <= loop.end_lineno)
    # A loop on one line comes to that line again only when it jumps back. But so does a
    # comprehension, and a `while` has by then repeated its test, which may have taken an item.
    may_have_taken = isinstance(loop, ast.While) and has([loop.test], ast.Await, ast.NamedExpr)
    is_plain = not (may_have_taken or has(loop.body, *_COMPREHENSIONS))
    return is_plain and line == loop.lineno <= before <= loop.end_lineno


def _outwards(node: Node) -> Iterator[tuple[Node, list[Node], list[Node], bool]]:
    """Each node round this one, what it runs before and after it, and whether it repeats it."""
    while not isinstance(node, _SCOPES):
        parent = node.parent
        blocks = (getattr(parent, field, None) for field in ("body", "orelse", "finalbody"))
        block = next((each for each in blocks if isinstance(each, list) and node in each), None)
        if block:
            at = block.index(node)
            heading = [getattr(parent, field, None) for field in ("test", "subject")]
            heading += getattr(parent, "items", [])
            if isinstance(parent, ast.Try) and block is not parent.body:
                heading += parent.body
            before, after = [*filter(None, heading), *block[:at]], block[at + 1 :]
        else:  # it is a part of an expression or of a heading, or it is an `except`
            parts = list(ast.iter_child_nodes(parent))
            chooses = isinstance(parent, ast.stmt | ast.IfExp) and not isinstance(parent, ast.Try)
            before = [] if chooses else parts[: parts.index(node)]
            after = parts[parts.index(node) + 1 :] if isinstance(parent, ast.If) else []
        yield parent, before, after, isinstance(parent, LOOPS) and node in turn_of(parent)
        node = parent


@lru_cache(maxsize=4096)
def levels_of(node: Node, how: How) -> list[Level]:
    """Outermost first. If the place is the top of a loop, the last is that loop, not yet begun."""
    levels: list[Level] = []
    ran: list[Node] = []
    rest: list[Node] = []
    if isinstance(node, LOOPS):
        levels.append(Level(node, [], [], [], False, [], False))
        ran, rest = [getattr(node, "iter", ast.Pass())], [node]
    elif how in (How.AWAIT, How.EXIT):
        ran = list(ast.iter_child_nodes(node))
    for parent, before, after, repeats in _outwards(node):
        ran, rest = ran + before, rest + after
        if repeats or isinstance(parent, _SCOPES):
            levels.insert(0, _level(parent if repeats else None, ran, node, rest))
            ran, rest = [getattr(parent, "iter", ast.Pass())], [parent]
    return levels


def _level(loop: Node | None, ran: list[Node], place: Node, rest: list[Node]) -> Level:
    awaited = paths([getattr(loop, "target", ast.Pass())], ast.Store)
    if isinstance(loop, ast.For):  # a counter that nothing reads is no item
        awaited = [path for path in awaited if path in paths(loop.body)]
    computed: list[Path] = []
    named: set[Node] = set()
    for node in walk(ran):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = paths(node.targets if type(node) is ast.Assign else [node.target], ast.Store)  # type: ignore[union-attr]
            if targets and has([node.value], ast.Await):
                awaited += targets
                named.update(walk([node.value]))
            elif has([node.value], ast.Call, ast.Subscript, ast.List):
                computed += targets
        elif isinstance(node, ast.Await):  # it is over, so what was passed to it has been used
            named.update(walk([node.value]))
        elif isinstance(node, ast.withitem) and node.optional_vars:
            computed += paths([node.optional_vars], ast.Store)
    awaits = [node for node in walk(ran) if isinstance(node, ast.Await)]
    later, here = set(paths(rest)), set(paths([place]))
    waited_on = [_awaited_object(node) for node in walk(ran) if isinstance(node, WAITS)]
    return Level(
        loop,
        awaited,
        [path for path in computed if path in later],
        [path for path in computed if path in here - later],
        any(is_kept(node) and node not in named for node in awaits),
        waited_on,
        bool(waited_on) or has(ran, ast.Expr),
    )


def _awaited_object(wait: Node) -> Path:
    """`room` for `await room.acquire()`."""
    is_a_call = isinstance(wait, ast.Await) and isinstance(wait.value, ast.Call)
    return path_of(wait.value.func)[:-1] if is_a_call else ()


def user_of(node: Node) -> Node:
    """What is done with the result of an await, apart from comparing it."""
    while isinstance(node.parent, ast.UnaryOp | ast.BoolOp | ast.Compare):
        node = node.parent
    return node.parent


def is_used(node: Node) -> bool:
    return not isinstance(node.parent, ast.Expr)


def is_kept(node: Node) -> bool:
    """Whether the result of an await is a value that the code goes on with."""
    return not isinstance(user_of(node), ast.Expr | ast.If | ast.While)


@lru_cache(maxsize=4096)
def is_last(node: Node) -> bool:
    """Whether nothing with an effect follows an await, in its turn or else in its function.

    To call the awaited object again has none, as when an event is cleared after the wait.
    """
    user = user_of(node)
    only_names_it = isinstance(user, ast.Assign) and isinstance(user.targets[0], ast.Name)
    if not (only_names_it or isinstance(user, ast.Expr | ast.Return | ast.If | ast.While)):
        return False  # its own statement goes on to use the result, as in `await ack(await work())`
    awaited = {path[:-1] for path in paths([node]) if len(path) > 1}
    for parent, _, after, repeats in _outwards(node):
        ends = next((at for at, each in enumerate(after) if isinstance(each, ast.Continue)), None)
        for each in walk(after[:ends]):
            called = path_of(getattr(each.value, "func", None)) if type(each) is ast.Expr else None
            if called is not None and called[:-1] not in awaited:
                return False
            if isinstance(each, (*WAITS, *LOOPS, ast.Yield)):
                return False
        if isinstance(parent, ast.AsyncWith):  # whose end may be a commit
            return False
        if repeats or ends is not None:
            break
    return True


@lru_cache(maxsize=4096)
def has_clean_up(node: Node) -> bool:
    """Whether an exception at this place would run any code of its function."""
    guards = (ast.Try, ast.TryStar, ast.With, ast.AsyncWith)
    return any(isinstance(parent, guards) for parent, *_ in _outwards(node))


@lru_cache(maxsize=4096)
def clean_up_of(node: Node) -> list[Node]:
    """The `except` and `finally` clauses round it."""
    tries = [parent for parent, *_ in _outwards(node) if isinstance(parent, ast.Try)]
    return [clause for each in tries for clause in (*each.handlers, *each.finalbody)]


@lru_cache(maxsize=4096)
def breaks_off(loop: Node) -> bool:
    inner = {
        node for each in walk(loop.body) if isinstance(each, LOOPS) for node in walk(each.body)
    }
    own = (node for node in walk(loop.body) if node not in inner)
    return has(loop.body, ast.Return) or any(isinstance(node, ast.Break) for node in own)


def can_end(loop: Node) -> bool:
    """Whether a loop can end in any other way than by an exception."""
    return not isinstance(getattr(loop, "test", None), ast.Constant) or breaks_off(loop)


@lru_cache(maxsize=4096)
def waits(loop: Node) -> bool:
    return has([loop], *WAITS)


@lru_cache(maxsize=4096)
def calls_made_always(loop: Node) -> list[Path]:
    """The functions that every turn awaits as a statement of its own, such as `asyncio.sleep`."""
    found, statements = [], list(loop.body)
    for each in statements:
        if isinstance(each, ast.Try | ast.With):
            statements += [*each.body, *getattr(each, "finalbody", ())]
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Await):
            found.append(path_of(getattr(each.value.value, "func", None)))
    return found
