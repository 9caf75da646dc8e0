"""The life of one worker as the master sees it: `step(life, event, now)`, and no I/O.

    starting -> ready -> draining -> exited        any phase may be skipped

Three things hold for every order of events. The phase only moves forward. `Change.EXITED` is
announced once, after which nothing happens. And a worker that has been asked to end always has a
deadline, so no drain can last for ever. docs/architecture.md has the same rules as a table.
"""

import signal
from math import inf

from aproc._life.life import (
    Action,
    Await,
    Cancel,
    Change,
    Deadline,
    Drain,
    DumpAndKill,
    EndLeftovers,
    Event,
    Force,
    Kill,
    KillTemplate,
    Life,
    LogLongDrain,
    Notice,
    Observed,
    Phase,
    RunCheck,
    ShowStacks,
    Signal,
    Terms,
)
from aproc._life.verdicts import IN_THE_FOREGROUND, cutting_off, judge
from aproc._text import seconds
from aproc._wire import signals
from aproc._wire.kinds import OnStop, Ready
from aproc._wire.messages import (
    DrainBegun,
    Ending,
    Exited,
    Forked,
    ForkFailed,
    Milestone,
    PleaseDrain,
    Reached,
    Retire,
    Running,
)

READY_AGE = 1.0  # a worker that never announces itself is ready after running this long
_LOOK_AGAIN = 0.1  # seconds between two looks at the open jobs of a patient drain
_TEMPLATE_ANSWER = 1.0  # seconds that a template has to report a fork or an exit
_MASTER_WAS_PAUSED = 1.0  # a deadline that is this late means that the master was itself stopped


Step = tuple[Life, list[Action]]


def begin(terms: Terms, now: float) -> Life:
    return _wait(Life(terms, now, None), Await.READINESS, terms.start_timeout, now)


def due(life: Life) -> float:
    """When `Notice.TICK` is next needed."""
    if life.exit:
        return inf
    ages = life.old_enough_at if life.phase is Phase.STARTING and not life.is_old_enough else inf
    return min(life.deadline.at if life.deadline else inf, ages, life.status_by)


def began(life: Life, ready_at: float) -> float:
    """When the worker's own code began to run, as far as the master knows. Imports do not count."""
    return min(life.old_enough_at - READY_AGE, ready_at)


def step(life: Life, event: Event, now: float) -> Step:
    """The life after an event, and what to do about it, in order."""
    if life.exit:
        return life, []
    match event:
        case Observed():
            return life._replace(seen=event), []
        case Forked() if not life.forked:
            return _forked(life, now)
        case Running() if life.old_enough_at == inf:
            return life._replace(old_enough_at=now + READY_AGE), []
        # A replacement must match this worker's milestone, and might never reach one that only a
        # shutdown triggers. So milestones that are reached while draining are ignored.
        case Reached(milestone) if life.phase < Phase.DRAINING:
            return _ready_if_proven(life._replace(reached=max(life.reached, milestone)))
        case Retire(reason) if life.retiring is None:
            return life._replace(retiring=reason or "it asked to retire"), [Change.RETIRING]
        case Drain():
            return _drain(life, event, now)
        case DrainBegun(reason, number) if life.phase < Phase.DRAINING:
            life = life._replace(drains_unasked=True, drained_by=number)
            life = _draining(life, reason or "it left", now)
            return life, [PleaseDrain(), Change.DRAINING]
        case Ending() if not life.ending:
            return _await_process_exit(life._replace(ending=event), now), []
        case Cancel(reason):
            return _cancel(life, reason, now)
        case DumpAndKill(reason):
            return _dump_and_kill(life, reason)
        case Kill(reason):
            return _kill(life, reason, now)
        case Notice.VANISHED:
            return _expect_status(life._replace(vanished=True), now), []
        case Notice.CHECK_PASSED if life.checking:
            return _ready_if_proven(life._replace(terms=life.terms._replace(checked=False)))
        # A master that adopts orphans is now the worker's parent, and will reap it when it ends.
        case Notice.TEMPLATE_LOST if life.forked:
            return _expect_status(life._replace(orphaned=True), now), []
        case Notice.TEMPLATE_LOST:
            return _end(life._replace(verdict="could not be started: its template died"), None)
        case ForkFailed(reason=reason) if not life.forked:
            return _end(life._replace(verdict=f"could not be started: {reason}"), None)
        case Exited(code=0, is_a_daemon=True) if life.phase is Phase.STARTING:
            reason = f"it put itself in the background. {IN_THE_FOREGROUND}"
            return _end(life._replace(ending=Ending(1, reason)), 0)
        case Exited(code=code):
            return _end(life, code)
        case Notice.TICK:
            return _tick(life, now)
    return life, []


def _wait(life: Life, of: Await, span: float, now: float) -> Life:
    return life._replace(deadline=Deadline(of, now + span, span))


def _expect_status(life: Life, now: float) -> Life:
    """Set how long to wait for the exit code of a worker whose process has ended.

    A template normally reports that at once. But it first waits for the processes that a program or
    a batch has left running, so then the wait is longer.
    """
    terms, may_linger = life.terms, not life.orphaned and life.force is not Force.KILLED
    if not life.vanished or (may_linger and terms.kind.program and life.phase is Phase.DRAINING):
        return life._replace(status_by=inf)
    more = terms.grace + terms.kill_after if may_linger and terms.kind.is_a_users_batch else 0
    return life._replace(status_by=now + (0.01 if life.orphaned else _TEMPLATE_ANSWER + more))


def _has_only_leftovers(life: Life) -> bool:
    """Whether this is a batch whose top process has ended, while others that it started run on.

    Such a batch already has its exit code. The exception is a program under `aproc once` that was
    told to stop, which counts as running until all its processes have gone.
    """
    kind = life.terms.kind
    is_halted = kind.program and kind.foreground and life.phase is Phase.DRAINING
    return kind.is_a_users_batch and life.vanished and not (is_halted or life.orphaned)


def _end_leftovers(life: Life, now: float) -> Step:
    """Have the template end what a batch has left running.

    It gets only half of `kill_after` for that, so that its report reaches us within the whole.
    """
    span = max(life.terms.kill_after, _LOOK_AGAIN)
    life = life._replace(status_by=min(life.status_by, now + span))
    return life, [EndLeftovers(span / 2)]


def _forked(life: Life, now: float) -> Step:
    life = life._replace(forked=True)
    # A program cannot tell us when its own code begins, so its age counts from the fork.
    if life.terms.kind.program:
        life = life._replace(old_enough_at=now + READY_AGE)
    life, more = _ready_if_proven(life)
    return life, [Change.SPAWNED, *more]


def _ready_if_proven(life: Life) -> Step:
    """Move a starting worker to `READY`, if it now meets every condition for that."""
    terms = life.terms
    proven = life.reached is Milestone.ANNOUNCED or (
        life.is_old_enough and life.reached >= terms.required_milestone
    )
    may_become_ready = life.phase is Phase.STARTING and life.force is Force.NONE and not life.ending
    if not (life.forked and may_become_ready and (proven or terms.kind.ready is Ready.AT_FORK)):
        return life, []
    if terms.checked:
        return life._replace(checking=True), [] if life.checking else [RunCheck()]
    return life._replace(phase=Phase.READY, was_ready=True, deadline=None), [Change.READY]


def _draining(life: Life, reason: str, now: float) -> Life:
    life = _expect_status(life._replace(phase=Phase.DRAINING, drained=reason), now)
    return _wait(life, Await.DRAIN, life.terms.grace, now) if life.force is Force.NONE else life


def _drain(life: Life, order: Drain, now: float) -> Step:
    terms, kind = life.terms, life.terms.kind
    grace, kill_after = map(min, order.within, (terms.grace, terms.kill_after))
    life = life._replace(terms=terms._replace(grace=grace, kill_after=kill_after))
    if life.phase is Phase.DRAINING:
        if not life.patient or order.patient or life.force is not Force.NONE:
            return life, []
        life = _wait(life._replace(patient=False), Await.DRAIN, life.terms.grace, now)
        return life, [PleaseDrain()]
    life = _draining(life._replace(patient=order.patient), order.reason, now)
    actions: list[Action] = [PleaseDrain(order.patient)]
    if not (kind.program and kind.on_stop is OnStop.LET_FINISH):
        actions.append(Signal(order.signal or terms.stop_signal, group=order.to_all))
    return life, [*actions, Change.DRAINING]


def _await_process_exit(life: Life, now: float) -> Life:
    """Set a deadline for a worker whose function has ended, but whose process has not.

    A thread or a task may keep the process alive. After a crash it gets only `kill_after`, so that
    its replacement starts soon. Otherwise it gets `grace` too.
    """
    assert life.ending
    terms = life.terms
    if life.phase is Phase.DRAINING or life.force is not Force.NONE:
        return life
    if terms.kind.batch and life.phase is Phase.READY:
        return life
    crashed = life.ending.code and not life.seen.open_jobs
    return _wait(life, Await.PROCESS_EXIT, terms.kill_after + (0 if crashed else terms.grace), now)


def _cancel(life: Life, reason: str, now: float) -> Step:
    if life.force is not Force.NONE:
        return life, []
    if _has_only_leftovers(life):
        return _end_leftovers(life, now)
    terms = life.terms
    verdict = f"was cancelled because {reason}{cutting_off(life.seen.open_jobs)}"
    life = life._replace(force=Force.CANCELLED, cancel_reason=reason, verdict=verdict)
    life = _wait(life, Await.CANCELLATION, terms.kill_after, now)
    cancel = Signal(terms.stop_signal, group=True) if terms.kind.program else Signal(signals.CANCEL)
    if life.phase is Phase.DRAINING:
        return life, [cancel]
    return _draining(life, reason, now), [cancel, Change.DRAINING]


def _dump_and_kill(life: Life, reason: str) -> Step:
    if life.force >= Force.DUMPING:
        return life, []
    return life._replace(force=Force.DUMPING, deadline=None), [ShowStacks(reason)]


def _kill(life: Life, reason: str, now: float) -> Step:
    verdict = f"was killed because {reason}{cutting_off(life.seen.open_jobs)}"
    life = _expect_status(life._replace(force=Force.KILLED, verdict=verdict, deadline=None), now)
    if not life.forked:
        life = _wait(life, Await.FORK, _TEMPLATE_ANSWER, now)
    return life, [Signal(signal.SIGKILL, group=True)]


def _end(life: Life, code: int | None) -> Step:
    terms = life.terms
    obeys = terms.stop_signal if terms.kind.program else None
    outcome = judge(code, life.ending, life.verdict, life.drained, obeys, life.seen.open_jobs)
    return life._replace(phase=Phase.EXITED, exit=outcome, deadline=None), [Change.EXITED]


def _tick(life: Life, now: float) -> Step:
    if now >= life.status_by:
        return _end(life, None)
    if now >= life.old_enough_at and not life.is_old_enough and life.phase is Phase.STARTING:
        return _ready_if_proven(life._replace(is_old_enough=True))
    if not (deadline := life.deadline) or now < deadline.at:
        return life, []
    # A deadline this late means that the master was paused. The worker probably was too, so it gets
    # more time.
    if now - deadline.at >= _MASTER_WAS_PAUSED:
        return life._replace(deadline=deadline._replace(at=now + min(deadline.span, 5))), []
    return _overdue(life._replace(deadline=None), deadline.of, now)


def _overdue(life: Life, of: Await, now: float) -> Step:
    terms = life.terms
    match of:
        case Await.READINESS if life.seen.output_blocked:
            return _wait(life, of, terms.start_timeout, now), []
        case Await.READINESS:
            limit = seconds(terms.start_timeout)
            hint = "; its ready_check never passed" if life.checking else terms.ready_hint
            return _dump_and_kill(life, f"it was not ready within {limit} (start_timeout){hint}")
        case Await.DRAIN | Await.OPEN_JOBS if life.patient and now < life.seen.wait_until:
            has_just_passed_grace = of is Await.DRAIN
            actions: list[Action] = [LogLongDrain()] if has_just_passed_grace else []
            return _wait(life, Await.OPEN_JOBS, _LOOK_AGAIN, now), actions
        # Its jobs have ended, so it now gets `grace` for its clean-up.
        case Await.OPEN_JOBS if not life.seen.wait_until:
            return _wait(life, Await.DRAIN, terms.grace, now), []
        case Await.OPEN_JOBS:
            return _cancel(life, "it still had work in hand an hour into the drain", now)
        case Await.DRAIN:
            return _cancel(life, f"it had not drained after {seconds(terms.grace)} (grace)", now)
        case Await.CANCELLATION:
            later = f"and was still running {seconds(terms.kill_after)} later (kill_after)"
            return _dump_and_kill(life, f"{life.cancel_reason}, {later}")
        case Await.PROCESS_EXIT:
            return _dump_and_kill(
                life, "it had ended, but a task, a thread or an exit hook had not"
            )
        case Await.FORK:
            return life, [] if life.forked else [KillTemplate()]
