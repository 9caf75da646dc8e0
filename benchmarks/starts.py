"""Real apps: how soon they start and how much memory they take, with and without preloading."""

from statistics import geometric_mean, median

from benchmarks.common import comparisons, table
from benchmarks.real_apps import APPS, peer_of, prepare, serving
from benchmarks.web import CLOSE, read_wrk, start_wrk

ROUNDS = 3


def start(app, server):
    with serving(app, server, 2) as (tree, port, seconds):
        read_wrk(start_wrk(port, 1, CLOSE, app.page))  # or a worker may not have loaded its views
        return seconds, tree.pss()


def memory_after_load(app, server):
    with serving(app, server, 8) as (tree, port, _):
        load = read_wrk(start_wrk(port, 5, CLOSE, app.page))
        assert load["requests"], load
        return tree.pss()


def by_default():
    rows, ratios, extra = [], [], []
    for app in APPS:
        rounds = [[start(app, each) for each in (peer_of(app), "aproc")] for _ in range(ROUNDS)]
        (their_start, their_pss), (our_start, our_pss) = (
            map(median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
        )
        rows.append([app.name, peer_of(app), their_start, our_start, their_pss, our_pss])
        ratios.append(their_start / our_start)
        extra.append(our_pss - their_pss)
    head = ["2 workers", "peer", "its start (s)", "aproc's", "its PSS (MiB)", "aproc's"]
    yield table(head, rows)
    yield comparisons(
        ("start, peer / aproc: the worst app", min(ratios)),
        ("start, peer / aproc: the geometric mean", geometric_mean(ratios)),
        ("PSS, aproc less the peer, in MiB: the worst app", max(extra)),
    )


def preloaded():
    servers = ("gunicorn --preload", "aproc", "aproc --preload true")
    found = {
        app.name: [memory_after_load(app, each) for each in (peer_of(app), *servers)]
        for app in APPS
    }
    head = ["8 workers, PSS after load (MiB)", "the peer", *(f"`{each}`" for each in servers)]
    yield table(head, [[name, *row] for name, row in found.items()])

    def saving(column):
        return geometric_mean(row[column] / row[-1] for row in found.values())

    yield comparisons(
        ("PSS, the peer / `preload = true`: the geometric mean", saving(0)),
        ("PSS, `gunicorn --preload` / `preload = true`: the same", saving(1)),
    )


def run():
    for app in APPS:
        prepare(app)
    yield from by_default()
    yield from preloaded()
