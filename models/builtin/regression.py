"""The built-in forecaster's regression of the next change on the cleaned path and the profiles."""

import numpy as np

from ...conformal.jit import Array, kernel
from ...conformal.numerics.least_squares import (
    HUBER_THRESHOLD,
    predict_linear,
    update_least_squares,
    update_shrinkage,
)
from ...conformal.numerics.smoothing import clip_symmetric, update_ewma
from .period_detection import get_cycle_changes
from .profiles import (
    compute_volatility_ratio,
    get_daily_bin,
    get_daily_bin_fraction,
    get_weekly_bin,
    get_weekly_bin_fraction,
)
from .state import DAILY_BIN_COUNT, INPUT_COUNT, CleanedPath, ForecasterState

MAX_INPUT = 20.0
"""Tuned. The bound of an input, in units of the series' scale."""
MAX_INTERACTION, MAX_VOLATILITY_INTERACTION = 3.0, 2.0
"""Tuned. The bounds of the dimensionless factor in an interaction term."""
PRIOR_VARIANCE, DRIFT_VARIANCE = 0.02, 2.5e-6
"""Tuned. The initial variance of a weight, and the variance added per reading."""
MIN_HUBER_FACTOR, INPUT_NOISE_WEIGHT = 0.8, 2e-4
"""Tuned. The least multiplier of the noise variance, and what the squared inputs add to it."""
RECENT_ERROR_RATE, BASELINE_ERROR_RATE = 0.2, 0.01
"""Tuned. The EWMA rates of the absolute error."""
RECENT_ERROR_WEIGHT, MIN_NOISE_SD = 0.75, 0.03
"""Tuned. The share of the recent error in the noise estimate, and that estimate's lower bound."""
SHORT_TERM_DECAY, LEVEL_RATE, TREND_RATE = 0.8, 0.005, 0.03
"""Tuned. The time constants of the cleaned path's statistics."""
_EPSILON = 1e-300

_DAILY_ANGLES = np.arange(DAILY_BIN_COUNT) * 2 * np.pi / DAILY_BIN_COUNT
_DAILY_SINE, _DAILY_COSINE = np.sin(_DAILY_ANGLES), np.cos(_DAILY_ANGLES)


@kernel
def predict_change(
    state: ForecasterState,
    path: CleanedPath,
    time: int,
    cadence: int,
    steps_ahead: int,
    inputs: Array,
) -> float:
    """Return the change from `time` to `time + cadence`, in units of `state.scale`.

    Parameters
    ----------
    state : ForecasterState
        The series. Not modified.
    path : CleanedPath
        The path at `time`, which may have been advanced by forecasts.
    time, cadence : int
        In nanoseconds.
    steps_ahead : int
        The number of steps from the last reading to the target.
    inputs : float32 array
        Overwritten with the regressors.
    """
    next_bin = get_daily_bin(time + cadence)
    daily = state.daily_profile[next_bin]
    weekly_change = state.weekly_profile[get_weekly_bin(time + cadence)]
    last_change = path.changes[0]
    same_phase, previous_phase, next_phase, cycle_mean = get_cycle_changes(
        state.period, steps_ahead
    )
    relative_level = path.level / (state.level_deviation + state.slow_ewma)
    error_ratio = state.recent_error / (state.baseline_error + _EPSILON)
    volatility_ratio = compute_volatility_ratio(state, time, cadence)
    # Each leading factor is a tuned prior scale: a larger one lets the weight adapt sooner.
    terms = (
        # Momentum, and its interactions with the level and the size of the last change.
        last_change,
        path.changes[1],
        path.changes[2],
        0.5 * path.changes[3],
        2.0 * path.trend,
        0.5 * last_change * clip_symmetric(relative_level, MAX_INTERACTION),
        0.3 * last_change * min(abs(last_change) / state.scale - 1, MAX_INTERACTION),
        0.5 * (abs(last_change) - state.scale),
        # Mean reversion, and moving-average terms.
        0.3 * path.short_term_level,
        0.1 * path.level,
        0.15 * path.anomaly,
        path.error,
        0.3 * path.error * min(error_ratio - 1, MAX_INTERACTION),
        # The daily and weekly profiles.
        2.0 * daily.mean_change * get_daily_bin_fraction(cadence),
        1.5 * weekly_change * get_weekly_bin_fraction(cadence),
        0.25 * (daily.mean_level - path.level if daily.count else 0.0),
        0.25 * path.anomaly * clip_symmetric(volatility_ratio - 1, MAX_VOLATILITY_INTERACTION),
        path.seasonal_residual,
        0.7 * path.seasonal_residual * _DAILY_SINE[next_bin],
        0.7 * path.seasonal_residual * _DAILY_COSINE[next_bin],
        # The detected cycle.
        1.6 * same_phase,
        0.6 * previous_phase,
        0.6 * next_phase,
        0.8 * cycle_mean,
    )
    inverse_scale = 1 / state.scale
    for j in range(INPUT_COUNT):
        inputs[j] = clip_symmetric(terms[j] * inverse_scale, MAX_INPUT)
    return predict_linear(state.regression.weights, inputs)


@kernel
def store_next_prediction(state: ForecasterState, time: int, cadence: int) -> None:
    """Store the scale, the noise, the inputs and the prediction for the step after `time`."""
    state.scale = (state.fast_ewma + state.slow_ewma) / 2
    mean_error = (
        RECENT_ERROR_WEIGHT * state.recent_error + (1 - RECENT_ERROR_WEIGHT) * state.baseline_error
    )
    noise_sd = mean_error / state.scale * np.sqrt(compute_volatility_ratio(state, time, cadence))
    state.noise_sd = max(noise_sd, MIN_NOISE_SD)
    state.predicted_change = predict_change(state, state.path, time, cadence, 1, state.inputs)


@kernel
def update_regression(state: ForecasterState, scaled_change: float) -> None:
    """Update the regression, its shrinkage and the error means with the stored prediction."""
    error = scaled_change - state.predicted_change
    huber_factor = max(MIN_HUBER_FACTOR, abs(error) / (HUBER_THRESHOLD * state.noise_sd))
    noise_variance = state.noise_sd**2 * huber_factor
    noise_variance += INPUT_NOISE_WEIGHT * predict_linear(state.inputs, state.inputs)
    update_least_squares(
        state.regression, state.inputs, error, noise_variance, PRIOR_VARIANCE, DRIFT_VARIANCE
    )
    update_shrinkage(state.shrinkage, state.predicted_change, scaled_change, state.noise_sd)
    state.path.error = error * state.scale
    if scaled_change:
        magnitude = abs(state.path.error)
        count = state.nonzero_count
        state.recent_error = update_ewma(state.recent_error, magnitude, RECENT_ERROR_RATE, count)
        state.baseline_error = update_ewma(
            state.baseline_error, magnitude, BASELINE_ERROR_RATE, count
        )


@kernel
def advance_path(
    state: ForecasterState, path: CleanedPath, change: float, time: int, cadence: int
) -> None:
    """Apply `change` to `path` in place, so that the path ends at `time`."""
    daily = state.daily_profile[get_daily_bin(time)]
    path.value += change
    for lag in range(3, 0, -1):
        path.changes[lag] = path.changes[lag - 1]
    path.changes[0] = change
    path.short_term_level = SHORT_TERM_DECAY * (path.short_term_level + change)
    path.level = (1 - max(LEVEL_RATE, 1 / state.period.count)) * (path.level + change)
    path.trend += TREND_RATE * (change - path.trend)
    path.seasonal_residual = change - daily.mean_change * get_daily_bin_fraction(cadence)
    path.anomaly = path.level - daily.mean_level if daily.count else 0.0
