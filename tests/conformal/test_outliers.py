"""The default method and forecaster on spikes, sentinel values and outliers at the start."""

import numpy as np
import pytest
from support import build_readings, compute_scored_table, create_engine, process_records

from driftband.conformal import Calibrators

SERIES_COUNT = 20


def generate_series(kind, length, seed=0):
    noise = 0.1 * np.random.default_rng(seed).normal(size=(SERIES_COUNT, length))
    cycle = np.sin(np.arange(length) * 2 * np.pi / 48)
    return 20 + {"noise": noise, "walk": noise.cumsum(axis=1), "cycle": cycle + noise}[kind]


def get_widths(table):
    return table["upper"] - table["lower"]


def calibrate_own_forecasts(values):
    slots = np.arange(len(values)).repeat(values.shape[1])
    bands = Calibrators().calibrate_many(slots, 20.0, values.ravel())
    return (bands.upper - bands.lower).reshape(values.shape)


@pytest.mark.parametrize("kind", ["noise", "walk", "cycle"])
@pytest.mark.parametrize("height", [-2, 5, 1e4])
def test_spike_does_not_move_next_band(kind, height):
    values = generate_series(kind, 310)
    expected = compute_scored_table(values)["forecast"][:, 301]
    values[:, 300] += height
    table = compute_scored_table(values)
    assert not table["covered"][:, 300].any()
    assert table["covered"][:, 301].mean() >= 0.8
    assert abs(table["forecast"][:, 301] - expected).max() < 0.4


@pytest.mark.parametrize("kind", ["noise", "walk"])
@pytest.mark.parametrize("height", [-2, 1e4])
def test_level_step_is_followed_after_two_readings(kind, height):
    values = generate_series(kind, 320)
    values[:, 300:] += height
    table = compute_scored_table(values)
    assert abs(table["forecast"] - values)[:, 302:].max() < 0.7
    assert table["covered"][:, 302:].mean() > 0.85


def test_recurring_level_step_is_followed_after_one_reading():
    is_on = np.arange(2000) // 211 % 2 == 0
    values = np.where(is_on, 10 * generate_series("noise", 2000), 0.0)
    after_step = np.flatnonzero(np.diff(is_on))[2:] + 2
    assert np.median(abs(compute_scored_table(values)["forecast"] - values)[:, after_step]) < 20


@pytest.mark.parametrize("kind", ["noise", "walk"])
@pytest.mark.parametrize(
    ("sentinel", "share"), [(-9999, 0.02), (85, 0.02), (0, 0.02), (65535, 0.1)]
)
def test_sentinel_does_not_widen_bands(kind, sentinel, share):
    values = generate_series(kind, 2000)
    expected_width = get_widths(compute_scored_table(values))[:, 200:].mean()
    is_missing = np.random.default_rng(1).random(values.shape) < share
    table = compute_scored_table(np.where(is_missing, sentinel, values))
    # After a gap, a random walk's error is sqrt(2) times as large.
    assert get_widths(table)[:, 200:].mean() < (1.04 + share / 2) * expected_width
    assert 0.89 < table["covered"][:, 200:][~is_missing[:, 200:]].mean() < 0.92
    assert not table["covered"][:, 200:][is_missing[:, 200:]].any()


def test_sentinel_does_not_widen_bands_around_user_forecasts():
    values = generate_series("noise", 2000)
    is_missing = np.random.default_rng(1).random(values.shape) < 0.03
    widths = calibrate_own_forecasts(np.where(is_missing, -9999, values))
    assert widths[:, 200:].mean() < 1.05 * calibrate_own_forecasts(values)[:, 200:].mean()


@pytest.mark.parametrize("share", [0.02, 0.1])
def test_sentinel_raises_no_alert(share):
    values, engine = generate_series("noise", 3000), create_engine()
    values[np.random.default_rng(1).random(values.shape) < share] = -9999
    for index, row in enumerate(values):
        assert process_records(engine, build_readings(row, f"s{index}")).alerts == []


def test_frequent_constant_is_covered():
    values = generate_series("noise", 3000)
    values[np.random.default_rng(1).random(values.shape) < 0.3] = 0
    assert compute_scored_table(values)["covered"][:, 500:].mean() > 0.89


@pytest.mark.parametrize(("step_s", "period"), [(3600, 24), (86_400, 7)])
def test_scheduled_zero_is_forecast(step_s, period):
    values = generate_series("noise", 2500)
    values[:, 5::period] = 0
    table = compute_scored_table(values, step_s)
    assert table["covered"][:, 1500:].mean() > 0.88
    assert abs(table["forecast"] - values)[:, 5::period][:, -20:].mean() < 2


@pytest.mark.parametrize("kind", ["noise", "walk", "cycle"])
@pytest.mark.parametrize("indices", [[0], [1], [2], [0, 1]], ids=str)
@pytest.mark.parametrize("outlier", [65535, 0])
def test_initial_outlier_has_no_effect_after_100_readings(kind, indices, outlier):
    values = generate_series(kind, 400)
    expected_width = get_widths(compute_scored_table(values))[:, 100:].mean()
    values[:, indices] = outlier
    table = compute_scored_table(values)
    assert get_widths(table)[:, 100:].mean() < 1.15 * expected_width
    assert get_widths(table)[:, 100:150].mean(axis=1).max() < 2 * expected_width
    assert 0.88 < table["covered"][:, 100:].mean() < 0.93


@pytest.mark.parametrize("index", [0, 1])
def test_initial_outlier_has_no_effect_with_user_forecasts(index):
    values = generate_series("walk", 400)
    expected_width = calibrate_own_forecasts(values)[:, 100:].mean()
    values[:, index] = 65535
    assert calibrate_own_forecasts(values)[:, 100:].mean() < 1.1 * expected_width
