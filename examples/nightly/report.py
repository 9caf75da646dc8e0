"""A batch that must never run twice at once. From this directory:

aproc once report:build

`crontab` starts it from cron; `aproc.toml` has aproc keep the schedule. All three share one guard.
"""

import os
import time
from datetime import date
from pathlib import Path


def build(ctx):
    draft = Path("report.draft")
    try:
        with draft.open("w") as file:
            for part in range(1, 4):
                ctx.log.info("part %d of 3", part)
                time.sleep(0.5)  # a batch may block
                print(f"part {part}", file=file)
        os.replace(draft, f"report-{date.today()}.txt")
    finally:
        draft.unlink(missing_ok=True)  # this runs on Ctrl+C and on a timeout too
