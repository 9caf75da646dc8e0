"""`ctx.log` in a real worker."""

import logging
import os
import sys

from aproc._logs import Formatter
from aproc._wire.messages import Fork
from aproc.child.plan import Plan


class _FallbackHandler(logging.Handler):
    """Shows a logger's records until the app sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            try:
                sys.stderr.write(self.format(record) + "\n")
            except Exception:
                self.handleError(record)


def make_logger(plan: Plan, fork: Fork) -> logging.Logger:
    style, label = plan.definition.log, plan.label(fork)
    handler = _FallbackHandler()
    handler.formatter = Formatter(
        style.format,
        "" if style.labelled else label,
        worker=label,
        group=plan.settings.name,
        index=fork.slot,
        pid=os.getpid(),
    )
    log = logging.getLogger(f"aproc.worker.{label}")
    log.level = logging.getLevelNamesMapping()[style.level.upper()]
    log.addHandler(handler)
    return log
