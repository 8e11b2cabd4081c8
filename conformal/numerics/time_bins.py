"""Bins of the day and the week, for times in nanoseconds since 1970."""

from typing import Protocol

from ..jit import kernel
from ..typed_records import Int16, Struct, create_dtype

SECOND_NS = 10**9
MINUTE_NS = 60 * SECOND_NS
DAY_NS = 86_400 * SECOND_NS
WEEK_NS = 7 * DAY_NS


class ClockOffset(Struct):
    """The offset from UTC at which a series indexes its profiles, and its next expected change."""

    change_time: int
    minutes: Int16
    change_minutes: Int16


CLOCK_OFFSET_DTYPE = create_dtype(ClockOffset)


class OffsetTime(Protocol):
    """Any record with a UTC `time` in nanoseconds and a `clock_offset` in minutes."""

    time: int
    clock_offset: int


@kernel
def get_profile_time(operation: OffsetTime) -> int:
    """Return the target time of `operation` on the local clock of its series."""
    return operation.time + operation.clock_offset * MINUTE_NS


@kernel
def get_time_bin(time: int, period: int, bin_count: int) -> int:
    """Return the bin of `time` in `period`. Bins are centered on round times, to absorb jitter."""
    width = period // bin_count
    return (time + width // 2) % period // width
