"""A bounded, sorted buffer of conformity scores, and its weighted quantile."""

import numpy as np
from numba import uintp

from ..jit import Array, kernel
from ..typed_records import Struct, create_dtype

ROUNDING_TOLERANCE = 1e-9
"""Derived. The tolerance for comparing masses, so that 0.1 of 10 scores is exactly one score."""


class ScoreBuffer(Struct):
    """The most recent scores in ascending order, with their indices in a ring buffer.

    The i-th smallest score has ring buffer index `buffer_indices[i]`. The next score takes index
    `count % capacity`, and evicts the oldest. Other data per score, such as a key or a weight, is
    stored by buffer index, so it never moves.
    """

    count: int
    scores: Array
    buffer_indices: Array


def create_score_buffer_dtype(capacity: int, score_dtype: str) -> np.dtype[np.void]:
    """Return the dtype of a `ScoreBuffer` that holds `capacity` scores."""
    return create_dtype(
        ScoreBuffer, scores=(score_dtype, capacity), buffer_indices=("u2", capacity)
    )


@kernel
def get_score_count(buffer: ScoreBuffer) -> int:
    """Return the number of scores in `buffer`."""
    return min(buffer.count, len(buffer.scores))


@kernel
def has_enough_scores(score_count: int, tail_probability: float) -> bool:
    """Return whether `score_count` scores give a finite conformal bound at `tail_probability`."""
    return (score_count + 1) * tail_probability >= 1 - ROUNDING_TOLERANCE


@kernel
def insert_score(buffer: ScoreBuffer, score: float) -> int:
    """Insert `score`, evict the oldest if `buffer` is full, and return the buffer index used."""
    scores, buffer_indices = buffer.scores, buffer.buffer_indices
    size = get_score_count(buffer)
    buffer_index = np.uint16(buffer.count % len(scores))
    stored_score = scores.dtype.type(score)
    below_count, oldest_rank = np.int32(0), np.uint16(0)
    for i in range(size):  # Counting vectorizes; a binary search would stall on each load.
        below_count = np.int32(below_count + (scores[i] < stored_score))
        oldest_rank = np.uint16(
            oldest_rank + (np.uint16(i) if buffer_indices[i] == buffer_index else np.uint16(0))
        )
    free_rank = int(np.intp(oldest_rank)) if size == len(scores) else size
    rank = int(below_count - (free_rank < below_count))
    _shift_elements(scores, free_rank, rank)
    _shift_elements(buffer_indices, free_rank, rank)
    scores[rank] = stored_score
    buffer_indices[rank] = buffer_index
    buffer.count += 1
    return int(buffer_index)


@kernel
def _shift_elements(array: Array, free_index: int, target_index: int) -> None:
    """Shift elements by one towards `free_index`, overwriting it, to free `target_index`."""
    for i in range(target_index - free_index):
        array[uintp(free_index + i)] = array[uintp(free_index + i + 1)]
    for i in range(free_index - target_index):
        array[uintp(free_index - i)] = array[uintp(free_index - i - 1)]


@kernel
def compute_weighted_quantile(
    buffer: ScoreBuffer, weights: Array | None, tail_mass: float, side: int
) -> float:
    """Return the innermost score that has a mass of at most `tail_mass` strictly beyond it.

    Parameters
    ----------
    buffer : ScoreBuffer
        The scores. If it is empty, the result is infinite.
    weights : array or None
        The mass of each score, by buffer index. None gives every score a mass of one.
    tail_mass : float
        The allowed mass, less that of the test point. If it is negative, the result is infinite.
    side : int
        +1 for the upper tail, and -1 for the lower.
    """
    size = get_score_count(buffer)
    tail_mass += ROUNDING_TOLERANCE
    if tail_mass < 0 or size == 0:
        return side * np.inf
    outermost_rank = size - 1 if side > 0 else 0
    if weights is None:
        depth = int(tail_mass)
    else:
        depth = 0
        while depth < size:
            tail_mass -= weights[buffer.buffer_indices[uintp(outermost_rank - side * depth)]]
            if tail_mass < 0:
                break
            depth += 1
    return buffer.scores[outermost_rank - side * min(depth, size - 1)]
