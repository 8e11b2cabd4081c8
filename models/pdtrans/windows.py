"""Scaling, period detection and moving averages for the windows that PDTrans reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...conformal.numerics.time_bins import DAY_NS, WEEK_NS

MIN_CONTEXT_LENGTH = 192
MAX_PERIOD = 2016
MAX_STANDARDIZED_VALUE = 15
"""Tuned. Keeps a spike after a nearly constant history from dominating a batch's gradient."""
MIN_RELATIVE_DEVIATION = 1e-13
"""Derived. A deviation below this fraction of the mean is float64 rounding error."""

MIN_CYCLE_COUNT = 10
"""Tuned. A period other than a day or a week must fit into the series this many times."""
CALENDAR_TOLERANCE = 0.1
"""Tuned. A lag within this fraction of a day or a week is rounded to that."""
MAX_DIP_RATIO, DIP_TOLERANCE = 0.7, 0.05
"""Tuned. As fractions of the variogram's maximum at shorter lags: the highest value at a period,
and the margin within which a shorter period is preferred to the best one."""
_MAX_SAMPLED_SERIES, _MAX_SAMPLED_READINGS = 64, 8 * MAX_PERIOD


class WindowScale(NamedTuple):
    """The mean and deviation of each history, as columns. A constant history's deviation is NaN."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]

    @classmethod
    def from_histories(cls, histories: NDArray[np.float64]) -> WindowScale:
        """Compute the scale of each row of `histories`."""
        mean, deviation = histories.mean(1, keepdims=True), histories.std(1, keepdims=True)
        return cls(
            mean, np.where(deviation > MIN_RELATIVE_DEVIATION * abs(mean), deviation, np.nan)
        )

    def standardize_values(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """Return each row of `values` as clipped z-scores."""
        z_scores = (values - self.mean) / self.deviation
        return z_scores.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE).astype(np.float32)


def detect_period(series: Sequence[NDArray[np.float64]], cadence: float) -> int:
    """Return the common period of `series` in steps, or 1 if they have none.

    The period is the shortest lag whose local minimum of the median variogram is nearly the
    lowest. The variogram is the variance of the differences at each lag, so a linear trend does
    not affect it. `cadence` is the sampling interval in nanoseconds.
    """
    length = int(np.median([len(values) for values in series]))
    max_lag = min(MAX_PERIOD + 1, length // 3)
    usable_series = [values for values in series if len(values) >= 3 * max_lag and np.ptp(values)]
    if max_lag < 3 or not usable_series:
        return 1
    variograms = []
    for values in usable_series[:: len(usable_series) // _MAX_SAMPLED_SERIES + 1]:
        recent = values[-_MAX_SAMPLED_READINGS:]
        differences = (recent[lag:] - recent[:-lag] for lag in range(1, max_lag + 1))
        variogram = np.array([np.var(difference) for difference in differences])
        variograms.append(variogram / (variogram.mean() or 1))
    variogram = np.median(variograms, axis=0)
    interior = variogram[1:-1]
    running_max = np.maximum.accumulate(variogram)[1:-1]
    lags = np.arange(2, max_lag)
    periods = np.where(lags * MIN_CYCLE_COUNT <= length, lags, 0)
    for calendar_lag in np.round(np.array([DAY_NS, WEEK_NS]) / cadence):
        periods[abs(lags - calendar_lag) < CALENDAR_TOLERANCE * calendar_lag] = (
            calendar_lag if calendar_lag <= MAX_PERIOD else 0
        )
    is_local_minimum = (interior <= variogram[:-2]) & (interior <= variogram[2:])
    dips = np.flatnonzero(
        is_local_minimum & (interior < MAX_DIP_RATIO * running_max) & (periods > 0)
    )
    if not len(dips):
        return 1
    best = dips[interior[dips].argmin()]
    cutoff = interior[best] + DIP_TOLERANCE * running_max[best]
    return int(periods[dips[interior[dips] <= cutoff][0]])


def compute_moving_average(values: NDArray[np.float64], period: int) -> NDArray[np.float64]:
    """Return the centered average over one `period`, which removes the season; NaN at the ends."""
    weights = np.convolve(np.ones(period), np.ones(2 - period % 2))
    average = np.convolve(values, weights / weights.sum(), "valid")
    return np.pad(average.astype(np.float64), period // 2, constant_values=np.nan)
