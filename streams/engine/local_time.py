"""Moves a series' daily and weekly profiles with daylight saving, if the series moves with it.

Profiles are indexed by UTC plus a per-series offset. When the zone's UTC offset changes, an office
keeps its local hours and a solar panel keeps its UTC hours. For `TRIAL_DURATION` after each change,
a likelihood ratio compares the two hypotheses on a profile learned before it. Its prior is the
result of the previous trial, or local time at the first one.
"""

import functools
from typing import Annotated, Any, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import Operation
from ...conformal.jit import Array, kernel
from ...conformal.numerics.outliers import OUTLIER_RATIO
from ...conformal.numerics.smoothing import clip_symmetric, update_ewma
from ...conformal.numerics.time_bins import (
    CLOCK_OFFSET_DTYPE,
    DAY_NS,
    MINUTE_NS,
    ClockOffset,
    get_time_bin,
)
from ...conformal.rows import Rows, StateComponent, Stateful
from ...conformal.typed_records import Float32, Int16, Int32, Struct, StructArray, create_dtype

BIN_COUNT = 48
"""Derived. Zones change their offset by multiples of half an hour."""
TRIAL_DURATION = 4 * DAY_NS
"""Derived. Most zones change on a weekend, and the trial must include working days."""
PRIOR_EVIDENCE, MAX_SAMPLE_EVIDENCE = 5.0, 6.0
"""Tuned. Log likelihood ratios: at the start of a trial, and the limit for one sample."""
PROFILE_RATE, SCALE_RATE = 0.1, 0.005
"""Tuned. The weight of one sample in its bin, and in the mean absolute error."""
_END_OF_TIME = np.iinfo(np.int64).max
_MAX_BIN_COUNT = 1 << 20
"""Derived. Keeps a count within 32 bits."""


class ProfileBin(Struct):
    """The mean change between consecutive samples, in one half hour of the day."""

    change: Float32
    count: Int32


class LocalTimeState(Struct):
    """The profile and the daylight-saving trial of one series."""

    time: int  # of the latest reading
    sample_value: float  # of the first reading in the latest bin
    sample_count: int
    mean_error: float  # of the profile, absolute
    trial_start: int
    evidence: Float32  # the log likelihood ratio of local time to UTC
    zone_offset: Int16  # minutes, at `time`
    base_offset: Int16  # minutes: the sum of the changes followed before the latest trial
    trial_change: Int16  # minutes
    profile: Annotated[Array, ProfileBin, (2, BIN_COUNT)]  # on working days and on weekends


SERIES_DTYPE = create_dtype(LocalTimeState)


class LocalTime(Stateful):
    """The clock offsets of many series.

    Parameters
    ----------
    zone : str or None
        An IANA name. With None or a fixed offset, profiles stay in UTC and there is no state.
    """

    def __init__(self, zone: str | None) -> None:
        self._transitions = _find_transitions(zone) if zone and zone[0] not in "+-" else None
        self.series = Rows(SERIES_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"series": self.series}

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the state of `slots`."""
        self.series.clear(slots)

    def compute_offsets(
        self,
        slots: NDArray[np.int32],
        times: NDArray[np.int64],
        values: NDArray[np.float64],
        accepted: NDArray[np.bool_],
        operations: NDArray[Any],
    ) -> NDArray[Any]:
        """Learn from records in order, and return a `CLOCK_OFFSET_DTYPE` for each.

        Parameters
        ----------
        slots, times, values : ndarray
            Per record. A NaN value is not learned from.
        accepted : ndarray of bool
            Records where it is false get a zero offset.
        operations : ndarray of Operation
            The records' operations, whose `clock_offset` is filled in.
        """
        offsets = np.zeros(len(slots), CLOCK_OFFSET_DTYPE)
        if self._transitions:
            series = self.series.reach(int(slots.max(initial=-1)) + 1)
            _compute_offsets(
                series, *self._transitions, slots, times, values, accepted, operations, offsets
            )
        return offsets


@functools.cache
def _find_transitions(zone: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the end time and the UTC offset in minutes of each of the zone's intervals."""
    import polars as pl  # Slow to import, and needed only when a zone is set.

    def get_offsets(times: NDArray[np.int64]) -> NDArray[np.int64]:
        zoned = pl.Series(times.view("M8[ns]")).dt.convert_time_zone(zone)
        return (zoned.dt.replace_time_zone(None).to_physical().to_numpy() - times) // MINUTE_NS

    days = np.arange("1900", "2150", dtype="M8[D]").astype(np.int64) * DAY_NS
    changed_days = days[np.flatnonzero(np.diff(get_offsets(days)))]
    times = np.r_[
        days[0], (changed_days[:, None] + np.arange(0, DAY_NS + 1, 15 * MINUTE_NS)).ravel()
    ]
    offsets = get_offsets(times)
    last_indices = np.flatnonzero(np.diff(offsets))
    return np.r_[times[last_indices + 1], _END_OF_TIME], np.r_[offsets[last_indices], offsets[-1]]


@kernel
def _compute_offsets(
    series: StructArray[LocalTimeState],
    end_times: Array,
    zone_offsets: Array,
    slots: Array,
    times: Array,
    values: Array,
    accepted: Array,
    operations: StructArray[Operation],
    offsets: StructArray[ClockOffset],
) -> None:
    """Update `series`, and write `offsets` and each operation's `clock_offset`.

    `end_times` and `zone_offsets` come from `_find_transitions`. The other parameters are those of
    `LocalTime.compute_offsets`.
    """
    index = 0
    for row in range(len(slots)):
        if not accepted[row]:
            continue
        state = series[slots[row]]
        offset = offsets[row]
        has_value = not np.isnan(values[row])
        time = times[row] if has_value or not state.sample_count else state.time
        if time >= end_times[index] or (index and time < end_times[index - 1]):
            index = np.searchsorted(end_times, time, side="right")
        if has_value:
            _observe_reading(state, time, values[row], zone_offsets[index])
        offset.minutes = _get_offset(state)
        if state.evidence >= 0 and end_times[index] != _END_OF_TIME:
            offset.change_time = end_times[index]
            offset.change_minutes = zone_offsets[index + 1] - zone_offsets[index]
    for operation in operations:
        offset = offsets[operation.record_index]
        is_after_change = operation.time >= offset.change_time
        operation.clock_offset = offset.minutes + is_after_change * offset.change_minutes


@kernel
def _get_offset(state: LocalTimeState) -> int:
    return state.base_offset + (state.trial_change if state.evidence >= 0 else 0)


@kernel
def _observe_reading(state: LocalTimeState, time: int, value: float, zone_offset: int) -> None:
    """Start a trial if `zone_offset` has changed, and sample the first reading of each bin."""
    if not state.sample_count:
        state.sample_value = value
        state.sample_count = 1
    else:
        if zone_offset != state.zone_offset:
            state.base_offset = _get_offset(state)
            state.trial_start = time
            state.trial_change = zone_offset - state.zone_offset
            state.evidence = PRIOR_EVIDENCE if state.evidence >= 0 else -PRIOR_EVIDENCE
        width = DAY_NS // BIN_COUNT
        if (time + width // 2) // width != (state.time + width // 2) // width:
            change = value - state.sample_value
            state.sample_value = value
            # Day 0 was a Thursday.
            day_type = int(((time + zone_offset * MINUTE_NS) // DAY_NS + 3) % 7 >= 5)
            if state.trial_change and abs(time - state.trial_start) < TRIAL_DURATION:
                _update_evidence(state, time + state.base_offset * MINUTE_NS, day_type, change)
            else:
                _update_profile(state, time + _get_offset(state) * MINUTE_NS, day_type, change)
    state.time = time
    state.zone_offset = zone_offset


@kernel
def _get_bin(state: LocalTimeState, time: int, day_type: int) -> ProfileBin:
    """Return the bin of `time`, from the other day type if `day_type` has no sample there."""
    index = get_time_bin(time, DAY_NS, BIN_COUNT)
    return state.profile[day_type if state.profile[day_type, index].count else 1 - day_type, index]


@kernel
def _update_evidence(state: LocalTimeState, time: int, day_type: int, change: float) -> None:
    """Add the log likelihood ratio of `change` under the shifted and the unshifted profile."""
    unmoved = _get_bin(state, time, day_type)
    moved = _get_bin(state, time + state.trial_change * MINUTE_NS, day_type)
    if not (unmoved.count and moved.count):  # A sparse series shows its clock by its timestamps.
        state.evidence += MAX_SAMPLE_EVIDENCE * (int(moved.count > 0) - int(unmoved.count > 0))
    elif state.mean_error:
        # Gaussian, whose variance is pi / 2 times the squared mean absolute error.
        gain = (change - unmoved.change) ** 2 - (change - moved.change) ** 2
        # Bins that differ by less than the error may differ by estimation noise alone.
        separation = (moved.change - unmoved.change) ** 2
        gain *= separation / (separation + state.mean_error**2)
        state.evidence += clip_symmetric(gain / (np.pi * state.mean_error**2), MAX_SAMPLE_EVIDENCE)


@kernel
def _update_profile(state: LocalTimeState, time: int, day_type: int, change: float) -> None:
    """Move the bin of `time` towards `change`, with the error clipped, and update the scale."""
    profile_bin = state.profile[day_type, get_time_bin(time, DAY_NS, BIN_COUNT)]
    error = change - profile_bin.change
    if state.mean_error:
        error = clip_symmetric(error, 2 * OUTLIER_RATIO * state.mean_error)
    profile_bin.count = min(profile_bin.count + 1, _MAX_BIN_COUNT)
    profile_bin.change += max(PROFILE_RATE, 1 / profile_bin.count) * error
    if error:
        state.mean_error = update_ewma(state.mean_error, abs(error), SCALE_RATE, state.sample_count)
        state.sample_count += 1
