"""Serves a trained HopCPT network, without torch."""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import (
    Band,
    KernelArguments,
    Level,
    Method,
    enforce_nesting,
    record_outcome,
    update_capped_adjustment,
)
from ...conformal.intervals.windowed import ACI_STEP, MAX_WINDOW
from ...conformal.jit import kernel
from ...conformal.numerics.score_buffer import get_score_count, has_enough_scores
from ...conformal.rows import Rows, StateComponent
from ...conformal.typed_records import StructArray
from .attention import (
    ResidualMemory,
    compute_attention_weights,
    compute_residual_bound,
    create_memory_dtype,
    insert_residual,
    recompute_keys,
)
from .inputs import LagBuffer, build_inputs, create_context_dtype, create_lag_buffer_dtype, push_lag
from .model import EncoderWeights, HopCPTModel, validate_replacement

MIN_EXPECTED_MISSES = 8
"""Tuned. The memory holds at least this many residuals divided by the smallest alpha."""


class ModelState(StateComponent):
    """The active model. Checkpoints include it, because it can be replaced while serving."""

    def __init__(self, data: bytes) -> None:
        self.model = HopCPTModel.from_bytes(data)
        self.data = data

    @property
    @override
    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, np.uint8)

    @override
    def load(self, array: NDArray[Any]) -> None:
        data = array.tobytes()
        self.model = HopCPTModel.from_bytes(data)
        self.data = data


class HopCPTMethod(Method):
    """Equal-tailed quantiles of past residuals, weighted by the similarity of their steps.

    Coverage is approximate, and requires attention to steps whose errors are distributed like
    the current one's. A reading costs time in proportion to memory x inputs.

    Unlike Auer et al., this computes quantiles exactly, not from a sample, and gives the predicted
    residual the mean weight. Uniform attention therefore equals split conformal prediction.

    Parameters
    ----------
    alphas : ndarray
        The target miss rates, in ascending order.
    model : bytes
        The contents of a model file.
    feedback : bool
        Adjust each tail's level by its misses. This gives long-run coverage on any data, and may
        make a bound infinite.
    """

    def __init__(self, alphas: NDArray[np.float64], model: bytes, feedback: bool) -> None:
        self.weights = ModelState(model)
        self.feedback = feedback
        shape = self.weights.model.shape
        super().__init__(alphas, create_lag_buffer_dtype(shape), create_context_dtype(shape))
        min_capacity = min(round(MIN_EXPECTED_MISSES / float(alphas[0])), MAX_WINDOW)
        capacity = max(shape.memory, min_capacity)
        self.memories = Rows(create_memory_dtype(shape._replace(memory=capacity)))

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {**super().get_state(), "weights": self.weights, "memories": self.memories}

    @override
    def reset_calibrators(self, calibrator_indices: NDArray[np.integer]) -> None:
        super().reset_calibrators(calibrator_indices)
        self.memories.clear(calibrator_indices)

    @override
    def get_feature_keys(self) -> tuple[int, ...]:
        return self.weights.model.shape.features

    @override
    def load_model(self, model: bytes) -> None:
        if model != self.weights.data:
            validate_replacement(self.weights.model, HopCPTModel.from_bytes(model))
            self.weights.load(np.frombuffer(model, np.uint8))
            recompute_keys(self.weights.model.encoder, self.memories.array)

    def _run_kernel(self, arguments: KernelArguments) -> None:
        lag_buffers = self.calibrator_states.array
        memories = self.memories.reach(len(lag_buffers))
        _run_operations(self.weights.model.encoder, self.feedback, lag_buffers, memories, arguments)


@kernel
def _run_operations(
    encoder: EncoderWeights,
    has_feedback: bool,
    lag_buffers: StructArray[LagBuffer],
    memories: StructArray[ResidualMemory],
    arguments: KernelArguments,
) -> None:
    """Run `arguments.operations` in order, modifying `lag_buffers` and `memories`.

    A prediction weights the stored residuals by attention, and takes a weighted quantile for each
    tail. An update stores the value and its residual, and adjusts the miss rates if `has_feedback`.
    """
    alphas, operations, features, levels, bands, contexts, outcomes = arguments
    weights = np.empty(MAX_WINDOW, np.int32)
    for i in range(len(operations)):
        operation = operations[i]
        calibrator_index, prediction_index = operation.calibrator_index, operation.prediction_index
        lags, memory = lag_buffers[calibrator_index], memories[calibrator_index]
        if operation.should_predict:
            context = contexts[prediction_index]
            build_inputs(lags, operation, features, context)
            total_weight = compute_attention_weights(encoder, memory, context.inputs, weights)
            for a in range(len(alphas)):
                band, level = bands[prediction_index, a], levels[calibrator_index, a]
                tail = alphas[a] / 2
                lower_offset = context.spread * compute_residual_bound(
                    memory, weights, total_weight, tail + level.lower_adjustment, -1
                )
                upper_offset = context.spread * compute_residual_bound(
                    memory, weights, total_weight, tail + level.upper_adjustment, 1
                )
                band.forecast = operation.forecast
                band.lower = operation.forecast + lower_offset
                band.upper = operation.forecast + upper_offset
                band.calibrated = has_enough_scores(get_score_count(memory.residuals), tail)
            enforce_nesting(bands, prediction_index)
        if operation.should_update:
            push_lag(lags, operation.value)
        if prediction_index < 0:
            continue
        if operation.should_update:
            context = contexts[prediction_index]
            residual = operation.value - bands[prediction_index, 0].forecast
            insert_residual(encoder, memory, context.inputs, residual / context.spread)
        for a in range(len(alphas)):
            band, level = bands[prediction_index, a], levels[calibrator_index, a]
            if operation.should_update and has_feedback and band.calibrated:
                _update_adjustments(band, level, alphas[a] / 2, operation.value)
            record_outcome(operation, band, level, outcomes[i, a])


@kernel
def _update_adjustments(band: Band, level: Level, tail: float, value: float) -> None:
    """Apply ACI to each tail of `level`, whose target miss rate is `tail`.

    Neither bound may pass the median, so the bounds never cross and ties cannot cause windup.
    """
    level.lower_adjustment = update_capped_adjustment(
        level.lower_adjustment, ACI_STEP, tail, value < band.lower, 0.5 - tail
    )
    level.upper_adjustment = update_capped_adjustment(
        level.upper_adjustment, ACI_STEP, tail, value > band.upper, 0.5 - tail
    )
