"""Plans the operations for forecasts that the user supplies, and matches values to them.

A forecast issues an interval that waits for the value at its time, or nearest to it. It suspends
the built-in forecaster, until `FALLBACK_VALUE_COUNT` values in a row find no forecast for
themselves or for the next `MAX_HORIZON` steps. `deferred_learning` orders backtests, and
`forecast_pairing` pairs records that have no time.
"""

import numpy as np

from ...conformal.jit import allocation_free_kernel
from ...conformal.limits import MAX_HORIZON
from ...conformal.numerics.time_bins import SECOND_NS
from ...conformal.typed_records import StructArray
from ..schema.time import MAX_TIME_JUMP_NS, NO_TIME
from .cadence import get_sampling_interval
from .deferred_learning import (
    END_OF_TIME,
    RECENT_TIMES_PER_HORIZON,
    count_steps_behind_clock,
    defer_value,
    find_origin,
    is_issued_late,
    learn_deferred,
    record_time,
)
from .forecast_pairing import check_backlog, record_correction
from .pending_queue import (
    Queue,
    clear_pending,
    find_latest_pending,
    find_pending,
    get_following,
    insert_pending,
    remove_pending,
)
from .planner_state import (
    BUILT_IN,
    SUPPLIED,
    CalibratorQueues,
    PlannerArrays,
    PlannerSeries,
    append_operation,
    append_update,
    get_calibrator_index,
    get_queues,
)
from .reading_history import get_lateness_limit

MAX_PENDING = 10_000
"""Supplied forecasts that may wait per series and horizon. Past it the oldest expires."""
MIN_PENDING = 256
SHARED_PENDING_COUNT = 200_000
"""Once all series together have this many waiting, each may keep only `MIN_PENDING`, or twice as
many as it has been seen to need."""
FALLBACK_VALUE_COUNT = 100
EXACT_MATCH_COUNT, EXACT_LEAD_DIVISOR = 8, 10
"""Tuned: after 8 exact matches in a row, a value may precede its forecast by a tenth of a step."""
FIRST_MATCH_TOLERANCE_NS = 30 * SECOND_NS
"""How long after its forecast's time a value may be, while the sampling interval is unknown."""
_MILLISECOND_NS = 10**6


@allocation_free_kernel
def infer_timestamp(
    arrays: PlannerArrays, series: PlannerSeries, arrival: int, forecast: float, horizon: int
) -> int:
    """Return a time for a record that has none. A bare value answers the oldest forecast.

    Returns `NO_TIME` for a value whose forecast was lost, while later forecasts wait.
    """
    clock = series.clock
    time = max(arrival, clock.last_time_ns + _MILLISECOND_NS) if clock.count else arrival
    if not series.fallback_countdown:
        return time
    queues = get_queues(arrays, series, SUPPLIED, horizon)
    if not np.isnan(forecast):
        if queues.queue.size:
            time = max(time, arrays.links[queues.queue.last].time + _MILLISECOND_NS)
        check_backlog(queues, arrays.links, horizon)
        return time
    for other_horizon in range(1, arrays.horizon + 1):  # A value need not name its horizon.
        other_queues = get_queues(arrays, series, SUPPLIED, other_horizon)
        if other_queues.queue.size and not queues.queue.size:
            queues = other_queues
    queues.pairing.follows_value = True
    if not queues.queue.size:
        record_correction(queues.pairing, -1)
        return time
    if queues.pairing.is_value_unpaired:
        queues.pairing.is_value_unpaired = False
        return NO_TIME
    return arrays.links[queues.queue.first].time


@allocation_free_kernel
def find_forecast(arrays: PlannerArrays, series: PlannerSeries, time: int, horizon: int) -> int:
    """Return the pending prediction of a supplied forecast for `time` at `horizon`, or 0."""
    if not series.block[SUPPLIED]:
        return 0
    return find_pending(get_queues(arrays, series, SUPPLIED, horizon).queue, arrays.links, time)


@allocation_free_kernel
def find_target_time(arrays: PlannerArrays, series: PlannerSeries, time: int) -> int:
    """Return the time of the waiting forecasts that a value at `time` answers, or `NO_TIME`.

    That is the nearest one within half of the series' sampling interval.
    """
    for horizon in range(1, arrays.horizon + 1):
        if find_forecast(arrays, series, time, horizon):
            return time
    interval_ns = series.clock.cadence.sampling_interval_ns
    tolerance_ns = interval_ns // 2 if interval_ns else FIRST_MATCH_TOLERANCE_NS
    is_exact = series.exact_match_count >= EXACT_MATCH_COUNT
    max_lead_ns = interval_ns // (EXACT_LEAD_DIVISOR if is_exact else 2)
    target_time = NO_TIME
    for horizon in range(1, arrays.horizon + 1):
        queue = get_queues(arrays, series, SUPPLIED, horizon).queue
        earlier = find_latest_pending(queue, arrays.links, time)
        later = get_following(queue, arrays.links, earlier)
        if arrays.links[later].time - time > max_lead_ns:
            later = 0
        for index in (np.int64(earlier), np.int64(later)):
            if index and abs(arrays.links[index].time - time) < tolerance_ns:
                target_time = arrays.links[index].time
                tolerance_ns = abs(target_time - time)
    return target_time


@allocation_free_kernel
def is_table_continuation(
    arrays: PlannerArrays, series: PlannerSeries, time: int, horizon: int, has_value: bool
) -> bool:
    """Return whether a forecast that is not ahead of the clock continues a multi-horizon table.

    Such a table repeats a value on the row of each horizon. If it is sorted by origin, its times
    increase only within each horizon.
    """
    if not series.fallback_countdown:
        return False
    queues = get_queues(arrays, series, SUPPLIED, horizon)
    clock_time = series.clock.last_time_ns
    if queues.has_scored and time <= queues.scored_time <= clock_time:
        return False
    if time == clock_time:
        return has_value
    is_backtest = count_deferred(arrays.calibrator_queues, series, arrays.horizon) > 0
    recent_times = series.recent_times
    is_full = recent_times.size == RECENT_TIMES_PER_HORIZON * arrays.horizon
    return is_backtest and not (is_full and time < arrays.links[recent_times.first].time)


@allocation_free_kernel
def count_deferred(
    calibrator_queues: StructArray[CalibratorQueues], series: PlannerSeries, horizon: int
) -> int:
    """Count the values of `series` that are scored and not yet learned, over all horizons."""
    block = series.block[SUPPLIED]
    deferred_count = 0
    for calibrator_index in range(max(block - 1, 0) * horizon, block * horizon):
        deferred_count += calibrator_queues[calibrator_index].deferred.size
    return deferred_count


@allocation_free_kernel
def enqueue_forecast(
    arrays: PlannerArrays,
    series: PlannerSeries,
    record_index: int,
    time: int,
    forecast: float,
    horizon: int,
) -> None:
    """Append the operation that issues an interval for a supplied `forecast`, and queue it.

    A forecast that is sent again beside its value changes nothing: the first one stands.
    """
    _suspend_built_in(arrays, series)
    if find_forecast(arrays, series, time, horizon):
        return
    calibrator_index = get_calibrator_index(arrays, series, SUPPLIED, horizon)
    queues = arrays.calibrator_queues[calibrator_index]
    _expire_forecasts(arrays, series, queues.queue)
    record_time(arrays, series, time)
    if queues.deferred.size:
        origin = find_origin(series, arrays.links, time, horizon)
        learn_deferred(arrays, record_index, calibrator_index, horizon, origin)
    prediction_index = insert_pending(queues.queue, arrays.links, time)
    arrays.links[prediction_index].value_count = series.clock.count
    operation = append_operation(
        arrays, record_index, calibrator_index, prediction_index, horizon, time
    )
    operation.should_predict = operation.is_supplied = True
    operation.forecast = forecast


@allocation_free_kernel
def score_supplied(
    arrays: PlannerArrays,
    series: PlannerSeries,
    record_index: int,
    time: int,
    target_time: int,
    value: float,
    has_forecast: bool,
) -> bool:
    """Append the operations that score a value against supplied forecasts.

    Parameters
    ----------
    arrays, series
        Modified in place.
    record_index, time, value
        The reading.
    target_time : int
        From `find_target_time`.
    has_forecast : bool
        Whether the reading's record also holds a forecast, as in a backtest.

    Returns
    -------
    bool
        False if the built-in forecaster is to take the value instead.
    """
    is_matched = target_time != NO_TIME
    if is_matched:
        series.has_matched = True
        series.exact_match_count = min(series.exact_match_count + 1, EXACT_MATCH_COUNT) * (
            target_time == time
        )
        _suspend_built_in(arrays, series)
    elif series.fallback_countdown:
        _count_down_to_fallback(arrays, series, time)
    if not series.fallback_countdown:
        return False
    if not is_matched:
        record_time(arrays, series, time)
    for horizon in range(1, arrays.horizon + 1):
        index = find_forecast(arrays, series, target_time, horizon)
        if index or not is_matched:
            _score_horizon(arrays, series, record_index, index, horizon, time, value, has_forecast)
    return True


@allocation_free_kernel
def _suspend_built_in(arrays: PlannerArrays, series: PlannerSeries) -> None:
    if series.block[BUILT_IN] and not series.fallback_countdown:
        for horizon in range(1, arrays.horizon + 1):
            clear_pending(get_queues(arrays, series, BUILT_IN, horizon).queue, arrays.links)
    series.fallback_countdown = FALLBACK_VALUE_COUNT


@allocation_free_kernel
def _expire_forecasts(arrays: PlannerArrays, series: PlannerSeries, queue: Queue) -> None:
    """Drop the forecasts of `queue` that are past the lateness limit, and make room for one."""
    links, horizon, clock = arrays.links, arrays.horizon, series.clock
    block_count = len(arrays.calibrator_queues) // horizon - arrays.counters[0].free_block_count
    # Derived: a block has h predictions or deferred values at each horizon h, and recent times.
    links_per_block = horizon * (horizon + 1) // 2 + RECENT_TIMES_PER_HORIZON * horizon
    max_size = MAX_PENDING
    if not links[0].later and links[0].time > SHARED_PENDING_COUNT + block_count * links_per_block:
        max_size = max(min(max(MIN_PENDING, 2 * series.lookahead_steps), MAX_PENDING), queue.size)
    max_age_ns = get_lateness_limit(get_sampling_interval(clock.cadence))
    while queue.size:
        is_expired = clock.count > 0 and clock.last_time_ns - links[queue.first].time > max_age_ns
        if not is_expired and queue.size < max_size:
            return
        remove_pending(queue, links, queue.first)
        arrays.counters[0].expired_forecast_count += 1


@allocation_free_kernel
def _count_down_to_fallback(arrays: PlannerArrays, series: PlannerSeries, time: int) -> None:
    """Update `series.fallback_countdown` for a value at `time` that matched no forecast."""
    next_time = END_OF_TIME
    for horizon in range(1, arrays.horizon + 1):
        queue = get_queues(arrays, series, SUPPLIED, horizon).queue
        index = get_following(queue, arrays.links, find_latest_pending(queue, arrays.links, time))
        if index:
            next_time = min(next_time, arrays.links[index].time)
    if next_time == END_OF_TIME:
        series.fallback_countdown -= 1
    elif (next_time - time) // MAX_HORIZON <= get_sampling_interval(series.clock.cadence):
        series.fallback_countdown = FALLBACK_VALUE_COUNT
    elif next_time - time > MAX_TIME_JUMP_NS and not series.has_matched:
        series.fallback_countdown = 0
    else:
        series.fallback_countdown -= 1


@allocation_free_kernel
def _score_horizon(
    arrays: PlannerArrays,
    series: PlannerSeries,
    record_index: int,
    prediction_index: int,
    horizon: int,
    time: int,
    value: float,
    has_forecast: bool,
) -> None:
    """Append the operation that scores `value` at one horizon, and learn it now or later.

    Learning is deferred if the forecast was issued late, as in a backtest, or, without a forecast,
    if earlier values are still deferred. Otherwise those values are learned first. Also updates
    the calibrator's `scored_time` and the series' `lookahead_steps`.

    Parameters
    ----------
    prediction_index : int
        The pending prediction that `value` answers, or 0 if there is none.
    has_forecast : bool
        Whether the same record holds a forecast. If so, and `time` is before the series' clock,
        the operation's `steps_behind` is set.
    """
    calibrator_index = get_calibrator_index(arrays, series, SUPPLIED, horizon)
    queues, clock_time = arrays.calibrator_queues[calibrator_index], series.clock.last_time_ns
    if not (queues.has_scored and time <= queues.scored_time <= clock_time):
        queues.scored_time = time
        queues.has_scored = True
    is_deferred = queues.deferred.size > 0
    if prediction_index:
        is_deferred = is_issued_late(series, arrays.links[prediction_index], horizon)
        lookahead_ns = arrays.links[queues.queue.last].time - time
        if series.clock.cadence.sampling_interval_ns:
            step_count = min(lookahead_ns // series.clock.cadence.sampling_interval_ns, MAX_PENDING)
            series.lookahead_steps = max(series.lookahead_steps, step_count)
    if is_deferred:
        operation = defer_value(
            arrays, record_index, calibrator_index, prediction_index, horizon, time, value
        )
    else:
        learn_deferred(arrays, record_index, calibrator_index, horizon, END_OF_TIME)
        operation = append_update(
            arrays, record_index, calibrator_index, prediction_index, horizon, time, value
        )
    if prediction_index and has_forecast and time < clock_time:
        operation.steps_behind = count_steps_behind_clock(series, arrays.links, time)
