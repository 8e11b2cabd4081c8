"""Stores the records that reorder buffers hold, from one batch to the next."""

from typing import Any, override

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...conformal.rows import StateComponent
from ..schema.records import UNCERTAINTY_FIELDS, Records, SparseFeatures


class _StoredRecords(msgspec.Struct):
    """The columns of held records. Their messages are gone."""

    slots: list[int]
    series: list[str]
    time: list[int]
    arrival: list[int]
    value: list[float]
    forecast: list[float]
    horizon: list[int]
    feature_start: list[int]
    feature_key: list[int]
    feature_value: list[float]
    cohort: list[str | None] | None
    uncertainty: list[float] | None


class HeldRecords(StateComponent):
    """The held records of all series, in order of arrival within each series."""

    def __init__(self) -> None:
        self._records = Records.create_empty()
        self.slots = np.empty(0, np.int32)

    def add_records(self, records: Records, slots: NDArray[np.int32]) -> None:
        """Hold `records`, whose series are in `slots`."""
        records = records._replace(message_index=np.full(len(slots), -1), heartbeats=())
        self._records = self._records.append_rows(records)
        self.slots = np.concatenate((self.slots, slots))

    def pop_records(self, slots: NDArray[np.integer]) -> tuple[Records, NDArray[np.int32]] | None:
        """Remove and return the records of the series in `slots`, with their slots, if any.

        They are sorted by slot and time, so that the order is the same however batches were cut.
        """
        if not len(self.slots) or not (mask := np.isin(self.slots, slots)).any():
            return None
        rows = np.flatnonzero(mask)
        rows = rows[np.lexsort((self._records.time[rows], self.slots[rows]))]
        popped = self._records.select_rows(rows), self.slots[rows]
        self._records = self._records.select_rows(np.flatnonzero(~mask))
        self.slots = self.slots[~mask]
        return popped

    @property
    @override
    def array(self) -> NDArray[Any]:
        if not len(self.slots):
            return np.empty(0, np.uint8)
        records = self._records
        stored = _StoredRecords(
            self.slots.tolist(),
            records.series,
            records.time.tolist(),
            records.arrival.tolist(),
            records.value.tolist(),
            records.forecast.tolist(),
            records.horizon.tolist(),
            *(column.tolist() for column in records.features),
            cohort=records.cohort,
            uncertainty=None
            if records.uncertainty is None
            else records.uncertainty.ravel().tolist(),
        )
        return np.frombuffer(msgspec.msgpack.encode(stored), np.uint8)

    @override
    def load(self, array: NDArray[Any]) -> None:
        if not len(array):
            return
        stored = msgspec.msgpack.decode(array.data, type=_StoredRecords)
        record_count = len(stored.slots)
        self.slots = np.array(stored.slots, np.int32)
        self._records = Records(
            np.full(record_count, -1),
            stored.series,
            np.array(stored.time, np.int64),
            np.array(stored.arrival, np.int64),
            np.array(stored.value, np.float64),
            np.array(stored.forecast, np.float64),
            np.array(stored.horizon, np.int64),
            SparseFeatures(
                np.array(stored.feature_start, np.int64),
                np.array(stored.feature_key, np.uint32),
                np.array(stored.feature_value, np.float64),
            ),
            stored.cohort,
            uncertainty=None
            if stored.uncertainty is None
            else np.reshape(stored.uncertainty, (record_count, len(UNCERTAINTY_FIELDS))),
        )
