"""Reading from its source where a loop keeps items in memory: in a batch, or in a queue.

What is there exists nowhere else, so the loop must go on until it is empty. A name is dotted, and
is as the loop's own function would write it. Calls are followed one step, within the module.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from aproc.child.worker.syntax import (
    ON_OTHERS,
    AnyLoop,
    called,
    callee_of,
    calls_in,
    coroutines_in,
    discarded_in,
    dotted,
    end_of,
    names_in,
    own_nodes,
    parts_of,
    path_to,
    uses,
    waits_in,
)

Name = tuple[str, ...]

_ADDS = ("append", "extend", "add")


def sources(first: ast.AST, body: Sequence[ast.AST], tree: ast.AST) -> tuple[Name, ...]:
    """What a loop's `first` await, or its `async for`, takes items from."""
    found = [_source(first, body)]
    for function, owner in _callees([callee_of(first)], tree):
        found += [_renamed(_source(w, function.body), owner) for w in waits_in(function.body)[:1]]
    return tuple(filter(None, found))


def _source(wait: ast.AST, body: Sequence[ast.AST]) -> Name:
    """A token is not looked at, and what is borrowed from a pool is put back."""
    name = callee_of(wait)[:-1] or dotted(getattr(wait, "iter", wait))
    endings = [each for node in own_nodes(body) for each in getattr(node, "finalbody", ())]
    is_a_pool = not {(*name, "put"), (*name, "put_nowait")}.isdisjoint(calls_in(endings))
    return () if is_a_pool or wait in discarded_in(body) else name


def batches(loop: AnyLoop, function: ast.AsyncFunctionDef, tree: ast.AST) -> dict[Name, bool]:
    """The lists that it works off now and then, each with whether it also fills that itself."""
    found: dict[Name, bool] = {}
    steps = [(function, parts_of(loop), ())]
    steps += [(f, f.body, owner) for f, owner in _callees(calls_in(parts_of(loop)), tree)]  # type: ignore[misc]
    fills = {_renamed(name, by) for _, body, by in steps for name in _filled(own_nodes(body))}
    for within, body, owner in steps:
        for name in _flushed(body) - _locals(within):
            if name[-1] in _ever_filled(tree):
                found[name := _renamed(name, owner)] = name in fills
    saved = _used_on_the_way_out(tree) if found else ()
    found = {name: is_filled for name, is_filled in found.items() if name[-1] not in saved}
    own = [n for n in _local_batches(loop, function) if n not in _used_on_the_way_out(function)]
    return {(name,): True for name in own} | found


def _local_batches(loop: AnyLoop, function: ast.AsyncFunctionDef) -> Iterator[str]:
    """Lists that it adds to, that are then worked on, and that each turn does not begin afresh."""
    own = list(own_nodes(parts_of(loop)))
    for call in own:
        name, verb = (*callee_of(call), "", "")[:2] if isinstance(call, ast.Call) else ("", "")
        if verb in _ADDS and (name,) in _locals(function):
            earlier = [
                each for each in own if isinstance(each, ast.Name) and end_of(each) < end_of(call)
            ]
            is_emptied = any(
                any((name,) in _emptied(inner) for inner in own_nodes(each.body))
                if isinstance(each, AnyLoop)
                else callee_of(each) == (name, "clear")
                for each in own_nodes(function.body)
            )
            is_kept = is_emptied and name not in names_in(earlier, ast.Store)
            if is_kept and _is_worked_on(name, call, loop, function):
                yield name


def _is_worked_on(name: str, add: ast.AST, loop: AnyLoop, function: ast.AsyncFunctionDef) -> bool:
    """Not so a history, which goes along with each item, nor a window that each turn yields."""
    item, block = names_in(getattr(add, "args", ()), ast.Load), path_to(loop, add)[:-2]
    takers = [each for each in _work(function.body) if uses(each, {name})]
    if any(not uses(each, item) or path_to(loop, each)[:-2] != block for each in takers):
        return True
    later = [each for each in _yields(function.body) if not path_to(loop, each)]
    return name in names_in(later, ast.Load) or (name,) in _flushed(parts_of(loop))


def _work(body: Sequence[ast.AST]) -> list[ast.AST]:
    return [each for each in waits_in(body) if not ON_OTHERS.search(called(each))]


def _yields(body: Sequence[ast.AST]) -> list[ast.AST]:
    return [each for each in own_nodes(body) if isinstance(each, ast.Yield)]


def _all_names(nodes: Iterable[ast.AST], role: type) -> set[Name]:
    found = (each for each in own_nodes(nodes) if isinstance(each, ast.Name | ast.Attribute))
    return {dotted(each) for each in found if isinstance(each.ctx, role)}


def _filled(nodes: Iterable[ast.AST]) -> set[Name]:
    names = (callee_of(each) for each in nodes if isinstance(each, ast.Call))
    return {name[:-1] for name in names if len(name) > 1 and name[-1] in _ADDS}


@lru_cache(maxsize=64)
def _ever_filled(tree: ast.AST) -> set[str]:
    return {name[-1] for name in _filled(ast.walk(tree))}


def _flushed(body: Sequence[ast.AST]) -> set[Name]:
    """The names that a block of this code empties, and awaits or yields, perhaps as a copy."""
    found: set[Name] = set()
    inner = (getattr(each, field, None) for each in own_nodes(body) for field in ("body", "orelse"))
    for block in (body, *(each for each in inner if isinstance(each, list))):
        if emptied := {name for each in block for name in _emptied(each)}:
            awaits = [each for each in _work(block) if isinstance(each, ast.Await)]
            given = _all_names([*awaits, *_yields(block)], ast.Load)
            for each in own_nodes(block):
                if isinstance(each, ast.Assign) and given & _all_names(each.targets, ast.Store):
                    given |= _all_names([each.value], ast.Load)
            found |= given & emptied
    return found


def _emptied(statement: ast.AST) -> Iterator[Name]:
    if isinstance(statement, ast.Expr) and called(statement) == "clear":
        yield callee_of(statement)[:-1]
    elif isinstance(statement, ast.Assign):
        sides = statement.targets[0], statement.value
        are_tuples = all(isinstance(side, ast.Tuple) for side in sides)
        for target, value in zip(*(s.elts for s in sides), strict=False) if are_tuples else [sides]:  # type: ignore[attr-defined]
            if not getattr(value, "elts", True) or not getattr(value, "args", True):
                yield dotted(target)


def _locals(function: ast.AsyncFunctionDef) -> set[Name]:
    declared = (each for each in function.body if isinstance(each, ast.Global | ast.Nonlocal))
    shared = {name for each in declared for name in each.names}
    given = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    return {(name,) for name in (names_in(function.body, ast.Store) | given) - shared}


def _callees(calls: Iterable[Name], tree: ast.AST) -> Iterator[tuple[ast.AsyncFunctionDef, Name]]:
    """The module's own functions among these, each with what its `self` stands for."""
    owners = {name[-1]: name[:-1] for name in calls if name}
    for node in coroutines_in(tree):
        if node.name in owners:
            yield node, owners[node.name]


def _renamed(name: Name, owner: Name) -> Name:
    return (*owner, *name[1:]) if name[:1] == ("self",) and owner else name


@lru_cache(maxsize=64)
def _used_on_the_way_out(tree: ast.AST) -> set[str]:
    """A `finally`, an `__aexit__` or a cancellation's handler that knows of a batch sees to it."""
    body: list[ast.AST] = [s for each in ast.walk(tree) for s in getattr(each, "finalbody", ())]
    for each in ast.walk(tree):
        if isinstance(each, ast.ExceptHandler) and each.type:
            body += _awaited_with(each.body) * ("CancelledError" in ast.unparse(each.type))
    for _ in range(2):  # as from `finally` to `close` to `flush`
        body += [s for f, _ in _callees([*calls_in(body), ("__aexit__",)], tree) for s in f.body]
    return {name[-1] for name in _all_names(body, ast.Load)}


def _awaited_with(body: Sequence[ast.AST]) -> list[ast.AST]:
    """Its awaits, and what reaches those through a `for` or a copy."""
    found = waits_in(body)
    given = names_in(found, ast.Load)
    for each in own_nodes(body):
        if isinstance(each, ast.For) and waits_in(each.body):
            found.append(each.iter)
        elif isinstance(each, ast.Assign) and given & names_in(each.targets, ast.Store):
            found.append(each.value)
    return found
