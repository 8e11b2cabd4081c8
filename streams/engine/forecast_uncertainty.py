"""Converts users' standard deviations and quantiles to the center and spread that a method uses.

Quantiles become their midpoint and half their distance, so a symmetric method gives conformalized
quantile regression with the score scaled by the width. Their order then does not matter.
"""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import Operation
from ...conformal.jit import Array, kernel
from ...conformal.limits import MAX_MAGNITUDE
from ...conformal.rows import Rows, StateComponent, Stateful
from ...conformal.typed_records import Struct, StructArray, create_dtype
from ..schema.records import UNCERTAINTY_FIELDS

MIN_SPREAD_RATIO = 0.02
"""Tuned. The lower limit of a spread, relative to the baseline."""
MAX_UPDATE_RATIO = 100
"""Tuned. The upper limit of a spread that updates the baseline, relative to the baseline."""
BASELINE_WINDOW = 200
"""Tuned. The effective number of spreads in the baseline."""
MAX_RELATIVE_SPREAD = 1e15
"""Derived. Limits a spread relative to the first, in both directions, so that scores are finite."""


class BaselineSpread(Struct):
    """The spreads that one series has supplied at one horizon."""

    first_spread: float  # the unit in which the method receives spreads
    mean: float
    count: int


class OriginalForecast(Struct):
    """The forecast that the user supplied with a pending prediction."""

    forecast: float
    is_recentered: bool  # the method received the midpoint of the quantiles instead


BASELINE_SPREAD_DTYPE = create_dtype(BaselineSpread)
ORIGINAL_FORECAST_DTYPE = create_dtype(OriginalForecast)


def fill_quantile_midpoints(
    forecast: NDArray[np.float64], uncertainty: NDArray[np.float64]
) -> NDArray[Any]:
    """Return `forecast`, with each NaN replaced by the midpoint of that record's quantiles."""
    return np.where(np.isnan(forecast), uncertainty[:, 1] / 2 + uncertainty[:, 2] / 2, forecast)


class ForecastUncertainty(Stateful):
    """Normalizes supplied spreads, so that scores keep their units if a series stops sending them.

    A spread is divided by the series' first spread. A missing one is replaced by the baseline.

    Parameters
    ----------
    horizon : int
        The number of horizons per series.
    """

    def __init__(self, horizon: int) -> None:
        self.baseline_spreads = Rows(BASELINE_SPREAD_DTYPE, horizon)
        self.original_forecasts = Rows(ORIGINAL_FORECAST_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "baseline_spreads": self.baseline_spreads,
            "original_forecasts": self.original_forecasts,
        }

    def apply_spreads(
        self,
        operations: NDArray[Any],
        slots: NDArray[np.int32],
        uncertainty: NDArray[np.float64] | None,
    ) -> NDArray[np.float64] | None:
        """Set `forecast` and `spread` in the operations of supplied forecasts.

        Parameters
        ----------
        operations : ndarray of Operation
            Modified in place.
        slots : ndarray
            The slot of each record.
        uncertainty : ndarray or None
            `Records.uncertainty`.

        Returns
        -------
        ndarray or None
            Per operation, the forecast to publish, or NaN if it was not recentered. None if no
            record has ever supplied an uncertainty.
        """
        if uncertainty is None:
            if not len(self.baseline_spreads.array):
                return None
            uncertainty = np.full((len(slots), len(UNCERTAINTY_FIELDS)), np.nan)
        return _apply_spreads(
            self.baseline_spreads.reach(int(slots.max(initial=0)) + 1),
            self.original_forecasts.reach(int(operations["prediction_index"].max(initial=0)) + 1),
            operations,
            slots,
            uncertainty,
        )

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the baselines of `slots`."""
        self.baseline_spreads.clear(slots)


@kernel
def _apply_spreads(
    baselines: StructArray[BaselineSpread],
    originals: StructArray[OriginalForecast],
    operations: StructArray[Operation],
    slots: Array,
    uncertainty: Array,
) -> Array:
    """Implement `apply_spreads`, updating `baselines[slot, step]` and `originals[prediction]`."""
    published_forecasts = np.full(len(operations), np.nan)
    for i in range(len(operations)):
        operation = operations[i]
        if operation.prediction_index < 0:
            continue
        original = originals[operation.prediction_index]
        if operation.should_predict:
            original.forecast = operation.forecast
            original.is_recentered = False
        if operation.should_predict and operation.is_supplied:
            spread = uncertainty[operation.record_index, 0]
            lower = uncertainty[operation.record_index, 1]
            upper = uncertainty[operation.record_index, 2]
            if not np.isnan(lower):
                operation.forecast = (lower + upper) / 2
                spread = abs(upper - lower) / 2
                original.is_recentered = True
            baseline = baselines[slots[operation.record_index], operation.horizon - 1]
            if spread > 1 / MAX_MAGNITUDE:
                baseline.first_spread = baseline.first_spread or spread
                baseline.count = min(baseline.count + 1, BASELINE_WINDOW)
                clipped_spread = min(spread, MAX_UPDATE_RATIO * (baseline.mean or spread))
                baseline.mean += (clipped_spread - baseline.mean) / baseline.count
            if baseline.first_spread:
                min_spread = MIN_SPREAD_RATIO * baseline.mean
                spread = baseline.mean if np.isnan(spread) else max(spread, min_spread)
                relative_spread = max(spread / baseline.first_spread, 1 / MAX_RELATIVE_SPREAD)
                operation.spread = min(relative_spread, MAX_RELATIVE_SPREAD)
        if original.is_recentered:
            published_forecasts[i] = original.forecast
    return published_forecasts
