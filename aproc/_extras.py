"""The optional libraries, and saying at the start that one is missing or does not fit.

aproc is installed into the app's own environment, where pip checks no bound of an extra that was
not asked for. A test keeps these equal to the bounds in pyproject.toml.
"""

import re

from aproc.errors import SettingsError

OLDEST = {"uvicorn": "0.30", "redis": "5.0.8"}
# aproc uses private parts of uvicorn, so a release that it has not been tested with is refused.
BELOW = {"uvicorn": "0.60"}


def missing_extra(feature: str, extra: str) -> SettingsError:
    return SettingsError(
        f"{feature} needs aproc's '{extra}' extra: pip install '.[{extra}]' in a clone,"
        f" or 'aproc[{extra}] @ git+URL'"
    )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def check_version(library: str, version: str) -> None:
    if _numbers(version) < _numbers(OLDEST[library]):
        raise SettingsError(
            f"{library} {version} is too old: aproc needs {OLDEST[library]} or later"
        )
    if (bound := BELOW.get(library)) and _numbers(version) >= _numbers(bound):
        raise SettingsError(
            f"{library} {version} is too new for this aproc; install '{library}<{bound}',"
            " or upgrade aproc"
        )
