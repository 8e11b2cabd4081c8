"""Temporal quantile adjustment as published, for series that are aligned step by step.

Lin, Trivedi and Sun, *Conformal Prediction with Temporal Quantile Adjustments*, 2022. Where the
paper and the authors' code differ, this follows the code. `intervals/cohort.py` has the online
forms.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..jit import Array, kernel
from ..limits import MAX_MAGNITUDE, validate_alphas
from ..numerics.feedback import compute_tqa_budget, update_miss_rate
from ..numerics.score_buffer import ROUNDING_TOLERANCE
from ..numerics.smoothing import RESIDUAL_DECAY

type _Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Radii:
    """Arrays of [test series, step]. An interval is its forecast plus or minus `radius`."""

    radius: _Matrix
    level: _Matrix
    """The requested coverage."""
    rank: _Matrix | None = None
    """For TQA-B, the share of calibration series with lower decayed scores; NaN at first."""


class _AlignedMethod(ABC):
    """A method for calibration and test series whose steps are aligned."""

    def __init__(self, alpha: float) -> None:
        self.alpha = float(validate_alphas([alpha])[0])
        self._series_counts: tuple[int, int] | None = None

    def calibrate_many(self, calibration: ArrayLike, test: ArrayLike) -> Radii:
        """Predict and then learn each step in order. A later call continues from the last step.

        Parameters
        ----------
        calibration, test : array_like of shape (series, steps)
            Absolute errors. No radius depends on its own test score.
        """
        calibration = validate_scores("calibration", calibration)
        test = validate_scores("test", test)
        if calibration.shape[1] != test.shape[1]:
            raise ValueError(
                f"calibration has {calibration.shape[1]} steps and test has {test.shape[1]}"
            )
        series_counts = len(calibration), len(test)
        if self._series_counts is None:
            self._series_counts = series_counts
            self._allocate_state(*series_counts)
        if series_counts != self._series_counts:
            raise ValueError(
                f"the numbers of series were {self._series_counts} and are now {series_counts}"
            )
        return self._compute_radii(calibration, test)

    def predict_many(self, calibration: ArrayLike) -> _Matrix:
        """Return each test series' next radius, from that step's `calibration` scores.

        Nothing is learned. Before the first step, there is one radius for all series.
        """
        placeholder_scores = np.zeros((self._series_counts[1] if self._series_counts else 1, 1))
        column = np.asarray(calibration)[..., None]
        return copy.deepcopy(self).calibrate_many(column, placeholder_scores).radius[:, 0]

    def _allocate_state(self, calibration_count: int, test_count: int) -> None:
        """Allocate the state for these numbers of series."""
        return

    @abstractmethod
    def _compute_radii(self, calibration: _Matrix, test: _Matrix) -> Radii: ...


class CohortSplit(_AlignedMethod):
    """Split conformal prediction across series (CF-RNN): one radius per step, for them all.

    If whole series are exchangeable, each step covers 1 - alpha of the test series or more.

    Examples
    --------
    >>> CohortSplit(alpha=0.25).predict_many([3.0, 1.0, 2.0, 7.0, 5.0, 6.0, 4.0])
    array([6.])
    """

    def __init__(self, alpha: float = 0.1) -> None:
        super().__init__(alpha)

    def _compute_radii(self, calibration: _Matrix, test: _Matrix) -> Radii:
        rank = int(np.ceil((1 - self.alpha) * (len(calibration) + 1) - ROUNDING_TOLERANCE))
        radius = _sort_with_infinity(calibration)[max(rank, 1) - 1]
        return Radii(np.tile(radius, (len(test), 1)), np.full(test.shape, 1 - self.alpha))


class TQAB(_AlignedMethod):
    """TQA-B: series whose recent scores rank high get a higher level, and others a lower one.

    Coverage across series is kept at each step if past ranks say nothing of the next, and tends to
    rise if they do. There is no guarantee for a single series. A step costs a sort of its scores.

    The authors' code narrows the hard series' intervals when the base level is above `max_level`,
    and fails when it is above 1. Here the first gives no adjustment, and the second no bound.

    Parameters
    ----------
    alpha : float
        The target miss rate, below 0.5.
    beta : float
        The per-step decay of a score's weight.
    max_level : float
        The level of a series that ranks above all the others.

    Examples
    --------
    >>> calibration = np.arange(1.0, 101.0)[:, None].repeat(2, axis=1)
    >>> TQAB().calibrate_many(calibration, [[0.5, 0.5], [200, 200]]).level.round(3)
    array([[0.909, 0.9  ],
           [0.909, 0.99 ]])
    """

    def __init__(
        self, alpha: float = 0.1, beta: float = RESIDUAL_DECAY, max_level: float = 0.99
    ) -> None:
        super().__init__(alpha)
        if not (alpha < 0.5 and 0 <= beta <= 1 and 0 < max_level <= 1):
            raise ValueError(
                "alpha must be below 0.5, and beta and max_level between 0 and 1, "
                f"not {alpha}, {beta} and {max_level}"
            )
        self.beta = float(beta)
        self.max_level = max_level

    def _allocate_state(self, calibration_count: int, test_count: int) -> None:
        self._decayed_scores = np.full(calibration_count + test_count, np.nan)

    def _compute_radii(self, calibration: _Matrix, test: _Matrix) -> Radii:
        calibration_count = len(calibration)
        rank = _compute_decayed_ranks(
            np.concatenate((calibration, test)), calibration_count, self.beta, self._decayed_scores
        )
        base_level = (1 - self.alpha) * (calibration_count + 1) / calibration_count
        gain = max(self.max_level - base_level, 0) / self.alpha
        shift = np.nan_to_num(compute_tqa_budget(rank.ravel(), self.alpha)).reshape(rank.shape)
        level = base_level + gain * shift
        if base_level > 1 + ROUNDING_TOLERANCE:
            return Radii(np.full(test.shape, np.inf), level, rank)
        position = level.clip(0, 1) * (calibration_count - 1)
        sorted_scores = np.sort(calibration, axis=0)
        low, high = (
            np.take_along_axis(sorted_scores, round_position(position).astype(int), axis=0)
            for round_position in (np.floor, np.ceil)
        )
        return Radii(low + position % 1 * (high - low), level, rank)


class TQAE(_AlignedMethod):
    """TQA-E: each series' level rises when it is missed, and falls slowly while it is covered.

    Whatever the data, a series' miss rate over T steps is at most alpha + (alpha + gamma) /
    (gamma T). This requires infinite radii, which follow a few consecutive misses.

    Parameters
    ----------
    alpha : float
        The target miss rate.
    gamma : float
        The step size of the feedback.
    decay_below_zero : bool
        Pull a negative miss rate back towards alpha, as the authors' code does by default. Their
        paper and experiments do not, and the bound above needs it off.

    Examples
    --------
    >>> calibration = np.arange(1.0, 101.0)[:, None].repeat(4, axis=1)
    >>> TQAE().calibrate_many(calibration, [[200, 200, 200, 200]]).radius
    array([[ 91.,  96., 100.,  inf]])
    """

    def __init__(
        self, alpha: float = 0.1, gamma: float = 0.05, decay_below_zero: bool = False
    ) -> None:
        super().__init__(alpha)
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma must be above 0 and at most 1, not {gamma}")
        self.gamma = float(gamma)
        self.decay_below_zero = decay_below_zero

    def _allocate_state(self, calibration_count: int, test_count: int) -> None:
        self._miss_rates = np.full(test_count, self.alpha)

    def _compute_radii(self, calibration: _Matrix, test: _Matrix) -> Radii:
        floor = 0.0 if self.decay_below_zero else -np.inf
        sorted_scores = _sort_with_infinity(calibration)
        return Radii(
            *_run_feedback(sorted_scores, test, self._miss_rates, self.alpha, self.gamma, floor)
        )


@kernel
def _compute_decayed_ranks(
    scores: Array, calibration_count: int, beta: float, decayed_scores: Array
) -> Array:
    """Return the rank of each test series' decayed score among the calibration series, by step.

    The first `calibration_count` rows of `scores` are the calibration series. `decayed_scores` is
    updated in place, and is NaN before the first step.
    """
    ranks = np.full((len(scores) - calibration_count, scores.shape[1]), np.nan)
    for step in range(scores.shape[1]):
        if np.isnan(decayed_scores[0]):
            decayed_scores[:] = 0
        else:
            sorted_scores = np.sort(decayed_scores[:calibration_count])
            for series in range(len(ranks)):
                ranks[series, step] = (
                    np.searchsorted(sorted_scores, decayed_scores[calibration_count + series])
                    / calibration_count
                )
        for series in range(len(scores)):
            decayed_scores[series] = beta * decayed_scores[series] + scores[series, step]
    return ranks


@kernel
def _run_feedback(
    sorted_scores: Array, test: Array, miss_rates: Array, alpha: float, gamma: float, floor: float
) -> tuple[Array, Array]:
    """Return TQA-E's radii and levels by [series, step], and update `miss_rates` in place."""
    radius, level = np.empty(test.shape), np.empty(test.shape)
    calibration_count = len(sorted_scores) - 1
    for series, step in np.ndindex(test.shape):
        level[series, step] = 1 - miss_rates[series]
        index = int(np.ceil(level[series, step] * calibration_count - ROUNDING_TOLERANCE))
        radius[series, step] = sorted_scores[min(max(index, 0), calibration_count), step]
        missed = test[series, step] > radius[series, step]
        miss_rates[series] = update_miss_rate(miss_rates[series], missed, alpha, gamma, floor)
    return radius, level


def _sort_with_infinity(calibration: _Matrix) -> _Matrix:
    return np.vstack((np.sort(calibration, axis=0), np.full(calibration.shape[1], np.inf)))


def validate_scores(name: str, values: ArrayLike) -> _Matrix:
    """Return `values` as a matrix of absolute errors, or raise a `ValueError` about `name`."""
    scores = np.array(values, np.float64, order="C")
    if scores.ndim != 2 or not len(scores):
        raise ValueError(f"{name} must be scores by [series, step], not of shape {scores.shape}")
    is_valid = (scores >= 0) & (scores < MAX_MAGNITUDE)
    if not is_valid.all():
        raise ValueError(
            f"{name} must be absolute errors below {MAX_MAGNITUDE:g}, not {scores[~is_valid][0]}"
        )
    return scores
