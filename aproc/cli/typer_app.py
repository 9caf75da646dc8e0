"""The commands as a typer app: help, shell completion, and messages for a line that is wrong."""

from collections.abc import Callable
from inspect import Parameter, Signature
from itertools import pairwise
from typing import Annotated, Any

import typer

import aproc
from aproc._config.base import NAMES_IN_OTHER_TOOLS
from aproc._config.values import nearest
from aproc._wire import requests
from aproc.cli.client import ask, find
from aproc.cli.commands import COMMANDS, Option, flag
from aproc.cli.main import CommandLine
from aproc.errors import AprocError, SettingsError


def _parameter(name: str, kind: Any, info: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, info])


def _group_names(incomplete: str) -> list[str]:
    try:
        groups = ask(find({}), requests.Status())["groups"]
    except AprocError:
        return []
    return [group["name"] for group in groups if group["name"].startswith(incomplete)]


def _option(option: Option) -> Parameter:
    kind: Any = list[str] if option.metavar.endswith("...") else str if option.metavar else bool
    info = typer.Option(
        *filter(None, (option.flag, option.short)),
        help=option.help,
        metavar=option.metavar.removesuffix("...") or " ",
        rich_help_panel=option.panel,
        show_default=False,
        autocompletion=_group_names if option.key == "group" else None,
    )
    return _parameter(option.key, kind | None, info)


def _receiver(name: str, lines: list[CommandLine]) -> Callable[..., None]:
    def receive(words: list[str] | None = None, **options: Any) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        lines.append(CommandLine(name, words or [], given))

    command = COMMANDS[name]
    parameters = [_option(option) for option in command.options]
    if command.argument:
        # Hidden, since its row would show a Python type. The command's help explains it.
        info = typer.Argument(metavar=command.argument[0], hidden=True)
        info.autocompletion = _group_names if command.argument[0] == "GROUP" else None
        parameters.insert(0, _parameter("words", list[str] | None, info))
    receive.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    receive.__annotations__ = {each.name: each.annotation for each in parameters}
    return receive


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"aproc {aproc.__version__}")
        raise typer.Exit


def _catch_habits(command: str = "", *words: str) -> None:
    """Mistakes for which there is better advice than the nearest spelling."""
    options = COMMANDS[command].options if command in COMMANDS else ()
    known = {name: each.metavar for each in options for name in (each.flag, each.short) if name}
    known |= {"-h": "", "--help": ""}
    for before, word in pairwise(("", *words)):
        name = word.partition("=")[0]
        if not name.startswith("-") or name in known or known.get(before):  # that is, a value
            continue
        if command == "run" and (
            ours := NAMES_IN_OTHER_TOOLS.get(name.lstrip("-").replace("-", "_"))
        ):
            raise SettingsError(f"there is no {name}; did you mean {flag(ours)}?")
        if command == "once":
            advice = f"put -- before the job's own arguments{nearest(name, known)}"
            raise SettingsError(f"once has no {name}: {advice}")


def read(arguments: list[str]) -> CommandLine:
    """The line as typer reads it. Exits, having said why, if there is nothing to run."""
    _catch_habits(*arguments)
    lines: list[CommandLine] = []
    app = typer.Typer(
        no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}
    )

    @app.callback()
    def top(
        version: Annotated[
            bool, typer.Option("--version", help="Show the version.", callback=_show_version)
        ] = False,
    ) -> None:
        """An asyncio-native process manager. Try: aproc run app:worker -n 8"""

    for name, command in COMMANDS.items():
        settings = {"ignore_unknown_options": name == "scale"}  # such as -1
        words = "\n\n{}: {}".format(*command.argument) if command.argument else ""
        app.command(name, help=command.help + words, context_settings=settings)(
            _receiver(name, lines)
        )
    try:
        app(arguments, prog_name="aproc")
    except SystemExit:
        if not lines:
            raise
    return lines[0]
