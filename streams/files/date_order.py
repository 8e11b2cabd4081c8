"""Selects the order of day, month and year that gives the most regular time steps."""

import numpy as np
import polars as pl

from ...conformal.numerics.time_bins import DAY_NS, SECOND_NS
from ..schema.errors import InputFormatError

ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

MIN_COST_MARGIN = 3.0
"""Derived: one step 20 times too long. A month at midnight in 12-hourly data is 60 times."""
INVALID_DATE_COST = 10.0
"""Derived: more than a step of a year in hourly data, which costs log(8,760) = 9.1."""

_MINUTE_NS = 60 * SECOND_NS
_MIN_ANNUAL_STEP_NS = 360 * DAY_NS


class DateOrderDetector:
    """Accumulates the distinct minutes that each candidate order gives.

    Parameters
    ----------
    orders : list of str
        The keys of `ORDER_NAMES` that the syntax of the dates allows.
    conventional_order : str or None
        The order that the syntax implies, if any. It only breaks a tie.
    """

    def __init__(self, orders: list[str], conventional_order: str | None) -> None:
        self.orders = orders
        self._conventional_order = conventional_order
        self._times = pl.DataFrame(schema={"text": pl.String} | dict.fromkeys(orders, pl.Int64))

    def add_times(self, times: pl.DataFrame) -> None:
        """Add rows of `text` and, per order, nanoseconds since 1970 or null if invalid."""
        times = times.filter(pl.any_horizontal(pl.col(self.orders).is_not_null()))
        times = times.with_columns(pl.col(self.orders) // _MINUTE_NS * _MINUTE_NS)
        self._times = pl.concat([self._times, times]).unique(
            self.orders, keep="first", maintain_order=True
        )

    def select_order(self, is_final: bool) -> str | None:
        """Return the only order that fits, or None while more rows are required.

        If `is_final` is set and several orders fit, raise `InputFormatError`.
        """
        times = self._times
        if times.is_empty():
            return None
        costs = {order: _compute_cost(times[order]) for order in self.orders}
        best_order = min(costs, key=costs.__getitem__)
        self._check_consistency(best_order)
        is_monotonic = {order: _is_monotonic(times[order]) for order in self.orders}
        plausible_orders = [
            order
            for order in self.orders
            if costs[order] < costs[best_order] + MIN_COST_MARGIN
            # Row order contradicts the step sizes.
            or (is_monotonic[order] and not is_monotonic[best_order])
        ]
        if len(plausible_orders) == 1:
            return best_order
        if not is_final:
            return None
        if all(times[order].equals(times[best_order]) for order in plausible_orders):
            return best_order
        if self._conventional_order in plausible_orders:
            return self._conventional_order
        order_names = " or ".join(ORDER_NAMES[order] for order in plausible_orders)
        raise InputFormatError(
            f"{times['text'][0]} could be {order_names}"
            f": give --date-order {' or '.join(plausible_orders)}"
        )

    def _check_consistency(self, best_order: str) -> None:
        """Raise if some dates are valid only in `best_order`, and many only in another order."""
        for order in self.orders:
            supporting, conflicting = (
                self._times.filter(pl.col(valid).is_not_null(), pl.col(invalid).is_null())["text"]
                for valid, invalid in ((best_order, order), (order, best_order))
            )
            if len(supporting) and len(conflicting) > max(1, len(supporting) / 20):
                raise InputFormatError(
                    f"{supporting[0]} is {ORDER_NAMES[best_order]}, but {conflicting[0]} is "
                    f"{ORDER_NAMES[order]}: correct the dates, or give --date-order"
                )


def _compute_cost(times: pl.Series) -> float:
    """Sum the absolute log ratios of each step to the median step, and the invalid dates' cost.

    Consecutive days with the day and year swapped are regular annual steps, so an annual step
    costs as much as an invalid date unless the dates start or end a month.
    """
    cost = INVALID_DATE_COST * times.null_count()
    distinct_times = times.drop_nulls().sort().unique(maintain_order=True).to_numpy()
    if not len(steps := np.diff(distinct_times)):
        return cost
    median_step = np.quantile(steps, 0.5, method="lower")
    days = pl.Series(distinct_times // DAY_NS).cast(pl.Date)
    is_month_boundary = (days.dt.day() == 1) | (days == days.dt.month_end())
    if median_step >= _MIN_ANNUAL_STEP_NS and not is_month_boundary.all():
        cost += INVALID_DATE_COST * len(steps)
    return cost + float(np.abs(np.log(steps / median_step)).sum())


def _is_monotonic(times: pl.Series) -> bool:
    return not times.null_count() and (times.is_sorted() or times.is_sorted(descending=True))
