import random
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from support import START_TIME_S, build_readings, create_engine, process_records, table_to_rows

from driftband.streams.codecs.timestamps import TimeSettings, TimestampParser, parse_times
from driftband.streams.schema.time import INVALID_TIME, MAX_TIME_NS, MIN_TIME_NS, NO_TIME

NS = 10**9


@pytest.mark.parametrize(
    ("timestamp", "zone", "expected"),
    [
        ("2025-06-15T15:06:40Z", None, START_TIME_S * NS),
        ("2025-06-15 17:06:40+0200", "Asia/Tokyo", START_TIME_S * NS),
        ("2025-06-15T15:06:40.123456789Z", None, START_TIME_S * NS + 123456789),
        ("2025-06-15T17:06:40", "Europe/Berlin", START_TIME_S * NS),
        ("2025-06-15 20:36:40.5", "+05:30", START_TIME_S * NS + NS // 2),
        ("2025-06-15T11:36:40", "-03:30", START_TIME_S * NS),
        (START_TIME_S, None, START_TIME_S * NS),
        (START_TIME_S + 0.001, None, START_TIME_S * NS + 10**6),
        (START_TIME_S * 10**3 + 1, None, START_TIME_S * NS + 10**6),
        (START_TIME_S * 10**6 + 1, None, START_TIME_S * NS + 1000),
        (START_TIME_S * NS + 1, None, START_TIME_S * NS + 1),
        (str(START_TIME_S * NS + 1), None, START_TIME_S * NS + 1),
        (None, None, NO_TIME),
        ("2025-06-15T17:06:40", None, INVALID_TIME),
        ("2025-03-30T02:30:00", "Europe/Berlin", INVALID_TIME),
        ("2609-01-01T00:00:00", "UTC", INVALID_TIME),
        ("20250615", "UTC", INVALID_TIME),
        ("", "UTC", INVALID_TIME),
        (1e300, None, INVALID_TIME),
        (-(10**30), None, INVALID_TIME),
    ],
)
def test_timestamp_formats_are_parsed(timestamp, zone, expected):
    assert parse_times([timestamp, START_TIME_S], zone).tolist() == [expected, START_TIME_S * NS]


def test_explicit_unit_overrides_the_inferred_unit():
    assert TimestampParser(unit="ms")([5000], ["s"], np.zeros(1)) == [5 * NS]
    assert TimestampParser(unit="s")([START_TIME_S * 1000], ["s"], np.zeros(1)) == [INVALID_TIME]


RFC_3339 = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?( ?(Z|[+-]\d\d(:?[0-5]\d)?))"


def parse_with_standard_library(text):
    if match := re.fullmatch(RFC_3339, text, re.ASCII):
        with suppress(ValueError):
            leap = text[17:19] == "60"
            moment = datetime.fromisoformat(text[:17] + ("59" if leap else text[17:19]) + match[3])
            time = (int(moment.timestamp()) + leap) * NS + int(f"{match[1] or '.':0<10}"[1:10])
            if 1900 <= moment.year < 2150 and MIN_TIME_NS <= time < MAX_TIME_NS:
                return time
    return INVALID_TIME


def test_valid_and_corrupted_timestamps_match_the_standard_library():
    generator, texts = random.Random(0), []
    for _ in range(20_000):
        moment = datetime(1895, 1, 1) + timedelta(seconds=generator.randrange(260 * 365 * 86_400))
        fraction = f"{generator.random():.{generator.randrange(13)}f}"[1:]
        text = moment.isoformat() + fraction + generator.choice(["Z", "+05:30", "-0800", " +01"])
        index = generator.randrange(2 * len(text))
        damaged = text[:index] + generator.choice([*"0123456789-:.+ é\0", ""]) + text[index + 1 :]
        texts.append(damaged if index < len(text) else text)
    assert parse_times(texts).tolist() == list(map(parse_with_standard_library, texts))


def test_an_unknown_zone_is_named():
    with pytest.raises(ValueError, match="Mars/Olympus is not a zone"):
        TimeSettings(zone="Mars/Olympus")


@pytest.mark.parametrize("live", [True, False], ids=["live", "backlog"])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"])
def test_local_times_through_a_year_of_daylight_saving(zone, live):
    moments = [datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=10 * i) for i in range(52_000)]
    timestamps = [f"{moment.astimezone(ZoneInfo(zone)):%Y-%m-%dT%H:%M:%S}" for moment in moments]
    true = np.array([int(moment.timestamp()) * NS for moment in moments])
    arrival = true + 3 * NS if live else np.full(len(true), true[-1])
    times = TimestampParser(zone, is_stateful=not live)(timestamps, ["s"] * len(true), arrival)
    np.testing.assert_array_equal(times, true)


def test_a_redelivery_in_the_repeated_hour_keeps_its_time():
    timestamps = ["2025-10-26T02:05:00", "2025-10-26T02:10:00"] * 2
    arrival = parse_times(["2025-10-26T00:40:00Z"] * 4)
    times = TimestampParser("Europe/Berlin")(timestamps, ["s"] * 4, arrival)
    assert times[2:].tolist() == times[:2].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_shuffled_and_repeated_readings_are_each_served_once(seed):
    generator, good = np.random.default_rng(seed), build_readings(range(200))
    sent = np.r_[np.arange(200), generator.integers(0, 200, 50)]
    stream = [good[i] for i in sent[np.argsort(sent + generator.uniform(0, 3, len(sent)))]]
    engine = create_engine(method="split")
    results = process_records(engine, stream)
    values = np.r_[results.scored["value"], engine.release_held_readings().scored["value"]]
    assert sorted(values) == list(range(200))
    assert [rejection.reason for rejection in results.rejections] == ["duplicate"] * 50


@pytest.mark.parametrize("wrong", [0, 12, START_TIME_S + 401 * 86_400, 4_000_000_000])
@pytest.mark.parametrize("repeats", [1, 3])
def test_erroneous_timestamp_changes_no_interval_even_if_redelivered(wrong, repeats):
    good = build_readings(np.sin(np.arange(60)))
    erroneous = [{"series": "s", "time": wrong, "value": 9}] * repeats
    results = process_records(create_engine(), [*good[:30], *erroneous, *good[30:]])
    assert table_to_rows(results.intervals) == table_to_rows(
        process_records(create_engine(), good).intervals
    )
    assert len(results.rejections) == repeats


@pytest.mark.parametrize("ahead_s", [6 * 3600, 30 * 86_400])
def test_series_recovers_from_a_timestamp_in_the_near_future(ahead_s):
    """Live, it is rejected. In a history nothing tells it from an outage, until the next one."""
    for start, expected_reasons in (
        (START_TIME_S - 3600, ["time_leap"]),
        (START_TIME_S - 10**8, []),
    ):
        good = build_readings(range(60), start=start)
        wrong = {"series": "s", "time": start + ahead_s, "value": -1}
        results = process_records(create_engine(method="split"), [*good[:30], wrong, *good[30:]])
        assert [rejection.reason for rejection in results.rejections] == expected_reasons
        assert results.scored["value"].tolist()[-30:] == list(range(30, 60))


def test_series_that_resumes_after_years_is_accepted_at_its_second_reading():
    stream = build_readings([1, 2]) + build_readings([3, 4, 5], start=START_TIME_S + 900 * 86_400)
    results = process_records(create_engine(), stream)
    assert results.scored["value"].tolist() == [1, 2, 4, 5]
    assert [rejection.reason for rejection in results.rejections] == ["time_leap"]
