"""The Kafka transport. It moves whole batches with aiokafka: Faust's streams cost 60 times more."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError
from aiokafka.structs import OffsetAndMetadata

from ...checkpoint.settings import ProcessingSettings
from ...runtime.background_task import run_background_task
from ...runtime.outputs import OutputChunk, OutputMarker
from ...runtime.partition import DurabilitySettings
from ...runtime.transport import POLL_TIMEOUT_S, Batch, BatchResult, Transport, check_payload_size
from ...schema.events import ControlEvent
from ...schema.messages import Message, MessageBatch
from .aiokafka_internals import install_patches
from .assignment import BACKOFF_S, PartitionAssignment
from .clients import ClientFactory
from .errors import TRANSIENT_ERRORS, enforce_deadline
from .group_consumer import fetch_messages, join_group
from .health import CONTACT_TIMEOUT_S, HealthMonitor
from .output_stream import stream_outputs
from .partition import KafkaPartition
from .router import Router, hash_to_partition
from .settings import KafkaSettings
from .shared_state import SharedState
from .topics import prepare_topics
from .watermarks import SAMPLE_INTERVAL_S, WatermarkTracker

REPORT_INTERVAL_S = 1
"""How often the group's offsets are committed, unless messages are being forwarded."""
START_DELAY_S = 3
"""How long the first restored partition may wait for the others, so that it does not run ahead."""

type _Positions = dict[TopicPartition, tuple[KafkaPartition, int]]
"""By fetched partition: the state partition that reads it, and the consumer's position."""

log = logging.getLogger(__name__)


class KafkaTransport(Transport):
    """Serves the partitions that the consumer group assigns to this worker.

    Parameters
    ----------
    settings : KafkaSettings
        The broker, the topics and the credentials.
    processing, durability
        As for `Partition`.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        processing: ProcessingSettings,
        durability: DurabilitySettings,
    ) -> None:
        super().__init__()
        install_patches()
        self._settings = settings
        self._processing = processing
        self._durability = durability
        self._clients = ClientFactory(settings)
        self._sizes: dict[str, int] = {}
        self._shared = SharedState(self._clients, self.shared_store)
        self._watermarks = WatermarkTracker(self._clients, self._sizes)
        self._router = Router(self._shared, self._watermarks, self._sizes)
        self._assignment = PartitionAssignment(
            self, settings, self._create_partition, self._seek_partition
        )
        self._health = HealthMonitor(self, self._assignment, self._clients, self._sizes)
        self._consumer: AIOKafkaConsumer | None = None
        self._loading_lock = asyncio.Lock()
        self._progress: dict[TopicPartition, OffsetAndMetadata] = {}
        self._has_released_messages = False
        self._start_deadline_s = math.inf

    async def __aenter__(self) -> KafkaTransport:
        """Prepare the topics, and start the background tasks."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._clients.close)
            self._sizes |= await prepare_topics(self._clients, self._durability.accept_gaps)
            self.partition_count = self._sizes["journal"]
            await stack.enter_async_context(self._shared.mirror_topics())
            stack.callback(self._leave_group)
            for coroutine in (
                self._health.run(),
                self._report_continuously(),
                self._watermarks.run(self._holds_forwarded_messages),
            ):
                await stack.enter_async_context(run_background_task(coroutine))
            stack.push_async_exit(self._checkpoint_on_exit)
            self._health.record_progress(time.time())
            self._health.update_readiness()
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception_info: Any) -> None:
        """Checkpoint, unless an exception is passing, and leave the group."""
        await self._exit_stack.__aexit__(*exception_info)

    async def submit_readings(self, readings: MessageBatch) -> None:
        """Write each reading to its series' owner, so that it needs no forwarding."""
        if self._settings.topic:
            raise PermissionError(f"--topic {self._settings.topic} is read, and never written to")
        partitions = {key: self._choose_input_partition(key or b"") for key in set(readings.keys)}
        columns: dict[TopicPartition, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for key, value in zip(*readings, strict=True):
            keys, values = columns[partitions[key]]
            keys.append(key)
            values.append(value)
        await self._shared.write_messages(
            [(partition, MessageBatch(*pair)) for partition, pair in columns.items()]
        )

    async def is_drained(self) -> bool:
        """Return whether all input, forwarded messages and events have been polled."""
        partitions = list(self._assignment.loaded.values())
        if not self.is_ready or any(
            partition.pending_events or partition.reorder_buffer.message_count
            for partition in partitions
        ):
            return False
        inputs = [item for partition in partitions for item in partition.list_input_partitions()]
        ranges = await self._clients.get_offset_ranges(inputs)
        # A committed envelope stays invisible until its transaction's marker is written.
        ranges |= await self._clients.get_offset_ranges(
            [partition.forwarded_partition for partition in partitions], "read_uncommitted"
        )
        offsets = {}
        for partition in partitions:
            offsets |= partition.fetch_offsets
        return all(offsets.get(item, 0) >= end for item, (_, end) in ranges.items())

    def enqueue_event(self, event: ControlEvent, partition: int | None = None, /) -> None:
        """Have the engine of `partition`, or every engine, apply `event` between batches."""
        check_payload_size(event.payload)
        for partition_id, loaded in self._assignment.loaded.items():
            if partition in (None, partition_id):
                loaded.pending_events.append(event)

    async def put_value(self, key: str, value: bytes | None) -> None:
        """Set `key` in every worker's `shared_store`."""
        check_payload_size(value)
        await self._shared.put_value(key, value)

    def stream_outputs(
        self, output_names: Collection[str], position: str | None
    ) -> AsyncGenerator[OutputChunk | OutputMarker]:
        """Yield the committed output of all workers, from `position` on."""
        return stream_outputs(self._clients, self._sizes, output_names, position)

    async def poll_batches(self, max_message_count: int, /) -> list[Batch]:
        """Fetch and route input, and release forwarded messages: `max_message_count` of each."""
        if self._shared.permanent_error:
            raise self._shared.permanent_error
        try:
            self._consumer = self._consumer or await join_group(
                self._clients, self.partition_count, self._assignment
            )
            self._assignment.apply_due_events()
            self._update_progress()
            await self._router.release_surplus_claims(self._assignment.get_active_partitions())
            batches = await self._fetch_batches(self._consumer, max_message_count)
        except TRANSIENT_ERRORS as error:
            log.warning("Joining the group again. %s", error)
            self._leave_group()
            self.failures["consumer group"] = f"joining again after an error: {error}"
            await asyncio.sleep(BACKOFF_S)
            return []
        self._health.update_readiness()
        return batches

    async def publish(self, results: list[BatchResult], /) -> list[BatchResult]:
        """Commit each partition's `results` in a transaction, and return those that succeeded."""
        by_partition: dict[int, list[BatchResult]] = defaultdict(list)
        for result in results:
            by_partition[result.batch.partition].append(result)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(CONTACT_TIMEOUT_S, self._health.update_readiness)
        committed = await asyncio.gather(
            *(self._commit_partition(*item) for item in by_partition.items())
        )
        timer.cancel()
        return [result for partition_results in committed for result in partition_results]

    def _leave_group(self) -> None:
        if self._consumer:
            self._clients.discard_client(self._consumer)
        self._consumer = None
        self.is_ready = False
        self._assignment.revoke_all()

    async def _checkpoint_on_exit(self, exception_type: object, *_: object) -> None:
        self.is_ready = False
        if not self._health.is_connected:
            if any(partition.has_unsaved_input for partition in self._assignment.loaded.values()):
                log.warning("Stopping without a checkpoint, because Kafka does not answer.")
        elif exception_type:
            await self._assignment.wait_for_checkpoints()
        else:
            self._update_progress()
            await asyncio.gather(self._report_progress(), self._assignment.checkpoint_all())

    async def _fetch_batches(self, consumer: AIOKafkaConsumer, max_count: int) -> list[Batch]:
        # 1. Fetch, and note the position that the consumer has reached in each partition.
        if self._is_starting(consumer):
            await asyncio.sleep(POLL_TIMEOUT_S)
            return []
        min_counts = self._router.get_min_fetch_counts(consumer.assignment(), max_count)
        should_wait = not self._has_released_messages
        throttled = self._router.find_throttled_sources(self._assignment.get_active_partitions())
        forwarded_topic = self._settings.get_topic_name("forwarded")
        async with enforce_deadline():
            try:
                fetched = await fetch_messages(
                    consumer, forwarded_topic, throttled, max_count, should_wait, min_counts
                )
            except TimeoutError:
                return []
            except OffsetOutOfRangeError as error:
                self._handle_out_of_range(error.args[0])
                return []
            active = {item.partition_id: item for item in self._assignment.get_active_partitions()}
            # Nothing here waits, so the assignment holds: every active partition has a position.
            positions = {
                item: (active[partition_id], await consumer.position(item))
                for item in consumer.assignment()
                if (partition_id := item.partition % self.partition_count) in active
            }
        lagging_ids = self._update_lag(consumer, positions)
        # 2. Accept the fetch only if the input topic is the one that the offsets refer to.
        if not await self._accept_fetch(positions, fetched):
            return []
        # 3. Route the input, and release the forwarded messages that are due.
        batches = await self._router.route_messages(
            [
                (partition, fetched[item])
                for item, (partition, _) in positions.items()
                if item in fetched and item.topic != forwarded_topic
            ]
        )
        released = await self._router.release_messages(list(active.values()), max_count)
        self._has_released_messages = bool(released)
        for batch in released:
            batches.setdefault(batch.partition, []).append(batch)
        # 4. Add the events that are due.
        return [
            batch
            for partition_id, partition in active.items()
            for batch in partition.create_batches(
                batches.get(partition_id, ()),
                partition.next_offset,
                partition_id not in lagging_ids,
            )
        ]

    def _is_starting(self, consumer: AIOKafkaConsumer) -> bool:
        """Return whether the first fetch still waits for a response from every partition."""
        now = time.monotonic()
        if now >= self._start_deadline_s or not consumer.assignment():
            return False
        if all(consumer.highwater(item) is not None for item in consumer.assignment()):
            self._start_deadline_s = now
        elif self._assignment.loaded:
            self._start_deadline_s = min(self._start_deadline_s, now + START_DELAY_S)
        return now < self._start_deadline_s

    def _handle_out_of_range(self, topic_partitions: Sequence[TopicPartition]) -> None:
        for topic, index in topic_partitions:
            if partition := self._assignment.loaded.get(index % self.partition_count):
                partition.restore_reason = f"its offset in {topic} is out of range"
        for partition_id in self._assignment.loaded:
            self._assignment.update_fetch_position(partition_id)

    def _update_lag(self, consumer: AIOKafkaConsumer, positions: _Positions) -> set[int]:
        """Set `lag`, and return the partitions that may have older input waiting."""
        lag: dict[int, int] = {}
        lagging_ids = set()
        for item, (partition, position) in positions.items():
            end_offset = consumer.last_stable_offset(item)
            fetch_time_s = (consumer.last_poll_timestamp(item) or 0) / 1000
            self._health.record_progress(fetch_time_s)
            buffer = partition.reorder_buffer
            lag.setdefault(partition.partition_id, buffer.message_count)
            lag[partition.partition_id] += max((end_offset or 0) - position, 0)
            age_s = max(time.time() - fetch_time_s, buffer.get_hold_time_s())
            if end_offset is None or position < end_offset or age_s > CONTACT_TIMEOUT_S:
                lagging_ids.add(partition.partition_id)
        self.lag |= lag
        return lagging_ids

    async def _accept_fetch(
        self, positions: _Positions, fetched: dict[TopicPartition, list[Message]]
    ) -> bool:
        """Advance the partitions to `positions`, or else make the consumer go back."""
        previous_offsets = {}
        for item, (partition, position) in positions.items():
            previous_offset = partition.fetch_offsets.get(item, 0)
            if (fetched[item][0].offset if item in fetched else position) < previous_offset:
                raise ConnectionError(f"The consumer went back in {item.topic}[{item.partition}].")
            if position != previous_offset:
                previous_offsets[item] = previous_offset
                # Before waiting, because a rebalance seeks the consumer to these offsets.
                partition.fetch_offsets[item] = position
        is_valid = not previous_offsets or await self._health.check_input_topic()
        for item, previous_offset in previous_offsets.items():
            partition, position = positions[item]
            if is_valid:
                partition.advance_position(item, fetched.get(item, ()), position)
            else:
                partition.fetch_offsets[item] = previous_offset
                self._assignment.update_fetch_position(partition.partition_id)
        return is_valid

    async def _commit_partition(
        self, partition_id: int, results: list[BatchResult]
    ) -> list[BatchResult]:
        try:
            await self._assignment.loaded[partition_id].commit_results(results)
        except TRANSIENT_ERRORS as error:
            self._assignment.fail_partition(partition_id, f"the commit failed: {error}")
            return []
        self._health.record_progress(time.time())
        return results

    def _create_partition(self, partition_id: int) -> KafkaPartition:
        return KafkaPartition(
            partition_id,
            self._clients,
            self._shared,
            self._sizes,
            self._loading_lock,
            self._processing,
            self._durability,
        )

    def _seek_partition(self, partition_id: int, offsets: dict[TopicPartition, int] | None) -> None:
        """Fetch all that `partition_id` reads from `offsets`, or pause it if that is None."""
        if (consumer := self._consumer) is None:
            return
        for item in consumer.assignment():
            if item.partition % self.partition_count == partition_id:
                consumer.seek(item, (offsets or {}).get(item, 0))
                (consumer.pause if offsets is None else consumer.resume)(item)

    def _holds_forwarded_messages(self) -> bool:
        return any(item.reorder_buffer.message_count for item in self._assignment.loaded.values())

    def _update_progress(self) -> None:
        """Copy the offsets between cycles, when all that has been routed is committed."""
        self._progress = {}
        for partition in self._assignment.loaded.values():
            for item, offset in partition.get_routed_offsets().items():
                timestamp_ms = partition.routed_timestamps_ms.get(item.partition, "")
                self._progress[item] = OffsetAndMetadata(offset, str(timestamp_ms))
            forwarded_offset = partition.reorder_buffer.get_position().offset
            self._progress[partition.forwarded_partition] = OffsetAndMetadata(forwarded_offset, "")

    async def _report_continuously(self) -> None:
        reported = {}
        while True:
            is_awaited = self._router.is_forwarding or self._holds_forwarded_messages()
            await asyncio.sleep(SAMPLE_INTERVAL_S if is_awaited else REPORT_INTERVAL_S)
            if reported != (progress := self._progress) and await self._report_progress():
                reported = progress

    async def _report_progress(self) -> bool:
        """Commit the group's offsets, for lag monitors and watermarks. No restore uses them."""
        # The commit would queue behind JoinGroup and fail, which starts yet another rebalance.
        if self._assignment.is_rebalancing or not self._consumer:
            return False
        assigned = self._consumer.assignment()
        if offsets := {item: value for item, value in self._progress.items() if item in assigned}:
            with suppress(OSError):
                async with enforce_deadline(CONTACT_TIMEOUT_S):
                    await self._consumer.commit(offsets)
                    return True
        return False

    def _choose_input_partition(self, key: bytes) -> TopicPartition:
        index = self._shared.get_owner(key.decode(errors="replace"))
        if index is None:
            index = hash_to_partition(key, self.partition_count)
        return TopicPartition(self._settings.get_topic_name("readings"), index)
