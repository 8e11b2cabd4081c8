"""A memory of signed residuals, weighted by learned attention."""

import numpy as np
from numba import uintp

from ...conformal.jit import Array, kernel
from ...conformal.numerics.score_buffer import (
    ScoreBuffer,
    compute_weighted_quantile,
    create_score_buffer_dtype,
    get_score_count,
    insert_score,
)
from ...conformal.typed_records import Struct, StructArray, create_dtype
from .model import EncoderWeights, HopCPTShape

LAYER_NORM_EPSILON = 1e-5
"""PyTorch's default."""
_FIXED_POINT_ONE = np.float32(1 << 24)


class ResidualMemory(Struct):
    """The past steps of one calibrator.

    For buffer index `i`, `inputs[i]` holds a step's raw inputs, and `keys[:, i]` their encoding.
    A new encoder therefore needs only `recompute_keys`.
    """

    residuals: ScoreBuffer
    keys: Array
    inputs: Array


def create_memory_dtype(shape: HopCPTShape) -> np.dtype[np.void]:
    """Return the dtype of a `ResidualMemory` for a model of `shape`."""
    return create_dtype(
        ResidualMemory,
        residuals=create_score_buffer_dtype(shape.memory, "f8"),
        keys=("f4", (shape.inputs, shape.memory)),
        inputs=("f4", (shape.memory, shape.inputs)),
    )


@kernel
def encode_inputs(encoder: EncoderWeights, inputs: Array) -> Array:
    """Return the key of a step. A NaN in `inputs` is replaced by its training mean."""
    key = encoder.bias.copy()
    for k in range(len(key)):
        if not np.isnan(inputs[k]):
            standardized = (inputs[k] - encoder.mean[k]) / encoder.scale[k]
            for j in range(len(key)):
                key[j] += encoder.weight[j, k] * standardized
    mean = key.mean()
    deviation = np.sqrt(key.var() + LAYER_NORM_EPSILON)
    for j in range(len(key)):
        key[j] = (key[j] - mean) / deviation
    return key


@kernel
def insert_residual(
    encoder: EncoderWeights, memory: ResidualMemory, inputs: Array, residual: float
) -> None:
    """Store a step in `memory`, evicting the oldest if that is full."""
    buffer_index = insert_score(memory.residuals, residual)
    for j in range(len(inputs)):
        memory.inputs[buffer_index, j] = inputs[j]
    _store_key(encoder, memory, buffer_index)


@kernel
def recompute_keys(encoder: EncoderWeights, memories: StructArray[ResidualMemory]) -> None:
    """Encode all stored inputs with `encoder`, in place."""
    for memory in memories:
        for buffer_index in range(get_score_count(memory.residuals)):
            _store_key(encoder, memory, buffer_index)


@kernel
def _store_key(encoder: EncoderWeights, memory: ResidualMemory, buffer_index: int) -> None:
    for j, element in enumerate(encode_inputs(encoder, memory.inputs[buffer_index])):
        memory.keys[j, buffer_index] = element


@kernel
def compute_attention_weights(
    encoder: EncoderWeights, memory: ResidualMemory, inputs: Array, weights: Array
) -> float:
    """Fill the int32 `weights`, by buffer index, with the unnormalized softmax; return the sum."""
    size = get_score_count(memory.residuals)
    key = encode_inputs(encoder, inputs)
    logits = np.zeros(size, np.float32)
    for j in range(len(key)):
        query = encoder.query_bias[j]
        for k in range(len(key)):
            query += encoder.query_weight[j, k] * key[k]
        for i in range(size):
            logits[uintp(i)] += np.float32(query) * memory.keys[j, uintp(i)]
    max_logit = np.float32(-np.inf)
    for logit in logits:
        max_logit = max(max_logit, logit)
    total_weight = 0
    for i in range(size):
        weight = np.int32(_FIXED_POINT_ONE * _approximate_exp(logits[uintp(i)] - max_logit))
        weights[uintp(i)] = weight
        total_weight += weight
    return float(total_weight)


@kernel
def _approximate_exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, as a cubic Taylor polynomial of x / 64, squared six times.

    Unlike the C library's function, this vectorizes and rounds identically on every CPU.
    """
    y = max(x, np.float32(-32)) * np.float32(1 / 64)
    y = np.float32(1) + y * (np.float32(1) + y * (np.float32(1 / 2) + y * np.float32(1 / 6)))
    for _ in range(6):
        y *= y
    return y


@kernel
def compute_residual_bound(
    memory: ResidualMemory, weights: Array, total_weight: float, tail_probability: float, side: int
) -> float:
    """Return the weighted quantile with `tail_probability` beyond it, on `side` +1 or -1.

    The residual that is being predicted has the mean weight.
    """
    test_weight = total_weight / max(get_score_count(memory.residuals), 1)
    tail_mass = tail_probability * (total_weight + test_weight) - test_weight
    return compute_weighted_quantile(memory.residuals, weights, tail_mass, side)


@kernel
def run_backtest(
    encoder: EncoderWeights,
    memory: ResidualMemory,
    inputs: Array,
    residuals: Array,
    query_mask: Array,
    alphas: Array,
    horizon: int = 1,
) -> Array:
    """Replay one series, and return residual bounds by [queried step, alpha, lower or upper].

    Parameters
    ----------
    encoder : EncoderWeights
        The model.
    memory : ResidualMemory
        Modified in place.
    inputs, residuals, query_mask : array
        Per step: the model's inputs, the residual, and whether to compute bounds.
    alphas : array
        The target miss rates.
    horizon : int
        Each step uses only the residuals that are at least this many steps older.
    """
    bounds = np.empty((query_mask.sum(), len(alphas), 2))
    weights = np.empty(len(memory.residuals.scores), np.int32)
    row = 0
    for i in range(len(residuals)):
        if query_mask[i]:
            total_weight = compute_attention_weights(encoder, memory, inputs[i], weights)
            for a in range(len(alphas)):
                tail = alphas[a] / 2
                bounds[row, a, 0] = compute_residual_bound(memory, weights, total_weight, tail, -1)
                bounds[row, a, 1] = compute_residual_bound(memory, weights, total_weight, tail, 1)
            row += 1
        if i + 1 >= horizon:
            insert_residual(encoder, memory, inputs[i + 1 - horizon], residuals[i + 1 - horizon])
    return bounds
