"""The latest readings and intervals of one engine's series, for charts.

None of this is engine state: it is filled from committed results, and is empty after a restart.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...conformal.rows import Rows, record
from ..schema.results import Results, Table, filter_rows, interleave_tables
from .ring_buffer import RingBuffer

COMPONENT_COLUMNS = ("trend", "season")
"""Columns of the intervals that are charted if the forecaster provides them."""

# Bounds are stored as offsets from the forecast, which stay accurate in 32 bits.
_BAND_FIELDS = {"time": "i8", "forecast": "f8", "lower_offset": "f4", "upper_offset": "f4"}
_BAND_DTYPE = record(**_BAND_FIELDS)
_POINT_DTYPE = record(
    **_BAND_FIELDS,
    value="f8",
    adjustment="f2",
    coverage="f2",
    has_interval="?",
    covered="?",
    is_label_set="?",
)
_COMPONENTS_DTYPE = record(time="i8", **dict.fromkeys(COMPONENT_COLUMNS, "f8"))


class ReadingOutcomes(NamedTuple):
    """Columns with a row per reading."""

    time_ns: NDArray[np.int64]
    calibrated_mask: NDArray[np.bool_]
    """Whether a calibrated interval was scored."""
    covered_mask: NDArray[np.bool_]
    """Whether that interval covered the reading."""


class ChartBuffers:
    """The chart data of each series, at its shortest horizon and one alpha.

    Parameters
    ----------
    depth : int
        The number of readings kept per series.
    alpha : float
        The alpha of the charted band.
    """

    def __init__(self, depth: int, alpha: float) -> None:
        self.alpha = alpha
        self.names = np.zeros(0, object)
        """Per slot, the series that its data belongs to."""
        self.reading_counts = Rows(np.int64)
        self.scored_counts = Rows(np.int64)
        """Per slot, the calibrated intervals that were scored."""
        self.covered_counts = Rows(np.int64)
        self.points = RingBuffer(_POINT_DTYPE, depth)
        self._components = RingBuffer(_COMPONENTS_DTYPE, depth)
        self._pending_bands = RingBuffer(_BAND_DTYPE, 1)

    def add_results(self, results: Results) -> ReadingOutcomes:
        """Store the readings and intervals of `results`, and return each reading's outcome."""
        scored = interleave_tables(results.scored, results.scored_label_sets)
        scored = select_charted_rows(scored, self.alpha)
        issued = interleave_tables(results.intervals, results.label_sets)
        issued = filter_rows(issued, issued["alpha"] == self.alpha)
        issued = _select_first_rows(issued, ("slot", "record_index"))
        self.register_series(issued["slot"], issued["series"])
        self.register_series(scored["slot"], scored["series"])

        points = _add_band_offsets(scored) | _compute_label_set_columns(scored)
        self.points.push_records(points)
        issued = _add_band_offsets(issued)
        self._pending_bands.push_records(issued)
        if all(name in issued for name in COMPONENT_COLUMNS):
            self._components.push_records(issued)

        calibrated_mask = scored["has_interval"] & (scored["status"] == "calibrated")
        covered_mask = calibrated_mask & scored["covered"]
        np.add.at(self.reading_counts.array, scored["slot"], 1)
        np.add.at(self.scored_counts.array, scored["slot"], calibrated_mask.astype(np.int64))
        np.add.at(self.covered_counts.array, scored["slot"], covered_mask.astype(np.int64))
        return ReadingOutcomes(points["time"], calibrated_mask, covered_mask)

    def register_series(self, slots: NDArray[np.integer], names: NDArray[Any]) -> None:
        """Record the `names` of `slots`, and clear each slot that held another series."""
        slot_count = int(slots.max(initial=0)) + 1
        if slot_count > len(self.names):
            self.names = np.pad(self.names, (0, slot_count + slot_count // 8 - len(self.names)))
        counters = (self.reading_counts, self.scored_counts, self.covered_counts)
        for counts in counters:
            counts.reach(slot_count)
        changed_mask = self.names[slots] != names
        if changed_mask.any():
            changed_slots = np.unique(slots[changed_mask])
            for counts in counters:
                counts.clear(changed_slots)
            for buffer in (self.points, self._components, self._pending_bands):
                buffer.reset_series(changed_slots)
            self.names[slots] = names

    def reduce_depth(self, depth: int) -> None:
        """Keep at most `depth` readings per series."""
        if depth < self.points.depth:
            self.points.reduce_depth(depth)
            self._components.reduce_depth(depth)

    def build_chart(self, slot: int, after_s: float, max_points: int) -> dict[str, Any]:
        """Return the chart of a registered `slot`.

        Parameters
        ----------
        slot : int
            The series.
        after_s : float
            Include only readings later than this, in seconds since 1970.
        max_points : int
            Include at most this many of the latest readings, or all if it is 0.

        Returns
        -------
        dict
            `points` (columns in time order), `readings` (the count ever added), `next` (the
            pending band, or None) and `labels` (whether values are sizes of label sets).
        """
        all_points = self.points.get_records(slot)[-max_points:]
        points = all_points[all_points["time"] / 1e9 > after_s]
        has_interval = points["has_interval"]
        columns = _restore_bands(points) | self._build_component_columns(slot, points["time"])
        columns["value"] = points["value"].copy()
        columns["covered"] = np.where(has_interval, points["covered"], np.array(None)).tolist()
        for name in ("adjustment", "coverage"):
            columns[name] = np.where(has_interval, points[name].astype(float).round(4), np.nan)
        pending = self._pending_bands.get_records(slot)
        pending = pending[~np.isnan(pending["forecast"])]
        if len(all_points):
            pending = pending[pending["time"] > all_points["time"][-1]]
        next_band = {name: band[0] for name, band in _restore_bands(pending).items() if len(band)}
        return {
            "points": columns,
            "readings": int(self.reading_counts.array[slot]),
            "next": next_band or None,
            "labels": bool(all_points["is_label_set"][-1:].any()),
        }

    def _build_component_columns(self, slot: int, times_ns: NDArray[np.int64]) -> dict[str, Any]:
        components = self._components.get_records(slot)
        if not (len(components) and len(times_ns)):
            return {}
        # An interval's time only estimates the next timestamp, so use the nearest.
        nearest = np.interp(times_ns, components["time"], range(len(components)), left=-1).round()
        return {
            name: np.where(nearest < 0, np.nan, components[name][nearest.astype(int)])
            for name in COMPONENT_COLUMNS
        }


def select_charted_rows(scored: Table, alpha: float) -> Table:
    """Return one row of `scored` per reading: that of `alpha` and the shortest horizon."""
    scored = filter_rows(scored, scored["alpha"] == alpha)
    return _select_first_rows(scored, ("slot", "record_index", "time"))


def _select_first_rows(table: Table, key_columns: tuple[str, ...]) -> Table:
    """Return the first row of each run of rows that are equal in `key_columns`."""
    first_mask = np.zeros(len(table["slot"]), bool)
    first_mask[:1] = True
    for name in key_columns:
        first_mask[1:] |= table[name][1:] != table[name][:-1]
    return filter_rows(table, first_mask)


def _add_band_offsets(table: Table) -> Table:
    """Return `table` with the fields of `_BAND_DTYPE`."""
    return table | {
        "time": table["time"].view(np.int64),
        "lower_offset": table["forecast"] - table["lower"],
        "upper_offset": table["upper"] - table["forecast"],
    }


def _compute_label_set_columns(scored: Table) -> Table:
    """Return `is_label_set`, and `value` and `late` with entries for the label sets."""
    if "label" not in scored:
        return {"is_label_set": np.zeros(1, bool)}
    is_label_set = np.not_equal(scored["label"], np.array(None))
    sizes = [np.nan if labels is None else len(labels) for labels in scored["labels"]]
    return {
        "is_label_set": is_label_set,
        "value": np.where(is_label_set, sizes, scored["value"]),
        "late": scored["late"] | is_label_set,  # Labels may arrive in any order.
    }


def _restore_bands(records: NDArray[Any]) -> dict[str, Any]:
    """Return times in seconds, and bands rounded to a thousandth of the narrowest width."""
    forecast, lower_offset, upper_offset = (
        records[name].astype(float) for name in ("forecast", "lower_offset", "upper_offset")
    )
    width = lower_offset + upper_offset
    min_width = width[width > 0].min(initial=np.inf)
    decimals = max(3 - int(np.floor(np.log10(min_width))), 0) if min_width < np.inf else 15
    return {
        "time": records["time"] / 1e9,
        "forecast": forecast.round(decimals),
        "lower": (forecast - lower_offset).round(decimals),
        "upper": (forecast + upper_offset).round(decimals),
    }
