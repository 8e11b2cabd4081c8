"""The reorder buffer and the order of released records, without a broker."""

import json
import math

import numpy as np
import pytest

from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.settings import MappingSettings
from driftband.streams.schema.messages import StoredMessage
from driftband.streams.transports.kafka import forwarding
from driftband.streams.transports.kafka.forwarding import (
    BufferPosition,
    ReleasedMessages,
    ReorderBuffer,
    decode_released_messages,
    encode_envelope,
)


def create_fragments(messages, random):
    """Return a `forwarded` partition in which the fragments of three senders are interleaved."""
    queues = [[], [], []]
    for source, queue in enumerate(queues):
        remaining = [message for message in messages if message.partition == source]
        while remaining:
            size = random.integers(1, 12)
            queue += zip(*encode_envelope(remaining[:size], {}, fragment_bytes=60), strict=True)
            del remaining[:size]
    sources = random.permutation([source for source in range(3) for _ in queues[source]])
    return [
        StoredMessage("forwarded", 0, offset, 0, *queues[source].pop(0))
        for offset, source in enumerate(sources)
    ]


def create_messages(timestamps, random):
    return [
        StoredMessage("readings", int(random.integers(3)), offset, timestamp, None, b"x" * 20)
        for offset, timestamp in enumerate(timestamps)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_message_is_released_once_in_offset_order_across_restarts(seed):
    random = np.random.default_rng(seed)
    messages = create_messages((np.arange(200) + random.integers(-9, 9, 200)).tolist(), random)
    fragments = create_fragments(messages, random)
    buffer = ReorderBuffer(BufferPosition())
    released = []
    while buffer.next_offset < len(fragments) or buffer.message_count:
        stop = min(buffer.next_offset + int(random.integers(30)), len(fragments))
        buffer.add_fragments(fragments[buffer.next_offset : stop], stop)
        cursors = buffer.select_cursors(random.integers(300), 0, random.integers(1, 30))
        released += buffer.release_messages(cursors).messages
        if random.random() < 0.3:
            buffer = ReorderBuffer(buffer.get_position())
    assert sorted(released, key=lambda item: item.partition) == sorted(
        messages, key=lambda item: item.partition
    )
    assert buffer.get_position() == BufferPosition(len(fragments))
    assert buffer.byte_count == 0


def test_messages_wait_for_watermark_unless_buffer_is_full_or_they_expire(monkeypatch):
    random = np.random.default_rng(0)
    fragments = create_fragments(create_messages(range(100), random), random)
    buffer = ReorderBuffer(BufferPosition())
    buffer.add_fragments(fragments, len(fragments))

    def release_timestamps(watermark_ms, max_count):
        released = buffer.release_messages(buffer.select_cursors(watermark_ms, 0, max_count))
        return sorted(message.timestamp for message in released.messages)

    assert release_timestamps(30, 1000) == list(range(30))
    assert release_timestamps(math.inf, 5) == list(range(30, 35))
    assert release_timestamps(0, 5) == []
    with monkeypatch.context() as patch:
        patch.setattr(forwarding, "MAX_BUFFER_BYTES", 0)
        assert release_timestamps(0, 5) == list(range(35, 40))
    monkeypatch.setattr(forwarding, "MAX_HOLD_S", -1)
    assert release_timestamps(0, 1000) == list(range(40, 100))


def test_record_time_orders_only_series_that_came_through_several_partitions():
    rows = [  # The input partition, the series and the record. All share one timestamp.
        (0, "spread", {"time": 2, "value": 1}),
        (0, "single", {"time": 2, "value": 1}),
        (0, "single", {"time": 1, "value": 1}),
        (1, "spread", {"time": 1, "value": 1}),
        (1, "spread", {"time": 2, "forecast": 1}),
        (1, "spread", {"time": 3, "forecast": 1, "horizon": 3}),
    ]
    messages = [
        StoredMessage("readings", source, 0, 5, None, json.dumps({"series": name} | row).encode())
        for source, name, row in rows
    ]
    decode_messages = get_decoder(MappingSettings())
    records, _ = decode_released_messages(ReleasedMessages(messages, {}), decode_messages)
    assert records.message_index.tolist() == [5, 1, 2, 3, 4, 0]
