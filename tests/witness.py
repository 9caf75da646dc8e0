"""An app whose workers report a value, and which of its modules another process imported."""

import json
import sys

from lab import kill

# Says which process ran it, in a way that aproc cannot see.
WITNESS = "importer = int(open('/proc/self/stat').read().split()[0])\n"
REPORT = """
async def worker(ctx):
    shared = [n for n, m in sys.modules.copy().items() if m and vars(m).get("importer", os.getpid()) != os.getpid()]
    note("report", value=value(), shared=sorted(shared))
    await idle(ctx)
"""


def project(lab, source, name="app.py"):
    lab.env["APROC_READY"] = "explicit"  # or a slow worker is ready by age, before its report
    path = lab.app(source, name)
    path.write_text(path.read_text() + REPORT)


def under_python(lab):
    script = "import app, json; print(json.dumps(app.value()))"
    return json.loads(lab.execute([sys.executable, "-c", script]).stdout)


def through_a_life(lab, *words):
    """What each worker reports after a start, a respawn and a reload."""
    master = lab.run("app:worker", "-n", 2, *words)
    kill(master.pids()[0])
    lab.noted("report", 3)
    assert master.ask("reload").returncode == 0
    return master, lab.noted("report", 5)
