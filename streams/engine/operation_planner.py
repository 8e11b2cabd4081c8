"""Turns records into the operations that a method runs: which intervals to issue and to score."""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import OPERATION_DTYPE
from ...conformal.jit import Array, kernel
from ...conformal.rows import Rows, StateComponent, Stateful
from ...conformal.typed_records import StructArray
from ..schema.records import Records
from .event_time import MAX_RUN_LENGTH
from .pending_queue import clear_pending, count_links
from .planner_state import (
    BACKLOG_READING_DTYPE,
    CALIBRATOR_QUEUES_DTYPE,
    LINK_DTYPE,
    PLANNER_COUNTERS_DTYPE,
    PLANNER_SERIES_DTYPE,
    CalibratorQueues,
    Link,
    PlannerArrays,
    PlannerInput,
    PlannerSeries,
)
from .reading_history import HISTORY_DTYPE, NODE_DTYPE, History, NodePool
from .record_planning import NODES_PER_RECORD, plan_records
from .supplied_forecasts import count_deferred

_BACKLOG_CAPACITY = MAX_RUN_LENGTH + 1024


class BatchPlan(NamedTuple):
    """What planning made of a batch. Record indices refer to the records in `order`."""

    operations: NDArray[Any]
    time: NDArray[np.int64]
    """Per record, with missing times filled in."""
    cadence: NDArray[np.int64]
    """Per record: its sampling interval if it goes to the built-in forecaster, else 0."""
    target_time: NDArray[np.int64]
    """Per record with a value: the time of the supplied forecast that it answers, or its own."""
    late_mask: NDArray[np.bool_]
    backlog: NDArray[Any]
    """The `BacklogReading`s for `BacklogScorer`."""
    order: NDArray[np.int32] | None
    """The input's records in the order of planning, without those now held. None if unchanged."""
    prediction_capacity: int
    """Every prediction index in use is below this."""
    expired_forecast_count: int


class OperationPlanner(Stateful):
    """Keeps each series' clock, history of readings and pending predictions.

    Parameters
    ----------
    horizon : int
        The number of steps ahead for which intervals are issued.
    """

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        self.series = Rows(PLANNER_SERIES_DTYPE)
        self.histories = Rows(HISTORY_DTYPE)
        self.nodes = Rows(NODE_DTYPE)
        self.used_node_count = Rows(np.int64)
        self.calibrator_queues = Rows(CALIBRATOR_QUEUES_DTYPE)
        self.links = Rows(LINK_DTYPE)
        self.free_blocks = Rows(np.int32)
        self.cached_run_ids = Rows(np.int64)
        """Not stored: a run that is not cached is rebuilt from its nodes, with the same result."""

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "series": self.series,
            "histories": self.histories,
            "nodes": self.nodes,
            "used_node_count": self.used_node_count,
            "calibrator_queues": self.calibrator_queues,
            "links": self.links,
            "free_blocks": self.free_blocks,
        }

    def plan_operations(
        self,
        records: Records,
        slots: NDArray[np.int32],
        status_codes: NDArray[np.uint8],
        pooled_mask: NDArray[np.bool_],
        held_count: int = 0,
        is_flush: bool = False,
    ) -> BatchPlan:
        """Plan a batch.

        Parameters
        ----------
        records, slots
            The batch, and each record's series.
        status_codes : array of uint8
            Only `ACCEPTED` records are planned. Modified in place for those that are rejected.
        pooled_mask : array of bool
            Marks the records from which on a series' scores reach other series' intervals.
        held_count, is_flush
            As for `plan_records`.
        """
        record_count = len(slots)
        block_count = len(self.calibrator_queues.array) // self.horizon
        arrays = self._reserve_arrays(slots, block_count)
        batch = PlannerInput(
            slots,
            records.arrival,
            records.value,
            records.forecast,
            records.horizon,
            pooled_mask,
            records.time.copy(),
            status_codes,
            np.zeros(record_count, np.int64),
            np.zeros(record_count, np.int64),
            np.zeros(record_count, np.bool_),
            np.zeros(record_count, np.int32),
            np.zeros(record_count, np.int32),
        )
        counters: Any = arrays.counters[0]
        backlog_buffer: Any = arrays.backlog
        operations: Any = arrays.operations
        backlogs, start = [], 0
        while (start := plan_records(arrays, batch, start, held_count, is_flush)) < record_count:
            backlogs.append(backlog_buffer[: counters["backlog_count"]].copy())
            counters["backlog_count"] = 0
            arrays = arrays._replace(node_pool=self._reserve_nodes(record_count))
        backlog = backlog_buffer[: counters["backlog_count"]]

        # Give back what was reserved and not used. New blocks are at the bottom of the stack.
        free_block_count = int(counters["free_block_count"])
        self.free_blocks.load(arrays.free_blocks[record_count:free_block_count].copy())
        block_count += max(record_count - free_block_count, 0)
        self.calibrator_queues.shrink_to(block_count * self.horizon)
        self.links.shrink_to(count_links(self.links.array))
        self.nodes.shrink_to(count_links(self.nodes.array))
        plan = BatchPlan(
            operations[: counters["operation_count"]],
            batch.times,
            batch.cadences,
            batch.target_times,
            batch.late_mask,
            np.concatenate((*backlogs, backlog)) if backlogs else backlog,
            None,
            len(self.links.array),
            int(counters["expired_forecast_count"]),
        )
        if not counters["is_reordered"]:
            return plan
        for name in ("first_held", "held_count"):
            self.series.array["reordering"][name][slots[slots >= 0]] = 0
        return _apply_order(plan, batch.order[: counters["planned_count"]])

    def release_series(self, slots: NDArray[np.integer]) -> NDArray[np.int64]:
        """Free all that the series in `slots` hold, and return their calibrator indices."""
        slots = slots[slots < len(self.series.array)].astype(np.int64)
        blocks = self.series.array["block"][slots].ravel()
        blocks = blocks[blocks > 0] - 1
        calibrator_indices = (blocks[:, None] * self.horizon + np.arange(self.horizon)).ravel()
        _free_links(
            self.series.array,
            slots,
            self.calibrator_queues.array,
            calibrator_indices,
            self.links.array,
        )
        _free_nodes(self.histories.array, slots, self._reserve_nodes(0))
        self.nodes.shrink_to(count_links(self.nodes.array))
        self.free_blocks.load(np.concatenate((self.free_blocks.array, blocks)))
        self.calibrator_queues.clear(calibrator_indices)
        for rows in (self.series, self.histories, self.cached_run_ids):
            rows.clear(slots)
        return calibrator_indices

    def _reserve_arrays(self, slots: NDArray[np.int32], block_count: int) -> PlannerArrays:
        """Grow the state to hold the most that a batch with these `slots` can add."""
        record_count, horizon = len(slots), self.horizon
        slot_count = int(slots.max(initial=-1)) + 1
        series = self.series.reach(slot_count)
        new_blocks = np.arange(block_count + record_count - 1, block_count - 1, -1, dtype=np.int32)
        free_blocks = np.concatenate((new_blocks, self.free_blocks.array))
        deferred_count = _count_learnable(series, self.calibrator_queues.array, slots, horizon)
        counters = np.zeros(1, PLANNER_COUNTERS_DTYPE)
        counters["free_block_count"] = len(free_blocks)
        return PlannerArrays(
            series,
            self.histories.reach(slot_count),
            self._reserve_nodes(record_count),
            self.cached_run_ids.reach(slot_count),
            self.calibrator_queues.reach((block_count + record_count) * horizon),
            self.links.reach(count_links(self.links.array) + record_count * (horizon + 2)),
            free_blocks,
            np.zeros(record_count * (2 * horizon + 1) + deferred_count, OPERATION_DTYPE),
            np.empty(_BACKLOG_CAPACITY, BACKLOG_READING_DTYPE),
            counters,
            horizon,
        )

    def _reserve_nodes(self, record_count: int) -> NodePool:
        node_count = count_links(self.nodes.array) + 2 * NODES_PER_RECORD + record_count
        return NodePool(self.nodes.reach(node_count), self.used_node_count.reach(1))


def _apply_order(plan: BatchPlan, order: NDArray[np.int32]) -> BatchPlan:
    """Renumber the records of `plan` by their positions in `order`."""
    positions = np.full(len(plan.time) + 1, -1, np.int32)  # The last element maps -1 to itself.
    positions[order] = np.arange(len(order))
    for rows in (plan.operations, plan.backlog):
        rows["record_index"] = positions[rows["record_index"]]
    return plan._replace(
        time=plan.time[order],
        cadence=plan.cadence[order],
        target_time=plan.target_time[order],
        late_mask=plan.late_mask[order],
        order=order,
    )


@kernel
def _count_learnable(
    series: StructArray[PlannerSeries],
    calibrator_queues: StructArray[CalibratorQueues],
    slots: Array,
    horizon: int,
) -> int:
    """Bound the number of values, deferred in earlier batches, that this batch can learn."""
    if horizon == 1:
        return len(slots)
    deferred_count = 0
    for slot in np.unique(slots):
        if slot >= 0:
            deferred_count += count_deferred(calibrator_queues, series[slot], horizon)
    return deferred_count


@kernel
def _free_links(
    series: StructArray[PlannerSeries],
    slots: Array,
    calibrator_queues: StructArray[CalibratorQueues],
    calibrator_indices: Array,
    links: StructArray[Link],
) -> None:
    for slot in slots:
        clear_pending(series[slot].recent_times, links)
    for calibrator_index in calibrator_indices:
        clear_pending(calibrator_queues[calibrator_index].queue, links)
        clear_pending(calibrator_queues[calibrator_index].deferred, links)


@kernel
def _free_nodes(histories: StructArray[History], slots: Array, pool: NodePool) -> None:
    for slot in slots:
        for queue in (histories[slot].nodes, histories[slot].abandoned):
            pool.used_count[0] -= queue.size
            clear_pending(queue, pool.nodes)
