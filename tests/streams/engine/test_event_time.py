"""Late, reordered, misdated and equal times: each new reading is served exactly once."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from support import START_TIME_S, build_readings, create_engine, table_to_rows

from driftband.conformal.metrics import compute_winkler_score
from driftband.streams.checkpoint.format import decode_chunks, encode_chunks
from driftband.streams.checkpoint.restore import create_snapshot, restore_engine
from driftband.streams.codecs.record_decoder import decode_records
from driftband.streams.engine.reading_history import (
    MIN_RETAINED_COUNT,
    RECENT_CAPACITY,
    SHARED_NODE_COUNT,
)
from driftband.streams.engine.reorder_buffer import MAX_UNFILLED_COUNT
from driftband.streams.schema.events import ControlEvent
from driftband.streams.schema.records import Records, SparseFeatures

DAY_S = 86_400
LATER_ARRIVAL_S = START_TIME_S + 1000 * DAY_S


class Stream:
    """Feeds one engine, and collects its output. A record may give its `arrival` in seconds."""

    def __init__(self, **settings):
        self.engine = create_engine(**settings)
        self.intervals, self.scored, self.rejections = [], [], []

    def send_records(self, records):
        arrival = np.array([record.get("arrival", LATER_ARRIVAL_S) for record in records], np.int64)
        payloads = [json.dumps(record).encode() for record in records]
        return self.collect_results(
            self.engine.process_records(*decode_records(payloads, arrival * 10**9))
        )

    def collect_results(self, results):
        self.intervals += table_to_rows(results.intervals)
        self.scored += table_to_rows(results.scored)
        self.rejections += [rejection.reason for rejection in results.rejections]
        return self

    def flush(self):
        return self.collect_results(self.engine.apply_event(ControlEvent.create_flush()))

    def send_tick(self, time_s):
        return self.collect_results(
            self.engine.apply_event(ControlEvent.create_tick(time_s * 10**9))
        )

    def restore_checkpoint(self):
        snapshot = decode_chunks(encode_chunks(create_snapshot(self.engine)))
        self.engine = restore_engine(snapshot, self.engine.settings)

    def count_served(self):
        return Counter((row["series"], row["value"]) for row in self.scored if row["horizon"] == 1)


def generate_readings(count, seed=0, series="s", **options):
    random = np.random.default_rng(seed)
    cycle = 5 * np.sin(np.arange(count) * 2 * np.pi / 240)
    return build_readings(cycle + random.normal(size=count).cumsum() / 2, series, **options)


def count_readings(records):
    return Counter({(record["series"], record["value"]): 1 for record in records})


def displace_records(records, step_count, seed=0):
    keys = np.arange(len(records)) + np.random.default_rng(seed).uniform(
        -step_count / 2, step_count / 2 + 1, len(records)
    )
    return [records[index] for index in np.argsort(keys)]


def compute_mean_score(rows):
    columns = np.array([(row["lower"], row["upper"], row["value"]) for row in rows], float).T
    return compute_winkler_score(*columns, 0.1).mean()


def test_backlog_sent_twice_is_served_once_and_leaves_live_output_unchanged():
    readings = generate_readings(1000)
    before, backlog, live = readings[:500], readings[500:900], readings[900:]
    stream = Stream().send_records(before + live[:10] + backlog + live[10:50] + backlog + live[50:])
    assert stream.count_served() == count_readings(readings)
    assert stream.rejections == ["duplicate"] * 400
    late_rows = [row for row in stream.scored if row["late"]]
    assert [row["value"] for row in late_rows] == [reading["value"] for reading in backlog]
    assert {row["status"] for row in late_rows} == {"calibrated"}
    assert np.mean([row["covered"] for row in late_rows]) >= 0.85
    in_order_rows = Stream().send_records(readings).scored[500:900]
    assert compute_mean_score(late_rows) < 1.5 * compute_mean_score(in_order_rows)
    assert stream.intervals == Stream().send_records(before + live).intervals


def test_reading_that_is_a_week_late_gets_a_calibrated_band():
    readings = generate_readings(300 + 7 * 1440)
    stream = Stream().send_records(readings[:200] + readings[201:] + [readings[200]] * 2)
    assert stream.rejections == ["duplicate"]
    assert (stream.scored[-1]["late"], stream.scored[-1]["status"]) == (True, "calibrated")


def test_readings_around_an_outage_of_years_are_all_served():
    readings = generate_readings(900, step_s=DAY_S)
    stream = Stream().send_records(readings[:100] + readings[890:] + readings[100:890])
    assert stream.count_served() == count_readings(readings)


@pytest.mark.parametrize("period", [2, 100])
def test_backlog_of_an_intermittent_link_is_served(period):
    readings = generate_readings(1800)
    missing = [reading for index, reading in enumerate(readings[300:1500]) if index % period]
    delivered = readings[:300] + readings[300:1500:period] + readings[1500:]
    stream = Stream().send_records(delivered + missing).flush()
    assert stream.count_served() == count_readings(readings)


@pytest.mark.parametrize("is_random_walk", [True, False])
def test_backlog_sent_newest_first_gets_bands_that_allow_for_the_distance(is_random_walk):
    late_rows = []
    for seed in range(12):
        noise = np.random.default_rng(seed).normal(size=410)
        readings = build_readings(noise.cumsum() if is_random_walk else noise)
        stream = Stream().send_records(readings[:300] + readings[400:] + readings[399:299:-1])
        late_rows += stream.scored[310:]
    assert np.mean([row["covered"] for row in late_rows]) > 0.75
    assert is_random_walk or np.mean([row["upper"] - row["lower"] for row in late_rows]) < 5


def test_readings_from_before_a_spell_of_wrong_times_are_still_duplicates():
    readings = [reading | {"arrival": reading["time"]} for reading in generate_readings(600)]
    for reading in readings[500:530]:
        reading["time"] -= 30 * DAY_S
    redelivered = [reading | {"arrival": readings[-1]["time"]} for reading in readings[:500]]
    assert max(Stream().send_records(readings + redelivered).count_served().values()) == 1


def test_backlog_is_served_after_a_clock_that_was_far_ahead_is_corrected():
    readings = [reading | {"arrival": reading["time"]} for reading in generate_readings(900)]
    for reading in readings[:300]:
        reading["time"] += 30 * DAY_S
    backlog = [reading | {"arrival": readings[-1]["time"]} for reading in readings[500:800]]
    served = Stream().send_records(readings[:500] + readings[800:] + backlog).count_served()
    assert count_readings(backlog).items() <= served.items()


def test_rows_of_several_horizons_are_reordered_together():
    steps = [
        [reading | {"forecast": reading["value"] + h, "horizon": h} for h in (1, 2, 3)]
        for reading in generate_readings(500)
    ]
    rows = [row for step in displace_records(steps, 3) for row in step]
    scored = Stream(horizon=3).send_records(rows).flush().scored
    assert Counter(row["horizon"] for row in scored[-900:] if not row["late"]).keys() == {1, 2, 3}
    assert np.mean([row["late"] for row in scored[-900:]]) < 0.01


def test_jitter_is_reordered_and_scores_like_sorted_input():
    readings = generate_readings(2000)
    stream = Stream().send_records(displace_records(readings, 4)).flush()
    assert stream.count_served() == count_readings(readings)
    assert sum(row["late"] for row in stream.scored) < 20
    in_order_rows = Stream().send_records(readings).scored
    assert compute_mean_score(stream.scored[200:]) < 1.05 * compute_mean_score(in_order_rows[200:])


def test_in_order_readings_are_never_held_at_a_gap():
    readings = generate_readings(300)
    stream = Stream()
    for count, reading in enumerate(readings[:100] + readings[103::2], 1):
        assert len(stream.send_records([reading]).scored) == count


def create_stream_that_holds_a_reading(readings):
    stream = Stream().send_records([*readings[:50], readings[51], readings[50], *readings[52:60]])
    assert len(stream.send_records([readings[61]]).scored) == 60
    return stream


def test_held_reading_is_released_by_ticks_when_its_series_is_idle():
    stream = create_stream_that_holds_a_reading(generate_readings(70))
    assert len(stream.send_tick(5).scored) == 60
    assert len(stream.send_tick(10).scored) == 61


def test_series_stops_holding_readings_when_its_gaps_never_fill():
    readings = generate_readings(1000)
    stream = create_stream_that_holds_a_reading(readings)
    lossy = [reading for index, reading in enumerate(readings[62:]) if index % 40]
    stream.send_records(lossy[: 39 * (MAX_UNFILLED_COUNT + 1) + 1])
    assert not len(stream.engine.held_records.slots)


def test_readings_with_equal_times_and_different_values_are_all_served():
    readings = [
        reading | {"time": START_TIME_S + index // 10}
        for index, reading in enumerate(generate_readings(2000))
    ]
    stream = Stream().send_records(readings + readings[-25:] + readings[:25])
    assert stream.count_served() == count_readings(readings)
    assert stream.rejections == ["duplicate"] * 50
    assert not any(row["late"] for row in stream.scored)
    assert 0.87 < np.mean([row["covered"] for row in stream.scored[100:]]) < 0.94


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize(
    ("position", "bad_count", "error_s"),
    [(0, 1, 30 * DAY_S), (100, 3, 300 * DAY_S), (100, 1, 3600), (100, 20, 2 * DAY_S)],
)
def test_correct_readings_are_served_after_misdated_ones(position, bad_count, error_s, is_live):
    readings = generate_readings(400)
    if is_live:
        readings = [reading | {"arrival": reading["time"]} for reading in readings]
    for reading in readings[position : position + bad_count]:
        reading["time"] += error_s
    correct = readings[position + bad_count :]
    stream = Stream().send_records(readings[: position + bad_count])
    stream.restore_checkpoint()
    served = stream.send_records(correct).send_records(readings).flush().count_served()
    assert count_readings(correct).items() <= served.items()
    assert max(served.values()) == 1
    if is_live or error_s > 14 * DAY_S:  # Otherwise they cannot be told from a backlog.
        assert sum(row["late"] for row in stream.scored) <= 2


def test_misdated_readings_with_equally_wrong_record_timestamps_are_left_behind():
    readings = generate_readings(200)
    for reading in readings[100:103]:
        reading["time"] += 300 * DAY_S
    stream = (
        Stream()
        .send_records([reading | {"arrival": reading["time"]} for reading in readings])
        .flush()
    )
    assert stream.count_served() == count_readings(readings)
    assert sum(row["late"] for row in stream.scored) == 2


def test_clock_that_is_set_back_becomes_the_series_own():
    readings = [reading | {"arrival": reading["time"]} for reading in generate_readings(700)]
    for reading in readings[:500]:
        reading["time"] += 3600
    stream = Stream().send_records(readings).flush()
    assert stream.count_served() == count_readings(readings)
    assert [row["late"] for row in stream.scored[510:]] == [False] * 190


def test_redelivery_with_original_record_timestamps_does_not_set_the_clock_back():
    readings = [reading | {"arrival": reading["time"]} for reading in generate_readings(700)]
    assert Stream().send_records(readings + readings).rejections == ["duplicate"] * 700


def generate_disordered_records(random, has_forecasts):
    """Three series, each permuted in its own way, with repeats."""
    sequences = []
    for index in range(3):
        readings = generate_readings(300, random.integers(1000), f"s{index}")
        for reading in readings:
            reading["time"] += int(random.integers(-20, 20)) * (index == 1)
            reading["time"] -= reading["time"] % 180 * (index == 2)
            reading |= {"features": {f"f{random.integers(3)}": random.normal()}, "cohort": "c"}
            if has_forecasts:
                reading |= {"forecast": round(reading["value"]), "forecast_sd": 1.0 + index}
        readings += [readings[row] for row in random.integers(0, 300, 60)]
        readings.sort(key=lambda reading: reading["time"])
        sequences.append(
            displace_records(readings, random.choice([2, 6, 40, 5000]), random.integers(1000))
        )
    return [record for step in zip(*sequences, strict=True) for record in step]


@pytest.mark.parametrize("seed", range(12))
def test_any_permutation_is_served_once_however_it_is_cut_or_restarted(seed):
    random = np.random.default_rng(seed)
    settings = [{}, {"horizon": 3, "alpha": (0.1, 0.3)}, {"method": "tqa-b"}][seed % 3]
    records = generate_disordered_records(random, has_forecasts=seed % 4 == 3)
    whole = Stream(**settings).send_records(records).flush()
    alpha_count = len(settings.get("alpha", [0.1]))
    assert whole.count_served() == dict.fromkeys(count_readings(records), alpha_count)
    assert whole.rejections == ["duplicate"] * 180

    stream = Stream(**settings)
    cuts = [0, *np.sort(random.integers(0, len(records), 40)), len(records)]
    for start, stop in pairwise(cuts):
        stream.send_records(records[start:stop])
        if random.random() < 0.2:
            stream.restore_checkpoint()
    stream.flush()
    assert (stream.scored, stream.intervals) == (whole.scored, whole.intervals)


@pytest.mark.parametrize("step_count", [3, 30, 5000])
def test_no_band_depends_on_a_value_after_its_own_time(step_count):
    readings = generate_readings(400)
    changed = readings[:200] + [
        reading | {"value": -reading["value"]} for reading in readings[200:]
    ]
    bands = [
        {
            row["time"]: (row["lower"], row["upper"])
            for row in Stream().send_records(displace_records(records, step_count)).flush().scored
        }
        for records in (readings, changed)
    ]
    times = sorted(bands[0])
    assert [bands[0][time] for time in times[:201]] == [bands[1][time] for time in times[:201]]
    assert bands[0] != bands[1]


def build_fleet_records(series_count, steps, value, forecast=np.nan):
    time = (START_TIME_S + 60 * np.repeat(steps, series_count)) * 10**9
    return Records(
        np.arange(len(time)),
        [str(index) for index in range(series_count)] * len(steps),
        time,
        time,
        np.full(len(time), value),
        np.full(len(time), forecast),
        np.ones(len(time), np.int64),
        SparseFeatures.create_empty(len(time)),
    )


def test_history_of_lossy_series_is_bounded_and_still_accepts_their_gaps():
    engine, series_count = create_engine(method="split", forecaster="last"), 400
    steps = np.arange(3000)
    for chunk in np.array_split(steps[steps % 50 != 25], 30):
        engine.process_records(build_fleet_records(series_count, chunk, 1.0))
    max_node_count = SHARED_NODE_COUNT + series_count * (MIN_RETAINED_COUNT + RECENT_CAPACITY)
    assert SHARED_NODE_COUNT < len(engine.planner.nodes.array) < max_node_count
    results = engine.process_records(build_fleet_records(2, steps, 1.0))
    assert results.scored["late"].tolist() == [True] * 2 * 60


@pytest.mark.parametrize("offset_s", [1, -1, 20, "jitter"])
def test_values_answer_the_forecast_with_the_nearest_time(offset_s):
    random, records = np.random.default_rng(0), []
    for reading in generate_readings(200):
        forecast = {"series": "s", "time": reading["time"], "forecast": reading["value"] + 0.5}
        offset = int(random.integers(-10, 10)) if offset_s == "jitter" else offset_s
        records += [forecast, reading | {"time": reading["time"] + offset}]
    stream = Stream().send_records(records + records[-1:])
    assert stream.rejections == ["duplicate"]
    assert [row["forecast"] for row in stream.scored[1:]] == [
        row["value"] + 0.5 for row in stream.scored[1:]
    ]


def test_frequent_values_do_not_take_a_forecast_before_its_time():
    readings = generate_readings(600, step_s=1)
    forecasts = [
        {"series": "s", "time": r["time"], "forecast": r["value"]} for r in readings[30::60]
    ]
    matched = [row for row in Stream().send_records(forecasts + readings).scored if row["forecast"]]
    assert [row["value"] for row in matched] == [forecast["forecast"] for forecast in forecasts]


def test_late_value_is_scored_against_the_forecast_that_waits_for_it():
    readings = generate_readings(100)
    forecasts = [{"series": "s", "time": r["time"], "forecast": r["value"]} for r in readings]
    late = readings.pop(60)
    stream = Stream().send_records(forecasts + readings + [late, late])
    assert stream.rejections == ["duplicate"]
    assert (stream.scored[-1]["late"], stream.scored[-1]["forecast"]) == (True, late["value"])


def test_unanswered_forecasts_expire_and_are_counted():
    engine, expired_count = create_engine(method="split"), 0
    for steps in np.arange(1000).reshape(20, -1):
        results = engine.process_records(build_fleet_records(1000, steps, np.nan, 1.0))
        expired_count += results.expired_forecast_count
    assert len(engine.planner.links.array) == 256 * 1000 + 1
    assert expired_count == (1000 - 256) * 1000


def test_forecast_expires_once_its_value_is_past_the_lateness_limit():
    engine = create_engine(method="split")
    engine.process_records(build_fleet_records(1, [0], np.nan, 1.0))
    expired_counts = [
        engine.process_records(build_fleet_records(1, steps, 1.0, 1.0)).expired_forecast_count
        for steps in (np.arange(1, 14 * 1440), 14 * 1440 + np.arange(5))
    ]
    assert expired_counts == [0, 1]
