"""Metrics of interval quality: tail coverage, inverse efficiency and the Winkler score."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def tail_coverage(coverages: ArrayLike) -> float:
    """Return the mean of the lowest tenth of the per-series `coverages`, rounding the count up.

    >>> tail_coverage([0.5, 0.75] + [1.0] * 9)
    0.625
    """
    ordered = np.sort(np.asarray(coverages, np.float64))
    return float(ordered[: (len(ordered) + 9) // 10].mean()) if len(ordered) else np.nan


def compute_inverse_efficiency(
    coverage: float, total_width: float, count: int, unbounded: int = 0, widest: float = 0.0
) -> float:
    """Return the mean width divided by the coverage. Lower is better.

    Parameters
    ----------
    coverage : float
        The share of values that were covered.
    total_width, widest : float
        The sum and the maximum of the finite widths.
    count, unbounded : int
        The number of all intervals, and of infinite ones, which count as twice `widest`.

    Examples
    --------
    >>> compute_inverse_efficiency(0.5, total_width=1.0 + 3.0, count=3, unbounded=1, widest=3.0) * 3
    20.0
    """
    if count == unbounded or not coverage:
        return np.nan
    return (total_width + unbounded * 2 * widest) / count / coverage


def compute_winkler_score(lower: Any, upper: Any, value: Any, alpha: Any) -> NDArray[np.float64]:
    """Return the width, plus 2 / `alpha` times the distance of `value` from the interval."""
    distance = np.maximum(np.maximum(lower - value, value - upper), 0)
    return upper - lower + 2 / alpha * distance
