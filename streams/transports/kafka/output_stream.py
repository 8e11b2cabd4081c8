"""Reads the output topics for event streams, from a position that a client can resume at.

A position lists the next offset of each partition, as in `intervals.0:120,intervals.1:77`.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Collection
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from ...runtime.outputs import OLDEST_POSITION, OutputChunk, OutputMarker
from ...runtime.transport import POLL_TIMEOUT_S
from ...schema.messages import MessageBatch
from .clients import ClientFactory
from .errors import enforce_deadline

MAX_FETCH_COUNT = 5000
_POSITION_ITEM = re.compile(r"([a-z]+\.[0-9]{1,9}):([0-9]{1,18})")


async def stream_outputs(
    clients: ClientFactory,
    sizes: dict[str, int],
    output_names: Collection[str],
    position: str | None,
) -> AsyncGenerator[OutputChunk | OutputMarker]:
    """Implement `Transport.stream_outputs`, given the partition count of each topic in `sizes`."""
    labels = {
        TopicPartition(clients.settings.get_topic_name(name), index): f"{name}.{index}"
        for name in sorted(output_names)
        for index in range(sizes[name])
    }
    offsets, is_gap = _resolve_position(
        position, labels, await clients.get_offset_ranges(list(labels))
    )

    def format_position(excluded: TopicPartition | None = None) -> list[str]:
        return [f"{labels[item]}:{offset}" for item, offset in offsets.items() if item != excluded]

    yield OutputMarker(",".join(format_position()), is_gap)
    consumer = await clients.create_consumer(fetch_max_wait_ms=500)
    try:
        consumer.assign(list(labels))
        for partition, offset in offsets.items():
            consumer.seek(partition, offset)
        while True:
            fetched: dict[TopicPartition, list[Any]] = {}
            start_offsets = {}
            async with enforce_deadline():
                try:
                    fetched = await consumer.getmany(timeout_ms=1000, max_records=MAX_FETCH_COUNT)
                except OffsetOutOfRangeError as error:  # Retention has overtaken a slow client.
                    start_offsets = await consumer.beginning_offsets(list(error.args[0]))
            for partition, offset in start_offsets.items():
                offsets[partition] = offset
                consumer.seek(partition, offset)
                yield OutputMarker(",".join(format_position()), is_gap=True)
            for partition, messages in fetched.items():
                label = labels[partition]
                yield OutputChunk(
                    label.partition(".")[0],
                    MessageBatch(
                        [message.key for message in messages],
                        [message.value or b"" for message in messages],
                    ),
                    [message.offset + 1 for message in messages],
                    ",".join([*format_position(partition), f"{label}:"]),
                )
                offsets[partition] = messages[-1].offset + 1
            if sum(map(len, fetched.values())) < MAX_FETCH_COUNT:
                await asyncio.sleep(POLL_TIMEOUT_S)
    finally:
        clients.discard_client(consumer)


def _resolve_position(
    position: str | None,
    labels: dict[TopicPartition, str],
    ranges: dict[TopicPartition, tuple[int, int]],
) -> tuple[dict[TopicPartition, int], bool]:
    """Return the offsets to start at, and whether output after `position` is missing."""
    if position is None:
        return {partition: end for partition, (_, end) in ranges.items()}, False
    offsets = {partition: start for partition, (start, _) in ranges.items()}
    matches = [_POSITION_ITEM.fullmatch(item) for item in position.split(",")]
    if not all(matches):
        return offsets, position != OLDEST_POSITION
    requested = {match[1]: int(match[2]) for match in matches if match}
    is_gap = False
    for partition, (start, end) in ranges.items():
        if start <= (offset := requested.get(labels[partition], 0)) <= end:
            offsets[partition] = offset
        else:
            is_gap = True
    return offsets, is_gap
