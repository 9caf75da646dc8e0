"""How aproc's own records look, in the master and in workers."""

import json
import logging
import time
from datetime import datetime
from typing import Any

from aproc._text import one_line

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class Formatter(logging.Formatter):
    """One record as a line of text, or as a JSON object."""

    def __init__(self, style: str, label: str, shows_time: bool = True, **fields: object) -> None:
        super().__init__()
        self._time_format = "%Y-%m-%d %H:%M:%S " if shows_time else ""
        self._json = style == "json"
        self._label = f"[{label}] " if label else ""
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + (record.exc_text or self.formatException(record.exc_info))
        if record.stack_info:
            message += "\n" + record.stack_info
        if self._json:
            moment = datetime.fromtimestamp(record.created).astimezone()
            entry: dict[str, Any] = {
                "time": moment.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                **self._fields,
                "message": message,
            }
            extra = {k: v for k, v in vars(record).items() if k not in _STANDARD and k not in entry}
            return json.dumps(entry | extra, default=str)
        stamp = time.strftime(self._time_format, time.localtime(record.created))
        text = "\n  ".join(map(one_line, message.rstrip().split("\n")))
        return f"{stamp}{record.levelname} {self._label}{text}"
