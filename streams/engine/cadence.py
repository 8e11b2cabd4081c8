"""Estimates a series' sampling interval, through gaps, jitter and changes of rate."""

from typing import Annotated

from ...conformal.jit import Array, kernel
from ...conformal.numerics.time_bins import SECOND_NS
from ...conformal.typed_records import Struct, create_dtype

RECENT_GAP_COUNT = 7
"""Tuned: the median of this many gaps follows a new rate after four readings."""


class Cadence(Struct):
    """The recent gaps between a series' readings."""

    gaps: Annotated[Array, "i8", RECENT_GAP_COUNT]
    """A ring buffer of the times between consecutive readings, in nanoseconds."""
    count: int
    """Gaps written to the ring buffer."""
    sampling_interval_ns: int
    """Their median, or 0 before the first."""


CADENCE_DTYPE = create_dtype(Cadence)


@kernel
def get_sampling_interval(cadence: Cadence) -> int:
    """Return the sampling interval in nanoseconds; one second until a gap has been seen."""
    return cadence.sampling_interval_ns or SECOND_NS


@kernel
def update_cadence(cadence: Cadence, gap_ns: int) -> None:
    """Add a positive `gap_ns` to `cadence`, and set its interval to the recent gaps' median."""
    cadence.gaps[cadence.count % RECENT_GAP_COUNT] = gap_ns
    cadence.count += 1
    if gap_ns == cadence.sampling_interval_ns:
        return
    gap_count = min(cadence.count, RECENT_GAP_COUNT)
    for candidate in range(gap_count):
        smaller_count = not_larger_count = 0
        for other in range(gap_count):
            smaller_count += cadence.gaps[other] < cadence.gaps[candidate]
            not_larger_count += cadence.gaps[other] <= cadence.gaps[candidate]
        if smaller_count <= (gap_count - 1) // 2 < not_larger_count:
            cadence.sampling_interval_ns = cadence.gaps[candidate]
