"""`aproc profile`: what the app's import costs, and what `preload` would save."""

import json
from collections.abc import Iterator, Sequence
from textwrap import wrap

from aproc._config import sources
from aproc._config.settings import GroupSettings
from aproc._host.rundir import current_directory
from aproc._master.process.generation import Generation
from aproc._master.process.trial import run_trial
from aproc._text import one_line, plural
from aproc._wire.messages import Depth, Profile
from aproc.cli.check import examine_each
from aproc.cli.commands import Given
from aproc.cli.table import WIDTH
from aproc.errors import SettingsError

_PACKAGES_SHOWN = 20
_IMPORTS = 5  # the time that finding the list may take, as so many imports of the app

_CAVEAT = (
    "This is advice, and it may be incomplete. The list below was imported without your app, and"
    " left no thread or socket. But a module can also keep something that cannot be seen here, such"
    " as a random id or a lock, or depend on a patch that your app makes before it imports it."
)


def profile_command(words: list[str], given: Given) -> int:
    groups = [
        group for group in sources.load(words, given, current_directory()).groups if group.run
    ]
    if not groups:
        raise SettingsError("no group runs Python code, so there is no import to measure")
    # A cron group has one process at a time, so it has little to share.
    groups = [group for group in groups if not group.cron] or groups
    groups = [
        group.replace(preload=False, lock=None, start_timeout=group.start_timeout * _IMPORTS)
        for group in groups
    ]
    reports = []

    async def measure(generation: Generation) -> None:
        _, heard = await run_trial(generation, Depth.PROFILE)
        found = next(each for each in heard if isinstance(each, Profile))
        reports.append("\n".join(_report(generation.settings, found)))

    examine_each(groups, measure)
    print("\n\n".join(reports))
    return 0


def _report(group: GroupSettings, found: Profile) -> Iterator[str]:
    ranked = sorted(found.packages.items(), key=lambda item: item[1][1], reverse=True)
    whole = _sum(list(found.packages.values()))
    yield f"{one_line(group.name)}: importing {one_line(group.job)} takes {_cost(whole)}."
    yield ""
    rows, rest = ranked[:_PACKAGES_SHOWN], ranked[_PACKAGES_SHOWN:]
    if rest:
        rows.append((f"({len(rest)} more)", _sum([cost for _, cost in rest])))
    yield f"  {'package':32}{'ms':>8}{'MiB':>8}"
    for name, (seconds, size) in rows:
        yield f"  {one_line(name):32}{seconds * 1000:8.0f}{max(size, 0) / 2**20:8.1f}"
    yield ""
    if found.leftovers:
        yield "With preload = true, the workers would share or lose these:"
        for module, leftover in found.leftovers.items():
            yield one_line(f"  importing {module} leaves {leftover}")
    else:
        yield "The import leaves no thread and no socket behind."
    if found.variables:
        yield ""
        yield from wrap(
            f"The app sets {one_line(', '.join(found.variables))} and then imports libraries."
            " A preloaded library is imported earlier, so if it reads one of those, give that"
            " variable to aproc as env or env_file.",
            WIDTH,
        )
    yield ""
    yield f"With {plural(group.count, 'worker')}, at most:"
    yield f"  the list saves {_saving(found.preloaded, group.count)}"
    yield f"  preload = true saves {_saving(whole, group.count)}"
    yield ""
    yield from wrap(_CAVEAT, WIDTH)
    yield ""
    yield f"preload = {json.dumps(found.preload)}"


def _sum(costs: list[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*costs, strict=True)]


def _cost(cost: Sequence[float]) -> str:
    return f"{cost[0]:.2f} s and {max(cost[1], 0) / 2**20:.0f} MiB"


def _saving(cost: Sequence[float], count: int) -> str:
    """The template holds one copy in place of one in each worker."""
    size = max(cost[1], 0) * max(count - 1, 0)
    return f"{size / 2**20:.0f} MiB, and {cost[0]:.2f} s of each worker's start"
