"""Falls back to the built-in forecaster wherever another has no usable forecast."""

from typing import override

import numpy as np

from ..conformal.jit import Array, kernel
from ..conformal.limits import MAX_MAGNITUDE
from ..conformal.rows import Rows, StateComponent, prefix_keys
from ..conformal.typed_records import Int32, Struct, StructArray, create_dtype
from .builtin.forecaster import BuiltinForecaster
from .forecaster import Forecaster, Forecasts, Readings

ERROR_WINDOW = 30
"""Tuned. The effective number of errors in the fallback's spread."""


class ErrorTracker(Struct):
    """The mean squared error of the fallback at one horizon, and the forecast being evaluated."""

    forecast: float
    steps_remaining: Int32  # until the value of `forecast` arrives
    count: Int32
    mean_square: float


ERROR_TRACKER_DTYPE = create_dtype(ErrorTracker)


class FallbackForecaster(Forecaster):
    """Wraps a forecaster, and adds the detail `forecaster`: the source of each forecast.

    If the model gives spreads, the fallback gives its own recent error at each horizon, so that
    the scores of both have the same units.

    Parameters
    ----------
    model : Forecaster
        The primary forecaster.
    name : str
        Its name in the `forecaster` detail and in error messages.
    horizon : int
        The number of steps in each forecast.
    """

    def __init__(self, model: Forecaster, name: str, horizon: int) -> None:
        self.model = model
        self.slow = model.slow
        self.identity = model.identity
        self.fallback = BuiltinForecaster()
        self.errors = Rows(ERROR_TRACKER_DTYPE, horizon)
        self._names = np.array(["builtin", name], object)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            **prefix_keys("model", self.model),
            **prefix_keys("fallback", self.fallback),
            "errors": self.errors,
        }

    @override
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        value, spread, details = self.model.forecast_many(readings, horizon)
        details = details or {}
        fallback_value = self.fallback.forecast_many(readings, horizon).value
        for array in (value, spread, *details.values()):
            if array is not None and np.shape(array) != fallback_value.shape:
                raise ValueError(
                    f"{self._names[1]} must give arrays of a row per reading and a column per "
                    f"step, here {fallback_value.shape}, not {np.shape(array)}"
                )
        is_usable = abs(value) < MAX_MAGNITUDE
        if spread is not None:
            is_usable &= (spread >= 0) & (spread < MAX_MAGNITUDE)
            trackers = self.errors.reach(int(readings.slot.max(initial=-1)) + 1)
            spread = np.where(
                is_usable, spread, _update_spreads(trackers, readings, fallback_value)
            )
        source_detail = {"forecaster": self._names[is_usable.view(np.uint8)]}
        return Forecasts(
            np.where(is_usable, value, fallback_value), spread, source_detail | details
        )

    @override
    def reset_series(self, slots: Array) -> None:
        self.model.reset_series(slots)
        self.fallback.reset_series(slots)
        self.errors.clear(slots)


@kernel
def _update_spreads(
    trackers: StructArray[ErrorTracker], readings: Readings, forecasts: Array
) -> Array:
    """Update `trackers[slot, step]`, and return the RMS error by [reading, step].

    Each step evaluates one forecast at a time, so memory is linear in the horizon. Far steps
    therefore have few samples, and the result is made non-decreasing in the step.
    """
    spreads = np.zeros(forecasts.shape)
    for i in range(len(forecasts)):
        max_mean_square = 0.0
        for h in range(forecasts.shape[1]):
            tracker = trackers[readings.slot[i], h]
            if tracker.steps_remaining == 1:
                tracker.count = min(tracker.count + 1, ERROR_WINDOW)
                error = readings.value[i] - tracker.forecast
                tracker.mean_square += (error * error - tracker.mean_square) / tracker.count
            if tracker.steps_remaining <= 1:
                tracker.forecast = forecasts[i, h]
                tracker.steps_remaining = h + 2
            tracker.steps_remaining -= 1
            max_mean_square = max(max_mean_square, tracker.mean_square)
            spreads[i, h] = np.sqrt(max_mean_square)
    return spreads
