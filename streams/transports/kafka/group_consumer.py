"""The worker's member of the consumer group: its assignment, its fetches and its offsets."""

import asyncio
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

from ...runtime.transport import POLL_TIMEOUT_S
from ...schema.messages import Message
from .clients import ClientFactory

METADATA_MAX_AGE_MS = 2000
"""Bounds how long the group takes to notice that the input topic has grown or was recreated."""


def create_assignor(input_topic: str, forwarded_topic: str, partition_count: int) -> type:
    """Return an assignor that keeps together all that one state partition reads.

    It balances the first `partition_count` input partitions, and adds the rest of the input and
    `forwarded_topic` to match. It has the sticky assignor's name and wire format, so that it can
    share a group with releases that use that one.
    """

    class CopartitionedAssignor(StickyPartitionAssignor):
        @classmethod
        def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
            input_count = len(cluster.partitions_for_topic(input_topic) or ())
            balanced = {input_topic: set(range(min(input_count, partition_count)))}
            view: Any = SimpleNamespace(
                topics=lambda: {input_topic},
                partitions_for_topic=lambda topic: balanced.get(topic, set()),
            )
            assignments = super().assign(view, members)
            for member_id, assignment in assignments.items():
                if forwarded_topic in members[member_id].subscription:
                    indices = [item.partition for item in assignment.partitions()]
                    inputs = [i for i in range(input_count) if i % partition_count in indices]
                    assignments[member_id] = _create_assignment(
                        {input_topic: inputs, forwarded_topic: indices}
                    )
            return assignments

        @classmethod
        def on_assignment(cls, assignment: Any) -> None:
            indices = select_state_partitions(assignment.partitions(), input_topic, partition_count)
            super().on_assignment(_create_assignment({input_topic: sorted(indices)}))

    return CopartitionedAssignor


def select_state_partitions(
    assigned: Collection[TopicPartition], input_topic: str, partition_count: int
) -> set[int]:
    """Return the state partitions that a member with the `assigned` partitions serves."""
    return {index for topic, index in assigned if topic == input_topic and index < partition_count}


def _create_assignment(partitions: dict[str, list[int]]) -> Any:
    version = StickyPartitionAssignor.version
    return ConsumerProtocolMemberAssignment(version, list(partitions.items()), b"")


async def join_group(
    clients: ClientFactory, partition_count: int, listener: ConsumerRebalanceListener
) -> AIOKafkaConsumer:
    """Return a consumer that is joining the group. `listener` is told of its assignments."""
    settings = clients.settings
    topics = settings.get_topic_name("readings"), settings.get_topic_name("forwarded")
    session_ms = int(settings.session_s * 1000)
    consumer = await clients.create_consumer(
        group_id=settings.prefix,
        partition_assignment_strategy=[create_assignor(*topics, partition_count)],
        session_timeout_ms=session_ms,
        rebalance_timeout_ms=session_ms,
        request_timeout_ms=session_ms + 30_000,
        heartbeat_interval_ms=min(1000, session_ms // 4),
        metadata_max_age_ms=METADATA_MAX_AGE_MS,
    )
    consumer.subscribe(topics, listener=listener)
    return consumer


async def fetch_messages(
    consumer: AIOKafkaConsumer,
    forwarded_topic: str,
    excluded: Collection[TopicPartition],
    max_count: int,
    should_wait: bool,
    min_counts: Mapping[int, int],
) -> dict[TopicPartition, list[Message]]:
    """Return about `max_count` input messages, and all that has arrived on `forwarded_topic`.

    Parameters
    ----------
    excluded : collection of TopicPartition
        Assigned partitions to leave unread.
    should_wait : bool
        Whether to wait up to `POLL_TIMEOUT_S` for a first message.
    min_counts : mapping of int to int
        By input partition, how many messages to read even if others have used up `max_count`.

    Raises
    ------
    TimeoutError
        During a rebalance. Nothing has been consumed then.
    OffsetOutOfRangeError
        Other partitions may have been consumed from, so seek them again.
    """
    partitions = consumer.assignment().difference(excluded)
    if excluded and not partitions:
        await asyncio.sleep(POLL_TIMEOUT_S)
        return {}
    # Only the first call can wait, so the assignment cannot change between the calls.
    async with asyncio.timeout(2 * POLL_TIMEOUT_S):
        fetched: dict[TopicPartition, list[Any]] = await consumer.getmany(
            *(partitions if excluded else ()),
            timeout_ms=int(POLL_TIMEOUT_S * 1000) if should_wait else 0,
            max_records=max_count,
        )
        if sum(map(len, fetched.values())) < max_count:
            return fetched
        for partition in partitions & consumer.assignment():
            if partition.topic == forwarded_topic:
                remainder = await consumer.getmany(partition)
            elif (
                count := min_counts.get(partition.partition, 0) - len(fetched.get(partition, ()))
            ) > 0:
                remainder = await consumer.getmany(partition, max_records=count)
            else:
                continue
            if remainder:
                fetched[partition] = fetched.get(partition, []) + remainder[partition]
    return fetched
