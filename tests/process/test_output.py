"""Workers' output and aproc's log."""

import json
import os
import pty
import re
import select
import signal
import subprocess
from collections import Counter

import psutil
import pytest
from lab import APROC, until

from aproc.cli.top import _fit

FLOOD = """
async def worker(ctx):
    ctx.ready()
    for number in range(int(os.environ["LINES_TO_PRINT"])):
        print(str(ctx.index) * 100_000)
        await asyncio.sleep(0)
    note("printed")
    await ctx.wait_stop()
"""


def test_long_lines_from_eight_workers_are_never_torn(lab):
    lab.app(FLOOD.replace("await ctx.wait_stop()", "ctx.log.info('bye')"))
    command = '"$0" run app:worker -n 8 2>&1 | cat'

    result = lab.execute(["sh", "-c", command, *APROC], env={"LINES_TO_PRINT": "50"})
    lines = Counter(line for line in result.stdout.splitlines() if " INFO [" not in line[:30])
    assert lines == {str(index) * 100_000: 50 for index in range(8)}


def test_odd_output_passes_through_in_bounded_memory(lab):
    lab.app("""
        async def worker(ctx):
            os.write(2, b"to stderr\\n")
            sys.stdout.buffer.write(b"\\xff\\xfe\\r\\n")
            for _ in range(200):
                sys.stdout.buffer.write(b"x" * 2**20)
            note("written")
            await wait_for_flag("go")
            print("end", end="")
    """)
    with open(lab.dir / "out", "wb") as out:
        master = lab.start("run", "app:worker", "-n", 1, stdout=out)
    lab.noted("written")
    assert psutil.Process(master.pid).memory_info().rss < 100 << 20
    lab.flag("go")
    assert master.wait() == 0
    assert (lab.dir / "out").read_bytes() == b"\xff\xfe\r\n" + b"x" * (200 << 20) + b"end"
    assert "\nto stderr\n" in master.log


def test_a_line_arrives_while_its_worker_is_still_running(lab):
    lab.app("async def worker(ctx): print('{\"a\": 1}'); await idle(ctx)")
    master = lab.run("app:worker", "-n", 1)
    until(lambda: '\n{"a": 1}\n' in master.log)


def test_a_slow_reader_loses_nothing_and_gets_nobody_killed(lab):
    lab.app(FLOOD)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    master = lab.run(
        "app:worker", "-n", 2, "--stall-timeout", 2, env={"LINES_TO_PRINT": "200"}, **pipes
    )
    pids = master.pids()
    until(lambda: master.group()["workers"][0]["lag"] > 3.5)
    assert not lab.notes("printed")
    count = 0
    while count < 400:
        count += len(master.process.stdout.readline()) == 100_001
    assert master.pids() == pids


@pytest.mark.parametrize("reader", ["stuck", "gone", "full-disk"])
def test_status_and_stop_work_whatever_the_reader_does(lab, reader):
    lab.app(FLOOD)
    words = ("--log-file", "/dev/full") if reader == "full-disk" else ()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    master = lab.run("app:worker", "-n", 2, *words, env={"LINES_TO_PRINT": "100"}, **pipes)
    if reader == "gone":
        master.process.stdout.close()
    if reader != "stuck":
        lab.noted("printed", 2)
    assert len(master.pids()) == 2
    assert master.ask("stop").returncode == 0
    assert master.wait() == 0 and not lab.run_files()


def test_rotating_the_log_file_loses_no_line(lab):
    lab.app("""
        async def worker(ctx):
            ctx.ready()
            number = 0
            while not ctx.stopping:
                print("line", ctx.index, number := number + 1)
                await asyncio.sleep(0.0005)
            note("last", index=ctx.index, number=number)
    """)
    master = lab.run("app:worker", "-n", 2, "--log-file", "out.log")
    pids, current = master.pids(), lab.dir / "out.log"
    for turn in range(5):
        current.rename(lab.dir / f"out.log.{turn}")
        master.signal(signal.SIGUSR1)
        until(lambda: current.exists() and current.stat().st_size > 1000)
    assert master.pids() == pids and master.stop() == 0
    text = "".join(path.read_text() for path in [*sorted(lab.dir.glob("out.log.*")), current])
    for last in lab.notes("last"):
        numbers = re.findall(rf"^line {last.index} (\d+)$", text, re.M)
        assert list(map(int, numbers)) == list(range(1, last.number + 1))
    assert not master.log


def test_json_records_are_one_object_a_line(lab):
    lab.app("""
        async def worker(ctx):
            ctx.log.info('a "quote"\\nand a line', extra={"order": 7})
            ctx.log.debug("hidden")
            raise KeyError("boom")
    """)
    result = lab.aproc("run", "app:worker", "-n", 1, "--log-format", "json")
    records = [json.loads(line) for line in result.stderr.splitlines()]
    own = next(record for record in records if record.get("worker") == "worker.0")
    assert (own["message"], own["order"], own["level"]) == ('a "quote"\nand a line', 7, "info")
    assert any("Traceback" in record["message"] for record in records)
    assert "hidden" not in result.stderr


def test_users_text_cannot_forge_a_record_or_drive_a_terminal(lab):
    lab.app("async def worker(ctx): raise ValueError('%s \\x1b[2J\\n2027-01-01 INFO forged')")
    result = lab.aproc("run", "app:worker", "-n", 1, "--group", "50%s")
    assert "\x1b" not in result.stderr and "\n2027-01-01 INFO forged" not in result.stderr
    assert "50%s.0 (PID" in result.stderr


def test_ctx_log_defers_to_the_apps_own_logging(lab):
    lab.app("""
        import logging
        logging.basicConfig(format="mine %(message)s")
        async def worker(ctx): ctx.log.info("hello")
    """)
    stderr = lab.aproc("run", "app:worker", "-n", 1).stderr
    assert stderr.count("hello") == 1 and "mine hello" in stderr


def on_terminal(lab, words, expected, keys=b"", env=None):
    terminal, line = pty.openpty()
    process = lab.start(*words, stdin=line, stdout=line, stderr=line, env=env)
    screen = bytearray()

    def shown():
        while select.select([terminal], [], [], 0.05)[0]:
            screen.extend(os.read(terminal, 65536))
        return expected.encode() in screen

    try:
        until(shown)
        os.write(terminal, keys)
        until(lambda: shown() and process.process.poll() is not None)
    finally:
        os.close(terminal)
        os.close(line)
    assert process.wait() == 0
    return screen.decode()


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}], ids=["colour", "no-colour"])
def test_on_a_terminal_lines_get_labels(lab, env):
    lab.app("async def worker(ctx): print('one\\ntwo')")
    screen = on_terminal(lab, ["run", "app:worker", "-n", 1], "two", env=env)
    assert len(re.findall(r"worker\.0 +\| (\x1b\[0m)?(one|two)", screen)) == 2
    assert ("\x1b[" in screen) == (not env)


def test_status_and_top_fit_80_columns_and_honour_pipes_and_no_color(lab):
    lab.app("""
        async def backlog(): return 123456789
        async def worker(ctx):
            if not flag("crashed"):
                open("crashed", "w").close()
                raise ValueError("long " * 50)
            ctx._internals.row[0] = ctx._internals.row[1] = 987654321
            await idle(ctx)
    """)
    master = lab.run("app:worker", "-n", 2, "--backlog-probe", "app:backlog")
    until(lambda: master.group()["backlog"] and len(master.pids()) == 2)
    for command in ("status", "top"):
        table = master.ask(command).stdout
        assert max(map(len, table.splitlines())) <= 80 and "\x1b" not in table
        assert "backlog 123,456,789" in table and "last: failed: ValueError" in table
    assert "\x1b[32mready" in on_terminal(lab, ["status"], "ready")
    assert "\x1b" not in on_terminal(lab, ["status"], "ready", env={"NO_COLOR": "1"})
    live = on_terminal(lab, ["top", "--interval", "0.1"], "jobs/s", keys=b"q")
    assert live.endswith("\x1b[?1049l")
    assert _fit("\x1b[32mready\x1b[0m 12345", 8) == "\x1b[32mready\x1b[0m 1\x1b[0m>"


def test_an_error_tracker_gets_each_failure_that_the_log_leaves_out(lab):
    lab.app("""
        import logging, sentry_sdk
        logging.basicConfig()
        def keep(event, _):
            note("event", type=event["exception"]["values"][0]["type"])
        from sentry_sdk.integrations.logging import LoggingIntegration
        logs = LoggingIntegration(event_level=logging.ERROR)  # which must not make it two events
        sentry_sdk.init("http://key@127.0.0.1:9/1", before_send=keep, integrations=[logs])
        async def items():
            for number in range(5):
                yield number
        async def handle(item):
            raise KeyError(item)
        async def worker(ctx):
            await ctx.consume(items(), handle)
    """)
    result = lab.aproc("run", "app:worker", "-n", 1)
    assert [note.type for note in lab.notes("event")] == ["KeyError"] * 5
    assert result.stderr.count("Traceback") == 1 and "consuming.py" not in result.stderr
