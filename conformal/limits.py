"""Limits on the size of inputs, and validation of the target miss rates."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

MAX_ALPHAS = 16
MAX_FEATURES = 64
MAX_HORIZON = 168
MAX_MAGNITUDE = 1e30
"""Values, forecasts and features must be smaller than this, so that no sum can overflow."""


def validate_alphas(alphas: Iterable[float]) -> NDArray[np.float64]:
    """Return the distinct `alphas` in increasing order, or raise `ValueError`."""
    unique_alphas = np.unique(np.array(list(alphas), np.float64))
    for alpha in unique_alphas:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must be a miss rate strictly between 0 and 1, not {alpha:g}")
    if not 1 <= len(unique_alphas) <= MAX_ALPHAS:
        raise ValueError(f"alpha must have 1 to {MAX_ALPHAS} values, not {len(unique_alphas)}")
    return unique_alphas
