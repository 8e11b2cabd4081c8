"""The classical methods: a sliding window of scores, a weighting, and a rule for the level."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..numerics.intrinsics import prefetch_row
from ..numerics.score_buffer import (
    ROUNDING_TOLERANCE,
    ScoreBuffer,
    compute_weighted_quantile,
    create_score_buffer_dtype,
    get_score_count,
    has_enough_scores,
    insert_score,
)
from ..typed_records import Struct, create_dtype
from .base import (
    Band,
    KernelArguments,
    Level,
    Method,
    Operation,
    enforce_nesting,
    is_covered,
    record_outcome,
    update_capped_adjustment,
)

ABSOLUTE_SCORE, SIGNED_SCORE = 0, 1
FIXED_LEVEL, ACI_LEVEL, PID_LEVEL = 0, 1, 2

MAX_WINDOW = 50_000
MIN_TAIL_SCORES = 4
"""Tuned. A default window and decay are extended until this many scores lie beyond the bound."""
ENBPI_SPLIT_COUNT = 20
"""Tuned. EnbPI compares about this many splits of alpha between the tails."""
ACI_STEP = 0.005
"""Published: Gibbs and Candès (2021)."""
PID_STEP = 0.1
"""Published: Angelopoulos, Candès and Tibshirani (2023). A share of the range of the scores."""
PID_MAX_COUNT = 10_000
"""Tuned. The integrator's gain stops decaying at this count, so that long streams still adapt."""
PID_SATURATION = 2 / np.pi * (1 - 1 / np.log(PID_MAX_COUNT))
"""Derived from that paper's rule for the saturation constant, with `PID_MAX_COUNT` as T."""

_MAX_PREFETCH_BYTES = 2048


class WindowedMethodConfig(NamedTuple):
    """A score type, a weighting and a level rule. A score's weight is `decay` ** age."""

    score: int
    window: int
    decay: float
    level: int


class PredictionContext(Struct):
    """The forecaster's spread, or 1. Scores are residuals divided by it."""

    spread: float


PREDICTION_CONTEXT_DTYPE = create_dtype(PredictionContext)


class WindowedMethod(Method):
    """Runs a `WindowedMethodConfig`.

    Parameters
    ----------
    alphas : ndarray
        Distinct target miss rates, in increasing order.
    config : WindowedMethodConfig
        Its window and decay are extended if the smallest alpha needs more scores.
    window : int or None
        Overrides the window.
    """

    def __init__(
        self, alphas: NDArray[np.float64], config: WindowedMethodConfig, window: int | None
    ) -> None:
        min_alpha = float(alphas[0])
        if window is None:
            window = min(max(config.window, round(MIN_TAIL_SCORES / min_alpha)), MAX_WINDOW)
        if not 1 <= window <= MAX_WINDOW:
            raise ValueError(f"window must be 1 to {MAX_WINDOW} scores, not {window}")
        super().__init__(alphas, create_score_buffer_dtype(window, "f8"), PREDICTION_CONTEXT_DTYPE)
        decay = max(config.decay, 1 - min_alpha / MIN_TAIL_SCORES)
        self.config = config._replace(window=window, decay=decay)
        # Repeated twice, so that the weights by buffer index are a slice at any ring position.
        self._weights = np.tile(decay ** np.arange(window, 0, -1.0), 2)

    def _run_kernel(self, arguments: KernelArguments) -> None:
        _run_operations(self.config, self._weights, self.calibrator_states.array, arguments)


@kernel
def _run_operations(
    config: WindowedMethodConfig, weights: Array, buffers: Array, arguments: KernelArguments
) -> None:
    """Run `arguments.operations` in order, modifying `buffers`, one score buffer per calibrator.

    A prediction offsets the forecast by quantiles of the buffer, times the forecaster's spread. An
    update inserts the residual over that spread, then applies the level rule of `config`.
    """
    alphas, operations, _, levels, bands, contexts, outcomes = arguments
    for i in range(len(operations)):
        operation: Operation = operations[i]
        upcoming_index = operations[min(i + 2, len(operations) - 1)].calibrator_index
        prefetch_row(buffers, upcoming_index, min(buffers.itemsize, _MAX_PREFETCH_BYTES))
        if operation.prediction_index < 0:
            continue
        buffer: ScoreBuffer = buffers[operation.calibrator_index]
        context: PredictionContext = contexts[operation.prediction_index]
        if operation.should_predict:
            context.spread = operation.spread or 1.0
            for a in range(len(alphas)):
                band = bands[operation.prediction_index, a]
                level = levels[operation.calibrator_index, a]
                lower, upper = _compute_offsets(config, weights, buffer, alphas[a], level)
                band.forecast = operation.forecast
                band.lower = operation.forecast + lower * context.spread
                band.upper = operation.forecast + upper * context.spread
                band.calibrated = upper < np.inf or (
                    config.level != FIXED_LEVEL
                    and has_enough_scores(get_score_count(buffer), alphas[a])
                )
            enforce_nesting(bands, operation.prediction_index)
        if operation.should_update:
            forecast = bands[operation.prediction_index, 0].forecast
            residual = (operation.value - forecast) / context.spread
            insert_score(buffer, residual if config.score == SIGNED_SCORE else abs(residual))
        for a in range(len(alphas)):
            band = bands[operation.prediction_index, a]
            level = levels[operation.calibrator_index, a]
            if operation.should_update and config.level != FIXED_LEVEL:
                _update_level(level, buffer, band, operation.value, alphas[a])
            record_outcome(operation, band, level, outcomes[i, a])


@kernel
def _compute_offsets(
    config: WindowedMethodConfig, weights: Array, buffer: ScoreBuffer, alpha: float, level: Level
) -> tuple[float, float]:
    """Return the lower and upper bound relative to the forecast, in units of the spread."""
    if config.score == SIGNED_SCORE:
        return _find_narrowest_offsets(buffer, alpha)
    score_count = get_score_count(buffer)
    miss_rate = alpha + level.upper_adjustment
    if config.level == PID_LEVEL and has_enough_scores(score_count, alpha):
        radius = _compute_pid_radius(buffer, level)
    elif config.decay == 1:
        radius = compute_weighted_quantile(buffer, None, miss_rate * (score_count + 1) - 1, 1)
    else:
        total_weight = config.decay * (1 - config.decay**score_count) / (1 - config.decay)
        tail_mass = miss_rate * (total_weight + 1) - 1
        buffer_weights = weights[config.window - buffer.count % config.window :]
        radius = compute_weighted_quantile(buffer, buffer_weights, tail_mass, 1)
    return -radius, radius


@kernel
def _find_narrowest_offsets(buffer: ScoreBuffer, alpha: float) -> tuple[float, float]:
    """Return EnbPI's offsets: the split of `alpha` between the tails with the least width."""
    best_lower, best_upper = -np.inf, np.inf
    excluded_count = int(np.floor(alpha * (get_score_count(buffer) + 1) - 2 + ROUNDING_TOLERANCE))
    stride = max(excluded_count, 0) // ENBPI_SPLIT_COUNT + 1
    for count_below in range(0, excluded_count + 1, stride):
        lower = compute_weighted_quantile(buffer, None, count_below, -1)
        upper = compute_weighted_quantile(buffer, None, excluded_count - count_below, 1)
        if upper - lower < best_upper - best_lower:
            best_lower, best_upper = lower, upper
    return best_lower, best_upper


@kernel
def _compute_pid_radius(buffer: ScoreBuffer, level: Level) -> float:
    """Return the tracked radius plus the tangent integrator of the excess misses."""
    count = min(buffer.count, PID_MAX_COUNT)
    excess_misses = -level.upper_adjustment / ACI_STEP
    angle = excess_misses * np.log(count) / (PID_SATURATION * count)
    if angle >= np.pi / 2:
        return np.inf
    return max(0.0, level.radius + _get_score_range(buffer) * np.tan(max(angle, -np.pi / 2)))


@kernel
def _update_level(
    level: Level, buffer: ScoreBuffer, band: Band, value: float, alpha: float
) -> None:
    """Apply feedback to the miss rate and the radius. Both are bounded, in case of ties."""
    if band.calibrated:
        missed = not is_covered(band, value)
        level.upper_adjustment = update_capped_adjustment(
            level.upper_adjustment, ACI_STEP, alpha, missed, 1.0
        )
        radius_step = PID_STEP * _get_score_range(buffer)
        level.radius = max(level.radius - radius_step * (alpha - missed), 0.0)
    else:
        level.radius = buffer.scores[get_score_count(buffer) - 1]


@kernel
def _get_score_range(buffer: ScoreBuffer) -> float:
    return buffer.scores[get_score_count(buffer) - 1] - buffer.scores[0]
