"""The built-in forecaster: online regression of the next change on recent and seasonal ones.

The regression uses a *cleaned path*, whose changes are clipped to a few times their mean size, so
that a spike cannot corrupt it. A value minus that path is its *excess*. The forecast includes the
fraction of the excess that has tended to persist, and a second excess of the same sign moves the
path. A jump far larger than any that has persisted is a *spike*, which forecasts ignore until the
next value confirms it.
"""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel
from ...conformal.numerics.intrinsics import prefetch_row
from ...conformal.numerics.least_squares import get_shrinkage_factor
from ...conformal.numerics.outliers import (
    OUTLIER_RATIO,
    detect_inflated_scale,
    detect_sentinel,
    reset_row,
)
from ...conformal.numerics.smoothing import clip_symmetric, update_ewma
from ...conformal.numerics.time_bins import CLOCK_OFFSET_DTYPE, DAY_NS, MINUTE_NS, ClockOffset
from ...conformal.rows import Rows, StateComponent
from ...conformal.typed_records import StructArray
from ..forecaster import Forecaster, Forecasts, Readings
from .period_detection import shift_cycle, update_period
from .profiles import DAILY_WINDOW_DAYS, get_daily_bin, get_daily_bin_fraction, update_profiles
from .regression import advance_path, predict_change, store_next_prediction, update_regression
from .state import (
    CLEANED_PATH_DTYPE,
    FORECASTER_STATE_DTYPE,
    INPUT_COUNT,
    CleanedPath,
    ForecasterState,
)

STEP_LIMIT, SPIKE_RATIO = 4.0, 6.0
"""Tuned. In mean absolute changes: the cleaned path's largest step, and the smallest spike."""
JUMP_TOLERANCE = 4.0
"""Tuned. A jump within this multiple of one that has persisted is not a spike."""
FAST_CHANGE_RATE, SLOW_CHANGE_RATE = 0.1, 0.006
"""Tuned. The EWMA rates of the absolute change."""
LEVEL_DEVIATION_RATE, EXCESS_DECAY_RATE = 0.01, 0.06
"""Tuned. The EWMA rates of `level_deviation` and `excess_decay`."""
_MIN_SCALE = 1e-100

_PREFETCH_BYTES = FORECASTER_STATE_DTYPE.itemsize - sum(
    FORECASTER_STATE_DTYPE[name].itemsize
    for name in ("period", "daily_profile", "weekly_profile", "weekly_counts")
)


class BuiltinForecaster(Forecaster):
    """The default forecaster. It needs no training, and ignores features."""

    def __init__(self) -> None:
        self.series = Rows(FORECASTER_STATE_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"series": self.series}

    @override
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        offsets = np.zeros(len(readings.slot), CLOCK_OFFSET_DTYPE)
        return self.forecast_with_offsets(readings, horizon, offsets)

    @override
    def forecast_with_offsets(
        self, readings: Readings, horizon: int, offsets: NDArray[Any]
    ) -> Forecasts:
        forecasts = np.empty((len(readings.slot), horizon))
        states = self.series.reach(int(readings.slot.max(initial=-1)) + 1)
        _forecast_readings(states, readings, offsets, forecasts)
        return Forecasts(forecasts)


@kernel
def _forecast_readings(
    states: StructArray[ForecasterState],
    readings: Readings,
    offsets: StructArray[ClockOffset],
    forecasts: Array,
) -> None:
    """Learn each reading in order, and fill its row of `forecasts` by iterating the regression."""
    path_buffer = np.empty(1, CLEANED_PATH_DTYPE)
    inputs = np.empty(INPUT_COUNT, np.float32)
    for i in range(len(readings.slot)):
        prefetch_row(states, readings.slot[min(i + 1, len(readings.slot) - 1)], _PREFETCH_BYTES)
        state, offset, cadence = states[readings.slot[i]], offsets[i], readings.cadence[i]
        time = readings.time[i] + offset.minutes * MINUTE_NS
        if detect_inflated_scale(state, readings.value[i] - state.path.value, state.slow_ewma):
            reset_row(states, readings.slot[i])
        if offset.minutes != state.clock_offset:
            step_count = _count_shifted_steps(state, offset.minutes - state.clock_offset, cadence)
            shift_cycle(state.period, step_count)
            state.clock_offset = offset.minutes
        is_spike = _update_state(state, readings.value[i], time, cadence, path_buffer)
        if not state.nonzero_count:
            forecasts[i] = readings.value[i]
            continue
        store_next_prediction(state, time, cadence)
        path = path_buffer[0]
        gain = get_shrinkage_factor(state.shrinkage) * state.scale
        if is_spike:
            change = gain * predict_change(state, path, time, cadence, 1, inputs)
            persistent_excess = 0.0
        else:
            path_buffer[0] = state.path
            change = gain * state.predicted_change
            persistent_excess = (1 - state.excess_decay) * state.excess
        skipped_steps = 0
        change_minutes = offset.change_minutes
        for h in range(forecasts.shape[1]):
            if h:
                time += cadence
                advance_path(state, path, change, time, cadence)
                path.error = 0.0
                if change_minutes and readings.time[i] + h * cadence >= offset.change_time:
                    time += change_minutes * MINUTE_NS
                    skipped_steps = _count_shifted_steps(state, change_minutes, cadence)
                    change_minutes = 0
                steps_ahead = h + 1 + skipped_steps
                change = gain * predict_change(state, path, time, cadence, steps_ahead, inputs)
            forecasts[i, h] = path.value + change + persistent_excess


@kernel
def _count_shifted_steps(state: ForecasterState, minutes: int, cadence: int) -> int:
    """Return the steps by which a clock change shifts the cycle: 0 unless that is whole days."""
    period_days = state.period.length * (cadence / DAY_NS)
    if (
        period_days < 0.5
        or abs(period_days - np.rint(period_days)) > cadence / DAY_NS
        or abs(minutes) * MINUTE_NS > DAY_NS // 2
    ):
        return 0
    return int(np.rint(minutes * MINUTE_NS / cadence))


@kernel
def _update_state(
    state: ForecasterState, value: float, time: int, cadence: int, path_buffer: Array
) -> bool:
    """Update `state` with `value`, and return whether that is a spike.

    For a spike, `path_buffer[0]` is set to the path that the series would have had without it.
    """
    path = state.path
    daily = state.daily_profile[get_daily_bin(time)]
    if not state.period.count:
        path.value = value
    scale = max(state.fast_ewma, state.slow_ewma, daily.mean_absolute_change)
    jump = value - path.value
    limit = STEP_LIMIT * scale
    is_sentinel = (
        abs(jump) > OUTLIER_RATIO * scale > 0
        and detect_sentinel(state.sentinel, value, state.period.count)
        and state.excess_decay > 0.5  # Otherwise it tends to persist, like a machine's off state.
    )
    if state.excess:
        _update_persistence(state, jump)
    if is_sentinel:
        update_period(state.period, _impute_change(state, path, time, cadence))
        state.excess = value - path.value
        path_buffer[0] = path
        # A constant that recurs at one time of day raises the scale there, until it is learned.
        rate = get_daily_bin_fraction(cadence) / DAILY_WINDOW_DAYS
        daily.mean_absolute_change += rate * (limit - daily.mean_absolute_change)
        return True
    spike_threshold = max(SPIKE_RATIO * scale, limit + JUMP_TOLERANCE * state.lasting_excess)
    confirmation_limit = JUMP_TOLERANCE * (abs(state.excess) + limit)
    is_confirmed = jump * state.excess > 0 and abs(jump) < confirmation_limit
    is_spike = abs(jump) > spike_threshold > 0 and not is_confirmed
    if is_spike:
        path_buffer[0] = path
        state.excess = 0.0
        _impute_change(state, path_buffer[0], time, cadence)
    change = _split_jump(state, jump, limit)
    if state.scale:
        update_regression(state, change / state.scale)
    if change:  # A repeated value carries no information about the size of changes.
        state.nonzero_count += 1
        fast_ewma = update_ewma(state.fast_ewma, abs(change), FAST_CHANGE_RATE, state.nonzero_count)
        slow_ewma = update_ewma(state.slow_ewma, abs(change), SLOW_CHANGE_RATE, state.nonzero_count)
        state.fast_ewma = max(fast_ewma, _MIN_SCALE)
        state.slow_ewma = max(slow_ewma, _MIN_SCALE)
    update_period(state.period, change)
    advance_path(state, path, change, time, cadence)
    path.value = value - state.excess
    state.level_deviation = update_ewma(
        state.level_deviation, abs(path.level), LEVEL_DEVIATION_RATE, state.period.count
    )
    update_profiles(state, change, time, cadence)
    return is_spike


@kernel
def _impute_change(state: ForecasterState, path: CleanedPath, time: int, cadence: int) -> float:
    """Advance `path` by the change that was forecast for `time`, and return that change."""
    change = get_shrinkage_factor(state.shrinkage) * state.scale * state.predicted_change
    advance_path(state, path, change, time, cadence)
    path.error = 0.0
    return change


@kernel
def _update_persistence(state: ForecasterState, jump: float) -> None:
    """Update the statistics of how excesses decay, given that the next value is `jump` away."""
    state.excess_count += 1
    decay = max(0.0, min(1 - jump / state.excess, 1.0))
    magnitude = abs(state.excess)
    state.excess_decay = update_ewma(
        state.excess_decay, decay, EXCESS_DECAY_RATE, state.excess_count
    )
    if decay < 0.5:
        state.lasting_excess = max(state.lasting_excess, magnitude)
    elif magnitude > state.lasting_excess / JUMP_TOLERANCE:
        state.lasting_excess /= 2


@kernel
def _split_jump(state: ForecasterState, jump: float, limit: float) -> float:
    """Store the part of `jump` beyond `limit` as the excess, and return the cleaned change.

    A second excess of the same sign is a level shift: it is cleared, and the caller moves the path.
    """
    previous_excess = state.excess
    state.excess = jump - clip_symmetric(jump, limit) if limit else 0.0
    if state.excess * previous_excess > 0:
        state.excess = 0.0
        return clip_symmetric(jump - previous_excess, limit)
    return clip_symmetric(jump, limit) if limit else jump
