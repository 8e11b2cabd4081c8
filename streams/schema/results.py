"""An engine's output: result tables, rejections and alerts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .alerts import Alert

type Table = dict[str, NDArray[Any]]
"""Columns of equal length, by name. Times are `datetime64[ns]`, and text is an object array."""

PRIVATE_COLUMNS = (
    "record_index",
    "message_index",
    "slot",
    "cohort_index",
    "has_interval",
    "awaits_value",
    "target_time",
    "prediction_index",
)
"""The columns that are not published."""

_COMMON_COLUMNS = {
    "record_index": "i8",
    "message_index": "i8",
    "slot": "i4",
    "cohort_index": "i4",
    "series": "O",
    "time": "M8[ns]",
    "horizon": "i2",
    "alpha": "f8",
    "status": "O",
}
ISSUED_SET_COLUMNS = _COMMON_COLUMNS | {"labels": "O"}
SCORED_SET_COLUMNS = _COMMON_COLUMNS | {
    "has_interval": "?",
    "covered": "?",
    "adjustment": "f8",
    "coverage": "f8",
    "labels": "O",
    "label": "O",
}
_EMPTY_ISSUED_SETS = {name: np.empty(0, dtype) for name, dtype in ISSUED_SET_COLUMNS.items()}
_EMPTY_SCORED_SETS = {name: np.empty(0, dtype) for name, dtype in SCORED_SET_COLUMNS.items()}


class Rejection(NamedTuple):
    """A message or record that was not accepted."""

    message_index: int
    reason: str
    """A key of `REJECTION_REASONS`, or one of `FEED_REJECTION_REASONS`."""
    detail: str
    """A human-readable explanation."""


class Results(NamedTuple):
    """The output for one batch or control event, in input order.

    Every table has a row per alpha, and these columns:

    - `record_index`, `message_index`: the row of `Records`, and the message, that caused the row.
    - `slot`, `cohort_index`: the engine's indices of the series and of its cohort.
    - `series`, `time`, `horizon`, `alpha`: what is predicted. A label set has horizon 1.
    - `status`: "warming" or "calibrated".

    Attributes
    ----------
    intervals : Table
        The intervals issued. Adds `forecast`, `lower`, `upper`, `awaits_value` (a supplied forecast
        whose value is still to come), `prediction_index` (its row in the pending predictions), and
        the columns of the forecaster and of joint bands.
    scored : Table
        A row per accepted value and horizon. Adds `value`, `has_interval` (False if none was
        pending, and then the bounds are NaN), `forecast`, `lower`, `upper`, `covered`,
        `adjustment`, `decayed_residual`, `coverage`, `rank`, `late`, `target_time` (of the
        supplied forecast that the value answers, or its own), and the columns of joint bands.
    rejections : list of Rejection
        Sorted by `message_index`.
    alerts : list of Alert
        The alerts that fired or resolved.
    label_sets : Table
        The label sets issued, with `ISSUED_SET_COLUMNS`. `labels` holds lists of classes.
    scored_label_sets : Table
        A row per accepted label, with `SCORED_SET_COLUMNS`. `label` is the true class.
    expired_series, evicted_series : sequence of str
        The series that were removed for being idle, and to free capacity.
    expired_forecast_count : int
        The supplied forecasts that stopped waiting for a value.
    """

    intervals: Table
    scored: Table
    rejections: list[Rejection]
    alerts: list[Alert]
    label_sets: Table = _EMPTY_ISSUED_SETS
    scored_label_sets: Table = _EMPTY_SCORED_SETS
    expired_series: Sequence[str] = ()
    evicted_series: Sequence[str] = ()
    expired_forecast_count: int = 0


def filter_rows(table: Table, mask: NDArray[np.bool_]) -> Table:
    """Return the rows of `table` where `mask` is True, without a copy if that is all of them."""
    return table if mask.all() else {name: column[mask] for name, column in table.items()}


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of all `tables`, which must have the columns of the first."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def compute_input_order(intervals: Table, label_sets: Table) -> NDArray[np.intp]:
    """Return the permutation that interleaves two concatenated tables by `record_index`.

    The rows of each table keep their relative order.
    """
    positions = [np.maximum.accumulate(table["record_index"]) for table in (intervals, label_sets)]
    return np.argsort(np.concatenate(positions), kind="stable")


def interleave_tables(intervals: Table, label_sets: Table) -> Table:
    """Return the rows of both tables in input order, for a consumer that needs one sequence.

    A column that only one table has is padded with NaN, None or False. If `label_sets` has no
    rows, the result is `intervals` itself.
    """
    if not len(label_sets["slot"]):
        return intervals
    order = compute_input_order(intervals, label_sets)
    interleaved: Table = {}
    for name, column in (intervals | label_sets).items():
        padding = {"f": np.nan, "O": None}.get(column.dtype.kind, 0)
        parts = [
            table[name] if name in table else np.full(len(table["slot"]), padding, column.dtype)
            for table in (intervals, label_sets)
        ]
        interleaved[name] = np.concatenate(parts)[order]
    return interleaved
