"""Starting and reloading groups. Either applies to every group that it names, or to none."""

from collections.abc import Callable, Iterable

from aproc._master.core.runtime import Spec, log
from aproc._master.core.tasks import shielded
from aproc._master.deploy.changeover import Changeover
from aproc._master.groups.batch import Batch
from aproc._master.groups.group import BaseGroup, Totals
from aproc._master.groups.tree import Tree
from aproc._master.process.generation import Generation
from aproc._wire.kinds import RELEASE
from aproc.errors import AprocError, SettingsError


async def start(tree: Tree, specs: list[Spec]) -> None:
    """Add groups, and return once they are ready."""

    async def add() -> None:
        async with tree.runtime.locked():
            for spec in specs:
                if any(group.name == spec.settings.name for group in tree.all_groups()):
                    raise SettingsError(f"there is already a group {spec.settings.name!r}")
            await _apply(tree, specs)

    tree.expects_groups = True
    if not tree.groups:
        tree.phase = "starting"
    try:
        await tree.operate(add())
    finally:
        if tree.phase == "starting":
            tree.phase = "running"


async def reload(tree: Tree, read: Callable[[], list[Spec]], only: str | None = None) -> None:
    """Move to the code and settings as they are now. Requests that overlap share one reload."""

    async def carry_out() -> None:
        async with tree.reloading():
            # The code is read from here on, so a request that comes later needs a reload of its
            # own.
            del tree.waiting_reloads[only]
            await move_to(tree, read, only)

    if only not in tree.waiting_reloads:
        task = tree.waiting_reloads[only] = tree.begin(carry_out())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
    await tree.operate(shielded(tree.waiting_reloads[only]))


async def move_to(
    tree: Tree, read: Callable[[], list[Spec]], only: str | None = None, is_a_restart: bool = False
) -> None:
    """The reload itself, for a caller that has the lock. A failure is logged, and raised."""
    try:
        await _move_to(tree, read(), only is None, is_a_restart)
    except AprocError as error:
        what = "restart" if is_a_restart else "reload"
        message, trace = error.message, tree.runtime.trace_unless_logged(error.trace)
        log.error("the %s failed, and has been rolled back: %s%s", what, message, trace)
        text, output = f"the {what} was refused: {message}", error.trace or None
        tree.runtime.events.emit("deploy_refused", only or "", text, lasts=True, output=output)
        raise
    except Exception as error:  # it has been rolled back like any other
        log.exception("the reload failed on a fault of aproc's own")
        raise AprocError(f"aproc has a fault of its own: {error!r}") from None
    is_everything = only is None or list(tree.groups) == [only]
    end_refusals(tree, None if is_everything else only)


def end_refusals(tree: Tree, only: str | None = None) -> None:
    """The code on disk is running now, so any earlier deploy that was refused is history."""
    events = tree.runtime.events
    for scope in [only] if only else events.history.groups_with("deploy_refused"):
        events.recover("deploy_refused", scope, "a deploy has succeeded again")


async def _move_to(tree: Tree, specs: list[Spec], is_complete: bool, is_a_restart: bool) -> None:
    log.info("reloading")
    names = [spec.settings.name for spec in specs]
    kept = [spec for spec in specs if is_complete and _is_kept(tree, spec, specs)]
    for new in (spec.settings for spec in kept):
        note = ""
        if new.env != tree.groups[new.name].settings.env:
            note = f"; `aproc reload {new.name}` would give it the new variables"
        log.info("keeping %s as it is (on_reload)%s", new.name, note)
    outgoing = [group for group in tree.groups.values() if is_complete and group.name not in names]
    moving = [spec for spec in specs if spec not in kept]
    await _apply(tree, moving, outgoing, may_move_ports=is_a_restart)
    for group in outgoing:
        log.info("removing %s", group.name)
        tree.remove(group, "reload", patient=True)
    # Put the groups back into the order of the file.
    if is_complete:
        tree.groups = {
            name: tree.groups[name] for name in names if name in tree.groups
        } | tree.groups
    for name in (spec.settings.name for spec in moving if spec.settings.name in tree.groups):
        number = tree.groups[name].generation.number
        log.info("reloaded %s; it is at generation %d", name, number)
        tree.runtime.events.emit("deployed", name, f"generation {number}", generation=number)


def _is_kept(tree: Tree, spec: Spec, specs: list[Spec]) -> bool:
    """By default a program is kept if another group needs it, as a database would be."""
    new, old = spec.settings, tree.groups.get(spec.settings.name)
    is_needed = any(new.name in other.settings.after for other in specs)
    keeps = new.on_reload == "keep" if new.on_reload else bool(new.command and is_needed)
    return keeps and bool(old and not old.finished.is_set() and old.settings.is_like(new))


async def run_release(tree: Tree, specs: list[Spec]) -> list[Spec]:
    """Run the release command, if one is among these, and return the others."""
    for spec in specs:
        if spec.kind is RELEASE:
            tree.incoming.add(batch := Batch(Generation(tree.runtime, spec, 1), Totals()))
            try:
                await batch.run_as_gate()
            finally:
                tree.incoming.discard(batch)
                tree.remove(batch)
    return [spec for spec in specs if spec.kind is not RELEASE]


async def _apply(
    tree: Tree, specs: list[Spec], outgoing: Iterable[BaseGroup] = (), may_move_ports: bool = False
) -> None:
    await Changeover(tree, await run_release(tree, specs), outgoing, may_move_ports).carry_out()
