"""The optional libraries, and saying at the start that one is missing or too old.

aproc is installed into the app's own environment, where pip checks no bound of an extra that was
not asked for. A test keeps these equal to the bounds in pyproject.toml.
"""

import re

from aproc.errors import SettingsError

OLDEST = {"uvicorn": "0.30", "redis": "5.0.8"}


def missing_extra(feature: str, extra: str) -> SettingsError:
    return SettingsError(
        f"{feature} needs aproc's '{extra}' extra: pip install '.[{extra}]' in a clone,"
        f" or 'aproc[{extra}] @ git+URL'"
    )


def check_version(library: str, version: str) -> None:
    found, oldest = (
        [*map(int, re.findall(r"\d+", text)[:3])] for text in (version, OLDEST[library])
    )
    if found < oldest:
        raise SettingsError(
            f"{library} {version} is too old: aproc needs {OLDEST[library]} or later"
        )
