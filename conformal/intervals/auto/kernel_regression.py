"""Kernel regression of recent values on their inputs, with a metric that is learned online.

The distance between two queries is a weighted L1 norm over standardized inputs. An input gains
weight if it separates dissimilar values. The state of input j is `columns[column_indices[j]]`,
so a series stores only the inputs that it has.
"""

from typing import Annotated

import numpy as np
from numpy import float32

from ...jit import Array, kernel
from ...numerics.intrinsics import add_scaled, compute_dot
from ...numerics.smoothing import clip_symmetric, update_ewma
from ...typed_records import Struct, StructArray, create_dtype

CAPACITY = 256
TERMS_PER_FEATURE = 3
"""The candidate terms that each feature contributes to the residual regression."""
KEY_UNIT = 12
"""Tuned. Units of a one-byte key per standard deviation of its input."""
MAX_Z_SCORE = 10.0
"""Derived. `KEY_UNIT` times this fits a signed byte."""
MOMENT_RATE = 0.002
"""Tuned. The weight of one sample in an input's mean and deviation."""
MIN_CLIPPING_COUNT = 20
"""Tuned. An input's moments are robust to outliers after this many samples."""

# Tuned: the metric is learned by RMSProp, with a step that is proportional to the weight plus an
# offset and that decays with the sample count.
INITIAL_WEIGHT_SUM, MAX_INITIAL_WEIGHT, MAX_METRIC_WEIGHT = 8, 2.0, 20.0
METRIC_STEP_SIZE, METRIC_STEP_OFFSET = 0.1, 0.3
STEP_DECAY_COUNT, MAX_STEP_DECAY_COUNT = 300, 30_000
SQUARE_GRADIENT_RATE = 0.02

_SQUARING_COUNT = 4
_EXPONENT = 2**_SQUARING_COUNT
_ONES = np.ones(CAPACITY, float32)


class KernelRegression(Struct):
    """A ring buffer of the latest values."""

    count: int
    values: Annotated[Array, "f8", CAPACITY]


class FeatureMetric(Struct):
    """One input's moments, its weight in the metric, and its key for each stored value."""

    count: int
    mean: float
    deviation: float
    metric_weight: float
    mean_square_gradient: float  # of the absolute error with respect to `metric_weight`
    keys: Annotated[Array, "i1", CAPACITY]


class InputColumn(Struct):
    """The state of one input. The residual regression owns every field but `axis`."""

    last_value: float
    mean_change: float  # absolute
    product_sums: Annotated[Array, "f4", TERMS_PER_FEATURE]  # decayed sums of term times error
    squared_product_sums: Annotated[Array, "f4", TERMS_PER_FEATURE]
    axis: FeatureMetric


class KernelEstimate(Struct):
    """The result of one query, with its working arrays."""

    mean: float  # weighted, of the stored values
    spread: float  # their weighted mean absolute deviation
    weights: Annotated[Array, "f4", CAPACITY]
    weighted_deviations: Annotated[Array, "f4", CAPACITY]  # normalized weight * (value - mean)
    scratch: Annotated[Array, "f4", CAPACITY]


INPUT_COLUMN_DTYPE = create_dtype(InputColumn)
KERNEL_ESTIMATE_DTYPE = create_dtype(KernelEstimate)


@kernel
def standardize_feature(axis: FeatureMetric, x: float) -> float:
    """Return the clipped z-score of `x`, or 0 if `x` is NaN or the input has not varied."""
    is_known = axis.deviation and not np.isnan(x)
    return clip_symmetric((x - axis.mean) / axis.deviation, MAX_Z_SCORE) if is_known else 0.0


@kernel
def compute_kernel_estimate(
    regression: KernelRegression,
    columns: StructArray[InputColumn],
    column_indices: Array,
    query: Array,
    estimate: KernelEstimate,
) -> None:
    """Estimate the value at `query`, weighting each stored value by about exp(-distance).

    Parameters
    ----------
    regression : KernelRegression
        Must not be empty.
    columns, column_indices : array
        The state of input j is `columns[column_indices[j]]`.
    query : array
        The inputs, with NaN for a missing one.
    estimate : KernelEstimate
        Overwritten with the result.
    """
    value_count = min(regression.count, CAPACITY)
    values = regression.values
    weights = estimate.weights
    deviations = estimate.weighted_deviations
    weights[:] = 0
    for j in range(len(query)):
        axis = columns[column_indices[j]].axis
        if axis.count and not np.isnan(query[j]):
            _compute_distances(axis, query[j], estimate.scratch)
            add_scaled(weights, axis.metric_weight / KEY_UNIT, estimate.scratch)
    min_distance = _find_minimum(weights[:value_count])
    for i in range(CAPACITY):
        weights[i] = _decay_weight(weights[i] - min_distance) if i < value_count else float32(0)
    normalizer = 1 / compute_dot(weights, _ONES)
    # Differences from the newest value keep their precision in float32.
    newest_value = values[(regression.count - 1) % CAPACITY]
    for i in range(CAPACITY):
        deviations[i] = values[i] - newest_value
    offset = float32(normalizer * compute_dot(weights, deviations))
    for i in range(CAPACITY):
        deviations[i] = (deviations[i] - offset) * weights[i] * float32(normalizer)
        estimate.scratch[i] = abs(deviations[i])
    estimate.mean = newest_value + offset
    estimate.spread = compute_dot(estimate.scratch, _ONES)


@kernel
def insert_kernel_sample(
    regression: KernelRegression,
    columns: StructArray[InputColumn],
    column_indices: Array,
    query: Array,
    value: float,
    estimate: KernelEstimate,
) -> None:
    """Take a gradient step on the metric, then store `value` with the keys of `query`.

    The parameters are those of `compute_kernel_estimate`. Unless `regression` is empty,
    `estimate` must be its result for `query`. `regression` and `columns` are modified in place.
    """
    buffer_index = regression.count % CAPACITY
    for j in range(len(query)):
        axis, x = columns[column_indices[j]].axis, query[j]
        if not np.isnan(x):
            if not axis.count:
                axis.metric_weight = min(INITIAL_WEIGHT_SUM / len(query), MAX_INITIAL_WEIGHT)
                axis.mean = x
            elif value != estimate.mean:
                _compute_distances(axis, x, estimate.scratch)
                covariance = compute_dot(estimate.weighted_deviations, estimate.scratch)
                _update_metric_weight(axis, np.sign(estimate.mean - value) * covariance)
            _update_moments(axis, x)
        axis.keys[buffer_index] = _compute_key(axis, x)
    regression.values[buffer_index] = value
    regression.count += 1


@kernel
def _compute_distances(axis: FeatureMetric, x: float, distances: Array) -> None:
    key = _compute_key(axis, x)
    for i in range(CAPACITY):
        distances[i] = abs(float32(axis.keys[i]) - key)


@kernel
def _find_minimum(distances: Array) -> float32:
    """Non-negative floats sort as their bits do, and an integer minimum vectorizes."""
    min_bits = np.int32(2**31 - 1)
    for i in range(len(distances)):
        min_bits = min(min_bits, float32(distances[i]).view(np.int32))
    return np.int32(min_bits).view(float32)


@kernel
def _compute_key(axis: FeatureMetric, x: float) -> float32:
    return float32(np.rint(KEY_UNIT * standardize_feature(axis, x)))


@kernel
def _decay_weight(distance: float32) -> float32:
    """Return (1 - `distance` / 16)**16, which approximates exp(-`distance`) and vectorizes."""
    weight = max(float32(1) - distance / float32(_EXPONENT), float32(0))
    for _ in range(_SQUARING_COUNT):
        weight *= weight
    return weight


@kernel
def _update_metric_weight(axis: FeatureMetric, negative_gradient: float) -> None:
    """Take one RMSProp step on `axis.metric_weight`, with a step size that decays over time."""
    axis.mean_square_gradient = update_ewma(
        axis.mean_square_gradient, negative_gradient**2, SQUARE_GRADIENT_RATE, axis.count
    )
    if axis.mean_square_gradient:
        decay = np.sqrt(1 + min(axis.count, MAX_STEP_DECAY_COUNT) / STEP_DECAY_COUNT)
        step_size = METRIC_STEP_SIZE * (axis.metric_weight + METRIC_STEP_OFFSET) / decay
        change = step_size * negative_gradient / np.sqrt(axis.mean_square_gradient)
        axis.metric_weight = min(max(axis.metric_weight + change, 0.0), MAX_METRIC_WEIGHT)


@kernel
def _update_moments(axis: FeatureMetric, x: float) -> None:
    """`deviation` is the mean absolute deviation, scaled to a normal standard deviation."""
    difference = x - axis.mean
    if axis.count > MIN_CLIPPING_COUNT and axis.deviation:
        difference = clip_symmetric(difference, MAX_Z_SCORE * axis.deviation)
    axis.count += 1
    axis.mean = update_ewma(axis.mean, axis.mean + difference, MOMENT_RATE, axis.count)
    axis.deviation = update_ewma(
        axis.deviation, abs(difference) * np.sqrt(np.pi / 2), MOMENT_RATE, axis.count
    )
