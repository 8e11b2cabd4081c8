"""Corrects forecasts before `auto` computes intervals about them.

Only supplied forecasts and forecasts with features are corrected. Any other calibrator costs at
most a 4-byte index here, and its pending predictions cost nothing.
"""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ...jit import Array, kernel
from ...numerics.outliers import OUTLIER_RATIO, detect_inflated_scale, detect_sentinel, reset_row
from ...rows import RowAllocator, Rows, StateComponent, Stateful, prefix_keys
from ...typed_records import StructArray
from ..base import Operation, PendingPredictions, count_calibrators
from .context_blocks import ContextBlock, count_blocks, free_context, load_context, store_context
from .kernel_regression import (
    INPUT_COLUMN_DTYPE,
    KERNEL_ESTIMATE_DTYPE,
    InputColumn,
    KernelEstimate,
    compute_kernel_estimate,
)
from .prediction_context import PredictionContext
from .residual_regression import (
    CORRECTION_CONTEXT_DTYPE,
    CORRECTION_STATE_DTYPE,
    FIRST_FEATURE_COLUMN,
    FORECAST_COLUMN,
    LAST_VALUE_COLUMN,
    MAX_INPUT_COLUMNS,
    CorrectionContext,
    CorrectionState,
    count_terms,
    predict_correction,
    update_correction,
)


class _CorrectorArrays(NamedTuple):
    state_indices: Array
    column_indices: Array
    states: StructArray[CorrectionState]
    columns: StructArray[InputColumn]


class ForecastCorrector(Stateful):
    """Allocates a state for each calibrator, and a column for each input, on first use.

    Attributes
    ----------
    state_indices : Rows
        By calibrator: its row in `states`, or 0.
    column_indices : Rows
        By row of `states`: the row in `columns` of each input, or 0.
    """

    def __init__(self) -> None:
        self.state_indices = Rows(np.int32)
        self.column_indices = Rows(np.int32, MAX_INPUT_COLUMNS)
        self.states = RowAllocator(CORRECTION_STATE_DTYPE)
        self.columns = RowAllocator(INPUT_COLUMN_DTYPE)
        # Initially true, because a checkpoint may have been taken just after a reset.
        self._may_have_orphaned_contexts = True

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "state_indices": self.state_indices,
            "column_indices": self.column_indices,
            **prefix_keys("states", self.states),
            **prefix_keys("columns", self.columns),
        }

    def correct_forecasts(
        self, operations: NDArray[Any], features: NDArray[np.float64], pending: PendingPredictions
    ) -> None:
        """Set `shift` and `log_spread_ratio` in `operations`, and learn from their values.

        A correction context in `pending` is freed when its prediction is learned, when its
        prediction index is reused, and at the first call after its calibrator is reset. So there
        is never more than one per prediction index.
        """
        is_active = len(self.state_indices.array) > 0
        if not (is_active or features.shape[1] or operations["is_supplied"].any()):
            return
        state_indices = self.state_indices.reach(count_calibrators(operations))
        blocks = pending.correction_contexts
        if self._may_have_orphaned_contexts and pending.should_free_contexts:
            _free_orphaned_contexts(state_indices, pending.contexts, blocks.array)
            self._may_have_orphaned_contexts = False
        max_new_blocks, is_allocated = _measure_requirements(
            state_indices, self.column_indices.array, operations, features
        )
        if not is_allocated:
            self._allocate_rows(operations, features)
        block_count = max(len(blocks.array), 1)
        block_count = _run_operations(
            _CorrectorArrays(
                state_indices,
                self.column_indices.array,
                self.states.rows.array,
                self.columns.rows.array,
            ),
            operations,
            features,
            pending.contexts,
            blocks.reach(block_count + max_new_blocks),
            block_count,
            pending.should_free_contexts,
        )
        blocks.shrink_to(block_count)

    def reset_calibrators(self, calibrator_indices: NDArray[np.integer]) -> None:
        """Free the state and the columns of the calibrators at `calibrator_indices`."""
        all_indices = self.state_indices.array
        state_indices = all_indices[calibrator_indices[calibrator_indices < len(all_indices)]]
        state_indices = state_indices[state_indices > 0]
        self.states.free_rows(state_indices)
        self.columns.free_rows(self.column_indices.array[state_indices].ravel())
        self.column_indices.clear(state_indices)
        self.state_indices.clear(calibrator_indices)
        self._may_have_orphaned_contexts |= len(state_indices) > 0

    def _allocate_rows(self, operations: NDArray[Any], features: NDArray[np.float64]) -> None:
        state_indices = self.state_indices.array
        new_calibrators = _reserve_states(state_indices, operations, features)
        state_indices[new_calibrators] = self.states.allocate_rows(len(new_calibrators))
        column_indices = self.column_indices.reach(len(self.states.rows.array))
        new_entries = _reserve_columns(state_indices, column_indices, operations, features)
        column_indices.flat[new_entries] = self.columns.allocate_rows(len(new_entries))


@kernel
def _get_query_size(operation: Operation, features: Array) -> int:
    """Return the query size up to the last feature present, or 0 if nothing is to be corrected."""
    if not operation.should_predict:
        return 0
    for feature_count in range(features.shape[1], 0, -1):
        if not np.isnan(features[operation.record_index, feature_count - 1]):
            return FIRST_FEATURE_COLUMN + feature_count
    return FIRST_FEATURE_COLUMN * operation.is_supplied


@kernel
def _measure_requirements(
    state_indices: Array, column_indices: Array, operations: StructArray[Operation], features: Array
) -> tuple[int, bool]:
    """Return how many blocks `operations` can store, and whether their states and columns exist."""
    block_count = 0
    is_allocated = True
    for operation in operations:
        query_size = _get_query_size(operation, features)
        if query_size:
            block_count += 0 if operation.should_update else count_blocks(query_size)
            state_index = state_indices[operation.calibrator_index]
            if not (state_index and column_indices[state_index, query_size - 1]):
                is_allocated = False
    return block_count, is_allocated


@kernel
def _reserve_states(
    state_indices: Array, operations: StructArray[Operation], features: Array
) -> Array:
    """Set each missing entry of `state_indices` to -1, and return their indices."""
    reserved = [0][:0]  # Numba infers the type of an empty list from such a slice.
    for operation in operations:
        if _get_query_size(operation, features) and not state_indices[operation.calibrator_index]:
            state_indices[operation.calibrator_index] = -1
            reserved.append(int(operation.calibrator_index))
    return np.array(reserved)


@kernel
def _reserve_columns(
    state_indices: Array, column_indices: Array, operations: StructArray[Operation], features: Array
) -> Array:
    """Set each missing entry of `column_indices` to -1, and return their flat indices."""
    reserved = [0][:0]
    for operation in operations:
        state_index = state_indices[operation.calibrator_index]
        for j in range(_get_query_size(operation, features)):
            if not column_indices[state_index, j]:
                column_indices[state_index, j] = -1
                reserved.append(state_index * MAX_INPUT_COLUMNS + j)
    return np.array(reserved)


@kernel
def _free_orphaned_contexts(
    state_indices: Array,
    predictions: StructArray[PredictionContext],
    blocks: StructArray[ContextBlock],
) -> None:
    """Free each correction context whose calibrator has been reset."""
    for prediction in predictions:
        if prediction.correction_block_index:
            calibrator_index = blocks[prediction.correction_block_index].calibrator_index
            if calibrator_index >= 0 and not state_indices[calibrator_index]:
                free_context(blocks, prediction.correction_block_index)
                prediction.correction_block_index = 0


@kernel
def _run_operations(
    arrays: _CorrectorArrays,
    operations: StructArray[Operation],
    features: Array,
    predictions: StructArray[PredictionContext],
    blocks: StructArray[ContextBlock],
    block_count: int,
    should_free_contexts: bool,
) -> int:
    """Run `operations` in order, and return the new `block_count` (see `store_context`)."""
    state_indices, all_column_indices, states, columns = arrays
    estimate_buffer = np.zeros(1, KERNEL_ESTIMATE_DTYPE)
    context_buffer = np.zeros(1, CORRECTION_CONTEXT_DTYPE)
    context_words = context_buffer.view(np.int64)
    for operation in operations:
        if operation.prediction_index < 0:
            continue
        # A record does not keep its array alive, so these are taken inside the loop.
        estimate: KernelEstimate = estimate_buffer[0]
        context: CorrectionContext = context_buffer[0]
        prediction = predictions[operation.prediction_index]
        context.query_size = _get_query_size(operation, features)
        if prediction.correction_block_index:
            if operation.should_update and not operation.should_predict:
                load_context(blocks, prediction.correction_block_index, context_words)
            if operation.should_predict or (operation.should_update and should_free_contexts):
                free_context(blocks, prediction.correction_block_index)
                prediction.correction_block_index = 0
        state_index = state_indices[operation.calibrator_index]
        if not (context.query_size and state_index):
            continue
        state, column_indices = states[state_index], all_column_indices[state_index]
        if operation.should_predict:
            has_value = state.kernel_regression.count > 0
            context.query[LAST_VALUE_COLUMN] = state.value if has_value else np.nan
            context.query[FORECAST_COLUMN] = operation.forecast
            for j in range(FIRST_FEATURE_COLUMN, context.query_size):
                context.query[j] = features[operation.record_index, j - FIRST_FEATURE_COLUMN]
        if state.kernel_regression.count:
            query = context.query[: context.query_size]
            compute_kernel_estimate(
                state.kernel_regression, columns, column_indices, query, estimate
            )
        if operation.should_predict:
            predict_correction(state, columns, column_indices, context, operation, estimate)
        if not operation.should_update:
            context.terms[count_terms(context.query_size)] = 0  # pads the last stored word
            prediction.correction_block_index, block_count = store_context(
                blocks, block_count, operation.calibrator_index, context_words
            )
            continue
        error = operation.value - context.query[FORECAST_COLUMN] - context.shift
        is_tied = operation.value == state.value
        is_outlier = abs(error) > OUTLIER_RATIO * max(state.recent_error, state.baseline_error) > 0
        if is_outlier and detect_sentinel(
            state.sentinel, operation.value, state.kernel_regression.count
        ):
            continue
        if not is_tied and detect_inflated_scale(state, error, state.baseline_error):
            reset_row(states, state_index)
            for column_index in column_indices:
                reset_row(columns, column_index)
        else:
            update_correction(state, columns, column_indices, context, operation, estimate)
    return block_count
