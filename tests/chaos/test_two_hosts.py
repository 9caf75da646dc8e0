"""Two masters that share only a Redis, and a network that loses one's packets for a while."""

import itertools
from collections import Counter

import pytest
from lab import alive, until
from network import Network, can_be_made

pytestmark = pytest.mark.slow

TTL = 10  # long enough that a busy machine does not lose a lease by itself
APP = """
    import contextlib, redis

    HOST = os.environ["HOST"]

    async def hold_on(kind, while_):
        '''It ignores a drain and every cancellation, so that only the kill can end it.'''
        while while_():
            note(kind, host=HOST)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.02)

    async def single(ctx):
        ctx.ready()
        await hold_on("single", lambda: not (ctx.stopping and flag("obey")))

    async def tick(ctx):
        with redis.Redis(unix_socket_path="redis.sock") as client:
            note("tick", host=HOST, tick=int(client.get("aproc:{tick}:tick")))
        await hold_on("run", lambda: HOST == "first" and not flag("brief"))
        note("run", host=HOST)
"""
CONFIG = f"""
    [workers.single]
    run = "app:single"
    singleton = true
    lock = "{Network.url}"
    lock_name = "single"
    lock_ttl = {TTL}

    [workers.tick]
    run = "app:tick"
    cron = "* * * * * *"
    preload = ["redis"]  # so that a run is over before the other host comes to its tick
    lock = "{Network.url}"
    lock_name = "tick"
    lock_ttl = {TTL}
"""
# With this the second host comes to each tick once the first has let go of the lease again.
SLOW_CLOCK = """
    import time
    time.time = lambda real=time.time: real() - 0.7
"""


@pytest.fixture
def hosts(lab, needs):
    """The first has the singleton, and is in a cron run that lasts until the flag `brief`."""
    needs("redis-server")
    if not can_be_made():
        pytest.skip("cannot make network namespaces here")
    lab.app(APP)
    lab.write("aproc.toml", CONFIG)
    network = Network(lab)
    first, second = network.add_host("first"), network.add_host("second")
    first.run()
    lab.noted("single"), lab.noted("run")
    slow = lab.write("slow/sitecustomize.py", SLOW_CLOCK).parent
    second.run(PYTHONPATH=f"{slow}:{lab.env.get('PYTHONPATH', '')}".rstrip(":"))
    until(lambda: stands_by(second) and second.master.group("tick")["skipped"])
    return first, second


def stands_by(host):
    """Because Redis has told it of another holder."""
    group = host.master.group("single")
    return group["standby"] and not group["trouble"] and not group["workers"]


def is_cut_off(host):
    group = host.master.group("single")
    return "no answer in time" in (group["trouble"] or "") and not group["workers"]


def carries_on(lab, host, ticks=2):
    """Wait until this host has run the singleton, and that many more ticks."""
    seen = len(lab.notes())

    def has_done_so():
        done = Counter(note.kind for note in lab.notes()[seen:] if note.host == host.name)
        return done["single"] and done["tick"] >= ticks

    until(has_done_so, 90)


def compete(hosts):
    """Wait until a few more ticks have been asked for by both hosts."""

    def refusals():
        return sum(host.master.log.count("another host runs tick") for host in hosts)

    before = refusals()
    until(lambda: refusals() >= before + 3)


def stop(lab, host):
    lab.flag("obey"), lab.flag("brief")
    assert host.master.stop() == 0


def reigns(lab, kind):
    """The host of each process in turn, none of which shows a sign of life after the next has."""
    found = [key for key, _ in itertools.groupby((n.pid, n.host) for n in lab.notes(kind))]
    assert len(found) == len(set(found)), f"two at once: {found[:20]}"
    return [host for _, host in found]


def check_ticks(lab):
    ticks = [note.tick for note in lab.notes("tick")]
    assert ticks == sorted(set(ticks)), "a tick ran twice, or after a later one"
    assert reigns(lab, "run")


def test_a_holder_that_is_cut_off_is_dead_before_the_other_host_takes_over(lab, hosts):
    first, second = hosts
    held = [lab.notes(kind)[0].pid for kind in ("single", "run")]
    first.cut()
    carries_on(lab, second)
    assert not any(map(alive, held))
    until(lambda: is_cut_off(first))
    assert first.master.ask("health").returncode == 1

    lab.flag("brief")
    first.heal()
    until(lambda: stands_by(first))
    assert first.master.ask("health").returncode == 0
    compete(hosts)
    stop(lab, second)
    carries_on(lab, first)
    stop(lab, first)
    assert reigns(lab, "single") == ["first", "second", "first"]
    check_ticks(lab)


def test_a_standby_that_is_cut_off_starts_nothing_and_can_take_over_afterwards(lab, hosts):
    first, second = hosts
    second.cut()
    until(lambda: is_cut_off(second))
    lab.flag("brief")
    carries_on(lab, first, ticks=TTL + 1)  # past the end of the lease that it last heard of
    assert {note.host for note in lab.notes()} == {"first"}

    second.heal()
    until(lambda: stands_by(second))
    compete(hosts)
    stop(lab, first)
    carries_on(lab, second)
    stop(lab, second)
    assert reigns(lab, "single") == ["first", "second"]
    check_ticks(lab)
