"""Two apps of the usual shape, written out to any size. Neither needs a server to be imported.

shop   FastAPI, SQLAlchemy, Redis and httpx, with Sentry, OpenTelemetry and a .env file
blog   Django with its admin, REST framework and Sentry
"""

from textwrap import dedent

KINDS = ("Order", "Item", "Review")  # each part of an app has a table and routes for each

SHOP = """
    from dotenv import load_dotenv

    load_dotenv()

    import os
    from contextlib import asynccontextmanager

    import fastapi
    import httpx
    import redis.asyncio
    import sentry_sdk
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export

    from service import announce
    from shop import {parts}

    sentry_sdk.init(os.environ["SENTRY_DSN"])
    tracing = TracerProvider()
    tracing.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))
    trace.set_tracer_provider(tracing)
    cache = redis.asyncio.Redis(host="127.0.0.1", port=9)


    @asynccontextmanager
    async def lifespan(_):
        announce()
        yield


    app = fastapi.FastAPI(lifespan=lifespan)
    for part in ({parts},):
        app.include_router(part.routes, prefix="/" + part.__name__)


    def tidy():
        pass
"""
SHOP_TABLES = """
    from sqlalchemy import orm
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine("postgresql+asyncpg://127.0.0.1:9/shop")


    class Table(orm.DeclarativeBase):
        pass
"""
SHOP_PART = """
    import datetime

    import fastapi
    import pydantic
    from sqlalchemy import orm

    from shop.tables import Table

    routes = fastapi.APIRouter()
"""
SHOP_KIND = """

    class {kind}Row{part}(Table):
        __tablename__ = "{kind}{part}"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        title: orm.Mapped[str]
        amount: orm.Mapped[float]
        closed: orm.Mapped[datetime.datetime | None]


    class {kind}(pydantic.BaseModel):
        title: str
        amount: float = 1
        closed: datetime.datetime | None = None


    @routes.get("/{kind}/{{id}}")
    async def get_{kind}(id: int, verbose: bool = False) -> {kind}:
        return {kind}(title=f"number {{id}}")


    @routes.put("/{kind}")
    async def put_{kind}(given: {kind}) -> {kind}:
        return given
"""

BLOG = """
    import os

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "blog.settings")

    from django.core.wsgi import get_wsgi_application

    app = get_wsgi_application()

    from blog import urls  # or else the first request would import the views
"""
BLOG_SETTINGS = """
    import sentry_sdk

    sentry_sdk.init("http://public@127.0.0.1:9/1")
    SECRET_KEY = "only a benchmark"
    ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
    ROOT_URLCONF = "blog.urls"
    DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}}
    INSTALLED_APPS = [
        *("django.contrib." + app for app in "admin auth contenttypes sessions messages".split()),
        *("blog." + part for part in "{parts}".split(", ")),
        "rest_framework",
    ]
    MIDDLEWARE = [
        "django.middleware.security.SecurityMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ]
"""
BLOG_URLS = """
    from importlib import import_module

    from django.contrib import admin
    from django.http import HttpResponse
    from django.urls import path
    from rest_framework import routers

    from service import announce

    api = routers.DefaultRouter()
    for part in "{parts}".split(", "):
        for view in import_module(f"blog.{{part}}.views").VIEWS:
            api.register(f"{{part}}/{{view.__name__}}", view, basename=part + view.__name__)
    urlpatterns = [
        path("announce", lambda request: HttpResponse(announce())),
        path("admin/", admin.site.urls),
        *api.urls,
    ]
"""
BLOG_MODEL = """

    class {kind}(models.Model):
        title = models.CharField(max_length=100)
        amount = models.FloatField(default=1)
        closed = models.DateTimeField(null=True)
"""
BLOG_VIEWS = """
    from django.contrib import admin
    from rest_framework import serializers, viewsets

    from . import models

    VIEWS = []
"""
BLOG_VIEW = """

    class {kind}Fields(serializers.ModelSerializer):
        class Meta:
            model = models.{kind}
            fields = "__all__"


    class {kind}View(viewsets.ModelViewSet):
        queryset = models.{kind}.objects.all()
        serializer_class = {kind}Fields


    admin.site.register(models.{kind})
    VIEWS.append({kind}View)
"""


def write(folder, size=12):
    """Both apps, with `size` parts each. They are shop.main:app and blog.main:app."""
    names = [f"part{number}" for number in range(size)]

    def each_kind(text, part):
        return "".join(dedent(text).format(kind=kind, part=part) for kind in KINDS)

    files = {".env": "SENTRY_DSN=http://public@127.0.0.1:9/1", "shop/tables.py": SHOP_TABLES}
    whole = {
        "shop/main": SHOP,
        "blog/main": BLOG,
        "blog/settings": BLOG_SETTINGS,
        "blog/urls": BLOG_URLS,
    }
    files |= {f"{name}.py": text.format(parts=", ".join(names)) for name, text in whole.items()}
    files |= {f"{package}/__init__.py": "" for package in ("shop", "blog")}
    for name in names:
        files[f"shop/{name}.py"] = dedent(SHOP_PART) + each_kind(SHOP_KIND, name)
        files[f"blog/{name}/__init__.py"] = ""
        files[f"blog/{name}/models.py"] = "from django.db import models" + each_kind(
            BLOG_MODEL, name
        )
        files[f"blog/{name}/views.py"] = dedent(BLOG_VIEWS) + each_kind(BLOG_VIEW, name)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
