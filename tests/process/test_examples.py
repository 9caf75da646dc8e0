"""Every example, run as its own instructions say."""

import http.client
import re
import shlex
import shutil
import signal
import socket
import sys

import kubernetes_validate
import pytest
import yaml
from lab import APROC, ROOT, Load, fixed_port, get, until

from aproc._config import sources as config
from aproc._config.settings import GroupSettings
from aproc.cli import main

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "examples/deploy"


@pytest.fixture(autouse=True)
def examples(lab):
    shutil.copytree(ROOT / "examples", lab.dir / "examples")
    return lab.dir / "examples"


def instruction(path):
    """The aproc command in an example's docstring, on any free port."""
    line = re.search(r"^aproc (.*)", path.read_text(), re.MULTILINE)[1]
    return shlex.split(re.sub(r"--bind \d+", "--bind 0", line))


def test_hello(lab, examples):
    master = lab.start(*instruction(examples / "hello.py")).up()
    master.signal(signal.SIGINT)
    assert master.wait() == 0
    assert master.log.count("hello from slot") == master.log.count("goodbye") == 4


def test_ticker(lab, examples):
    master = lab.start(*instruction(examples / "ticker.py"))
    until(lambda: "tick 3" in master.log)
    assert master.stop() == 0


def test_echo_keeps_its_client_through_a_reload(lab, examples):
    master = lab.start(*instruction(examples / "echo.py")).up()
    with socket.create_connection(("127.0.0.1", master.port()), timeout=30) as client:
        for word in (b"before", b"after"):
            client.sendall(word)
            assert client.recv(100) == word
            assert master.ask("reload").returncode == 0
    assert master.stop() == 0


def test_aiohttp_drops_nothing_in_a_reload(lab, examples):
    master = lab.start(*instruction(examples / "aiohttp_app.py")).up()
    port = master.port()
    with Load(lambda: get(port)[0]) as load:
        assert master.ask("reload").returncode == 0
    assert set(load.replies) == {200}
    assert "generation 2" in get(port)[1]
    assert master.stop() == 0


def test_push_queue_delivers_everything_through_a_flaky_gateway(lab, examples, redis_server):
    home = examples / "push_queue"
    assert lab.execute([sys.executable, "produce.py", 500], cwd=home).returncode == 0
    master = lab.start(*instruction(home / "app.py"), cwd=home)
    until(lambda: len(set(re.findall(r"delivered to (\S+):", master.log))) == 500)
    assert master.stop() == 0
    assert redis_server.client.xpending("push", "senders")["pending"] == 0


def test_one_file_runs_the_api_beside_the_consumers(lab, examples, redis_server):
    file = examples / "push_queue/aproc.toml"
    file.write_text(file.read_text().replace(":8000", ":0"))
    master = lab.run("-c", file)
    client = http.client.HTTPConnection("127.0.0.1", master.port("web"), timeout=30)
    client.request("POST", "/push/my-phone", headers={"Connection": "close"})
    with client.getresponse() as response:
        assert response.status == 202
    until(lambda: "delivered to my-phone: hello" in master.log)
    until(lambda: master.group("push")["backlog"] == 0)
    assert master.stop() == 0


def test_nightly_runs_from_its_crontab_line_and_its_config(lab, examples):
    home = examples / "nightly"
    line = (home / "crontab").read_text().splitlines()[-1].split(None, 5)[5]
    line = line.replace("/srv/nightly", str(home)).replace(".venv/bin/aproc", APROC[0])
    result = lab.execute(["sh", "-c", line])
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    (report,) = home.glob("report-*.txt")
    assert report.read_text() == "part 1\npart 2\npart 3\n"
    assert "part 3 of 3" in lab.aproc(*instruction(home / "report.py"), cwd=home).stderr
    assert lab.run("-c", home / "aproc.toml").group()["next_run"] % 86400 == 3 * 3600


def test_the_pool_serves_from_a_real_lifespan(lab, examples):
    port = fixed_port()
    command = [sys.executable, "-m", "uvicorn", "app:api", "--port", port]
    host = lab.spawn(command, cwd=examples / "fastapi_pool")
    until(lambda: "Uvicorn running" in host.log)
    assert get(port, "/primes/100") == (200, "25")
    assert get(port, f"/primes/{10**12}")[0] == 504
    assert get(port, "/primes/1000") == (200, "168")
    host.stop()
    assert "Application shutdown complete" in host.log and not lab.processes()


def test_the_units_pass_systemds_own_check(lab, needs):
    needs("systemd-analyze")
    for unit in DEPLOY.glob("push.*"):
        lab.write(unit.name, unit.read_text().replace("/srv/push/venv/bin/aproc", APROC[0]))
    result = lab.execute(["systemd-analyze", "verify", "./push.service", "./push.socket"])
    assert result.returncode == 0 and "push." not in result.stderr, result.stderr
    assert "\nOOMPolicy=continue\n" in (DEPLOY / "push.service").read_text()


@pytest.mark.parametrize("name", ["deployment.yaml", "cronjob.yaml"])
def test_the_manifests_fit_the_schemas_and_outlast_a_drain(name):
    text = (DEPLOY / name).read_text()
    kubernetes_validate.validate(yaml.safe_load(text), "1.32", strict=True)
    defaults = GroupSettings(run="app:worker")
    pause = sum(map(int, re.findall(r'sleep, "(\d+)"', text)))
    period = int(re.search(r"terminationGracePeriodSeconds: (\d+)", text)[1])
    assert period > pause + defaults.grace + defaults.kill_after


def test_the_dockerfiles_command_is_one_that_aproc_takes(examples):
    words = yaml.safe_load(re.search("^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    _, targets, given = main.read_plain(words[1:])
    loaded = config.load(targets, given, str(examples / "push_queue"))
    assert (loaded.groups[0].bind, loaded.master.metrics) == (["0.0.0.0:8000"], "0.0.0.0:9090")
