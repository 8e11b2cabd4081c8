"""The sequential tests, against naive implementations of their definitions."""

import math

import numpy as np
import pytest
from numpy.lib.recfunctions import structured_to_unstructured
from time_patterns import IRREGULAR_STEP_INDICES

from driftband.conformal.drift.detectors import (
    DETECTOR_INPUT_DTYPE,
    ERROR_SCALE_TEST,
    FIRING,
    HIGH_COVERAGE_TEST,
    LOW_COVERAGE_TEST,
    DriftDetectors,
)
from driftband.conformal.drift.rank_histogram import RANK_HISTOGRAM_DTYPE, rank_residual
from driftband.conformal.drift.state import NEGATIVE_BIAS_TEST, POSITIVE_BIAS_TEST

UNREACHABLE_THRESHOLD = 1e300


def build_inputs(residuals, half_width=1.645, step_s=60, slot=0, horizon=1):
    """Readings with a fixed band around a forecast of zero."""
    readings = np.zeros(len(residuals), DETECTOR_INPUT_DTYPE)
    readings["slot"], readings["horizon"], readings["value"] = slot, horizon, residuals
    readings["time"] = np.arange(len(residuals)) * step_s * 10**9
    readings["lower"], readings["upper"] = -half_width, half_width
    readings["covered"] = abs(residuals) <= half_width
    return readings


def get_firing_transitions(readings, alpha=0.1, false_alert_every=1e7):
    return [
        transition
        for transition in DriftDetectors(alpha, false_alert_every).update_detectors(readings)
        if transition.state == FIRING
    ]


def generate_noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def compute_naive_rank(residuals):
    """Rank the last residual among all. Magnitudes within one third-octave bin are tied."""
    bins = [math.copysign(math.floor(3 * math.log2(abs(r))) + 1e6, r) for r in residuals]
    last, count = bins[-1], len(bins)
    larger = sum(abs(bin_index) > abs(last) for bin_index in bins)
    at_least = sum(abs(bin_index) >= abs(last) for bin_index in bins)
    signed = sum((bin_index < last) - (bin_index > last) for bin_index in bins)
    return larger / count, at_least / count, signed / count


def compute_naive_evidence(e_values):
    """Shiryaev-Roberts: the sum over change points of the product of later e-values."""
    return sum(math.prod(e_values[start:]) for start in range(len(e_values)))


def generate_bounded_residuals(count, scale=1.0):
    """Residuals within a factor of four, so that none is a spike or leaves the histogram."""
    rng = np.random.default_rng(0)
    return scale * rng.choice([-1, 1], count) * rng.uniform(1, 4, count)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_ranks_match_sorted_list_at_any_scale(scale):
    state, residuals = np.zeros(1, RANK_HISTOGRAM_DTYPE)[0], generate_bounded_residuals(300, scale)
    for count, residual in enumerate(residuals, 1):
        assert rank_residual(state, residual) == pytest.approx(
            compute_naive_rank(residuals[:count])
        )


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_ranks_become_uniform_after_scale_change(factor):
    state, residuals = np.zeros(1, RANK_HISTOGRAM_DTYPE)[0], generate_noise(50_000)
    residuals[3000:] *= factor
    larger, at_least, signed = np.array([rank_residual(state, r) for r in residuals])[-3000:].T
    assert np.mean(larger + at_least) / 2 == pytest.approx(0.5, abs=0.02)
    assert np.mean(at_least - larger) < 0.1
    assert np.var(signed) == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize("alpha", [0.02, 0.1, 0.4])
def test_coverage_evidence_equals_sum_of_likelihood_ratios(alpha):
    readings, detectors = (
        build_inputs(generate_noise(200)),
        DriftDetectors(alpha, UNREACHABLE_THRESHOLD),
    )
    detectors.update_detectors(readings)
    alternative_miss_rate = 2.25 * alpha / (1 - alpha + 2.25 * alpha)
    ratios = [
        (1 - alternative_miss_rate) / (1 - alpha) if hit else alternative_miss_rate / alpha
        for hit in readings["covered"]
    ]
    test = detectors.series.array[0]["tests"][LOW_COVERAGE_TEST]
    weights = [math.prod(ratios[start:]) for start in range(200)]
    assert test["evidence"] == pytest.approx(compute_naive_evidence(ratios))
    assert test["run_length"] == pytest.approx(np.average(range(200, 0, -1), weights=weights), 1e-4)


def test_error_evidence_equals_sum_of_rank_e_value_products():
    residuals = np.r_[0, generate_bounded_residuals(200)]
    detectors = DriftDetectors(0.1, UNREACHABLE_THRESHOLD)
    # Otherwise the first residual would be a spike.
    detectors.series.reach(1)["baseline_means"][0, 0] = 2.5
    detectors.update_detectors(build_inputs(residuals[1:], step_s=1))
    ranks = [compute_naive_rank(residuals[1 : count + 1]) for count in range(1, len(residuals))]

    def compute_mean_tail_statistic(low, high):
        return np.mean((np.linspace(low, high, 20_001) + 0.002) ** -0.5)

    scale_e_values = [
        0.999 * (0.2 + 0.8 * compute_mean_tail_statistic(a, b) / compute_mean_tail_statistic(0, 1))
        for a, b, _ in ranks
    ]
    evidence = detectors.series.array[0]["tests"]["evidence"]
    assert evidence[ERROR_SCALE_TEST] == pytest.approx(
        compute_naive_evidence(scale_e_values), rel=0.05
    )
    for test, sign in ((POSITIVE_BIAS_TEST, 1), (NEGATIVE_BIAS_TEST, -1)):
        bias_e_values = [0.92 * (1 + sign * 0.8 * signed) for *_, signed in ranks]
        assert evidence[test] == pytest.approx(compute_naive_evidence(bias_e_values))


@pytest.mark.parametrize("transform", [np.positive, np.exp, np.round, lambda z: z**3])
def test_false_alert_rate_holds_for_any_distribution(transform):
    """The rate is 1 in 1,000, so that there are false alerts to count."""
    readings = build_inputs(generate_noise(400_000), step_s=0.001)
    readings["forecast"] = readings["value"] - transform(readings["value"])
    assert 10 < len(get_firing_transitions(readings, false_alert_every=1000)) <= 400


@pytest.mark.parametrize(
    ("change", "test", "max_delay"),
    [
        (lambda z: 3 * z, ERROR_SCALE_TEST, 25),
        (lambda z: 1.6 * z, ERROR_SCALE_TEST, 100),
        (lambda z: 1000 * z, ERROR_SCALE_TEST, 25),
        (lambda z: abs(z), POSITIVE_BIAS_TEST, 100),
        (lambda z: -abs(z), NEGATIVE_BIAS_TEST, 100),
        (lambda z: 1.28 * z, LOW_COVERAGE_TEST, 1000),
        (lambda z: 0.5 * z, HIGH_COVERAGE_TEST, 400),
    ],
)
def test_each_fault_is_detected_by_its_test_within_max_delay(change, test, max_delay):
    delays = []
    for seed in range(21):
        transitions = get_firing_transitions(
            build_inputs(np.r_[generate_noise(2000, seed), change(generate_noise(1000, 99 + seed))])
        )
        delays.append(
            min(
                (transition.row - 1999 for transition in transitions if transition.test == test),
                default=np.inf,
            )
        )
    assert min(delays) > 0 and np.median(delays) <= max_delay


def test_ties_spike_and_correlated_errors_do_not_fire():
    spiked = generate_noise(5000)
    spiked[3000:3020] += 1e12 * 0.7 ** np.arange(20)
    for residuals in (np.zeros(5000), (generate_noise(5000) > 2.0) * 1.0):
        assert not get_firing_transitions(build_inputs(residuals))
    assert not [
        transition
        for transition in get_firing_transitions(build_inputs(spiked))
        if transition.test >= ERROR_SCALE_TEST
    ]
    smooth = np.convolve(generate_noise(200_000), 0.8 ** np.arange(50), "valid")
    assert not [
        transition
        for transition in get_firing_transitions(build_inputs(smooth))
        if transition.test >= ERROR_SCALE_TEST
    ]


def test_errors_below_sensor_resolution_are_ties():
    readings = build_inputs((0.2 * generate_noise(6000)).round(), half_width=1e-4)
    readings["forecast"] = np.repeat([0, 1e-9, 1e-3], 2000)
    readings["covered"] = abs(readings["value"] - readings["forecast"]) <= 1e-4
    assert not get_firing_transitions(readings)


def test_large_offset_preserves_resolution():
    readings = build_inputs(generate_noise(2100) * np.repeat([1, 3], [2000, 100]))
    for name in ("value", "forecast", "lower", "upper"):
        readings[name] += 1e9 + 32
    assert (
        first := get_firing_transitions(readings)[0]
    ).test == ERROR_SCALE_TEST and first.row >= 2000


@pytest.mark.parametrize("steps_per_day", [24, 96, 288, 1440])
def test_diurnal_noise_fires_only_after_scale_increase(steps_per_day):
    for seed in range(5):
        spread = 1 + 0.5 * np.sin(2 * np.pi * (np.arange(20_000) / steps_per_day + seed / 5))
        spread[18_000:] *= 4
        readings = build_inputs(
            generate_noise(20_000, seed) * spread, 1.645 * spread, 86_400 // steps_per_day
        )
        assert get_firing_transitions(readings)[0].row >= 18_000


def test_diurnal_scale_does_not_delay_detection():
    delays = []
    for seed in range(21):
        spread = 1 + 0.5 * np.sin(2 * np.pi * (np.arange(5000) / 288 + seed / 21))
        spread[4000:] *= 3
        readings = build_inputs(generate_noise(5000, seed) * spread, 1.645 * spread, step_s=300)
        delays.append(get_firing_transitions(readings)[0].row - 3999)
    assert min(delays) > 0 and np.median(delays) <= 30


def test_transitions_are_independent_of_other_series_and_batching():
    per_series_inputs = [
        build_inputs(generate_noise(3000, i) * np.repeat([1, 3, 1], 1000), slot=i) for i in range(3)
    ]
    detectors, interleaved = DriftDetectors(0.1, 1e7), np.stack(per_series_inputs, 1).ravel()
    transitions = [
        transition[1:]
        for batch in np.array_split(interleaved, 77)
        for transition in detectors.update_detectors(batch)
    ]
    expected = [
        transition[1:]
        for readings in per_series_inputs
        for transition in DriftDetectors(0.1, 1e7).update_detectors(readings)
    ]
    assert sorted(transitions) == sorted(expected) != []


def test_only_shortest_horizon_is_monitored():
    near, far = (
        build_inputs(generate_noise(2000)),
        build_inputs(9 * generate_noise(2000), horizon=2),
    )
    assert not get_firing_transitions(np.stack((near, far), 1).ravel())
    assert get_firing_transitions(far)[0].test == LOW_COVERAGE_TEST


@pytest.mark.parametrize("pattern", IRREGULAR_STEP_INDICES)
def test_repeated_or_decreasing_times_keep_state_finite_and_detect_fault(pattern):
    readings = build_inputs(generate_noise(3000) * np.repeat([1, 3], [2500, 500]))
    readings["time"] = IRREGULAR_STEP_INDICES[pattern] * 60 * 10**9
    detectors = DriftDetectors(0.1, 1e7)
    transitions = detectors.update_detectors(readings)
    assert np.isfinite(transitions).all()
    assert np.isfinite(structured_to_unstructured(detectors.series.array, np.float64)).all()
    assert 2500 <= next(t.row for t in transitions if t.state == FIRING) < 2600
