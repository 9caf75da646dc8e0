"""When a cron group is due. No I/O: the caller says what time it is."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def check_expression(given: str) -> str:
    expression = _ALIASES.get(given.strip().lower(), " ".join(given.split()))
    if expression.startswith("@"):
        raise ValueError(f"is not a cron expression; the names are {', '.join(_ALIASES)}")
    try:
        next(CronSim(expression, datetime.now()))
    except (CronSimError, ValueError) as error:
        raise ValueError(f"is not a cron expression: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError("is a cron expression that never comes due") from None
    return expression


def check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("is not a known time zone, like Europe/Paris or UTC") from None
    return name


class Schedule:
    """Ticks on the wall clock: at most one per look, however far the clock has been stepped."""

    def __init__(self, expression: str, zone: str | None, now: float) -> None:
        from tzlocal import get_localzone

        self._expression = expression
        self._zone = ZoneInfo(zone) if zone else get_localzone()
        self._last = 0.0
        self._looked = now
        self.next = self._after(now)

    def _after(self, moment: float) -> float:
        ticks = CronSim(self._expression, datetime.fromtimestamp(moment, self._zone))
        # In the hour that autumn repeats, the next time by the wall can lie in the past.
        stamps = (tick.timestamp() for tick in ticks)
        return next(stamp for stamp in stamps if stamp > moment and stamp != self._last)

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
