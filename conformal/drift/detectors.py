"""Sequential tests for lasting changes in a series' coverage and errors.

Each test is a Shiryaev-Roberts e-detector. A reading gives an e-value, whose mean is at most 1
without a change, and `evidence = (evidence + 1) * e_value`. The evidence then takes at least `A`
readings on average to reach `A`, so one false alert rate determines every threshold.

Ranks are uniform only for exchangeable residuals, which real ones seldom are. So a daily cycle in
their magnitude is divided out, and two things raise a series' threshold:

- autocorrelated ranks, by how far their long-run variance exceeds that of independent ranks;
- high evidence at this time of day on earlier days, unless the current run exceeds a day.

A pending or firing test becomes inactive when its evidence has fallen far enough from its peak.
"""

import math
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.outliers import OUTLIER_RATIO, detect_sentinel
from ..numerics.time_bins import DAY_NS, get_time_bin
from ..rows import Rows, StateComponent, Stateful
from ..typed_records import StructArray
from .evidence import update_coverage_tests, update_diurnal_scale, update_error_tests
from .state import (
    DAY_BIN_COUNT,
    DETECTOR_INPUT_DTYPE,
    DRIFT_STATE_DTYPE,
    ERROR_SCALE_TEST,
    FIRING,
    HIGH_COVERAGE_TEST,
    INACTIVE,
    LOW_COVERAGE_TEST,
    PENDING,
    TEST_COUNT,
    DetectorInput,
    DriftState,
    EDetector,
    get_error_test_state,
)

__all__ = [
    "DETECTOR_INPUT_DTYPE",
    "ERROR_SCALE_TEST",
    "FIRING",
    "HIGH_COVERAGE_TEST",
    "INACTIVE",
    "LOW_COVERAGE_TEST",
    "PENDING",
    "DetectorTransition",
    "DriftDetectors",
]

FALSE_ALERT_SHARES = (0.2, 0.1, 0.5, 0.1, 0.1)
"""Tuned. Each test's share of the false alert rate."""
WARM_UP_COUNT = 900
"""Tuned. Before this many readings, error thresholds are higher, as the forecaster converges."""
FIRST_CYCLE_COUNT, FIRST_CYCLE_DAYS = 1200, 2
"""Tuned. A slow rise that starts within both limits may be the daily cycle, and is ignored."""
SLOW_RISE_RATE, SLOW_RISE_LENGTH = 0.2, 150
"""Tuned. A rise is slow below this log evidence per reading, or above this run length."""
RANK_PRECISION = 3
"""Derived. The inverse of the variance of a rank that is uniform on [-1, 1]."""
INFLATION_INTERCEPT = 0.95
"""Tuned. The threshold factor at zero excess variance. It is below 1 to absorb estimation noise."""
DIURNAL_FIT_DAYS, FITTED_EXCESS_WEIGHT = 3, 1 / 3
"""Tuned. After this many days, this fraction of the excess variance raises the scale threshold."""
DIURNAL_PEAK_FACTOR, DIURNAL_PEAK_DECAY = 2.0, 0.9
"""Tuned. The multiple of earlier days' peak log evidence to exceed, and that peak's daily decay."""
MAX_LOG_DRAWDOWN = 50
"""Tuned. A drawdown above this, or above half the log threshold, makes a test inactive."""
SAMPLING_INTERVAL_RATE, MAX_GAP_RATIO = 0.02, 10
"""Tuned. The EWMA rate of the sampling interval, and the multiple of it that clips one gap."""
BAND_WIDTH_IN_ERRORS = 4
"""Derived. The width of a Gaussian 90% band, in mean absolute errors."""
_MAX_COUNT = 1 << 30


class DetectorTransition(NamedTuple):
    """A change in the state of a test."""

    row: int
    """The index of the input that caused it."""
    test: int
    state: int
    log_evidence: float
    reading_count: float
    """The estimated number of readings since the change."""
    observed: float
    """The mean of the monitored statistic over those readings."""
    baseline: float
    """The mean of that statistic without a change."""
    sampling_interval_ns: float


class DriftDetectors(Stateful):
    """The tests of many series. Each series is monitored at its shortest horizon so far.

    Parameters
    ----------
    alpha : float
        The target miss rate of the monitored bands.
    readings_per_false_alert : float
        The mean number of readings between false alerts, over all tests of a series.
    """

    def __init__(self, alpha: float, readings_per_false_alert: float) -> None:
        self.alpha = alpha
        self.log_thresholds = np.log(readings_per_false_alert / np.array(FALSE_ALERT_SHARES))
        self.series = Rows(DRIFT_STATE_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"series": self.series}

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Return the series at `slots` to their initial state."""
        self.series.clear(slots)

    def update_detectors(self, readings: NDArray[Any]) -> list[DetectorTransition]:
        """Process an array of `DetectorInput` in order. Times may repeat or decrease."""
        states = self.series.reach(int(readings["slot"].max(initial=-1)) + 1)
        transitions = _update_detectors(states, readings, self.alpha, self.log_thresholds)
        return list(map(DetectorTransition._make, transitions))


@kernel
def _update_detectors(
    states: StructArray[DriftState],
    readings: StructArray[DetectorInput],
    alpha: float,
    log_thresholds: Array,
) -> list[tuple[Any, ...]]:
    """Update `states` in place, and return the fields of each `DetectorTransition`."""
    transitions = []
    min_pending_evidence = math.exp(log_thresholds.min() / 2)
    for row in range(len(readings)):
        reading = readings[row]
        series = states[reading.slot]
        if 0 < series.horizon < reading.horizon or _detect_sentinel(series, reading):
            continue
        _update_clock(series, reading)
        change = _update_value(series, reading.value)
        residual = reading.value - reading.forecast
        is_exact = abs(residual) < series.resolution / 2
        update_coverage_tests(series, reading, alpha, change > 0, is_exact)
        if not np.isnan(reading.value):
            update_error_tests(series, 0.0 if is_exact else residual)
        for test_index in range(TEST_COUNT):
            test = series.tests[test_index]
            series.peak_evidence = max(series.peak_evidence, test.evidence)
            if test.state == INACTIVE and test.evidence < min_pending_evidence:
                continue
            state = _compute_next_state(series, test_index, log_thresholds[test_index])
            if state == test.state:
                continue
            was_firing = _is_alert_firing(series, test_index)
            test.state = state
            is_firing = _is_alert_firing(series, test_index)
            if is_firing != was_firing or (state == PENDING and not was_firing):
                baseline = (
                    1 - alpha
                    if test_index < ERROR_SCALE_TEST
                    else series.baseline_means[int(test_index > ERROR_SCALE_TEST)]
                )
                statistics = math.log(test.evidence), test.run_length, test.mean, baseline
                transitions.append(
                    (row, test_index, state, *statistics, series.sampling_interval_ns)
                )
            if state == INACTIVE:
                test.evidence = 0
    return transitions


@kernel
def _detect_sentinel(series: DriftState, reading: DetectorInput) -> bool:
    """Return whether the value is a recurring outlier that marks missing data."""
    scale = max((reading.upper - reading.lower) / BAND_WIDTH_IN_ERRORS, series.resolution)
    is_outlier = abs(reading.value - reading.forecast) > OUTLIER_RATIO * scale
    return is_outlier and detect_sentinel(series.sentinel, reading.value, series.count)


@kernel
def _is_alert_firing(series: DriftState, test_index: int) -> bool:
    if test_index < ERROR_SCALE_TEST:
        return series.tests[test_index].state == FIRING
    return get_error_test_state(series) == FIRING


@kernel
def _update_clock(series: DriftState, reading: DetectorInput) -> None:
    """Count the reading, update the sampling interval, and close a bin of the day if it ended.

    Closing a bin updates the fitted daily cycle, and stores the bin's peak log evidence, which
    raises the threshold at that time on later days. Only `series` is modified.
    """
    if series.count:
        interval = series.sampling_interval_ns
        max_gap = MAX_GAP_RATIO * interval or np.inf  # Unlimited until an interval is known.
        gap = min(abs(reading.time - series.time), max_gap)
        rate = max(1 / series.count, SAMPLING_INTERVAL_RATE)
        series.sampling_interval_ns += rate * (gap - interval)
        day_bin = get_time_bin(series.time, DAY_NS, DAY_BIN_COUNT)
        next_bin = get_time_bin(reading.time, DAY_NS, DAY_BIN_COUNT)
        if day_bin != next_bin:
            update_diurnal_scale(series.diurnal_scale, day_bin, next_bin, series.count)
            peaks = series.diurnal_peak_log_evidence
            peaks[day_bin] = max(
                DIURNAL_PEAK_DECAY * peaks[day_bin], math.log1p(series.peak_evidence)
            )
            series.peak_evidence = 0
    series.time = reading.time
    series.horizon = reading.horizon
    series.count = min(series.count + 1, _MAX_COUNT)


@kernel
def _update_value(series: DriftState, value: float) -> float:
    """Store `value`, update the resolution, and return the absolute change of value."""
    change = abs(value - series.value)
    series.value = value
    if series.count > 1 and change > 0:
        series.resolution = min(series.resolution or change, change)
    return change


@kernel
def _compute_threshold_factor(series: DriftState, test_index: int) -> float:
    """Return the multiplier of a test's log threshold for dependent readings and for warm-up."""
    if test_index < ERROR_SCALE_TEST:
        return float(series.horizon)  # Forecasts that overlap have correlated misses.
    autocorrelation = series.autocorrelations[int(test_index > ERROR_SCALE_TEST)]
    excess_variance = 2 * RANK_PRECISION * autocorrelation.baseline_covariance
    is_diurnal_fitted = series.count * series.sampling_interval_ns > DIURNAL_FIT_DAYS * DAY_NS
    weight = FITTED_EXCESS_WEIGHT if test_index == ERROR_SCALE_TEST and is_diurnal_fitted else 1.0
    inflation = max(1.0, INFLATION_INTERCEPT + weight * excess_variance)
    return inflation * max(1.0, WARM_UP_COUNT / series.count)


@kernel
def _compute_next_state(series: DriftState, test_index: int, base_log_threshold: float) -> int:
    """Return a test's next state: FIRING at its log threshold, and PENDING at half of that."""
    test = series.tests[test_index]
    log_threshold = base_log_threshold * _compute_threshold_factor(series, test_index)
    max_log_drawdown = min(log_threshold / 2, MAX_LOG_DRAWDOWN)
    if test.state != INACTIVE and math.log(test.drawdown) > max_log_drawdown:
        return INACTIVE
    if test.state == FIRING or test.drawdown > 1:  # Only a new peak can raise the state.
        return test.state
    log_evidence = math.log(test.evidence)
    if test.run_length * series.sampling_interval_ns < DAY_NS:
        day_bin = get_time_bin(series.time, DAY_NS, DAY_BIN_COUNT)
        peaks = series.diurnal_peak_log_evidence
        earlier_peak = max(peaks[day_bin], peaks[(day_bin + 1) % DAY_BIN_COUNT])
        log_threshold = max(log_threshold, DIURNAL_PEAK_FACTOR * earlier_peak)
        is_slow = (
            log_evidence < SLOW_RISE_RATE * test.run_length or test.run_length > SLOW_RISE_LENGTH
        )
        if test_index >= ERROR_SCALE_TEST and is_slow and _is_in_first_cycle(series, test):
            return test.state
    if log_evidence >= log_threshold:
        return FIRING
    return PENDING if log_evidence >= log_threshold / 2 else test.state


@kernel
def _is_in_first_cycle(series: DriftState, test: EDetector) -> bool:
    onset_index = series.count - test.run_length
    return (
        max(onset_index, test.run_length) < FIRST_CYCLE_COUNT
        and onset_index * series.sampling_interval_ns < FIRST_CYCLE_DAYS * DAY_NS
    )
