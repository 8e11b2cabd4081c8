"""Streaming forms of cross-sectional split conformal prediction, TQA-B and TQA-E.

Series start, stop, skip steps and differ in scale, and a step's scores are unknown when its
intervals are published. So a score is an absolute residual over its series' mean absolute
residual, and a radius is a quantile of the cohort's latest scores: one per series, or
`min_score_count` if that is more.
"""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.feedback import compute_tqa_budget, update_miss_rate
from ..numerics.quantile_tree import (
    QuantileTree,
    RankTree,
    TreeArrays,
    TreeMember,
    add_key_count,
    compute_member_rank,
    find_order_statistic,
    quantize_key,
    update_member,
)
from ..numerics.score_buffer import ROUNDING_TOLERANCE, has_enough_scores
from ..numerics.smoothing import RESIDUAL_DECAY
from ..rows import Rows, StateComponent, prefix_keys
from ..typed_records import Struct, create_dtype
from .base import KernelArguments, Method, Operation, enforce_nesting, is_covered, record_outcome
from .windowed import MAX_WINDOW

FIXED, BUDGET, FEEDBACK = 0, 1, 2
COHORT_RULES = {"cohort": FIXED, "tqa-b": BUDGET, "tqa-e": FEEDBACK}

MIN_TAIL_SCORES = 20
"""Tuned. A cohort keeps enough scores for this many to exceed the bound at the smallest alpha."""
MIN_RING_CAPACITY = 2048
"""A larger cohort than this keeps fewer scores than it has series, unless alpha needs more."""
SCALE_WINDOW = 200
"""Tuned. The effective number of residuals in a series' scale."""
OUTLIER_SCORE = 20.0
"""Tuned. A larger score is clipped to this when it updates its series' scale and rank."""
MIN_CLIPPING_COUNT = 20
"""Tuned. That clipping starts once the scale has this many residuals."""
STUCK_SCORE = 0.02
"""Tuned. Consecutive scores below this are not pooled, or stuck sensors would narrow all bands."""
MAX_STUCK_RUN, MAX_OUTLIER_RUN = 100, 5
"""Tuned. A series' scale is reset after this many consecutive stuck scores, or outliers."""
MAX_SCORE = 1e30
"""Keeps a score within the range of float32."""
BUDGET_GAIN = 0.9
"""Published: the top-ranked series gets alpha / 10, the TQA paper's 0.01 at an alpha of 0.1."""
FEEDBACK_STEP = 0.5
"""Published, as a share of alpha: the TQA paper's 0.05 at an alpha of 0.1."""


class CalibratorState(Struct):
    """The state of a cohort method for one series at one horizon."""

    mean_error: float  # absolute
    decayed_score: float  # ranks the series within its cohort
    count: int  # of residuals in `mean_error`
    run_length: int  # consecutive outliers if positive, consecutive stuck scores if negative


class PredictionContext(Struct):
    """The two factors that convert a score to a radius."""

    spread: float  # the forecaster's, or 1
    scale: float  # the series'


class KeyRing(Struct):
    """A ring buffer of one cohort's quantized scores, in order of arrival."""

    count: int
    keys: Array


CALIBRATOR_DTYPE = create_dtype(CalibratorState)
PREDICTION_CONTEXT_DTYPE = create_dtype(PredictionContext)


class RecentScoreTree(QuantileTree):
    """Order statistics over a sliding window of scores, for each cohort and horizon.

    Parameters
    ----------
    capacity : int
        The largest window.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.ring_buffers = Rows(create_dtype(KeyRing, keys=("u2", capacity)))

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {**super().get_state(), "ring_buffers": self.ring_buffers}

    def clear_local_scores(self, tree_indices: NDArray[np.integer]) -> None:
        """Remove the local scores of the trees at `tree_indices`, ignoring unknown indices."""
        arrays = TreeArrays(self.trees.array, self.nodes.array)
        rings: Array = self.ring_buffers.array
        for tree_index in tree_indices[tree_indices < len(rings)].tolist():
            _evict_keys(arrays, rings[tree_index], tree_index, 0)
        self.ring_buffers.clear(tree_indices)

    def _get_local_keys(self) -> tuple[NDArray[Any], NDArray[Any]]:
        rings = self.ring_buffers.array
        sizes = self.trees.array["local_size"]
        tree_indices = np.arange(len(sizes)).repeat(sizes)
        ages = sizes.cumsum()[tree_indices] - np.arange(len(tree_indices))
        buffer_indices = (rings["count"][tree_indices] - ages) % rings["keys"].shape[1]
        return tree_indices, rings["keys"][tree_indices, buffer_indices]


class _CohortArguments(NamedTuple):
    rule: int
    min_score_count: int
    states: Array  # of `CalibratorState`
    scores: TreeArrays
    rings: Array  # of `KeyRing`, by cohort and horizon
    ranking: TreeArrays
    members: Array  # of `TreeMember`, by calibrator


class CohortMethod(Method):
    """Pools the scores of all calibrators with the same `cohort_horizon_index`.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates, in increasing order.
    rule : int
        A value of `COHORT_RULES`: how each series' miss rate is adjusted.
    """

    def __init__(self, alphas: NDArray[np.float64], rule: int) -> None:
        super().__init__(alphas, CALIBRATOR_DTYPE, PREDICTION_CONTEXT_DTYPE)
        self.rule = rule
        self.min_score_count = min(round(MIN_TAIL_SCORES / alphas[0]), MAX_WINDOW)
        self.scores = RecentScoreTree(max(self.min_score_count, MIN_RING_CAPACITY))
        self.ranking = RankTree()

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            **super().get_state(),
            **prefix_keys("scores", self.scores),
            **prefix_keys("ranking", self.ranking),
        }

    @override
    def reset_calibrators(self, calibrator_indices: NDArray[np.integer]) -> None:
        super().reset_calibrators(calibrator_indices)
        self.ranking.remove_members(calibrator_indices)

    @override
    def reset_cohorts(self, cohort_horizon_indices: NDArray[np.integer]) -> None:
        self.scores.clear_local_scores(cohort_horizon_indices)

    def _run_kernel(self, arguments: KernelArguments) -> None:
        tree_indices = arguments.operations["cohort_horizon_index"]
        states = self.calibrator_states.array
        with (
            self.scores.edit_trees(tree_indices) as scores,
            self.ranking.edit_trees(tree_indices) as ranking,
        ):
            rings = self.scores.ring_buffers.reach(len(scores.trees))
            members = self.ranking.members.reach(len(states))
            cohorts = _CohortArguments(
                self.rule, self.min_score_count, states, scores, rings, ranking, members
            )
            _run_operations(cohorts, arguments)


@kernel
def _run_operations(cohorts: _CohortArguments, arguments: KernelArguments) -> None:
    """Run `arguments.operations` in order, modifying the arrays of `cohorts`.

    A prediction's radius is a quantile of the cohort's pooled scores, times the series' scale. An
    update pools the score and ranks the series again. `cohorts.rule` selects how the miss rate is
    adjusted: not at all, by the series' rank (TQA-B), or by its misses (TQA-E).
    """
    alphas, operations, _, levels, bands, contexts, outcomes = arguments
    rule, min_score_count, states, scores, rings, ranking, members = cohorts
    for i in range(len(operations)):
        operation: Operation = operations[i]
        if operation.prediction_index < 0:
            continue
        state: CalibratorState = states[operation.calibrator_index]
        context: PredictionContext = contexts[operation.prediction_index]
        member: TreeMember = members[operation.calibrator_index]
        tree_index = operation.cohort_horizon_index
        if operation.should_predict:
            context.spread = operation.spread or 1.0
            context.scale = _compute_scale(state)
            is_ranked = rule == BUDGET and member.is_counted
            rank = compute_member_rank(ranking, member) if is_ranked else 0.0
            score_count = scores.trees[tree_index].size if state.count else 0
            for a, alpha in enumerate(alphas):
                band = bands[operation.prediction_index, a]
                adjustment = levels[operation.calibrator_index, a].upper_adjustment
                if is_ranked:
                    adjustment = _compute_budget_adjustment(rank, alpha)
                tail_mass = (alpha + adjustment) * (score_count + 1) - 1
                count_above = int(np.floor(tail_mass + ROUNDING_TOLERANCE))
                radius = np.inf
                if count_above >= 0 and score_count:
                    count_above = min(count_above, score_count - 1)
                    score = find_order_statistic(scores, tree_index, count_above)
                    radius = score * context.scale * context.spread
                band.forecast = operation.forecast
                band.lower, band.upper = operation.forecast - radius, operation.forecast + radius
                band.calibrated = radius < np.inf or (
                    rule == FEEDBACK and has_enough_scores(score_count, alpha)
                )
            enforce_nesting(bands, operation.prediction_index)
        if operation.should_update:
            forecast = bands[operation.prediction_index, 0].forecast
            error = abs(operation.value - forecast) / context.spread
            if context.scale:
                score = min(error / context.scale, MAX_SCORE)
                _update_score_stats(state, score, member.is_counted)
                update_member(ranking, member, tree_index, state.decayed_score)
                if state.run_length >= -1:  # Of consecutive stuck scores, only the first counts.
                    window = max(min_score_count, ranking.trees[tree_index].local_size)
                    _insert_key(scores, rings[tree_index], tree_index, quantize_key(score), window)
            _update_mean_error(state, error)
        for a, alpha in enumerate(alphas):
            band = bands[operation.prediction_index, a]
            level = levels[operation.calibrator_index, a]
            missed = not is_covered(band, operation.value)
            if operation.should_update:
                if rule == BUDGET and member.is_counted:
                    rank = compute_member_rank(ranking, member)
                    level.upper_adjustment = _compute_budget_adjustment(rank, alpha)
                elif rule == FEEDBACK and band.calibrated and (context.scale or missed):
                    miss_rate = alpha + level.upper_adjustment
                    step_size = FEEDBACK_STEP * alpha
                    miss_rate = update_miss_rate(miss_rate, missed, alpha, step_size, -np.inf)
                    level.upper_adjustment = miss_rate - alpha
            record_outcome(operation, band, level, outcomes[i, a])


@kernel
def _compute_scale(state: CalibratorState) -> float:
    """Return the mean absolute error, inflated so that new series score like established ones.

    The factor approximates the ratio of Student's 90% interval to the normal one.
    """
    inverse_count = 1 / max(state.count, 1)
    return state.mean_error * (1 + inverse_count + inverse_count**2)


@kernel
def _update_score_stats(state: CalibratorState, score: float, has_scores: bool) -> None:
    """Update the decayed score, and the length of the run of outliers or of stuck scores."""
    rate = 1 - RESIDUAL_DECAY if has_scores else 1.0
    state.decayed_score += rate * (min(score, OUTLIER_SCORE) - state.decayed_score)
    sign = (score > OUTLIER_SCORE) - (score < STUCK_SCORE)
    state.run_length = sign + (state.run_length if state.run_length * sign > 0 else 0)


@kernel
def _update_mean_error(state: CalibratorState, error: float) -> None:
    """Average `error` into the series' scale, which restarts after a stuck or an outlier run."""
    if not (state.mean_error and -MAX_STUCK_RUN < state.run_length < MAX_OUTLIER_RUN):
        state.mean_error = 0.0
        state.count = state.run_length = 0
    state.count += 1
    if state.count > MIN_CLIPPING_COUNT:
        error = min(error, OUTLIER_SCORE * state.mean_error)
    state.mean_error += (error - state.mean_error) / min(state.count, SCALE_WINDOW)


@kernel
def _compute_budget_adjustment(rank: float, alpha: float) -> float:
    """Return TQA-B's addition to the miss rate, reduced above an alpha of 0.5 to stay below 1."""
    return -BUDGET_GAIN * min(1.0, (1 / alpha - 1) ** 2) * compute_tqa_budget(rank, alpha)


@kernel
def _insert_key(scores: TreeArrays, ring: KeyRing, tree_index: int, key: int, window: int) -> None:
    """Add `key` to the tree and its `ring`, evicting the oldest keys beyond `window`."""
    capacity = len(ring.keys)
    _evict_keys(scores, ring, tree_index, min(window, capacity) - 1)
    ring.keys[ring.count % capacity] = key
    ring.count += 1
    scores.trees[tree_index].local_size += 1
    add_key_count(scores, tree_index, key, 1)


@kernel
def _evict_keys(scores: TreeArrays, ring: KeyRing, tree_index: int, max_count: int) -> None:
    """Remove the oldest local keys from the tree until at most `max_count` remain."""
    tree = scores.trees[tree_index]
    while tree.local_size > max_count:
        oldest_key = int(ring.keys[(ring.count - tree.local_size) % len(ring.keys)])
        add_key_count(scores, tree_index, oldest_key, -1)
        tree.local_size -= 1
