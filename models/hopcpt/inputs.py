"""The network's inputs for a step, defined once for training and for serving."""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import KernelArguments, Method, Operation
from ...conformal.jit import Array, kernel
from ...conformal.typed_records import Int32, Struct, StructArray, create_dtype
from .model import HopCPTShape


class LagBuffer(Struct):
    """A calibrator's latest values, the newest first."""

    count: int
    lagged_values: Array


class HopCPTContext(Struct):
    """What an update needs from a prediction."""

    spread: float
    inputs: Array


class RecordedExample(Struct):
    """One scored step. The residual is in units of the forecaster's spread."""

    calibrator_index: Int32
    horizon: Int32
    residual: float
    inputs: Array


def create_lag_buffer_dtype(shape: HopCPTShape) -> np.dtype[np.void]:
    """Return the dtype of a `LagBuffer` for a model of `shape`."""
    return create_dtype(LagBuffer, lagged_values=("f4", shape.lags))


def create_context_dtype(shape: HopCPTShape) -> np.dtype[np.void]:
    """Return the dtype of a `HopCPTContext` for a model of `shape`."""
    return create_dtype(HopCPTContext, inputs=("f4", (shape.inputs,)))


@kernel
def build_inputs(
    lags: LagBuffer, operation: Operation, features: Array, context: HopCPTContext
) -> None:
    """Fill `context`. Its inputs are the forecast, the lags and the features, NaN if missing."""
    lag_count = len(lags.lagged_values)
    context.spread = operation.spread or 1.0
    inputs = context.inputs
    inputs[:] = np.nan
    inputs[0] = operation.forecast
    for lag in range(min(lag_count, lags.count)):
        inputs[1 + lag] = lags.lagged_values[lag]
    for column in range(features.shape[1]):
        inputs[1 + lag_count + column] = features[operation.record_index, column]


@kernel
def push_lag(lags: LagBuffer, value: float) -> None:
    """Insert `value` as the newest lag, and drop the oldest."""
    for lag in range(len(lags.lagged_values) - 1, 0, -1):
        lags.lagged_values[lag] = lags.lagged_values[lag - 1]
    lags.lagged_values[0] = value
    lags.count += 1


class ResidualExamples(NamedTuple):
    """The scored steps of one calibrator, in order."""

    inputs: NDArray[np.float32]
    residuals: NDArray[np.float64]
    horizon: int = 1


class ExampleRecorder(Method):
    """Replaces HopCPT in an engine, and records the steps that it would store, for training."""

    def __init__(self, shape: HopCPTShape) -> None:
        super().__init__(
            np.array([0.5]), create_lag_buffer_dtype(shape), create_context_dtype(shape)
        )
        self._shape = shape
        self._example_dtype = create_dtype(RecordedExample, inputs=("f4", (shape.inputs,)))
        self._batches = [np.empty(0, self._example_dtype)]

    @override
    def get_feature_keys(self) -> tuple[int, ...]:
        return self._shape.features

    @property
    def recorded(self) -> NDArray[Any]:
        """Every `RecordedExample` so far, in order."""
        return np.concatenate(self._batches)

    def _run_kernel(self, arguments: KernelArguments) -> None:
        examples = np.empty(len(arguments.operations), self._example_dtype)
        count = _record_examples(self.calibrator_states.array, arguments, examples)
        self._batches.append(examples[:count].copy())


@kernel
def _record_examples(
    lag_buffers: StructArray[LagBuffer],
    arguments: KernelArguments,
    examples: StructArray[RecordedExample],
) -> int:
    """Write one of `examples` for each scored operation, and return their number."""
    count = 0
    for operation in arguments.operations:
        lags = lag_buffers[operation.calibrator_index]
        index = operation.prediction_index
        if operation.should_predict:
            build_inputs(lags, operation, arguments.features, arguments.contexts[index])
            arguments.bands[index, 0].forecast = operation.forecast
        if operation.should_update:
            push_lag(lags, operation.value)
        if operation.should_update and index >= 0:
            example, context = examples[count], arguments.contexts[index]
            example.calibrator_index = operation.calibrator_index
            example.horizon = operation.horizon
            residual = operation.value - arguments.bands[index, 0].forecast
            example.residual = residual / context.spread
            example.inputs[:] = context.inputs
            count += 1
    return count
