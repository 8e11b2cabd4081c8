"""Delays updates in `Calibrators.calibrate_many`, so that a backtest uses no future value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..rows import Rows
from ..typed_records import Struct, StructArray, create_dtype
from .base import (
    BAND_DTYPE,
    OPERATION_DTYPE,
    Method,
    Operation,
    PendingPredictions,
    count_calibrators,
)
from .cohort import CohortMethod


class _Queue(Struct):
    """One calibrator's ring buffer of `horizon` prediction indices."""

    block: int  # the indices start at (block - 1) * horizon; 0 if none is allocated
    issued_count: int
    learned_count: int


class _DelayedValue(Struct):
    time: int
    value: float


_QUEUE_DTYPE = create_dtype(_Queue)
_DELAYED_VALUE_DTYPE = create_dtype(_DelayedValue)


class DelayedLearner:
    """Learns each calibrator's values `horizon - 1` rows late, in the order of a live stream.

    If the method pools scores, a value is delayed until just before its calibrator's next row, so
    that it cannot affect another calibrator's interval for the current step.

    Parameters
    ----------
    method : Method
        The method that predicts and learns.
    horizon : int
        The number of rows of its calibrator between each forecast's origin and its target.
    """

    def __init__(self, method: Method, horizon: int) -> None:
        self._method = method
        self._horizon = horizon
        self._is_pooled = isinstance(method, CohortMethod)
        self._queues = Rows(_QUEUE_DTYPE)
        self._values = Rows(_DELAYED_VALUE_DTYPE)
        self._bands = Rows(BAND_DTYPE, len(method.alphas))
        self._contexts = Rows(method.context_dtype)
        self._correction_contexts = Rows(method.correction_context_dtype)

    def calibrate_operations(
        self, operations: NDArray[Any], features: NDArray[np.float64]
    ) -> NDArray[Any]:
        """Predict `operations`, schedule updates with their values, and return their outcomes."""
        if self._horizon == 1 and not self._is_pooled:
            self._values.reach(1)  # Each operation predicts and updates, so all use index 0.
            return self._run_operations(operations, features)
        queues = self._queues.reach(count_calibrators(operations))
        indices = operations["calibrator_index"]
        new_indices = np.unique(indices[queues["block"][indices] == 0])
        block_count = len(self._values.array) // self._horizon
        queues["block"][new_indices] = block_count + 1 + np.arange(len(new_indices))
        values = self._values.reach((block_count + len(new_indices)) * self._horizon)
        schedule = _interleave_updates(queues, values, self._horizon, self._is_pooled, operations)
        return self._run_operations(schedule, features)[schedule["should_predict"]]

    def flush_calibrators(self, calibrator_indices: NDArray[np.int32]) -> None:
        """Learn every delayed value of the calibrators at `calibrator_indices`."""
        queues = self._queues.array
        if len(queues):
            indices = np.unique(calibrator_indices[calibrator_indices < len(queues)])
            schedule = _drain_queues(queues, self._values.array, self._horizon, indices)
            self._run_operations(schedule, np.empty((1, 0)))

    def _run_operations(
        self, operations: NDArray[Any], features: NDArray[np.float64]
    ) -> NDArray[Any]:
        capacity = len(self._values.array)
        pending = PendingPredictions(
            self._bands.reach(capacity), self._contexts.reach(capacity), self._correction_contexts
        )
        return self._method.run_operations(operations, features, pending)


@kernel
def _interleave_updates(
    queues: StructArray[_Queue],
    values: StructArray[_DelayedValue],
    horizon: int,
    is_pooled: bool,
    operations: StructArray[Operation],
) -> Array:
    """Return a prediction for each of `operations`, and each update at the point it is due."""
    schedule: Array = np.zeros(2 * len(operations), OPERATION_DTYPE)
    count = 0
    for operation in operations:
        queue = queues[operation.calibrator_index]
        if queue.issued_count - queue.learned_count == horizon:
            _dequeue_update(queue, values, horizon, operation.calibrator_index, schedule[count])
            count += 1
        prediction_index = (queue.block - 1) * horizon + queue.issued_count % horizon
        values[prediction_index].time = operation.time
        values[prediction_index].value = operation.value
        schedule[count] = operation
        schedule[count].should_update = False
        schedule[count].prediction_index = prediction_index
        queue.issued_count += 1
        count += 1
        if queue.issued_count - queue.learned_count == horizon and not is_pooled:
            _dequeue_update(queue, values, horizon, operation.calibrator_index, schedule[count])
            count += 1
    return schedule[:count]


@kernel
def _drain_queues(
    queues: StructArray[_Queue],
    values: StructArray[_DelayedValue],
    horizon: int,
    calibrator_indices: Array,
) -> Array:
    """Return an update for each delayed value of the calibrators at `calibrator_indices`."""
    total_count = 0
    for index in calibrator_indices:
        total_count += queues[index].issued_count - queues[index].learned_count
    schedule: Array = np.zeros(total_count, OPERATION_DTYPE)
    count = 0
    for index in calibrator_indices:
        while queues[index].learned_count < queues[index].issued_count:
            _dequeue_update(queues[index], values, horizon, index, schedule[count])
            count += 1
    return schedule


@kernel
def _dequeue_update(
    queue: _Queue,
    values: StructArray[_DelayedValue],
    horizon: int,
    calibrator_index: int,
    update: Operation,
) -> None:
    """Remove the oldest value from `queue`, and fill the zeroed `update` with it."""
    update.should_update = True
    update.calibrator_index = calibrator_index
    update.prediction_index = (queue.block - 1) * horizon + queue.learned_count % horizon
    update.horizon = horizon
    update.time = values[update.prediction_index].time
    update.value = values[update.prediction_index].value
    queue.learned_count += 1
