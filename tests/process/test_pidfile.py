"""Liveness is the lock, and nothing in a file can mislead it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import APROC, alive, until

import aproc
from aproc._host import pidlock, system
from aproc._master.front.control import Control

HOLDER = """
import aproc, setproctitle, sys, time
with aproc.PidFile("m.pid"):
    setproctitle.setproctitle("something else entirely")
    print("held", flush=True)
    time.sleep(1000)
"""


@pytest.fixture
def stranger(lab):
    return lab.spawn([sys.executable, "-c", "import time; time.sleep(1000)"])


@pytest.mark.parametrize("content", ["stranger", "zombie", "ours", "", "garbage\xff", "-1", "0"])
def test_a_leftover_file_fools_nobody(lab, stranger, content):
    zombie = subprocess.Popen(["true"])
    until(lambda: not alive(zombie.pid))
    pid = {"stranger": stranger.pid, "zombie": zombie.pid, "ours": os.getpid()}.get(
        content, content
    )
    lab.write("m.pid", f"{pid}\n")
    lab.write("m.pid.lock", json.dumps(pidlock._identity(stranger.pid)))
    lab.app()
    assert lab.aproc("status", "--pidfile", "m.pid").returncode == 3
    assert lab.aproc("reload", "--pidfile", "m.pid").returncode == 3
    assert lab.aproc("stop", "--pidfile", "m.pid").returncode == 0
    master = lab.run("app:idle", "-n", 1, "--pidfile", "m.pid")
    assert (lab.dir / "m.pid").read_text() == f"{master.pid}\n"
    assert stranger.process.poll() is None
    zombie.wait()


def test_stop_ignores_a_pid_written_over_a_live_masters(lab, stranger):
    lab.app()
    master = lab.run("app:idle", "-n", 1, "--pidfile", "m.pid")
    lab.write("m.pid", f"{stranger.pid}\n")
    assert master.ask("stop").returncode == 0
    assert master.wait() == 0
    assert stranger.process.poll() is None


def test_a_reused_pid_is_a_stranger(lab, pid_namespace):
    lab.app()
    script = """
        "$@" run app:idle -n 1 --pidfile m.pid & master=$!
        until "$@" health --pidfile m.pid; do sleep 0.05; done
        kill -9 $master; wait $master
        echo $((master - 1)) > /proc/sys/kernel/ns_last_pid
        sleep 1000 & stranger=$!
        test $stranger = $(cat m.pid) || exit 9
        "$@" stop --pidfile m.pid || exit 10
        "$@" run app:idle -n 1 --pidfile m.pid --daemon || exit 11
        "$@" stop --pidfile m.pid || exit 12
        grep -q '^State:.S' /proc/$stranger/status
    """
    result = lab.execute([*pid_namespace, "sh", "-c", script, "sh", *APROC])
    assert result.returncode == 0, result.stderr


def test_of_twenty_starts_one_wins(lab):
    lab.app()
    gate = lab.dir / "gate"
    shell = ["sh", "-c", f'until test -e {gate}; do sleep 0.01; done; exec "$@"', "sh"]
    words = ["run", "app:idle", "-n", 1, "--pidfile", "m.pid"]
    racers = [lab.spawn([*shell, *APROC, *words]) for _ in range(20)]
    gate.touch()
    until(lambda: sum(each.process.poll() is not None for each in racers) == 19)
    (winner,) = [each for each in racers if each.process.poll() is None]
    assert {each.process.poll() for each in racers} == {75, None}
    assert winner.up().status()["pid"] == winner.pid
    assert (lab.dir / "m.pid").read_text() == f"{winner.pid}\n"
    assert len(lab.notes("start")) == 1


def test_deleting_every_file_admits_no_second_master_and_is_mended(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 1)
    master.signal(signal.SIGSTOP)
    shutil.rmtree(lab.run_dir)
    second = lab.aproc("run", "app:idle")
    assert second.returncode == 75 and str(master.pid) in second.stderr
    master.signal(signal.SIGCONT)
    until(master.status)
    assert master.ask("reload").returncode == 0
    assert master.ask("stop").returncode == 0
    assert master.wait() == 0


async def test_a_control_socket_is_mended_only_until_it_is_closed(lab):
    path = lab.dir / "c.sock"
    control = Control(str(path), None)
    await control.open()
    path.unlink()
    await control.restore_files()
    assert path.is_socket()
    await control.close()
    await control.restore_files()
    assert not path.exists()


@pytest.mark.parametrize("env", [{}, {"APROC_PORTABLE": "1"}], ids=["linux", "posix"])
def test_a_holder_with_a_changed_title_is_recognised_only_with_proof(lab, env):
    holder = lab.spawn([sys.executable, "-c", HOLDER], env=env)
    until(lambda: "held" in holder.log)
    with pytest.raises(aproc.AlreadyRunning) as refusal, aproc.PidFile(lab.dir / "m.pid"):
        pass
    assert refusal.value.pid == holder.pid
    result = lab.aproc("stop", "--pidfile", "m.pid", env=env)
    if env:  # no boot id there
        assert result.returncode == 1 and holder.process.poll() is None
    else:
        assert result.returncode == 0 and holder.wait() == -signal.SIGTERM


def test_identity_needs_the_same_boot_and_start_time():
    record = pidlock._identity(os.getpid())
    assert pidlock.is_same(record | {"cmdline": "other"}, os.getpid())
    assert not pidlock.is_same(record | {"boot_id": "earlier"}, os.getpid())
    assert not pidlock.is_same(record | {"start_time": "1"}, os.getpid())
    assert not pidlock.is_same(record | {"boot_id": None, "cmdline": "other"}, os.getpid())


def test_a_run_directory_that_is_not_ours_is_its_own_error(lab, root):
    lab.run_dir.mkdir()
    os.chown(lab.run_dir, 65534, 65534)
    for command in ("status", "stop", "list"):
        result = lab.aproc(command)
        assert result.returncode == 1 and "belongs to user 65534" in result.stderr


def test_an_unreadable_lock_is_never_taken_for_dead(lab, root):
    private = lab.dir / "private"
    private.mkdir(0o700)
    code = "import aproc.cli.main as m, aproc.cli.operate, hashlib, os; os.setuid(65534); m.main()"
    result = lab.execute([sys.executable, "-c", code, "stop", "--pidfile", private / "m.pid"])
    assert result.returncode == 1 and "Permission denied" in result.stderr


@pytest.mark.parametrize("planted", ["m.pid", "m.pid.lock"])
def test_a_planted_link_is_refused_and_its_target_untouched(lab, planted):
    lab.app()
    precious = lab.write("precious", "keep")
    (lab.dir / planted).symlink_to(precious)
    result = lab.aproc("run", "app:idle", "--pidfile", "m.pid")
    assert result.returncode == 1 and "symbolic link" in result.stderr
    assert precious.read_text() == "keep"


def test_a_very_long_run_directory_works(lab):
    lab.app()
    lab.env["APROC_RUN_DIR"] = str(lab.dir / ("long" * 50) / ("deep" * 50))
    master = lab.run("app:idle", "-n", 1)
    assert master.ask("stop").returncode == 0


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_the_files_go_however_the_block_ends(scratch, error):
    try:
        with aproc.PidFile(scratch / "m.pid"):
            with pytest.raises(aproc.AlreadyRunning), aproc.PidFile(scratch / "m.pid"):
                pass
            assert (scratch / "m.pid").read_text() == f"{os.getpid()}\n"
            if error:
                raise error
    except (ValueError, KeyboardInterrupt):
        pass
    assert not os.listdir(scratch)


def test_a_fork_neither_keeps_the_lock_nor_releases_it(lab):
    script = """
import aproc, os, time
with aproc.PidFile("m.pid"):
    if not os.fork():
        raise SystemExit
    os.wait()
    assert open("m.pid").read() == f"{os.getpid()}\\n"
    if not os.fork():
        print("forked", flush=True)
        while not os.path.exists("end"):
            time.sleep(0.01)
        os._exit(0)
    time.sleep(1000)
"""
    holder = lab.spawn([sys.executable, "-c", script])
    until(lambda: "forked" in holder.log)
    assert pidlock.PidLock(lab.dir / "m.pid").holder().pid == holder.pid
    holder.signal(signal.SIGKILL)
    holder.wait()
    with aproc.PidFile(lab.dir / "m.pid"):
        lab.flag("end")


JUNK = st.binary(max_size=200) | st.dictionaries(
    st.sampled_from(["pid", "since", "boot_id", "start_time", "cmdline", "socket"]),
    st.none() | st.integers() | st.floats() | st.text(max_size=5) | st.lists(st.integers()),
).map(lambda record: json.dumps(record).encode())


def test_no_content_of_a_live_holders_files_hides_it(lab):
    holder = lab.spawn([sys.executable, "-c", HOLDER])
    until(lambda: "held" in holder.log)

    @given(JUNK, JUNK)
    def check(pid, record):
        (lab.dir / "m.pid").write_bytes(pid)
        (lab.dir / "m.pid.lock").write_bytes(record)
        with pytest.raises(aproc.AlreadyRunning) as refusal, aproc.PidFile(lab.dir / "m.pid"):
            pass
        assert refusal.value.pid == holder.pid

    check()


def test_instances_are_listed_and_an_ambiguous_one_is_asked_for(lab):
    lab.app()
    one = lab.run("app:idle", "-n", 1, "--name", "ünï/one")
    two = lab.run("app:idle", "-n", 1, "--name", "two")
    listed = json.loads(lab.aproc("list", "--json").stdout)
    assert {(e["name"], e["pid"]) for e in listed} == {("ünï/one", one.pid), ("two", two.pid)}
    result = lab.aproc("stop")
    assert result.returncode == 2 and "ünï/one" in result.stderr and "two" in result.stderr
    assert lab.aproc("status", cwd="/").returncode == 3
    assert lab.aproc("run", "app:idle", "--name", "two", "--pidfile", "x.pid").returncode == 75
    assert lab.aproc("stop", "--name", "two", cwd="/").returncode == 0
    assert lab.aproc("stop").returncode == 0
    assert (one.wait(), two.wait()) == (0, 0)


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("1:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, 3),
        ("1:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_the_default_count_respects_the_cgroups_quota(lab, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, content in (files | {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}).items():
        lab.write(f"cgroup/{name}", content)
    assert system.usable_cpus(lab.dir / "cgroup", lab.write("self", membership)) == cpus


def test_a_refused_second_entry_leaves_the_first_its_lock(lab):
    with aproc.PidFile(lab.dir / "m.pid") as shared:
        with pytest.raises(aproc.AlreadyRunning), shared:
            pass
        assert lab.aproc("once", "--pidfile", "m.pid", "--", "true").returncode == 75
    with shared:
        assert pidlock.PidLock(shared.path).holder().pid == os.getpid()


def test_a_pid_file_takes_no_option_that_it_would_ignore(scratch):
    with pytest.raises(TypeError, match="timeout"):
        aproc.PidFile(scratch / "m.pid", timeout=5)
