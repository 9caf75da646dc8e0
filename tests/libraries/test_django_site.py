"""A real Django project on PostgreSQL, as `django-admin startproject` makes it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
from lab import get

SETTINGS = """
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "CONN_MAX_AGE": 600}}
"""
URLS = """
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.views.decorators.csrf import csrf_exempt
urlpatterns += [
    path("users", lambda request: HttpResponse(User.objects.count())),
    path("upload", csrf_exempt(lambda request: HttpResponse(request.FILES["file"].size))),
]
"""


def test_admin_uploads_and_one_connection_for_each_thread(lab, postgres):
    lab.execute([sys.executable, "-m", "django", "startproject", "shop", "."])
    for name, text in (("settings", SETTINGS), ("urls", URLS)):
        with open(lab.dir / "shop" / f"{name}.py", "a") as file:
            file.write(text)
    lab.write("aproc.toml", f"""
        release = ["{sys.executable}", "manage.py", "migrate"]
        [workers.web]
        run = "shop.wsgi:application"
        wsgi = true
        bind = 0
        count = 2
        threads = 2
        ready_check = "/users"
    """)  # fmt: skip
    master = lab.run()
    port = master.port()
    words = ["manage.py", "createsuperuser", "--noinput", "--username", "a", "--email", "a@a.test"]
    lab.execute([sys.executable, *words], env={"DJANGO_SUPERUSER_PASSWORD": "secret"})
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=40) as client:
        token = client.get("/admin/login/").cookies["csrftoken"]
        form = {"username": "a", "password": "secret", "csrfmiddlewaretoken": token}
        assert client.post("/admin/login/", data=form).status_code == 302
        assert master.ask("reload").returncode == 0
        assert "Site administration" in client.get("/admin/").text
        assert client.post("/upload", files={"file": bytes(30_000_000)}).text == "30000000"
    with ThreadPoolExecutor(150) as pool:
        assert set(pool.map(lambda _: get(port, "/users"), range(600))) == {(200, "1")}
    with psycopg.connect(host=lab.env["PGHOST"], user="lab", dbname="postgres") as database:
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        query = f"SELECT count(*) FROM pg_stat_activity WHERE {others}"
        assert database.execute(query).fetchone()[0] <= 8  # the old workers may not yet have gone
