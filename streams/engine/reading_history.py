"""The readings that a series remembers, to tell a late reading from a redelivered one.

Each in-order reading goes into a ring buffer. At a gap, or when a reading arrives behind the
clock, the buffer's contents are *retained*: copied to a linked list that is sorted by time. So a
regular series costs one write per reading, and each gap keeps the readings that led up to it.

The invariant: a node `is_complete` if the series has had no reading between the previous node and
this one. A reading that falls in such a stretch is certainly new. Evicting a node only ever turns
complete stretches into incomplete ones, so no reading is taken for new twice.
"""

from typing import Annotated, NamedTuple

import numpy as np

from ...conformal.jit import Array, allocation_free_kernel
from ...conformal.numerics.time_bins import DAY_NS
from ...conformal.typed_records import Int32, Struct, StructArray, create_dtype
from .pending_queue import (
    ListLink,
    Queue,
    find_latest_pending,
    get_following,
    insert_pending,
    remove_pending,
)

RECENT_CAPACITY = 96
"""Readings before a gap that a late reading's band rests on. Tuned on the sharpness data sets."""
LATENESS_LIMIT_NS, LATENESS_LIMIT_STEPS = 14 * DAY_NS, 1000
"""A gap is remembered for the longer of these two spans of the series' own time."""
MIN_RETAINED_COUNT = 2 * RECENT_CAPACITY + 8
"""Nodes that a series may always keep. Derived: the readings on both sides of one gap."""
MAX_RETAINED_COUNT = 20_000
SHARED_NODE_COUNT = 500_000
"""While all series together keep fewer nodes than this, each may keep `MAX_RETAINED_COUNT`."""
MAX_ABANDONED_COUNT = 256


class RecentReading(Struct):
    """An in-order reading in the ring buffer."""

    time: int
    value: float
    forecast: float  # the user's one-step forecast in the same record, or NaN


class History(Struct):
    """The remembered readings of one series."""

    count: int  # readings written to `recent`
    retained_count: int  # `count` when `recent` was last retained
    is_tail_incomplete: bool  # readings are missing between the last node and `recent`
    nodes: Queue
    abandoned: Queue  # nodes that were ahead of the clock when it was set back
    forgotten_until_ns: int  # that clock, if some readings before it are no longer known; or 0
    eviction_cursor: Int32  # nodes up to this one all border a gap; 0 before the first
    run_end: Int32  # the last node of the current run of consecutive late readings, or 0
    run_length: Int32  # its nodes, including the earlier ones that its bands rest on
    run_start_ns: int
    run_id: int
    recent: Annotated[Array, RecentReading, RECENT_CAPACITY]


class Node(ListLink):
    """A retained reading."""

    value: float
    forecast: float
    is_complete: bool


class NodePool(NamedTuple):
    """The nodes of all series."""

    nodes: StructArray[Node]
    used_count: Array  # one element


HISTORY_DTYPE = create_dtype(History)
NODE_DTYPE = create_dtype(Node)


@allocation_free_kernel
def is_gap(spacing_ns: int, sampling_interval_ns: int) -> bool:
    """Return whether two readings that are `spacing_ns` apart leave out at least one step."""
    return spacing_ns - sampling_interval_ns > sampling_interval_ns // 2


@allocation_free_kernel
def get_lateness_limit(sampling_interval_ns: int) -> float:
    """Return the lateness limit in nanoseconds, as a float because it can exceed 64 bits."""
    return max(LATENESS_LIMIT_NS, LATENESS_LIMIT_STEPS * float(sampling_interval_ns))


@allocation_free_kernel
def append_recent(history: History, time: int, value: float, forecast: float) -> None:
    """Write an in-order reading to the ring buffer. `forecast` is NaN if it came without one."""
    entry = history.recent[history.count % RECENT_CAPACITY]
    entry.time, entry.value, entry.forecast = time, value, forecast
    history.count += 1


@allocation_free_kernel
def retain_recent(history: History, pool: NodePool) -> None:
    """Append the ring buffer's new entries to the list."""
    start = max(history.retained_count, history.count - RECENT_CAPACITY)
    history.is_tail_incomplete |= start > history.retained_count
    for position in range(start, history.count):
        entry = history.recent[position % RECENT_CAPACITY]
        index = insert_node(history, pool, entry.time, entry.value, entry.forecast)
        pool.nodes[index].is_complete = not history.is_tail_incomplete
        history.is_tail_incomplete = False
    history.retained_count = history.count


@allocation_free_kernel
def insert_node(history: History, pool: NodePool, time: int, value: float, forecast: float) -> int:
    """Insert a reading into a complete stretch, after any with the same time; return its index."""
    nodes = pool.nodes
    index = insert_pending(history.nodes, nodes, time)
    node = nodes[index]
    node.value, node.forecast, node.is_complete = value, forecast, True
    pool.used_count[0] += 1
    if history.eviction_cursor and nodes[history.eviction_cursor].time >= time:
        history.eviction_cursor = nodes[node.earlier].earlier if node.earlier else 0
    return index


@allocation_free_kernel
def end_run(history: History) -> None:
    """Make the next late reading start a new run."""
    history.run_end = history.run_length = 0


@allocation_free_kernel
def contains_reading(queue: Queue, nodes: StructArray[Node], time: int, value: float) -> bool:
    """Return whether `queue` has a node with exactly this `time` and `value`."""
    if not (queue.size and nodes[queue.first].time <= time <= nodes[queue.last].time):
        return False
    index = find_latest_pending(queue, nodes, time)
    while index and nodes[index].time == time:
        if nodes[index].value == value:
            return True
        index = nodes[index].earlier
    return False


@allocation_free_kernel
def is_complete_at(history: History, nodes: StructArray[Node], time: int) -> bool:
    """Return whether every reading that the series has had at `time` is a node.

    Call `retain_recent` first.
    """
    index = find_latest_pending(history.nodes, nodes, time)
    following = get_following(history.nodes, nodes, index)
    is_complete = nodes[following].is_complete if following else not history.is_tail_incomplete
    while index and nodes[index].time == time:
        is_complete &= nodes[index].is_complete
        index = nodes[index].earlier
    return is_complete


@allocation_free_kernel
def abandon_later_nodes(history: History, pool: NodePool, time: int) -> None:
    """Move the nodes from `time` on to `history.abandoned`, because the clock is set back."""
    nodes = pool.nodes
    history.is_tail_incomplete = not is_complete_at(history, nodes, time)
    history.eviction_cursor = 0
    end_run(history)
    clock_time = nodes[history.nodes.last].time
    is_forgotten = history.is_tail_incomplete
    while history.nodes.size and nodes[history.nodes.last].time >= time:
        node = nodes[history.nodes.last]
        node_time, node_value = node.time, node.value
        is_forgotten |= not node.is_complete
        remove_pending(history.nodes, nodes, history.nodes.last)
        nodes[insert_pending(history.abandoned, nodes, node_time)].value = node_value
        if history.abandoned.size > MAX_ABANDONED_COUNT:
            remove_pending(history.abandoned, nodes, history.abandoned.first)
            pool.used_count[0] -= 1
            is_forgotten = True
    if is_forgotten:
        history.forgotten_until_ns = clock_time


@allocation_free_kernel
def estimate_growth_exponent(nodes: StructArray[Node], index: int, step_count: float) -> float:
    """Estimate the power of the lead time by which errors grow, up to `step_count` steps.

    The ratio of root-mean-square changes is measured on the nodes before `index`, at a lag of at
    most half of `RECENT_CAPACITY`, and gives an exponent between 0 (noise around a level) and 1
    (a trend). With too few nodes it is 0.5, as for a random walk.
    """
    lag = int(min(round(step_count), RECENT_CAPACITY // 2))
    current = lagged = nodes[index].earlier
    for _ in range(lag):
        lagged = nodes[lagged].earlier if lagged else lagged
    step_square_sum = lag_square_sum = 0.0
    for _ in range(RECENT_CAPACITY - lag):
        if not lagged or np.isnan(nodes[lagged].value):
            break
        step_square_sum += (nodes[current].value - nodes[nodes[current].earlier].value) ** 2
        lag_square_sum += (nodes[current].value - nodes[lagged].value) ** 2
        current, lagged = nodes[current].earlier, nodes[lagged].earlier
    exponent = 0.5
    if lag > 1 and step_square_sum > 0 and lag_square_sum > 0:
        exponent = np.log(lag_square_sum / step_square_sum) / (2 * np.log(lag))
    return min(max(exponent, 0.0), 1.0)


@allocation_free_kernel
def evict_nodes(history: History, pool: NodePool, sampling_interval_ns: int) -> None:
    """Remove nodes that are past the lateness limit, and then any that exceed the limits on count.

    Nodes that border a gap go last, so a series that is short of space loses the readings that a
    late reading's band would rest on before it loses the ability to accept that reading.
    """
    queue, nodes = history.nodes, pool.nodes
    while queue.size > MIN_RETAINED_COUNT + history.run_length:
        age_ns = nodes[queue.last].time - nodes[nodes[queue.first].later].time
        if age_ns > get_lateness_limit(sampling_interval_ns):
            index = queue.first
        elif queue.size > MAX_RETAINED_COUNT or pool.used_count[0] > SHARED_NODE_COUNT:
            index = _find_evictable_node(history, nodes, sampling_interval_ns)
        else:
            return
        node = nodes[index]
        nodes[node.later].is_complete = False
        if history.run_end and history.run_start_ns <= node.time <= nodes[history.run_end].time:
            end_run(history)
        if index == history.eviction_cursor:
            history.eviction_cursor = node.earlier
        remove_pending(queue, nodes, index)
        pool.used_count[0] -= 1


@allocation_free_kernel
def _find_evictable_node(
    history: History, nodes: StructArray[Node], sampling_interval_ns: int
) -> int:
    """Return the oldest node that borders no gap, or else the oldest. Never the newest."""
    index = get_following(history.nodes, nodes, history.eviction_cursor)
    while index and index != history.nodes.last:
        if not (
            _follows_gap(nodes, index, sampling_interval_ns)
            or _follows_gap(nodes, nodes[index].later, sampling_interval_ns)
        ):
            return index
        history.eviction_cursor, index = index, nodes[index].later
    return history.nodes.first


@allocation_free_kernel
def _follows_gap(nodes: StructArray[Node], index: int, sampling_interval_ns: int) -> bool:
    node = nodes[index]
    if not (node.is_complete and node.earlier):
        return False
    return is_gap(node.time - nodes[node.earlier].time, sampling_interval_ns)
