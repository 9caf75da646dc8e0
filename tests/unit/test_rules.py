"""The master's decisions, on a clock that the test holds."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aproc._config.schedule import Schedule, check_expression, check_zone
from aproc._master.core import rules

SCALE = {"min": 2, "max": 16, "per_worker": 100, "down_after": 30}
ALERT = {"above": 100, "for": 60}


@given(st.integers(2, 10**6), st.floats(0, 1))
def test_backoff_doubles_to_its_cap(failures, jitter):
    assert rules.backoff(1, 30, jitter) == 0
    nominal = min(0.1 * 2 ** min(failures - 2, 20), 30)
    assert nominal * 0.79 <= rules.backoff(failures, 30, jitter) <= nominal


def test_restarts_outside_the_window_are_forgotten():
    budget = rules.RestartBudget()
    assert [budget.spend(at, 2, 60) for at in (0, 30, 61, 62)] == [True, True, True, False]


def test_lateness_counts_only_witnessed_time():
    late = rules.Lateness()
    assert late.measure(10, 9, 0.5) == 0
    assert late.measure(10, 1000, 1) == 1
    assert late.measure(10, 1000.5, 0.5) == 1.5
    assert late.measure(1002, 1001, 0.5) == 0


def test_scaling_goes_up_at_once_and_down_slowly():
    scaler, count, history = rules.Scaler(), 2, {}
    for second in range(200):
        count = scaler.count(SCALE, count, 10**6 if second in (0, 20) else 0, second)
        history.setdefault(count, second)
    assert history == {16: 0, 9: 51, 5: 82, 3: 113, 2: 144}


def test_an_alert_needs_lasting_trouble_and_is_followed_by_recovery():
    alarm = rules.Alarm()
    readings = [(0, 500), (59, 0), (60, 500), (119, "down"), (120, "down"), (500, 500), (501, 100)]
    found = {at: said[0] for at, value in readings if (said := alarm.observe(ALERT, value, at))}
    assert found == {59: False, 120: True, 500: True, 501: False}


def _ticks(schedule, moments):
    return [tick for now in moments if (tick := schedule.due(now)) is not None]


@pytest.mark.parametrize("start", [(2027, 3, 26), (2027, 10, 29)], ids=["spring", "autumn"])
@pytest.mark.parametrize("expression", ["30 2 * * *", "15 30 2 * * *"])
def test_a_daily_job_runs_once_a_day_through_daylight_saving(start, expression):
    zone = ZoneInfo("Europe/Berlin")
    begin = datetime(*start, tzinfo=zone).timestamp()
    schedule = Schedule(expression, "Europe/Berlin", begin)
    ticks = _ticks(schedule, (begin + 60 * minute for minute in range(5 * 24 * 60 - 120)))
    days = [datetime.fromtimestamp(tick, zone).date() for tick in ticks]
    assert len(days) == len(set(days)) == 5


def test_starting_in_the_repeated_hour_does_not_repeat_the_run():
    now = datetime(2027, 10, 31, 2, 10, fold=1, tzinfo=ZoneInfo("Europe/Berlin")).timestamp()
    assert Schedule("30 2 * * *", "Europe/Berlin", now).next > now + 20 * 3600


def test_stepping_the_wall_clock_brings_no_burst_no_gap_and_no_repeat():
    day = 1_800_057_600  # a midnight in UTC
    minutely = Schedule("* * * * *", "UTC", day)
    assert len(_ticks(minutely, [day + 3600 + n for n in range(30)])) == 1
    assert len(_ticks(minutely, [day + n for n in range(190)])) == 2
    daily = Schedule("30 0 * * *", "UTC", day)
    assert len(_ticks(daily, [*range(day, day + 3600, 10)] * 2)) == 1


def test_a_week_may_end_on_sunday_and_a_zone_be_in_any_case():
    day = 1_800_057_600
    schedule = Schedule(check_expression("0 3 * * MON-SUN"), check_zone("utc"), day)
    assert len(_ticks(schedule, range(day, day + 7 * 86400, 3600))) == 7
    assert check_zone("europe/paris") == "Europe/Paris"
