"""Running statistics of one calibrator's residuals, values and timestamps."""

from typing import Annotated

import numpy as np

from ...jit import Array, kernel
from ...numerics.outliers import OUTLIER_RATIO, Sentinel
from ...numerics.smoothing import clip_symmetric, update_ewma
from ...numerics.time_bins import DAY_NS, WEEK_NS, get_profile_time, get_time_bin
from ...typed_records import Struct
from ..base import Operation
from .value_support import ValueSupport, update_support

DAILY_BIN_COUNT, WEEKLY_BIN_COUNT = 48, 168

# Tuned: the weight of one observation in each moving average.
FAST_RATE, MEDIUM_RATE, SLOW_RATE = 0.3, 0.03, 0.003
DAILY_PROFILE_RATE, WEEKLY_PROFILE_RATE = 0.04, 0.25
RESIDUAL_RATE = 0.2
TIE_RATE = 0.1
VALUE_RATE = 0.01
GAP_RATE = 0.05
SPREAD_RATE = 0.002

PEAK_DECAY = 0.994
"""Tuned. The decay of the largest absolute residual, per nonzero residual."""
TIED_RATE_FACTOR = 0.05
"""Tuned. Slows the scales on a tied value, which is weak evidence of the size of changes."""
SPIKE_RATIO = 200
"""Tuned. A residual above this multiple of the scale is a spike, and is ignored."""
MAX_SPIKE_LENGTH = 2
"""Derived. One outlying value causes two large residuals: its own, and that of the next value."""
MAX_PROFILE_RATIO = 10.0
"""Tuned. The limit on a residual in the profiles, over `slow_ewma`."""
MAX_VALUE_DEVIATIONS = 8
"""Tuned. The limit on a value's distance from `value_mean`, in mean deviations."""
MAX_LOG_SPREAD_RATIO = 20.0
MIN_SCALE = 1e-100
"""With `MAX_LOG_SPREAD_RATIO`, keeps ratios of scales finite."""

_UNLIMITED_COUNT = 1 << 40  # makes `update_ewma` apply its rate without a start-up phase
_LOG2_CURVATURE = 0.3466  # minimizes the error of a quadratic fit to log2 on [1, 2]


class ResidualStats(Struct):
    """Residuals are divided by their spread ratio before they enter these statistics."""

    count: int
    nonzero_count: int  # of residuals
    consecutive_outlier_count: int  # consecutive residuals above `SPIKE_RATIO`
    fast_ewma: float  # moving averages of the absolute nonzero residuals
    medium_ewma: float
    slow_ewma: float
    decayed_peak: float
    last_residual: float
    residual_ewma: float  # signed
    tie_rate: float  # the share of values equal to their predecessor
    value_mean: float
    value_deviation: float  # mean absolute deviation
    last_times: Annotated[Array, "i8", 2]  # newest first
    log_gap_ewma: float  # of the time across two readings
    log_spread_ewma: float
    spread_count: int
    support: ValueSupport
    daily_profile: Annotated[Array, "f4", DAILY_BIN_COUNT]  # mean of |residual| / slow_ewma - 1
    weekly_profile: Annotated[Array, "f4", WEEKLY_BIN_COUNT]
    sentinel: Sentinel
    small_error_run: int  # for `detect_inflated_scale`


@kernel
def compute_spread_ratio(stats: ResidualStats, spread: float) -> float:
    """Return the forecaster's `spread` over its geometric mean, or 1 if either is unknown."""
    if not (spread and stats.spread_count):
        return 1.0
    return np.exp(clip_symmetric(np.log(spread) - stats.log_spread_ewma, MAX_LOG_SPREAD_RATIO))


@kernel
def is_outlier(stats: ResidualStats, residual: float, scale: float) -> bool:
    """Return whether `residual` far exceeds its predicted `scale`, recent scales and the grid."""
    baseline = max(stats.medium_ewma, stats.slow_ewma, scale, stats.support.grid_step)
    return scale > 0 and abs(residual) > OUTLIER_RATIO * baseline


@kernel
def update_residual_stats(
    stats: ResidualStats, operation: Operation, residual: float, scale: float, spread: float
) -> None:
    """Add an observed value to `stats`.

    Parameters
    ----------
    stats : ResidualStats
        Modified in place.
    operation : Operation
        Has the value and its time.
    residual : float
        The value minus the center of its interval.
    scale, spread : float
        The predicted absolute residual and the forecaster's spread for that interval, or 0.
    """
    is_tied = stats.count > 0 and operation.value == stats.support.last_value
    spread_ratio = compute_spread_ratio(stats, spread)
    stats.count += 1
    time = get_profile_time(operation)
    _update_scales(stats, time, residual / spread_ratio, scale / spread_ratio, is_tied)
    stats.tie_rate += TIE_RATE * (is_tied - stats.tie_rate)
    deviation = operation.value - stats.value_mean
    if stats.count > 1:
        limit = MAX_VALUE_DEVIATIONS * (stats.value_deviation + stats.medium_ewma)
        deviation = clip_symmetric(deviation, limit)
        stats.value_deviation = update_ewma(
            stats.value_deviation, abs(deviation), VALUE_RATE, stats.count - 1
        )
    stats.value_mean = update_ewma(
        stats.value_mean, stats.value_mean + deviation, VALUE_RATE, stats.count
    )
    if stats.count > 2:
        log_gap = compute_log_gap(stats, operation.time)
        stats.log_gap_ewma = update_ewma(stats.log_gap_ewma, log_gap, GAP_RATE, stats.count - 2)
    stats.last_times[1], stats.last_times[0] = stats.last_times[0], operation.time
    if spread:
        stats.spread_count += 1
        stats.log_spread_ewma = update_ewma(
            stats.log_spread_ewma, np.log(spread), SPREAD_RATE, stats.spread_count
        )
    if not 0 < stats.consecutive_outlier_count <= MAX_SPIKE_LENGTH:
        update_support(stats.support, operation.value, stats.medium_ewma)


@kernel
def _update_scales(
    stats: ResidualStats, time: int, residual: float, scale: float, is_tied: bool
) -> None:
    """Update the profiles and moving averages with the clipped `residual`, unless it is a spike."""
    if stats.nonzero_count:
        baseline = max(stats.medium_ewma, stats.slow_ewma, scale)
        is_spike = abs(residual) > SPIKE_RATIO * baseline
        stats.consecutive_outlier_count = stats.consecutive_outlier_count + 1 if is_spike else 0
        if 0 < stats.consecutive_outlier_count <= MAX_SPIKE_LENGTH:
            return
        residual = clip_symmetric(residual, OUTLIER_RATIO * baseline)
        excess = min(abs(residual) / stats.slow_ewma, MAX_PROFILE_RATIO) - 1
        day_bin = get_time_bin(time, DAY_NS, DAILY_BIN_COUNT)
        week_bin = get_time_bin(time, WEEK_NS, WEEKLY_BIN_COUNT)
        stats.daily_profile[day_bin] += DAILY_PROFILE_RATE * (excess - stats.daily_profile[day_bin])
        stats.weekly_profile[week_bin] += WEEKLY_PROFILE_RATE * (
            excess - stats.weekly_profile[week_bin]
        )
    if residual:
        is_discounted = is_tied and stats.nonzero_count > 0
        stats.nonzero_count += not is_discounted
        factor = TIED_RATE_FACTOR if is_discounted else 1.0
        count = _UNLIMITED_COUNT if is_discounted else stats.nonzero_count
        magnitude = abs(residual)
        stats.fast_ewma = update_ewma(stats.fast_ewma, magnitude, FAST_RATE * factor, count)
        stats.medium_ewma = max(
            update_ewma(stats.medium_ewma, magnitude, MEDIUM_RATE * factor, count), MIN_SCALE
        )
        stats.slow_ewma = max(
            update_ewma(stats.slow_ewma, magnitude, SLOW_RATE * factor, count), MIN_SCALE
        )
        stats.decayed_peak = max(PEAK_DECAY * stats.decayed_peak, magnitude)
    stats.last_residual = residual
    stats.residual_ewma += RESIDUAL_RATE * (residual - stats.residual_ewma)


@kernel
def compute_log_gap(stats: ResidualStats, time: int) -> float:
    """Return the log of the nanoseconds from the second-newest reading to `time`."""
    return approximate_log(abs(float(time) - float(stats.last_times[1])) + 1)


@kernel
def approximate_log(x: float) -> float:
    """Return log(`x`) within 0.006, from its IEEE 754 bits, at a fifth of the cost of `np.log`."""
    biased_log2 = np.float64(x).view(np.int64) * 2.0**-52
    mantissa = biased_log2 - np.floor(biased_log2)
    return (biased_log2 - 1023 + _LOG2_CURVATURE * mantissa * (1 - mantissa)) * np.log(2)
