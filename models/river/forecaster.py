"""Any river regressor or time-series model as the forecaster, with one copy per series.

A river model can be saved only by pickling, so checkpoints store each series' recent readings, and
the model is a function of those alone. Every `history` readings, the standby model becomes active,
and a new standby model starts to learn. The active model has therefore learned between `history`
and `2 * history` readings, and replaying those after a restart rebuilds it exactly.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, override

import numpy as np
from numpy.typing import NDArray
from river import base, time_series
from river.base.estimator import unwrap_estimator

from ...conformal.limits import MAX_MAGNITUDE
from ...conformal.numerics.time_bins import DAY_NS
from ...conformal.rows import Rows, StateComponent, record
from ..forecaster import Forecaster, Forecasts, Readings

log = logging.getLogger(__name__)

DEFAULT_HISTORY = 1000
MAX_HISTORY = 100_000
DEFAULT_LAGS = (1, 2, 3, 4, 5, 6, 12, 24)
MAX_FEATURE_COUNT = 16
MAX_CONSECUTIVE_FAILURES = 3
"""A model that has succeeded before is replaced after this many consecutive failures."""
MAX_SCALED_CHANGE = 8.0
"""Tuned. The bound of a regressor's target and prediction, in RMS changes."""
SERIES_DTYPE = record(count="i8", start_index="i8", failure_count="i4", has_succeeded="?")


class RiverForecaster(Forecaster):
    """Forecasts each series with its own clone of a river model.

    Parameters
    ----------
    model
        A time-series model sees the values alone. A regressor learns the next change from the
        inputs `lag_K`, `feature_K`, `day_sin` and `day_cos`, all near unit size, and forecasts
        later steps recursively.
    history
        A model has learned between one and two times this many readings. The default is
        `DEFAULT_HISTORY`, or four of the model's seasons if that is more.
    lags
        The lags of the past changes that a regressor receives.
    """

    slow = True

    def __init__(
        self, model: Any, history: int | None = None, lags: Sequence[int] = DEFAULT_LAGS
    ) -> None:
        estimator = unwrap_estimator(model) if isinstance(model, base.Estimator) else model
        if not isinstance(estimator, base.Regressor | time_series.base.Forecaster):
            raise ValueError(
                f"{type(estimator).__name__} is no river regressor or time-series model"
            )
        if history is None:
            season_length = int(getattr(estimator, "seasonality", getattr(estimator, "m", 0)))
            history = max(DEFAULT_HISTORY, 4 * season_length)
        if not lags or not all(1 <= size <= MAX_HISTORY for size in (history, *lags)):
            raise ValueError(f"history and lags must be from 1 to {MAX_HISTORY:,} readings")
        self._prototype = model
        self._is_regressor = isinstance(estimator, base.Regressor)
        self._history = history
        self._lags = lags
        self._window = max(*lags, *DEFAULT_LAGS) + 1
        self._capacity = 2 * history + self._window
        self.series = Rows(SERIES_DTYPE)
        self.times = Rows(np.int64, self._capacity)
        self.values = Rows(np.float64, self._capacity)
        self.features = Rows(np.float32, self._capacity, MAX_FEATURE_COUNT)
        self._models: dict[int, list[Any]] = {}
        """Per slot: the active model, and then the standby model if there is one."""
        self._replacement_count = 0

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "series": self.series,
            "times": self.times,
            "values": self.values,
            "features": self.features,
        }

    @override
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        for rows in (self.series, self.times, self.values):
            rows.reach(int(readings.slot.max(initial=-1)) + 1)
        forecasts = np.full((len(readings.slot), horizon), np.nan)
        for i, slot in enumerate(readings.slot.tolist()):
            series = self.series.array[slot]
            count, start_index = int(series["count"]), int(series["start_index"])
            if slot not in self._models:
                self._rebuild_models(slot, start_index, count)
            self._store_reading(slot, count, readings, i)
            self._learn_reading(slot, count, start_index)
            series["count"] = count + 1
            try:
                forecasts[i] = self._forecast_path(slot, count, int(readings.cadence[i]), horizon)
                series["has_succeeded"] = True
                series["failure_count"] = 0
            except Exception as error:
                self._record_failure(slot, series, error)
        return Forecasts(forecasts)

    @override
    def reset_series(self, slots: NDArray[np.integer]) -> None:
        super().reset_series(slots)
        for slot in slots.tolist():
            self._models.pop(slot, None)

    def _rebuild_models(self, slot: int, start_index: int, count: int) -> None:
        self._models[slot] = []
        skipped_rotations = max((count - start_index) // self._history - 1, 0)
        for index in range(start_index + skipped_rotations * self._history, count):
            self._learn_reading(slot, index, start_index)

    def _store_reading(self, slot: int, index: int, readings: Readings, row: int) -> None:
        """Store `readings[row]` as the series' reading `index`. Features are forward-filled."""
        buffer_index = index % self._capacity
        provided = readings.features[row, :MAX_FEATURE_COUNT]
        self.times.array[slot, buffer_index] = readings.time[row]
        self.values.array[slot, buffer_index] = readings.value[row]
        if self._is_regressor and (slot < len(self.features.array) or np.isfinite(provided).any()):
            features = self.features.reach(slot + 1)[slot]
            features[buffer_index] = features[buffer_index - 1]
            np.copyto(
                features[buffer_index, : len(provided)], provided, where=np.isfinite(provided)
            )

    def _learn_reading(self, slot: int, index: int, start_index: int) -> None:
        """Train both models on the stored reading `index`, rotating them first if that is due."""
        models = self._models[slot]
        if (index - start_index) % self._history == 0:
            models[:] = [*models[-1:], self._prototype.clone()]
        example: tuple[Any, ...] = (float(self.values.array[slot, index % self._capacity]),)
        if self._is_regressor:
            last_value, scale, changes, features = self._compute_recent_changes(slot, index - 1)
            if not scale:
                return
            time = int(self.times.array[slot, index % self._capacity])
            example = (
                self._build_inputs(changes, time) | features,
                _clip_change((example[0] - last_value) / scale),
            )
        for model in models:
            with suppress(Exception):  # A broken model is detected when its forecasts fail.
                model.learn_one(*example)

    def _forecast_path(self, slot: int, index: int, cadence: int, horizon: int) -> list[float]:
        model = self._models[slot][0]
        if self._is_regressor:
            value, scale, changes, features = self._compute_recent_changes(slot, index)
            time = int(self.times.array[slot, index % self._capacity])
            path = []
            for step in range(1, horizon + 1):
                change = model.predict_one(
                    self._build_inputs(changes, time + step * cadence) | features
                )
                changes.append(_clip_change(change))
                value += changes[-1] * scale
                path.append(value)
                features = dict.fromkeys(features, 0.0)
        else:
            path = model.forecast(horizon)
        if not all(abs(value) < MAX_MAGNITUDE for value in path):
            raise ArithmeticError("the forecast is not a finite number")
        return path

    def _compute_recent_changes(
        self, slot: int, index: int
    ) -> tuple[float, float, list[float], dict[str, float]]:
        """Return the value at `index`, the RMS change, and the scaled changes and features."""
        buffer_indices = np.arange(index + 1 - self._window, index + 1).clip(0) % self._capacity
        values = self.values.array[slot, buffer_indices]
        features = {}
        scale, changes = _standardize_changes(values)
        if slot < len(self.features.array):
            feature_scales, feature_changes = _standardize_changes(
                self.features.array[slot, buffer_indices].astype(np.float64)
            )
            features = {
                f"feature_{k + 1}": float(feature_changes[-1, k])
                for k in np.flatnonzero(feature_scales)
            }
        return float(values[-1]), float(scale) if index > 0 else 0.0, changes.tolist(), features

    def _build_inputs(self, changes: list[float], time: int) -> dict[str, float]:
        angle = math.tau * (time % DAY_NS) / DAY_NS
        lags = {f"lag_{lag}": changes[-lag] for lag in self._lags}
        return lags | {"day_sin": math.sin(angle), "day_cos": math.cos(angle)}

    def _record_failure(self, slot: int, series: NDArray[Any], error: Exception) -> None:
        """Count a failure after the first success, as many models raise in their first season."""
        series["failure_count"] += series["has_succeeded"]
        if series["failure_count"] == MAX_CONSECUTIVE_FAILURES:
            series["start_index"] = series["count"]
            series["failure_count"] = 0
            series["has_succeeded"] = False
            self._models[slot] = []
            self._replacement_count += 1
            if self._replacement_count.bit_count() == 1:  # Log at powers of two only.
                log.warning(
                    "Replaced a failing river model (%d so far): %r", self._replacement_count, error
                )


def _standardize_changes(columns: NDArray[np.float64]) -> tuple[Any, NDArray[np.float64]]:
    """Return each column's RMS change, and its changes divided by that."""
    changes = columns[1:] - columns[:-1]
    scale = np.sqrt((changes * changes).sum(0) / len(changes))
    return scale, changes / (scale + (scale == 0))


def _clip_change(change: float) -> float:
    """Clip `change` to `MAX_SCALED_CHANGE`, preserving NaN."""
    return min(max(change, -MAX_SCALED_CHANGE), MAX_SCALED_CHANGE)
