"""Real libraries, set up at import, behave in workers as they do in plain `python` processes.

pip install -e '.[test]' -r tests/libraries/requirements.txt  # and heavy.txt, for the rest
pytest tests/libraries -n 3
"""

import os
import shutil
import signal
import sys
import textwrap
from collections import Counter
from pathlib import Path

import cases_clients
import cases_frameworks
import cases_logging
import cases_numeric
import cases_telemetry
import pytest
from lab import alive, kill, until
from stand_ins import MARK

HERE = Path(__file__).parent
TOPICS = (cases_telemetry, cases_logging, cases_clients, cases_frameworks, cases_numeric)
CASES = {name: case for topic in TOPICS for name, case in topic.CASES.items()}
# These could send a library to something other than its stand-in.
UNWANTED = (
    "AWS_",
    "BUGSNAG_",
    "CELERY_",
    "DJANGO_",
    "OPENAI_",
    "OTEL_",
    "PG",
    "ROLLBAR_",
    "SENTRY_",
)


class Project:
    """A case's app in a lab, with the server that it talks to."""

    def __init__(self, lab, case, request):
        self.lab, self.case, self.redis = lab, case, None
        if absent := case.absent():
            is_needed = os.environ.get("APROC_TESTS_NEED_ALL") and not case.heavy
            (pytest.fail if is_needed else pytest.skip)(f"not installed: {', '.join(absent)}")
        for key in list(lab.env):
            if key.startswith(UNWANTED) or key.lower().endswith("_proxy"):
                del lab.env[key]
        lab.env |= {
            "HOME": str(lab.dir),
            "AWS_ACCESS_KEY_ID": "fake",
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        shutil.copy(HERE / "probe.py", lab.dir)
        lab.write(
            "app.py", "import os, probe\nfrom probe import worker\n" + textwrap.dedent(case.source)
        )
        for name, text in {"received": "", **case.files}.items():
            lab.write(name, text)
        if case.server == "redis":
            self.redis = request.getfixturevalue("redis_server").client
        elif case.server == "postgres":
            request.getfixturevalue("postgres")
        elif case.server:
            stand_in = lab.spawn([sys.executable, HERE / "stand_ins.py", case.server])
            request.addfinalizer(stand_in.stop)
            port = lab.noted("listening")[0].port
            lab.env |= {"PORT": str(port), "URL": f"http://127.0.0.1:{port}"}

    def received(self):
        """How many messages have had each mark, by its moment and its sender."""
        messages = (self.lab.dir / "received").read_bytes().splitlines()
        for key in self.redis.scan_iter(_type="list") if self.redis else ():
            messages += self.redis.lrange(key, 0, -1)
        marks = (mark for message in messages for mark in set(MARK.findall(message)))
        return Counter((moment.decode(), int(pid)) for moment, pid in marks)

    def expect_once_each(self, moment, pids):
        until(lambda: all(self.received()[moment, pid] for pid in pids))
        assert {
            pid: n for (at, pid), n in self.received().items() if at == moment
        } == dict.fromkeys(pids, 1)

    def python(self, function="worker"):
        return self.lab.spawn([sys.executable, "-c", f"import app; app.probe.run(app.{function})"])

    def at_work(self, count, *parents):
        """Wait for this many processes so far, and check the traffic of the last to come."""
        lab = self.lab
        until(
            lambda: (
                len(lab.notes("report")) >= count
                or any(each.process.poll() is not None for each in parents)
            )
        )
        pids = [report.pid for report in lab.notes("report")]
        assert len(pids) == count, "\n".join(each.log for each in parents)
        if self.case.defines("send"):
            self.expect_once_each("live", pids)
        return pids

    def broadcast(self, pids):
        """Has each process speak, and returns who should therefore have heard what."""
        if not self.case.defines("broadcast"):
            return Counter()
        before = self.heard()
        for pid in pids:
            kill(pid, signal.SIGUSR2)
        wanted = Counter((hearer, f"mark-all-{pid}-end") for hearer in pids for pid in pids)
        until(lambda: self.heard() >= before + wanted)
        return wanted

    def heard(self):
        return Counter((note.pid, note.text) for note in self.lab.notes("heard"))


def run_under_aproc(project, preload, tracebacks_under_python):
    """Take two workers through a kill and a reload.

    Returns the PID of the one that was killed, and the broadcasts that should have been heard.
    """
    lab, case = project.lab, project.case
    earlier = len(lab.notes("report"))
    master = lab.start("run", "app:worker", "-n", 2, "--preload", ",".join(preload) or "false")
    *_, killed, spared = project.at_work(earlier + 2, master)
    broadcasts = project.broadcast([killed, spared])
    master.up()
    kill(killed)
    broadcasts += project.broadcast([spared, project.at_work(earlier + 3, master)[-1]])
    assert master.ask("reload").returncode == 0
    pids = project.at_work(earlier + 5, master)
    until(lambda: not any(map(alive, pids[earlier:-2])))
    broadcasts += project.broadcast(pids[-2:])
    group = master.group()
    assert master.stop() == 0

    assert master.log.count("Traceback") <= 5 * tracebacks_under_python
    assert (group["preload"], group["restarts"]) == ("libraries" if preload else "none", 1)
    for report in lab.notes("report")[earlier:]:
        assert set(case.uses.split()) & set(report.inherited) >= set(preload)
        assert preload or not set(case.uses.split()) & set(report.inherited)
    return killed, broadcasts


@pytest.mark.timeout(400)  # Some cases take seconds to import, in each of twelve processes.
@pytest.mark.parametrize("name", CASES)
def test_a_library_behaves_as_under_python(lab, request, name):
    """By default, and then with the library preloaded, if it can be."""
    case = CASES[name]
    project = Project(lab, case, request)

    programs = [project.python(), project.python()]
    broadcasts = project.broadcast(project.at_work(2, *programs))
    assert [each.stop() for each in programs] == [0, 0]
    plain = lab.notes("report")[0]
    if case.defines("same"):
        assert plain.same is not None and case.expect in (None, plain.same)
    assert bool(plain.own) == case.defines("own")

    killed = set()
    for preload in ([], case.preload) if case.preload else ([],):
        victim, heard = run_under_aproc(project, preload, programs[0].log.count("Traceback"))
        killed.add(victim)
        broadcasts += heard

        reports = lab.notes("report")
        pids = [each.pid for each in reports]
        assert len(reports) == 2 + 5 * len(killed)
        if case.defines("same"):
            assert [each.same for each in reports] == [plain.same] * len(reports)
        for key in plain.own:
            values = [each.own[key] for each in reports]
            assert len(set(values)) == len(values), f"{key} repeats with {preload=}: {values}"
        if case.defines("send"):
            project.expect_once_each("live", pids)
            project.expect_once_each("last", set(pids) - killed)
        assert project.heard() == broadcasts


@pytest.fixture(params=cases_telemetry.CRASHES)
def crashing(lab, request):
    """An app whose error tracker has reported one crash of a plain program."""
    project = Project(lab, cases_telemetry.CRASHES[request.param], request)
    program = project.python("crash")
    assert program.wait() == 1
    project.expect_once_each("crash", [program.pid])
    return project


def crashed(lab):
    return [note.pid for note in lab.notes("crashing")]


def test_a_crashing_worker_is_reported_once(lab, crashing):
    result = lab.aproc("run", "app:crash", "-n", 2, "--restart", "never")
    assert result.returncode == 1 and len(crashed(lab)) == 3
    crashing.expect_once_each("crash", crashed(lab))
    assert result.stderr.count("Traceback") == 2, result.stderr


def test_a_crashing_cron_run_is_reported_once(lab, crashing):
    master = lab.run("app:crash", "--cron", "* * * * * *")
    lab.noted("crashing", 3)
    master.stop()  # its code depends on whether a run is failing just then
    crashing.expect_once_each("crash", crashed(lab))


def test_a_crash_under_once_is_reported_once(lab, crashing):
    assert lab.aproc("once", "app:crash").returncode == 1
    assert len(crashed(lab)) == 2
    crashing.expect_once_each("crash", crashed(lab))
