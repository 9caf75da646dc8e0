"""Where a loop gets its work: what it fetches from, and the containers that it empties.

The method names here are those of Python's own containers and futures.
"""

import ast
import asyncio
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import FrameType
from typing import Any

from aproc._child.drain import adapters, shapes, values
from aproc._child.drain.shapes import Node, Path
from aproc._child.drain.values import IsOwn, Scope, resolve

_TAKES_ONE = ("pop", "popleft", "popitem", "get_nowait")
_PUTS = ("put", "put_nowait")


class WorkSources:
    """The sources of work of one loop in one frame. Each answer holds only when it is asked."""

    def __init__(self, frame: FrameType, loop: Node, is_own: IsOwn) -> None:
        self._loop, self._is_own = loop, is_own
        self._scope = values.scope_of(frame)
        self._reached = list(values.reach(shapes.turn_of(loop), self._scope, is_own))

    @cached_property
    def sources(self) -> list[object] | None:
        """The objects on which a turn makes its first await that brings a value, if any does."""
        if isinstance(self._loop, ast.AsyncFor):
            fetches = [(self._loop.iter, self._scope)]
        elif not (fetches := _fetches(self._reached)):
            return None
        # A helper may first borrow a connection, so its last such await is the one that counts.
        inner = _fetches(list(values.reach([fetches[0][0]], fetches[0][1], self._is_own)))
        fetch, scope = inner[-1] if inner else fetches[0]
        whole = shapes.path_of(fetch)
        if type(resolve(scope, whole)) is property:
            whole = whole[:-1]
        calls = (node for node in shapes.walk([fetch]) if isinstance(node, ast.Call))
        methods = (call.func for call in calls if isinstance(call.func, ast.Attribute))
        found = [resolve(scope, whole), *(values.value_of(scope, each.value) for each in methods)]
        return [each for each in found if each is not None]

    @cached_property
    def queues(self) -> list[object]:
        """Those of its sources that other tasks of this process fill."""
        return [each for each in self.sources or () if adapters.queue_length(each) is not None]

    @property
    def queued(self) -> int:
        return sum(adapters.queue_length(each) or 0 for each in self.queues)

    def _calls(self, *methods: str) -> Iterator[tuple[Path, Scope]]:
        for node, scope in self._reached:
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in methods:
                yield shapes.path_of(node.func)[:-1], scope

    @property
    def fills_its_own_queue(self) -> bool:
        """Whether it puts into the queue that it reads, as a crawler does.

        That may never run dry.
        """
        filled = [resolve(scope, path) for path, scope in self._calls(*_PUTS)]
        return any(queue is each for queue in self.queues for each in filled)

    @property
    def hands_on_replies(self) -> bool:
        """Whether it completes futures, for which other tasks may be waiting."""
        return any(self._calls("set_result"))

    def _always_awaits(self, *functions: object) -> bool:
        called = (resolve(self._scope, path) for path in shapes.calls_made_always(self._loop))
        return any(each is function for each in called for function in functions)

    @property
    def is_periodic(self) -> bool:
        """Whether every turn sleeps."""
        return self._always_awaits(*adapters.sleeps())

    @property
    def only_ticks(self) -> bool:
        """Whether it runs by the clock, and fetches nothing."""
        return self.sources is None and (self.is_periodic or self._always_awaits(asyncio.wait_for))

    @cached_property
    def _batches(self) -> list[tuple[Path, Scope]]:
        blocks = [(self._loop, self._scope)]
        blocks += [each for each in self._reached if not isinstance(each[0], ast.Await | ast.Call)]
        return [(path, scope) for block, scope in blocks for path in _emptied_whole(block)]

    @cached_property
    def _item_containers(self) -> list[tuple[Path, Scope]]:
        blocks = [(self._loop, self._scope)]
        blocks += [each for each in self._reached if not isinstance(each[0], ast.Await | ast.Call)]
        return [(path, scope) for block, scope in blocks for path in _emptied_piecemeal(block)]

    @property
    def empties_something(self) -> bool:
        found = (resolve(scope, path) for path, scope in self._batches + self._item_containers)
        return any(values.is_a(each, (*values.CONTAINERS, asyncio.Queue)) for each in found)

    @property
    def has_a_batch(self) -> bool:
        """Whether a container that some turn would pass on and clear has anything in it."""
        return self._has_any_in(self._batches)

    @property
    def has_single_items(self) -> bool:
        """Whether a container that it takes single items from has any.

        That may also be only a cache.
        """
        return self._has_any_in(self._item_containers)

    def _has_any_in(self, places: list[tuple[Path, Scope]]) -> bool:
        if not places:
            return False
        full = {id(each) for path, scope in places if _is_filled(each := resolve(scope, path))}
        if not full:
            return False
        # What the loop's own clean-up uses is left to that.
        clean_up = shapes.clean_up_of(self._loop)
        used = [(path, self._scope) for path in shapes.paths(clean_up)]
        for node, scope in values.reach(clean_up, self._scope, self._is_own):
            used += [(path, scope) for path in shapes.paths(getattr(node, "body", [node]))]
        return not full <= {id(resolve(scope, path)) for path, scope in used}

    def carries(self, for_certain: bool) -> bool:
        """Whether the last turn has fetched something for the next one."""
        carried = _carried(self._loop, for_certain)
        return any(not values.is_empty(resolve(self._scope, path)) for path in carried)


def _is_filled(value: Any) -> bool:
    if values.is_a(value, values.CONTAINERS):
        return not values.is_empty(value)
    return bool(adapters.queue_length(value))


def _fetches(reached: list[tuple[Node, Scope]]) -> list[tuple[Node, Scope]]:
    awaits = (each for each in reached if isinstance(each[0], ast.Await))
    return [(node.value, scope) for node, scope in awaits if shapes.is_kept(node)]


def _assignments(block: Node) -> Iterator[tuple[Node, Path, Node, bool]]:
    """Each statement, variable and value, and whether the block has read that variable before."""
    read = set(shapes.paths([block.iter] if isinstance(block, ast.For) else []))
    fresh = set(shapes.paths([getattr(block, "target", ast.Pass())], ast.Store))
    for node in shapes.walk(shapes.turn_of(block)):
        if isinstance(node, ast.Assign):
            targets = getattr(node.targets[0], "elts", node.targets)
            is_pairwise = isinstance(node.value, ast.Tuple | ast.List) and len(targets) > 1
            assigned = node.value.elts if is_pairwise else [node.value] * len(targets)  # type: ignore[attr-defined]
            read.update(shapes.paths(assigned))
            for path, value in zip(map(shapes.path_of, targets), assigned, strict=False):
                if path not in read:
                    fresh.add(path)
                yield node, path, value, path not in fresh
        elif isinstance(getattr(node, "ctx", None), ast.Load):
            read.add(shapes.path_of(node))


def _lasts(block: Node, path: Path) -> bool:
    """Whether a container is from before this turn or call, and not one that it has just made."""
    made = {each for _, each, _, is_old in _assignments(block) if not is_old}
    made.update(shapes.paths([getattr(block, "target", ast.Pass())], ast.Store))
    return bool(path) and made.isdisjoint((path, path[:1]))


@lru_cache(maxsize=4096)
def _emptied_whole(block: Node) -> list[Path]:
    found = []
    for node, path, value, _ in _assignments(block):
        if ast.unparse(value) in ("[]", "{}", "list()", "dict()", "set()", "deque()"):
            found.append((node, path))
    for node in shapes.walk(block.body):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "clear":
            found.append((node, shapes.path_of(node.func)[:-1]))
        elif _is_deleted(node) and isinstance(node.slice, ast.Slice):
            found.append((node, shapes.path_of(node.value)))
    return [path for node, path in found if _lasts(block, path) and _is_passed_on(node, path)]


def _is_passed_on(emptying: Node, path: Path) -> bool:
    """A batch is used where it is emptied. A history that is only reset now and then is not."""
    branch = emptying
    while not isinstance(branch.parent, (ast.If, ast.ExceptHandler, *shapes.LOOPS)):
        if isinstance(branch := branch.parent, ast.FunctionDef | ast.AsyncFunctionDef):
            return True
    parent: Node = branch.parent
    beside = parent.orelse if branch in getattr(parent, "orelse", ()) else parent.body
    uses = shapes.paths(beside).count(path) - isinstance(emptying, ast.Call | ast.Subscript)
    return uses > 0 or shapes.has(beside, ast.Await, ast.Yield)


def _is_deleted(node: Node) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Del)


@lru_cache(maxsize=4096)
def _emptied_piecemeal(block: Node) -> list[Path]:
    found = []
    for node in shapes.walk(shapes.turn_of(block)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _TAKES_ONE:
            if shapes.is_used(node):
                found.append(shapes.path_of(node.func)[:-1])
        elif _is_deleted(node):
            found.append(shapes.path_of(node.value))
    return [path for path in found if _lasts(block, path)]


@lru_cache(maxsize=4096)
def _carried(loop: Node, for_certain: bool) -> list[Path]:
    """The variables that a turn reads, and then sets for the next from an await or to a task.

    If the loop tests it or goes through it, that is surely an item. Otherwise it may be a cursor.
    """
    awaits = (each for each in shapes.walk(loop.body) if isinstance(each, ast.Await))
    tasks = {shapes.path_of(each.value) for each in awaits}
    carried = [
        path
        for _, path, value, is_old in _assignments(loop)
        if path and is_old and (type(value) is ast.Await or path in tasks)
    ]
    headings = [each.iter for each in shapes.walk([loop]) if isinstance(each, ast.For)]
    tested = shapes.paths([getattr(loop, "test", ast.Pass()), *headings])
    return [path for path in carried if path in tested or not for_certain]
