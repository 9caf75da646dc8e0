import os
import shutil
import signal
from pathlib import Path

import pytest
from lab import until


@pytest.fixture
def postgres(lab, needs):
    debians = sorted(Path("/usr/lib").glob("postgresql/*/bin/initdb"))
    needs(initdb := debians[-1] if debians else "initdb")
    programs = Path(shutil.which(initdb)).parent
    (data := lab.dir / "postgres").mkdir()
    user = {} if os.geteuid() else {"user": "nobody"}  # it refuses to run as root
    if user:
        shutil.chown(data, **user)
    made = lab.execute([programs / "initdb", "--no-sync", "-A", "trust", "-U", "lab", data], **user)
    assert made.returncode == 0, made.stderr
    server = lab.spawn([programs / "postgres", "-D", data, "-k", data, "-h", "", "-F"], **user)
    until(lambda: "ready to accept connections" in server.log)
    lab.env |= {"PGHOST": str(data), "PGUSER": "lab", "PGDATABASE": "postgres"}
    yield
    server.signal(signal.SIGINT)
    server.wait()
