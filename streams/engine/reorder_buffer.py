"""Holds a reading that leaves a gap, in a series whose readings have been seen out of order.

A held reading is released when its gap fills, when more are held than the series' displacement
explains, or when the series has been idle for as long as that many readings take to arrive.
A series that has always been in order holds nothing. Within a batch, a series' held records are a
list sorted by time, linked through `PlannerInput.next_held`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import allocation_free_kernel
from ...conformal.numerics.time_bins import MINUTE_NS
from ...conformal.typed_records import StructArray
from .cadence import get_sampling_interval, update_cadence
from .planner_state import PlannerInput, PlannerSeries
from .reading_history import Node, is_gap
from .series_clock import is_implausible_jump

MAX_DEPTH = 16
"""Tuned: a reading that is displaced by more steps belongs to a backlog, and not to jitter."""
HELD_PER_DEPTH = 2
"""Derived: if readings move up to d steps either way, 2 d others can overtake one."""
MAX_HELD_COUNT = HELD_PER_DEPTH * MAX_DEPTH
MAX_UNFILLED_COUNT = 8
"""Tuned: after waiting in vain for this many gaps in a row, a series stops holding readings."""
MAX_IDLE_NS = 15 * MINUTE_NS
"""The longest that an idle series holds a reading."""


def find_idle_slots(
    series: NDArray[Any], slots: NDArray[np.int32], elapsed_ns: int
) -> NDArray[np.int32]:
    """Add `elapsed_ns` to the idle time of `slots`, and return those that have waited long enough.

    Parameters
    ----------
    series : array of PlannerSeries
        Modified in place.
    slots : array of int
        The distinct series that hold a reading.
    elapsed_ns : int
        The time since the last tick.
    """
    reordering = series["reordering"]
    idle_ns = np.where(
        reordering["idle_ns"][slots] < 0, 0, reordering["idle_ns"][slots] + elapsed_ns
    )
    reordering["idle_ns"][slots] = idle_ns
    arrival_interval_ns = series["arrivals"]["arrival_interval"][slots].astype(np.float64)
    timeout_ns = HELD_PER_DEPTH * reordering["depth"][slots] * arrival_interval_ns
    return slots[idle_ns > np.minimum(timeout_ns, MAX_IDLE_NS)]


@allocation_free_kernel
def learn_displacement(series: PlannerSeries, nodes: StructArray[Node], index: int) -> None:
    """Deepen the reorder buffer of `series` to cover the late reading at node `index`."""
    cadence, node = series.clock.cadence, nodes[index]
    lateness_ns = series.clock.last_time_ns - node.time
    if lateness_ns // MAX_DEPTH > get_sampling_interval(cadence):
        return
    # The in-order readings alone skip steps, and so overstate the sampling interval.
    for neighbor in (node.earlier, node.later):
        if neighbor and nodes[neighbor].time != node.time:
            update_cadence(cadence, abs(nodes[neighbor].time - node.time))
    step_count = min(lateness_ns // get_sampling_interval(cadence) + 1, MAX_DEPTH)
    series.reordering.depth = max(series.reordering.depth, step_count)
    series.reordering.unfilled_count = 0


@allocation_free_kernel
def should_hold(series: PlannerSeries, batch: PlannerInput, record_index: int) -> bool:
    """Return whether the dated, in-order reading at `record_index` is to wait for earlier ones."""
    clock, time = series.clock, batch.times[record_index]
    return (
        series.reordering.depth > 0
        and is_gap(time - clock.last_time_ns, get_sampling_interval(clock.cadence))
        and not is_implausible_jump(clock, time, batch.arrivals[record_index])
    )


@allocation_free_kernel
def is_held(series: PlannerSeries, batch: PlannerInput, record_index: int) -> bool:
    """Return whether `series` holds a record with the same time, value and horizon."""
    position = series.reordering.first_held
    while position:
        if (
            batch.times[position - 1] == batch.times[record_index]
            and batch.values[position - 1] == batch.values[record_index]
            and batch.horizons[position - 1] == batch.horizons[record_index]
        ):
            return True
        position = batch.next_held[position - 1]
    return False


@allocation_free_kernel
def hold_record(series: PlannerSeries, batch: PlannerInput, record_index: int) -> None:
    """Insert `record_index` into the held list of `series`, after any with the same time."""
    previous, position = np.int32(0), series.reordering.first_held
    while position and batch.times[position - 1] <= batch.times[record_index]:
        previous, position = position, batch.next_held[position - 1]
    batch.next_held[record_index] = position
    if previous:
        batch.next_held[previous - 1] = record_index + 1
    else:
        series.reordering.first_held = record_index + 1
    series.reordering.held_count += 1


@allocation_free_kernel
def is_first_held_due(series: PlannerSeries, batch: PlannerInput) -> bool:
    """Return whether the earliest held reading has no gap before it, or has waited long enough."""
    reordering = series.reordering
    return reordering.held_count > HELD_PER_DEPTH * reordering.depth or (
        reordering.held_count > 0 and not _has_gap_before_held(series, batch)
    )


@allocation_free_kernel
def pop_held(series: PlannerSeries, batch: PlannerInput) -> int:
    """Remove the earliest held record of `series`, and return its index."""
    reordering = series.reordering
    if _has_gap_before_held(series, batch):
        reordering.unfilled_count += 1
    if reordering.unfilled_count == MAX_UNFILLED_COUNT:
        reordering.depth = reordering.unfilled_count = 0
    record_index = reordering.first_held - 1
    reordering.first_held = batch.next_held[record_index]
    reordering.held_count -= 1
    return record_index


@allocation_free_kernel
def _has_gap_before_held(series: PlannerSeries, batch: PlannerInput) -> bool:
    gap_ns = batch.times[series.reordering.first_held - 1] - series.clock.last_time_ns
    return is_gap(gap_ns, get_sampling_interval(series.clock.cadence))
