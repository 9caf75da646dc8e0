"""Ordinary apps with 8 workers: start, reload of changed code, respawn, and memory."""

import compileall
import shutil
import time
from statistics import median

from benchmarks import ordinary, peers
from benchmarks.common import APPS, Tree, goals, scratch, table, tool
from benchmarks.lifecycle import MEASURES, chart, live_through

WORKERS = 8
GOALS = {
    "shop": {"start": 2.5, "reload": 6, "respawn": 5, "pss": 2.3},
    "blog": {"start": 2.5, "reload": 6, "respawn": 5, "pss": 2.3},
    "heavy": {"start": 2.5, "reload": 20, "respawn": 20, "pss": 3},
}
SYSTEMS = {
    "aproc": ("aproc", []),
    "aproc, preload = true": ("aproc", ["--preload", "true"]),
    "gunicorn": ("gunicorn", []),
    "gunicorn --preload": ("gunicorn", ["--preload"]),
}


def command(server, app, directory):
    if app == "heavy":
        return getattr(peers, server)(directory, WORKERS)
    if app == "shop":
        start = peers.aproc_asgi if server == "aproc" else peers.gunicorn
        return start(directory, WORKERS, "shop.main:app")
    if server == "aproc":
        options = ["--wsgi", "-b", 0, "--ready-check", "/announce", "-n", WORKERS]
        return [tool("aproc"), "run", "blog.main:app", *options]
    hooks = ["-c", APPS / "gunicorn_hooks.py"]
    return [*peers.gunicorn(directory, WORKERS, "blog.main:app", kind="sync"), *hooks]


def lay_out(directory, size):
    ordinary.write(directory, size)
    shutil.copy(APPS / "service.py", directory)
    time.sleep(0.05)  # so that the bytecode is plainly newer
    compileall.compile_dir(directory, quiet=1)


def trial(name, app, size):
    server, options = SYSTEMS[name]
    with scratch() as directory:
        lay_out(directory, size)

        def deploy():
            with open(
                directory / ("service.py" if app == "heavy" else f"{app}/main.py"), "a"
            ) as file:
                file.write("\nVERSION = 2\n")

        with Tree([*command(server, app, directory), *options], directory, BENCH_APP=app) as tree:
            return live_through(tree, WORKERS, None if "--preload" in name else deploy)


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


def measure(app, size=12, rounds=3, names=SYSTEMS):
    found = [{name: trial(name, app, size) for name in names} for _ in range(rounds)]
    return {n: {key: median(each[n][key] for each in found) for key in found[0][n]} for n in names}


def run():
    results = {app: measure(app) for app in GOALS}
    chart(results["shop"], "The shop with 8 workers; shorter is better")
    checks = [
        (
            f"{app}, {key}: gunicorn / aproc",
            found["gunicorn"][key] / found["aproc"][key],
            ">=",
            goal,
        )
        for app, found in results.items()
        for key, goal in GOALS[app].items()
    ]
    cron = with_cron_groups(10) / with_cron_groups(0)
    yield goals(*checks, ("shop, pss: with ten idle cron groups / without", cron, "<=", 1.05))
    for app in ("shop", "blog"):
        results[f"{app}, ten times larger"] = measure(app, 120, 1)
    for app, found in results.items():
        rows = [[name, *map(row.get, MEASURES)] for name, row in found.items()]
        yield table([app, *MEASURES.values()], rows)
