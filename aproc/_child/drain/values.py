"""What the variables of a suspended frame hold. Looking runs none of the user's code."""

import ast
import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, timedelta
from functools import lru_cache, reduce
from types import CodeType, CoroutineType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from aproc._child.compat import cpython
from aproc._child.drain import shapes
from aproc._child.drain.shapes import Node, Path

Scope = tuple[Mapping[str, Any], ...]  # where a variable is looked for, in order
IsOwn = Callable[[CodeType, dict[str, Any]], bool]  # of a function's code and its globals

CONTAINERS = (list, tuple, dict, set, deque)
_DEPTH = 3  # of the calls that are followed into the project's other functions
_ABSENT = object()


def scope_of(frame: FrameType) -> Scope:
    return frame.f_locals, frame.f_globals


def resolve(scope: Scope, path: Path) -> Any:
    """None if it has no value. A property is given as itself, and is not called."""
    for names in scope:
        if path and path[0] in names:
            return reduce(attribute, path[1:], names[path[0]])
    return None


def value_of(scope: Scope, node: Node) -> Any:
    """Like `resolve`, for an expression that may also index a list or a dict."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Attribute):
        return attribute(value_of(scope, node.value), node.attr)
    if not isinstance(node, ast.Subscript):
        return resolve(scope, shapes.path_of(node))
    container, key = value_of(scope, node.value), value_of(scope, node.slice)
    # The hash of any other key could be the user's code.
    if is_a(container, dict) and type(key) in (str, int, bytes):
        return dict.get(container, key)
    is_an_index = type(container) in (list, tuple) and type(key) is int
    return container[key] if is_an_index and 0 <= key < len(container) else None


def attribute(owner: object, name: str) -> Any:
    found = cpython.namespace(owner).get(name, _ABSENT)
    if found is not _ABSENT:
        return found
    found = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
    if type(found) is not FunctionType and type(found) is not MemberDescriptorType:
        return found
    try:
        return found.__get__(owner)
    except AttributeError:  # a slot that is not set
        return None


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so evaluate it."""
    return issubclass(type(value), kinds)


def is_empty(value: Any) -> bool:
    """Whether it is what a poll brings when there is no item, or is work that has not begun."""
    if type(value) in (tuple, list):
        return all(map(is_empty, value))
    if is_a(value, CONTAINERS):
        return not value
    if is_a(value, asyncio.Future):
        return not value.done()
    return value is None or type(value) in (bool, CoroutineType)


def is_a_resource(value: object) -> bool:
    """Whether it is something to await on, such as a connection, rather than plain data."""
    return _can_be_awaited_on(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _can_be_awaited_on(kind: type) -> bool:
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return any(
        name in ("__aiter__", "__aenter__")
        or (type(member) is FunctionType and inspect.iscoroutinefunction(member))
        for name, member in members
    )


def is_data(value: object) -> bool:
    """Whether the result of a plain call may be an item: it is no resource, and no time."""
    return not (is_empty(value) or is_a_resource(value) or is_a(value, (float, date, timedelta)))


def arguments(frame: FrameType) -> list[object]:
    """What a task was given to work on."""
    code, given = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    return [value for name in code.co_varnames[:count] if not is_empty(value := given.get(name))]


def reach(
    nodes: list[Node], scope: Scope, is_own: IsOwn, depth: int = _DEPTH
) -> Iterator[tuple[Node, Scope]]:
    """Each await and call in these nodes, then each function of the project's that they call.

    A function is given as its own node, followed by its awaits and calls.
    """
    for node in _awaits_and_calls(*nodes):
        yield node, scope
        callee: Any = resolve(scope, shapes.path_of(node.func)) if type(node) is ast.Call else None
        if not depth or type(callee) not in (FunctionType, MethodType):
            continue
        given = [callee.__self__] if type(callee) is MethodType else []
        function = callee.__func__ if given else callee
        while type(inner := cpython.namespace(function).get("__wrapped__")) is FunctionType:
            function = inner
        if type(function) is not FunctionType or not is_own(
            function.__code__, function.__globals__
        ):
            continue
        if definition := shapes.function_of(code := function.__code__):
            given += [resolve(scope, shapes.path_of(each)) for each in node.args]
            variables = dict.fromkeys(code.co_varnames)
            variables.update(zip(code.co_varnames[: code.co_argcount], given, strict=False))
            # A closure's variables are usually its caller's too.
            inner_scope = variables, function.__globals__, *scope
            yield definition, inner_scope
            yield from reach(definition.body, inner_scope, is_own, depth - 1)


@lru_cache(maxsize=4096)
def _awaits_and_calls(*nodes: Node) -> list[Node]:
    return [node for node in shapes.walk(nodes) if isinstance(node, ast.Await | ast.Call)]
