"""Ordinary apps with 8 workers: start, reload of changed code, respawn, and memory."""

import compileall
import shutil
import subprocess
import time
import tomllib
from functools import cache
from statistics import median

from benchmarks import ordinary, peers
from benchmarks.common import APPS, Tree, comparisons, environment, free_port, scratch, table, tool
from benchmarks.lifecycle import MEASURES, chart, live_through
from benchmarks.web import CLOSE, read_wrk, start_wrk

WORKERS = 8
LISTED = "aproc, the list from `aproc profile`"
SYSTEMS = {
    "aproc": ("aproc", []),
    LISTED: ("aproc", []),
    "aproc, preload = true": ("aproc", ["--preload", "true"]),
    "gunicorn": ("gunicorn", []),
    "gunicorn --preload": ("gunicorn", ["--preload"]),
}
PAGES = {"shop": "/shop.part0/Order/1", "blog": "/"}
ANNOUNCING = {  # for the blog, since WSGI has no lifespan
    "aproc": ["--ready-check", "/announce"],
    "gunicorn": ["-c", APPS / "gunicorn_hooks.py"],
}


def command(name, app, directory, port=0):
    server, options = SYSTEMS[name]
    if name == LISTED:
        options = ["--preload", ",".join(suggested_list(app))]
    if app == "shop":
        start = peers.aproc_asgi if server == "aproc" else peers.gunicorn
        words = start(directory, WORKERS, "shop.main:app", port)
    elif server == "aproc":
        words = [tool("aproc"), "run", "blog.main:app", "--wsgi", "-b", port, "-n", WORKERS]
    else:
        words = peers.gunicorn(directory, WORKERS, "blog.main:app", port, kind="sync")
    return [*words, *options]


@cache
def suggested_list(app):
    with scratch() as directory:
        lay_out(directory, 12)
        words = [str(word) for word in command("aproc", app, directory)]
        words[1] = "profile"
        report = subprocess.check_output(
            words, cwd=directory, env=environment(directory), text=True
        )
        return tomllib.loads(report.splitlines()[-1])["preload"]


def lay_out(directory, size):
    ordinary.write(directory, size)
    shutil.copy(APPS / "service.py", directory)
    time.sleep(0.05)  # so that the bytecode is plainly newer
    compileall.compile_dir(directory, quiet=1)


def trial(name, app, size):
    announcing = ANNOUNCING[SYSTEMS[name][0]] if app == "blog" else []
    with scratch() as directory:
        lay_out(directory, size)

        def deploy():
            with open(directory / f"{app}/main.py", "a") as file:
                file.write("\nVERSION = 2\n")

        with Tree([*command(name, app, directory), *announcing], directory, BENCH_APP=app) as tree:
            return live_through(tree, WORKERS, None if name == "gunicorn --preload" else deploy)


def memory(name, app, size):
    """Of a site before its first request, which `ready_check` would be, and after some load."""
    with scratch() as directory:
        lay_out(directory, size)
        with Tree(command(name, app, directory, port := free_port()), directory) as tree:
            tree.settle()
            idle = tree.pss()
            load = read_wrk(start_wrk(port, 5, CLOSE, PAGES[app]))
            assert load["requests"], load
            assert not load["failed"], load
            return {"pss": idle, "used": tree.pss()}


def with_cron_groups(count):
    """The PSS of the shop from a config file, beside idle cron groups."""
    with scratch() as directory:
        lay_out(directory, 12)
        web = f'[workers.web]\nrun = "shop.main:app"\nasgi = true\nbind = 0\ncount = {WORKERS}\n'
        cron = '[workers.c{}]\nrun = "shop.main:tidy"\ncron = "@yearly"\n'
        (directory / "aproc.toml").write_text(web + "".join(map(cron.format, range(count))))
        with Tree([tool("aproc"), "run"], directory) as tree:
            tree.hear(WORKERS)
            time.sleep(2)
            return tree.pss()


def measure(app, size=12, rounds=3):
    found = [{name: trial(name, app, size) for name in SYSTEMS} for _ in range(rounds)]
    rows = {
        n: {key: median(each[n][key] for each in found) for key in found[0][n]} for n in SYSTEMS
    }
    return {name: row | memory(name, app, size) for name, row in rows.items()}


def run():
    results = {app: measure(app) for app in PAGES}
    chart(shop := results["shop"], "The shop with 8 workers on 2 cores; shorter is better")
    checks = [
        (f"shop, {key}: gunicorn / aproc with the list", shop["gunicorn"][key] / shop[LISTED][key])
        for key in ("start", "reload", "respawn", "pss")
    ]
    cron = with_cron_groups(10) / with_cron_groups(0)
    yield comparisons(*checks, ("shop, pss: with ten idle cron groups / without", cron))
    results["shop, ten times larger"] = measure("shop", 120, 1)
    columns = MEASURES | {"used": "PSS after load (MiB)"}
    for app, found in results.items():
        rows = [[name, *map(row.get, columns)] for name, row in found.items()]
        yield table([app, *columns.values()], rows)
