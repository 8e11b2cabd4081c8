"""Joint bands as published, for a calibration set of whole paths.

`intervals/joint.py` has the online forms.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..limits import validate_alphas
from .tqa import CohortSplit, validate_scores

RANKING_FRACTION = 0.6
"""The fraction of the paths that CopulaCPTS uses to rank each step's scores."""


def bonferroni_radii(scores: ArrayLike, alpha: float = 0.1) -> NDArray[np.float64]:
    """Return CF-RNN's radius for each step: split conformal prediction at alpha / H.

    A new path that is exchangeable with `scores` stays within all H radii with probability
    1 - alpha or more. Stankeviciute, Alaa and van der Schaar, *Conformal Time-Series Forecasting*.

    Parameters
    ----------
    scores : array_like of shape (paths, H)
        Absolute errors. Fewer than H / alpha - 1 paths give infinite radii.
    alpha : float
        The target miss rate of a whole path.

    Examples
    --------
    >>> bonferroni_radii([[1, 10], [2, 30], [3, 20]], alpha=0.5)
    array([ 3., 30.])
    """
    scores = validate_scores("scores", scores)
    split = CohortSplit(validate_alphas([alpha])[0] / scores.shape[1])
    return split.calibrate_many(scores, scores[:1]).radius[0]


def copula_radii(scores: ArrayLike, alpha: float = 0.1, seed: int = 0) -> NDArray[np.float64]:
    """Return CopulaCPTS's radius for each step, which is narrower if steps are correlated.

    A random 60% of the paths rank each step's scores, and the rest choose the rank to reach. Sun
    and Yu (*Copula Conformal Prediction for Multi-step Time Series Forecasting*, 2024) search for
    a rank per step by gradient descent. One common rank needs no search and is exactly valid. The
    radii are infinite if that rank exceeds the number of ranking paths.

    Parameters
    ----------
    scores, alpha
        As for `bonferroni_radii`, with the same guarantee.
    seed : int
        Seeds the random split.

    Examples
    --------
    >>> errors = np.random.default_rng(0).normal(size=(2000, 24)).cumsum(1)
    >>> bool((copula_radii(abs(errors)) < bonferroni_radii(abs(errors))).all())
    True
    """
    scores = np.random.default_rng(seed).permutation(validate_scores("scores", scores))
    ranking_scores, calibration_scores = np.split(scores, [int(RANKING_FRACTION * len(scores))])
    sorted_scores = np.vstack((np.sort(ranking_scores, axis=0), np.full(scores.shape[1], np.inf)))
    ranks = np.max(
        list(map(np.searchsorted, sorted_scores.T, calibration_scores.T, strict=True)), axis=0
    )
    return sorted_scores[int(min(CohortSplit(alpha).predict_many(ranks)[0], len(ranking_scores)))]
