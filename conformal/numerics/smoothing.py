"""Exponentially weighted moving averages and clipping."""

from ..jit import kernel

RESIDUAL_DECAY = 0.8
"""Published (Lin et al., 2022, TQA). The per-step decay of a series' mean absolute residual."""
COVERAGE_WINDOW = 200
"""Tuned. The effective number of outcomes in the reported running coverage."""


@kernel
def update_ewma(mean: float, value: float, rate: float, count: int) -> float:
    """Return `mean` updated with its `count`-th value, which has weight `max(rate, 1 / count)`."""
    return mean + (rate if rate * count >= 1 else 1 / count) * (value - mean)


@kernel
def update_running_coverage(coverage: float, is_covered: bool, count: int) -> float:
    """Return `coverage` updated with its `count`-th outcome, over `COVERAGE_WINDOW` outcomes."""
    return coverage + (is_covered - coverage) / min(count, COVERAGE_WINDOW)


@kernel
def clip_symmetric(value: float, limit: float) -> float:
    """Return `value` clipped to `[-limit, limit]`."""
    return max(-limit, min(value, limit))
