"""Update rules that adjust a miss rate from past misses or ranks."""

import numpy as np

from ..jit import Array, kernel

BOUNDED_FEEDBACK_STEP = 0.02
"""Tuned. The step size for intervals, as a multiple of alpha."""
MIN_ADJUSTMENT, MAX_ADJUSTMENT = -2, 3.0
"""Tuned. The default bounds of an adjustment, as multiples of alpha."""


@kernel
def update_bounded_adjustment(
    adjustment: float,
    issued_adjustment: float,
    alpha: float,
    missed: bool,
    step_size: float = BOUNDED_FEEDBACK_STEP,
    max_adjustment: float = MAX_ADJUSTMENT,
) -> float:
    """Return the next additive adjustment of a miss rate, by bounded integral feedback.

    Parameters
    ----------
    adjustment : float
        The current adjustment.
    issued_adjustment : float
        The adjustment when the prediction was made. The change since then is subtracted from the
        error, so that a batch of delayed outcomes does not overshoot.
    alpha : float
        The target miss rate.
    missed : bool
        Whether the prediction missed.
    step_size, max_adjustment : float
        Multiples of `alpha`. The bounds prevent windup from ties or new classes.
    """
    error = alpha - missed - float(np.float32(adjustment) - np.float32(issued_adjustment))
    updated = adjustment + step_size * alpha * error
    return min(max(updated, MIN_ADJUSTMENT * alpha), max_adjustment * alpha)


@kernel
def compute_tqa_budget(rank: Array, alpha: float) -> Array:
    """Return TQA-B's g: positive for the top `alpha` of ranks, with mean 0 over uniform ranks."""
    excess = rank - (1 - alpha)
    return excess * ((excess > 0) + (excess <= 0) * (alpha / (1 - alpha)) ** 2)


@kernel
def update_miss_rate(
    miss_rate: float, missed: bool, alpha: float, gamma: float, floor: float
) -> float:
    """Return TQA-E's next miss rate, with step size `gamma`.

    Outside `[floor, 1]`, the miss rate ignores `missed` and decays towards `alpha`.
    """
    return miss_rate + gamma * (alpha - (missed if floor <= miss_rate <= 1 else miss_rate))
