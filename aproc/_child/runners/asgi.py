"""A worker that serves an ASGI app."""

import inspect

from aproc._child.http import options
from aproc._child.http.server import HttpServer
from aproc._child.loading.importing import import_django_urls
from aproc._child.plan import Entry, Plan
from aproc._child.runners.function import find, wrong_interface
from aproc._child.worker.internals import Internals
from aproc._functions import takes, web_interface
from aproc.errors import AprocError


def load(plan: Plan) -> Entry:
    target = plan.settings.job
    # As under uvicorn, this comes before the import, so that the app's own logging set-up wins.
    config = options.configure(plan)
    app = find(plan)() if config.factory else find(plan)
    if web_interface(app) == "wsgi":
        raise wrong_interface(target, "wsgi", "use")
    if not takes(app, 3):
        raise AprocError(f"{target} is not an ASGI app, which takes (scope, receive, send)")
    import_django_urls()
    options.install(plan, config, app)
    # This has uvicorn's middleware round it, which is quicker to call through its bound method.
    loaded = config.loaded_app
    loaded = loaded.__call__ if inspect.ismethod(loaded.__call__) else loaded

    async def serve(internals: Internals) -> None:
        await HttpServer(internals, config, loaded, options.access_log(plan)).run()

    return serve
