"""The `access_log` setting: a switch, or a format with gunicorn's `%(h)s` fields."""

import re
from contextlib import suppress
from typing import Any

from aproc._config import values

COMBINED = '%(h)s %(l)s %(u)s %(t)s "%(r)s" %(s)s %(b)s "%(f)s" "%(a)s" %(L)s'
LETTERS = "hlutrmUqHsBbfaTMDLp"
FIELD = re.compile(r"%\(([^)]*)\)-?\d{0,3}s")
_HEADER = re.compile(r"\{[\w-]+\}[io]")  # of the request, or of the response


def parse(value: Any) -> bool | str:
    with suppress(ValueError):
        return values.boolean(value)
    text = values.text(value).strip()
    rest = text.replace("%%", "")
    if not FIELD.search(rest) or "%" in FIELD.sub("", rest):
        raise ValueError("must be true, false or a format like '%(h)s %(r)s %(s)s %(L)s'")
    for name in FIELD.findall(rest):
        if name not in set(LETTERS) and not _HEADER.fullmatch(name):
            known = f"{', '.join(LETTERS)}, {{header}}i and {{header}}o"
            raise ValueError(f"has the unknown field {name[:40]!r}; known: {known}")
    return text
