"""A series' clock: the time of its latest in-order reading, and which times may move it."""

from ...conformal.jit import kernel
from ...conformal.numerics.time_bins import MINUTE_NS
from ...conformal.typed_records import Struct, create_dtype
from ..schema.rejections import ACCEPTED, OUT_OF_ORDER, TIME_LEAP
from ..schema.time import MAX_TIME_JUMP_NS
from .cadence import Cadence, get_sampling_interval, update_cadence

CLOCK_TOLERANCE_NS = 15 * MINUTE_NS
"""Tuned: a time that is at most this far after its own arrival is not in the future."""
LEAP_STEP_COUNT = 100
"""Tuned: a gap of more steps than this, and longer than `CLOCK_TOLERANCE_NS`, is a leap."""
FAR_STEP_COUNT = 1000
"""A gap of over `MAX_TIME_JUMP_NS` is plausible in a slow series, up to this many steps."""


class SeriesClock(Struct):
    """The time of a series' latest in-order reading, and its sampling interval."""

    count: int  # in-order readings so far
    last_time_ns: int
    rejected_time_ns: int  # the time that was just rejected as a leap, if `has_rejected_time`
    has_rejected_time: bool
    cadence: Cadence


SERIES_CLOCK_DTYPE = create_dtype(SeriesClock)


@kernel
def is_after_clock(clock: SeriesClock, time: int) -> bool:
    """Return whether `time` is later than every in-order reading so far."""
    return clock.count == 0 or time > clock.last_time_ns


@kernel
def is_implausible_jump(clock: SeriesClock, time: int, arrival: int) -> bool:
    """Return whether `time` leaps into the future, or by over `MAX_TIME_JUMP_NS` within it.

    The future is judged by `arrival`, the time at which the reading was received. For a file
    that is 0, so every far jump counts.
    """
    if clock.count == 0 or time <= arrival + CLOCK_TOLERANCE_NS:
        return False
    gap_ns = time - clock.last_time_ns
    interval_ns = get_sampling_interval(clock.cadence)
    is_leap = gap_ns > CLOCK_TOLERANCE_NS and gap_ns > LEAP_STEP_COUNT * interval_ns
    enters_future = clock.count > 1 and clock.last_time_ns <= arrival + CLOCK_TOLERANCE_NS
    is_far = gap_ns > MAX_TIME_JUMP_NS and gap_ns // FAR_STEP_COUNT > interval_ns
    return is_far or (is_leap and enters_future)


@kernel
def advance_clock(clock: SeriesClock, time: int, arrival: int = 0) -> int:
    """Move `clock` to a reading's `time` if that is allowed, and return the status code.

    An implausible jump is rejected as `TIME_LEAP`, unless the reading before was too and this one
    follows on from it: then the series has really moved.
    """
    if clock.count and time < clock.last_time_ns:
        return OUT_OF_ORDER
    if not is_implausible_jump(clock, time, arrival):
        move_clock(clock, time)
    elif clock.has_rejected_time and 0 < time - clock.rejected_time_ns <= MAX_TIME_JUMP_NS:
        clock.last_time_ns = time  # The jump is no evidence of the sampling interval.
        move_clock(clock, time)
    else:
        clock.rejected_time_ns = time
        clock.has_rejected_time = True
        return TIME_LEAP
    return ACCEPTED


@kernel
def move_clock(clock: SeriesClock, time: int) -> None:
    """Count a reading at `time`, unconditionally. A step forward updates the cadence."""
    if clock.count and 0 < time - clock.last_time_ns <= MAX_TIME_JUMP_NS:
        update_cadence(clock.cadence, time - clock.last_time_ns)
    clock.last_time_ns = time
    clock.has_rejected_time = False
    clock.count += 1
