"""Target times for series that report every whole number of calendar months."""

import numpy as np

from ...conformal.jit import kernel
from ...conformal.numerics.time_bins import DAY_NS
from .cadence import RECENT_GAP_COUNT, Cadence

MIN_MONTHLY_GAP_NS = 27 * DAY_NS
"""Derived: February, less a day of jitter."""
MEAN_MONTH_NS = 146_097 * (DAY_NS // 4800)
"""Derived: 400 Gregorian years have 146,097 days and 4,800 months."""
MAX_MONTH_COUNT = 1200
TOLERANCE_NS = DAY_NS // 2
"""Derived: the largest deviation, by jitter or daylight saving, that leaves the day certain."""
_MONTH_STARTS = np.arange("1899-01", "2253-01", dtype="M8[M]").astype("M8[ns]").view(np.int64)
_FROM_END = -1


@kernel
def detect_monthly_schedule(cadence: Cadence, time: int) -> tuple[int, int]:
    """Decide whether the gaps up to `time` follow the calendar better than a fixed interval.

    Returns
    -------
    month_count : int
        Months per step, or 0 if the series does not follow the calendar.
    anchor_day : int
        For `add_months`: the zero-based day of the month, or -1 for the distance from its end.
    """
    gap_count = min(cadence.count, RECENT_GAP_COUNT)
    month_count = min(round(cadence.sampling_interval_ns / MEAN_MONTH_NS), MAX_MONTH_COUNT)
    anchor_day, is_month_end = _get_day(time), _get_day(time + DAY_NS) == 0
    earlier_time = time
    for age in range(min(gap_count, 4) * is_month_end):  # A short month clips the 29th to 31st.
        earlier_time -= cadence.gaps[(cadence.count - 1 - age) % RECENT_GAP_COUNT]
        anchor_day = max(anchor_day, _get_day(earlier_time))
    fixed_count = start_count = end_count = 0
    later_time = time
    for age in range(gap_count):
        gap = cadence.gaps[(cadence.count - 1 - age) % RECENT_GAP_COUNT]
        earlier_time = later_time - gap
        from_start = add_months(later_time, -month_count, anchor_day)
        from_end = add_months(later_time, -month_count, _FROM_END)
        fixed_count += abs(gap - cadence.sampling_interval_ns) < TOLERANCE_NS
        start_count += abs(from_start - earlier_time) < TOLERANCE_NS
        end_count += abs(from_end - earlier_time) < TOLERANCE_NS
        later_time = earlier_time
    if max(start_count, end_count) < max(fixed_count, (gap_count + 1) // 2):
        return 0, 0
    is_from_end = end_count > start_count or (end_count == start_count and is_month_end)
    return month_count, _FROM_END if is_from_end else anchor_day


@kernel
def add_months(time: int, month_count: int, anchor_day: int) -> int:
    """Move `time` by `month_count` months, to `anchor_day`, keeping its UTC time of day."""
    # Local midnight on the 1st falls on either side of a UTC month's end.
    month = _get_month(time - TOLERANCE_NS if anchor_day == _FROM_END else time)
    target = min(max(month + min(month_count, MAX_MONTH_COUNT), 0), len(_MONTH_STARTS) - 2)
    if anchor_day == _FROM_END:
        return time + (_MONTH_STARTS[target + 1] - _MONTH_STARTS[month + 1])
    day_start = min(_MONTH_STARTS[target] + anchor_day * DAY_NS, _MONTH_STARTS[target + 1] - DAY_NS)
    return day_start + time % DAY_NS


@kernel
def _get_month(time: int) -> int:
    index = int(np.searchsorted(_MONTH_STARTS, time, "right")) - 1
    return min(max(index, 0), len(_MONTH_STARTS) - 2)


@kernel
def _get_day(time: int) -> int:
    return (time - _MONTH_STARTS[_get_month(time)]) // DAY_NS
