"""`ctx.log` in a real worker."""

import logging
import os
import sys

from aproc._child.plan import Plan
from aproc._logs import Formatter
from aproc._wire.messages import Fork


class _FallbackHandler(logging.Handler):
    """Shows a logger's records until the app sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            try:
                sys.stderr.write(self.format(record) + "\n")
            except Exception:
                self.handleError(record)


def make_formatter(plan: Plan, fork: Fork | None) -> Formatter:
    """`fork` is None in a template that preloads the whole app."""
    style, group = plan.definition.log, plan.settings.name
    if not fork:
        return Formatter(style.format, group, not style.stamped, group=group)
    label = plan.label(fork)
    shown = "" if style.labelled else label
    return Formatter(
        style.format,
        shown,
        not style.stamped,
        worker=label,
        group=group,
        index=fork.slot,
        pid=os.getpid(),
    )


def make_logger(plan: Plan, fork: Fork) -> logging.Logger:
    handler = _FallbackHandler()
    handler.formatter = make_formatter(plan, fork)
    log = logging.getLogger(f"aproc.worker.{plan.label(fork)}")
    log.level = logging.getLevelNamesMapping()[plan.definition.log.level.upper()]
    log.addHandler(handler)
    return log
