"""SPCI (Xu and Xie, 2023), for comparison on a file: it is too slow for a stream."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from quantile_forest import RandomForestQuantileRegressor

from ..conformal.limits import MAX_MAGNITUDE

MAX_LAG_COUNT = 100
MAX_TRAINING_ROWS = 1000
MIN_TRAINING_STEPS = 50
TAIL_SPLIT_COUNT = 5
"""The number of candidate divisions of alpha between the two tails."""
TREE_COUNT, TREE_DEPTH = 10, 2
"""Published, in the authors' code."""


def compute_spci_offsets(
    residuals: NDArray[np.float64], alphas: NDArray[np.float64], horizon: int, refit_every: int
) -> NDArray[np.float64]:
    """Return residual bounds by [lower or upper, step, alpha], for one series at one horizon.

    A quantile forest predicts a residual from earlier ones. Alpha is divided between the tails to
    minimize the width.

    Parameters
    ----------
    residuals, alphas : ndarray
        The signed residuals in order, and the target miss rates.
    horizon : int
        A bound uses only the residuals that are at least this many steps older.
    refit_every : int
        The most steps between fits. The authors refit at every step.
    """
    bounds = np.full((2, len(residuals), len(alphas)), np.inf)
    bounds[0] = -np.inf
    lower_tails = alphas[:, None] * np.linspace(0, 1, TAIL_SPLIT_COUNT)
    levels = np.array([lower_tails, 1 - (alphas[:, None] - lower_tails)])
    for start, end in _iterate_fit_ranges(
        MIN_TRAINING_STEPS + 2 * horizon, len(residuals), refit_every
    ):
        train_end = start - horizon + 1
        lag_count = min(MAX_LAG_COUNT, (train_end - horizon) // 4)
        train_start = max(train_end - MAX_TRAINING_ROWS, lag_count + horizon - 1)
        magnitudes = abs(residuals[train_start:train_end])
        scale = np.median(magnitudes) or magnitudes.max() or 1.0
        scaled = (residuals[train_start - lag_count - horizon + 1 : end] / scale).clip(
            -MAX_MAGNITUDE, MAX_MAGNITUDE
        )
        lagged = sliding_window_view(scaled[:-horizon], lag_count)
        target = scaled[train_start - end :]
        forest = RandomForestQuantileRegressor(
            TREE_COUNT,
            max_depth=TREE_DEPTH,
            max_samples_leaf=None,  # pyright: ignore[reportArgumentType]
            random_state=0,
        ).fit(lagged[: train_end - train_start], target[: train_end - train_start])
        quantiles = forest.predict(lagged[start - train_start :], levels.ravel().tolist())
        pairs = scale * np.reshape(quantiles, (-1, *levels.shape)).swapaxes(0, 1)
        narrowest = (pairs[1] - pairs[0]).argmin(-1)[None, ..., None]
        bounds[:, start:end] = np.take_along_axis(pairs, narrowest, -1)[..., 0]
    return bounds


def _iterate_fit_ranges(start: int, length: int, max_steps: int) -> Iterator[tuple[int, int]]:
    """Yield the range of steps for each fit, which is never longer than the history before it."""
    while start < length:
        end = min(start + min(start, max_steps), length)
        yield start, end
        start = end
