"""A worker that serves an ASGI app."""

from functools import partial

from aproc._functions import takes, web_interface
from aproc.child.loading.importing import finish_a_site
from aproc.child.plan import Entry, Plan
from aproc.child.runners.function import find, wrong_interface
from aproc.child.worker import http, http_options
from aproc.errors import AprocError


def load(plan: Plan) -> Entry:
    target = plan.settings.job
    # Before the import, as under uvicorn, so that the app's own logging set-up has the last word.
    config = http_options.configure(plan)
    app = find(plan)() if config.factory else find(plan)
    if web_interface(app) == "wsgi":
        raise wrong_interface(target, "wsgi", "use")
    if not takes(app, 3):
        raise AprocError(f"{target} is not an ASGI app, which takes (scope, receive, send)")
    finish_a_site()
    http_options.install(plan, config, app)
    return partial(http.serve, config=config)
