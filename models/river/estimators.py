"""River estimators that add conformal intervals to another river model."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from river import base, linear_model, preprocessing, time_series

from ...conformal import Calibrator, Interval


class ConformalRegressor(base.Wrapper, base.Regressor):
    """Intervals for any river regressor, alone or as the last step of a pipeline.

    `with_interval` is river's own convention, and the only way through a pipeline.

    Parameters
    ----------
    regressor
        The model to wrap.
    alpha
        The target miss rate, or several for nested bands.
    method
        As for `Calibrator`.

    Examples
    --------
    >>> from river import datasets, linear_model, preprocessing
    >>> model = preprocessing.StandardScaler()
    >>> model |= ConformalRegressor(linear_model.LinearRegression())
    >>> covered = 0
    >>> for x, y in datasets.synth.Friedman(seed=0).take(2000):
    ...     covered += y in model.predict_one(x, with_interval=True)
    ...     model.learn_one(x, y)
    >>> round(covered / 2000, 1)
    0.9
    """

    def __init__(
        self, regressor: Any, alpha: float | Sequence[float] = 0.1, method: str = "auto"
    ) -> None:
        self.regressor = regressor
        self.alpha = alpha
        self.method = method
        self._calibrator = Calibrator(method, alpha)

    @property
    def _wrapped_model(self) -> Any:
        return self.regressor

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"regressor": preprocessing.StandardScaler() | linear_model.LinearRegression()}

    def predict_one(self, x: dict[Any, Any], with_interval: bool = False, **options: Any) -> Any:
        """Return the forecast, or its `Interval` if `with_interval`. Nothing is learned."""
        forecast = self.regressor.predict_one(x, **options)
        return self._calibrator.predict_one(forecast) if with_interval else forecast

    def learn_one(
        self, x: dict[Any, Any], y: Any, interval: Interval | None = None, **options: Any
    ) -> None:
        """Learn `y`. Pass the `interval` of `x` if other examples were learned since then."""
        self._calibrator.learn_one(interval or self.predict_one(x, with_interval=True), y)
        self.regressor.learn_one(x, y, **options)


class ConformalForecaster(time_series.base.Forecaster):
    """Intervals for any river time-series model. Each step has its own calibration.

    A value is scored against the intervals that `forecast` gave for it. Where `forecast` was not
    called between two values, it is called without exogenous inputs.

    Parameters
    ----------
    forecaster
        The model to wrap.
    horizon
        The most steps that will be requested with intervals.
    alpha
        The target miss rate, or several for nested bands.
    method
        As for `Calibrator`.
    """

    def __init__(
        self,
        forecaster: Any,
        horizon: int = 1,
        alpha: float | Sequence[float] = 0.1,
        method: str = "auto",
    ) -> None:
        if horizon < 1:
            raise ValueError(f"horizon must be 1 or more, not {horizon}")
        self.forecaster = forecaster
        self.horizon = horizon
        self.alpha = alpha
        self.method = method
        self._calibrators = [Calibrator(method, alpha) for _ in range(horizon)]
        self._issued_intervals: deque[list[Interval]] = deque([[]], horizon)
        """The intervals issued after each recent value, newest first."""

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"forecaster": time_series.HoltWinters(alpha=0.5), "horizon": 3}

    def forecast(
        self, horizon: int, xs: Sequence[Any] | None = None, with_interval: bool = False
    ) -> list[Any]:
        """Return `horizon` forecasts, or an `Interval` for each if `with_interval`."""
        if with_interval and horizon > self.horizon:
            raise ValueError(f"this model was made with horizon={self.horizon}, not {horizon}")
        forecasts = self.forecaster.forecast(horizon, xs)
        if not with_interval:
            return forecasts
        intervals = list(map(Calibrator.predict_one, self._calibrators, forecasts, strict=False))
        self._issued_intervals[0][:horizon] = intervals
        return intervals

    def learn_one(self, y: float, x: Any = None) -> None:
        """Score `y` against the intervals that were issued for it, and then learn it."""
        if not self._issued_intervals[0]:
            with suppress(IndexError):  # River's models raise this with too little history.
                self.forecast(self.horizon, with_interval=True)
        for step, intervals in enumerate(self._issued_intervals):
            if step < len(intervals):
                self._calibrators[step].learn_one(intervals[step], y)
        self.forecaster.learn_one(y, x)
        self._issued_intervals.appendleft([])
