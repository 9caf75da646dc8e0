"""Slots, services and deploys under any sequence of commands and faults, with no process."""

import asyncio
import signal
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import World, spec

from aproc._master.deploy import deploys, single_groups
from aproc._wire.messages import DrainBegun
from aproc.errors import AprocError, StartError

SORTS = {
    "web": {"count": 3},
    "rolling": {"count": 3, "surge": 1},
    "shards": {"count": 2, "surge": 0},
    "single": {"singleton": True},
}
GROUP = st.sampled_from(list(SORTS))
WORKING = st.sampled_from(["good", "lingers"])
BROKEN = st.sampled_from(["crashes", "hangs"])
STEP = st.one_of(
    st.tuples(st.just("reload"), GROUP, WORKING | BROKEN),
    st.tuples(st.just("scale"), GROUP, st.integers(1, 4)),
    st.tuples(st.sampled_from(["stop", "start"]), GROUP),
    st.tuples(st.sampled_from(["crash", "terminate", "retire"]), GROUP, st.integers(0, 9)),
    st.tuples(st.just("kill_template"), st.integers(0, 9)),
)
PAUSE = st.sampled_from([0, 0, 0.05, 0.25, 1, 4])


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("APROC_RUN_DIR", str(tmp_path / "run"))


def specs(**codes):
    return [spec(name, codes.get(name, "good"), **sort) for name, sort in SORTS.items()]


async def carry_out(world, verb, *args):
    tree = world.tree
    with suppress(AprocError):
        if verb == "reload":
            await deploys.reload(tree, lambda: specs(**{args[0]: args[1]}))
        elif verb == "scale":
            await tree.scale(args[0], lambda _: args[1])
        elif verb in ("stop", "start"):
            act = single_groups.stop_groups if verb == "stop" else single_groups.start_groups
            await tree.operate(act(tree, [args[0]]))
        elif verb == "kill_template" and (found := world.templates()):
            world.signal(found[args[0] % len(found)].pid, signal.SIGKILL)
        elif verb == "retire" and (found := list(tree.groups[args[0]].workers)):
            found[args[1] % len(found)].retire("it asked to")
        elif verb in ("crash", "terminate") and (found := world.workers(args[0])):
            victim = found[args[1] % len(found)]
            if verb == "terminate":
                victim.say(DrainBegun("it received SIGTERM", 15))
            world.signal(victim.pid, signal.SIGKILL if verb == "crash" else signal.SIGTERM)


@settings(max_examples=150)
@given(st.lists(st.tuples(STEP, PAUSE), max_size=10))
def test_every_command_returns_and_the_wanted_counts_are_reached(steps):
    async def play():
        commands = []
        for step, pause in steps:
            commands.append(asyncio.create_task(carry_out(world, *step)))
            await asyncio.sleep(pause)
        await asyncio.gather(*commands)
        # A group that was stopped during a deploy has taken its code unproved.
        await carry_out(world, "reload", "web", "good")

    with pytest.MonkeyPatch.context() as patch, World(patch) as world:
        world.run(deploys.start(world.tree, specs()))
        world.run(play())
        world.wait(60)
        for name, group in world.tree.groups.items():
            found = sorted((each.fork.slot, each.generation) for each in world.workers(name))
            count = group.count if group.is_wanted else 0
            assert found == [(index, group.generation.number) for index in range(count)]
        assert world.tree.ready


@settings(max_examples=40)
@given(GROUP, BROKEN, WORKING, st.integers(1, 4))
def test_a_refused_deploy_changes_nothing(culprit, flaw, old_code, count):
    def state():
        groups = world.tree.status().groups
        workers = sorted((e.group, e.fork.slot, e.generation, e.code) for e in world.workers())
        return workers, [(each.name, each.count, each.generation, each.ready) for each in groups]

    with pytest.MonkeyPatch.context() as patch, World(patch) as world:
        world.run(deploys.start(world.tree, specs(**dict.fromkeys(SORTS, old_code))))
        world.run(world.tree.scale("web", lambda _: count))
        before = state()
        with pytest.raises(StartError, match=f"the new {culprit}"):
            world.run(deploys.reload(world.tree, lambda: [*specs(**{culprit: flaw}), spec("new")]))
        world.wait(30)
        assert state() == before


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(SORTS.values())), WORKING | BROKEN), max_size=4))
def test_a_group_can_become_any_other_sort_without_an_overlap(versions):
    with pytest.MonkeyPatch.context() as patch, World(patch) as world:
        world.run(deploys.start(world.tree, [spec("one", count=2)]))
        for sort, code in versions:
            with suppress(StartError):
                world.run(deploys.reload(world.tree, lambda: [spec("one", code, **sort)]))
        world.wait(30)
        assert len(world.workers()) == world.tree.groups["one"].count
        assert {each.code for each in world.workers()} <= {"good", "lingers"}


def test_a_reload_never_lowers_the_number_of_ready_workers(monkeypatch):
    async def reload_and_watch():
        reloading = asyncio.create_task(deploys.reload(world.tree, lambda: [spec("web", count=4)]))
        while not reloading.done():
            (group,) = world.tree.status().groups
            assert sum(each.state == "ready" for each in group.workers) >= 4
            await asyncio.sleep(0.01)

    with World(monkeypatch) as world:
        world.run(deploys.start(world.tree, [spec("web", count=4)]))
        world.run(reload_and_watch())


def test_a_cron_group_skips_the_ticks_that_fall_in_a_run(monkeypatch):
    with World(monkeypatch) as world:
        world.run(deploys.start(world.tree, [spec("tick", cron="* * * * * *", timezone="UTC")]))
        world.wait(60)
        (group,) = world.tree.status().groups
        assert (group.jobs, group.skipped) == (pytest.approx(20, abs=1), pytest.approx(40, abs=1))
