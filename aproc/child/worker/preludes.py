"""Reading from its source which awaits only make ready for items: connecting, and a handshake."""

import ast
import re

from aproc.child.worker.syntax import (
    AnyLoop,
    called,
    callee_of,
    discarded_in,
    dotted,
    names_in,
    operand_of,
    own_nodes,
    parts_of,
    waits_in,
)

# A call with one of these in its name makes ready for items, and brings none.
_SET_UP = re.compile(
    "connect|open|acquire|transaction|begin|session|channel|subscribe|declare|create_(pool|engine)"
    "|pubsub|login|bind|qos|iterator|listen|cursor|timeout|client|consumer|pool|^start$|^ping$",
    re.IGNORECASE,
)
TAKES = re.compile("^get(_nowait)?$|^b?lmove$|pop|next|take|rec[ev]|read|fetch|poll|reserve|claim")
_SAYS = ("send", "write", "emit", "publish", "auth")
_CONNECTS = re.compile("connect(ions?)?$|^(re)?connect_(forever|with|or|retry|loop)")


def is_set_up(node: ast.AST) -> bool:
    if isinstance(node, ast.withitem) and not node.optional_vars:  # a lock, or a time limit
        return True
    name = "" if isinstance(node, ast.AsyncFor) else called(node)
    return bool(_SET_UP.search(name)) and not TAKES.search(name)


def only_tries_again(loop: ast.AsyncFor, goal: ast.AST) -> bool:
    """Whether it gives its body no item, but a connection as websockets' does, or an attempt.

    What tenacity's attempt passes to a call may be an item from before the loop.
    """
    if not called(loop).endswith("Retrying"):
        return bool(_CONNECTS.search(called(loop)))
    call = operand_of(goal)
    is_bare = isinstance(call, ast.Call) and not (call.args or call.keywords)
    return isinstance(goal, AnyLoop) or is_set_up(goal) or is_bare


def handshake(level: ast.AST, reader: ast.AST, before: list[ast.AST]) -> list[ast.AST]:
    """Of the awaits `before` a loop over a connection, those that only subscribe or log in."""
    if not (source := _source(reader)):
        return []
    discarded = discarded_in(parts_of(level))
    on_it = [w for w in before if (owner := callee_of(w)[:-1]) and source[: len(owner)] == owner]
    if not any(source[: len(name)] == name for name in _connections(level)):
        says = _SAYS + ("execute",) * bool(called(reader))  # or else it is a cursor
        return [each for each in on_it if each in discarded and called(each).startswith(says)]
    greetings = [each for each in before if each in discarded and not TAKES.search(called(each))]
    return greetings + [each for each in on_it if each not in _still_needed(level, reader)]


def _still_needed(level: ast.AST, reader: ast.AST) -> set[ast.AST]:
    """The awaits whose result is used in a loop or after it, and so may be an item."""
    nodes = list(own_nodes(parts_of(level)))
    later = [node for node in nodes if getattr(node, "lineno", 0) >= getattr(reader, "lineno", 0)]
    used = names_in(later, ast.Load)
    bindings = [node for node in nodes if isinstance(node, ast.Assign | ast.NamedExpr)]
    return set(own_nodes(node for node in bindings if used & names_in([node], ast.Store)))


def _source(reader: ast.AST) -> tuple[str, ...]:
    """What a loop reads. Nothing if it passes an argument, which may name an item's download."""
    if isinstance(reader, ast.While):
        first = waits_in(parts_of(reader))[:1]
        return callee_of(first[0])[:-1] if first and TAKES.search(called(first[0])) else ()
    if not isinstance(reader, ast.AsyncFor) or getattr(reader.iter, "args", None):
        return ()
    return callee_of(reader)[:-1] or dotted(reader.iter)


def _connections(level: ast.AST) -> set[tuple[str, ...]]:
    """Those that each turn, or each call, opens. A cursor's rows are a part of some turn."""
    bound: list[ast.AST] = [level.target] if isinstance(level, ast.AsyncFor) else []
    for node in own_nodes(parts_of(level)):
        if isinstance(node, ast.withitem) and is_set_up(node) and called(node) != "cursor":
            bound.append(node.optional_vars or node.context_expr)
        elif isinstance(node, ast.Assign) and isinstance(wait := node.value, ast.Await):
            bound += node.targets if is_set_up(wait) and called(wait) != "cursor" else []
    return set(filter(None, map(dotted, bound))) | {(each,) for each in names_in(bound, ast.Store)}
