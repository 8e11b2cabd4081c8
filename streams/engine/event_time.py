"""Decides what a reading's time makes of it: in order, late, a duplicate, or a corrected clock.

- At or after the series' clock, it is in order, unless it repeats a time and value.
- Behind the clock, it is late if `reading_history` shows that it is new, and else a duplicate.
  Late readings never reach the series' own calibrators: `backlog_scorer` scores them from the
  readings before them. Consecutive ones form a *run*, which shares one temporary calibrator.
- If the readings behind the clock show that the clock itself is wrong, it is set back to them.
"""

import numpy as np

from ...conformal.jit import allocation_free_kernel
from ...conformal.numerics.time_bins import MINUTE_NS
from ..schema.rejections import ACCEPTED, DUPLICATE, OUT_OF_ORDER, TIME_LEAP
from ..schema.time import MAX_TIME_JUMP_NS
from .cadence import RECENT_GAP_COUNT, get_sampling_interval
from .planner_state import PlannerArrays, PlannerSeries
from .reading_history import (
    RECENT_CAPACITY,
    History,
    abandon_later_nodes,
    append_recent,
    contains_reading,
    end_run,
    estimate_growth_exponent,
    evict_nodes,
    get_lateness_limit,
    insert_node,
    is_complete_at,
    is_gap,
    retain_recent,
)
from .reorder_buffer import learn_displacement
from .series_clock import CLOCK_TOLERANCE_NS, advance_clock, is_after_clock, move_clock

LATE = -1
"""What `classify_reading` returns instead of a status code, for a new reading behind the clock."""
MAX_RUN_LENGTH = 2048
"""A longer run restarts, which bounds the nodes that it keeps and the cost of rebuilding it."""
MAX_MISDATED_COUNT = 32
"""Tuned: a clock that rests on more readings since its last gap is not taken for a brief fault."""
MISDATED_EVIDENCE_COUNT = 3
LIVE_EVIDENCE_COUNT, LIVE_EVIDENCE_NS = 10, MINUTE_NS
"""Tuned: this many readings behind the clock, at the rate of real time for this long, are live."""
LIVE_RATE_TOLERANCE = 0.1


@allocation_free_kernel
def classify_reading(
    arrays: PlannerArrays, slot: int, time: int, value: float, arrival: int
) -> int:
    """Return `ACCEPTED` for a reading that may move the clock, `LATE`, or why it is rejected.

    If the clock is wrong it is set back to `time`. The reading itself is not yet recorded.
    """
    series, history = arrays.series[slot], arrays.histories[slot]
    clock, nodes = series.clock, arrays.node_pool.nodes
    if contains_reading(history.abandoned, nodes, time, value):
        return DUPLICATE
    if is_after_clock(clock, time):
        return ACCEPTED
    interval_ns = get_sampling_interval(clock.cadence)
    _retain_and_evict(arrays, history, _get_gap_interval(series))
    if contains_reading(history.nodes, nodes, time, value):
        series.arrivals.behind_count = 0
        return DUPLICATE
    is_new = is_complete_at(history, nodes, time)
    if time == clock.last_time_ns:
        return ACCEPTED if is_new else DUPLICATE
    if _detect_wrong_clock(series, time, arrival, is_new):
        abandon_later_nodes(history, arrays.node_pool, time)
        clock.last_time_ns = time
        series.arrivals.last_arrival = arrival
        return ACCEPTED
    if is_new and nodes[history.nodes.first].time - time <= MAX_TIME_JUMP_NS:
        return LATE
    is_too_old = clock.last_time_ns - time > get_lateness_limit(interval_ns)
    return OUT_OF_ORDER if is_too_old else DUPLICATE


@allocation_free_kernel
def record_in_order(
    arrays: PlannerArrays,
    slot: int,
    time: int,
    value: float,
    forecast: float,
    arrival: int,
    is_verified: bool,
) -> int:
    """Move the clock to a reading that `classify_reading` accepted, and return its status code.

    Parameters
    ----------
    arrays : PlannerArrays
        The clock, arrival statistics and history of `slot` are modified.
    slot, time, value, forecast, arrival
        The reading. `forecast` is the user's one-step forecast in the same record, or NaN.
    is_verified : bool
        Whether `time` has been checked already, so that it cannot be rejected as a leap.
    """
    series, history = arrays.series[slot], arrays.histories[slot]
    clock, arrivals = series.clock, series.arrivals
    interval_ns = _get_gap_interval(series)
    follows_gap = clock.count == 0 or is_gap(time - clock.last_time_ns, interval_ns)
    skips_forgotten = (
        history.forgotten_until_ns != 0 and clock.last_time_ns < history.forgotten_until_ns <= time
    )
    if is_verified:
        move_clock(clock, time)
    elif advance_clock(clock, time, arrival) != ACCEPTED:
        return TIME_LEAP
    if follows_gap:
        retain_recent(history, arrays.node_pool)  # Before the oldest entry is overwritten.
        history.is_tail_incomplete |= skips_forgotten
    append_recent(history, time, value, forecast)
    if follows_gap:
        _retain_and_evict(arrays, history, interval_ns)
        arrivals.count_at_gap = clock.count - 1
    _record_arrival(series, arrival)
    return ACCEPTED


@allocation_free_kernel
def record_if_regular(
    series: PlannerSeries, history: History, time: int, value: float, arrival: int
) -> bool:
    """Record a reading if it simply follows the last one, and return whether it did.

    This is `classify_reading` and `record_in_order` for the common case, without their checks.
    """
    clock = series.clock
    if (
        clock.count == 0
        or time <= clock.last_time_ns
        or is_gap(time - clock.last_time_ns, _get_gap_interval(series))
        or series.reordering.held_count
        or history.abandoned.size
    ):
        return False
    move_clock(clock, time)
    append_recent(history, time, value, np.nan)
    _record_arrival(series, arrival)
    return True


@allocation_free_kernel
def _get_gap_interval(series: PlannerSeries) -> int:
    """Return the step by which gaps are judged.

    On a failing link the readings that get through pass for a slower series, so the sampling
    interval itself would hide the gaps between them.
    """
    interval_ns = get_sampling_interval(series.clock.cadence)
    return min(series.arrivals.min_interval or interval_ns, interval_ns)


@allocation_free_kernel
def _record_arrival(series: PlannerSeries, arrival: int) -> None:
    """Update `series.arrivals` for the in-order reading that has just moved the clock."""
    clock, arrivals = series.clock, series.arrivals
    interval_ns = get_sampling_interval(clock.cadence)
    if clock.cadence.count >= RECENT_GAP_COUNT:
        if not is_gap(interval_ns, _get_gap_interval(series)):
            arrivals.min_interval = _get_gap_interval(series)
            arrivals.min_interval_time = clock.last_time_ns
        elif clock.last_time_ns - arrivals.min_interval_time > get_lateness_limit(
            arrivals.min_interval
        ):
            arrivals.min_interval = 0
    elapsed_ns = min(arrival - arrivals.last_arrival, interval_ns)
    arrivals.arrival_interval = max(elapsed_ns, arrivals.arrival_interval // 2)
    arrivals.last_arrival = max(arrivals.last_arrival, arrival)
    arrivals.behind_count = 0


@allocation_free_kernel
def record_late(
    arrays: PlannerArrays, slot: int, record_index: int, time: int, value: float, forecast: float
) -> None:
    """Add a late reading to the history of `slot`, and to `arrays.backlog` for scoring.

    A `record_index` of -1 only remembers the reading, because a supplied forecast scores it.
    """
    series, history, nodes = arrays.series[slot], arrays.histories[slot], arrays.node_pool.nodes
    index = insert_node(history, arrays.node_pool, time, value, forecast)
    node = nodes[index]
    is_run_continued = (
        history.run_end != 0
        and node.earlier == history.run_end
        and history.run_length < MAX_RUN_LENGTH
    )
    if not is_run_continued:
        learn_displacement(series, nodes, index)
        _start_run(arrays, history, index)
    if record_index < 0:
        end_run(history)
        return
    history.run_end = index
    history.run_length += 1
    _append_run_to_backlog(arrays, slot, record_index)
    # Ending the run with its gap lets its nodes be evicted and its calibrator be freed.
    if not is_gap(nodes[node.later].time - time, _get_gap_interval(series)):
        end_run(history)


@allocation_free_kernel
def _retain_and_evict(arrays: PlannerArrays, history: History, interval_ns: int) -> None:
    retain_recent(history, arrays.node_pool)
    evict_nodes(history, arrays.node_pool, interval_ns)


@allocation_free_kernel
def _detect_wrong_clock(series: PlannerSeries, time: int, arrival: int, is_new: bool) -> bool:
    """Count a reading behind the clock, and return whether the clock should be set back to it."""
    clock, arrivals = series.clock, series.arrivals
    if not (arrivals.behind_count and time > arrivals.behind_time):
        arrivals.behind_count = 0
        arrivals.behind_start_time = time
        arrivals.behind_start_arrival = arrival
    arrivals.behind_count += 1
    arrivals.behind_time = time
    distance_ns = clock.last_time_ns - time
    elapsed_ns = time - arrivals.behind_start_time

    # A few readings were misdated: into the future, or so far ahead that no backlog explains it.
    if is_new and clock.count - arrivals.count_at_gap <= MAX_MISDATED_COUNT:
        clock_lead_ns = clock.last_time_ns - arrivals.last_arrival
        # A file gives 0 as the arrival time.
        is_current = arrival > 0 and -MAX_TIME_JUMP_NS < time - arrival <= CLOCK_TOLERANCE_NS
        if is_current and min(clock_lead_ns, distance_ns) > CLOCK_TOLERANCE_NS:
            return True
        # A Kafka producer sets the arrival time itself, so that can have been wrong too.
        is_clock_confirmed = (
            abs(clock_lead_ns) <= CLOCK_TOLERANCE_NS
            and arrival + CLOCK_TOLERANCE_NS >= arrivals.last_arrival
        )
        if (
            not is_clock_confirmed
            and distance_ns > get_lateness_limit(get_sampling_interval(clock.cadence))
            and arrivals.behind_count >= MISDATED_EVIDENCE_COUNT
            and elapsed_ns < distance_ns // MAX_MISDATED_COUNT
        ):
            return True

    # The device's clock was set back. A backlog or a redelivery arrives faster than real time.
    elapsed_arrival_ns = arrival - arrivals.behind_start_arrival
    return (
        arrivals.behind_count >= LIVE_EVIDENCE_COUNT
        and arrivals.behind_start_arrival >= arrivals.last_arrival
        and elapsed_arrival_ns >= LIVE_EVIDENCE_NS
        and abs(elapsed_arrival_ns - elapsed_ns) <= LIVE_RATE_TOLERANCE * elapsed_ns
    )


@allocation_free_kernel
def _start_run(arrays: PlannerArrays, history: History, index: int) -> None:
    """Start a run from up to `RECENT_CAPACITY` nodes before the late reading at `index`."""
    nodes = arrays.node_pool.nodes
    history.run_id += 1
    history.run_length = 0
    first = nodes[index]
    while first.earlier and history.run_length < RECENT_CAPACITY:
        first = nodes[first.earlier]
        history.run_length += 1
    history.run_start_ns = first.time


@allocation_free_kernel
def _append_run_to_backlog(arrays: PlannerArrays, slot: int, record_index: int) -> None:
    """Append the run's last node to `arrays.backlog`, after all its others unless it is cached."""
    history, nodes, counters = arrays.histories[slot], arrays.node_pool.nodes, arrays.counters[0]
    node_count = 1 if arrays.cached_run_ids[slot] == history.run_id else history.run_length
    arrays.cached_run_ids[slot] = history.run_id
    counters.backlog_count += node_count
    index = history.run_end
    for age in range(node_count):
        reading = arrays.backlog[counters.backlog_count - 1 - age]
        reading.slot = slot
        reading.record_index = -1 if age else record_index
        reading.run_id = history.run_id
        reading.time = nodes[index].time
        reading.value = nodes[index].value
        reading.forecast = nodes[index].forecast
        reading.step_count = 1.0
        reading.growth_exponent = 0.0
        index = nodes[index].earlier
    node, interval_ns = nodes[history.run_end], _get_gap_interval(arrays.series[slot])
    spacing_ns = node.time - nodes[node.earlier].time
    if node.earlier and np.isnan(node.forecast) and is_gap(spacing_ns, interval_ns):
        reading = arrays.backlog[counters.backlog_count - 1]
        reading.step_count = spacing_ns / interval_ns
        reading.growth_exponent = estimate_growth_exponent(
            nodes, history.run_end, reading.step_count
        )
