"""Estimates which values a series can take: its floor, its ceiling and its resolution."""

import numpy as np

from ...jit import kernel
from ...typed_records import Struct

MIN_LIMIT_COUNT = 3
"""Tuned. An extreme value that has occurred this many times is a floor or a ceiling."""
MIN_ON_GRID_COUNT = 20
"""Tuned. Bounds are rounded after this many consecutive changes that are multiples of the grid."""
GRID_TOLERANCE = 1e-3
"""Tuned. The largest distance of a value from the grid, in grid steps."""
MAX_GRID_STEPS_PER_SCALE = 50
"""Tuned. A finer grid than this, relative to the mean error, is not tracked."""


class ValueSupport(Struct):
    """The extremes and the resolution of a series' values."""

    last_value: float
    minimum: float
    maximum: float
    grid_step: float
    minimum_count: int  # occurrences of `minimum`
    maximum_count: int
    on_grid_count: int  # consecutive changes that were multiples of `grid_step`
    grid_attempt_count: int  # values of `grid_step` tried so far


@kernel
def update_support(support: ValueSupport, value: float, scale: float) -> None:
    """Add `value` to `support`. `scale` is the series' mean absolute error."""
    if not support.minimum_count:
        support.last_value = value
    if value < support.minimum or not support.minimum_count:
        support.minimum, support.minimum_count = value, 0
    if value > support.maximum or not support.maximum_count:
        support.maximum, support.maximum_count = value, 0
    support.minimum_count += value == support.minimum
    support.maximum_count += value == support.maximum
    change = abs(value - support.last_value)
    grid_step = support.grid_step
    support.last_value = value
    if change:  # One step of Euclid's algorithm per change finds their common divisor.
        remainder = abs(change - grid_step * np.rint(change / grid_step)) if grid_step else change
        if remainder <= GRID_TOLERANCE * grid_step < change:
            support.on_grid_count += 1
        else:
            is_coarse = remainder > scale / MAX_GRID_STEPS_PER_SCALE
            support.grid_step = remainder if is_coarse else change
            support.on_grid_count = 0
            support.grid_attempt_count += 1
    # Ties confirm the first candidate, as a mostly constant series has too few changes to do so.
    elif support.grid_attempt_count == 1:
        support.on_grid_count += 1


@kernel
def round_to_grid(support: ValueSupport, bound: float, side: int) -> float:
    """Round `bound` to a confirmed grid, with a margin towards `side` if arithmetic is inexact."""
    if support.on_grid_count < MIN_ON_GRID_COUNT:
        return bound
    grid_step = support.grid_step
    rounded = support.last_value + grid_step * np.rint((bound - support.last_value) / grid_step)
    is_exact = grid_step % 0.5 == 0 and rounded % 0.5 == 0
    return rounded if is_exact else rounded + side * 2 * GRID_TOLERANCE * grid_step


@kernel
def get_value_limits(support: ValueSupport) -> tuple[float, float]:
    """Return the floor and the ceiling, each infinite unless confirmed."""
    if support.minimum == support.maximum:
        return -np.inf, np.inf
    return (
        support.minimum if support.minimum_count >= MIN_LIMIT_COUNT else -np.inf,
        support.maximum if support.maximum_count >= MIN_LIMIT_COUNT else np.inf,
    )
