"""The template: a fresh interpreter that imports ahead of time, and forks workers on request.

It never runs an event loop, so a fork inherits none. It is the parent of its workers: it kills
what each leaves in its process group, reaps it, and reports the status. If the master dies it
takes over their output and their deadlines, and it is the last of them to go.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING, NoReturn

from aproc._child import setup
from aproc._child.children import Child, Children, await_trackers
from aproc._child.plan import Inheritance, Plan, runner_of
from aproc._child.relay import Relay
from aproc._child.worker import exits, forks
from aproc._host import processes, system
from aproc._host.pidlock import TEMPLATES, share_lock
from aproc._wire import channel, messages, signals
from aproc._wire.channel import Message
from aproc._wire.messages import Fork

if TYPE_CHECKING:
    from aproc._child.loading.preloading import Preloaded

_OWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_BATCH = 32
# These are imported at once: while we are still root, and before an upgrade of aproc could bring in
# files of another version.
_WORKER_MODULES = (
    *("loading.preloading", "worker.process"),
    *("runners.batch", "runners.probe", "runners.program", "runners.trial"),
)


class TemplateProcess:
    """The template's own loop: it obeys the master, and looks after its children."""

    def __init__(self) -> None:
        self._sock = socket.socket(fileno=messages.CHANNEL_FD)
        self._decoder = channel.Decoder(messages.TO_TEMPLATE, limit=sys.maxsize)
        self._poll = select.poll()
        self._plans: dict[int, Plan] = {}
        self._children = Children(self._tell, self._clean_up_after)
        self._relay = Relay(self._poll, keep_waiting=self._has_time)
        self._wake, self._wake_write = os.pipe()
        # What no worker may inherit, apart from the worker that it is meant for.
        self._private = {messages.LIFELINE_FD, messages.LAST_OUT_FD, messages.LAST_ERR_FD}
        self._private |= {self._wake, self._wake_write}
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # for the workers
        self._inherited: Inheritance | None = None
        self._directory = ""
        self._preloaded: Preloaded | None = None
        self._is_half_loaded = False
        self._alone = False  # the master has gone, been replaced, or let this template go
        self._keeps_daemons = False
        self._own_children: set[int] = set()  # those that an import here has started

    def run(self) -> NoReturn:
        system.adopt_orphans()
        exits.before_forking(files_are_open=False)
        os.set_blocking(self._wake_write, False)
        self._poll.register(self._sock, select.POLLIN)
        self._poll.register(self._wake, select.POLLIN)
        while (due := self._children.enforce()) < inf or self._children.by_pid or not self._alone:
            wait = due - time.monotonic()
            for fd, _ in self._poll.poll(None if wait == inf else min(max(wait, 0), 60) * 1000):
                if fd == self._wake:
                    os.read(fd, 4096)
                    self._children.reap()
                elif fd == messages.CHANNEL_FD:
                    self._read_requests()
                else:
                    self._relay.pass_on(fd)
        exits.run_hooks()
        if not self._keeps_daemons:
            await_trackers(processes.children() - self._own_children)
            processes.end_children()
        os._exit(0)

    def _has_time(self) -> bool:
        """Whether to go on waiting for a stuck reader of the log.

        We do while a deadline will end that.
        """
        return self._children.enforce(ending=False) < inf

    def _read_requests(self) -> None:
        wanted: list[Fork] = []
        while len(wanted) < _BATCH and select.select([self._sock], [], [], 0)[0]:
            if (received := self._decoder.receive(self._sock)) is None:
                self._poll.unregister(self._sock)
                self._take_over(drain=True)
                return
            for message in received:
                if isinstance(message, Fork):
                    self._private.update({*message.for_worker, *message.for_template} - {-1})
                    wanted.append(message)
                else:
                    self._fork_all(wanted)
                    self._handle(message)
        self._fork_all(wanted)

    def _handle(self, message: Message) -> None:
        match message:
            case messages.Setup() if message.protocol == messages.PROTOCOL:
                self._answer(partial(self._set_up, message))
            case messages.Define() if self._inherited:
                self._answer(partial(self._define, message))
            case messages.Forget(plan):
                self._forget(plan)
            case messages.Deadlines():
                self._children.set_deadlines(message)
            case messages.Detach():
                self._take_over(drain=False)
                self._tell(messages.Done())
            case messages.Dismiss():
                self._children.dismiss(message)
            case _:
                self._tell(messages.Failed(messages.UPGRADED))

    def _answer(self, carry_out: Callable[[], Message]) -> None:
        try:
            with self._as_plain_process():
                answer = carry_out()
        except BaseException as error:
            from aproc._child.worker.stacks import failure_of

            answer = failure_of(error)
        self._tell(answer)

    @contextmanager
    def _as_plain_process(self) -> Iterator[None]:
        """Run code that is not ours as a worker would: with its limits, and no blocked signal."""
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limit)
        signal.set_wakeup_fd(-1)
        _ignore(*_OWN_SIGNALS)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            # An import can hang, so the kernel is to kill us if the master dies meanwhile. But not
            # while we have workers, which need their template for their drain.
            has_workers = not all(child.kind.helper for child in self._children.by_pid.values())
            with nullcontext() if has_workers else system.on_lifeline(messages.LIFELINE_FD):
                yield
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.HELD_SIGNALS)
            _ignore(signal.SIGCHLD, *_OWN_SIGNALS)  # again, since the app may have set its own
            forks.handlers.clear()  # from here on every fork is a worker
            signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
            signal.raise_signal(signal.SIGCHLD)  # for any child that ended meanwhile
            self._limit = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))

    def _set_up(self, request: messages.Setup) -> Message:
        # This loads a library, so it comes before we change to a user who may not be able to read
        # that.
        system.set_title("template")
        self._inherited, self._directory = setup.set_up(request), request.directory
        return messages.Done()

    def _define(self, definition: messages.Define) -> Message:
        if definition.sources == -1:
            return messages.Failed("Too many open files")
        self._private.update(filter(None, [definition.sources]))
        setup.reenter_directory(self._directory)
        plan = self._plans[definition.plan] = Plan(definition)
        if reason := self._why_outdated(plan):
            return messages.Done(outdated=reason)
        self._retitle()
        self._keeps_daemons = plan.kind.foreground  # a command may start one on purpose
        # Workers are in the background, so these signals would freeze a whole worker when one of
        # its subprocesses touched the terminal.
        if not plan.kind.foreground:
            for number in (signal.SIGTTIN, signal.SIGTTOU):
                signal.signal(number, signal.SIG_IGN)
        runner = runner_of(plan.kind)
        if plan.kind.program:
            runner.check(plan)
        return self._load(plan) if plan.python_kinds else messages.Done()

    def _why_outdated(self, plan: Plan) -> str | None:
        if self._is_half_loaded:
            return "its preloading failed"
        changed = self._preloaded.changed_file(plan) if self._preloaded else None
        return changed and f"{changed} has changed"

    def _load(self, plan: Plan) -> Message:
        """Pin the generation's sources, and for the first generation import what it preloads."""
        from aproc._child.loading import importing, pinning, preloading

        if plan.definition.sources is not None:
            path = importing.search_path(plan.caller.path)
            pinning.pin(plan.definition.sources, plan.project, path)
        if self._preloaded:
            self._preloaded.note_our_own_imports()
            return messages.Done()
        self._is_half_loaded = True
        self._preloaded = preloading.Preloaded()
        leftovers = self._preloaded.load(plan)
        self._is_half_loaded = False
        self._own_children = processes.children()
        return messages.Done(leftovers)

    def _forget(self, plan_id: int) -> None:
        if plan := self._plans.pop(plan_id, None):
            self._close([plan.definition.sources or -1])
            self._retitle()

    def _retitle(self) -> None:
        if names := dict.fromkeys(plan.settings.name for plan in self._plans.values()):
            system.set_title(f"template {', '.join(names)}")

    def _fork_all(self, wanted: list[Fork]) -> None:
        setup.reenter_directory(self._directory)
        # Nothing else happens between these forks: each page that we wrote to in the meantime
        # would become one more that the earlier workers no longer share.
        for fork, outcome in [(fork, self._fork(fork)) for fork in wanted]:
            if isinstance(outcome, str):
                self._close(fork.for_worker + fork.for_template)
                self._tell(messages.ForkFailed(fork.worker, outcome))
                continue
            with suppress(OSError):  # the worker does the same; whoever is first wins
                if not fork.terminal:
                    os.setpgid(outcome, outcome)
            self._tell(messages.Forked(fork.worker, outcome))
            assert self._inherited
            row = self._inherited.board.row(fork.row)
            self._children.by_pid[outcome] = Child(outcome, fork, self._plans[fork.plan], row)
            self._close(fork.for_worker)
        wanted.clear()

    def _fork(self, fork: Fork) -> int | str:
        """The new worker's PID, or why there is none."""
        if -1 in fork.for_worker or -1 in fork.for_template:
            return "Too many open files"
        try:
            for fd in fork.guards:
                share_lock(fd, TEMPLATES)
            self._plans[fork.plan].share_pinned_sources()
            return os.fork() or self._become_worker(fork)
        except OSError as error:
            return str(error.strerror)

    def _become_worker(self, fork: Fork) -> NoReturn:
        try:
            assert self._inherited
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._sock.close()
            plan = self._plans[fork.plan]
            own = [*fork.for_worker, *fork.guards, plan.definition.sources]
            for fd in self._private.difference(own):
                os.close(fd)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._limit)
            plan.start(fork, self._inherited)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _clean_up_after(self, child: Child) -> None:
        for fd in child.fork.output_read:
            self._relay.finish(fd)
        self._close(child.fork.for_template)

    def _tell(self, message: Message) -> None:
        data, fds = channel.encode(message)
        with suppress(OSError):
            data = data[channel.send(self._sock, data, fds) :] if fds else data
            self._sock.sendall(data)

    def _close(self, fds: list[int]) -> None:
        for fd in self._private.intersection(fds):
            self._private.remove(fd)
            os.close(fd)

    def _take_over(self, drain: bool) -> None:
        """The master is gone, or is about to be replaced. We end when our last worker has."""
        self._children.drain_all(only_helpers=not drain)
        self._alone = True
        os.dup2(messages.LAST_OUT_FD, 1)
        os.dup2(messages.LAST_ERR_FD, 2)
        for child in self._children.by_pid.values():
            for fd, target in zip(child.fork.output_read, (1, 2), strict=False):
                self._relay.add(fd, target)


def _ignore(*numbers: int) -> None:
    # A handler that does nothing is used, since programs that the app starts would inherit SIG_IGN.
    forks.handle(lambda *_: None, *signals.without_ignored_hangup(*numbers))


def main(warm: bool) -> NoReturn:
    for fd in system.open_descriptors():
        if messages.CHANNEL_FD <= fd <= messages.LAST_ERR_FD:
            os.set_inheritable(fd, False)
        elif fd > messages.LAST_ERR_FD and os.get_inheritable(fd):
            # It has come through the exec from the master's host. Any other was opened in this
            # process, as a tracing agent's are when `sitecustomize` starts it.
            os.close(fd)
    # Only the master decides when a template ends, even if a signal reaches the whole cgroup.
    _ignore(*_OWN_SIGNALS)
    if warm:  # while the master is still busy with its own imports
        for module in _WORKER_MODULES:
            import_module(f"aproc._child.{module}")
        import_module("uvloop")  # after asyncio, or ddtrace would patch it half loaded
    gc.freeze()
    gc.enable()
    TemplateProcess().run()
