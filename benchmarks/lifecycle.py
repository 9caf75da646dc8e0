"""Start, memory, respawn, reload and stop."""

import os
import signal
import time
from statistics import median

from benchmarks import peers
from benchmarks.common import DOCS, Tree, comparisons, scratch, table


def preloading(command):
    return lambda *given: [*command(*given), "--preload", "true"]


# name: its command, whether a reload brings new code, whether it preloads
SYSTEMS = {
    "aproc": (peers.aproc, True, False),
    "aproc, preload = true": (preloading(peers.aproc), True, True),
    "aproc --asgi, preload = true": (preloading(peers.aproc_asgi), True, True),
    "aproc.Supervisor, preload = true": (peers.aproc_embedded, True, True),
    "gunicorn": (peers.gunicorn, True, False),
    "gunicorn --preload": (peers.gunicorn_preload, False, True),
    "uvicorn": (peers.uvicorn, True, False),
    "granian": (peers.granian, True, False),
    "supervisor": (peers.supervisor, True, False),
    "circus": (peers.circus, True, False),
    "cotyledon": (peers.cotyledon, False, True),
    "limit": (peers.limit, False, True),
}
MEASURES = {
    "start": "start (ms)",
    "pss": "PSS (MiB)",
    "respawn": "respawn (ms)",
    "reload": "reload (ms)",
    "stop": "stop (ms)",
}


def live_through(tree, count, deploy, settling=0):
    """Every measure of one run. `deploy` changes the code, or is None if a reload would miss it."""
    pids, last = tree.hear(count)
    found = {"start": (last - tree.began) * 1000}
    time.sleep(1.2)
    found["pss"] = tree.pss()
    if pids != [tree.master.pid]:  # uvicorn with one worker has no master
        respawns = []
        time.sleep(settling)
        while pids and len(respawns) < 7 and (sum(respawns) < 500 or len(respawns) < min(3, count)):
            began = time.monotonic()
            os.kill(pids.pop(), signal.SIGKILL)
            respawns.append((tree.hear(1)[1] - began) * 1000)
            time.sleep(0.15)
        found["respawn"] = median(respawns)
        if deploy:
            time.sleep(1)
            deploy()
            began = time.monotonic()
            tree.master.send_signal(signal.SIGHUP)
            found["reload"] = (tree.hear(count)[1] - began) * 1000
            time.sleep(1.5 + count / 100)
    found["stop"] = tree.stop() * 1000
    return found


def trial(name, app, count):
    command, reloads, _ = SYSTEMS[name]
    # granian takes an earlier death for a crash loop, and exits.
    settling = 6 if name == "granian" else 0
    with scratch() as directory, Tree(command(directory, count), directory, BENCH_APP=app) as tree:
        return live_through(tree, count, (lambda: None) if reloads else None, settling)


def measure(app, count, repeats):
    names = [name for name, (_, _, preloads) in SYSTEMS.items() if preloads or count < 64]
    rounds = [{name: trial(name, app, count) for name in names} for _ in range(repeats)]
    return {
        n: {key: median(each[n][key] for each in rounds) for key in rounds[0][n]} for n in names
    }


def beside_the_limit(many):
    ours, limit = many["aproc, preload = true"], many["limit"]
    title = "{}, 64 workers: `preload = true` / the limit"
    return comparisons(*((title.format(key), ours[key] / limit[key]) for key in ("start", "pss")))


def chart(results, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    names = list(results)[::-1]
    colours = [
        "#1a7f5a" if "aproc" in n else "#d5d8dc" if "limit" in n else "#8794a3" for n in names
    ]
    for axes, (key, measure) in zip(
        figure.subplots(1, 5, sharey=True), MEASURES.items(), strict=True
    ):
        values = [results[name].get(key, 0) for name in names]
        bars = axes.barh(names, values, color=colours)
        axes.bar_label(
            bars, [f"{v:,.0f}" if v else "no new code" for v in values], padding=2, size=8
        )
        axes.set(title=measure, xticks=[], xlim=(0, max(values) * 1.25))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(DOCS / "performance.png", dpi=90)


def run():
    results = {
        ("heavy", count): measure("heavy", count, rounds) for count, rounds in ((8, 1), (64, 3))
    }
    yield beside_the_limit(results["heavy", 64])
    for (app, count), found in results.items():
        rows = [[name, *map(row.get, MEASURES)] for name, row in found.items()]
        yield table([f"{app} app, {count} workers", *MEASURES.values()], rows)
