"""The planner's loop: puts each series' records in order, and appends their operations.

With the built-in forecaster, every reading issues an interval per horizon, and the reading h
positions later is scored against the one for horizon h, whatever its time.
"""

from typing import Any

import numpy as np

from ...conformal.jit import allocation_free_kernel
from ...conformal.numerics.intrinsics import prefetch_row
from ...conformal.numerics.time_bins import DAY_NS
from ..schema.rejections import ACCEPTED, DUPLICATE, OUT_OF_ORDER, UNPAIRED_VALUE
from ..schema.time import NO_TIME
from .cadence import get_sampling_interval
from .deferred_learning import END_OF_TIME
from .event_time import (
    LATE,
    MAX_RUN_LENGTH,
    classify_reading,
    record_if_regular,
    record_in_order,
    record_late,
)
from .monthly_schedule import MIN_MONTHLY_GAP_NS, add_months, detect_monthly_schedule
from .pending_queue import insert_pending
from .planner_state import (
    BUILT_IN,
    SUPPLIED,
    PlannerArrays,
    PlannerInput,
    PlannerSeries,
    append_operation,
    append_update,
    get_calibrator_index,
)
from .reading_history import RECENT_CAPACITY
from .reorder_buffer import (
    MAX_HELD_COUNT,
    hold_record,
    is_first_held_due,
    is_held,
    pop_held,
    should_hold,
)
from .series_clock import is_after_clock
from .supplied_forecasts import (
    enqueue_forecast,
    find_forecast,
    find_target_time,
    infer_timestamp,
    is_table_continuation,
    score_supplied,
)

NODES_PER_RECORD = RECENT_CAPACITY + MAX_HELD_COUNT + 2
"""Derived: the most nodes that one record can add, with the held ones that it releases."""
# NumPy scalars, because Numba compiles a kernel again for each Python literal that it is passed.
_RELEASE_ALL: Any = np.int64(END_OF_TIME)
_RELEASE_DUE: Any = np.int64(NO_TIME)
_NO_RECORD: Any = np.int64(-1)
_TRUE: Any = np.True_
_FALSE: Any = np.False_
_PREFETCH_DISTANCE, _HISTORY_HEADER_BYTES = 8, 64
_MAX_LEAD_TIME_NS = 36_500 * DAY_NS


@allocation_free_kernel
def plan_records(
    arrays: PlannerArrays, batch: PlannerInput, start: int, held_count: int, is_flush: bool
) -> int:
    """Plan the records of `batch` from index `start` on, as far as `arrays` has capacity.

    Parameters
    ----------
    arrays, batch
        Modified in place. Only records whose status code is `ACCEPTED` are planned.
    start : int
        0, or what the previous call returned.
    held_count : int
        The first this many records were held by an earlier batch.
    is_flush : bool
        Whether to release those at once. They must then be sorted by time within each series.

    Returns
    -------
    int
        The index of the first record that was not reached. If that is not the end, call again with
        more spare nodes and an empty backlog.
    """
    nodes, counters = arrays.node_pool.nodes, arrays.counters[0]
    for record_index in range(start, len(batch.slots)):
        if nodes[0].time + NODES_PER_RECORD >= len(
            nodes
        ) or counters.backlog_count + MAX_RUN_LENGTH > len(arrays.backlog):
            return record_index
        has_value = not np.isnan(batch.values[record_index])
        is_empty = not has_value and np.isnan(batch.forecasts[record_index])
        if batch.status_codes[record_index] != ACCEPTED or is_empty:
            _append_to_order(arrays, batch, record_index)
            continue
        if record_index + _PREFETCH_DISTANCE < len(batch.slots):
            upcoming_slot = max(batch.slots[record_index + _PREFETCH_DISTANCE], 0)
            prefetch_row(arrays.histories, upcoming_slot, _HISTORY_HEADER_BYTES)
        slot, time = batch.slots[record_index], batch.times[record_index]
        series, value = arrays.series[slot], batch.values[record_index]
        if record_index < held_count:
            hold_record(series, batch, record_index)
            counters.is_reordered = True
            if is_flush:
                _release_held(arrays, batch, series, _RELEASE_ALL)
        elif (
            # The fast path: passing `arrays` and `batch` down costs more than planning a reading.
            np.isnan(batch.forecasts[record_index])
            and not series.block[SUPPLIED]
            and record_if_regular(
                series, arrays.histories[slot], time, value, batch.arrivals[record_index]
            )
        ):
            series.is_pooled |= batch.pooled_mask[record_index]
            batch.target_times[record_index] = time
            batch.cadences[record_index] = get_sampling_interval(series.clock.cadence)
            _append_built_in_operations(arrays, series, record_index, time, value)
            _append_to_order(arrays, batch, record_index)
        elif has_value:
            _receive_reading(arrays, batch, series, record_index)
        else:
            batch.status_codes[record_index] = _plan_forecast(arrays, batch, series, record_index)
            _append_to_order(arrays, batch, record_index)
    return len(batch.slots)


@allocation_free_kernel
def _append_to_order(arrays: PlannerArrays, batch: PlannerInput, record_index: int) -> None:
    batch.order[arrays.counters[0].planned_count] = record_index
    arrays.counters[0].planned_count += 1


@allocation_free_kernel
def _resolve_time(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, record_index: int
) -> int:
    """Return the record's time, inferring it first if it has none. `NO_TIME` if that fails."""
    if batch.times[record_index] == NO_TIME:
        batch.times[record_index] = infer_timestamp(
            arrays,
            series,
            batch.arrivals[record_index],
            batch.forecasts[record_index],
            batch.horizons[record_index],
        )
    return batch.times[record_index]


@allocation_free_kernel
def _plan_forecast(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, record_index: int
) -> int:
    """Plan a record that has a forecast and no value, and return its status code."""
    time, horizon = _resolve_time(arrays, batch, series, record_index), batch.horizons[record_index]
    clock = series.clock
    if not (
        is_after_clock(clock, time) or is_table_continuation(arrays, series, time, horizon, _FALSE)
    ):
        return DUPLICATE if time == clock.last_time_ns else OUT_OF_ORDER
    if find_forecast(arrays, series, time, horizon):
        return DUPLICATE
    series.is_pooled |= batch.pooled_mask[record_index]
    enqueue_forecast(arrays, series, record_index, time, batch.forecasts[record_index], horizon)
    return ACCEPTED


@allocation_free_kernel
def _receive_reading(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, record_index: int
) -> None:
    """Hold or plan a record that has a value, then release the held ones that are due."""
    time, value = batch.times[record_index], batch.values[record_index]
    is_dated = time != NO_TIME
    series.reordering.idle_ns = -1
    if not is_dated:
        _release_held(arrays, batch, series, _RELEASE_ALL)
        time = _resolve_time(arrays, batch, series, record_index)
    if time == NO_TIME:
        status_code = UNPAIRED_VALUE
    elif is_held(series, batch, record_index):
        status_code = DUPLICATE
    elif _is_backtest_row(arrays, batch, series, record_index):
        status_code = ACCEPTED
        _append_operations(arrays, batch, series, record_index)
    else:
        slot, arrival = batch.slots[record_index], batch.arrivals[record_index]
        status_code = classify_reading(arrays, slot, time, value, arrival)
        if status_code != ACCEPTED and _is_awaited(
            arrays, batch, series, record_index, status_code
        ):
            batch.late_mask[record_index] = time < series.clock.last_time_ns
            _append_operations(arrays, batch, series, record_index)
            if status_code == LATE:
                record_late(arrays, slot, _NO_RECORD, time, value, np.nan)
            status_code = ACCEPTED
        elif status_code == LATE:
            batch.late_mask[record_index] = True
            forecast = _get_one_step_forecast(batch, record_index)
            record_late(arrays, slot, record_index, time, value, forecast)
            status_code = ACCEPTED
        elif status_code == ACCEPTED and is_dated and should_hold(series, batch, record_index):
            hold_record(series, batch, record_index)
            arrays.counters[0].is_reordered = True
            _release_held(arrays, batch, series, _RELEASE_DUE)
            return
        elif status_code == ACCEPTED:
            if series.reordering.held_count:
                series.reordering.unfilled_count = 0
                _release_held(arrays, batch, series, time)
            status_code = _plan_in_order(arrays, batch, series, record_index, _FALSE)
    batch.status_codes[record_index] = status_code
    _append_to_order(arrays, batch, record_index)
    _release_held(arrays, batch, series, _RELEASE_DUE)


@allocation_free_kernel
def _release_held(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, max_time: int
) -> None:
    """Plan the held readings of `series` up to `max_time`; or, given `_RELEASE_DUE`, those due."""
    reordering = series.reordering
    while reordering.held_count and (
        is_first_held_due(series, batch)
        if max_time == _RELEASE_DUE
        else batch.times[reordering.first_held - 1] <= max_time
    ):
        record_index = pop_held(series, batch)
        if _is_backtest_row(arrays, batch, series, record_index):
            _append_operations(arrays, batch, series, record_index)
        else:
            _plan_in_order(arrays, batch, series, record_index, _TRUE)
        _append_to_order(arrays, batch, record_index)


@allocation_free_kernel
def _is_backtest_row(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, record_index: int
) -> bool:
    """Return whether a record repeats, for another horizon, a value that the series has had."""
    time, horizon = batch.times[record_index], batch.horizons[record_index]
    return (
        not is_after_clock(series.clock, time)
        and not np.isnan(batch.forecasts[record_index])
        and is_table_continuation(arrays, series, time, horizon, _TRUE)
    )


@allocation_free_kernel
def _get_one_step_forecast(batch: PlannerInput, record_index: int) -> float:
    return batch.forecasts[record_index] if batch.horizons[record_index] == 1 else np.nan


@allocation_free_kernel
def _plan_in_order(
    arrays: PlannerArrays,
    batch: PlannerInput,
    series: PlannerSeries,
    record_index: int,
    was_held: bool,
) -> int:
    status_code = record_in_order(
        arrays,
        batch.slots[record_index],
        batch.times[record_index],
        batch.values[record_index],
        _get_one_step_forecast(batch, record_index),
        batch.arrivals[record_index],
        was_held,
    )
    if status_code == ACCEPTED:
        _append_operations(arrays, batch, series, record_index)
    return status_code


@allocation_free_kernel
def _is_awaited(
    arrays: PlannerArrays,
    batch: PlannerInput,
    series: PlannerSeries,
    record_index: int,
    status_code: int,
) -> bool:
    """Return whether a supplied forecast waits for a value that is not in order.

    A forecast for exactly its time proves that the value is new. A nearby one does not, so that
    counts only if `status_code` is `LATE`.
    """
    time = batch.times[record_index]
    if not series.fallback_countdown:
        return False
    if not np.isnan(batch.forecasts[record_index]):
        return find_forecast(arrays, series, time, batch.horizons[record_index]) != 0
    target_time = find_target_time(arrays, series, time)
    return target_time == time or (status_code == LATE and target_time != NO_TIME)


@allocation_free_kernel
def _append_operations(
    arrays: PlannerArrays, batch: PlannerInput, series: PlannerSeries, record_index: int
) -> None:
    """Append the operations for an accepted record that has a value."""
    time, value = batch.times[record_index], batch.values[record_index]
    forecast, horizon = batch.forecasts[record_index], batch.horizons[record_index]
    has_forecast = not np.isnan(forecast)
    series.is_pooled |= batch.pooled_mask[record_index]
    if has_forecast:
        enqueue_forecast(arrays, series, record_index, time, forecast, horizon)
    batch.target_times[record_index] = time
    if series.block[SUPPLIED]:
        target_time = time if has_forecast else find_target_time(arrays, series, time)
        if target_time != NO_TIME:
            batch.target_times[record_index] = target_time
        if score_supplied(arrays, series, record_index, time, target_time, value, has_forecast):
            return
    _append_built_in_operations(arrays, series, record_index, time, value)
    batch.cadences[record_index] = get_sampling_interval(series.clock.cadence)


@allocation_free_kernel
def _append_built_in_operations(
    arrays: PlannerArrays, series: PlannerSeries, record_index: int, time: int, value: float
) -> None:
    """For each horizon, score `value` against the prediction that is due, and issue another."""
    interval_ns = get_sampling_interval(series.clock.cadence)
    month_count = anchor_day = 0
    if interval_ns >= MIN_MONTHLY_GAP_NS:
        month_count, anchor_day = detect_monthly_schedule(series.clock.cadence, time)
    for horizon in range(1, arrays.horizon + 1):
        calibrator_index = get_calibrator_index(arrays, series, BUILT_IN, horizon)
        queue = arrays.calibrator_queues[calibrator_index].queue
        due_index = queue.first if queue.size == horizon else 0
        append_update(arrays, record_index, calibrator_index, due_index, horizon, time, value)
        target_time = time + min(horizon * interval_ns, _MAX_LEAD_TIME_NS)
        if month_count:
            target_time = add_months(time, horizon * month_count, anchor_day)
        prediction_index = insert_pending(queue, arrays.links, series.clock.count)
        append_operation(
            arrays, record_index, calibrator_index, prediction_index, horizon, target_time
        ).should_predict = True
