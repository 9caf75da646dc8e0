"""What a deploy must pass, and the order in which groups and workers come and go."""

import sys

import pytest
from lab import Load, get, spans_overlap, until

WEB = """
    async def web(scope, receive, send):
        if scope["type"] == "http":
            note("request", path=scope["path"], host=dict(scope["headers"])[b"host"].decode())
            code = 500 if BROKEN else 503 if flag("warming") else 200
            await send({"type": "http.response.start", "status": code})
            await send({"type": "http.response.body", "body": b""})
    BROKEN = flag("broken")
"""
SHARD = """
    async def shard(ctx):
        began = time.monotonic()
        ctx.ready()
        await ctx.wait_stop()
        await asyncio.sleep(0.2)
        note("span", index=ctx.index, count=ctx.count, span=(began, time.monotonic()))
"""


def test_a_worker_that_fails_its_path_takes_no_traffic(lab):
    lab.app(WEB)
    check = ("--ready-check", "http://shop.test/up")
    master = lab.run("app:web", "--asgi", "-b", 0, "-n", 2, "--max-jobs", 100_000, *check)
    assert {(note.path, note.host) for note in lab.notes()} == {("/up", "shop.test")}
    assert master.group()["jobs"] == 0
    port, old = master.port(), master.pids()
    lab.flag("broken")
    with Load(lambda: get(port)[0]) as load:
        result = master.ask("reload")
    assert result.returncode == 1 and "was answered with 500" in result.stderr
    assert set(load.replies) == {200} and master.pids() == old


def test_a_path_is_asked_again_while_it_says_503(lab):
    lab.app(WEB)
    warming = lab.flag("warming")
    master = lab.start("run", "app:web", "--asgi", "-b", 0, "-n", 1, "--ready-check", "/up")
    lab.noted("request", 3)
    assert master.ask("health").returncode
    warming.unlink()
    assert get(master.up().port())[0] == 200


def test_a_command_gates_any_group(lab):
    lab.app()
    check = ("--ready-check", "sh -c 'echo not yet; test -e ok$APROC_WORKER_INDEX'")
    master = lab.start("run", "app:idle", "-n", 1, "--start-timeout", 6, *check)
    until(lambda: "not yet" in master.log)
    assert master.ask("health").returncode
    passing = lab.flag("ok0")
    old = master.up().pids()
    passing.unlink()
    result = master.ask("reload")
    assert "ready_check never passed" in result.stderr and master.pids() == old


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_release_runs_before_any_worker_is_touched(lab, verb):
    lab.app()
    lab.write(
        "migrate.py",
        "from app import *; note('release'); print('no table'); sys.exit(3 * flag('fail'))",
    )
    release = f'release = ["{sys.executable}", "migrate.py"]'
    lab.write("aproc.toml", f'{release}\n[workers.w]\nrun = "app:idle"\ncount = 1')
    master = lab.run()
    assert master.ask(verb).returncode == 0
    assert [note.kind for note in lab.notes()] == ["release", "start"] * 2
    old = master.pids()
    lab.flag("fail")
    result = master.ask(verb)
    assert result.returncode == 1 and "release exited with code 3\nno table" in result.stderr
    assert master.pids() == old and master.stop() == 0
    assert master.log.count("no table") == 3
    assert lab.aproc("run").returncode == 1 and len(lab.notes("start")) == 2


def service(lab, **store):
    lab.app(SHARD)
    lab.write(
        "store.py", "from app import *\ntry: note('store'); time.sleep(600)\nfinally: note('end')"
    )
    more = "".join(f"{key} = {value!r}\n" for key, value in store.items())
    lab.write("aproc.toml", f"""
[workers.store]
command = ["{sys.executable}", "store.py"]
stop_signal = "INT"
{more}
[workers.web]
run = "app:shard"
count = 1
after = ["store"]
""")  # fmt: skip


def test_a_program_that_others_are_after_is_kept_and_stops_last(lab):
    service(lab)
    master = lab.run()
    store = master.pids("store")
    for verb in ("reload", "restart", "reload"):
        assert master.ask(verb).returncode == 0 and master.pids("store") == store
    assert master.stop() == 0
    assert [note.kind for note in lab.notes()] == ["store", *["span"] * 4, "end"]


def test_a_kept_group_is_replaced_once_it_has_changed(lab):
    service(lab)
    master = lab.run()
    lab.noted("store")
    service(lab, grace=7)
    assert master.ask("reload").returncode == 0
    lab.noted("store", 2)
    assert [n.kind for n in lab.notes() if n.kind != "span"] == ["store", "end", "store"]


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_a_kept_program_heeds_only_the_dotenv_variables_that_it_names(lab, verb):
    store = 'workers.store = { command = "exec sleep $NAP", on_reload = "keep" }'
    lab.write("aproc.toml", f'env_file = ".env"\n{store}')
    lab.write(".env", "NAP=1000\nOTHER=1")
    old = (master := lab.run()).pids()
    lab.write(".env", "NAP=1000\nOTHER=2")
    assert master.ask(verb).returncode == 0 and master.pids() == old
    lab.write(".env", "NAP=2000\nOTHER=2")
    assert master.ask(verb).returncode == 0 and master.pids() != old


def test_a_dependency_gets_its_signal_even_if_its_user_never_ends(lab):
    service(lab, grace=1, kill_after=4)
    lab.app("async def shard(ctx):\n    ctx.ready(); ctx.stopping\n    time.sleep(600)")
    lab.write("aproc.toml", (lab.dir / "aproc.toml").read_text() + "grace = 1\nkill_after = 4")
    master = lab.run()
    assert master.stop() == 1 and lab.notes("end")


def test_shards_never_share_an_index_nor_disagree_on_the_count(lab):
    lab.app(SHARD)
    config = '[workers.w]\nrun = "app:shard"\nsurge = 0\ncount = %d'
    lab.write("aproc.toml", config % 2)
    master = lab.run()
    assert master.ask("reload").returncode == master.ask("scale", 3).returncode == 0
    lab.write("aproc.toml", config % 1)
    assert master.ask("reload").returncode == 0
    lab.write("aproc.toml", config % 4)
    assert master.ask("reload").returncode == master.stop() == 0
    spans = lab.notes("span")
    assert [note.count for note in spans] == [2] * 4 + [3] * 3 + [1] + [4] * 4
    for a, b in ((a, b) for a in spans for b in spans if a is not b):
        assert not spans_overlap([a.span, b.span]) or (a.index != b.index and a.count == b.count)


def test_a_group_with_no_worker_is_there_and_ready(lab):
    lab.app()
    master = lab.run("app:idle", "-n", 0)
    assert master.ask("health").returncode == master.ask("reload").returncode == 0
    assert master.ask("scale", 2).returncode == 0 and len(master.pids()) == 2
    assert master.ask("scale", 0).returncode == 0 and master.group()["workers"] == []
    assert master.ask("health").returncode == master.stop() == 0


@pytest.mark.parametrize("verb", ["reload", "restart"])
@pytest.mark.parametrize("after", ["[]", "['store']"])
def test_a_bad_deploy_is_found_before_a_program_is_stopped(lab, verb, after):
    lab.app("worker = idle")
    lab.write("aproc.toml", f"""
        [workers]
        store = {{ command = "sleep 1000", on_reload = "keep" }}
        program = {{ command = "sleep 1000", after = {after} }}
        python = {{ run = "app:worker", count = 1, after = {after} }}
    """)  # fmt: skip
    master = lab.run()
    old = master.pids("program")
    lab.app("async def worker(ctx): raise KeyError('broken')")
    assert "broken" in master.ask(verb).stderr and master.pids("program") == old
    lab.app("worker = idle")
    assert master.ask(verb).returncode == 0 and master.pids("program") != old


@pytest.mark.parametrize("command", ["stop b", "scale 0 -g b"])
def test_the_code_of_a_group_that_has_no_workers_now_is_compiled(lab, command):
    lab.app(), lab.app(name="b.py")
    lab.write("aproc.toml", """
        [workers]
        a = { run = "app:idle", count = 1 }
        b = { run = "b:idle", count = 1 }
    """)  # fmt: skip
    master = lab.run()
    assert master.ask(*command.split()).returncode == 0
    lab.app("def (", name="b.py")
    assert "SyntaxError" in master.ask("reload").stderr


def test_a_singleton_that_is_recycled_in_a_long_job_holds_up_no_other_group(lab):
    lab.app("""
        async def single(ctx):
            note("single")
            ctx.ready()
            if not flag("go"):
                async with ctx.job():
                    ctx.retire()
                    await ctx.wait_stop()
                    note("draining")
                    await wait_for_flag("go")
            await ctx.wait_stop()
    """)
    lab.write("aproc.toml", """
        [workers]
        single = { run = "app:single", singleton = true }
        web = { run = "app:idle", count = 1 }
    """)  # fmt: skip
    master = lab.run()
    lab.noted("draining")
    assert master.ask("reload", "web").returncode == 0
    assert len(lab.notes("single")) == 1
    lab.flag("go")
    lab.noted("single", 2)


def test_a_crash_is_named_even_if_its_exit_hook_hangs(lab):
    lab.app("""
        sys.excepthook = lambda *_: time.sleep(600)
        async def worker(ctx): raise OSError("no licence")
    """)
    result = lab.aproc("run", "app:worker", "-n", 1, "--kill-after", 0.2, "--restart", "never")
    assert "failed: OSError: no licence; it then was killed because" in result.stderr


def test_a_kept_program_stays_when_the_file_gains_python(lab):
    lab.app()
    lab.write(
        "aproc.toml", text := 'workers.store = { command = "sleep 1000", on_reload = "keep" }'
    )
    master = lab.run()
    old = master.pids("store")
    lab.write("aproc.toml", text + '\nworkers.new = { run = "app:idle", count = 1 }')
    assert master.ask("reload").returncode == 0 and master.pids("store") == old


def test_a_consumer_goes_on_past_max_jobs_while_a_release_runs(lab):
    lab.app("""
        async def worker(ctx):
            async def fetch(free):
                return [1]
            async def handle(item):
                await asyncio.sleep(0.01)
                if flag("migrating"):
                    note("handled")
            await ctx.consume(fetch, handle)
    """)
    lab.write(
        "migrate", "test -e slow || exit 0; touch migrating; until test -e go; do sleep 0.05; done"
    )
    master = lab.run("app:worker", "-n", 2, "--max-jobs", 5, "--release", "sh migrate")
    lab.flag("slow")
    client = lab.start("reload")
    lab.noted("handled", 50)
    lab.flag("go")
    assert client.wait() == 0 and master.stop() == 0
