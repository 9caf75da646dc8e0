"""Follows the tutorial as its reader would: saves each file, types each command, reads the output."""

import itertools
import os
import re
import signal
from contextlib import suppress

from lab import APROC, ROOT, fixed_port, until
from manual import all_blocks, file_name

# These only look, so they are repeated until the workers have done what the page shows.
LOOKS = ("aproc logs", "aproc status", "aproc queue app:queue dead")


def missing_lines(expected, output):
    """Those lines of a `text` block that are not in the output. `...` stands for any text."""
    patterns = {
        line: ".*".join(map(re.escape, line.split("..."))) for line in expected.splitlines()
    }
    return [line for line, pattern in patterns.items() if not re.search(pattern, output)]


def run_until_ctrl_c(lab, line, expected):
    master = lab.run(*line.split()[2:])
    master.signal(signal.SIGINT)
    assert master.wait() == 0
    assert not missing_lines(expected, master.log)


def type_in(lab, lines, expected):
    def output_of(line):
        result = lab.execute(["sh", "-c", line])
        assert result.returncode == int(line.endswith("# exits 1")), (line, result)
        return result.stdout + result.stderr

    output = "".join(output_of(line) for line in lines if not line.startswith(LOOKS))
    if lines[-1].startswith(LOOKS):
        with suppress(AssertionError):  # the assertion below says more
            until(lambda: not missing_lines(expected, output + output_of(lines[-1])))
        output += output_of(lines[-1])
    assert not missing_lines(expected, output), output


def test_the_tutorial_does_what_it_shows(lab, redis_server, needs):
    needs("curl")
    lab.env["PATH"] = os.pathsep.join([os.path.dirname(APROC[0]), lab.env["PATH"]])
    lab.env["no_proxy"] = "localhost"
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(fixed_port()))
    page = page.replace("push: reloaded", f"{lab.dir.name}: reloaded")  # it is named for its folder
    page = page.replace("push has stopped", f"{lab.dir.name} has stopped")
    steps = all_blocks(page)
    try:
        for (kind, text), following in itertools.pairwise([*steps, ("", "")]):
            expected = following[1] if following[0] == "text" else ""
            if kind in ("python", "toml"):
                lab.write(file_name(text), text)
            elif kind == "sh" and text.startswith("aproc run app:"):
                run_until_ctrl_c(lab, text, expected)
            elif kind == "sh":
                type_in(lab, text.splitlines(), expected)
    finally:
        lab.aproc("stop", "--force")
    assert "sent to still-here" in (lab.dir / "push.log").read_text()
