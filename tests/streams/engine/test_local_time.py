"""Daily and weekly profiles across a daylight-saving change."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import build_readings, process_records

from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

DAYS_BEFORE, DAYS_AFTER = 42, 16
CHANGES = [
    ("Europe/Berlin", "2025-03-30"),
    ("Europe/Berlin", "2025-10-26"),
    ("America/New_York", "2025-03-09"),
    ("Australia/Sydney", "2025-04-06"),
]


def generate_records(shape, zone, date, step_s, follows_local_time):
    """The same noise either way, so that the two clocks can be compared."""
    start = int(datetime.fromisoformat(date).replace(tzinfo=UTC).timestamp()) - DAYS_BEFORE * 86_400
    times = np.arange(start, start + (DAYS_BEFORE + DAYS_AFTER) * 86_400, step_s)
    offsets = np.array(
        [datetime.fromtimestamp(time, ZoneInfo(zone)).utcoffset().total_seconds() for time in times]
    )
    days, seconds = np.divmod(times + (offsets if follows_local_time else offsets[0]), 86_400)
    hours, noise = seconds / 3600, np.random.default_rng(0).normal(size=len(times))
    if shape == "office":
        values = 20 + 60 * ((hours >= 8) & (hours < 18) & ((days + 3) % 7 < 5)) + noise
    else:
        values = np.maximum(np.sin((hours - 6) * np.pi / 12), 0).round(9) * (100 + 3 * noise)
    return build_readings(values, step_s=step_s, start=start)


def replay_records(records, **settings):
    return process_records(Engine(EngineSettings(**settings)), records)


def compute_daily_winkler(results, horizon=1):
    """The mean score on each day from the change on."""
    table = {name: column[horizon - 1 :: horizon] for name, column in results.scored.items()}
    distance = np.maximum(table["lower"] - table["value"], table["value"] - table["upper"])
    scores = table["upper"] - table["lower"] + 20 * np.maximum(distance, 0)
    return scores.reshape(DAYS_BEFORE + DAYS_AFTER, -1)[DAYS_BEFORE:].mean(axis=1)


@pytest.mark.parametrize(("zone", "date"), CHANGES)
@pytest.mark.parametrize("step_s", [300, 900, 3600])
def test_an_office_is_forecast_as_if_the_clock_had_not_changed(zone, date, step_s):
    expected = replay_records(generate_records("office", zone, date, step_s, False))
    actual = replay_records(generate_records("office", zone, date, step_s, True), zone=zone)
    ratios = compute_daily_winkler(actual) / compute_daily_winkler(expected)
    assert ratios.mean() < 1.15
    assert ratios[1] < 1.3  # The first working day.
    assert len(actual.alerts) <= len(expected.alerts)


@pytest.mark.parametrize(("zone", "date"), CHANGES)
@pytest.mark.parametrize("step_s", [900, 3600])
def test_a_solar_series_stays_in_utc(zone, date, step_s):
    records = generate_records("solar", zone, date, step_s, False)
    expected, actual = replay_records(records), replay_records(records, zone=zone)
    ratios = compute_daily_winkler(actual) / compute_daily_winkler(expected)
    assert ratios[1:].mean() < 1.1
    assert actual.alerts == expected.alerts


def test_forecasts_made_before_the_change_allow_for_it():
    zone, date = CHANGES[0]
    expected = replay_records(generate_records("office", zone, date, 3600, False), horizon=48)
    records = generate_records("office", zone, date, 3600, True)
    actual = replay_records(records, zone=zone, horizon=48)
    assert compute_daily_winkler(actual, 48)[1] < 1.3 * compute_daily_winkler(expected, 48)[1]


def test_batch_boundaries_do_not_change_results():
    zone, date = CHANGES[1]
    records, engine = (
        generate_records("solar", zone, date, 3600, False),
        Engine(EngineSettings(zone=zone)),
    )
    uppers = [
        process_records(engine, records[i : i + 7]).scored["upper"]
        for i in range(0, len(records), 7)
    ]
    assert_array_equal(np.concatenate(uppers), replay_records(records, zone=zone).scored["upper"])


@pytest.mark.parametrize("zone", ["UTC", "+02:00", "Asia/Tokyo"])
def test_a_zone_without_daylight_saving_changes_nothing(zone):
    records = generate_records("office", *CHANGES[0], 3600, True)
    expected = replay_records(records).scored["upper"]
    assert_array_equal(replay_records(records, zone=zone).scored["upper"], expected)
