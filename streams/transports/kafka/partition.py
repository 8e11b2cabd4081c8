"""A partition's state in Kafka. Partition p writes to partition p of the state and output topics.

`journal` holds the commit record. `checkpoints` holds chunks, keyed by buffer and index, and
journal entries, keyed by their index after the checkpoint. Both are compacted, and a key is reused
only once no commit record needs it. The transactional id belongs to the partition, so starting a
producer fences its previous owner.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from itertools import batched
from typing import Any

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition

from ...checkpoint.format import Snapshot, decode_chunks
from ...checkpoint.settings import ProcessingSettings
from ...feeds.decoder import Decoder
from ...runtime.journal import CommitRecord, JournalEntry
from ...runtime.partition import DurabilitySettings, Partition
from ...runtime.recovery import TailDecoder
from ...runtime.transport import BatchResult
from ...schema.errors import CheckpointError
from ...schema.events import ControlEvent, create_reassignment_event
from ...schema.messages import OUTPUT_NAMES, Message, MessageBatch
from .aiokafka_internals import get_producer_identity
from .clients import MAX_PRODUCER_RECORDS, ClientFactory, read_offset_range, send_messages
from .errors import PermanentKafkaError, enforce_deadline
from .forwarding import BufferPosition, ReorderBuffer, encode_envelope
from .metadata import TopicMetadata
from .record_batch import BATCH_BYTES
from .routed_tail import RoutedTailDecoder
from .shared_state import SharedState
from .topics import BACKUP_RETENTION_DAYS, BACKUP_TOPIC, create_backup_topic

COMMIT_RECORD_KEY = b"head"
CHUNKS_PER_TRANSACTION = 8
_FENCE_MARKER_KEY = b"owner"
_SERIES_PER_EVENT = 250
"""Derived: so many names of the maximum length fit `MAX_PAYLOAD_BYTES`."""
_WRITTEN_TOPICS = ("journal", "checkpoints", "forwarded", *OUTPUT_NAMES)

log = logging.getLogger(__name__)


class _RoutingState(msgspec.Struct):
    """Stored in the same JSON object as the commit record, from its version 2 on."""

    added_offsets: dict[int, int] = {}
    """By input partition that was added after the state topics were created, its next offset."""
    buffer_position: BufferPosition = BufferPosition()
    checkpoint_buffer_position: BufferPosition = BufferPosition()


class KafkaPartition(Partition):
    """A partition whose input, state and output are Kafka topics.

    Parameters
    ----------
    partition_id : int
        The index of the partition in the state topics.
    clients : ClientFactory
        Creates its producer and consumers.
    shared : SharedState
        The owners of series.
    sizes : dict of str to int
        The current partition count of each topic.
    loading_lock : asyncio.Lock
        Lets one partition at a time hold an encoded checkpoint in memory.
    processing, durability
        As for `Partition`.
    """

    def __init__(
        self,
        partition_id: int,
        clients: ClientFactory,
        shared: SharedState,
        sizes: dict[str, int],
        loading_lock: asyncio.Lock,
        processing: ProcessingSettings,
        durability: DurabilitySettings,
    ) -> None:
        get_topic_name = clients.settings.get_topic_name
        super().__init__(partition_id, get_topic_name("readings"), processing, durability)
        self._topic_partitions = {
            topic: TopicPartition(get_topic_name(topic), partition_id % size)
            for topic, size in sizes.items()
        }
        self.input_partition = self._topic_partitions["readings"]
        self.forwarded_partition = self._topic_partitions["forwarded"]
        self.reorder_buffer = ReorderBuffer(BufferPosition())
        self.fetch_offsets: dict[TopicPartition, int] = {}
        """Where the consumer must continue. An absent partition starts at offset 0."""
        self.routed_timestamps_ms: dict[int, int] = {}
        """By input partition, the timestamp of the last message that was routed."""
        self.restore_reason: str | None = None
        """If set, why it must be checkpointed and then restored, with a new producer."""
        self._clients = clients
        self._shared = shared
        self._sizes = sizes
        self._loading_lock = loading_lock
        self._producer: AIOKafkaProducer | None = None
        self._sent_count = 0
        self._routing = _RoutingState()
        self._stored_commit_record = b""
        self._unsent_envelopes: list[tuple[TopicPartition, MessageBatch]] = []
        self._tail_fragments: AsyncGenerator[Sequence[Message]] | None = None

    @property
    def description(self) -> str:
        """The partition and the prefix, for error and log messages."""
        return f"partition {self.partition_id} under --prefix {self._clients.settings.prefix}"

    def list_input_partitions(self) -> list[TopicPartition]:
        """Return the input partitions that it reads: its own, then those that were added."""
        indices = range(self.partition_id, self._sizes["readings"], self._sizes["journal"])
        return [TopicPartition(self.source, index) for index in indices]

    async def restore_state(self) -> None:
        """Fence the previous owner, and restore the engine and the routing state."""
        transactional_id = self._clients.settings.get_transactional_id(self.partition_id)
        self._producer = await self._clients.create_producer(transactional_id=transactional_id)
        names = [self._topic_partitions[topic].topic for topic in ("readings", *_WRITTEN_TOPICS)]
        topics = await self._clients.metadata.describe_topics(names)
        if missing := [name for name in names if name not in topics]:
            raise ConnectionError(f"there is no topic {', '.join(missing)}")
        self.source_id = topics[self.source].topic_id
        self._sizes["readings"] = len(topics[self.source].leaders)
        await self._check_no_transaction_hangs(topics)
        try:
            await super().restore_state()
        except ValueError:
            await self._write_fence_marker()  # Fails if a newer owner caused the inconsistency.
            raise
        self.fetch_offsets = self.get_routed_offsets() | {
            self.forwarded_partition: self.reorder_buffer.next_offset
        }

    def get_routed_offsets(self) -> dict[TopicPartition, int]:
        """Return, by input partition, the offset after the last message that was routed."""
        offsets = self._routing.added_offsets | {self.partition_id: self.next_offset}
        return {TopicPartition(self.source, index): offset for index, offset in offsets.items()}

    def advance_position(
        self, topic_partition: TopicPartition, messages: Sequence[Message], next_offset: int
    ) -> None:
        """Account for the `messages` that were fetched from `topic_partition`, to `next_offset`."""
        if topic_partition == self.forwarded_partition:
            self.reorder_buffer.add_fragments(messages, next_offset)
            return
        if topic_partition == self.input_partition:
            self.next_offset = next_offset
        else:
            self._routing.added_offsets[topic_partition.partition] = next_offset
        if messages:
            self.routed_timestamps_ms[topic_partition.partition] = messages[-1].timestamp

    def forward_messages(
        self, owner: int, messages: Sequence[Message], series_subsets: dict[int, list[str]]
    ) -> None:
        """Send `messages` to the partition `owner` with the next commit."""
        topic = self.forwarded_partition.topic
        max_batch_bytes = min(self._clients.batch_limits.get(topic, BATCH_BYTES), BATCH_BYTES)
        fragments = encode_envelope(messages, series_subsets, max_batch_bytes // 2)
        self._unsent_envelopes.append((TopicPartition(topic, owner), fragments))

    async def create_checkpoint(self, buffer_index: int | None = None, /) -> None:
        """Store a checkpoint, then delete the previous one and the claims of expired series."""
        previous = self.commit_record if hasattr(self, "commit_record") else None
        await super().create_checkpoint(buffer_index)
        if previous:
            keys = _list_chunk_keys(previous)
            tombstones: list[Any] = [None] * len(keys)
            await self._commit_messages(("checkpoints", MessageBatch(keys, tombstones)))
            await self._shared.release_expired_series(
                self.partition_id, self.engine.registry.series_names.indices
            )

    def close(self) -> None:
        """Stop its producer. An open transaction is left for the next owner to abort."""
        if self._producer:
            self._clients.discard_client(self._producer)

    async def get_input_range(self) -> tuple[int, int]:
        """Return the first and the end offset of its own input partition."""
        ranges = await self._clients.get_offset_ranges([self.input_partition])
        return ranges[self.input_partition]

    def read_input(self, start: int, stop: int, /) -> AsyncIterator[Sequence[Message]]:
        """Yield the messages of its own input partition from offset `start` to `stop`."""
        return self._clients.read_messages(self.input_partition, start, stop)

    def _create_periodic_events(self) -> list[ControlEvent]:
        """Also drop series that others own: `--load-state` puts every series in every partition."""
        names = self.engine.registry.series_names.indices.keys()
        unowned = names - self._shared.owned_series[self.partition_id]
        foreign = sorted(filter(self._is_foreign_series, unowned))
        groups = batched(foreign, _SERIES_PER_EVENT, strict=False)
        return [*map(create_reassignment_event, groups), *super()._create_periodic_events()]

    def _is_foreign_series(self, series: str) -> bool:
        return self._shared.get_owner(series) not in (None, self.partition_id)

    async def _check_no_transaction_hangs(self, topics: dict[str, TopicMetadata]) -> None:
        """Stop before writing: our next marker would decide that transaction's outcome too."""
        written = {self._topic_partitions[topic] for topic in _WRITTEN_TOPICS} | {
            TopicPartition(self.forwarded_partition.topic, index)
            for index in range(self._sizes["forwarded"])
        }
        offsets = await self._clients.metadata.find_hanging_transactions(
            written, topics, *get_producer_identity(self._producer)
        )
        if offsets:
            locations = ", ".join(
                f"{topic} (partition {index}, start offset {offset})"
                for (topic, index), offset in sorted(offsets.items())
            )
            raise PermanentKafkaError(
                f"cannot restore {self.description}: a transaction with an unknown outcome is "
                f"hanging in {locations}. Kafka 4.3.0 to 4.4.0 cause this (KAFKA-20734); use "
                "4.2.2, or 4.4.1 or later. Inspect it with `kafka-transactions.sh find-hanging`"
            )

    async def _write_fence_marker(self) -> int:
        """Return a new offset of the journal. All commits of earlier owners precede it."""
        marker = MessageBatch([_FENCE_MARKER_KEY], [b""])
        return (await self._commit_messages(("journal", marker)))[0].offset

    async def _read_commit_record(self) -> CommitRecord | None:
        journal = self._topic_partitions["journal"]
        stop = await self._write_fence_marker() + 1
        window_size = 16
        async with self._clients.open_reader(journal) as consumer:
            async with enforce_deadline():
                first_offset = (await consumer.beginning_offsets([journal]))[journal]
            while stop > first_offset and not self._stored_commit_record:
                start = max(stop - window_size, first_offset)
                async for messages in read_offset_range(consumer, journal, start, stop):
                    for message in messages:
                        if message.key == COMMIT_RECORD_KEY:
                            self._stored_commit_record = message.value
                stop = start
                window_size *= 16
        if not self._stored_commit_record:
            await self._restore_routing(None)
            return None
        return CommitRecord.from_json(self._stored_commit_record)

    async def _resume(self, record: CommitRecord, start_offset: int, end_offset: int, /) -> bool:
        """Offsets mean nothing in a topic that was recreated, so compare topic ids first."""
        has_same_id = record.source_id == self.source_id
        routing = None
        if record.version > 1:
            routing = msgspec.json.decode(self._stored_commit_record, type=_RoutingState)
        if not has_same_id and record.source == self.source and record.source_id and self.source_id:
            self._accept_gap(
                f"{self.source} was deleted and created again",
                "keeps the last checkpoint and reads the new topic from its start",
            )
            record = msgspec.structs.replace(
                record, checkpoint_offset=start_offset, offset=start_offset, event_count=0
            )
            if routing:
                routing.added_offsets = {}
        has_no_gap = await self._restore_routing(routing)
        fragments = self._clients.read_messages(
            self.forwarded_partition, self._routing.checkpoint_buffer_position.offset
        )
        async with aclosing(fragments) as self._tail_fragments:
            is_current = await super()._resume(record, start_offset, end_offset)
        return is_current and has_same_id and has_no_gap  # A new checkpoint stores the id.

    async def _restore_routing(self, stored: _RoutingState | None) -> bool:
        """Continue from `stored`, or else from the oldest messages. Return False after a gap."""
        added_partitions = self.list_input_partitions()[1:]
        ranges = await self._clients.get_offset_ranges(
            [self.forwarded_partition, *added_partitions]
        )
        self._routing = routing = stored or _RoutingState()
        has_no_gap = True

        def clamp_offset(topic_partition: TopicPartition, offset: int) -> int:
            nonlocal has_no_gap
            start, end = ranges[topic_partition]
            if start <= offset <= end:
                return offset
            if stored:
                has_no_gap = False
                self._accept_gap(
                    f"the state needs partition {topic_partition.partition} of "
                    f"{topic_partition.topic} from offset {offset} on, but only offsets {start} "
                    f"to {end} exist"
                )
            return start

        def clamp_position(position: BufferPosition) -> BufferPosition:
            offset = clamp_offset(self.forwarded_partition, position.offset)
            return BufferPosition(offset, position.cursors if offset >= position.offset else {})

        for item in added_partitions:
            offset = routing.added_offsets.get(item.partition, 0)
            routing.added_offsets[item.partition] = clamp_offset(item, offset)
        routing.checkpoint_buffer_position = clamp_position(routing.checkpoint_buffer_position)
        self.reorder_buffer = ReorderBuffer(clamp_position(routing.buffer_position))
        return has_no_gap

    def _create_tail_decoder(self, decode_messages: Decoder) -> TailDecoder:
        assert self._tail_fragments is not None
        position = self._routing.checkpoint_buffer_position
        return RoutedTailDecoder(
            decode_messages, position, self._tail_fragments, self._is_foreign_series
        )

    async def _read_checkpoint(
        self, record: CommitRecord, /
    ) -> tuple[Snapshot, list[JournalEntry]]:
        chunk_keys = _list_chunk_keys(record)
        values = dict.fromkeys([*chunk_keys, *_list_entry_keys(0, record.event_count)], b"")
        checkpoints = self._topic_partitions["checkpoints"]
        async with self._loading_lock:
            async for messages in self._clients.read_messages(checkpoints, record.location[0]):
                values.update(
                    (item.key, item.value or b"") for item in messages if item.key in values
                )
            if not all(values.values()):
                raise CheckpointError(f"part of the checkpoint is missing from {checkpoints.topic}")
            chunks = deque(values.pop(key) for key in chunk_keys)
            snapshot = decode_chunks(chunks.popleft() for _ in chunk_keys)
        return snapshot, [
            msgspec.msgpack.decode(value, type=JournalEntry) for value in values.values()
        ]

    async def _retain_checkpoint(self, record: CommitRecord, /) -> None:
        """Copy its chunks, its journal entries and then its commit record to `BACKUP_TOPIC`."""
        name = await create_backup_topic(self._clients, self._sizes["journal"])
        self._topic_partitions[BACKUP_TOPIC] = TopicPartition(name, self.partition_id)
        keys = {*_list_chunk_keys(record), *_list_entry_keys(0, record.event_count)}
        checkpoints = self._topic_partitions["checkpoints"]
        async for messages in self._clients.read_messages(checkpoints, record.location[0]):
            if retained := [item for item in messages if item.key in keys and item.value]:
                await self._commit_messages((BACKUP_TOPIC, copy_messages(retained)))
        commit_record = MessageBatch([COMMIT_RECORD_KEY], [self._stored_commit_record])
        await self._commit_messages((BACKUP_TOPIC, commit_record))
        log.info(
            "Migrating partition %d. The topic %s keeps its previous state for %d days.",
            self.partition_id,
            name,
            BACKUP_RETENTION_DAYS,
        )

    async def _write_checkpoint(
        self, buffer_index: int, chunks: Iterator[bytes], /
    ) -> tuple[int, ...]:
        """Return the offset of the first chunk, and the number of chunks."""
        offsets = []
        chunk_count = 0
        for group in batched(chunks, CHUNKS_PER_TRANSACTION, strict=False):
            keys = [_format_chunk_key(buffer_index, chunk_count + i) for i in range(len(group))]
            receipts = await self._commit_messages(("checkpoints", MessageBatch(keys, group)))
            offsets.append(receipts[0].offset)
            chunk_count += len(group)
        return offsets[0], chunk_count

    async def _store_commit(
        self, record: CommitRecord, entries: list[JournalEntry], results: Sequence[BatchResult], /
    ) -> None:
        self._routing.buffer_position = self.reorder_buffer.get_position()
        if not record.has_tail:
            self._routing.checkpoint_buffer_position = self._routing.buffer_position
        fields = msgspec.to_builtins(record) | msgspec.to_builtins(self._routing)
        entry_keys = _list_entry_keys(record.event_count - len(entries), record.event_count)
        envelopes, self._unsent_envelopes = self._unsent_envelopes, []
        await self._commit_messages(
            *(output for result in results for output in result.outputs.items()),
            *envelopes,
            ("checkpoints", MessageBatch(entry_keys, list(map(msgspec.msgpack.encode, entries)))),
            ("journal", MessageBatch([COMMIT_RECORD_KEY], [msgspec.json.encode(fields)])),
        )

    async def _commit_messages(
        self, *batches: tuple[str | TopicPartition, MessageBatch]
    ) -> list[Any]:
        """Write `batches` in one transaction, and return the receipts of the record batches.

        A topic's short name stands for this partition of it. After a failure the transaction is
        left open, and the start of the next producer ends it.
        """
        producer: Any = self._producer
        addressed = [
            (self._topic_partitions[target] if isinstance(target, str) else target, batch)
            for target, batch in batches
        ]
        async with enforce_deadline():
            await producer.begin_transaction()
            receipts = await send_messages(producer, addressed, True, self._clients.batch_limits)
            await producer.commit_transaction()
        self._sent_count += sum(len(batch.keys) for _, batch in batches)
        if self._sent_count > MAX_PRODUCER_RECORDS:
            self.restore_reason = "its producer's sequence numbers are nearly exhausted"
        return receipts


def copy_messages(messages: Sequence[Message]) -> MessageBatch:
    """Return the keys and values of `messages`, to write them to another topic."""
    return MessageBatch([item.key for item in messages], [item.value or b"" for item in messages])


def _format_chunk_key(buffer_index: int, index: int) -> bytes:
    return b"chunk %d %d" % (buffer_index, index)


def _list_chunk_keys(record: CommitRecord) -> list[bytes]:
    return [_format_chunk_key(record.checkpoint_buffer, i) for i in range(record.location[1])]


def _list_entry_keys(start: int, stop: int) -> list[bytes]:
    return [b"fact %d" % index for index in range(start, stop)]
