"""The built-in forecaster's daily and weekly profiles. Times are on the series' local clock."""

from ...conformal.jit import kernel
from ...conformal.numerics.smoothing import update_ewma
from ...conformal.numerics.time_bins import DAY_NS, WEEK_NS, get_time_bin
from .state import DAILY_BIN_COUNT, WEEKLY_BIN_COUNT, ForecasterState

DAILY_WINDOW_DAYS, WEEKLY_WINDOW_WEEKS = 14, 8
"""Tuned. The effective memory of each profile."""
VOLATILITY_SMOOTHING_DIVISOR = 5
"""Tuned. The mean absolute change over this is added to both terms of a volatility ratio."""
_MAX_DAILY_COUNT = 1 << 20
_MAX_WEEKLY_COUNT = 255
_SATURATED_COUNT = 1 << 40


@kernel
def get_daily_bin(time: int) -> int:
    """Return the index of `time` in the daily profile."""
    return get_time_bin(time, DAY_NS, DAILY_BIN_COUNT)


@kernel
def get_weekly_bin(time: int) -> int:
    """Return the index of `time` in the weekly profile."""
    return get_time_bin(time, WEEK_NS, WEEKLY_BIN_COUNT)


@kernel
def get_daily_bin_fraction(cadence: int) -> float:
    """Return the fraction of a daily bin's change that one step of `cadence` accounts for."""
    return min(cadence / (DAY_NS // DAILY_BIN_COUNT), 1.0)


@kernel
def get_weekly_bin_fraction(cadence: int) -> float:
    """Return the fraction of a weekly bin's change that one step of `cadence` accounts for."""
    return min(cadence / (WEEK_NS // WEEKLY_BIN_COUNT), 1.0)


@kernel
def compute_volatility_ratio(state: ForecasterState, time: int, cadence: int) -> float:
    """Return the mean absolute change at `time + cadence` over that at `time`, by time of day."""
    current_bin = state.daily_profile[get_daily_bin(time)]
    next_bin = state.daily_profile[get_daily_bin(time + cadence)]
    if not next_bin.count:
        return 1.0
    smoothing = state.slow_ewma / VOLATILITY_SMOOTHING_DIVISOR
    next_volatility = next_bin.mean_absolute_change + smoothing
    return next_volatility / (current_bin.mean_absolute_change + smoothing)


@kernel
def update_profiles(state: ForecasterState, change: float, time: int, cadence: int) -> None:
    """Add `change` to both profiles. `state.path` must already include it."""
    daily = state.daily_profile[get_daily_bin(time)]
    fraction = get_daily_bin_fraction(cadence)
    rate = fraction / DAILY_WINDOW_DAYS
    daily.count = min(daily.count + 1, _MAX_DAILY_COUNT)
    daily.mean_change = update_ewma(daily.mean_change, change / fraction, rate, daily.count)
    daily.mean_absolute_change = update_ewma(
        daily.mean_absolute_change, abs(change), rate, daily.count
    )
    daily.mean_level = update_ewma(daily.mean_level, state.path.level, rate, daily.count)

    index = get_weekly_bin(time)
    fraction = get_weekly_bin_fraction(cadence)
    state.weekly_counts[index] = min(state.weekly_counts[index] + 1, _MAX_WEEKLY_COUNT)
    stored_count = state.weekly_counts[index]
    # One bin's worth of extra readings shrinks the first week towards zero.
    count = (
        int(stored_count + 1 / fraction) if stored_count < _MAX_WEEKLY_COUNT else _SATURATED_COUNT
    )
    state.weekly_profile[index] = update_ewma(
        state.weekly_profile[index],
        state.path.seasonal_residual / fraction,
        fraction / WEEKLY_WINDOW_WEEKS,
        count,
    )
