"""What `aproc once` adds to an empty job, beside `flock -n` running the same one."""

import time
from statistics import median

from benchmarks.common import (
    APPS,
    PYTHON,
    Tree,
    comparisons,
    environment,
    scratch,
    table,
    timed,
    tool,
)


def run():
    job = [PYTHON, APPS / "empty.py"]
    once = [tool("aproc"), "once", "--quiet", "--name", "bench"]
    with scratch() as directory:
        flock = ["flock", "-n", "-E", "75", directory / "lock"]

        def compare(commands, code):
            rounds = [
                [timed(c, cwd=directory, env=environment(directory)) for c in commands.values()]
                for _ in range(21)
            ]
            assert {found for each in rounds for _, found in each} == {code}
            columns = zip(*rounds, strict=True)
            return {
                n: median(t for t, _ in c) * 1000 for n, c in zip(commands, columns, strict=True)
            }

        guarded = {
            "flock -n python job.py": [*flock, *job],
            "aproc once app:job": [*once, "empty:job"],
            "aproc once -- python job.py": [*once, "--", *job],
        }
        ran = compare({"python job.py": job, **guarded}, 0)
        with Tree([*flock, *once, "--", "sleep", 100], directory):
            time.sleep(1)
            refused = compare(guarded, 75)
    added = {name: ran[name] - ran["python job.py"] for name in guarded if "aproc" in name}
    yield comparisons(*((f"ms added by {name}", ms) for name, ms in added.items()))
    yield table(
        ["", "whole run (ms)", "refused (ms)"], [[n, ms, refused.get(n)] for n, ms in ran.items()]
    )
