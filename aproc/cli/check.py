"""`aproc check`, and the check that a new master makes before `aproc restart`."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from importlib import import_module
from typing import Any

from aproc._config import sources
from aproc._config.settings import GroupSettings
from aproc._host.rundir import current_directory
from aproc._master.core.runtime import Options, Spec
from aproc._master.deploy import changeover
from aproc._master.front.launch import load_extras
from aproc._master.groups.tree import Tree
from aproc._master.guards.guard import open_guard
from aproc._master.process.generation import Generation
from aproc._master.process.trial import run_trial
from aproc._text import one_line
from aproc._wire.messages import Depth, LoopList
from aproc.cli.commands import Given
from aproc.cli.run import check_notify
from aproc.errors import SettingsError, StartError

Examine = Callable[[Generation], Coroutine[Any, Any, None]]


def check_command(words: list[str], given: Given) -> int:
    loaded = sources.load(words, given, current_directory())
    for group in loaded.groups:
        if (group.asgi or group.wsgi) and not group.bind and "LISTEN_FDS" not in os.environ:
            raise SettingsError(
                f"{group.name} has nothing to serve on; give bind a port, or systemd"
            )
    doubts: dict[str, str | None] = {}
    loops: dict[str, list[str]] = {}

    async def import_app(generation: Generation) -> None:
        if generation.settings.targets:
            name = generation.settings.name
            doubts[name], reports = await run_trial(generation, Depth.IMPORT)
            loops[name] = [
                line for each in reports if type(each) is LoopList for line in each.lines
            ]

    load_extras(loaded.master)
    check_notify(loaded)
    examine_each(loaded.groups, import_app)
    for group in loaded.groups:
        print(f"{group.name}: {_verdict(group, doubts.get(group.name))}")
        for line in loops.get(group.name, ()):
            print(f"  in a drain, {one_line(line)}")
    return 0


def _verdict(group: GroupSettings, doubt: str | None) -> str:
    what = group.run or (group.command or [""])[0]
    if doubt:
        return f"{what} is not fully checked: {doubt}"
    if what == "/bin/sh":
        return f"{what} is there, but its script is not checked"
    return f"{what} is fine"


def check_for_restart(loaded: sources.Config) -> None:
    # The new master is about to need this, so a broken install must fail here.
    import_module("aproc._master.front.standalone")
    load_extras(loaded.master)
    examine_each(loaded.groups, changeover.try_ahead)


def examine_each(groups: list[GroupSettings], examine: Examine) -> None:
    """Give each group a template, and call `examine` for it. Raises what a start would."""

    async def try_out() -> None:
        tree = Tree(Options())
        specs = [Spec.of(group) for group in groups]
        try:
            for spec in specs:
                if spec.settings.lock:
                    await open_guard(tree.runtime, spec)
            await tree.operate(changeover.try_out(tree.runtime, specs, examine))
        finally:
            await tree.stop()
            await tree.runtime.output.flush()

    try:
        asyncio.run(try_out())
    except StartError as error:
        error.exit_code = 2 if error.exit_code == 2 else 1  # as a start would
        raise
