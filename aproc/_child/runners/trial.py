"""A helper that tries a generation's code, tells the master what it found, and ends.

A deploy needs one only for code that no new worker will run in time, such as a cron job's.
`aproc check` and `aproc profile` use one to import the app.
"""

import os
from functools import partial
from typing import NoReturn

from aproc._child.drain.loop_list import list_loops
from aproc._child.loading import dry_run, entering, profiling
from aproc._child.plan import Entry, Plan
from aproc._child.worker import exits
from aproc._child.worker.internals import Internals
from aproc._wire.kinds import FUNCTION
from aproc._wire.messages import Depth, LoopList, Trouble


def load(plan: Plan) -> Entry:
    return partial(_try, plan)


def _try(plan: Plan, internals: Internals) -> NoReturn:
    assert plan.fork
    depth, channel = plan.fork.depth, plan.fork.channel
    if depth is Depth.PROFILE:
        internals.tell(profiling.profile(plan, channel, partial(_import, plan, internals)))
    else:
        with entering.import_of(plan, channel, is_whole=False):
            if depth is Depth.IMPORT:
                _import(plan, internals)
            else:
                _compile(plan, internals)
    internals.ctx.ready()
    exits.run_hooks()  # they may undo what the import did
    os._exit(0)


def _import(plan: Plan, internals: Internals) -> None:
    if plan.kind.batch:  # importing a cron script may run its job
        return _compile(plan, internals)
    for kind in plan.python_kinds:
        plan.load(kind)
    if plan.kind is FUNCTION:
        internals.tell(LoopList(list_loops(plan.function, plan.project)))


def _compile(plan: Plan, internals: Internals) -> None:
    for target in plan.settings.targets:
        script = dry_run.Script(target)
        if plan.kind.batch and (doubt := script.try_imports()):
            internals.tell(Trouble(doubt))
