"""A restart between two versions of aproc whose `PROTOCOL` differs, such as from 0.2.

The new master cannot supervise the old workers. So their templates take over their output and their
deadlines, and the new master keeps the listeners and starts every group afresh. All that it can do
with an old worker is to have it drained, and to hear that it has ended.

The old master writes its groups down for the new one, as JSON data in a file that is called
`estate`. Every later version must be able to read that. docs/reference.md has its format.
"""

import asyncio
import logging
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from aproc._config.settings import GroupSettings
from aproc._life.verdicts import describe_code
from aproc._master.core import rules
from aproc._master.core.runtime import Runtime, log
from aproc._master.core.tasks import together
from aproc._master.deploy.handover import freeze
from aproc._master.groups.group import BaseGroup, CarriedState, Wanted
from aproc._master.groups.tree import Tree
from aproc._master.io.listeners import clash
from aproc._master.process.link import Link
from aproc._master.process.template import Template
from aproc._master.process.worker import Worker
from aproc._wire import board, messages, signals
from aproc._wire.channel import Message
from aproc.errors import AprocError

OldGroups = list[dict[str, Any]]


class OldMasterSide:
    """The old master's side."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._paused: list[BaseGroup] = []

    async def prepare(self, check_again: Callable[[], Awaitable[object]]) -> None:
        """End what cannot do without a master, and let go of the rest. The caller has the lock."""
        runtime, groups = self._tree.runtime, self._tree.groups.values()
        # The new master cannot renew the old workers' leases, so groups with a `lock` are stopped
        # first.
        self._paused = [group for group in groups if group.settings.lock and group.is_wanted]
        for group in self._paused:
            group.stop(Wanted.STOPPED, "restart", patient=True)
        await together(group.close() for group in self._paused)
        try:
            if self._paused:  # that may have taken long, and the files on disk may have changed
                await check_again()
        except AprocError:
            for group in self._paused:
                with suppress(AprocError):  # its slots go on trying by themselves
                    await group.start()
            raise
        freeze(self._tree)
        workers = runtime.live(Worker)
        await together(
            _detach_workers(each, workers) for each in {worker.template for worker in workers}
        )
        # A worker whose template has died depends on this master's end of its lifeline, and would
        # be killed at the exec. So it is drained first.
        while orphans := [worker for worker in workers if not worker.template.alive]:
            for worker in orphans:
                worker.drain("restart", patient=True)
            await orphans[0].gone.wait()

    def old_groups(self) -> OldGroups:
        """The loop must not run again between this and the exec."""
        return [self._describe(group) for group in self._tree.all_groups()]

    def _describe(self, group: BaseGroup) -> dict[str, Any]:
        known = group.carried_state()
        return {
            "settings": vars(known.settings),
            "generation": known.generation,
            "count": known.group_count,
            "bar": known.milestone,  # the keys are those that 0.2 has stored
            "stopped": known.is_stopped and group not in self._paused,
            "gone": self._tree.groups.get(group.name) is not group,
            "next_run": known.next_run,
            "last_outcome": group.totals.last_outcome,
            "totals": group.totals.read(),
            "workers": [found for worker in group.workers if (found := _describe(worker))],
        }


async def _detach_workers(template: Template, workers: Iterable[Worker]) -> None:
    with suppress(AprocError):  # the template has died
        await template.ask(messages.Detach(), str(template), timeout=60)
    for worker in [each for each in workers if each.template is template and template.alive]:
        worker.wiring.finish_output()  # or a line that we read at the last moment would be lost
        worker.health.note_blocking()
        worker.health.note_a_programs_work(worker.life, worker.pid)
        worker.send(messages.Detach())
        if worker.life.drained:
            worker.health.row[board.SIGNALLED] = board.TOP_PROCESS
        if worker.kind.batch and (limit := worker.settings.job_timeout):
            at = worker.life.born + limit
            template.link.send(messages.Deadlines(worker.id, at, at + worker.settings.kill_after))


def _describe(worker: Worker) -> dict[str, Any] | None:
    if not (link := worker.template.link.hand_over()):
        return None
    os.set_inheritable(link.fd, True)
    return {
        "line": link.fd,  # the descriptor of the link to its template
        "id": worker.id,
        "pid": worker.pid,
        "index": worker.index,
        "born": worker.life.born,
        "draining": bool(worker.life.drained),
    }


class OldGroup:
    """What is left of one group from before an upgrade. It holds its listeners open."""

    def __init__(self, runtime: Runtime, entry: dict[str, Any], links: dict[int, Link]) -> None:
        self.settings = settings = GroupSettings.restore(entry["settings"])
        self.workers: dict[int, dict[str, Any]] = {each["id"]: each for each in entry["workers"]}
        self._runtime, self._links = runtime, links
        self._has_changed = asyncio.Event()
        addresses = [] if entry["gone"] else settings.bind
        self._listeners = [
            listener
            for address in addresses
            for listener in runtime.listeners.take(settings.name, address, settings.reuse_port)
        ]

    def dismiss(self, patient: bool, *limits: float, only_the_draining: bool = False) -> None:
        for worker in self.workers.values():
            if worker["draining"] or not only_the_draining:
                self._links[worker["line"]].send(messages.Dismiss(worker["id"], patient, *limits))

    async def end(self, patient: bool) -> None:
        self.dismiss(patient)
        while self.workers:
            self._has_changed.clear()
            await self._has_changed.wait()

    def stop_listening(self) -> None:
        self._runtime.listeners.release(self._listeners)
        self._listeners = []

    def note_exit(self, worker_id: int, word: messages.Exited | None) -> None:
        """`word` is None if the worker has died with its template."""
        if not (worker := self.workers.pop(worker_id, None)):
            return
        self._has_changed.set()
        number = signals.by_name(self.settings.stop_signal)
        obeyed = (0, -number, 128 + number) if self.settings.command else (0,)
        failed = not word or word.forced or word.code not in obeyed
        how = describe_code(word.code if word else None) if failed else "stopped"
        if word and word.forced:
            how = "was cancelled because its time was up"
        name = f"{self.settings.name}.{worker['index']} (PID {worker['pid']})"
        text = f"{name}, from before the upgrade, {how}"
        log.log(logging.ERROR if failed else logging.INFO, "%s", text)
        if failed and self._runtime.stopping:
            self._runtime.losses.append(text)
        elif word and word.forced:
            for notes in self._runtime.cut_off_lists.values():
                notes.append(text)


class NewMasterSide:
    """The new master's side."""

    def __init__(self, tree: Tree, old_groups: OldGroups) -> None:
        self._runtime = tree.runtime
        lines = {worker["line"] for entry in old_groups for worker in entry["workers"]}
        links = {fd: self._connect(fd) for fd in lines}
        self._groups = [OldGroup(tree.runtime, entry, links) for entry in old_groups]
        for entry, group in zip(old_groups, self._groups, strict=True):
            group.dismiss(patient=True, only_the_draining=True)
            if not entry["gone"]:
                totals = tree.totals[group.settings.name]
                totals.past, totals.last_outcome = Counter(entry["totals"]), entry["last_outcome"]
                tree.before_upgrade[group.settings.name] = CarriedState(
                    group.settings,
                    entry["generation"],
                    entry["count"],
                    entry["stopped"],
                    messages.Milestone(entry["bar"]),
                    entry["next_run"],
                )

    def _connect(self, fd: int) -> Link:
        def hear(message: Message) -> None:
            if isinstance(message, messages.Exited):
                for group in self._groups:
                    if group.workers.get(message.worker, {}).get("line") == fd:
                        group.note_exit(message.worker, message)

        def on_hangup() -> None:
            for group in self._groups:
                for worker in [each for each in group.workers.values() if each["line"] == fd]:
                    group.note_exit(worker["id"], None)

        os.set_inheritable(fd, False)
        link = Link(socket.socket(fileno=fd), [messages.Exited], hear, on_hangup)
        link.listen()
        return link

    async def await_end(self) -> None:
        await together(group.end(patient=True) for group in self._groups)

    async def make_way(self, new: list[GroupSettings]) -> None:
        """End the old groups that must not run beside the new ones, after those that need them."""
        old = [group.settings for group in self._groups]
        in_the_way = [each for each in old if any(clash(each, other) for other in new)]
        exclusive = [each for each in (*old, *new) if rules.is_stop_first(each)]
        names = rules.with_dependants({each.name for each in exclusive + in_the_way}, old)
        await self._end([each for each in old if each.name in names], patient=True)
        for group in self._groups:
            if group.settings in in_the_way:
                group.stop_listening()

    def dismiss_all(self) -> None:
        """Drain every old worker. Call this once the new groups are up."""
        for group in self._groups:
            group.dismiss(patient=True)
            group.stop_listening()

    async def stop(self) -> None:
        await self._end([group.settings for group in self._groups], patient=False)
        for group in self._groups:
            group.stop_listening()

    def kill(self) -> None:
        for group in self._groups:
            group.dismiss(False, 0, 0)

    async def _end(self, chosen: list[GroupSettings], patient: bool) -> None:
        """Groups stop in the reverse of `after`."""
        for wave in reversed(rules.in_waves(chosen)):
            await together(each.end(patient) for each in self._groups if each.settings in wave)
