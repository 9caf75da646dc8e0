"""Answering a 0.1 master, which has the new release import the app before `aproc restart`."""

from aproc._config.settings import GroupSettings
from aproc._wire.kinds import kind_of
from aproc._wire.messages import UPGRADED, Caller, Define, Load, Loaded, LogStyle
from aproc.child.plan import Plan, runner_of
from aproc.child.setup import move_in
from aproc.errors import AprocError


def try_app(request: Load) -> Loaded:
    if request.number > 1:  # a reload or a respawn, which would go on to ask for workers
        raise AprocError(UPGRADED)
    settings = GroupSettings.restore(request.settings)
    kind = kind_of(settings)
    plan = Plan(Define(0, request.settings, kind.name, 1, Caller(), LogStyle()))
    runner = runner_of(kind)
    move_in(settings.chdir, settings.chdir, settings.user, settings.env)
    if kind.program:
        runner.check(plan)
    if request.preload:
        plan.enter()
        for each in plan.python_kinds:
            plan.load(each)
    return Loaded()
