"""Keeping an app's own prometheus-client metrics right, in that library's multiprocess mode.

Its "live" gauges count every process that has a file, so it asks the server to say who has died.
"""

import os
import sys
from contextlib import suppress

from aproc._host import processes


def forget_the_dead(and_us: bool = False) -> None:
    folder = "prometheus_client" in sys.modules and os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if not folder:
        return
    from prometheus_client.multiprocess import mark_process_dead

    with suppress(OSError):  # another worker may be doing the same
        names = [name for name in os.listdir(folder) if name.startswith("gauge_live")]
        for pid in {name.removesuffix(".db").rpartition("_")[2] for name in names}:
            is_us = and_us and pid == str(os.getpid())
            if is_us or (pid.isdecimal() and not processes.alive(int(pid))):
                mark_process_dead(pid, folder)  # type: ignore[no-untyped-call]
