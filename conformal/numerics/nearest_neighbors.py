"""Nearest-neighbor search over a ring buffer of keys, and the scaling of their dimensions.

Keys are stored as `keys[block, dimension, index in block]`, so that a search reads contiguous
vectors and the buffer can grow by one block at a time.
"""

import numpy as np
from numba import uintp

from ..jit import Array, kernel

MAX_DISTANCE = 1e30
"""Derived. Caps squared distances and inverse scales well inside the float32 range."""
NCP_NEIGHBOR_COUNT = 50
"""Tuned. The k of neighborhood conformal prediction (NCP)."""

KEY_MOMENT_WINDOW = 1000
"""Tuned. The effective number of keys in each dimension's mean and deviation."""
KEY_CLIP_START_COUNT, KEY_CLIP_DEVIATIONS = 30, 20
"""Tuned. After this many keys, one is clipped to so many deviations from the mean."""

CLASS_DISTANCE_WINDOW = 4000
"""Tuned. The effective number of pairs in the sums of squared differences."""
CLASS_DISTANCE_PRIOR = 20
"""Tuned. The weight of the prior that the class explains half of each dimension's variance."""
MAX_CLASS_DIFFERENCE = 5
"""Tuned. The largest difference that enters those sums, in deviations."""
MIN_EXPLAINED_VARIANCE = 0.001
"""Tuned. The lower bound of a dimension's relative weight."""

_FLOAT32_INFINITY_BITS = 0x7F800000


@kernel
def hash_integer(number: int) -> int:
    """Return a 32-bit multiply-xorshift hash of `number`, identical on every machine."""
    bits = (number + 1) * 0x3C6EF35F & 0xFFFFFFFF
    for factor in (0x21F0AAAD, 0x735A2D97):
        bits = (bits ^ bits >> 15) * factor & 0xFFFFFFFF
    return bits ^ bits >> 15


@kernel
def hash_features(features: Array, key: Array) -> None:
    """Add `features` to `key` in place.

    Features beyond `len(key)` wrap around with pseudorandom signs, which preserves expected
    squared distances.
    """
    for i in range(len(features)):
        key[i % len(key)] += features[i] if i < len(key) or hash_integer(i) & 1 else -features[i]


@kernel
def update_key_moments(key: Array, count: int, mean: Array, deviation: Array) -> None:
    """Update each dimension's `mean` and mean absolute `deviation` with the `count`-th key."""
    rate = np.float32(1 / min(count, KEY_MOMENT_WINDOW))
    for j in range(len(key)):
        difference = key[j] - mean[j]
        if count > KEY_CLIP_START_COUNT and deviation[j] > 0:
            limit = KEY_CLIP_DEVIATIONS * deviation[j]  # An outlier would inflate the deviation.
            difference = min(max(difference, -limit), limit)
        mean[j] += rate * difference
        deviation[j] += rate * (abs(difference) * (count > 1) - deviation[j])


@kernel
def update_class_distances(
    keys: Array, buffer_indices: tuple[int, int], key: Array, deviation: Array, sums: Array
) -> None:
    """Update each dimension's decayed sums of squared differences between `key` and stored keys.

    Parameters
    ----------
    keys : array
        The stored keys.
    buffer_indices : tuple of int
        A stored key of the same class as `key`, and one drawn from any class.
    key, deviation : array
        The new key, and the mean absolute deviation of each dimension.
    sums : array of shape (2, dimensions)
        One row for each of `buffer_indices`. Modified in place.
    """
    for row in range(2):
        block, offset = divmod(buffer_indices[row], keys.shape[2])
        for j in range(len(key)):
            difference = (
                min(abs(keys[block, j, offset] - key[j]) / deviation[j], MAX_CLASS_DIFFERENCE)
                if deviation[j]
                else 0
            )
            sums[row, j] += difference * difference - sums[row, j] / CLASS_DISTANCE_WINDOW


@kernel
def compute_discriminant_scales(sums: Array, deviation: Array) -> Array:
    """Return scales that weight each dimension by the fraction of variance the class explains.

    `sums` comes from `update_class_distances`.
    """
    scales = deviation.copy()
    for j in range(len(scales)):
        within_class = sums[0, j] + CLASS_DISTANCE_PRIOR
        total = sums[1, j] + 2 * CLASS_DISTANCE_PRIOR
        scales[j] /= np.sqrt(max(1 - within_class / total, MIN_EXPLAINED_VARIANCE))
    return scales


@kernel
def store_key(keys: Array, buffer_index: int, key: Array) -> None:
    """Write `key` into `keys` at `buffer_index`."""
    block, offset = divmod(buffer_index, keys.shape[2])
    for j in range(len(key)):
        keys[block, j, offset] = key[j]


@kernel
def find_nearest_neighbors(
    keys: Array, key_count: int, query: Array, scales: Array, neighbor_count: int
) -> tuple[Array, Array]:
    """Find the `neighbor_count` keys nearest to `query`, among the first `key_count`.

    Each dimension is divided by its element of `scales`, and ignored if that is zero.

    Returns
    -------
    buffer_indices, squared_distances : array
        In ascending order of buffer index. Ties go to the lower index.
    """
    squared_distances = _compute_squared_distances(keys, key_count, query, scales)
    distance_bits = squared_distances.view(np.int32)  # Non-negative floats sort as their bits do.
    neighbor_count = min(neighbor_count, key_count)
    inner_bound, outer_bound, reserved_count = _bisect_distances(distance_bits, neighbor_count)
    buffer_indices = np.empty(neighbor_count, np.intp)
    found_count = 0
    for i in range(key_count):
        if distance_bits[i] <= outer_bound and (
            distance_bits[i] <= inner_bound or reserved_count < neighbor_count
        ):
            reserved_count += distance_bits[i] > inner_bound
            buffer_indices[found_count] = i
            found_count += 1
    return buffer_indices, squared_distances[buffer_indices]


@kernel
def _compute_squared_distances(keys: Array, key_count: int, query: Array, scales: Array) -> Array:
    """Return the squared Euclidean distance from `query` to each of the first `key_count` keys.

    `keys` is indexed by [block, component, offset]. Each component is divided by its entry in
    `scales`, and is skipped if that is almost 0. Results are limited to `MAX_DISTANCE`.
    """
    block_size = keys.shape[2]
    squared_distances = np.zeros(key_count + block_size, np.float32)
    for block in range((key_count + block_size - 1) // block_size):
        start = block * block_size
        for j in range(len(query)):
            if scales[j] < 1 / MAX_DISTANCE:
                continue
            coordinate = query[j]
            inverse_scale = np.float32(1 / scales[j])
            for offset in range(block_size):
                difference = (keys[block, j, offset] - coordinate) * inverse_scale
                squared_distances[uintp(start + offset)] += difference * difference
    for i in range(key_count):
        squared_distances[i] = min(squared_distances[i], np.float32(MAX_DISTANCE))
    return squared_distances[:key_count]


@kernel
def _bisect_distances(distance_bits: Array, neighbor_count: int) -> tuple[int, int, int]:
    """Return an inner bound, an outer bound, and the number of distances within the inner one.

    All distances within the inner bound are neighbors. Those between the bounds are tied, and
    supply the remainder. Bisection by counting vectorizes, which a heap does not.
    """
    inner_bound, outer_bound, inner_count = -1, _FLOAT32_INFINITY_BITS, 0
    while outer_bound - inner_bound > 1:
        middle = np.int32((inner_bound + outer_bound) // 2)
        count = np.int32(0)
        for i in range(len(distance_bits)):
            count = np.int32(count + (distance_bits[i] <= middle))
        if count == neighbor_count:
            return int(middle), int(middle), neighbor_count
        if count < neighbor_count:
            inner_bound, inner_count = int(middle), int(count)
        else:
            outer_bound = int(middle)
    return inner_bound, outer_bound, inner_count


@kernel
def compute_kernel_weights(squared_distances: Array) -> Array:
    """Return NCP's normalized weights, exp(-distance / lambda), with lambda half the maximum."""
    distances = np.sqrt(squared_distances.astype(np.float64))
    weights = np.exp(-2 * distances / (distances.max() or 1.0))
    return weights / weights.sum()
