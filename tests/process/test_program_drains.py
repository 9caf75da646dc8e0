"""Programs: who gets the signal, when one is ready, and how it is replaced."""

import signal
import sys
import time

import pytest
from lab import alive, kill, spans_overlap, until

pytestmark = pytest.mark.slow

PARENT = """
    task = subprocess.Popen(["sh", "-c", "until test -e go; do sleep 0.05; done"])
    signal.signal(signal.SIGTERM, lambda *_: note("signalled"))
    print("started")
    note("ended", code=task.wait())
"""
NOTIFYING = """
    import socket
    note("start")
    if not flag("down"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"STATUS=up\\nREADY=1", "\\0" + os.environ["NOTIFY_SOCKET"][1:])
    time.sleep(600)
"""
BARE = [sys.executable, "app.py"]
WRAPPED = ["sh", "-c", f"cd . && {sys.executable} app.py; true"]
NESTED = ["sh", "-c", f"sh -c '{sys.executable} app.py; true'; true"]


@pytest.mark.parametrize("command", [BARE, WRAPPED, NESTED], ids=["bare", "wrapped", "nested"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "master dies"])
def test_a_program_sees_its_own_children_out(lab, command, number):
    lab.app(PARENT)
    master = lab.run("--", *command)
    until(lambda: "started" in master.log)
    master.signal(number)
    lab.noted("signalled")
    lab.flag("go")
    assert lab.noted("ended")[0].code == 0 and len(lab.notes("signalled")) == 1
    assert master.wait() == (0 if number == signal.SIGTERM else -number)


def test_a_fork_that_swallows_the_signal_before_its_exec_gets_another(lab):
    lab.app("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        note("start")
        signal.sigwait([signal.SIGTERM])
        if not os.fork():
            signal.sigwait([signal.SIGTERM])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.execvp("sleep", ["sleep", "600"])
        os._exit(0)
    """)
    master = lab.run("--", *BARE)
    lab.noted("start")
    assert master.stop() == 0


def test_an_older_fork_may_run_its_clean_up_by_exec(lab):
    lab.write("flush.sh", "sleep 1; touch flushed")
    script = "trap 'exec sh flush.sh' TERM; sleep 3.5; touch old; while sleep 0.1; do :; done"
    master = lab.run("--", "sh", "-c", f"({script}) & wait")
    until((lab.dir / "old").exists)
    assert master.stop() == 0 and (lab.dir / "flushed").exists()


def test_what_a_shell_leaves_is_killed_after_grace(lab):
    lab.app(PARENT)
    master = lab.run("--grace", 1.5, "--kill-after", 0.5, "--", *WRAPPED)
    until(lambda: "started" in master.log)
    assert master.stop() == 1 and "had not drained" in master.log


def test_a_crash_takes_the_rest_of_the_program_at_once(lab):
    lab.app("note('start'); signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)")
    master = lab.run("--grace", "1s", "--", *WRAPPED)
    (first,) = lab.noted("start")
    kill(master.pids()[0])
    lab.noted("start", 2)
    until(lambda: not alive(first.pid))


def test_stop_signal_is_sent_and_dying_of_it_is_obeying(lab):
    lab.app("note('start'); signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)")
    master = lab.run("--stop-signal", "sigusr2", "--", *BARE)
    lab.noted("start")
    assert master.stop() == 0
    assert "must be a signal" in lab.aproc("run", "--stop-signal", "KILL", "--", *BARE).stderr


def test_a_successor_must_say_ready_if_its_predecessor_did(lab):
    lab.app(NOTIFYING)
    master = lab.run("--surge", 1, "--start-timeout", 4, "--ready", "explicit", "--", *BARE)
    old = master.pids()
    lab.flag("down")
    result = master.ask("reload")
    assert "never sent READY=1" in result.stderr and master.pids() == old


def test_a_program_with_no_bind_never_overlaps_its_successor(lab):
    lab.app("""
        began = time.monotonic()
        def end(*_):
            time.sleep(0.3)
            note("span", span=(began, time.monotonic()))
            sys.exit()
        signal.signal(signal.SIGTERM, end)
        note("start")
        time.sleep(600)
    """)
    master = lab.run("--ready-check", "true", "--", *BARE)
    for starts, verb in enumerate(("reload", "restart", "stop"), 1):
        lab.noted("start", starts)
        assert master.ask(verb).returncode == 0
    assert not spans_overlap([note.span for note in lab.noted("span", 3)])


def test_a_server_that_fails_late_in_its_import_is_refused(lab):
    lab.app("down = flag('down'); note('start'); time.sleep(2 if down else 600); sys.exit(3)")
    master = lab.run("-b", 0, "--", *BARE)
    lab.noted("start")
    old = master.pids()
    lab.flag("down")
    assert "exited with code 3" in master.ask("reload").stderr and master.pids() == old


@pytest.mark.parametrize("words", [["reload"], ["restart"], ["scale", 0]], ids=lambda w: w[0])
def test_a_deploy_that_cuts_a_program_off_says_so(lab, words):
    lab.app("signal.signal(signal.SIGTERM, signal.SIG_IGN); note('start'); time.sleep(600)")
    master = lab.run("--ready-check", "true", "--grace", 0.2, "--kill-after", 0.2, "--", *BARE)
    (old,) = lab.noted("start")
    result = master.ask(*words)
    assert result.returncode == 1 and "failed" not in result.stderr
    assert "ed, but work was cut off" in result.stderr and str(old.pid) in result.stderr


def outstaying(lab, source, command, verb):
    """Deploy over a program that has no `grace` of its own and ends only at the flag `go`."""
    lab.app(f"""
        import multiprocessing, socket
        signal.signal(signal.SIGTERM, lambda *_: note("signalled"))
        if not flag("deployed"):
            {source}
            note("start")
            while not flag("go"): time.sleep(0.05)
            note("finished")
            sys.exit()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(600)
    """)
    master = lab.run("--ready-check", "true", "--kill-after", 0.2, "--", *command)
    lab.noted("start")
    lab.flag("deployed")
    return master, lab.start(verb)


@pytest.mark.parametrize(
    ("source", "command", "verb"),
    [
        ("pass", WRAPPED, "restart"),
        ("manager = multiprocessing.get_context('fork').Manager()", BARE, "reload"),
    ],
    ids=["restart", "reload"],
)
def test_a_deploy_waits_past_grace_for_a_program_that_is_finishing(lab, source, command, verb):
    _, client = outstaying(lab, source, command, verb)
    (signalled,) = lab.noted("signalled")
    until(lambda: time.monotonic() > signalled.at + 22)  # the default grace, and kill_after
    lab.flag("go")
    assert lab.noted("finished")[0].pid == signalled.pid and client.wait() == 0


TRAPPING = ["sh", "-c", f"trap 'exit 0' TERM; {sys.executable} app.py; true"]


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("server = socket.create_server(('127.0.0.1', 0))", BARE),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", BARE),
        ("pass", TRAPPING),
    ],
    ids=["listens", "ignores the signal", "behind a trap"],
)
def test_a_deploy_holds_any_other_program_to_grace(lab, source, command):
    _, client = outstaying(lab, source, command, "reload")
    assert client.wait(60) == 1 and "work was cut off" in client.log


def test_a_program_that_cannot_start_shows_its_last_words(lab):
    lab.app("sys.exit('no such table') if flag('down') else time.sleep(600)")
    master = lab.run("--", *BARE)
    lab.flag("down")
    complaint = master.ask("reload").stderr
    assert "no such table" in complaint and "was stopped first" in complaint


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_renamed_program_never_runs_beside_itself(lab, verb):
    lab.app("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), note("end"), os._exit(0)))
        note("start")
        time.sleep(600)
    """)
    config = f'[workers.beat]\ncommand = ["{sys.executable}", "app.py"]\nready_check = ["true"]'
    lab.write("aproc.toml", config)
    master = lab.run()
    lab.noted("start")
    lab.write("aproc.toml", config.replace("beat", "clock"))
    assert "clock may be beat renamed" in master.ask("reload", "clock").stderr
    assert master.ask(verb).returncode == 0
    lab.noted("start", 2)
    assert [note.kind for note in lab.notes()] == ["start", "end", "start"]


def test_a_renamed_program_that_fails_in_a_restart_comes_back_under_its_old_name(lab):
    config = '[workers.beat]\ncommand = "test ! -e down && exec sleep 600"\nmax_backoff = 0.2'
    lab.write("aproc.toml", config)
    master = lab.run()
    lab.write("aproc.toml", config.replace("beat", "clock"))
    down = lab.flag("down")
    assert master.ask("restart").returncode == 1
    down.unlink()
    until(lambda: [(g["name"], g["ready"]) for g in master.status()["groups"]] == [("beat", True)])


def test_a_reload_that_fails_runs_no_finished_program_again(lab):
    web = '[workers.web]\ncommand = "sleep 600"\non_reload = "keep"\n'
    lab.write("aproc.toml", web + '[workers.seed]\ncommand = "echo x >> seeded"')
    master = lab.run()
    until(lambda: master.group("seed")["state"] == "done")
    lab.write("aproc.toml", web + '[workers.other]\ncommand = "false"')
    assert master.ask("reload").returncode == 1 and master.stop() == 0
    assert (lab.dir / "seeded").read_text() == "x\n"


def test_a_stop_cuts_no_work_off_in_a_program_that_had_not_got_going(lab):
    script = "trap 'exit 2' TERM; touch begun; sleep 1000 & wait"
    master = lab.start("run", "--ready", "explicit", "--", "sh", "-c", script)
    until((lab.dir / "begun").exists)
    assert master.stop() == 0
