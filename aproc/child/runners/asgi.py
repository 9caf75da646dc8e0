"""A worker that serves an ASGI app."""

from functools import partial

from aproc._functions import takes
from aproc.child.loading import importing
from aproc.child.plan import Entry, Plan
from aproc.child.worker import http
from aproc.errors import AprocError


def load(plan: Plan) -> Entry:
    settings = plan.settings
    # Before the import, as under uvicorn, so that the app's own logging set-up has the last word.
    config = http.configure(plan)
    app = importing.resolve(settings.job)
    if not callable(app) or not (config.factory or takes(app, 3)):
        raise AprocError(f"{settings.job} is not an ASGI app, which takes (scope, receive, send)")
    http.install(config, app() if config.factory else app)
    return partial(http.serve, config=config)
