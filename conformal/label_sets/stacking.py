"""A softmax model that refines class probabilities with neighboring and recent labels."""

import numpy as np

from ..jit import Array, kernel
from ..numerics.nearest_neighbors import (
    compute_discriminant_scales,
    find_nearest_neighbors,
    hash_integer,
    update_class_distances,
)
from .state import (
    EXAMPLE_CAPACITY,
    FIRST_STACKING_COLUMN,
    PROBABILITY_COLUMN,
    RECENT_LABEL_COUNT,
    STACKING_FEATURE_COUNT,
    SetCalibratorState,
)

# The stacking features of a class, as offsets from `FIRST_STACKING_COLUMN`.
LOG_PROBABILITY = 0
LOG_SMOOTHED_PROBABILITY = 1
LOG_WEIGHTED_VOTE = 2  # of the nearest examples, weighted by distance
LOG_UNIFORM_VOTE = 3
WEIGHTED_VOTE = 4
DECAYED_FREQUENCY = 5  # among the latest labels
LOG_FREQUENCY = 6

NEIGHBOR_COUNT = 20
"""Tuned. The number of examples that vote."""
VOTE_SHARPNESS = 6.0
"""Tuned. The log of the nearest neighbor's weight over the farthest one's."""
PROBABILITY_FLOOR, PROBABILITY_SMOOTHING = 1e-6, 1e-2
"""Tuned. Added to the probability in its two logarithmic features."""
LINEAR_FEATURE_SCALE, LOG_FEATURE_SCALE = 3, 100
"""Tuned. A fraction `x` becomes the feature `3 * x` or `log(1 + 100 * x)`."""
FREQUENCY_DECAY, MAX_DECAYED_AGE = 0.5, 16
"""Tuned. The decay per label in `DECAYED_FREQUENCY`, and the age after which it is truncated."""
PRIOR_VARIANCE, VARIANCE_RECOVERY_RATE = 0.05, 1e-4
"""Tuned. The initial variance of a weight, and the rate at which its variance returns to that."""


@kernel
def compute_stacking_features(
    state: SetCalibratorState, keys: Array, key: Array, class_table: Array
) -> None:
    """Fill the stacking columns of `class_table`, which must be zero.

    `keys` are the stored examples. `key` is this record's, and is empty without an embedding.
    """
    example_count = min(state.example_count, EXAMPLE_CAPACITY)
    if example_count and len(key):
        scales = compute_discriminant_scales(state.squared_gap_sums, state.deviation[: len(key)])
        neighbor_indices, squared_distances = find_nearest_neighbors(
            keys, example_count, key, scales, NEIGHBOR_COUNT
        )
        minimum = squared_distances.min()
        span = squared_distances.max() - minimum or 1.0
        weights = np.exp((minimum - squared_distances) * (VOTE_SHARPNESS / span))
        total_weight = weights.sum()
        for i in range(len(neighbor_indices)):
            row = class_table[state.example_labels[neighbor_indices[i]]]
            row[FIRST_STACKING_COLUMN + LOG_WEIGHTED_VOTE] += weights[i] / total_weight
            row[FIRST_STACKING_COLUMN + LOG_UNIFORM_VOTE] += 1 / len(neighbor_indices)
    label_count = state.score_buffer.count
    decayed_weight = 1 - FREQUENCY_DECAY
    for age in range(min(label_count, RECENT_LABEL_COUNT)):
        label = state.recent_labels[(label_count - 1 - age) % RECENT_LABEL_COUNT]
        class_table[label, FIRST_STACKING_COLUMN + DECAYED_FREQUENCY] += decayed_weight
        class_table[label, FIRST_STACKING_COLUMN + LOG_FREQUENCY] += 1 / RECENT_LABEL_COUNT
        decayed_weight *= FREQUENCY_DECAY * (age < MAX_DECAYED_AGE)
    for c in range(len(class_table)):
        features = class_table[c, FIRST_STACKING_COLUMN:]
        probability = class_table[c, PROBABILITY_COLUMN]
        features[LOG_PROBABILITY] = np.log(probability + np.float32(PROBABILITY_FLOOR))
        features[LOG_SMOOTHED_PROBABILITY] = np.log(probability + np.float32(PROBABILITY_SMOOTHING))
        features[WEIGHTED_VOTE] = LINEAR_FEATURE_SCALE * features[LOG_WEIGHTED_VOTE]
        features[DECAYED_FREQUENCY] *= LINEAR_FEATURE_SCALE
        for j in (LOG_WEIGHTED_VOTE, LOG_UNIFORM_VOTE, LOG_FREQUENCY):  # Still plain fractions.
            fraction = features[j]
            features[j] = np.log(1 + np.float32(LOG_FEATURE_SCALE) * fraction) if fraction else 0


@kernel
def update_embedding_metric(state: SetCalibratorState, keys: Array, key: Array, label: int) -> None:
    """Update the class distances from `key` to a random example and to a later one of `label`."""
    example_count = min(state.example_count, EXAMPLE_CAPACITY)
    random_index = hash_integer(state.example_count) % max(example_count, 1)
    for index in range(random_index + 1, example_count):
        if state.example_labels[index] == label:
            update_class_distances(
                keys, (index, random_index), key, state.deviation, state.squared_gap_sums
            )
            return


@kernel
def compute_class_probabilities(state: SetCalibratorState, class_table: Array) -> None:
    """Overwrite the probabilities in `class_table` with a softmax of the stacking features.

    With zero weights, the result is the classifier's own probabilities.
    """
    max_logit = -np.inf
    for c in range(len(class_table)):
        logit = float(class_table[c, FIRST_STACKING_COLUMN + LOG_PROBABILITY])
        for j in range(STACKING_FEATURE_COUNT):
            logit += state.stacking_weights[j] * class_table[c, FIRST_STACKING_COLUMN + j]
        class_table[c, PROBABILITY_COLUMN] = logit
        max_logit = max(max_logit, logit)
    total = 0.0
    for c in range(len(class_table)):
        shifted_logit = np.float32(class_table[c, PROBABILITY_COLUMN] - max_logit)
        class_table[c, PROBABILITY_COLUMN] = np.exp(shifted_logit)
        total += class_table[c, PROBABILITY_COLUMN]
    for c in range(len(class_table)):
        class_table[c, PROBABILITY_COLUMN] /= total


@kernel
def update_stacking_weights(state: SetCalibratorState, class_table: Array, label: int) -> None:
    """Take an online Newton step on the log loss of `label`.

    The probabilities in `class_table` must come from the current weights.
    """
    covariance = state.stacking_covariance
    gradient = np.empty(STACKING_FEATURE_COUNT)
    for j in range(STACKING_FEATURE_COUNT):
        column = FIRST_STACKING_COLUMN + j
        gradient[j] = class_table[label, column]
        for c in range(len(class_table)):
            gradient[j] -= class_table[c, PROBABILITY_COLUMN] * class_table[c, column]
        rate = VARIANCE_RECOVERY_RATE if covariance[j, j] else 1.0
        covariance[j, j] += max(PRIOR_VARIANCE - covariance[j, j], 0.0) * rate
    step = np.zeros(STACKING_FEATURE_COUNT)
    denominator = 1.0
    for j in range(STACKING_FEATURE_COUNT):
        for k in range(STACKING_FEATURE_COUNT):
            step[j] += covariance[j, k] * gradient[k]
        denominator += step[j] * gradient[j]
    for j in range(STACKING_FEATURE_COUNT):
        state.stacking_weights[j] += step[j] / denominator
        for k in range(STACKING_FEATURE_COUNT):
            covariance[j, k] -= step[j] * step[k] / denominator
