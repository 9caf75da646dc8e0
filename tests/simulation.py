"""The real core of a master on a fake clock, with fake templates and workers in place of processes.

The fakes speak the real messages over real sockets. When nothing is left to read, the clock jumps to
the next timer, so an hour passes in milliseconds.
"""

import asyncio
import itertools
import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from aproc._config.settings import GroupSettings
from aproc._host import processes, system
from aproc._master.core import runtime
from aproc._master.core.runtime import Options, Spec
from aproc._master.groups import batch
from aproc._master.groups.tree import Tree
from aproc._master.io.spawn import Spawned
from aproc._master.process import template, worker
from aproc._wire import channel, messages, signals
from aproc.timers import TimerWheel


class Clock(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        if not (ready := super().select(0)) and timeout != 0:
            assert timeout is not None, "nothing will ever happen again"
            self.now += timeout
        return ready


class FakeWorker:
    """Its group's variable CODE says what it does: "good", "crashes", "hangs" or "lingers"."""

    def __init__(self, parent, fork, definition):
        self.world, self.parent, self.fork = parent.world, parent, fork
        self.pid = next(self.world.pids)
        self.group, self.generation = definition.settings["name"], definition.generation
        self.settings = definition.settings
        self.code = self.settings["env"].get("CODE", "good")
        self.sock = socket.socket(fileno=os.dup(fork.channel))
        self.world.born(self)
        if fork.depth:  # a trial, which only compiles
            self.say(messages.Reached(messages.Milestone.ANNOUNCED))
            self.later(0.01, self.exit, 0)
        elif fork.kind == "cron":
            self.later(2, self.exit, int(self.code == "crashes"))
        elif self.code == "crashes":
            self.later(0.3, self.exit, 1)
        elif self.code != "hangs":
            self.later(0.1, self.say, messages.Running())
            self.later(0.2, self.say, messages.Reached(messages.Milestone.ANNOUNCED))

    def later(self, delay, action, *args):
        self.world.loop.call_later(delay, lambda: self.pid in self.world.alive and action(*args))

    def say(self, message):
        with suppress(OSError):
            self.sock.sendall(channel.line(message))

    def on_signal(self, number):
        if number == signal.SIGKILL:
            self.later(0, self.exit, -number)
        elif number in (signal.SIGTERM, signals.CANCEL) and self.code != "hangs":
            self.later(3 if self.code == "lingers" else 0.05, self.exit, 0)

    def exit(self, code):
        self.sock.close()
        self.parent.say(messages.Exited(self.fork.worker, code))
        self.world.died(self)


class FakeTemplate:
    def __init__(self, world, sock):
        self.world, self.sock, self.pid = world, sock, next(world.pids)
        self.decoder, self.plans = channel.Decoder(messages.TO_TEMPLATE), {}
        world.alive[self.pid] = self
        world.loop.add_reader(sock, self.read)

    def say(self, message):
        with suppress(OSError):
            self.sock.sendall(channel.line(message))

    def read(self):
        if (received := self.decoder.receive(self.sock)) is None:
            self.exit(0)
        for message in received or ():
            if isinstance(message, messages.Define):
                self.plans[message.plan] = message
            if isinstance(message, messages.Setup | messages.Define):
                self.say(messages.Done())
            elif isinstance(message, messages.Fork):
                child = FakeWorker(self, message, self.plans[message.plan])
                self.say(messages.Forked(message.worker, child.pid))
            for fd in channel.encode(message)[1]:
                os.close(fd)

    def on_signal(self, number):
        self.world.loop.call_soon(self.exit, -number)

    def exit(self, code):
        if self.pid in self.world.alive:
            self.world.loop.remove_reader(self.sock)
            self.sock.close()
            self.world.died(self)


class World:
    """Use it as a `with` block, and pass coroutines to `run`."""

    def __init__(self, monkeypatch):
        self.clock = Clock()
        self.loop = asyncio.SelectorEventLoop(self.clock)
        self.loop.time = now = lambda: self.clock.now
        self.pids = itertools.count(10**8)  # far above any real one
        self.alive, self.watches, self.overlaps, self.errors = {}, {}, [], []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        for name, module in list(sys.modules.items()):
            if name.startswith("aproc._master.") and hasattr(module, "monotonic"):
                monkeypatch.setattr(module, "monotonic", now)
        monkeypatch.setattr(batch, "time", SimpleNamespace(time=lambda: 1.7e9 + now()))
        monkeypatch.setattr(runtime, "TimerWheel", partial(TimerWheel, clock=now))
        monkeypatch.setattr(runtime, "spawn_template", self._spawn)
        monkeypatch.setattr(system, "signal_group", self.signal)
        monkeypatch.setattr(system, "send_signal", lambda pid, _, number: self.signal(pid, number))
        monkeypatch.setattr(processes, "look_up", lambda pid: None)
        for module in (template, worker):
            monkeypatch.setattr(module, "ExitWatch", self._watch)

    def __enter__(self):
        async def make():
            return Tree(Options(capture=False))

        self.tree = self.run(make())
        return self

    def __exit__(self, kind, *_):
        try:
            self.run(self.tree.stop())
            assert kind or not (self.alive or self.errors or self.tree.fault or self.overlaps)
        finally:
            self.loop.close()

    def run(self, work, within=3600):
        return self.loop.run_until_complete(asyncio.wait_for(work, within))

    def wait(self, seconds):
        self.run(asyncio.sleep(seconds), within=None)

    def workers(self, group=None):
        found = [each for each in self.alive.values() if isinstance(each, FakeWorker)]
        return [each for each in found if group in (None, each.group) and not each.fork.depth]

    def templates(self):
        return [each for each in self.alive.values() if isinstance(each, FakeTemplate)]

    def signal(self, pid, number):
        if pid in self.alive:
            self.alive[pid].on_signal(number)

    def born(self, new):
        for old in [] if new.fork.depth else self.workers(new.group):
            sides = old.settings, new.settings
            runs_alone = any(each["singleton"] or each["cron"] for each in sides)
            shares_an_index = old.fork.slot == new.fork.slot and all(e["surge"] == 0 for e in sides)
            if runs_alone or shares_an_index:
                self.overlaps.append((new.group, old.generation, new.generation))
        self.alive[new.pid] = new

    def died(self, process):
        del self.alive[process.pid]
        self.loop.call_later(0.001, lambda: self.watches.pop(process.pid, int)())

    def _spawn(self, boot, pipes):
        ours, theirs = socket.socketpair()
        return Spawned(FakeTemplate(self, theirs).pid, ours, os.open(os.devnull, os.O_RDONLY), [])

    def _watch(self, pid, callback, _):
        self.watches[pid] = callback
        return SimpleNamespace(close=lambda: self.watches.pop(pid, None))


def spec(name, code="good", **settings):
    given = {"run": f"app:{name}", "chdir": "/", "grace": 5, "start_timeout": 4, "max_backoff": 2}
    return Spec.of(GroupSettings(**given | settings, env={"CODE": code}))
