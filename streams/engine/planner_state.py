"""The planner's record layouts, and the kernels that allocate calibrators and append operations.

A series has a block of `horizon` calibrators for the built-in forecaster and another for the
user's own forecasts. Each is allocated when first needed, so the errors of the two never mix.
"""

from typing import Annotated, NamedTuple

from ...conformal.intervals.base import Operation
from ...conformal.jit import Array, allocation_free_kernel
from ...conformal.typed_records import Int8, Int16, Int32, Struct, StructArray, create_dtype
from .pending_queue import ListLink, Queue, remove_pending
from .reading_history import History, NodePool
from .series_clock import SeriesClock

BUILT_IN, SUPPLIED = 0, 1
"""The sources of forecasts, as indices into `PlannerSeries.block`."""


class Link(ListLink):
    """A pending prediction, a deferred value or a recent time."""

    value_count: int  # the series' `clock.count` when a supplied forecast arrived
    value: float  # in a queue of deferred values
    has_interval: bool  # in that queue: an interval was issued for the value


class Arrivals(Struct):
    """How a series' readings have been arriving. All times are in nanoseconds."""

    last_arrival: int  # of the latest in-order reading
    arrival_interval: int  # a decaying maximum of the time between those arrivals
    min_interval: int  # the least sampling interval within the lateness limit, or 0
    min_interval_time: int  # the clock when the sampling interval was last about that
    count_at_gap: int  # `clock.count` just before the latest gap
    behind_count: int  # consecutive readings that were behind the clock, in increasing time
    behind_time: int  # the time of the last of those
    behind_start_time: int  # the time of the first
    behind_start_arrival: int


class Reordering(Struct):
    """The state of a series' reorder buffer."""

    depth: Int16  # the most steps by which a reading has been displaced; 0 holds nothing
    unfilled_count: Int16  # consecutive gaps that were waited for in vain
    held_count: Int16  # this and the next are zero between batches
    first_held: Int32  # 1 + the index of the earliest held record, or 0
    idle_ns: int  # since its latest reading, as of the last tick; -1 if there was one since


class PlannerSeries(Struct):
    """The planner's state for one series."""

    clock: SeriesClock
    block: Annotated[Array, "i4", 2]  # by source: 1 + the index of its block, or 0
    fallback_countdown: Int32  # above zero while the user's forecasts are in use
    recent_times: Queue  # the latest distinct times of supplied forecasts and their values
    has_matched: bool  # a value has been scored against a supplied forecast
    is_pooled: bool  # its scores reach the intervals of other series
    exact_match_count: Int16  # consecutive values that had exactly their forecast's time
    lookahead_steps: Int32  # the furthest that forecasts reached beyond a value that matched one
    arrivals: Arrivals
    reordering: Reordering


class Pairing(Struct):
    """The alignment of forecasts and values that have no time; see `forecast_pairing`."""

    expected_backlog: Int32  # forecasts that wait when the next one follows a value
    stable_count: Int16  # consecutive checks that found `expected_backlog`
    deviation_count: Int16  # consecutive checks above it, or negative for those below it
    timeout: Int16  # deviating checks that are tolerated before a correction
    correction_age: Int16  # checks since the last correction
    correction_sign: Int8
    follows_value: bool
    is_value_unpaired: bool  # the forecast for the next value was lost


class CalibratorQueues(Struct):
    """The planner's state for one calibrator."""

    queue: Queue  # predictions that wait for their values
    deferred: Queue  # values that were scored and are not yet learned, oldest first
    scored_time: int  # of the latest value, if `has_scored`; for supplied forecasts only
    has_scored: bool
    pairing: Pairing


class PlannerCounters(Struct):
    """Positions and totals within one batch."""

    operation_count: int
    free_block_count: int
    planned_count: int  # entries of `PlannerInput.order`
    backlog_count: int  # entries of `PlannerArrays.backlog`
    expired_forecast_count: int
    is_reordered: bool


class BacklogReading(Struct):
    """A late reading, or an earlier one that the band of a late reading rests on."""

    slot: Int32
    record_index: Int32  # -1 for an earlier one
    run_id: int
    time: int
    value: float
    forecast: float
    step_count: float  # since the reading before it; 1 unless its band is to be widened
    growth_exponent: float  # errors grow as this power of the lead time


LINK_DTYPE = create_dtype(Link)
PLANNER_SERIES_DTYPE = create_dtype(PlannerSeries)
CALIBRATOR_QUEUES_DTYPE = create_dtype(CalibratorQueues)
PLANNER_COUNTERS_DTYPE = create_dtype(PlannerCounters)
BACKLOG_READING_DTYPE = create_dtype(BacklogReading)


class PlannerArrays(NamedTuple):
    """The state and outputs that planning one batch reads and writes."""

    series: StructArray[PlannerSeries]
    histories: StructArray[History]
    node_pool: NodePool
    cached_run_ids: Array  # by slot: the run that `BacklogScorer` can continue, or 0
    calibrator_queues: StructArray[CalibratorQueues]
    links: StructArray[Link]
    free_blocks: Array  # a stack of `counters.free_block_count` block indices
    operations: StructArray[Operation]
    backlog: StructArray[BacklogReading]
    counters: StructArray[PlannerCounters]  # one element
    horizon: int


class PlannerInput(NamedTuple):
    """One batch, with an element per record. Planning writes to `times` and those after it."""

    slots: Array
    arrivals: Array
    values: Array
    forecasts: Array
    horizons: Array
    pooled_mask: Array
    times: Array
    status_codes: Array
    target_times: Array  # of the forecasts that a value was matched to
    cadences: Array  # the sampling interval, for a record that goes to the built-in forecaster
    late_mask: Array
    next_held: Array  # 1 + the index of the series' next held record, or 0
    order: Array  # the indices of the records that are not held, as they were planned


@allocation_free_kernel
def append_operation(
    arrays: PlannerArrays,
    record_index: int,
    calibrator_index: int,
    prediction_index: int,
    horizon: int,
    time: int,
) -> Operation:
    """Append an operation with these fields and no flags set to `arrays`, and return it."""
    operation = arrays.operations[arrays.counters[0].operation_count]
    arrays.counters[0].operation_count += 1
    operation.record_index = record_index
    operation.calibrator_index = calibrator_index
    operation.prediction_index = prediction_index
    operation.horizon = horizon
    operation.time = time
    return operation


@allocation_free_kernel
def append_update(
    arrays: PlannerArrays,
    record_index: int,
    calibrator_index: int,
    prediction_index: int,
    horizon: int,
    time: int,
    value: float,
) -> Operation:
    """Append an operation that scores and learns `value`, and return it.

    `prediction_index` is the pending prediction for the value, which is freed, or 0 for none.
    """
    if prediction_index:
        queue = arrays.calibrator_queues[calibrator_index].queue
        remove_pending(queue, arrays.links, prediction_index)
    operation = append_operation(
        arrays, record_index, calibrator_index, prediction_index or -1, horizon, time
    )
    operation.should_update = True
    operation.value = value
    return operation


@allocation_free_kernel
def get_calibrator_index(
    arrays: PlannerArrays, series: PlannerSeries, source: int, horizon: int
) -> int:
    """Return the calibrator of `series` for `source` and `horizon`, allocating it if needed."""
    if not series.block[source]:
        arrays.counters[0].free_block_count -= 1
        series.block[source] = arrays.free_blocks[arrays.counters[0].free_block_count] + 1
    return (series.block[source] - 1) * arrays.horizon + horizon - 1


@allocation_free_kernel
def get_queues(
    arrays: PlannerArrays, series: PlannerSeries, source: int, horizon: int
) -> CalibratorQueues:
    """Return the queues of the calibrator that `get_calibrator_index` gives."""
    return arrays.calibrator_queues[get_calibrator_index(arrays, series, source, horizon)]
