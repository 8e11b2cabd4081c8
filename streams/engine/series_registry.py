"""Maps each series name to its slot, cohort, feature columns and idle time."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel
from ...conformal.limits import MAX_FEATURES
from ...conformal.rows import Rows, StateComponent, Stateful, prefix_keys
from ..schema.records import MAX_NAME_LENGTH, SparseFeatures
from ..schema.rejections import ACCEPTED, BAD_NAME, TOO_MANY_SERIES
from .admission import AdmissionPolicy
from .name_index import NameIndex

DEFAULT_COHORT = 0
MIN_EXPIRY_INTERVAL_COUNT = 10
"""Tuned. A series expires only after this many of its sampling intervals, however long they are."""


class SeriesRegistry(Stateful):
    """The series and cohorts of one engine.

    Parameters
    ----------
    max_series : int
        The configured limit on the number of series.
    """

    def __init__(self, max_series: int) -> None:
        self.admission = AdmissionPolicy(max_series)
        self.series_names = NameIndex()
        self.cohort_names = NameIndex()
        self.cohort_names.add_name("")
        self.cohort_indices = Rows(np.int32)
        """Per slot: the first cohort that the series named, or `DEFAULT_COHORT`."""
        self.feature_keys = Rows(np.uint32, MAX_FEATURES)
        """Per slot and column: the key of the feature, or 0 if the column is unused."""
        self.idle_ns = Rows(np.int64)
        """Per slot: running time since its last record, or -1 if that was after the last tick."""

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "series_names": self.series_names,
            "cohort_names": self.cohort_names,
            "cohort_indices": self.cohort_indices,
            "feature_keys": self.feature_keys,
            "idle_ns": self.idle_ns,
            **prefix_keys("admission", self.admission),
        }

    @property
    def is_eviction_due(self) -> bool:
        """Whether new series need capacity that a `SeriesLimit` event may free."""
        return self.admission.is_eviction_due(len(self.series_names.indices))

    def assign_slots(self, series: list[str], status_codes: NDArray[np.uint8]) -> NDArray[np.int32]:
        """Return the slot of each record, registering new series. A rejected record may get -1.

        `status_codes` is modified where a new name is invalid or is not admitted.
        """
        names = self.series_names
        slots = names.find_indices(series)
        for row in np.flatnonzero((slots < 0) & (status_codes == ACCEPTED)).tolist():
            name = series[row]
            if not 0 < len(name) <= MAX_NAME_LENGTH:
                status_codes[row] = BAD_NAME
            elif name in names.indices or self.admission.admit_name(
                name, len(names.indices), names.next_index
            ):
                slots[row] = names.add_name(name)
            else:
                status_codes[row] = TOO_MANY_SERIES
        self.idle_ns.reach(names.size)[slots[status_codes == ACCEPTED]] = -1
        return slots

    def mark_active(self, series: Sequence[str]) -> None:
        """Reset the idle time of the known names in `series`, without adding a series."""
        slots = self.series_names.find_indices(list(series))
        self.idle_ns.reach(self.series_names.size)[slots[slots >= 0]] = -1

    def assign_cohorts(
        self,
        cohort_names: list[str | None] | None,
        slots: NDArray[np.int32],
        status_codes: NDArray[np.uint8],
    ) -> NDArray[np.int32]:
        """Return the cohort of each accepted record's series, as of that record.

        A series joins the first cohort that it has in `cohort_names`, which is `Records.cohort`.
        """
        slot_cohorts = self.cohort_indices.reach(max(self.series_names.size, 1))
        cohorts = slot_cohorts[slots]
        if cohort_names is not None:
            unassigned_mask = (cohorts == DEFAULT_COHORT) & (status_codes == ACCEPTED)
            for row in np.flatnonzero(unassigned_mask).tolist():
                if (name := cohort_names[row]) and slot_cohorts[slots[row]] == DEFAULT_COHORT:
                    slot_cohorts[slots[row]] = self.cohort_names.add_name(name)
                cohorts[row] = slot_cohorts[slots[row]]
        return cohorts

    def build_feature_matrix(
        self, features: SparseFeatures, slots: NDArray[np.int32], status_codes: NDArray[np.uint8]
    ) -> NDArray[np.float64]:
        """Return `matrix[record, column]`, with NaN where a feature is missing.

        A series has a column for each of the first `MAX_FEATURES` feature names that it sends.
        """
        if not len(features.key):
            return np.empty((len(slots), 0))
        feature_keys = self.feature_keys.reach(int(slots.max()) + 1)
        return _build_dense_matrix(features, feature_keys, slots, status_codes)

    def advance_idle_times(
        self, running_ns: int, timeout_ns: float, clocks: NDArray[Any]
    ) -> NDArray[np.intp]:
        """Add `running_ns` to the idle times, and return the slots of the series that expire.

        Parameters
        ----------
        running_ns : int
            The running time since the previous tick.
        timeout_ns : float
            The idle time after which a series expires.
        clocks : ndarray of SeriesClock
            Per slot.
        """
        idle_ns = self.idle_ns.array
        idle_ns[:] = np.where(idle_ns < 0, 0, idle_ns + running_ns)
        min_timeouts_ns = MIN_EXPIRY_INTERVAL_COUNT * clocks["cadence"]["sampling_interval_ns"]
        slots = np.flatnonzero((idle_ns > timeout_ns) & (idle_ns > min_timeouts_ns))
        return slots[np.not_equal(self.series_names[slots], np.array(None))]

    def select_evictions(self, budget_limit: int, clocks: NDArray[Any]) -> NDArray[np.intp]:
        """Set the memory budget's series limit, and return the slots of the series to evict."""
        names = self.series_names[: self.series_names.size]
        return self.admission.select_evictions(
            budget_limit, names, clocks["count"], self.idle_ns.array
        )

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Unregister the series in `slots`, and free the slots."""
        for slot in slots.tolist():
            self.series_names.remove_index(slot)
        for rows in (self.cohort_indices, self.feature_keys, self.idle_ns):
            rows.clear(slots)

    def remove_empty_cohorts(self) -> NDArray[np.intp]:
        """Unregister the cohorts that have no series, and return their indices."""
        names = self.cohort_names[: self.cohort_names.size]
        member_counts = np.bincount(self.cohort_indices.array, minlength=len(names))
        cohorts = np.flatnonzero((member_counts == 0) & np.not_equal(names, np.array(None)))
        cohorts = cohorts[cohorts != DEFAULT_COHORT]
        for cohort in cohorts.tolist():
            self.cohort_names.remove_index(cohort)
        return cohorts


@kernel
def _build_dense_matrix(
    features: SparseFeatures, feature_keys: Array, slots: Array, status_codes: Array
) -> Array:
    """Implement `build_feature_matrix`, adding new keys to `feature_keys[slot, column]`."""
    columns = np.full(len(features.key), MAX_FEATURES)
    column_count = 0
    for row in range(len(slots)):
        for i in range(features.start[row], features.start[row + 1]):
            if status_codes[row] == ACCEPTED and not np.isnan(features.value[i]):
                position = i - features.start[row]
                columns[i] = _assign_column(feature_keys, slots[row], features.key[i], position)
                column_count = max(column_count, (columns[i] + 1) * (columns[i] < MAX_FEATURES))
    matrix = np.full((len(slots), column_count), np.nan)
    for row in range(len(slots)):
        for i in range(features.start[row], features.start[row + 1]):
            if columns[i] < MAX_FEATURES:
                matrix[row, columns[i]] = features.value[i]
    return matrix


@kernel
def _assign_column(feature_keys: Array, slot: int, key: int, expected_column: int) -> int:
    """Return the column of `key`, taking a free one if it is new, or `MAX_FEATURES` if none is."""
    if expected_column < MAX_FEATURES and feature_keys[slot, expected_column] == key:
        return expected_column
    for column in range(MAX_FEATURES):
        if feature_keys[slot, column] == key or feature_keys[slot, column] == 0:
            feature_keys[slot, column] = key
            return column
    return MAX_FEATURES
