"""Joint bands on a stream: CopulaCPTS and the Bonferroni correction, over any method's bands.

A *path* is the intervals for steps 1 to H from one origin. A value's score is its distance from
the midpoint of its step's band, in a unit that grows with that band. Its *surprisal* is minus the
log of the share of that step's recent scores that were at least as large. A joint band extends to
the same surprisal at every step. For Bonferroni that is log(H / alpha). For CopulaCPTS it is the
1 - alpha quantile of the largest surprisal along past paths. Differences from Sun and Yu (2024):

- A score is ranked before it is stored, which replaces their two calibration sets.
- The largest scores are too few to rank by, so the tail is modeled as a power law.
- One series' paths overlap, so they are dependent. The surprisal starts at Bonferroni's and moves
  towards their quantile, and feedback on whole paths adjusts it.
"""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.score_buffer import (
    ScoreBuffer,
    compute_weighted_quantile,
    create_score_buffer_dtype,
    get_score_count,
    insert_score,
)
from ..rows import Rows, StateComponent, Stateful
from ..typed_records import Int32, Struct, StructArray, create_dtype
from .base import Operation, Outcome, enforce_nesting, get_scoring_mask, is_covered, is_scoring

CAPACITY = 512
MIN_SCORE_COUNT = 20
"""Tuned. The scores that a step needs for a finite joint band."""
WIDTH_WINDOW = 100
"""Tuned. The effective number of half-widths in a step's baseline."""
BASELINE_WIDTH_SHARE = 0.5
"""Tuned. A score's unit is its band's half-width, plus this share of the step's baseline."""
TAIL_SHARE, TAIL_EXPONENT = 0.05, 3.0
"""Tuned. This share of the largest scores is modeled by a power law with this exponent."""
MIN_TAIL_THRESHOLD, MAX_SCORE = 1e-3, 1e6
FEEDBACK_STEP = 0.2
"""Tuned. In surprisal, summed over the H overlapping paths that one outlier causes to miss."""
MIN_ADJUSTMENT = -1.0
"""Tuned. Tied values would otherwise lower the adjustment indefinitely."""


class StepState(Struct):
    """The scores of one series, alpha and step."""

    score_buffer: ScoreBuffer
    baseline_width: float  # the moving average of the half-width


class Path(Struct):
    """A path whose values are arriving."""

    origin: int  # the series' value count when the path was predicted
    surprisal: float  # the largest so far
    step_count: Int32  # scored so far
    missed: bool
    deferred_prediction_index: Int32  # of step H, if its update is deferred; otherwise 0


class SeriesState(Struct):
    """The completed paths of one series and alpha."""

    score_buffer: ScoreBuffer  # of path surprisals
    adjustment: float  # added to the surprisal by feedback
    value_count: int
    time: int  # of the latest value


class PendingBand(Struct):
    """A published joint band that awaits its value."""

    lower: float
    upper: float
    scale: float  # the unit of its score; infinite if the method's band was
    path_surprisal: float  # if `ends_path`, the result of that path, kept until the update
    path_missed: bool
    ends_path: bool


class JointOutcome(Struct):
    """The joint band of one operation at one alpha."""

    lower: float
    upper: float
    ended: bool  # the operation completed a path
    covered: bool  # every value of that path was covered


_SCORE_BUFFER_DTYPE = create_score_buffer_dtype(CAPACITY, "f4")
STEP_STATE_DTYPE = create_dtype(StepState, score_buffer=_SCORE_BUFFER_DTYPE)
PATH_DTYPE = create_dtype(Path)
SERIES_STATE_DTYPE = create_dtype(SeriesState, score_buffer=_SCORE_BUFFER_DTYPE)
PENDING_BAND_DTYPE = create_dtype(PendingBand)
JOINT_OUTCOME_DTYPE = create_dtype(JointOutcome)


class _JointArrays(NamedTuple):
    series_states: Array  # [slot, alpha]
    step_states: Array  # [slot, alpha, horizon - 1]
    paths: Array  # [slot, alpha, origin % H]
    pending_bands: Array  # [prediction index, alpha]


class JointBands(Stateful):
    """Computes joint bands for each series from that series' own paths.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates for whole paths, in increasing order.
    horizon : int
        The number of steps in a path.
    copula : bool
        Whether to use CopulaCPTS rather than the Bonferroni correction.
    """

    def __init__(self, alphas: NDArray[np.float64], horizon: int, copula: bool) -> None:
        self.alphas = alphas
        self.copula = copula
        self.series = Rows(SERIES_STATE_DTYPE, len(alphas))
        self.calibrator_states = Rows(STEP_STATE_DTYPE, len(alphas), horizon)
        self.paths = Rows(PATH_DTYPE, len(alphas), horizon)
        self.predictions = Rows(PENDING_BAND_DTYPE, len(alphas))

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "series": self.series,
            "calibrator_states": self.calibrator_states,
            "paths": self.paths,
            "predictions": self.predictions,
        }

    def compute_bands(
        self, operations: Array, outcomes: Array, slots: NDArray[np.int32]
    ) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
        """Run `operations` in order.

        Parameters
        ----------
        operations, outcomes : ndarray
            The argument and the result of `Method.run_operations`.
        slots : ndarray
            The series of each `record_index`.

        Returns
        -------
        predicted, scored : dict of str to ndarray
            Columns with a row per alpha for each operation that predicts, and that scores.
            `scored["path_covered"]` is None except for the last value of a complete path.
        """
        series_count = int(slots.max(initial=-1)) + 1
        arrays = _JointArrays(
            self.series.reach(series_count),
            self.calibrator_states.reach(series_count),
            self.paths.reach(series_count),
            self.predictions.reach(int(operations["prediction_index"].max(initial=-1)) + 1),
        )
        results: Array = np.zeros(outcomes.shape, JOINT_OUTCOME_DTYPE)
        _run_operations(arrays, self.alphas, self.copula, operations, outcomes, slots, results)
        predicted = results[operations["should_predict"]].ravel()
        scored = results[get_scoring_mask(operations)].ravel()
        covered = np.where(scored["ended"], scored["covered"], np.array(None))
        return _get_columns(predicted), _get_columns(scored) | {"path_covered": covered}

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Return the series at `slots` to their initial state."""
        for rows in (self.series, self.calibrator_states, self.paths):
            rows.clear(slots)


def _get_columns(results: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {"joint_lower": results["lower"], "joint_upper": results["upper"]}


@kernel
def _run_operations(
    arrays: _JointArrays,
    alphas: Array,
    copula: bool,
    operations: StructArray[Operation],
    outcomes: StructArray[Outcome],
    slots: Array,
    results: StructArray[JointOutcome],
) -> None:
    """Run `operations` in order, modifying `arrays` and filling `results`.

    A prediction stores a joint band. Scoring extends the path that the value belongs to, and leaves
    a complete path's result in its last band. An update learns the step's score and that result.
    """
    series_states, step_states, paths, pending_bands = arrays
    horizon = step_states.shape[2]
    for i in range(len(operations)):
        operation = operations[i]
        slot = slots[operation.record_index]
        if operation.should_predict:
            for a, alpha in enumerate(alphas):
                surprisal = np.log(horizon / alpha)
                if copula:
                    surprisal = _compute_copula_surprisal(
                        series_states[slot, a], alpha, horizon, surprisal
                    )
                _predict_band(
                    step_states[slot, a, operation.horizon - 1],
                    outcomes[i, a],
                    surprisal,
                    pending_bands[operation.prediction_index, a],
                )
            enforce_nesting(pending_bands, operation.prediction_index)
        for a, alpha in enumerate(alphas):
            series: SeriesState = series_states[slot, a]
            result = results[i, a]
            is_new_time = not operation.steps_behind and operation.time != series.time
            if is_scoring(operation) and is_new_time:
                series.value_count += 1
                series.time = operation.time
            if operation.prediction_index < 0:
                result.lower = result.upper = np.nan
                continue
            band: PendingBand = pending_bands[operation.prediction_index, a]
            result.lower, result.upper = band.lower, band.upper
            if band.scale == np.inf:
                continue
            step: StepState = step_states[slot, a, operation.horizon - 1]
            if is_scoring(operation):
                origin = series.value_count - operation.steps_behind - operation.horizon
                path: Path = paths[slot, a, origin % horizon]
                if path.origin != origin:
                    _reset_path(path, origin)
                if operation.is_deferred and operation.horizon == horizon:
                    path.deferred_prediction_index = operation.prediction_index
                _extend_path(path, step, outcomes[i, a], band, operation.value)
                if path.step_count == horizon:
                    result.ended = True
                    result.covered = not path.missed
                    path.step_count = 0
                    last_index = path.deferred_prediction_index or operation.prediction_index
                    last_band: PendingBand = pending_bands[last_index, a]
                    last_band.path_surprisal = path.surprisal
                    last_band.path_missed = path.missed
                    last_band.ends_path = True
            if operation.should_update:
                _update_step(step, outcomes[i, a], band, operation.value)
                if band.ends_path:
                    insert_score(series.score_buffer, band.path_surprisal)
                    change = FEEDBACK_STEP / horizon * (band.path_missed - alpha)
                    series.adjustment = max(series.adjustment + change, MIN_ADJUSTMENT)


@kernel
def _compute_copula_surprisal(
    series: SeriesState, alpha: float, horizon: int, bonferroni_surprisal: float
) -> float:
    """Return the quantile of path surprisals, shrunk towards Bonferroni's, plus feedback."""
    path_count = get_score_count(series.score_buffer)
    quantile = compute_weighted_quantile(series.score_buffer, None, alpha * (path_count + 1) - 1, 1)
    weight = path_count / (path_count + horizon / alpha)
    reduction = weight * min(quantile - bonferroni_surprisal, 0.0)
    return bonferroni_surprisal + reduction + series.adjustment


@kernel
def _predict_band(step: StepState, marginal: Outcome, surprisal: float, band: PendingBand) -> None:
    """Fill `band`, so that it extends to `surprisal` and contains the method's `marginal` band.

    `surprisal` is minus the log of the share of the scores in `step` that lie outside the band. The
    band is infinite if `marginal` is, or while `step` has fewer than `MIN_SCORE_COUNT` scores.
    """
    band.lower, band.upper = -np.inf, np.inf
    band.scale = np.inf
    band.ends_path = False
    midpoint = (marginal.lower + marginal.upper) / 2
    half_width = abs(marginal.upper - marginal.lower) / 2
    if half_width < np.inf:
        band.scale = half_width + BASELINE_WIDTH_SHARE * step.baseline_width
        if get_score_count(step.score_buffer) >= MIN_SCORE_COUNT:
            radius = _invert_surprisal(step.score_buffer, surprisal) * band.scale
            band.lower = min(midpoint - radius, marginal.lower)
            band.upper = max(midpoint + radius, marginal.upper)


@kernel
def _compute_score(marginal: Outcome, band: PendingBand, value: float) -> tuple[float, float]:
    """Return the absolute error of `value` from the midpoint of `marginal`, and its score."""
    error = abs(value - (marginal.lower + marginal.upper) / 2)
    return error, float(np.float32(min(error / band.scale, MAX_SCORE) if error else 0.0))


@kernel
def _reset_path(path: Path, origin: int) -> None:
    path.origin = origin
    path.surprisal = 0.0
    path.step_count = 0
    path.missed = False
    path.deferred_prediction_index = 0


@kernel
def _extend_path(
    path: Path, step: StepState, marginal: Outcome, band: PendingBand, value: float
) -> None:
    if band.upper < np.inf:
        _, score = _compute_score(marginal, band, value)
        path.surprisal = max(path.surprisal, _compute_surprisal(step.score_buffer, score))
        path.missed |= not is_covered(band, value)
        path.step_count += 1


@kernel
def _update_step(step: StepState, marginal: Outcome, band: PendingBand, value: float) -> None:
    """Insert the score of `value` into `step`, and update its baseline width."""
    error, score = _compute_score(marginal, band, value)
    insert_score(step.score_buffer, score)
    # The error counts too, or a mostly constant series would have a baseline, and a unit, of 0.
    clipped_error = min(error, WIDTH_WINDOW * (step.baseline_width or error))
    width = max((marginal.upper - marginal.lower) / 2, clipped_error)
    step.baseline_width += (width - step.baseline_width) / min(
        step.score_buffer.count, WIDTH_WINDOW
    )


@kernel
def _find_tail_threshold(buffer: ScoreBuffer) -> tuple[float, float]:
    """Return the score at which the power law starts, and its surprisal."""
    score_count = get_score_count(buffer)
    near_zero_count = np.searchsorted(buffer.scores[:score_count], MIN_TAIL_THRESHOLD)
    tail_count = max(1, int(TAIL_SHARE * (score_count - near_zero_count)))
    threshold = max(buffer.scores[score_count - tail_count], MIN_TAIL_THRESHOLD)
    return threshold, np.log((score_count + 1) / tail_count)


@kernel
def _compute_surprisal(buffer: ScoreBuffer, score: float) -> float:
    """Return minus the log of the share of `buffer` at or above `score`, with a power-law tail."""
    threshold, threshold_surprisal = _find_tail_threshold(buffer)
    if score > threshold:
        return threshold_surprisal + TAIL_EXPONENT * np.log(score / threshold)
    score_count = get_score_count(buffer)
    count_below = np.searchsorted(buffer.scores[:score_count], score)
    return np.log((score_count + 1) / (score_count + 1 - count_below))


@kernel
def _invert_surprisal(buffer: ScoreBuffer, surprisal: float) -> float:
    """Return the score that has `surprisal`."""
    threshold, threshold_surprisal = _find_tail_threshold(buffer)
    if surprisal >= threshold_surprisal:
        return min(threshold * np.exp((surprisal - threshold_surprisal) / TAIL_EXPONENT), MAX_SCORE)
    tail_mass = (get_score_count(buffer) + 1) * np.exp(-surprisal) - 1
    return compute_weighted_quantile(buffer, None, tail_mass, 1)
