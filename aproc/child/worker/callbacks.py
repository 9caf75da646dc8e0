"""Ending the calls that a client with a backlog would go on making for ever.

To cancel a call before it begins loses nothing if its message is then delivered again. But many
libraries have confirmed it already, and only the app's own clean-up can stop those without loss.
"""

import ast
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType

from aproc._functions import with_helpers
from aproc.child.compat.tasks import LineWatch
from aproc.child.worker.sightings import tree_of
from aproc.child.worker.syntax import callee_of, coroutines_in, dotted, last_name

_ACKNOWLEDGES = {"ack", "ack_sync", "basic_ack", "xack"}


class Callbacks:
    """The project's functions that a library is calling, once a drain has waited for a moment."""

    def __init__(self, watch: LineWatch) -> None:
        self.codes: set[CodeType] = set()
        self._watch = watch
        self._admitted: set[FrameType] = set()

    def notice(self, running: Iterable[FrameType]) -> None:
        for frame in running:
            if _is_callback(frame.f_code):
                self._admitted.add(frame)
                self.codes.add(frame.f_code)
                self._watch.add_every_call(frame.f_code)

    def is_new(self, frame: FrameType) -> bool:
        return frame.f_code in self.codes and frame not in self._admitted

    def admit(self, frame: FrameType) -> None:
        self._admitted.add(frame)


def acknowledges(frame: FrameType) -> bool:
    return any(
        {code.co_name, *code.co_names} & (_ACKNOWLEDGES | _acknowledging_blocks(code.co_filename))
        for code in with_helpers(frame.f_code, frame.f_globals)
    )


@lru_cache(maxsize=64)
def _acknowledging_blocks(filename: str) -> set[str]:
    """The functions that have aio-pika's `async with message.process()`."""
    tree = tree_of(filename)
    return {
        function.name
        for function in (coroutines_in(tree) if tree else ())
        for node in ast.walk(function)
        if isinstance(node, ast.withitem) and callee_of(node)[1:][-1:] == ("process",)
    }


@lru_cache(maxsize=256)
def _is_callback(code: CodeType) -> bool:
    """Whether its module only hands this function on, as to a client, and never calls it."""
    nodes: list[ast.AST] = []
    with suppress(RecursionError):
        nodes += ast.walk(tree) if (tree := tree_of(code.co_filename)) else ()
    uses = {n for n in nodes if code.co_name in (getattr(n, "id", 0), getattr(n, "attr", 0))}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    indirect = (call for call in calls if last_name(call.func).endswith(("map", "start_soon")))
    called = [*(call.func for call in calls), *(arg for call in indirect for arg in call.args)]
    imports = (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names)
    modules = {alias.asname or alias.name.partition(".")[0] for alias in imports}
    is_registered = any(  # as by `@broker.task`, and not `@tenacity.retry`
        len(name := dotted(getattr(decorator, "func", decorator))) > 1 and name[0] not in modules
        for node in nodes
        if isinstance(node, ast.AsyncFunctionDef) and node.name == code.co_name
        for decorator in node.decorator_list
    )
    return (bool(uses) or is_registered) and uses.isdisjoint(called)
