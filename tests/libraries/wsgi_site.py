"""A WSGI app with a path for each thing that gunicorn's users rely on, and two frameworks."""

import io
import json
import os

import django
import flask
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse
from django.urls import path

events = []
LENGTH = ("Content-Length", "2")
SHOWN = (
    *("PATH_INFO", "QUERY_STRING", "REMOTE_ADDR", "REQUEST_METHOD", "SCRIPT_NAME", "RAW_URI"),
    *("SERVER_PROTOCOL", "CONTENT_TYPE", "wsgi.url_scheme"),
)


def commit_afterwards():
    try:
        yield b"ok"
        events.append("committed")
    finally:
        events.append("closed")


def fail_midway():
    yield b"o"
    raise ValueError("midway")


def plain(environ, start):
    status, headers, body = "200 OK", [LENGTH], [b"ok"]
    match environ["PATH_INFO"].split("/")[1]:
        case "after":
            body = commit_afterwards()
        case "events":
            headers, body = [], [" ".join(events).encode()]
        case "empty":
            status = "204 No Content"
        case "unchanged":
            status = "304 Not Modified"
        case "relayed":
            headers = [("Transfer-Encoding", "chunked"), ("Keep-Alive", "timeout=5"), LENGTH]
        case "long":
            body = [b"ok, and more"]
        case "stream":
            headers, body = [], iter([b"", b"a", b"b"])
        case "midway":
            headers, body = [], fail_midway()
        case "raise":
            raise ValueError("early")
        case "status":
            status = "999 Odd"
        case "reason":
            status = "200 Fine"
        case "split":
            headers.append(("X-A", "a\r\nX-B: b"))
        case "write":
            start(status, headers)(b"ok")
            return []
        case "file":
            body = environ["wsgi.file_wrapper"](io.BytesIO(b"ok"))
            headers.append(("X-Is", str(isinstance(body, environ["wsgi.file_wrapper"]))))
        case "environ":
            shown = {k: v for k, v in environ.items() if k in SHOWN or k.startswith("HTTP_X")}
            shown["body"] = environ["wsgi.input"].read().decode()
            headers, body = [], [json.dumps(shown, sort_keys=True).encode()]
    start(status, headers)
    return body


def cookies(request):
    response = HttpResponse("ok")
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    return response


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x")
django.setup()
urlpatterns = [
    path("django/cookies", cookies),
    path("django/empty", lambda request: JsonResponse({}, status=204)),
]

with_flask = flask.Flask(__name__)
with_flask.config["USE_X_SENDFILE"] = True
with_flask.get("/flask/sendfile")(lambda: flask.send_file(os.path.abspath("wsgi_site.py")))

APPS = {"django": get_wsgi_application(), "flask": with_flask}


def application(environ, start):
    return APPS.get(environ["PATH_INFO"].split("/")[1], plain)(environ, start)
