"""The template: a fresh interpreter that imports the app once and forks workers on request.

It never runs an event loop, so a fork inherits none. It is the parent of its workers: it kills
what each leaves in its process group, reaps it, and reports the status. If the master dies it
takes over their output and their deadlines, and it is the last of them to go.
"""

import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from math import inf
from typing import NoReturn

from aproc._host import system
from aproc._host.pidfile import TEMPLATES, join_family
from aproc._wire import channel, protocol
from aproc._wire.channel import Message
from aproc._wire.protocol import Role
from aproc.child.plan import UPGRADED, Inheritance, Plan
from aproc.child.relay import Relay
from aproc.child.worker import exits, forks

_OWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_BATCH = 32


class Template:
    def __init__(self) -> None:
        self._sock = socket.socket(fileno=protocol.CHANNEL_FD)
        self._decoder = channel.Decoder(limit=sys.maxsize)
        self._poll = select.poll()
        self._children: dict[int, Inheritance] = {}
        self._private = {protocol.SPARE_OUT_FD, protocol.SPARE_ERR_FD}  # not for every worker
        self._relay = Relay(self._poll, keep_waiting=self._enforce)
        self._alone = False  # the master has gone, or has let this template go
        self._cancel_at = self._kill_at = inf

    def run(self) -> NoReturn:
        system.adopt_orphans()
        messages, fds = self._receive()
        while not messages:
            if self._alone:
                os._exit(0)
            messages, _ = self._receive()
        self._plan = plan = Plan(messages[0], fds)
        with system.on_lifeline(protocol.LIFELINE_FD):  # an import can hang
            report = plan.load()
        self._tell(**report)
        if report["op"] == "loaded":
            self._serve()
        exits.run_hooks()
        if plan.role is not Role.ONCE:  # a batch may start a daemon on purpose
            system.end_children()
        os._exit(0)

    def _serve(self) -> None:
        wake, wake_write = os.pipe()
        os.set_blocking(wake_write, False)
        self._private |= {wake, wake_write}
        signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
        _ignore(signal.SIGCHLD, *_OWN_SIGNALS)  # again, since the app may have set its own
        forks.handlers.clear()  # from here on every fork is a worker
        signal.pthread_sigmask(signal.SIG_BLOCK, protocol.HELD_SIGNALS)
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # for the workers
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
        self._poll.register(self._sock, select.POLLIN)
        self._poll.register(wake, select.POLLIN)
        while self._children or not self._alone:
            wait = min(self._cancel_at, self._kill_at) - time.monotonic()
            for fd, _ in self._poll.poll(None if wait == inf else min(max(wait, 0), 60) * 1000):
                if fd == wake:
                    os.read(wake, 4096)
                    self._reap()
                elif fd == protocol.CHANNEL_FD:
                    self._obey()
                else:
                    self._relay.pass_on(fd)
            self._enforce()

    def _receive(self) -> tuple[list[Message], list[int]]:
        data, fds = channel.receive(self._sock)
        self._alone = not data
        return self._decoder.feed(data), fds

    def _obey(self) -> None:
        wanted: list[Inheritance] = []
        while True:
            messages, fds = self._receive()  # one fork at most
            for message in messages:
                if message["op"] == "lease":
                    self._cancel_at = message["cancel_at"] or inf
                    self._kill_at = message["kill_at"] or inf
                elif len(fds) == message["fds"]:
                    self._private.update(fds)
                    wanted.append(Inheritance.sort(message, fds))
                else:
                    self._close(fds)
                    self._tell("fork-failed", row=message["row"], reason="Too many open files")
            if (
                self._alone
                or len(wanted) == _BATCH
                or not select.select([self._sock], [], [], 0)[0]
            ):
                break
        if self._alone:
            self._take_over()
            return
        # Nothing else happens between these forks: each page that we wrote to in the meantime
        # would become one more that the earlier workers no longer share.
        for given, outcome in [(given, self._fork(given)) for given in wanted]:
            if isinstance(outcome, OSError):
                self._close(given.all)
                self._tell("fork-failed", row=given.row, reason=outcome.strerror)
                continue
            with suppress(OSError):  # the worker does the same; whoever is first wins
                os.setpgid(outcome, outcome)
            self._tell("forked", row=given.row, pid=outcome)
            self._children[outcome] = given
            self._close(given.for_worker)

    def _tell(self, op: str, **fields: object) -> None:
        with suppress(OSError):
            self._sock.sendall(channel.encode(op, **fields))

    def _close(self, fds: list[int]) -> None:
        self._private.difference_update(fds)
        for fd in fds:
            os.close(fd)

    def _fork(self, given: Inheritance) -> int | OSError:
        if self._plan.is_upgrade:
            return OSError(0, UPGRADED)
        try:
            for fd in given.guards:
                join_family(fd, TEMPLATES)
            return os.fork() or self._become_worker(given)
        except OSError as error:
            return error

    def _become_worker(self, given: Inheritance) -> NoReturn:
        try:
            self._leave(keep=given.for_worker + given.guards)
            self._plan.start(given)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _leave(self, keep: list[int]) -> None:
        """In a fork, let go of what is the template's."""
        signal.set_wakeup_fd(-1)
        system.set_handler(signal.SIGCHLD, 0)  # SIG_DFL
        self._sock.close()
        for fd in self._private.difference(keep):
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limit)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not (child := self._children.get(pid)):
                    continue  # an orphan that we adopted
                if os.WIFSTOPPED(status):
                    self._tell("stopped", row=child.row, signal=os.WSTOPSIG(status))
                    continue
                # The group's id cannot be reused while any member lives.
                system.signal_group(pid, signal.SIGKILL)
                del self._children[pid]
                self._close(child.guards)
                self._tell("exited", row=child.row, code=os.waitstatus_to_exitcode(status))
                for fd in child.output_read:
                    self._relay.finish(fd)
                self._close([child.lifeline_hold, *child.output_read])

    def _take_over(self) -> None:
        """The master is gone. Workers drain on their own; hold them to the same deadlines."""
        self._poll.unregister(self._sock)
        os.dup2(protocol.SPARE_OUT_FD, 1)
        os.dup2(protocol.SPARE_ERR_FD, 2)
        settings = self._plan.settings
        self._cancel_at = min(self._cancel_at, time.monotonic() + settings.grace)
        self._kill_at = min(self._kill_at, self._cancel_at + settings.kill_after)
        for pid, child in self._children.items():
            if self._plan.is_program(child.role) and not child.role.batch:
                system.signal_group(pid, signal.SIGTERM)
            elif not child.role.batch:
                system.send_signal(pid, None, signal.SIGTERM)
            for fd, target in zip(child.output_read, (1, 2), strict=False):
                self._relay.add(fd, target)

    def _enforce(self) -> bool:
        """Act on the deadlines that have passed. True while the workers still have time."""
        now = time.monotonic()
        if now >= self._kill_at:
            self._cancel_at = self._kill_at = inf
            for pid in self._children:
                system.signal_group(pid, signal.SIGKILL)
        elif now >= self._cancel_at:
            self._cancel_at = inf
            for pid, child in self._children.items():
                if self._plan.is_program(child.role):
                    system.signal_group(pid, signal.SIGTERM)
                else:
                    system.send_signal(pid, None, protocol.CANCEL)
        return self._kill_at < inf


def _ignore(*numbers: int) -> None:
    # Not SIG_IGN, which programs that the app starts would inherit.
    forks.handle(lambda *_: None, *protocol.heeded(*numbers))


def main(warm: bool) -> NoReturn:
    for fd in system.open_descriptors():
        if fd > protocol.SPARE_ERR_FD:
            os.close(fd)
        elif fd >= protocol.CHANNEL_FD:
            os.set_inheritable(fd, False)
    # Stopping is the master's business, even when a signal reaches the whole cgroup.
    _ignore(*_OWN_SIGNALS)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if warm:  # while the master is still busy with its own imports
        import aproc.child.worker.process  # noqa: F401
    Template().run()
