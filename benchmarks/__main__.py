"""Run the named suites, or all, and rewrite their sections of docs/performance.md."""

import compileall
import re
import sys
from importlib import import_module
from pathlib import Path

import aproc
from benchmarks.common import APPS, DOCS

SUITES = ("lifecycle", "jobs", "queues", "web", "once", "pool", "operating")


def main(names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    for folder in (APPS, Path(aproc.__file__).parent):
        compileall.compile_dir(folder, quiet=1)
    page = DOCS / "performance.md"
    for name in names or SUITES:
        section = "\n\n".join(import_module(f"benchmarks.{name}").run())
        print(section, flush=True)
        before, _, after = re.split(f"(?s)(<!-- {name} -->.*<!-- /{name} -->)", page.read_text())
        page.write_text(f"{before}<!-- {name} -->\n{section}\n<!-- /{name} -->{after}")


if __name__ == "__main__":
    main(sys.argv[1:])
