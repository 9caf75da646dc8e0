"""The journal, `aproc events` and `notify`."""

import json
import re
import signal
import socketserver
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest
from lab import ROOT, alive, fixed_port, get, kill, until

APP = """
    async def worker(ctx):
        ctx.ready()
        while not await ctx.wait_stop(0.05):
            if flag("broken"):
                print("token", os.environ.get("TOKEN"), "at redis://u:hunter2@db $(touch owned)")
                sys.exit(7)
    def nightly():
        assert not flag("broken"), "no such table"
"""
CONFIG = """
    notify = "cat >> notified"
    env = { TOKEN = "correct-horse" }
    [workers]
    push = { run = "app:worker", count = 1, max_backoff = 0.2 }
    nightly = { run = "app:nightly", cron = "@yearly" }
"""


def events(lab, *words):
    return [json.loads(line) for line in lab.aproc("events", "--json", *words).stdout.splitlines()]


def kinds(lab, *words):
    return [event["kind"] for event in events(lab, *words)]


def notified(lab):
    path = lab.dir / "notified"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.fixture
def service(lab):
    lab.app(APP)
    lab.write("aproc.toml", CONFIG)


def test_a_crash_loop_is_told_once_with_its_last_words_and_then_its_end(lab, service):
    master = lab.run()
    broken = lab.flag("broken")
    until(lambda: notified(lab) and kinds(lab, "push").count("crashed") > 6)
    assert "trouble: crash_loop" in master.ask("status", "push").stdout
    broken.unlink()
    assert master.ask("restart").returncode == 0
    until(lambda: len(notified(lab)) > 1)
    trouble, recovery = notified(lab)
    assert (trouble["kind"], trouble["group"], trouble["exit"]) == ("crash_loop", "push", 7)
    assert trouble["output"] == "token ${TOKEN} at redis://u:***@db $(touch owned)"
    assert (recovery["kind"], recovery["trouble"]) == ("recovered", "crash_loop")
    assert "last trouble: crash_loop" in master.ask("status").stdout and master.stop() == 0
    (journal,) = lab.run_dir.glob("*.events")
    assert not re.search("correct-horse|hunter2", journal.read_text())
    assert journal.stat().st_mode & 0o077 == 0 and not (lab.dir / "owned").exists()


def test_a_cron_run_that_succeeds_erases_none_that_failed(lab, service):
    master = lab.run()
    broken = lab.flag("broken")
    assert master.ask("stop", "push").returncode in (0, 1)
    assert [master.ask("trigger", "nightly").returncode for _ in range(2)] == [1, 1]
    broken.unlink()
    assert master.ask("trigger", "nightly").returncode == 0 and master.stop() == 0
    found = events(lab, "nightly")
    expected = ["started", "cron_failed", "cron_failed", "cron_succeeded", "recovered"]
    assert [each["kind"] for each in found] == expected and "no such table" in found[1]["output"]
    assert [e["kind"] for e in notified(lab) if e["group"] == "nightly"] == [
        "cron_failed",
        "recovered",
    ]
    status = lab.run().ask("status", "nightly").stdout
    assert re.findall(r"(\w+) after [\d.]+s", status) == ["succeeded", "failed", "failed"]
    assert "push" not in status


def test_each_command_leaves_its_event(lab, service):
    master = lab.run("--max-jobs", 1000)
    follower = lab.start("events", "-f")
    for words in (["scale", 2], ["reload"], ["stop", "push"], ["start", "push"]):
        assert master.ask(*words).returncode == 0
    lab.app("def (")
    assert master.ask("reload").returncode == 1
    assert "trouble: deploy_refused" in master.ask("status").stdout
    lab.app(APP)
    assert master.ask("reload").returncode == master.stop() == 0
    assert kinds(lab, "push") == ["started", "scaled", "deployed", "stopped", "started", "deployed"]
    assert [e["kind"] for e in events(lab) if not e["group"]] == [
        *("started", "deploy_refused", "recovered", "stopped")
    ]
    until(lambda: follower.log == lab.aproc("events").stdout)
    follower.stop()
    assert events(lab, "--since", 0) == [] and events(lab, "--since", "1h") == events(lab)
    assert lab.aproc("events", "--since", "soon").returncode == 2


def test_a_start_on_good_code_ends_a_refusal_so_that_the_next_is_told(lab, service):
    for _ in range(2):
        lab.app(APP)
        master = lab.run()
        lab.app("import missing")
        assert master.ask("reload").returncode == 1
        assert master.stop() == 0
    told = [event["kind"] for event in notified(lab)]
    assert told == ["deploy_refused", "recovered", "deploy_refused"]


def test_a_notify_that_is_not_there_is_refused_before_it_is_needed(lab, service):
    for command in ("check", "run"):
        result = lab.aproc(command, "--notify", "pyhton hook.py")
        assert result.returncode == 2 and "notify: there is no program 'pyhton'" in result.stderr


def test_a_command_that_has_nothing_to_show_says_so(lab, service):
    master = lab.run()
    assert "no events of 'psuh'" in lab.aproc("events", "psuh").stderr
    assert "no worker is running" in master.ask("dump", "nightly").stdout
    assert master.ask("stop", "push").returncode == 0
    assert "push is still stopped" in master.ask("scale", 2, "-g", "push").stdout
    result = lab.aproc("exec", "-g", "push", "true", cwd=lab.run_dir)
    assert "there is no config file here" in result.stderr


def test_a_start_that_fails_again_and_again_is_told_once(lab, service):
    lab.app("def (")
    assert [lab.aproc("run").returncode for _ in range(2)] == [1, 1]
    assert [each["kind"] for each in notified(lab)] == ["gave_up"]
    lab.app(APP)
    assert lab.run().stop() == 0 and notified(lab)[1]["trouble"] == "gave_up"


def test_stuck_workers_cut_work_and_recycling_are_events(lab):
    lab.app("""
        import aproc._child.worker.jobs, aproc._child.worker.process
        aproc._child.worker.jobs.LONG_JOB = aproc._child.worker.process._CHECK_INTERVAL = 0.2
        async def worker(ctx):
            ctx.ready()
            async with ctx.job():
                await wait_for_flag("finish")
            if not flag("retired"):
                open("retired", "w").close()
                ctx.retire()
                return await ctx.wait_stop()
            while flag("block"): time.sleep(0.01)
            async with ctx.job(600):
                note("last job")
                await asyncio.Future()
    """)
    master = lab.run("app:worker", "-n", 1, "--stall-timeout", 3, "--grace", 0.5)
    until(lambda: "stuck" in kinds(lab))
    assert re.search(r"in a job open for [\d.]+s", master.ask("dump", "worker").stdout)
    assert master.ask("dump", "wroker").returncode == 2
    block, _ = lab.flag("block"), lab.flag("finish")
    until(lambda: any("loop was blocked" in each["message"] for each in events(lab)))
    block.unlink()
    until(lambda: lab.notes("last job") and "crashed" in kinds(lab) and master.pids())
    assert master.stop() == 1
    assert {"recovered", "recycled", "work_cut_off"} <= set(kinds(lab, "worker"))


def test_a_redis_that_is_away_and_a_backlog_need_no_function_to_call(lab, redis_server):
    lab.app("""
        queue = aproc.redis.ListQueue(os.environ["REDIS_URL"], "jobs")
        async def worker(ctx): await queue.consume(ctx, print)
    """)
    alert = "--backlog-probe", "app:queue", "--alert", "above=9,for=0"
    lab.run("app:worker", "-n", 1, "--notify", "cat >> notified", *alert)
    redis_server.stop()
    until(lambda: {each["kind"] for each in notified(lab)} == {"unreachable", "backlog"})
    redis_server.start()
    until(lambda: {each.get("trouble") for each in notified(lab)} >= {"unreachable", "backlog"})


def test_the_journal_keeps_the_newest_skips_a_torn_line_and_is_found_after_a_reboot(lab, service):
    lab.write("aproc.toml", f'log_file = "out"\n{CONFIG}')
    old = [{"time": n, "kind": "scaled", "group": "old", "message": ""} for n in range(10_500)]
    path = lab.write("out.events", "".join(json.dumps(each) + "\n" for each in old) + '{"time": 1')
    assert events(lab) == old[-10_000:]
    assert lab.run().stop() == 0
    for file in lab.run_dir.iterdir():
        file.unlink()
    assert kinds(lab)[-4:] == ["started"] * 3 + ["stopped"]
    assert len(path.read_text().splitlines()) < 10_010
    assert lab.aproc("events", cwd="/").returncode == 3


def test_a_journal_that_cannot_be_written_stops_nothing(lab, service):
    (lab.dir / "out.events").mkdir()
    master = lab.run("--log-file", "out")
    assert master.ask("reload").returncode == master.stop() == 0
    assert (lab.dir / "out").read_text().count("cannot write the journal") == 1


def test_a_notify_that_hangs_runs_alone_is_ended_in_time_and_dies_with_its_master(lab, service):
    script = "from aproc._master.front import notify; notify.TIME_LIMIT = 2"
    # A thread writes the master's log, so a line may appear there after the next command has begun.
    # This handler writes at once, and so it shows which came first.
    script += "\nimport logging; notify.log.addHandler(logging.FileHandler('logged'))"
    script += "\nfrom aproc.cli.main import main; main()"
    command = "echo $$ >> pids; exec sleep 600"
    master = lab.spawn([sys.executable, "-c", script, "run", "--notify", command]).up()
    lab.flag("broken")
    assert master.ask("trigger", "nightly").returncode == 1
    pids = until(lambda: (lab.dir / "pids").exists() and (lab.dir / "pids").read_text().split()[1:])
    first = int((lab.dir / "pids").read_text().split()[0])
    assert "was killed after 2s" in (lab.dir / "logged").read_text()
    until(lambda: "was killed after 2s" in master.log and not alive(first))
    kill(master.pid)
    until(lambda: not alive(int(pids[0])))


def test_a_notify_dies_with_a_master_that_is_killed_just_as_it_starts_it(lab, service):
    script = """if True:
        import os, signal, subprocess
        from aproc.cli.main import main

        def start_and_die(*args, start=subprocess.Popen, **options):
            print(start(*args, **options).pid, file=open("started", "w"), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

        subprocess.Popen = start_and_die
        main()
    """
    master = lab.spawn([sys.executable, "-c", script, "run", "--notify", "sleep 600"]).up()
    lab.flag("broken")
    assert master.wait() == -signal.SIGKILL
    pid = int((lab.dir / "started").read_text())
    until(lambda: not alive(pid))


@contextmanager
def serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()


def fail_a_cron_run(lab, notify, **variables):
    master = lab.run("--notify", notify, env=variables)
    assert master.ask("stop", "push").returncode == 0
    lab.flag("broken")
    assert master.ask("trigger", "nightly").returncode == 1 and master.stop() == 0
    assert "notify, for" not in master.log


def test_the_recipe_for_a_webhook(lab, service):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    posts = []
    with serving(Hook) as port:
        command = f"python {ROOT}/examples/notify/webhook.py"
        fail_a_cron_run(lab, command, WEBHOOK_URL=f"http://127.0.0.1:{port}/", no_proxy="*")
    (post,) = posts
    assert "cron_failed" in post["text"] and "no such table" in post["text"]


def test_the_recipe_for_mail(lab, service):
    class MailServer(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper() == b"DATA\r\n":
                    self.wfile.write(b"354 go on\r\n")
                    mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.wfile.write(b"221 bye\r\n" if line.upper() == b"QUIT\r\n" else b"250 ok\r\n")

    mails = []
    with serving(MailServer) as port:
        command = f"python {ROOT}/examples/notify/mail.py ops@example.com"
        fail_a_cron_run(lab, command, SMTP_HOST=f"127.0.0.1:{port}")
    (mail,) = mails
    assert b"cron_failed nightly" in mail and b"AssertionError" in mail


def test_the_alert_rules_are_valid_and_name_real_metrics(lab, service, needs):
    needs("promtool")
    rules = ROOT / "examples/deploy/alerts.yml"
    assert lab.execute(["promtool", "check", "rules", rules]).returncode == 0
    lab.app(f"{APP}    def backlog(): return 1")
    master = lab.run("--metrics", port := fixed_port(), "--backlog-probe", "app:backlog")
    assert master.ask("trigger", "nightly").returncode == 0
    wanted = set(re.findall(r"aproc_\w+", rules.read_text()))
    until(lambda: wanted <= set(re.findall(r"^aproc_\w+", get(port, "/metrics")[1], re.M)))


def test_lines_get_their_time_and_worker_and_a_prompt_appears(lab):
    lab.app("""
        async def worker(ctx):
            print("one\\ntwo"); ctx.log.info("three"); print("Name? ", end="", flush=True)
            await wait_for_flag("go")
            print("Ada")
    """)
    master = lab.start("run", "app:worker", "-n", 1, "--log-labels")
    until(lambda: "[worker.0] Name? " in master.log)
    lab.flag("go")
    assert master.wait() == 0
    said = re.findall(r"^[\d-]{10} [\d:]{8} \[worker.0\] (.*)", master.log, re.M)
    assert said[:3] == ["one", "two", "INFO three"] and "".join(said[3:]) == "Name? Ada"


def test_the_log_is_rotated_between_lines_and_five_are_kept(lab):
    lab.app("""
        async def worker(ctx):
            for n in range(80_000):
                print(f"line {n:094}")
    """)
    assert (
        lab.aproc(
            "run", "app:worker", "-n", 1, "--log-file", "out", "--log-max-size", "1M"
        ).returncode
        == 0
    )
    files = [lab.dir / f"out{end}" for end in (".5", ".4", ".3", ".2", ".1", "")]
    assert set(lab.dir.glob("out*")) == {*files, lab.dir / "out.events"}
    assert all(0.9 < file.stat().st_size / 2**20 < 1.001 for file in files[:-1])
    numbers = [
        int(n) for file in files for n in re.findall(r"^line (\d{94})$", file.read_text(), re.M)
    ]
    assert numbers == list(range(numbers[0], 80_000))


def test_exec_has_a_groups_variables_and_directory(lab):
    lab.write("site/.keep", "")
    lab.write(".env", "SHARED=yes")
    lab.write("aproc.toml", """
        env_file = ".env"
        workers.a = { run = "app:a", env = { OWN = "a" }, chdir = "site" }
        workers.b = { run = "app:b" }
    """)  # fmt: skip
    show = "--", "sh", "-c", "echo $SHARED/$OWN $PWD; exit 4"
    assert lab.aproc("exec", "-g", "a", *show).stdout == f"yes/a {lab.dir}/site\n"
    result = lab.aproc("exec", *show)
    assert (result.returncode, result.stdout) == (4, f"yes/ {lab.dir}\n")
    assert lab.aproc("exec", "-g", "c", *show).returncode == 2
    assert lab.aproc("exec", "nothing-of-the-sort").returncode == 127


def test_only_starts_the_named_groups_and_what_they_are_after(lab):
    def states():
        return [group["state"] for group in master.status()["groups"]]

    lab.app()
    lab.write("aproc.toml", """
        [workers]
        store = { run = "app:idle", count = 1 }
        web = { run = "app:idle", count = 1, after = ["store"] }
        mail = { run = "app:idle", count = 1 }
    """)  # fmt: skip
    assert "did you mean 'web'" in lab.aproc("run", "--only", "wbe,mail").stderr
    master = lab.run("--only", "web")
    assert states() == ["running", "running", "stopped"] and master.ask("health").returncode == 0
    assert master.ask("restart").returncode == 0 and states()[2] == "stopped"
    assert master.ask("start", "mail").returncode == 0 and states()[2] == "running"
