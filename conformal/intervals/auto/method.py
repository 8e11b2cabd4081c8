"""The default method: scaled residuals, a Hopfield memory, and TQA-E feedback on each tail.

1. The corrector shifts the interval's center, if the forecast is supplied or has features.
2. Two regressions predict the scale and the skew of the residual.
3. A score is a residual over its predicted scale. The memory weights past scores by the
   similarity of their contexts. A new series may read its cohort's memory instead.
4. Each bound is a weighted quantile of the scores, at a miss rate that feedback adjusts.

The residuals of h-step forecasts are autocorrelated, so misses come in runs. `overlap`, the square
root of h, is the number of them that count as one observation. Without it, one run of misses
would widen the intervals for days. docs/methods.md has the equations.
"""

from typing import Annotated, Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ...jit import Array, kernel
from ...numerics.intrinsics import prefetch_row
from ...numerics.least_squares import (
    Regression,
    apply_gain,
    create_regression_dtype,
    predict_linear,
    update_least_squares,
)
from ...numerics.outliers import detect_inflated_scale, detect_sentinel, reset_row
from ...numerics.score_buffer import get_score_count
from ...numerics.smoothing import clip_symmetric
from ...numerics.time_bins import get_profile_time
from ...rows import Rows, StateComponent, prefix_keys
from ...typed_records import Float32, Struct, StructArray, create_dtype
from ..base import (
    Band,
    KernelArguments,
    Level,
    Method,
    Operation,
    PendingPredictions,
    enforce_nesting,
    record_outcome,
    update_capped_adjustment,
)
from .cohort_memory import count_cohort_memories, get_cohort_score_factor, insert_cohort_score
from .context_blocks import CONTEXT_BLOCK_DTYPE
from .corrector import ForecastCorrector
from .hopfield import (
    HOPFIELD_CAPACITY,
    HOPFIELD_DTYPE,
    Hopfield,
    compute_attention_weights,
    compute_score_bound,
    insert_keyed_score,
)
from .prediction_context import PREDICTION_CONTEXT_DTYPE, PredictionContext
from .residual_stats import ResidualStats, compute_spread_ratio, is_outlier, update_residual_stats
from .scale_features import (
    SCALE_FEATURE_COUNT,
    compute_attention_key,
    compute_max_scale,
    compute_scale_features,
)
from .value_support import get_value_limits, round_to_grid

MIN_SCORE_COUNT = 10
"""Tuned. The scores needed for a quantile."""
WARM_UP = 30
"""Tuned. The readings needed for a calibrated interval; a small alpha needs more."""
WARM_UP_PER_STEP = 12
"""Tuned. Further readings per step of horizon, because overlapping residuals are dependent."""

FEEDBACK_STEP = 0.06
"""Tuned. The step size of TQA-E, as a share of the tail's target miss rate."""
MAX_ADJUSTMENT = 0.7
"""Tuned. The limit on a positive adjustment, as a share of that rate. Ties would raise it."""
COVERAGE_MARGIN, PRIOR_MISS_COUNT = 0.4, 5
"""Tuned. Feedback aims 0.4 standard errors below the target miss rate, so that short series meet
it too. That standard error starts from a sample size at which 5 misses are expected."""

# Tuned: the scale and skew regressions.
PRIOR_VARIANCE, DRIFT_VARIANCE = 0.01, 1e-6
TIED_NOISE_FACTOR = 10.0
SKEW_GAIN = 0.4
MAX_LOG_SCALE_RATIO, MAX_SKEW = 6.0, 0.6
MAX_STORED_SCORE, MAX_GRADIENT_SCORE = 30.0, 4.0

MAX_OFFSET_RATIO, MAX_OFFSET_TAIL_FACTOR = 1.4, 0.03
"""Tuned. A bound is within `max_scale` * (1.4 + 0.03 / miss rate) of the center. Otherwise the
large score at the start of a burst would be multiplied by the large scale during it."""


class Model(Struct):
    """The learned parameters of one calibrator."""

    scale_regression: Regression  # predicts log(scale / medium_ewma)
    skew_weights: Annotated[Array, "f4", SCALE_FEATURE_COUNT]  # updated with that one's gain
    hopfield: Hopfield


class CalibratorState(Struct):
    """The state of `auto` for one series at one horizon."""

    model: Model
    residual_stats: ResidualStats


class _Attention(NamedTuple):
    """The results of `compute_attention_weights`, and the multiplier for the memory's scores."""

    weights: Array
    total_weight: float
    query_weight: float
    score_factor: float


MODEL_DTYPE = create_dtype(
    Model, scale_regression=create_regression_dtype(SCALE_FEATURE_COUNT), hopfield=HOPFIELD_DTYPE
)
CALIBRATOR_DTYPE = create_dtype(CalibratorState, model=MODEL_DTYPE)


class AutoMethod(Method):
    """The `auto` method.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates, in increasing order.
    """

    correction_context_dtype = CONTEXT_BLOCK_DTYPE

    def __init__(self, alphas: NDArray[np.float64]) -> None:
        super().__init__(alphas, CALIBRATOR_DTYPE, PREDICTION_CONTEXT_DTYPE)
        self.corrector = ForecastCorrector()
        self.cohort_memories = Rows(HOPFIELD_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            **super().get_state(),
            "cohort_memories": self.cohort_memories,
            **prefix_keys("corrector", self.corrector),
        }

    @override
    def run_operations(
        self, operations: NDArray[Any], features: NDArray[np.float64], pending: PendingPredictions
    ) -> NDArray[Any]:
        self.corrector.correct_forecasts(operations, features, pending)
        return super().run_operations(operations, features, pending)

    @override
    def reset_calibrators(self, calibrator_indices: NDArray[np.integer]) -> None:
        super().reset_calibrators(calibrator_indices)
        self.corrector.reset_calibrators(calibrator_indices)

    @override
    def reset_cohorts(self, cohort_horizon_indices: NDArray[np.integer]) -> None:
        self.cohort_memories.clear(cohort_horizon_indices)

    def _run_kernel(self, arguments: KernelArguments) -> None:
        cohort_memories = self.cohort_memories.reach(count_cohort_memories(arguments.operations))
        _run_operations(self.calibrator_states.array, cohort_memories, arguments)


@kernel
def _run_operations(
    states: Array, cohort_memories: StructArray[Hopfield], arguments: KernelArguments
) -> None:
    """Run `arguments.operations` in order, modifying `states` and `cohort_memories`.

    A prediction estimates the residual's scale, weights past scores by attention, and takes a
    weighted quantile for each tail. The scores are the cohort's while `get_cohort_score_factor` is
    nonzero. An update adjusts each tail's miss rate, then trains the calibrator.
    """
    alphas, operations, _, levels, bands, contexts, outcomes = arguments
    weights = np.empty(HOPFIELD_CAPACITY, np.int32)
    for i in range(len(operations)):
        operation: Operation = operations[i]
        if (
            i + 2 < len(operations)
            and operations[i + 2].calibrator_index != operations[i + 1].calibrator_index
        ):
            prefetch_row(states, operations[i + 2].calibrator_index, states.itemsize)
        if operation.prediction_index < 0:
            continue
        state: CalibratorState = states[operation.calibrator_index]
        context: PredictionContext = contexts[operation.prediction_index]
        stats = state.residual_stats
        overlap: Any = np.float32(np.sqrt(max(operation.horizon, 1)))
        if operation.should_predict:
            _predict_scales(state, operation, context)
            memory = state.model.hopfield
            cohort_factor = get_cohort_score_factor(cohort_memories, operation, stats, memory)
            if cohort_factor:
                memory = cohort_memories[operation.cohort_horizon_index]
            total_weight, query_weight = compute_attention_weights(memory, context.key, weights)
            attention = _Attention(weights, total_weight, query_weight, cohort_factor or 1.0)
            forecast = operation.forecast
            if not operation.is_supplied:
                floor, ceiling = get_value_limits(stats.support)
                forecast = min(max(forecast, floor), ceiling)
            for a in range(len(alphas)):
                band = bands[operation.prediction_index, a]
                level = levels[operation.calibrator_index, a]
                tail_alpha = alphas[a] / 2
                band.forecast = forecast
                band.lower, band.upper = _compute_bounds(
                    stats, context, memory, attention, overlap, tail_alpha, level
                )
                warm_up = max(WARM_UP, 1 / tail_alpha) + WARM_UP_PER_STEP * (operation.horizon - 1)
                band.calibrated = band.upper < np.inf and stats.count >= warm_up
            enforce_nesting(bands, operation.prediction_index)
        # A sentinel value is reported as a miss, but updates neither the model nor the feedback.
        should_learn = operation.should_update and not _detect_sentinel_value(
            stats, context, operation.value
        )
        for a in range(len(alphas)):
            band = bands[operation.prediction_index, a]
            level = levels[operation.calibrator_index, a]
            if should_learn and band.upper < np.inf:
                _update_adjustments(level, band, operation.value, alphas[a] / 2, overlap)
            record_outcome(operation, band, level, outcomes[i, a])
        if should_learn:
            _update_state(states, cohort_memories, operation, context, overlap)


@kernel
def _detect_sentinel_value(stats: ResidualStats, context: PredictionContext, value: float) -> bool:
    scale = (context.lower_scale + context.upper_scale) / 2
    is_candidate = is_outlier(stats, value - context.center, scale)
    return is_candidate and detect_sentinel(stats.sentinel, value, stats.count)


@kernel
def _predict_scales(
    state: CalibratorState, operation: Operation, context: PredictionContext
) -> None:
    """Fill `context` with the center, features, key and predicted scales for `operation`."""
    stats, model = state.residual_stats, state.model
    context.center = operation.forecast + operation.shift
    context.spread = operation.spread
    context.lower_scale = context.upper_scale = context.max_scale = 0.0
    if stats.nonzero_count:
        compute_scale_features(stats, operation, context.center, context.scale_features)
        log_ratio = predict_linear(model.scale_regression.weights, context.scale_features)
        scale = stats.medium_ewma * np.exp(clip_symmetric(log_ratio, MAX_LOG_SCALE_RATIO))
        time = get_profile_time(operation)
        max_scale = compute_max_scale(stats, time)
        scale = min(scale, max_scale)
        compute_attention_key(stats, context.scale_features, scale, time, context.key)
        spread_ratio = compute_spread_ratio(stats, operation.spread)
        scale *= spread_ratio
        context.max_scale = max_scale * spread_ratio
        skew = clip_symmetric(predict_linear(model.skew_weights, context.scale_features), MAX_SKEW)
        context.lower_scale, context.upper_scale = scale * (1 - skew), scale * (1 + skew)


@kernel
def _compute_bounds(
    stats: ResidualStats,
    context: PredictionContext,
    memory: Hopfield,
    attention: _Attention,
    overlap: Float32,
    tail_alpha: float,
    level: Level,
) -> tuple[float, float]:
    """Return both results of `_compute_bound`, clipped to the series' floor and ceiling."""
    if get_score_count(memory.score_buffer) < MIN_SCORE_COUNT and stats.count < WARM_UP:
        return -np.inf, np.inf
    lower = _compute_bound(
        stats, context, memory, attention, overlap, tail_alpha, level.lower_adjustment, -1
    )
    upper = _compute_bound(
        stats, context, memory, attention, overlap, tail_alpha, level.upper_adjustment, 1
    )
    floor, ceiling = get_value_limits(stats.support)
    # A limit applies only while that tail's adjusted miss rate is positive.
    if tail_alpha + level.lower_adjustment > 0:
        lower, upper = max(lower, floor), max(upper, floor)
    if tail_alpha + level.upper_adjustment > 0:
        lower, upper = min(lower, ceiling), min(upper, ceiling)
    return min(lower, upper), max(lower, upper)


@kernel
def _compute_bound(
    stats: ResidualStats,
    context: PredictionContext,
    memory: Hopfield,
    attention: _Attention,
    overlap: Float32,
    tail_alpha: float,
    adjustment: float,
    side: int,
) -> float:
    """Return one bound of an interval.

    Parameters
    ----------
    stats, context
        The calibrator's statistics, and the result of `_predict_scales`.
    memory, attention
        The scores and their weights.
    overlap : float32
        The square root of the horizon.
    tail_alpha : float
        The target miss rate of one tail.
    adjustment : float
        Feedback on that rate. Any part below -`tail_alpha` / horizon moves the bound outwards
        directly, so that the bound stays finite.
    side : int
        -1 for the lower bound, or 1 for the upper.
    """
    rate_adjustment = max(adjustment, -tail_alpha / overlap**2)
    miss_rate = tail_alpha + rate_adjustment
    if get_score_count(memory.score_buffer) >= MIN_SCORE_COUNT:
        score = attention.score_factor * compute_score_bound(
            memory,
            attention.weights,
            attention.total_weight,
            attention.query_weight * overlap,
            tail_alpha,
            miss_rate,
            side,
        )
    else:  # Nearly all residuals were zero, so assume a Laplace tail.
        score = -side * np.log(tail_alpha)
    scale = context.upper_scale if score > 0 else context.lower_scale
    offset = score * scale
    if miss_rate > 0:
        max_ratio = MAX_OFFSET_RATIO + MAX_OFFSET_TAIL_FACTOR / miss_rate
        offset = clip_symmetric(offset, context.max_scale * max_ratio)
    offset += side * (rate_adjustment - adjustment) / tail_alpha * (scale + abs(offset)) / 2
    return round_to_grid(stats.support, context.center + offset, side)


@kernel
def _update_adjustments(
    level: Level, band: Band, value: float, tail_alpha: float, overlap: Float32
) -> None:
    """Take one TQA-E step on each tail of `level`."""
    sample_size = level.scored_count / overlap + PRIOR_MISS_COUNT / tail_alpha
    target_miss_rate = tail_alpha - COVERAGE_MARGIN * np.sqrt(tail_alpha / sample_size)
    step_size = FEEDBACK_STEP * tail_alpha / np.sqrt(overlap)
    max_adjustment = MAX_ADJUSTMENT * tail_alpha
    level.lower_adjustment = update_capped_adjustment(
        level.lower_adjustment, step_size, target_miss_rate, value < band.lower, max_adjustment
    )
    level.upper_adjustment = update_capped_adjustment(
        level.upper_adjustment, step_size, target_miss_rate, value > band.upper, max_adjustment
    )


@kernel
def _update_state(
    states: StructArray[CalibratorState],
    cohort_memories: StructArray[Hopfield],
    operation: Operation,
    context: PredictionContext,
    overlap: Float32,
) -> None:
    """Update the calibrator's memory, regressions and statistics with `operation.value`."""
    state = states[operation.calibrator_index]
    stats, model = state.residual_stats, state.model
    residual = operation.value - context.center
    scale = (context.lower_scale + context.upper_scale) / 2
    is_tied = operation.value == stats.support.last_value
    baseline_scale = stats.slow_ewma * compute_spread_ratio(stats, context.spread)
    if not is_tied and detect_inflated_scale(stats, residual, baseline_scale):
        _discard_value_state(states, operation)
        scale = 0.0
    if scale:
        score = residual / (context.upper_scale if residual > 0 else context.lower_scale)
        stored_score = clip_symmetric(score, MAX_STORED_SCORE)
        insert_keyed_score(model.hopfield, context.key, stored_score)
        insert_cohort_score(cohort_memories, operation, stats, context.key, stored_score)
        # The gradient of the Laplace log-likelihood with respect to the log of the scale.
        scale_gradient = min(abs(score), MAX_GRADIENT_SCORE) - 1
        noise = overlap * (TIED_NOISE_FACTOR if is_tied else 1.0)
        update_least_squares(
            model.scale_regression,
            context.scale_features,
            scale_gradient,
            noise,
            PRIOR_VARIANCE,
            DRIFT_VARIANCE,
        )
        skew_gradient = SKEW_GAIN * np.sign(score) * scale_gradient
        apply_gain(model.scale_regression, model.skew_weights, skew_gradient)
    update_residual_stats(stats, operation, residual, scale, context.spread)


@kernel
def _discard_value_state(states: StructArray[CalibratorState], operation: Operation) -> None:
    """Reset all that depends on values. `count` is kept, so the status does not revert."""
    stats = states[operation.calibrator_index].residual_stats
    count, spread_count = stats.count, stats.spread_count
    log_gap_ewma, log_spread_ewma = stats.log_gap_ewma, stats.log_spread_ewma
    last_time, previous_time = stats.last_times[0], stats.last_times[1]
    reset_row(states, operation.calibrator_index)
    stats.count, stats.spread_count = count, spread_count
    stats.log_gap_ewma, stats.log_spread_ewma = log_gap_ewma, log_spread_ewma
    stats.last_times[0], stats.last_times[1] = last_time, previous_time
    stats.value_mean = operation.value
