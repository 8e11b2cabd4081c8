"""The memory that the forecast corrector uses, and when it is freed."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import build_readings, create_engine, process_records

from driftband.conformal import Calibrator, Calibrators
from driftband.conformal.limits import MAX_FEATURES
from driftband.streams.checkpoint.format import decode_chunks, encode_chunks
from driftband.streams.checkpoint.restore import create_snapshot, restore_engine
from driftband.streams.engine.settings import EngineSettings


def get_state_size(engine, prefix=""):
    state = engine.get_state()
    return sum(part.array.nbytes for key, part in state.items() if key.startswith(prefix))


def count_used_blocks(engine):
    return int(engine.get_state()["pending.correction_contexts"].array["words"].any(axis=1).sum())


def add_features(records, feature_count):
    features = np.random.default_rng(1).normal(size=(len(records), feature_count))
    return [
        record | {"features": {f"f{j}": x for j, x in enumerate(row)}}
        for record, row in zip(records, features, strict=True)
    ]


def generate_readings(count, series="s"):
    return build_readings(np.random.default_rng(0).normal(size=count), series)


def generate_forecasts(count, series="s"):
    return [
        {"series": series, "time": reading["time"], "forecast": 0.0}
        for reading in generate_readings(count)
    ]


def test_features_of_one_series_do_not_grow_other_series():
    horizon, series_count = 48, 4

    def measure_size_per_series(feature_count):
        engine = create_engine(horizon=horizon)
        process_records(engine, add_features(generate_readings(60), feature_count))
        initial_size = get_state_size(engine)
        for index in range(series_count):
            process_records(engine, generate_readings(60, f"other{index}"))
        return (get_state_size(engine) - initial_size) / series_count

    assert measure_size_per_series(1) - measure_size_per_series(0) <= 4 * horizon


@pytest.mark.parametrize("feature_count", [0, 1, 8, MAX_FEATURES])
def test_pending_prediction_size_is_proportional_to_feature_count(feature_count):
    engine = create_engine()
    forecasts = add_features(generate_forecasts(600), feature_count)
    process_records(engine, forecasts[:100])
    initial_size = get_state_size(engine)
    process_records(engine, forecasts[100:])
    size = (get_state_size(engine) - initial_size) / 500
    assert size <= (450 + 22 * feature_count if feature_count else 350)


def test_learning_frees_contexts():
    engine = create_engine()
    process_records(engine, add_features(generate_forecasts(50), 3))
    assert count_used_blocks(engine) >= 50
    process_records(engine, generate_readings(50))
    assert count_used_blocks(engine) == 0


@pytest.mark.parametrize("should_restore", [False, True])
def test_series_reset_frees_only_its_own_contexts(should_restore):
    engine = create_engine()
    process_records(engine, generate_forecasts(50, "reset") + generate_forecasts(20, "kept"))
    engine.reset_series(np.array([0]))
    if should_restore:
        snapshot = decode_chunks(encode_chunks(create_snapshot(engine)))
        engine = restore_engine(snapshot, EngineSettings())
    process_records(engine, generate_readings(1, "new"))
    assert count_used_blocks(engine) == 20


def test_predictions_that_the_planner_drops_do_not_accumulate():
    engine = create_engine()
    forecasts = generate_forecasts(24_000)
    process_records(engine, forecasts[:12_000])
    size = get_state_size(engine, "pending.")
    process_records(engine, forecasts[12_000:])
    assert get_state_size(engine, "pending.") == size


@pytest.mark.parametrize("feature_count", [0, 1, 2, 5, MAX_FEATURES])
def test_stored_contexts_give_the_same_intervals_as_immediate_updates(feature_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(150, 2, feature_count))
    values = 3 * features[..., -1:].sum(axis=2) + rng.normal(size=(150, 2))
    features[rng.random(features.shape) < 0.2] = np.nan
    immediate, stored = Calibrators(), Calibrators()
    for step_features, step_values in zip(features, values, strict=True):
        expected = immediate.calibrate_many([0, 1], 0.0, step_values, features=step_features)
        intervals = stored.predict_many([0, 1], 0.0, features=step_features)
        stored.learn_many(intervals, step_values)
        assert_array_equal(intervals.upper, expected.upper)


def test_copies_of_a_calibrator_can_learn_the_same_interval():
    original = Calibrator()
    for value in np.random.default_rng(0).normal(size=100):
        original.learn_one(original.predict_one(0.0), value)
    interval = original.predict_one(0.0)
    duplicate = copy.deepcopy(original)
    original.learn_one(interval, 3.0)
    duplicate.learn_one(interval, 3.0)
    assert duplicate.predict_one(0.0) == original.predict_one(0.0)
