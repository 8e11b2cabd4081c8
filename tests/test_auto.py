"""The default method and forecaster on difficult series, with features, and against oracles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import build_readings, compute_scored_table, create_engine, process_records

from driftband.conformal import Calibrators
from driftband.conformal.intervals.auto.hopfield import (
    HOPFIELD_DTYPE,
    KEY_SIZE,
    WEIGHT_FLOOR,
    compute_attention_weights,
    compute_score_bound,
    insert_keyed_score,
)
from driftband.conformal.metrics import compute_winkler_score
from driftband.conformal.numerics.least_squares import (
    create_regression_dtype,
    predict_linear,
    update_least_squares,
)

create_rng = np.random.default_rng
OPTIMAL_WIDTH = 2 * 1.645
WALK_COUNT = 40


def generate_walks(noise, offset=0.0):
    return offset + (create_rng(0).normal(size=(WALK_COUNT, len(noise))) * noise).cumsum(axis=1)


def compute_relative_widths(table):
    return (table["upper"] - table["lower"]) / OPTIMAL_WIDTH


def compute_mean_score(values, forecasts=0.0, **options):
    bands = Calibrators().calibrate_many([0] * len(values), forecasts, values, **options)
    return compute_winkler_score(bands.lower, bands.upper, values, 0.1)[len(values) // 4 :].mean()


def test_spike_is_missed_and_width_recovers_within_20_readings():
    values = generate_walks(np.ones(800))
    values[:, 700] = 1e12
    table = compute_scored_table(values)
    assert not table["covered"][:, 700].any()
    assert compute_relative_widths(table)[:, 720].max() < 1.5


def test_coverage_recovers_after_hundredfold_noise_increase():
    table = compute_scored_table(generate_walks(np.r_[np.ones(700), np.full(100, 100)]))
    assert table["covered"][:, 700:].mean(axis=1).min() >= 0.8


def test_width_shrinks_after_hundredfold_noise_decrease():
    table = compute_scored_table(generate_walks(np.r_[np.ones(700), np.full(101, 0.01)]))
    assert compute_relative_widths(table)[:, 800].max() < 3 * 0.01


@pytest.mark.parametrize(("noise", "offset"), [(1e-6, 0), (1e-6, 1e9), (1, 1e9), (1e6, 0)])
def test_cold_start_is_warming_then_covered_at_any_scale(noise, offset):
    table = compute_scored_table(generate_walks(np.full(131, noise), offset))
    assert (table["status"][:, :30] == "warming").all()
    assert (compute_relative_widths(table)[:, 1:] > 0).all()
    assert table["covered"][:, 30:].mean() >= 0.88
    assert compute_relative_widths(table)[:, 30:].mean(axis=1).max() < 1.6 * noise


def test_constant_series_that_becomes_noisy_is_covered():
    table = compute_scored_table(generate_walks(np.r_[np.zeros(700), np.ones(200)]))
    assert np.isfinite(compute_relative_widths(table)[:, 40:]).all()
    assert table["covered"][:, 700:].mean(axis=1).min() >= 0.8


@pytest.mark.parametrize(
    "values",
    [
        create_rng(0).poisson(3, (2, 3000)),
        create_rng(1).exponential(size=(2, 3000)) * (create_rng(2).random((2, 3000)) < 0.04),
        np.round(create_rng(3).normal(size=(2, 3000)).cumsum(axis=1) * 0.03 + 21, 1),
        create_rng(4).integers(0, 2, (2, 3000)),
    ],
    ids=["counts", "mostly zero", "tenths", "on or off"],
)
def test_tied_values_are_covered_by_finite_bands(values):
    table = {name: column[:, 300:] for name, column in compute_scored_table(values).items()}
    assert np.isfinite(compute_relative_widths(table)).all()
    assert table["covered"].mean(axis=1).min() >= 0.89
    assert table["covered"][table["value"] == table["lower"]].all()


def test_mostly_constant_series_is_covered_in_every_window():
    values = (0.15 * create_rng(0).normal(size=(4, 10_000))).round()
    covered = compute_scored_table(values, 300)["covered"][:, 100:]
    assert covered.reshape(4, -1, 50).mean(axis=2).min() >= 0.85


@pytest.mark.parametrize(("step_s", "period"), [(3600, 24), (3600, 168), (1, 37)])
def test_builtin_forecaster_learns_the_seasonal_period(step_s, period):
    season = np.resize(create_rng(0).normal(size=period) * 5, 6000)
    table = compute_scored_table((season + create_rng(1).normal(size=(2, 6000))), step_s)
    assert compute_relative_widths(table)[:, 4000:].mean() < 1.5


def test_correlated_misses_at_long_horizons_do_not_inflate_width():
    values = generate_walks(np.ones(4000))[:8]
    table = {
        name: column[:, 1000:, -1]
        for name, column in compute_scored_table(values, horizon=24).items()
    }
    assert 0.89 < table["covered"].mean() < 0.92
    assert compute_relative_widths(table).mean() < 1.4 * np.sqrt(24)


def test_long_horizons_are_covered_once_calibrated():
    table = compute_scored_table(generate_walks(np.ones(800)), horizon=36)
    is_calibrated = table["status"] == "calibrated"
    is_early = is_calibrated & (is_calibrated.cumsum(axis=1) <= 200)
    coverages = (table["covered"] & is_early).sum(axis=(0, 1)) / is_early.sum(axis=(0, 1))
    assert is_calibrated[:, -1].all()
    assert coverages.min() > 0.87


def test_library_horizon_parameter_narrows_multistep_intervals():
    def compute_mean_width(calibrators):
        values, issued = generate_walks(np.ones(3000)).T, []
        for step, value in enumerate(values):
            if step >= 24:
                calibrators.learn_many(issued[step - 24], value)
            issued.append(calibrators.predict_many(range(WALK_COUNT), value))
        return np.mean([intervals.upper - intervals.lower for intervals in issued[1000:]])

    assert compute_mean_width(Calibrators(horizon=24)) < 0.85 * compute_mean_width(Calibrators())


def test_opposite_spikes_do_not_shift_the_forecast():
    noise = 0.1 * create_rng(0).normal(size=(WALK_COUNT, 720))
    spiked = noise + np.r_[np.zeros(700), 30, -30, np.zeros(18)]
    assert abs(compute_scored_table(spiked)["forecast"][:, 705:]).mean() < 0.2


def test_bands_adapt_to_daily_noise_cycle():
    hour = np.arange(9600) % 24
    values = create_rng(0).normal(size=9600) * np.where(hour == 8, 5, 1)
    bands = Calibrators().calibrate_many([0] * 9600, 0.0, values, times=np.arange(9600) * 3600)
    covered = (bands.lower <= values) & (values <= bands.upper)
    assert covered[hour == 8][100:].mean() > 0.85


def test_relevant_features_improve_the_score_and_irrelevant_ones_do_not_degrade_it():
    features, noise = create_rng(0).normal(size=(4000, 12)), create_rng(1).normal(size=4000)
    baseline_score = compute_mean_score(noise)
    assert compute_mean_score(noise, features=features) < 1.03 * baseline_score
    assert compute_mean_score(noise + 5 * features[:, 7], features=features) < 1.1 * baseline_score
    nonlinear_values = noise + 5 * abs(features[:, 3])
    assert compute_mean_score(nonlinear_values, features=features) < 0.6 * compute_mean_score(
        nonlinear_values
    )


def test_biased_forecast_is_corrected_and_returned_unchanged():
    values = generate_walks(np.ones(2000))[0]
    bands = Calibrators().calibrate_many([0] * 2000, 7.25, values)
    assert (bands.forecast == 7.25).all()
    assert (bands.upper - bands.lower)[500:].mean() < 1.15 * OPTIMAL_WIDTH


def test_extreme_or_missing_features_give_finite_bands():
    features, values = create_rng(0).normal(size=(1500, 3)), create_rng(1).normal(size=1500)
    features[create_rng(2).random(features.shape) < 0.3] = np.nan
    features[[5, 700], 0], features[:, 1], values[900] = 1e29, 0.0, -1e29
    bands = Calibrators().calibrate_many([0] * 1500, 0.0, values, features=features)
    assert np.isfinite(bands.upper - bands.lower)[30:].all()
    assert (bands.upper - bands.lower)[1000:].mean() < 1.2 * OPTIMAL_WIDTH


def test_series_with_features_are_independent_in_reused_rows():
    def generate_records(series, count, seed):
        numbers = create_rng(seed).normal(size=(300, count + 1))
        return [
            record | {"features": {f"f{j}": x for j, x in enumerate(row[1:])}}
            for record, row in zip(
                build_readings(numbers.sum(axis=1), series), numbers, strict=True
            )
        ]

    expected = process_records(create_engine(), generate_records("a", 2, 0)).scored
    engine = create_engine()
    process_records(engine, generate_records("b", 5, 1) + generate_records("c", 1, 2))
    engine.reset_series(np.array([0]))
    assert_array_equal(
        process_records(engine, generate_records("a", 2, 0)).scored["upper"], expected["upper"]
    )


def test_recursive_least_squares_matches_ridge_regression():
    inputs, targets = (
        create_rng(0).normal(size=(200, 8)).astype("f4"),
        create_rng(1).normal(size=200),
    )
    model = np.zeros(1, create_regression_dtype(8)).view(np.recarray)[0]
    for x, y in zip(inputs, targets, strict=True):
        update_least_squares(model, x, y - predict_linear(model.weights, x), 2.0, 0.5, 0.0)
    ridge = np.linalg.solve(inputs.T @ inputs + np.eye(8) * 2.0 / 0.5, inputs.T @ targets)
    assert_allclose(model.weights, ridge, atol=1e-4)


def test_hopfield_weights_and_quantile_match_their_definitions():
    memory = np.zeros(1, HOPFIELD_DTYPE).view(np.recarray)[0]
    keys = create_rng(0).integers(-30, 30, (700, KEY_SIZE)).astype("i1")
    scores = create_rng(1).normal(size=700).astype("f4")
    for key, score in zip(keys, scores, strict=True):
        insert_keyed_score(memory, key, float(score))
    buffer_order = np.r_[512:700, 188:512]
    weights = np.empty(512, np.int32)
    total_weight, query_weight = compute_attention_weights(memory, keys[0], weights)
    distance = abs(keys[buffer_order].astype(int) - keys[0]).sum(axis=1)
    expected_weights = 1024 * 0.5 ** ((distance - distance.min()) / 32) + WEIGHT_FLOOR
    assert_allclose(weights, expected_weights, rtol=0.07)
    tail_masses = [weights[scores[buffer_order] > score].sum() for score in scores[buffer_order]]
    expected = scores[buffer_order][
        np.array(tail_masses) <= 0.05 * total_weight - query_weight / 2
    ].min()
    assert (
        compute_score_bound(memory, weights, total_weight, query_weight, 0.05, 0.05, 1) == expected
    )
    bounds = [
        compute_score_bound(memory, weights, total_weight, query_weight, tail, tail, 1)
        for tail in (1e-4, 1e-5, 1e-9)
    ]
    assert scores[buffer_order].max() < bounds[0] < bounds[1] < bounds[2] < np.inf


@pytest.mark.parametrize("sign", [1, -1])
def test_builtin_forecast_is_clipped_to_the_value_limits(sign):
    daylight = np.maximum(np.sin(np.arange(1000) * 2 * np.pi / 48), 0).round(9)
    table = compute_scored_table(
        sign * daylight * create_rng(0).uniform(400, 700, (4, 1000)), 1800, horizon=3
    )
    assert (sign * table["forecast"][:, 60:] >= 0).all()
