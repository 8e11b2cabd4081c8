"""The library API: prediction intervals for your own forecasts, of one series or many."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .intervals.backtest import DelayedLearner
from .intervals.base import BAND_DTYPE, OPERATION_DTYPE, PendingPredictions
from .limits import MAX_FEATURES, MAX_HORIZON, MAX_MAGNITUDE
from .presets import create_method
from .rows import Rows

MAX_SLOTS = 1_000_000
MAX_EPOCH_SECONDS = 9e9
"""Derived. Larger times overflow 64-bit nanoseconds."""


class _Predictions(NamedTuple):
    """What is needed to learn the values of a batch of intervals."""

    operations: NDArray[Any]
    pending: PendingPredictions


@dataclass(frozen=True)
class Intervals:
    """One interval per forecast.

    Attributes
    ----------
    forecast : ndarray
        The forecasts, unchanged.
    lower, upper : ndarray
        The bounds. With several alphas there is a column for each, in the order given.
    calibrated : ndarray of bool
        False during a series' warm-up, when its bounds may be infinite.
    """

    forecast: NDArray[np.float64]
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    calibrated: NDArray[np.bool_]
    _predictions: _Predictions | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Interval:
    """An interval for one forecast. With several alphas, all fields but `forecast` are lists."""

    forecast: float
    lower: Any
    upper: Any
    calibrated: Any
    _predictions: _Predictions = field(repr=False, compare=False)

    def __contains__(self, value: float) -> bool:
        return bool(np.all((np.array(self.lower) <= value) & (value <= np.array(self.upper))))


class Calibrators:
    """Prediction intervals for many series at once.

    Series are identified by `slots` from 0, and need no declaration. Rows are processed in order,
    so a batch may contain a series many times, and results do not depend on batch boundaries.

    Parameters
    ----------
    method : str
        A name in `presets.METHODS`; docs/methods.md has their guarantees.
    alpha : float or sequence of float
        The target miss rate, or several for nested intervals.
    window : int, optional
        The number of past scores, for `split`, `enbpi`, `nexcp`, `aci` and `pid`.
    horizon : int
        The number of steps from a forecast's origin to its target. `calibrate_many` delays each
        update by it, and `auto` accounts for the autocorrelation of overlapping residuals.

    Examples
    --------
    >>> import numpy as np
    >>> values = np.random.default_rng(0).normal(size=(2000, 50))
    >>> slots = np.tile(np.arange(50), 2000)
    >>> bands = Calibrators(alpha=0.1).calibrate_many(slots, 0.0, values.ravel())
    >>> round(float(np.mean((bands.lower <= values.ravel()) & (values.ravel() <= bands.upper))), 2)
    0.91
    """

    def __init__(
        self,
        method: str = "auto",
        alpha: float | Sequence[float] = 0.1,
        window: int | None = None,
        horizon: int = 1,
    ) -> None:
        if not 1 <= horizon <= MAX_HORIZON:
            raise ValueError(f"horizon must be from 1 to {MAX_HORIZON}, not {horizon}")
        self._horizon = horizon
        self._method = create_method(method, np.atleast_1d(alpha), window)
        self._alpha_indices = np.searchsorted(self._method.alphas, alpha)
        self._delayed_learner = DelayedLearner(self._method, horizon)

    def predict_many(
        self,
        slots: ArrayLike,
        forecasts: ArrayLike,
        *,
        times: ArrayLike | None = None,
        features: ArrayLike | None = None,
        spreads: ArrayLike | None = None,
    ) -> Intervals:
        """Return an interval for each forecast. Nothing is learned.

        Parameters
        ----------
        slots : array of int
            The series of each row.
        forecasts : float or array
            The point forecasts.
        times : array, optional
            The target times, as `datetime64` or epoch seconds, for the profiles of `auto`.
        features : 2-D array, optional
            A row per forecast, with NaN for a missing feature.
        spreads : float or array, optional
            Your model's standard deviations, which scale the intervals.
        """
        operations = _create_operations(slots)
        _set_forecasts(operations, self._horizon, forecasts, times, spreads)
        operations["prediction_index"] = operations["record_index"]
        pending = self._create_pending(len(operations))
        feature_matrix = _validate_features(features, len(operations))
        outcomes = self._method.run_operations(operations, feature_matrix, pending)
        return self._create_intervals(outcomes, _Predictions(operations, pending))

    def learn_many(self, intervals: Intervals, values: ArrayLike) -> None:
        """Score `values` against the `intervals` from `predict_many`, after any delay."""
        self._learn_values(intervals._predictions, values)

    def calibrate_many(
        self,
        slots: ArrayLike,
        forecasts: ArrayLike,
        values: ArrayLike,
        *,
        times: ArrayLike | None = None,
        features: ArrayLike | None = None,
        spreads: ArrayLike | None = None,
    ) -> Intervals:
        """Backtest the rows in order: predict each interval, and learn its value.

        An interval depends only on the values `horizon` or more rows earlier in its series. The
        last `horizon - 1` values (`horizon` for a cohort method) are learned as later calls
        continue the series, or at its next `learn_many`.

        Parameters
        ----------
        slots, forecasts, times, features, spreads
            As for `predict_many`.
        values : float or array
            The observed value of each row.
        """
        operations = _create_operations(slots)
        _set_forecasts(operations, self._horizon, forecasts, times, spreads)
        operations["should_update"] = True
        operations["value"] = _validate_numbers("values", values, len(operations))
        feature_matrix = _validate_features(features, len(operations))
        outcomes = self._delayed_learner.calibrate_operations(operations, feature_matrix)
        return self._create_intervals(outcomes, None)

    def _learn_values(self, predictions: _Predictions | None, values: ArrayLike) -> None:
        if predictions is None:
            raise ValueError("intervals came from calibrate_many, which has learned their values")
        operations, pending = predictions
        if pending.contexts.dtype != self._method.context_dtype or pending.bands.shape[1] != len(
            self._method.alphas
        ):
            raise ValueError("intervals came from a calibrator with other settings")
        operations["should_predict"], operations["should_update"] = False, True
        operations["value"] = _validate_numbers("values", values, len(operations))
        self._delayed_learner.flush_calibrators(operations["calibrator_index"])
        self._method.run_operations(operations, np.empty((len(operations), 0)), pending)

    def _create_pending(self, count: int) -> PendingPredictions:
        """Create storage that the intervals own, so that it is garbage-collected with them."""
        return PendingPredictions(
            np.zeros((count, len(self._method.alphas)), BAND_DTYPE),
            np.zeros(count, self._method.context_dtype),
            Rows(self._method.correction_context_dtype),
            should_free_contexts=False,
        )

    def _create_intervals(
        self, outcomes: NDArray[Any], predictions: _Predictions | None
    ) -> Intervals:
        lower, upper, calibrated = (
            outcomes[name][:, self._alpha_indices] for name in ("lower", "upper", "calibrated")
        )
        return Intervals(outcomes["forecast"][:, 0], lower, upper, calibrated, predictions)


class Calibrator:
    """Prediction intervals for one series. The parameters are those of `Calibrators`.

    Examples
    --------
    >>> calibrator = Calibrator("split", alpha=0.1)
    >>> for error in range(1, 10):
    ...     calibrator.learn_one(calibrator.predict_one(100.0), 100.0 + error)
    >>> calibrator.predict_one(50.0)
    Interval(forecast=50.0, lower=41.0, upper=59.0, calibrated=True)
    """

    def __init__(
        self,
        method: str = "auto",
        alpha: float | Sequence[float] = 0.1,
        window: int | None = None,
        horizon: int = 1,
    ) -> None:
        self._calibrators = Calibrators(method, alpha, window, horizon)

    def predict_one(
        self,
        forecast: float,
        *,
        time: float | np.datetime64 | None = None,
        features: Sequence[float] | None = None,
        spread: float | None = None,
    ) -> Interval:
        """Return the interval for `forecast`. Nothing is learned.

        Parameters
        ----------
        forecast, time, features, spread
            One row of the corresponding parameters of `Calibrators.predict_many`.
        """
        calibrators = self._calibrators
        operations = np.zeros(1, OPERATION_DTYPE)
        _set_forecasts(operations, calibrators._horizon, forecast, time, spread)
        pending = calibrators._create_pending(1)
        feature_matrix = _validate_features(None if features is None else [features], 1)
        calibrators._method.run_operations(operations, feature_matrix, pending)
        bands = pending.bands[0, calibrators._alpha_indices]
        _, lower, upper, calibrated = (
            map(list, zip(*bands.tolist(), strict=True)) if bands.ndim else bands.item()
        )
        predictions = _Predictions(operations, pending)
        return Interval(float(forecast), lower, upper, calibrated, predictions)

    def learn_one(self, interval: Interval, value: float) -> None:
        """Score `value` against the `interval` from `predict_one`, after any delay."""
        self._calibrators._learn_values(interval._predictions, value)


def _create_operations(slots: ArrayLike) -> NDArray[Any]:
    slots = np.asarray(slots)
    if slots.ndim != 1 or (
        len(slots) and (slots.dtype.kind not in "iu" or slots.min() < 0 or slots.max() >= MAX_SLOTS)
    ):
        raise ValueError(f"slots must be a list of integers from 0 to {MAX_SLOTS - 1:,}")
    operations = np.zeros(len(slots), OPERATION_DTYPE)
    operations["calibrator_index"] = slots
    operations["record_index"] = np.arange(len(slots))
    return operations


def _set_forecasts(
    operations: NDArray[Any],
    horizon: int,
    forecasts: ArrayLike,
    times: ArrayLike | None,
    spreads: ArrayLike | None,
) -> None:
    operations["should_predict"] = operations["is_supplied"] = True
    operations["horizon"] = horizon
    operations["forecast"] = _validate_numbers("forecasts", forecasts, len(operations))
    if times is not None:
        operations["time"] = _convert_to_nanoseconds(np.asarray(times), len(operations))
    if spreads is not None:
        operations["spread"] = _validate_numbers("spreads", spreads, len(operations))
        if (operations["spread"] < 1 / MAX_MAGNITUDE).any():
            raise ValueError("spreads must be above zero")


def _convert_to_nanoseconds(times: NDArray[Any], count: int) -> NDArray[Any]:
    if times.dtype.kind in "MO":
        times = (times.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    seconds = np.asarray(_validate_numbers("times", times, count))
    if (abs(seconds) > MAX_EPOCH_SECONDS).any():
        raise ValueError("times must be datetime64 or epoch seconds, between 1685 and 2255")
    return (seconds * 1e6).round().astype(np.int64) * 1000


def _validate_numbers(name: str, argument: ArrayLike, count: int) -> Any:
    """Return `argument`, the parameter called `name`, as one float or an array of `count`."""
    if isinstance(argument, float) and abs(argument) < MAX_MAGNITUDE:
        return argument
    numbers = np.asarray(argument, np.float64)
    if numbers.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one number or {count}, not of shape {numbers.shape}")
    valid_mask = abs(numbers) < MAX_MAGNITUDE
    if not valid_mask.all():
        raise ValueError(
            f"{name} must be finite and below {MAX_MAGNITUDE:g}, not {numbers[~valid_mask][0]}"
        )
    return numbers


def _validate_features(features: ArrayLike | None, row_count: int) -> NDArray[np.float64]:
    if features is None:
        return np.empty((row_count, 0))
    matrix = np.array(features, np.float64, order="C")
    if matrix.ndim != 2 or len(matrix) != row_count or matrix.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"features must have {row_count} rows and at most {MAX_FEATURES} columns, "
            f"not shape {matrix.shape}"
        )
    if (abs(matrix) >= MAX_MAGNITUDE).any():
        raise ValueError(f"features must be NaN, or finite and below {MAX_MAGNITUDE:g}")
    return matrix
