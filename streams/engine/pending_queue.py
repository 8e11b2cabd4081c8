"""Queues sorted by time, as doubly linked lists that share one array of links.

Link 0 is never allocated and means "none". Its own row holds the head of the free list (`later`)
and the highest index that was ever allocated (`time`). The planner's link indices double as
prediction indices.
"""

from typing import Any

from numpy.typing import NDArray

from ...conformal.jit import kernel
from ...conformal.typed_records import Int32, Struct, StructArray


class Queue(Struct):
    """The ends of a linked list, as link indices, and its length."""

    first: Int32
    last: Int32
    size: Int32


class ListLink(Struct):
    """The fields that these kernels need. A subclass adds the payload."""

    time: int
    earlier: Int32
    later: Int32


def count_links(links: NDArray[Any]) -> int:
    """Return how many rows of `links` are in use or on the free list, including row 0."""
    return int(links["time"][0]) + 1 if len(links) else 1


@kernel
def find_pending(queue: Queue, links: StructArray[ListLink], time: int) -> int:
    """Return the index of a link of `queue` at exactly `time`, or 0."""
    if queue.size == 0 or time < links[queue.first].time:
        return 0
    if time == links[queue.first].time:
        return queue.first
    index = find_latest_pending(queue, links, time)
    return index if links[index].time == time else 0


@kernel
def find_latest_pending(queue: Queue, links: StructArray[ListLink], time: int) -> int:
    """Return the index of the last link at or before `time`, or 0. It searches from the end."""
    index = queue.last
    while index and links[index].time > time:
        index = links[index].earlier
    return index


@kernel
def get_following(queue: Queue, links: StructArray[ListLink], index: int) -> int:
    """Return the link after `index`, or the first one if `index` is 0. Returns 0 at the end."""
    return links[index].later if index else queue.first


@kernel
def insert_pending(queue: Queue, links: StructArray[ListLink], time: int) -> int:
    """Allocate a link at `time`, insert it after any with the same time, and return its index."""
    index = allocate_link(links)
    earlier = find_latest_pending(queue, links, time)
    later = get_following(queue, links, earlier)
    links[index].time = time
    _join_links(queue, links, earlier, index)
    _join_links(queue, links, index, later)
    queue.size += 1
    return index


@kernel
def allocate_link(links: StructArray[ListLink]) -> int:
    """Return the index of a link that is in no queue. `links` must have a spare row."""
    index = links[0].later
    if index:
        links[0].later = links[index].later
        return index
    links[0].time += 1
    return links[0].time


@kernel
def append_pending(queue: Queue, links: StructArray[ListLink], index: int) -> None:
    """Put the allocated link `index` last, in a queue that is ordered by insertion."""
    _join_links(queue, links, queue.last, index)
    _join_links(queue, links, index, 0)
    queue.size += 1


@kernel
def unlink_pending(queue: Queue, links: StructArray[ListLink], index: int) -> None:
    """Take link `index` out of `queue`, and keep it allocated."""
    _join_links(queue, links, links[index].earlier, links[index].later)
    queue.size -= 1


@kernel
def remove_pending(queue: Queue, links: StructArray[ListLink], index: int) -> None:
    """Take link `index` out of `queue`, and free it."""
    unlink_pending(queue, links, index)
    links[index].later = links[0].later
    links[0].later = index


@kernel
def clear_pending(queue: Queue, links: StructArray[ListLink]) -> None:
    """Free every link of `queue`."""
    while queue.size:
        remove_pending(queue, links, queue.first)


@kernel
def _join_links(queue: Queue, links: StructArray[ListLink], earlier: int, later: int) -> None:
    if earlier:
        links[earlier].later = later
    else:
        queue.first = later
    if later:
        links[later].earlier = earlier
    else:
        queue.last = earlier
