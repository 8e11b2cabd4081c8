"""Keeps a backtest from seeing values that were unknown when its forecasts were made.

A forecast at horizon h was made at its *origin*, h steps before its target. In a backtest it
arrives later than that, beside its value. Such a value is scored at once, but its calibrator
learns it only just before the first forecast whose origin is not earlier. The calibrator then runs
the same operations, in the same order, as if each forecast had arrived at its origin.

A step is a distinct time at which the series has a value or a forecast. Times that are absent
from the input are not counted, which can only delay learning.
"""

from ...conformal.intervals.base import Operation
from ...conformal.jit import allocation_free_kernel
from ...conformal.typed_records import StructArray
from ..schema.time import NO_TIME
from .pending_queue import (
    allocate_link,
    append_pending,
    find_latest_pending,
    find_pending,
    insert_pending,
    remove_pending,
    unlink_pending,
)
from .planner_state import Link, PlannerArrays, PlannerSeries, append_operation

RECENT_TIMES_PER_HORIZON = 2
"""Derived: a target can be H steps behind the latest time, and its origin H steps before that."""
END_OF_TIME = 2**63 - 1


@allocation_free_kernel
def record_time(arrays: PlannerArrays, series: PlannerSeries, time: int) -> None:
    """Add `time` to `series.recent_times`. With one horizon, no origin is ever looked up."""
    times = series.recent_times
    if arrays.horizon > 1 and not find_pending(times, arrays.links, time):
        insert_pending(times, arrays.links, time)
        if times.size > RECENT_TIMES_PER_HORIZON * arrays.horizon:
            remove_pending(times, arrays.links, times.first)


@allocation_free_kernel
def find_origin(
    series: PlannerSeries, links: StructArray[Link], target_time: int, horizon: int
) -> int:
    """Return the time `horizon` steps before `target_time`, or `NO_TIME` if it is not recorded."""
    link = find_latest_pending(series.recent_times, links, target_time - 1)
    for _ in range(horizon - 1):
        link = links[link].earlier if link else 0
    return links[link].time if link else NO_TIME


@allocation_free_kernel
def count_steps_behind_clock(series: PlannerSeries, links: StructArray[Link], time: int) -> int:
    """Count the recorded times after `time`, up to and including the series' clock."""
    link, step_count = find_latest_pending(series.recent_times, links, series.clock.last_time_ns), 0
    while link and links[link].time > time:
        link, step_count = links[link].earlier, step_count + 1
    return step_count


@allocation_free_kernel
def is_issued_late(series: PlannerSeries, link: Link, horizon: int) -> bool:
    """Return whether fewer than `horizon` values have arrived since the forecast of `link` did.

    At horizon 1 the series' own next forecast may see the value. Only the forecasts of other
    series for the same time may not, so only a pooled series needs to defer it.
    """
    return series.clock.count - link.value_count < horizon and (horizon > 1 or series.is_pooled)


@allocation_free_kernel
def learn_deferred(
    arrays: PlannerArrays, record_index: int, calibrator_index: int, horizon: int, origin: int
) -> None:
    """Append the operations that learn a calibrator's deferred values up to the time `origin`.

    A value with `horizon - 1` later ones in the queue precedes any further origin, so it is
    learned too. That bounds the queue at `horizon` values.
    """
    deferred, links = arrays.calibrator_queues[calibrator_index].deferred, arrays.links
    while deferred.size and (deferred.size >= horizon or links[deferred.first].time <= origin):
        link = links[deferred.first]
        prediction_index = deferred.first if link.has_interval else -1
        operation = append_operation(
            arrays, record_index, calibrator_index, prediction_index, horizon, link.time
        )
        operation.should_update = operation.is_deferred = True
        operation.value = link.value
        remove_pending(deferred, links, deferred.first)


@allocation_free_kernel
def defer_value(
    arrays: PlannerArrays,
    record_index: int,
    calibrator_index: int,
    prediction_index: int,
    horizon: int,
    time: int,
    value: float,
) -> Operation:
    """Queue `value` for learning, and return the operation that scores it now.

    `prediction_index` is the pending prediction for `time`, or 0 if there is none.
    """
    queues, links = arrays.calibrator_queues[calibrator_index], arrays.links
    learn_deferred(arrays, record_index, calibrator_index, horizon, NO_TIME)
    if prediction_index:
        unlink_pending(queues.queue, links, prediction_index)
    link = prediction_index or allocate_link(links)
    append_pending(queues.deferred, links, link)
    links[link].time = time
    links[link].value = value
    links[link].has_interval = prediction_index > 0
    # A forecast in the same record has just been issued: score it in that operation.
    operation = arrays.operations[max(arrays.counters[0].operation_count - 1, 0)]
    if not (
        operation.should_predict
        and operation.record_index == record_index
        and operation.prediction_index == prediction_index
    ):
        operation = append_operation(
            arrays, record_index, calibrator_index, prediction_index or -1, horizon, time
        )
    operation.is_deferred = True
    operation.value = value
    operation.unlearned_count = queues.deferred.size
    return operation
