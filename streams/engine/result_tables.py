"""Builds the tables of `Results`, which documents their columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..schema.results import Table
from .name_index import NameIndex

_STATUS_NAMES = np.array(["warming", "calibrated"], object)
_BAND_COLUMNS = ("forecast", "lower", "upper")
_FEEDBACK_COLUMNS = ("covered", "adjustment", "decayed_residual", "coverage")


class TableBuilder:
    """Builds the result tables of one batch.

    Parameters
    ----------
    record_columns : Table
        `message_index`, `slot` and `cohort_index`, with a row per record.
    series_names : NameIndex
        The series name of each slot.
    alphas : ndarray
        The target miss rates.
    """

    def __init__(
        self, record_columns: Table, series_names: NameIndex, alphas: NDArray[np.float64]
    ) -> None:
        self._record_columns = record_columns
        self._series_names = series_names
        self._alphas = alphas

    def build_intervals(self, operations: NDArray[Any], outcomes: NDArray[Any]) -> Table:
        """Return `Results.intervals`, from `operations` and `outcomes[operation, alpha]`."""
        operations, outcomes = self._select_rows(operations, outcomes, operations["should_predict"])
        table = self._build_band_columns(operations, outcomes)
        table["prediction_index"] = operations["prediction_index"]
        table["awaits_value"] = operations["is_supplied"] & ~operations["is_deferred"]
        return table

    def build_scored(
        self, operations: NDArray[Any], outcomes: NDArray[Any], scoring_mask: NDArray[np.bool_]
    ) -> Table:
        """Return `Results.scored`, from the operations where `scoring_mask` is True."""
        operations, outcomes = self._select_rows(operations, outcomes, scoring_mask)
        table = self._build_band_columns(operations, outcomes)
        table["has_interval"] = operations["prediction_index"] >= 0
        table["value"] = operations["value"]
        table |= {name: outcomes[name] for name in _FEEDBACK_COLUMNS}
        for name in _BAND_COLUMNS:
            table[name][~table["has_interval"]] = np.nan
        return table

    def build_label_sets(self, rows: NDArray[Any], column_dtypes: dict[str, str]) -> Table:
        """Return a table of label sets with the columns `column_dtypes`.

        `rows` is a structured array with `record_index` and the columns that vary by label set.
        """
        table = self.build_record_columns(rows["record_index"].copy())
        table |= {name: rows[name].copy() for name in rows.dtype.names or ()}
        table |= {"horizon": np.ones(len(rows)), "has_interval": np.ones(len(rows))}
        return {
            name: table[name].astype(dtype, copy=False) for name, dtype in column_dtypes.items()
        }

    def _select_rows(
        self, operations: NDArray[Any], outcomes: NDArray[Any], mask: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return flat copies of both arrays, with a row per alpha for each operation in `mask`."""
        indices = np.flatnonzero(mask)
        return operations.take(indices.repeat(len(self._alphas))), outcomes.take(indices, 0).ravel()

    def build_record_columns(self, record_indices: NDArray[np.intp]) -> Table:
        """Return the columns that identify the record and series of each of `record_indices`."""
        table = {name: column[record_indices] for name, column in self._record_columns.items()}
        table["record_index"] = record_indices
        table["series"] = self._series_names[table["slot"]]
        return table

    def _build_band_columns(self, operations: NDArray[Any], outcomes: NDArray[Any]) -> Table:
        return self.build_record_columns(operations["record_index"].astype(np.intp)) | {
            "time": operations["time"].view("M8[ns]"),
            "horizon": operations["horizon"],
            "alpha": self._alphas[None].repeat(len(operations) // len(self._alphas), 0).ravel(),
            **{name: outcomes[name] for name in _BAND_COLUMNS},
            "status": _STATUS_NAMES[outcomes["calibrated"].view(np.uint8)],
        }
