import numpy as np
import pytest
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    create_ticks,
    process_records,
    table_to_rows,
)

from driftband.streams.engine.supplied_forecasts import FALLBACK_VALUE_COUNT, MAX_PENDING
from driftband.streams.schema.errors import CheckpointError
from driftband.streams.schema.events import ControlEvent

WALK = np.random.default_rng(0).normal(size=400).cumsum()


def generate_mixed_stream():
    """Built-in and supplied series, features, late values and bad records, interleaved."""
    random = np.random.default_rng(1)
    for i, value in enumerate(WALK):
        time = START_TIME_S + 60 * i
        yield {"series": "a", "time": time, "value": value, "features": {f"f{i % 3}": -value}}
        yield {"series": f"b{i % 7}", "value": random.normal()}
        yield {"series": "own", "time": time, "forecast": value, "horizon": 1 + i % 2}
        late = int(random.integers(max(i - 5, 0), i + 1))
        yield {
            "series": "own",
            "time": START_TIME_S + 60 * late,
            "value": WALK[late] + random.normal(),
        }
        if i % 50 == 0:
            yield b"{"


def get_output_rows(results):
    return (
        table_to_rows(results.intervals),
        table_to_rows(results.scored),
        [r[1:] for r in results.rejections],
    )


def get_rejection_reasons(results):
    return [rejection.reason for rejection in results.rejections]


@pytest.mark.parametrize("method", ["auto", "nexcp"])
def test_output_does_not_depend_on_batch_boundaries(method):
    stream, settings = (
        list(generate_mixed_stream()),
        {"method": method, "alpha": (0.1, 0.3), "horizon": 2},
    )
    whole = get_output_rows(process_records(create_engine(**settings), stream))
    engine = create_engine(**settings)
    cuts = sorted(np.random.default_rng(0).integers(0, len(stream), 300))
    spans = zip([0, *cuts], [*cuts, None], strict=True)
    parts = [get_output_rows(process_records(engine, stream[a:b])) for a, b in spans]
    assert tuple([row for part in parts for row in part[k]] for k in range(3)) == whole


def test_output_of_a_series_does_not_depend_on_other_series():
    stream = list(generate_mixed_stream())
    alone = [r for r in stream if isinstance(r, dict) and r["series"] == "a"]
    together = table_to_rows(process_records(create_engine(horizon=2), stream).intervals)
    assert [r for r in together if r["series"] == "a"] == table_to_rows(
        process_records(create_engine(horizon=2), alone).intervals
    )


@pytest.mark.parametrize("horizon", [1, 3])
def test_a_value_changes_no_interval_up_to_its_own(horizon):
    def compute_bounds(values):
        table = process_records(create_engine(horizon=horizon), build_readings(values)).scored
        return np.c_[table["forecast"], table["lower"], table["upper"]]

    before, after = compute_bounds(WALK), compute_bounds(WALK + 9 * (np.arange(400) == 300))
    np.testing.assert_array_equal(before[: 301 * horizon], after[: 301 * horizon])
    assert (before[301 * horizon] != after[301 * horizon]).all()


def test_each_horizon_is_scored_against_the_interval_as_issued():
    results = process_records(create_engine(horizon=3), build_readings(WALK))
    issued = {(r["time"], r["horizon"]): r for r in table_to_rows(results.intervals)}
    for row in table_to_rows(results.scored)[12:]:
        sent = issued[row["time"], row["horizon"]]
        assert sent == {name: row[name] for name in sent}


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b'{"value":', "bad_json"),
        (b"\xff\xfe", "bad_json"),
        (b'{"series":"s","value":NaN}', "bad_json"),
        (b'{"series":"s","value":1e999}', "bad_field"),
        (b'{"series":"s","x":' + b"[" * 100_000, "bad_json"),
        (b" " * 300_000, "too_large"),
        (None, "tombstone"),
        ({"value": 1}, "bad_field"),
        ({"series": "s", "value": True}, "bad_field"),
        ({"series": "s"}, "no_value"),
        ({"series": "s", "value": 1e31}, "not_finite"),
        ({"series": "s", "value": 1, "features": {"f": 1e300}}, "not_finite"),
        ({"series": "s", "forecast": 1, "horizon": 2}, "bad_horizon"),
        ({"series": "s", "value": 1, "time": "soon"}, "bad_time"),
        ({"series": "s", "value": 1, "time": "2609-01-01T00:00:00Z"}, "bad_time"),
        ({"series": "s", "value": 1, "time": 10**30}, "bad_time"),
        (build_readings(WALK)[99] | {"features": {"f": 1}}, "duplicate"),
        (build_readings(WALK)[1], "duplicate"),
        ({"series": "s", "forecast": 1, "time": START_TIME_S + 30}, "out_of_order"),
        ({"series": "s", "value": 1, "time": 0}, "out_of_order"),
        ({"series": "s", "value": 1, "time": "2099-01-01T00:00:00Z"}, "time_leap"),
    ],
    ids=lambda input_value: str(input_value)[:40],
)
def test_invalid_record_is_rejected_without_changing_other_output(bad, reason):
    good = build_readings(WALK[:200])
    results = process_records(create_engine(), [*good[:100], bad, *good[100:]])
    assert [rejection[:2] for rejection in results.rejections] == [(100, reason)]
    assert (
        get_output_rows(results)[:2] == get_output_rows(process_records(create_engine(), good))[:2]
    )


def test_series_recovers_from_an_erroneous_time_jump():
    good = build_readings(WALK[:20])
    leap = {"series": "s", "time": START_TIME_S + 30 * 86_400, "value": 0}
    assert get_rejection_reasons(
        process_records(create_engine(), [*good[:10], leap, *good[10:]])
    ) == ["time_leap"]


@pytest.mark.parametrize("wrong", [0, 4_000_000_000])
def test_series_recovers_from_an_erroneous_first_timestamp(wrong):
    stream = [{"series": "s", "time": wrong, "value": 0}, *build_readings(WALK[:20])]
    assert get_rejection_reasons(process_records(create_engine(), stream)) == []


def test_reading_after_a_gap_is_scored_against_the_pending_interval():
    results = process_records(
        create_engine(),
        build_readings(WALK[:99]) + build_readings([0, 0], start=START_TIME_S + 86_400),
    )
    intervals = table_to_rows(results.intervals)
    assert table_to_rows(results.scored)[99]["upper"] == intervals[98]["upper"]
    assert intervals[99]["time"] == "2025-06-16T15:07:40Z"


def test_own_forecasts_wait_for_values_that_come_late_and_out_of_order():
    engine = create_engine(method="split")
    process_records(
        engine,
        [r | {"forecast": 0} for r in build_readings(range(1, 10), start=START_TIME_S - 6000)],
    )
    forecasts = [
        {"series": "s", "time": START_TIME_S + i, "forecast": 12.25 + i} for i in (2, 0, 1)
    ]
    assert [r["upper"] for r in table_to_rows(process_records(engine, forecasts).intervals)] == [
        23.25,
        21.25,
        22.25,
    ]
    values = [{"series": "s", "time": START_TIME_S + i, "value": 22.25} for i in (2, 0, 0, 1)]
    results = process_records(engine, values)
    assert [(r["forecast"], r["upper"], r["covered"]) for r in table_to_rows(results.scored)] == [
        (14.25, 23.25, True),
        (12.25, 21.25, False),
        (13.25, 22.25, True),
    ]
    assert (get_rejection_reasons(results), table_to_rows(results.intervals)) == (
        ["duplicate"],
        [],
    )


def test_oldest_pending_forecast_is_dropped_at_the_limit():
    engine = create_engine(method="split")
    count = MAX_PENDING + 1
    process_records(
        engine, [{"series": "s", "time": START_TIME_S + i, "forecast": 0} for i in range(count)]
    )
    assert process_records(engine, build_readings([0, 0], step_s=1)).scored[
        "has_interval"
    ].tolist() == [False, True]


def test_a_table_may_repeat_a_value_for_each_horizon():
    stream = [
        r | {"forecast": h, "horizon": h} for r in build_readings(WALK[:5]) for h in (1, 2, 2)
    ]
    results = process_records(create_engine(horizon=2), stream)
    assert [r["forecast"] for r in table_to_rows(results.scored)] == [1, 2] * 5
    assert get_rejection_reasons(results) == ["duplicate"] * 5


def test_the_built_in_forecaster_returns_when_own_forecasts_stop():
    stream = [{"series": "s", "time": START_TIME_S, "forecast": 0}, *build_readings(WALK[:150])]
    assert (
        len(process_records(create_engine(), stream).intervals["time"])
        == 1 + 150 - FALLBACK_VALUE_COUNT
    )


def test_records_without_times_pair_up_in_order():
    stream = [{"series": "s", key: n} for key in ("forecast", "value") for n in (1, 2)]
    results = process_records(create_engine(), stream)
    assert [(r["forecast"], r["value"]) for r in table_to_rows(results.scored)] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("input_value", "shown"),
    [
        (START_TIME_S, "40Z"),
        (START_TIME_S + 0.25, "40.250000Z"),
        (START_TIME_S * 1000 + 1, "40.001000Z"),
        (START_TIME_S * 10**9 + 1, "40.000000001Z"),
        ("2025-06-15T17:06:40.000000001+02:00", "40.000000001Z"),
    ],
)
def test_output_times_are_in_utc(input_value, shown):
    results = process_records(
        create_engine(), [{"series": "s", "time": input_value, "forecast": 1}]
    )
    assert table_to_rows(results.intervals)[0]["time"] == f"2025-06-15T15:06:{shown}"


def test_warming_is_per_series_and_per_alpha():
    stream = (
        build_readings(WALK, "old")
        + build_readings(WALK[:2], "new")
        + build_readings(WALK[:31], "young")
    )
    table = table_to_rows(process_records(create_engine(alpha=(0.01, 0.1)), stream).intervals)
    last = {(r["series"], r["alpha"]): r for r in table}
    assert last["old", 0.1]["status"] == "calibrated"
    assert last["young", 0.01]["status"] == "warming"
    assert (last["new", 0.1]["status"], last["new", 0.1]["upper"]) == ("warming", None)


def test_idle_series_expires_and_its_slot_is_reused():
    engine = create_engine(max_series=1, horizon=2, expire_days=0.01)
    process_records(engine, build_readings(WALK, "old"))
    *earlier_ticks, last_tick = create_ticks(870)
    for tick in earlier_ticks:
        engine.apply_event(tick)
    assert get_rejection_reasons(process_records(engine, build_readings([1], "new"))) == [
        "too_many_series"
    ]
    size_bytes = engine.get_state_size_bytes()
    engine.apply_event(last_tick)
    fresh = get_output_rows(process_records(create_engine(horizon=2), build_readings(-WALK, "new")))
    assert get_output_rows(process_records(engine, build_readings(-WALK, "new"))) == fresh
    assert engine.get_state_size_bytes() == size_bytes


def test_unknown_event_kind_raises_checkpoint_error():
    with pytest.raises(CheckpointError, match="'future' is unknown"):
        create_engine().apply_event(ControlEvent("future", b""))
