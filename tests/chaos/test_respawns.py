"""A master that has replaced thousands of workers is no larger for it."""

import os

import psutil
import pytest
from lab import kill, until

pytestmark = pytest.mark.slow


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
    parts = [psutil.Process(pid) for pid in (master.pid, template)]

    def footprint_after(respawns):
        lab.write("quota.new", str(respawns)).rename(lab.dir / "quota")
        seen = len(lab.noted("start", 2))
        for start in lab.noted("start", 2)[-2:]:
            kill(start.pid)
        until(lambda: len(lab.notes("start")) == seen + 2, 60 + respawns / 10)
        assert master.group()["restarts"] >= respawns
        # The least of a few looks, since the master opens a descriptor now and then.
        return [(part.memory_info().rss, min(part.num_fds() for _ in range(200))) for part in parts]

    total = pytestconfig.getoption("respawns")
    early, late = footprint_after(300), footprint_after(300 + total)
    print(f"\nbytes and descriptors of master and template: {early}; {total} respawns on: {late}")
    for part, (memory, descriptors), (later_memory, _) in zip(parts, early, late, strict=True):
        assert later_memory - memory < 1 << 20
        # The connection of the last status request, or the last fork's pipes, may not be closed yet.
        until(lambda part=part, descriptors=descriptors: part.num_fds() <= descriptors)
    assert os.path.getsize(lab.dir / "lives") >= 300 + total
