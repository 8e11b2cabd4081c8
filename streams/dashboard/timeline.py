"""Coverage over time, in a bounded number of buckets."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MAX_BUCKETS = 240


class CoverageTimeline:
    """Counts scored and covered intervals in buckets whose width doubles as the span grows.

    Parameters
    ----------
    retention_s : float, optional
        Counts that are this much older than the latest are discarded.
    """

    def __init__(self, retention_s: float = np.inf) -> None:
        self._retention_s = retention_s
        self._width_s = 1
        self._buckets = np.zeros((3, 0), np.int64)
        """The rows are the start time in seconds, the scored count and the covered count."""

    def add_counts(
        self, time: ArrayLike, scored: ArrayLike, covered: ArrayLike, width_s: int = 1
    ) -> None:
        """Add columns of counts in any order, such as another timeline's `to_columns()`.

        Parameters
        ----------
        time : array_like of int
            Seconds since 1970.
        scored, covered : array_like of int
            The counts at each time.
        width_s : int, optional
            The resolution of `time`, which is the minimum bucket width from now on.
        """
        columns = np.hstack((self._buckets, np.array((time, scored, covered), np.int64)))
        columns = columns[:, columns[1] > 0]
        if not columns.size:
            return
        times_s, *counts = columns[:, columns[0] >= columns[0].max() - self._retention_s]
        self._width_s = max(self._width_s, width_s)
        while np.ptp(times_s) > MAX_BUCKETS * self._width_s:
            self._width_s *= 2
        first_bucket = times_s.min() // self._width_s
        bucket_indices = times_s // self._width_s - first_bucket
        totals = [np.bincount(bucket_indices, column) for column in counts]
        start_times_s = (first_bucket + np.arange(len(totals[0]))) * self._width_s
        self._buckets = np.array((start_times_s, *totals), np.int64)

    def add_count(self, time_s: int, scored_count: int, covered_count: int) -> None:
        """Add the counts of one time. This takes constant time within the newest bucket."""
        if self._buckets.size and 0 <= time_s - self._buckets[0, -1] < self._width_s:
            self._buckets[1:, -1] += scored_count, covered_count
        else:
            self.add_counts([time_s], [scored_count], [covered_count])

    def to_columns(self) -> dict[str, Any]:
        """Return the buckets as the keyword arguments of `add_counts`."""
        time, scored, covered = self._buckets.tolist()
        return {"time": time, "scored": scored, "covered": covered, "width_s": self._width_s}
