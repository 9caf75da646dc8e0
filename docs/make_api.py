"""Write docs/api.md from the docstrings of aproc's public names: `python docs/make_api.py`.

The page is checked in, so that it can be read on a code host. A test fails when it is out of date.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import aproc

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# Python API

This page lists every public name, and is generated from the docstrings by `docs/make_api.py`.
Anything that it leaves out is private. Where a duration is typed `float | str`, it is a number of
seconds or a string such as `"5m"`."""

SECTIONS = {
    "In a worker": "Context Timer TimerWheel",
    "Queues": "redis.Stream redis.ListQueue redis.Item redis.DeadLetter Retry Reject",
    "In your own program": "Supervisor Group Pool setup_result PidFile",
    "Reports": "Status GroupStatus WorkerStatus Event PastEvent Alert",
    "Errors": "AprocError SettingsError StartError AlreadyRunning WorkerDied CallTimeout PoolFull",
    "In tests": " ".join(f"testing.{name}" for name in aproc.testing.__all__),
}

# These are for aproc's own use, although their names have no underscore.
INTERNAL = {"AlreadyRunning.of", "TimerWheel.finish"}
# Users construct these classes. aproc makes the instances of the others.
CONSTRUCTED = {"TimerWheel", "Stream", "ListQueue", "Retry", "Pool", "PidFile"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def parameters(arguments: ast.arguments) -> list[str]:
    def shown(argument, default=None, stars=""):
        text = f"{stars}{argument.arg}: {ast.unparse(argument.annotation)}".replace("'", "")
        return f"{text} = {ast.unparse(default)}" if default else text

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(positional, defaults, strict=True)
    found = [shown(each, default) for each, default in pairs if each.arg != "self"]
    if arguments.vararg:
        found.append(shown(arguments.vararg, stars="*"))
    elif arguments.kwonlyargs:
        found.append("*")
    found += map(shown, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        found.append(shown(arguments.kwarg, stars="**"))
    return found


def signature(node: Function, name: str) -> str:
    """As it is called: with no `self`, and a parameter to a line if it is long."""
    is_awaited = isinstance(node, ast.AsyncFunctionDef) and not node.decorator_list
    head = f"async {name}" if is_awaited else name
    tail = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    listed = parameters(node.args)
    line = f"{head}({', '.join(listed)}){tail}"
    if len(line) > 88:
        line = "\n".join([f"{head}(", *(f"    {each}," for each in listed), f"){tail}"])
    return f"```text\n{line}\n```"


def markdown(docstring: str) -> Iterator[str]:
    """Its paragraphs, with those headed `Args:` or `Raises:` turned into lists."""
    for paragraph in filter(None, inspect.cleandoc(docstring).split("\n\n")):
        heading, _, rest = paragraph.partition("\n")
        if heading in ("Args:", "Raises:"):
            yield "Arguments:" if heading == "Args:" else heading
            yield re.sub(r"(?m)^ {4}([\w.]+):", r"- `\1`:", rest).replace(" " * 8, "  ")
        else:
            yield paragraph


def function_text(node: Function, name: str) -> Iterator[str]:
    yield signature(node, name)
    yield from markdown(ast.get_docstring(node) or "")


def members(cls) -> dict[str, tuple[ast.stmt, str]]:
    """The public attributes and methods, with those of aproc's base classes, and their text."""
    found = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("aproc"):
            continue
        body = definition(owner).body
        for node, following in zip_longest(body, body[1:]):
            if isinstance(node, Function):
                found[node.name] = node, ast.get_docstring(node) or ""
            elif isinstance(node, ast.AnnAssign):
                has_text = isinstance(following, ast.Expr)
                found[node.target.id] = node, following.value.value if has_text else ""
    return {name: each for name, each in found.items() if is_public(cls, name)}


def is_public(cls, name: str) -> bool:
    if name == "__init__":
        return cls.__name__ in CONSTRUCTED
    return not name.startswith("_") and f"{cls.__name__}.{name}" not in INTERNAL


def is_property(node: Function) -> bool:
    return any(ast.unparse(each).endswith("property") for each in node.decorator_list)


def class_text(cls, name: str) -> Iterator[str]:
    yield from markdown(cls.__doc__)
    attributes, methods = [], []
    for key, (node, text) in members(cls).items():
        if isinstance(node, ast.AnnAssign) or is_property(node):
            kind = ast.unparse(node.annotation if isinstance(node, ast.AnnAssign) else node.returns)
            item = f"- `{key}` (`{kind}`). {' '.join(text.split())}"
            attributes.append(textwrap.fill(item, 100, subsequent_indent="  "))
        elif key == "__init__":
            yield from function_text(node, name)
        else:
            methods += [f"#### {cls.__name__}.{key}", *function_text(node, key)]
    if attributes:
        yield "\n".join(attributes)
    yield from methods


def paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            module, _, last = name.rpartition(".")
            thing = getattr(getattr(aproc, module) if module else aproc, last)
            yield f"### aproc.{name}"
            if inspect.isclass(thing):
                yield from class_text(thing, last)
            else:
                yield from function_text(definition(thing), last)


def render() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
