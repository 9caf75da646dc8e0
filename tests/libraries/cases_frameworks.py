"""Web frameworks, schedulers and their like."""

from case import Case

DJANGO = """
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
from django.core.asgi import get_asgi_application
application = get_asgi_application()
"""
SETTINGS = """
import os
SECRET_KEY = "secret"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "app"
TIME_ZONE = "Asia/Tokyo"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""
GET = """
import httpx
async def get(path):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(application), base_url="http://shop") as client:
        return (await client.get(path)).json()
"""


def channels(layer):
    return Case(
        "django.db.models channels.layers channels_redis",
        DJANGO
        + """
import asyncio
from channels.layers import get_channel_layer
layer = get_channel_layer()
async def start():
    global name, listening
    name = await layer.new_channel()
    await layer.group_add("room", name)
    listening = asyncio.create_task(listen())
async def listen():
    while True:
        probe.heard((await layer.receive(name))["text"])
def own(): return {"channel": name}
async def broadcast(text): await layer.group_send("room", {"type": "chat", "text": text})
""",
        server="redis",
        files={
            "settings.py": SETTINGS
            + f'CHANNEL_LAYERS = {{"default": {{"BACKEND": "{layer}", "CONFIG": {{"hosts": [os.environ["REDIS_URL"]]}}}}}}'
        },
    )


CASES = {
    "django": Case(
        "django.db.models django.http django.core.handlers.asgi django.urls httpx",
        DJANGO
        + GET
        + """
import time
from django.contrib.auth.models import User
from django.http import JsonResponse
from django.urls import path
from django.utils.crypto import get_random_string
boot = get_random_string(12)
urlpatterns = [path("", lambda request: JsonResponse([time.tzname[0], User._meta.label], safe=False))]
def same(): return get("/")
def own(): return {"boot": boot}
""",
        expect=["JST", "auth.User"],
        files={"settings.py": SETTINGS},
    ),
    "django-configure": Case(
        "django.db.models django.template",
        """
        import django
        from django.conf import settings
        settings.configure(
            INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.humanize"],
            TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
            LANGUAGE_CODE="de",
            LOGGING={
                "version": 1,
                "disable_existing_loggers": False,
                "handlers": {"file": {"class": "logging.FileHandler", "filename": "received"}},
                "loggers": {"django": {"handlers": ["file"]}},
            },
        )
        django.setup()
        import logging
        from django.template import Context, Template
        def same(): return Template("{% load humanize %}{{ 1234567|intcomma }}").render(Context())
        def send(text): logging.getLogger("django.request").warning(text)
        """,
        expect="1.234.567",
    ),
    "django-admin": Case(
        "django.db.models django.forms django.contrib.admin",
        DJANGO
        + """
from django.contrib import admin
from django.core import checks
from django.urls import path, reverse
urlpatterns = [path("admin/", admin.site.urls)]
def same():
    models = sorted(model._meta.label for model in admin.site._registry)
    return [models, reverse("admin:auth_user_add"), sorted(each.id for each in checks.run_checks())]
""",
        left="django.contrib.admin",
        files={"settings.py": SETTINGS + 'INSTALLED_APPS += ["django.contrib.admin"]'},
    ),
    "django-with-sentry": Case(
        "django.db.models sentry_sdk sentry_sdk.integrations.django httpx",
        DJANGO
        + """
import httpx
from django.urls import path
def view(request): raise ValueError(request.GET["text"])
urlpatterns = [path("", view)]
async def send(text):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(application)) as client:
        await client.get("http://shop/", params={"text": text})
""",
        server="http",
        files={
            "settings.py": SETTINGS
            + "import sentry_sdk\n"
            + "sentry_sdk.init(f\"http://key@127.0.0.1:{os.environ['PORT']}/1\", max_breadcrumbs=0)"
        },
    ),
    "rest-framework": Case(
        "django.db.models rest_framework httpx",
        DJANGO
        + GET
        + """
from django.urls import path
from rest_framework import serializers
from rest_framework.decorators import api_view
from rest_framework.pagination import PageNumberPagination
from rest_framework.response import Response
@api_view()
def view(request):
    price = serializers.DecimalField(5, 2).to_representation(1.5)
    return Response([PageNumberPagination.page_size, price])
urlpatterns = [path("", view)]
def same(): return get("/")
""",
        expect=[7, 1.5],
        files={
            "settings.py": SETTINGS
            + 'INSTALLED_APPS += ["rest_framework"]\n'
            + 'REST_FRAMEWORK = {"PAGE_SIZE": 7, "COERCE_DECIMAL_TO_STRING": False}'
        },
    ),
    "channels": channels("channels_redis.core.RedisChannelLayer"),
    "channels-pubsub": channels("channels_redis.pubsub.RedisPubSubChannelLayer"),
    "socketio": Case(
        "socketio engineio",
        """
        import asyncio, redis, socketio
        class Manager(socketio.AsyncRedisManager):
            async def _handle_emit(self, message):  # where a message goes on to this process's clients
                probe.heard(message["event"])
        manager = Manager(os.environ["REDIS_URL"])
        server = socketio.AsyncServer(async_mode="asgi", client_manager=manager)
        async def start():
            manager.initialize()  # as the first client's arrival does
            while not (manager.pubsub and manager.pubsub.subscribed):
                await asyncio.sleep(0.01)
        def own(): return {"host": manager.host_id, "session": server.eio.generate_id()}
        async def broadcast(text): await server.emit(text)
        """,
        server="redis",
    ),
    "fastapi": Case(
        "fastapi starlette.routing pydantic httpx",
        GET
        + """
from uuid import uuid4
from fastapi import FastAPI
from pydantic import BaseModel
application = FastAPI()
application.state.boot = uuid4().hex
class Order(BaseModel):
    id: int
@application.get("/orders/{id}")
def order(id: int) -> Order: return Order(id=id)
def same(): return get("/orders/3")
def own(): return {"boot": application.state.boot}
""",
        expect={"id": 3},
    ),
    "litestar": Case(
        "litestar litestar.app httpx",
        GET
        + """
import logging
import litestar
from litestar.logging import LoggingConfig
@litestar.get("/orders/{id:int}")
async def order(id: int) -> dict[str, int]: return {"id": id}
application = litestar.Litestar([order], logging_config=LoggingConfig())
for listener in [each.listener for each in logging.root.handlers]:  # a thread, which the app has started
    listener.handlers += (logging.FileHandler("received"),)
def same(): return get("/orders/3")
def send(text): logging.getLogger("shop").info(text)
""",
        expect={"id": 3},
    ),
    "flask": Case(
        "flask werkzeug jinja2",
        """
        import secrets
        from flask import Flask, render_template_string
        site = Flask(__name__)
        site.secret_key = secrets.token_hex()
        @site.get("/<name>")
        def hello(name): return render_template_string("hello {{ name }}", name=name)
        def same(): return [site.test_client().get("/you").text, site.root_path == os.getcwd()]
        def own(): return {"key": site.secret_key}
        """,
        expect=["hello you", True],
    ),
    "apscheduler": Case(
        "apscheduler.schedulers.background",
        """
        import threading
        from apscheduler.schedulers.background import BackgroundScheduler
        scheduler = BackgroundScheduler()
        scheduler.start()
        nightly = scheduler.add_job(print, "cron", year=2999)
        def own(): return {"job": nightly.id}
        def send(text):
            done = threading.Event()
            def job():
                with open("received", "a") as file:
                    print(text, file=file)
                done.set()
            scheduler.add_job(job, misfire_grace_time=None)
            done.wait()
        def stop(): scheduler.shutdown()
        """,
    ),
    "beartype": Case(
        "beartype.claw",
        """
        import checked.sums
        def same():
            try:
                return checked.sums.twice("x")
            except Exception as error:
                return type(error).__name__
        """,
        expect="BeartypeCallHintParamViolation",
        files={
            "checked/__init__.py": "from beartype.claw import beartype_this_package\nbeartype_this_package()",
            "checked/sums.py": "def twice(n: int): return n * 2",
        },
    ),
    "wrapt-when-imported": Case(
        "wrapt flask",
        """
        import wrapt
        @wrapt.when_imported("werkzeug.utils")
        def patch(module): wrapt.wrap_function_wrapper(module, "redirect", lambda *_: "patched")
        import flask
        def same(): return flask.redirect("/")
        """,
        expect="patched",
        left="flask",
    ),
    "faker": Case(
        "faker faker.providers.person.en_US",
        """
        from faker import Faker
        fake = Faker()
        at_import = fake.uuid4()
        def own(): return {"at import": at_import, "later": fake.uuid4()}
        """,
    ),
    "faker-seeded": Case(
        "faker",
        """
        from faker import Faker
        Faker.seed(4321)
        fake = Faker()
        def same(): return [fake.name(), fake.uuid4()]
        """,
    ),
}
