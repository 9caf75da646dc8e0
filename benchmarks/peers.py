"""How each process manager is started. Everything that listens does so on loopback or a path."""

from benchmarks.common import APPS, PYTHON, free_port, tool


def aproc(directory, count, target="worker"):
    return [tool("aproc"), "run", f"service:{target}", "-n", count]


def aproc_asgi(directory, count, app="service:app", port=0):
    options = ["--asgi", "--bind", port, "--uvicorn", "access_log=false"]
    return [tool("aproc"), "run", app, "-n", count, *options]


def aproc_embedded(directory, count):
    return [PYTHON, APPS / "embedded.py", count]


def gunicorn(directory, count, app="service:app", port=0, kind="asgi"):
    options = ["-k", kind, "-b", f"127.0.0.1:{port}", "--no-control-socket"]
    return [tool("gunicorn"), app, "-w", count, *options]


def gunicorn_preload(directory, count):
    return [*gunicorn(directory, count), "--preload"]


def uvicorn(directory, count, app="service:app", port=0):
    options = ["--host", "127.0.0.1", "--port", port, "--no-access-log"]
    return [tool("uvicorn"), app, "--workers", count, *options]


def granian(directory, count):
    options = ["--host", "127.0.0.1", "--port", free_port(), "--respawn-failed-workers"]
    quick = ["--respawn-interval", 0]  # its default waits 3.5 s between workers in a reload
    return [
        tool("granian"),
        "service:app",
        "--interface",
        "asgi",
        "--workers",
        count,
        *options,
        *quick,
    ]


def supervisor(directory, count, target="worker"):
    (directory / "supervisord.conf").write_text(f"""
[supervisord]
nodaemon = true
silent = true
minfds = 1024
logfile = {directory}/supervisord.log
childlogdir = {directory}
[unix_http_server]
file = {directory}/supervisor.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl = unix://{directory}/supervisor.sock
[program:worker]
command = {PYTHON} {APPS}/standalone.py {target}
numprocs = {count}
process_name = worker%(process_num)d
startsecs = 0
autorestart = true
stdout_logfile = {directory}/out
stdout_logfile_maxbytes = 0
""")
    return [tool("supervisord"), "-c", directory / "supervisord.conf"]


def circus(directory, count):
    # Unless multicast_endpoint is empty, circus joins a multicast group.
    (directory / "circus.ini").write_text(f"""
[circus]
endpoint = ipc://{directory}/control
pubsub_endpoint = ipc://{directory}/events
multicast_endpoint =
statsd = False
[watcher:worker]
cmd = {PYTHON} {APPS}/standalone.py worker
numprocesses = {count}
copy_env = True
""")
    return [tool("circusd"), directory / "circus.ini"]


def cotyledon(directory, count):
    return [PYTHON, APPS / "under_cotyledon.py", count]


def limit(directory, count, target="worker"):
    return [PYTHON, APPS / "limit.py", count, target]
