"""Run the named suites, or all, and rewrite their sections of docs/performance.md."""

import compileall
import os
import platform
import re
import sys
import textwrap
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import aproc
from benchmarks.common import APPS, DOCS

SUITES = (
    "spreading",
    "starts",
    "deploys",
    "lifecycle",
    "drains",
    "jobs",
    "queues",
    "web",
    "wsgi",
    "once",
    "pool",
    "operating",
    "growth",
)

PEERS = "gunicorn uvicorn granian supervisor circus cotyledon pebble aiomultiprocess anyio"


def machine():
    versions = ", ".join(f"{name} {version(name)}" for name in PEERS.split())
    return textwrap.fill(
        f"Measured on {platform.system()} {platform.machine()} with {os.cpu_count()} cores, Python "
        f"{platform.python_version()} and uvloop {version('uvloop')}, beside {versions}.",
        100,
    )


def publish(name, section):
    print(section, flush=True)
    page = DOCS / "performance.md"
    before, _, after = re.split(f"(?s)(<!-- {name} -->.*<!-- /{name} -->)", page.read_text())
    page.write_text(f"{before}<!-- {name} -->\n{section}\n<!-- /{name} -->{after}")


def main(names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    for folder in (APPS, Path(aproc.__file__).parent):
        compileall.compile_dir(folder, quiet=1)
    publish("machine", machine())
    for name in names or SUITES:
        publish(name, "\n\n".join(import_module(f"benchmarks.{name}").run()))


if __name__ == "__main__":
    main(sys.argv[1:])
