"""Neighborhood Conformal Prediction, applied to intervals.

The *position* of a residual is its weighted empirical CDF among the residuals of the nearest
earlier forecasts. Positions are the conformal scores, which is equivalent to the paper's adjusted
level. Feedback then adjusts the miss rate of each tail.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.feedback import update_bounded_adjustment
from ..numerics.nearest_neighbors import (
    MAX_DISTANCE,
    NCP_NEIGHBOR_COUNT,
    compute_kernel_weights,
    find_nearest_neighbors,
    store_key,
    update_key_moments,
)
from ..numerics.score_buffer import (
    ScoreBuffer,
    compute_weighted_quantile,
    create_score_buffer_dtype,
    get_score_count,
    has_enough_scores,
    insert_score,
)
from ..numerics.smoothing import RESIDUAL_DECAY
from ..typed_records import Struct, StructArray, create_dtype
from .base import KernelArguments, Method, Operation, enforce_nesting, record_outcome
from .windowed import MAX_WINDOW, MIN_TAIL_SCORES

EXAMPLE_CAPACITY = 512
KEY_FORECAST, KEY_CHANGE, KEY_LAST_RESIDUAL, KEY_DECAYED_RESIDUAL, KEY_FIRST_FEATURE = range(5)
KEY_FEATURE_COUNT = 8
"""A key ends with this many of the series' first features."""
KEY_SIZE = KEY_FIRST_FEATURE + KEY_FEATURE_COUNT
MAX_EXTRAPOLATION = 1e6
"""The limit on a position's distance from [0, 1], which keeps it finite."""
WEIGHT_TOLERANCE = 1e-6
"""Derived. Exceeds the rounding error of a sum of float32 weights."""


class CalibratorState(Struct):
    """The state of `ncp` for one series at one horizon."""

    positions: ScoreBuffer
    keys: Annotated[Array, "f4", (1, KEY_SIZE, EXAMPLE_CAPACITY)]
    residuals: Annotated[Array, "f4", EXAMPLE_CAPACITY]  # divided by the spread
    center: Annotated[Array, "f4", KEY_SIZE]  # the moments of each key component
    deviation: Annotated[Array, "f4", KEY_SIZE]
    count: int
    last_value: float
    last_residual: float
    decayed_residual: float


class PredictionContext(Struct):
    """A prediction's key and neighborhood."""

    key: Annotated[Array, "f4", KEY_SIZE]
    residuals: Annotated[Array, "f4", NCP_NEIGHBOR_COUNT]  # of the neighbors, sorted
    weights: Annotated[Array, "f4", NCP_NEIGHBOR_COUNT]
    adjustments: Array  # [alpha, tail], when the prediction was made
    count: int  # of neighbors
    extrapolation_scale: float  # the residual per unit of position outside [0, 1]
    spread: float


class NeighborhoodMethod(Method):
    """The `ncp` method.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates, in increasing order.
    """

    def __init__(self, alphas: NDArray[np.float64]) -> None:
        window = int(np.clip(2 * MIN_TAIL_SCORES / alphas[0], EXAMPLE_CAPACITY, MAX_WINDOW))
        super().__init__(
            alphas,
            create_dtype(CalibratorState, positions=create_score_buffer_dtype(window, "f4")),
            create_dtype(PredictionContext, adjustments=("f4", (len(alphas), 2))),
        )

    def _run_kernel(self, arguments: KernelArguments) -> None:
        states: Array = self.calibrator_states.array
        _run_operations(states, arguments)


@kernel
def _run_operations(states: StructArray[CalibratorState], arguments: KernelArguments) -> None:
    """Run `arguments.operations` in order, modifying `states`.

    A prediction takes a quantile of past positions for each tail, and maps it to a residual through
    the neighborhood. An update adjusts each tail's miss rate, then stores the example.
    """
    alphas, operations, features, levels, bands, contexts, outcomes = arguments
    for i in range(len(operations)):
        operation: Operation = operations[i]
        if operation.prediction_index < 0:
            continue
        state = states[operation.calibrator_index]
        context: PredictionContext = contexts[operation.prediction_index]
        if operation.should_predict:
            _find_neighborhood(state, operation, features[operation.record_index], context)
            score_count = get_score_count(state.positions)
            for a in range(len(alphas)):
                band = bands[operation.prediction_index, a]
                level = levels[operation.calibrator_index, a]
                tail_alpha = alphas[a] / 2
                context.adjustments[a, 0] = level.lower_adjustment
                context.adjustments[a, 1] = level.upper_adjustment
                lower_mass = (tail_alpha + level.lower_adjustment) * (score_count + 1) - 1
                upper_mass = (tail_alpha + level.upper_adjustment) * (score_count + 1) - 1
                lower = compute_weighted_quantile(state.positions, None, lower_mass, -1)
                upper = compute_weighted_quantile(state.positions, None, upper_mass, 1)
                lower_residual = _invert_position(context, min(lower, upper), -1)
                upper_residual = _invert_position(context, max(lower, upper), 1)
                band.forecast = operation.forecast
                band.lower = operation.forecast + lower_residual * context.spread
                band.upper = operation.forecast + upper_residual * context.spread
                band.calibrated = has_enough_scores(score_count, tail_alpha)
            enforce_nesting(bands, operation.prediction_index)
        value = operation.value
        for a in range(len(alphas)):
            band = bands[operation.prediction_index, a]
            level = levels[operation.calibrator_index, a]
            tail_alpha = alphas[a] / 2
            if operation.should_update and band.calibrated:
                level.lower_adjustment = update_bounded_adjustment(
                    level.lower_adjustment,
                    context.adjustments[a, 0],
                    tail_alpha,
                    value < band.lower,
                )
                level.upper_adjustment = update_bounded_adjustment(
                    level.upper_adjustment,
                    context.adjustments[a, 1],
                    tail_alpha,
                    value > band.upper,
                )
            record_outcome(operation, band, level, outcomes[i, a])
        if operation.should_update:
            residual = value - bands[operation.prediction_index, 0].forecast
            _update_state(state, context, value, residual)


@kernel
def _find_neighborhood(
    state: CalibratorState, operation: Operation, features: Array, context: PredictionContext
) -> None:
    """Fill `context` with the key, and with the sorted residuals and weights of its neighbors."""
    key = context.key
    key[KEY_FORECAST] = operation.forecast
    key[KEY_CHANGE] = operation.forecast - state.last_value if state.count else 0.0
    key[KEY_LAST_RESIDUAL] = state.last_residual
    key[KEY_DECAYED_RESIDUAL] = state.decayed_residual
    for j in range(KEY_FEATURE_COUNT):
        is_present = j < len(features) and not np.isnan(features[j])
        key_index = KEY_FIRST_FEATURE + j
        key[key_index] = features[j] if is_present else state.center[key_index]
    context.spread = operation.spread or 1.0
    context.count = min(state.count, NCP_NEIGHBOR_COUNT)
    if not state.count:
        return
    indices, squared_distances = find_nearest_neighbors(
        state.keys, min(state.count, EXAMPLE_CAPACITY), key, state.deviation, NCP_NEIGHBOR_COUNT
    )
    residuals = state.residuals[indices]
    weights = compute_kernel_weights(squared_distances)
    for i in range(len(indices)):  # A rank sort vectorizes, and is the fastest at this size.
        rank = np.int32(0)
        for j in range(len(indices)):
            precedes = (residuals[j] < residuals[i]) | ((residuals[j] == residuals[i]) & (j < i))
            rank = np.int32(rank + precedes)
        context.residuals[rank], context.weights[rank] = residuals[i], weights[i]
    residual_range = context.residuals[context.count - 1] - context.residuals[0]
    context.extrapolation_scale = residual_range or state.deviation[KEY_LAST_RESIDUAL]


@kernel
def _compute_position(context: PredictionContext, residual: float) -> float:
    """Return the weight below `residual`, ties counting half, extended linearly past 0 and 1."""
    position = 0.0
    for i in range(context.count):
        position += context.weights[i] * (np.sign(residual - context.residuals[i]) + 1) / 2
    if not context.extrapolation_scale:
        return position
    clipped = min(max(residual, context.residuals[0]), context.residuals[context.count - 1])
    excess = (residual - clipped) / context.extrapolation_scale
    return position + min(max(excess, -MAX_EXTRAPOLATION), MAX_EXTRAPOLATION)


@kernel
def _invert_position(context: PredictionContext, position: float, side: int) -> float:
    """Return the outermost residual on `side` (-1 or 1) whose position is within `position`."""
    if np.isinf(position) or not context.count:
        return side * np.inf
    clipped = min(max(position, 0.0), 1.0)
    index = 0
    cumulative_weight = float(context.weights[0])
    while index < context.count - 1 and cumulative_weight < clipped + side * WEIGHT_TOLERANCE:
        index += 1
        cumulative_weight += context.weights[index]
    return context.residuals[index] + (position - clipped) * context.extrapolation_scale


@kernel
def _update_state(
    state: CalibratorState, context: PredictionContext, value: float, residual: float
) -> None:
    """Update `state` with a `value` and its `residual` from the forecast of `context`.

    The residual is divided by the forecaster's spread. Its position among the prediction's
    neighbors becomes a conformal score, and it replaces the oldest example, under the prediction's
    key. The key moments and the lagged inputs of the next key are then updated.
    """
    scaled = np.float32(min(max(residual / context.spread, -MAX_DISTANCE), MAX_DISTANCE))
    if context.count:
        insert_score(state.positions, _compute_position(context, float(scaled)))
    buffer_index = state.count % EXAMPLE_CAPACITY
    store_key(state.keys, buffer_index, context.key)
    state.residuals[buffer_index] = scaled
    state.count += 1
    update_key_moments(context.key, state.count, state.center, state.deviation)
    state.last_value = value
    state.last_residual = float(scaled)
    state.decayed_residual += (1 - RESIDUAL_DECAY) * (
        abs(state.last_residual) - state.decayed_residual
    )
