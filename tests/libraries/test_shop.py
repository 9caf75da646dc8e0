"""examples/shop under load, through all that happens to a service in its life."""

import itertools
import re
import shutil
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import sqlparse
from lab import APROC, ROOT, Load, alive, get, until

pytestmark = pytest.mark.timeout(1200)

PATIENCE = 180  # each start imports Django, Celery and two tracers several times over
# These could send a library to something other than its stand-in.
UNWANTED = ("CELERY_", "DJANGO_", "OTEL_", "SENTRY_", "REDIS_")
# Other tests' libraries. Sentry imports each one that it finds, which would triple every start.
NOT_THE_SHOPS = """
    aiohttp asyncpg botocore fastapi flask gevent httpx litestar loguru pymongo sqlalchemy starlette
"""

# What the test adds to its copy: a view that says which code serves, and a bug in each part.
VERSIONS = """
import aproc, sqlparse
EDITION = "first"
urlpatterns += [
    path("versions", lambda _: HttpResponse(f"{EDITION} {sqlparse.__version__} {aproc.__version__}")),
    path("bug/<text>", lambda _, text: int(text)),
]
"""
BUGS = {
    "billing.py": (
        "    order.total =",
        "    if order.email.startswith('billing') and item.attempt == 1: int(order.email)\n",
    ),
    "tasks.py": ("    send_mail(", "    if order.email.startswith('celery'): int(order.email)\n"),
    "report.py": (
        "    send_mail(",
        "    if text := __import__('pathlib').Path('bug').read_text(): int(text)\n",
    ),
}
MIGRATION = """
    from django.db import migrations, models

    class Migration(migrations.Migration):
        dependencies = [("shop", "{after}")]
        operations = [migrations.{operation}]
"""

# 0.1.1 has no `wsgi`, `release` or `env_file`, and does not run a plain handler on a thread.


class Shop:
    """A copy of the example, with its stand-ins and an account of what it was asked to do."""

    def __init__(self, lab, redis_server):
        self.lab = lab
        self.redis = redis_server.client
        self.serial = itertools.count()
        self.orders, self.errors, self.reports = [], [], 0
        self.master = self.port = None

        litter = shutil.ignore_patterns(".venv*", "__pycache__", "db.sqlite3*")
        shutil.copytree(ROOT / "examples/shop", lab.dir, ignore=litter, dirs_exist_ok=True)
        self.append("shop/urls.py", VERSIONS)
        for name, (line, bug) in BUGS.items():
            self.edit(f"shop/{name}", line, bug + line)
        lab.write("bug", "")

        lab.env = {
            key: value
            for key, value in lab.env.items()
            if not key.startswith(UNWANTED) and not key.lower().endswith("_proxy")
        }
        lab.env["PYTHONPATH"] = str(lab.dir / "site-packages")
        # On a busy machine, starting and sending a last event take longer than the defaults allow.
        lab.env |= {"APROC_START_TIMEOUT": str(PATIENCE), "APROC_KILL_AFTER": str(PATIENCE)}
        self.edit("shop/telemetry.py", ".init(", f".init(shutdown_timeout={PATIENCE}, ")
        self.install(sqlparse, "1.0")
        for name in NOT_THE_SHOPS.split():
            lab.write(f"site-packages/{name}.py", "raise ModuleNotFoundError(__name__)")

        script = Path(__file__).with_name("stand_ins.py")
        self.stand_ins = [lab.spawn([sys.executable, script, name]) for name in ("sentry", "otlp")]
        ports = {note.pid: note.port for note in lab.noted("listening", 2)}
        tracker, collector = (ports[each.pid] for each in self.stand_ins)
        self.variables = {
            "PORT": "0",
            "REDIS_URL": redis_server.url,
            "CELERY_BROKER_URL": f"redis+socket://{redis_server.path}",
            "SENTRY_DSN": f"http://key@127.0.0.1:{tracker}/1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector}",
        }
        self.append(".env", "".join(f"{key}={value}\n" for key, value in self.variables.items()))

    def append(self, name, text):
        self.lab.write(name, (self.lab.dir / name).read_text() + text)

    def edit(self, name, old, new):
        text = (self.lab.dir / name).read_text()
        assert text.count(old) == 1, f"{name} has changed, and this test must follow"
        self.lab.write(name, text.replace(old, new))

    @contextmanager
    def edited(self, name, old, new):
        self.edit(name, old, new)
        yield
        self.edit(name, new, old)

    def install(self, library, version):
        """As pip does it: remove the old files, and write new ones."""
        home = self.lab.dir / "site-packages" / library.__name__
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(library.__path__[0], home, ignore=shutil.ignore_patterns("__pycache__"))
        self.append(home / "__init__.py", f"\n__version__ = {version!r}\n")

    def start(self, **options):
        self.master = master = self.lab.spawn([*APROC, "run"], **options)
        until(lambda: (master.status() or {}).get("state") == "running", PATIENCE)
        self.port = master.port("web")

    def ask(self, *words, code=0):
        result = self.master.ask(*words, timeout=PATIENCE)
        assert result.returncode == code, result.stderr
        return result.stderr

    def workers(self, *groups):
        return {pid for group in groups for pid in self.master.pids(group)}

    def deploy(self, command):
        """Replace every worker, and wait until the old ones have gone."""
        old = self.workers("web", "billing", "celery")
        self.ask(command)
        until(lambda: not any(map(alive, old)), PATIENCE)

    def refused(self):
        """Why a reload failed. Every group must be whole after it, and on the old code."""
        reason = self.ask("reload", code=1)
        until(lambda: len(self.master.group("web")["workers"]) == 2, PATIENCE)  # none is draining
        assert self.versions()[0] == "second"
        until(lambda: len(self.workers("web", "billing", "celery")) == 5, PATIENCE)
        return reason

    def versions(self):
        return get(self.port, "/versions", PATIENCE)[1].split()

    def order(self, who="buyer"):
        email = f"{who}{next(self.serial)}@shop.example"
        form = urlencode({"item": "tea", "email": email}).encode()
        url = f"http://127.0.0.1:{self.port}/orders"
        with build_opener(ProxyHandler({})).open(url, form, PATIENCE) as response:
            assert response.status == 201
        self.orders.append(email)
        return email

    def customer(self):
        """Orders less often on a slow machine, so that the load does not starve the deploys."""
        began = time.monotonic()
        self.order()
        time.sleep(min(2, 10 * (time.monotonic() - began)))

    def report(self, code=0):
        self.ask("trigger", "report", code=code)
        self.reports += 1

    def fail_everywhere(self):
        """Three errors of one sort from each part, but for the cron job's one."""
        for _ in range(3):
            self.errors += [self.order("billing"), self.order("celery")]
            self.errors.append(text := f"web{next(self.serial)}")
            assert get(self.port, f"/bug/{text}", PATIENCE)[0] == 500
        self.errors.append(text := f"report{next(self.serial)}")
        self.lab.write("bug", text)
        self.report(code=1)
        self.lab.write("bug", "")

    def receipts(self):
        return Counter(re.findall(r"^To: (\w+\d@shop\.example)", self.master.log, re.MULTILINE))

    def tracked(self):
        found = (re.search(r"base 10: '(.*)'", note.text) for note in self.lab.notes("error"))
        return Counter(match[1] for match in found if match)

    def caught_up(self):
        """Wait for the receipts of the orders so far, and for the tasks that failed.

        One more order shows that Celery has done its import, so that the files may be edited.
        """
        self.order()
        wanted = set(self.orders)
        failing = {email for email in wanted if email.startswith("celery")}
        until(lambda: not wanted - failing - set(self.receipts()), PATIENCE)
        until(lambda: all(email in self.master.log for email in failing), PATIENCE)

    def stop_and_audit(self):
        self.caught_up()
        self.ask("stop")
        assert self.master.wait() == 0
        assert {each.pid for each in self.lab.processes()} <= {each.pid for each in self.stand_ins}
        assert not [path for path in self.lab.run_files() if path.suffix != ".lock"]

        with closing(sqlite3.connect(self.lab.dir / "db.sqlite3")) as database:
            rows = database.execute("SELECT email, total FROM shop_order").fetchall()
        assert sorted(rows) == sorted((email, 4) for email in self.orders)
        sent = [email for email in self.orders if not email.startswith("celery")]
        assert self.receipts() == Counter(sent)
        assert self.redis.xpending("orders", "billing")["pending"] == 0
        assert not self.redis.exists("orders:dead", "celery", "unacked")

        assert self.tracked() == Counter(self.errors)
        spans = Counter(name for note in self.lab.notes("spans") for name in note.names)
        retries = sum(email.startswith("billing") for email in self.orders)
        assert spans["POST orders"] == len(self.orders)
        assert spans["bill"] == len(self.orders) + retries
        assert spans["report"] == self.reports


@pytest.fixture
def shop(lab, redis_server):
    shop = Shop(lab, redis_server)
    yield shop
    for each in shop.stand_ins:
        each.stop()


def test_nothing_is_lost_through_good_and_bad_deploys(lab, shop):
    shop.start()
    assert shop.master.group("web")["preload"] == "none"
    with Load(shop.customer, threads=2):
        shop.fail_everywhere()
        shop.caught_up()

        # A good deploy, whose code cannot run without its migration.
        add = 'AddField("order", "note", models.TextField(null=True))'
        lab.write(
            "shop/migrations/0002_note.py", MIGRATION.format(after="0001_initial", operation=add)
        )
        shop.append("shop/models.py", "    note = models.TextField(null=True)\n")
        shop.edit("shop/urls.py", '"first"', '"second"')
        shop.deploy("reload")
        assert shop.versions()[:2] == ["second", "1.0"]
        shop.caught_up()

        with shop.edited("shop/urls.py", '"second"', '"refused"'):
            with shop.edited("shop/tasks.py", "def send_receipt(", "def send_receipt(("):
                assert "SyntaxError" in shop.refused()
                shop.report()

            crash = "async def worker(ctx):\n    raise OSError('no licence')\n"
            with shop.edited("shop/billing.py", "async def worker(ctx):\n", crash):
                assert "no licence" in shop.refused()

            drop = 'RunSQL("DROP TABLE no_such_table")'
            bad = lab.write(
                "shop/migrations/0003_bad.py", MIGRATION.format(after="0002_note", operation=drop)
            )
            assert "no_such_table" in shop.refused()
            bad.unlink()
            shop.caught_up()

        shop.install(sqlparse, "2.0")
        assert shop.versions()[1] == "1.0"
        shop.deploy("reload")
        assert shop.versions()[:2] == ["second", "2.0"]

        shop.fail_everywhere()
        shop.deploy("restart")
        shop.report()
        assert re.search(r"Subject: Takings: [1-9]", shop.master.log)
    shop.fail_everywhere()  # so close to the end that only a clean exit sends them all
    shop.stop_and_audit()
    assert any("no licence" in note.text for note in lab.notes("error"))


def test_nothing_is_lost_in_an_upgrade_from_0_2(lab, shop, release_0_2):
    (installed := lab.dir / "site-packages/aproc").symlink_to(release_0_2 / "aproc")
    shop.start()
    assert shop.versions()[2] == "0.2.0"
    with Load(shop.customer, threads=2):
        until(shop.receipts, PATIENCE)
        installed.unlink()
        installed.symlink_to(ROOT / "aproc")
        shop.deploy("restart")
        assert shop.versions()[2] != "0.2.0"
        shop.fail_everywhere()
    shop.stop_and_audit()
