"""A ring buffer of timestamped records for each slot."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel
from ...conformal.rows import Rows
from ..schema.results import Table


class RingBuffer:
    """The latest `depth` records of each slot.

    Parameters
    ----------
    dtype : dtype
        The record type. Its first field must be `time`, as int64, and its size a multiple of 8.
    depth : int
        The capacity per slot.
    """

    def __init__(self, dtype: np.dtype, depth: int) -> None:
        self.dtype = dtype
        self.depth = depth
        self.records = Rows(dtype, depth)
        self._write_counts = Rows(np.int64)

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the records of `slots`."""
        self.records.clear(slots)
        self._write_counts.clear(slots)

    def push_records(self, table: Table) -> None:
        """Add each row of `table`, which has `slot`, the record's fields and optionally `late`.

        A late row is inserted in time order, so it never evicts a record with a later time.
        """
        slots = table["slot"]
        records = np.zeros(len(slots), self.dtype)
        for name in self.dtype.names or ():
            records[name] = table[name]
        slot_count = int(slots.max(initial=0)) + 1
        word_count = self.dtype.itemsize // 8
        _insert_records(
            self.records.reach(slot_count).view(np.int64).reshape(-1, self.depth, word_count),
            self._write_counts.reach(slot_count),
            slots,
            records.view(np.int64).reshape(-1, word_count),
            np.ascontiguousarray(table.get("late", np.zeros(len(slots), np.bool_))),
        )

    def get_records(self, slot: int) -> NDArray[Any]:
        """Return a copy of the records of `slot`, by time and then by arrival.

        A record that is earlier than its predecessor, yet not late, means that the series' clock
        was set back. Records ahead of the new clock are misdated, and are omitted.
        """
        if slot >= len(self._write_counts.array):
            return np.zeros(0, self.dtype)
        count = self._write_counts.array[slot]
        records = self.records.array[
            slot, np.arange(max(count - self.depth, 0), count) % self.depth
        ]
        records = records[records["time"] <= records["time"][-1:]]
        return records[np.argsort(records["time"], stable=True)]

    def get_latest_field(self, name: str, slots: NDArray[np.intp]) -> NDArray[Any]:
        """Return the field `name` of the latest record of each of `slots`."""
        slot_count = int(slots.max(initial=0)) + 1
        buffer_indices = (self._write_counts.reach(slot_count)[slots] - 1) % self.depth
        return self.records.reach(slot_count)[name][slots, buffer_indices]

    def reduce_depth(self, depth: int) -> None:
        """Keep only the latest `depth` records of each slot, and free the remaining memory."""
        counts = self._write_counts.array
        kept_counts = np.minimum(counts, depth)
        buffer_indices = ((counts - kept_counts)[:, None] + np.arange(depth)) % self.depth
        kept_records = np.take_along_axis(self.records.array, buffer_indices, 1)
        self.records = Rows(self.dtype, depth)
        self.records.load(kept_records)
        self.depth = depth
        counts[:] = kept_counts


@kernel
def _insert_records(
    buffers: Array, write_counts: Array, slots: Array, records: Array, late_mask: Array
) -> None:
    """Append each record to its slot's buffer, or insert it by time if it is late.

    Parameters
    ----------
    buffers : int64[slot, depth, word]
        Record number `n` of a slot is at index `n % depth`. Word 0 is its time. Modified in place.
    write_counts : int64[slot]
        The number of records written to each buffer. Modified in place.
    slots : int32[row]
        The slot of each record.
    records : int64[row, word]
        The records to add.
    late_mask : bool[row]
        A late record that is older than all of a full buffer is dropped.
    """
    _, depth, word_count = buffers.shape
    for row, slot in enumerate(slots):
        position = write_counts[slot]
        if late_mask[row]:
            time = records[row, 0]
            if position >= depth and buffers[slot, position % depth, 0] > time:
                continue
            oldest_position = max(position - depth + 1, 0)
            while position > oldest_position and buffers[slot, (position - 1) % depth, 0] > time:
                source, target = (position - 1) % depth, position % depth
                for word in range(word_count):
                    buffers[slot, target, word] = buffers[slot, source, word]
                position -= 1
        for word in range(word_count):
            buffers[slot, position % depth, word] = records[row, word]
        write_counts[slot] += 1
