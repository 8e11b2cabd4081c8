"""Cold start: a new series reads its cohort's Hopfield memory while that holds more scores.

The new calibrators of a cohort and horizon insert their scores into a shared memory as well as
their own. Keys and scores are scale-free, so the series may differ in magnitude.
"""

from ...jit import Array, kernel
from ...typed_records import StructArray
from ..base import Operation
from .hopfield import Hopfield, insert_keyed_score
from .residual_stats import ResidualStats

COLD_START_READING_COUNT = 100
"""Tuned. After this many readings a series neither reads nor writes its cohort's memory."""
MIN_NONZERO_COUNT = 4
"""Tuned. With a scale estimated from fewer residuals, cohort scores undercover."""
SCORE_INFLATION = 3
"""Tuned. With a scale estimated from n residuals, scores are about 1 + 3 / n times as large."""
MAX_COHORT_MEMORIES = 4096
"""A limit on memory use. Later pairs of cohort and horizon have no shared memory."""


@kernel
def count_cohort_memories(operations: StructArray[Operation]) -> int:
    """Return the number of cohort memories that `operations` require."""
    count = 0
    for operation in operations:
        count = max(count, (operation.cohort_horizon_index + 1) * _has_cohort_memory(operation))
    return count


@kernel
def get_cohort_score_factor(
    cohort_memories: StructArray[Hopfield],
    operation: Operation,
    stats: ResidualStats,
    own_memory: Hopfield,
) -> float:
    """Return the multiplier for the cohort's scores, or 0 if `own_memory` is to be read."""
    should_read_cohort = (
        _is_cold_start(operation, stats)
        and cohort_memories[operation.cohort_horizon_index].score_buffer.count
        > own_memory.score_buffer.count
    )
    return _compute_inflation_factor(stats) if should_read_cohort else 0.0


@kernel
def insert_cohort_score(
    cohort_memories: StructArray[Hopfield],
    operation: Operation,
    stats: ResidualStats,
    key: Array,
    score: float,
) -> None:
    """Insert `score` into the cohort's memory, if the calibrator is in its cold start."""
    if _is_cold_start(operation, stats):
        memory = cohort_memories[operation.cohort_horizon_index]
        insert_keyed_score(memory, key, score / _compute_inflation_factor(stats))


@kernel
def _has_cohort_memory(operation: Operation) -> bool:
    """Exclude the default cohort, whose indices come first and so are below the horizon."""
    return 0 < operation.horizon <= operation.cohort_horizon_index < MAX_COHORT_MEMORIES


@kernel
def _is_cold_start(operation: Operation, stats: ResidualStats) -> bool:
    return (
        stats.count < COLD_START_READING_COUNT
        and stats.nonzero_count >= MIN_NONZERO_COUNT
        and _has_cohort_memory(operation)
    )


@kernel
def _compute_inflation_factor(stats: ResidualStats) -> float:
    return 1 + SCORE_INFLATION / stats.nonzero_count
