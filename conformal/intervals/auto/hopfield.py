"""A Hopfield memory: past scores, weighted by the similarity of their keys to a query key.

Keys are bytes and weights are integers, so that a read vectorizes and sums identically on every
CPU. Numba widens every integer result to 64 bits, which the casts here undo.
"""

from typing import Annotated

import numpy as np
from numpy import int32

from ...jit import Array, kernel
from ...numerics.score_buffer import (
    ScoreBuffer,
    compute_weighted_quantile,
    create_score_buffer_dtype,
    get_score_count,
    insert_score,
)
from ...typed_records import Struct, create_dtype

HOPFIELD_CAPACITY = 512
KEY_SIZE = 8
MAX_WEIGHT = 1024
"""Derived. With it, the squared weights of a full memory sum to less than 2**31."""
HALF_LIFE_BITS = 5
"""Tuned. A weight halves for every 2**5 of L1 distance between keys."""
WEIGHT_FLOOR = 20
"""Tuned. Added to every weight, so that attention cannot collapse onto a few scores."""

_HALF_LIFE_MASK = (1 << HALF_LIFE_BITS) - 1
_ZERO_WEIGHT_SHIFT = MAX_WEIGHT.bit_length()
_WEIGHT_SLOPE = (MAX_WEIGHT // 2) >> HALF_LIFE_BITS


class Hopfield(Struct):
    """Scores, and the key of each by buffer index."""

    score_buffer: ScoreBuffer
    keys: Annotated[Array, "i1", (KEY_SIZE, HOPFIELD_CAPACITY)]


HOPFIELD_DTYPE = create_dtype(
    Hopfield, score_buffer=create_score_buffer_dtype(HOPFIELD_CAPACITY, "f4")
)


@kernel
def insert_keyed_score(hopfield: Hopfield, key: Array, score: float) -> None:
    """Insert `score` with its `key`, evicting the oldest score if `hopfield` is full."""
    buffer_index = insert_score(hopfield.score_buffer, score)
    for j in range(KEY_SIZE):
        hopfield.keys[j, buffer_index] = key[j]


@kernel
def compute_attention_weights(
    hopfield: Hopfield, key: Array, weights: Array
) -> tuple[float, float]:
    """Fill `weights`, by buffer index, with an unnormalized softmax of the distances to `key`.

    Returns
    -------
    total_weight : float
        The sum of the weights.
    query_weight : float
        The weight assigned to the unobserved score: the sum of squared weights over their sum.
    """
    score_count = get_score_count(hopfield.score_buffer)
    min_distance = int32(1 << 30)
    for index in range(score_count):
        distance = int32(0)
        for j in range(KEY_SIZE):
            distance = int32(distance + abs(int32(hopfield.keys[j, index] - key[j])))
        weights[index] = distance
        min_distance = min(min_distance, distance)
    total_weight = square_sum = int32(0)
    for index in range(score_count):
        weight = int32(_decay_weight(int32(weights[index] - min_distance)) + WEIGHT_FLOOR)
        weights[index] = weight
        total_weight = int32(total_weight + weight)
        square_sum = int32(square_sum + weight * weight)
    return float(total_weight), float(square_sum / max(total_weight, 1))


@kernel
def _decay_weight(distance: int32) -> int32:
    """Return `MAX_WEIGHT` halved once per half-life of `distance`, interpolated linearly."""
    interpolated = int32(MAX_WEIGHT - (distance & _HALF_LIFE_MASK) * _WEIGHT_SLOPE)
    half_life_count = min(int32(distance >> HALF_LIFE_BITS), int32(_ZERO_WEIGHT_SHIFT))
    return int32(np.uint32(interpolated) >> np.uint32(half_life_count))


@kernel
def compute_score_bound(
    hopfield: Hopfield,
    weights: Array,
    total_weight: float,
    query_weight: float,
    target_miss_rate: float,
    miss_rate: float,
    side: int,
) -> float:
    """Return the weighted quantile of the scores that has a mass of `miss_rate` beyond it.

    If `miss_rate` is too small for the memory to resolve, the result is extrapolated past the
    extreme score, as for a heavy tail.

    Parameters
    ----------
    hopfield : Hopfield
        Must not be empty.
    weights, total_weight, query_weight
        From `compute_attention_weights`.
    target_miss_rate, miss_rate : float
        This tail's miss rate before and after feedback.
    side : int
        -1 for the lower tail, or 1 for the upper.
    """
    tail_mass = miss_rate * total_weight - query_weight / 2
    quantile = compute_weighted_quantile(hopfield.score_buffer, weights, max(tail_mass, 0.0), side)
    deficit = max(-tail_mass / (target_miss_rate * total_weight), 0.0)
    return quantile + side * (np.sqrt(1 + 2 * deficit) - 1) * (1 + abs(quantile)) / 2
