"""A whole service under load and seeded random faults. `nox -s chaos` is the long run."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from http.client import HTTPException

import psutil
from lab import Load, alive, fixed_port, get, kill, until

APP = """
queue = aproc.redis.Stream(os.environ["REDIS_URL"], "items", retention=0)

async def web(scope, receive, send):
    if scope["type"] == "http":
        note("request", path=scope["path"])
        await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})

async def consume(ctx):
    async def handle(item):
        await asyncio.sleep(0.02)
        note("item", number=int(item.data[b"number"]))
    await queue.consume(ctx, handle, concurrency=5, timeout=20)

async def single(ctx):
    ctx.ready()
    while not await ctx.wait_stop(0.02):
        note("beat")
    await asyncio.sleep(0.05)
    note("beat")
"""
CONFIG = """
[workers.web]
run = "app:web"
asgi = true
bind = {port}
count = 2
max_jobs = 500
max_backoff = 0.5
uvicorn = {{ access_log = false, lifespan = "off" }}

[workers.consume]
run = "app:consume"
count = 2
max_jobs = 300
max_backoff = 0.5

[workers.single]
run = "app:single"
singleton = true
max_backoff = 0.5
"""


class Service:
    def __init__(self, lab, chance):
        self.lab = lab
        self.chance = chance
        self.killed = set()
        self.outages = []  # when a connection could be lost before any worker had read it
        self.master = lab.run()

    def titled(self, title):
        """The live processes of this test with that title, whoever their parent is."""
        found = []
        for process in self.lab.processes():
            with suppress(psutil.Error):
                found += [process.pid] * " ".join(process.cmdline()).startswith(f"aproc: {title}")
        return found

    def _kill(self, pids, outage):
        began = time.monotonic()
        self.killed.update(pids)
        for pid in pids:
            kill(pid)
        until(lambda: not any(map(alive, pids)))
        if outage:
            self.outages.append((began, time.monotonic()))

    def _pick(self, title):
        return [self.chance.choice(until(lambda: self.titled(title)))]

    def kill_worker(self):
        group = self.chance.choice(["web", "consume", "single"])
        self._kill(self._pick(f"worker {group}"), outage=group == "web")

    def kill_template(self):
        self._kill(self._pick("template"), outage=False)

    def kill_master(self):
        began = time.monotonic()
        # A worker whose template is dead too is killed with the master, without a drain.
        family = {pid: parent_of(pid) for pid in self.titled("worker")}
        self.killed |= {pid for pid, parent in family.items() if parent == self.master.pid}
        self._kill([self.master.pid], outage=False)
        self.master = self.lab.run()
        self.outages.append((began, time.monotonic()))

    def pause(self):
        pids = self.chance.choice([[self.master.pid], self._pick(""), self.titled("")])
        for pid in pids:
            kill(pid, signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.1, 1.5))
        for pid in pids:
            kill(pid, signal.SIGCONT)

    def reload(self):
        self.master.signal(signal.SIGHUP)

    def reload_broken_code(self):
        crash = "async def {}(ctx): raise KeyError('broken')"
        flaw = self.chance.choice(["def (", crash.format("consume"), crash.format("single")])
        self.lab.app(APP + flaw, "next.py").rename(self.lab.dir / "app.py")
        self.master.ask("reload")  # it may join one that has read the good code
        self.lab.app(APP, "next.py").rename(self.lab.dir / "app.py")

    def scale(self):
        group = self.chance.choice(["web", "consume"])
        self.master.ask("scale", self.chance.randint(1, 4), "--group", group)

    def is_whole(self):
        """Every slot is ready, and `status` agrees with the process table."""
        status = self.master.status()
        if not status or status["state"] != "running":
            return False
        workers = [worker for group in status["groups"] for worker in group["workers"]]
        with suppress(psutil.Error):
            tree = self.master.tree()
            return (
                [worker["state"] for worker in workers]
                == ["ready"] * sum(group["count"] for group in status["groups"])
                and {worker["pid"] for worker in workers} == set(self.titled("worker"))
                and 1 <= len(self.titled("template")) <= 3
                and {process.pid for process in tree} | {self.master.pid} == set(self.titled(""))
                and all(process.status() != psutil.STATUS_ZOMBIE for process in tree)
            )


def parent_of(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid()


FAULTS = {
    Service.kill_worker: 4,
    Service.kill_template: 2,
    Service.kill_master: 1,
    Service.pause: 2,
    Service.reload: 2,
    Service.reload_broken_code: 2,
    Service.scale: 2,
}


def test_a_service_under_random_faults_keeps_its_promises(lab, redis_server, pytestconfig):
    chance, port = random.Random(pytestconfig.getoption("seed")), fixed_port()
    lab.app(APP)
    lab.write("aproc.toml", CONFIG.format(port=port))
    service = Service(lab, chance)
    requests, items, failures, dealt = itertools.count(), itertools.count(), {}, Counter()

    def request():
        path, began = f"/{next(requests)}", time.monotonic()
        try:
            assert get(port, path, timeout=60) == (200, "ok")
        except (OSError, HTTPException):
            failures[path] = began, time.monotonic()
            time.sleep(0.02)

    def produce():
        redis_server.client.xadd("items", {"number": next(items)})
        time.sleep(0.01)

    # Drawn first, so that the seed fixes the faults however the timing falls.
    bursts = [
        chance.choices(list(FAULTS), list(FAULTS.values()), k=chance.randint(1, 3))
        for _ in range(pytestconfig.getoption("faults"))
    ]
    with Load(request), Load(produce, threads=1):
        for burst in bursts:
            for fault in burst:
                dealt[fault.__name__] += 1
                fault(service)
                time.sleep(chance.uniform(0, 0.3))
            until(service.is_whole, 60)
    until(lambda: not redis_server.client.xlen("items"), 60)
    assert service.master.stop() == 0

    produced = next(items)
    assert {note.number for note in lab.notes("item")} == set(range(produced))
    reigns = [pid for pid, _ in itertools.groupby(note.pid for note in lab.notes("beat"))]
    assert len(reigns) == len(set(reigns)), "two singletons ran at once"
    readers = {note.path: note.pid for note in lab.notes("request")}
    for path, (began, ended) in failures.items():
        if path in readers:
            assert readers[path] in service.killed, f"{path} failed on a worker that was not killed"
        else:
            assert any(began <= b and a <= ended for a, b in service.outages), f"{path} was lost"
    print(
        f"\n{dict(dealt)}\n{produced} items, none lost; {len(reigns)} singletons, one at a time;"
        f" {len(readers)} requests read, {len(failures.keys() & readers)} cut off by a kill"
    )


def test_respawns_leave_the_master_as_it_was(lab, pytestconfig):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            if os.path.getsize("lives") >= int(open("quota").read()):
                await idle(ctx)
                return
            with open("lives", "a") as lives:
                lives.write(".")
            print("a last word")
            if os.getpid() % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError(os.getpid())
    """)
    lab.write("lives", ""), lab.write("quota", "0")
    master = lab.run("app:worker", "-n", 2, "--max-backoff", 0)
    (template,) = master.templates()

    def footprint_after(respawns):
        lab.write("quota.new", str(respawns)).rename(lab.dir / "quota")
        seen = len(lab.notes("start"))
        for pid in master.pids():
            kill(pid)
        until(lambda: len(lab.notes("start")) == seen + 2, 60 + respawns / 10)
        assert master.group()["restarts"] >= respawns
        parts = [psutil.Process(pid) for pid in (master.pid, template)]
        # The least of a few looks, since the master opens a descriptor now and then.
        return [(part.memory_info().rss, min(part.num_fds() for _ in range(200))) for part in parts]

    total = pytestconfig.getoption("respawns")
    early, late = footprint_after(300), footprint_after(300 + total)
    print(f"\nbytes and descriptors of master and template: {early}; {total} respawns on: {late}")
    for (memory, descriptors), (later_memory, later_descriptors) in zip(early, late, strict=True):
        assert later_memory - memory < 1 << 20
        assert later_descriptors <= descriptors
    assert os.path.getsize(lab.dir / "lives") >= 300 + total
