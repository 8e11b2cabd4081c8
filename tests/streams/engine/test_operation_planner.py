"""Pairing without times, the fallback to the built-in forecaster, and calendar targets."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support import START_TIME_S, build_readings, create_engine, process_records, table_to_rows


def generate_pipelined_records(count, depth, horizon=1):
    """Records with no time. Forecast i equals value i, and is sent `depth` values before it."""
    for index in range(count + depth - 1):
        if index < count:
            yield {"series": "s", "forecast": index, "horizon": horizon}
        if index >= depth - 1:
            yield {"series": "s", "value": index - depth + 1}


def get_mispaired_values(results):
    scored = results.scored
    return scored["value"][
        scored["has_interval"] & (scored["value"] != scored["forecast"])
    ].tolist()


@pytest.mark.parametrize("lost_field", ["value", "forecast"])
@pytest.mark.parametrize(("depth", "horizon"), [(1, 1), (4, 4), (3, 1)])
def test_pairs_realign_after_a_lost_record(depth, horizon, lost_field):
    lost_indices = (50, 120, 130)
    records = generate_pipelined_records(200, depth, horizon)
    records = [record for record in records if record.get(lost_field) not in lost_indices]
    results = process_records(create_engine(horizon=horizon), records)
    for value in get_mispaired_values(results):
        assert min(abs(value - index) for index in lost_indices) <= depth
    assert results.scored["has_interval"].sum() == 200 - len(lost_indices)
    expected = ["unpaired_value"] * 3 * (lost_field == "forecast" and depth > 1)
    assert [rejection.reason for rejection in results.rejections] == expected


def test_pairs_realign_after_the_batch_with_a_lost_value():
    batches = np.split(np.arange(100), [10, 25, 30, 50, 80])
    records = [
        {"series": "s", field: int(index)}
        for batch in batches
        for field in ("forecast", "value")
        for index in batch
        if (field, index) != ("value", 45)
    ]
    assert get_mispaired_values(process_records(create_engine(), records)) == [46, 47, 48, 49]


def test_values_with_variable_delays_keep_their_pairs():
    delays = np.random.default_rng(0).choice([0.5, 1.5, 2.5], 2000, p=[0.7, 0.2, 0.1])
    positions = np.r_[np.arange(2000), np.maximum.accumulate(np.arange(2000) + delays)]
    records = [{"series": "s", field: i} for field in ("forecast", "value") for i in range(2000)]
    results = process_records(
        create_engine(), [records[i] for i in np.argsort(positions, kind="stable")]
    )
    assert len(get_mispaired_values(results)) < 40
    assert results.scored["has_interval"].sum() > 1990


@pytest.mark.parametrize(("days_ahead", "expected_count"), [(3650, 1000), (30, 901)])
def test_distant_forecast_does_not_silence_the_built_in_forecaster(days_ahead, expected_count):
    engine = create_engine()
    process_records(
        engine, [{"series": "s", "time": START_TIME_S + days_ahead * 86_400, "forecast": 1}]
    )
    assert (
        len(process_records(engine, build_readings(np.arange(1000))).intervals["time"])
        == expected_count
    )


def test_distant_forecast_is_scored_when_its_value_arrives():
    forecast = {"series": "s", "time": START_TIME_S + 999 * 60, "forecast": -5}
    scored = process_records(create_engine(), [forecast, *build_readings(np.arange(1000))]).scored
    assert (len(scored["time"]), scored["forecast"][-1]) == (1000, -5)


def generate_times(start, interval, zone="UTC", count=40):
    offsets = [f"{index * int(interval[:-2])}{interval[-2:]}" for index in range(count)]
    starts = pl.Series([datetime.fromisoformat(start)] * count).dt.replace_time_zone(zone)
    return starts.dt.offset_by(pl.Series(offsets)).dt.epoch("s").to_numpy()


@pytest.mark.parametrize(
    ("start", "interval", "zone", "first_checked", "tolerance_s"),
    [
        ("2019-01-01", "1mo", "UTC", 1, 0),
        ("2019-07-15T08:30", "1mo", "UTC", 1, 0),
        ("2019-01-31", "1mo", "UTC", 1, 0),
        ("2019-01-30", "1mo", "UTC", 2, 0),
        ("2019-01-28", "1mo", "UTC", 1, 0),
        ("2010-01-01", "3mo", "UTC", 1, 0),
        ("2010-03-31", "3mo", "UTC", 1, 0),
        ("1950-01-01", "12mo", "UTC", 1, 0),
        ("1950-12-31", "12mo", "UTC", 1, 0),
        ("2019-01-01", "1mo", "Asia/Tokyo", 1, 0),
        ("2019-01-01", "1mo", "Europe/London", 1, 3600),
        ("2019-01-01", "1mo", "America/New_York", 1, 3600),
    ],
)
def test_targets_follow_the_calendar(start, interval, zone, first_checked, tolerance_s):
    times = generate_times(start, interval, zone)
    records = [{"series": "s", "time": int(time), "value": 1} for time in times[:-3]]
    targets = process_records(create_engine(horizon=3), records).intervals["time"].astype("M8[s]")
    expected = np.lib.stride_tricks.sliding_window_view(times[1:], 3)
    errors = targets.astype(np.int64).reshape(-1, 3) - expected
    assert abs(errors[first_checked:]).max() <= tolerance_s


@pytest.mark.parametrize("day_count", [28, 30, 31, 91])
def test_fixed_intervals_of_about_a_month_stay_fixed(day_count):
    days = [date(2019, 4, 5) + timedelta(day_count * index) for index in range(30)]
    records = [{"series": "s", "time": f"{day}T00:00:00Z", "value": 1} for day in days[:-1]]
    targets = [
        row["time"][:10]
        for row in table_to_rows(process_records(create_engine(), records).intervals)
    ]
    assert targets[4:] == list(map(str, days[5:]))
