"""The records, base class and scoring rule that all interval methods share.

A *calibrator* is the state of one stream of forecasts, such as one series at one horizon.
A prediction reads a calibrator and writes a *pending prediction*: its bands, and the context
that the method needs for the later update. An update reads that and modifies the calibrator.
So an interval cannot depend on its own value, and a value is scored against the published bands
however late it arrives.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol, override

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.smoothing import RESIDUAL_DECAY, update_running_coverage
from ..rows import Rows, StateComponent, Stateful
from ..typed_records import Int16, Int32, Struct, StructArray, create_dtype


class Operation(Struct):
    """One unit of work for one calibrator: a prediction, an update, or both in that order."""

    calibrator_index: Int32
    prediction_index: Int32  # into `PendingPredictions`; -1 for a value without an interval
    record_index: Int32  # the input record, and its row in the feature matrix
    horizon: Int16
    should_predict: bool
    should_update: bool
    is_supplied: bool  # `forecast` is the user's, not a forecaster's
    # With `should_update`: the value was scored earlier. Without: score it now, update later.
    is_deferred: bool
    clock_offset: Int16  # minutes added to `time` for the daily and weekly profiles
    unlearned_count: Int16  # the calibrator's values that are scored but await their update
    steps_behind: Int16  # in a backtest, steps from the target to the series' latest value
    cohort_horizon_index: Int32  # shared by the calibrators of one cohort at one horizon
    time: int  # of the target, in nanoseconds since the Unix epoch
    forecast: float
    spread: float  # the forecaster's estimate of its error scale, or 0
    value: float
    shift: float  # added to `forecast` by methods that correct it
    log_spread_ratio: float  # log of the corrected forecast's uncertainty over its usual level


class Band(Struct):
    """An interval as published, at one alpha."""

    forecast: float
    lower: float
    upper: float
    calibrated: bool  # the calibrator had enough scores for this alpha


class Level(Struct):
    """The feedback state and running statistics of one calibrator at one alpha."""

    lower_adjustment: float  # added by feedback to the lower tail's miss rate
    upper_adjustment: float  # likewise for the upper tail, or for both tails of a symmetric band
    radius: float  # for feedback that adjusts the half-width rather than the miss rate
    coverage: float
    decayed_residual: float
    scored_count: int


class Outcome(Struct):
    """The result of one operation at one alpha: its band, and its `Level` afterwards."""

    forecast: float
    lower: float
    upper: float
    adjustment: float
    coverage: float
    decayed_residual: float
    calibrated: bool
    covered: bool


OPERATION_DTYPE = create_dtype(Operation)
BAND_DTYPE = create_dtype(Band)
LEVEL_DTYPE = create_dtype(Level)
OUTCOME_DTYPE = create_dtype(Outcome)


class Bounds(Protocol):
    """Any record with the two bounds of an interval."""

    lower: float
    upper: float


class PendingPredictions(NamedTuple):
    """The predictions that await their values. The caller of a `Method` owns these arrays.

    Attributes
    ----------
    bands : ndarray of `BAND_DTYPE`
        Indexed by [prediction index, alpha].
    contexts : ndarray of `Method.context_dtype`
        Indexed by prediction index, and initially zero.
    correction_contexts : Rows of `Method.correction_context_dtype`
        Storage that the method allocates from, for contexts of variable size.
    should_free_contexts : bool
        Whether an update frees the prediction's storage. If not, it may be learned again.
    """

    bands: NDArray[Any]
    contexts: NDArray[Any]
    correction_contexts: Rows
    should_free_contexts: bool = True


class KernelArguments(NamedTuple):
    """The arguments that every method's kernel takes. It modifies the last four."""

    alphas: Array
    operations: Array  # of `Operation`
    features: Array  # [record index, feature]
    levels: Array  # of `Level`, [calibrator index, alpha]
    bands: Array  # of `Band`, [prediction index, alpha]
    contexts: Array  # [prediction index]
    outcomes: Array  # of `Outcome`, [operation, alpha]


class Method(Stateful, ABC):
    """An interval method, with the state of any number of calibrators.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates, in increasing order.
    calibrator_dtype, context_dtype : dtype
        The method's record for each calibrator, and for each pending prediction.
    """

    correction_context_dtype = np.dtype(np.uint8)

    def __init__(
        self, alphas: NDArray[np.float64], calibrator_dtype: np.dtype, context_dtype: np.dtype
    ) -> None:
        self.alphas = alphas
        self.context_dtype = context_dtype
        self.calibrator_states = Rows(calibrator_dtype)
        self.levels = Rows(LEVEL_DTYPE, len(self.alphas))

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"calibrator_states": self.calibrator_states, "levels": self.levels}

    def reset_calibrators(self, calibrator_indices: NDArray[np.integer]) -> None:
        """Return the calibrators at `calibrator_indices` to their initial state."""
        self.calibrator_states.clear(calibrator_indices)
        self.levels.clear(calibrator_indices)

    def reset_cohorts(self, cohort_horizon_indices: NDArray[np.integer]) -> None:
        """Delete the local scores pooled at `cohort_horizon_indices`, ignoring unknown indices."""

    def run_operations(
        self, operations: NDArray[Any], features: NDArray[np.float64], pending: PendingPredictions
    ) -> NDArray[Any]:
        """Run `operations` in order.

        Parameters
        ----------
        operations : ndarray of `OPERATION_DTYPE`
            The method may set their `shift` and `log_spread_ratio`.
        features : ndarray
            A row per `record_index`, with NaN for a missing feature. It may have no columns.
        pending : PendingPredictions
            Written by predictions and read by updates.

        Returns
        -------
        ndarray of `OUTCOME_DTYPE`
            Indexed by [operation, alpha].
        """
        calibrator_count = count_calibrators(operations)
        self.calibrator_states.reach(calibrator_count)
        levels = self.levels.reach(calibrator_count)
        outcomes = np.zeros((len(operations), len(self.alphas)), OUTCOME_DTYPE)
        self._run_kernel(
            KernelArguments(
                self.alphas, operations, features, levels, pending.bands, pending.contexts, outcomes
            )
        )
        return outcomes

    def get_feature_keys(self) -> tuple[int, ...] | None:
        """Return the keys of the method's features in order, or None for each series' own."""
        return None

    def load_model(self, model: bytes) -> None:
        """Replace the method's trained model, if it has one."""

    @abstractmethod
    def _run_kernel(self, arguments: KernelArguments, /) -> None:
        """Call the method's kernel."""


def get_scoring_mask(operations: NDArray[Any]) -> NDArray[np.bool_]:
    """Return `is_scoring` for each of `operations`."""
    return operations["should_update"] != operations["is_deferred"]


@kernel
def count_calibrators(operations: Array) -> int:
    """Return one more than the highest calibrator index in `operations`."""
    count = 0
    for operation in operations:
        count = max(count, operation.calibrator_index + 1)
    return count


@kernel
def enforce_nesting(bands: StructArray[Any], prediction_index: int) -> None:
    """Widen each of `bands[prediction_index]` until it contains those of all larger alphas."""
    for a in range(bands.shape[1] - 2, -1, -1):
        outer: Bounds = bands[prediction_index, a]
        inner: Bounds = bands[prediction_index, a + 1]
        outer.lower, outer.upper = min(outer.lower, inner.lower), max(outer.upper, inner.upper)


@kernel
def is_covered(band: Bounds, value: float) -> bool:
    """Return whether `value` is within `band`, bounds included."""
    return band.lower <= value <= band.upper


@kernel
def is_scoring(operation: Operation) -> bool:
    """Return whether `operation` compares a value with its interval, which happens only once."""
    return operation.should_update != operation.is_deferred


@kernel
def update_capped_adjustment(
    adjustment: float,
    step_size: float,
    target_miss_rate: float,
    missed: bool,
    max_adjustment: float,
) -> float:
    """Return `adjustment` after one step of adaptive conformal inference.

    It falls after a miss and rises otherwise. Tied values are always covered, so without
    `max_adjustment` they would raise it indefinitely.
    """
    return min(adjustment + step_size * (target_miss_rate - missed), max_adjustment)


@kernel
def record_outcome(operation: Operation, band: Band, level: Level, outcome: Outcome) -> None:
    """Fill `outcome`. If `operation` scores a value, first update the statistics in `level`."""
    outcome.forecast = band.forecast
    outcome.lower, outcome.upper = band.lower, band.upper
    outcome.calibrated = band.calibrated
    level.scored_count += operation.should_update
    if is_scoring(operation):
        outcome.covered = is_covered(band, operation.value)
        count = level.scored_count + operation.unlearned_count
        level.coverage = update_running_coverage(level.coverage, outcome.covered, count)
        rate = max(1 - RESIDUAL_DECAY, 1 / count)
        absolute_residual = abs(operation.value - band.forecast)
        level.decayed_residual += rate * (absolute_residual - level.decayed_residual)
    outcome.adjustment = level.lower_adjustment + level.upper_adjustment
    outcome.coverage = level.coverage
    outcome.decayed_residual = level.decayed_residual
