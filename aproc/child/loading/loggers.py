"""Loggers that exist before the app's import, though under `python` they would come after it.

`dictConfig` disables every logger that it finds, and closes every handler.
"""

import logging
from typing import NamedTuple, Self


class LoggerState(NamedTuple):
    """A logger as its library left it."""

    logger: logging.Logger
    level: int
    propagate: bool
    handlers: list[logging.Handler]

    @classmethod
    def of(cls, logger: logging.Logger) -> Self:
        return cls(logger, logger.level, logger.propagate, logger.handlers.copy())

    def restore(self) -> None:
        """Undo what `dictConfig` has done to a logger that under `python` would not yet exist."""
        logger = self.logger
        if logger.disabled:
            logger.disabled = False
        if self.level and not logger.level:
            logger.setLevel(self.level)
        if logger.propagate and not self.propagate:
            logger.propagate = False
        for handler in self.handlers:
            logger.addHandler(handler)


class Canary(logging.NullHandler):
    """Shows that logging has been configured anew, which closes every handler."""

    is_closed = False

    def close(self) -> None:
        self.is_closed = True
