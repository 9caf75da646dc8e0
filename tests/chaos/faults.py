"""What the chaos test does to a service, and a record of the harm that each fault excuses."""

import os
import signal
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from lab import alive, kill, until
from service import COUNTS, HANG_LIMIT

WEIGHTS = {
    "kill_worker": 8,
    "kill_template": 4,
    "kill_master": 1,
    "pause": 2,
    "pause_template": 3,
    "reload": 3,
    "reload_broken_code": 2,
    "restart": 2,
    "restart_broken_code": 1,
    "interrupt_restart": 2,
    "scale": 3,
    "stop_group": 2,
    "reload_group": 1,
    "restart_group": 1,
    "fail_over": 1,
}


def deal(chance, bursts):
    """Bursts of up to three faults. Each kind comes once before any is drawn by its weight."""
    sizes = [chance.choice([1, 1, 1, 2, 3]) for _ in range(bursts)]
    more = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=sum(sizes))
    deck = [*chance.sample(list(WEIGHTS), len(WEIGHTS)), *more][: sum(sizes)]
    chance.shuffle(deck)
    return [[deck.pop() for _ in range(size)] for size in sizes]


def parent_of(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid()


def links_of(pid):
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            yield os.readlink(path)


class Faults:
    def __init__(self, service, chance):
        self.service = service
        self.chance = chance
        self.killed = set()
        self.outages = defaultdict(list)  # by group: when it could lose a connection unread
        self.failovers = []
        self.producing = threading.Lock()
        self._thaws = []

    @contextmanager
    def _outage(self, *groups):
        began = time.monotonic()
        yield
        for group in groups:
            self.outages[group].append((began, time.monotonic()))

    def _groups_of(self, pids):
        titles = [title for pid, title in self.service.titles().items() if pid in pids]
        return [g for g in COUNTS if any(title.startswith(f"worker {g}") for title in titles)]

    def _kill(self, pid, dependants=()):
        doomed = [pid, *dependants]
        self.killed.update(doomed)
        with self._outage(*self._groups_of(doomed)):
            kill(pid)
            until(lambda: not any(map(alive, doomed)))

    def _workers_of(self, parent):
        return [pid for pid in self.service.titled("worker") if parent_of(pid) == parent]

    def _pick(self, title):
        # One draw however many there are, so that the timing does not shift the later ones.
        found = until(lambda: self.service.titled(title), HANG_LIMIT)
        return found[int(self.chance.random() * len(found))]

    def _running(self, *among):
        return self.chance.choice([g for g in among or COUNTS if g not in self.service.stopped])

    @contextmanager
    def _broken_code(self):
        crash = "async def {}(ctx): raise KeyError('broken')"
        # Code that only crashes would get past the workers of a stopped group, having none.
        groups = [g for g in ("consume", "plain", "single") if g not in self.service.stopped]
        self.service.deploy(self.chance.choice(["def (", *map(crash.format, groups)]))
        yield
        self.service.deploy()

    def kill_worker(self):
        self._kill(self._pick(f"worker {self._running()}"))

    def kill_template(self):
        self._kill(self._pick("template"))

    def kill_master(self):
        master = self.service.master
        with self._outage(*COUNTS):
            # A worker whose template is dead too is killed with the master, without a drain.
            self._kill(master.pid, self._workers_of(master.pid))
            master.wait()
            self.service.start()

    def pause(self):
        everyone = self.service.titled("")
        pids = self.chance.choice([[self.service.master.pid], [self._pick("")], everyone])
        for pid in pids:
            kill(pid, signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.1, 1.5))
        for pid in pids:
            kill(pid, signal.SIGCONT)

    def pause_template(self):
        """It stays stopped while the next faults come."""
        template, length = self._pick("template"), self.chance.uniform(1, 4)
        kill(template, signal.SIGSTOP)
        self._thaws.append(threading.Timer(length, kill, [template, signal.SIGCONT]))
        self._thaws[-1].start()

    def reload(self):
        """It goes on while the next faults come."""
        self.service.master.signal(signal.SIGHUP)

    def reload_broken_code(self):
        with self._broken_code():
            self.service.command("reload", code=1)

    def restart(self):
        self.service.command("restart")

    def restart_broken_code(self):
        with self._broken_code():
            self.service.command("restart", code=1)
        self.service.command("reload")

    def interrupt_restart(self):
        """A kill at any point of a restart. That may fail it, and then a reload must mend it."""
        client = self.service.lab.start("restart")
        time.sleep(self.chance.uniform(0.3, 4))
        if self.chance.random() < 0.5:
            self.kill_worker()
            code = client.wait(HANG_LIMIT)
        else:  # the master may exec at any moment, and then these workers have nobody
            template = self._pick("template")
            kill(template, signal.SIGSTOP)  # so that it forks no more of them
            self.killed.update(workers := self._workers_of(template))
            with self._outage(*self._groups_of(workers)):
                self._kill(template)
                code = client.wait(HANG_LIMIT)
        assert code in (0, 1), client.log
        if code:
            self.service.command("reload")

    def scale(self):
        group, count = self._running("web", "site", "consume", "plain"), self.chance.randint(1, 4)
        self.service.command("scale", count, "--group", group)
        self.service.counts[group] = count

    def stop_group(self):
        """It stays stopped until the burst is over."""
        self.service.command("stop", group := self._running())
        self.service.stopped.add(group)

    def reload_group(self):
        self.service.command("reload", self._running())

    def restart_group(self):
        self.service.command("restart", self._running())

    def fail_over(self):
        """The replica has every item by then. What the consumers did last, it may not have."""
        with self.producing:
            began = time.monotonic()
            self.service.cluster.replicate()
            self.service.cluster.fail_over()
            self.failovers.append((began, time.monotonic()))

    def thaw(self):
        while self._thaws:
            self._thaws.pop().join()

    def recover(self):
        """End a burst: the service must come to rest, and again once every group is started."""
        self.thaw()
        self.service.settle()
        if stopped := self.service.stopped:
            self.service.command("start", *sorted(stopped))
            stopped.clear()
            self.service.settle()
