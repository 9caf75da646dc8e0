"""A worker's life over any order of events, on a clock that the test holds, with no process."""

import signal
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aproc._life import lifecycle as lc
from aproc._life.life import (
    Cancel,
    Change,
    Drain,
    DumpAndKill,
    Force,
    Kill,
    KillTemplate,
    Notice,
    Observed,
    Phase,
    ShowStacks,
    Signal,
    Terms,
)
from aproc._wire import kinds, signals
from aproc._wire import messages as m
from aproc._wire.messages import Milestone

GRACE, KILL_AFTER, START = 20, 5, 60
FORKED, ANNOUNCED = m.Forked(1, 42), m.Reached(Milestone.ANNOUNCED)


class Story:
    """Feeds one life as the master does, and keeps each action with its time."""

    def __init__(self, kind=kinds.FUNCTION, required_milestone=Milestone.NONE, checked=False):
        self.now, self.actions = 0.0, []
        self.life = lc.begin(
            Terms(kind, required_milestone, START, GRACE, KILL_AFTER, checked=checked), 0
        )

    def feed(self, *events):
        for event in events:
            before = self.life
            self.life, actions = lc.step(before, event, self.now)
            assert self.life.phase >= before.phase and self.life.force >= before.force
            assert not (before.exit and actions)
            self.actions += [(self.now, action) for action in actions]
            for action in actions:
                if isinstance(action, ShowStacks):
                    self.feed(Kill(action.reason))
        return self

    def wait(self, seconds):
        end = self.now + seconds
        while (due := lc.due(self.life)) <= end:
            self.now = max(due, self.now)
            self.feed(Notice.TICK)
        self.now = end
        return self

    def signals(self):
        return [(round(at), a.number) for at, a in self.actions if isinstance(a, Signal)]

    def changes(self):
        return [action for _, action in self.actions if isinstance(action, Change)]


EVENTS = st.one_of(
    st.sampled_from([FORKED, m.Running(), m.Retire("r"), m.DrainBegun("l"), m.ForkFailed(1, "f")]),
    st.sampled_from([*Notice, Cancel("c"), DumpAndKill("c"), Kill("k")]),
    st.builds(m.Reached, st.sampled_from(Milestone)),
    st.builds(Drain, st.just("d"), st.booleans(), st.none(), st.sampled_from([(inf, inf), (0, 1)])),
    st.builds(m.Ending, st.integers(0, 1)),
    st.builds(m.Exited, st.just(1), st.sampled_from([0, 1, -9, -15])),
    st.builds(Observed, st.integers(0, 2), st.sampled_from([0, 50, 200]), st.booleans()),
    st.sampled_from([0.3, 2, 30]),
)
STORIES = st.tuples(
    st.sampled_from(list(kinds.KINDS.values())),
    st.sampled_from(Milestone),
    st.booleans(),
    st.lists(EVENTS, max_size=14),
)


def tell(kind, required_milestone, checked, events):
    story = Story(kind, required_milestone, checked)
    for event in events:
        story.wait(event) if isinstance(event, int | float) else story.feed(event)
    return story


@settings(max_examples=600)
@given(STORIES)
def test_each_change_is_announced_at_most_once_and_the_exit_last(script):
    story = tell(*script).feed(m.Exited(1, 0))
    changes = story.changes()
    assert len(changes) == len(set(changes)) and story.actions[-1][1] is Change.EXITED
    order = [Change.SPAWNED, Change.READY, Change.EXITED]
    assert [c for c in changes if c in order] == [c for c in order if c in changes]
    assert Change.READY not in changes or Change.SPAWNED in changes
    assert lc.due(story.life) == inf


@settings(max_examples=600)
@given(STORIES)
def test_whatever_came_before_a_stop_ends_in_a_kill_on_time(script):
    story = tell(*script).feed(Drain("stop")).wait(GRACE + KILL_AFTER + 0.2)
    assert story.life.exit or signal.SIGKILL in [number for _, number in story.signals()]


@settings(max_examples=300)
@given(STORIES)
def test_nobody_is_ready_short_of_its_milestone_and_force_is_always_a_failure(script):
    life = tell(*script).feed(m.Exited(1, 0)).life
    if life.was_ready and life.terms.kind.ready is not kinds.Ready.AT_FORK:
        assert life.reached >= life.terms.required_milestone
        assert not script[2] or Notice.CHECK_PASSED in script[3]
    assert life.exit.failed or life.force is Force.NONE


def test_a_drain_asks_then_cancels_then_kills():
    story = Story().feed(FORKED, ANNOUNCED, Drain("stop")).wait(100)
    assert story.signals() == [(0, signal.SIGTERM), (20, signals.CANCEL), (25, signal.SIGKILL)]


def test_a_patient_drain_waits_for_jobs_and_then_gives_grace_again():
    story = Story().feed(FORKED, ANNOUNCED, Observed(1, 3600), Drain("reload", patient=True))
    story.wait(100).feed(Observed()).wait(100)
    assert story.signals()[:2] == [(0, signal.SIGTERM), (120, signals.CANCEL)]


def test_a_stop_ends_the_patience_of_a_drain():
    story = Story().feed(FORKED, ANNOUNCED, Observed(1, 3600), Drain("reload", patient=True))
    assert story.wait(100).feed(Drain("stop")).wait(21).signals()[-1] == (120, signals.CANCEL)


@pytest.mark.parametrize("required_milestone", Milestone)
def test_age_makes_a_worker_ready_only_once_it_has_reached_its_milestone(required_milestone):
    story = Story(required_milestone=required_milestone).feed(FORKED, m.Running()).wait(2)
    assert (story.life.phase is Phase.READY) == (required_milestone is Milestone.NONE)
    assert story.feed(m.Reached(required_milestone)).life.phase is Phase.READY


def test_time_in_which_the_master_was_stopped_counts_against_nobody():
    story = Story().feed(FORKED, ANNOUNCED, Drain("stop"))
    story.now = 1000
    assert story.feed(Notice.TICK).signals() == [(0, signal.SIGTERM)]
    assert story.wait(6).signals()[-1] == (1005, signals.CANCEL)


def test_a_template_that_does_not_fork_is_killed():
    assert isinstance(Story().wait(START + 2).actions[-1][1], KillTemplate)


def test_a_draining_program_is_not_over_when_its_top_process_is():
    story = Story(kinds.PROGRAM).feed(FORKED, Notice.VANISHED, Drain("stop")).wait(GRACE - 1)
    assert not story.life.exit and story.wait(KILL_AFTER + 3).life.exit.failed
