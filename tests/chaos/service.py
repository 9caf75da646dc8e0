"""The service that the chaos test runs, and what can be seen of it from outside."""

import socket
import sys
from collections import Counter
from contextlib import suppress

import psutil
from lab import fixed_port, until

APP = """
import spool

queue = aproc.redis.Stream(os.environ["REDIS_URL"], "items", retention=0)

async def web(scope, receive, send):
    if scope["type"] == "http":
        note("request", path=scope["path"])
        await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})

def site(environ, start_response):
    note("request", path=environ["PATH_INFO"])
    time.sleep(0.01)
    start_response("200 OK", [])
    return [b"ok"]

async def consume(ctx):
    async def handle(item):
        await asyncio.sleep(0.02)
        note("item", number=int(item.data[b"number"]))
    await queue.consume(ctx, handle, concurrency=5, timeout=60)

async def deliver(letter):
    # Now and then for so long that a drain could take it for a wait for the next.
    await asyncio.sleep(0.03 if letter % 25 else 1.3)
    await asyncio.sleep(0.03)
    note("letter", number=letter)

async def plain(ctx):
    while True:
        letter = await spool.pop()
        await deliver(letter)

async def single(ctx):
    ctx.ready()
    while not await ctx.wait_stop(0.02):
        note("single")
    await asyncio.sleep(0.05)
    note("single")
"""
# A broker with no acknowledgements. One rename hands a letter over and records who has it, so
# unlike BLPOP it loses nothing by itself, and every loss has a worker to answer for it.
SPOOL = """
import asyncio

async def pop():
    while True:
        for name in os.listdir("posted"):
            try:
                os.rename(f"posted/{name}", f"taken/{name}-{os.getpid()}")
            except FileNotFoundError:
                continue
            return int(name)
        await asyncio.sleep(0.02)
"""
# It has a child that it never ends, and it goes on for a moment after it is asked to stop.
PROGRAM = """
import json, os, signal, socket, time

def beat():
    with open("notes", "a") as notes:
        notes.write(json.dumps({"kind": "program", "pid": os.getpid()}) + "\\n")

os.posix_spawnp("sleep", ["sleep", "7200"], os.environ)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
    sock.sendto(b"READY=1", os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
while signal.SIGTERM not in signal.sigpending():
    beat()
    time.sleep(0.02)
time.sleep(0.05)
beat()
"""
CONFIG = """
[workers.web]
run = "app:web"
asgi = true
bind = {web}
count = 2
max_jobs = 500
uvicorn = {{ access_log = false, lifespan = "off" }}

[workers.site]
run = "app:site"
wsgi = true
bind = {site}
count = 2
threads = 2
max_jobs = 500

[workers.consume]
run = "app:consume"
count = 2
max_jobs = 300

[workers.plain]
run = "app:plain"
count = 2
max_age = 10

[workers.single]
run = "app:single"
singleton = true

[workers.program]
command = ["{python}", "-IS", "program.py"]
ready = "explicit"
ready_check = ["true"]
"""
COUNTS = {"web": 2, "site": 2, "consume": 2, "plain": 2, "single": 1, "program": 1}
# A wait that takes this many seconds has met a hang. It is no measure of speed: a refused restart
# starts every worker twice, which takes well over a minute on a machine that is busy.
HANG_LIMIT = 300


class Service:
    def __init__(self, lab, cluster):
        self.lab = lab
        self.cluster = cluster
        self.ports = {"web": fixed_port()}
        with socket.create_server(("127.0.0.1", self.ports["web"])):
            self.ports["site"] = fixed_port()
        lab.env["REDIS_URL"] = cluster.url
        lab.library("spool.py", SPOOL)
        lab.write("program.py", PROGRAM)
        lab.write("aproc.toml", CONFIG.format(python=sys.executable, **self.ports))
        for folder in ("posted", "taken"):
            (lab.dir / folder).mkdir()
        self.deploy()
        self.start()

    def deploy(self, flaw=""):
        self.lab.app(APP + flaw, "next.py").rename(self.lab.dir / "app.py")

    def start(self):
        self.counts, self.stopped = dict(COUNTS), set()
        self.master = self.lab.start("run", "--max-backoff", 0.5).up(HANG_LIMIT)

    def command(self, *words, code=0):
        result = self.master.ask(*words, timeout=HANG_LIMIT)
        assert result.returncode == code, f"aproc {words}: {result.stdout}{result.stderr}"

    def titles(self):
        """The live processes of the service, whoever their parent is, and what each is."""
        found = {}
        for process in self.lab.processes():
            with suppress(psutil.Error):
                title = " ".join(process.cmdline()).strip().removeprefix("aproc: ")
                if title and not title.startswith("redis-server"):
                    found[process.pid] = "worker program" if "program.py" in title else title
        return found

    def titled(self, start):
        return [pid for pid, title in self.titles().items() if title.startswith(start)]

    def settle(self):
        """Wait until the service is as it was last told to be, with nothing left over.

        The groups keep recycling their workers, and on a slow machine the next recycling begins
        before the last one has ended. So there may never be a moment with nothing left over.
        Instead, whatever is left over when the service comes into order must go away.
        """
        fault, lingering = None, None

        def is_settled():
            nonlocal fault, lingering
            status = self.master.status()
            if fault := self._disorder(status):
                lingering = None
                return False
            leftovers = {*self._leftover_workers(status), *self._leftover_processes(status)}
            lingering = leftovers if lingering is None else lingering & leftovers
            return not lingering

        try:
            until(is_settled, HANG_LIMIT)
        except AssertionError as error:
            error.add_note(f"last seen: {fault or lingering}, among {self.titles()}")
            raise

    def _wanted_slots(self, name):
        return set() if name in self.stopped else set(range(self.counts[name]))

    def _disorder(self, status):
        """How the service differs from what it was told to be. Recycling makes no difference."""
        if not status or status["state"] != "running":
            return f"the master is not running: {status}"
        if sorted(group["name"] for group in status["groups"]) != sorted(COUNTS):
            return f"the groups are not those of the file: {status}"
        for group in status["groups"]:
            name = group["name"]
            state, slots = (
                "stopped" if name in self.stopped else "running",
                self._wanted_slots(name),
            )
            ready = {worker["index"] for worker in group["workers"] if worker["state"] == "ready"}
            if (group["state"], ready) != (state, slots):
                return f"{name} should be {state}, with a ready worker in each of {slots}: {group}"
        return None

    def _leftover_workers(self, status):
        """Every worker in the status but the newest of each wanted slot."""
        for group in status["groups"]:
            unfilled = self._wanted_slots(group["name"])
            for worker in sorted(group["workers"], key=lambda worker: worker["uptime"]):
                if worker["index"] not in unfilled:
                    yield f"{worker['pid']} is one worker too many in {group['name']}"
                unfilled.discard(worker["index"])

    def _leftover_processes(self, status):
        """Every difference between the process table and what the status accounts for."""
        titles = self.titles()
        listed = {(w["pid"], g["name"]) for g in status["groups"] for w in g["workers"]}
        running = {
            (pid, name)
            for pid, title in titles.items()
            for name in COUNTS
            if title.startswith(f"worker {name}")
        }
        for pid, name in listed ^ running:
            yield f"status and the process table differ on worker {pid} of {name}"

        kinds = Counter(title.split()[0] for title in titles.values())
        if not 1 <= kinds.pop("template", 0) <= len(COUNTS):
            yield "there are too few or too many templates"
        del kinds["worker"]
        if kinds != Counter(master=1, sleep=int("program" not in self.stopped)):
            yield "the other processes are not just the master and the program's child"

        # A zombie is in the tree and has no title. An orphan has a title and is not in the tree.
        for pid in {self.master.pid, *(each.pid for each in self.master.tree())} ^ titles.keys():
            yield f"{pid} is a zombie or an orphan"
