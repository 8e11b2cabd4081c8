"""Detects a cycle of fewer than `MAX_PERIOD_LENGTH` steps in a series' latest changes."""

from typing import Annotated

import numpy as np
from numba import uintp

from ...conformal.jit import Array, kernel
from ...conformal.numerics.smoothing import clip_symmetric
from ...conformal.typed_records import Struct

CHANGE_CAPACITY = 384
MAX_PERIOD_LENGTH = CHANGE_CAPACITY // 2
SEARCH_INTERVAL = 128
"""Tuned. Readings between searches. The first search comes after half as many."""
MAX_AVERAGED_CYCLES = 8
"""Tuned. The number of cycles in the mean change at one phase."""
MAX_STANDARDIZED_CHANGE = 5.0
"""Tuned. A search clips changes to this multiple of their mean magnitude."""
MIN_AUTOCORRELATION, MIN_STANDARD_ERRORS = 0.2, 3
"""Tuned. A period's autocorrelation must exceed both."""
CURRENT_PERIOD_BONUS = 1.2
"""Tuned. Multiplies the autocorrelation of the current period, for hysteresis."""


class Period(Struct):
    """The detected period, and a ring buffer of the latest changes."""

    count: int
    length: int  # in steps, or 0 if there is no cycle
    changes: Annotated[Array, "f4", CHANGE_CAPACITY]


@kernel
def update_period(period: Period, change: float) -> None:
    """Append `change`, and search for the period when that is due."""
    period.changes[period.count % CHANGE_CAPACITY] = change
    period.count += 1
    if period.count % SEARCH_INTERVAL == 0 or period.count == SEARCH_INTERVAL // 2:
        period.length = _find_period_length(period)


@kernel
def shift_cycle(period: Period, step_count: int) -> None:
    """Skip `step_count` steps of the cycle, or repeat that many if it is negative."""
    for _ in range(step_count):
        update_period(period, _get_lagged_change(period, period.length or 1))
    period.count += min(step_count, 0)


@kernel
def get_cycle_changes(period: Period, steps_ahead: int) -> tuple[float, float, float, float]:
    """Return earlier changes at the phase of `steps_ahead`, or zeros if there is no cycle.

    Returns
    -------
    same_phase, previous_phase, next_phase : float
        The changes in the last cycle at that phase, and one step to either side.
    mean : float
        The mean change at that phase over the stored cycles.
    """
    if not period.length:
        return 0.0, 0.0, 0.0, 0.0
    lag = period.length - (steps_ahead - 1) % period.length
    stored_count = min(period.count, CHANGE_CAPACITY)
    cycle_count = min((stored_count - lag) // period.length + 1, MAX_AVERAGED_CYCLES)
    total = 0.0
    for cycle in range(cycle_count):
        total += _get_lagged_change(period, lag + cycle * period.length)
    next_phase_lag = lag - 1 if lag > 1 else period.length
    return (
        _get_lagged_change(period, lag),
        _get_lagged_change(period, lag + 1),
        _get_lagged_change(period, next_phase_lag),
        total / cycle_count,
    )


@kernel
def _get_lagged_change(period: Period, lag: int) -> float:
    return float(period.changes[uintp(period.count - lag) % uintp(CHANGE_CAPACITY)])


@kernel
def _find_period_length(period: Period) -> int:
    """Return the lag of the highest significant autocorrelation after a negative one, or 0."""
    size = min(period.count, CHANGE_CAPACITY)
    changes = np.zeros(CHANGE_CAPACITY + MAX_PERIOD_LENGTH, np.float32)
    for i in range(size):
        changes[i] = _get_lagged_change(period, i + 1)
    mean = changes.sum() / size
    scale = np.abs(changes).sum() / size
    for i in range(size):
        changes[i] = (
            clip_symmetric((changes[i] - mean) / scale, MAX_STANDARDIZED_CHANGE) if scale else 0.0
        )
    autocovariances = np.zeros(MAX_PERIOD_LENGTH, np.float32)
    for i in range(size):
        change = changes[i]
        for lag in range(MAX_PERIOD_LENGTH):
            autocovariances[lag] += change * changes[uintp(i + lag)]
    best_score = max(MIN_AUTOCORRELATION, MIN_STANDARD_ERRORS / np.sqrt(size)) * autocovariances[0]
    best_lag = 0
    has_been_negative = False
    for lag in range(1, size // 2):
        score = autocovariances[lag] * (CURRENT_PERIOD_BONUS if lag == period.length else 1.0)
        if has_been_negative and score > best_score:
            best_score, best_lag = score, lag
        has_been_negative |= autocovariances[lag] < 0
    return best_lag
