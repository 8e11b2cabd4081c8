"""Converts a reading into e-values, and accumulates them in a series' tests.

The coverage tests use misses. The error tests use the rank of the residual among earlier ones and
ignore the band, so an adaptive band cannot hide a change from them.
"""

import math

import numpy as np

from ..jit import kernel
from .rank_histogram import rank_residual
from .state import (
    DAY_BIN_COUNT,
    ERROR_SCALE_TEST,
    FIRING,
    HIGH_COVERAGE_TEST,
    INACTIVE,
    LOW_COVERAGE_TEST,
    NEGATIVE_BIAS_TEST,
    POSITIVE_BIAS_TEST,
    DetectorInput,
    DiurnalScale,
    DriftState,
    EDetector,
    RankAutocorrelation,
    get_error_test_state,
)

LOW_COVERAGE_ODDS_RATIO, HIGH_COVERAGE_ODDS_RATIO = 2.25, 1 / 3
"""Derived. The alternatives' odds of a miss: at alpha 0.1, coverage of 80% and of 96%."""
BASELINE_EVIDENCE = 100.0
"""Tuned. Evidence below this is treated as no change."""
_MAX_EVIDENCE = 1e300

TAIL_OFFSET = 0.002
"""Tuned. Added to a tail probability, which bounds the e-value of one outlier."""
TAIL_NORMALIZER = 2 * (math.sqrt(1 + TAIL_OFFSET) - math.sqrt(TAIL_OFFSET))
"""Derived. The mean of `1 / sqrt(p + TAIL_OFFSET)` for a uniform `p`."""
BET_FRACTION, UNBET_FRACTION = 0.8, 0.2
"""Tuned. The weights of the rank statistic and of the constant 1 in an e-value."""
SCALE_DISCOUNT = 0.999
"""Tuned. Multiplies the scale e-value, so that evidence decays if all residuals are tied."""
BIAS_DISCOUNT = 0.92
"""Tuned. Multiplies the bias e-values, so that a bias below 0.5 standard deviations is ignored."""

AUTOCOVARIANCE_PRIOR_COUNT, AUTOCOVARIANCE_WINDOW, AUTOCOVARIANCE_LAG_DECAY = 300, 4000, 0.9
"""Tuned. The prior weight of zero, the effective number of readings, and the decay per lag."""
BASELINE_WINDOW = 1000
"""Tuned. The effective number of readings in `baseline_means`."""

SPIKE_RATIO = 5.0
"""Tuned. A residual above this multiple of the mean absolute residual is a spike."""
TRANSIENT_GAIN, TRANSIENT_DECAY = 1.2, 0.7
"""Tuned. The transient bound starts at this multiple of a spike, and decays so per reading."""
RECENT_ERROR_RATE = 0.1
"""Tuned. The EWMA rate of `recent_error`."""

DIURNAL_STEP_SIZE, DIURNAL_WINDOW_DAYS, DIURNAL_PRIOR_COUNT = 0.4, 14, 30
"""Tuned. The sinusoid's gradient step, its memory, and the prior weight of zero in readings."""
MAX_DIURNAL_LOG_SCALE = 1.5
"""Tuned. The bound of the sinusoid's absolute value."""


@kernel
def update_coverage_tests(
    series: DriftState, reading: DetectorInput, alpha: float, has_changed: bool, is_exact: bool
) -> None:
    """Update the tests for low and for high coverage.

    Ties make a band over-cover, so a possible tie is no evidence of high coverage: a repeated
    value, or one within the resolution of a bound.

    Parameters
    ----------
    series : DriftState
        Modified in place.
    reading : DetectorInput
        The scored reading.
    alpha : float
        The target miss rate.
    has_changed, is_exact : bool
        Whether the value differs from the last, and whether it equals its forecast. A repeated,
        exact value never counts as a miss.
    """
    margin = min(reading.value - reading.lower, reading.upper - reading.value)
    is_strictly_inside = has_changed and margin > series.resolution
    is_miss = not reading.covered and (has_changed or not is_exact)
    low_e_value = _compute_miss_e_value(is_miss, LOW_COVERAGE_ODDS_RATIO, alpha)
    high_e_value = _compute_miss_e_value(not is_strictly_inside, HIGH_COVERAGE_ODDS_RATIO, alpha)
    _update_e_detector(series.tests[LOW_COVERAGE_TEST], low_e_value, reading.covered)
    _update_e_detector(series.tests[HIGH_COVERAGE_TEST], high_e_value, reading.covered)


@kernel
def update_error_tests(series: DriftState, residual: float) -> None:
    """Update the scale and bias tests and, unless one is firing, their baseline statistics.

    The scale e-value approximates the likelihood ratio of Gaussian noise that has grown by a
    factor of 1.6. It is averaged over the range of a tied rank.
    """
    larger_fraction, at_least_fraction, signed_rank = rank_residual(
        series.rank_histogram, residual * math.exp(-series.diurnal_scale.log_scale)
    )
    scale_test = series.tests[ERROR_SCALE_TEST]
    positive_test = series.tests[POSITIVE_BIAS_TEST]
    negative_test = series.tests[NEGATIVE_BIAS_TEST]
    root_sum = math.sqrt(larger_fraction + TAIL_OFFSET) + math.sqrt(at_least_fraction + TAIL_OFFSET)
    tail_statistic = 2 / root_sum / TAIL_NORMALIZER
    max_e_value = 1.0 if _detect_spike_transient(series, residual) else np.inf
    scale_e_value = SCALE_DISCOUNT * (UNBET_FRACTION + BET_FRACTION * tail_statistic)
    positive_e_value = BIAS_DISCOUNT * (1 + BET_FRACTION * signed_rank)
    negative_e_value = BIAS_DISCOUNT * (1 - BET_FRACTION * signed_rank)
    _update_e_detector(scale_test, min(scale_e_value, max_e_value), abs(residual))
    _update_e_detector(positive_test, min(positive_e_value, max_e_value), residual)
    _update_e_detector(negative_test, min(negative_e_value, max_e_value), residual)
    state = get_error_test_state(series)
    if state == FIRING:
        return
    magnitude_rank = 1 - larger_fraction - at_least_fraction
    series.diurnal_scale.rank_sum += magnitude_rank
    series.diurnal_scale.reading_count += 1
    rate = max(1 / (series.count + AUTOCOVARIANCE_PRIOR_COUNT), 1 / AUTOCOVARIANCE_WINDOW)
    bias_evidence = positive_test.evidence + negative_test.evidence
    _update_autocorrelation(series.autocorrelations[0], magnitude_rank, rate, scale_test.evidence)
    _update_autocorrelation(series.autocorrelations[1], signed_rank, rate, bias_evidence)
    if state == INACTIVE and larger_fraction > 0:
        rate = max(1 / series.count, 1 / BASELINE_WINDOW)
        series.baseline_means[0] += rate * (abs(residual) - series.baseline_means[0])
        series.baseline_means[1] += rate * (residual - series.baseline_means[1])


@kernel
def update_diurnal_scale(
    diurnal: DiurnalScale, ended_bin: int, next_bin: int, total_count: int
) -> None:
    """Take a gradient step towards a zero mean rank in `ended_bin`, and start `next_bin`.

    `total_count` is the number of readings that the series has had.
    """
    earlier_count = min(total_count / DAY_BIN_COUNT, DIURNAL_WINDOW_DAYS * diurnal.reading_count)
    total_weight = earlier_count + diurnal.reading_count / 2 + DIURNAL_PRIOR_COUNT
    step = DIURNAL_STEP_SIZE * diurnal.rank_sum / total_weight
    ended_angle = 2 * math.pi * ended_bin / DAY_BIN_COUNT
    next_angle = 2 * math.pi * next_bin / DAY_BIN_COUNT
    coefficients = diurnal.coefficients
    coefficients[0] += step * math.cos(ended_angle)
    coefficients[1] += step * math.sin(ended_angle)
    log_scale = coefficients[0] * math.cos(next_angle) + coefficients[1] * math.sin(next_angle)
    diurnal.log_scale = max(-MAX_DIURNAL_LOG_SCALE, min(log_scale, MAX_DIURNAL_LOG_SCALE))
    diurnal.rank_sum = 0
    diurnal.reading_count = 0


@kernel
def _update_e_detector(test: EDetector, e_value: float, statistic: float) -> None:
    """Apply the Shiryaev-Roberts recursion, and add `statistic` to the mean since the change."""
    total_weight = test.evidence + 1
    test.run_length = test.run_length * test.evidence / total_weight + 1
    test.mean += (statistic - test.mean) / test.run_length
    test.evidence = min(total_weight * e_value, _MAX_EVIDENCE)
    is_elevated = test.state != INACTIVE or test.evidence > BASELINE_EVIDENCE
    test.drawdown = max(test.drawdown / e_value, 1.0) if is_elevated else 1.0


@kernel
def _compute_miss_e_value(is_miss: bool, odds_ratio: float, alpha: float) -> float:
    """Return the Bernoulli likelihood ratio against a miss rate of `alpha`."""
    return (odds_ratio if is_miss else 1.0) / (1 + alpha * (odds_ratio - 1))


@kernel
def _detect_spike_transient(series: DriftState, residual: float) -> bool:
    """Update the spike statistics, and return whether `residual` is due to the last spike.

    A spike biases the next few forecasts. Their decaying errors of one sign are not new evidence.
    """
    magnitude = abs(residual)
    is_transient = magnitude < series.transient_bound and residual * series.last_sign >= 0
    series.transient_bound = TRANSIENT_DECAY * series.transient_bound
    series.last_sign = np.sign(residual)
    is_spike = magnitude > SPIKE_RATIO * max(series.recent_error, series.baseline_means[0])
    if is_spike and not is_transient:
        series.transient_bound = max(series.transient_bound, TRANSIENT_GAIN * magnitude)
        series.last_sign = 0
    clipped = min(magnitude, SPIKE_RATIO * series.recent_error + series.baseline_means[0])
    series.recent_error += RECENT_ERROR_RATE * (clipped - series.recent_error)
    return is_transient


@kernel
def _update_autocorrelation(
    state: RankAutocorrelation, centered_rank: float, rate: float, evidence: float
) -> None:
    state.covariance += rate * (centered_rank * state.rank_ewma - state.covariance)
    state.rank_ewma = AUTOCOVARIANCE_LAG_DECAY * state.rank_ewma + centered_rank
    if evidence < BASELINE_EVIDENCE:
        state.baseline_covariance = state.covariance
