"""For `aproc check`: the loops that a worker's function reaches, and where a drain ends each.

Nothing is running, so a method is found by its name among the project's classes. The list may
therefore have a loop too many, or lack one. No drain depends on it.
"""

import ast
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from aproc._child.compat import cpython
from aproc._child.drain import shapes
from aproc._child.loading.project import Project

_WATCHES = {"stopping", "wait_stop", "consume", "serve"}  # of `ctx`


def list_loops(worker: Callable[..., Any], project: Project) -> list[str]:
    """One sentence for each loop. There are none for a worker that looks at `ctx`."""
    code = getattr(inspect.unwrap(worker), "__code__", None)
    if not code or not (start := shapes.function_of(code)):
        return ["its source cannot be read, so aproc will have to guess; use ctx.job()"]
    context = code.co_varnames[0] if code.co_argcount else None
    by_name, lines = _functions_of(project), []
    waiting, seen = deque([(start, code.co_filename, False)]), {start}
    while waiting:
        function, file, is_in_a_turn = waiting.popleft()
        in_turns = set()
        for node in shapes.walk(function.body):
            if isinstance(node, ast.While | ast.AsyncFor) and shapes.waits(node):
                is_a_step = (is_in_a_turn or node in in_turns) and shapes.can_end(node)
                lines.append(_describe(node, function, file, is_a_step))
                in_turns.update(shapes.walk(node.body))
            if _watches_the_drain(node, context):
                return []
            found = [(node, file)] if isinstance(node, ast.AsyncFunctionDef) else []
            name = getattr(node, "attr", None) or getattr(node, "id", "")
            for callee, its_file in found + by_name[name]:
                if callee not in seen:
                    seen.add(callee)
                    waiting.append((callee, its_file, is_in_a_turn or node in in_turns))
    return lines or ["no loop was found, so it is cancelled where it waits once it has no open job"]


def _watches_the_drain(node: shapes.Node, context: str | None) -> bool:
    """Whether this reads `ctx.stopping` or its like, or is `queue.consume(ctx, ...)`."""
    if isinstance(node, ast.Call) and node.args and shapes.path_of(node.args[0]) == (context,):
        return shapes.path_of(node.func)[-1:] == ("consume",)
    path = shapes.path_of(node)
    return path[-2:-1] == (context,) and path[-1] in _WATCHES


def _describe(loop: shapes.Node, function: shapes.Node, file: str, is_a_step: bool) -> str:
    shown = file.removeprefix(os.getcwd() + os.sep)
    place = f"the loop at {shown}:{loop.lineno} in {function.name}"
    if is_a_step:
        return f"{place} is a step of a turn; it runs on, unless it holds only a connection"
    awaits = (node for node in shapes.walk(shapes.turn_of(loop)) if isinstance(node, ast.Await))
    fetch = loop if isinstance(loop, ast.AsyncFor) else next(filter(shapes.is_kept, awaits), None)
    if not fetch:
        return f"{place} ends at line {loop.lineno} between two turns, or while it is idle"
    return (
        f"{place} ends at line {loop.lineno} between two turns, or at line {fetch.lineno} if idle"
    )


def _functions_of(project: Project) -> defaultdict[str, list[tuple[shapes.Node, str]]]:
    found = defaultdict(list)
    for name in filter(project.has_module, list(sys.modules)):
        for code in _codes_in(cpython.namespace(sys.modules[name]), name):
            if function := shapes.function_of(code):
                found[code.co_name].append((function, code.co_filename))
    return found


def _codes_in(names: Any, module: str, depth: int = 1) -> Iterator[CodeType]:
    for each in list(names.values()):
        if type(each) is FunctionType and each.__module__ == module:
            yield getattr(inspect.unwrap(each), "__code__", each.__code__)
        elif depth and issubclass(type(each), type) and each.__module__ == module:
            yield from _codes_in(vars(each), module, depth - 1)
