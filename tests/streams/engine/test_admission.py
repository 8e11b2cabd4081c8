"""Expiry, the series limit and the memory budget, under floods of new names."""

import itertools
import json

import numpy as np
import pytest
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    create_ticks,
    exchange_cohort_summaries,
    process_records,
    table_to_rows,
)

from driftband.streams.checkpoint.restore import create_snapshot, restore_engine
from driftband.streams.engine.memory_budget import BASELINE_BYTES, MemoryBudget
from driftband.streams.offline.replay import ReplaySettings, replay_file
from driftband.streams.schema.events import ControlEvent

NO_BUDGET = ControlEvent.create_series_limit(10**9)
VALUES = np.random.default_rng(0).normal(size=60)
_junk_numbers = itertools.count()


def build_junk(count, repeat_count=1, **fields):
    names = [f"junk-{number}" for number in itertools.islice(_junk_numbers, count)]
    return [r | fields for name in names for r in build_readings([1] * repeat_count, name)]


def run_cycle(engine, records):
    """Process `records`, and then evict if that is due, as the service does."""
    results = process_records(engine, records)
    if engine.is_eviction_due:
        engine.apply_event(NO_BUDGET)
    return results


def create_budget(engine, state_mb):
    """A budget of exactly `state_mb`, whatever the baseline."""
    budget = MemoryBudget(engine.settings, BASELINE_BYTES)
    budget.state_bytes = state_mb << 20
    return budget


@pytest.mark.parametrize("step_days", [100, -100])
def test_downtime_or_a_host_clock_step_expires_nothing(step_days):
    engine = create_engine(expire_days=0.01)
    process_records(engine, build_readings(VALUES))
    ticks = create_ticks(300) + create_ticks(300, START_TIME_S + step_days * 86_400)
    assert not any(engine.apply_event(tick).expired_series for tick in ticks)
    later_ticks = create_ticks(600, START_TIME_S + step_days * 86_400 + 315)
    assert [name for t in later_ticks for name in engine.apply_event(t).expired_series] == ["s"]


@pytest.mark.parametrize("repeat_count", [1, 3])
@pytest.mark.parametrize("max_series", [6, 50])
def test_flood_keeps_established_series_and_admits_a_new_sensor(max_series, repeat_count):
    engine = create_engine(max_series=max_series)
    established, new = build_readings(VALUES, "established"), build_readings(VALUES, "new")
    rows = table_to_rows(run_cycle(engine, established[:10]).intervals)
    for records in zip(established[10:], new, strict=False):
        for _ in range(3):
            run_cycle(engine, build_junk(60, repeat_count))
        junk = build_junk(60, repeat_count)
        rows += table_to_rows(run_cycle(engine, [*junk, *records]).intervals)
        assert len(engine.get_series_names()) <= max_series
    expected = table_to_rows(process_records(create_engine(), established).intervals)
    assert [row for row in rows if row["series"] == "established"] == expected
    new_rows = [row for row in rows if row["series"] == "new"]
    assert len(new_rows) == 49
    assert new_rows[-1]["status"] == "calibrated"


def test_sensors_that_arrive_after_a_flood_lose_no_reading():
    engine = create_engine(max_series=100)
    run_cycle(engine, build_junk(1000))
    records = [r for index in range(20) for r in build_readings(VALUES, f"sensor-{index}")]
    assert not run_cycle(engine, records).rejections


def test_sensor_is_admitted_when_the_flood_between_its_readings_overflows_the_filter(monkeypatch):
    monkeypatch.setattr("driftband.streams.engine.admission._BUCKET_COUNT", 16)
    engine = create_engine(max_series=20)
    for record in build_readings(np.ones(150), "sensor"):
        run_cycle(engine, [*build_junk(100), record, *build_junk(100)])
    assert "sensor" in engine.get_series_names()


def test_fleet_slightly_above_the_limit_does_not_evict_itself_in_a_cycle():
    engine = create_engine(max_series=40)
    fleet = [build_readings(VALUES[:12], f"s{index}") for index in range(41)]
    for records in zip(*fleet, strict=True):
        rejection_count = sum(len(run_cycle(engine, [record]).rejections) for record in records)
    assert rejection_count == 1
    assert not engine.apply_event(NO_BUDGET).evicted_series


def test_lowered_limit_evicts_the_longest_idle_probationary_series_only():
    engine = create_engine()
    for index in range(3):
        process_records(engine, build_readings(VALUES, f"established-{index}"))
    process_records(engine, build_junk(50))
    for tick in create_ticks(30):
        engine.apply_event(tick)
    process_records(engine, build_readings([1], "recent"))
    expected = {f"established-{index}" for index in range(3)}
    for max_series, probationary in ((4, {"recent"}), (2, set())):
        settings = engine.settings.model_copy(update={"max_series": max_series})
        engine = restore_engine(create_snapshot(engine), settings)
        engine.apply_event(NO_BUDGET)
        assert set(engine.get_series_names()) == expected | probationary
        assert not engine.is_eviction_due


def test_output_under_a_flood_does_not_depend_on_batches_or_restores():
    sensors = [build_readings(VALUES[:15], f"s{index}") for index in range(6)]
    cycles = [build_junk(40, cohort="c") + list(step) for step in zip(*sensors, strict=True)]

    def compute_output(batch_size):
        engine, output = create_engine(), []
        for records in cycles:
            output += engine.apply_event(ControlEvent.create_series_limit(20)).evicted_series
            for start in range(0, len(records), batch_size):
                results = process_records(engine, records[start : start + batch_size])
                output += [(row,) for row in table_to_rows(results.scored)]
                if batch_size < 10:
                    engine = restore_engine(create_snapshot(engine), engine.settings)
        return output

    expected = compute_output(100)
    assert compute_output(7) == expected
    assert sum(isinstance(item, str) for item in expected) > 20


@pytest.mark.parametrize("method", ["auto", "tqa-b"])
def test_cohort_names_are_freed_with_their_series_and_pass_on_no_scores(method):
    engine = create_engine(method=method, max_series=30)
    for _ in range(20):
        run_cycle(engine, [r | {"cohort": r["series"]} for r in build_junk(40, repeat_count=7)])
        exchange_cohort_summaries([engine, create_engine(method=method)])
    assert engine.registry.cohort_names.size <= 31
    records = [record | {"cohort": "real"} for record in build_readings(VALUES)]
    expected = process_records(create_engine(method=method), records).scored
    assert table_to_rows(run_cycle(engine, records).scored) == table_to_rows(expected)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {}),
        ({"horizon": 12, "alpha": (0.1, 0.01)}, {}),
        ({}, {"features": {f"f{index}": index for index in range(32)}}),
    ],
    ids=["default", "horizon", "features"],
)
def test_state_fills_the_budget_without_exceeding_it(settings, fields):
    engine = create_engine(**settings)
    budget = create_budget(engine, state_mb=30)
    for _ in range(20):
        if event := budget.create_event(engine):
            engine.apply_event(event)
        process_records(engine, build_junk(500, **fields))
    # The filter of rejected names is allocated only once the budget is used up.
    filter_bytes = engine.registry.admission.recent_names.array.nbytes
    assert 0.8 < (engine.get_state_size_bytes() - filter_bytes) / budget.state_bytes <= 1


def test_flood_on_one_partition_leaves_capacity_for_another():
    flooded, other = create_engine(), create_engine()
    budget = create_budget(flooded, state_mb=30)
    for _ in range(30):
        if event := budget.create_event(flooded, [other.get_state_size_bytes()]):
            flooded.apply_event(event)
        process_records(flooded, build_junk(500))
    flooded_bytes = flooded.get_state_size_bytes()
    other_bytes = budget.compute_series_limit(other, [flooded_bytes]) * budget.max_series_bytes
    assert flooded_bytes > budget.state_bytes / 2
    assert other_bytes > budget.state_bytes / 10
    assert flooded_bytes + other_bytes < 1.06 * budget.state_bytes


def test_replay_admits_a_sensor_after_a_flood(tmp_path):
    engine = create_engine(horizon=24)
    records = build_junk(3 * engine.batch_size) + build_readings(np.ones(2 * engine.batch_size))
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    summary = replay_file(source, None, ReplaySettings.from_flat(horizon=24, max_series=10))
    assert summary.reading_count > engine.batch_size


def test_flood_of_classifiers_is_evicted_for_a_new_classifier(monkeypatch):
    monkeypatch.setattr("driftband.streams.engine.label_sets.MAX_CLASSIFIERS", 10)
    engine = create_engine()

    def send_predictions(*names):
        return run_cycle(engine, [{"series": name, "probabilities": {"a": 1}} for name in names])

    send_predictions(*["established"] * 8)
    assert len(send_predictions(*map(str, range(30))).rejections) == 21
    assert not send_predictions("new").rejections
    assert "established" in engine.get_series_names()
