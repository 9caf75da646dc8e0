"""Real servers as a `command`, each run directly and behind a shell that stays as its parent."""

import json
import os
import shlex
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lab import Load, alive, fixed_port, get, until

from aproc._host import processes


@pytest.fixture(params=[False, True], ids=["bare", "shell"])
def in_shell(request):
    return request.param


@pytest.fixture
def command(lab, needs, in_shell):
    """Makes a line of TOML from a command line."""
    lab.env = {k: v for k, v in lab.env.items() if not k.startswith(("CELERY_", "GUNICORN_"))}
    home = str(lab.dir)  # for gunicorn's control socket
    lab.env |= {"HOME": home, "XDG_RUNTIME_DIR": home}

    def line(text, execs=False):
        words = shlex.split(text)
        needs(words[0])
        words = ["sh", "-c", f"cd . && {'exec ' * execs}{text}"] if in_shell else words
        return f"command = {json.dumps(words)}"

    return line


def script(name):
    return shlex.quote(str(Path(sys.executable).with_name(name)))


def succeeds(master, *words):
    result = master.ask(*words)
    assert result.returncode == 0, result.stderr


def refuses_connections(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
    except ConnectionError:
        return True
    return False


@pytest.fixture
def celery(lab, command, redis_server):
    """A master whose Celery worker is in a task, which lasts until the flag `go`."""
    lab.app(f"""
        import celery
        app = celery.Celery("app", broker="redis+socket://{redis_server.path}")

        @app.task
        def work(name):
            note("began", name=name)
            while not flag("go"):
                time.sleep(0.01)
            time.sleep(1)
            note("finished", name=name)
    """)
    line = command(f"{script('celery')} -A app worker -c 2 --without-mingle --without-gossip")
    lab.write("aproc.toml", f'[workers.celery]\n{line}\ngrace = "2m"')
    master = lab.run()
    delay(lab, "first")
    lab.noted("began")
    return master


def delay(lab, name):
    result = lab.execute([sys.executable, "-c", f"import app; app.work.delay({name!r})"])
    assert result.returncode == 0, result.stderr


def test_celery_finishes_its_task_in_a_stop(lab, celery):
    celery.signal(signal.SIGTERM)
    until(lambda: "Warm shutdown" in celery.log)
    lab.flag("go")
    assert celery.wait() == 0
    assert [note.kind for note in lab.notes()] == ["began", "finished"]


def test_celery_is_taken_for_a_program_whose_work_a_deploy_must_wait_for(celery):
    (pid,) = celery.pids()
    assert processes.catches(pid, signal.SIGTERM) and not processes.listens(pid)


def test_celery_finishes_its_task_in_a_reload(lab, celery):
    reload = lab.start("reload")
    until(lambda: "Warm shutdown" in celery.log)
    lab.flag("go")
    assert reload.wait() == 0
    delay(lab, "second")
    first, second = lab.noted("finished", 2)
    assert (first.name, second.name) == ("first", "second")
    assert not alive(first.pid) and len(lab.notes("began")) == 2
    assert celery.stop() == 0


WSGI = """
def app(environ, start_response):
    if environ["PATH_INFO"] == "/slow":
        note("began")
        while not flag("go"):
            time.sleep(0.01)
        time.sleep(1)
    start_response("200 OK", [])
    return [b"%s"]
"""


@pytest.fixture
def gunicorn(lab, command, in_shell):
    # It heeds LISTEN_FDS only if LISTEN_PID is its own PID, and then it must not be told again.
    # The Unix socket stands in for its default, port 8000.
    def run(options="", told=in_shell):
        lab.app(WSGI % "old")
        address = "fd://3" if told else "unix:fallback.sock"
        line = command(f"{script('gunicorn')} app:app -b {address} {options}", execs=not told)
        lab.write("aproc.toml", f'[workers.web]\n{line}\nbind = "127.0.0.1:0"')
        master = lab.run()
        return master, master.port()

    return run


def test_gunicorn_finds_the_listener_by_itself(lab, gunicorn):
    master, port = gunicorn(told=False)
    until(lambda: "Listening at" in master.log)
    assert f"Listening at: http://127.0.0.1:{port}" in master.log
    assert get(port) == (200, "old")
    assert master.stop() == 0


def test_gunicorn_is_replaced_with_no_failed_request(lab, gunicorn):
    master, port = gunicorn()
    assert get(port) == (200, "old")
    old = [process.pid for process in master.tree() if process.pid not in master.templates()]
    lab.app(WSGI % "newer")
    with Load(lambda: get(port)) as load:
        succeeds(master, "reload")
        until(lambda: not any(map(alive, old)))
        assert get(port) == (200, "newer")
    assert set(load.replies) <= {(200, "old"), (200, "newer")}
    assert master.stop() == 0


@pytest.mark.parametrize("options", ["", "--preload"], ids=["default", "preload"])
def test_gunicorn_serves_on_when_new_code_fails_late_in_its_import(lab, gunicorn, options):
    master, port = gunicorn(options)
    assert get(port) == (200, "old")
    old = master.pids()
    lab.app("time.sleep(2)\nraise RuntimeError('no database')")
    assert master.ask("reload").returncode != 0
    assert master.pids() == old
    assert get(port) == (200, "old")
    assert master.stop() == 0


def test_gunicorn_finishes_a_request_in_a_stop(lab, gunicorn):
    master, port = gunicorn()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(get, port, "/slow", 60)
        lab.noted("began")
        master.signal(signal.SIGTERM)
        until(lambda: "Handling signal: term" in master.log)
        lab.flag("go")
        assert reply.result() == (200, "old")
    assert master.wait() == 0


@pytest.mark.parametrize("action", ["stop", "reload"])
def test_nginx_finishes_a_request_on_its_own_stop_signal(lab, command, action):
    port = fixed_port()
    with socket.create_server(("127.0.0.1", 0)) as upstream, ThreadPoolExecutor() as pool:
        upstream.settimeout(40)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        lab.write("nginx.conf", f"""
            daemon off;
            pid nginx.pid;
            error_log stderr notice;
            events {{}}
            http {{
                access_log off;
                {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{ return 200 $pid; }}
                    location /slow {{ proxy_pass http://127.0.0.1:{upstream.getsockname()[1]}; }}
                }}
            }}
        """)  # fmt: skip
        line = command(f"nginx -e stderr -p {lab.dir} -c nginx.conf")
        lab.write("aproc.toml", f'[workers.proxy]\n{line}\nstop_signal = "QUIT"')
        master = lab.run()
        until(lambda: "start worker process " in master.log)
        old = int(get(port)[1])
        reply = pool.submit(get, port, "/slow", 60)
        with upstream.accept()[0] as connection:
            connection.recv(4096)
            client = lab.start(action)
            until(lambda: "gracefully shutting down" in master.log and refuses_connections(port))
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\nlate")
        assert reply.result() == (200, "late")
    assert client.wait() == 0
    if action == "reload":
        until(lambda: not refuses_connections(port))
        assert int(get(port)[1]) != old and not alive(old)
        master.signal(signal.SIGTERM)
    assert master.wait() == 0
    assert "Address already in use" not in master.log


class Redis:
    """A redis-server that takes two seconds to load its data, and the config that runs it."""

    def __init__(self, lab, command, redis_server):
        self.lab, self.port = lab, fixed_port()
        redis_server.client.mset({f"key{n}": os.urandom(1024) for n in range(100)})
        redis_server.client.save()
        self.line = command(
            f"redis-server --bind 127.0.0.1 --port {self.port} --supervised systemd"
            " --key-load-delay 20000 --loading-process-events-interval-bytes 1024"
        )

    def run(self, rest=""):
        self.lab.write("aproc.toml", f"[workers.redis]\n{self.line}\n{rest}")
        return self.lab.run()

    def run_with_a_client(self):
        self.lab.app(f"""
            import socket

            async def worker(ctx):
                with socket.create_connection(("127.0.0.1", {self.port})) as connection:
                    def ping():
                        connection.sendall(b"PING\\r\\n")
                        return connection.recv(100).decode().strip()

                    note("first", reply=ping())
                    await ctx.wait_stop()
                    await asyncio.sleep(1)
                    note("last", reply=ping())
        """)
        client = '[workers.client]\nrun = "app:worker"\ncount = 1\nafter = "redis"'
        return self.run(f'ready = "explicit"\n{client}')

    def ask(self, *words):
        return self.lab.execute(["redis-cli", "-p", self.port, *words]).stdout.strip()

    def pid(self):
        info = dict(line.partition(":")[::2] for line in self.ask("info", "server").splitlines())
        return int(info["process_id"])


@pytest.fixture
def redis(lab, command, redis_server):
    return Redis(lab, command, redis_server)


def test_redis_is_ready_before_its_client_starts_and_stops_after_it(lab, redis):
    master = redis.run_with_a_client()
    lab.noted("first")
    assert master.stop() == 0
    assert [(n.kind, n.reply) for n in lab.notes()] == [("first", "+PONG"), ("last", "+PONG")]


def test_redis_is_replaced_stop_first_and_saves_its_data(lab, redis):
    master = redis.run()
    until(lambda: "Ready to accept connections" in master.log)
    old = redis.pid()
    assert redis.ask("set", "unsaved", "kept") == "OK"
    succeeds(master, "reload")
    assert redis.ask("get", "unsaved") == "kept"  # at once, since the reload waits for READY=1
    assert redis.pid() != old and not alive(old)
    assert master.stop() == 0
    assert "Address already in use" not in master.log


@pytest.mark.parametrize("action", ["reload", "restart"])
def test_redis_is_kept_while_a_group_after_it_is_replaced(lab, redis, action):
    master = redis.run_with_a_client()
    old, (client,) = redis.pid(), lab.noted("first")
    succeeds(master, action)
    lab.noted("first", 2)
    until(lambda: not alive(client.pid))
    assert redis.pid() == old
    assert master.stop() == 0
    assert [note.reply for note in lab.notes()] == ["+PONG"] * 4
    assert not alive(old) and "Address already in use" not in master.log
