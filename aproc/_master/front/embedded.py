"""The supervisor as a library, for a host that has its own loop, signals and logging."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from aproc._config import values
from aproc._config.keywords import GroupKeywords
from aproc._config.settings import GroupSettings
from aproc._host.claim import pack_args
from aproc._master.core.runtime import Options, Spec
from aproc._master.core.tasks import shielded
from aproc._master.deploy import deploys
from aproc._master.groups.group import BaseGroup, Wanted
from aproc._master.groups.tree import Tree
from aproc._wire.messages import MAIN_ALIAS, Caller
from aproc.errors import AprocError, SettingsError
from aproc.reports import Event, GroupStatus, Status


class Group:
    """A running group, as `Supervisor.start` returns it."""

    def __init__(self, tree: Tree, group: BaseGroup) -> None:
        self._tree = tree
        self._group = group
        self._starting_or_stopping = asyncio.Lock()
        self.name = group.name

    def _spec(self) -> Spec:
        spec = self._group.generation.spec
        return replace(spec, settings=spec.settings.with_fresh_env())

    def _check_running(self) -> None:
        if self._group.wanted is Wanted.GONE:
            raise AprocError(f"the group {self.name!r} has stopped")

    async def scale(self, count: int | str) -> None:
        """Return once the new workers are ready, or the surplus ones have drained.

        `count` may be 0, which keeps the group and its listeners, or text such as "+1" or "-1".
        """
        try:
            wanted, is_step = values.recount(count)
        except ValueError as error:
            raise SettingsError(f"count: {count!r:.200} {error}") from None
        self._check_running()
        await self._tree.scale(
            self.name, lambda now: values.stepped(now, wanted) if is_step else wanted
        )

    async def start(self) -> None:
        """After `stop`: run it again, from the code that is on disk now."""
        async with self._starting_or_stopping:
            if self._group.wanted is not Wanted.GONE:
                return
            await shielded(self._tree.remove(self._group))  # it may still be draining
            count = self._group.carried_state().group_count
            await deploys.start(self._tree, [self._spec()])
            self._group = group = self._tree.groups[self.name]
            if count != group.carried_state().group_count and not group.settings.scale:
                await self.scale(count)

    async def reload(self) -> None:
        """Move to the code that is on disk now. On StartError the old workers go on."""

        def read() -> list[Spec]:
            self._check_running()  # again, since it may have waited for its turn
            return [self._spec()]

        self._check_running()
        await deploys.reload(self._tree, read, only=self.name)
        self._group = self._tree.groups.get(self.name, self._group)

    async def restart(self) -> None:
        """The same as `reload`, as it is for one group on the command line."""
        await self.reload()

    async def stop(self) -> None:
        """Drain this group alone."""
        async with self._starting_or_stopping:
            await shielded(self._tree.remove(self._group))

    async def wait(self) -> None:
        """Return when every worker is done or the group is stopped; raise if it has failed."""
        await self._group.finished.wait()
        if error := self._group.outcome():
            raise error

    def status(self) -> GroupStatus:
        """The group and its workers, now."""
        return self._group.status()


class Supervisor:
    """Supervised worker processes for the life of an `async with` block.

        async with aproc.Supervisor() as supervisor:
            group = await supervisor.start(worker, count=4)

    Leaving the block drains every group. It changes none of the host's signal handlers, logging or
    loop, and never forks the host. If the host is killed, the workers drain and end.
    """

    def __init__(self) -> None:
        self._open: Tree | None = None

    @property
    def _tree(self) -> Tree:
        if not self._open:
            raise AprocError("use the Supervisor inside `async with aproc.Supervisor() as ...:`")
        return self._open

    async def __aenter__(self) -> Self:
        if getattr(sys.modules.get(MAIN_ALIAS), "__aproc_importing__", False):
            raise AprocError(
                "the script starts aproc as soon as it is imported, and workers have to import it;"
                " put that under `if __name__ == '__main__':`"
            )
        if self._open and not self._open.runtime.stopping:
            raise AprocError("this Supervisor is already running")
        self._open = Tree(Options())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Drain. If this is itself cancelled, kill; either way no process is left."""
        tree = self._tree
        stopping = asyncio.ensure_future(tree.stop())
        interruption = None
        while not stopping.done() or stopping.cancelled():
            if stopping.cancelled():  # asyncio.run() cancels every task on its way out
                stopping = asyncio.ensure_future(tree.stop())
            try:
                await asyncio.wait([stopping])
            except asyncio.CancelledError as error:
                interruption = error
                tree.kill("the supervisor was cancelled while it drained")
        try:
            if interruption:
                raise interruption
            stopping.result()
            await tree.runtime.output.flush()
        finally:
            tree.runtime.output.close()

    async def start(
        self,
        target: Callable[..., Coroutine[Any, Any, object]]
        | Callable[..., object]
        | str
        | None = None,
        /,
        *,
        args: Sequence[object] = (),
        **settings: Unpack[GroupKeywords],
    ) -> Group:
        """Run `target(ctx, *args)` in each worker, and return once they are ready.

        Args:
            target: A function at the top level of a file, or "module:function". Leave it out to
                run a `command`.
            args: Passed after the context. They are pickled.
            settings: A group's settings, as in docs/reference.md.

        Raises:
            SettingsError: A setting is wrong, or the name is taken.
            StartError: The target cannot be imported, or no worker became ready.
        """
        return await self._start(make_spec(target, args, dict(settings)))

    async def _start(self, spec: Spec) -> Group:
        tree = self._tree
        if tree.runtime.stopping:
            raise AprocError("this Supervisor has stopped")
        await deploys.start(tree, [spec])
        return Group(tree, tree.groups[spec.settings.name])

    def status(self) -> Status:
        """Every group and worker, now."""
        return self._tree.status()

    def events(self) -> AsyncIterator[Event]:
        """What happens from this call on, until the supervisor has stopped.

        A reader that falls 1,000 events behind loses the oldest, and gets one of kind "dropped".
        """
        return self._tree.runtime.events.subscribe()


def make_spec(target: object, args: Sequence[object], given: dict[str, Any]) -> Spec:
    if target is not None:
        given = {"run": target if isinstance(target, str) else import_name(target), **given}
    directory = os.path.abspath(given.get("chdir") or ".")
    settings = GroupSettings(**given | {"chdir": directory})
    settings = settings.replace(bind=[values.anchor(each, os.getcwd()) for each in settings.bind])
    if isinstance(args, str | bytes):
        raise SettingsError(f"args must be a tuple, such as ({args!r},)")
    try:
        packed = pack_args(args)
    except Exception as error:
        raise SettingsError(f"args cannot be pickled for the workers: {error}") from None
    path = [os.path.abspath(entry) for entry in sys.path]
    return Spec.of(settings, caller=Caller(packed, path, _script(), list(sys.argv)))


def import_name(function: object) -> str:
    """The name by which another process can find a function."""
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    found: object = sys.modules.get(module or "")
    for part in name.split("."):
        found = getattr(found, part, None)
    if found != function or (module == "__main__" and not _script()):
        raise SettingsError(
            f"{name or function!r} cannot be imported by another process; pass a function that is"
            " defined at the top level of a file, not a lambda, a partial or a nested function"
        )
    return f"{'__main__' if module == MAIN_ALIAS else module}:{name}"


def _script() -> dict[str, str] | None:
    main = sys.modules.get(MAIN_ALIAS) or sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if not file or not os.path.isfile(file):
        return None
    sys.modules.setdefault(MAIN_ALIAS, main)  # the module that a worker's results will name
    return {"file": os.path.abspath(file), "package": main.__package__ or ""}
