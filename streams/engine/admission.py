"""Decides which new series get a slot, and which series are evicted when slots run out.

A series is *probationary* until it has `PROBATION_READING_COUNT` readings. Only probationary series
are ever evicted, so a flood of new names cannot displace an established series.

At the limit, new names are rejected. Eviction runs only between batches, in a journaled event, so
the output does not depend on batch boundaries. Part of the capacity that it frees is reserved for
*recurring* names, which were rejected or evicted earlier and have been seen again. A real sensor
recurs and a one-off name does not, so the sensor is admitted even while a flood continues.
"""

import hashlib
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.numerics.time_bins import MINUTE_NS
from ...conformal.rows import Rows, StateComponent, Stateful
from ...conformal.typed_records import Struct, UInt32, create_dtype

PROBATION_READING_COUNT = 8
"""Tuned. As many as a series needs to raise a silence alert."""
RECURRING_GRACE_NS = 60 * MINUTE_NS
"""Tuned. A recurring series is evicted only after this idle time. Otherwise a fleet slightly above
the limit would evict its own members in a cycle, and none would become established."""
MAX_FREE_TARGET = 10_000
"""Tuned. Bounds the time that one eviction takes."""
MIN_LIMIT_GROWTH = 1 / 32
"""Tuned. While the limit rises by more than this fraction, rejections do not cause evictions."""
_BUCKET_COUNT = 1 << 16
_SAMPLING_PERIODS = (1, 16, 256)
"""Tuned. Table i of the filter stores one name in `_SAMPLING_PERIODS[i]`, and so remembers a name
for about `_BUCKET_COUNT` times that many other names."""


class FilterEntry(Struct):
    """A name in a `RecentNameFilter`."""

    fingerprint: UInt32  # 0 if the bucket is empty
    epoch: UInt32


class AdmissionState(Struct):
    """The counters of one `AdmissionPolicy`."""

    budget_limit: int  # the series that fit in the memory budget, or 0 if that is not known
    epoch: int  # the number of eviction passes so far
    admitted_count: int  # in this epoch
    rejected_count: int  # in this epoch
    free_target: int  # the free capacity that a pass restores; 0 until a name is rejected
    reserved_count: int  # the free capacity that only recurring names may use


class RecentNameFilter:
    """A fixed-size, lossy set of names. A new name overwrites the one in its hash bucket.

    Parameters
    ----------
    entries : Rows of FilterEntry
        The hash tables, concatenated. They are allocated by the first `add_name`.
    """

    def __init__(self, entries: Rows) -> None:
        self._entries = entries

    def was_added_before(self, name: str, epoch: int) -> bool:
        """Return whether the filter holds `name` from an epoch other than the current `epoch`."""
        if not len(entries := self._entries.array):
            return False
        fingerprint, bucket, _ = _hash_name(name)
        return any(
            stored_fingerprint == fingerprint and stored_epoch != epoch % 2**32
            for stored_fingerprint, stored_epoch in entries[bucket::_BUCKET_COUNT].tolist()
        )

    def add_name(self, name: str, epoch: int) -> None:
        """Add `name` to the tables that sample it in `epoch`, unless they already hold it."""
        entries = self._entries.reach(_BUCKET_COUNT * len(_SAMPLING_PERIODS))
        fingerprint, bucket, phase = _hash_name(name)
        for table_index, period in enumerate(_SAMPLING_PERIODS):
            # The multiplier is pseudo-random, so that no reporting period is always skipped.
            is_sampled = (phase * (epoch + 1) >> 16) % period == 0
            index = table_index * _BUCKET_COUNT + bucket
            if is_sampled and entries[index].item()[0] != fingerprint:
                entries[index] = (fingerprint, epoch % 2**32)


def _hash_name(name: str) -> tuple[int, int, int]:
    """Return a nonzero fingerprint, a bucket and a sampling phase, equal in every process."""
    digest = int.from_bytes(hashlib.blake2s(name.encode(), digest_size=12).digest())
    return digest >> 64 or 1, (digest >> 32) % _BUCKET_COUNT, digest % 2**32


class AdmissionPolicy(Stateful):
    """The series limit of one engine, and its enforcement.

    Parameters
    ----------
    max_series : int
        The configured limit. The memory budget may set a lower one.
    """

    def __init__(self, max_series: int) -> None:
        self.max_series = max_series
        self.counters = Rows(create_dtype(AdmissionState))
        self.recent_names = Rows(create_dtype(FilterEntry))
        self.is_recurring = Rows(np.bool_)
        """Per slot."""
        self._filter = RecentNameFilter(self.recent_names)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "counters": self.counters,
            "recent_names": self.recent_names,
            "is_recurring": self.is_recurring,
        }

    @property
    def budget_limit(self) -> int:
        """The series count of the last `SeriesLimit` event, or 0 if there has been none."""
        return int(self._get_counters()["budget_limit"])

    @property
    def series_limit(self) -> int:
        """The number of series at which new names are rejected."""
        return min(self.max_series, self.budget_limit or self.max_series)

    def is_eviction_due(self, series_count: int) -> bool:
        """Return whether names were rejected in this epoch, or have used half the free target."""
        counters = self._get_counters()
        is_low = 2 * (self.series_limit - series_count) < counters["free_target"]
        return bool(counters["rejected_count"] or (counters["admitted_count"] and is_low))

    def admit_name(self, name: str, series_count: int, slot: int) -> bool:
        """Return whether the new `name` may take `slot`, while there are `series_count` series."""
        counters = self._get_counters()
        epoch = int(counters["epoch"])
        is_recurring = self._filter.was_added_before(name, epoch)
        reserved_count = 0 if is_recurring else counters["reserved_count"]
        if series_count + reserved_count >= self.series_limit:
            counters["rejected_count"] += 1
            self._filter.add_name(name, epoch)
            return False
        counters["admitted_count"] += 1
        self.is_recurring.reach(slot + 1)[slot] = is_recurring
        return True

    def select_evictions(
        self,
        budget_limit: int,
        series_names: NDArray[Any],
        reading_counts: NDArray[np.int64],
        idle_ns: NDArray[np.int64],
    ) -> NDArray[np.intp]:
        """Set the limit, start a new epoch, and return the slots that the caller must delete.

        Parameters
        ----------
        budget_limit : int
            The number of series that fit in the memory budget.
        series_names, reading_counts, idle_ns : ndarray
            Per slot. The name of a free slot is None.
        """
        counters = self._get_counters()
        previous_limit = self.series_limit
        counters["budget_limit"] = budget_limit
        if self.series_limit > previous_limit * (1 + MIN_LIMIT_GROWTH):
            counters["rejected_count"] = 0
        occupied_mask = np.not_equal(series_names, np.array(None))
        free_count = self.series_limit - int(occupied_mask.sum())
        recurring_mask = self.is_recurring.reach(len(series_names))
        slots = np.flatnonzero(occupied_mask & (reading_counts < PROBATION_READING_COUNT))
        # Non-recurring series go first. Within each group, the longest idle go first.
        slots = slots[np.lexsort((-idle_ns[slots], recurring_mask[slots]))]
        protected_mask = recurring_mask[slots] & (idle_ns[slots] < RECURRING_GRACE_NS)
        # At most half of the capacity that could be freed is, so that new series can finish
        # probation in the other half.
        freeable_count = max(free_count + len(slots) - int(protected_mask.sum()), 0)
        free_target = max(counters["free_target"], 2 * counters["rejected_count"])
        free_target = int(min(free_target, (freeable_count + 1) // 2, MAX_FREE_TARGET))
        # With a target of 0, this is the excess over a limit that was lowered.
        slots = slots[: max(free_target - free_count, 0)]
        for name in series_names[slots[-MAX_FREE_TARGET:]].tolist():
            self._filter.add_name(name, int(counters["epoch"]))
        counters["epoch"] += 1
        counters["admitted_count"] = counters["rejected_count"] = 0
        counters["free_target"] = free_target
        counters["reserved_count"] = (free_target + 2) // 4
        return slots

    def _get_counters(self) -> Any:
        return self.counters.reach(1)[0]
