"""One small site in Flask and in Django, for the WSGI servers."""

import itertools
import os
import time

from service import announce

MEGABYTE = b"x" * 2**20
_turns = itertools.count()


def sometimes_slow():
    if not next(_turns) % 50:
        time.sleep(0.2)
    return "ok"


def size_of(stream):
    return str(sum(map(len, iter(lambda: stream.read(1 << 16), b""))))


def in_flask():
    import flask

    app = flask.Flask(__name__)
    app.add_url_rule("/", "home", lambda: {"ok": True})
    app.add_url_rule("/large", "large", lambda: MEGABYTE)
    app.add_url_rule("/slow", "slow", sometimes_slow)
    app.add_url_rule("/upload", "upload", lambda: size_of(flask.request.stream), methods=["POST"])
    return app


def in_django():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import JsonResponse
    from django.urls import path

    common = ["django.middleware.common.CommonMiddleware"]
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=common)
    urlpatterns.append(path("", lambda request: JsonResponse({"ok": True})))
    return get_wsgi_application()


urlpatterns = []
app = in_django() if os.environ["BENCH_APP"] == "Django" else in_flask()
announce()
