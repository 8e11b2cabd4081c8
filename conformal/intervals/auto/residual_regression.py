"""Predicts the residual of one calibrator's forecast from recent values and from features.

A recursive least-squares regression reads `INPUT_COUNT` terms. The first `BASE_TERM_COUNT` come
from the series and its kernel regression. Each feature contributes candidate terms, which enter
by forward selection, so that an irrelevant feature adds almost no variance.

A *query* is the last value, the forecast and the features. The state of its j-th entry is
`columns[column_indices[j]]`.
"""

from typing import Annotated

import numpy as np

from ...jit import Array, kernel
from ...limits import MAX_FEATURES
from ...numerics.least_squares import (
    Regression,
    Shrinkage,
    create_regression_dtype,
    get_shrinkage_factor,
    predict_linear,
    update_least_squares,
    update_shrinkage,
)
from ...numerics.outliers import Sentinel
from ...numerics.smoothing import clip_symmetric, update_ewma
from ...numerics.time_bins import DAY_NS, get_profile_time, get_time_bin
from ...typed_records import Struct, StructArray, create_dtype
from ..base import Operation
from .kernel_regression import (
    MOMENT_RATE,
    TERMS_PER_FEATURE,
    InputColumn,
    KernelEstimate,
    KernelRegression,
    insert_kernel_sample,
    standardize_feature,
)

INPUT_COUNT, BASE_TERM_COUNT = 32, 9
LAST_VALUE_COLUMN, FORECAST_COLUMN, FIRST_FEATURE_COLUMN = range(3)
MAX_INPUT_COLUMNS = FIRST_FEATURE_COLUMN + MAX_FEATURES
MAX_TERM_COUNT = BASE_TERM_COUNT + TERMS_PER_FEATURE * MAX_FEATURES
DAILY_BIN_COUNT = 96

# Tuned: the weight of one observation in each moving average.
RECENT_RATE, BASELINE_RATE, DAILY_PROFILE_RATE = 0.15, 0.01, 0.12
# Tuned: terms are measured in this mixture of the recent and the baseline mean absolute error.
RECENT_ERROR_WEIGHT, BASELINE_ERROR_WEIGHT = 0.4, 0.6

# Tuned: limits that bound the influence of an outlier.
MAX_BASE_TERM, MAX_FEATURE_TERM = 100.0, 20.0
MAX_SPREAD_GROWTH = 2.0
MAX_ERROR_RATIO = 30  # of the mean absolute error
MAX_CHANGE_DEVIATIONS = 20  # of a feature's standard deviation
# Tuned: added to denominators, as shares of the baseline spread, baseline error and mean change.
SPREAD_FLOOR_SHARE, ERROR_FLOOR_SHARE, CHANGE_FLOOR_SHARE = 0.2, 1e-3, 0.1

# Tuned: the regression's prior, and the observation noise, which downweights samples with a large
# kernel spread, a large error (as Huber's loss does) or high leverage.
PRIOR_VARIANCE, DRIFT_VARIANCE = 0.3, 1e-6
SPREAD_NOISE_EXPONENT, HUBER_THRESHOLD, LEVERAGE_NOISE = 0.25, 2.0, 0.01

# Tuned: forward selection.
SELECTION_Z_SCORE = 3.0
EVIDENCE_DECAY = 0.998  # per observation
EVIDENCE_DISCOUNT = 0.7  # per selected term
MAX_SELECTION_TERM, MAX_SELECTION_ERROR = 3.0, 2.0

_SQUARED_EVIDENCE_DECAY = EVIDENCE_DECAY**2
_EPSILON = 1e-9


class CorrectionState(Struct):
    """The corrector's state for one calibrator."""

    time: int  # of the latest value
    value: float
    change: float  # of that value from its predecessor
    residual: float  # that value minus its forecast
    error: float  # that residual minus its predicted shift
    kernel_residual: float  # that value minus its kernel estimate
    kernel_spread: float  # of that estimate
    baseline_spread: float  # the moving average of `kernel_spread`
    recent_error: float  # fast and slow moving averages of the absolute error
    baseline_error: float
    nonzero_count: int  # of errors
    shrinkage: Shrinkage
    selected_terms: Annotated[Array, "i2", INPUT_COUNT]  # the feature term of each input, or 0
    regression: Regression
    kernel_regression: KernelRegression
    daily_profile: Annotated[Array, "f4", DAILY_BIN_COUNT]  # mean residual by time of day
    sentinel: Sentinel
    small_error_run: int  # for `detect_inflated_scale`


class CorrectionContext(Struct):
    """What `update_correction` needs from `predict_correction`.

    The field order is part of the stored format: see `context_blocks`.
    """

    query_size: int
    scale: float  # the unit of the terms; 0 until the calibrator has had a nonzero error
    shift: float  # the predicted residual, before shrinkage
    kernel_estimate: float
    kernel_spread: float
    query: Annotated[Array, "f8", MAX_INPUT_COLUMNS]
    terms: Annotated[Array, "f4", MAX_TERM_COUNT + 1]  # with padding to a whole 64-bit word
    inputs: Annotated[Array, "f4", INPUT_COUNT]  # scratch: the selected terms


CORRECTION_STATE_DTYPE = create_dtype(
    CorrectionState, regression=create_regression_dtype(INPUT_COUNT)
)
CORRECTION_CONTEXT_DTYPE = create_dtype(CorrectionContext)


@kernel
def count_terms(query_size: int) -> int:
    """Return the term count of a query, which is also the first term index of the next column."""
    return BASE_TERM_COUNT + TERMS_PER_FEATURE * (query_size - FIRST_FEATURE_COLUMN)


@kernel
def predict_correction(
    state: CorrectionState,
    columns: StructArray[InputColumn],
    column_indices: Array,
    context: CorrectionContext,
    operation: Operation,
    estimate: KernelEstimate,
) -> None:
    """Set `operation.shift` and `operation.log_spread_ratio`.

    Parameters
    ----------
    state, columns, column_indices
        The calibrator's state, which is not modified.
    context : CorrectionContext
        Has the query. Its other fields are filled in.
    operation : Operation
        Has the forecast and its time.
    estimate : KernelEstimate
        The kernel regression's result for the query, unless `state` is empty.
    """
    context.scale = (
        RECENT_ERROR_WEIGHT * state.recent_error + BASELINE_ERROR_WEIGHT * state.baseline_error
    )
    if not context.scale:
        context.kernel_estimate = operation.forecast
        context.kernel_spread = context.shift = 0.0
        context.terms[:] = 0
        return
    context.kernel_estimate, context.kernel_spread = estimate.mean, estimate.spread
    spread_growth = min(
        _divide_spreads(state, estimate.spread, state.kernel_spread) - 1, MAX_SPREAD_GROWTH
    )
    day_bin = get_time_bin(get_profile_time(operation), DAY_NS, DAILY_BIN_COUNT)
    base_terms = (
        state.value - operation.forecast,
        estimate.mean - operation.forecast,
        state.change,
        state.error,
        state.residual,
        state.residual * spread_growth,
        state.kernel_residual,
        state.kernel_residual * spread_growth,
        np.float64(state.daily_profile[day_bin]),
    )
    for j in range(BASE_TERM_COUNT):
        context.terms[j] = clip_symmetric(base_terms[j] / context.scale, MAX_BASE_TERM)
    for j in range(FIRST_FEATURE_COLUMN, context.query_size):
        column = columns[column_indices[j]]
        candidates = _compute_candidate_terms(state, column, context.query[j], context.scale)
        for k in range(TERMS_PER_FEATURE):
            context.terms[count_terms(j) + k] = clip_symmetric(candidates[k], MAX_FEATURE_TERM)
    context.shift = _predict_scaled_residual(state, context) * context.scale
    operation.shift = get_shrinkage_factor(state.shrinkage) * context.shift
    operation.log_spread_ratio = np.log(
        _divide_spreads(state, estimate.spread, state.baseline_spread)
    )


@kernel
def update_correction(
    state: CorrectionState,
    columns: StructArray[InputColumn],
    column_indices: Array,
    context: CorrectionContext,
    operation: Operation,
    estimate: KernelEstimate,
) -> None:
    """Update `state` and `columns` with `operation.value`.

    `context` is as `predict_correction` left it, and `estimate` is the kernel regression's
    current result for its query.
    """
    forecast = context.query[FORECAST_COLUMN]
    query = context.query[: context.query_size]
    error = operation.value - forecast - context.shift
    if context.scale and state.nonzero_count:  # `state` may have been reset since the prediction.
        max_error = MAX_ERROR_RATIO * max(state.recent_error, state.baseline_error)
        error = clip_symmetric(error, max_error)
        target = (context.shift + error) / context.scale
        scaled_error = target - _predict_scaled_residual(state, context)
        spread_ratio = _divide_spreads(state, context.kernel_spread, state.baseline_spread)
        noise = spread_ratio**SPREAD_NOISE_EXPONENT * max(1.0, abs(scaled_error) / HUBER_THRESHOLD)
        noise += LEVERAGE_NOISE * predict_linear(context.inputs, context.inputs)
        update_least_squares(
            state.regression, context.inputs, scaled_error, noise, PRIOR_VARIANCE, DRIFT_VARIANCE
        )
        update_shrinkage(state.shrinkage, context.shift / context.scale, target, 1.0)
        selection_error = clip_symmetric(scaled_error, MAX_SELECTION_ERROR)
        _select_feature_term(state, columns, column_indices, context, selection_error)
    residual = context.shift + error
    value = forecast + residual
    insert_kernel_sample(state.kernel_regression, columns, column_indices, query, value, estimate)
    count = state.kernel_regression.count
    day_bin = get_time_bin(get_profile_time(operation), DAY_NS, DAILY_BIN_COUNT)
    state.daily_profile[day_bin] += DAILY_PROFILE_RATE * (residual - state.daily_profile[day_bin])
    state.baseline_spread = update_ewma(
        state.baseline_spread, context.kernel_spread, BASELINE_RATE, count
    )
    if error:
        state.nonzero_count += 1
        state.recent_error = update_ewma(
            state.recent_error, abs(error), RECENT_RATE, state.nonzero_count
        )
        state.baseline_error = update_ewma(
            state.baseline_error, abs(error), BASELINE_RATE, state.nonzero_count
        )
    if operation.time >= state.time or count == 1:
        state.change = value - state.value if count > 1 else 0.0
        state.time = operation.time
        state.value = value
        state.residual = residual
        state.error = error
        state.kernel_residual = value - context.kernel_estimate
        state.kernel_spread = context.kernel_spread
        for j in range(FIRST_FEATURE_COLUMN, context.query_size):
            _update_feature_change(columns[column_indices[j]], query[j])


@kernel
def _divide_spreads(state: CorrectionState, numerator: float, denominator: float) -> float:
    floor = SPREAD_FLOOR_SHARE * state.baseline_spread + ERROR_FLOOR_SHARE * state.baseline_error
    return (numerator + floor) / (denominator + floor)


@kernel
def _compute_candidate_terms(
    state: CorrectionState, column: InputColumn, x: float, scale: float
) -> tuple[float, float, float]:
    """Return a feature's z-score, its change, and its relative change times the last value."""
    if np.isnan(x) or not column.mean_change:
        return 0.0, 0.0, 0.0
    change = x - column.last_value
    relative_change = change / (abs(column.last_value) + CHANGE_FLOOR_SHARE * column.mean_change)
    return (
        standardize_feature(column.axis, x),
        change / column.mean_change * state.baseline_error / scale / 2,
        relative_change * state.value / scale,
    )


@kernel
def _update_feature_change(column: InputColumn, x: float) -> None:
    """Update the mean absolute change of `column` with its new value `x`, unless that is NaN."""
    if not np.isnan(x):
        if column.axis.count > 1:
            change = min(abs(x - column.last_value), MAX_CHANGE_DEVIATIONS * column.axis.deviation)
            column.mean_change = update_ewma(
                column.mean_change, change, MOMENT_RATE, column.axis.count - 1
            )
        column.last_value = x


@kernel
def _predict_scaled_residual(state: CorrectionState, context: CorrectionContext) -> float:
    """Fill `context.inputs` with the currently selected terms, and apply the regression."""
    for j in range(INPUT_COUNT):
        term = j if j < BASE_TERM_COUNT else state.selected_terms[j]
        is_present = j < BASE_TERM_COUNT or 0 < term < count_terms(context.query_size)
        context.inputs[j] = context.terms[term] if is_present else 0.0
    return predict_linear(state.regression.weights, context.inputs)


@kernel
def _select_feature_term(
    state: CorrectionState,
    columns: StructArray[InputColumn],
    column_indices: Array,
    context: CorrectionContext,
    error: float,
) -> None:
    """Select the candidate term most correlated with the errors, if that is significant.

    The test statistic is the decayed sum of term times `error`, over its standard error. The
    selected term replaces the feature input with the smallest coefficient.
    """
    best_statistic = SELECTION_Z_SCORE**2
    best_term = 0
    for j in range(FIRST_FEATURE_COLUMN, context.query_size):
        column = columns[column_indices[j]]
        for k in range(TERMS_PER_FEATURE):
            term = count_terms(j) + k
            product = error * clip_symmetric(context.terms[term], MAX_SELECTION_TERM)
            column.product_sums[k] = EVIDENCE_DECAY * column.product_sums[k] + product
            column.squared_product_sums[k] = (
                _SQUARED_EVIDENCE_DECAY * column.squared_product_sums[k] + product**2
            )
            statistic = column.product_sums[k] ** 2 / (column.squared_product_sums[k] + _EPSILON)
            if statistic > best_statistic and term not in state.selected_terms:
                best_statistic, best_term = statistic, term
    if best_term:
        regression = state.regression
        index = BASE_TERM_COUNT + np.abs(regression.weights[BASE_TERM_COUNT:]).argmin()
        state.selected_terms[index] = best_term
        regression.weights[index] = 0
        regression.covariance[index, :] = regression.covariance[:, index] = 0
        # The evidence for other terms may be due to their correlation with the selected one.
        for j in range(FIRST_FEATURE_COLUMN, context.query_size):
            for k in range(TERMS_PER_FEATURE):
                columns[column_indices[j]].product_sums[k] *= EVIDENCE_DISCOUNT
