"""Collects the intervals of supplied forecasts whose values never arrive, for `replay`."""

import numpy as np
import polars as pl

from ..schema.results import Results, Table, filter_rows

_KEY_COLUMNS = ("slot", "horizon", "time")


class UnscoredIntervals:
    """Holds the intervals that wait for a value. Memory is proportional to their number."""

    def __init__(self) -> None:
        self._tables: list[Table] = []
        self._scored_keys: list[pl.DataFrame] = []
        self._retained_count = self._added_count = 0

    def add_results(self, results: Results) -> None:
        """Add the pending intervals of one batch, and record which ones it scored."""
        intervals = results.intervals
        scored = results.scored
        waiting_mask = intervals["awaits_value"]
        if waiting_mask.any():
            self._tables.append(filter_rows(intervals, waiting_mask))
        if self._tables:
            scored_mask = scored["has_interval"]
            self._scored_keys.append(
                _get_keys(scored | {"time": scored["target_time"]}).filter(scored_mask)
            )
            self._added_count += len(scored_mask) + int(waiting_mask.sum())
        if self._added_count > self._retained_count:
            self._remove_scored()

    def build_table(self) -> Table | None:
        """Return the unscored intervals like `Results.scored`, or None if there are none."""
        self._remove_scored()
        if not self._tables:
            return None
        table = self._tables[0]
        row_count = self._retained_count
        table = table | {
            "value": np.full(row_count, np.nan),
            "has_interval": np.zeros(row_count, np.bool_),
            "covered": np.zeros(row_count, np.bool_),
            "late": np.zeros(row_count, np.bool_),
        }
        if "joint_lower" in table:
            table["path_covered"] = np.full(row_count, None)
        return table

    def _remove_scored(self) -> None:
        if not self._tables:
            return
        names = [name for name in self._tables[0] if all(name in part for part in self._tables)]
        table = {name: np.concatenate([part[name] for part in self._tables]) for name in names}
        keys = _get_keys(table).with_row_index()
        if self._scored_keys:
            scored_keys = pl.concat(self._scored_keys)
            keys = keys.join(scored_keys, _KEY_COLUMNS, "anti", maintain_order="left")
        rows = keys["index"].to_numpy()
        self._tables = [{name: table[name][rows] for name in names}] if len(rows) else []
        self._scored_keys = []
        self._retained_count = len(rows)
        self._added_count = 0


def _get_keys(table: Table) -> pl.DataFrame:
    return pl.DataFrame({name: table[name].astype(np.int64) for name in _KEY_COLUMNS})
