"""Features that predict the size and shape of a forecast's residual, when the forecast is made.

None depends on the series' scale or offset. The weights, limits and offsets here are all tuned.
"""

import numpy as np

from ...jit import Array, kernel
from ...numerics.smoothing import clip_symmetric
from ...numerics.time_bins import DAY_NS, WEEK_NS, get_profile_time, get_time_bin
from ..base import Operation
from .residual_stats import (
    DAILY_BIN_COUNT,
    WEEKLY_BIN_COUNT,
    ResidualStats,
    approximate_log,
    compute_log_gap,
    compute_spread_ratio,
)

SCALE_FEATURE_COUNT = 16
(
    DAILY_SCALE,
    LAST_RESIDUAL,
    LEVEL,
    CHANGE,
    TIE_SHARE,
    CORRECTION_SPREAD,
    INTERCEPT,
    FAST_SCALE,
    SLOW_SCALE,
    LAST_MAGNITUDE,
    RESIDUAL_BIAS,
    CHANGE_MAGNITUDE,
    WEEKLY_SCALE,
    HEIGHT_ABOVE_MINIMUM,
    TIME_GAP,
    FORECASTER_SPREAD,
) = range(SCALE_FEATURE_COUNT)

# The weight of a feature, where it is not 1. The regressions have one prior variance for all
# coefficients, so they learn a feature with a larger weight sooner.
DAILY_SCALE_WEIGHT = 2
LAST_RESIDUAL_WEIGHT = CHANGE_WEIGHT = 0.5
TIE_SHARE_WEIGHT = 2
CORRECTION_SPREAD_WEIGHT = FAST_SCALE_WEIGHT = 4
SLOW_SCALE_WEIGHT = 3
RESIDUAL_BIAS_WEIGHT = 2.5

# The limit on the magnitude of a signed feature, before its weight.
LAST_RESIDUAL_LIMIT = LEVEL_LIMIT = TIME_GAP_LIMIT = 3.0
CHANGE_LIMIT = 4.0
RESIDUAL_BIAS_LIMIT = 2.0

# Added to a ratio before its logarithm, to bound that below. A profile is a ratio minus 1.
DAILY_SCALE_OFFSET, WEEKLY_SCALE_OFFSET = 1.02, 1.1
FAST_SCALE_OFFSET = HEIGHT_OFFSET = 0.05
LAST_MAGNITUDE_OFFSET = 0.5
CHANGE_MAGNITUDE_OFFSET = 0.3

# The predicted scale is limited to the larger of these multiples, or to `slow_ewma`.
MAX_PEAK_RATIO, MAX_DAILY_SCALE_RATIO = 0.6, 1.3

KEY_WEIGHTS = (26.0, 8.0, 24.0, 40.0, 26.0, 16.0, 12.0, 12.0)
"""Key units per unit of each component in `compute_attention_key`."""
MAX_KEY = 127.0

_DAY_ANGLES = np.arange(DAILY_BIN_COUNT) * 2 * np.pi / DAILY_BIN_COUNT
_DAY_SINES, _DAY_COSINES = np.sin(_DAY_ANGLES), np.cos(_DAY_ANGLES)


@kernel
def compute_scale_features(
    stats: ResidualStats, operation: Operation, center: float, features: Array
) -> None:
    """Fill `features` for an interval about `center`. `stats.nonzero_count` must be positive."""
    unit = stats.medium_ewma
    spread_ratio = compute_spread_ratio(stats, operation.spread)
    time = get_profile_time(operation)
    daily_excess = stats.daily_profile[get_time_bin(time, DAY_NS, DAILY_BIN_COUNT)]
    weekly_excess = stats.weekly_profile[get_time_bin(time, WEEK_NS, WEEKLY_BIN_COUNT)]
    last_residual = stats.last_residual / unit
    level = (center - stats.value_mean) / (stats.value_deviation + unit)
    change = (center - stats.support.last_value) / (unit * spread_ratio)
    slow_log_ratio = approximate_log(stats.slow_ewma / unit) / 2
    minimum = stats.support.minimum
    height = max(center - minimum, 0.0) / (max(stats.value_mean - minimum, 0.0) + unit)
    gap_excess = compute_log_gap(stats, operation.time) - stats.log_gap_ewma

    features[DAILY_SCALE] = DAILY_SCALE_WEIGHT * approximate_log(DAILY_SCALE_OFFSET + daily_excess)
    features[LAST_RESIDUAL] = LAST_RESIDUAL_WEIGHT * clip_symmetric(
        last_residual, LAST_RESIDUAL_LIMIT
    )
    features[LEVEL] = clip_symmetric(level, LEVEL_LIMIT)
    features[CHANGE] = CHANGE_WEIGHT * clip_symmetric(change, CHANGE_LIMIT)
    features[TIE_SHARE] = TIE_SHARE_WEIGHT * stats.tie_rate
    features[CORRECTION_SPREAD] = CORRECTION_SPREAD_WEIGHT * operation.log_spread_ratio
    features[INTERCEPT] = 1
    features[FAST_SCALE] = FAST_SCALE_WEIGHT * approximate_log(
        stats.fast_ewma / unit + FAST_SCALE_OFFSET
    )
    # Redescending: the scale reverts to its long-run level, except after a large shift.
    features[SLOW_SCALE] = SLOW_SCALE_WEIGHT * slow_log_ratio / (1 + slow_log_ratio**4)
    features[LAST_MAGNITUDE] = approximate_log(abs(last_residual) + LAST_MAGNITUDE_OFFSET)
    features[RESIDUAL_BIAS] = RESIDUAL_BIAS_WEIGHT * clip_symmetric(
        stats.residual_ewma / unit, RESIDUAL_BIAS_LIMIT
    )
    features[CHANGE_MAGNITUDE] = approximate_log(abs(change) + CHANGE_MAGNITUDE_OFFSET)
    features[WEEKLY_SCALE] = approximate_log(WEEKLY_SCALE_OFFSET + weekly_excess)
    features[HEIGHT_ABOVE_MINIMUM] = approximate_log(height + HEIGHT_OFFSET)
    features[TIME_GAP] = clip_symmetric(gap_excess, TIME_GAP_LIMIT) if stats.count > 2 else 0.0
    features[FORECASTER_SPREAD] = approximate_log(spread_ratio)


@kernel
def compute_max_scale(stats: ResidualStats, time: int) -> float:
    """Return a limit on the predicted scale, for features outside the regression's experience."""
    daily_ratio = 1 + stats.daily_profile[get_time_bin(time, DAY_NS, DAILY_BIN_COUNT)]
    return max(
        MAX_PEAK_RATIO * stats.decayed_peak,
        stats.slow_ewma,
        MAX_DAILY_SCALE_RATIO * daily_ratio * stats.slow_ewma,
    )


@kernel
def compute_attention_key(
    stats: ResidualStats, features: Array, scale: float, time: int, key: Array
) -> None:
    """Fill `key` with the inputs that affect the distribution of a residual over its `scale`.

    Parameters
    ----------
    stats : ResidualStats
        The calibrator's. Not modified.
    features : array
        From `compute_scale_features`.
    scale : float
        The predicted magnitude of the residual.
    time : int
        Of the target, in nanoseconds. Only its time of day is used.
    key : array of int8
        Receives each component times its entry in `KEY_WEIGHTS`, clipped to `MAX_KEY`.
    """
    day_bin = get_time_bin(time, DAY_NS, DAILY_BIN_COUNT)
    components = (
        approximate_log(scale / stats.slow_ewma),
        np.float64(features[DAILY_SCALE] + features[CORRECTION_SPREAD]),
        np.float64(features[LAST_RESIDUAL]),
        np.float64(features[LEVEL]),
        np.float64(features[CHANGE]),
        np.float64(features[TIE_SHARE]),
        _DAY_SINES[day_bin],
        _DAY_COSINES[day_bin],
    )
    for j in range(len(components)):
        key[j] = clip_symmetric(KEY_WEIGHTS[j] * components[j], MAX_KEY)
