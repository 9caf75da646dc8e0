"""When a cron group is due. The caller says what time it is."""

import io
import os
import re
import struct
from collections.abc import Iterator
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from aproc.errors import SettingsError

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _split(expression: str) -> tuple[list[int], str]:
    """Split an expression into its seconds and its other five fields.

    cronsim handles daylight saving only for five fields, so the seconds are applied here.
    """
    fields = expression.split()
    if len(fields) != 6:
        return [0], expression
    try:  # seconds have the same range as minutes
        seconds = CronSim(f"{fields[0]} * * * *", datetime.now()).minutes
    except CronSimError:
        raise CronSimError("Bad second") from None
    return sorted(seconds), " ".join(fields[1:])


def check_expression(given: str) -> str:
    expression = _ALIASES.get(given.strip().lower(), " ".join(given.split()))
    if expression.startswith("@"):
        raise ValueError(f"is not a cron expression; the names are {', '.join(_ALIASES)}")
    expression = re.sub(r"(?i)(?<!sun)-sun\b", "-7", expression)  # Sunday ends a week, too
    try:
        next(CronSim(_split(expression)[1], datetime.now()))
    except (CronSimError, ValueError) as error:
        raise ValueError(f"is not a cron expression: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError("is a cron expression that never comes due") from None
    return expression


def check_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        for known in available_timezones():
            if known.lower() == name.lower():
                return known
    raise ValueError("is not a known time zone, like Europe/Paris or UTC")


def _local_zone() -> tzinfo:
    from tzlocal import get_localzone

    try:
        return get_localzone()
    except (KeyError, ValueError, OSError):
        rule = os.environ.get("TZ", "")
    # TZ may be a POSIX rule, such as JST-9. zoneinfo reads those only at the end of a zone file,
    # so give it the least file that there is: one type of time, and no transition (RFC 8536).
    block = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)
    try:
        return ZoneInfo.from_file(io.BytesIO(block * 2 + f"\n{rule}\n".encode()), key=rule)
    except ValueError:
        raise SettingsError(f"TZ={rule!r} is not a time zone; fix it, or set timezone") from None


class Schedule:
    """The times at which a cron group is due, by the wall clock.

    However far the clock is stepped forward, one call of `due` gives at most one tick.
    """

    def __init__(self, expression: str, zone: str | None, now: float) -> None:
        self.zone = ZoneInfo(zone) if zone else _local_zone()
        self._seconds, self._minutes = _split(expression)
        self._last = 0.0
        self._looked = now
        self.next = self._after(now)

    def _ticks_from(self, moment: float) -> Iterator[float]:
        for minute in CronSim(self._minutes, datetime.fromtimestamp(moment - 60, self.zone)):
            yield from (minute.timestamp() + second for second in self._seconds)

    def _after(self, moment: float) -> float:
        # When daylight saving ends an hour is repeated, and the next tick by the wall clock may
        # then lie in the past.
        return next(tick for tick in self._ticks_from(moment) if moment < tick != self._last)

    def due(self, now: float) -> float | None:
        """The tick that has come since the last look, if one has."""
        stepped_back, self._looked = now < self._looked, now
        if now >= self.next:
            self._last = self.next
            self.next = self._after(now)
            return self._last
        if stepped_back:
            self.next = self._after(now)
        return None
