"""Exclusion across hosts. A host is a directory, a run directory and its own route to Redis."""

import asyncio
import signal
import threading
import time
from contextlib import suppress

import pytest
from lab import alive, spans_overlap, until

pytestmark = pytest.mark.slow

APP = """
async def worker(ctx):
    ctx.ready()
    while True:  # ignores the drain, so only the lease's deadlines end it
        note("beat", host=os.path.basename(os.getcwd()))
        ctx.stopping
        time.sleep(0.05)

def job():
    note("ran", tick=int(time.time()))
"""


class Route:
    """A relay to Redis that can be cut, silently, as a network is."""

    def __init__(self, path, target):
        self.cut = False
        self.url = f"unix://{path}"
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(path, target, ready)])
        self._thread.start()
        ready.wait()

    async def _run(self, path, target, ready):
        async def pump(reader, writer):
            try:
                with suppress(OSError):
                    while data := await reader.read(65536):
                        if not self.cut:
                            writer.write(data)
            finally:
                writer.close()

        async def relay(reader, writer):
            with suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_unix_connection(target)
                await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
            writer.close()

        self._loop, self._over = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_unix_server(relay, path)
        ready.set()
        await self._over.wait()
        server.close()

    def close(self):
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()


def on(lab, host):
    return {"cwd": lab.dir / host, "env": {"APROC_RUN_DIR": str(lab.dir / host / "run")}}


@pytest.fixture
def hosts(lab, redis_server):
    routes = {name: Route(lab.dir / f"{name}.sock", redis_server.path) for name in "abc"}

    def start(*words):
        masters = {}
        for name, route in routes.items():
            lab.app(APP, f"{name}/app.py")
            options = ("--name", name, "--lock", route.url, "--lock-name", "job", "--lock-ttl", 6)
            masters[name] = lab.start("run", *words, *options, **on(lab, name))
        return {name: master.up() for name, master in masters.items()}

    yield start, routes
    for route in routes.values():
        route.close()


def latest(lab):
    return lab.noted("beat")[-1]


def assert_never_two(lab):
    spans = {}
    for note in lab.notes("beat"):
        spans[note.pid] = (spans.get(note.pid, [note.at])[0], note.at)
    assert not spans_overlap(spans.values())


@pytest.mark.parametrize("fate", ["killed", "cut-off", "frozen"])
def test_a_standby_takes_over_only_after_the_holders_job_has_ended(lab, hosts, fate):
    start, routes = hosts
    masters = start("app:worker", "--singleton")
    holder = latest(lab)
    assert sum(bool(master.group()["standby"]) for master in masters.values()) == 2
    if fate == "cut-off":
        routes[holder.host].cut = True
    else:
        masters[holder.host].signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    until(lambda: latest(lab).host != holder.host)
    assert not alive(holder.pid)
    if fate != "killed":
        routes[holder.host].cut = False
        masters[holder.host].signal(signal.SIGCONT)
        until(lambda: "already running" in (masters[holder.host].group()["standby"] or ""))
    assert_never_two(lab)


def test_a_restarted_redis_that_forgot_the_lease_admits_no_second_holder(lab, hosts, redis_server):
    masters = hosts[0]("app:worker", "--singleton")
    holder = latest(lab)
    redis_server.stop()
    redis_server.start()
    newcomer = lab.aproc("once", "app:worker", "--lock", redis_server.url, "--name", "job")
    assert newcomer.returncode == 75
    restarted = time.monotonic()
    until(lambda: latest(lab).at > restarted + 6)
    assert_never_two(lab)
    holder = latest(lab)
    masters[holder.host].signal(signal.SIGQUIT)
    until(lambda: latest(lab).host != holder.host)
    assert_never_two(lab)


def test_a_cron_tick_runs_on_one_host(lab, hosts):
    masters = hosts[0]("app:job", "--cron", "*/2 * * * * *")
    before = len(lab.noted("ran"))
    runs = lab.noted("ran", before + 4)[before + 1 :]
    assert len({note.tick // 2 for note in runs}) == len(runs)
    assert [master.stop() for master in masters.values()] == [0, 0, 0]


def test_once_is_exclusive_across_hosts_even_while_it_blocks(lab, redis_server):
    source = "def job():\n    note('begun')\n    while not flag('go'): time.sleep(0.01)"
    for host in "ab":
        lab.app(source, f"{host}/app.py")
    words = ("once", "app:job", "--lock", redis_server.url, "--name", "job", "--lock-ttl", 3)
    first = lab.start(*words, **on(lab, "a"))
    (begun,) = lab.noted("begun")
    while time.monotonic() < begun.at + 4:
        refused = lab.aproc(*words, **on(lab, "b"))
        assert refused.returncode == 75 and f"PID {first.pid} on " in refused.stderr
    second = lab.start(*words, "--wait", **on(lab, "b"))
    lab.flag("go")
    assert (first.wait(), second.wait()) == (0, 0)
    assert not redis_server.client.keys("*:lease")


@pytest.mark.parametrize(
    "words",
    [("once", "app:job", "--name", "j"), ("run", "app:worker", "--singleton", "--lock-name", "j")],
)
def test_with_redis_down_nothing_starts_and_the_password_stays_secret(lab, words):
    lab.app(APP)
    result = lab.aproc(*words, "--lock", f"unix://:hunter2@{lab.dir}/none.sock")
    assert result.returncode == 1 and "cannot reach the lock" in result.stderr
    assert "hunter2" not in result.stderr and not lab.notes()


def test_a_password_is_in_no_title_status_or_file(lab, redis_server):
    lab.app(APP)
    redis_server.client.acl_setuser(
        "u", enabled=True, passwords=["+hunter2"], keys=["*"], commands=["+@all"]
    )
    master = lab.run(
        "app:worker",
        "--singleton",
        "--lock-name",
        "j",
        "--lock",
        f"unix://u:hunter2@{redis_server.path}",
    )
    lab.noted("beat")
    files = [path.read_text() for path in lab.run_dir.iterdir() if path.is_file()]
    titles = [process.cmdline() for process in lab.processes() if "redis" not in process.name()]
    assert "hunter2" not in str([master.log, master.status(), files, titles])


@pytest.mark.parametrize(("option", "code"), [("decode_responses=True", 0), ("timeout=3", 2)])
def test_options_in_the_url(lab, redis_server, option, code):
    result = lab.aproc(
        "once", "--name", "j", "--lock", f"{redis_server.url}?{option}", "--", "sleep", "0.2"
    )
    assert result.returncode == code and "Traceback" not in result.stderr


def test_a_leases_renewals_do_not_put_off_the_end_of_what_a_batch_has_left(lab, redis_server):
    script = "(trap 'touch cleaned; exit' TERM; touch begun; sleep 1000 & wait) &"
    script += " until test -e begun; do sleep 0.01; done"
    lease = ["--lock", redis_server.url, "--name", "job", "--grace", 2.5]
    assert lab.aproc("once", *lease, "--", "sh", "-c", script).returncode == 0
    assert (lab.dir / "cleaned").exists()


def test_once_ends_though_the_client_loses_the_cancellation_of_a_renewal(lab, redis_server):
    lab.library("sitecustomize.py", """
        if "once" in sys.orig_argv:
            import asyncio, contextlib, redis.asyncio
            async def execute_command(self, *words, send=redis.asyncio.Redis.execute_command, **options):
                if "return 1" in str(words) and not os.path.exists("renewing"):
                    open("renewing", "w").close()
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.sleep(1000)
                return await send(self, *words, **options)
            redis.asyncio.Redis.execute_command = execute_command
    """)  # fmt: skip
    lease = ["--lock", redis_server.url, "--name", "job"]
    script = "until test -e renewing; do sleep 0.01; done"
    assert lab.aproc("once", *lease, "--", "sh", "-c", script).returncode == 0
    assert not redis_server.client.exists("aproc:{job}:lease")
