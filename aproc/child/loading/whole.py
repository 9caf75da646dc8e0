"""`preload = true`: importing the whole app in the template."""

from aproc._wire.messages import CHANNEL_FD, Done
from aproc.child.loading import heap
from aproc.child.loading.descriptors import kept_open
from aproc.child.loading.leftovers import Leftovers
from aproc.child.plan import Plan
from aproc.child.worker import exits


def import_app(plan: Plan) -> Done:
    """The user vouches for what the import leaves, so that is only reported."""
    leftovers = Leftovers()
    plan.enter()
    with heap.few_collections():
        with kept_open(CHANNEL_FD):
            for kind in plan.python_kinds:
                plan.load(kind)
        plan.pin(read=[])  # no worker imports it again
        plan.use_sources()
        leftovers.look(plan.settings.job, closely=True)
        found = leftovers.lasting()
        exits.before_forking(leftovers.files_are_open)
        heap.keep_all()
    return Done(found or None)
