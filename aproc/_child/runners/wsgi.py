"""A worker that serves a WSGI app."""

from contextlib import closing

from aproc._child.http import options
from aproc._child.http.server import HttpServer
from aproc._child.http.wsgi import Bridge
from aproc._child.loading.importing import import_django_urls
from aproc._child.plan import Entry, Plan
from aproc._child.runners.function import find, wrong_interface
from aproc._child.worker.internals import Internals
from aproc._child.worker.threads import Threads, threads_are_real
from aproc._functions import is_async, takes, web_interface
from aproc.errors import AprocError

# As under gunicorn, requests are logged only if that is asked for.
_DEFAULTS = {"access_log": False, "lifespan": "off", "ws": "none", "interface": "asgi3"}


def load(plan: Plan) -> Entry:
    settings = plan.settings
    config = options.configure(plan, **_DEFAULTS)
    app = find(plan)() if config.factory else find(plan)
    if web_interface(app) == "asgi" and not takes(app, 2):
        raise wrong_interface(settings.job, "asgi", "use")
    if not takes(app, 2) or is_async(app):
        raise AprocError(f"{settings.job} is not a WSGI app, which takes (environ, start_response)")
    import_django_urls()
    if not threads_are_real():
        raise AprocError(
            f"{settings.job} has patched threading, as gevent and eventlet do, but wsgi needs real"
            " threads; leave the patch out, or run gunicorn with that worker class as a command"
        )
    bridge = Bridge(app, settings, config)
    options.install(plan, config, bridge.handle)

    async def serve(internals: Internals) -> None:
        with closing(Threads(internals, settings.threads)) as threads:
            bridge.start(threads)
            log = options.access_log(plan)
            await HttpServer(internals, config, bridge.handle, log, threads).run()

    return serve
