"""Tracing agents that wrap the command start in every worker, and report each one's requests.

These agents look for cloud metadata and for their makers' servers. So they are told not to, and
they run in a network namespace that has only loopback, beside a stand-in for their collector.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from lab import APROC, kill, talk, until
from stand_ins import MARK

HERE = Path(__file__).parent

APP = """
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path
    from probe import mark

    application = get_wsgi_application()

    def view(request):
        {annotate}
        return HttpResponse(mark("live"))

    urlpatterns = [path("", view)]
"""

CLOUDS = ("aws", "azure", "azurefunction", "azureappservice", "gcp", "pcf", "docker", "kubernetes")
NEW_RELIC_INI = "[newrelic]\n" + "".join(f"utilization.detect_{c} = false\n" for c in CLOUDS)

# For each: its module, its stand-in, its command, what marks the request's trace, and its variables.
AGENTS = {
    "ddtrace": (
        "ddtrace",
        "http",
        "ddtrace-run",
        "import ddtrace; ddtrace.tracer.current_span().set_tag('mark', mark('live'))",
        {
            "DD_TRACE_AGENT_URL": "http://127.0.0.1:{port}",
            "DD_DOGSTATSD_URL": "udp://127.0.0.1:{port}",
            "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
            "DD_REMOTE_CONFIGURATION_ENABLED": "false",
            "DD_CRASHTRACKING_ENABLED": "false",
        },
    ),
    "newrelic": (
        "newrelic",
        "newrelic",
        "newrelic-admin run-program",
        "import newrelic.agent; newrelic.agent.set_transaction_name(mark('live'))",
        {
            "NEW_RELIC_CONFIG_FILE": "newrelic.ini",
            "NEW_RELIC_LICENSE_KEY": "0" * 40,
            "NEW_RELIC_HOST": "localhost",
            "NEW_RELIC_PORT": "{port}",
            "NEW_RELIC_OTLP_HOST": "localhost",
            "NEW_RELIC_OTLP_PORT": "{port}",
            "NEW_RELIC_CA_BUNDLE_PATH": "cert.pem",
            "NEW_RELIC_STARTUP_TIMEOUT": "20",
            "NEW_RELIC_SHUTDOWN_TIMEOUT": "15",
        },
    ),
    "opentelemetry": (
        "opentelemetry.distro",
        "http",
        "opentelemetry-instrument",
        "from opentelemetry import trace; trace.get_current_span().update_name(mark('live'))",
        {
            "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
        },
    ),
}


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_reports_from_every_worker(lab, needs, name):
    module, stand_in, wrapper, annotate, variables = AGENTS[name]
    if not find_spec(module):
        pytest.skip(f"not installed: {module}")
    for program in ("openssl", "ip", "nsenter"):
        needs(program)
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace here")
    shutil.copy(HERE / "probe.py", lab.dir)
    lab.write("app.py", APP.format(annotate=annotate))
    lab.write("settings.py", "ROOT_URLCONF, ALLOWED_HOSTS, SECRET_KEY = 'app', ['*'], 'x'")
    lab.write("newrelic.ini", NEW_RELIC_INI)
    received = lab.write("received", "")
    subject = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    lab.execute(
        f"openssl req -x509 -newkey rsa:2048 -nodes {subject} -keyout key.pem -out cert.pem".split()
    )

    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    collector = lab.spawn([*isolated, sys.executable, HERE / "stand_ins.py", stand_in])
    port = lab.noted("listening")[0].port
    env = {key: value.format(port=port) for key, value in variables.items()}
    env["DJANGO_SETTINGS_MODULE"] = "settings"
    command = [
        *("nsenter", f"--net=/proc/{collector.pid}/ns/net"),
        *f"{Path(sys.executable).parent}/{wrapper}".split(),
        *(*APROC, "run", "app:application", "--wsgi", "-n", 1, "-b", "unix:web.sock"),
    ]
    master = lab.spawn(command, env=env).up()

    def ask():
        return int(MARK.search(talk(lab.dir / "web.sock", b"GET / HTTP/1.0\r\n\r\n").encode())[2])

    kill(killed := master.pids()[0])
    until(lambda: master.pids() not in ([], [killed]))
    served = {ask()}
    for verb in ("reload", "restart"):
        result = master.ask(verb)
        assert result.returncode == 0, result.stderr
        until(lambda: len(master.group()["workers"]) == 1)
        served.add(ask())
    assert master.stop() == 0 and "Traceback" not in master.log
    assert len(served) == 3
    assert {int(pid) for _, pid in MARK.findall(received.read_bytes())} == served
    collector.stop()
