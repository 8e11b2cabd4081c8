"""Turns fetched messages into batches, so that each record reaches the owner of its series.

A series has one owning partition, for as long as it has state. Input partition `s` is read by
partition `s % N`, where N is the partition count of the state topics. A keyed message that is
already on its owner's partition goes straight to the engine. Any other is written to the owner's
partition of `forwarded`, in the transaction that consumes it.

A series whose messages are forwarded must not be overtaken by those that need no forwarding. So
unkeyed messages, and those of *scattered* series (recently seen on a partition other than their
owner's), take the same path, even if that leads back to the same partition.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from aiokafka import TopicPartition
from aiokafka.partitioner import murmur2
from numpy.typing import NDArray

from ...runtime.transport import Batch
from ...schema.messages import Message
from ...schema.records import Records
from ...schema.results import Rejection
from .forwarding import MAX_BUFFER_BYTES, decode_released_messages
from .partition import KafkaPartition
from .routed_tail import create_forwarded_entry, create_released_entry
from .shared_state import SharedState
from .watermarks import WatermarkTracker

SCATTER_EXPIRY_S = 300
"""A series stops being scattered one to two such periods after its last misplaced message."""
MAX_SCATTERED_SERIES = 1_000_000
"""So many new scattered series end a period early, which bounds their memory."""

MAX_FAIR_FETCH_COUNT = 1024
"""A fetch of at most so many messages reads from every partition, as all do while forwarding.
Then a burst that is spread over partitions is noticed before one of them has run ahead."""
FORWARDING_FETCH_COUNT = 2000
"""Per input partition that mostly forwards. The engines' batch size does not limit those."""
MAX_SURPLUS_CLAIMS = 20_000
"""Per partition. Claims on fewer series with no state are withdrawn at a later checkpoint."""


class _DecodedInput(NamedTuple):
    """One cycle's messages from one input partition."""

    partition: KafkaPartition
    messages: Sequence[Message]
    records: Records
    rejections: list[Rejection]
    is_local: bool
    """Whether all are keyed, and on the partition that is known to own their series."""


def hash_to_partition(key: bytes, partition_count: int) -> int:
    """Return the partition that Kafka's Java producer would choose for `key`."""
    return (murmur2(key) & 0x7FFFFFFF) % partition_count


class Router:
    """Routes the input of one worker.

    Parameters
    ----------
    shared : SharedState
        The owners of series.
    watermarks : WatermarkTracker
        Decides when forwarded messages are released.
    sizes : dict of str to int
        The current partition count of each topic.
    """

    def __init__(
        self, shared: SharedState, watermarks: WatermarkTracker, sizes: dict[str, int]
    ) -> None:
        self._shared = shared
        self._watermarks = watermarks
        self._sizes = sizes
        self._scattered_series: set[str] = set()
        self._recently_scattered_series: set[str] = set()
        self._expiry_time_s = time.monotonic() + SCATTER_EXPIRY_S
        self._forwarding_sources: set[int] = set()

    @property
    def is_forwarding(self) -> bool:
        """Whether this worker has recently sent or received misplaced messages."""
        return bool(self._scattered_series or self._forwarding_sources)

    def get_min_fetch_counts(
        self, assigned: Collection[TopicPartition], max_count: int
    ) -> dict[int, int]:
        """Return, by input partition, the messages that a fetch of `max_count` should include."""
        if max_count > MAX_FAIR_FETCH_COUNT and not self.is_forwarding:
            return {}
        share = max(1, max_count // max(len(assigned), 1))
        return {
            index: FORWARDING_FETCH_COUNT if index in self._forwarding_sources else share
            for _, index in assigned
        }

    def find_throttled_sources(self, partitions: Sequence[KafkaPartition]) -> set[TopicPartition]:
        """Return the partitions not to fetch, so that no reorder buffer overflows.

        An input partition that mostly forwards waits for those that are behind it.
        """
        throttled = {
            partition.forwarded_partition
            for partition in partitions
            if partition.reorder_buffer.byte_count > MAX_BUFFER_BYTES
        }
        if any(item.reorder_buffer.byte_count > MAX_BUFFER_BYTES / 2 for item in partitions):
            throttled.update(
                TopicPartition(partition.source, source)
                for partition in partitions
                for source, timestamp_ms in partition.routed_timestamps_ms.items()
                if source in self._forwarding_sources and self._watermarks.is_ahead(timestamp_ms)
            )
        return throttled

    async def route_messages(
        self, fetched: Sequence[tuple[KafkaPartition, Sequence[Message]]]
    ) -> dict[int, list[Batch]]:
        """Queue misplaced messages for forwarding, and return each partition's local batches.

        Parameters
        ----------
        fetched : sequence of tuple
            For each input partition with messages: the partition that reads it, and those.
        """
        is_full = len(self._recently_scattered_series) > MAX_SCATTERED_SERIES
        if is_full or time.monotonic() > self._expiry_time_s:
            self._expiry_time_s = time.monotonic() + SCATTER_EXPIRY_S
            self._scattered_series = self._recently_scattered_series
            self._recently_scattered_series = set()
        inputs = [self._decode_input(partition, messages) for partition, messages in fetched]
        # Repeat, because another worker may withdraw a claim while this one waits for its own.
        while claims := {
            series: owner
            for item in reversed(inputs)
            if not item.is_local
            for series, owner in self._choose_owners(item).items()
        }:
            await self._shared.claim_series(claims)
        # Look up all owners first: any input may reveal that another's series is scattered.
        owners = [None if item.is_local else self._find_owners(item) for item in inputs]
        batches = defaultdict(list)
        for item, item_owners in zip(inputs, owners, strict=True):
            batches[item.partition.partition_id].append(self._create_batch(item, item_owners))
        return batches

    async def release_messages(
        self, partitions: Sequence[KafkaPartition], max_count: int
    ) -> list[Batch]:
        """Return batches of about `max_count` forwarded messages that are due, in all."""
        batches = []
        for partition in sorted(
            partitions, key=lambda item: item.reorder_buffer.get_hold_time_s(), reverse=True
        ):
            buffer = partition.reorder_buffer
            if not buffer.message_count or max_count <= 0:
                continue
            watermark = self._watermarks.get_watermark(
                partition.forwarded_partition, buffer.next_offset
            )
            if not (cursors := buffer.select_cursors(*watermark, max_count)):
                continue
            released = buffer.release_messages(cursors)
            max_count -= len(released.messages)
            decoded = decode_released_messages(released, partition.decode_messages)
            records, partition_id = decoded[0], partition.partition_id
            is_misplaced = np.array([item.partition != partition_id for item in released.messages])
            self._mark_scattered(records, is_misplaced[records.message_index])
            # The claim of a series with no state yet may have been withdrawn meanwhile.
            unowned = set(records.series) - self._shared.owned_series[partition_id]
            await self._shared.claim_series(dict.fromkeys(unowned, partition_id))
            entry = create_released_entry(partition.next_offset, cursors)
            batches.append(
                Batch(partition_id, partition.engine, released.messages, None, decoded, entry)
            )
        return batches

    async def release_surplus_claims(self, partitions: Sequence[KafkaPartition]) -> None:
        """Withdraw claims on series with no state, once a flood of names has made them many."""
        for partition in partitions:
            names = partition.engine.registry.series_names.indices
            allowance = 2 * len(names) + partition.reorder_buffer.message_count + MAX_SURPLUS_CLAIMS
            if len(self._shared.owned_series[partition.partition_id]) > allowance:
                await self._shared.release_series(partition.partition_id, names)

    def _decode_input(
        self, partition: KafkaPartition, messages: Sequence[Message]
    ) -> _DecodedInput:
        records, rejections = partition.decode_messages(messages)
        is_local = messages[0].partition == partition.partition_id and (
            self._sizes["readings"] == 1
            or (
                self._shared.owned_series[partition.partition_id].issuperset(records.series)
                and all(message.key for message in messages)
            )
        )
        return _DecodedInput(partition, messages, records, rejections, is_local)

    def _choose_owners(self, item: _DecodedInput) -> dict[str, int]:
        """Propose an owner for each series that has none. Those of one message stay together.

        A keyed series stays where it arrived. An unkeyed one goes by hash, for an even load.
        """
        records, owners = item.records, {}
        if not (unowned := self._shared.find_unowned_series(records.series)):
            return owners
        first_rows = records.message_index.searchsorted(records.message_index)
        for row, series in enumerate(records.series):
            if series not in unowned or series in owners:
                continue
            owners[series] = item.partition.partition_id
            if not item.messages[records.message_index[row]].key:
                first_series = records.series[first_rows[row]]
                owners[series] = hash_to_partition(first_series.encode(), self._sizes["journal"])
        return owners

    def _find_owners(self, item: _DecodedInput) -> NDArray[np.int64]:
        owners = self._shared.get_owners(item.records.series, item.partition.partition_id)
        self._mark_scattered(item.records, owners != item.messages[0].partition)
        return owners

    def _mark_scattered(self, records: Records, is_misplaced: NDArray[np.bool_]) -> None:
        series = set(compress(records.series, is_misplaced.tolist()))
        self._scattered_series |= series
        self._recently_scattered_series |= series

    def _create_batch(self, item: _DecodedInput, owners: NDArray[np.int64] | None) -> Batch:
        """Forward what cannot be processed here and now, and return a batch of the rest."""
        partition, messages, records, rejections, is_local = item
        partition_id, source = partition.partition_id, messages[0].partition
        batch = Batch(partition_id, partition.engine, messages, None, (records, rejections))
        self._forwarding_sources.discard(source)
        scattered = self._scattered_series
        if is_local and (not scattered or scattered.isdisjoint(records.series)):
            return batch
        if owners is None:
            owners = np.full(len(records.series), partition_id)

        # A message with no record is rejected here, unless its input partition is not replayed.
        is_forwarded = np.full(len(messages), source != partition_id)
        is_unkeyed = np.array([not message.key for message in messages])
        is_scattered = np.fromiter(map(scattered.__contains__, records.series), np.bool_)
        is_forwarded[records.message_index[is_scattered | is_unkeyed[records.message_index]]] = True
        if not is_forwarded.any():
            return batch
        _forward_messages(item, owners, is_forwarded)
        if is_forwarded.mean() > 0.5:
            self._forwarding_sources.add(source)

        if source != partition_id:
            return batch._replace(messages=(), decoded=(Records.create_empty(), []))
        local_records = records.select_rows(np.flatnonzero(~is_forwarded[records.message_index]))
        local_rejections = [entry for entry in rejections if not is_forwarded[entry.message_index]]
        return batch._replace(
            messages=() if is_forwarded.all() else messages,
            decoded=(local_records, local_rejections),
            journal_entry=create_forwarded_entry(messages[0].offset, is_forwarded),
        )


def _forward_messages(
    item: _DecodedInput, owners: NDArray[np.int64], is_forwarded: NDArray[np.bool_]
) -> None:
    """Queue each message that `is_forwarded` once for every owner of its records."""
    message_indices = item.records.message_index
    destinations = np.full(len(item.messages), item.partition.partition_id)
    destinations[message_indices] = owners
    is_split = np.zeros(len(item.messages), np.bool_)
    is_split[message_indices[owners != destinations[message_indices]]] = True
    series_subsets = defaultdict(lambda: defaultdict(list))
    for row in np.flatnonzero(is_split[message_indices]).tolist():
        series_subsets[int(owners[row])][int(message_indices[row])].append(item.records.series[row])
    for owner in sorted({*np.unique(destinations[is_forwarded]).tolist(), *series_subsets}):
        is_selected = is_forwarded & (destinations == owner)
        is_selected[list(series_subsets[owner])] = True
        indices = np.flatnonzero(is_selected)
        subsets = {
            int(indices.searchsorted(index)): series
            for index, series in series_subsets[owner].items()
        }
        messages = [item.messages[index] for index in indices.tolist()]
        item.partition.forward_messages(owner, messages, subsets)
