"""The interface of every forecaster."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ..conformal.rows import Rows, StateComponent, Stateful, prefix_keys


class Readings(NamedTuple):
    """Accepted readings, in order. A slot may appear many times."""

    slot: NDArray[np.int32]
    time: NDArray[np.int64]
    """Nanoseconds since 1970. Within a series, a time may repeat or decrease."""
    cadence: NDArray[np.int64]
    """The sampling interval in nanoseconds, above 0. Horizon h targets `time + h * cadence`."""
    value: NDArray[np.float64]
    features: NDArray[np.float64]
    """[reading, column], NaN where missing. A column keeps its meaning within one series."""


class Forecasts(NamedTuple):
    """The forecasts made after each reading. Every array is indexed by [reading, step - 1]."""

    value: NDArray[np.float64]
    """NaN where there is no forecast; the built-in forecaster is then used."""
    spread: NDArray[np.float64] | None = None
    """The forecaster's estimate of its error scale, which scales the score; 0 if it has none."""
    details: dict[str, NDArray[Any]] | None = None
    """Numbers or text to publish with each interval. The keys must be the same in every batch."""


class Forecaster(Stateful, ABC):
    """A forecaster of many series. Checkpoints store its `Rows` attributes, indexed by slot."""

    slow = False
    """Whether a batch takes long enough that the service must keep it off its event loop."""
    identity = ""
    """Must match to restore saved state, such as a digest of the weights. Default: the name."""

    def get_state(self) -> dict[str, StateComponent]:
        """Return the `Rows` attributes, by name. Built-in forecasters list their keys instead."""
        state: dict[str, StateComponent] = {}
        for name, attribute in vars(self).items():
            if isinstance(attribute, StateComponent):
                state[name] = attribute
            elif isinstance(attribute, Stateful):
                state |= prefix_keys(name, attribute)
        return state

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Zero the rows at `slots` in every `Rows` of `get_state`, as those series have expired."""
        for component in self.get_state().values():
            if isinstance(component, Rows):
                component.clear(slots)

    @abstractmethod
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        """Learn each reading in order, and after each forecast its series' next `horizon` steps.

        A forecast must not depend on later rows, nor on how readings are divided into batches.
        """

    def forecast_with_offsets(
        self, readings: Readings, horizon: int, offsets: NDArray[Any]
    ) -> Forecasts:
        """Like `forecast_many`, for a forecaster whose profiles can follow daylight saving.

        Parameters
        ----------
        readings, horizon
            As for `forecast_many`.
        offsets : ndarray of ClockOffset
            Per reading, the clock that its series follows. By default it is ignored.
        """
        return self.forecast_many(readings, horizon)


class LastValueForecaster(Forecaster):
    """Forecasts the last value at every step."""

    @override
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        return Forecasts(np.repeat(readings.value[:, None], horizon, axis=1))
