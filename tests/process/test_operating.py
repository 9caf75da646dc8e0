"""Metrics, health, daemons, users, systemd and containers."""

import json
import os
import re
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
from lab import APROC, get, kill, talk, until
from prometheus_client.parser import text_string_to_metric_families

WORKER = """
async def worker(ctx):
    await wait_for_flag("boot")
    for _ in range(5):
        async with ctx.job():
            pass
    await idle(ctx)
    await wait_for_flag("leave")
"""


def metrics_port(master):
    return int(until(lambda: re.search(r":(\d+)/metrics", master.log))[1])


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_readiness_follows_the_start_and_the_drain(lab):
    lab.app(WORKER)
    master = lab.start("run", "app:worker", "-n", 1, "--metrics", 0, "--ready", "explicit")
    port = metrics_port(master)

    def probes():
        codes = [master.ask("health", *flag).returncode for flag in ((), ("--live",))]
        return get(port, "/readyz")[0], get(port, "/healthz")[0], *codes

    assert probes() == (503, 200, 1, 0)
    lab.flag("boot")
    master.up()
    assert probes() == (200, 200, 0, 0)
    master.signal(signal.SIGTERM)
    until(lambda: "stopping" in master.log)
    assert probes() == (503, 200, 1, 0)
    lab.flag("leave")
    assert master.wait() == 0
    assert master.ask("health").returncode == 3


def test_counters_never_fall_and_labels_do_not_grow(lab):
    lab.app(WORKER)
    lab.flag("boot"), lab.flag("leave")
    name = 'a "b" \\ {c}'
    master = lab.run("app:worker", "-n", 2, "--metrics", 0, "--group", name)
    port = metrics_port(master)
    before = scrape(port)
    assert (
        before["aproc_jobs_done_total", name] == 10 and before["aproc_workers", name, "ready"] == 2
    )
    kill(master.pids()[0])
    lab.noted("start", 3)
    assert master.ask("reload").returncode == 0
    after = scrape(port)
    assert (after["aproc_jobs_done_total", name], after["aproc_restarts_total", name]) == (25, 1)
    assert after.keys() == before.keys() and all(key[0].startswith("aproc_") for key in after)


def test_slow_and_malformed_clients_hold_nothing_up(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 1, "--metrics", 0)
    port = metrics_port(master)
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET /me")
        assert "400" in talk(port, b"\x00\xff nonsense here HTTP/1.1\r\n\r\n")
        assert get(port, "/nothing")[0] == 404
        assert get(port, "/healthz") == (200, "ok\n")
        assert master.stop() == 0


def test_a_daemon_returns_when_ready_and_lets_go_of_the_terminal(lab):
    lab.app("async def worker(ctx): await asyncio.sleep(0.3); print('out'); await idle(ctx)")
    result = lab.aproc("run", "app:worker", "-n", 2, "--daemon", "--ready", "explicit")
    try:
        assert result.returncode == 0 and len(lab.notes("start")) == 2
        pid = json.loads(lab.aproc("status", "--json").stdout)["pid"]
        assert os.getsid(pid) == pid and f"PID {pid}" in result.stdout
        assert lab.aproc("run", "app:worker", "--daemon").returncode == 75
    finally:
        assert lab.aproc("stop").returncode == 0
    with open(result.stdout.split()[-1]) as log:
        assert log.read().count("out\n") == 2


def test_another_users_worker_can_neither_command_nor_crash_the_master(lab, root):
    lab.write("app.py", """
        import gc, mmap, os, socket, sys
        print("imported as", os.getresuid(), os.getresgid(), os.getgroups())

        def attempt(action):
            try:
                action()
                print("allowed")
            except PermissionError:
                print("denied")

        async def worker(ctx):
            attempt(lambda: socket.socket(socket.AF_UNIX).connect(os.environ["CONTROL"]))
            attempt(lambda: os.kill(int(open("m.pid").read()), 0))
            attempt(lambda: os.setuid(0))
            for op in ("stop", "retire", "ending", "leaving", "stacks", "forked", "exited"):
                ctx._internals.tell.__self__._sock.sendall(b'{"op": "%s", "pid": 1}\\n' % op.encode())
            for cell in range(16):
                ctx._internals.row[cell] = float("nan")
            ctx.ready()
            await ctx.wait_stop()
    """)  # fmt: skip
    from aproc._host.instance import Instance

    control = Instance(None, str(lab.dir / "m.pid"), str(lab.dir), "", "", "/", None).socket
    master = lab.run(
        "app:worker",
        "-n",
        1,
        "--user",
        "65534",
        "--pidfile",
        "m.pid",
        "--env",
        f"CONTROL={control}",
    )
    until(lambda: master.log.count("denied") == 3)
    assert "imported as (65534, 65534, 65534) (65534, 65534, 65534) [65534]" in master.log
    assert master.ask("status").returncode == 0
    victim = master.pids()[0]
    kill(victim)
    until(lambda: master.pids() not in ([], [victim]))
    assert master.stop() == 0


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_is_told_of_each_state_in_order(lab, abstract):
    lab.app(WORKER + "assert 'NOTIFY_SOCKET' not in os.environ")
    address = f"@{lab.marker}" if abstract else str(lab.dir / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(30)

        def next_with(*keys):
            while True:
                fields = dict(
                    line.split("=", 1) for line in manager.recv(4096).decode().split("\n")
                )
                if fields.keys() & {"READY", "RELOADING", "STOPPING", *keys}:
                    return fields

        env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}
        master = lab.start("run", "app:worker", "-n", 2, "--ready", "explicit", env=env)
        assert [next_with("WATCHDOG")["WATCHDOG"] for _ in range(15)] == ["1"] * 15
        lab.flag("boot"), lab.flag("leave")
        assert next_with()["READY"] == "1"
        for source in (WORKER, "def ("):
            lab.app(source)
            sent = time.monotonic_ns() // 1000
            master.signal(signal.SIGHUP)
            assert int(next_with()["MONOTONIC_USEC"]) >= sent
            ready = next_with()
            assert ready["READY"] == "1" and ready["STATUS"].startswith("running")
        master.signal(signal.SIGTERM)
        assert next_with()["STOPPING"] == "1"
        assert master.wait() == 0


def test_as_pid_1_it_reaps_quietly_and_drains(lab, pid_namespace):
    lab.app("""
        async def worker(ctx):
            for code in (1, 3, 4):
                subprocess.run(f"(exit {code}) &", shell=True)
            await idle(ctx)
            note("drained")
    """)
    outer = lab.spawn([*pid_namespace, *APROC, "run", "app:worker", "-n", 1]).up()
    (master,) = psutil.Process(outer.pid).children()
    assert outer.status()["pid"] == 1
    enter = [
        "nsenter",
        "--target",
        master.pid,
        "--pid",
        "sh",
        "-c",
        "for c in 1 3 4; do (sleep 0.1; exit $c) & done",
    ]
    lab.execute(enter)
    until(lambda: len(master.children(recursive=True)) == 2)
    master.terminate()
    assert outer.wait() == 0
    assert lab.notes("drained") and "ERROR" not in outer.log and "WARN" not in outer.log


def test_it_runs_on_a_read_only_root(lab, pid_namespace):
    lab.write("app.py", "async def worker(ctx): ctx.ready(); await ctx.wait_stop()")
    script = """
        set -e
        mount -t tmpfs tmpfs /dev/shm
        mount --bind /tmp /tmp && mount -o remount,bind,ro /tmp && mount -o remount,bind,ro /
        cd "$PWD"; unset APROC_RUN_DIR
        "$@" run app:worker -n 2 & until "$@" health; do sleep 0.05; done
        ls /dev/shm; "$@" reload; "$@" stop; wait $!
    """
    result = lab.execute([*pid_namespace, "sh", "-c", script, "sh", *APROC])
    assert result.returncode == 0 and "aproc-0" in result.stdout, result.stderr
