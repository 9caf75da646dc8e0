"""Five real apps from PyPI, each in a virtualenv of its own under build/apps, and how to serve them.

Their telemetry and update checks are turned off, and they listen on loopback.
"""

import http.client
import os
import shutil
import subprocess
import time
import venv
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

from benchmarks.common import PYTHON, ROOT, Tree, free_port, scratch

HOME = ROOT / "build/apps"
PEERS = ("gunicorn", "granian")


@dataclass(frozen=True)
class App:
    name: str
    package: str
    target: str  # as gunicorn takes it
    page: str
    is_asgi: bool = False
    threads: int = 1
    variables: dict[str, str] = field(default_factory=dict, hash=False)
    files: dict[str, str] = field(default_factory=dict, hash=False)
    setup: tuple[str, ...] = ()  # shell commands, run once in its folder

    @property
    def folder(self):
        return HOME / self.name.lower() / "site"

    def tool(self, name):
        return str(self.folder.parent / "venv/bin" / name)

    @property
    def env(self):
        own = {key: value.format(folder=self.folder) for key, value in self.variables.items()}
        return {"DO_NOT_TRACK": "1", "HOME": str(self.folder), "PYTHONPATH": "", **own}


WAGTAIL_SETTINGS = (
    "SECRET_KEY = 'only a benchmark'\nALLOWED_HOSTS = ['*']\nWAGTAIL_ENABLE_UPDATE_CHECK = False"
)
ROWS = "with n(i) as (select 1 union all select i + 1 from n where i < 200) select i, 'row ' || i from n"

APPS = [
    App(
        "Wagtail",
        "wagtail",
        "mysite.wsgi:application",
        "/admin/login/",
        variables={"DJANGO_SETTINGS_MODULE": "mysite.settings.production"},
        files={"local.txt": WAGTAIL_SETTINGS},
        setup=(
            "env -u DJANGO_SETTINGS_MODULE wagtail start mysite .",
            "mv local.txt mysite/settings/local.py",
            "python manage.py migrate",
            "python manage.py collectstatic --no-input",
        ),
    ),
    App(
        "Superset",
        "apache-superset flask-caching<2.4 cachetools",  # its own requirements fall short
        "superset.app:create_app()",
        "/login/",
        threads=20,
        variables={
            "SUPERSET_HOME": "{folder}",
            "SUPERSET_SECRET_KEY": "only a benchmark, and long enough to be accepted",
            "SCARF_ANALYTICS": "false",
            "FLASK_APP": "superset",
        },
        setup=("superset db upgrade",),
    ),
    App(
        "Prefect",
        "prefect",
        "serve:app",
        "/api/health",
        is_asgi=True,
        variables={
            "PREFECT_HOME": "{folder}",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
        },
        files={"serve.py": "from prefect.server.api.server import create_app\napp = create_app()"},
        setup=("prefect server database upgrade -y",),
    ),
    App(
        "Datasette",
        "datasette",
        "serve:app",
        "/data/rows",
        is_asgi=True,
        files={
            "serve.py": "from datasette.app import Datasette\napp = Datasette(['data.db']).app()",
            "fill.sql": f"create table rows as {ROWS}",
        },
        setup=(
            "python -c \"import sqlite3; sqlite3.connect('data.db').executescript(open('fill.sql').read())\"",
        ),
    ),
    App(
        "Radicale",
        "radicale",
        "radicale:application",
        "/.web/",
        variables={"RADICALE_CONFIG": "{folder}/config"},
        files={
            "config": "[auth]\ntype = none\n[storage]\nfilesystem_folder = data\n[logging]\nlevel = error"
        },
    ),
]


@cache
def _wheel():
    folder = HOME / "wheel"
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run(
        [PYTHON, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    return next(folder.glob("*.whl"))


@cache
def prepare(app):
    """Install and set up the app if that has not been done, and give it the present aproc."""
    pip, done = [app.tool("python"), "-m", "pip", "install", "-q"], app.folder.parent / "done"
    if not done.exists():
        if not os.path.exists(app.tool("python")):
            venv.create(app.folder.parent / "venv", with_pip=True)
        subprocess.run([*pip, *app.package.split(), *PEERS, f"{_wheel()}[asgi]"], check=True)
        shutil.rmtree(app.folder, ignore_errors=True)
        app.folder.mkdir()
        for name, text in app.files.items():
            (app.folder / name).write_text(text + "\n")
        env = os.environ | app.env | {"PATH": f"{app.tool('')}:{os.environ['PATH']}"}
        for command in app.setup:
            subprocess.run(
                command, shell=True, cwd=app.folder, env=env, check=True, stdout=subprocess.DEVNULL
            )
        done.touch()
    subprocess.run([*pip, "--force-reinstall", "--no-deps", _wheel()], check=True)
    with serving(app, "aproc", 1):  # so that no later start has bytecode to write
        pass


def command(app, server, workers, port):
    """`server` is a program's name, with any further options."""
    name, *options = server.split()
    if name == "aproc":
        kind = (
            ["--asgi", "--access-log", "false"]
            if app.is_asgi
            else ["--wsgi", "--threads", app.threads]
        )
        words = ["run", app.target, "-n", workers, "-b", port, *kind]
    elif name == "uvicorn":
        words = [
            app.target,
            "--workers",
            workers,
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-access-log",
        ]
    elif name == "granian":
        kind = ["asgi"] if app.is_asgi else ["wsgi", "--blocking-threads", app.threads]
        factory = ["--factory"] if app.target.endswith("()") else []
        words = [
            app.target.removesuffix("()"),
            *factory,
            "--workers",
            workers,
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--interface",
            *kind,
        ]
    else:
        kind = ["-k", "asgi"] if app.is_asgi else ["--threads", app.threads]
        words = [app.target, "-w", workers, "-b", f"127.0.0.1:{port}", "--no-control-socket", *kind]
    return [app.tool(name), *words, *options]


def peer_of(app):
    return "uvicorn" if app.is_asgi else "gunicorn"


def _answers(port, page):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, 120)) as client:
        client.request("GET", page)
        return client.getresponse().status == 200
    return False


@contextmanager
def serving(app, server, workers):
    """A tree whose app has answered and has gone quiet, with its port and how long that took."""
    port = free_port()
    with (
        scratch() as directory,
        Tree(command(app, server, workers, port), directory, cwd=app.folder, **app.env) as tree,
    ):
        while not _answers(port, app.page):
            is_trying = tree.master.poll() is None and time.monotonic() < tree.began + 120
            assert is_trying, f"{server} could not start {app.name}"
            time.sleep(0.005)
        yield tree, port, tree.quiet_since() - tree.began
