"""Prediction and update kernels for the label sets of one classifier.

A prediction writes a context, and the update reads it, so a label is scored against the set as
issued, however late it arrives. The context has three arrays:

- `class_table`: a row for each class known at the time, with the columns in `state.py`;
- `key`: the hashed embedding, or an empty array;
- `terms`: the adjustment at each alpha (NaN while warming up), and then the random draw.
"""

from typing import NamedTuple

import numpy as np

from ..jit import Array, kernel
from ..numerics.feedback import update_bounded_adjustment
from ..numerics.nearest_neighbors import (
    NCP_NEIGHBOR_COUNT,
    compute_kernel_weights,
    find_nearest_neighbors,
    hash_features,
    hash_integer,
    store_key,
    update_key_moments,
)
from ..numerics.score_buffer import (
    compute_weighted_quantile,
    get_score_count,
    has_enough_scores,
    insert_score,
)
from ..numerics.smoothing import update_running_coverage
from ..typed_records import StructArray
from .stacking import (
    compute_class_probabilities,
    compute_stacking_features,
    update_embedding_metric,
    update_stacking_weights,
)
from .state import (
    DEPTH_COLUMN,
    EXAMPLE_CAPACITY,
    PROBABILITY_COLUMN,
    RAW_SCORE_COLUMN,
    RECENT_LABEL_COUNT,
    SCORE_COLUMN,
    SetCalibratorState,
    SetLevel,
)

AUTO_METHOD, SPLIT_METHOD, NCP_METHOD = range(3)
LAC, APS, RAPS = range(3)

RAPS_PENALTY, RAPS_FREE_RANKS = 0.1, 2
"""Tuned. RAPS's lambda and k_reg (Angelopoulos et al., 2021)."""
SET_FEEDBACK_STEP, SET_MAX_ADJUSTMENT = 0.05, 0.25
"""Tuned on synthetic changes of accuracy, `letter` and `gas_sensor_drift`. Multiples of alpha. The
upper limit keeps over-coverage from being offset by later under-coverage."""
_FIXED_POINT_ONE = 2**24


class SetMethodConfig(NamedTuple):
    """Indices into `SET_METHODS` and `SET_SCORES`."""

    method: int
    score: int


@kernel
def predict_set(
    method: int,
    score: int,
    states: StructArray[SetCalibratorState],
    levels: StructArray[SetLevel],
    keys: Array,
    class_table: Array,
    key: Array,
    terms: Array,
) -> int:
    """Complete a context, and return the number of alphas that are still warming up.

    Parameters
    ----------
    method, score : int
        The fields of `SetMethodConfig`. Numba unboxes flat arguments faster than tuples.
    states, levels, keys : array
        The calibrator's one state row, its levels by ascending alpha, and its stored keys.
    class_table, key, terms : array
        The context. On entry, `class_table` is zero except for its probabilities.
    """
    state = states[0]
    if method == AUTO_METHOD:
        compute_stacking_features(state, keys, key, class_table)
        compute_class_probabilities(state, class_table)
    terms[-1] = (hash_integer(state.prediction_count) + 0.5) / 2**32
    _compute_scores(score, terms[-1], class_table)
    if method == NCP_METHOD:
        _localize_scores(state, keys, key, class_table)
    _include_likeliest_class(class_table)
    state.prediction_count += 1
    score_count = get_score_count(state.score_buffer)
    threshold = -np.inf  # A running maximum, so that the sets are nested.
    warming_count = 0
    for a in range(len(levels) - 1, -1, -1):
        level = levels[a]
        tail_mass = (level.alpha + level.adjustment) * (score_count + 1) - 1
        quantile = compute_weighted_quantile(state.score_buffer, None, tail_mass, 1)
        threshold = max(threshold, quantile)
        warming_count += not has_enough_scores(score_count, level.alpha)
        terms[a] = np.nan if warming_count else level.adjustment
        for c in range(len(class_table)):
            class_table[c, DEPTH_COLUMN] += class_table[c, SCORE_COLUMN] <= threshold
    return warming_count


@kernel
def update_set_state(
    method: int,
    score: int,
    states: StructArray[SetCalibratorState],
    levels: StructArray[SetLevel],
    keys: Array,
    class_table: Array,
    key: Array,
    terms: Array,
    label: int,
) -> None:
    """Update `states`, `levels` and `keys` with the `label` of a context from `predict_set`.

    The context is not modified. A `label` past the end of `class_table` has an infinite score.
    """
    state = states[0]
    is_known = label < len(class_table)
    depth = int(class_table[label, DEPTH_COLUMN]) if is_known else 0
    for a in range(len(levels)):
        level = levels[a]
        is_covered = a < depth
        level.scored_count += 1
        level.coverage = update_running_coverage(level.coverage, is_covered, level.scored_count)
        if method != SPLIT_METHOD and not np.isnan(terms[a]):
            level.adjustment = update_bounded_adjustment(
                level.adjustment,
                terms[a],
                level.alpha,
                not is_covered,
                SET_FEEDBACK_STEP,
                SET_MAX_ADJUSTMENT,
            )
    # Score again with the current model, so that the stored score is comparable to future ones.
    class_table = class_table.copy()
    if method == AUTO_METHOD:
        compute_class_probabilities(state, class_table)
        _compute_scores(score, terms[-1], class_table)
    if method == NCP_METHOD and np.isnan(terms[0]):
        _localize_scores(state, keys, key, class_table)
    _include_likeliest_class(class_table)
    state.recent_labels[state.score_buffer.count % RECENT_LABEL_COUNT] = label
    insert_score(state.score_buffer, class_table[label, SCORE_COLUMN] if is_known else np.inf)
    if method == AUTO_METHOD and is_known:
        update_stacking_weights(state, class_table, label)
    if len(key):
        if method == AUTO_METHOD:
            update_embedding_metric(state, keys, key, label)
        index = state.example_count % EXAMPLE_CAPACITY
        store_key(keys, index, key)
        state.example_labels[index] = label
        state.example_scores[index] = class_table[label, RAW_SCORE_COLUMN] if is_known else np.inf
        state.example_count += 1
        update_key_moments(key, state.example_count, state.center, state.deviation)


@kernel
def process_sets(
    config: SetMethodConfig,
    state_arrays: tuple[StructArray[SetCalibratorState], StructArray[SetLevel], Array],
    class_tables: Array,
    record_keys: Array,
    terms: Array,
    labels: Array,
    should_predict: bool,
) -> Array:
    """For each row in order, predict if `should_predict`, then update unless its label is -1.

    Returns each row's number of alphas that were still warming up.
    """
    method, score = config
    states, levels, keys = state_arrays
    warming_counts = np.zeros(len(class_tables), np.int64)
    for i in range(len(class_tables)):
        class_table, key = class_tables[i], record_keys[i]
        if should_predict:
            warming_counts[i] = predict_set(
                method, score, states, levels, keys, class_table, key, terms[i]
            )
        if labels[i] >= 0:
            update_set_state(
                method, score, states, levels, keys, class_table, key, terms[i], labels[i]
            )
    return warming_counts


@kernel
def hash_embeddings(embeddings: Array, key_size: int) -> Array:
    """Return a float32 key of `key_size` elements for each row of `embeddings`."""
    keys = np.zeros((len(embeddings), key_size), np.float32)
    for i in range(len(embeddings) if key_size else 0):
        hash_features(embeddings[i], keys[i])
    return keys


@kernel
def find_set_members(class_table: Array, alpha_index: int) -> Array:
    """Return the class indices in the set at `alpha_index`, by descending probability."""
    members = np.flatnonzero(class_table[:, DEPTH_COLUMN] > alpha_index)
    if len(members) > 1:
        return members[np.argsort(-class_table[members, PROBABILITY_COLUMN], kind="mergesort")]
    return members


@kernel
def are_all_within(values: Array, minimum: float, maximum: float) -> bool:
    """Return whether all `values` are in `[minimum, maximum]`, which NaN is not."""
    count = 0
    for value in values:
        count += minimum <= value <= maximum
    return count == len(values)


@kernel
def _include_likeliest_class(class_table: Array) -> None:
    """Give the likeliest class a score that passes every threshold, so that no set is empty.

    Calibration stores this score too. Adding the class after thresholding would over-cover.
    """
    class_table[class_table[:, PROBABILITY_COLUMN].argmax(), SCORE_COLUMN] = -np.inf


@kernel
def _compute_scores(score: int, uniform_draw: float, class_table: Array) -> None:
    """Fill both score columns. LAC is -p, which sorts like 1 - p but keeps small p distinct."""
    for c in range(len(class_table)):
        class_score = -class_table[c, PROBABILITY_COLUMN]
        class_table[c, RAW_SCORE_COLUMN] = class_table[c, SCORE_COLUMN] = class_score
    if score == LAC:
        return
    cumulative_probability = 0.0
    for rank, c in enumerate(np.argsort(class_table[:, RAW_SCORE_COLUMN], kind="mergesort")):
        probability = class_table[c, PROBABILITY_COLUMN]
        penalty = RAPS_PENALTY * max(rank + 1 - RAPS_FREE_RANKS, 0) if score == RAPS else 0.0
        class_table[c, RAW_SCORE_COLUMN] = class_table[c, SCORE_COLUMN] = (
            cumulative_probability + (1 - uniform_draw) * probability + penalty
        )
        cumulative_probability += probability


@kernel
def _localize_scores(
    state: SetCalibratorState, keys: Array, key: Array, class_table: Array
) -> None:
    """Set each class's score to the weight of the neighbors of `key` with a lower raw score.

    Split calibration of this weight is equivalent to NCP's search for an adjusted level.
    """
    example_count = min(state.example_count, EXAMPLE_CAPACITY)
    if not (example_count and len(key)):
        return
    neighbor_indices, squared_distances = find_nearest_neighbors(
        keys, example_count, key, np.ones(len(key), np.float32), NCP_NEIGHBOR_COUNT
    )
    neighbor_scores = state.example_scores[neighbor_indices]
    # Integer sums are associative, so the inner loop vectorizes.
    weights = (compute_kernel_weights(squared_distances) * _FIXED_POINT_ONE).astype(np.int32)
    total_weight = weights.sum()
    for c in range(len(class_table)):
        raw_score = class_table[c, RAW_SCORE_COLUMN]
        weight_below = np.int32(0)
        for i in range(len(neighbor_indices)):
            weight_below = np.int32(weight_below + weights[i] * (neighbor_scores[i] < raw_score))
        class_table[c, SCORE_COLUMN] = weight_below / total_weight
